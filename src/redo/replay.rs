//! One connection's work on a target: cuts the journal into batches, and commits them with the position.
//!
//! After any error it is of no further use. The next one starts from what the target has committed.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::bindings::{Bindings, TableBinder};
use super::documents::RedoOptions;
use super::peer::Pairing;
use super::peer::plan::Winners;
use super::plan::fold::{Context, Mode, RedoFold};
use super::plan::{
    Binding, DivergedRows, Extent, LaterCopy, Ledger, LeftOutWork, Mapping, Naming, Position, shapes_since,
};
use super::records::{Progress, Record};
use super::{RedoService, start, target};
use crate::apply::{Conversions, Stage};
use crate::ddl::Proved;
use crate::error::{Code, Error, Result};
use crate::jobs::Ddl;
use crate::journal::{Entry, View, Window};
use crate::model::sql::{Joined, sql};
use crate::model::{ChangeSet, EventId, Lsn, Note, ObjectId, ObjectKind, Oid, Op, Relay, Transaction, name};
use crate::postgres::Session;
use crate::repair::supports_delta;
use crate::rows::{Converter, TableShapes};
use crate::select::{Selected, Selector, Stop, column_names, resolve_columns};

pub enum Work<'a> {
    /// Whole transactions, or some events of one.
    Live(&'a [Entry], Range<EventId>),
    Retry(&'a ChangeSet),
    /// A table's values in some columns, just after the command with this id. Without columns, they are rows to insert.
    Values {
        at: EventId,
        binding: &'a Rc<Binding>,
        leaf: Oid,
        copy: &'a LaterCopy<'a>,
        columns: Option<&'a [usize]>,
    },
}

/// The most that one batch takes, unless a single transaction is larger.
const BATCH_TRANSACTIONS: usize = 50_000;
const BATCH_EVENTS: u64 = 200_000;
pub const BATCH_BYTES: u64 = 32 << 20;
/// Batches that had to be small share a commit for this long.
const COMMIT_EVERY: Duration = Duration::from_millis(200);
/// The source as the target's position finds it.
pub struct Source {
    pub latest: View,
    pub shapes: TableShapes,
    /// For a two-way follower: `shapes` are at least as they were before this event.
    pub ahead: EventId,
    pub mapping: Mapping,
    pub deltas: BTreeSet<(Oid, i16)>,
}

pub struct Replay<'a> {
    pub redos: &'a RedoService,
    pub options: &'a RedoOptions,
    pub cancel: CancellationToken,
    pub session: Session,
    pub dry: bool,
    /// Ahead of the target's while a transaction is open.
    pub progress: Progress,
    pub ledger: Ledger,
    pub source: Source,
    pub converter: Rc<dyn Converter>,
    pub bindings: Bindings,
    /// The digest of the target's catalog that the bindings go with. The operator may alter it at any time.
    catalog_digest: i64,
    /// `None` until they have been found again in the journal.
    pub diverged: Option<DivergedRows>,
    pub stage: Stage,
    pub proved: Proved,
    pub pairing: Option<Pairing>,
    /// When a two-way follower last marked a transaction.
    pub told_at: Instant,
    /// A table has been emptied, and gets its rows at this event. Nothing commits before that.
    pub reloads_at: Option<EventId>,
    /// As the target has committed them.
    stored: (Position, Ledger),
    open_since: Option<Instant>,
    has_committed: bool,
    batch_size: usize,
}

/// The position after the last transaction that `stop` admits, and the first one that it does not.
pub fn end_at(view: &View, from: &Position, stop: Option<Stop>) -> Result<(Position, Option<Arc<Transaction>>)> {
    let mut end = Position { lsn: view.position().max(from.lsn), next: view.end(), held: Vec::new() };
    let Some(stop) = stop else { return Ok((end, None)) };
    let mut lsn = from.lsn;
    for entry in view.entries(Window::from_event(from.next))? {
        let txn = entry?.txn;
        if !stop.admits(&txn) {
            return Ok((Position { lsn, next: txn.events.start, ..end }, Some(txn)));
        }
        lsn = Lsn(txn.lsn.0 + 1);
    }
    if let Stop::Lsn(last) = stop {
        end.lsn = end.lsn.min(last).max(lsn);
    }
    Ok((end, None))
}

