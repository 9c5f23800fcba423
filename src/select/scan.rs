//! Finds the changes that a selector matches.

use std::{cell::Cell, ops::ControlFlow, rc::Rc, sync::Arc};

use super::filter::{Filter, Selector};
use crate::error::Result;
use crate::journal::{Entry, View};
use crate::model::{ChangeSet, Encoding, Image, Note, Oid, Op, Transaction, image_size};
use crate::repair::TableShape;
use crate::rows::{Converter, Item, SchemaMapping, Step, TableShapes};

/// A row before and after a change.
pub type Images<'a> = [Option<&'a Image>; 2];

/// Evaluates `--where`, which only a server can.
pub trait Predicates {
    /// For each change, whether one of its images satisfies the predicate, which may name both as `old` and `new`.
    fn test(&mut self, shape: &TableShape, predicate: &str, changes: &[Images]) -> Result<Vec<bool>>;

    fn converter(&self, encoding: Encoding) -> Rc<dyn Converter>;
}

/// How much a caller needs to know. Less lets the scan go by a transaction's counts, without reading its rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Transactions,
    Changes,
}

pub enum Hit {
    /// Every event of the transaction; for [`Detail::Transactions`], at least one.
    Whole,
    /// With the numbers of the selected columns, when the selection takes only some of an update's.
    Part(Item, Option<Vec<i16>>),
}

/// So many items, or bytes of them, wait for one question to the server.
const PENDING_ITEMS: usize = 5000;
const PENDING_BYTES: usize = 4 << 20;

impl Selector {
    fn filters(&self) -> impl Iterator<Item = &Filter> {
        std::iter::once(&self.include).chain(&self.except)
    }

    /// Whether all of the transaction is selected, or none of it, if its counts alone can tell.
    fn glance(&self, view: &View, txn: &Transaction, detail: Detail) -> Option<bool> {
        if !self.include.admits(txn) {
            return Some(false);
        }
        let groups: Vec<&Filter> = self.except.iter().filter(|group| group.admits(txn)).collect();
        let notes = txn.notes.iter().filter(|(_, note)| !matches!(note, Note::Label(_) | Note::Peer(_)));
        let mut verdicts = notes.map(|(_, note)| Some(self.picks_note(txn, note).is_some())).collect::<Vec<_>>();
        for (table, counts) in &txn.counts {
            // A move between partitions is an update, though it is counted as a delete and an insert.
            let may_move = view.catalog().root(*table) != *table;
            for (op, _) in counts.by_op().into_iter().filter(|(_, n)| *n > 0) {
                let sure = |filter: &Filter| {
                    let narrows = !filter.ops.is_empty() || filter.window.tables.is_some() || filter.columns.is_some();
                    let admitted = filter.admits_row(*table, op);
                    (!(may_move && narrows || admitted && filter.looks_at_values())).then_some(admitted)
                };
                verdicts.push(match sure(&self.include) {
                    Some(true) => groups.iter().try_fold(true, |kept, group| Some(kept && !sure(group)?)),
                    other => other,
                });
            }
        }
        if detail == Detail::Transactions && verdicts.contains(&Some(true)) {
            return Some(true);
        }
        verdicts.into_iter().reduce(|a, b| if a == b { a } else { None }).flatten()
    }

    /// If the note is selected, the tables of it that are.
    pub fn picks_note(&self, txn: &Transaction, note: &Note) -> Option<Vec<Oid>> {
        let mut tables = self.include.note_tables(note)?;
        let groups = self.except.iter().filter(|group| group.admits(txn) && group.predicate.is_none());
        let spared: Vec<_> = groups.filter_map(|group| group.note_tables(note)).collect();
        tables.retain(|table| !spared.iter().flatten().any(|other| other == table));
        (spared.is_empty() || !tables.is_empty()).then_some(tables)
    }

    /// Visits what is selected in `entries`, in their order.
    pub fn scan(
        &self,
        view: &View,
        entries: impl Iterator<Item = Result<Entry>>,
        predicates: &mut dyn Predicates,
        detail: Detail,
        mut visit: impl FnMut(&Arc<Transaction>, Hit) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let asks = self.filters().any(|filter| filter.predicate.is_some());
        let shapes = TableShapes::through(
            view,
            Rc::new(SchemaMapping::plain(view, asks.then(|| predicates.converter(view.catalog().encoding)))),
        );
        let limit = if asks { PENDING_ITEMS } else { 100 };
        let mut pending = Vec::new();
        let mut bytes = 0;
        let last_hit = Cell::new(None);
        let mut visit = |txn: &Arc<Transaction>, hit| {
            last_hit.set(Some(txn.lsn));
            visit(txn, hit)
        };
        for entry in entries {
            let entry = entry?;
            let items: &mut dyn Iterator<Item = Result<Option<Item>>> = match self.glance(view, &entry.txn, detail) {
                Some(false) => continue,
                Some(true) => &mut std::iter::once(Ok(None)),
                None => &mut shapes.items(&entry).map(|item| item.map(Some)),
            };
            for item in items.take_while(|_| detail == Detail::Changes || last_hit.get() != Some(entry.txn.lsn)) {
                let item = item?;
                if let Some(Item::Step(step)) = &item {
                    bytes += step.before.iter().chain(&step.after).map(image_size).sum::<usize>();
                }
                pending.push((entry.txn.clone(), item));
                if pending.len() >= limit || bytes >= PENDING_BYTES {
                    bytes = 0;
                    if self.decide(&mut pending, predicates, &mut visit)?.is_break() {
                        return Ok(());
                    }
                }
            }
        }
        self.decide(&mut pending, predicates, &mut visit).map(drop)
    }

