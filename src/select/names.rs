//! Finds the tables and columns that an operator names.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::error::{Code, Error, Result};
use crate::model::name::{self, Part, Pattern};
use crate::model::{Catalog, Oid, TableDef, words};

/// The tables that ever had a matching name, with their partitions and children.
pub fn resolve_tables(catalog: &Catalog, typed: &str) -> Result<BTreeSet<Oid>> {
    // What is left of a quoted name once the shell has eaten its quotes.
    let whole = [Part { text: typed.to_owned(), quoted: true }];
    let parts = name::parts(typed).or_else(|error| if typed.is_empty() { Err(error) } else { Ok(whole.to_vec()) })?;
    let known = || catalog.all().flatten().map(|version| &version.def);
    let readings = [Pattern::readings(&parts), Pattern::readings(&whole)].concat();
    let matching = |pattern: &Pattern, test: fn(&Pattern, &str, &str) -> bool| -> Vec<&Arc<TableDef>> {
        known().filter(|def| test(pattern, &def.schema, &def.name)).collect()
    };
    let mut exact: Vec<_> = readings.iter().map(|pattern| matching(pattern, Pattern::matches)).collect();
    if !name::has_wildcard(&parts) {
        // Users may be "Users" without the quotes that a shell took, or users as SQL folds it.
        exact = vec![exact.concat()];
    }
    let unquoted = if typed.contains('"') { &[] } else { &readings[..] };
    let loose = unquoted.iter().map(|pattern| matching(pattern, Pattern::matches_in_any_case));
    let Some(found) = exact.into_iter().chain(loose).find(|found| !found.is_empty()) else {
        return Err(Error::usage(Code::UnknownTable, format!("there is no table {typed}")).hint(words::suggest(
            typed,
            known().map(|def| def.name.as_str()),
            "`walback log` shows the tables that changed",
        )));
    };
    let mut tables: BTreeSet<Oid> = found.iter().map(|def| def.oid).collect();
    let names: BTreeSet<String> = found.iter().map(|def| def.qualified()).collect();
    if tables.len() > 1 && names.len() > 1 && !name::has_wildcard(&parts) {
        return Err(Error::usage(Code::AmbiguousTable, format!("several tables are called {typed}"))
            .detail(words::list(names))
            .hint(format!(
                "add the schema, or quotes that the shell keeps, as in '\"Name\"'; or write '*.{typed}' for all schemas"
            )));
    }
    loop {
        let is_child = |parents: &[Oid]| parents.iter().any(|parent| tables.contains(parent));
        let children: Vec<Oid> =
            known().filter(|def| !tables.contains(&def.oid) && is_child(&def.parents)).map(|def| def.oid).collect();
        if children.is_empty() {
            return Ok(tables);
        }
        tables.extend(children);
    }
}

/// Reads `[[schema.]table.]column`. A bare column is looked for in `within`, or else in every table.
pub fn resolve_columns(catalog: &Catalog, typed: &str, within: Option<&BTreeSet<Oid>>) -> Result<BTreeSet<(Oid, i16)>> {
    let mut parts = name::parts(typed)?;
    let column = parts.pop().expect("a name has a part");
    let named = (!parts.is_empty()).then(|| resolve_tables(catalog, &name::typed(&parts))).transpose()?;
    let in_scope = |oid: &Oid| named.as_ref().or(within).is_none_or(|tables| tables.contains(oid));
    let roots: BTreeSet<Oid> = catalog.current().filter(|def| in_scope(&def.oid)).map(|def| def.root).collect();
    let known =
        || roots.iter().filter_map(|root| catalog.now(*root)).flat_map(|def| def.columns.iter().map(|c| (def.oid, c)));
    let name = column.folded();
    let mut spellings = vec![column.folded(), column.text.clone()];
    spellings.extend(name::only_spelling(&column, known().map(|(_, c)| c.name.as_str())).map(str::to_owned));
    for wanted in spellings {
        let found: BTreeSet<_> = known().filter(|(_, c)| c.name == wanted).map(|(root, c)| (root, c.number)).collect();
        if !found.is_empty() {
            return Ok(found);
        }
    }
    // A follower's group or `--delta` outlives the column that it names.
    let past = catalog.all().flatten().filter(|version| {
        named.as_ref().or(within).is_some() && in_scope(&version.def.oid) && version.def.root == version.def.oid
    });
    let dropped: BTreeSet<_> =
        past.filter_map(|version| Some((version.def.oid, version.def.column_named(&name)?.number))).collect();
    if !dropped.is_empty() {
        return Ok(dropped);
    }
    Err(Error::usage(Code::UnknownColumn, format!("there is no column {typed}")).hint(words::suggest(
        typed,
        known().map(|(_, c)| c.name.as_str()),
        "`walback show XID` prints the columns",
    )))
}

/// The items of lists of tables, as they were typed.
pub fn table_names(catalog: &Catalog, lists: &[String]) -> Result<Vec<String>> {
    name::lists(lists, |typed| resolve_tables(catalog, typed).map(|_| typed.to_owned()))
}

pub fn column_names(catalog: &Catalog, lists: &[String]) -> Result<Vec<String>> {
    name::lists(lists, |typed| resolve_columns(catalog, typed, None).map(|_| typed.to_owned()))
}

pub fn names_a_column(predicate: &str, table: &crate::model::TableDef) -> bool {
    let predicate = predicate.to_lowercase();
    let is_named = |name: String| {
        predicate.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name)
            || predicate.contains(&format!("\"{name}\""))
    };
    table.columns.iter().any(|column| is_named(column.name.to_lowercase()))
}
