//! `walback init`.
//!
//! The schema and the slot come first and are taken back together if either fails. Tables follow one at a time,
//! each whole or untouched, so whatever happens the database is either unchanged or protected as the report says.

use serde::Serialize;
use tokio_postgres::Row;

use super::Unprotected;
use super::checks::{Installation, Server};
use super::locking::{self, Action};
use crate::error::{Error, Result};
use crate::journal::{DataDir, Identity};
use crate::model::name::{self, Pattern};
use crate::model::{Lsn, Outcome, Scope, TableDef, words};
use crate::postgres::{Replication, Session, Settings, runtime};

/// How long a new slot may wait for the transactions that are open.
const SLOT_WAIT_SECONDS: u32 = 10;

#[derive(Default)]
pub struct InitOptions {
    pub slot: Option<String>,
    pub schemas: Vec<String>,
    pub exclude: Vec<String>,
    pub include: Vec<String>,
    /// Patterns of tables to keep no copy of, and to take back from those.
    pub no_copies: Vec<String>,
    pub copies: Vec<String>,
    /// `None` keeps the earlier choice.
    pub attribution: Option<bool>,
    /// In bytes a second.
    pub copy_rate: u64,
    pub dry_run: bool,
}

#[derive(Serialize)]
pub struct InitReport {
    pub outcome: Outcome,
    pub dry_run: bool,
    pub database: String,
    pub slot: String,
    pub protected: Vec<String>,
    /// The size of the protected tables: about what a change to every row adds to the WAL, on top of the usual.
    pub protected_bytes: i64,
    pub excluded: Vec<String>,
    /// Protected tables of which no copy is kept, so that only a backup can give back what a DROP takes from them.
    pub uncopied: Vec<String>,
    pub unprotected: Vec<Unprotected>,
    /// Whether each transaction is journaled with its author.
    pub attribution: bool,
    /// Slots that will now be sent whole before images too.
    pub other_consumers: Vec<String>,
    pub warnings: Vec<String>,
}

pub fn init(settings: &Settings, dir: &DataDir, options: &InitOptions) -> Result<InitReport> {
    let session = Session::connect(settings)?;
    let server = Server::read(&session)?;
    server.require_suitable()?;
    let identity = dir.identity()?;
    if let Some(identity) = &identity {
        server.require_owner_of(identity, dir)?;
    }
    let earlier = server.installation(&session)?;
    let slot = slot_name(&server, identity.as_ref(), earlier.as_ref(), options)?;
    let slot_is_sound = server.slot(&slot).is_some_and(|slot| !slot.lost);
    if server.slot(&slot).is_none() {
        server.require_free_slot()?;
    }
    let earlier_scope = earlier.as_ref().map(|earlier| earlier.scope.clone()).unwrap_or_default();
    let mut warnings = Vec::new();
    let attribution = options.attribution.unwrap_or(earlier.as_ref().is_some_and(|earlier| earlier.attribution));
    let installation =
        Installation { scope: scope(&session, earlier_scope, options, &mut warnings)?, slot, attribution };
    if !slot_is_sound {
        runtime().block_on(Replication::connect(settings, &session))?;
    }
    // A `serve` that is running takes the copies itself.
    let lock = match (!options.dry_run).then(|| dir.lock()).transpose() {
        Err(error) if identity.is_some() && error.problem.code == "data_dir_in_use" => None,
        lock => lock?,
    };

    session.run("begin; set local lock_timeout = '5s'")?;
    install(&session, earlier.is_some(), &installation)?;
    if options.dry_run {
        return report(&session, &server, installation, warnings, None);
    }
    session.commit()?;

    let claimed = if slot_is_sound { Ok(()) } else { create_slot(&session, &server, &installation.slot) }
        .and_then(|()| if identity.is_none() { claim(&session, dir, &installation.slot) } else { Ok(()) });
    if let Err(error) = claimed {
        if earlier.is_none() {
            super::uninstall::remove_objects(&session, (!slot_is_sound).then_some(&installation.slot))?;
        }
        return Err(error);
    }
    if identity.is_some() && !slot_is_sound {
        warnings.push("the slot was missing or invalid and has been made anew; the journal will show a gap".into());
    }

    session.run("select walback.announce()")?;
    let tables = locking::tables(&session)?;
    let leave: Vec<u32> = session.column(
        "select oid from walback.user_tables where walback.listing(oid) is not null and walback.obstacle(oid) is not null",
        &[],
    )?;
    let action = |table: &TableDef| {
        let enrol = (table.is_exposed() && table.obstacle.is_none()).then_some(Action::Enrol);
        if leave.contains(&table.oid) { Some(Action::Withdraw) } else { enrol }
    };
    let locked = locking::each(&session, tables.iter().filter_map(|table| Some((table, action(table)?))).collect())?;
    let unfit = locking::fit_attribution(&session)?;
    warnings.extend((!unfit.is_empty()).then(|| {
        format!("locked, so their attribution is as it was until `walback init` is run again: {}", words::list(unfit))
    }));
    if let (None, Some(claimed)) = (identity, dir.identity()?) {
        // Only from now on does the journal hold every change, so this is the time to promise.
        dir.claim(&Identity { start_time: Server::read(&session)?.now, ..claimed })?;
    }
    if let Some(identity) = dir.identity()?.filter(|_| lock.is_some()) {
        warnings.extend(super::first_copies::take(
            settings,
            &session,
            dir,
            identity,
            &installation.scope,
            options.copy_rate,
        )?);
    }
    report(&session, &server, installation, warnings, Some(&locked))
}