    fn decide(
        &self,
        pending: &mut Vec<(Arc<Transaction>, Option<Item>)>,
        predicates: &mut dyn Predicates,
        visit: &mut impl FnMut(&Arc<Transaction>, Hit) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let matched: Vec<Vec<bool>> =
            self.filters().map(|filter| matches(filter, pending, predicates)).collect::<Result<_>>()?;
        for (at, (txn, item)) in pending.drain(..).enumerate() {
            let mut groups =
                self.except.iter().zip(&matched[1..]).filter(|(_, matched)| matched[at]).map(|(group, _)| group);
            let hit = match item {
                None => Some(Hit::Whole),
                Some(Item::Note(n)) => self.picks_note(&txn, &txn.notes[n].1).map(|_| Hit::Part(Item::Note(n), None)),
                Some(_) if !matched[0][at] => None,
                Some(Item::Step(step)) => self.cells(&step, groups).map(|cells| Hit::Part(Item::Step(step), cells)),
                // Its values are unknown, so only a group that ignores them can leave it out.
                Some(item) => groups.all(Filter::looks_at_values).then_some(Hit::Part(item, None)),
            };
            if let Some(hit) = hit
                && visit(&txn, hit)?.is_break()
            {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// What the columns of the selection and of the matching groups leave of a step: nothing, all, or some cells.
    fn cells<'a>(&self, step: &Step, groups: impl Iterator<Item = &'a Filter>) -> Option<Option<Vec<i16>>> {
        let groups: Vec<&Filter> = groups.collect();
        let is_whole = |filter: &Filter| {
            let has_step = |changes: &ChangeSet| step.ids().any(|id| changes.has(id));
            filter.columns.is_none() && filter.changes.as_ref().is_none_or(has_step)
        };
        if groups.iter().any(|group| is_whole(group)) {
            return None;
        } else if is_whole(&self.include) && (groups.is_empty() || step.op() != Op::Update) {
            return Some(None);
        }
        let takes = |filter: &Filter, number: i16| {
            filter.columns.as_ref().is_none_or(|columns| columns.contains(&(step.shape.oid, number)))
                && filter.changes.as_ref().is_none_or(|changes| changes.has_cell(step.id, number))
        };
        let wanted = |number: &i16| takes(&self.include, *number) && !groups.iter().any(|group| takes(group, *number));
        let cells: Vec<i16> = step.changed().map(|column| step.shape.columns[column].number).filter(wanted).collect();
        (!cells.is_empty()).then(|| (cells.len() < step.changed().count()).then_some(cells))
    }
}

/// For each pending row change, whether the filter matches it, columns aside.
fn matches(
    filter: &Filter,
    pending: &[(Arc<Transaction>, Option<Item>)],
    predicates: &mut dyn Predicates,
) -> Result<Vec<bool>> {
    let mut evaluator: Vec<(&TableShape, Vec<usize>, Vec<Images>)> = Vec::new();
    let mut matched = vec![false; pending.len()];
    for (at, (txn, item)) in pending.iter().enumerate() {
        match item {
            Some(Item::Unreadable { table, op, .. }) => {
                matched[at] = filter.admits(txn) && filter.admits_row(*table, *op)
            }
            Some(Item::Step(step))
                if filter.admits(txn) && step.leaves.iter().any(|leaf| filter.admits_row(*leaf, step.op())) =>
            {
                if filter.predicate.is_none() {
                    matched[at] = true;
                    continue;
                }
                let table = evaluator.iter().position(|(shape, ..)| shape.oid == step.shape.oid).unwrap_or_else(|| {
                    evaluator.push((&step.shape, Vec::new(), Vec::new()));
                    evaluator.len() - 1
                });
                evaluator[table].1.push(at);
                evaluator[table].2.push([step.before.as_ref(), step.after.as_ref()]);
            }
            _ => {}
        }
    }
    for (shape, places, images) in evaluator {
        let answers = predicates.test(shape, filter.predicate.as_deref().unwrap_or_default(), &images)?;
        places.into_iter().zip(answers).for_each(|(at, satisfied)| matched[at] |= satisfied);
    }
    Ok(matched)
}
