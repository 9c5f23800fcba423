//! Under REPEATABLE READ a trigger reads the catalog as it was, while its command works on it as it is.

use std::collections::BTreeSet;

use crate::model::{Catalog, ObjectId, SchemaChange, Xid};

/// Takes the descriptions out of a note whose snapshot missed a change to what it is about. Its units are then read again.
pub fn discard_outdated(change: &mut SchemaChange, own: Xid, known: &Catalog) {
    if !change.old_snapshot {
        return;
    }
    let parts = change.gone.iter().filter_map(|gone| known.objects.now(*gone)).map(|part| part.unit);
    let tables = change.touched().map(ObjectId::relation);
    let mut units: BTreeSet<ObjectId> =
        change.units.iter().chain(&change.unread).copied().chain(parts).chain(tables).collect();
    units.retain(|unit| !change.gone.contains(unit));
    // The command may have recursed to a child that the snapshot lacks.
    let is_below = |parents: &[u32]| parents.iter().any(|parent| units.contains(&ObjectId::relation(*parent)));
    let children = known.current().filter(|def| is_below(&def.parents)).map(|def| ObjectId::relation(def.oid));
    let alters = change.command.as_ref().is_some_and(|command| !command.tag.starts_with("CREATE TABLE"));
    let children: Vec<ObjectId> = children.take_while(|_| alters).collect();
    let is_newer = |unit: &ObjectId| {
        let mut states = known.objects.ever_within(*unit).filter_map(|member| known.objects.states(member).last());
        states.any(|state| !change.saw(state.xid, own))
    };
    if change.unread.is_empty() && !units.iter().chain(&children).any(is_newer) {
        return;
    }
    units.extend(children);
    change.unread = units.into_iter().collect();
    change.units.clone_from(&change.unread);
    (change.objects, change.tables, change.rows, change.writers) = Default::default();
}
