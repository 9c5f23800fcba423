//! Finds the rows that differ between the source and a target, and repairs the target.
//!
//! A row whose change a follower has yet to bring is in flight, and no difference: repairing it would apply that
//! change twice. So the target's snapshot comes first, then whatever it has to send, and the source's last.

mod repair;
mod tables;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;

use crate::error::{Code, Error, Kind, Result};
use crate::jobs::{Ddl, Repair, map_or_toml, shorten, values};
use crate::journal::{Event, View, Window};
use crate::model::{EventId, Image, Lsn, Note, OID_TYPE, Oid, Op, Outcome, Relay, words};
use crate::postgres::Session;
use crate::redo::followers::Followers;
use crate::redo::peer::node::Node;
use crate::redo::peer::paired;
use crate::redo::peer::plan::keys;
use crate::redo::plan::{Mapping, Naming, Route, shapes_since};
use crate::redo::{Bindings, EqualTables, Progress, RedoOptions, RedoService, TableBinder, target};
use crate::repair::{MapFile, TableShape};
use crate::select::{one_or_many, resolve_tables};
use crate::spill::HashFile;
use tables::{Difference, Pair};

const SAMPLE: usize = 20;
/// How long the follower in reverse gets to bring what the target has committed.
const REVERSE_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CompareRequest {
    /// A connection string, or a named target.
    pub target: String,
    /// All unless given.
    #[serde(default, deserialize_with = "one_or_many")]
    pub table: Vec<String>,
    /// Unless given, that of the target's last redo or its follower.
    #[serde(default, deserialize_with = "map_or_toml")]
    pub map: Option<MapFile>,
}

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct TableComparison {
    pub table: String,
    pub source_rows: u64,
    pub target_rows: u64,
    /// Rows that only the source has, that only the target has, and that both have with other values.
    pub missing: u64,
    pub extra: u64,
    pub changed: u64,
    /// Rows that differ, and that a follower or a redo has yet to come to.
    pub in_flight: u64,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Comparison {
    /// `complete` if nothing differs, `failed` if a row does, and otherwise `partial` if something was not compared.
    pub outcome: Outcome,
    pub target: String,
    pub tables: Vec<TableComparison>,
    /// The first differences, each as the write that would mend the target, with long values cut.
    pub sample: Vec<Repair>,
    /// Tables and columns, each with the reason.
    pub not_compared: Vec<String>,
    pub warnings: Vec<String>,
}

pub struct Comparer {
    pub redos: Arc<RedoService>,
    pub followers: Arc<Followers>,
}

/// Both databases under their snapshots, with their tables paired.
struct CompareSession {
    source: Session,
    target: Session,
    pairs: Vec<Pair>,
    bindings: Bindings,
    progress: Option<Progress>,
    /// The keys that are in flight, and the tables in which any row may be.
    flying: HashFile,
    flying_tables: BTreeSet<Oid>,
    /// False if the target is of a pair, and may have writes that it has yet to send.
    is_sent: bool,
    /// Two-way followers lead to the target, perhaps through other nodes.
    is_member: bool,
    /// The target's position just before its snapshot.
    before: Lsn,
    found: Comparison,
}

fn describe(shape: &TableShape, Difference { source, target, .. }: &Difference) -> Repair {
    let pair = source.as_ref().zip(target.as_ref());
    let changed: Vec<usize> =
        pair.iter().flat_map(|(own, other)| (0..own.len()).filter(|at| own[*at] != other[*at])).collect();
    let changed_values = |image: &Option<Image>| image.as_ref().map(|image| values(shape, image, &changed));
    let key = values(shape, source.as_ref().or(target.as_ref()).expect("one side has it"), &shape.key);
    Repair {
        table: shape.name.clone(),
        op: Op::of(target, source),
        key,
        current: changed_values(target),
        restored: changed_values(source),
    }
}

impl Comparer {
    /// Waits until the follower in reverse has brought all that the target has committed.
    fn await_reverse(&self, typed: &str, cancel: &CancellationToken) -> Result<bool> {
        let (session, server) = self.redos.connect(typed, cancel, false)?;
        if !server.installed() {
            return Ok(true);
        }
        let before = session.insert_position()?;
        let started = paired::relay(&session, &[Relay::Mark]).map(|()| Instant::now())?;
        loop {
            match self.redos.reverse_of((&session, &server))? {
                Some(reverse) if reverse.progress.position.lsn > before => return Ok(true),
                Some(reverse) if reverse.is_running && started.elapsed() < REVERSE_WAIT => {
                    session.pause(Duration::from_millis(50))?
                }
                _ => return Ok(false),
            }
        }
    }

    fn open_session(&self, request: &CompareRequest, cancel: &CancellationToken) -> Result<CompareSession> {
        let begin = "begin isolation level repeatable read; set local work_mem = '64MB'";
        let (target, server) = self.redos.connect(&request.target, cancel, false)?;
        target.learn_to_describe()?;
        let identity = self.redos.capture.journal.identity();
        let read_progress =
            || Ok::<_, Error>(target::read_progress(&target, identity)?.filter(|own| own.journal == identity.id));
        let is_peer = read_progress()?.is_some_and(|own| own.two_way.is_some());
        let is_settled = !is_peer || !server.installed() || Node::await_settled(&target)?;
        let is_member = self.redos.is_member(&target)?;
        let before = target.insert_position()?;
        target.run(begin)?;
        let progress = read_progress()?;
        let is_sent = !is_peer || is_settled && self.await_reverse(&request.target, cancel)?;
        let unsettled = self.redos.group.unsettled().filter(|_| is_peer);
        // A map's expressions run here.
        let source = Session::connect(self.redos.capture.applier())?.cancelled_by(cancel);
        self.redos.capture.require_source(&source).and_then(|()| source.run(begin))?;
        let found = Comparison { target: self.redos.targets.place(&request.target)?, ..Comparison::default() };
        let (pairs, bindings, flying_tables) = Default::default();
        let flying = HashFile::new(self.redos.scratch.clone(), 16 << 20);
        let mut comparison = CompareSession {
            source,
            target,
            pairs,
            bindings,
            progress,
            flying,
            flying_tables,
            is_sent,
            is_member,
            before,
            found,
        };
        let view = self.redos.capture.sync(cancel)?;
        comparison.pair(&self.redos, &view, request)?;
        [&comparison.source, &comparison.target]
            .into_iter()
            .try_for_each(|side| side.run("set transaction read only"))?;
        comparison.find_flying(&view, unsettled)?;
        comparison.found.warnings.extend((!is_sent).then(|| {
            "the follower in reverse is not running or is far behind, so what the target has yet to send shows as a difference".into()
        }));
        Ok(comparison)
    }

    /// Whether either side of a pair says that they may differ.
    fn is_warned(&self, comparison: &CompareSession) -> bool {
        let Some((own, told)) = comparison.progress.as_ref().and_then(|own| Some((own, own.two_way.as_ref()?))) else {
            return false;
        };
        let reverse = self.redos.reverse((&own.home.0, own.home.1), told.peer).ok().flatten();
        told.may_differ || reverse.and_then(|reverse| reverse.progress.two_way).is_some_and(|told| told.may_differ)
    }

    pub fn compare(&self, request: &CompareRequest, cancel: &CancellationToken) -> Result<Comparison> {
        let _turn = self.redos.plans.preview_turn(cancel)?;
        let mut comparison = self.open_session(request, cancel)?;
        comparison.walk(&mut |_, _| Ok(()))?;
        [&comparison.source, &comparison.target].into_iter().try_for_each(|session| session.run("commit"))?;
        let equal = comparison.vouched(|table| table.missing + table.extra + table.changed == 0, false);
        if let Some(equal) = equal.filter(|_| comparison.is_sent && self.is_warned(&comparison)) {
            let forgive = || self.redos.forgive(&request.target, &equal, cancel);
            self.followers.without_follower(&equal.progress.id, forgive)?;
        }
        Ok(comparison.found)
    }
}

impl CompareSession {
    /// The tables that have no row in flight, and are or have been made equal.
    fn vouched(&self, is_equal: impl Fn(&TableComparison) -> bool, is_repair: bool) -> Option<EqualTables> {
        let equal =
            self.pairs.iter().zip(&self.found.tables).filter(|(_, table)| table.in_flight == 0 && is_equal(table));
        let tables = equal.map(|(pair, _)| (pair.binding.source.oid, pair.target_table().shape.oid)).collect();
        Some(EqualTables {
            progress: self.progress.clone()?,
            tables,
            before: self.before,
            is_repair,
            rewritten: Vec::new(),
        })
    }

    fn pair(&mut self, redos: &RedoService, view: &View, request: &CompareRequest) -> Result<()> {
        let catalog = view.catalog();
        let mut named = BTreeSet::new();
        let present = catalog.present();
        for tables in crate::model::name::lists(&request.table, |typed| resolve_tables(&present, typed))? {
            named.extend(tables.into_iter().map(|table| catalog.root(table)));
        }
        let record = self.progress.as_ref().and_then(|progress| redos.records.get(&progress.id));
        let (options, ledger) = match record {
            Some(record) => redos.records.current(record).map(|(record, ledger)| (record.options, ledger))?,
            None => (RedoOptions::default(), Default::default()),
        };
        let mapping = Mapping::resolve(catalog, request.map.as_ref().unwrap_or(&options.map))?;
        let shapes = shapes_since(view, None, u64::MAX);
        let then = catalog;
        let scope = &options.scope;
        let replays_ddl = options.ddl == Ddl::On;
        let naming = Naming {
            then,
            latest: catalog,
            view,
            ledger: &ledger,
            mapping: &mapping,
            scope,
            pending: None,
            replays_ddl,
        };
        let mut binder =
            TableBinder { session: &self.target, naming, deltas: &BTreeSet::new(), known: &mut self.bindings };
        let groups = options.standing_groups(view)?;
        let is_wanted = |table: &&std::sync::Arc<crate::model::TableDef>| {
            let is_accepted = || groups.iter().any(|group| group.include.covers_table(table.oid));
            if named.is_empty() { !(table.is_left_out() && is_accepted()) } else { named.contains(&table.oid) }
        };
        let mut found = Vec::new();
        for table in catalog.current() {
            found.extend(binder.find(table.oid)?);
        }
        for table in catalog.current().filter(|table| table.oid == table.root).filter(is_wanted) {
            let Some(shape) = shapes.shape(table.oid) else { continue };
            let binding = binder.bind(&shape, table.oid, &[])?;
            let has_excluded = catalog.current().any(|part| part.root == table.oid && part.is_withheld());
            let why = match &binding.route {
                Route::Ignored if named.is_empty() => continue,
                _ if has_excluded => "it is excluded, in whole or in part",
                Route::Ignored => "the target does not take it in",
                Route::SetAside(reason) => &reason.reason,
                Route::Function(_) => "the map hands it to a function",
                Route::Table(target_table)
                    if self.pairs.iter().any(|other| other.target_table().shape.oid == target_table.shape.oid) =>
                {
                    self.pairs.retain(|other| other.target_table().shape.oid != target_table.shape.oid);
                    "it shares its table in the target with another, and neither is compared"
                }
                Route::Table(target_table) => {
                    let lacking = target_table.lacking.iter().map(|(at, _)| {
                        format!("{}.{}: the target has no such column", shape.name, shape.columns[*at].name)
                    });
                    let excluded = catalog.excluded.names([&**table]).into_iter();
                    self.found
                        .not_compared
                        .extend(lacking.chain(excluded.map(|column| format!("{column}: it is excluded"))));
                    self.pairs.push(Pair::new(binding.clone(), [&self.source, &self.target])?);
                    continue;
                }
            };
            self.found.not_compared.push(format!("{}: {why}", shape.name));
        }
        let refers = |pair: &&Pair| pair.binding.source.columns.iter().any(|column| column.form.base == OID_TYPE);
        let referring = words::list(self.pairs.iter().filter(refers).map(|pair| &pair.binding.source.name));
        if !referring.is_empty() && self.source.value("select exists (select from pg_largeobject_metadata)", &[])? {
            self.found
                .not_compared
                .push(format!("the large objects that {referring} may refer to: only rows are compared"));
        }
        if named.is_empty() && options.is_whole() && request.map.is_none() && replays_ddl {
            let own: Vec<String> = self.target.column("select format('%I.%I', nspname, relname) from pg_temp.user_tables
                                                       where oid = coalesce(pg_partition_root(oid), oid) and oid <> all($1)", &[&found])?;
            self.found.not_compared.extend(own.iter().map(|table| format!("{table}: only the target has it")));
        }
        self.pairs.sort_by(|a, b| a.binding.source.name.cmp(&b.binding.source.name));
        Ok(())
    }

    fn find_flying(&mut self, view: &View, unsettled: Option<EventId>) -> Result<()> {
        let Some(position) = self.progress.as_ref().map(|progress| &progress.position) else { return Ok(()) };
        if position.next < view.horizon().event || view.history().gaps.iter().any(|gap| gap.to_lsn > position.lsn) {
            self.found.warnings.push("no redo can bring the target up to date, so every difference is counted".into());
            return Ok(());
        }
        let catalog = view.catalog();
        for entry in view.entries(Window::from_event(unsettled.unwrap_or(position.next).min(position.next)))? {
            let entry = entry?;
            for (id, note) in &entry.txn.notes {
                match note {
                    Note::Truncate(table) => _ = self.flying_tables.insert(catalog.root(*table)),
                    Note::Schema(change) if change.command.is_some() => {
                        self.flying_tables.extend(change.touched().map(|table| catalog.root(table)))
                    }
                    Note::Peer(Relay::Row(row)) => {
                        keys::key_of_note(view, *id, row).map_or(Ok(()), |key| self.flying.set(key, 1))?
                    }
                    _ => {}
                }
            }
            for event in entry.events() {
                let (id, Event::Row(row)) = event? else { continue };
                let root = catalog.root(row.layout.table);
                let keys = keys::keys_of_change(view, id, &row);
                let is_by_key = self.pairs.iter().any(|pair| pair.binding.source.oid == root && pair.is_keyed_alike());
                self.flying_tables.extend((!is_by_key || keys.is_empty()).then_some(root));
                keys.into_iter().try_for_each(|key| self.flying.set(key, 1))?;
            }
        }
        Ok(())
    }

    /// Visits the differences that are not in flight, each with the position of its pair.
    fn walk(&mut self, visit: &mut dyn FnMut(usize, Difference) -> Result<()>) -> Result<()> {
        let Self { source, target, pairs, flying, flying_tables, found, .. } = self;
        for (at, pair) in pairs.iter().enumerate() {
            let own = &pair.binding.source;
            let target_table = pair.target_table();
            let mut table = TableComparison { table: own.name.clone(), ..TableComparison::default() };
            [table.source_rows, table.target_rows] = pair
                .walk([source, target], &mut |difference| {
                    let image = difference.source.as_ref().or(difference.target.as_ref()).expect("one side has it");
                    let cells = target_table
                        .shape
                        .key
                        .iter()
                        .filter_map(|at| Some((own.columns[target_table.feeds[*at].direct?].number, &image[*at])));
                    if flying_tables.contains(&own.oid) || flying.get(keys::key_of(own.oid, cells))? > 0 {
                        table.in_flight += 1;
                        return Ok(());
                    }
                    *match Op::of(&difference.target, &difference.source) {
                        Op::Insert => &mut table.missing,
                        Op::Delete => &mut table.extra,
                        _ => &mut table.changed,
                    } += 1;
                    found
                        .sample
                        .extend((found.sample.len() < SAMPLE).then(|| describe(&target_table.shape, &difference)));
                    visit(at, difference)
                })
                .map_err(|error| {
                    if error.kind == Kind::Failed && (error.is_state("42") || error.is_state("22")) {
                        let title = format!("{} cannot be compared", own.name);
                        Error::refused(Code::NotComparable, title)
                            .detail(error.problem.detail)
                            .hint("mend that, or name the other tables with --table")
                    } else {
                        error
                    }
                })?;
            found.tables.push(table);
        }
        for repair in &mut found.sample {
            shorten([Some(&mut repair.key), repair.current.as_mut(), repair.restored.as_mut()]);
        }
        let in_flight: u64 = found.tables.iter().map(|table| table.in_flight).sum();
        found.not_compared.extend((in_flight > 0).then(|| {
            format!("{}: a follower or a redo has yet to bring their changes", words::count(in_flight, "row"))
        }));
        found.outcome = match (found.sample.is_empty(), found.not_compared.is_empty()) {
            (false, _) => Outcome::Failed,
            (true, false) => Outcome::Partial,
            (true, true) => Outcome::Complete,
        };
        Ok(())
    }
}
