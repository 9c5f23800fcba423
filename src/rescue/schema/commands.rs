//! Makes up the commands that lead from one description to the next: one for each group of units that belong together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::description::Description;
use crate::model::name::{qualified, shown};
use crate::model::{Command, Object, ObjectId, ObjectKind as Kind, Oid, SchemaChange, Writers, Xid};

/// What a rewrite did to a table's values: each converted column, and whether its values were only cast.
pub type Rewrite = Vec<(i16, bool)>;

fn position(objects: &[Arc<Object>]) -> Option<i128> {
    objects.iter().find_map(|object| object.text.get("position")?.parse().ok())
}

/// A sequence that only `nextval` has moved has not changed.
fn is_set_back(old: &[Arc<Object>], new: &[Arc<Object>]) -> bool {
    let has = |facet: &str, test: fn(&str) -> bool| new.iter().any(|object| object.facet(facet).is_some_and(test));
    let descends = has("increment", |step| step.starts_with('-'));
    let is_back = |(old, new): (i128, i128)| if descends { new > old } else { new < old };
    position(old).zip(position(new)).is_some_and(is_back) && !has("cycle", |_| true)
}

pub fn changed_units(old: &Description, new: &Description) -> BTreeSet<ObjectId> {
    let differs = |unit: &ObjectId| {
        let (before, after) = (old.within(*unit), new.within(*unit));
        let defs = unit.as_relation().and_then(|table| old.tables.get(&table).zip(new.tables.get(&table)));
        before.len() != after.len()
            || before.iter().zip(after).any(|(a, b)| a.id != b.id || !a.agrees_with(b))
            || defs.is_some_and(|(a, b)| !a.same_rows(b) || (&a.key, &a.schema) != (&b.key, &b.schema))
            || is_set_back(before, after)
    };
    old.units.keys().chain(new.units.keys()).copied().filter(differs).collect()
}

fn head(description: &Description, unit: ObjectId) -> Option<&Arc<Object>> {
    description.within(unit).iter().find(|object| object.id == unit)
}

fn name(description: &Description, object: &Object) -> String {
    match object.parent.and_then(|parent| head(description, parent)) {
        Some(schema) if schema.kind == Kind::Schema => qualified(&schema.name, &object.name),
        _ => shown(&object.name),
    }
}

/// Units belong together if one refers to another, or has a name that the other had.
fn groups(old: &Description, new: &Description, changed: &BTreeSet<ObjectId>) -> Vec<BTreeSet<ObjectId>> {
    let members = |unit: ObjectId| old.within(unit).iter().chain(new.within(unit));
    let unit_of: BTreeMap<ObjectId, ObjectId> =
        changed.iter().flat_map(|unit| members(*unit)).map(|object| (object.id, object.unit)).collect();
    let mut neighbours: BTreeMap<ObjectId, Vec<ObjectId>> = BTreeMap::new();
    let mut holders: BTreeMap<(Option<ObjectId>, &str), ObjectId> = BTreeMap::new();
    for object in changed.iter().flat_map(|unit| members(*unit)) {
        let referred = object.uses.iter().chain(object.links.values().flatten()).chain(&object.parent);
        let namesake = *holders.entry((object.parent, &object.name)).or_insert(object.unit);
        for other in referred.filter_map(|id| unit_of.get(id)).copied().chain([namesake]) {
            neighbours.entry(object.unit).or_default().push(other);
            neighbours.entry(other).or_default().push(object.unit);
        }
    }
    let mut found = Vec::new();
    while let Some((first, mut pending)) = neighbours.pop_first() {
        let mut group = BTreeSet::from([first]);
        while let Some(unit) = pending.pop() {
            group.insert(unit);
            pending.extend(neighbours.remove(&unit).unwrap_or_default());
        }
        found.push(group);
    }
    found
}

fn command(tag: String, objects: Vec<String>) -> Option<Command> {
    Some(Command { tag, objects, statement: None, role: String::new(), application: String::new() })
}

