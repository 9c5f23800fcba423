//! Runs SQL that may call a user's code, with no more rights than that user has. `sql/run_as.sql` says how.
//!
//! Such SQL needs the database's own search path too. SQL that can call none keeps the pinned path, since anyone who
//! may create in a schema of the other could put a function there that fits our arguments better.

use std::collections::BTreeMap;

use serde::Deserialize;
use tokio_postgres::Row;

use super::{Params, Session, USERS_PATH};
use crate::error::{Error, Result};
use crate::model::Oid;
use crate::model::name::{literal, quote};

const TABLE_CODE: &str = include_str!("../../sql/table_code.sql");
const CALL: &str = "pg_temp.walback_as(";
const PINNED_PATH: &str = "set local search_path = pg_catalog, pg_temp";

/// Whose code a statement can run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Code {
    #[default]
    Nobody,
    Superuser,
    Owner,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct TableCode {
    pub reading: Code,
    pub writing: Code,
}

impl TableCode {
    pub fn read(session: &Session, tables: &[Oid]) -> Result<BTreeMap<Oid, Self>> {
        let whose = "case when bool_or(not rolsuper) WHICH then 'owner' when count(*) WHICH > 0 then 'superuser' else 'nobody' end";
        let sql = format!(
            "select coalesce(json_object_agg(walback_table, (select json_build_object('reading', {}, 'writing', {})
               from ({TABLE_CODE}) code join pg_roles on oid = owner)), '{{}}')::text from unnest($1::oid[]) walback_table",
            whose.replace("WHICH", "filter (where is_read)"),
            whose.replace("WHICH", "")
        );
        session.json(&sql, &[&tables])
    }
}

/// Parameters are text, and there can be up to three.
#[derive(Clone, Debug)]
pub struct RunAs {
    code: Code,
    /// SQL for the role.
    role: String,
    /// The temporary tables that the statement uses.
    lent: Vec<String>,
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

impl RunAs {
    /// For tables whose code is known. Each is SQL for its OID.
    pub fn tables(code: Code, tables: impl IntoIterator<Item = String>, is_written: bool) -> Self {
        let role = format!("pg_temp.walback_owner(array[{}]::pg_catalog.oid[], {is_written})", list(tables));
        Self { code, role, lent: Vec::new() }
    }

    /// For tables whose code shows only when the statement runs. Each is a quoted name.
    pub fn named_tables(names: &[&str], is_written: bool) -> Self {
        Self::tables(Code::Owner, names.iter().map(|name| format!("{}::regclass", literal(name))), is_written)
    }

    pub fn reader(session: &Session, table: Oid) -> Result<Self> {
        Ok(Self::tables(TableCode::read(session, &[table])?[&table].reading, [table.to_string()], false))
    }

    /// For SQL that is a role's own code, whatever its tables have. `role` is SQL for its OID.
    pub fn role(role: &str) -> Self {
        Self { code: Code::Owner, role: format!("pg_temp.walback_role({role})"), lent: Vec::new() }
    }

    /// The same, but it looks the role up now, and spares a superuser's SQL the detour.
    pub fn known_role(session: &Session, role: &str) -> Result<Self> {
        let plain =
            format!("select oid from pg_catalog.pg_roles where not rolsuper and oid = ({role})::pg_catalog.oid");
        Ok(match session.column::<Oid>(&plain, &[])?.pop() {
            Some(role) => Self::role(&format!("{role}::pg_catalog.oid")),
            None => Self::tables(Code::Superuser, [], false),
        })
    }

    pub fn owner_of(session: &Session, table: Oid) -> Result<Self> {
        Self::known_role(session, &format!("select relowner from pg_catalog.pg_class where oid = '{table}'"))
    }

    pub fn lending(mut self, temporary: impl IntoIterator<Item = String>) -> Self {
        self.lent.extend(temporary);
        self
    }

    pub fn is_owner(&self) -> bool {
        self.code == Code::Owner
    }

    fn call(&self, sql: &str, gives_rows: bool, parameters: usize) -> String {
        format!(
            "{CALL}{}, array[{}]::text[], pg_catalog.current_setting('search_path'), {gives_rows},\n{}::text, array[{}]::text[])",
            self.role,
            list(self.lent.iter().map(|name| literal(name))),
            literal(sql),
            list((1..=parameters).map(|n| format!("${n}::text")))
        )
    }

    /// One statement, for where the search path is the database's own.
    pub fn statement(&self, sql: &str) -> String {
        if self.is_owner() { format!("select from {}", self.call(sql, false, 0)) } else { sql.to_owned() }
    }

