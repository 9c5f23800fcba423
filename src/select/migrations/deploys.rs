//! Groups migrations by the run of the tool that applied them.

use std::ops::Range;

use chrono::{DateTime, TimeDelta, Utc};

use super::records::Migration;
use super::work::{Migrations, PAUSE, Work, started};
use crate::error::Result;
use crate::journal::{View, Window};
use crate::model::Xid;

/// A backend that has been idle for so long is a pool's, and serves another run.
const IDLE: TimeDelta = TimeDelta::hours(1);
/// How long a tool that connects for each migration takes to do so.
const RECONNECTING: TimeDelta = TimeDelta::seconds(5);

pub struct Deploys<'a> {
    pub(super) migrations: Migrations<'a>,
    /// Oldest first, each by the places of its migrations.
    pub all: Vec<Range<usize>>,
}

impl<'a> Deploys<'a> {
    pub fn read(view: &'a View) -> Result<Self> {
        let mut own = Self { migrations: Migrations::read(view)?, all: Vec::new() };
        for at in 0..own.migrations.all.len() {
            let joins = own.all.last().map(|deploy| own.joins(deploy, at)).transpose()? == Some(true);
            match own.all.last_mut() {
                Some(deploy) if joins => deploy.end += 1,
                _ => own.all.push(at..at + 1),
            }
        }
        Ok(own)
    }

    pub fn migration(&self, at: usize) -> &Migration {
        &self.migrations.all[at]
    }

    /// The transaction that wrote its first version row.
    pub fn id(&self, deploy: &Range<usize>) -> Xid {
        self.migration(deploy.start).records[0].xid
    }

    pub fn of(&self, at: usize) -> &Range<usize> {
        &self.all[self.all.partition_point(|deploy| deploy.end <= at)]
    }

    /// The backend of a migration. One that ran no command has that of the next, if that was connected by then.
    pub(super) fn runner(&self, at: usize) -> Option<&str> {
        let next = (at..self.migrations.all.len()).find_map(|next| Some((next, self.migrations.runner(next)?)));
        let was_connected = |(next, runner): &(usize, &str)| {
            *next == at || started(runner).is_some_and(|start| start <= self.migration(at).time())
        };
        next.filter(was_connected).map(|(_, runner)| runner)
    }

    pub fn work(&self, at: usize) -> Result<Work> {
        self.work_in(self.of(at).start, at)
    }

    fn work_in(&self, first: usize, at: usize) -> Result<Work> {
        let since = if first < at { Some(self.migration(at - 1).time()) } else { self.runner(at).and_then(started) };
        self.migrations.work(at, since, self.migration(first).after)
    }

    /// A transaction gets its id at its first write, so it had begun when one with a later id committed.
    fn began(&self, at: usize) -> Result<DateTime<Utc>> {
        let migration = self.migration(at);
        let record = &migration.records[0];
        let events = migration.after.min(record.events.start)..record.events.start;
        let overtaking = Window { events, xids: Xid(record.xid.0 + 1)..=Xid(u64::MAX), ..Window::default() };
        let overtaken = self.migrations.view.entries(overtaking)?.next().transpose()?;
        Ok(self.work_in(at, at)?.began.min(overtaken.map_or(record.time, |entry| entry.txn.time)))
    }

    fn joins(&self, deploy: &Range<usize>, at: usize) -> Result<bool> {
        let (last, next) = (self.migration(at - 1), self.migration(at));
        let ended = last.last_record();
        let undos = &self.migrations.view.history().undos;
        let is_interrupted = !next.shares_transaction && undos.iter().any(|undo| undo.events.end == next.after);
        if last.tool.name != next.tool.name || last.is_down != next.is_down || is_interrupted {
            return Ok(false);
        } else if next.shares_transaction {
            return Ok(true);
        } else if last.table == next.table && last.run.is_some() && next.run.is_some() {
            return Ok(last.run == next.run);
        }
        let within = |limit: TimeDelta| Ok(next.time() - ended.time <= limit || self.began(at)? - ended.time <= limit);
        let is_tenant = |own: &Migration| own.table != next.table && own.name() == next.name();
        if self.migrations.all[deploy.clone()].iter().any(is_tenant) {
            return within(IDLE);
        }
        match self.runner(at) {
            Some(runner) if deploy.clone().any(|own| self.runner(own) == Some(runner)) => within(IDLE),
            Some(runner) => {
                let slack = if next.tool.reconnects { RECONNECTING } else { TimeDelta::zero() };
                // A tool may have a pool of connections.
                Ok(started(runner).is_some_and(|start| start <= ended.time + slack) && within(PAUSE)?)
            }
            None => within(PAUSE),
        }
    }
}
