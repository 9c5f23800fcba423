//! Turns the flags of `init` into the stored choice of tables.

use tokio_postgres::Row;

use super::InitOptions;
use crate::error::{Error, Result};
use crate::model::name::{self, Pattern};
use crate::model::{Scope, words};
use crate::postgres::Session;

pub fn choose(session: &Session, mut scope: Scope, options: &InitOptions, warnings: &mut Vec<String>) -> Result<Scope> {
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
