//! Peers' writes that collided with the selected work. One that lost has changed no row here, and is only in a note.

use std::sync::Arc;

use super::{DamagedRows, INSERTED, bit};
use crate::doubt::Repair;
use crate::doubt::findings::{Doubt, DoubtKind, Findings};
use crate::error::Result;
use crate::model::relay::Role;
use crate::model::{Catalog, EventId, Layout, Relay, RowChange, SentRow, Standing, Transaction};

impl DamagedRows {
    /// In the damaged tables, each with the columns in which it collided.
    pub(super) fn collisions<'a>(
        &self,
        txn: &'a Transaction,
    ) -> impl Iterator<Item = (EventId, &'a Standing, &'a [i16])> {
        txn.relays().filter_map(|(id, relay)| match relay {
            Relay::Row(row) if self.repair == Repair::Undo && self.tables.contains_key(&row.table) => match &row.role {
                Role::Collided { columns, .. } if !columns.is_empty() => Some((id, &**row, &columns[..])),
                _ => None,
            },
            _ => None,
        })
    }

    /// For a later transaction, before its rows.
    pub fn find_lost_writes(&mut self, catalog: &Catalog, txn: &Transaction, found: &mut Findings) -> Result<()> {
        for (id, note, columns) in self.collisions(txn).collect::<Vec<_>>() {
            let Some((followed, top)) = self.followed.as_mut().zip(catalog.def_at(note.table, id)) else { continue };
            let (before, after) = note.change(catalog.encoding);
            let change = RowChange { layout: Arc::new(Layout::of_stored_columns(top)), before, after };
            let is_whole = change.layout.columns.len() == note.there.len();
            let Some(row) = SentRow::new(catalog, id, &change).filter(|_| is_whole) else { continue };
            let key = row.identity(row.image());
            let marks = if self.tables[&note.table].is_unmarked(id) { INSERTED } else { followed.marks.get(key)? };
            let is_damaged = |number: &i16| top.column(*number).is_some_and(|own| marks & (bit(own) | INSERTED) != 0);
            let is_hit = match columns.contains(&0) {
                true => marks != 0 || self.tables[&note.table].is_emptied || followed.deleted.get(key)? != 0,
                false => columns.iter().any(is_damaged),
            };
            if is_hit {
                let problem =
                    "had writes of a peer that collided with the selected work, and that the undo does not bring back";
                let doubt = Doubt::new(DoubtKind::LostCollision, format!("table {}", top.qualified()), problem);
                found.add(&doubt, txn.xid, Some(&row));
            }
        }
        Ok(())
    }
}
