//! Hands an undo's rows to the stage.

use super::plan::Fold;
use crate::apply::{Facts, Repairs, Table};
use crate::error::Result;
use crate::model::{Catalog, Oid};
use crate::postgres::Session;
use crate::repair::Verdict;
use crate::spill::RowId;

impl Repairs for Fold {
    fn verdict(&mut self, id: RowId) -> Result<(Oid, Verdict)> {
        self.row(id).map(|mut row| (row.table, row.verdict(self.rules.policy)))
    }

    fn table(&mut self, session: &Session, catalog: &Catalog, table: Oid) -> Result<Table> {
        let shape = self.shape(table);
        Ok(Table::new(shape, Facts::read_verified(session, catalog, shape)?, self.tables[&table].emptied))
    }
}
