//! The two followers of a pair take turns, and tell each other how they are doing.
//!
//! A turn is an advisory lock in both databases, and in it the journal is brought up to date first. So a follower
//! knows every write that the other has made to its source, and no two writes ever cross.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::crossing::Awaited;
use super::paired;
use super::plan::{CollisionPolicies, PeerWrites, Winner, Winners};
use crate::capture::Server;
use crate::error::{Code, Error, Kind, Result};
use crate::journal::{View, Window};
use crate::model::sql::sql;
use crate::model::{Lsn, Note, Relay, Transaction};
use crate::postgres::Session;
use crate::redo::bindings::TableBinder;
use crate::redo::plan::fold::TargetCatalog;
use crate::redo::records::Progress;
use crate::redo::replay::Replay;
use crate::redo::start::ADVISORY_KEY;
use crate::redo::{RedoService, target};
use crate::select::Selector;

/// The bytes spell "walturn".
const TURN: i64 = 0x77_61_6c_74_75_72_6e;
const JOURNAL_WAIT: Duration = Duration::from_secs(60);
/// The application uses the target, and must not be the one to lose a deadlock with us.
pub const SHORT_WAITS: &str = "set lock_timeout = '200ms'";

/// What a two-way follower says of itself in its target.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TwoWay {
    /// The target's own position, from which on all that the follower has written there is marked.
    pub since: Lsn,
    /// Its source's tables that it does not follow, each with the reason.
    pub unfollowed: Vec<String>,
    pub set_aside: u64,
    pub winner: Winner,
    pub deltas: usize,
    pub awaited: Option<Awaited>,
}

pub struct Pairing {
    pub peer_writes: PeerWrites,
    /// The operator has asked for the journal to be applied even if its source is gone.
    pub may_go_alone: bool,
    /// The open transaction has to be marked.
    pub is_writing: bool,
    /// Holds the source's lock, with whether that one is taken first.
    source: Option<(Session, bool)>,
}

/// The follower that writes to our source.
pub struct Reverse {
    pub progress: Progress,
    pub is_running: bool,
}

impl RedoService {
    pub fn reverse(&self) -> Result<Option<Reverse>> {
        let held = "select exists (select from pg_locks where locktype = 'advisory' and granted and (classid::int8 << 32 | objid::int8) = $1
                                   and database = (select oid from pg_database where datname = current_database()))";
        self.capture.ask(|session| {
            let is_running = session.value(held, &[&ADVISORY_KEY])?;
            Ok(target::read_progress(session)?.map(|progress| Reverse { progress, is_running }))
        })
    }

    /// Refuses to close a circle of followers in which a change would go round, or stop short.
    pub fn check_circle(&self, target: &Server, is_two_way: bool) -> Result<()> {
        let reverse = match self.reverse() {
            Err(error) if error.kind == Kind::Unavailable => None,
            reverse => reverse?,
        };
        let Some(Reverse { progress, is_running: true }) = reverse else { return Ok(()) };
        let is_pair = progress.source == (target.system.clone(), target.database_oid) && target.installed();
        let (title, hint) = match (is_pair, progress.two_way.is_some(), is_two_way) {
            (true, false, _) => (
                "the target feeds the source through a one-way follower",
                "remove that follower and add it again with --two-way, which keeps its position; give this one --two-way too",
            ),
            (true, true, false) => {
                ("the target feeds the source, so every change would come back", "give this follower --two-way")
            }
            (false, true, true) => {
                ("the source is in a two-way pair with another database", "remove that pair's followers first")
            }
            _ => return Ok(()),
        };
        Err(Error::refused(Code::Circle, title).hint(hint))
    }

    /// For the second follower of a pair: where the target stands, since all that the first brought came from there.
    pub fn start_of_pair(&self, view: &View, target: &Server) -> Result<Option<Lsn>> {
        let first =
            self.reverse()?.filter(|first| first.progress.source == (target.system.clone(), target.database_oid));
        let Some(first) = first.and_then(|first| first.progress.two_way) else { return Ok(None) };
        let times = view.identity().start_time..=chrono::DateTime::<chrono::Utc>::MAX_UTC;
        let protected = view.entries(Window { times, ..Window::default() })?.next().transpose()?;
        let protected = if view.horizon().time > view.identity().start_time {
            Lsn(0)
        } else {
            protected.map_or(view.position(), |entry| entry.txn.lsn)
        };
        Ok(Some(first.since.max(protected).max(view.identity().start_lsn)))
    }
}

