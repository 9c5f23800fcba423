//! Requests, plans and jobs as they are stored and as the API returns them.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::redo_documents::{Ddl, RedoWork, SetAsideUnit};
use super::transactions::Transactions;
use crate::apply::TableLock;
use crate::ddl::{Proved, SchemaConflict};
use crate::error::{Error, Kind, Problem};
use crate::model::{Counts, Lsn, Op, Outcome, Xid};
use crate::repair::{ConflictKind, MapFile, OnConflict, Policy, Rule, Settled};
use crate::select::{Selection, one_or_many};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum PlanKind {
    #[default]
    Undo,
    Redo,
    /// Brings the rows of a target in line with the source.
    Repair,
}

/// A redo takes `except`, `delta`, and the fields from `target` on. An undo takes those before `target`.
/// A repair takes `target`, `map`, and the `table` of `select`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PlanRequest {
    pub kind: PlanKind,
    #[serde(default)]
    pub select: Selection,
    /// Work to leave out. Each group is a selection, or a string such as `table=doc where='tenant = 7'`.
    #[serde(default, deserialize_with = "groups")]
    pub except: Vec<Selection>,
    #[serde(default)]
    pub on_conflict: OnConflict,
    /// For what is listed under `schema.conflicts`, in place of the plain `on_conflict`.
    pub on_schema_conflict: Option<Policy>,
    /// `jsonb` and array columns, as `TABLE.COLUMN`, in which later writes are kept by key or by element.
    #[serde(default, deserialize_with = "one_or_many")]
    pub merge: Vec<String>,
    /// `TABLE.COLUMN=EXPRESSION` for each column that gets its value from later writes to others; or an object.
    #[serde(default, deserialize_with = "assignments")]
    pub carry: Vec<String>,
    /// The schema that gets the later data which the undo would drop.
    pub save_later: Option<String>,
    /// Undo a migration although later ones stay applied.
    #[serde(default)]
    pub out_of_order: bool,
    /// Undo work that came from a peer, which no other node has undone or will undo.
    #[serde(default)]
    pub from_peer: bool,
    /// Do without the standing rules.
    #[serde(default)]
    pub no_rules: bool,
    /// Numeric columns, as `TABLE.COLUMN`, whose later writes are kept as differences.
    #[serde(default, deserialize_with = "one_or_many")]
    pub delta: Vec<String>,
    /// `TABLE=FUNCTION` for each table that has a resolver; or an object from tables to functions.
    #[serde(default, deserialize_with = "assignments")]
    pub resolver: Vec<String>,
    /// `TABLE.COLUMN=EXPRESSION` for each NOT NULL column that later rows lack; or an object from columns to expressions.
    #[serde(default, deserialize_with = "assignments")]
    pub fill: Vec<String>,
    /// Tables whose later rows get fresh keys, because a TRUNCATE made them reuse the old ones.
    #[serde(default, deserialize_with = "one_or_many")]
    pub renumber: Vec<String>,
    /// Leave out the commands that cannot be reversed. The outcome is then `partial`.
    #[serde(default)]
    pub skip_irreversible: bool,
    /// Leave the migration tool's version table as it is.
    #[serde(default)]
    pub keep_version_row: bool,
    /// Let a column that comes back be the last of its table, which spares a rewrite.
    #[serde(default)]
    pub columns_last: bool,
    /// Leave out what the same transactions did because of the selected changes, such as a cascade's deletes.
    #[serde(default)]
    pub no_dependents: bool,
    /// The connection string of a restored backup to read lost rows from. A plan shows only its host and database.
    pub from_copy: Option<String>,
    /// Roll back rather than hold locks for longer than this, such as `5s`.
    pub max_lock_time: Option<String>,
    /// Refuse if the undo would write more rows than this.
    pub max_rows: Option<u64>,
    /// Commit after about this many rows. Without it the undo is one transaction.
    pub batch_rows: Option<u64>,
    /// Pause between batches to stay under this rate.
    pub rows_per_second: Option<u64>,
    /// The copy to roll forward: a connection string, or a named target. A plan shows only its host and database.
    pub target: Option<String>,
    /// For a copy whose start walback cannot find: a point, `now`, or the LSN before which it holds every commit.
    pub start_at: Option<String>,
    /// The last time or LSN to apply.
    pub stop_at: Option<String>,
    /// As an object, or as the text of a TOML file.
    #[serde(default, deserialize_with = "map_or_toml")]
    pub map: Option<MapFile>,
    /// Unless given, as in the target's last run, or else `on`.
    pub ddl: Option<Ddl>,
    #[serde(default)]
    pub set_aside: SetAsideUnit,
}

pub fn map_or_toml<'de, D: Deserializer<'de>>(from: D) -> Result<Option<MapFile>, D::Error> {
    match Value::deserialize(from)? {
        Value::Null => Ok(None),
        Value::String(text) => MapFile::parse(&text).map(Some),
        fields => MapFile::from_fields(fields).map(Some),
    }
    .map_err(|error| de::Error::custom(error.summary()))
}

