//! What the server is asked to send.
//!
//! The less it sends the better, but whether that was enough shows only as a transaction arrives. If it was not, the
//! transaction is dropped and asked for again: the slot still has it.
//!
//! | The stream | Then |
//! |---|---|
//! | leaves out excluded tables, and a note shows rows that went with them | that transaction comes with all tables |
//! | names the spare publications where they did not exist yet | it goes on without them, until a table is listed in one |
//! | fails twice at one transaction, as the server cannot print a value | that comes without values: its tables have a gap |
//! | fails even so, or lacks a publication that lists tables | all tables have a gap |

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::decode::Plugin;
use crate::decode::wal2json::Name;
use crate::error::Error;
use crate::model::{Catalog, Lsn, SchemaChange, TableDef};

/// A feed that is needed twice within this time stays for as long, since each change of feed is a new connection.
const LINGER: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub enum Feed {
    /// Only the protected tables. wal2json is told the names of the others.
    Protected(BTreeSet<Name>),
    /// Also the inserts and truncates of all others.
    All,
    /// The same, but for the tables in the spare publications.
    WithoutSpares,
    /// The transaction that commits here, in a form that tells only which tables it wrote.
    WithoutValues(Lsn),
}

fn is_recent(time: Option<Instant>) -> bool {
    time.is_some_and(|time| time.elapsed() < LINGER)
}

/// Its inserts are journaled although it is not protected.
fn is_exposed(table: &TableDef) -> bool {
    table.is_exposed() && !table.is_withheld() && !table.is_left_out()
}

impl Feed {
    /// Whether the transaction of this note has rows that the feed lacks, or the next ones may.
    pub fn falls_short(&self, plugin: Plugin, change: &SchemaChange) -> bool {
        let fills = change.command.as_ref().is_some_and(|own| ["CREATE TABLE AS", "SELECT INTO"].contains(&&*own.tag));
        let mut wanted = change.tables.iter().filter(|table| !table.is_withheld());
        match (self, plugin) {
            (Self::Protected(_), _) if change.unwatched => true,
            (Self::Protected(_), Plugin::Pgoutput) => wanted.any(|table| fills || is_exposed(table)),
            (Self::Protected(names), Plugin::Wal2json) => {
                wanted.any(|table| names.contains(&(table.schema.clone(), table.name.clone())))
            }
            (Self::WithoutSpares, Plugin::Pgoutput) => change.tables.iter().any(|table| table.in_spare),
            _ => false,
        }
    }
}

/// What earlier connections have shown.
#[derive(Default)]
pub struct Feeds {
    /// All tables are sent up to the transaction that commits here.
    all_through: Option<Lsn>,
    /// When a feed last fell short, and when it last did soon after another.
    last_short: Option<Instant>,
    short_again: Option<Instant>,
    spares_missed: Option<Instant>,
    /// The transaction at which the server last failed, how often it has, and what it said.
    failure: Option<(Lsn, u32, String)>,
    /// Why the stream cannot go on from where it is.
    pub obstacle: Option<String>,
}

impl Feeds {
    /// For the transactions from `position` on. `is_watched`: there are event triggers, and spare publications.
    pub fn choose(&self, plugin: Plugin, is_watched: bool, catalog: &Catalog, position: Lsn) -> Feed {
        let needs_all = self.all_through.is_some_and(|last| position <= last);
        if let Some((commit, 2.., _)) = self.failure
            && position <= commit
        {
            return Feed::WithoutValues(commit);
        } else if !needs_all
            && (!is_watched || is_recent(self.spares_missed))
            && !catalog.current().any(|table| table.in_spare)
        {
            return Feed::WithoutSpares;
        }
        let withheld = || catalog.current().filter(|table| table.is_withheld() && !table.partitioned);
        if needs_all || !is_watched || is_recent(self.short_again) || withheld().next().is_none() {
            return Feed::All;
        }
        match plugin {
            Plugin::Pgoutput if catalog.current().any(|table| is_exposed(table)) => Feed::All,
            Plugin::Pgoutput => Feed::Protected(BTreeSet::new()),
            Plugin::Wal2json => {
                Feed::Protected(withheld().map(|table| (table.schema.clone(), table.name.clone())).collect())
            }
        }
    }

    /// The last feed fell short for the transaction that commits here.
    pub fn fell_short(&mut self, commit: Lsn) {
        self.all_through = Some(commit);
        self.spares_missed = None;
        if is_recent(self.last_short.replace(Instant::now())) {
            self.short_again = Some(Instant::now());
        }
    }

    /// What the server said of the transaction that comes without values.
    pub fn complaint(&self) -> &str {
        self.failure.as_ref().map_or("", |(.., said)| said)
    }

    /// Takes in the error that ended a stream, inside the transaction that commits at `commit` if in any. Returns
    /// whether there is another way to try.
    pub fn failed(
        &mut self,
        error: &Error,
        (plugin, feed): (Plugin, &Feed),
        catalog: &Catalog,
        commit: Option<Lsn>,
    ) -> bool {
        if error.is_state("42704") {
            let needs_spares = catalog.current().any(|table| table.in_spare)
                || self.all_through.is_some_and(|last| Some(last) == commit);
            if *feed == Feed::WithoutSpares || needs_spares {
                self.obstacle = Some("one of walback's publications was missing".into());
            } else {
                (self.spares_missed, self.all_through) = (Some(Instant::now()), None);
            }
            return true;
        } else if !["22", "54", "XX000"].iter().any(|state| error.is_state(state)) {
            return false;
        }
        // Between transactions, it is a message that cannot be sent.
        let commit = commit.unwrap_or(Lsn(u64::MAX));
        let earlier = self.failure.take().filter(|(known, ..)| *known == commit);
        let failures = earlier.map_or(1, |(_, failures, _)| failures + 1);
        if failures > if plugin == Plugin::Pgoutput { 2 } else { 1 } {
            self.obstacle = Some(format!("the server could not send a transaction ({})", error.problem.detail));
        } else {
            self.failure = Some((commit, failures, error.problem.detail.clone()));
        }
        true
    }

    /// The stream has got past what it failed at.
    pub fn recovered(&mut self) {
        self.failure = None;
    }
}
