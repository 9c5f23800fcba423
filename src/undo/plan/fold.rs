//! Follows every row that the selection touched through all that came after.
//!
//! The fold can be carried on as the journal grows, which is how a write that lands during a run is evaluated like
//! any other. A row is followed by its key, or by its whole image where the key does not tell.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use roaring::{RoaringBitmap, RoaringTreemap};
use tokio_util::sync::CancellationToken;

use super::duplicates::{DuplicateCounts, RowCounter};
use super::followed_table::FollowedTable;
use super::later_state::{Carrying, LaterData, ShadowRows};
use super::moved_keys::MovedKeys;
use super::options::ConflictOptions;
use super::renumber::Renumbering;
use super::row::{Row, RowFate, class_of};
use crate::error::{Code, Error, Result};
use crate::journal::{Entry, FollowedKeys, View, Window, key_hash};
use crate::model::{ChangeSet, EventId, Image, ObjectId, Oid, Snapshot, Text, Transaction, Xid};
use crate::repair::{
    Conflict, ConflictKind, EventClass, EventClasses, Policy, RowIdentity, RowRepair, TableShape, is_stand_in,
};
use crate::rows::{Item, SchemaMapping, Step, TableShapes};
use crate::select::{Selector, command};
use crate::spill::{RowId, Store};

const LOOKAHEAD: usize = 16;

pub(super) type Entries<'a> = Box<dyn Iterator<Item = Result<Entry>> + 'a>;

pub struct UndoFold {
    pub classes: EventClasses,
    pub rules: ConflictOptions,
    pub tables: BTreeMap<Oid, FollowedTable>,
    /// The rows that have changed since the caller last took this.
    pub dirty: RoaringBitmap,
    /// Its `except` groups are what a cascade must leave alone.
    selector: Rc<Selector>,
    /// The transactions of this plan's own batches.
    pub own: RoaringTreemap,
    /// Transactions that a cascade should have taken and could not, with the reason.
    pub not_cascaded: BTreeMap<Xid, String>,
    pub schema_mapping: Rc<SchemaMapping>,
    pub later_data: LaterData,
    pub shadow_rows: ShadowRows,
    pub renumbering: Renumbering,
    pub moved_keys: MovedKeys,
    /// Whether any later write has followed a key or a name.
    pub is_redirected: bool,
    /// The rows that each selected DROP or TRUNCATE took from each top table, since the caller last took this.
    pub emptied_rows: BTreeMap<(EventId, Oid), RoaringBitmap>,
    /// The tables whose rows came from the operator's backup, with how many.
    pub from_backup: Vec<(String, u64)>,
    /// The tables whose every row is followed, and the losses that are folded in, each by its table's lineage.
    pub seeded: BTreeSet<Oid>,
    pub lost: BTreeSet<(Oid, EventId)>,
    pub store: Store<Row>,
    pub keys: FollowedKeys,
    pub duplicates: DuplicateCounts,
    pub scratch: PathBuf,
    pub cancel: CancellationToken,
    /// The next event to fold, and earlier transactions that a snapshot did not see.
    cursor: EventId,
    unseen: Vec<Entry>,
    pub fresh: bool,
}

impl UndoFold {
    pub fn new(
        classes: EventClasses,
        rules: ConflictOptions,
        schema_mapping: Rc<SchemaMapping>,
        selector: Rc<Selector>,
        scratch: &Path,
        cancel: &CancellationToken,
    ) -> Self {
        let (tables, dirty, own, not_cascaded, duplicates, unseen, later_data, from_backup, seeded, lost) =
            Default::default();
        let store = Store::new(scratch);
        let moved_keys = MovedKeys::new(scratch);
        let scratch = scratch.to_owned();
        let cancel = cancel.clone();
        let cursor = classes.start;
        Self {
            renumbering: rules.renumbering.clone(),
            moved_keys,
            is_redirected: false,
            emptied_rows: BTreeMap::new(),
            classes,
            rules,
            schema_mapping,
            later_data,
            shadow_rows: ShadowRows::new(&scratch),
            from_backup,
            seeded,
            lost,
            tables,
            dirty,
            selector,
            own,
            not_cascaded,
            store,
            keys: FollowedKeys::default(),
            duplicates,
            scratch,
            cancel,
            cursor,
            unseen,
            fresh: true,
        }
    }