pub fn groups<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Selection>, D::Error> {
    let group = |value| match value {
        Value::String(text) => Selection::from_group(&text).map_err(|error| de::Error::custom(error.summary())),
        fields => serde_json::from_value(fields).map_err(de::Error::custom),
    };
    match Value::deserialize(from)? {
        Value::Array(values) => values.into_iter().map(group).collect(),
        value => Ok(vec![group(value)?]),
    }
}

fn assignments<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(from)? {
        pairs @ Value::Object(_) => serde_json::from_value::<BTreeMap<String, String>>(pairs)
            .map(|pairs| pairs.iter().map(|(table, function)| format!("{table}={function}")).collect()),
        other => one_or_many(other),
    }
    .map_err(de::Error::custom)
}

/// Column names with their values as text, or null.
pub type Values = Map<String, Value>;

/// One row's repair. For an update, `current` and `restored` hold only the columns that change.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Repair {
    pub table: String,
    pub op: Op,
    /// The whole row if the table has no key.
    #[schema(value_type = Object)]
    pub key: Values,
    #[schema(value_type = Option<Object>)]
    pub current: Option<Values>,
    #[schema(value_type = Option<Object>)]
    pub restored: Option<Values>,
}

/// What rows in conflict have in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Cause {
    pub table: String,
    pub kind: ConflictKind,
    pub constraint: Option<String>,
    /// The table on the other side of a foreign key.
    pub other_table: Option<String>,
    /// Null while it stands in the undo's way.
    pub settled: Option<Settled>,
}

/// `old`, `bad` and `current` hold the columns concerned; each is null where the row did not exist.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RowConflict {
    #[serde(flatten)]
    pub cause: Cause,
    #[schema(value_type = Object)]
    pub key: Values,
    #[schema(value_type = Option<Object>)]
    pub old: Option<Values>,
    #[schema(value_type = Option<Object>)]
    pub bad: Option<Values>,
    #[schema(value_type = Option<Object>)]
    pub current: Option<Values>,
    /// The first few later transactions involved, and the last.
    pub later_xids: Vec<Xid>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ConflictGroup {
    #[serde(flatten)]
    pub cause: Cause,
    pub rows: u64,
    /// Up to 100.
    pub later_xids: Vec<Xid>,
}

/// Counts are of rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Conflicts {
    pub open: u64,
    pub kept_later: u64,
    pub overwritten: u64,
    pub resolved: u64,
    pub groups: Vec<ConflictGroup>,
    /// The first few, open ones first, with long values cut.
    pub sample: Vec<RowConflict>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TableRepairs {
    pub table: String,
    #[serde(flatten)]
    pub counts: Counts,
    /// The columns that its updates restore.
    pub columns: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct SelectedWork {
    pub transactions: u64,
    /// Up to 100.
    pub xids: Vec<Xid>,
    /// Those that the selection named, oldest first.
    #[serde(default)]
    pub migrations: Vec<String>,
    pub first_lsn: Option<Lsn>,
    pub last_lsn: Option<Lsn>,
    pub first_time: Option<DateTime<Utc>>,
    pub last_time: Option<DateTime<Utc>>,
}

/// A command that cannot be reversed.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Irreversible {
    pub xid: Xid,
    pub command: String,
    pub reason: String,
}

impl Irreversible {
    pub fn describe(&self) -> String {
        format!("{} (transaction {}): {}", self.command, self.xid, self.reason)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct SchemaWork {
    /// What it does to the schema, in words.
    pub steps: Vec<String>,
    pub conflicts: Vec<SchemaConflict>,
    /// What `skip_irreversible` leaves out.
    pub skipped: Vec<Irreversible>,
    /// Null in a preview, and if nothing in the schema changed.
    #[serde(default)]
    pub proved: Option<Proved>,
}

/// Every later row of the table moves from key `k` to `k + shift`, and so does each reference to it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Renumbered {
    pub table: String,
    pub column: String,
    pub shift: String,
    pub rows: u64,
    /// Old and new keys, up to 1,000.
    pub mapping: Vec<[String; 2]>,
}

/// A table or a column that gets values from later writes to others.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Carried {
    pub table: String,
    /// Null for the rows of a table whose name a copy had taken.
    pub column: Option<String>,
    /// In words, or as SQL.
    pub from: String,
    /// Null for a `fill` that the server applies by itself.
    pub rows: Option<u64>,
}

/// How long the application's writes to the repaired rows and the locked tables would wait.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct WriterWait {
    /// At a time. An estimate from the sizes of the tables; a dry run measures it.
    pub milliseconds: u64,
    /// Where that is long, the same undo in batches, if it can run so.
    pub batched_command: Option<String>,
}

