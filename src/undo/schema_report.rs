//! The part of an evaluation that concerns objects and whole tables rather than single rows.

use super::evaluate::UndoSession;
use crate::apply::TableLock;
use crate::ddl::SchemaConflict;
use crate::doubt::DoubtKind;
use crate::error::{Code, Error};
use crate::jobs::SchemaWork;
use crate::model::{ObjectId, ObjectKind, Oid, words};
use crate::repair::{Policy, Settled};
use crate::rows::SavedTable;

impl UndoSession<'_> {
    pub fn schema_conflicts(&self) -> Vec<SchemaConflict> {
        let wanted_schema = &self.schema_plan.schema_mapping.wanted_schema;
        let policy = self.fold.rules.schema_policy;
        let lost = self.fold.later_data.dropped_writes.iter().filter(|(_, dropped_writes)| dropped_writes.is_lost);
        let dropped_writes = lost.map(|(lineage, dropped_writes)| {
            let changes = words::count(dropped_writes.rows, "row change");
            let problem = format!("would be dropped, but it holds later data ({changes})");
            let hint = "keep that data with --save-later SCHEMA, bring it into the old shape with --carry, drop it with \
                        --on-schema-conflict overwrite, or undo its transactions too with --on-schema-conflict cascade";
            let settled = (policy == Policy::Overwrite).then_some(Settled::Overwritten);
            let conflict = SchemaConflict::new("later_data", wanted_schema.label(*lineage), problem, hint);
            SchemaConflict { later_xids: dropped_writes.xids.clone(), settled, is_settleable: true, ..conflict }
        });
        let saved =
            self.saved_tables().filter(|table| super::saving::is_taken(&self.schema_plan.schema_mapping, table));
        let taken = saved.map(|table| {
            let hint = "give --save-later a schema that has no such table";
            SchemaConflict::new("name_taken", format!("table {}", table.shape.name), "exists already".into(), hint)
        });
        let doubts = self.doubts.found(&self.view).0.into_iter().map(|(doubt, evidence)| {
            let hint = match policy {
                _ if doubt.kind == DoubtKind::OtherUnit => {
                    "convert the later values back with --carry TABLE.COLUMN=EXPRESSION, leave them as they are with \
                     --on-conflict keep-later, or undo them too with --on-conflict cascade"
                }
                Policy::Cascade => "leave that later work as it is with --on-conflict keep-later, and mend it by hand",
                _ => "leave that later work as it is with --on-conflict keep-later, or undo it too with --on-conflict cascade",
            };
            let settled = (policy.keeps_later() || policy == Policy::Overwrite).then_some(Settled::KeptLater);
            let conflict = SchemaConflict::new(doubt.kind.into(), doubt.object.clone(), doubt.shown_by(&evidence), hint);
            SchemaConflict { later_xids: evidence.xids, settled, is_settleable: true, ..conflict }
        });
        wanted_schema
            .schema_conflicts
            .iter()
            .chain(&self.schema_plan.script.schema_conflicts)
            .chain(&self.failed_probes)
            .cloned()
            .chain(dropped_writes)
            .chain(self.carry_conflicts())
            .chain(taken)
            .chain(doubts)
            .map(|mut conflict| {
                conflict.later_xids.retain(|xid| xid.is_normal());
                conflict
            })
            .collect()
    }

    /// Those that get rows.
    fn saved_tables(&self) -> impl Iterator<Item = &SavedTable> {
        self.schema_plan
            .saved
            .iter()
            .filter(|saved| self.stage.active().any(|table| table.shape.oid == saved.shape.oid))
    }

    /// Whether a conflict stands in the way.
    pub fn is_blocked(&self) -> bool {
        !self.stage.open.is_empty()
            || self.schema_conflicts().iter().any(|schema_conflict| schema_conflict.settled.is_none())
    }

    /// The table locks that the schema changes and the losses need, and those on views, which the statements take.
    pub fn structural_locks(&self) -> Vec<(Oid, TableLock)> {
        let catalog = self.view.catalog();
        let wanted_schema = &self.schema_plan.schema_mapping.wanted_schema;
        let lock = |(oid, readers): (&Oid, &bool)| {
            let mode = if *readers { "ACCESS EXCLUSIVE" } else { "EXCLUSIVE" };
            let path = wanted_schema.objects().path(ObjectId::relation(*oid), u64::MAX);
            let table = path.iter().map(|name| crate::model::name::shown(name)).collect::<Vec<_>>().join(".");
            (*oid, TableLock { table, mode: mode.into(), reason: "its definition changes".into() })
        };
        let mut locks: Vec<_> = self.schema_plan.script.locks.iter().map(lock).collect();
        let emptied = self
            .fold
            .tables
            .iter()
            .filter(|(_, table)| table.emptied && self.spec.request.batch_rows.is_none())
            .map(|(oid, _)| *oid);
        for table in emptied.chain(self.fold.renumbering.tables()).filter(|table| catalog.now(*table).is_some()) {
            if locks.iter().all(|(locked, _)| *locked != table) {
                locks.push((
                    table,
                    TableLock::exclusive(&catalog.name(table), "new rows must not take the keys that come back"),
                ));
            }
        }
        locks
    }

    pub fn schema_work(&self) -> SchemaWork {
        let wanted_schema = &self.schema_plan.schema_mapping.wanted_schema;
        let refreshes = self.stale_views().into_iter().map(|view| format!("refresh {}", wanted_schema.label(view)));
        let saves = self.saved_tables().map(|table| {
            format!("save the later data of {} in {}", self.view.catalog().name(table.source), table.shape.name)
        });
        SchemaWork {
            steps: saves.chain(self.schema_plan.script.summary.iter().cloned()).chain(refreshes).collect(),
            conflicts: self.schema_conflicts(),
            skipped: self.schema_plan.skipped.clone(),
            proved: self.proved,
        }
    }

    pub fn schema_warnings(&self) -> Vec<String> {
        let script = &self.schema_plan.script;
        let wanted_schema = &self.schema_plan.schema_mapping.wanted_schema;
        let mut warnings: Vec<String> = wanted_schema.warnings.iter().chain(&script.warnings).cloned().collect();
        let computed = |lineage: &&ObjectId| {
            let supplier = if wanted_schema.is_doomed(**lineage) { wanted_schema.live(**lineage) } else { None };
            supplier.is_some_and(|live| {
                matches!(live.kind, ObjectKind::Default | ObjectKind::Identity)
                    && live.text("constant").is_empty()
                    && !crate::model::time::is_clock(live.text("expression"))
            })
        };
        let columns =
            wanted_schema.changed.keys().filter(computed).filter_map(|lineage| wanted_schema.live(*lineage)?.parent);
        for column in columns
            .filter(|_| self.schema_plan.saved.is_empty())
            .filter(|column| wanted_schema.is_doomed(*column) && !wanted_schema.is_doomed(ObjectId::relation(column.1)))
        {
            warnings.push(format!(
                "{} has a computed default; what later inserts put in it is taken for that, and dropped",
                wanted_schema.label(column)
            ));
        }
        for trade in self.schema_plan.schema_mapping.replacements.trades.all().filter(|_| self.fold.is_redirected) {
            warnings.push(format!(
                "later inserts are taken to have meant {} by its name, and move to it",
                wanted_schema.label(trade.owner)
            ));
        }
        warnings.extend(self.carry_warnings());
        if !self.unchecked.is_empty() {
            warnings.push(format!("only a dry run can tell whether the rows satisfy {}", words::list(&self.unchecked)));
        }
        for (table, rows) in &self.fold.from_backup {
            let rows = words::count(*rows, "row");
            warnings.push(format!("{rows} of {table} come from the backup and the journal; they are right only if it was taken after protection began and before the loss"));
        }
        warnings
    }
}

pub fn refusal(open: &[&SchemaConflict], subject: &str) -> Error {
    let mut hints: Vec<&str> = open.iter().map(|schema_conflict| schema_conflict.hint.as_str()).collect();
    hints.dedup();
    Error::refused(Code::Conflicts, format!("cannot undo {subject}"))
        .detail(open.iter().take(20).map(|schema_conflict| schema_conflict.describe()).collect::<Vec<_>>().join("; "))
        .hint(hints[..hints.len().min(3)].join("; "))
}
