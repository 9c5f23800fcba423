//! Cuts a journal into deliveries, and gives the target those that it lacks.
//!
//! The target's clock says which it has, so each arrives once by whatever way. One waits until the target has all that
//! its origin had, so none arrives before what it builds on.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use chrono::{TimeDelta, Utc};
use roaring::RoaringTreemap;

use super::node::{Node, Part};
use super::paired;
use super::plan::sections::{self, sections};
use crate::error::{Code, Error, Kind, Result};
use crate::journal::{Entry, View, Window};
use crate::model::relay::Purpose;
use crate::model::{Delivery, EventId, Lsn, NodeId, Relay, Transaction, any_within};
use crate::redo::plan::LeftOutWork;
use crate::redo::replay::{BATCH_BYTES, Replay, Work, has_commands};
use crate::redo::target;

/// The application waits for the rows of a delivery.
const MOST_EVENTS: u64 = 5000;
/// Deliveries share a commit for this long.
const COMMIT_EVERY: Duration = Duration::from_millis(100);
/// Without `--forward`, a delivery has this long to reach the target from its origin.
const GRACE: TimeDelta = TimeDelta::seconds(5);
/// After waiting for this long, a follower says why.
const PATIENCE: Duration = Duration::from_secs(8);
/// While a follower only passes what its target has, it tells the target's journal this often how far it has come.
const TELL_EVERY: Duration = Duration::from_secs(10);

enum Verdict {
    Had,
    Withhold,
    Send,
    /// For a node's work to reach the target, and why.
    Wait(NodeId, &'static str),
}

impl Replay<'_> {
    pub fn send(
        &mut self,
        view: &View,
        events: Range<EventId>,
        omitted: &LeftOutWork,
        passed: &mut dyn FnMut(&Self),
    ) -> Result<()> {
        let mut run: Vec<Entry> = Vec::new();
        let mut bytes = 0;
        for entry in view.entries(Window { events, ..Window::default() })? {
            let (entry, reached) = (entry?, self.progress.position.next);
            let is_alone = entry.txn.is_from_peer() || has_commands(&entry.txn);
            let is_full =
                run.first().is_some_and(|first| entry.txn.events.start - first.txn.events.start >= MOST_EVENTS);
            if is_alone || is_full || bytes >= BATCH_BYTES {
                self.send_own(&std::mem::take(&mut run), omitted)?;
                bytes = 0;
            }
            let is_resent = self.ledger.resent.values().any(|end| entry.txn.events.start < *end);
            if entry.txn.is_from_peer() && !sections::is_owing(&entry.txn) && !is_resent {
                self.pass_on(&entry, omitted)?;
            } else if is_alone {
                self.send_own(&[entry], omitted)?;
            } else {
                bytes += entry.weight_after(run.last());
                run.push(entry);
            }
            if self.progress.position.next > reached {
                passed(self);
            }
        }
        let must_close = !run.is_empty() && !self.paired().may_go_alone && self.redos.group.size() > 1;
        if !(must_close && self.commit().and_then(|()| self.redos.close_delivery())?) {
            self.send_own(&run, omitted)?;
        }
        self.commit()
    }

    fn send_own(&mut self, mut run: &[Entry], omitted: &LeftOutWork) -> Result<()> {
        let mut most = run.len();
        while let Some(Entry { txn: first, .. }) = run.first() {
            self.begin()?;
            let own = self.paired().own;
            let (node, held) = (&self.pairing.as_ref().expect("it is two-way").node, &self.progress.position.held);
            let is_had = |txn: &Transaction| node.has(own, txn.lsn) || held.contains(&txn.xid);
            let was_had = is_had(first);
            let part = &run[..run.iter().take(most).take_while(|entry| is_had(&entry.txn) == was_had).count()];
            let last = &part[part.len() - 1].txn;
            let delivery = Delivery {
                origin: own,
                first: first.lsn,
                last: last.lsn,
                time: last.time.timestamp_micros(),
                seen: self.told().seen.clone(),
                scope: self.told().scope,
                ..Delivery::default()
            };
            let events = first.events.start..last.events.end;
            if was_had {
                self.skip(first, events, omitted)?;
                self.paired().node.clock.pass(own, last.lsn);
            } else {
                match self.await_verdict(first, &delivery)? {
                    Verdict::Send => {}
                    // Another node has brought some of it meanwhile.
                    _ => continue,
                }
                if let Some(fewer) = self.deliver(part, events, delivery, omitted)? {
                    most = fewer;
                    continue;
                }
            }
            part.iter().for_each(|entry| self.pass(&entry.txn));
            self.commit_if_due(first)?;
            (run, most) = (&run[part.len()..], most * 2);
        }
        Ok(())
    }

