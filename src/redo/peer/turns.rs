//! A two-way follower's transactions in its target.
//!
//! The followers into one database take turns, so in each transaction one of them knows just what the target has.

use std::collections::BTreeSet;

use super::node::{Builds, Node, Part};
use super::paired;
use super::plan::cards::Cards;
use super::plan::keys::key_of;
use super::plan::sections::{clock_before, images_of};
use super::plan::{CollisionPolicies, PeerWrites, Winners};
use super::reverse::TwoWay;
use crate::capture::{SCHEMA_VERSION, Server};
use crate::error::{Code, Error, Result};
use crate::journal::Window;
use crate::model::relay::RowDigest;
use crate::model::sql::sql;
use crate::model::{Clock, Delivery, EventId, Lsn, NodeId, Relay};
use crate::redo::bindings::TableBinder;
use crate::redo::plan::fold::TargetCatalog;
use crate::redo::replay::Replay;
use crate::redo::target;
use crate::select::Selector;

/// The application uses the database, and must not be the one to lose a deadlock with us.
pub const SHORT_WAITS: &str = "set lock_timeout = '200ms'";

pub struct Pairing {
    pub peer_writes: PeerWrites,
    /// The operator has asked for the journal to be applied even if its source is gone.
    pub may_go_alone: bool,
    /// The source's id, and the target as the open transaction leaves it.
    pub own: NodeId,
    pub node: Node,
    pub turn: Turn,
    /// What the source's journal is known to have.
    pub journaled: Clock,
}

/// What is so only until the commit.
#[derive(Default)]
pub struct Turn {
    /// The target's clock at its start.
    had: Clock,
    /// The target's tables, once they have been looked at: as they were found, and as they are.
    pub builds: Option<(Builds, Builds)>,
    /// The one that is being applied, or was last.
    pub delivery: Option<Delivery>,
    /// It has to be marked; it holds locks on the application's rows; it leaves the target something to settle.
    pub is_writing: bool,
    pub holds_rows: bool,
    pub asks: bool,
    pub is_retry: bool,
    /// The sequences of the commands before this event have been placed.
    pub placed: EventId,
    /// A row of the source's that was to get a value is not in the target.
    pub misses_rows: bool,
}

