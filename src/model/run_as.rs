//! SQL that may call a user's code, written so that it gets no more rights than that user has. `sql/run_as.sql` says how.
//!
//! Such SQL needs the database's own search path too. SQL that can call none keeps the pinned path, since anyone who
//! may create in a schema of the other could put a function there that fits our arguments better.

use super::sql::{Fragment, Joined, Sql, literal, sql};
use serde::Deserialize;

pub const TABLE_CODE: &str = include_str!("../../sql/table_code.sql");
pub const CALL: &str = "pg_temp.walback_as(";
const PINNED_PATH: &str = "set local search_path = pg_catalog, pg_temp";
/// Puts the database's own search path behind `pg_catalog`, until the transaction ends.
pub const USERS_PATH: &str =
    "select set_config('search_path', concat_ws(', ', 'pg_catalog', nullif(reset_val, ''), 'pg_temp'), true)
from pg_settings where name = 'search_path'";

/// The same for the rest of the session.
pub fn users_path_for_good() -> Sql {
    Sql::from(USERS_PATH).replace("true)", "false)")
}

/// Whose code a statement can run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CodeAuthor {
    #[default]
    Nobody,
    Superuser,
    Owner,
}

/// Parameters are text, and there can be up to three.
#[derive(Clone, Debug)]
pub struct RunAs {
    pub code: CodeAuthor,
    /// SQL for the role.
    pub role: Sql,
    /// The temporary tables that the statement uses.
    lent: Vec<Sql>,
}

impl RunAs {
    /// For tables whose code is known. Each is SQL for its OID.
    pub fn tables(code: CodeAuthor, tables: impl IntoIterator<Item: Fragment>, is_written: bool) -> Self {
        let role =
            sql!("pg_temp.walback_owner(array[{}]::pg_catalog.oid[], {is_written})", tables.joined(", "), is_written);
        Self { code, role, lent: Vec::new() }
    }

    /// For tables whose code shows only when the statement runs. Each is a quoted name.
    pub fn named_tables(names: &[&Sql], is_written: bool) -> Self {
        Self::tables(CodeAuthor::Owner, names.iter().map(|name| sql!("{}::regclass", literal(name))), is_written)
    }

    /// For SQL that is a role's own code, whatever its tables have. `role` is SQL for its OID.
    pub fn role(role: &Sql) -> Self {
        Self { code: CodeAuthor::Owner, role: sql!("pg_temp.walback_role({role})", role), lent: Vec::new() }
    }

    pub fn lending(mut self, temporary: impl IntoIterator<Item = Sql>) -> Self {
        self.lent.extend(temporary);
        self
    }

    pub fn is_owner(&self) -> bool {
        self.code == CodeAuthor::Owner
    }

    pub fn call(&self, sql: &Sql, gives_rows: bool, parameters: usize) -> Sql {
        sql!(
            "{CALL}{}, array[{}]::text[], pg_catalog.current_setting('search_path'), {gives_rows},\n{}::text, array[{}]::text[])",
            self.role,
            self.lent.iter().map(|name| literal(name)).joined(", "),
            literal(sql),
            (1..=parameters).map(|n| sql!("${n}::text", n)).joined(", "),
            CALL,
            gives_rows
        )
    }

    /// One statement, for where the search path is the database's own.
    pub fn statement(&self, sql: &Sql) -> Sql {
        if self.is_owner() { sql!("select from {}", self.call(sql, false, 0)) } else { sql.clone() }
    }

    /// For a script, inside a transaction that has the pinned path. See [`Self::preamble`].
    pub fn script(&self, sql: &Sql) -> Sql {
        match self.code {
            CodeAuthor::Superuser => sql!("{USERS_PATH};\n{sql};\n{PINNED_PATH}", USERS_PATH, sql, PINNED_PATH),
            CodeAuthor::Nobody | CodeAuthor::Owner => self.statement(sql),
        }
    }

    /// A query for the same rows, whose columns have these types. It must run within [`Self::scope`].
    pub fn query(&self, sql: &Sql, types: &[&'static str], parameters: usize) -> Sql {
        if !self.is_owner() {
            return sql.clone();
        }
        let columns = types.iter().zip(1..).map(|(name, n)| sql!("c{n} {name}", n, name)).joined(", ");
        sql!(
            "select r.* from {} j, pg_catalog.json_to_record(j) r({columns})",
            self.call(sql, true, parameters),
            columns
        )
    }

    /// For people: the SQL that was given.
    pub fn inner(sql: &str) -> String {
        let quoted =
            sql.split_once(CALL).and_then(|(_, call)| call.split_once(",\nE'")?.1.rsplit_once("'::text, array["));
        quoted.map_or(sql.to_owned(), |(given, _)| given.replace("''", "'").replace("\\\\", "\\"))
    }

    pub fn functions() -> Sql {
        Sql::from(include_str!("../../sql/run_as.sql")).replace("(TABLE_CODE)", sql!("({TABLE_CODE})", TABLE_CODE))
    }

    /// What a session must have run before some SQL that was made here.
    pub fn preamble(sql: &str) -> Option<Sql> {
        sql.contains(CALL).then(Self::functions)
    }
}

/// Runs SQL of ours between statements that have the database's own search path.
pub fn with_pinned_path(sql: &Sql) -> Sql {
    sql!("{PINNED_PATH};\n{sql};\n{USERS_PATH}", PINNED_PATH, sql, USERS_PATH)
}
