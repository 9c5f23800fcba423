//! Follows every row that the selection touched through all that came after.
//!
//! The fold can be carried on as the journal grows, which is how a write that lands during a run is judged like
//! any other. A row is followed by its key, or by its whole image where the key does not tell.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{rc::Rc, sync::Arc};

use roaring::{RoaringBitmap, RoaringTreemap};
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::duplicates::{Census, Copies};
use super::loss::Loss;
use super::renumber::Renumbering;
use super::row::{Fate, Row, Rules, role_of};
use crate::error::{Error, Result};
use crate::journal::{Entry, View, Window};
use crate::model::keywords::except_table;
use crate::model::{ChangeSet, EventId, Image, ObjectId, Oid, Snapshot, Transaction, Xid};
use crate::repair::{Conflict, ConflictKind, Following, Policy, Role, Roles, Shape, is_stand_in};
use crate::rows::{Item, Lens, Shapes, Step, VALUE_LOST};
use crate::select::{Selector, command};
use crate::spill::{RowId, Store};

pub struct Followed {
    pub shape: Arc<Shape>,
    pub following: Following,
    /// Its first selected event, if it has one.
    pub selected: Option<EventId>,
    /// The rows that a TRUNCATE would remove.
    pub rows: RoaringBitmap,
    /// The selection truncated or dropped it.
    pub emptied: bool,
}

/// Later writes to a table or a column that the plan drops.
#[derive(Default)]
pub struct Strays {
    pub rows: u64,
    /// The first few.
    pub xids: Vec<Xid>,
}

pub struct Fold {
    pub roles: Roles,
    pub rules: Rules,
    pub tables: BTreeMap<Oid, Followed>,
    /// The rows that have changed since the caller last took this.
    pub dirty: RoaringBitmap,
    /// Its `except` groups are what a cascade must leave alone.
    selector: Rc<Selector>,
    /// The transactions of this plan's own batches.
    pub own: RoaringTreemap,
    /// Transactions that a cascade should have taken and could not, with the reason.
    pub spared: BTreeMap<Xid, String>,
    pub lens: Rc<Lens>,
    pub strays: BTreeMap<ObjectId, Strays>,
    pub renumbering: Renumbering,
    /// The tables whose rows came from the operator's backup, with how many.
    pub from_backup: Vec<(String, u64)>,
    /// The tables whose every row is followed, and the losses that are folded in, each by its table's line.
    pub seeded: BTreeSet<Oid>,
    pub lost: BTreeSet<(Oid, EventId)>,
    pub store: Store<Row>,
    pub census: Census,
    pub scratch: PathBuf,
    pub cancel: CancellationToken,
    /// The next event to fold, and earlier transactions that a snapshot did not see.
    cursor: EventId,
    unseen: Vec<Entry>,
    fresh: bool,
}

/// Keeps the keys of different tables, and of live and deleted rows, apart in one hash table. The fate goes in the low
/// bits, so that a row stays at its place in memory.
fn salted(hash: u128, table: Oid, fate: Fate) -> u128 {
    hash ^ xxh3_128(&table.to_le_bytes()) ^ (fate as u128) << 1
}

impl Followed {
    pub fn new(shape: &Arc<Shape>, following: Following) -> Self {
        Self { shape: shape.clone(), following, selected: None, rows: RoaringBitmap::new(), emptied: false }
    }

    pub fn key(&self, image: &Image, fate: Fate) -> u128 {
        let hash = match self.following {
            Following::Key => self.shape.key.iter().fold(0, |hash: u128, column| {
                xxh3_128_with_seed(image[*column].as_deref().unwrap_or_default(), hash as u64) ^ hash.rotate_left(64)
            }),
            Following::DeferrableKey | Following::Image => self.shape.digest(image),
        };
        salted(hash, self.shape.oid, fate)
    }
}

