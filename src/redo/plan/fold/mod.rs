//! Folds a run of transactions into one write for each row of the target.
//!
//! Only the cells that a change changed are written: its whole after image still carries what was left out.
//!
//! Folding hides the states in between, and the target might have rejected one of those. That can happen only where
//! it is known to differ, so there the fold reports a hazard, and the batch is cut before that transaction.

mod lookup;
mod obstacles;
mod references;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use roaring::{RoaringBitmap, RoaringTreemap};
use rustc_hash::FxHashMap;

use super::binding::{Binding, Route};
use super::diverged::{DivergedRows, Identity};
use super::ledger::Ledger;
use super::row::{Call, Disposition, Row};
use crate::error::Result;
use crate::journal::Entry;
use crate::model::{ChangeSet, EventId, Image, Note, Oid, Op, Relay, Transaction, Xid};
use crate::redo::peer::plan::sections::{Remarks, sections};
use crate::redo::peer::plan::{PeerWrites, Winner};
use crate::repair::{RowIdentity, SetAsideKind, SetAsideReason, TableShape};
use crate::rows::{Item, Step, TableShapes};
use crate::spill::{HashFile, RowId, Store};
use references::Reference;

/// What only the target can tell.
pub trait TargetCatalog {
    fn binding(&mut self, source: &Arc<TableShape>, leaf: Oid) -> Result<Rc<Binding>>;
    /// Whether the redo has nothing to do with the table.
    fn ignores(&self, table: Oid) -> bool;
    /// How many of its rows have this look. `None` until it has been asked, after which the fold is repeated.
    fn count(&mut self, binding: &Binding, look: u128) -> Option<i64>;
}

pub struct Context<'a> {
    pub shapes: &'a TableShapes,
    pub target_catalog: &'a mut dyn TargetCatalog,
    pub diverged: &'a mut DivergedRows,
    /// For a two-way follower.
    pub peer_writes: Option<&'a mut PeerWrites>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// The transactions are new to the target.
    Live,
    /// It has come past them. What is given as `retried` is applied now.
    Past,
}

struct Table {
    identity: Identity,
    /// It, or a table that it shares a foreign key with, differs in the target.
    unsettled: bool,
    references: Vec<Reference>,
}

pub struct RedoFold {
    pub ledger: Ledger,
    pub mode: Mode,
    retried: ChangeSet,
    pub aside: ChangeSet,
    /// Every event that is skipped, set aside or retried, in whole or in part.
    pub special: RoaringTreemap,
    tables: BTreeMap<Oid, Rc<Table>>,
    pub bindings: BTreeMap<usize, Rc<Binding>>,
    pub store: Store<Row>,
    /// For each binding, the rows that have a change to apply.
    pub rows: BTreeMap<usize, RoaringBitmap>,
    pub calls: Store<Call>,
    /// The rows that have diverged, now or earlier.
    straying: RoaringBitmap,
    /// The diverged rows that have come into the batch, and for a key that has many, the last of them.
    taken: RoaringBitmap,
    cursors: FxHashMap<u128, RowId>,
    /// What the batch adds to the diverged rows' claims.
    claims: HashFile,
    /// The first transaction to insert or delete a row, or to write a watched column.
    first_shaping: Option<Xid>,
    /// The last delete that may have been half of a move of a diverged row to another partition.
    doubtful_move: Option<EventId>,
    pub hazard: Option<Xid>,
    /// Whether it has set anything aside.
    pub found_misfits: bool,
    /// The rows that collided, with what settled each; `None` for its delta columns.
    pub collided: BTreeMap<RowId, Option<Winner>>,
}

/// Keeps a deleted row apart from the one that has its key now.
const DELETED: u128 = 1 << 100;
/// Keeps the rows of a multiset that are themselves in the target apart from their straying look-alikes.
const PLAIN: u128 = 1 << 101;

/// A row, with its id and its queue if it is in the batch already.
type Found = (Option<(RowId, u128)>, Row);

impl RedoFold {
    pub fn new(ledger: Ledger, mode: Mode, retried: ChangeSet, scratch: &Path) -> Self {
        let mut aside = ledger.pending();
        aside.extend(&ledger.discarded);
        let special = aside.ids() | ledger.skipped.ids() | retried.ids();
        let (tables, bindings, rows, straying, taken, cursors, first_shaping, doubtful_move, hazard) =
            Default::default();
        Self {
            store: Store::new(scratch),
            calls: Store::new(scratch),
            claims: HashFile::new(scratch.into(), 4 << 20),
            found_misfits: false,
            collided: BTreeMap::new(),
            ledger,
            mode,
            retried,
            aside,
            special,
            tables,
            bindings,
            rows,
            straying,
            taken,
            cursors,
            first_shaping,
            doubtful_move,
            hazard,
        }
    }