fn slot_name(
    server: &Server,
    identity: Option<&Identity>,
    earlier: Option<&Installation>,
    options: &InitOptions,
) -> Result<String> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    let elsewhere = |name: &str| server.slot(name).is_some() && server.own_slot(name).is_none();
    let installed = earlier.map(|earlier| &earlier.slot).filter(|name| server.own_slot(name).is_some());
    let name = match (identity.map(|identity| &identity.slot).or(installed), &options.slot) {
        (Some(fixed), Some(asked)) if fixed != asked => {
            return Err(Error::usage("another_slot", format!("this database is protected through the slot {fixed}"))
                .hint("leave --slot out, or run `walback uninstall` and start with a new data directory"));
        }
        (Some(name), _) | (None, Some(name)) => name.clone(),
        (None, None) => {
            let plain = server.database.to_lowercase().replace(|c| !allowed(c), "_");
            let name = format!("walback_{plain:.44}");
            if elsewhere(&name) { format!("{name}_{}", server.database_oid) } else { name }
        }
    };
    if name.is_empty() || name.len() > 63 || !name.chars().all(allowed) {
        return Err(Error::usage("bad_slot_name", format!("{name:?} cannot be the name of a slot"))
            .hint("use up to 63 lower-case letters, digits and underscores"));
    }
    let Some(slot) = server.slot(&name) else { return Ok(name) };
    let unfit = |why: String| {
        Err(Error::failed("slot_unfit", format!("the slot {name} cannot be used")).detail(why).hint(
            "if walback protects this database already, use its --data-dir; otherwise name another slot with --slot",
        ))
    };
    match slot.user {
        _ if elsewhere(&name) => unfit("it belongs to another database, or is physical".into()),
        _ if slot.plugin.as_deref() != Some("pgoutput") => unfit("its plugin is not pgoutput".into()),
        Some(process) if identity.is_none() => unfit(format!("process {process} is reading it")),
        _ => Ok(name),
    }
}

fn scope(session: &Session, mut scope: Scope, options: &InitOptions, warnings: &mut Vec<String>) -> Result<Scope> {
    let schemas: Vec<String> = session.column("select nspname::text from pg_namespace", &[])?;
    if !options.schemas.is_empty() {
        scope.schemas.clear();
    }
    for typed in &options.schemas {
        let folded = name::parts(typed).ok().and_then(|parts| Some(parts.first()?.folded()));
        let found = [folded, Some(typed.clone())].into_iter().flatten().find(|name| schemas.contains(name));
        scope.schemas.push(found.ok_or_else(|| {
            Error::usage("unknown_schema", format!("there is no schema {typed}")).hint(words::suggest(
                typed,
                schemas.iter().map(String::as_str),
                "list them with \\dn in psql",
            ))
        })?);
    }
    let tables = session.query(
        "select nspname::text, relname::text from pg_class c join pg_namespace n on n.oid = relnamespace
         where relkind in ('r', 'p') and c.oid >= 16384",
        &[],
    )?;
    amend(&mut scope.excluded, &tables, (&options.exclude, &options.include), "--exclude-table", warnings)?;
    amend(&mut scope.uncopied, &tables, (&options.no_copies, &options.copies), "--no-copies", warnings)?;
    Ok(scope)
}

/// Adds patterns to a stored list and takes others back. `tables` has each table's schema and name.
fn amend(
    patterns: &mut Vec<Pattern>,
    tables: &[Row],
    (add, remove): (&[String], &[String]),
    flag: &str,
    warnings: &mut Vec<String>,
) -> Result<()> {
    for typed in remove {
        let (readings, before) = (Pattern::readings(&name::parts(typed)?), patterns.len());
        patterns.retain(|pattern| typed != "*" && !readings.contains(pattern));
        if patterns.len() == before && typed != "*" {
            warnings.push(format!("{typed} was not left out under that name; write it as it was given to {flag}"));
        }
    }
    for typed in add {
        let parts = name::parts(typed)?;
        let readings = Pattern::readings(&parts);
        let matching =
            readings.iter().find(|pattern| tables.iter().any(|table| pattern.matches(table.get(0), table.get(1))));
        let pattern = matching.or(readings.first().filter(|_| name::has_wildcard(&parts))).ok_or_else(|| {
            let otherwise = "for tables that do not exist yet, use a pattern such as 'cache_*'";
            Error::usage("unknown_table", format!("there is no table {typed}")).hint(words::suggest(
                typed,
                tables.iter().map(|table| table.get(1)),
                otherwise,
            ))
        })?;
        if !patterns.contains(pattern) {
            patterns.push(pattern.clone());
        }
    }
    Ok(())
}

