//! What the two-way followers of one database share.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use chrono::Utc;
use tokio_util::sync::CancellationToken;

use super::node::{Node, Part};
use super::paired;
use super::plan::Winners;
use super::plan::cards::{Card, Cards, Link};
use crate::capture::State;
use crate::error::{Kind, Result};
use crate::model::{EventId, NodeId, Relay};
use crate::postgres::Session;
use crate::redo::{RedoOptions, RedoService};

/// Deliveries are closed no more often than this.
const CLOSE_EVERY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Group {
    /// By the id of each target's record.
    followers: Mutex<BTreeMap<String, RedoOptions>>,
    card: Mutex<Card>,
    closing: Mutex<Option<(Session, Instant)>>,
    /// One past the first event that may leave something to settle, or 0.
    unsettled: AtomicU64,
    /// Why nothing can be settled.
    problem: Mutex<Option<String>>,
}

impl Group {
    pub fn set_followers(&self, followers: BTreeMap<String, RedoOptions>) {
        *self.followers.lock().expect("a follower panicked") = followers;
    }

    pub fn followers(&self) -> BTreeMap<String, RedoOptions> {
        self.followers.lock().expect("a follower panicked").clone()
    }

    pub fn size(&self) -> usize {
        self.followers.lock().expect("a follower panicked").len()
    }

    /// Returns the last one.
    pub fn set_problem(&self, problem: Option<String>) -> Option<String> {
        std::mem::replace(&mut self.problem.lock().expect("the settler panicked"), problem)
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.lock().expect("the settler panicked").clone()
    }

    pub fn set_unsettled(&self, first: Option<EventId>) {
        self.unsettled.store(first.map_or(0, |first| first + 1), Relaxed);
    }

    pub fn unsettled(&self) -> Option<EventId> {
        self.unsettled.load(Relaxed).checked_sub(1)
    }
}

impl RedoService {
    /// The cards that have come here, and our own.
    pub fn cards(&self, own: NodeId) -> Result<Cards> {
        let view = self.capture.journal.view();
        let mut links = BTreeMap::new();
        for (id, options) in self.group.followers() {
            let peer = self.records.get(&id).and_then(|record| record.progress.two_way?.peer);
            let winners = Winners::resolve(view.catalog(), &options.two_way.unwrap_or_default()).unwrap_or_default();
            links.extend(
                peer.map(|peer| (peer, Link { forward: options.forward, winners: winners.by_name(view.catalog()) })),
            );
        }
        let mut cards = self.capture.ask(Cards::read)?;
        let mut card = self.group.card.lock().expect("a follower panicked");
        if card.links != links {
            // It must count as the later one even if the clock has been set back.
            let last = cards.0.get(&own).map_or(card.told_at, |known| known.told_at.max(card.told_at));
            let told_at = Utc::now().max(last + Duration::from_micros(1));
            *card = Card { place: self.capture.settings.place(), told_at, links };
        }
        cards.0.insert(own, card.clone());
        Ok(cards)
    }

    /// Whether followers lead from here to a database, directly or through other nodes.
    pub fn is_member(&self, other: &Session) -> Result<bool> {
        if self.group.size() == 0 {
            return Ok(false);
        }
        let (own, other) = (self.capture.ask(Node::read)?.id, Node::read(other)?.id);
        Ok(own != other && self.cards(own)?.members(own).contains(&other))
    }

    /// Ends the delivery that is open with a mark in the source's WAL. So every follower cuts the work at the same
    /// places, and a peer has all of a delivery that another passes on, or none. False if no mark can come.
    pub fn close_delivery(&self) -> Result<bool> {
        if !matches!(self.capture.state(), State::Streaming) {
            return Ok(false);
        }
        let mut closing = self.group.closing.lock().expect("a follower panicked");
        let connect = || {
            let session = self.capture.connect_to_write(&CancellationToken::new())?.within(Duration::from_secs(15));
            session.run("set synchronous_commit = local").map(|()| session)
        };
        let session = match closing.take_if(|(_, last)| last.elapsed() >= CLOSE_EVERY) {
            Some((session, _)) => Ok(session),
            None if closing.is_some() => return Ok(true),
            None => connect(),
        };
        match session.and_then(|session| paired::relay(&session, &[Relay::Mark]).map(|()| session)) {
            Ok(session) => *closing = Some((session, Instant::now())),
            Err(error) if error.kind == Kind::Unavailable => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }
}