impl Replay<'_> {
    pub fn pair(&mut self, policies: Option<&CollisionPolicies>) -> Result<()> {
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
        let winners = Winners::resolve(view.catalog(), policies)?;
        self.session.run("begin read only")?;
        winners.functions().try_for_each(|function| paired::find_resolver(&self.session, function).map(drop))?;
        self.session.run(sql!("commit; {SHORT_WAITS}", SHORT_WAITS))?;
        let since = self.session.value::<String>("select pg_current_wal_lsn()::text", &[])?.parse()?;
        let told = self.progress.two_way.get_or_insert(TwoWay { since, ..TwoWay::default() });
        told.winner = winners.otherwise.clone();
        told.deltas = self.source.deltas.len();
        let peer_writes = PeerWrites::new(&self.redos.scratch, next, winners);
        self.pairing = Some(Pairing { peer_writes, may_go_alone: false, is_writing: false, source: None });
        Ok(())
    }

    /// Whether passing a transaction may write to the target. One that came from there mostly does not.
    pub fn has_work(&self, txn: &Transaction) -> bool {
        let differs = |(_, note): &(_, Note)| matches!(note, Note::Peer(Relay::Row(row)) if !row.agrees());
        !txn.is_from_peer()
            || txn.notes.iter().any(differs)
            || self.ledger.resent.values().any(|end| txn.events.start < *end)
    }

    fn lock_both(&mut self) -> Result<View> {
        let capture = &self.redos.capture;
        let pairing = self.pairing.as_mut().expect("it is two-way");
        let (source, is_first) = match &pairing.source {
            Some(known) => known,
            None => {
                let source = Session::connect(&capture.settings)?.cancelled_by(&self.cancel);
                source.run(
                    "set tcp_keepalives_idle = 5; set tcp_keepalives_interval = 2; set tcp_keepalives_count = 5",
                )?;
                let is_first = Server::read(&source)?.instance() < Server::read(&self.session)?.instance();
                pairing.source.insert((source, is_first))
            }
        };
        for session in if *is_first { [source, &self.session] } else { [&self.session, source] } {
            lock(session)?;
        }
        capture.sync_within(JOURNAL_WAIT, &self.cancel)
    }

    /// Does nothing for a one-way follower. No transaction may be open. `waiting` are events that are being retried.
    pub fn take_turn(&mut self, waiting: &roaring::RoaringTreemap) -> Result<()> {
        let Some(may_go_alone) = self.pairing.as_ref().map(|pairing| pairing.may_go_alone) else { return Ok(()) };
        let view = match self.lock_both() {
            Err(error) if error.kind == Kind::Unavailable && may_go_alone => {
                self.pairing.as_mut().expect("it is two-way").source = None;
                lock(&self.session).map(|()| self.redos.capture.journal.view())?
            }
            Err(error) if error.kind == Kind::Unavailable && self.session.run("").is_ok() => {
                let hint = "it goes on by itself; if the source is gone for good, `walback follow switchover` applies what the journal has";
                return Err(Error::new(
                    Kind::Unavailable,
                    Code::SourceUnreachable,
                    "a two-way follower needs its source",
                )
                .detail(error.summary())
                .hint(hint));
            }
            locked => locked?,
        };
        self.take_in(&view)?;
        let can_wait = self.watch_target(self.pairing.as_ref().is_some_and(|pairing| pairing.source.is_some()))?;
        let pairing = self.pairing.as_mut().expect("it is two-way");
        let next = self.progress.position.next;
        let whole =
            self.ledger.pending().ids().into_iter().filter(|id| self.ledger.aside.iter().any(|(_, own)| own.has(*id)));
        pairing.is_writing = true;
        pairing.peer_writes.scan(&view, next.min(waiting.min().unwrap_or(next)), &whole.collect())?;
        self.look_ahead(can_wait)
    }

    pub fn told(&mut self) -> &mut TwoWay {
        self.progress.two_way.as_mut().expect("it is two-way")
    }

    /// After the commit.
    pub fn end_turn(&mut self) -> Result<()> {
        let Some(pairing) = &self.pairing else { return Ok(()) };
        let source = pairing.source.iter().map(|(session, _)| session);
        source
            .chain([&self.session])
            .try_for_each(|session| session.run(sql!("select pg_advisory_unlock({TURN})", TURN)))
    }

    /// Just before the commit.
    pub fn mark(&mut self) -> Result<()> {
        let (Some(pairing), Some(told)) = (&mut self.pairing, &mut self.progress.two_way) else { return Ok(()) };
        let next = self.progress.position.next;
        self.ledger.resent.retain(|_, end| *end > next);
        told.set_aside = self.ledger.pending().ids().len();
        if !std::mem::take(&mut pairing.is_writing) {
            return Ok(());
        }
        self.require_unaltered()?;
        paired::relay(&self.session, &[Relay::Mark])
    }

    /// Tells the other side which of our tables it will not hear from.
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

/// Without limit: the holder is the other follower, whose locks go with its connections.
fn lock(session: &Session) -> Result<()> {
    session.run(sql!("set local lock_timeout = 0; select pg_advisory_lock({TURN})", TURN))
}