impl Source {
    pub fn deltas(view: &View, options: &RedoOptions) -> Result<BTreeSet<(Oid, i16)>> {
        let mut deltas = BTreeSet::new();
        for typed in &column_names(view.catalog(), &options.delta)? {
            let columns = resolve_columns(view.catalog(), typed, None)?;
            let is_numeric = |(table, number): &(Oid, i16)| {
                let mut versions =
                    view.catalog().versions(*table).iter().filter_map(|version| version.def.column(*number));
                versions.any(|column| supports_delta(column.form.base) && !column.generated)
            };
            if name::parts(typed)?.len() < 2 || !columns.iter().all(is_numeric) {
                return Err(Error::usage(Code::BadDelta, format!("--delta {typed} cannot be used"))
                    .hint("name a column of type smallint, integer, bigint, numeric or money as TABLE.COLUMN"));
            }
            let is_key = |(table, number): &(Oid, i16)| {
                view.catalog()
                    .now(*table)
                    .and_then(|def| def.key.as_ref())
                    .is_some_and(|key| key.columns.contains(number))
            };
            if options.two_way.is_some() && columns.iter().any(is_key) {
                return Err(Error::usage(Code::BadDelta, format!("--delta {typed} is part of its table's key"))
                    .hint("a two-way follower tells rows apart by their keys; name another column"));
            }
            deltas.extend(columns);
        }
        Ok(deltas)
    }

    /// A partition may number its columns otherwise, so there any change counts.
    pub fn writes_deltas(&self, txn: &Transaction) -> bool {
        txn.work().any(|(table, op, _)| {
            let top = self.shapes.root(table);
            let is_changed = |column: i16| txn.changed_in(table).iter().any(|own| own.column == column);
            let mut deltas = self.deltas.range((top, i16::MIN)..=(top, i16::MAX));
            deltas.any(|(_, column)| op != Op::Update || table != top || is_changed(*column))
        })
    }

    pub fn naming<'a>(&'a self, options: &'a RedoOptions, ledger: &'a Ledger, pending: Option<EventId>) -> Naming<'a> {
        let then = self.shapes.view.catalog();
        let latest = self.latest.catalog();
        Naming {
            then,
            latest,
            view: &self.shapes.view,
            ledger,
            mapping: &self.mapping,
            scope: &options.scope,
            pending,
            replays_ddl: options.ddl == Ddl::On,
        }
    }
}

fn shapes_before(latest: &View, end: EventId, converter: &Rc<dyn Converter>) -> TableShapes {
    shapes_since(&latest.with_catalog(latest.catalog().before(end)), Some(converter.clone()), EventId::MAX)
}

pub fn has_commands(txn: &Transaction) -> bool {
    txn.notes.iter().any(|(_, note)| matches!(note, Note::Schema(_) | Note::Truncate(_)))
}

impl<'a> Replay<'a> {
    pub fn open(
        redos: &'a RedoService,
        options: &'a RedoOptions,
        view: &View,
        dry: bool,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let (session, server) = redos.connect_to_apply(&options.target, cancel, options.two_way.is_some())?;
        let progress = start::locate(redos, (&session, &server), view, options)?;
        let ledger = redos.records.ledger(&progress)?;
        session.learn_to_describe()?;
        let converter: Rc<dyn Converter> =
            Rc::new(Conversions::new(&redos.targets.settings(&options.target)?, view.catalog().encoding, cancel));
        let source = Source {
            latest: view.clone(),
            shapes: shapes_before(view, progress.position.next, &converter),
            ahead: 0,
            mapping: Mapping::resolve(view.catalog(), &options.map)?,
            deltas: Source::deltas(view, options)?,
        };
        let mut replay = Self {
            redos,
            options,
            pairing: None,
            told_at: Instant::now(),
            cancel: cancel.clone(),
            session,
            dry,
            stored: (progress.position.clone(), ledger.clone()),
            progress,
            ledger,
            source,
            converter,
            bindings: Bindings::default(),
            catalog_digest: 0,
            diverged: None,
            stage: Stage::default(),
            proved: Proved::default(),
            reloads_at: None,
            open_since: None,
            has_committed: false,
            batch_size: BATCH_TRANSACTIONS,
        };
        replay.pair(options.two_way.as_ref(), &server).map(|()| replay)
    }

