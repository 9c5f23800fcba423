//! A transaction's events as steps in the lives of rows.
//!
//! An UPDATE that moves a row to another partition is sent as a delete and an insert, with nothing to tell it from
//! a real pair. Taking it for a real one would leave the damage in the moved row, so they are joined again here.

use std::{collections::VecDeque, ops::Range, rc::Rc, sync::Arc};

use super::projection::{Projection, TableShapes, require_certain};
use crate::error::{Error, Result};
use crate::journal::{Entry, Event};
use crate::model::{Catalog, EventId, Image, ObjectId, Oid, Op, RowChange, Transaction, Xid, ascii, time};
use crate::repair::{EventClass, RowIdentity, TableShape};

#[derive(Clone)]
pub struct Step {
    pub id: EventId,
    /// The insert's id, for a row that moved.
    pub arrival: Option<EventId>,
    pub shape: Arc<TableShape>,
    pub following: RowIdentity,
    /// The partitions that held the row before and after.
    pub leaves: [Oid; 2],
    pub before: Option<Image>,
    pub after: Option<Image>,
    /// A delete that may have been half of a move.
    pub maybe_moved: bool,
    /// The lineage of the table that holds the row afterwards.
    pub leaf: Oid,
    /// It changed only columns that the shape leaves out.
    pub only_other_columns: bool,
    /// The columns that it put data in, of those that the plan drops or carries values to.
    pub given: Vec<ObjectId>,
    /// For later work on a table that has such columns.
    pub live: Option<Box<LiveChange>>,
    /// For what a command did to the row, that command's class.
    pub class: Option<EventClass>,
}

/// A step in the columns that its table has now.
#[derive(Clone)]
pub struct LiveChange {
    pub shape: Arc<TableShape>,
    pub before: Option<Image>,
    pub after: Option<Image>,
    /// The columns that the plan drops or carries values to, as far as the row had them.
    pub present: Vec<ObjectId>,
    /// Those of them that have a default which is no constant.
    pub drawn: Vec<ObjectId>,
}

impl LiveChange {
    pub fn position(&self, number: i16) -> Option<usize> {
        self.shape.columns.iter().position(|column| column.number == number)
    }

    /// Whether an update changed the column, or an insert gave it a value.
    pub fn writes(&self, number: i16) -> bool {
        let Some((at, after)) = self.position(number).zip(self.after.as_ref()) else { return false };
        self.before.as_ref().map_or(after[at].is_some(), |before| before[at] != after[at])
    }
}

impl Step {
    pub fn op(&self) -> Op {
        Op::of(&self.before, &self.after)
    }

    /// The columns whose text an update changed.
    pub fn changed(&self) -> impl Iterator<Item = usize> {
        let pairs = self.before.iter().flatten().zip(self.after.iter().flatten());
        pairs.enumerate().filter(|(_, (before, after))| before != after).map(|(column, _)| column)
    }

    /// The columns that an update set to the time of its transaction, such as `updated_at`.
    pub fn stamped<'a>(&'a self, txn: &'a Transaction) -> impl Iterator<Item = usize> + 'a {
        self.changed().filter(|column| {
            let is_timestamp = [1114, 1184].contains(&self.shape.columns[*column].form.base);
            let value = self.after.as_ref().filter(|_| is_timestamp).and_then(|after| ascii(&after[*column]));
            value.is_some_and(|value| time::is_time_of(value, txn.time))
        })
    }

    pub fn ids(&self) -> impl Iterator<Item = EventId> + use<> {
        std::iter::once(self.id).chain(self.arrival)
    }

    /// For a delete, the columns through which ON DELETE CASCADE may have caused it.
    pub fn cascading_columns(&self, catalog: &Catalog, txn: &Transaction) -> Vec<usize> {
        let deletes = |root: Oid| -> u64 {
            txn.counts.iter().filter(|(table, _)| catalog.root(*table) == root).map(|(_, n)| n.deletes).sum()
        };
        let then = catalog.versions_from(self.shape.oid, self.id).first();
        let fired = then.iter().flat_map(|version| &version.def.cascades).filter(|cascade| {
            let parent = catalog.root(cascade.parent);
            deletes(parent) > u64::from(parent == self.shape.oid)
        });
        let position = |number: &i16| self.shape.columns.iter().position(|column| column.number == *number);
        fired.flat_map(|cascade| &cascade.columns).filter_map(position).collect()
    }

