//! A time in which a table was unlogged, as for a bulk load.
//!
//! The journal lacks what was written then, but the next table copy has the result. A target can take its rows from that
//! if they are what it would have come to: nothing that is left out may have written them, or led to them.

use std::ops::Range;

use crate::doubt::writer_of;
use crate::error::{Code, Error, Result};
use crate::journal::{View, Window};
use crate::model::{ChangeSet, EventId, Op, Reference, Transaction, Triggers, Version, keywords};
use crate::select::Filter;

pub struct UnloggedTime<'a> {
    first: &'a Version,
    /// The version with which it is protected again.
    pub end: &'a Version,
}

impl<'a> UnloggedTime<'a> {
    /// Those that have ended, among a table's versions.
    pub fn all(versions: &'a [Version]) -> impl Iterator<Item = Self> {
        versions.split_inclusive(|version| version.def.membership.is_some()).filter_map(|run| {
            let (end, unprotected) =
                run.split_last().filter(|(end, _)| end.def.membership.is_some() && !end.dropped)?;
            let has_other_cause = |version: &Version| version.def.obstacle.is_some() && !version.def.is_unlogged();
            let is_unlogged = unprotected.last()?.def.is_unlogged() && !unprotected.iter().any(has_other_cause);
            is_unlogged.then(|| Self { first: &unprotected[0], end })
        })
    }

    /// The commands that begin and end it count.
    pub fn has(&self, event: EventId) -> bool {
        (self.first.since..=self.end.since).contains(&event)
    }

    /// The commands lock the table, so each write to it in between is in a transaction that has some of these events, or
    /// lies between two that do.
    fn events(&self, view: &View) -> Range<EventId> {
        self.first.since.max(view.horizon().event)..self.end.since + 1
    }

    /// Whether a group may ask for writes of that time to be left out.
    pub fn is_reached_by(&self, view: &View, group: &Filter) -> Result<bool> {
        if !group.admits_table(self.end.def.oid) {
            return Ok(false);
        } else if group.xids.is_none() {
            let (from, to) = ((self.first.lsn, self.first.time), (self.end.lsn, self.end.time));
            return Ok(group.may_reach(None, from, Some(to)) || group.may_take(self.end.xid, to));
        }
        for entry in view.entries(Window { events: self.events(view), ..Window::default() })? {
            if group.admits(&entry?.txn) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Why the copy's rows may not be those that a target should have which lacks this work.
    fn obstacle(&self, view: &View, lacked: &ChangeSet) -> Result<Option<String>> {
        let (catalog, def) = (view.catalog(), &self.end.def);
        if !catalog.excluded.places(def).is_empty() {
            return Ok(Some("it has excluded columns".into()));
        } else if view.history().erasures.all.iter().any(|erasure| erasure.tables.contains(&def.oid)) {
            return Ok(Some("some of its rows have been erased".into()));
        }
        let (ids, events) = (lacked.ids(), self.events(view));
        let mut references = catalog.references_at(self.end.since);
        references.retain(|reference| reference.child == def.root);
        let moves_keys = |txn: &Transaction, parent: &Reference| {
            let is_key = |number: i16| parent.referenced.iter().any(|column| column.2 as i16 == number);
            txn.work().filter(|(table, ..)| catalog.root(*table) == parent.parent).any(|(table, op, _)| {
                op != Op::Update || table != parent.parent || txn.changed_in(table).iter().any(|own| is_key(own.column))
            })
        };
        let mut lacks_any = false;
        for entry in view.holders(&ids)? {
            let txn = entry?.txn;
            if txn.events.start >= events.end {
                break;
            }
            let is_own = txn.tables().any(|table| catalog.root(table) == def.root)
                || references.iter().any(|parent| moves_keys(&txn, parent));
            if is_own || txn.events.end > events.start || txn.schema_changes().next().is_some() {
                return Ok(Some(format!(
                    "the target lacks work of transaction {}, which may have changed it",
                    txn.xid
                )));
            }
            lacks_any = true;
        }
        if !lacks_any {
            return Ok(None);
        }
        let mut meanwhile = ChangeSet::default();
        meanwhile.insert_range(events.clone());
        let (triggers, moments) =
            (Triggers::default(), catalog.objects.commands.range(events.clone()).map(|(at, _)| *at));
        let writers = |at| {
            let own = triggers.of(catalog, def.oid, at).into_iter().filter(|own| !own.1.only_stamps_time());
            own.chain(triggers.unseen_writers(catalog, def.oid, at))
        };
        let own = moments.chain([events.start]).flat_map(writers).next().map(|own| own.0.clone());
        let writer = own.map_or_else(|| writer_of(view, &meanwhile, def), |own| Ok(Some(own)))?;
        Ok(writer
            .map(|writer| format!("it is written through {writer}, which may depend on work that the target lacks")))
    }

    pub fn check(&self, view: &View, lacked: &ChangeSet) -> Result<()> {
        self.obstacle(view, lacked)?.map_or(Ok(()), |why| Err(self.refusal(&why)))
    }

    pub fn refusal(&self, why: &str) -> Error {
        let name = self.end.def.qualified();
        Error::refused(
            Code::Gap,
            format!("{name} was unlogged on the way, and its rows cannot be taken from a later copy"),
        )
        .detail(why)
        .hint(format!("leave it out with {}, or start from a later copy", keywords::except_table(&name)))
    }
}