    pub fn begin(&mut self) -> Result<()> {
        if self.open_since.is_none() {
            self.session.run("begin")?;
            self.take_turn()?;
            self.open_since = Some(Instant::now());
            if !self.has_committed {
                crate::capture::remove_inherited(&self.session)?;
                target::create_progress(&self.session)?;
            }
            let digest = target::catalog_digest(&self.session)?;
            if std::mem::replace(&mut self.catalog_digest, digest) != digest {
                self.rebind()?;
            }
        }
        Ok(())
    }

    /// In a dry run the transaction stays open, and ends with the connection.
    pub fn commit(&mut self) -> Result<()> {
        let is_reloading = self.reloads_at.is_some_and(|at| self.progress.position.next <= at);
        if self.dry || is_reloading || self.open_since.take().is_none() {
            return Ok(());
        }
        self.mark()?;
        let RedoService { targets, records, .. } = self.redos;
        let is_borrowed = self.progress.ledger.as_ref().is_some_and(|name| !name.starts_with(&self.progress.id));
        let is_new = self.ledger != self.stored.1;
        if is_new || is_borrowed {
            self.progress.ledger = Some(records.store_ledger(&self.progress.id, &self.ledger)?);
            self.redos.capture.dir.storage().catch_up();
        }
        target::write_progress(&self.session, &self.progress)?;
        self.session.commit()?;
        self.stored.0 = self.progress.position.clone();
        if is_new {
            self.stored.1 = self.ledger.clone();
        }
        let target = targets.hold_password(&self.progress.id, &self.options.target)?;
        let place = targets.place(&target)?;
        let options = RedoOptions { target, start_at: None, ..self.options.clone() };
        records.committed(
            &Record { place, options, progress: self.progress.clone() },
            !std::mem::replace(&mut self.has_committed, true),
        )
    }

    pub fn open_for(&self) -> Duration {
        self.open_since.map(|since| since.elapsed()).unwrap_or_default()
    }

    pub fn durable(&self) -> (&Position, &Ledger) {
        (&self.stored.0, &self.stored.1)
    }

    /// Forgets what is known of the target's tables.
    pub fn rebind(&mut self) -> Result<()> {
        let staged: Vec<_> = self.stage.tables.values().flat_map(|table| [table.stage(), table.locations()]).collect();
        (self.bindings, self.stage) = Default::default();
        if staged.is_empty() { Ok(()) } else { self.session.run(sql!("drop table if exists {}", staged.joined(", "))) }
    }

    /// Takes the source's tables to be as they were before an event.
    pub fn reshape(&mut self, end: EventId) -> Result<()> {
        self.source.shapes = shapes_before(&self.source.latest, end.max(self.source.ahead), &self.converter);
        self.rebind()
    }

    /// Folds what the target has come past, in the tables that have diverged rows or a change in `retried`.
    pub fn fold_past(
        &mut self,
        ledger: &Ledger,
        end: EventId,
        retried: &ChangeSet,
        diverged: &mut DivergedRows,
    ) -> Result<RedoFold> {
        let shapes = &self.source.shapes;
        let ids = retried.ids();
        let mut roots: BTreeSet<Oid> = ledger.followed.keys().map(|table| shapes.root(*table)).collect();
        let kept = self.source.latest.horizon().event;
        diverged.lost.extend(ledger.followed.iter().filter(|(_, first)| **first < kept).map(|(table, _)| *table));
        let first = ledger.followed.values().map(|first| kept.max(*first)).chain(ids.min()).min().unwrap_or(end);
        let mut fold = RedoFold::new(ledger.clone(), Mode::Past, retried.clone(), &self.redos.scratch);
        let naming = self.source.naming(self.options, ledger, None);
        let mut target_catalog =
            TableBinder { session: &self.session, naming, deltas: &self.source.deltas, known: &mut self.bindings };
        let peer_writes = self.pairing.as_mut().map(|pairing| &mut pairing.peer_writes);
        let mut context = Context { shapes, target_catalog: &mut target_catalog, diverged, peer_writes };
        for entry in
            self.source.latest.entries(Window { events: first..end, ..Window::default() })?.take_while(|_| first < end)
        {
            let entry = entry?;
            let events = &entry.txn.events;
            let noted = entry.txn.notes.iter().filter_map(|(_, note)| match note {
                Note::Peer(Relay::Row(row)) => Some(row.table),
                _ => None,
            });
            let tables: Vec<Oid> = entry.txn.tables().chain(noted).map(|table| shapes.root(table)).collect();
            if crate::model::any_within(&ids, events) {
                roots.extend(&tables);
            }
            if self.cancel.is_cancelled() {
                return Err(Error::cancelled());
            } else if tables.iter().any(|table| roots.contains(table)) {
                fold.take(&mut context, &entry, events.start..events.end.min(end), false)?;
            }
        }
        Ok(fold)
    }

