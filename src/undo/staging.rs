//! Hands an undo's rows to the stage.

use super::plan::UndoFold;
use crate::apply::{Repairs, Table, TableMetadata};
use crate::error::Result;
use crate::model::{Catalog, Oid};
use crate::postgres::Session;
use crate::repair::RowRepair;
use crate::spill::RowId;

impl Repairs for UndoFold {
    fn row_repair(&mut self, id: RowId) -> Result<(Oid, RowRepair)> {
        self.row(id).map(|mut row| (row.table, row.row_repair(self.rules.policy)))
    }

    fn table(&mut self, session: &Session, catalog: &Catalog, table: Oid) -> Result<Table> {
        let shape = self.shape(table);
        let metadata = TableMetadata::read_verified(session, catalog, shape)?;
        Ok(Table::new(shape, metadata, self.tables[&table].emptied).silencing(|_| true))
    }
}
