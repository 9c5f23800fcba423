//! Tables that the selected work made as copies of others, and then gave their names. Later writes belong to the name.
//!
//! The two are compared as they were when the name moved. The copy may lack rows, but must have none of its own.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use super::carries::conversion;
use super::copied_tables::ReadTable;
use crate::ddl::WantedSchema;
use crate::error::Result;
use crate::model::{Catalog, EventId, Image, Object, ObjectId, ObjectKind, Oid, TableDef, Triggers, Version, Xid};
use crate::repair::delta::{are_alike, is_rounded};
use crate::repair::{EventClasses, digest};
use crate::rows::conversion::Conversion;
use crate::spill::Store;

/// A column that both tables have.
pub struct SharedColumn {
    /// In the shadow, and the lineage of the original's.
    pub number: i16,
    pub target: ObjectId,
    pub conversion: Option<Rc<Conversion>>,
    /// The copy gave it other values, so later ones may be in another unit.
    pub is_recoded: bool,
    pub has_same_default: bool,
}

pub struct ShadowTable {
    pub shadow: Oid,
    pub original: Oid,
    /// The end of the transaction that moved the name.
    pub since: EventId,
    pub columns: Vec<SharedColumn>,
}

/// Visits the rows of a table and its partitions, with these columns. False if the journal cannot rebuild them.
fn read_tree(
    catalog: &Catalog,
    (top, names): (Oid, &[&String]),
    at: (EventId, Xid),
    read: ReadTable,
    visit: &mut dyn FnMut(Image) -> Result<()>,
) -> Result<bool> {
    let then = catalog.all().filter_map(|versions| versions.iter().rfind(|version| version.since < at.0));
    for leaf in then.filter(|own| own.def.root == top && !own.dropped && !own.def.partitioned) {
        let stored = || leaf.def.columns.iter().filter(|column| !column.generated);
        let places: Option<Vec<usize>> = names.iter().map(|name| stored().position(|own| own.name == **name)).collect();
        let Some(places) = places else { return Ok(false) };
        if !read(leaf.def.oid, at, &mut |image| visit(places.iter().map(|place| image[*place].clone()).collect()))? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Any sequence is as good as another, and a change of type gives a default another cast.
fn default_of<'a>(mut parts: impl Iterator<Item = &'a Object>, column: ObjectId) -> &'a str {
    let text = parts.find(|part| part.parent == Some(column)).map_or("", |part| part.text("expression"));
    if text.starts_with("nextval(") {
        ""
    } else {
        text.split("::").next().unwrap_or_default().trim_matches(['(', ')', '\''])
    }
}

impl ShadowTable {
    pub fn find_all(
        wanted_schema: &WantedSchema,
        classes: &EventClasses,
        read: ReadTable,
        scratch: &Path,
    ) -> Result<Vec<Self>> {
        let catalog = wanted_schema.view.catalog();
        let tables = || {
            wanted_schema
                .changed
                .keys()
                .filter(|id| wanted_schema.any(**id).is_some_and(|own| own.kind == ObjectKind::Table))
        };
        let mut found = Vec::new();
        for shadow in tables().filter(|id| wanted_schema.is_doomed(**id)).filter_map(|id| catalog.now(id.1)) {
            let has_its_name = |id: &&ObjectId| {
                wanted_schema.get(**id).is_some_and(|own| own.link("parents").is_empty() && own.name == shadow.name)
                    && wanted_schema.place(**id).first() == Some(&shadow.schema)
            };
            if let Some(original) = tables().find(has_its_name).filter(|_| shadow.root == shadow.oid) {
                found.extend(Self::find(wanted_schema, classes, (shadow, original.1), read, scratch)?);
            }
        }
        Ok(found)
    }

