//! Counts, for each transaction, the rows in which each column changed.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::model::{Changed, ColumnWatch, Encoding, Layout, Oid, RowChange, TableDef};

/// A layout that the transaction has updated, with the number of each of its columns.
struct Watched {
    layout: Arc<Layout>,
    def: Arc<TableDef>,
    watches: Vec<ColumnWatch>,
}

#[derive(Default)]
pub struct Columns {
    encoding: Encoding,
    open: FxHashMap<Oid, Watched>,
    done: Vec<Changed>,
}

fn close(Watched { layout, def, watches }: Watched, encoding: Encoding, done: &mut Vec<Changed>) {
    let finish = |(watch, sent): (ColumnWatch, &crate::model::LayoutColumn)| {
        let changed = watch.finish(layout.table, 0, encoding)?;
        Some(Changed { column: def.column_named(&sent.name)?.number, ..changed })
    };
    done.extend(watches.into_iter().zip(&layout.columns).filter_map(finish));
}

impl Columns {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, ..Self::default() }
    }

    pub fn take(&mut self, row: &RowChange, def: &Arc<TableDef>) {
        let Some((before, after)) = row.before.as_ref().zip(row.after.as_ref()) else { return };
        let fresh = || Watched {
            layout: row.layout.clone(),
            def: def.clone(),
            watches: row.layout.columns.iter().map(|_| ColumnWatch::default()).collect(),
        };
        let watched = self.open.entry(def.oid).or_insert_with(fresh);
        if !Arc::ptr_eq(&watched.layout, &row.layout) && watched.layout != row.layout {
            close(std::mem::replace(watched, fresh()), self.encoding, &mut self.done);
        }
        ColumnWatch::update(&mut watched.watches, before, after);
    }

    pub fn finish(&mut self) -> Vec<Changed> {
        self.open.drain().for_each(|(_, watched)| close(watched, self.encoding, &mut self.done));
        self.done.sort_by_key(|changed| (changed.table, changed.column));
        // A column comes twice if its table was altered between two updates.
        self.done.dedup_by(|later, first| {
            let same = (later.table, later.column) == (first.table, first.column);
            if same {
                first.rows += later.rows;
                first
                    .uniform
                    .take_if(|uniform| later.uniform.as_ref().is_none_or(|other| other.value != uniform.value));
            }
            same
        });
        std::mem::take(&mut self.done)
    }
}
