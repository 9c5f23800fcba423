//! What tells one server and database from another.

use crate::error::Result;
use crate::model::{Encoding, Lsn, Oid};
use crate::postgres::Session;

pub struct Facts {
    pub version: u32,
    pub system: u64,
    pub database_oid: Oid,
    pub database: String,
    pub encoding: Option<Encoding>,
    /// When its server started, which tells that from a copy of it.
    pub started: String,
    /// Of the databases that we may connect to.
    pub cluster_bytes: u64,
    /// A role that can read everything in a copy of it.
    pub superuser: String,
    pub is_standby: bool,
}

impl Facts {
    pub fn read(session: &Session) -> Result<Self> {
        let facts = "select current_setting('server_version_num')::int / 10000, system_identifier, d.oid, d.datname::text,
              getdatabaseencoding()::text, pg_postmaster_start_time()::text,
              (select sum(pg_database_size(oid))::int8 from pg_database where has_database_privilege(oid, 'connect')),
              coalesce((select rolname from pg_roles where rolsuper and rolcanlogin order by oid limit 1), current_user)::text,
              pg_is_in_recovery()
            from pg_control_system(), pg_database d where datname = current_database()";
        let row = session.row(facts, &[])?;
        Ok(Self {
            version: row.get::<_, i32>(0) as u32,
            system: row.get::<_, i64>(1) as u64,
            database_oid: row.get(2),
            database: row.get(3),
            encoding: Encoding::named(row.get(4)),
            started: row.get(5),
            cluster_bytes: row.get::<_, Option<i64>>(6).unwrap_or_default() as u64,
            superuser: row.get(7),
            is_standby: row.get(8),
        })
    }
}

/// The end of the WAL that is on disk, once that has all that had committed, and its timeline.
pub fn end_of_wal(session: &Session) -> Result<(Lsn, u32)> {
    let inserted = session.insert_position()?.to_string();
    // The position for the next record lies behind the header of a page that has not been begun.
    let lags =
        "select $1::text::pg_lsn - pg_current_wal_flush_lsn() > 40 and current_setting('wal_level') <> 'minimal'";
    for _ in 0..20 {
        if !session.value::<bool>(lags, &[&inserted])? {
            break;
        }
        session.pause(std::time::Duration::from_millis(50))?;
    }
    let end =
        "select lsn::text, ('x' || left(pg_walfile_name(lsn), 8))::bit(32)::int8 from pg_current_wal_flush_lsn() lsn";
    let row = session.row(end, &[])?;
    Ok((row.get::<_, &str>(0).parse()?, row.get::<_, i64>(1) as u32))
}