    /// Finds the diverged rows again, if a restart or a schema change has made that necessary.
    pub fn recall(&mut self, ledger: &Ledger, end: EventId) -> Result<()> {
        if self.diverged.is_none() {
            let mut diverged = DivergedRows::new(&self.redos.scratch);
            self.fold_past(ledger, end, &ChangeSet::default(), &mut diverged)?.settle(&mut diverged)?;
            self.diverged = Some(diverged);
        }
        Ok(())
    }

    /// Goes over to a later view of the journal.
    pub fn take_in(&mut self, view: &View) -> Result<()> {
        if !std::ptr::eq(view.history(), self.source.latest.history()) {
            self.source.mapping = Mapping::resolve(view.catalog(), &self.options.map)?;
            self.source.deltas.extend(Source::deltas(view, self.options).unwrap_or_default());
            if let Some((pairing, policies)) = self.pairing.as_mut().zip(self.options.two_way.as_ref()) {
                pairing.peer_writes.winners = Winners::resolve(view.catalog(), policies)?;
            }
        }
        self.source.latest = view.clone();
        Ok(())
    }

    /// Applies the transactions before event `end`. `passed` hears of the position after each batch.
    pub fn advance(
        &mut self,
        view: &View,
        end: EventId,
        mut omitted: LeftOutWork,
        passed: &mut dyn FnMut(&Self),
    ) -> Result<()> {
        let events: Range<EventId> = self.progress.position.next..end;
        if events.is_empty() {
            return Ok(());
        }
        self.take_in(view)?;
        self.erase(view)?;
        self.redos.complete_omitted(&mut omitted, view, self.options, &self.ledger, &events)?;
        if self.pairing.is_some() {
            return self.send(view, events, &omitted, passed);
        }
        let mut entries = view.entries(Window { events, ..Window::default() })?;
        let mut waiting = VecDeque::<Entry>::new();
        loop {
            let mut count = 0;
            let mut size = 0;
            let mut bytes = 0;
            while count < self.batch_size && size < BATCH_EVENTS && bytes < BATCH_BYTES {
                if count == waiting.len() {
                    let Some(entry) = entries.next() else { break };
                    waiting.push_back(entry?);
                }
                let next = &waiting[count];
                if count > 0 && (has_commands(&next.txn) || has_commands(&waiting[0].txn)) {
                    break;
                }
                size += next.txn.events.end - next.txn.events.start;
                bytes += next.weight_after(count.checked_sub(1).map(|previous| &waiting[previous]));
                count += 1;
            }
            if count == 0 {
                return self.commit();
            }
            let batch = &waiting.make_contiguous()[..count];
            match self.batch(batch, &omitted)? {
                Some(fewer) => self.batch_size = fewer,
                None => {
                    waiting.drain(..count);
                    self.batch_size = BATCH_TRANSACTIONS.min(self.batch_size * 2);
                    passed(self);
                }
            }
        }
    }

