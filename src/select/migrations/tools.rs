//! The migration tools, each by the table in which it records what it has applied.

use std::collections::BTreeSet;

use crate::journal::View;
use crate::model::{Oid, TableDef};

/// When a tool commits its row, relative to the migration's work, unless the migration asks otherwise.
#[derive(Clone, Copy, PartialEq)]
pub enum Recording {
    Within,
    /// The same, but if a migration leaves its transaction, its start commits with the row of the one before.
    Shared,
    After,
    /// Before the work, and again after it.
    Around,
}

pub struct Tool {
    pub name: &'static str,
    table: &'static str,
    /// The columns that tell its table from another of that name.
    marks: &'static [&'static str],
    /// The columns that name a migration, the one that tells them apart first.
    naming: &'static [&'static str],
    /// The column that sorts migrations as they were applied, if the name does not.
    pub order: Option<&'static str>,
    /// The column that all the rows of one run have in common.
    pub run: Option<&'static str>,
    pub recording: Recording,
    /// It keeps only the latest version, and so goes down by writing an earlier one.
    pub keeps_latest: bool,
    /// Each migration has a connection of its own.
    pub reconnects: bool,
}

const fn tool(name: &'static str, table: &'static str, naming: &'static [&'static str], recording: Recording) -> Tool {
    Tool { name, table, marks: &[], naming, order: None, run: None, recording, keeps_latest: false, reconnects: false }
}

use Recording::{After, Around, Shared, Within};

const BY_ID: Option<&str> = Some("id");

/// The first that fits a table is its tool.
static TOOLS: [Tool; 23] = [
    Tool { keeps_latest: true, ..tool("Alembic", "alembic_version", &["version_num"], Shared) },
    tool("Atlas", "atlas_schema_revisions", &["version", "description"], Around),
    tool("Diesel", "__diesel_schema_migrations", &["version"], Within),
    Tool { marks: &["app"], order: BY_ID, ..tool("Django", "django_migrations", &["name", "app"], Within) },
    Tool { order: BY_ID, ..tool("Drizzle", "__drizzle_migrations", &["created_at", "name", "hash"], Within) },
    tool("EF Core", "__EFMigrationsHistory", &["MigrationId", "migration_id"], Within),
    Tool {
        order: Some("installed_rank"),
        ..tool("Flyway", "flyway_schema_history", &["script", "version", "description"], After)
    },
    Tool { order: BY_ID, ..tool("goose", "goose_db_version", &["version_id"], Within) },
    Tool { order: BY_ID, run: Some("batch"), ..tool("Knex", "knex_migrations", &["name"], Within) },
    tool("Kysely", "kysely_migration", &["name"], Within),
    Tool {
        marks: &["batch"],
        order: BY_ID,
        run: Some("batch"),
        ..tool("Laravel", "migrations", &["migration"], After)
    },
    Tool {
        marks: &["filename"],
        order: Some("orderexecuted"),
        run: Some("deployment_id"),
        ..tool("Liquibase", "databasechangelog", &["id", "filename"], After)
    },
    Tool { order: BY_ID, ..tool("MikroORM", "mikro_orm_migrations", &["name"], Within) },
    Tool { order: BY_ID, ..tool("node-pg-migrate", "pgmigrations", &["name"], Shared) },
    tool("Prisma", "_prisma_migrations", &["migration_name"], Around),
    tool("Sequelize", "SequelizeMeta", &["name"], After),
    Tool {
        marks: &["change_id", "project", "planner_email"],
        order: Some("committed_at"),
        reconnects: true,
        ..tool("Sqitch", "changes", &["change", "change_id"], After)
    },
    tool("sqlx", "_sqlx_migrations", &["version", "description"], Within),
    Tool { marks: &["timestamp"], order: BY_ID, ..tool("TypeORM", "migrations", &["name", "timestamp"], Within) },
    Tool { marks: &["inserted_at"], ..tool("Ecto", "schema_migrations", &["version"], Within) },
    Tool { marks: &["dirty"], keeps_latest: true, ..tool("golang-migrate", "schema_migrations", &["version"], Around) },
    Tool { marks: &["statements"], ..tool("Supabase", "schema_migrations", &["version", "name"], Within) },
    tool("Rails or dbmate", "schema_migrations", &["version"], Within),
];

/// For a table of `--version-table`.
static OTHER: Tool = tool("another tool", "", &[], After);