    /// Forgets every row, after the selection has grown.
    pub fn restart(&mut self) {
        let not_cascaded = std::mem::take(&mut self.not_cascaded);
        *self = Self {
            not_cascaded,
            ..Self::new(
                self.classes.clone(),
                self.rules.clone(),
                self.schema_mapping.clone(),
                self.selector.clone(),
                &self.scratch,
                &self.cancel,
            )
        };
    }

    pub fn shapes(&self, view: &View) -> TableShapes {
        TableShapes::through(view, self.schema_mapping.clone())
    }

    /// Folds the transactions that are new in `view` and that the snapshot sees.
    pub fn advance(&mut self, view: &View, snapshot: &Snapshot, copies: &mut dyn RowCounter) -> Result<()> {
        let catalog = view.catalog();
        let mut versions = catalog.all().filter_map(<[_]>::last).filter(|last| last.since >= self.cursor);
        if let Some(version) = versions.find(|last| !self.fresh && self.tables.contains_key(&last.def.root)) {
            return Err(Error::stale(&format!("{} was altered", version.def.qualified())));
        }
        let shapes = self.shapes(view);
        let earlier = self.unseen.clone();
        let window = Window::from_event(self.cursor);
        let seen = |entry: &Entry| snapshot.sees(entry.txn.xid);
        self.duplicates = DuplicateCounts::default();
        self.count_duplicates(
            &shapes,
            &|tables| {
                let window = Window { tables: Some(tables.clone()), ..window.clone() };
                let entries = earlier.iter().cloned().map(Ok).chain(view.entries(window)?);
                Ok(Box::new(entries.filter(|entry| entry.as_ref().map_or(true, seen))))
            },
            copies,
        )?;
        self.unseen.clear();
        let take = |fold: &mut Self, entries: Vec<Entry>| {
            for entry in entries {
                if seen(&entry) { fold.transaction(&shapes, &entry)? } else { fold.unseen.push(entry) }
            }
            Ok::<_, Error>(())
        };
        take(self, earlier)?;
        for span in view.spans(&window)? {
            let span = span?;
            if *span.xids.end() >= snapshot.horizon() || self.must_read(&shapes, &span)? {
                take(self, view.read(&span, &window)?)?;
            }
        }
        self.cursor = view.end().max(self.cursor);
        self.fresh = false;
        self.tables.values().try_for_each(|table| self.check_recognisable(table))
    }

    fn transaction(&mut self, shapes: &TableShapes, entry: &Entry) -> Result<()> {
        let txn = &entry.txn;
        let own = self.own.contains(txn.xid.0);
        let replacements = &shapes.schema_mapping.replacements;
        if !own && replacements.trades.is_broken_by(txn, &self.classes) {
            return Err(Error::stale("a table or column was changed under a name that is another's"));
        }
        let touches = !own && self.touches(shapes, txn);
        if !touches && !self.needs(shapes, txn) {
            return Ok(());
        }
        if self.rules.cascades() && touches && self.depends(shapes, entry)? {
            self.cascade(&shapes.view, txn);
        }
        let is_plain = txn.schema_changes().next().is_none();
        let mut writes_dropped = false;
        let (mut items, mut ahead) = (shapes.items(entry).fuse(), VecDeque::new());
        while let Some(item) = self.next_item(&mut items, &mut ahead)? {
            match item {
                Item::Step(step) if own => self.duplicates.count(&step, 1),
                Item::Step(step) => self.step(shapes, &step, txn, is_plain)?,
                Item::Unreadable { id, table, why, .. } => {
                    let hides_data =
                        self.schema_mapping.shrinks(table) || self.seeded.contains(&self.schema_mapping.lineage(table));
                    let hides_write = why.is(Code::ValueLost) && self.tables.contains_key(&shapes.root(table));
                    if hides_data || hides_write || self.classes.of(txn.xid, id, None) == EventClass::Selected {
                        return Err((*why).clone());
                    }
                }
                Item::Doomed { id, table } => writes_dropped |= self.is_dropped_write(txn.xid, id, table),
                Item::Note(at) if !own => self.note(shapes, txn, at)?,
                Item::Note(_) => {}
            }
        }
        if writes_dropped { self.write_dropped_tables(shapes, entry) } else { Ok(()) }
    }

