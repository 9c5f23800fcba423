//! Whether the application can move to a follower's target and come back, and getting it ready for that.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::Followers;
use super::documents::Switchover;
use super::worker::{FollowerConfig, Worker};
use crate::capture::Server;
use crate::error::{Code, Error, Kind, Result};
use crate::journal::{View, Window};
use crate::model::{Oid, Outcome, TableDef, words};
use crate::postgres::{Session, runtime};
use crate::redo::missing;
use crate::redo::peer::node::{Node, Part};
use crate::redo::peer::plan::Winner;
use crate::redo::peer::{backfills, sequences};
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
    let discarded = ledger.lacked();
    let listed = |code, what: &str, tables: &BTreeSet<Oid>| {
        let names = words::list(tables.iter().map(|table| view.catalog().name(*table)));
        (!tables.is_empty()).then(|| (code, format!("{what}: {names}")))
    };
    let doubts = [
        (discarded > 0).then(|| (Code::Discarded, format!("discarded: {}", words::count(discarded, "change")))),
        listed(Code::AlteredTwice, "altered on both sides at once", &ledger.altered_twice),
        listed(Code::RepairedByAnother, "repaired here from a third node", &ledger.repaired_by_another),
    ];
    let warning = |(code, what): (Code, String)| {
        Error::failed(code, "the sides may differ")
            .detail(what)
            .hint("`walback compare` shows whether they do, and ends this warning if they do not")
    };
    doubts.into_iter().flatten().map(warning)
}

impl Followers {
    fn examine_reverse(
        &self,
        config: &FollowerConfig,
        target: (&Session, &Server),
        found: &mut Findings,
    ) -> Result<()> {
        let reverse = self.redos.reverse_of(target)?;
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
                .detail("the sides still converge, but which value stands is not as either says")
                .hint("give both the same --delta columns and --on-conflict, or one `source` and the other `target`")
        }));
        Ok(())
    }

    /// What keeps the nodes from becoming equal.
    fn examine_group(
        &self,
        config: &FollowerConfig,
        target: &Session,
        found: &mut Findings,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let told = self.redos.records.get(&config.target_id).and_then(|record| record.progress.two_way);
        let Some((own, told)) = told.and_then(|told| Some((told.node?, told))) else { return Ok(()) };
        let (cards, here, there) = (self.redos.cards(own)?, self.redos.capture.ask(Node::read)?, Node::read(target)?);
        let unreached = words::list(cards.unreached(own).into_iter().map(|node| cards.place(node)));
        found.warnings.extend((!unreached.is_empty()).then(|| {
            Error::failed(Code::PeerUnreached, format!("no follower takes what is written here to {unreached}"))
                .hint("add a follower to each, or give those in between --forward")
        }));
        let (view, _) = self.redos.current_view(cancel)?;
        let source = Session::connect(self.redos.capture.applier())?.cancelled_by(cancel);
        source.run("begin; set local statement_timeout = '10s'")?;
        // A table that is locked, or too large to count in time, is no finding.
        found.warnings.extend(backfills::missed(&view, own, &source).unwrap_or_default());
        let withheld = told.withheld.iter().filter(|node| !there.clock.knows(**node));
        let withheld = words::list(withheld.map(|node| cards.place(*node)));
        found.not_ready.extend((!withheld.is_empty()).then(|| {
            Error::failed(
                Code::PeerUnreached,
                format!("the follower {} has not passed on what came from {withheld}", config.name),
            )
            .hint("add a follower from there to its target, or load the target anew")
        }));
        let blocked: Vec<_> = here.blocked.into_iter().chain(there.blocked).chain(self.redos.group.problem()).collect();
        found.not_ready.extend((!blocked.is_empty()).then(|| {
            Error::failed(Code::Unsettled, "some collisions cannot be settled")
                .detail(blocked.join("; "))
                .hint("it is tried again by itself; mend what stands in the way, or write the row as it should be")
        }));
        Ok(())
    }

    fn examine_pair(&self, config: &FollowerConfig, cancel: &CancellationToken) -> Result<Findings> {
        let (session, server) = self.redos.connect(&config.options.target, cancel, false)?;
        let mut found = Findings::default();
        self.examine_reverse(config, (&session, &server), &mut found)?;
        self.examine_group(config, &session, &mut found, cancel)?;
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
        let mut pairs: Vec<_> = self.all().values().map(|(config, _)| config.clone()).collect();
        pairs.retain(|config| config.options.two_way.is_some());
        let mut risks: Vec<Error> = Vec::new();
        for config in &pairs {
            // A follower that cannot reach a side is stalled, and says so itself.
            let found = self.examine_pair(config, cancel).unwrap_or_default();
            for mut risk in found.not_ready.into_iter().chain(found.warnings) {
                if pairs.len() > 1
                    && ![Code::BackfillMissed, Code::PeerUnreached, Code::CollisionsUnseen, Code::Unsettled]
                        .iter()
                        .any(|code| risk.is(*code))
                {
                    risk.problem.title = format!("follower {}: {}", config.name, risk.problem.title);
                }
                // The remedy for one pair's sequences changes that for the next.
                let is_said = |said: &Error| {
                    said.problem == risk.problem || [said, &risk].iter().all(|own| own.is(Code::SequencesCollide))
                };
                risks.extend((!risks.iter().any(is_said)).then_some(risk));
            }
        }
        risks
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

    /// Brings the target all that `view` holds, and gives it the time to settle what has collided.
    fn deliver(&self, config: &FollowerConfig, view: &View, cancel: &CancellationToken) -> Result<bool> {
        let until = Some(Stop::Lsn(view.position()));
        Worker::catch_up(&self.redos, &FollowerConfig { until, ..config.clone() }, cancel.clone())?;
        let (session, server) = self.redos.connect(&config.options.target, cancel, false)?;
        Ok(config.options.two_way.is_none() || !server.installed() || Node::await_settled(&session)?)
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
        let is_settled = match self.command(name, |config| self.deliver(config, &view, &late)) {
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
        };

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
        not_ready.extend((!is_settled).then(|| {
            Error::failed(Code::Unsettled, "the target has yet to settle what has collided")
                .hint("see that its `serve` runs, and run this again")
        }));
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
