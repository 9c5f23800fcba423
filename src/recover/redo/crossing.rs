//! Rows that cross the other side's schema changes in a two-way pair.
//!
//! A value from before `ALTER COLUMN … TYPE … USING` must not be merged with converted ones. So the command goes first:
//! a follower that finds a table of its target rebuilt holds its rows back until the other follower has come past that
//! moment. The command is then in its own journal, and it sends the rows as that has left them.

use std::collections::BTreeSet;

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

use super::replay::Replay;
use crate::apply::paired::{self, Build};
use crate::error::{Error, Result};
use crate::model::{Lsn, Oid};

/// After this long, two followers that await each other set such rows aside instead.
const STANDOFF: TimeDelta = TimeDelta::seconds(10);

/// The target's tables that may have been converted before a position of its WAL.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Awaited {
    tables: BTreeSet<Oid>,
    lsn: Lsn,
    since: DateTime<Utc>,
}

impl Replay<'_> {
    /// Notes how the target's tables are built, and returns those that someone else may have converted since last time.
    fn rebuilt(&mut self) -> Result<BTreeSet<Oid>> {
        let builds = paired::builds(&self.session)?;
        // A TRUNCATE changes only the file, and a rename only the columns.
        let is_converted = |build: &&Build| match self.ledger.builds.get(&build.table) {
            Some((file, columns)) => build.file != *file && build.columns != *columns,
            None => build.file != build.table,
        };
        let found = builds.iter().filter(|build| !build.is_ours).filter(is_converted).map(|build| build.root).collect();
        self.ledger.builds = builds.iter().map(|build| (build.table, (build.file, build.columns))).collect();
        Ok(found)
    }

    /// For just before a commit, when our locks keep any further conversion out.
    pub(super) fn require_unconverted(&mut self) -> Result<()> {
        if self.rebuilt()?.is_empty() { Ok(()) } else { Err(Error::stale("a table of the target has been altered")) }
    }

    /// Brings up to date what is awaited of the other follower, and returns whether waiting for that can end.
    /// No transaction may be open.
    pub fn watch_target(&mut self, has_source: bool) -> Result<bool> {
        let reverse = if has_source { self.recovery.reverse()? } else { None };
        let reverse = reverse.map(|reverse| reverse.progress).filter(|reverse| reverse.source == self.progress.home);
        let (mut tables, known) = (self.rebuilt()?, self.told().awaited.clone());
        let is_new = !tables.is_empty();
        let awaited = if is_new {
            tables.extend(known.iter().flat_map(|known| &known.tables));
            let lsn = self.session.value::<String>("select pg_current_wal_insert_lsn()::text", &[])?.parse()?;
            Some(Awaited { tables, lsn, since: Utc::now() })
        } else {
            known.clone().filter(|known| reverse.as_ref().is_none_or(|reverse| reverse.position.lsn < known.lsn))
        };
        // Without a follower in reverse no command is on its way.
        let awaited = awaited.filter(|_| !has_source || reverse.is_some());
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

    /// For the start of a turn. Takes our tables to be as the other side's commands have left them, since the target's
    /// are. It cannot look past a command of our own, which the target lacks.
    pub(super) fn look_ahead(&mut self, can_wait: bool) -> Result<()> {
        let (next, tables) = (self.progress.position.next, self.told().awaited.clone().map(|awaited| awaited.tables));
        let rivals = &mut self.pairing.as_mut().expect("it is two-way").rivals;
        let commands = self.source.latest.catalog().objects.commands.range(next..);
        let end = commands.map_while(|(at, _)| rivals.end_of_command(*at)).last().unwrap_or(next);
        (rivals.awaited, rivals.can_wait) = (tables.unwrap_or_default(), can_wait);
        if end > next.max(self.source.ahead) {
            self.strays = None;
            self.source.ahead = end;
            self.reshape(end)?;
        }
        Ok(())
    }
}