    /// For a transaction that is not the source's own work.
    fn pass_on(&mut self, entry: &Entry, omitted: &LeftOutWork) -> Result<()> {
        let txn = &entry.txn;
        let is_held = self.progress.position.held.contains(&txn.xid);
        let mut is_sent = false;
        self.begin()?;
        for (events, mut delivery) in sections(txn) {
            let origin = delivery.origin;
            if origin == self.paired().own {
                (delivery.seen, delivery.scope) = (self.told().seen.clone(), self.told().scope);
            }
            loop {
                match if is_held { Verdict::Had } else { self.await_verdict(txn, &delivery)? } {
                    Verdict::Send
                        if self
                            .deliver(std::slice::from_ref(entry), events.clone(), delivery.clone(), omitted)?
                            .is_some() =>
                    {
                        continue;
                    }
                    Verdict::Send => is_sent = true,
                    Verdict::Withhold => _ = self.told().withheld.insert(origin),
                    _ if is_held && !matches!(delivery.purpose, Purpose::Retry(_)) => {
                        let node = &mut self.paired().node;
                        (origin != node.id).then(|| node.clock.pass(origin, delivery.last));
                    }
                    _ => {}
                }
                break;
            }
            if self.told_at.elapsed() > TELL_EVERY {
                (self.told_at, self.paired().turn.is_writing) = (Instant::now(), true);
            }
        }
        if !is_sent {
            self.skip(txn, txn.events.clone(), omitted)?;
        }
        for (_, relay) in txn.relays() {
            if let Relay::Compared { by, tables, before, is_repair, rewritten } = relay {
                let before = self.source.latest.first_event_from(*before)?;
                // What the repairing node lacked is gone from the source, so no other needs it.
                let only = if *by == self.paired().node.id { None } else { Some(self.redos.lacked_by(*by)?) };
                self.ledger.repaired_by_another.extend(rewritten.iter().filter(|_| only.is_some()));
                if *is_repair || only.is_none() {
                    self.ledger.forgive(&self.source.latest, tables, before, (*is_repair, only.as_ref()))?;
                }
            }
        }
        self.pass(txn);
        self.commit_if_due(txn)
    }

    fn skip(&mut self, first: &Transaction, events: Range<EventId>, omitted: &LeftOutWork) -> Result<()> {
        omitted.enter(&mut self.ledger, events.clone());
        if has_commands(first) {
            self.diverged = None;
            self.reshape(events.end)?;
        }
        Ok(())
    }

    fn pass(&mut self, txn: &Transaction) {
        let own = self.paired().own;
        sections::pass(&mut self.told().seen, own, txn);
        self.progress.position.pass(txn);
        self.progress.time = Some(txn.time);
    }

    fn commit_if_due(&mut self, last: &Transaction) -> Result<()> {
        if has_commands(last) || self.open_for() > COMMIT_EVERY { self.commit() } else { Ok(()) }
    }

    fn verdict(&self, node: &Node, txn: &Transaction, delivery: &Delivery) -> Result<Verdict> {
        let told = self.progress.two_way.as_ref().expect("it is two-way");
        let (origin, own) = (delivery.origin, self.pairing.as_ref().expect("it is two-way").own);
        if let Purpose::Retry(parts) = &delivery.purpose {
            let was_ours = |(origin, first, last): &(NodeId, Lsn, Lsn)| {
                self.ledger.passed_in_part.iter().any(|own| own.0 == *origin && own.1 <= *last && *first <= own.2)
            };
            return Ok(if parts.iter().any(was_ours) { Verdict::Send } else { Verdict::Had });
        }
        let is_known = |other: &NodeId| *other != node.id && node.clock.knows(*other);
        let now = self.redos.samples.now().unwrap_or_else(Utc::now);
        // Its own follower would bring other tables than it has here.
        let is_narrower = || {
            let direct = target::read_all_progress(&self.session)?.into_iter().filter_map(|progress| progress.two_way);
            let mut scopes = direct.filter(|direct| direct.node == Some(origin)).map(|direct| direct.scope);
            Ok::<_, Error>(scopes.any(|scope| scope != delivery.scope || scope != told.scope))
        };
        Ok(if node.has(origin, delivery.last) {
            Verdict::Had
        } else if origin != own && !is_known(&origin) && (!self.options.forward || told.withheld.contains(&origin)) {
            Verdict::Withhold
        } else if node.has(origin, delivery.first) && origin == own && !txn.is_from_peer() {
            Verdict::Had
        } else if node.has(origin, delivery.first) {
            Verdict::Wait(origin, "it has a part of some changes that can be passed on only as a whole")
        } else if let Some(from) = node.loaded_from.filter(|from| *from != own) {
            Verdict::Wait(from, "the follower that loaded it has yet to start")
        } else if let Some(lacked) = node.clock.lacks(&delivery.seen).find(is_known) {
            Verdict::Wait(lacked, "the next changes build on some that it lacks")
        } else if origin != own && !self.options.forward && now - txn.time < GRACE {
            Verdict::Wait(origin, "they are on their way")
        } else if origin != own && is_narrower()? {
            Verdict::Wait(origin, "they cannot be passed on, since the followers leave out different tables")
        } else {
            Verdict::Send
        })
    }

