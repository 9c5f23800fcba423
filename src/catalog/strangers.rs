//! Finds what went without the journal having known it.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::model::{Catalog, ColumnDef, Dropped, Object, ObjectId, ObjectKind as Kind, Objects, SchemaChange};

/// The server makes these for something else, and drops them with it.
const ALWAYS_DERIVED: [&str; 5] =
    ["default value", "default acl", "composite type", "composite type column", "toast table"];

impl Dropped {
    fn name(&self) -> &str {
        if self.kind == "domain constraint" {
            // Its names are those of its domain.
            return self.identity.rsplit_once(" on ").map_or("", |(name, _)| name.trim_matches('"'));
        }
        self.names.last().map_or("", String::as_str)
    }

    /// Whether the server made it for one of the objects that the journal knows. `beside` are those that go with it,
    /// and the others in their units.
    fn is_derived(&self, known: &Objects, beside: &[&Arc<Object>], tag: &str) -> bool {
        let name = self.name();
        let any = |test: &dyn Fn(&Object) -> bool| beside.iter().any(|object| test(object));
        let is_named = |object: &Object, kind: Kind| object.kind == kind && object.name == name;
        let anywhere = |test: &dyn Fn(&Object) -> bool| any(test) || known.current().any(|object| test(object));
        // What an extension or a type has brought along has no description of its own.
        let has_members = any(&|object| !object.text("members").is_empty());
        match self.kind.as_str() {
            kind if ALWAYS_DERIVED.contains(&kind) => true,
            "type" => !self.is_named_by_command,
            "rule" if name == "_RETURN" => true,
            "trigger" if name.contains("_ConstraintTrigger_") => true,
            "trigger" => anywhere(&|object| is_named(object, Kind::Trigger)),
            "index" if name.contains("_ccnew") || name.contains("_ccold") => true,
            "index" => anywhere(&|object| is_named(object, Kind::Constraint)),
            "table constraint" | "domain constraint" => anywhere(&|object| {
                object.facet("not_null") == Some(name)
                    || is_named(object, Kind::Trigger)
                    || self.is_copy_of(known, object)
            }),
            "operator of access method" | "function of access method" => {
                tag == "ALTER OPERATOR FAMILY"
                    || has_members
                    || any(&|object| object.text("noun").starts_with("operator "))
            }
            _ => has_members,
        }
    }

    /// A foreign key has a copy, under another name, for each partition of the table that it refers to.
    fn is_copy_of(&self, known: &Objects, key: &Object) -> bool {
        let table = |id: ObjectId| known.now(ObjectId::relation(id.1));
        let parent = key.link("references").first().and_then(|column| table(*column));
        parent.is_some_and(|parent| !parent.text("key").is_empty())
            && table(key.unit).is_some_and(|own| self.names.get(1) == Some(&own.name))
    }

    /// The index that it stands for, if REINDEX CONCURRENTLY has just given that another OID.
    fn rebuilt_index(&self, known: &Objects) -> Option<ObjectId> {
        let is_it = |index: &&Arc<Object>| {
            index.kind == Kind::Index
                && index.name == self.name()
                && known.path(index.id, u64::MAX).first() == self.names.first()
        };
        if self.kind == "index" { known.current().find(is_it).map(|index| index.id) } else { None }
    }
}

/// The drop of an object that the journal has no definition of cannot be undone.
pub fn name_unknown_drops(change: &mut SchemaChange, known: &Objects) {
    let dropped = std::mem::take(&mut change.gone_names);
    let described = |dropped: &Dropped| known.now(known.id_at(dropped.id));
    let mut units: Vec<ObjectId> = dropped.iter().filter_map(described).map(|object| object.unit).collect();
    units.sort_unstable();
    units.dedup();
    let beside: Vec<&Arc<Object>> = units.iter().flat_map(|unit| known.within(*unit)).collect();
    let tag = change.command.as_ref().map_or("", |command| &command.tag);
    for stranger in dropped.iter().filter(|dropped| described(dropped).is_none()) {
        if stranger.is_derived(known, &beside, tag) {
            continue;
        }
        match stranger.rebuilt_index(known) {
            Some(index) => change.gone.push(index),
            None => change.unmodelled.push((stranger.id.1, format!("{} {}", stranger.kind, stranger.identity))),
        }
    }
}

/// A command may describe only the columns that it changed. Where the rest of their table is not known, it must be read.
pub fn set_unknown_tables_aside(change: &mut SchemaChange, known: &Objects) {
    let is_unknown = |unit: &ObjectId| known.now(*unit).is_none() || known.unread.contains(unit);
    let unknown: BTreeSet<ObjectId> = change.amended().filter(is_unknown).collect();
    change.objects.retain(|object| !unknown.contains(&object.unit));
    change.units.extend(&unknown);
    change.unread.extend(unknown);
}

/// The server leaves event triggers out of its list of what a command has dropped.
pub fn add_event_triggers_taken_along(change: &mut SchemaChange, known: &Objects) {
    let is_function = |id: &ObjectId| known.now(*id).is_some_and(|object| object.kind == Kind::Function);
    let functions: Vec<ObjectId> = change.gone.iter().copied().filter(is_function).collect();
    let triggers =
        known.current().take_while(|_| !functions.is_empty()).filter(|own| own.text("noun") == "event trigger");
    change.gone.extend(triggers.filter(|own| own.uses.iter().any(|used| functions.contains(used))).map(|own| own.id));
}

/// For a reading that no command explains: the tables that are gone, and those whose values may have been computed anew.
pub fn name_unseen_losses(change: &mut SchemaChange, known: &Catalog) {
    for table in change.units.iter().filter(|unit| !change.unread.contains(unit)) {
        let Some(before) = table.as_relation().and_then(|oid| known.now(oid)) else { continue };

        let Some(now) = change.tables.iter().find(|now| now.oid == before.oid) else {
            change.dropped.push(before.oid);
            continue;
        };
        let table_writer = change.writers.iter().find(|(id, _)| id == table).map_or(0, |(_, writers)| writers.last);
        // A rewrite writes the column's row and then the table's. A command of the journal explains either.
        let is_rewritten = now.columns.iter().any(|column| {
            let writer = column.writer();
            // VACUUM FULL and CLUSTER write the row of a column whose missing value they store.
            let is_stored_now = |old: &ColumnDef| old.missing.is_some() && old.type_name == column.type_name;
            before.column(column.number).is_some_and(|old| old.writer() != writer && !is_stored_now(old))
                && table_writer.wrapping_sub(writer) as i32 >= 0
                && known.objects.commands.values().rev().all(|command| command.xid.0 as u32 != writer)
        });
        if is_rewritten {
            change.rewritten.push(now.oid);
        }
    }
}

/// A reading says nothing of a unit that a command has changed since.
pub fn forget_overtaken(change: &mut SchemaChange, known: &Objects) {
    let Some(snapshot) = change.snapshot.clone() else { return };
    let is_overtaken = |unit: &ObjectId| {
        known.ever_within(*unit).filter_map(|member| known.states(member).last()).any(|last| !snapshot.sees(last.xid))
    };
    let overtaken: Vec<ObjectId> = change.units.extract_if(.., |unit| is_overtaken(unit)).collect();
    change.objects.retain(|object| !overtaken.contains(&object.unit));
    change.tables.retain(|table| !overtaken.contains(&ObjectId::relation(table.oid)));
    change.rows.retain(|(unit, _)| !overtaken.contains(unit));
}
