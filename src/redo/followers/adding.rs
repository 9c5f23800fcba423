//! `follow add`: finds the target's start, or loads it, and refuses a follower that could not go on from there.

use chrono::Utc;
use tokio_util::sync::CancellationToken;

use super::documents::{Follower, FollowerRequest};
use super::worker::FollowerConfig;
use super::{Followers, pinned};
use crate::apply::SqlEvaluator;
use crate::capture::Server;
use crate::error::{Code, Error, Result};
use crate::jobs::{SetAsideUnit, check_name};
use crate::model::name::{self, Pattern};
use crate::model::words;
use crate::postgres::Session;
use crate::redo::documents::RedoOptions;
use crate::redo::peer::plan::{CollisionPolicies, Winners};
use crate::redo::peer::sequences;
use crate::redo::plan::{FollowerScope, check_coverage, check_not_held};
use crate::redo::replay::{Replay, Source, end_at};
use crate::redo::start::locate;
use crate::select::Selector;

impl Followers {
    pub fn add(&self, request: FollowerRequest, cancel: &CancellationToken) -> Result<Follower> {
        let name = request.name.clone();
        let delay = request.delay()?;
        check_name("follower", &name)?;
        let taken = || {
            Error::refused(Code::NameTaken, format!("there is a follower {name} already"))
                .hint("choose another name, or remove that one")
        };
        self.target_of(&name).map_or(Ok(()), |_| Err(taken()))?;
        let _pin = self.redos.capture.journal.pin(format!("the new follower {name}"));
        let (view, _) = self.redos.current_view(cancel)?;
        let pattern = |typed: &String| match &name::parts(typed)?[..] {
            [part] => Ok(Pattern::of_schema(part)),
            _ => Err(Error::usage(Code::BadName, format!("{typed:?} is not a pattern of schemas"))
                .hint("write it like app or 'tenant_*'")),
        };
        let schemas: Vec<Pattern> = request.schema.iter().map(pattern).collect::<Result<_>>()?;
        for (typed, pattern) in request.schema.iter().zip(&schemas).filter(|(typed, _)| !typed.contains(['*', '?'])) {
            let known =
                || view.catalog().objects.current().filter(|object| object.kind == crate::model::ObjectKind::Schema);
            if !known().any(|schema| pattern.matches(&schema.name, "")) {
                let hint = words::suggest(
                    typed,
                    known().map(|schema| schema.name.as_str()),
                    "for schemas that do not exist yet, use a pattern such as 'tenant_*'",
                );
                return Err(Error::usage(Code::UnknownSchema, format!("there is no schema {typed}")).hint(hint));
            }
        }
        let (session, server) = self.redos.connect(&request.target, cancel, false)?;
        self.redos.check_circle((&session, &server), request.two_way)?;
        let progress = self.redos.progress_of(&request.target, cancel)?;
        let is_placed = progress.is_some_and(|progress| !request.two_way || progress.journal == view.identity().id);
        let is_second = request.two_way && !is_placed && !request.load && request.start_at.is_none();
        let paired = if is_second { self.redos.start_among_peers(&view, (&session, &server))? } else { None };
        drop(session);
        let is_loaded = request.start_at.is_none();
        let keeps_later = request.keeps_later();
        let mut options = RedoOptions {
            keeps_later,
            forward: request.forward,
            target: request.target,
            two_way: request
                .two_way
                .then_some(CollisionPolicies { on_conflict: request.on_conflict, resolver: request.resolver }),
            start_at: request
                .start_at
                .or(paired.map(|lsn| lsn.to_string()))
                .or((request.only_new && !is_placed).then(|| "now".into())),
            except: request.except.into_iter().map(|group| pinned(&view, group)).collect::<Result<_>>()?,
            delta: request.delta,
            set_aside_unit: request.set_aside.unwrap_or(if request.two_way {
                SetAsideUnit::Change
            } else {
                SetAsideUnit::Transaction
            }),
            scope: FollowerScope { schemas, since: None },
            ..RedoOptions::default()
        };
        self.redos.complete_options(&mut options, request.map, request.ddl, cancel)?;
        // Before a load that may take hours.
        options.two_way.as_ref().map(|policies| Winners::resolve(view.catalog(), policies)).transpose()?;
        Source::deltas(&view, &options)?;
        let mut missing = Vec::new();
        if request.load {
            // Some schemas may need types and functions of others, which the operator must make first.
            let beside = !request.schema.is_empty() && !is_placed;
            let folder = tempfile::tempdir_in(&self.redos.scratch)?;
            let file = folder.path().join("load.dump");
            let (target, _) = self.redos.connect(&options.target, cancel, false)?;
            if !beside {
                self.redos.points.require_empty(&target)?;
            }
            let dumped = self.redos.points.dump(&file, (&request.schema, &options.scope), cancel)?;
            missing = self.redos.points.fill(&file, dumped, None, (&options.target, beside), cancel)?;
        }
        let (view, _) = self.redos.current_view(cancel)?;
        if request.only_new {
            options.scope.since = Some(view.end());
            let (session, server) = self.redos.connect(&options.target, cancel, false)?;
            options.scope.since = Some(locate(&self.redos, (&session, &server), &view, &options)?.position.next);
        }

        let _turn = self.commanding.lock().expect("a request panicked");
        self.target_of(&name).map_or(Ok(()), |_| Err(taken()))?;
        let mut replay = Replay::open(&self.redos, &options, &view, false, cancel)?;
        if let Some((other, _)) = self.all().values().find(|(other, _)| other.target_id == replay.progress.id) {
            return Err(Error::refused(Code::TargetBusy, format!("the follower {} has that target", other.name))
                .hint("remove it first"));
        }
        let from = replay.progress.position.clone();
        let mut evaluator = SqlEvaluator::new(self.redos.capture.applier(), cancel);
        let mut groups =
            options.except.iter().map(|group| Selector::of_group(&view, group)).collect::<Result<Vec<_>>>()?;
        check_coverage(&view, (&from, &end_at(&view, &from, None)?.0), &options.extent(&groups))?;
        groups
            .iter_mut()
            .try_for_each(|group| check_not_held(&view, group, (&from, &replay.ledger), &mut evaluator).map(drop))?;
        if options.two_way.is_some() {
            self.keep_sequences_apart(&options.target, cancel)?;
        }
        replay.begin()?;
        if options.two_way.is_some() && paired.is_none() {
            replay.inherit(is_loaded);
        }
        replay.commit()?;
        let target_id = replay.progress.id.clone();
        drop(replay);
        options.start_at = None;
        let created_at = Utc::now();
        let schemas = request.schema;
        let paused = request.paused;
        let config = FollowerConfig {
            commanded_at: None,
            name: name.clone(),
            created_at,
            options,
            schemas,
            target_id,
            delay,
            paused,
            until: None,
            missing,
        };
        self.save(&config)?;
        self.start(config);
        self.get(&name)
    }

    fn keep_sequences_apart(&self, typed: &str, cancel: &CancellationToken) -> Result<()> {
        let source = self.redos.capture.connect_to_write(cancel)?;
        let (target, server) = self.redos.connect(typed, cancel, false)?;
        [&source, &target].into_iter().try_for_each(Session::learn_to_describe)?;
        let source_is_odd = Server::read(&source)?.instance() < server.instance();
        for name in sequences::interleave([&source, &target], source_is_odd)? {
            tracing::info!("each side now draws its own values of {name}");
        }
        Ok(())
    }
}
