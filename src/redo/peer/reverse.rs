//! What a two-way follower says of itself in its target, where the follower in reverse can read it.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::node::{Node, Part};
use super::plan::Winner;
use crate::capture::Server;
use crate::error::{Code, Error, Kind, Result};
use crate::journal::{View, Window};
use crate::model::{Clock, Lsn, NodeId, Oid};
use crate::postgres::Session;
use crate::redo::records::Progress;
use crate::redo::start::writer_key;
use crate::redo::{RedoService, target};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TwoWay {
    /// The target's own position, from which on all that the follower has written there is marked.
    pub since: Lsn,
    /// The ids of its source and its target, from its first start on.
    pub node: Option<NodeId>,
    pub peer: Option<NodeId>,
    /// What its source had at its position.
    pub seen: Clock,
    /// The nodes whose work it has not passed on, though the target had no other way to get it.
    pub withheld: BTreeSet<NodeId>,
    /// A digest of what it leaves out or maps.
    pub scope: u64,
    /// Its source's tables that it does not follow, each with the reason.
    pub unfollowed: Vec<String>,
    pub set_aside: u64,
    /// Something may have left the sides different, and no comparison has followed.
    pub may_differ: bool,
    pub winner: Winner,
    pub deltas: usize,
    pub awaited: Option<Awaited>,
}

/// The target's tables that have been altered by commands which the source lacks.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Awaited {
    pub tables: BTreeSet<Oid>,
    /// For each of their origins, the last commit.
    #[serde(default)]
    pub commits: BTreeMap<NodeId, Lsn>,
    pub since: DateTime<Utc>,
}

/// A follower that writes to our source.
pub struct Reverse {
    pub progress: Progress,
    pub is_running: bool,
}

impl RedoService {
    /// The one that comes from a database. Physical copies differ only in their `node`.
    pub fn reverse(&self, home: (&str, Oid), node: Option<NodeId>) -> Result<Option<Reverse>> {
        let held = "select exists (select from pg_locks where locktype = 'advisory' and granted and (classid::int8 << 32 | objid::int8) = $1
                                   and database = (select oid from pg_database where datname = current_database()))";
        let is_it = |progress: &Progress| {
            let ids = progress.two_way.as_ref().and_then(|told| told.node).zip(node);
            (&*progress.source.0, progress.source.1) == home && ids.is_none_or(|(own, node)| own == node)
        };
        self.capture.ask(|session| {
            let Some(progress) = target::read_all_progress(session)?.into_iter().find(is_it) else { return Ok(None) };
            Ok(Some(Reverse { is_running: session.value(held, &[&writer_key(&progress.journal)])?, progress }))
        })
    }

    pub fn reverse_of(&self, (session, server): (&Session, &Server)) -> Result<Option<Reverse>> {
        let node = Some(Node::read(session)?.id).filter(|id| *id != 0);
        self.reverse((&server.system, server.database_oid), node)
    }

    /// Refuses to close a circle of followers in which a change would go round, or stop short.
    pub fn check_circle(&self, target: (&Session, &Server), is_two_way: bool) -> Result<()> {
        let reverse = match self.reverse_of(target) {
            Err(error) if error.kind == Kind::Unavailable => None,
            reverse => reverse?.filter(|reverse| reverse.is_running && target.1.installed()),
        };
        let (title, hint) = match (reverse.map(|reverse| reverse.progress.two_way.is_some()), is_two_way) {
            (Some(false), _) => (
                "the target feeds the source through a one-way follower",
                "remove that follower and add it again with --two-way, which keeps its position; give this one --two-way too",
            ),
            (Some(true), false) => {
                ("the target feeds the source, so every change would come back", "give this follower --two-way")
            }
            _ => return Ok(()),
        };
        Err(Error::refused(Code::Circle, title).hint(hint))
    }

    /// Where a new follower starts whose target is of the source's group, if it is.
    pub fn start_among_peers(&self, view: &View, (session, server): (&Session, &Server)) -> Result<Option<Lsn>> {
        let (own, incoming) =
            self.capture.ask(|source| Ok((Node::read(source)?, target::read_all_progress(source)?)))?;
        let peer = Some(Node::read(session)?).filter(|peer| peer.id != own.id).unwrap_or_default();
        if peer.home == (server.system.clone(), server.database_oid) && peer.clock.knows(own.id) {
            return Ok(Some(peer.clock.reach(own.id)));
        }
        // The target has none of our own work, and has or will get all that we began with.
        let is_kin = own.clock.0.keys().any(|node| *node == peer.id || peer.clock.knows(*node))
            || self.reverse_of((session, server))?.is_some();
        let first = incoming.iter().filter_map(|progress| Some(progress.two_way.as_ref()?.since)).min();
        let Some(first) = first.filter(|_| is_kin) else { return Ok(None) };
        let times = view.identity().start_time..=DateTime::<Utc>::MAX_UTC;
        let protected = view.entries(Window { times, ..Window::default() })?.next().transpose()?;
        let protected = if view.horizon().time > view.identity().start_time {
            Lsn(0)
        } else {
            protected.map_or(view.position(), |entry| entry.txn.lsn)
        };
        Ok(Some(first.max(protected).max(view.identity().start_lsn)))
    }
}