    /// Returns in an open transaction, which is ready for the delivery if that is to be sent.
    fn await_verdict(&mut self, txn: &Transaction, delivery: &Delivery) -> Result<Verdict> {
        let started = Instant::now();
        loop {
            self.begin()?;
            let Some(pairing) = &self.pairing else { unreachable!("it is two-way") };
            let mut verdict = self.verdict(&pairing.node, txn, delivery)?;
            match verdict {
                // A command may stop the follower, and what came before it should stay.
                Verdict::Send if has_commands(txn) && pairing.turn.is_writing => {}
                Verdict::Send if !self.prepare(&RoaringTreemap::new())? => {}
                Verdict::Wait(..) => {}
                _ => return Ok(verdict),
            }
            self.commit()?;
            while let Verdict::Wait(origin, why) = verdict {
                if started.elapsed() > PATIENCE {
                    let own = self.paired().own;
                    let place = self.redos.cards(own).unwrap_or_default().place(origin);
                    let title = format!("the target has yet to get changes from {place}");
                    return Err(Error::new(Kind::Contended, Code::AwaitsPeer, title)
                        .detail(why)
                        .hint("it goes on once they arrive; see `walback follow list` there, or if that database is lost, run `walback follow switchover` beside it"));
                }
                self.session.pause(Duration::from_millis(40))?;
                verdict = self.verdict(&Node::read(&self.session)?, txn, delivery)?;
            }
        }
    }

    /// Applies some events, or ends the transaction and says how many of the entries to try instead.
    fn deliver(
        &mut self,
        entries: &[Entry],
        events: Range<EventId>,
        mut delivery: Delivery,
        omitted: &LeftOutWork,
    ) -> Result<Option<usize>> {
        let first = &entries[0].txn;
        let mut ledger = self.ledger.clone();
        omitted.enter(&mut ledger, events.clone());
        self.paired().turn.delivery = Some(delivery.clone());
        let applied = match has_commands(first) {
            true => self.transaction_with_commands(&entries[0], &mut ledger).map(|()| None),
            false => self.apply(&Work::Live(entries, events.clone()), &mut ledger),
        };
        let fewer = match applied {
            Err(error) if error.kind == Kind::Contended && self.paired().turn.holds_rows => Some(entries.len()),
            applied => applied?,
        };
        if fewer.is_some() {
            return self.commit().map(|()| fewer);
        }
        delivery.is_partial |= any_within(&ledger.pending().ids(), &events);
        delivery.has_deltas |= entries.iter().any(|entry| self.source.writes_deltas(&entry.txn));
        let is_passed_on = delivery.origin != self.paired().own;
        if is_passed_on && delivery.scope != self.told().scope {
            delivery.scope = delivery.scope.rotate_left(1) ^ self.told().scope;
        }
        if !matches!(delivery.purpose, Purpose::Retry(_)) {
            ledger.passed_in_part.extend((is_passed_on && delivery.is_partial).then_some((
                delivery.origin,
                delivery.first,
                delivery.last,
            )));
            self.paired().node.clock.pass(delivery.origin, delivery.last);
        }
        self.ledger = ledger;
        self.end_delivery(delivery)?;
        self.paired().turn.asks |= first.truncated().next().is_some();
        if has_commands(first) { self.place_sequences(first.events.clone()) } else { Ok(()) }.map(|()| None)
    }

    fn end_delivery(&mut self, delivery: Delivery) -> Result<()> {
        self.told_at = Instant::now();
        let turn = &mut self.paired().turn;
        (turn.is_writing, turn.holds_rows) = (true, true);
        turn.delivery = Some(delivery.clone());
        paired::relay(&self.session, &[Relay::Delivery(Box::new(delivery))])
    }

    /// Ends the delivery of changes that were set aside. It goes on wherever their own deliveries went without them.
    pub fn end_retry(&mut self, ids: &RoaringTreemap) -> Result<()> {
        let Some((own, (first, last))) = self.pairing.as_ref().map(|pairing| pairing.own).zip(ids.min().zip(ids.max()))
        else {
            return Ok(());
        };
        let mut parts = BTreeMap::<NodeId, (Lsn, Lsn)>::new();
        for entry in self.source.latest.entries(Window { events: first..last + 1, ..Window::default() })? {
            let txn = entry?.txn;
            let mut found = Vec::new();
            for (_, delivery) in sections(&txn).filter(|(events, _)| any_within(ids, events)) {
                match delivery.purpose {
                    Purpose::Retry(earlier) => found.extend(earlier),
                    _ => found.push((delivery.origin, delivery.first, delivery.last)),
                }
            }
            found.extend((found.is_empty() && any_within(ids, &txn.events)).then_some((own, txn.lsn, txn.lsn)));
            found.into_iter().for_each(|(origin, first, last)| parts.entry(origin).or_insert((first, last)).1 = last);
        }
        self.paired().turn.is_retry = true;
        let told = self.told().clone();
        let delivery = Delivery {
            origin: own,
            time: Utc::now().timestamp_micros(),
            seen: told.seen,
            purpose: Purpose::Retry(parts.into_iter().map(|(origin, (first, last))| (origin, first, last)).collect()),
            scope: told.scope,
            has_deltas: !self.source.deltas.is_empty(),
            ..Delivery::default()
        };
        self.end_delivery(delivery)
    }
}