    pub fn disposition(&self, id: EventId, column: Option<i16>, base: Disposition) -> Disposition {
        let holds = |set: &ChangeSet| column.map_or_else(|| set.has(id), |column| set.has_cell(id, column));
        match () {
            () if !self.special.contains(id) => base,
            () if holds(&self.ledger.skipped) => Disposition::Skipped,
            () if holds(&self.aside) => Disposition::Aside,
            () if holds(&self.retried) => Disposition::Apply,
            () => base,
        }
    }

    /// Folds some of a transaction's events. With `held`, the target has that transaction already.
    pub fn take(&mut self, cx: &mut Context, entry: &Entry, events: Range<EventId>, held: bool) -> Result<()> {
        let base = if held || self.mode == Mode::Past { Disposition::Done } else { Disposition::Apply };
        let is_peer = cx.peer_writes.is_some() && entry.txn.is_from_peer();
        // Of a transaction that is no delivery, only notes can be due.
        let rows = if is_peer && sections(&entry.txn).next().is_none() { Disposition::Done } else { base };
        let remarks = Remarks::of(&cx.shapes.view, &entry.txn, &events);
        if cx.peer_writes.is_some() {
            self.list_dropped(cx, entry, &events, rows)?;
        }
        for item in cx.shapes.items_within(entry, events) {
            match item? {
                Item::Step(step) if cx.peer_writes.is_some() => {
                    let rows = if step.id < self.ledger.resent_before(step.leaf) { base } else { rows };
                    if let Some(base) = self.paired_step(cx, &step, (is_peer, &remarks), rows)? {
                        self.step(cx, &step, &entry.txn, base)?;
                    }
                }
                Item::Step(step) => self.step(cx, &step, &entry.txn, base)?,
                Item::Unreadable { id, .. } if is_peer && self.disposition(id, None, rows) == Disposition::Done => {}
                Item::Unreadable { id, table, why, .. } => {
                    let catalog = cx.shapes.view.catalog();
                    let is_ours = catalog.versions(table).iter().any(|version| version.def.membership.is_some());
                    match self.disposition(id, None, base) {
                        Disposition::Apply if is_ours && !cx.target_catalog.ignores(table) => {
                            let reason = SetAsideReason::new(
                                SetAsideKind::Unknowable,
                                &catalog.name(table),
                                why.problem.detail.clone(),
                            );
                            self.set_aside(&reason).insert(id);
                        }
                        Disposition::Skipped | Disposition::Aside
                            if self.ledger.followed.get(&table).is_some_and(|first| *first <= id) =>
                        {
                            cx.diverged.lost.insert(table);
                        }
                        _ => {}
                    }
                }
                Item::Note(at) => match &entry.txn.notes[at] {
                    (id, Note::Truncate(table)) => self.truncate(*table, self.disposition(*id, None, rows))?,
                    (id, Note::Peer(Relay::Row(row))) if is_peer => {
                        self.standing(cx, (*id, entry.txn.xid), (row, &remarks), base)?
                    }
                    _ => {}
                },
                Item::Doomed { .. } => {}
            }
        }
        Ok(())
    }

    fn truncate(&mut self, table: Oid, disposition: Disposition) -> Result<()> {
        for id in 1..=self.store.len {
            let mut row = self.store.load(id)?;
            if row.leaf == table {
                row.gone = true;
                row.had = row.had && disposition != Disposition::Done;
                row.wanted = row.wanted && disposition != Disposition::Done;
                self.store.save(id, &row)?;
            }
        }
        Ok(())
    }

    pub fn set_aside(&mut self, reason: &SetAsideReason) -> &mut ChangeSet {
        self.found_misfits = true;
        self.ledger.aside_for(reason)
    }

