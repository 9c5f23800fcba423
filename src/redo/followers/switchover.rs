//! Whether the application can move to a follower's target and come back, and getting it ready for that.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::Followers;
use super::documents::Switchover;
use super::worker::{FollowerConfig, Worker};
use crate::capture::Server;
use crate::error::{Code, Error, Kind, Result};
use crate::journal::{Entry, View, Window};
use crate::model::{Note, Outcome, Relay, TableDef, words};
use crate::postgres::runtime;
use crate::redo::missing;
use crate::redo::peer::plan::Winner;
use crate::redo::peer::{Reverse, sequences};
use crate::redo::plan::Ledger;
use crate::select::Stop;

/// What stands in the way of moving the application, and what is only risky.
#[derive(Default)]
struct Findings {
    not_ready: Vec<Error>,
    warnings: Vec<Error>,
}

/// What has happened that may have left the sides different.
fn doubts(view: &View, ledger: &Ledger) -> impl Iterator<Item = Error> {
    let discarded = ledger.discarded.ids().len();
    let altered = &ledger.altered_twice;
    let doubts = [
        (discarded > 0).then(|| (Code::Discarded, format!("discarded: {}", words::count(discarded, "change")))),
        (!altered.is_empty()).then(|| {
            (
                Code::AlteredTwice,
                format!(
                    "altered on both sides at once: {}",
                    words::list(altered.iter().map(|table| view.catalog().name(*table)))
                ),
            )
        }),
    ];
    let warning = |(code, what): (Code, String)| {
        Error::failed(code, "the sides may differ").detail(what).hint("`walback compare` shows whether they do")
    };
    doubts.into_iter().flatten().map(warning)
}

impl Followers {
    fn examine_reverse(&self, config: &FollowerConfig, server: &Server, found: &mut Findings) -> Result<()> {
        let leads_back = |reverse: &Reverse| reverse.progress.source == (server.system.clone(), server.database_oid);
        let reverse = self.redos.reverse()?.filter(leads_back);
        let Some((is_running, told)) =
            reverse.and_then(|reverse| Some((reverse.is_running, reverse.progress.two_way?)))
        else {
            found.not_ready.push(
                Error::failed(Code::NoReverse, "nothing follows the target in reverse")
                    .detail("what the application writes there would not come back")
                    .hint("protect it with a walback of its own, and give both followers --two-way"),
            );
            return Ok(());
        };
        found.not_ready.extend((!is_running).then(|| {
            Error::failed(Code::ReverseStopped, "the follower in reverse is not running")
                .hint("see `walback follow list` on that side")
        }));
        found.not_ready.extend((!told.unfollowed.is_empty()).then(|| {
            Error::failed(Code::NotFollowedBack, "some of the target's tables are not followed in reverse")
                .detail(told.unfollowed.join(", "))
                .hint("what is written to them stays there; protect them, or give that follower a map")
        }));
        found.not_ready.extend((told.set_aside > 0).then(|| {
            Error::failed(
                Code::SetAside,
                format!("the follower in reverse has set aside {}", words::count(told.set_aside, "change")),
            )
            .hint("see `walback set-aside list` on that side")
        }));
        let own =
            self.redos.records.get(&config.target_id).and_then(|record| record.progress.two_way).unwrap_or_default();
        let is_mirrored = match (&own.winner, &told.winner) {
            (Winner::Source | Winner::Target, other) => {
                *other != own.winner && matches!(other, Winner::Source | Winner::Target)
            }
            (own, other) => own == other,
        };
        found.warnings.extend((!is_mirrored || own.deltas != told.deltas).then(|| {
            Error::failed(Code::PoliciesDiffer, "the two followers settle collisions differently")
                .detail("the sides still converge, but which value stands depends on which follower meets it first")
                .hint("give both the same --delta columns and --on-conflict, or one `source` and the other `target`")
        }));
        Ok(())
    }

