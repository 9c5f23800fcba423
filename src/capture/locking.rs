//! Changes a table's replica identity without making the application queue for long.

use std::time::Duration;

use crate::error::{Kind, Result};
use crate::model::sql::sql;
use crate::model::{Oid, TableDef, words};
use crate::postgres::Session;

/// The application's statements wait behind a waiting ACCESS EXCLUSIVE lock, so each wait is short.
const WAIT: Duration = Duration::from_millis(200);
const ATTEMPTS: u32 = 6;

#[derive(Clone, Copy)]
pub enum Action {
    Enrol,
    /// Enrols one that is excluded only because it has been.
    Readmit,
    Withdraw,
    /// Gives it the attribution trigger or takes that away, as the settings have it.
    Attribute,
}

/// Acts on each table in a transaction of its own, and returns those that stayed locked.
pub fn each<'a>(session: &Session, mut work: Vec<(&'a TableDef, Action)>) -> Result<Vec<&'a TableDef>> {
    for attempt in 0..ATTEMPTS {
        if attempt > 0 && !work.is_empty() {
            session.pause(WAIT)?;
        }
        let mut locked = Vec::new();
        for (table, action) in work {
            if !act(session, table.oid, action)? {
                locked.push((table, action));
            }
        }
        work = locked;
    }
    Ok(work.into_iter().map(|(table, _)| table).collect())
}

/// False if it could not get its locks.
pub fn act(session: &Session, table: Oid, action: Action) -> Result<bool> {
    let action = match action {
        Action::Enrol => "enrol",
        Action::Readmit => "readmit",
        Action::Withdraw => "withdraw",
        Action::Attribute => "attribute",
    };
    let done = session.run(sql!(
        "set local lock_timeout = {}; select walback.act('{action}', {table})",
        WAIT.as_millis(),
        action,
        table
    ));
    match done {
        Err(error) if error.kind == Kind::Contended => Ok(false),
        done => done.map(|()| true),
    }
}

/// Who holds a lock on the table or, without one, who has a writing transaction open.
pub fn blockers(session: &Session, table: Option<Oid>) -> Result<String> {
    let found: Vec<String> = session.column(
        "select distinct case when a.pid is null then 'a prepared transaction' else format('process %s (%s%s, %s since %s)',
                  a.pid, coalesce(a.usename, a.backend_type), ', ' || nullif(a.application_name, ''), a.state,
                  date_trunc('second', a.xact_start)) end
                || coalesce(', which has locked ' || (
                     select string_agg(distinct relation::regclass::text, ', ') from pg_locks h join pg_class c on c.oid = relation
                     where $1::oid is null and h.virtualtransaction = l.virtualtransaction and relkind in ('r', 'p')
                       and mode <> 'AccessShareLock' and a.datname = current_database()), '')
         from pg_locks l left join pg_stat_activity a using (pid)
         where l.granted and l.pid is distinct from pg_backend_pid()
           and case when $1 is null then l.locktype = 'transactionid'
                    else l.relation = $1 and l.database = (select oid from pg_database where datname = current_database()) end",
        &[&table],
    )?;
    Ok(if found.is_empty() { "a transaction that has since ended".into() } else { words::list(found) })
}

/// The tables whose attribution trigger is not as the settings have it.
pub fn unfit_for_attribution(session: &Session) -> Result<Vec<TableDef>> {
    session.json("select walback.describe(array(select oid from walback.user_tables where not walback.fits_attribution(oid)))::text", &[])
}

/// Mends those, and returns the names of the ones that stayed locked.
pub fn fit_attribution(session: &Session) -> Result<Vec<String>> {
    let unfit = unfit_for_attribution(session)?;
    let locked = each(session, unfit.iter().map(|table| (table, Action::Attribute)).collect())?;
    Ok(locked.into_iter().map(TableDef::qualified).collect())
}

pub fn tables(session: &Session) -> Result<Vec<TableDef>> {
    session.json("select walback.describe(array(select oid from walback.user_tables))::text", &[])
}
