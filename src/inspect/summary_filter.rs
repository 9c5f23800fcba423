//! A selection applied to figures instead of rows, so that most of the journal need not be opened.
//!
//! Where a span's activity or a transaction's counts decide, they are used, and rows are read only for the rest.
//! Figures count a row that moved to another partition as a delete and an insert.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::error::Result;
use crate::journal::{Entry, Span, View, Window};
use crate::model::{Author, EventId, Gap, Lsn, Oid, Op, TableDef, Transaction, Version, words};
use crate::select::{Filter, Selection, Selector};

pub struct SummaryFilter {
    pub selector: Selector,
    /// The selected columns by the tables that hold rows, and those that have had the same names.
    columns: Option<BTreeSet<(Oid, i16)>>,
    partitions: BTreeSet<Oid>,
    /// Only rows can tell how many of them are selected.
    pub needs_rows: bool,
}

/// Some selected work of one kind.
pub struct Piece<'a> {
    pub micros: i64,
    pub table: Oid,
    pub op: Op,
    pub author: Option<&'a Author>,
    pub rows: u64,
    /// For updates, the rows in which each column changed.
    pub columns: &'a [(i16, u64)],
}

impl SummaryFilter {
    pub fn new(view: &View, (select, except): (&Selection, &[Selection])) -> Result<Self> {
        let selector = Selector::resolve(view, select, except)?;
        let catalog = view.catalog();
        let defs = || catalog.all().flatten().map(|version| &version.def);
        let columns = selector.include.columns.as_ref().map(|wanted| {
            let named = |(root, number): &(Oid, i16)| {
                catalog
                    .versions(*root)
                    .iter()
                    .filter_map(|then| Some((*root, &then.def.column(*number)?.name)))
                    .collect::<Vec<_>>()
            };
            let names: BTreeSet<_> = wanted.iter().flat_map(named).collect();
            let all = defs().flat_map(|def| def.columns.iter().map(move |column| (def, column)));
            let kept = all.filter(|(def, column)| names.contains(&(def.root, &column.name)));
            kept.map(|(def, column)| (def.oid, column.number)).collect::<BTreeSet<_>>()
        });
        let several = columns.iter().flatten().zip(columns.iter().flatten().skip(1)).any(|(a, b)| a.0 == b.0);
        let needs_rows =
            several || selector.include.predicate.is_some() || selector.except.iter().any(Filter::looks_at_values);
        let partitions = defs().filter(|def| def.root != def.oid).map(|def| def.oid).collect();
        Ok(Self { selector, columns, partitions, needs_rows })
    }

    pub fn window(&self) -> &Window {
        &self.selector.include.window
    }

    /// Says so if the selection names a start, and work from then on has been discarded.
    pub fn cut(&self, view: &View) -> Option<String> {
        self.selector.is_cut(view).then(|| view.horizon().describe())
    }

    /// Those in which selected work may have committed.
    pub fn gaps(&self, view: &View) -> Result<Vec<Gap>> {
        let window = self.window();
        let mut found = Vec::new();
        if self.selector.include.xids.is_none() {
            for gap in view.history().gaps.iter() {
                let overlaps = *window.lsns.start() <= gap.to_lsn
                    && gap.from_lsn <= *window.lsns.end()
                    && *window.times.start() <= gap.until;
                found.extend((overlaps && gap_start(view, gap)? <= *window.times.end()).then(|| gap.clone()));
            }
        }
        Ok(found)
    }

    /// Names the selected tables whose changes the journal does not all hold. One that is excluded or unlogged counts
    /// only if tables are named.
    pub fn lapses(&self, view: &View) -> Option<String> {
        let Selector { include, except } = &self.selector;
        let catalog = view.catalog();
        let is_asked =
            |table: Oid| include.admits_table(table) && !except.iter().any(|group| group.covers_table(table));
        let is_lapse = |def: &TableDef| {
            !def.partitioned && def.membership.is_none() && (include.window.tables.is_some() || !def.is_left_out())
        };
        let exposed = catalog.all().filter(|versions| is_asked(versions[0].def.oid)).filter(|versions| {
            let protected =
                versions.iter().find(|version| version.def.membership.is_some()).map_or(0, |first| first.since);
            in_force(versions, &include.window)
                .any(|version| version.since >= protected && !version.dropped && is_lapse(&version.def))
        });
        let exposed = words::list(exposed.map(|versions| catalog.name(versions[0].def.oid)));
        (!exposed.is_empty()).then(|| format!("not protected throughout, so changes may be missing: {exposed}"))
    }