    fn step(&mut self, cx: &mut Context, step: &Step, txn: &Transaction, base: Disposition) -> Result<()> {
        let op = step.op();
        let binding = cx.target_catalog.binding(&step.shape, step.leaf)?;
        let catalog = cx.shapes.view.catalog();
        // Had its table never been made, only its parent would have been deleted.
        let is_never_made = || {
            let is_skipped =
                catalog.versions(step.shape.oid).first().is_some_and(|first| self.ledger.skipped.has(first.since));
            is_skipped && matches!(&binding.route, Route::SetAside(reason) if reason.kind == SetAsideKind::TableMissing)
        };
        if matches!(binding.route, Route::Ignored)
            || op == Op::Delete && is_never_made() && catalog.deletes_parents_of(step.shape.oid, txn)
        {
            return Ok(());
        }
        let mut whole = self.disposition(step.id, None, base);
        let written =
            |column: usize| (column, self.disposition(step.id, Some(step.shape.columns[column].number), base));
        let mut cells: Vec<(usize, Disposition)> = match op {
            Op::Insert if whole == Disposition::Done && self.special.contains(step.id) => (0..step.shape.columns.len())
                .map(written)
                .filter(|(_, disposition)| *disposition == Disposition::Apply)
                .collect(),
            _ => step.changed().map(written).collect(),
        };
        if op == Op::Update && cells.is_empty() {
            return Ok(());
        }
        let table = self.table(cx.shapes, &step.shape);
        let found = self.find(cx, &binding, &table.identity, step, txn.xid)?;
        let mut active = op != Op::Update && whole == Disposition::Apply
            || cells.iter().any(|(_, disposition)| *disposition == Disposition::Apply);
        if let Some(reason) =
            active.then(|| self.obstacle(cx, &binding, step, txn, found.as_ref().map(|(_, row)| row))).flatten()
        {
            self.doubtful_move = step.maybe_moved.then_some(step.id);
            let changes = self.set_aside(&reason);
            match whole {
                Disposition::Apply => step.ids().for_each(|id| changes.insert(id)),
                _ => cells
                    .iter()
                    .filter(|(_, disposition)| *disposition == Disposition::Apply)
                    .for_each(|(at, _)| changes.insert_cell(step.id, step.shape.columns[*at].number)),
            }
            active = false;
            whole = if whole == Disposition::Apply { Disposition::Aside } else { whole };
            cells
                .iter_mut()
                .filter(|(_, disposition)| *disposition == Disposition::Apply)
                .for_each(|(_, disposition)| *disposition = Disposition::Aside);
        } else if active {
            self.leave_lacking(&binding, step, whole, &mut cells);
        }

        let left = |disposition: Disposition| matches!(disposition, Disposition::Skipped | Disposition::Aside);
        let departs = op != Op::Update && left(whole)
            || cells.iter().any(|(at, disposition)| left(*disposition) && binding.watched[*at]);
        if departs {
            self.ledger.diverged.insert(step.shape.oid);
        }
        if op == Op::Insert && (table.unsettled || self.mode == Mode::Past) {
            self.reuse_key(&table, step, whole, txn.xid)?;
        }
        let (id, mut row) = match (found, &step.before, &step.after) {
            (Some(found), ..) => found,
            _ if !active && (!departs || op == Op::Delete) => return Ok(()),
            (None, Some(before), _) => {
                if table.identity.following != RowIdentity::Key {
                    self.claim(table.identity.key(before), 1)?;
                }
                (None, Row::existing(before))
            }
            (None, None, after) => (None, Row::inserted(after.as_ref().expect("a step has an image"), whole)),
        };
        let shapes = active
            && (op != Op::Update
                || cells.iter().any(|(at, disposition)| *disposition == Disposition::Apply && binding.watched[*at]));
        if shapes {
            let by_other = |xid: Option<Xid>| xid.is_some_and(|xid| xid != txn.xid);
            let hidden = by_other(row.shaped_by) || row.diverged(&binding.watched) && by_other(self.first_shaping);
            self.hazard = self.hazard.or((table.unsettled && hidden && self.mode == Mode::Live).then_some(txn.xid));
            row.shaped_by = Some(txn.xid);
            self.first_shaping = self.first_shaping.or(Some(txn.xid));
        }
        let old = (matches!(binding.route, Route::Function(_)) && op != Op::Insert).then(|| row.want());
        let old_claim = table.identity.borrowed_key(&row);
        self.change(&binding, step, whole, &cells, &mut row);
        for (claim, by) in [(old_claim, -1), (table.identity.borrowed_key(&row), 1)] {
            claim.map(|key| self.claim(key, by)).transpose()?;
        }
        row.binding = binding.index;
        row.leaf = step.leaf;
        row.last_xid = txn.xid;
        self.bindings.entry(binding.index).or_insert_with(|| binding.clone());
        if active && matches!(binding.route, Route::Function(_)) {
            let new = (op != Op::Delete).then(|| row.want());
            let call = self.calls.allocate();
            self.calls.save(call, &Call { binding: binding.index, op, old, new, events: step.ids().collect() })?;
            row.settle();
            active = false;
        }
        if departs && op != Op::Delete {
            let first = self.ledger.followed.entry(step.leaf).or_insert(step.id);
            *first = step.id.min(*first);
        }
        self.land(&table, step, (id, row), active, departs)
    }

    fn change(
        &self,
        binding: &Binding,
        step: &Step,
        whole: Disposition,
        cells: &[(usize, Disposition)],
        row: &mut Row,
    ) {
        match (&step.before, &step.after) {
            (Some(before), Some(after)) => {
                cells.iter().for_each(|(at, disposition)| {
                    row.write(*at, (&before[*at], &after[*at]), *disposition, binding.deltas[*at])
                });
            }
            (None, _) => cells
                .iter()
                .filter(|(_, disposition)| *disposition == Disposition::Apply)
                .for_each(|(at, _)| row.supply(*at)),
            (_, None) => {
                let is_there = whole != Disposition::Done && !self.is_absent(binding, row);
                row.gone = true;
                row.had = row.had && is_there;
                row.wanted = row.wanted && is_there && whole != Disposition::Apply;
            }
        }
    }

