//! Turns what the server says of its catalog into what the journal keeps.
//!
//! Every description passes through [`normalize`], whether it comes from the slot or from a live catalog, so that any
//! two can be compared.

mod aliases;
mod classes;
mod outdated;
mod rows;
mod strangers;

pub use aliases::{as_journaled, twin_name};
pub use classes::{Class, class_of, differs_by_version};
pub use outdated::discard_outdated;
pub use rows::hand_out;

use crate::model::{Catalog, ObjectKind, SchemaChange};

/// `known` is what the journal had before it.
pub fn normalize(change: &mut SchemaChange, known: &Catalog) {
    if change.reconciles {
        strangers::forget_overtaken(change, &known.objects);
    }
    rows::hand_out(change);
    strangers::set_unknown_tables_aside(change, &known.objects);
    strangers::name_unknown_drops(change, &known.objects);
    strangers::add_event_triggers_taken_along(change, &known.objects);
    aliases::apply(change, known);
    for object in &mut change.objects {
        // DROP INDEX CONCURRENTLY makes an index invalid on the way. It is the valid one that an undo brings back.
        if let Some(valid) = known.objects.now(object.id)
            && object.facet("invalid").is_some()
            && valid.facet("invalid").is_none()
            && !object.text("definition").contains(" ON ONLY ")
            && object.kind == ObjectKind::Index
        {
            *object = valid.clone();
        }
    }
    if change.reconciles {
        strangers::name_unseen_losses(change, known);
    }
}

#[cfg(test)]
mod tests;
