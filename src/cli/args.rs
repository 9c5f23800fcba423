//! The command line's grammar.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

use super::rehearse::Rehearse;
use super::retention::{Purge, Retain, read_retain, read_size};
use super::{export::Exporting, follow::FollowCommand, points::PointCommand, redo::Redo, set_aside::AsideCommand};
use crate::capture::Plugin;
use crate::plan::{Policy, Selection};

/// Take back a bad transaction in a live PostgreSQL database, and keep the writes that came after it.
#[derive(Parser)]
#[command(
    version,
    max_term_width = 120,
    after_help = "Exit status: 0 complete, 1 failed, 2 wrong usage, 3 refused (nothing changed), 4 partial."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Where the journal, plans and token are kept
    #[arg(long, global = true, env = "WALBACK_DATA_DIR", default_value = "walback-data", value_name = "DIR")]
    pub data_dir: PathBuf,
    /// Where `serve` listens [default: as noted in the data directory, else http://127.0.0.1:7654]
    #[arg(long, global = true, env = "WALBACK_URL")]
    pub url: Option<String>,
    /// The API's token [default: the one in the data directory]
    #[arg(long, global = true, env = "WALBACK_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// Trust these certificates for HTTPS, in place of the system's
    #[arg(long, global = true, env = "WALBACK_CA_CERT", value_name = "FILE")]
    pub ca_cert: Option<PathBuf>,
    /// How the log on standard error is written
    #[arg(long, global = true, env = "WALBACK_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    pub log_format: LogFormat,
    /// Print one JSON document
    #[arg(long, global = true, env = "WALBACK_JSON", value_parser = clap::builder::FalseyValueParser::new())]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start protecting a database; safe to repeat. Nothing from before this can be recovered
    Init {
        #[command(flatten)]
        protection: Protection,
        /// Check and report, but install nothing
        #[arg(long)]
        dry_run: bool,
        /// Print what an administrator must run first, if the role of --source lacks the rights
        #[arg(long, conflicts_with = "dry_run")]
        sql: bool,
    },
    /// Capture changes and serve the HTTP API, which the commands below use
    Serve(Box<Serving>),
    /// Show lag, the recoverable window, gaps and unprotected tables
    Status,
    /// List what is wrong or risky, each with its remedy; exit 1 if something needs an operator
    Doctor {
        /// The database to check directly if `serve` is down
        #[arg(long, env = "WALBACK_SOURCE", hide_env_values = true, value_name = "URL")]
        source: Option<String>,
    },
    /// Check every checksum of the journal and the table copies; it also works without `serve`
    Verify,
    /// Discard history, as far as no point, follower, plan or later DROP needs it; exit 4 if one does
    Purge(Purge),
    /// Exit 0 if `serve` is capturing and 1 if not, for health checks; it needs no token
    Ready {
        /// Wait up to this long for it, such as 60s
        #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
        wait: std::time::Duration,
    },
    /// List transactions, newest first
    Log {
        #[command(flatten)]
        paging: Paging,
        /// Oldest first
        #[arg(long)]
        reverse: bool,
        #[command(flatten)]
        selecting: Selecting,
    },
    /// Show one transaction and its changes, cell by cell
    Show {
        xid: String,
        /// Do not cut long values
        #[arg(long)]
        full: bool,
        #[command(flatten)]
        paging: Paging,
    },
    /// Sum up what happened, and rank what looks like damage, each with its undo command
    Report {
        /// How many suspects to show
        #[arg(long, short = 'n', default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..=1000), value_name = "N")]
        limit: u16,
        #[command(flatten)]
        selecting: Selecting,
    },
    /// Show one row's life, newest first
    History {
        table: String,
        /// Its key's values in order, or COLUMN=VALUE for any columns
        #[arg(required = true, allow_negative_numbers = true)]
        key: Vec<String>,
        /// Oldest first
        #[arg(long)]
        reverse: bool,
        /// Do not cut long values
        #[arg(long)]
        full: bool,
        #[command(flatten)]
        paging: Paging,
    },
    /// Write changes, or a table as it once was, as CSV or JSON Lines; it also works without `serve`
    Export(Box<Exporting>),
    /// Print the address that opens the web console, with the token in it
    Console,
    /// Preview an undo; run it with --dry-run or --execute
    Undo(Box<Undo>),
    /// Save, list and restore copies of the whole database
    #[command(subcommand)]
    Point(PointCommand),
    /// Preview rolling a restored copy forward without the bad work; run it with --dry-run or --execute
    Redo(Box<Redo>),
    /// Keep a copy in step with the source, perhaps with a delay
    #[command(subcommand)]
    Follow(FollowCommand),
    /// List the rows that differ between the source and a target, and exit 1 if there are any; --repair mends the target
    Compare(super::compare::Compare),
    /// Look at the changes that did not fit a target, and retry or discard them
    #[command(subcommand)]
    SetAside(AsideCommand),
    /// Look at stored plans, and run them
    #[command(subcommand)]
    Plan(PlanCommand),
    /// Follow and cancel runs
    #[command(subcommand)]
    Job(JobCommand),
    /// Put the source back as it was; the data directory stays
    Uninstall {
        #[command(flatten)]
        source: Source,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Run a migration on a disposable database, take it back, and prove that all is as before; it needs no `serve`
    Rehearse(Box<Rehearse>),
    /// Print the script that completes walback's commands and flags in a shell
    Completions { shell: clap_complete::Shell },
    /// Damage and repair a small shop on a throwaway server
    Demo {
        /// Leave the server and walback running afterwards
        #[arg(long)]
        keep: bool,
        /// Stop and delete what --keep left in this directory
        #[arg(long, value_name = "DIR", conflicts_with = "keep")]
        stop: Option<PathBuf>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Args)]
