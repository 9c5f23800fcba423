//! Counts the rows behind some changes, so that a row which changed twice counts once.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use roaring::{RoaringBitmap, RoaringTreemap};
use rustc_hash::FxHashMap;

use super::reader::Reader;
use super::summary_filter::SummaryFilter;
use crate::error::Result;
use crate::journal::{Event, Window};
use crate::model::{EventId, Image, SentRow, any_within, enclosing};
use crate::rows::Item;
use crate::select::{Detail, Hit};

/// The rows are read and their keys held in memory, which for more changes would make a report slow.
pub const MOST_CHANGES: u64 = 500_000;

/// Rows go by numbers of their own.
#[derive(Default)]
pub struct TableRows {
    pub all: RoaringBitmap,
    pub by_column: BTreeMap<String, RoaringBitmap>,
}

#[derive(Default)]
struct Numbering {
    /// In a table without a key, several rows can look alike.
    by_identity: FxHashMap<u64, Vec<u32>>,
    last: u32,
}

impl Numbering {
    fn number(&mut self, row: &SentRow) -> u32 {
        let identity = |image: &Image| row.identity(image) as u64;
        // A key that is deleted and inserted again, as in a move between partitions, is one row.
        let has_key = row.top.key.is_some();
        let [before, after] = [&row.change.before, &row.change.after].map(|image| image.as_ref().map(identity));
        let known = before.or(after.filter(|_| has_key)).and_then(|old| self.by_identity.get_mut(&old)?.pop());
        let number = known.unwrap_or_else(|| {
            self.last += 1;
            self.last
        });
        if let Some(new) = after.or(before.filter(|_| has_key)) {
            self.by_identity.entry(new).or_insert_with(|| Vec::with_capacity(1)).push(number);
        }
        number
    }
}

impl Reader<'_> {
    /// By the name of each top table.
    pub(super) fn distinct_rows(&mut self, summary_filter: &SummaryFilter) -> Result<BTreeMap<String, TableRows>> {
        let mut selected = RoaringTreemap::new();
        let entries = summary_filter.entries(&self.view, 0..EventId::MAX)?;
        self.scan(summary_filter, entries, Detail::Changes, |txn, hit| {
            match hit {
                Hit::Whole => _ = selected.insert_range(txn.events.clone()),
                Hit::Part(Item::Step(step), _) => selected.extend(step.ids()),
                Hit::Part(Item::Unreadable { id, .. } | Item::Doomed { id, .. }, _) => _ = selected.insert(id),
                Hit::Part(Item::Note(_), _) => {}
            }
            Ok(ControlFlow::Continue(()))
        })?;
        let catalog = self.view.catalog();
        let (mut numbering, mut by_table) =
            (Numbering::default(), BTreeMap::<_, (RoaringBitmap, BTreeMap<i16, RoaringBitmap>)>::new());
        for entry in self.view.entries(Window { events: enclosing(&selected), ..summary_filter.window().clone() })? {
            let entry = entry?;
            self.check_cancelled()?;
            for event in entry.events().take_while(|_| any_within(&selected, &entry.txn.events)) {
                if let (id, Event::Row(change)) = event?
                    && let Some(row) = SentRow::new(catalog, id, &change).filter(|_| selected.contains(id))
                {
                    let number = numbering.number(&row);
                    let (all, by_column) = by_table.entry(row.top.oid).or_default();
                    all.insert(number);
                    row.changed().for_each(|column| _ = by_column.entry(column.number).or_default().insert(number));
                }
            }
        }
        let mut tables = BTreeMap::<String, TableRows>::new();
        for (table, (all, by_column)) in by_table {
            let rows = tables.entry(catalog.name(catalog.root(table))).or_default();
            rows.all |= all;
            for (number, own) in by_column {
                *rows.by_column.entry(catalog.column_name(table, number)).or_default() |= own;
            }
        }
        Ok(tables)
    }
}
