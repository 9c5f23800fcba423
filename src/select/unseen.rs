//! Whether a selection takes in a schema change that no event trigger reported.
//!
//! The catalog may say which transaction made it. If that one changed nothing else, the journal knows only between
//! which two positions it committed.

use chrono::{DateTime, Utc};

use super::filter::{Filter, Selector};
use super::selected::Selected;
use crate::error::Result;
use crate::journal::{Unseen, View, Window};
use crate::model::{Lsn, Oid, Op, Xid};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Takes {
    No,
    Maybe,
    Yes,
}

pub type Instant = (Lsn, DateTime<Utc>);

impl Filter {
    /// Whether work that it asks for may have committed between two instants. `extent` is that of the work that it found.
    pub fn may_reach(&self, extent: Option<(Instant, Instant)>, from: Instant, to: Option<Instant>) -> bool {
        let (first, last) = match (&self.xids, extent) {
            (Some(_), Some(extent)) => extent,
            _ => self.bounds(),
        };
        last.0 >= from.0 && last.1 >= from.1 && to.is_none_or(|to| first.0 < to.0 && first.1 < to.1)
    }

    /// Whether it may select work of the transaction that committed then, be that in the journal or not.
    pub fn may_take(&self, xid: Xid, at: Instant) -> bool {
        let Window { lsns, times, xids, .. } = &self.window;
        self.xids.as_ref().is_none_or(|named| named.contains(&xid))
            && xids.contains(&xid)
            && lsns.contains(&at.0)
            && times.contains(&at.1)
    }

    fn bounds(&self) -> (Instant, Instant) {
        let Window { lsns, times, .. } = &self.window;
        ((*lsns.start(), *times.start()), (*lsns.end(), *times.end()))
    }

    pub fn takes_definition_of(&self, table: Oid) -> bool {
        self.predicate.is_none() && self.admits_row(table, Op::Ddl)
    }

    /// Leaves aside which tables it is about.
    pub fn takes(&self, view: &View, change: &Unseen, extent: Option<(Instant, Instant)>) -> Result<Takes> {
        if let Some(writer) = change.writer {
            if let Some(entry) = view.find(writer)? {
                return Ok(if self.admits(&entry.txn) { Takes::Yes } else { Takes::No });
            }
            match &self.xids {
                Some(xids) if xids.contains(&writer) => return Ok(Takes::Yes),
                // It can be a subtransaction of one that began before it.
                Some(xids) if xids.len() == 1 && xids.first() > Some(&writer) => return Ok(Takes::No),
                _ => {}
            }
        }
        if self.xids.is_some() && extent.is_none() {
            return Ok(Takes::No);
        }
        let before =
            view.entries(Window { lsns: Lsn(0)..=change.from_lsn, ..Window::default() })?.next_back().transpose()?;
        let from = (change.from_lsn, before.map_or(DateTime::<Utc>::MIN_UTC, |entry| entry.txn.time));
        let to = (change.to_lsn, change.until);
        let (first, last) = self.bounds();
        let is_within = first.0 <= from.0 && first.1 <= from.1 && last.0 >= to.0 && last.1 >= to.1;
        Ok(match self.may_reach(extent, from, Some(to)) {
            true if is_within && self.asks_only_when() => Takes::Yes,
            true => Takes::Maybe,
            false => Takes::No,
        })
    }
}

impl Selected {
    pub fn extent(&self) -> Option<(Instant, Instant)> {
        self.first.zip(self.last)
    }

    /// Takes in the unseen changes that are selected and can be undone, and lists as missing those that only may be.
    pub fn add_unseen(&mut self, view: &View, selector: &Selector) -> Result<()> {
        let extent = self.extent();
        for change in &view.history().unseen {
            let takes = selector.include.takes(view, change, extent)?;
            let mut groups = Vec::new();
            for group in selector.except.iter().take_while(|_| takes > Takes::No) {
                if group.takes(view, change, None)? == Takes::Yes {
                    groups.push(group);
                }
            }
            let is_asked = |table: Oid| {
                selector.include.takes_definition_of(table)
                    && !groups.iter().any(|group| group.takes_definition_of(table))
            };
            let asked: Vec<_> = change.objects.iter().filter(|(_, table)| is_asked(*table)).collect();
            if takes == Takes::No || asked.is_empty() {
                continue;
            } else if takes == Takes::Maybe || !change.is_reversible {
                self.missing.push(change.describe());
                self.unplaced.extend(change.writer.filter(|_| change.is_reversible));
                continue;
            }
            self.unseen.extend(asked.into_iter().map(|(object, _)| (change.at, *object)));
            if !view.catalog().objects.commands.contains_key(&change.at) {
                self.changes.insert(change.at);
                self.first = self.first.or(Some((change.to_lsn, change.until)));
                self.last = self.last.or(self.first);
                if let Some(writer) = change.writer.filter(|writer| !self.xids.contains(writer)) {
                    self.xids.push(writer);
                    self.transactions += 1;
                }
                self.transactions = self.transactions.max(1);
            }
        }
        Ok(())
    }
}