pub struct Serving {
    #[command(flatten)]
    pub protection: Protection,
    #[arg(long, env = "WALBACK_LISTEN", default_value = "127.0.0.1:7654", value_name = "HOST:PORT")]
    pub listen: String,
    /// Serve HTTPS with this certificate chain
    #[arg(long, env = "WALBACK_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, env = "WALBACK_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Listen beyond loopback without HTTPS
    #[arg(long, env = "WALBACK_ALLOW_PLAIN_HTTP", value_parser = clap::builder::FalseyValueParser::new())]
    pub allow_plain_http: bool,
    /// The token that can only look and preview [default: the file read-token in the data directory]
    #[arg(long, env = "WALBACK_READ_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    pub read_token: Option<String>,
    /// Keep history for at least this long, such as 36h, or `forever`
    #[arg(long, env = "WALBACK_RETAIN", default_value = "7d", value_parser = read_retain, value_name = "DURATION")]
    pub retain: Retain,
    /// Discard the oldest history, whatever needs it, to stay under this, such as 50GB [default: 80% of the free space]
    #[arg(long, env = "WALBACK_MAX_DISK", value_parser = read_size, value_name = "SIZE")]
    pub max_disk: Option<u64>,
    /// Run `init` first
    #[arg(long, env = "WALBACK_INIT", value_parser = clap::builder::FalseyValueParser::new())]
    pub init: bool,
    /// Let NAME stand for this database wherever a target's URL does, so that runbooks hold no passwords
    #[arg(long, env = "WALBACK_NAMED_TARGET", hide_env_values = true, value_name = "NAME=URL", value_delimiter = '\n')]
    pub named_target: Vec<String>,
}

#[derive(Args)]
pub struct Source {
    /// The database, as a URL or as key=value settings
    #[arg(long, env = "WALBACK_SOURCE", hide_env_values = true, value_name = "URL")]
    pub source: String,
}

#[derive(Args)]
pub struct Protection {
    #[command(flatten)]
    pub source: Source,
    /// The same database under the role that runs undos, and any SQL that comes with a request [default: --source]
    #[arg(long, env = "WALBACK_APPLY_URL", hide_env_values = true, value_name = "URL")]
    pub apply_url: Option<String>,
    /// The slot's output plugin [default: as before, or pgoutput]
    #[arg(long, env = "WALBACK_PLUGIN")]
    pub plugin: Option<Plugin>,
    /// Protect only these schemas
    #[arg(long, env = "WALBACK_SCHEMA")]
    pub schema: Vec<String>,
    /// Leave this table out, now and at later runs; * and ? are wildcards
    #[arg(long, env = "WALBACK_EXCLUDE_TABLE", value_name = "TABLE")]
    pub exclude_table: Vec<String>,
    /// Take back an earlier --exclude-table
    #[arg(long, value_name = "TABLE")]
    pub include_table: Vec<String>,
    /// Keep no copy of this table, or of any; what a DROP or TRUNCATE takes then comes back only with --from-copy
    #[arg(long, env = "WALBACK_NO_COPIES", value_name = "TABLE", num_args = 0..=1, default_missing_value = "*")]
    pub no_copies: Vec<String>,
    /// Take back an earlier --no-copies, or all of them
    #[arg(long, value_name = "TABLE", num_args = 0..=1, default_missing_value = "*")]
    pub copies: Vec<String>,
    /// Read tables for their copies no faster than this, in MiB a second
    #[arg(long, env = "WALBACK_COPY_RATE", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    pub copy_rate: u32,
    /// Journal the role, application and address behind each transaction, for --user and --app; it adds a trigger to each table
    #[arg(long, env = "WALBACK_ATTRIBUTION", value_parser = clap::builder::FalseyValueParser::new())]
    pub attribution: bool,
    /// Take back an earlier --attribution
    #[arg(long)]
    pub no_attribution: bool,
    /// Make or adopt a slot of this name [default: walback_DATABASE]
    #[arg(long, env = "WALBACK_SLOT", value_name = "NAME")]
    pub slot: Option<String>,
}

