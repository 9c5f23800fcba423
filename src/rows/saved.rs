//! The tables of `--save-later`: one for each table that the plan drops, or takes columns from.

use std::sync::Arc;

use super::mapping::SchemaMapping;
use crate::model::name::qualified;
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{ColumnDef, ObjectId, ObjectKind, Oid, TableDef};
use crate::repair::{ColumnPlan, TableShape};

const LONGEST_NAME: usize = 63;

#[derive(Clone)]
pub struct SavedTable {
    /// Its id is one that no table of the journal has. Its columns have the names that they have in the source.
    pub shape: Arc<TableShape>,
    /// The live table whose later data it takes, and the columns that tell its rows apart.
    pub source: Oid,
    pub key: Vec<usize>,
}

impl SavedTable {
    pub fn all(mapping: &SchemaMapping, schema: &str) -> Vec<Self> {
        let wanted_schema = &mapping.wanted_schema;
        let catalog = wanted_schema.view.catalog();
        let is_lost = |column: ObjectId| {
            wanted_schema.is_doomed(column)
                && !mapping
                    .replacements
                    .carries
                    .iter()
                    .any(|carry| carry.takes(column) && !matches!(carry.value, super::CarriedValue::Copy(Some(_))))
        };
        let mut sources: Vec<(&Arc<TableDef>, Vec<ColumnDef>)> = Vec::new();
        let doomed = wanted_schema
            .changed
            .keys()
            .filter(|id| wanted_schema.is_doomed(**id))
            .filter_map(|id| wanted_schema.live(*id));
        let tables =
            doomed.filter(|own| matches!(own.kind, ObjectKind::Table | ObjectKind::Column)).map(|own| own.unit.1);
        for table in
            tables.collect::<std::collections::BTreeSet<_>>().into_iter().filter_map(|table| catalog.now(table))
        {
            if Self::source_of(mapping, table.oid) != table.oid {
                continue;
            }
            let id = |column: &ColumnDef| ObjectId::column(table.oid, column.number);
            let is_key =
                |column: &ColumnDef| table.key.as_ref().is_some_and(|key| key.columns.contains(&column.number));
            // Without a key that stays, only the whole row says what a value belongs to.
            let keeps_key = table.key.is_some()
                && !table.columns.iter().any(|own| is_key(own) && (own.generated || wanted_schema.is_doomed(id(own))));
            let stored = table.columns.iter().filter(|own| {
                !own.generated && (!keeps_key || is_key(own) || is_lost(id(own)) || mapping.is_doomed(table.oid))
            });
            sources.push((table, stored.cloned().collect()));
        }
        let table = |(at, (source, columns)): (usize, &(&Arc<TableDef>, Vec<ColumnDef>))| {
            let has_namesake = sources.iter().any(|(other, _)| other.oid != source.oid && other.name == source.name);
            let mut name =
                if has_namesake { format!("{}_{}", source.schema, source.name) } else { source.name.clone() };
            name.truncate(name.floor_char_boundary(LONGEST_NAME));
            Self::new(source, columns, (Oid::MAX - at as Oid, schema, name), catalog.encoding)
        };
        sources.iter().enumerate().map(table).collect()
    }

    fn new(
        source: &TableDef,
        columns: &[ColumnDef],
        (oid, schema, name): (Oid, &str, String),
        encoding: crate::model::Encoding,
    ) -> Self {
        let def = TableDef {
            oid,
            root: oid,
            schema: schema.into(),
            name,
            partitioned: false,
            key: None,
            columns: columns.to_vec(),
            ..source.clone()
        };
        let column_plan = |column: &ColumnDef| ColumnPlan {
            lineage: ObjectId::column(oid, column.number),
            name: column.name.clone(),
            live: false,
            cast: Some(column.built_in_type()),
            stable: true,
            is_delta: false,
            default: None,
        };
        let position = |name: &String| columns.iter().position(|column| column.name == *name);
        let key: Option<Vec<usize>> = source.key_names().iter().map(position).collect();
        let (routing, dropped_constraints, dropped_partitions, untouched_columns) = Default::default();
        let shape = TableShape {
            oid,
            name: qualified(&def.schema, &def.name),
            quoted_name: def.quoted(),
            def: Arc::new(def),
            live: false,
            columns: columns.to_vec(),
            column_plans: columns.iter().map(column_plan).collect(),
            key: Vec::new(),
            routing,
            dropped_constraints,
            dropped_partitions,
            untouched_columns,
            encoding,
        };
        let key = key.filter(|key| !key.is_empty()).unwrap_or_else(|| (0..columns.len()).collect());
        Self { shape: Arc::new(shape), source: source.oid, key }
    }

    /// The table that stands for one that holds rows: the topmost that goes with it, or else its top table.
    pub fn source_of(mapping: &SchemaMapping, table: Oid) -> Oid {
        let catalog = mapping.wanted_schema.view.catalog();
        let parent =
            catalog.versions(table).last().filter(|own| own.def.root != table).and_then(|own| own.def.parents.first());
        match parent.filter(|parent| mapping.is_doomed(**parent) == mapping.is_doomed(table)) {
            Some(parent) => Self::source_of(mapping, *parent),
            None => table,
        }
    }

    /// A type of the user's may go with the undo, and must not be held by what is saved.
    pub fn create_sql(&self) -> Sql {
        let columns =
            self.shape.columns.iter().map(|column| sql!("{} {}", quote(&column.name), column.built_in_type()));
        sql!("create table {} ({})", self.shape.quoted_name, columns.joined(", "))
    }
}