/// What a repair does, would do, or why it will not.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Evaluation {
    /// Why it is refused, or failed.
    pub error: Option<Problem>,
    /// How many rows it writes.
    pub rows: u64,
    pub tables: Vec<TableRepairs>,
    /// The first few repairs, with long values cut.
    pub sample: Vec<Repair>,
    pub conflicts: Conflicts,
    /// Later transactions that `cascade` undoes too.
    pub cascaded: Transactions,
    /// Later transactions that wrote a damaged row without changing a value.
    pub unchanged_writes: Transactions,
    pub schema: SchemaWork,
    pub renumbered: Vec<Renumbered>,
    #[serde(default)]
    pub carried: Vec<Carried>,
    /// For a refused undo, the request of `error.command`.
    #[serde(default)]
    pub remedy: Option<Box<PlanRequest>>,
    pub locks: Vec<TableLock>,
    /// For the preview of an undo, unless it only inserts.
    #[serde(default)]
    pub writer_wait: Option<WriterWait>,
    /// For a run, the longest that one of its transactions held locks.
    pub lock_milliseconds: Option<u64>,
    /// Null for an undo.
    pub redo: Option<RedoWork>,
    /// What a repair of a target leaves as it is.
    #[serde(default)]
    pub not_compared: Vec<String>,
    /// What else the result lacks, or may lack. Any of it makes the outcome `partial`.
    #[serde(default)]
    pub missing: Vec<String>,
    pub warnings: Vec<String>,
}

impl Evaluation {
    pub fn of_error(error: Error) -> Self {
        Self { error: Some(*error.problem), ..Self::default() }
    }

    pub fn outcome(&self) -> Outcome {
        let is_whole = self.redo.as_ref().is_none_or(|work| work.set_aside.changes == 0 && work.unprotected.is_empty())
            && self.schema.skipped.is_empty()
            && self.not_compared.is_empty()
            && self.missing.is_empty();
        match self.error {
            Some(_) => Outcome::Refused,
            None if is_whole => Outcome::Complete,
            None => Outcome::Partial,
        }
    }
}

/// What one conflict policy would do.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PolicyEffect {
    pub policy: Policy,
    /// These are null for a selection too large to try under every policy.
    pub outcome: Option<Outcome>,
    pub rows: Option<u64>,
    pub effect: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Approval {
    /// The name of a token.
    pub by: String,
    pub at: DateTime<Utc>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Plan {
    pub id: String,
    pub created_at: DateTime<Utc>,
    /// The name of a token.
    pub created_by: Option<String>,
    /// With any, a run that would do more than the plan shows is refused.
    #[serde(default)]
    pub approvals: Vec<Approval>,
    /// `complete` if it would succeed, `partial` if it would leave something out and list it, else `refused`.
    pub outcome: Outcome,
    /// With its times made exact.
    pub request: PlanRequest,
    pub selected: SelectedWork,
    #[serde(flatten)]
    pub evaluation: Evaluation,
    /// The standing rules that it applies.
    #[serde(default)]
    pub rules: Vec<Rule>,
    /// Empty unless the choice of policy matters.
    pub policies: Vec<PolicyEffect>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum JobKind {
    Preview,
    DryRun,
    Execute,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    Running,
    Finished,
    Cancelled,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Progress {
    /// For people: its values may change.
    pub phase: String,
    pub rows_done: u64,
    pub rows_total: u64,
    pub batches: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Job {
    pub id: String,
    pub kind: JobKind,
    /// For a preview, null until it has made its plan.
    pub plan: Option<String>,
    pub state: JobState,
    /// Null while it runs. `partial` means that some batches committed and the rest did not, or, without an error,
    /// that irreversible commands were left out, changes set aside, or something is `missing`.
    pub outcome: Option<Outcome>,
    /// Whether it has changed the database.
    pub committed: bool,
    /// The transactions that an undo committed.
    pub transactions: Transactions,
    pub created_at: DateTime<Utc>,
    /// The name of a token.
    pub started_by: Option<String>,
    pub finished_at: Option<DateTime<Utc>>,
    pub progress: Progress,
    #[serde(flatten)]
    pub evaluation: Evaluation,
}

impl Job {
    /// `kind` is that of the error in `evaluation`, if it has one.
    pub fn finish(&mut self, evaluation: Evaluation, kind: Option<Kind>) {
        self.outcome = Some(match kind {
            None => evaluation.outcome(),
            Some(_) if self.committed => Outcome::Partial,
            Some(Kind::Refused) => Outcome::Refused,
            Some(_) => Outcome::Failed,
        });
        self.state = if kind == Some(Kind::Cancelled) { JobState::Cancelled } else { JobState::Finished };
        self.evaluation = evaluation;
        self.finished_at = Some(Utc::now());
        self.progress.phase = "done".into();
    }
}
