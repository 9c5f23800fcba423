//! How many rows a transaction usually writes to each table, over the whole journal.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::journal::{View, Window};
use crate::model::{Oid, Op};

/// Fewer transactions than this say nothing about what is usual.
const SAMPLES: u64 = 20;

pub struct Usual(BTreeMap<(Oid, Op), Option<u64>>);

fn median(sizes: &[u64; 64]) -> Option<u64> {
    let total = sizes.iter().sum::<u64>();
    let mut seen = 0;
    let middle = sizes.iter().position(|count| {
        seen += count;
        2 * seen >= total
    });
    if total >= SAMPLES { middle.map(|size| 1 << size) } else { None }
}

impl Usual {
    pub fn read(view: &View) -> Result<Self> {
        let mut sizes: BTreeMap<(Oid, Option<Op>), [u64; 64]> = BTreeMap::new();
        for span in view.spans(&Window::default())? {
            for (work, tally) in span?.activity.work.iter().filter(|(work, _)| !work.is_undo && work.op < Op::Truncate)
            {
                for op in [Some(work.op), None] {
                    let sum = sizes.entry((work.table, op)).or_insert([0; 64]);
                    sum.iter_mut().zip(&tally.sizes).for_each(|(sum, count)| *sum += count);
                }
            }
        }
        let usual = |((table, op), own): (&(Oid, Option<Op>), _)| {
            Some(((*table, (*op)?), median(own).or_else(|| median(&sizes[&(*table, None)]))))
        };
        Ok(Self(sizes.iter().filter_map(usual).collect()))
    }

    /// For that operation, or else for any. `None` if the table is too seldom written.
    pub fn of(&self, table: Oid, op: Op) -> Option<u64> {
        self.0.get(&(table, op)).copied().flatten()
    }

    /// `uniform` is the most rows that got one value in a column.
    pub fn is_unusual(&self, table: Oid, op: Op, rows: u64, uniform: u64) -> bool {
        match self.of(table, op) {
            Some(usual) => rows >= 10 * usual || uniform >= 100.min(3 * usual),
            None => rows >= if op == Op::Insert { 100 } else { 2 },
        }
    }
}
