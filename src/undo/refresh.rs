//! The materialized views that were filled from damaged rows, and that the undo refreshes before it commits.

use std::collections::{BTreeMap, BTreeSet};

use super::evaluate::UndoSession;
use crate::error::Result;
use crate::journal::Window;
use crate::model::sql::{Sql, literal, sql};
use crate::model::{ObjectId, ObjectKind, Oid, Triggers};

impl UndoSession<'_> {
    /// Those that were made or refreshed since the selected work began.
    pub fn filled_views(&self) -> Result<BTreeSet<ObjectId>> {
        let objects = &self.view.catalog().objects;
        let start = self.fold.classes.start;
        let changed = objects.changes_from(start).flat_map(|(_, ids)| ids).copied();
        let mut filled: BTreeSet<ObjectId> = changed.filter(|id| objects.states(*id)[0].since >= start).collect();
        let refreshes =
            objects.commands.range(start..).filter(|(_, command)| command.description.starts_with("REFRESH "));
        let last_of_each: BTreeMap<_, _> = refreshes.map(|(at, command)| (&command.description, *at)).collect();
        for at in last_of_each.into_values() {
            let window = Window { events: at..at + 1, ..Window::default() };
            let Some(entry) = self.view.entries(window)?.next().transpose()? else { continue };
            let own =
                entry.txn.schema_changes().filter(|change| change.command.as_ref().is_some_and(|own| own.is_refresh()));
            filled.extend(own.flat_map(|change| &change.units));
        }
        filled.retain(|id| {
            objects
                .now(*id)
                .is_some_and(|view| view.kind == ObjectKind::MaterializedView && !view.text("populated").is_empty())
        });
        Ok(filled)
    }

    /// Whether a relation shows damaged rows. Adds each materialized view that does to `stale`, after those that it reads.
    fn shows_damage(
        &self,
        relation: Oid,
        filled: &BTreeSet<ObjectId>,
        seen: &mut BTreeMap<Oid, bool>,
        stale: &mut Vec<ObjectId>,
    ) -> bool {
        let (catalog, id) = (self.view.catalog(), ObjectId::relation(relation));
        if let Some(known) = seen.get(&relation) {
            return *known;
        }
        seen.insert(relation, false);
        let shows = match catalog.objects.now(id) {
            Some(view) if view.kind == ObjectKind::View || filled.contains(&id) => {
                let mut read: Vec<Oid> = view.uses.iter().filter(|used| used.0 == id.0).map(|used| used.1).collect();
                let used = view.uses.iter().filter_map(|used| catalog.objects.now(*used));
                for function in used.filter(|used| used.kind == ObjectKind::Function) {
                    let code = Triggers::default().of_function(catalog, function);
                    read.extend(catalog.current().filter(|table| code.reads(table)).map(|table| table.oid));
                }
                read.into_iter().filter(|used| self.shows_damage(*used, filled, seen, stale)).count() > 0
            }
            _ => self.fold.tables.get(&catalog.root(relation)).is_some_and(|table| table.selected.is_some()),
        };
        stale.extend((shows && filled.contains(&id)).then_some(id));
        seen.insert(relation, shows);
        shows
    }

    pub fn stale_views(&self) -> Vec<ObjectId> {
        let (mut seen, mut stale) = Default::default();
        self.filled_views
            .iter()
            .for_each(|view| _ = self.shows_damage(view.1, &self.filled_views, &mut seen, &mut stale));
        // One that the schema's statements drop, or make anew, needs nothing more.
        stale.retain(|view| !self.schema_plan.schema_mapping.diff.remove.contains(view));
        stale
    }

    /// Without holding up its readers, where the view has the unique index for that.
    pub fn refresh_sql(&self) -> Vec<Sql> {
        let refresh = |view: &ObjectId| {
            let block = sql!(
                "declare name text := {}::pg_catalog.regclass; begin
  execute pg_catalog.concat('refresh materialized view concurrently ', name);
exception when object_not_in_prerequisite_state then
  execute pg_catalog.concat('refresh materialized view ', name);
end",
                view.1
            );
            crate::model::session_settings::with_users_times(&sql!("do {}", literal(&block)))
        };
        self.stale_views().iter().map(refresh).collect()
    }
}