    fn find(
        wanted_schema: &WantedSchema,
        classes: &EventClasses,
        (live, lineage): (&Arc<TableDef>, Oid),
        read: ReadTable,
        scratch: &Path,
    ) -> Result<Option<Self>> {
        let (view, catalog, objects) = (&wanted_schema.view, wanted_schema.view.catalog(), wanted_schema.objects());
        let gives_name = |[old, new]: &&[Version; 2]| {
            let name = new.def.qualified();
            classes.selected.has(new.since) && name == live.qualified() && name != old.def.qualified()
        };
        let versions = catalog.versions(live.oid);
        let named = versions.array_windows().rfind(gives_name).map(|[_, new]| new);
        let made = versions.first().filter(|first| first.def.qualified() == live.qualified());
        let Some(named) = named.or(made) else { return Ok(None) };
        let Some(since) = view.find(named.xid)?.map(|entry| entry.txn.events.end) else { return Ok(None) };
        let members = wanted_schema.lineages.members(ObjectId::relation(lineage));
        let original = members.iter().rfind(|(_, from)| *from < since).map_or(lineage, |(member, _)| member.1);
        let dropped = catalog.versions(original).iter().find(|own| own.dropped && own.since < since);
        let end = dropped.map_or((since, named.xid), |own| (own.since, own.xid));
        let (Some(old), Some(new)) = (catalog.def_at(original, end.0 - 1), catalog.def_at(live.oid, since - 1)) else {
            return Ok(None);
        };
        let (old_parts, new_id) = (wanted_schema.within(ObjectId::relation(lineage)), ObjectId::relation(live.oid));
        let has_effect = |part: &&&Object| {
            let code = Triggers::default().code(catalog, part, classes.start.saturating_sub(1));
            matches!(part.kind, ObjectKind::Trigger | ObjectKind::Rule)
                && code.is_none_or(|code| !code.only_stamps_time() && !code.is_idle())
        };
        let is_copied =
            |part: &&Object| objects.within(new_id).any(|own| (own.kind, &own.name) == (part.kind, &part.name));
        let is_rewritten = catalog
            .all()
            .flatten()
            .any(|own| own.def.root == live.oid && own.since >= since && !own.rewritten.is_empty());
        if old.root != original || is_rewritten || !old_parts.iter().filter(has_effect).all(is_copied) {
            return Ok(None);
        }

        let stored = old.columns.iter().filter(|column| !column.generated);
        let shared: Vec<_> =
            stored.filter_map(|own| Some((own, new.column_named(&own.name).filter(|twin| !twin.generated)?))).collect();
        let names: Vec<&String> = shared.iter().map(|(own, _)| &own.name).collect();
        let key: Option<Vec<usize>> =
            old.key_names().iter().map(|name| names.iter().position(|own| *own == name)).collect();
        let Some(key) = key.map(|key| if key.is_empty() { (0..names.len()).collect() } else { key }) else {
            return Ok(None);
        };
        let identity = |image: &Image| digest(key.iter().map(|at| &image[*at]));
        let mut rows: Store<Image> = Store::new(scratch);
        let mut remember = |image: Image| {
            let id = rows.allocate();
            rows.save(id, &image)?;
            rows.push(identity(&image), id).map(drop)
        };
        if names.is_empty() || !read_tree(catalog, (original, &names), end, read, &mut remember)? {
            return Ok(None);
        }
        let (mut recoded, mut has_own_rows) = (BTreeSet::new(), false);
        let mut compare = |image: Image| {
            let Some((id, _)) = rows.ends(identity(&image))? else {
                has_own_rows = true;
                return Ok(());
            };
            let had = rows.load(id)?;
            let is_copy = |at: &usize| {
                had[*at].is_none() || are_alike(&had[*at], &image[*at]) || is_rounded(&had[*at], &image[*at])
            };
            recoded.extend((0..image.len()).filter(|at| !is_copy(at)));
            Ok(())
        };
        if !read_tree(catalog, (live.oid, &names), (since, named.xid), read, &mut compare)? || has_own_rows {
            return Ok(None);
        }
        let column = |(at, (own, twin)): (usize, &(&crate::model::ColumnDef, &crate::model::ColumnDef))| {
            let target = wanted_schema.lineages.of(ObjectId::column(original, own.number));
            let new_default =
                default_of(objects.within(new_id).map(|part| &**part), ObjectId::column(live.oid, twin.number));
            SharedColumn {
                number: twin.number,
                target,
                conversion: conversion(twin, own),
                is_recoded: recoded.contains(&at),
                has_same_default: new_default == default_of(old_parts.iter().copied(), target),
            }
        };
        Ok(Some(Self {
            shadow: live.oid,
            original: lineage,
            since,
            columns: shared.iter().enumerate().map(column).collect(),
        }))
    }
}
