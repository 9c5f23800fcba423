//! SQL that may call a user's code, written so that it gets no more rights than that user has. `sql/run_as.sql` says how.
//!
//! Such SQL needs the database's own search path too. SQL that can call none keeps the pinned path, since anyone who
//! may create in a schema of the other could put a function there that fits our arguments better.

use serde::Deserialize;

use super::name::literal;

pub const TABLE_CODE: &str = include_str!("../../sql/table_code.sql");
pub const CALL: &str = "pg_temp.walback_as(";
const PINNED_PATH: &str = "set local search_path = pg_catalog, pg_temp";
/// Puts the database's own search path behind `pg_catalog`, until the transaction ends.
pub const USERS_PATH: &str =
    "select set_config('search_path', concat_ws(', ', 'pg_catalog', nullif(reset_val, ''), 'pg_temp'), true)
from pg_settings where name = 'search_path'";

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
    pub role: String,
    /// The temporary tables that the statement uses.
    lent: Vec<String>,
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

impl RunAs {
    /// For tables whose code is known. Each is SQL for its OID.
    pub fn tables(code: CodeAuthor, tables: impl IntoIterator<Item = String>, is_written: bool) -> Self {
        let role = format!("pg_temp.walback_owner(array[{}]::pg_catalog.oid[], {is_written})", list(tables));
        Self { code, role, lent: Vec::new() }
    }

    /// For tables whose code shows only when the statement runs. Each is a quoted name.
    pub fn named_tables(names: &[&str], is_written: bool) -> Self {
        Self::tables(CodeAuthor::Owner, names.iter().map(|name| format!("{}::regclass", literal(name))), is_written)
    }

    /// For SQL that is a role's own code, whatever its tables have. `role` is SQL for its OID.
    pub fn role(role: &str) -> Self {
        Self { code: CodeAuthor::Owner, role: format!("pg_temp.walback_role({role})"), lent: Vec::new() }
    }

    pub fn lending(mut self, temporary: impl IntoIterator<Item = String>) -> Self {
        self.lent.extend(temporary);
        self
    }

    pub fn is_owner(&self) -> bool {
        self.code == CodeAuthor::Owner
    }

    pub fn call(&self, sql: &str, gives_rows: bool, parameters: usize) -> String {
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
            CodeAuthor::Superuser => format!("{USERS_PATH};\n{sql};\n{PINNED_PATH}"),
            CodeAuthor::Nobody | CodeAuthor::Owner => self.statement(sql),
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
}

/// Runs SQL of ours between statements that have the database's own search path.
pub fn with_pinned_path(sql: &str) -> String {
    format!("{PINNED_PATH};\n{sql};\n{USERS_PATH}")
}