impl Fold {
    pub fn new(
        roles: Roles,
        rules: Rules,
        lens: Rc<Lens>,
        selector: Rc<Selector>,
        scratch: &Path,
        cancel: &CancellationToken,
    ) -> Self {
        let (tables, dirty, own, spared, census, unseen, strays, from_backup, seeded, lost) = Default::default();
        let (store, scratch, cancel, cursor) = (Store::new(scratch), scratch.to_owned(), cancel.clone(), roles.start);
        Self {
            renumbering: rules.renumbering.clone(),
            roles,
            rules,
            lens,
            strays,
            from_backup,
            seeded,
            lost,
            tables,
            dirty,
            selector,
            own,
            spared,
            store,
            census,
            scratch,
            cancel,
            cursor,
            unseen,
            fresh: true,
        }
    }

    /// Forgets every row, after the selection has grown.
    pub fn restart(&mut self) {
        let spared = std::mem::take(&mut self.spared);
        *self = Self {
            spared,
            ..Self::new(
                self.roles.clone(),
                self.rules.clone(),
                self.lens.clone(),
                self.selector.clone(),
                &self.scratch,
                &self.cancel,
            )
        };
    }

    pub fn shapes(&self, view: &View) -> Shapes {
        Shapes::through(view, self.lens.clone())
    }

    /// Folds the transactions that are new in `view` and that the snapshot sees.
    pub fn advance(&mut self, view: &View, snapshot: &Snapshot, copies: &mut dyn Copies) -> Result<()> {
        let catalog = view.catalog();
        let mut versions = catalog.all().filter_map(<[_]>::last).filter(|last| last.since >= self.cursor);
        if let Some(version) = versions.find(|last| !self.fresh && self.tables.contains_key(&last.def.root)) {
            return Err(Error::stale(&format!("{} was altered", version.def.qualified())));
        }
        let shapes = self.shapes(view);
        let (earlier, window) = (self.unseen.clone(), Window::from_event(self.cursor));
        let entries = || Ok::<_, Error>(earlier.iter().cloned().map(Ok).chain(view.entries(window.clone())?));
        let seen = |entry: &Entry| snapshot.sees(entry.txn.xid);
        self.census = Census::default();
        self.take_census(
            &shapes,
            &|| Ok(Box::new(entries()?.filter(|entry| entry.as_ref().map_or(true, seen)))),
            copies,
        )?;
        self.unseen.clear();
        for entry in entries()? {
            let entry = entry?;
            if seen(&entry) { self.transaction(&shapes, &entry)? } else { self.unseen.push(entry) }
        }
        (self.cursor, self.fresh) = (view.end().max(self.cursor), false);
        self.tables.values().try_for_each(|table| self.check_recognisable(table))
    }

    /// Rows that differ only in values that the journal lacks are interchangeable only if all of them are written.
    fn check_recognisable(&self, table: &Followed) -> Result<()> {
        let shape = &table.shape;
        let seeded = self.seeded.iter().any(|leaf| self.lens.root(self.lens.target.view.catalog(), *leaf) == shape.oid);
        match shape.blurred().next().filter(|_| !seeded && table.selected.is_some()) {
            None => Ok(()),
            Some(column) => Err(Error::refused(
                "schema_changed",
                format!("the rows of {} cannot be followed through a later schema change", shape.name),
            )
            .detail(format!(
                "it has no key, and its column {} was rewritten without journaling the values",
                shape.columns[column].name
            ))
            .hint(format!("leave the table out with {}, or select that change too", except_table(&shape.name)))),
        }
    }

