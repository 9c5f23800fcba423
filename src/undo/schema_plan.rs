//! Works out the schema side of an undo before any row is folded: what the tables should be, and what is lost for good.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::spec::UndoSpec;
use super::{UndoService, carrying, saving};
use crate::apply::{Conversions, RestoredBackup};
use crate::ddl::{SchemaDiff, Script, WantedSchema};
use crate::error::{Code, Error, Kind, Result};
use crate::jobs::Irreversible;
use crate::journal::View;

use crate::model::{ChangeSet, EventId, Object, ObjectKind, words};
use crate::postgres::{Session, require_harmless_keys};
use crate::repair::{EventClasses, Policy};
use crate::rows::{Backup, Converter, Replacements, SavedTable, SchemaMapping, TableShapes};

pub struct SchemaPlan {
    pub schema_mapping: Rc<SchemaMapping>,
    pub script: Script,
    pub expressions: carrying::Expressions,
    pub saved: Vec<SavedTable>,
    /// What `--skip-irreversible` leaves out.
    pub skipped: Vec<Irreversible>,
    /// The end of the journal when it was worked out.
    end: EventId,
}

pub struct SchemaPlanner<'a> {
    pub undos: &'a UndoService,
    pub session: &'a Session,
    pub view: &'a View,
    pub spec: &'a UndoSpec,
    /// That of the schema.
    pub policy: Policy,
    pub cancel: &'a CancellationToken,
}

impl SchemaPlanner<'_> {
    pub fn plan(&self) -> Result<(EventClasses, SchemaPlan)> {
        let view = self.view;
        let request = &self.spec.request;
        let converter: Rc<dyn Converter> =
            Rc::new(Conversions::new(self.undos.source.applier(), self.view.catalog().encoding, self.cancel));
        let backup = self
            .spec
            .backup
            .as_ref()
            .map(|url| RestoredBackup::open(url, (view.identity(), self.session), self.cancel))
            .transpose()?;
        let backup = backup.map(|backup| Rc::new(backup) as Rc<dyn Backup>);
        let mut changes = self.spec.selected.changes.clone();
        let mut skipped = Vec::new();
        loop {
            let mut classes = EventClasses::new(view, &changes, None);
            classes.unseen = self.spec.selected.unseen.clone();
            if classes.selected.ids().is_empty() {
                return Err(if skipped.is_empty() { already_undone(&classes) } else { irreversible(&skipped, false) });
            }
            let spared = self.spec.selected.spared.clone();
            let mut wanted_schema = WantedSchema::new(view, &classes, &spared, self.policy);
            wanted_schema.find_missed_commands(&classes, self.policy);
            let mut replacements = self.replacements(&wanted_schema, &classes, &converter)?;
            let (fills, expressions) =
                carrying::read(self.session, (&wanted_schema, &classes), request, &mut replacements)?;
            let diff = SchemaDiff::for_undo(&mut wanted_schema, &fills, !request.columns_last);
            let has_commands = !classes.unseen.is_empty()
                || view.catalog().objects.commands.range(classes.start..).any(|(id, _)| classes.selected.has(*id));
            let mut script = match has_commands {
                true => Script::new(&wanted_schema, &diff, &crate::apply::roles(self.session)?, &classes),
                false => Script::default(),
            };
            let schema_mapping = Rc::new(SchemaMapping {
                replacements: Rc::new(replacements),
                wanted_schema,
                diff,
                classes: Some(classes.clone()),
                spared,
                converter: Some(converter.clone()),
                backup: backup.clone(),
            });
            let shapes = TableShapes::through(view, schema_mapping.clone());
            let (found, losing) = self.irreversibles(&shapes, &script, &classes)?;
            if found.is_empty() && !script.misplaced.is_empty() {
                let hint = "let it come last with --columns-last, if nothing depends on the order";
                let error = Error::refused(Code::ColumnOrder, "a column that comes back cannot have its place");
                return Err(error.detail(words::list(&script.misplaced)).hint(hint));
            } else if found.is_empty() {
                let tables = self.spec.selected.tables.iter().flat_map(|table| shapes.roots(*table)).chain(losing);
                let tables = tables.chain(schema_mapping.replacements.carries.iter().map(|carry| carry.target.1));
                classes.tables = Some(tables.collect());
                let saved = request.save_later.as_ref().map(|typed| saving::plan(&schema_mapping, typed, &mut script));
                let saved = saved.transpose()?.unwrap_or_default();
                require_harmless_keys(self.session, &script.locks.keys().copied().collect::<Vec<_>>())?;
                self.undos.verify(view, &script)?;
                return Ok((
                    classes,
                    SchemaPlan { schema_mapping, script, expressions, saved, skipped, end: view.end() },
                ));
            }
            let mut events = ChangeSet::default();
            found.keys().for_each(|id| events.insert(*id));
            let before = changes.ids().len();
            changes.remove(&events);
            skipped.extend(found.into_values());
            if !request.skip_irreversible || changes.ids().len() == before {
                return Err(irreversible(&skipped, !request.skip_irreversible));
            }
        }
    }

    fn replacements(
        &self,
        wanted_schema: &WantedSchema,
        classes: &EventClasses,
        converter: &Rc<dyn Converter>,
    ) -> Result<Replacements> {
        let scratch = &*self.undos.scratch;
        let as_journaled = SchemaMapping::plain(self.view, Some(converter.clone()));
        let damaged: Vec<_> = self.spec.selected.tables.iter().copied().collect();
        Replacements::find(
            wanted_schema,
            (classes, &damaged, self.spec.request.batch_rows.is_none()),
            &|table, at, visit| as_journaled.read_past(table, at, (scratch, self.cancel), visit),
            scratch,
            self.cancel,
        )
    }

    /// The selected commands that cannot be reversed, and the tables that the others took rows or values from.
    fn irreversibles(
        &self,
        shapes: &TableShapes,
        script: &Script,
        classes: &EventClasses,
    ) -> Result<(BTreeMap<EventId, Irreversible>, Vec<u32>)> {
        let catalog = self.view.catalog();
        let wanted_schema = &shapes.schema_mapping.wanted_schema;
        let commands = &catalog.objects.commands;
        let mut reasons = script.irreversible.clone();
        let selected = commands.range(classes.start..).filter(|(id, _)| classes.selected.has(**id));
        reasons.extend(selected.filter_map(|(id, command)| Some((*id, command.opaque.clone()?))));
        for (lineage, (_, cause)) in
            wanted_schema.changed.iter().filter(|(lineage, _)| wanted_schema.is_doomed(**lineage))
        {
            let holds_data = wanted_schema.live(*lineage).filter(|live| {
                matches!(live.kind, ObjectKind::Table | ObjectKind::Column) && live.text("generated").is_empty()
            });
            let table = holds_data
                .and_then(|live| catalog.now(live.unit.1))
                .filter(|table| !table.partitioned && table.membership.is_none());
            reasons.extend(
                table.map(|table| {
                    (*cause, format!("{} is not protected, so it may hold later data", table.qualified()))
                }),
            );
        }

        let mut found = BTreeMap::new();
        let mut seeded = Vec::new();
        let mut losing = Vec::new();
        for (id, (xid, what, tables)) in self.spec.selected.commands.iter().filter(|(id, _)| classes.selected.has(**id))
        {
            let truncates = !commands.contains_key(id);
            for loss in tables
                .iter()
                .filter_map(|table| shapes.loss(*table, *xid, *id, truncates))
                .filter(|loss| loss.is_selected())
            {
                losing.push(loss.shape.oid);
                match if seeded.contains(&loss.leaf) { Ok(()) } else { shapes.past(&loss)?.map(drop) } {
                    Ok(()) => seeded.push(loss.leaf),
                    Err(why) => {
                        _ = reasons
                            .entry(*id)
                            .or_insert_with(|| format!("the rows of {} are lost: {why}", catalog.name(loss.table)))
                    }
                }
            }
            found.extend(
                reasons.remove(id).map(|reason| (*id, Irreversible { xid: *xid, command: what.clone(), reason })),
            );
        }
        let rest = reasons.into_iter().map(|(id, reason)| {
            let (xid, command) =
                commands.get(&id).map(|command| (command.xid, command.description.clone())).unwrap_or_default();
            (id, Irreversible { xid, command, reason })
        });
        found.extend(rest);
        Ok((found, losing))
    }
}