/// A tool takes these while it runs, and leaves them as it found them.
const LOCK_TABLES: [&str; 3] = ["databasechangeloglock", "knex_migrations_lock", "kysely_migration_lock"];

pub struct VersionTable {
    pub tool: &'static Tool,
    pub naming: Vec<String>,
}

impl Tool {
    fn fits(&self, table: &TableDef) -> bool {
        let has = |column: &&str| table.column_named(column).is_some();
        // An application may well have a table of that name, and then has more to say in it.
        let is_small = self.table != "migrations" || table.columns.len() <= 3;
        table.name.eq_ignore_ascii_case(self.table)
            && self.marks.iter().all(has)
            && self.naming.iter().any(has)
            && is_small
    }
}

impl VersionTable {
    pub fn of(view: &View, table: &TableDef) -> Option<Self> {
        let mut named = view.version_columns().iter().filter_map(|column| column.find(table));
        if let Some(column) = named.next() {
            return Some(Self { tool: &OTHER, naming: vec![column.name.clone()] });
        }
        let tool = TOOLS.iter().find(|tool| tool.fits(table))?;
        Some(Self { tool, naming: tool.naming.iter().map(|column| (*column).to_owned()).collect() })
    }

    /// The full name of a row's migration first, then the shorter ones that an operator may type.
    pub fn names(&self, value: impl Fn(&str) -> Option<String>) -> Vec<String> {
        let values: Vec<String> = self.naming.iter().filter_map(|column| value(column)).collect();
        names(self.tool.name, values)
    }
}

fn names(tool: &str, mut values: Vec<String>) -> Vec<String> {
    values.retain(|value| !value.is_empty());
    match (tool, &values[..]) {
        ("Django", [name, app]) => {
            let number = name.split('_').next().unwrap_or_default();
            vec![format!("{app}.{name}"), name.clone(), format!("{app}.{number}"), number.to_owned()]
        }
        ("Liquibase", [id, file]) => vec![format!("{file}::{id}"), id.clone(), file.clone()],
        ("Alembic" | "Sqitch", _) | (_, []) => values,
        (_, [name, ..]) => {
            let stem = [".js", ".cjs", ".mjs", ".ts"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name);
            let number = stem.len() - stem.trim_start_matches(|c: char| c.is_ascii_digit() || "_-".contains(c)).len();
            let parts = [stem, stem[..number].trim_end_matches(['_', '-']), &stem[number..]];
            let short = parts.into_iter().filter(|part| !part.is_empty() && part != name).map(str::to_owned);
            values.iter().cloned().chain(short).collect()
        }
    }
}

fn tables_where(view: &View, is_it: impl Fn(&TableDef) -> bool) -> BTreeSet<Oid> {
    view.catalog().all().flatten().filter(|version| is_it(&version.def)).map(|version| version.def.oid).collect()
}

pub fn version_tables(view: &View) -> BTreeSet<Oid> {
    tables_where(view, |table| VersionTable::of(view, table).is_some())
}

pub fn lock_tables(view: &View) -> BTreeSet<Oid> {
    tables_where(view, |table| LOCK_TABLES.contains(&table.name.as_str()))
}

/// The version tables, and what the tools keep beside them.
pub fn is_bookkeeping(view: &View, table: &TableDef) -> bool {
    let is_sqitchs = ["events", "tags", "dependencies", "projects", "releases"].contains(&table.name.as_str())
        && (table.schema == "sqitch" || table.column_named("planner_email").is_some());
    VersionTable::of(view, table).is_some()
        || LOCK_TABLES.contains(&table.name.as_str())
        || ["ar_internal_metadata", "typeorm_metadata"].contains(&table.name.as_str())
        || is_sqitchs
}

pub fn bookkeeping(view: &View) -> BTreeSet<Oid> {
    tables_where(view, |table| is_bookkeeping(view, table))
}

#[test]
fn a_migration_has_the_names_that_people_use() {
    for (tool, values, wanted) in [
        ("Django", "0002_split shop", "shop.0002_split 0002_split shop.0002 0002"),
        ("Knex", "20260301_drop_note.js", "20260301_drop_note.js 20260301_drop_note 20260301 drop_note"),
        ("Laravel", "2026_03_01_000000_tier", "2026_03_01_000000_tier 2026_03_01_000000 tier"),
        ("Alembic", "12ab", "12ab"),
        ("sqlx", "7 tier", "7 tier"),
    ] {
        assert_eq!(names(tool, values.split(' ').map(str::to_owned).collect()).join(" "), wanted);
    }
}