    /// Applies the transactions, or says how many of them to try instead.
    fn batch(&mut self, entries: &[Entry], omitted: &LeftOutWork) -> Result<Option<usize>> {
        let first = &entries[0].txn;
        let last = &entries[entries.len() - 1].txn;
        // A command may stop the run, and what came before it should stay. A new label needs a commit after it.
        let alone = has_commands(first);
        if alone {
            self.commit()?;
        }
        self.begin()?;

        let events = first.events.start..last.events.end;
        let mut ledger = self.ledger.clone();
        omitted.enter(&mut ledger, events.clone());
        if alone {
            self.transaction_with_commands(&entries[0], &mut ledger)?;
        } else if let Some(fewer) = self.apply(&Work::Live(entries, events), &mut ledger)? {
            return Ok(Some(fewer));
        }
        entries.iter().for_each(|entry| self.progress.position.pass(&entry.txn));
        self.ledger = ledger;
        self.progress.time = Some(last.time);
        if alone || self.open_for() > COMMIT_EVERY {
            self.commit()?;
        }
        Ok(None)
    }

    /// Moves the target's sequences to where the source's were last seen. Not for a dry run, as it outlives a rollback.
    pub fn advance_sequences(&mut self) -> Result<()> {
        let naming = self.source.naming(self.options, &self.ledger, None);
        let samples = self.redos.samples.sequences();
        let objects = &naming.then.objects;
        let mut readings: Vec<(Oid, i128)> = Vec::new();
        for sequence in
            objects.current().filter(|object| matches!(object.kind, ObjectKind::Sequence | ObjectKind::Identity))
        {
            let journaled = naming.latest.objects.positions.get(&sequence.id.1).copied();
            // The reading just before a DROP is later than any sample.
            let is_dropped = naming.latest.objects.now(sequence.id).is_none();
            let sampled = samples.get(&sequence.id.1).and_then(|next| next.parse().ok());
            readings.extend(
                if is_dropped { journaled.or(sampled) } else { sampled.or(journaled) }
                    .map(|next| (sequence.id.1, next)),
            );
        }
        // A DROP or a RESTART that was left out must not take back what had been handed out.
        let skipped = objects.commands.iter().filter(|(at, _)| self.ledger.skipped.has(**at));
        readings.extend(
            skipped
                .flat_map(|(_, command)| &command.positions)
                .filter_map(|(oid, (before, _))| Some((*oid, (*before)?))),
        );
        let mut positions = Vec::new();
        for (id, next) in readings.into_iter().map(|(oid, next)| (ObjectId::relation(oid), next)) {
            let last =
                objects.states(id).last().filter(|last| last.object.is_some() || self.ledger.skipped.has(last.since));
            let path = naming.paths(id, &|_| None).into_iter().next();
            if let Some(path) = path
                && last.is_some()
                && self.options.scope.includes(objects, id)
            {
                positions.push((path, next.to_string()));
            }
        }
        target::advance_sequences(&self.session, &positions, self.pairing.is_some())
    }
}

impl RedoOptions {
    /// The target should have the source's tables under their own names.
    pub fn is_whole(&self) -> bool {
        self.map.tables.is_empty() && self.scope == Default::default()
    }

    pub fn extent<'a>(&'a self, groups: &'a [Selector]) -> Extent<'a> {
        let is_mirror = self.map.tables.is_empty() && self.two_way.is_none() && self.ddl == Ddl::On;
        Extent { groups, scope: &self.scope, is_mirror }
    }

    /// What a follower leaves out for as long as it lives.
    pub fn standing_groups(&self, view: &View) -> Result<Vec<Selector>> {
        self.except.iter().map(|group| Selector::of_standing_group(view, group)).collect()
    }
}

impl RedoService {
    /// Adds what follows from the operator's groups and from `--ddl off`.
    pub fn complete_omitted(
        &self,
        omitted: &mut LeftOutWork,
        view: &View,
        options: &RedoOptions,
        ledger: &Ledger,
        events: &Range<EventId>,
    ) -> Result<()> {
        if options.ddl == Ddl::Off {
            omitted.add_schema_changes(view, events.clone());
        }
        let selection =
            |plan: &str| self.plans.files.load::<Selected>(plan, "selection").ok().map(|selected| selected.changes);
        omitted.add_undos(view, ledger, events, &selection)
    }
}
