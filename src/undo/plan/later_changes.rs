//! Finds the later change behind an obstacle that the server reported.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::fold::UndoFold;
use super::row::class_of;
use crate::error::Result;
use crate::journal::{View, Window};
use crate::model::{ChangeSet, Oid, Xid};
use crate::repair::{EventClass, ValueChange, digest};
use crate::rows::Item;

#[derive(Clone)]
pub struct LaterChange {
    pub xid: Xid,
    /// The insert or delete, or those cells of the update.
    pub work: ChangeSet,
}

/// What clues share when one look at a step answers them all: table, columns and direction.
type Group = (Oid, Vec<usize>, bool);

/// For each clue, the kept changes that fit it, oldest first.
pub fn find_later_changes(view: &View, fold: &UndoFold, clues: &[&ValueChange]) -> Result<Vec<Vec<LaterChange>>> {
    let shapes = fold.shapes(view);
    let mut wanted: BTreeMap<Group, FxHashMap<u128, Vec<LaterChange>>> = BTreeMap::new();
    let group = |clue: &ValueChange| {
        let shape = shapes.shape(clue.table)?;
        Some((clue.table, clue.columns.iter().map(|name| shape.position(name)).collect::<Option<_>>()?, clue.arrived))
    };
    for clue in clues {
        if let Some(group) = group(clue) {
            wanted.entry(group).or_default().insert(digest(&clue.values), Vec::new());
        }
    }
    for entry in view.entries(Window::from_event(fold.classes.start))?.take_while(|_| !clues.is_empty()) {
        let entry = entry?;
        let xid = entry.txn.xid;
        let relevant = entry
            .txn
            .tables()
            .flat_map(|table| shapes.roots(table))
            .any(|own| wanted.keys().any(|(root, ..)| *root == own));
        for item in shapes.items(&entry).take_while(|_| relevant) {
            let Item::Step(step) = item? else { continue };
            for ((_, columns, arrived), found) in wanted.iter_mut().filter(|((table, ..), _)| *table == step.shape.oid)
            {
                let (image, other) = if *arrived { (&step.after, &step.before) } else { (&step.before, &step.after) };
                let changed: Vec<usize> = step.changed().filter(|column| columns.contains(column)).collect();
                let Some(image) = image.as_ref() else { continue };
                if other.is_some() && changed.is_empty() {
                    continue;
                }
                if let Some(later_changes) = found.get_mut(&digest(columns.iter().map(|column| &image[*column])))
                    && class_of(&step, xid, &fold.classes) == EventClass::Kept
                {
                    let mut work = ChangeSet::default();
                    for id in step.ids() {
                        changed.iter().for_each(|column| work.insert_cell(id, step.shape.columns[*column].number));
                        other.is_none().then(|| work.insert(id));
                    }
                    later_changes.pop_if(|last| last.xid == xid);
                    later_changes.push(LaterChange { xid, work });
                }
            }
        }
    }
    let found = |clue: &&ValueChange| wanted.get(&group(clue)?)?.get(&digest(&clue.values)).cloned();
    Ok(clues.iter().map(|clue| found(clue).unwrap_or_default()).collect())
}
