//! Reads lost rows from a backup that the operator has restored.

use tokio_util::sync::CancellationToken;

use crate::error::{Code, Error, Result};
use crate::journal::Identity;
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{Encoding, Image, TableDef, copy_text};
use crate::postgres::{Session, Settings};
use crate::rows::Backup;

/// All its tables are read under one snapshot.
pub struct RestoredBackup(Session, Encoding);

impl RestoredBackup {
    /// The environment's password and client certificate are the source's, and must not go to another host.
    pub fn settings(url: &str) -> Result<Settings> {
        let mut settings = Settings::resolve_with(url, &|_| None)?;
        settings.application = "walback".into();
        Ok(settings)
    }

    pub fn open(url: &str, source: (&Identity, &Session), cancel: &CancellationToken) -> Result<Self> {
        let unusable = |error: Error| {
            Error::usage(Code::BadBackup, "the database of --from-copy cannot be read")
                .detail(error.summary())
                .hint("give its full connection string, with the password; `serve` forgets that when it restarts")
        };
        let session = Session::connect(&Self::settings(url)?).map_err(unusable)?.cancelled_by(cancel);
        // A physical backup has the source's identifier, but not its start time.
        let started = "select pg_postmaster_start_time()::text";
        let database = "select oid from pg_database where datname = current_database()";
        let same_server = session.value::<String>(started, &[])? == source.1.value::<String>(started, &[])?;
        if same_server && session.value::<u32>(database, &[])? == source.0.database_oid {
            return Err(Error::usage(Code::BadBackup, "--from-copy names the source itself")
                .hint("restore a backup into another database, and name that"));
        }
        session.run("begin isolation level repeatable read read only")?;
        Ok(Self(session, source.0.encoding.unwrap_or_default()))
    }
}

impl Backup for RestoredBackup {
    fn has(&self, table: &TableDef) -> Result<bool> {
        let sql = "select attname::text, format_type(atttypid, atttypmod) from pg_attribute join pg_class c on c.oid = attrelid
                   join pg_namespace n on n.oid = relnamespace
                   where (nspname::text, relname::text) = ($1, $2) and relkind = 'r' and attnum > 0 and not attisdropped";
        let found = self.0.query(sql, &[&table.schema, &table.name])?;
        let is_own = |row: &tokio_postgres::Row| {
            table.column_named(row.get(0)).is_some_and(|column| column.type_name == row.get::<_, &str>(1))
        };
        Ok(found.len() == table.columns.len() && found.iter().all(is_own))
    }

    fn read(&self, table: &TableDef, visit: &mut dyn FnMut(Image) -> Result<()>) -> Result<()> {
        let columns: Vec<_> =
            table.columns.iter().filter(|column| !column.generated).map(|column| quote(&column.name)).collect();
        let list = if columns.is_empty() { Sql::new() } else { sql!("({})", columns.iter().joined(", ")) };
        // A query would be planned, and the planner runs some of the owner's code.
        let sql = sql!(
            "copy {}.{} {list} to stdout{}",
            quote(&table.schema),
            quote(&table.name),
            self.1.copy_options(),
            list
        );
        self.0.copy_out(&sql, |line| {
            let unreadable = || {
                Error::failed(Code::BadBackup, format!("a row of {} in the backup cannot be read", table.qualified()))
            };
            visit(copy_text::decode_line(&line, columns.len()).ok_or_else(unreadable)?)
        })
    }
}
