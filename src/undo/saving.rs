//! The schema of `--save-later`, and the statements that make its tables.

use crate::ddl::{Script, Statement};
use crate::error::{Code, Error, Result};
use crate::model::sql::{Sql, quote, sql};
use crate::model::{Catalog, Object, ObjectId, ObjectKind, name};
use crate::rows::{SavedTable, SchemaMapping};

pub fn schema_named<'a>(catalog: &'a Catalog, name: &str) -> Option<&'a Object> {
    catalog.objects.current().map(|own| &**own).find(|own| own.kind == ObjectKind::Schema && own.name == name)
}

/// Adds the statements to the script. Each runs only if its table gets rows.
pub fn plan(mapping: &SchemaMapping, typed: &str, script: &mut Script) -> Result<Vec<SavedTable>> {
    let bad = |why: &str| {
        Error::usage(Code::BadSaveLater, format!("--save-later {typed} cannot be used"))
            .detail(why)
            .hint("name a schema of its own, such as saved; it is made if need be")
    };
    let [part] = &name::parts(typed)?[..] else { return Err(bad("it is not the name of a schema")) };
    let name = part.folded();
    let wanted_schema = &mapping.wanted_schema;
    let mut changed =
        wanted_schema.changed.keys().flat_map(|id| [wanted_schema.live(*id), wanted_schema.get(*id)]).flatten();
    if name.starts_with("pg_") || ["walback", "information_schema"].contains(&name.as_str()) || name.len() > 63 {
        return Err(bad("that name is reserved, or too long"));
    } else if changed.any(|own| own.kind == ObjectKind::Schema && own.name == name) {
        return Err(bad("the undo changes that schema"));
    }
    let opening = match schema_named(wanted_schema.view.catalog(), &name) {
        Some(_) => Sql::new(),
        None => sql!("create schema if not exists {};\n", quote(&name)),
    };
    let saved = SavedTable::all(mapping, &name);
    for table in saved.iter().take_while(|_| !script.is_empty()).collect::<Vec<_>>() {
        let makes_room_in = Some(ObjectId::relation(table.shape.oid));
        script.before.insert(
            0,
            Statement { sql: sql!("{opening}{}", table.create_sql(), opening), makes_room_in, online: Vec::new() },
        );
    }
    Ok(saved)
}

/// Whether the table's name is taken, now or by what comes back.
pub fn is_taken(mapping: &SchemaMapping, table: &SavedTable) -> bool {
    let (wanted_schema, def) = (&mapping.wanted_schema, &table.shape.def);
    let schema = schema_named(wanted_schema.view.catalog(), &def.schema).map(|schema| schema.id);
    let wanted = wanted_schema.changed.keys().filter_map(|id| wanted_schema.get(*id));
    let mut all = wanted_schema.objects().current().map(|own| &**own).chain(wanted);
    schema.is_some() && all.any(|own| own.parent == schema && own.name == def.name && own.kind != ObjectKind::Function)
}

/// The units among a reading of the catalog that are the saved tables and their new schema.
pub fn made_among(catalog: &Catalog, saved: &[SavedTable], reading: &[std::sync::Arc<Object>]) -> Vec<ObjectId> {
    let Some(name) = saved.first().map(|table| &table.shape.def.schema) else { return Vec::new() };
    let new = || reading.iter().filter(|own| catalog.objects.now(own.id).is_none());
    let made = new().find(|own| own.kind == ObjectKind::Schema && own.name == *name).map(|own| own.id);
    let schema = made.or_else(|| Some(schema_named(catalog, name)?.id));
    let is_saved = |own: &Object| own.parent == schema && saved.iter().any(|table| table.shape.def.name == own.name);
    new().filter(|own| own.kind == ObjectKind::Table && is_saved(own)).map(|own| own.id).chain(made).collect()
}
