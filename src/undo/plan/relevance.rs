//! Which transactions and spans of the journal an undo's fold has to read.

use super::fold::UndoFold;
use crate::error::Result;
use crate::journal::{Sought, Span};
use crate::model::{Oid, Transaction};
use crate::rows::TableShapes;

impl UndoFold {
    fn is_followed(&self, shapes: &TableShapes, table: Oid) -> bool {
        shapes.roots(table).any(|root| self.tables.contains_key(&root))
    }

    /// Whether even a change to a row that is not followed can matter.
    fn is_watched(&self, shapes: &TableShapes, table: Oid) -> bool {
        let (replacements, root) = (&self.schema_mapping.replacements, shapes.root(table));
        replacements.trades.all().any(|trade| trade.holder.1 == table)
            || replacements.keys.children_in(root).next().is_some()
            || self.schema_mapping.shrinks(root)
            || self.moved_keys.concerns(root)
            || self.schema_mapping.shrinks(table)
            || replacements.carries.iter().any(|carry| carry.target.1 == root)
    }

    /// Whether it changes what is being followed.
    pub fn touches(&self, shapes: &TableShapes, txn: &Transaction) -> bool {
        txn.tables().any(|table| self.is_followed(shapes, table) || self.is_watched(shapes, table))
            || !self.tables.is_empty() && txn.schema_changes().next().is_some()
    }

    /// Whether it must be read even if it does not.
    pub fn needs(&self, shapes: &TableShapes, txn: &Transaction) -> bool {
        self.classes.involve(txn) || self.duplicates.concerns(shapes, txn)
    }

    pub fn must_read(&self, shapes: &TableShapes, span: &Span) -> Result<bool> {
        if span.as_one().is_none_or(|whole| self.needs(shapes, &whole)) {
            return Ok(true);
        }
        let only_rows = self.schema_mapping.wanted_schema.changed.is_empty() && self.seeded.is_empty();
        shapes.view.may_hold(span, |table| match shapes.root(table) {
            _ if self.is_watched(shapes, table) => Sought::Everything,
            _ if !self.is_followed(shapes, table) => Sought::Nothing,
            root if only_rows && shapes.roots(table).eq([root]) && !self.renumbering.concerns(root) => {
                self.keys.sought(shapes.view.catalog(), (table, root), span)
            }
            _ => Sought::Everything,
        })
    }
}