/// A restored dump of the schema alone has none.
pub(super) fn require_secret(session: &Session) -> Result<()> {
    if session.value("select walback.current_secret() is null", &[])? {
        session.run("refresh materialized view walback.secret")?;
    }
    Ok(())
}

fn install(session: &Session, present: bool, installation: &Installation) -> Result<()> {
    if !present {
        session.run(concat!(
            include_str!("../../migrations/001/signing.sql"),
            include_str!("../../migrations/001/tables.sql"),
            include_str!("../../migrations/001/attribution.sql"),
            include_str!("../../migrations/001/objects.sql"),
            include_str!("../../migrations/001/triggers.sql")
        ))?;
    }
    require_secret(session)?;
    let body = format!("select {}::jsonb", name::literal(&serde_json::to_string(installation)?));
    session.run(&format!(
        "select walback.silence(), walback.adopt_identities();
         create or replace function walback.settings() returns jsonb language sql as {};
         {}",
        name::literal(&body),
        include_str!("../../sql/attach.sql")
    ))
}

fn create_slot(session: &Session, server: &Server, name: &str) -> Result<()> {
    if server.slot(name).is_some() {
        session.execute("select pg_drop_replication_slot($1)", &[&name])?;
    }
    session.run(&format!("set lock_timeout = '{SLOT_WAIT_SECONDS}s'"))?;
    let failover = if server.version >= 170_000 { ", failover => true" } else { "" };
    let created =
        session.execute(&format!("select pg_create_logical_replication_slot($1, 'pgoutput'{failover})"), &[&name]);
    session.run("set lock_timeout = 0")?;
    match created {
        Err(error) if error.is_state("55P03") => Err(Error::failed("locked", "the slot cannot be made yet")
            .detail(format!(
                "a new slot must wait for every open transaction that writes; after {SLOT_WAIT_SECONDS} s it still waited for {}",
                locking::blockers(session, None)?
            ))
            .hint("let that transaction end, or end it with pg_terminate_backend, and run `walback init` again")),
        created => created.map(drop),
    }
}

fn claim(session: &Session, dir: &DataDir, slot: &str) -> Result<()> {
    let server = Server::read(session)?;
    // An adopted slot may lie before our publications existed, where it cannot be decoded. Start from now.
    let start_lsn: Lsn = session.value::<String>("select pg_current_wal_lsn()::text", &[])?.parse()?;
    dir.claim(&Identity {
        format: Identity::FORMAT,
        id: hex::encode(rand::random::<[u8; 8]>()),
        system: server.system,
        timeline: server.timeline,
        database_oid: server.database_oid,
        database: server.database,
        slot: slot.to_owned(),
        start_lsn,
        start_time: server.now,
    })
}

/// `locked` is absent for a dry run, which takes no lock.
fn report(
    session: &Session,
    server: &Server,
    Installation { slot, scope, attribution }: Installation,
    mut warnings: Vec<String>,
    locked: Option<&[&TableDef]>,
) -> Result<InitReport> {
    let (mut protected, mut oids, mut excluded, mut unprotected, mut uncopied) =
        (vec![], vec![], vec![], vec![], vec![]);
    for table in locking::tables(session)?.iter().filter(|table| !table.partitioned) {
        if locked.is_some_and(|locked| locked.iter().any(|other| other.oid == table.oid)) {
            let blockers = locking::blockers(session, Some(table.oid))?;
            let reason = format!(
                "it is locked by {blockers}, so it was left as it was; once it is free, a running `serve` protects it, and so does `walback init` again"
            );
            unprotected.push(Unprotected { table: table.qualified(), reason });
        } else if table.is_excluded() {
            excluded.push(table.qualified());
        } else if table.is_exposed() && (locked.is_some() || table.obstacle.is_some()) {
            unprotected.push(table.into());
        } else {
            protected.push(table.qualified());
            oids.push(table.oid);
            uncopied.extend((!scope.wants_copy(table)).then(|| table.qualified()));
        }
    }
    if session.value("select current_setting('max_slot_wal_keep_size') = '-1'", &[])? {
        warnings.push(
            "while `serve` is not running the slot keeps WAL without limit; set max_slot_wal_keep_size to bound it"
                .into(),
        );
    }
    Ok(InitReport {
        outcome: if unprotected.is_empty() { Outcome::Complete } else { Outcome::Partial },
        dry_run: locked.is_none(),
        database: server.database.clone(),
        // From the planner's statistics: the exact size would wait for a locked table.
        protected_bytes: session.value(
            "select coalesce(sum(relpages), 0)::int8 * current_setting('block_size')::int8 from pg_class
             where oid = any($1) or oid in (select reltoastrelid from pg_class where oid = any($1))",
            &[&oids],
        )?,
        other_consumers: session.column(
            "select slot_name::text from pg_replication_slots where database = current_database() and slot_name <> $1",
            &[&slot],
        )?,
        slot,
        protected,
        excluded,
        uncopied,
        unprotected,
        attribution,
        warnings,
    })
}
