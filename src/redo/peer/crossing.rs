//! Rows that cross the other side's schema changes in a two-way pair.
//!
//! A value must not land in a column that has since been converted, renamed or replaced. So the command goes first: a
//! follower that finds a table of its target altered holds its rows back until the other follower has come past that
//! moment. The command is then in its own journal, and it sends the rows as that has left them.

use std::collections::BTreeSet;

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

use super::paired::{self, Build};
use crate::error::{Error, Result};
use crate::model::{EventId, Lsn, Oid, Relay, SchemaChange, Transaction};
use crate::redo::bindings::TableBinder;
use crate::redo::plan::Ledger;
use crate::redo::replay::Replay;

/// After this long, two followers that await each other set such rows aside instead.
const STANDOFF: TimeDelta = TimeDelta::seconds(10);

/// The target's tables that were altered before a position of its WAL.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Awaited {
    tables: BTreeSet<Oid>,
    lsn: Lsn,
    since: DateTime<Utc>,
}

impl Replay<'_> {
    /// Notes how the target's tables are built, and returns those that someone else has altered since last time.
    fn rebuilt(&mut self) -> Result<BTreeSet<Oid>> {
        let builds = paired::builds(&self.session)?;
        let known = &self.ledger.builds;
        // A table that we have not seen may have taken another's place. At first only a rewrite is cause for doubt.
        let is_altered = |build: &&Build| match known.get(&build.table) {
            Some(columns) => build.columns != *columns,
            None => build.is_rewritten || !known.is_empty(),
        };
        let found = builds.iter().filter(|build| !build.is_ours).filter(is_altered).map(|build| build.root).collect();
        self.ledger.builds = builds.iter().map(|build| (build.table, build.columns)).collect();
        Ok(found)
    }

    /// For just before a commit, when our locks keep any further change out.
    pub fn require_unaltered(&mut self) -> Result<()> {
        if self.rebuilt()?.is_empty() { Ok(()) } else { Err(Error::stale("a table of the target has been altered")) }
    }

    /// Brings up to date what is awaited of the other follower, and returns whether waiting for that can end.
    /// No transaction may be open.
    pub fn watch_target(&mut self, has_source: bool) -> Result<bool> {
        let reverse = if has_source { self.redos.reverse()? } else { None };
        let reverse = reverse.map(|reverse| reverse.progress).filter(|reverse| reverse.source == self.progress.home);
        let mut tables = self.rebuilt()?;
        let known = self.told().awaited.clone();
        let is_new = !tables.is_empty();
        let awaited = if is_new {
            tables.extend(known.iter().flat_map(|known| &known.tables));
            let lsn = self.session.value::<String>("select pg_current_wal_insert_lsn()::text", &[])?.parse()?;
            Some(Awaited { tables, lsn, since: Utc::now() })
        } else {
            known.clone().filter(|known| reverse.as_ref().is_none_or(|reverse| reverse.position.lsn < known.lsn))
        };
        // Without a follower in reverse no command is on its way.
        let awaited = if !has_source || reverse.is_some() { awaited } else { None };
        if awaited != known {
            self.told().awaited.clone_from(&awaited);
            self.begin()?;
            // The mark gives the other follower a later transaction to come past.
            self.pairing.iter_mut().for_each(|pairing| pairing.is_writing = is_new);
            self.commit()?;
        }
        let theirs = reverse.and_then(|reverse| reverse.two_way?.awaited);
        let is_standoff = awaited.as_ref().zip(theirs).is_some_and(|(ours, theirs)| {
            self.progress.position.lsn < theirs.lsn && Utc::now() - ours.since > STANDOFF
        });
        Ok(has_source && !is_standoff)
    }

    /// For a command of our own that has just been replayed. If the other side has altered one of its tables meanwhile,
    /// each side gets the two commands in another order.
    pub fn note_command(
        &mut self,
        txn: &Transaction,
        (at, change): (EventId, &SchemaChange),
        ledger: &mut Ledger,
    ) -> Result<()> {
        let Some(peer_writes) = self.pairing.as_ref().map(|pairing| &pairing.peer_writes) else { return Ok(()) };
        let naming = self.source.naming(self.options, ledger, None);
        let binder =
            TableBinder { session: &self.session, naming, deltas: &self.source.deltas, known: &mut self.bindings };
        let mut crossed = Vec::new();
        for root in change.tables.iter().map(|table| table.root) {
            let is_awaited = !peer_writes.awaited.is_empty()
                && binder.find(root)?.is_some_and(|found| peer_writes.awaited.contains(&found));
            crossed.extend((is_awaited || peer_writes.alteration_after(root, at).is_some()).then_some(root));
        }
        ledger.altered_twice.extend(crossed);
        paired::relay(&self.session, if txn.mark().is_some() { &[Relay::Undo] } else { &[] })
    }

    /// For the start of a turn. Takes our tables to be as the other side's commands have left them, since the target's
    /// are. It cannot look past a command of our own, which the target lacks.
    pub fn look_ahead(&mut self, can_wait: bool) -> Result<()> {
        let next = self.progress.position.next;
        let tables = self.told().awaited.clone().map(|awaited| awaited.tables);
        let peer_writes = &mut self.pairing.as_mut().expect("it is two-way").peer_writes;
        let commands = self.source.latest.catalog().objects.commands.range(next..);
        let end = commands.map_while(|(at, _)| peer_writes.end_of_command(*at)).last().unwrap_or(next);
        peer_writes.awaited = tables.unwrap_or_default();
        peer_writes.can_wait = can_wait;
        if end > next.max(self.source.ahead) {
            self.diverged = None;
            self.source.ahead = end;
            self.reshape(end)?;
        }
        Ok(())
    }
}