    /// Takes a few at a time, whose keys are then looked for together.
    fn next_item(
        &self,
        items: &mut impl Iterator<Item = Result<Item>>,
        ahead: &mut VecDeque<Item>,
    ) -> Result<Option<Item>> {
        if ahead.is_empty() {
            let mut keys = [0; LOOKAHEAD];
            for (key, item) in keys.iter_mut().zip(items) {
                let Item::Step(step) = ahead.push_back_mut(item?) else { continue };
                let images = || step.before.iter().chain(&step.after);
                let table = self.tables.get(&step.shape.oid).filter(|table| table.following == RowIdentity::Key);
                *key = table.zip(images().next()).map_or(0, |(table, image)| table.key(image, RowFate::Live));
                if images().flatten().flatten().any(Text::is_large) {
                    break;
                }
            }
            self.store.warm(&keys[..ahead.len()]);
            if self.cancel.is_cancelled() {
                return Err(Error::cancelled());
            }
        }
        Ok(ahead.pop_front())
    }

    pub fn is_dropped_write(&self, xid: Xid, id: EventId, table: Oid) -> bool {
        self.is_later_write(xid, id) && self.schema_mapping.wanted_schema.live(ObjectId::relation(table)).is_some()
    }

    fn is_later_write(&self, xid: Xid, id: EventId) -> bool {
        self.classes.of(xid, id, None) == EventClass::Kept
            || self.schema_mapping.replacements.relays.events.contains(id)
    }

    /// Whether a kept write in the transaction lands on damage.
    fn depends(&mut self, shapes: &TableShapes, entry: &Entry) -> Result<bool> {
        let takes_later_data = self.rules.schema_policy == Policy::Cascade && self.rules.saved.is_empty();
        let is_shadow =
            |table: Oid| shapes.schema_mapping.replacements.shadows.iter().any(|own| own.shadow == shapes.root(table));
        for item in shapes.items(entry) {
            let step = match item? {
                Item::Doomed { id, table }
                    if takes_later_data && !is_shadow(table) && self.is_dropped_write(entry.txn.xid, id, table) =>
                {
                    return Ok(true);
                }
                Item::Step(step)
                    if takes_later_data
                        && self.classes.of(entry.txn.xid, step.id, None) == EventClass::Kept
                        && !self.carrying(&step)?.lost.is_empty() =>
                {
                    return Ok(true);
                }
                Item::Step(step) => step,
                _ => continue,
            };
            let (Some(table), Some(before)) = (self.tables.get(&step.shape.oid), &step.before) else { continue };
            if self.rules.policy_of(step.shape.oid) == Policy::Cascade
                && class_of(&step, entry.txn.xid, &self.classes) == EventClass::Kept
                && !self.duplicates.has_spare(step.shape.oid, before)
                && let Some((_, row)) = self.first(table.key(before, RowFate::Live))?
                && row.clashes_with(&step, &entry.txn, &self.rules)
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
            self.not_cascaded.insert(txn.xid, reason);
            return false;
        }
        let new = !self.classes.cascaded.contains(txn.xid.0);
        self.classes.cascade(txn);
        new
    }