    fn take_census<'a>(
        &mut self,
        shapes: &Shapes,
        entries: &dyn Fn() -> Result<Box<dyn Iterator<Item = Result<Entry>> + 'a>>,
        copies: &mut dyn Copies,
    ) -> Result<()> {
        let wanted = |root: Oid| self.roles.tables.as_ref().is_none_or(|tables| tables.contains(&root));
        // Only a table that has always had the same immediate key is sure to need none.
        let known = std::cell::RefCell::new(rustc_hash::FxHashMap::default());
        let keyed = |root: Oid| {
            shapes
                .family(root)
                .is_none_or(|family| family.following_from(self.roles.start.saturating_sub(1)) == Following::Key)
        };
        let doubtful = |table: Oid| {
            *known.borrow_mut().entry(table).or_insert_with(|| wanted(shapes.root(table)) && !keyed(shapes.root(table)))
        };
        if self.roles.tables.as_ref().is_some_and(|tables| !tables.iter().any(|table| doubtful(*table))) {
            return Ok(());
        }
        for entry in entries()? {
            let entry = entry?;
            if entry.txn.counts.iter().any(|(table, counts)| counts.updates + counts.deletes > 0 && doubtful(*table)) {
                let kept = |step: &Step| {
                    role_of(step, entry.txn.xid, &self.roles) == Role::Kept && !self.own.contains(entry.txn.xid.0)
                };
                self.census.gather(shapes, &entry, |step| wanted(step.shape.oid), kept)?;
            }
        }
        let store = &mut self.store;
        self.census.discount(!self.fresh, |table, image| {
            let (mut next, mut live) = (store.ends(salted(image, table, Fate::Live))?.map(|(first, _)| first), 0);
            while let Some(id) = next {
                live += i64::from(store.load(id)?.fate == Fate::Live);
                next = store.next(id)?;
            }
            Ok(live)
        })?;
        if self.census.is_empty() {
            return Ok(());
        }
        self.census.add_live(copies)?;
        for entry in entries()? {
            let entry = entry?;
            if self.census.concerns(shapes, &entry.txn) {
                for item in shapes.items(&entry) {
                    if let Item::Step(step) = item? {
                        self.census.count(&step, -1);
                    }
                }
            }
        }
        Ok(())
    }

    fn transaction(&mut self, shapes: &Shapes, entry: &Entry) -> Result<()> {
        let txn = &entry.txn;
        let own = self.own.contains(txn.xid.0);
        let watched = |table: Oid| {
            self.tables.contains_key(&shapes.root(table))
                || self.lens.shrinks(shapes.root(table))
                || self.lens.shrinks(table)
        };
        let touches =
            !own && (txn.tables().any(watched) || !self.tables.is_empty() && txn.schema_changes().next().is_some());
        if !touches && !self.roles.involve(txn) && !self.census.concerns(shapes, txn) {
            return Ok(());
        }
        if self.rules.policy == Policy::Cascade && touches && self.depends(shapes, entry)? {
            self.cascade(&shapes.view, txn);
        }
        let is_plain = txn.schema_changes().next().is_none();
        for (item, n) in shapes.items(entry).zip(0_u64..) {
            if n % 256 == 0 && self.cancel.is_cancelled() {
                return Err(Error::cancelled());
            }
            match item? {
                Item::Step(step) if own => self.census.count(&step, 1),
                Item::Step(step) => self.step(shapes, &step, txn, is_plain)?,
                Item::Unreadable { id, table, why, .. } => {
                    let hides_data = self.lens.shrinks(table) || self.seeded.contains(&self.lens.line(table));
                    let hides_write = why.problem.code == VALUE_LOST && self.tables.contains_key(&shapes.root(table));
                    if hides_data || hides_write || self.roles.of(txn.xid, id, None) == Role::Selected {
                        return Err((*why).clone());
                    }
                }
                Item::Doomed { id, table } if self.is_stray(txn.xid, id, table) => {
                    self.stray(ObjectId::relation(self.lens.line(table)), txn.xid)
                }
                Item::Note(at) if !own => self.note(shapes, txn, at)?,
                Item::Doomed { .. } | Item::Note(_) => {}
            }
        }
        Ok(())
    }

    fn is_stray(&self, xid: Xid, id: EventId, table: Oid) -> bool {
        self.roles.of(xid, id, None) == Role::Kept && self.lens.target.live(ObjectId::relation(table)).is_some()
    }

    fn stray(&mut self, object: ObjectId, xid: Xid) {
        let strays = self.strays.entry(object).or_default();
        strays.rows += 1;
        strays.xids.extend((strays.xids.len() < 100 && strays.xids.last() != Some(&xid)).then_some(xid));
    }

    /// Whether a kept write in the transaction lands on damage.
    fn depends(&mut self, shapes: &Shapes, entry: &Entry) -> Result<bool> {
        for item in shapes.items(entry) {
            let step = match item? {
                Item::Doomed { id, table } if self.is_stray(entry.txn.xid, id, table) => return Ok(true),
                Item::Step(step)
                    if step.stray.is_some() && self.roles.of(entry.txn.xid, step.id, None) == Role::Kept =>
                {
                    return Ok(true);
                }
                Item::Step(step) => step,
                _ => continue,
            };
            let (Some(table), Some(before)) = (self.tables.get(&step.shape.oid), &step.before) else { continue };
            if role_of(&step, entry.txn.xid, &self.roles) == Role::Kept
                && !self.census.has_spare(step.shape.oid, before)
                && let Some((_, row)) = self.first(table.key(before, Fate::Live))?
                && row.clashes_with(&step, &self.rules)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Adds a later transaction to the selection. False if it was added before, or must not be.
    pub fn cascade(&mut self, view: &View, txn: &Transaction) -> bool {
        let obstacle =
            txn.notes.iter().find_map(|(_, note)| command(view.catalog(), note)).map(|what| format!("holds {what}"));
        let obstacle = obstacle.or_else(|| txn.mark().map(|_| "is an undo".into()));
        if let Some(reason) = obstacle.or_else(|| self.selector.spares(txn).then(|| "is left out by --except".into())) {
            self.spared.insert(txn.xid, reason);
            return false;
        }
        let new = !self.roles.cascaded.contains(txn.xid.0);
        self.roles.cascade(txn);
        new
    }

    /// Had the selection never run, the TRUNCATE would have removed its rows as well.
    pub fn truncate(&mut self, shapes: &Shapes, loss: &Loss, txn: &Transaction) -> Result<()> {
        let (shape, catalog) = (&loss.shape, shapes.view.catalog());
        self.census.truncate(shape.oid);
        let Some(followed) = self.tables.get(&shape.oid) else { return Ok(()) };
        let all = catalog.current().all(|def| {
            shapes.root(def.oid) != shape.oid || def.partitioned || txn.truncated().any(|table| table == def.oid)
        });
        for id in followed.rows.clone() {
            let mut row = self.store.load(id)?;
            let verdict = row.verdict(Policy::Overwrite);
            if !all
                && verdict.current.is_some()
                && verdict.target.is_some()
                && shape.routing.iter().any(|column| verdict.changes(*column))
            {
                return Err(Error::refused(
                    "irreversible",
                    format!("a partition of {} was truncated later", shape.name),
                )
                .detail(format!(
                    "transaction {} truncated {}, and which damaged rows that would have removed is unknown",
                    loss.xid,
                    catalog.name(loss.table)
                ))
                .hint(format!("leave the table out with {}", except_table(&shape.name))));
            } else if all || row.leaf == loss.leaf {
                self.update(id, Row::finish)?;
                self.tables.get_mut(&shape.oid).expect("found above").rows.remove(id);
            }
        }
        Ok(())
    }

    /// The oldest row under a key. Finished rows leave their queue when they reach its front.
    fn first(&mut self, key: u128) -> Result<Option<(RowId, Row)>> {
        while let Some((id, _)) = self.store.ends(key)? {
            let row = self.store.load(id)?;
            if row.fate != Fate::Gone {
                return Ok(Some((id, row)));
            }
            self.store.pop(key)?;
        }
        Ok(None)
    }

    /// Rows that are recognised by only some of their columns share a key. Puts one first that agrees in the others
    /// too, and says whether there is one.
    fn bring_forward(&mut self, key: u128, image: &Image) -> Result<bool> {
        let Some((_, last)) = self.store.ends(key)? else { return Ok(false) };
        while let Some((id, row)) = self.first(key)? {
            if row.image.iter().zip(image).all(|(own, other)| own == other || is_stand_in(own)) {
                return Ok(true);
            }
            self.store.pop(key)?;
            self.store.push(key, id)?;
            if id == last || self.store.load(last)?.fate == Fate::Gone {
                break;
            }
        }
        Ok(false)
    }

    /// `is_plain` says that the transaction changes no schema.
    fn step(&mut self, shapes: &Shapes, step: &Step, txn: &Transaction, is_plain: bool) -> Result<()> {
        let xid = txn.xid;
        let (root, role) = (step.shape.oid, role_of(step, xid, &self.roles));
        if let Some(column) = step.stray.filter(|_| self.roles.of(xid, step.id, None) == Role::Kept) {
            self.stray(column, xid);
        }
        if step.aside && role != Role::Kept {
            return Ok(());
        } else if step.before.is_none() && !self.lens.target.changed.is_empty() {
            self.make_way(shapes, step, xid)?;
        }
        let followable = role != Role::Kept && self.roles.tables.as_ref().is_none_or(|tables| tables.contains(&root));
        let renumbered = self.renumbering.concerns(root);
        if followable || renumbered || role == Role::Selected {
            let table = self.tables.entry(root).or_insert_with(|| Followed::new(&step.shape, step.following));
            table.selected = table.selected.or((role == Role::Selected).then_some(step.id));
        }
        let Some(table) = self.tables.get(&root) else {
            self.census.count(step, 1);
            return Ok(());
        };
        let following = table.following;
        // A selected delete and insert of one key are one row. So are an undone delete and the undo's insert. But a
        // later row that took the key is a stranger, also once a policy selects it: its writes are not the old row's.
        let stranger = self.roles.added.contains(step.id);
        let old_key = match (&step.before, &step.after, role) {
            (Some(before), ..) => Some(table.key(before, Fate::Live)),
            (None, Some(after), Role::Selected) if !stranger => Some(table.key(after, Fate::Deleted)),
            (None, Some(after), Role::Reversed { .. } | Role::Reversal { .. }) => Some(table.key(after, Fate::Buried)),
            _ => None,
        };
        // An earlier batch of this very repair has brought the row back.
        let mut old_key = old_key;
        if let (None, Some(after), Role::Reversal { .. }, true) = (&step.before, &step.after, role, table.emptied) {
            let deleted = table.key(after, Fate::Deleted);
            if let Some((id, _)) = self.first(deleted)?.filter(|(_, row)| row.undamaged().is_some()) {
                self.update(id, Row::finish)?;
                old_key = None;
            }
        }
        if let (Some((key, before)), Following::Image) = (old_key.zip(step.before.as_ref()), following)
            && step.shape.stable().count() < before.len()
            && !self.bring_forward(key, before)?
            && !self.seeded.contains(&step.leaf)
        {
            old_key = None;
        }
        let found = old_key.map(|key| self.first(key)).transpose()?.flatten().filter(|(_, row)| {
            let doubtful = match following {
                Following::Key => false,
                Following::DeferrableKey => row.last_xid == xid,
                Following::Image => role == Role::Kept,
            };
            !(doubtful && step.before.as_ref().is_some_and(|before| self.census.has_spare(root, before)))
        });
        let queued = old_key.filter(|_| found.is_some());
        let (id, mut row) = match found {
            Some(found) => found,
            None if role == Role::Kept && !renumbered && !self.seeded.contains(&step.leaf) => {
                self.census.count(step, 1);
                return Ok(());
            }
            None => {
                self.census.adjust(root, &step.before, -1);
                (self.store.allocate(), Row::first_seen(step, role))
            }
        };
        row.apply(step, xid, role, &self.roles, &self.rules);
        row.writer = is_plain.then_some(xid);
        if role == Role::Kept && step.after.is_none() {
            row.may_have_cascaded(&step.cascading_columns(shapes.view.catalog(), txn), xid);
        } else if role == Role::Selected {
            step.ids().try_for_each(|event| self.store.link(&mut row.link, event))?;
        }
        if step.before.is_none() && self.seeded.contains(&step.leaf) {
            row.blur(&step.shape, step.id, xid);
        }
        for (column, value) in step.after.iter().flatten().enumerate().filter(|_| renumbered && role == Role::Kept) {
            let is_written = step.before.as_ref().is_none_or(|before| before[column] != *value);
            if let Some(moved) =
                is_written.then(|| self.renumbering.moved(step.shape.placements[column].line, value)).flatten()
            {
                row.redirect(column, moved, step.id, xid);
            }
        }
        self.land(id, row, queued, step, role)
    }

    /// Stores a row after a step, under the key that it has now. `queued` is the one that it had.
    pub fn land(&mut self, id: RowId, mut row: Row, queued: Option<u128>, step: &Step, role: Role) -> Result<()> {
        let table = self.tables.get_mut(&step.shape.oid).expect("it is followed");
        let (following, stranger) = (table.following, self.roles.added.contains(step.id));
        table.rows.insert(id);
        let new_key = match row.fate {
            Fate::Live => Some(table.key(&row.image, Fate::Live)),
            Fate::Deleted | Fate::Buried if !stranger => Some(table.key(&row.base(), row.fate)),
            _ => None,
        };
        if new_key != queued {
            self.requeue(id, &mut row, queued, new_key, (following == Following::Image).then_some(role))?;
        }
        self.dirty.insert(id);
        self.store.save(id, &row)
    }

    /// Moves a row from one key to another. In a multiset, notes when a kept step took one of several look-alikes
    /// with different pasts: the doubt stays with the last of them until kept work takes that too.
    fn requeue(
        &mut self,
        id: RowId,
        row: &mut Row,
        from: Option<u128>,
        to: Option<u128>,
        multiset: Option<Role>,
    ) -> Result<()> {
        if let Some(key) = from {
            self.store.pop(key)?;
            if multiset == Some(Role::Kept)
                && let Some((_, last)) = self.store.ends(key)?
                && self.store.load(last)?.has_twin
            {
                let doubt = Conflict { later: vec![row.last_xid], ..Conflict::new(ConflictKind::AmbiguousRow) };
                self.update(last, |twin| twin.obstruct(doubt))?;
            }
        }
        let previous = to.map(|key| self.store.push(key, id)).transpose()?.flatten();
        row.has_twin = false;
        if let Some(previous) = previous.filter(|_| multiset.is_some() && row.fate == Fate::Live) {
            let other = self.store.load(previous)?;
            row.has_twin = other.fate == Fate::Live && (other.has_twin || other.undamaged() != row.undamaged());
        }
        Ok(())
    }

    pub fn all_rows(&self) -> RoaringBitmap {
        let mut all = RoaringBitmap::new();
        all.insert_range(1..=self.store.len);
        all
    }

    pub fn row(&mut self, id: RowId) -> Result<Row> {
        if id % 256 == 1 && self.cancel.is_cancelled() { Err(Error::cancelled()) } else { self.store.load(id) }
    }

    /// Ignores cancellation, for the record of work that has committed.
    pub fn stored_row(&mut self, id: RowId) -> Result<Row> {
        self.store.load(id)
    }

    pub fn update<T>(&mut self, id: RowId, change: impl FnOnce(&mut Row) -> T) -> Result<T> {
        let mut row = self.store.load(id)?;
        let result = change(&mut row);
        self.dirty.insert(id);
        self.store.save(id, &row).map(|()| result)
    }

    pub fn shape(&self, table: Oid) -> &Arc<Shape> {
        &self.tables[&table].shape
    }

    /// The selected work on these rows.
    pub fn work_on(&mut self, rows: &RoaringBitmap) -> Result<ChangeSet> {
        let mut events = RoaringTreemap::new();
        for id in rows {
            let row = self.store.load(id)?;
            self.store.events(row.link, |event| _ = events.insert(event))?;
        }
        Ok(self.roles.selected.restricted_to(&events))
    }
}
