//! `rehearse`.

use std::{ffi::OsString, io::Write, path::PathBuf};

use clap::Args;
use fs_err::File;

use super::args::{Settling, Source, VersionTables};
use super::console::Console;
use super::render;
use crate::error::{Code, Error, Result};
use crate::jobs::PlanRequest;
use crate::model::Outcome;
use crate::rehearse::{FailOn, Options, rehearse};
use crate::repair::Policy;
use crate::select::Selection;

/// The other policies also take back or keep what the fingerprint would count as wrong.
const POLICIES: [Policy; 3] = [Policy::Abort, Policy::KeepLater, Policy::Overwrite];

#[derive(Args)]
#[command(
    after_help = "Exit status: 0 it passed, 1 a command or the rehearsal failed, 2 wrong usage, 3 it did not pass."
)]
pub struct Rehearse {
    #[command(flatten)]
    source: Source,
    /// Run this shell command after the migration, as the application would write; the rollback must keep its writes
    #[arg(long, value_name = "CMD", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    traffic: Option<String>,
    /// Test this shell command as the rollback, in place of the undo
    #[arg(long, value_name = "CMD", value_parser = clap::builder::NonEmptyStringValueParser::new(),
        conflicts_with_all = ["Settling", "include_unclear", "max_lock_time"])]
    down: Option<String>,
    /// Also fail a migration of which this is true
    #[arg(long, value_name = "WHAT", value_delimiter = ',')]
    fail_on: Vec<FailOn>,
    /// Also write the report to this file, as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Protect and compare the rows of only these schemas
    #[arg(long)]
    schema: Vec<String>,
    /// Neither protect nor compare this table's rows; * and ? are wildcards
    #[arg(long, value_name = "TABLE")]
    exclude_table: Vec<String>,
    /// Go ahead although others are connected; what they write is taken back with the rest
    #[arg(long)]
    allow_sessions: bool,
    /// Fail if the undo holds locks for longer than this, such as 5s
    #[arg(long, value_name = "DURATION")]
    max_lock_time: Option<String>,
    /// Undo a backfill in several transactions too, as `undo --include-unclear` does
    #[arg(long)]
    include_unclear: bool,
    #[command(flatten)]
    version_tables: VersionTables,
    /// The migration: a program and its arguments. It finds the database in DATABASE_URL and the PG variables
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    settling: Settling,
}

pub fn run(console: Console, flags: Rehearse) -> Result<Outcome> {
    let Rehearse { source, traffic, down, fail_on, junit, max_lock_time, include_unclear, command, .. } = flags;
    let select = Selection { include_unclear, ..Selection::default() };
    let undo = PlanRequest { select, max_lock_time, ..flags.settling.request()? };
    let policies = undo.on_conflict.tables().into_iter().map(|(_, policy)| policy);
    if !policies.chain([undo.on_conflict.general()]).chain(undo.on_schema_conflict).all(|own| POLICIES.contains(&own)) {
        return Err(Error::usage(Code::BadPolicy, "a rehearsal cannot judge that policy")
            .hint("use abort, keep-later or overwrite"));
    }
    let unwritable = |why: std::io::Error| {
        Error::usage(Code::BadFile, "the file of --junit cannot be written").detail(why.to_string())
    };
    let create =
        |path: &PathBuf| path.parent().map_or(Ok(()), fs_err::create_dir_all).and_then(|()| File::create(path));
    let file = junit.as_ref().map(create).transpose().map_err(unwritable)?;
    let source = source.source;
    let schemas = flags.schema;
    let exclude = flags.exclude_table;
    let options = Options {
        source,
        command,
        traffic,
        down,
        fail_on,
        schemas,
        exclude,
        allow_sessions: flags.allow_sessions,
        version_columns: flags.version_tables.columns()?,
        undo,
    };
    let rehearsed = rehearse(&options, &|step| console.note(&format!("walback: {step}")));
    if let Some(mut file) = file {
        file.write_all(render::junit(rehearsed.as_ref())?.as_bytes())?;
    }
    let report = rehearsed?;
    console.result(&report, render::rehearsal)?;
    report.checks.iter().filter_map(|check| check.error.as_ref()).for_each(|problem| console.problem(problem));
    Ok(report.outcome)
}