    /// Whether `after` is surely this deleted row: all but the routing columns of its key, or else of its image, agree.
    fn moved_to(&self, after: &Image) -> bool {
        let Some(before) = &self.before else { return false };
        let stays = |column: &usize| !self.shape.routing.contains(column);
        let mut telling: Vec<usize> = self.shape.key.iter().copied().filter(stays).collect();
        if telling.is_empty() {
            telling = (0..before.len()).filter(stays).collect();
        }
        telling.iter().all(|column| before[*column] == after[*column])
    }
}

pub enum Item {
    Step(Step),
    /// A row change that cannot be mapped onto today's table.
    Unreadable {
        id: EventId,
        table: Oid,
        op: Op,
        why: Rc<Error>,
    },
    /// A row change in a table that the plan drops.
    Doomed {
        id: EventId,
        table: Oid,
    },
    /// By its position in the transaction's notes.
    Note(usize),
}

impl TableShapes {
    pub fn items<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = Result<Item>> + 'a {
        self.items_within(entry, entry.txn.events.clone())
    }

    pub fn items_within<'a>(
        &'a self,
        entry: &'a Entry,
        ids: Range<EventId>,
    ) -> impl Iterator<Item = Result<Item>> + 'a {
        let first = entry.txn.events.start;
        let count = ids.end - entry.txn.events.start;
        let mut events = entry
            .events()
            .take(count as usize)
            .zip(first..)
            .filter(move |(event, id)| *id >= ids.start || event.is_err())
            .map(|(event, _)| event);
        let mut ready = VecDeque::new();
        // The latest change of a partitioned table, when that is a delete.
        let mut held: Vec<Step> = Vec::new();
        let mut notes = entry.txn.notes.partition_point(|(id, _)| *id < ids.start);
        std::iter::from_fn(move || {
            while ready.is_empty() {
                match events.next() {
                    None => return held.pop().map(|step| Ok(Item::Step(step))),
                    Some(Err(error)) => return Some(Err(error)),
                    Some(Ok((id, Event::Row(row)))) => {
                        let mut take = |table, op, item| self.pair(table, op, item, &mut held, &mut ready);
                        if let Err(error) = self.row_items(id, &entry.txn, row, &mut take) {
                            return Some(Err(error));
                        }
                    }
                    Some(Ok((_, Event::Note))) => {
                        ready.extend(held.drain(..).map(Item::Step).chain([Item::Note(notes)]));
                        notes += 1;
                    }
                }
            }
            ready.pop_front().map(Ok)
        })
    }

    /// A change is also one to each later copy of its table.
    fn row_items(
        &self,
        id: EventId,
        txn: &Transaction,
        row: RowChange,
        take: &mut impl FnMut(Oid, Op, Item),
    ) -> Result<()> {
        let copies = &self.schema_mapping.replacements.copies;
        let table = row.layout.table;
        let mut add = |row, as_of| self.item(id, txn, row, as_of).map(|(table, op, item)| take(table, op, item));
        if copies.is_being_filled(table, id) {
            return Ok(());
        } else if copies.of(table).next().is_some_and(|copied| id < copied.since) {
            require_certain(&row.layout)?;
            for copied in copies.of(table) {
                let repeated = copied.repeat(&row);
                if self.is_worth_following(repeated.layout.table) {
                    add(repeated, (copied.since - 1, copied.xid))?;
                }
            }
        }
        if self.is_worth_following(table) { add(row, (id, txn.xid)) } else { Ok(()) }
    }

    /// A table that has been dropped lives on in its copy.
    fn is_worth_following(&self, table: Oid) -> bool {
        self.schema_mapping.replacements.copies.of(table).next().is_none() || self.view.catalog().now(table).is_some()
    }

    /// The row has the columns that its table had at the event and transaction `as_of`.
    fn item(&self, id: EventId, txn: &Transaction, row: RowChange, as_of: (EventId, Xid)) -> Result<(Oid, Op, Item)> {
        let table = row.layout.table;
        let op = Op::of(&row.before, &row.after);
        if !self.schema_mapping.wanted_schema.changed.is_empty() && self.schema_mapping.is_doomed(table) {
            return Ok((table, op, Item::Doomed { id, table }));
        }
        let projection = match self.project(&row.layout, as_of.0, as_of.1) {
            Ok(projection) => projection,
            Err(why) => return Ok((table, op, Item::Unreadable { id, table, op, why })),
        };
        let given = projection.given(&row.before, &row.after, txn.time);
        let live = self.live_change((id, txn.xid), &row, &projection)?;
        let may_be_aside = projection.leaves_out() && op == Op::Update && row.before != row.after;
        let before = row.before.map(|image| projection.apply(image, &self.schema_mapping)).transpose()?;
        let after = row.after.map(|image| projection.apply(image, &self.schema_mapping)).transpose()?;
        let step = Step {
            id,
            arrival: None,
            shape: projection.shape.clone(),
            following: projection.following,
            leaves: [table; 2],
            only_other_columns: may_be_aside && before == after,
            before,
            after,
            maybe_moved: false,
            leaf: projection.leaf,
            given,
            live,
            class: None,
        };
        Ok((table, op, Item::Step(step)))
    }

    fn live_change(
        &self,
        (id, xid): (EventId, Xid),
        row: &RowChange,
        own: &Projection,
    ) -> Result<Option<Box<LiveChange>>> {
        let (mapping, root) = (&self.schema_mapping, own.shape.oid);
        let is_read = mapping.shrinks(root) || mapping.replacements.carries.iter().any(|carry| carry.target.1 == root);
        if !is_read
            || mapping.class(xid, id, root) != EventClass::Kept && !mapping.replacements.relays.events.contains(id)
        {
            return Ok(None);
        }
        let live = self.live();
        let Ok(projection) = live.project(&row.layout, id, xid) else { return Ok(None) };
        let [before, after] = [&row.before, &row.after]
            .map(|image| image.clone().map(|image| projection.apply(image, &live.schema_mapping)).transpose());
        let shape = projection.shape.clone();
        Ok(Some(Box::new(LiveChange {
            shape,
            before: before?,
            after: after?,
            present: own.present(),
            drawn: own.drawn(),
        })))
    }

    fn pair(&self, table: Oid, op: Op, item: Item, held: &mut Vec<Step>, ready: &mut VecDeque<Item>) {
        if let Some(at) = held.iter().position(|delete| delete.shape.oid == self.root(table)) {
            let mut delete = held.swap_remove(at);
            delete.maybe_moved = op == Op::Insert && table != delete.leaves[0];
            if let Item::Step(Step { id, after: Some(after), leaf, given, live, .. }) = &item
                && delete.maybe_moved
                && delete.moved_to(after)
            {
                let after = Some(after.clone());
                let leaves = [delete.leaves[0], table];
                let live = delete
                    .live
                    .take()
                    .zip(live.as_ref())
                    .map(|(left, arrived)| Box::new(LiveChange { before: left.before, ..(**arrived).clone() }));
                let is_changed = |column: &&ObjectId| {
                    live.as_ref()
                        .is_none_or(|live| live.position(column.2 as i16).is_none() || live.writes(column.2 as i16))
                };
                return ready.push_back(Item::Step(Step {
                    arrival: Some(*id),
                    leaf: *leaf,
                    given: given.iter().filter(is_changed).copied().collect(),
                    live,
                    after,
                    leaves,
                    maybe_moved: false,
                    ..delete
                }));
            }
            ready.push_back(Item::Step(delete));
        }
        match item {
            Item::Step(step) if op == Op::Delete && step.shape.def.partitioned => held.push(step),
            item => ready.push_back(item),
        }
    }
}