    fn narrows(&self) -> bool {
        !self.selector.include.ops.is_empty() || self.columns.is_some()
    }

    fn may_be(&self, table: Oid, op: Op, mut columns: impl Iterator<Item = i16>) -> bool {
        let include = &self.selector.include;
        include.admits_row(table, op)
            && self.columns.as_ref().is_none_or(|wanted| columns.any(|column| wanted.contains(&(table, column))))
            || op == Op::Delete && self.partitions.contains(&table) && include.admits_row(table, Op::Update)
            || op == Op::Insert
                && self.partitions.contains(&table)
                && include.admits_row(table, Op::Update)
                && include.window.tables.is_some()
    }

    pub fn may_hold(&self, span: &Span) -> bool {
        let mut work = span.activity.work.iter();
        self.selector.include.may_admit(span)
            && (!self.narrows()
                || work.any(|(work, tally)| {
                    self.may_be(work.table, work.op, tally.columns.iter().map(|(column, _)| *column))
                }))
    }

    pub fn may_match(&self, txn: &Transaction) -> bool {
        let columns = |table| txn.changed_in(table).iter().map(|changed| changed.column);
        !self.narrows() || txn.work().any(|(table, op, _)| self.may_be(table, op, columns(table)))
    }

    /// The transactions among these events that may hold selected work, oldest first.
    pub fn entries<'a>(
        &'a self,
        view: &View,
        events: Range<EventId>,
    ) -> Result<impl DoubleEndedIterator<Item = Result<Entry>> + use<'a>> {
        view.entries_where(Window { events, ..self.window().clone() }, |span| self.may_hold(span))
    }

    /// Whether some of a transaction's work is selected, values aside.
    pub fn admits(&self, txn: &Transaction, table: Oid, op: Op) -> bool {
        let holds = |filter: &Filter| filter.admits_row(table, op) && filter.admits(txn);
        holds(&self.selector.include)
            && !self.selector.except.iter().any(|group| !group.looks_at_values() && holds(group))
    }

    pub fn admits_column(&self, table: Oid, column: i16) -> bool {
        self.columns.as_ref().is_none_or(|wanted| wanted.contains(&(table, column)))
    }

    /// Passes on what the selected column, if there is one, leaves of a piece.
    pub(super) fn offer(&self, piece: Piece, visit: &mut dyn FnMut(&Piece)) {
        match piece.columns.iter().find(|(column, _)| self.admits_column(piece.table, *column)) {
            _ if self.columns.is_none() => visit(&piece),
            Some(only) => visit(&Piece { rows: only.1, columns: &[*only], ..piece }),
            None => {}
        }
    }

    pub(super) fn pieces_of(&self, txn: &Transaction, columns: &mut Vec<(i16, u64)>, visit: &mut dyn FnMut(&Piece)) {
        let micros = txn.time.timestamp_micros();
        let author = txn.author.as_deref();
        for (table, op, rows) in txn.work().filter(|(table, op, _)| self.admits(txn, *table, *op)) {
            columns.clear();
            if op == Op::Update {
                columns.extend(txn.changed_in(table).iter().map(|changed| (changed.column, changed.rows)));
            }
            self.offer(Piece { micros, table, op, author, rows, columns }, visit);
        }
    }
}

/// The versions of a table under which a change in the window may have been made.
pub fn in_force<'a>(versions: &'a [Version], window: &'a Window) -> impl Iterator<Item = &'a Version> {
    let has_begun = |version: &Version| version.lsn <= *window.lsns.end() && version.time <= *window.times.end();
    let is_over = |next: &Version| next.lsn < *window.lsns.start() || next.time < *window.times.start();
    let held = move |(at, version): &(usize, &Version)| {
        (*at == 0 || has_begun(version)) && !versions.get(at + 1).is_some_and(is_over)
    };
    versions.iter().enumerate().filter(held).map(|(_, version)| version)
}

/// When the last transaction before a gap committed.
pub fn gap_start(view: &View, gap: &Gap) -> Result<chrono::DateTime<chrono::Utc>> {
    let last = view.entries(Window { lsns: Lsn(0)..=gap.from_lsn, ..Window::default() })?.next_back().transpose()?;
    Ok(last.map_or(view.start().1, |last| last.txn.time))
}
