//! The operator's map, with its names resolved against the journal.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::error::Result;
use crate::model::{Catalog, Oid, name, words};
use crate::repair::{MapFile, TableMap, bad_map};
use crate::select::resolve_tables;

/// The source's columns are given by their numbers.
#[derive(Default)]
pub struct Rule {
    /// The schema, unless it stays the same, and the name.
    pub to: Option<(Option<String>, String)>,
    pub renamed: BTreeMap<i16, String>,
    pub ignored: BTreeSet<i16>,
    pub computed: BTreeMap<String, String>,
    pub function: Option<String>,
}

#[derive(Default)]
pub struct Mapping(BTreeMap<Oid, Arc<Rule>>);

impl Rule {
    fn resolve(catalog: &Catalog, table: Oid, typed: &TableMap) -> Result<Self> {
        let columns = || catalog.versions(table).iter().flat_map(|version| &version.def.columns);
        // A column goes by every name that it has had, and a name stands for every column that has had it.
        let numbers = |name: &String| {
            let spelled = name::parts(name).ok().and_then(|parts| match &parts[..] {
                [part] if part.quoted => Some(part.text.clone()),
                [part] => name::only_spelling(part, columns().map(|c| c.name.as_str())).map(str::to_owned),
                _ => None,
            });
            let is_exact = columns().any(|column| column.name == *name);
            let wanted = match spelled {
                Some(spelled) if !is_exact => spelled,
                _ => name.clone(),
            };
            let found: BTreeSet<i16> = columns().filter(|c| c.name == wanted).map(|column| column.number).collect();
            let unknown = || {
                let hint = words::suggest(name, columns().map(|c| c.name.as_str()), "name a column of the source");
                bad_map(format!("{} has no column {name}", catalog.name(table))).hint(hint)
            };
            Some(found).filter(|found| !found.is_empty()).ok_or_else(unknown)
        };
        let mut rule = Self { computed: typed.compute.clone(), function: typed.function.clone(), ..Self::default() };
        if typed.function.is_some() && *typed != (TableMap { function: typed.function.clone(), ..TableMap::default() })
        {
            return Err(bad_map(format!("{} goes to a function, and so takes no other setting", catalog.name(table))));
        }
        for (from, to) in &typed.rename {
            rule.renamed.extend(numbers(from)?.into_iter().map(|number| (number, to.clone())));
        }
        for ignored in &typed.ignore {
            rule.ignored.extend(numbers(ignored)?);
        }
        rule.to = match typed.to.as_deref().map(name::parts).transpose()?.as_deref() {
            None => None,
            Some([table]) => Some((None, table.folded())),
            Some([schema, table]) => Some((Some(schema.folded()), table.folded())),
            Some(parts) => return Err(bad_map(format!("{} is not the name of a table", name::typed(parts)))),
        };
        Ok(rule)
    }
}

impl Mapping {
    pub fn resolve(catalog: &Catalog, file: &MapFile) -> Result<Self> {
        let mut rules = BTreeMap::new();
        for (typed, table_map) in &file.tables {
            let tables =
                resolve_tables(catalog, typed).map_err(|why| bad_map(&why.problem.title).hint(why.problem.hint))?;
            let is_named = |table: &&Oid| {
                let mut parents = catalog.versions(**table).iter().flat_map(|version| &version.def.parents);
                !parents.any(|parent| tables.contains(parent))
            };
            for table in tables.iter().filter(is_named) {
                let name = catalog.name(*table);
                if catalog.root(*table) != *table {
                    return Err(bad_map(format!("{name} is a partition; map the table that it belongs to")));
                } else if rules.insert(*table, Arc::new(Rule::resolve(catalog, *table, table_map)?)).is_some() {
                    return Err(bad_map(format!("{name} is mapped twice")));
                }
            }
        }
        Ok(Self(rules))
    }

    pub fn of(&self, table: Oid) -> Option<&Rule> {
        self.0.get(&table).map(|rule| &**rule)
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.0.values().map(|rule| &**rule)
    }
}
