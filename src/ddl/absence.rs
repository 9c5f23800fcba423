//! Finds the later commands that a partition or a child has missed while it was dropped or detached.
//!
//! The server hands down checks, keys and indexes when the table is attached again. It does not hand down a default, or
//! convert the rows.

use super::wanted::{SchemaConflict, WantedSchema};
use crate::model::{ColumnDef, EventId, Object, ObjectId, ObjectKind as Kind, Xid};
use crate::repair::{EventClass, EventClasses, Policy, Settled};

impl WantedSchema {
    /// When a table last stopped being below `parent`.
    fn left(&self, table: ObjectId, parent: ObjectId) -> Option<EventId> {
        let is_below = |object: &Object| object.link("parents").iter().any(|own| self.lineages.of(*own) == parent);
        let members = self.lineages.members(table);
        let pairs = members.iter().flat_map(|(member, _)| self.objects().states(*member).windows(2));
        pairs.rev().find(|pair| pair[0].object.as_deref().is_some_and(is_below)).map(|pair| pair[1].since)
    }

    /// The first kept transaction after `since` that may have given the children of a table other values or defaults.
    fn handed_down(&self, table: ObjectId, since: EventId, classes: &EventClasses) -> Option<Xid> {
        let objects = self.objects();
        let is_kept = |(at, xid): &(EventId, Xid)| *at > since && classes.of(*xid, *at, None) == EventClass::Kept;
        let is_default = |part: &ObjectId| objects.near(*part, since).is_some_and(|own| own.kind == Kind::Default);
        let defaults = objects.ever_within(table).filter(is_default).flat_map(|part| objects.states(part));
        // A USING clause that keeps the type shows only in that the column's row was written.
        let may_be_converted = |old: &ColumnDef, new: &ColumnDef| {
            old.type_name != new.type_name
                || old.stamp != new.stamp && (&old.name, old.not_null) == (&new.name, new.not_null)
        };
        let conversions = self.view.catalog().versions(table.1).windows(2).filter(|pair| {
            let mut columns = pair[1].def.columns.iter();
            columns.any(|new| pair[0].def.column(new.number).is_some_and(|old| may_be_converted(old, new)))
        });
        let changes = defaults.map(|state| (state.since, state.xid));
        changes.chain(conversions.map(|pair| (pair[1].since, pair[1].xid))).filter(is_kept).min().map(|(_, xid)| xid)
    }

    pub fn find_missed_commands(&mut self, classes: &EventClasses, policy: Policy) {
        let mut conflicts = Vec::new();
        for table in self.changed.keys().filter_map(|lineage| self.get(*lineage)) {
            let is_away =
                |parent: &&ObjectId| self.live(table.id).is_none_or(|live| !live.link("parents").contains(parent));
            for parent in table.link("parents").iter().filter(is_away) {
                let Some(xid) = self.left(table.id, *parent).and_then(|left| self.handed_down(*parent, left, classes))
                else {
                    continue;
                };
                let problem =
                    format!("has missed a later change to the columns or defaults of {}", self.label(*parent));
                let hint = "select that transaction too and run it again afterwards, or do without it with --on-conflict overwrite";
                conflicts.push(SchemaConflict {
                    later_xids: vec![xid],
                    settled: (policy == Policy::Overwrite).then_some(Settled::Overwritten),
                    is_settleable: true,
                    ..SchemaConflict::new("definition_changed", self.label(table.id), problem, hint)
                });
            }
        }
        self.schema_conflicts.extend(conflicts);
    }
}