/// The part of a note that describes some units, as the work of `xid`.
fn account(new: &Description, units: impl Iterator<Item = ObjectId>, xid: Xid) -> SchemaChange {
    let units: Vec<ObjectId> = units.filter(|unit| new.units.contains_key(unit)).collect();
    let objects: Vec<Arc<Object>> = units.iter().flat_map(|unit| new.within(*unit)).cloned().collect();
    let writers = Writers { last: xid.0 as u32, row_type: None };
    SchemaChange {
        tables: units.iter().filter_map(|unit| new.tables.get(&unit.as_relation()?)).cloned().collect(),
        writers: objects.iter().map(|object| (object.id, writers)).collect(),
        roles: new.roles.clone(),
        time_zone: "UTC".into(),
        sets_owner: true,
        units,
        objects,
        ..SchemaChange::default()
    }
}

pub fn commands(
    old: &Description,
    new: &Description,
    rewrites: &BTreeMap<Oid, Rewrite>,
    xid: Xid,
) -> Vec<SchemaChange> {
    let note = |group: BTreeSet<ObjectId>| {
        // A note on a table must have all the identities that this still has.
        let is_its = |object: &&Arc<Object>| {
            object.kind == Kind::Identity && object.parent.is_some_and(|own| group.contains(&ObjectId::relation(own.1)))
        };
        let identities = new.objects().filter(is_its).map(|object| object.unit).filter(|unit| !group.contains(unit));
        let mut note = account(new, group.iter().copied().chain(identities), xid);
        let remains: BTreeSet<ObjectId> = note.objects.iter().map(|object| object.id).collect();
        note.gone = group.iter().flat_map(|unit| old.within(*unit)).map(|object| object.id).collect();
        note.gone.retain(|id| !remains.contains(id));
        let tables = || group.iter().filter_map(|unit| unit.as_relation());
        note.dropped = tables().filter(|own| old.tables.contains_key(own) && !new.tables.contains_key(own)).collect();
        let hidden = note.dropped.iter().filter(|table| new.files.contains_key(table));
        note.unmodelled = hidden.map(|own| (*own, format!("{} in a system schema", old.tables[own].name))).collect();
        note.rewritten = tables().filter(|table| rewrites.contains_key(table)).collect();
        let conversions =
            note.rewritten.iter().flat_map(|table| rewrites[table].iter().map(|(n, cast)| (*table, *n, *cast)));
        note.conversions = Some(conversions.collect());
        for unit in group.iter().filter(|unit| is_set_back(old.within(**unit), new.within(**unit))) {
            note.positions.extend(position(old.within(*unit)).map(|position| (unit.1, position.to_string())));
            note.restarts = true;
        }

        let heads = group.iter().filter_map(|unit| match (head(old, *unit), head(new, *unit)) {
            (Some(before), None) => Some(("DROP", before.kind, name(old, before))),
            (before, after) => {
                after.map(|own| (if before.is_some() { "ALTER" } else { "CREATE" }, own.kind, name(new, own)))
            }
        });
        let mut heads: Vec<_> = heads.collect();
        heads.sort_by_key(|(verb, kind, _)| (*kind != Kind::Table, *verb != "DROP", *verb));
        let (verb, kind) = heads.first().map_or(("ALTER", Kind::Other), |(verb, kind, _)| (*verb, *kind));
        let named = heads.into_iter().filter(|own| (own.0, own.1) == (verb, kind)).map(|(.., name)| name);
        note.command = command(format!("{verb} {}", kind.noun().to_uppercase()), named.collect());
        note
    };
    groups(old, new, &changed_units(old, new)).into_iter().map(note).collect()
}

/// For the materialized views that have a new file.
pub fn refreshes(old: &Description, new: &Description, xid: Xid) -> Vec<SchemaChange> {
    let renewed = new.files.iter().filter(|(view, file)| old.files.get(view).is_some_and(|old| old != *file));
    let views = renewed.filter_map(|(view, _)| head(new, ObjectId::relation(*view)));
    let note = |view: &Arc<Object>| SchemaChange {
        command: command("REFRESH MATERIALIZED VIEW".into(), vec![name(new, view)]),
        ..account(new, [view.id].into_iter(), xid)
    };
    views.filter(|view| view.kind == Kind::MaterializedView).map(note).collect()
}