    /// The oldest row under a key. Finished rows leave their queue when they reach its front.
    pub fn first(&mut self, key: u128) -> Result<Option<(RowId, Row)>> {
        while let Some((id, _)) = self.store.ends(key)? {
            let row = self.store.load(id)?;
            if row.fate != RowFate::Finished {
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
            if id == last || self.store.load(last)?.fate == RowFate::Finished {
                break;
            }
        }
        Ok(false)
    }

    /// `is_plain` says that the transaction changes no schema.
    fn step(&mut self, shapes: &TableShapes, step: &Step, txn: &Transaction, is_plain: bool) -> Result<()> {
        let xid = txn.xid;
        let root = step.shape.oid;
        let mut class = class_of(step, xid, &self.classes);
        if self.classes.cascaded.contains(xid.0) && self.rules.standing.left_alone.contains(&root) {
            return Ok(());
        }
        let mut carrying = Carrying::default();
        if (step.live.is_some() || !step.given.is_empty()) && self.is_later_write(xid, step.id) {
            carrying = self.later_write(step, xid)?;
        }
        if step.only_other_columns && carrying.is_due() {
            class = EventClass::Kept;
        } else if step.only_other_columns && class != EventClass::Kept {
            return Ok(());
        } else if step.before.is_none() && !self.schema_mapping.wanted_schema.changed.is_empty() {
            self.make_way(shapes, step, xid)?;
        }
        if class == EventClass::Kept && self.is_false_move(step, xid)? {
            let id = step.arrival.expect("it is a move");
            let leaf = self.schema_mapping.lineage(step.leaves[0]);
            let step = &Step { given: Vec::new(), live: None, ..step.clone() };
            self.step(shapes, &Step { after: None, arrival: None, leaf, ..step.clone() }, txn, is_plain)?;
            return self.step(shapes, &Step { id, before: None, arrival: None, ..step.clone() }, txn, is_plain);
        } else if class == EventClass::Kept
            && step.before.is_none()
            && (self.follow_table_name(shapes, step, xid)? || self.rejoin(step, xid)?)
        {
            return Ok(());
        }
        let mut redirections = if class == EventClass::Kept { self.redirections(step)? } else { Vec::new() };
        let followable =
            class != EventClass::Kept && self.classes.tables.as_ref().is_none_or(|tables| tables.contains(&root));
        let renumbered = self.renumbering.concerns(root);
        let is_redirected = renumbered || !redirections.is_empty() || carrying.is_due();
        if followable || is_redirected || class == EventClass::Selected {
            let table = self.tables.entry(root).or_insert_with(|| FollowedTable::new(&step.shape, step.following));
            table.selected = table.selected.or((class == EventClass::Selected).then_some(step.id));
        }
        let Some(table) = self.tables.get(&root) else {
            self.duplicates.count(step, 1);
            return Ok(());
        };
        let following = table.following;
        // A selected delete and insert of one key are one row. So are an undone delete and the undo's insert. But a
        // later row that took the key is a stranger, also once a policy selects it: its writes are not the old row's.
        let stranger = self.classes.added.contains(step.id);
        let old_key = match (&step.before, &step.after, class) {
            (Some(before), ..) => Some(table.key(before, RowFate::Live)),
            (None, Some(after), EventClass::Selected) if !stranger => Some(table.key(after, RowFate::Deleted)),
            (None, Some(after), EventClass::Reversed { .. } | EventClass::Reversal { .. }) => {
                Some(table.key(after, RowFate::DeletedByUndoneWork))
            }
            _ => None,
        };
        // An earlier batch of this very repair has brought the row back.
        let mut old_key = old_key;
        if let (None, Some(after), EventClass::Reversal { .. }, true) =
            (&step.before, &step.after, class, table.emptied)
        {
            let deleted = table.key(after, RowFate::Deleted);
            if let Some((id, _)) = self.first(deleted)?.filter(|(_, row)| row.undamaged().is_some()) {
                self.update(id, Row::finish)?;
                old_key = None;
            }
        }
        if let (Some((key, before)), RowIdentity::Image) = (old_key.zip(step.before.as_ref()), following)
            && step.shape.stable().count() < before.len()
            && !self.bring_forward(key, before)?
            && !self.seeded.contains(&step.leaf)
        {
            old_key = None;
        }
        let found = old_key.map(|key| self.first(key)).transpose()?.flatten().filter(|(_, row)| {
            let doubtful = match following {
                RowIdentity::Key => false,
                RowIdentity::DeferrableKey => row.last_xid == xid,
                RowIdentity::Image => class == EventClass::Kept,
            };
            !(doubtful && step.before.as_ref().is_some_and(|before| self.duplicates.has_spare(root, before)))
        });
        let queued = if found.is_some() { old_key } else { None };
        let (id, mut row) = match found {
            Some(found) => found,
            None if class == EventClass::Kept && !is_redirected && !self.seeded.contains(&step.leaf) => {
                self.duplicates.count(step, 1);
                return Ok(());
            }
            None => {
                self.duplicates.adjust(root, &step.before, -1);
                (self.store.allocate(), Row::first_seen(step, class))
            }
        };
        if class == EventClass::Kept {
            step.stamped(txn).for_each(|column| row.yield_to_later(column));
            let carried = step.changed().filter(|column| carrying.columns().any(|own| own == *column));
            carried.for_each(|column| row.yield_to_later(column));
        }
        if matches!(class, EventClass::Reversal { .. }) && self.is_later_write(xid, step.id) {
            row.distrust_undo();
        }
        row.apply(step, xid, class, &self.classes, &self.rules);
        if carrying.is_due() || class == EventClass::Kept && !row.carried.is_empty() {
            self.carry((id, &mut row), carrying, step, xid);
        }
        let is_copied = self.schema_mapping.replacements.copies.is_being_filled(root, step.id);
        row.writer = (is_plain && !is_copied).then_some(xid);
        if class == EventClass::Kept && step.after.is_none() {
            row.may_have_cascaded(&step.cascading_columns(shapes.view.catalog(), txn), xid);
        } else if class == EventClass::Selected {
            step.ids().try_for_each(|event| self.store.link(&mut row.link, event))?;
        }
        if step.before.is_none() && self.seeded.contains(&step.leaf) {
            row.blur(&step.shape, step.id, xid);
        }
        let written = if renumbered && class == EventClass::Kept { step.after.as_ref() } else { None };
        for (column, value) in written.into_iter().flatten().enumerate() {
            let is_written = step.before.as_ref().is_none_or(|before| before[column] != *value);
            if let Some(moved) =
                is_written.then(|| self.renumbering.moved(step.shape.column_plans[column].lineage, value)).flatten()
            {
                redirections.push((column, moved));
            }
        }
        redirections.into_iter().for_each(|(column, value)| row.redirect(column, value, step.id, xid));
        if row.is_damaged() {
            self.moved_keys.note(shapes, id, &row)?;
        }
        self.land(id, row, queued, step, class)
    }

    /// Stores a row after a step, under the key that it has now. `queued` is the one that it had.
    pub fn land(
        &mut self,
        id: RowId,
        mut row: Row,
        queued: Option<u128>,
        step: &Step,
        class: EventClass,
    ) -> Result<()> {
        let table = self.tables.get_mut(&step.shape.oid).expect("it is followed");
        let following = table.following;
        let stranger = self.classes.added.contains(step.id);
        table.rows.insert(id);
        for image in step.before.iter().chain([&row.image]) {
            self.keys.add(step.shape.oid, || {
                let key = Some(&step.shape.key).filter(|_| following == RowIdentity::Key)?;
                let names = key.iter().map(|at| step.shape.columns[*at].name.clone()).collect();
                Some((names, key_hash(key.iter().map(|at| &image[*at]))))
            });
        }
        let new_key = match row.fate {
            RowFate::Live => Some(table.key(&row.image, RowFate::Live)),
            RowFate::Deleted | RowFate::DeletedByUndoneWork if !stranger => Some(table.key(&row.base(), row.fate)),
            RowFate::Finished if row.is_damaged() => Some(table.key(&row.image, row.fate)),
            _ => None,
        };
        if new_key != queued {
            self.requeue(id, &mut row, queued, new_key, (following == RowIdentity::Image).then_some(class))?;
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
        multiset: Option<EventClass>,
    ) -> Result<()> {
        if let Some(key) = from {
            self.store.pop(key)?;
            if multiset == Some(EventClass::Kept)
                && let Some((_, last)) = self.store.ends(key)?
                && self.store.load(last)?.has_twin
            {
                let doubt = Conflict { later: vec![row.last_xid], ..Conflict::new(ConflictKind::AmbiguousRow) };
                self.update(last, |twin| twin.obstruct(doubt))?;
            }
        }
        let previous = to.map(|key| self.store.push(key, id)).transpose()?.flatten();
        row.has_twin = false;
        if let Some(previous) = previous
            && multiset.is_some()
            && row.fate == RowFate::Live
        {
            let other = self.store.load(previous)?;
            row.has_twin = other.fate == RowFate::Live && (other.has_twin || other.undamaged() != row.undamaged());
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

    pub fn repair_of(&self, row: &mut Row) -> RowRepair {
        let mut repair = row.row_repair(self.rules.policy_of(row.table));
        let fills = &self.schema_mapping.replacements.excluded_fills;
        if !fills.is_empty() {
            repair.fill_excluded(|at| fills.contains_key(&self.shape(row.table).column_plans[at].lineage));
        }
        repair
    }

    pub fn shape(&self, table: Oid) -> &Arc<TableShape> {
        &self.tables[&table].shape
    }

    /// The selected work on these rows.
    pub fn work_on(&mut self, rows: &RoaringBitmap) -> Result<ChangeSet> {
        let mut events = RoaringTreemap::new();
        for id in rows {
            let row = self.store.load(id)?;
            self.store.events(row.link, |event| _ = events.insert(event))?;
        }
        Ok(self.classes.selected.restricted_to(&events))
    }
}