impl UndoService {
    /// Reads again what the script relies on, since not every change leaves a row that a scan of the catalog finds.
    pub fn verify(&self, view: &View, script: &Script) -> Result<()> {
        if script.units.is_empty() {
            return Ok(());
        }
        let reread = self.source.reread(view, &script.units.iter().copied().collect::<Vec<_>>())?;
        if !reread.is_whole {
            return Err(Error::new(Kind::Contended, Code::Locked, "a table of the undo is locked"));
        } else if reread.is_news {
            return Err(Error::stale("the live schema is not what the journal has"));
        }
        Ok(())
    }
}

impl SchemaPlan {
    /// Whether a schema change since it was worked out touches anything that it relies on.
    pub fn is_outdated(&self, view: &View) -> bool {
        let objects = &view.catalog().objects;
        let diff = &self.schema_mapping.diff;
        let matters = |object: &Arc<Object>| {
            self.script.units.contains(&object.unit)
                || object
                    .uses
                    .iter()
                    .chain(object.link("parents"))
                    .any(|used| self.script.units.contains(used) || diff.causes.contains_key(used))
        };
        objects.changes_from(self.end).any(|(at, ids)| ids.iter().filter_map(|id| objects.near(*id, at)).any(matters))
    }
}

fn already_undone(classes: &EventClasses) -> Error {
    Error::refused(Code::AlreadyUndone, "the selected work is already undone")
        .detail(format!("transaction {} undid it", words::list(&classes.undone_by)))
        .hint("to bring the work back, undo that transaction")
}

fn irreversible(found: &[Irreversible], can_skip: bool) -> Error {
    let rows_lost = found.iter().any(|step| step.reason.contains("copy") || step.reason.contains("backup"));
    let ways = [
        rows_lost.then_some("read the lost rows from a restored backup with --from-copy URL"),
        can_skip.then_some("undo the rest with --skip-irreversible"),
    ];
    let ways: Vec<_> = ways.into_iter().flatten().collect();
    Error::refused(Code::Irreversible, "the selection holds commands that cannot be undone")
        .detail(found.iter().take(20).map(Irreversible::describe).collect::<Vec<_>>().join("; "))
        .hint(if ways.is_empty() { "nothing else is selected".into() } else { ways.join(", or ") })
}
