//! With whose rights each statement on a staged table runs.

use super::metadata::{Constraint, ConstraintKind};
use super::stage::Table;
use crate::model::run_as::RunAs;
use crate::model::sql::{Sql, literal, sql};

impl Table {
    pub(super) fn temporary_tables(&self) -> Vec<Sql> {
        vec![
            self.stage(),
            self.locations(),
            self.text_stage(),
            "pg_temp.walback_waits".into(),
            "pg_temp.walback_moved".into(),
        ]
    }

    /// For the table as it is.
    pub(super) fn reader(&self) -> RunAs {
        let oid = self.shape.oid;
        RunAs::tables(self.metadata.code(oid).reading, [oid], false).lending(self.temporary_tables())
    }

    /// `is_reshaped` says that statements on the schema have run since the table's facts were read.
    pub(super) fn writer(&self, is_reshaped: bool) -> RunAs {
        let shape = &self.shape;
        // A column has no default while its type is changed, so the insert itself holds that.
        let states_default =
            shape.column_plans.iter().any(|own| own.live && own.cast.is_some() && own.default.is_some());
        let run_as = if !is_reshaped {
            RunAs::tables(self.metadata.code(shape.oid).writing, [shape.oid], true)
        } else if states_default && !self.inserts.is_empty() {
            let table = literal(&shape.quoted_name);
            RunAs::role(&sql!("(select relowner from pg_class where oid = {table}::regclass::oid)", table))
        } else {
            RunAs::named_tables(&[&shape.quoted_name], true)
        };
        run_as.lending(self.temporary_tables())
    }

    /// `other` is the staged table on the other side of a foreign key.
    pub(super) fn checker(&self, constraint: &Constraint, other: Option<&Table>) -> RunAs {
        match &constraint.other {
            None if constraint.kind == ConstraintKind::Check && !constraint.is_not_null() => self.writer(false),
            None => self.reader(),
            Some(side) => {
                let tables = [self.shape.oid, side.root];
                let code = self.metadata.code(tables[0]).reading.max(self.metadata.code(tables[1]).reading);
                let lent = [Some(self), other].into_iter().flatten().flat_map(Table::temporary_tables);
                RunAs::tables(code, tables, false).lending(lent)
            }
        }
    }
}
