//! `walback erase`: takes one row, and all that refer to it, out of everything that is stored.
//!
//! `traces` says where to look, `search` finds the rows, and `history` rewrites the copies and the segments. The source is
//! not changed. A point cannot be rewritten, so `sql/erase.sql` deletes the rows from whatever is restored from it.

pub mod history;
mod search;
mod traces;

use std::collections::BTreeMap;

use aho_corasick::AhoCorasick;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;

use super::Database;
use super::redaction::{self, Redaction};
use crate::error::{Code, Error, Result};
use crate::inspect::Reader;
use crate::inspect::history::NamedRow;
use crate::journal::{Erasure, Period, View, Window};
use crate::model::name::qualified;
use crate::model::{Image, Note, Oid, Outcome, time, words};
use crate::repair::{Sieve, When, keyed_digest};
use crate::select::one_or_many;
use search::{Search, Taken};
use traces::{Graph, keyed_since};

/// The fields in which a repair or a conflict has values.
const IMAGES: [&str; 5] = ["key", "current", "restored", "old", "bad"];

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EraseRequest {
    pub table: String,
    /// Its key's values in order, or `COLUMN=VALUE` for any columns.
    #[serde(deserialize_with = "one_or_many")]
    pub key: Vec<String>,
    /// Without it, nothing changes.
    #[serde(default)]
    pub execute: bool,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct ErasedTable {
    pub table: String,
    /// A row counts once for each key that it has had.
    pub rows: u64,
    pub changes: u64,
    /// Other rows of the named table, which only lose a reference.
    pub unlinked: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Erased {
    /// `partial` if something is `missing`.
    pub outcome: Outcome,
    /// Null for a preview, and if an earlier erasure has left nothing to do.
    pub id: Option<String>,
    pub executed: bool,
    pub tables: Vec<ErasedTable>,
    /// The saved points that may still hold the rows. A restore leaves those out.
    pub points: Vec<String>,
    /// Where the values stay, or will come back.
    pub missing: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PastErasure {
    pub id: String,
    pub time: DateTime<Utc>,
    pub by: String,
    pub table: String,
    /// False while `serve` is still rewriting the history.
    pub done: bool,
}

fn begin(view: &View, row: &NamedRow, graph: &Graph, by: &str) -> Erasure {
    let earlier = &view.history().erasures.all;
    let salt = earlier.first().map_or_else(|| hex::encode(rand::random::<[u8; 16]>()), |first| first.salt.clone());
    let mut traces = graph.traces.clone();
    let digest = keyed_digest(&salt, &row.values);
    // A row may be known only from those that refer to it.
    for at in graph.links.iter().filter(|(from, _)| *from == 0).map(|(_, to)| *to).chain([0]) {
        traces[at].digests.insert(digest, vec![Period::default()]);
    }
    let versions = traces[0].tables.iter().flat_map(|table| view.catalog().versions(*table));
    Erasure {
        id: format!("e{}", earlier.len() + 1),
        time: Utc::now(),
        by: by.to_owned(),
        table: row.top.qualified(),
        names: versions.map(|own| [own.def.schema.clone(), own.def.name.clone()]).collect(),
        at: view.end(),
        copies: view.copies().all().iter().map(|copy| (copy.table.oid, copy.lsn)).collect(),
        salt,
        traces,
        ..Erasure::default()
    }
}

fn note_quotes(view: &View, erasure: &mut Erasure, values: &AhoCorasick) -> Result<()> {
    let may_quote = |span: &crate::journal::Span| {
        span.activity.labelled || span.activity.work.keys().any(|work| work.op == crate::model::Op::Ddl)
    };
    for entry in view.entries_where(Window::default(), may_quote)? {
        for (id, note) in &entry?.txn.notes {
            let texts = match note {
                Note::Label(label) => [Some(label), None],
                Note::Schema(change) => {
                    [change.command.as_ref().and_then(|own| own.statement.as_ref()), change.retyping.as_ref()]
                }
                _ => continue,
            };
            if texts.into_iter().flatten().any(|text| quotes(values, text)) {
                erasure.quotes.insert(*id);
            }
        }
    }
    Ok(())
}

fn quotes(values: &AhoCorasick, text: &str) -> bool {
    values.is_match(text) || text.contains("''") && values.is_match(&text.replace("''", "'"))
}

/// Whether a repair or a conflict in a plan is about one of its rows, or shows a reference to one.
fn is_about(view: &View, erasure: &Erasure, item: &Value) -> bool {
    let is_listed =
        |trace: &crate::journal::Trace| trace.names.iter().any(|own| item["table"] == qualified(&own[0], &own[1]));
    IMAGES.iter().any(|part| {
        let cells: Vec<_> = [&item[part], &item["key"]].into_iter().filter_map(Value::as_object).flatten().collect();
        let sieve = Sieve::new(&erasure.traces, is_listed, |is_own| cells.iter().position(|(name, _)| is_own(name)));
        let image: Image = cells.iter().map(|(_, text)| Some(view.catalog().encoding.value(text.as_str()?))).collect();
        sieve.traces().any(|at| sieve.period(erasure, at, &image, When::Unknown).is_some())
    })
}

/// The history from before a table got its key, in which the rows cannot be told from others.
fn unreached(view: &View, table: Oid) -> Option<String> {
    let version = keyed_since(view.catalog(), table)?;
    let is_kept = view.horizon().event < version.since
        || view.copies().of(table).iter().any(|copy| !copy.snapshot.sees(version.xid));
    let (name, time) = (view.catalog().name(table), time::format(version.time));
    let remedy = "drop the earlier points, and run `walback purge --before now`";
    is_kept.then(|| format!("what is stored of {name} from before {time}, when it got other keys; {remedy}"))
}

fn by_top_table(view: &View, taken: BTreeMap<Oid, Taken>) -> Vec<ErasedTable> {
    let mut sums: BTreeMap<String, Taken> = BTreeMap::new();
    for (table, own) in taken.into_iter().filter(|(_, own)| own.rows.len() + own.unlinked.len() > 0) {
        let sum = sums.entry(view.catalog().name(view.catalog().root(table))).or_default();
        sum.rows.extend(own.rows);
        sum.unlinked.extend(own.unlinked);
        sum.changes += own.changes;
    }
    let listed = |(table, own): (String, Taken)| ErasedTable {
        table,
        rows: own.rows.len() as u64,
        changes: own.changes,
        unlinked: own.unlinked.len() as u64,
    };
    sums.into_iter().map(listed).collect()
}

impl Database {
    /// Newest first.
    pub fn erasures(&self) -> Vec<PastErasure> {
        let past = |own: &Erasure| PastErasure {
            id: own.id.clone(),
            time: own.time,
            by: own.by.clone(),
            table: own.table.clone(),
            done: own.is_done,
        };
        self.capture.journal.view().history().erasures.all.iter().rev().map(past).collect()
    }

    pub fn erase(&self, request: &EraseRequest, by: &str, cancel: &CancellationToken) -> Result<Erased> {
        let hold = || {
            let turn = self.retention.turn();
            let held =
                (turn, self.undos.hold_runs(cancel)?, self.plans.hold_previews(cancel)?, self.capture.hold_copying());
            history::finish(&self.capture.journal).map(|()| held)
        };
        let held = request.execute.then(hold).transpose()?;
        // Even a preview cannot read a journal that is being written anew.
        let _turn = (!request.execute).then(|| self.retention.turn());
        let reader = Reader::new(&self.capture, cancel)?;
        let (view, row) = (&reader.view, reader.named_row(&request.table, &request.key)?);
        let search = Search { view, graph: Graph::of(view.catalog(), &row), cancel };
        let mut erasure = begin(view, &row, &search.graph, by);
        search.close(&mut erasure)?;
        let (taken, values) = search.survey(&mut erasure)?;
        let values = AhoCorasick::new(values).map_err(|why| Error::failed(Code::TooLarge, why.to_string()))?;

        let digest = keyed_digest(&erasure.salt, &row.values);
        let has_row = |own: &&Erasure| {
            own.traces.iter().any(|trace| trace.tables.contains(&row.top.oid) && trace.digests.contains_key(&digest))
        };
        let earlier = view.history().erasures.all.iter().find(has_row);
        let is_left = taken.values().any(Taken::has_leftovers);
        let older = taken.iter().filter(|(_, own)| own.has_older_rows());
        let older: Vec<String> = older.filter_map(|(table, _)| unreached(view, *table)).collect();
        let (tables, points) = (by_top_table(view, taken), self.points.saved_before(erasure.at)?);
        if tables.is_empty() && earlier.is_none() && points.is_empty() {
            let rest = row.tables.iter().find_map(|table| unreached(view, *table));
            let rest = rest.map_or("there is nothing to erase".into(), |rest| format!("it can only be in {rest}"));
            return Err(Error::refused(Code::UnknownRow, format!("the history of {} has no such row", erasure.table))
                .hint(format!("check the table and the key; if they are right, {rest}")));
        }
        let live =
            |(table, rows): (&Oid, &u64)| format!("{} of {}", words::count(*rows, "row"), view.catalog().name(*table));
        let live = words::list(erasure.survivors.iter().map(live));
        let mut missing = Vec::from_iter(is_left.then(|| {
            format!(
                "the database still has {live}, which will be stored again; delete them there, and then erase again"
            )
        }));
        missing.extend(older.into_iter().chain(self.beyond_reach(&reader, &values)?));
        let mut warnings = match earlier {
            Some(earlier) => vec![format!("that row was the subject of {} already", earlier.describe())],
            None if tables.is_empty() => vec!["only a point can hold such a row; check the table and the key".into()],
            None => Vec::new(),
        };
        let moved: Vec<Oid> = erasure.survivors.keys().copied().filter(|_| !is_left).collect();
        warnings.extend((!moved.is_empty()).then(|| {
            format!(
                "the database has {live} that no longer refer to it; their past is erased, and they are copied anew"
            )
        }));
        let followers = words::list(self.followers.list()?.into_iter().map(|follower| follower.name));
        warnings.extend(
            (!followers.is_empty())
                .then(|| format!("a follower's target keeps the rows at least until it has caught up: {followers}")),
        );
        let is_due = request.execute && (earlier.is_none() || !tables.is_empty());
        let id = is_due.then(|| erasure.id.clone());
        if is_due {
            // These first: only the history tells the values by which they are found.
            note_quotes(view, &mut erasure, &values)?;
            self.redact(view, &erasure, &values)?;
            self.capture.journal.amend_erasures(|erasures| erasures.all.push(erasure))?;
            history::finish(&self.capture.journal)?;
            drop(held);
            if !moved.is_empty()
                && self.capture.copy(&moved, &moved).ok().is_none_or(|copied| copied.len() < moved.len())
            {
                warnings
                    .push("that copy was not taken; until the next, an undo of a DROP or a TRUNCATE lacks them".into());
            }
        }
        if request.execute
            && let Err(error) = self.capture.dir.storage().settle(cancel)
        {
            let why = error.summary();
            missing.push(format!("the archive, until it can be written; erase again then, to be sure of it: {why}"));
        }
        let outcome = if missing.is_empty() { Outcome::Complete } else { Outcome::Partial };
        Ok(Erased { outcome, id, executed: request.execute, tables, points, missing, warnings })
    }

    fn beyond_reach(&self, reader: &Reader, values: &AhoCorasick) -> Result<Vec<String>> {
        let behind =
            reader.freshness.problem.as_ref().map(|why| format!("whatever the journal has yet to read: {}", why.title));
        let mut missing = Vec::from_iter(behind);
        for record in self.redos.records.all()? {
            if record.options.except.iter().any(|group| quotes(values, &group.to_group())) {
                missing.push(format!("an --except of the target {} quotes one of the values", record.place));
            }
        }
        Ok(missing)
    }

    fn redact(&self, view: &View, erasure: &Erasure, values: &AhoCorasick) -> Result<()> {
        let item = |item: &Value| {
            let cells = IMAGES.into_iter().filter_map(|part| item[part].as_object());
            let mut texts = cells.flat_map(|cells| cells.values()).filter_map(Value::as_str);
            is_about(view, erasure, item) || texts.any(|text| values.is_match(text))
        };
        Redaction { text: &|_, text| quotes(values, text), item: &item }.plans_and_jobs(&self.redos)?;
        let is_quoting = |reason: &str, _| quotes(values, reason);
        redaction::set_aside(&self.redos, &self.followers, &erasure.changes, is_quoting)?;
        self.capture.dir.rewrite_audit(|deed| redaction::without_query(&deed.request, |_, text| quotes(values, text)))
    }
}