impl Replay<'_> {
    pub fn pair(&mut self, policies: Option<&CollisionPolicies>, server: &Server) -> Result<()> {
        let view = &self.source.latest;
        let next = self.progress.position.next;
        let Some(policies) = policies else {
            for entry in view
                .entries(Window::from_event(next.max(view.horizon().event)))?
                .take_while(|_| self.progress.two_way.is_some())
            {
                if entry?.txn.is_from_peer() {
                    return Err(Error::refused(Code::Circle, "the journal has changes that came from this target")
                        .hint("bring it up to date with a follower that has --two-way"));
                }
            }
            self.progress.two_way = None;
            return Ok(());
        };
        if server.installed() && server.schema_version < Some(SCHEMA_VERSION) {
            return Err(Error::refused(Code::PeerOutdated, "the target is protected by an earlier walback")
                .hint("upgrade that side too; the follower then goes on by itself"));
        }
        let winners = Winners::resolve(view.catalog(), policies)?;
        self.session.run("begin read only")?;
        winners.functions().try_for_each(|function| paired::find_resolver(&self.session, function).map(drop))?;
        self.session.run(sql!("commit; {SHORT_WAITS}", SHORT_WAITS))?;
        let since = self.session.value::<String>("select pg_current_wal_lsn()::text", &[])?.parse()?;
        self.progress.two_way.get_or_insert(TwoWay { since, ..TwoWay::default() });
        let own = self.told().node.map_or_else(|| self.introduce(server), Ok)?;
        let scope = serde_json::to_vec(&(
            &self.options.except,
            &self.options.scope.schemas,
            &self.options.map,
            self.options.ddl,
        ))?;
        let deltas = self.source.deltas.len();
        let told = self.told();
        (told.winner, told.deltas, told.scope) =
            (winners.otherwise.clone(), deltas, xxhash_rust::xxh3::xxh3_64(&scope));
        let journaled = told.seen.clone();
        let peer_writes = PeerWrites::new(&self.redos.scratch, next, winners);
        let (node, turn) = Default::default();
        self.pairing = Some(Pairing { peer_writes, may_go_alone: false, own, node, turn, journaled });
        Ok(())
    }

    /// Gives both databases their ids, and finds what the source had at the follower's start.
    fn introduce(&mut self, server: &Server) -> Result<NodeId> {
        let own = Node::introduce(&self.redos.capture.connect_to_write(&self.cancel)?, None)?;
        let peer = Node::introduce(&self.session, Some(own.id))?;
        let mut now = own.clock;
        // A follower from data format 1 that has yet to start here again has only its position.
        let reverse = self.redos.reverse((&server.system, server.database_oid), Some(peer.id))?;
        reverse.inspect(|reverse| now.come_to(peer.id, reverse.progress.position.lsn));
        let view = self.redos.capture.sync(&self.cancel)?;
        let seen = clock_before(&view, self.progress.position.next, own.id, &now)?;
        let told = self.told();
        (told.node, told.peer, told.seen) = (Some(own.id), Some(peer.id), seen);
        Ok(own.id)
    }

    pub fn told(&mut self) -> &mut TwoWay {
        self.progress.two_way.as_mut().expect("it is two-way")
    }

    pub fn paired(&mut self) -> &mut Pairing {
        self.pairing.as_mut().expect("it is two-way")
    }

    /// For the start of a transaction.
    pub fn take_turn(&mut self) -> Result<()> {
        let Some(pairing) = &mut self.pairing else { return Ok(()) };
        target::take_turn(&self.session)?;
        pairing.node = Node::read(&self.session)?;
        pairing.turn = Turn { had: pairing.node.clock.clone(), ..Turn::default() };
        if Some(pairing.node.id) == self.told().peer {
            return Ok(());
        }
        Err(Error::refused(Code::TargetMoved, "the target is another database than the follower had")
            .hint("remove the follower, and add it again"))
    }

    /// For a target that starts as a copy of the source, and so has what that had from others. Of a node whose work
    /// had not begun, only a copy by walback is taken to want it.
    pub fn inherit(&mut self, is_loaded: bool) {
        let seen = self.told().seen.clone();
        let is_held = !self.progress.position.held.is_empty();
        let Pairing { node, own, .. } = self.paired();
        if node.clock.0.is_empty() {
            node.clock = seen;
            node.clock.0.retain(|origin, extent| *origin != node.id && (is_loaded || extent.last > Lsn(0)));
            node.loaded_from = is_held.then_some(*own);
        }
    }

    /// Just before the commit.
    pub fn mark(&mut self) -> Result<()> {
        if self.pairing.is_none() {
            return Ok(());
        }
        self.require_unaltered()?;
        let mut notes = self.holds()?;
        self.ledger.resent.retain(|_, end| *end > self.progress.position.next);
        self.told().may_differ = self.ledger.may_differ();
        self.told().set_aside = self.ledger.pending().ids().len();
        let Pairing { node, own, turn, .. } = self.pairing.as_mut().expect("it is two-way");
        node.clock.come_to(*own, self.progress.position.lsn);
        node.loaded_from.take_if(|from| from == own && self.progress.position.held.is_empty());
        node.asked += u64::from(turn.asks || !notes.is_empty());
        if turn.is_writing || !notes.is_empty() {
            notes.extend([Relay::Had { clock: turn.had.clone(), asked: node.asked }, Relay::Mark]);
        }
        paired::relay(&self.session, &notes).and_then(|()| node.write(&self.session))
    }

    /// What the target must hear of the rows that have changes set aside, so that it does not settle them.
    fn holds(&mut self) -> Result<Vec<Relay>> {
        let (before, mut ids) = (self.durable().1.pending().ids(), self.ledger.pending().ids());
        let Pairing { own: by, turn, .. } = self.pairing.as_ref().expect("it is two-way");
        let mut notes = Vec::new();
        match before.is_subset(&ids) {
            true => ids -= before,
            false => notes.push(Relay::Released { by: *by, is_retry: turn.is_retry }),
        }
        let (naming, shapes) = (self.source.naming(self.options, &self.ledger, None), &self.source.shapes);
        let mut binder =
            TableBinder { session: &self.session, naming, deltas: &self.source.deltas, known: &mut self.bindings };
        let mut rows = BTreeSet::new();
        images_of(&self.source.latest, shapes, &ids, |table, leaf, image| {
            let binding = shapes.shape(table).map(|shape| binder.binding(&shape, leaf)).transpose()?;
            if let Some(there) = binding.as_ref().filter(|own| own.is_compared()).and_then(|own| own.target_table()) {
                let cell = |at: &usize| Some((there.shape.columns[*at].number, &image[there.feeds[*at].direct?]));
                rows.insert(key_of(there.shape.oid, there.shape.key.iter().filter_map(cell)) as RowDigest);
            }
            Ok(())
        })?;
        notes.extend(Vec::from_iter(rows).chunks(5000).map(|rows| Relay::Held { by: *by, rows: rows.to_vec() }));
        Ok(notes)
    }

    /// Gives the target the cards that it lacks.
    pub fn pass_cards(&mut self) -> Result<()> {
        let cards = self.redos.cards(self.paired().own)?;
        let merged = |session| {
            let known = Cards::read(session)?;
            let mut all = known.clone();
            all.merge(&cards);
            Ok::<_, Error>(Some(all).filter(|all| *all != known))
        };
        if merged(&self.session)?.is_some() {
            self.session.run("begin")?;
            target::take_turn(&self.session)?;
            merged(&self.session)?.map_or(Ok(()), |all| all.write(&self.session))?;
            self.session.commit()?;
        }
        Ok(())
    }

    /// Tells the target which of our tables it will not hear from.
    pub fn tell_unfollowed(&mut self, groups: &[Selector]) -> Result<()> {
        let catalog = self.source.shapes.view.catalog();
        let mut unfollowed = Vec::new();
        let naming = self.source.naming(self.options, &self.ledger, None);
        let binder =
            TableBinder { session: &self.session, naming, deltas: &self.source.deltas, known: &mut self.bindings };
        for table in catalog.current().filter(|table| !table.partitioned) {
            let has_function = naming.mapping.of(table.root).is_some_and(|rule| rule.function.is_some());
            let why = match &table.obstacle {
                Some(obstacle) => obstacle,
                None if table.membership.is_none() => "it is not protected",
                None if binder.ignores(table.oid)
                    || groups.iter().any(|group| group.include.covers_table(table.oid)) =>
                {
                    "the follower leaves it out"
                }
                None if has_function || binder.find(table.oid)?.is_some() || binder.find(table.root)?.is_some() => {
                    continue;
                }
                None => "this side has no such table",
            };
            unfollowed.push(format!("{} ({why})", table.qualified()));
        }
        unfollowed.truncate(100);
        let told = self.told();
        if std::mem::replace(&mut told.unfollowed, unfollowed) == told.unfollowed {
            return Ok(());
        }
        self.begin().and_then(|()| self.commit())
    }
}
