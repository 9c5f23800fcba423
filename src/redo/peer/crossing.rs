//! Rows that cross a peer's schema changes.
//!
//! A value must not land in a column that has since been converted, renamed or replaced. So the command goes first: a
//! follower that finds a table of its target altered holds its rows back until the command is in its own journal, and
//! then sends the rows as that has left them.

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use roaring::RoaringTreemap;

use super::node::{Alteration, Builds, Node, Part};
use super::paired::{self, Build};
use super::plan::sections::sections;
use super::reverse::Awaited;
use super::turns::Pairing;
use crate::error::{Error, Kind, Result};
use crate::model::relay::Purpose;
use crate::model::{Clock, EventId, Lsn, NodeId, Oid, Relay, SchemaChange, Transaction};
use crate::redo::bindings::TableBinder;
use crate::redo::plan::Ledger;
use crate::redo::replay::Replay;

/// After this long, two followers that await each other set such rows aside instead.
const STANDOFF: TimeDelta = TimeDelta::seconds(10);
const JOURNAL_WAIT: Duration = Duration::from_secs(10);

impl Replay<'_> {
    /// Notes how the target's tables are built, and returns whether the application has altered one since last time.
    fn note_builds(&mut self) -> Result<bool> {
        let found = paired::builds(&self.session)?;
        let Pairing { node, turn, .. } = self.pairing.as_mut().expect("it is two-way");
        let (_, builds) = turn.builds.as_mut().expect("they have been read");
        // A table that we have not seen may have taken another's place. At first only a rewrite is cause for doubt.
        let is_altered = |build: &&Build| match builds.columns.get(&build.table) {
            Some(columns) => build.columns != *columns,
            None => build.is_ours || build.is_rewritten || !builds.columns.is_empty(),
        };
        let altered: Vec<_> = found.iter().filter(is_altered).collect();
        let mut is_local = false;
        for build in altered {
            let arrival = self.session.insert_position()?;
            let brought = turn.delivery.as_ref().filter(|own| build.is_ours && matches!(own.purpose, Purpose::Work));
            let (origin, commit) = brought.map_or((node.id, arrival), |delivery| (delivery.origin, delivery.last));
            builds.altered.entry(build.root).or_default().insert(origin, Alteration { commit, arrival });
            is_local |= !build.is_ours;
        }
        builds.columns = found.iter().map(|build| (build.table, build.columns)).collect();
        let tops: BTreeSet<Oid> = found.iter().map(|build| build.root).collect();
        builds.altered.retain(|top, _| tops.contains(top));
        Ok(is_local)
    }

    /// For just before a commit, when our locks keep any further change out.
    pub fn require_unaltered(&mut self) -> Result<()> {
        let turn = &self.paired().turn;
        if turn.builds.is_some() && turn.holds_rows && self.note_builds()? {
            return Err(Error::stale("a table of the target has been altered"));
        }
        let changed = self.paired().turn.builds.take().filter(|(found, builds)| found != builds);
        changed.map_or(Ok(()), |(_, builds)| builds.write(&self.session))
    }

    /// The commands behind the target's tables that a journal with this clock lacks.
    fn lacked(&self, clock: &Clock) -> Vec<(Oid, NodeId, Lsn)> {
        let Pairing { own, node, turn, .. } = self.pairing.as_ref().expect("it is two-way");
        let mut lacked = Vec::new();
        for (table, origins) in turn.builds.iter().flat_map(|(_, builds)| &builds.altered) {
            for (origin, Alteration { commit, arrival }) in origins.iter().filter(|(origin, _)| *origin != own) {
                let (origin, commit) = if clock.knows(*origin) { (*origin, *commit) } else { (node.id, *arrival) };
                lacked.extend((!clock.has(origin, commit)).then_some((*table, origin, commit)));
            }
        }
        lacked
    }

    /// Brings up to date what is awaited, and returns whether waiting for that can end.
    fn await_commands(&mut self) -> Result<bool> {
        let seen = self.told().seen.clone();
        self.paired().journaled.merge(&seen);
        let mut lacked = self.lacked(&self.pairing.as_ref().expect("it is two-way").journaled);
        let mut can_wait = true;
        if !lacked.is_empty() {
            let (capture, peer) = (&self.redos.capture, self.paired().node.id);
            let look = || {
                let reverse = self.redos.reverse((&self.progress.home.0, self.progress.home.1), Some(peer))?;
                Ok::<_, Error>((
                    reverse,
                    capture.ask(Node::read)?.clock,
                    capture.sync_within(JOURNAL_WAIT, &self.cancel)?,
                ))
            };
            match look() {
                // Without a follower in reverse no command is on its way.
                Ok((None, ..)) => lacked.clear(),
                Ok((Some(reverse), clock, view)) => {
                    self.take_in(&view)?;
                    lacked = self.lacked(&clock);
                    self.paired().journaled.merge(&clock);
                    let theirs = reverse.progress.two_way.and_then(|told| told.awaited);
                    let is_long = self.told().awaited.as_ref().is_some_and(|ours| Utc::now() - ours.since > STANDOFF);
                    let node = &self.paired().node;
                    let mut commits = theirs.iter().flat_map(|theirs| &theirs.commits);
                    can_wait = !is_long || commits.all(|(origin, commit)| node.has(*origin, *commit));
                }
                Err(error) if error.kind == Kind::Unavailable => can_wait = !self.paired().may_go_alone,
                Err(error) => return Err(error),
            }
        }
        let told = self.told();
        told.awaited = (!lacked.is_empty()).then(|| Awaited {
            tables: lacked.iter().map(|(table, ..)| *table).collect(),
            commits: lacked.iter().map(|(_, origin, commit)| (*origin, *commit)).collect(),
            since: told.awaited.as_ref().map_or_else(Utc::now, |known| known.since),
        });
        Ok(can_wait)
    }

    /// Makes the open transaction ready to write rows. False if it has found something that must be committed first.
    /// `waiting` are events that are being retried.
    pub fn prepare(&mut self, waiting: &RoaringTreemap) -> Result<bool> {
        if self.paired().turn.builds.is_some() {
            return Ok(true);
        }
        let known = self.told().awaited.clone();
        let found = Builds::read(&self.session)?;
        let mut builds = found.clone();
        let mut inherited = std::mem::take(&mut self.ledger.builds);
        if builds.columns.is_empty() {
            inherited.retain(|table, _| known.as_ref().is_none_or(|known| !known.tables.contains(table)));
            builds.columns = inherited;
        }
        self.paired().turn.builds = Some((found, builds));
        // The mark gives the follower in reverse a later transaction to come past.
        if self.note_builds()? {
            self.paired().turn.is_writing = true;
            return Ok(false);
        }
        let can_wait = self.await_commands()?;
        if self.told().awaited != known {
            return Ok(false);
        }
        let next = self.progress.position.next;
        let whole =
            self.ledger.pending().ids().into_iter().filter(|id| self.ledger.aside.iter().any(|(_, own)| own.has(*id)));
        let Pairing { peer_writes, node, .. } = self.pairing.as_mut().expect("it is two-way");
        let view = &self.source.latest;
        peer_writes.scan(view, next.min(waiting.min().unwrap_or(next)), &whole.collect())?;
        peer_writes.take_commands(view.catalog(), |txn, at| {
            let mut holders = sections(txn).filter(|(events, _)| events.contains(&at));
            at < next || holders.all(|(_, own)| matches!(own.purpose, Purpose::Work) && node.has(own.origin, own.last))
        });
        peer_writes.awaited = known.map(|known| known.tables).unwrap_or_default();
        peer_writes.can_wait = can_wait;
        // Our tables count as the commands that the target has had have left them, up to the first that it lacks.
        let commands = view.catalog().objects.commands.range(next..);
        let end = commands.map_while(|(at, _)| peer_writes.end_of_command(*at)).last().unwrap_or(next);
        if end > next.max(self.source.ahead) {
            self.diverged = None;
            self.source.ahead = end;
            self.reshape(end)?;
        }
        Ok(true)
    }

    /// Opens a transaction that is ready to write rows.
    pub fn begin_prepared(&mut self, waiting: &RoaringTreemap) -> Result<()> {
        self.begin()?;
        while self.pairing.is_some() && !self.prepare(waiting)? {
            self.commit().and_then(|()| self.begin())?;
        }
        Ok(())
    }

    /// For a command that has just been replayed. If the target has had another for one of its tables meanwhile,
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
        let is_undo = txn.mark().is_some() || txn.relays().any(|(_, relay)| matches!(relay, Relay::Undo));
        paired::relay(&self.session, if is_undo { &[Relay::Undo] } else { &[] })
    }
}
