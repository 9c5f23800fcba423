//! Works out from the catalog where a row can have left traces: in its own table, and along every foreign key that
//! there has ever been.

use std::collections::BTreeSet;

use crate::inspect::history::NamedRow;
use crate::journal::{Period, Trace};
use crate::model::{Catalog, ObjectId, ObjectKind, Oid, Reference, TableDef, Version};

/// The first trace is of the columns that were named. None has a digest yet.
pub struct Graph {
    pub traces: Vec<Trace>,
    /// Those that are keys.
    pub keys: BTreeSet<usize>,
    /// From the referenced columns of a foreign key to its own.
    pub links: BTreeSet<(usize, usize)>,
}

/// These with their partitions, and with all that have had one of their names, as a table that an undo made again has.
fn family(catalog: &Catalog, mut tables: BTreeSet<Oid>) -> BTreeSet<Oid> {
    loop {
        let own = || tables.iter().flat_map(|table| catalog.versions(*table)).map(|version| &version.def);
        let names: BTreeSet<_> = own().map(|def| (&def.schema, &def.name)).collect();
        let is_related = |def: &&TableDef| tables.contains(&def.root) || names.contains(&(&def.schema, &def.name));
        let related = catalog.all().flatten().map(|version| &*version.def).filter(is_related).map(|def| def.oid);
        let more: BTreeSet<Oid> = related.chain(tables.iter().copied()).collect();
        if more == tables {
            return tables;
        }
        tables = more;
    }
}

fn names_of(catalog: &Catalog, column: ObjectId) -> BTreeSet<String> {
    let columns = catalog.versions(column.1).iter().filter_map(|version| version.def.column(column.2 as i16));
    columns.map(|column| column.name.clone()).collect()
}

/// Since the last command that computed other values for these columns.
fn meant(catalog: &Catalog, tables: &BTreeSet<Oid>, columns: &[BTreeSet<String>]) -> Period {
    let computes = |pair: &&[Version]| {
        let mut altered = pair[1].altered(&pair[0]).filter_map(|old| pair[1].def.column(old.number));
        altered.any(|column| columns.iter().any(|names| names.contains(&column.name)))
    };
    let pairs = tables.iter().flat_map(|table| catalog.versions(*table).windows(2));
    Period { from: pairs.filter(computes).map(|pair| (pair[1].since, pair[1].xid)).max(), until: None }
}

/// The version since which the rows of a table can be told by its latest key, unless that is its first.
pub fn keyed_since(catalog: &Catalog, table: Oid) -> Option<&Version> {
    let versions = catalog.versions(table);
    let key = &versions.last()?.def.key.as_ref()?.columns;
    let respells = |pair: &&[Version]| pair[1].respelled(&pair[0]).any(|old| key.contains(&old.number));
    let rewritten = versions.windows(2).rfind(respells).map_or(0, |pair| pair[1].since);
    let has_key = |own: &Version| own.since >= rewritten && key.iter().all(|number| own.def.column(*number).is_some());
    versions.iter().position(has_key).filter(|at| *at > 0).map(|at| &versions[at])
}

fn references(catalog: &Catalog) -> Vec<Reference> {
    let objects = &catalog.objects;
    let changed: BTreeSet<ObjectId> = objects.changes_from(0).flat_map(|(_, ids)| ids).copied().collect();
    let states = changed.into_iter().flat_map(|id| objects.states(id)).filter_map(|state| state.object.as_ref());
    let keys = states.filter(|object| object.kind == ObjectKind::Constraint);
    keys.filter_map(|key| Reference::of(key, |table| table)).collect()
}

impl Graph {
    fn trace(
        &mut self,
        catalog: &Catalog,
        tables: &BTreeSet<Oid>,
        columns: Vec<BTreeSet<String>>,
        unlinked: Vec<usize>,
    ) -> usize {
        let is_same = |own: &Trace| (&own.tables, &own.columns, &own.unlinked) == (tables, &columns, &unlinked);
        if let Some(at) = self.traces.iter().position(is_same) {
            return at;
        }
        let named = |def: &TableDef| {
            let name = |names: &BTreeSet<String>| {
                let by_latest =
                    def.columns.iter().find(|own| names.contains(&catalog.column_name(def.oid, own.number)));
                by_latest
                    .or_else(|| def.columns.iter().find(|own| names.contains(&own.name)))
                    .map(|own| own.name.clone())
            };
            [Some(def.schema.clone()), Some(def.name.clone())].into_iter().chain(columns.iter().map(name)).collect()
        };
        let defs = tables.iter().flat_map(|table| catalog.versions(*table)).map(|version| &*version.def);
        let names = defs.filter(|def| def.root == def.oid || !tables.contains(&def.root)).filter_map(named).collect();
        let (meant, digests) = (meant(catalog, tables, &columns), Default::default());
        self.traces.push(Trace { tables: tables.clone(), columns, names, unlinked, meant, digests });
        self.traces.len() - 1
    }

    pub fn of(catalog: &Catalog, row: &NamedRow) -> Self {
        let mut graph = Self { traces: Vec::new(), keys: BTreeSet::new(), links: BTreeSet::new() };
        let people = family(catalog, row.tables.clone());
        let all_names = |latest: &String| {
            let columns = catalog.versions(row.top.oid).iter().flat_map(|version| &version.def.columns);
            let own = columns.filter(|own| catalog.column_name(row.top.oid, own.number) == *latest);
            own.map(|own| own.name.clone()).collect()
        };
        graph.trace(catalog, &people, row.names.iter().map(all_names).collect(), Vec::new());
        let named = |columns: &[ObjectId]| columns.iter().map(|column| names_of(catalog, *column)).collect();
        let (references, mut families, mut next) = (references(catalog), vec![people.clone()], 0);
        while let Some(tables) = families.get(next).cloned() {
            next += 1;
            for def in tables.iter().filter_map(|table| Some(&catalog.versions(*table).last()?.def)) {
                if let Some(key) = &def.key {
                    let columns: Vec<_> = key.columns.iter().map(|number| ObjectId::column(def.oid, *number)).collect();
                    // The key of one partition says nothing about the rows of another.
                    let is_shared = def.root == def.oid
                        || catalog.versions(def.root).last().is_some_and(|top| top.def.key.is_some());
                    let own = if is_shared { &tables } else { &[def.oid].into() };
                    let at = graph.trace(catalog, own, named(&columns), Vec::new());
                    graph.keys.insert(at);
                }
            }
            for reference in references.iter().filter(|own| tables.contains(&own.parent)) {
                let children = family(catalog, [reference.child].into());
                let is_nullable = |at: &usize| {
                    let versions = catalog.versions(reference.child).iter().rev();
                    let mut columns = versions.filter_map(|own| own.def.column(reference.columns[*at].2 as i16));
                    columns.next().is_some_and(|column| !column.not_null)
                };
                // Another row of the table that was named is another person.
                let unlinked =
                    (0..reference.columns.len()).filter(|_| people.contains(&reference.child)).filter(is_nullable);
                let to = graph.trace(catalog, &children, named(&reference.columns), unlinked.collect());
                let from = graph.trace(catalog, &tables, named(&reference.referenced), Vec::new());
                graph.links.insert((from, to));
                families.extend((!families.contains(&children)).then_some(children));
            }
        }
        graph
    }
}
