//! The statements that only a replay can use: going forwards, the server can alter in place what an undo must rebuild.

use std::collections::BTreeMap;

use super::facets::storage_options;
use super::merge::same_definition;
use super::script::Builder;
use crate::model::session_settings::with_users_times;
use crate::model::sql::{Joined, Sql, literal, sql};
use crate::model::{Object, ObjectId, ObjectKind as Kind};

/// Adds a schema to the end of the search path. A target may have its objects elsewhere, and 0.1.0 journaled no path.
pub fn also_search(schema: &Sql) -> Sql {
    sql!(
        "select pg_catalog.set_config('search_path', pg_catalog.current_setting('search_path') || {}, true)",
        literal(&sql!(", {schema}", schema))
    )
}

impl Builder<'_> {
    pub fn add_labels(&mut self) {
        for lineage in self.diff.replay_context.iter().flat_map(|replay_context| &replay_context.labels) {
            let label = self.object(*lineage);
            // The target's own labels carry its own order, so neighbours are found by the source's.
            let order = |id: ObjectId| {
                self.wanted_schema.objects().states(id).first()?.object.as_ref()?.text("order").parse::<f32>().ok()
            };
            let later = self
                .wanted_schema
                .objects()
                .ever_within(label.unit)
                .filter(|other| other.0 == lineage.0 && self.exists(*other));
            let next = later
                .filter(|other| order(*other) > order(*lineage))
                .min_by(|a, b| order(*a).partial_cmp(&order(*b)).expect("orders are numbers"));
            let before =
                next.and_then(|next| self.names.place(next)).map(|(_, name)| sql!(" before {}", literal(name)));
            self.names.set(*lineage, (label.parent, label.name.clone()));
            self.push(sql!(
                "alter type {} add value {}{}",
                self.holder(*lineage),
                literal(&label.name),
                before.unwrap_or_default()
            ));
        }
    }

    /// False if the column's older rows are to get its default instead.
    pub fn add_given(&mut self, wanted: &Object) -> bool {
        let Some(value) =
            self.diff.replay_context.as_ref().and_then(|replay_context| replay_context.given.get(&wanted.id))
        else {
            return false;
        };
        let declaration = self.declaration(wanted);
        self.claim(wanted.id);
        let table = self.holder(wanted.id);
        let column = self.bare(wanted.id);
        let add = sql!("alter table {table} add column {column} {declaration}", table, column, declaration);
        let add = value.as_ref().map_or(add.clone(), |value| {
            sql!(
                "{add} default {};\nalter table {table} alter column {column} drop default",
                literal(value),
                add,
                table,
                column
            )
        });
        self.push(self.evaluating(&[wanted], wanted.text("generated"), add));
        true
    }

    pub fn alter_in_place(&mut self) {
        let Some(replay_context) = &self.diff.replay_context else { return };
        let mut clauses: BTreeMap<ObjectId, Vec<Sql>> = BTreeMap::new();
        if replay_context.converted.values().any(Option::is_some) {
            for (column, name) in replay_context.names.iter() {
                self.put(*column, &(self.object(*column).parent, name.clone()));
            }
        }
        for (lineage, using) in &replay_context.converted {
            let wanted = self.object(*lineage);
            if self.follows_parent(wanted) {
                continue;
            }
            let was_generated =
                self.wanted_schema.live(*lineage).is_some_and(|live| !live.text("generated").is_empty());
            let change = match using {
                _ if was_generated && wanted.text("generated").is_empty() => "drop expression".into(),
                _ if was_generated => sql!("type {}{}", wanted.sql("type"), wanted.sql("collation")),
                Some(using) => sql!("type {} using {using}\n", self.declaration(wanted), using),
                None => sql!("type {}", self.declaration(wanted)),
            };
            clauses.entry(wanted.unit).or_default().push(sql!("alter column {} {change}", self.bare(*lineage), change));
        }
        // In one statement, each expression reads the other columns as they were.
        for (table, clauses) in clauses {
            let types = replay_context.converted.keys().flat_map(|column| &self.object(*column).uses);
            let schemas = [table].iter().chain(types).filter_map(|id| self.names.place(*id)?.0).collect::<Vec<_>>();
            schemas.into_iter().for_each(|schema| _ = self.push(also_search(&self.bare(schema))));

            let alter = sql!("alter table {} {}", self.name(table), clauses.joined(", "));
            let alter = self.owners(table, alter);
            self.push(replay_context.settings.around(&alter));
        }
        let wanted_schema = self.wanted_schema;
        for view in wanted_schema
            .changed
            .keys()
            .filter_map(|lineage| wanted_schema.get(*lineage))
            .filter(|object| object.kind == Kind::View)
        {
            let Some(live) = wanted_schema
                .live(view.id)
                .filter(|live| !same_definition(live, view) && !self.diff.make.contains(&view.id))
            else {
                continue;
            };
            view.uses.iter().for_each(|used| self.make(*used));
            let (_, then) = self.wording(view);
            let options = Some(storage_options(live.facet("options")).0).filter(|options| !options.is_empty());
            let options = options.map(|options| sql!(" with ({})", options.joined(", "))).unwrap_or_default();
            let query = then.sql("query").trimmed();
            let replace = sql!("create or replace view {}{options} as\n{query}", self.name(view.id), options, query);
            self.push(self.parsing(&[view], replace));
        }
    }

    /// What a command did that no definition shows.
    pub fn repeat_the_rest(&mut self) {
        let Some(replay_context) = &self.diff.replay_context else { return };
        for (sequence, next) in &replay_context.restarts {
            self.push(sql!("alter sequence {} restart with {next}", self.name(*sequence), next));
        }
        for view in &replay_context.refreshed {
            self.push(with_users_times(&sql!("refresh {}", self.reference(*view))));
        }
    }
}
