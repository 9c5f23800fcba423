//! `undo`, `plan` and `job`.

use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

use super::args::{Paging, Running, Selecting, Settling};
use super::client::{Client, path};
use super::console::Console;
use super::render;
use crate::error::{Code, Kind, Result};
use crate::jobs::{Evaluation, Job, JobKind, JobState, Page, Plan, PlanKind, PlanRequest};
use crate::model::time::ReadTime;
use crate::model::{Outcome, words};

/// How long a job is waited for while `serve` does not answer, as during its restart.
const OUTAGE: Duration = Duration::from_secs(15);

#[derive(Args)]
pub struct Undo {
    /// Let a SQL function (before, bad, current) return the row to keep
    #[arg(long, value_name = "TABLE=FUNCTION")]
    pub resolver: Vec<String>,
    /// Give rows that reused this table's keys after a TRUNCATE fresh ones; their foreign keys follow
    #[arg(long, value_name = "TABLE")]
    pub renumber: Vec<String>,
    /// Leave out the commands that cannot be reversed, do the rest, and exit 4
    #[arg(long)]
    pub skip_irreversible: bool,
    /// Leave the migration tool's version table as it is
    #[arg(long)]
    pub keep_version_row: bool,
    /// Undo a migration although later ones stay applied
    #[arg(long)]
    pub out_of_order: bool,
    /// Undo work that came from a peer, which no other node has undone or will undo
    #[arg(long)]
    pub from_peer: bool,
    /// Do without the standing rules
    #[arg(long)]
    pub no_rules: bool,
    /// Let a column that comes back be the last of its table, which spares a rewrite
    #[arg(long)]
    pub columns_last: bool,
    /// Leave out what the same transactions did because of the selected changes, such as a cascade's deletes
    #[arg(long)]
    pub no_dependents: bool,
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
    pub settling: Settling,
    #[command(flatten)]
    pub selecting: Selecting,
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
    /// Approve what a plan showed, for someone else to execute
    Approve { id: String },
    /// Run a plan and commit; its conflicts are evaluated again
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

impl Undo {
    pub fn request(self, console: Console, read: ReadTime) -> Result<PlanRequest> {
        let Self { resolver, max_rows, batch_rows, rows_per_second, .. } = self;
        let (select, except) = self.selecting.resolve(console, read)?;
        Ok(PlanRequest {
            kind: PlanKind::Undo,
            select,
            except,
            resolver,
            out_of_order: self.out_of_order,
            from_peer: self.from_peer,
            no_rules: self.no_rules,
            renumber: self.renumber,
            skip_irreversible: self.skip_irreversible,
            keep_version_row: self.keep_version_row,
            columns_last: self.columns_last,
            no_dependents: self.no_dependents,
            from_copy: self.from_copy,
            max_lock_time: self.max_lock_time,
            max_rows,
            batch_rows,
            rows_per_second,
            ..self.settling.request()?
        })
    }
}

pub fn undo(console: Console, client: &Client, undo: Undo) -> Result<Outcome> {
    let (modes, running) = ([undo.sql, undo.dry_run, undo.execute], undo.running);
    carry_out(console, client, undo.request(console, &client.past_times(running.yes))?, modes, &running)
}

/// Previews a plan and then, as the flags say, prints it as a script, rehearses it or executes it.
pub fn carry_out(
    console: Console,
    client: &Client,
    request: PlanRequest,
    [sql, rehearse, commit]: [bool; 3],
    running: &Running,
) -> Result<Outcome> {
    let request = request.validated()?;
    let mut plan: Plan = console.busy("previewing", || client.post("/v1/plans", &request))?;
    let mode =
        [(sql, " --sql"), (rehearse, " --dry-run"), (commit, " --execute")].into_iter().find(|(is_on, _)| *is_on);
    complete_command(&mut plan.evaluation, client, mode.map_or("", |(_, flag)| flag), running);
    if let Some(problem) = &plan.evaluation.error {
        // Whoever asked for a script must not be handed a preview in its place.
        if sql && !console.json {
            console.note(&render::plan(&plan))
        } else {
            console.result(&plan, render::plan).map(drop)?
        }
        console.problem(problem);
        return Ok(Outcome::Refused);
    } else if sql {
        return script(console, client, &plan.id);
    } else if commit {
        return execute(console, client, &plan, running);
    } else if rehearse {
        console.tell(&render::plan(&plan));
        return dry_run(console, client, &plan, running);
    }
    console.result(&plan, |plan| {
        format!("{}\n\nNothing has changed yet. Rehearse it with `walback plan dry-run {1}`, or run `walback plan execute {1}`.", render::plan(plan), plan.id)
    })?;
    Ok(plan.outcome)
}

/// Makes the command that a refusal offers do what this one was to do, and in the same place.
fn complete_command(evaluation: &mut Evaluation, client: &Client, mode: &str, running: &Running) {
    let batched = evaluation.writer_wait.iter_mut().flat_map(|wait| &mut wait.batched_command);
    batched.for_each(|command| command.push_str(&client.flags));
    let Some(problem) = &mut evaluation.error else { return };
    // What may be the application's work is not undone without a question.
    let yes = if running.yes && !problem.is(Code::MigrationUnclear) { " --yes" } else { "" };
    problem.command.iter_mut().for_each(|command| command.extend([client.flags.as_str(), mode, yes]));
}

pub fn list<T: Serialize + DeserializeOwned>(
    console: Console,
    client: &Client,
    path: &str,
    paging: &Paging,
    text: fn(&[T]) -> String,
) -> Result<Outcome> {
    console.result(&client.get::<Page<T>>(path, paging.pairs())?, |page| render::page(page, text))
}

pub fn plan(console: Console, client: &Client, command: PlanCommand) -> Result<Outcome> {
    let fetch = |id: &str| client.get::<Plan>(&path("plans", id, ""), vec![]);
    match command {
        PlanCommand::List(paging) => list(console, client, "/v1/plans", &paging, render::plans),
        PlanCommand::Show { id, conflicts: true, paging, .. } => {
            list(console, client, &path("plans", &id, "/conflicts"), &paging, render::conflicts)
        }
        PlanCommand::Show { id, changes: true, paging, .. } => {
            list(console, client, &path("plans", &id, "/changes"), &paging, render::repairs)
        }
        PlanCommand::Show { id, sql: true, .. } => script(console, client, &id),
        PlanCommand::Show { id, .. } => console.result(&fetch(&id)?, |plan| {
            render::plan(plan)
                + &plan.evaluation.error.as_ref().map_or(String::new(), |problem| format!("\n\nRefused: {problem}"))
        }),
        PlanCommand::DryRun { id } => dry_run(console, client, &fetch(&id)?, &Running::default()),
        PlanCommand::Approve { id } => console
            .result(&client.post(&path("plans", &id, "/approve"), &json!({}))?, |plan| {
                format!("{}\nSomeone else can now run `walback plan execute {}`.", render::plan(plan), plan.id)
            }),
        PlanCommand::Execute { id, running } if running.yes => {
            start(console, client, (&id, None), "/execute", &running)
        }
        PlanCommand::Execute { id, running } => execute(console, client, &fetch(&id)?, &running),
    }
}

pub fn job(console: Console, client: &Client, command: JobCommand) -> Result<Outcome> {
    let fetch = |id: &str| client.get::<Job>(&path("jobs", id, ""), vec![]);
    let with_error = |job: &Job| {
        render::job(job, None)
            + &job.evaluation.error.as_ref().map_or(String::new(), |problem| format!("\n\n{problem}"))
    };
    match command {
        JobCommand::List(paging) => list(console, client, "/v1/jobs", &paging, render::jobs),
        JobCommand::Show { id, conflicts: true, paging, .. } => {
            list(console, client, &path("jobs", &id, "/conflicts"), &paging, render::conflicts)
        }
        JobCommand::Show { id, wait: true, .. } => follow(console, client, fetch(&id)?, None),
        JobCommand::Show { id, .. } => console.result(&fetch(&id)?, with_error),
        JobCommand::Cancel { id } => {
            console.result(&client.post(&path("jobs", &id, "/cancel"), &json!({}))?, with_error)
        }
    }
}

fn script(console: Console, client: &Client, plan: &str) -> Result<Outcome> {
    print_script(console, plan, client.stream(&path("plans", plan, "/sql"), vec![])?.into_reader())
}

pub fn print_script(console: Console, plan: &str, mut script: impl std::io::Read) -> Result<Outcome> {
    if console.json {
        return console.result(&json!({ "id": plan, "sql": std::io::read_to_string(script)? }), |_| String::new());
    }
    match std::io::copy(&mut script, &mut std::io::stdout().lock()) {
        Err(why) if why.kind() != std::io::ErrorKind::BrokenPipe => Err(why.into()),
        _ => Ok(Outcome::Complete),
    }
}

fn dry_run(console: Console, client: &Client, plan: &Plan, running: &Running) -> Result<Outcome> {
    if !plan.evaluation.locks.is_empty() {
        let tables = words::list(plan.evaluation.locks.iter().map(|lock| &lock.table));
        console.note(&format!(
            "warning: a dry run takes the same table locks as the real one, and holds them as long: {tables}"
        ));
    }
    start(console, client, (&plan.id, Some(plan)), "/dry-run", running)
}

pub fn question(plan: &Plan) -> String {
    let schema = if plan.evaluation.schema.steps.is_empty() { "" } else { ", and change its schema" };
    let database = plan.request.target.as_deref().unwrap_or("the database");
    format!("\nWrite {} to {database}{schema}?", words::count(plan.evaluation.rows, "row"))
}

fn execute(console: Console, client: &Client, plan: &Plan, running: &Running) -> Result<Outcome> {
    if !(console.json && running.yes) {
        console.tell(&render::plan(plan));
    }
    if !running.yes {
        console.confirm(&question(plan))?;
    }
    start(console, client, (&plan.id, Some(plan)), "/execute", running)
}

fn start(
    console: Console,
    client: &Client,
    (plan, shown): (&str, Option<&Plan>),
    action: &str,
    running: &Running,
) -> Result<Outcome> {
    let job: Job = client.post(&path("plans", plan, action), &json!({}))?;
    if running.detach {
        return console
            .result(&job, |job| format!("Job {0} is started. Follow it with `walback job show {0} --wait`.", job.id));
    } else if job.state != JobState::Running && job.committed {
        console.note(&format!("Plan {plan} has been executed already, and is not run again."));
    }
    follow(console, client, job, shown)
}

/// Shows progress until the job ends, then its result. The job goes on in `serve` if we are interrupted.
fn follow(console: Console, client: &Client, mut job: Job, shown: Option<&Plan>) -> Result<Outcome> {
    let style =
        ProgressStyle::with_template("{prefix} {bar:30} {pos}/{len} rows, {msg}").expect("the template is valid");
    let bar = ProgressBar::no_length()
        .with_style(style)
        .with_prefix(format!("job {0} (stop it with `walback job cancel {0}`)", job.id));
    let mut pause = Duration::from_millis(5);
    let mut heard = Instant::now();
    let mut told = Instant::now();
    let started = Instant::now();
    while job.state == JobState::Running {
        let progress = &job.progress;
        bar.update(|bar| {
            bar.set_len(progress.rows_total);
            bar.set_pos(progress.rows_done);
        });
        bar.set_message(progress.phase.clone());
        if bar.is_hidden() && told.elapsed() > Duration::from_secs(5) {
            console.note(&format!(
                "job {}: {}, {} of {} rows",
                job.id, progress.phase, progress.rows_done, progress.rows_total
            ));
            told = Instant::now();
        }
        std::thread::sleep(pause);
        pause = (started.elapsed() / 50).clamp(pause, Duration::from_millis(200));
        match client.get(&path("jobs", &job.id, ""), vec![]) {
            Ok(latest) => {
                job = latest;
                heard = Instant::now();
            }
            Err(error) if error.kind == Kind::Unavailable && heard.elapsed() < OUTAGE => {}
            Err(error) => {
                return Err(error.hint(format!(
                    "the job may have committed: once `serve` is back, `walback job show {}` tells",
                    job.id
                )));
            }
        }
    }
    bar.finish_and_clear();
    let mode = if job.kind == JobKind::Execute { " --execute" } else { "" };
    complete_command(&mut job.evaluation, client, mode, &Running::default());
    console.result(&job, |job| format!("\n{}", render::job(job, shown)))?;
    job.evaluation.error.iter().for_each(|problem| console.problem(problem));
    Ok(job.outcome.unwrap_or_default())
}
