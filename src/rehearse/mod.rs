//! `walback rehearse`: protect a database, migrate it, take the migration back, and compare.
//!
//! Always: the protection is removed at the end, and a rehearsal that fails first takes back all that it can.

mod appliance;
mod command;
mod company;
mod compare;
mod documents;
mod locks;
mod run;

use std::ffi::OsString;

use crate::capture::{self, InitOptions, Server};
use crate::error::{Code, Error, Result};
use crate::jobs::PlanRequest;
use crate::model::name::ColumnPattern;
use crate::model::words;
use crate::postgres::{Session, Settings, interrupts};

pub use documents::{Finding, Rehearsal, Step};

#[cfg(feature = "testcontainers")]
pub use {appliance::Appliance, compare::Rows, compare::Schema};

/// The key of the advisory lock that keeps two rehearsals apart.
const TURN: i64 = i64::from_be_bytes(*b"rehearse");

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum FailOn {
    /// It destroys rows or values, even though they come back
    DataLoss,
    /// It changes nothing, as when it has been applied already or ran against another database
    NoChange,
}

pub struct Options {
    pub source: String,
    pub command: Vec<OsString>,
    pub traffic: Option<String>,
    pub down: Option<String>,
    pub fail_on: Vec<FailOn>,
    pub schemas: Vec<String>,
    pub exclude: Vec<String>,
    pub allow_sessions: bool,
    pub version_columns: Vec<ColumnPattern>,
    /// The options of the undo.
    pub undo: PlanRequest,
}

impl Options {
    fn require_alone(&self, session: &Session) -> Result<()> {
        if self.allow_sessions { Ok(()) } else { company::require_alone(session) }
    }
}

fn require_unprotected(session: &Session) -> Result<Option<String>> {
    let server = Server::read(session)?;
    let protected = |why: String| {
        Error::refused(Code::AlreadyProtected, format!("{} is already protected", server.database)).detail(why)
    };
    if !session.value::<bool>("select pg_try_advisory_lock($1)", &[&TURN])? {
        return Err(
            protected("another rehearsal is running in it".into()).hint("give each rehearsal a database of its own")
        );
    }
    server.require_suitable()?;
    let Some(installation) = server.installation(session)? else { return Ok(None) };
    if server.own_slot(&installation.slot).is_some() {
        return Err(protected(format!(
            "walback journals it through the slot {}, and a rehearsal would end that",
            installation.slot
        ))
        .hint("rehearse on a copy; if a rehearsal was killed here, run `walback uninstall` first"));
    }
    Ok(Some(
        "the database came with a walback installation that had no slot, as a restored dump does; it is removed".into(),
    ))
}

/// Fails only if the rehearsal could not begin. `tell` gets its progress.
pub fn rehearse(options: &Options, tell: &dyn Fn(&str)) -> Result<Rehearsal> {
    options.undo.lock_limit()?;
    let PlanRequest { fill, carry, delta, merge, .. } = &options.undo;
    if !fill.iter().chain(carry).all(|typed| typed.contains('='))
        || ![fill, carry, delta, merge].into_iter().flatten().all(|typed| typed.contains('.'))
    {
        return Err(Error::usage(Code::Usage, "a flag that names a column cannot be read")
            .hint("write TABLE.COLUMN for --delta and --merge, and TABLE.COLUMN=SQL for --carry and --fill"));
    }
    let application = format!("walback rehearsal {}", hex::encode(rand::random::<[u8; 4]>()));
    let settings = Settings { application, ..Settings::resolve(&options.source)? };
    if let Some(url) =
        std::env::var("DATABASE_URL").ok().filter(|url| *url != options.source && !command::leads_to(url, &settings))
    {
        let elsewhere = Error::usage(Code::AnotherDatabase, "DATABASE_URL does not name the database of --source");
        return Err(elsewhere
            .detail(if url.is_empty() { "it is empty" } else { "the migration would run there, unprotected" })
            .hint("correct it, or unset it and it is set for the commands"));
    }
    let turn = Session::connect(&settings)?;
    let inherited = require_unprotected(&turn)?;
    options.require_alone(&turn)?;
    let [cancel, give_up] = interrupts()?;
    if inherited.is_some() {
        capture::uninstall(&settings, &crate::journal::DataDir::at(tempfile::tempdir()?.path()))?;
    }
    tell(&format!("Protecting {}", settings.place()));
    let scope =
        InitOptions { schemas: options.schemas.clone(), exclude: options.exclude.clone(), ..InitOptions::default() };
    let (appliance, protection) = appliance::Appliance::start(&settings, scope)?;
    appliance.know_version_tables(&options.version_columns);
    let mut report =
        Rehearsal { database: settings.place(), warnings: inherited.into_iter().collect(), ..Rehearsal::default() };
    let unprotected = protection.unprotected.iter();
    report.warnings.extend(unprotected.map(|table| format!("{} cannot be protected: {}", table.table, table.reason)));

    report
        .warnings
        .extend((!protection.excluded.is_empty()).then(|| {
            format!("left out, so nothing here is said of their rows: {}", words::list(&protection.excluded))
        }));

    run::Run {
        options,
        settings: &settings,
        appliance: &appliance,
        cancel,
        give_up,
        tell,
        idle_since: Default::default(),
    }
    .play(&mut report);
    if let Err(error) = appliance.uninstall() {
        let stays = Error::failed(Code::CleanupFailed, "the protection could not be removed, and its slot keeps WAL");
        report.check("rehearsal", Err(stays.detail(error.summary()).hint("run `walback uninstall`")));
    }
    Ok(report)
}