    fn examine_pair(&self, config: &FollowerConfig, cancel: &CancellationToken) -> Result<Findings> {
        let (session, server) = self.redos.connect(&config.options.target, cancel, false)?;
        let mut found = Findings::default();
        self.examine_reverse(config, &server, &mut found)?;
        session.learn_to_describe()?;
        let places = [self.redos.capture.settings.place(), self.redos.targets.place(&config.options.target)?];
        found.not_ready.extend(self.redos.lacked_settings(&session, &config.options)?.map(|lack| {
            Error::failed(Code::NotFollowed, "a setting or a right of the database is not followed")
                .detail(lack)
                .hint("change it by hand")
        }));
        let colliding = self.redos.capture.ask(|source| {
            let is_odd = Server::read(source)?.instance() < server.instance();
            sequences::collisions(source, &session, places.clone(), is_odd)
        })?;
        if config.options.two_way.is_some() { &mut found.not_ready } else { &mut found.warnings }.extend(colliding);
        let view = self.redos.capture.journal.view();
        let ledger =
            self.redos.records.get(&config.target_id).map(|record| self.redos.records.current(record)).transpose()?;
        found.warnings.extend(ledger.iter().flat_map(|(_, ledger)| doubts(&view, ledger)));
        let is_blind =
            |table: &&Arc<TableDef>| table.oid == table.root && table.key.as_ref().is_none_or(|key| key.deferrable);
        let blind: Vec<_> = view.catalog().current().filter(is_blind).filter(|table| !table.is_left_out()).collect();
        found.warnings.extend((!blind.is_empty()).then(|| {
            Error::failed(
                Code::CollisionsUnseen,
                "collisions cannot be settled in tables whose key is missing or deferrable",
            )
            .detail(words::list(blind.iter().map(|table| table.qualified())))
            .hint("insert into them on either side, but change their rows on only one at a time")
        }));
        Ok(found)
    }

    /// For `doctor`.
    pub fn examine_pairs(&self, cancel: &CancellationToken) -> Vec<Error> {
        let pair =
            self.all().values().map(|(config, _)| config.clone()).find(|config| config.options.two_way.is_some());
        // A follower that cannot reach a side is stalled, and says so itself.
        let found = pair.and_then(|config| self.examine_pair(&config, cancel).ok()).unwrap_or_default();
        found.not_ready.into_iter().chain(found.warnings).collect()
    }

    /// The source's tables that the follower does not bring to its target.
    fn left_behind(&self, config: &FollowerConfig) -> Result<Option<Error>> {
        let view = self.redos.capture.journal.view();
        let groups = config.options.standing_groups(&view)?;
        let is_left = |table: &&Arc<TableDef>| {
            table.membership.is_none()
                || groups.iter().any(|group| group.include.covers_table(table.oid))
                || !config.options.scope.includes(&view.catalog().objects, crate::model::ObjectId::relation(table.oid))
        };
        let left: Vec<_> = view.catalog().current().filter(|table| !table.partitioned).filter(is_left).collect();
        Ok((!left.is_empty()).then(|| {
            Error::failed(Code::NotFollowed, "some tables are not followed")
                .detail(words::list(left.iter().map(|table| table.qualified())))
                .hint("they are unprotected, excluded or left out; copy them by hand if the application needs them")
        }))
    }

    /// Brings the target all that `view` holds. Where the other follower has meanwhile come to one of those rows, what is
    /// owed of it is in a later note, so this goes on until no such note waits.
    fn deliver(&self, config: &FollowerConfig, mut view: View, cancel: &CancellationToken) -> Result<()> {
        let owes = |entry: &Entry| entry.txn.notes.iter().any(|(_, note)| matches!(note, Note::Peer(Relay::Row(_))));
        loop {
            let until = Some(Stop::Lsn(view.position()));
            Worker::catch_up(&self.redos, &FollowerConfig { until, ..config.clone() }, cancel.clone())?;
            let later = Window::from_event(view.end());
            view = self.redos.capture.journal.view();
            if view.entries(later)?.find(|entry| entry.as_ref().map_or(true, owes)).transpose()?.is_none() {
                return Ok(());
            }
        }
    }

