// The parts of the API's documents that the console reads. /openapi.json describes them all.

export type Values = Record<string, string | null>;
export type Selection = Record<string, string[] | boolean>;
export type Outcome = "complete" | "partial" | "refused" | "failed";

export interface Problem {
  code: string;
  title: string;
  detail?: string;
  hint?: string;
  command?: string | null;
}
export interface Fresh {
  journal: { problem: Problem | null; warnings: string[] };
}
export interface Page<T> {
  items: T[];
  next_cursor: string | null;
}
export interface Counts {
  inserts: number;
  updates: number;
  deletes: number;
}
export interface TableCounts extends Counts {
  table: string;
  columns: string[];
}
export interface Author {
  role: string;
  acting_as: string[];
  application: string;
  address: string | null;
}
export interface Commit {
  xid: string;
  lsn: string;
  time: string;
}

export interface Transaction extends Commit {
  by: Author | null;
  origin: string | null;
  tables: TableCounts[];
  truncated: string[];
  schema_changes: { tag: string; objects: string[]; statement: string | null }[];
  labels: string[];
  undo: { plan: string } | null;
  undone_by: string[];
}

export interface Change extends Commit {
  table: string;
  op: string;
  by: Author | null;
  key_columns: string[];
  before: Values | null;
  after: Values | null;
  command?: string | null;
}

export interface RowHistory extends Page<Change> {
  table: string;
  key: Values;
  total: number;
}

export interface Suspect {
  kind: string;
  reason: string;
  xid: string;
  began: string;
  by: Author | null;
  undone_by: string[];
  select: Selection;
  undo: string;
}

export interface Report {
  began: Commit | null;
  ended: Commit | null;
  rows: number;
  changes: number;
  tables: (Counts & {
    table: string;
    truncated: boolean;
    altered: boolean;
    columns: { column: string; rows: number }[];
  })[];
  authors: (Author & { rows: number; schema_changes: number })[];
  rows_without_author: number;
  suspects: Suspect[];
  more_suspects: number;
}

export interface Series {
  table: string | null;
  inserts: number[];
  updates: number[];
  deletes: number[];
}

export interface Timeline {
  since: string;
  bucket_milliseconds: number;
  buckets: number;
  tables: Series[];
  marks: { kind: string; xid: string; time: string; text: string; count: number }[];
  gaps: { since: string; until: string; reason: string }[];
}

export interface Conflict {
  table: string;
  kind: string;
  constraint: string | null;
  settled: string | null;
  key: Values;
  old: Values | null;
  bad: Values | null;
  current: Values | null;
  later_xids: string[];
}

export interface Judgement {
  error: Problem | null;
  rows: number;
  tables: TableCounts[];
  sample: { table: string; op: string; key: Values; current: Values | null; restored: Values | null }[];
  conflicts: {
    open: number;
    kept_later: number;
    overwritten: number;
    resolved: number;
    groups: { table: string }[];
    sample: Conflict[];
  };
  carried: { table: string; column: string | null; from: string; rows: number | null }[];
  remedy: PlanRequest | null;
  cascaded: { count: number; xids: string[] };
  schema: {
    steps: string[];
    conflicts: { object: string; problem: string; hint: string; settled: string | null }[];
    skipped: { command: string; reason: string }[];
  };
  renumbered: { table: string; column: string; shift: string; rows: number }[];
  locks: { table: string; mode: string; reason: string }[];
  writer_wait: { milliseconds: number; batched_command: string | null } | null;
  redo: {
    target: string;
    to_lsn: string;
    applied: number;
    left_out: { count: number; xids: string[] };
    set_aside: { changes: number; groups: { object: string; reason: string; changes: number }[] };
    unprotected: string[];
  } | null;
  missing: string[];
  warnings: string[];
}

export interface PlanRequest extends Record<string, unknown> {
  kind: string;
  select: Selection;
  except: Selection[];
  on_conflict: string | string[];
  target: string | null;
}

export interface Caller {
  name: string;
  role: "viewer" | "operator" | "admin";
  requires_approval: boolean;
}

export interface Plan extends Judgement {
  id: string;
  created_at: string;
  created_by: string | null;
  approvals: { by: string; at: string }[];
  outcome: Outcome;
  request: PlanRequest;
  selected: {
    transactions: number;
    xids: string[];
    migrations: string[];
    first_time: string | null;
    last_time: string | null;
  };
  rules: Rule[];
  policies: { policy: string; effect: string }[];
}

export interface Job extends Judgement {
  id: string;
  kind: "preview" | "dry-run" | "execute";
  plan: string | null;
  state: "running" | "finished" | "cancelled";
  outcome: Outcome | null;
  committed: boolean;
  created_at: string;
  started_by: string | null;
  transactions: { xids: string[] };
  progress: { phase: string; rows_done: number; rows_total: number };
}

export interface Status {
  state: string;
  database: string;
  slot: string;
  current: boolean;
  lsn: string;
  last_commit_time: string | null;
  lag_bytes: number | null;
  retained_wal_bytes: number | null;
  journal_bytes: number;
  copy_bytes: number;
  archive: { url: string; lsn: string; bytes: number; failing: boolean } | null;
  attribution: boolean | null;
  recoverable_since: string;
  gaps: { from_lsn: string; to_lsn: string; until: string; reason: string }[];
  tables: { table: string; rebuildable_since: string | null; reason: string | null }[];
  excluded_tables: string[];
  unprotected_tables: { table: string; reason: string }[];
  problems: Problem[];
  warnings: Problem[];
  relapses: Relapsed[];
}

export interface Relapsed {
  job: string;
  changes: number;
}

export interface Migration {
  name: string;
  version_table: string;
  xids: string[];
  unclear: number;
  destroyed: string[];
  undone: boolean;
}

export interface Deploy {
  id: string;
  tool: string;
  time: string;
  undone: boolean;
  migrations: Migration[];
}

export interface Rule {
  kind: string;
  name: string;
  line: number;
}

export interface StandingRules {
  text: string;
  rules: Rule[];
}

export interface PastDatabase {
  outcome: Outcome;
  as_of: string;
  target: string;
  tables: number;
  rows: number;
  missing: string[];
}

export interface Point {
  name: string;
  kind: string;
  created_at: string;
  lsn: string;
  bytes: number;
}

export interface Follower {
  name: string;
  target: string;
  state: string;
  problem: Problem | null;
  delay_seconds: number;
  lag_seconds: number;
  lag_changes: number;
  except: Selection[];
  set_aside: { changes: number };
}
