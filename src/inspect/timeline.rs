//! Changes over time, by table and operation, with the commands and gaps among them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::reader::Reader;
use super::summary_filter::{SummaryFilter, gap_start};
use crate::error::Result;
use crate::journal::Span;
use crate::model::{Note, Oid, Op, Xid};
use crate::select::Selection;

/// The lengths that a bucket can have, in milliseconds. Beyond them come whole days.
const STEPS: [i64; 22] = [
    10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 15_000, 30_000, 60_000, 120_000, 300_000, 600_000, 900_000,
    1_800_000, 3_600_000, 7_200_000, 21_600_000, 43_200_000,
];
const DAY: i64 = 86_400_000;
const LISTED_TABLES: usize = 30;
/// So many transactions are looked at for marks, the newest first.
const EXAMINED: u64 = 400_000;

/// Each list has the rows of every bucket.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Series {
    /// Null for the sum of the tables beyond the busiest 30.
    pub table: Option<String>,
    pub inserts: Vec<u64>,
    pub updates: Vec<u64>,
    pub deletes: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MarkKind {
    SchemaChange,
    Truncate,
    Undo,
}

/// The first of its kind in a bucket.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct TimelineMark {
    pub kind: MarkKind,
    pub xid: Xid,
    pub time: DateTime<Utc>,
    pub text: String,
    /// How many of that kind the bucket has.
    pub count: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TimelineGap {
    /// The last commit before it.
    pub since: DateTime<Utc>,
    pub until: DateTime<Utc>,
    pub reason: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Timeline {
    /// Where the first bucket starts.
    pub since: DateTime<Utc>,
    pub bucket_milliseconds: i64,
    pub buckets: usize,
    /// The busiest first.
    pub tables: Vec<Series>,
    pub marks: Vec<TimelineMark>,
    pub gaps: Vec<TimelineGap>,
}

impl Series {
    fn new(table: Option<String>, buckets: usize) -> Self {
        Self { table, inserts: vec![0; buckets], updates: vec![0; buckets], deletes: vec![0; buckets] }
    }

    fn all(&self) -> impl Iterator<Item = &u64> {
        self.inserts.iter().chain(&self.updates).chain(&self.deletes)
    }

    fn absorb(&mut self, other: &Self) {
        self.inserts
            .iter_mut()
            .chain(&mut self.updates)
            .chain(&mut self.deletes)
            .zip(other.all())
            .for_each(|(sum, rows)| *sum += rows);
    }
}

impl Reader<'_> {
    /// It has at most `most` buckets, each of a round length.
    pub fn timeline(&mut self, selection: (&Selection, &[Selection]), most: usize) -> Result<Timeline> {
        let summary_filter = self.summary_filter(selection)?;
        let times = &summary_filter.window().times;
        let view = self.view.clone();
        let oldest = view
            .spans(&Default::default())?
            .next()
            .transpose()?
            .and_then(|span| DateTime::from_timestamp_micros(*span.micros.start()));
        let begin = oldest.unwrap_or(view.start().1);
        let end = view.last_commit_time().unwrap_or(begin).max(if self.freshness.current { Utc::now() } else { begin });
        let first = (*times.start()).max(begin).min(*times.end());
        let (first, last) = (first.timestamp_millis(), (*times.end()).min(end).max(first).timestamp_millis());
        let count = |step: i64| (last.div_euclid(step) - first.div_euclid(step)) as usize + 1;
        let mut steps = STEPS.into_iter().chain(std::iter::successors(Some(DAY), |step| Some(step * 2)));
        let step = steps.find(|step| count(*step) <= most.max(2)).expect("the steps do not end");
        let start = first.div_euclid(step) * step;
        let buckets = count(step);
        let bucket = |micros: i64| ((micros / 1000 - start) / step).clamp(0, buckets as i64 - 1) as usize;

        let mut leaves: BTreeMap<Oid, Series> = BTreeMap::new();
        self.pieces(
            &summary_filter,
            |span| bucket(*span.micros.start()) == bucket(*span.micros.end()),
            &mut |piece| {
                if piece.op < Op::Truncate {
                    let Series { inserts, updates, deletes, .. } =
                        leaves.entry(piece.table).or_insert_with(|| Series::new(None, buckets));
                    [inserts, updates, deletes][piece.op as usize][bucket(piece.micros)] += piece.rows;
                }
            },
        )?;
        let mut roots: BTreeMap<String, Series> = BTreeMap::new();
        for (leaf, series) in leaves {
            let name = view.catalog().name(view.catalog().root(leaf));
            roots.entry(name.clone()).or_insert_with(|| Series::new(Some(name), buckets)).absorb(&series);
        }
        let mut tables: Vec<Series> = roots.into_values().collect();
        tables.sort_by_cached_key(|series| Reverse(series.all().sum::<u64>()));
        if tables.len() > LISTED_TABLES {
            let mut rest = Series::new(None, buckets);
            tables.drain(LISTED_TABLES..).for_each(|series| rest.absorb(&series));
            tables.push(rest);
        }
        let gap = |gap: crate::model::Gap| {
            Ok(TimelineGap { since: gap_start(&view, &gap)?, until: gap.until, reason: gap.reason })
        };
        Ok(Timeline {
            since: DateTime::from_timestamp_millis(start).unwrap_or_default(),
            bucket_milliseconds: step,
            buckets,
            tables,
            marks: self.marks(&summary_filter, bucket)?,
            gaps: summary_filter.gaps(&view)?.into_iter().map(gap).collect::<Result<_>>()?,
        })
    }

    /// They are chosen by time and table alone, as they explain what happens to the rows.
    fn marks(&mut self, summary_filter: &SummaryFilter, bucket: impl Fn(i64) -> usize) -> Result<Vec<TimelineMark>> {
        let view = self.view.clone();
        let include = &summary_filter.selector.include;
        let has_marks = |span: &Span| {
            span.activity
                .work
                .keys()
                .any(|work| (work.is_undo || work.op >= Op::Truncate) && include.admits_table(work.table))
        };
        let mut marks: BTreeMap<(usize, MarkKind), TimelineMark> = BTreeMap::new();
        for (examined, entry) in (0..).zip(view.entries_where(summary_filter.window().clone(), has_marks)?.rev()) {
            if examined > EXAMINED {
                self.warn(["only the newest schema changes are marked; narrow the time to see the others".into()]);
                break;
            }
            let txn = entry?.txn;
            for (_, note) in txn.notes.iter().rev() {
                let (kind, text) = match note {
                    Note::Undo(mark) => (MarkKind::Undo, format!("UNDO (plan {})", mark.plan)),
                    _ if txn.mark().is_some() => continue,
                    Note::Truncate(table) if include.admits_table(*table) => {
                        (MarkKind::Truncate, format!("TRUNCATE {}", view.catalog().name(*table)))
                    }
                    Note::Schema(change) => match &change.command {
                        Some(command) if change.touched().chain([0]).any(|table| include.admits_table(table)) => {
                            (MarkKind::SchemaChange, command.describe())
                        }
                        _ => continue,
                    },
                    _ => continue,
                };
                let place = (bucket(txn.time.timestamp_micros()), kind);
                let count = marks.get(&place).map_or(1, |later| later.count + 1);
                marks.insert(place, TimelineMark { kind, xid: txn.xid, time: txn.time, text, count });
            }
        }
        Ok(marks.into_values().collect())
    }
}
