//! Finds out whose code a table has, and runs statements with only that role's rights.

use std::collections::BTreeMap;

use serde::Deserialize;
use tokio_postgres::Row;

use super::{Params, Session};
use crate::error::{Code, Error, Result};
use crate::model::Oid;
use crate::model::run_as::{CALL, CodeAuthor, RunAs, TABLE_CODE};
use crate::model::sql::{Sql, quote, sql};

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct TableCode {
    pub reading: CodeAuthor,
    pub writing: CodeAuthor,
}

impl TableCode {
    pub fn read(session: &Session, tables: &[Oid]) -> Result<BTreeMap<Oid, Self>> {
        let whose = sql!(
            "case when bool_or(not rolsuper) WHICH then 'owner' when count(*) WHICH > 0 then 'superuser' else 'nobody' end"
        );
        let sql = sql!(
            "select coalesce(json_object_agg(walback_table, (select json_build_object('reading', {}, 'writing', {})
               from ({TABLE_CODE}) code join pg_roles on oid = owner)), '{{}}')::text from unnest($1::oid[]) walback_table",
            whose.replace("WHICH", "filter (where is_read)"),
            whose.replace("WHICH", ""),
            TABLE_CODE
        );
        session.json(&sql, &[&tables])
    }
}

impl RunAs {
    pub fn reader(session: &Session, table: Oid) -> Result<Self> {
        Ok(Self::tables(TableCode::read(session, &[table])?[&table].reading, [table], false))
    }

    /// The same, but it looks the role up now, and spares a superuser's SQL the detour.
    pub fn known_role(session: &Session, role: &Sql) -> Result<Self> {
        let plain =
            sql!("select oid from pg_catalog.pg_roles where not rolsuper and oid = ({role})::pg_catalog.oid", role);
        Ok(match session.column::<Oid>(&plain, &[])?.pop() {
            Some(role) => Self::role(&sql!("{role}::pg_catalog.oid", role)),
            None => Self::tables(CodeAuthor::Superuser, [0; 0], false),
        })
    }

    pub fn owner_of(session: &Session, table: Oid) -> Result<Self> {
        Self::known_role(session, &sql!("select relowner from pg_catalog.pg_class where oid = '{table}'", table))
    }

    /// Runs that, unless the session has.
    pub fn equip(session: &Session, sql: &str) -> Result<()> {
        let is_missing = "select pg_catalog.to_regclass('pg_temp.walback_results') is null";
        if sql.contains(CALL) && session.value(is_missing, &[])? {
            session.run(Self::functions())?;
        }
        Ok(())
    }

    /// Does all that a read-only transaction would forbid.
    pub fn prepare(&self, session: &Session) -> Result<()> {
        if self.is_owner() { self.execute(session, &"select".into(), &[]).map(drop) } else { Ok(()) }
    }

    /// Makes the role the owner of a temporary table or view, which the session must not write afterwards.
    pub fn hand_over(&self, session: &Session, temporary: &Sql) -> Result<()> {
        if !self.is_owner() {
            return Ok(());
        }
        let name = sql!("select ({})::pg_catalog.regrole::text", self.role);
        let role = self.scope(session, || session.value::<Option<Sql>>(&name, &[]))?;
        role.map_or(Ok(()), |role| session.run(sql!("alter table {temporary} owner to {role}", temporary, role)))
    }

    /// Needs an open transaction.
    pub fn scope<T>(&self, session: &Session, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match self.code {
            CodeAuthor::Nobody => work(),
            CodeAuthor::Superuser => session.with_users_path(work),
            CodeAuthor::Owner => Self::equip(session, CALL).and_then(|()| work()).map_err(explain),
        }
    }

    /// Counts the rows that it wrote.
    pub fn execute(&self, session: &Session, sql: &Sql, params: Params) -> Result<u64> {
        self.scope(session, || {
            if !self.is_owner() {
                return session.execute(sql, params);
            }
            let count = sql!("select j::text::int8 from {} j", self.call(sql, false, params.len()));
            session.value::<i64>(&count, params).map(|rows| rows as u64)
        })
    }

    pub fn each(
        &self,
        session: &Session,
        sql: &Sql,
        types: &[&'static str],
        params: Params,
        visit: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        self.scope(session, || session.each(self.query(sql, types, params.len()), params, visit))
    }

    pub fn rows(&self, session: &Session, sql: &Sql, types: &[&'static str], params: Params) -> Result<Vec<Row>> {
        self.scope(session, || session.query(self.query(sql, types, params.len()), params))
    }

    /// The first column.
    pub fn column<T>(&self, session: &Session, sql: &Sql, type_name: &'static str, params: Params) -> Result<Vec<T>>
    where
        T: tokio_postgres::types::FromSqlOwned,
    {
        self.scope(session, || session.column(self.query(sql, &[type_name], params.len()), params))
    }
}

/// Must come before anything opens the tables, since no choice of role for a statement governs that.
pub fn require_harmless_keys(session: &Session, tables: &[Oid]) -> Result<()> {
    let Some(found) = session.query(include_str!("../../sql/folded_keys.sql"), &[&tables])?.pop() else {
        return Ok(());
    };
    let (table, owner): (&str, &str) = (found.get(0), found.get(1));
    let role = quote(&format!("{owner:.50}_repair"));
    Err(Error::refused(
        Code::OwnerLacksRight,
        format!("a superuser cannot open {table} without running the code of {owner}"),
    )
    .detail("its partition key may call a function with constant arguments")
    .hint(format!(
        "use a role that has only the owner's rights, as --apply-url or in the target's URL: create role {role} login \
             bypassrls in role {}; grant set on parameter session_replication_role to {role};",
        quote(owner)
    )))
}

fn explain(error: Error) -> Error {
    if !error.is_state("42501") {
        return error;
    }
    let remedy = match error.problem.hint.contains("create role") {
        true => &error.problem.hint,
        false => "grant the owner what it lacks, at least for the time of the repair",
    };
    let mut refusal =
        Error::refused(Code::OwnerLacksRight, "this cannot be done with only the rights of the table's owner")
            .detail(format!("it can run that role's code, which must get no others: {}", error.problem.detail))
            .hint(remedy);
    refusal.sqlstate = error.sqlstate;
    refusal
}
