//! Chooses, makes and waits for the replication slot.

use std::time::{Duration, Instant};

use super::checks::{Installation, Server};
use super::{InitOptions, Plugin, locking};
use crate::error::{Code, Error, Result};
use crate::journal::Identity;
use crate::model::sql::sql;
use crate::postgres::Session;

/// How long a new slot may wait for the transactions that are open.
const SLOT_WAIT_SECONDS: u32 = 10;
const RELEASE_WAIT: Duration = Duration::from_secs(10);

pub fn name(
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
            return Err(Error::usage(
                Code::AnotherSlot,
                format!("this database is protected through the slot {fixed}"),
            )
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
        return Err(Error::usage(Code::BadSlotName, format!("{name:?} cannot be the name of a slot"))
            .hint("use up to 63 lower-case letters, digits and underscores"));
    }
    let Some(slot) = server.slot(&name) else { return Ok(name) };
    let unfit = |why: String| {
        Err(Error::failed(Code::SlotUnfit, format!("the slot {name} cannot be used")).detail(why).hint(
            "if walback protects this database already, use its --data-dir; otherwise name another slot with --slot",
        ))
    };
    match slot.user {
        _ if elsewhere(&name) => unfit("it belongs to another database, or is physical".into()),
        _ if slot.plugin.as_deref().and_then(Plugin::named).is_none() => {
            unfit("its plugin is neither pgoutput nor wal2json".into())
        }
        Some(process) if identity.is_none() => unfit(format!("process {process} is reading it")),
        _ => Ok(name),
    }
}

/// That of the slot if there is one, or else the one that is asked for, or else the one that was used before.
pub fn plugin(server: &Server, name: &str, earlier: Option<&Installation>, asked: Option<Plugin>) -> Result<Plugin> {
    let own = server.slot(name).filter(|slot| !slot.lost).and_then(|slot| Plugin::named(slot.plugin.as_deref()?));
    match own.zip(asked) {
        Some((own, asked)) if own != asked => {
            Err(Error::usage(Code::AnotherPlugin, format!("the slot {name} uses {}", own.name()))
                .hint("leave --plugin out; to change it, stop `serve` and drop the slot first, which makes a gap"))
        }
        _ => Ok(own.or(asked).or(earlier.map(|earlier| earlier.plugin)).unwrap_or_default()),
    }
}

pub fn create(session: &Session, server: &Server, name: &str, plugin: Plugin) -> Result<()> {
    if server.slot(name).is_some() {
        session.execute("select pg_drop_replication_slot($1)", &[&name])?;
    }
    session.run(sql!("set lock_timeout = '{SLOT_WAIT_SECONDS}s'", SLOT_WAIT_SECONDS))?;
    let failover = if server.version >= 170_000 { ", failover => true" } else { "" };
    let created = session.execute(
        sql!("select pg_create_logical_replication_slot($1, $2{failover})", failover),
        &[&name, &plugin.name()],
    );
    session.run("set lock_timeout = 0")?;
    match created {
        Err(error) if error.is_state("55P03") => Err(Error::failed(Code::Locked, "the slot cannot be made yet")
            .detail(format!(
                "a new slot must wait for every open transaction that writes; after {SLOT_WAIT_SECONDS} s it still waited for {}",
                locking::blockers(session, None)?
            ))
            .hint("let that transaction end, or end it with pg_terminate_backend, and run `walback init` again")),
        created => created.map(drop).map_err(|error| plugin.explain(error)),
    }
}

/// The server takes a moment to notice that capture has gone, and whatever runs next expects the slot to be free.
/// False if it stays in use.
pub fn await_release(session: &Session, name: &str) -> Result<bool> {
    let started = Instant::now();
    while Server::read(session)?.slot(name).is_some_and(|slot| slot.user.is_some()) {
        if started.elapsed() > RELEASE_WAIT {
            return Ok(false);
        }
        session.pause(Duration::from_millis(5))?;
    }
    Ok(true)
}