    /// Applies all that has committed, moves the target's sequences on, and reports. The follower then goes on as before.
    pub fn switchover(&self, name: &str, limit: Duration, cancel: &CancellationToken) -> Result<Switchover> {
        let (config, _) = self.entry(name)?;
        let (view, stale) = self.redos.current_view(cancel)?;
        if (config.paused || config.until.is_some() || !config.delay.is_zero()) && self.get(name)?.lag_changes > 0 {
            return Err(Error::refused(
                Code::HeldBack,
                format!("the follower {name} is paused or delayed, and has work waiting"),
            )
            .hint("once that is known to be good, apply it with `walback follow resume` or `apply-up-to`"));
        }
        _ = self.redos.samples.take(&self.redos.capture);
        let late = cancel.child_token();
        let timer = late.clone();
        runtime().spawn(async move {
            timer.run_until_cancelled(tokio::time::sleep(limit)).await;
            timer.cancel();
        });
        let _end_timer = late.clone().drop_guard();
        match self.command(name, |config| self.deliver(config, view.clone(), &late)) {
            Err(error) if error.kind == Kind::Cancelled && !cancel.is_cancelled() => {
                let behind = words::count(self.get(name)?.lag_changes, "change");
                return Err(Error::refused(
                    Code::NotCaughtUp,
                    format!("the follower {name} has not caught up in {}", humantime::format_duration(limit)),
                )
                .detail(format!("it has {behind} to go"))
                .hint("try again, or allow more with --timeout"));
            }
            caught_up => caught_up?,
        }

        let Findings { mut not_ready, warnings } = match &stale {
            None => self.examine_pair(&config, cancel)?,
            Some(why) => {
                let gone = Error::failed(Code::SourceUnreachable, "the source cannot be reached").detail(why);
                Findings {
                    not_ready: vec![
                        gone.hint("the target has all that the journal has, and its sequences the last reading"),
                    ],
                    warnings: Vec::new(),
                }
            }
        };
        let follower = self.get(name)?;
        not_ready.extend(self.left_behind(&config)?);
        for doubt in self.doubts(&view, &config, (None, stale.is_none()), cancel)? {
            not_ready.push(
                Error::failed(Code::NotFollowed, "the target may differ from what it should be")
                    .detail(doubt)
                    .hint("mend it there by hand"),
            );
        }
        let groups = config.options.standing_groups(&view)?;
        for change in
            missing::unseen_changes(&view, &config.options, &groups, |change| change.until > config.created_at)?
        {
            not_ready.push(
                Error::failed(Code::NotFollowed, "the target may lack a schema change")
                    .detail(change)
                    .hint("make it there by hand"),
            );
        }
        not_ready.extend((follower.set_aside.changes > 0).then(|| {
            Error::failed(
                Code::SetAside,
                format!("the target lacks {} that did not fit", words::count(follower.set_aside.changes, "change")),
            )
            .hint("see `walback set-aside list`")
        }));
        if warnings.iter().any(|warning| warning.is(Code::SequencesCollide)) {
            let later = self.redos.current_view(cancel)?.0.entries(Window::from_event(view.end()))?;
            let mut own = later.filter(|entry| {
                entry.as_ref().map_or(true, |entry| !entry.txn.is_from_peer() && !entry.txn.counts.is_empty())
            });
            not_ready.extend(own.next().transpose()?.map(|_| {
                Error::failed(
                    Code::SourceWritten,
                    "the source is still being written, so the target's sequences are behind again",
                )
                .hint("stop the application there and run this again")
            }));
        }
        let outcome = if not_ready.is_empty() { Outcome::Complete } else { Outcome::Partial };
        let problems = |errors: Vec<Error>| errors.into_iter().map(|error| *error.problem).collect();
        Ok(Switchover { outcome, follower, not_ready: problems(not_ready), warnings: problems(warnings) })
    }
}