    /// For a script, inside a transaction that has the pinned path. See [`Self::preamble`].
    pub fn script(&self, sql: &str) -> String {
        match self.code {
            Code::Superuser => format!("{USERS_PATH};\n{sql};\n{PINNED_PATH}"),
            Code::Nobody | Code::Owner => self.statement(sql),
        }
    }

    /// A query for the same rows, whose columns have these types. It must run within [`Self::scope`].
    pub fn query(&self, sql: &str, types: &[&str], parameters: usize) -> String {
        if !self.is_owner() {
            return sql.to_owned();
        }
        let columns = list(types.iter().zip(1..).map(|(name, n)| format!("c{n} {name}")));
        format!("select r.* from {} j, pg_catalog.json_to_record(j) r({columns})", self.call(sql, true, parameters))
    }

    /// For people: the SQL that was given.
    pub fn inner(sql: &str) -> String {
        let quoted =
            sql.split_once(CALL).and_then(|(_, call)| call.split_once(",\nE'")?.1.rsplit_once("'::text, array["));
        quoted.map_or(sql.to_owned(), |(given, _)| given.replace("''", "'").replace("\\\\", "\\"))
    }

    pub fn functions() -> String {
        include_str!("../../sql/run_as.sql").replace("(TABLE_CODE)", &format!("({TABLE_CODE})"))
    }

    /// What a session must have run before some SQL that was made here.
    pub fn preamble(sql: &str) -> Option<String> {
        sql.contains(CALL).then(Self::functions)
    }

    /// Runs that, unless the session has.
    pub fn equip(session: &Session, sql: &str) -> Result<()> {
        let is_missing = "select pg_catalog.to_regclass('pg_temp.walback_results') is null";
        if sql.contains(CALL) && session.value(is_missing, &[])? {
            session.run(&Self::functions())?;
        }
        Ok(())
    }

    /// Does all that a read-only transaction would forbid.
    pub fn prepare(&self, session: &Session) -> Result<()> {
        if self.is_owner() { self.execute(session, "select", &[]).map(drop) } else { Ok(()) }
    }

    /// Makes the role the owner of a temporary table or view, which the session must not write afterwards.
    pub fn hand_over(&self, session: &Session, temporary: &str) -> Result<()> {
        if !self.is_owner() {
            return Ok(());
        }
        let name = format!("select ({})::pg_catalog.regrole::text", self.role);
        let role = self.scope(session, || session.value::<Option<String>>(&name, &[]))?;
        role.map_or(Ok(()), |role| session.run(&format!("alter table {temporary} owner to {role}")))
    }

    /// Needs an open transaction.
    pub fn scope<T>(&self, session: &Session, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match self.code {
            Code::Nobody => work(),
            Code::Superuser => session.with_users_path(work),
            Code::Owner => Self::equip(session, CALL).and_then(|()| work()).map_err(explain),
        }
    }

    /// Counts the rows that it wrote.
    pub fn execute(&self, session: &Session, sql: &str, params: Params) -> Result<u64> {
        self.scope(session, || {
            if !self.is_owner() {
                return session.execute(sql, params);
            }
            let count = format!("select j::text::int8 from {} j", self.call(sql, false, params.len()));
            session.value::<i64>(&count, params).map(|rows| rows as u64)
        })
    }

    pub fn each(
        &self,
        session: &Session,
        sql: &str,
        types: &[&str],
        params: Params,
        visit: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        self.scope(session, || session.each(&self.query(sql, types, params.len()), params, visit))
    }

    pub fn rows(&self, session: &Session, sql: &str, types: &[&str], params: Params) -> Result<Vec<Row>> {
        self.scope(session, || session.query(&self.query(sql, types, params.len()), params))
    }

    /// The first column.
    pub fn column<T>(&self, session: &Session, sql: &str, type_name: &str, params: Params) -> Result<Vec<T>>
    where
        T: tokio_postgres::types::FromSqlOwned,
    {
        self.scope(session, || session.column(&self.query(sql, &[type_name], params.len()), params))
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
        "owner_lacks_right",
        format!("a superuser cannot open {table} without running the code of {owner}"),
    )
    .detail("its partition key may call a function with constant arguments")
    .hint(format!(
        "use a role that has only the owner's rights, as --apply-url or in the target's URL: create role {role} login \
             bypassrls in role {}; grant set on parameter session_replication_role to {role};",
        quote(owner)
    )))
}

/// Runs SQL of ours between statements that have the database's own search path.
pub fn with_pinned_path(sql: &str) -> String {
    format!("{PINNED_PATH};\n{sql};\n{USERS_PATH}")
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
        Error::refused("owner_lacks_right", "this cannot be done with only the rights of the table's owner")
            .detail(format!("it can run that role's code, which must get no others: {}", error.problem.detail))
            .hint(remedy);
    refusal.sqlstate = error.sqlstate;
    refusal
}