#[derive(Args)]
pub struct Paging {
    /// How many to show
    #[arg(long, short = 'n', default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..=1000), value_name = "N")]
    pub limit: u16,
    /// Go on from where the last page ended
    #[arg(long)]
    pub cursor: Option<String>,
}

#[derive(Args)]
pub struct Selecting {
    #[command(flatten)]
    pub select: Selection,
    /// Leave this work out, as in --except "table=doc where='tenant = 7'"
    #[arg(long, value_name = "GROUP", help_heading = "Selection")]
    pub except: Vec<String>,
}

#[derive(Args)]
pub struct Undo {
    /// What to do about later writes to the damaged rows
    #[arg(long, default_value = "abort", value_name = "POLICY")]
    pub on_conflict: Policy,
    /// Take the bad difference out of this numeric column, and keep later ones
    #[arg(long, value_name = "TABLE.COLUMN")]
    pub delta: Vec<String>,
    /// Let a SQL function (before, bad, current) return the row to keep
    #[arg(long, value_name = "TABLE=FUNCTION")]
    pub resolver: Vec<String>,
    /// Give later rows this value in a NOT NULL column that comes back
    #[arg(long, value_name = "TABLE.COLUMN=SQL")]
    pub fill: Vec<String>,
    /// Give rows that reused this table's keys after a TRUNCATE fresh ones; their foreign keys follow
    #[arg(long, value_name = "TABLE")]
    pub renumber: Vec<String>,
    /// Leave out the commands that cannot be reversed, do the rest, and exit 4
    #[arg(long)]
    pub skip_irreversible: bool,
    /// Leave the migration tool's version table as it is
    #[arg(long)]
    pub keep_version_row: bool,
    /// Read lost rows from this restored backup, for tables that have no copy
    #[arg(long, env = "WALBACK_FROM_COPY", hide_env_values = true, value_name = "URL")]
    pub from_copy: Option<String>,
    /// Roll back rather than hold locks for longer than this, such as 5s
    #[arg(long, env = "WALBACK_MAX_LOCK_TIME", value_name = "DURATION")]
    pub max_lock_time: Option<String>,
    /// Refuse to write more rows than this
    #[arg(long, env = "WALBACK_MAX_ROWS", value_name = "N")]
    pub max_rows: Option<u64>,
    /// Commit after about this many rows, instead of once
    #[arg(long, value_name = "N")]
    pub batch_rows: Option<u64>,
    /// Pause between batches to stay under this rate
    #[arg(long, value_name = "N", requires = "batch_rows")]
    pub rows_per_second: Option<u64>,
    /// Print the plan as a script for psql
    #[arg(long, group = "mode")]
    pub sql: bool,
    /// Run it, locks included, and roll back
    #[arg(long, group = "mode")]
    pub dry_run: bool,
    /// Run it and commit
    #[arg(long, group = "mode")]
    pub execute: bool,
    #[command(flatten)]
    pub running: Running,
    #[command(flatten)]
    pub selecting: Selecting,
}

#[derive(Args, Default)]
pub struct Running {
    /// Do not ask before executing
    #[arg(long, short)]
    pub yes: bool,
    /// Start the job and return at once
    #[arg(long)]
    pub detach: bool,
}

#[derive(Subcommand)]
pub enum PlanCommand {
    /// List plans, newest first
    List(Paging),
    /// Show a plan as it was previewed
    Show {
        id: String,
        /// List its conflicts, and the old values that its policy passes over
        #[arg(long, group = "part")]
        conflicts: bool,
        /// List its repairs
        #[arg(long, group = "part")]
        changes: bool,
        /// Print it as a script for psql
        #[arg(long, group = "part")]
        sql: bool,
        #[command(flatten)]
        paging: Paging,
    },
    /// Run a plan, locks included, and roll back
    DryRun { id: String },
    /// Run a plan and commit; its conflicts are judged again
    Execute {
        id: String,
        #[command(flatten)]
        running: Running,
    },
}

#[derive(Subcommand)]
pub enum JobCommand {
    /// List jobs, newest first
    List(Paging),
    /// Show a job's progress or outcome
    Show {
        id: String,
        /// Wait for its end, and exit as it did
        #[arg(long, conflicts_with = "conflicts")]
        wait: bool,
        /// List the conflicts that it met, and the old values that it passed over
        #[arg(long)]
        conflicts: bool,
        #[command(flatten)]
        paging: Paging,
    },
    /// Stop a job; batches that have committed stay
    Cancel { id: String },
}