    /// An insert takes the key of a row that the batch has deleted.
    fn reuse_key(&mut self, table: &Table, step: &Step, disposition: Disposition, xid: Xid) -> Result<()> {
        let Some(after) = step.after.as_ref() else {
            return Ok(());
        };
        if table.identity.following != RowIdentity::Key {
            return Ok(());
        }
        let key = table.identity.key(after) ^ DELETED;
        let Some((id, _)) = self.store.ends(key)? else { return Ok(()) };
        self.store.pop(key)?;
        let mut row = self.store.load(id)?;
        if disposition == Disposition::Done {
            // The target accepted the key, so the row that had it is gone from there as well.
            row.had = false;
            self.store.save(id, &row)?;
        } else if disposition == Disposition::Apply && self.mode == Mode::Live && row.shaped_by != Some(xid) {
            self.hazard.get_or_insert(xid);
        }
        Ok(())
    }

    fn land(&mut self, table: &Table, step: &Step, (place, mut row): Found, active: bool, departs: bool) -> Result<()> {
        let identity = &table.identity;
        let (id, from) = place.map_or_else(|| (self.store.allocate(), None), |(id, key)| (id, Some(key)));
        let is_plain = identity.following == RowIdentity::Image && !row.diverged(&self.bindings[&row.binding].watched);
        let to = match row.gone {
            false => Some(identity.key(&row.image) ^ if is_plain { PLAIN } else { 0 }),
            true => {
                (active && (table.unsettled || self.mode == Mode::Past)).then(|| identity.key(&row.image) ^ DELETED)
            }
        };
        if active {
            step.ids().try_for_each(|event| self.store.link(&mut row.link, event))?;
            self.rows.entry(row.binding).or_default().insert(id);
        }
        self.straying.extend((departs || row.diverged_row.is_some()).then_some(id));
        self.store.save(id, &row)?;
        if from != to {
            from.map(|key| self.store.pop(key)).transpose()?;
            to.map(|key| self.store.push(key, id)).transpose()?;
        }
        Ok(())
    }

    /// Folds a row's values in columns that a rewrite computed, of which the target has others.
    pub fn take_values(
        &mut self,
        cx: &mut Context,
        binding: &Rc<Binding>,
        leaf: Oid,
        image: &Image,
        columns: &[usize],
    ) -> Result<()> {
        let identity = &self.table(cx.shapes, &binding.source).identity;
        let key = identity.key(image);
        let diverged_row = if cx.diverged.has_any_in(leaf) {
            cx.diverged.find(key, self.cursors.get(&key).copied(), &self.taken)?
        } else {
            None
        };
        self.taken.extend(diverged_row.as_ref().map(|(id, _)| *id));
        let mut row = diverged_row.map_or_else(|| Row::existing(image), |(_, row)| row);
        if !row.held && !self.is_absent(binding, &row) {
            for column in columns {
                row.write(*column, (&None, &image[*column]), Disposition::Apply, false);
            }
            self.add(binding, row)?;
        }
        Ok(())
    }

    /// For a write that no event stands for.
    pub fn add(&mut self, binding: &Rc<Binding>, row: Row) -> Result<()> {
        let id = self.store.allocate();
        self.rows.entry(binding.index).or_default().insert(id);
        self.bindings.entry(binding.index).or_insert_with(|| binding.clone());
        self.store.save(id, &Row { binding: binding.index, ..row })
    }

    pub fn row(&mut self, id: RowId) -> Result<Row> {
        self.store.load(id)
    }

    pub fn save(&mut self, id: RowId, row: &Row) -> Result<()> {
        self.store.save(id, row)
    }

    /// The events that make up the row's write.
    pub fn events(&mut self, id: RowId, visit: impl FnMut(EventId)) -> Result<()> {
        let link = self.store.load(id)?.link;
        self.store.events(link, visit)
    }

    /// For when the target has got the batch.
    pub fn settle(mut self, diverged: &mut DivergedRows) -> Result<Ledger> {
        for id in &self.straying {
            let mut row = self.store.load(id)?;
            let binding = &self.bindings[&row.binding];
            let old = row.diverged_row.take();
            row.settle();
            let stays = !row.gone && row.diverged(&binding.watched);
            diverged.replace(&self.tables[&binding.source.oid].identity, old, stays.then_some(&row))?;
        }
        Ok(self.ledger)
    }
}
