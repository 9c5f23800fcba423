//! What a command destroyed without sending a row change, as steps in the lives of rows.
//!
//! DROP COLUMN and a rewrite are an update of every row, and DROP TABLE and TRUNCATE a delete of every row. Just
//! before the first such loss the table's rows are rebuilt and followed, and from there the fold is as it always is.

use std::sync::Arc;

use roaring::RoaringBitmap;

use super::fold::UndoFold;
use super::followed_table::FollowedTable;
use super::row::{Row, RowFate};
use crate::error::{Code, Error, Result};
use crate::model::keywords::except_table;
use crate::model::{EventId, Image, Layout, Note, Oid, Transaction, Value, Xid};
use crate::repair::{EventClass, Policy, RowIdentity, TableShape, UNSEEN, digest, is_stand_in};
use crate::rows::{ColumnChange, ColumnHistory, Step, TableAsOf, TableShapes};
use crate::spill::{HashFile, RowId};

pub struct Loss {
    pub shape: Arc<TableShape>,
    /// The table as it was, and its lineage.
    pub table: Oid,
    pub leaf: Oid,
    pub id: EventId,
    pub xid: Xid,
    pub class: EventClass,
    /// Each column with what it holds afterwards, and whether that is a successor's. `None`: the rows are gone.
    pub cells: Option<Vec<(usize, Value, bool)>>,
}

impl Loss {
    pub fn is_selected(&self) -> bool {
        self.class == EventClass::Selected
    }
}

/// The class of the command that last took the column away.
fn dropped_by(track: &ColumnHistory, at: usize, column: usize) -> EventClass {
    let drop = (1..=at).rev().find(|at| matches!(track.change(*at, column), ColumnChange::Dropped));
    drop.filter(|drop| (*drop..at).all(|at| track.moments[at].holders[column].is_none()))
        .map_or(track.moments[at].class, |drop| track.moments[drop].class)
}

impl TableShapes {
    /// What a note took from the tables that the plan keeps.
    pub fn losses(&self, xid: Xid, id: EventId, note: &Note) -> Vec<Loss> {
        let tables: Vec<Oid> = match note {
            Note::Truncate(table) => vec![*table],
            Note::Schema(change) => change.touched().collect::<std::collections::BTreeSet<_>>().into_iter().collect(),
            _ => Vec::new(),
        };
        tables.into_iter().filter_map(|table| self.loss(table, xid, id, matches!(note, Note::Truncate(_)))).collect()
    }

    pub fn loss(&self, table: Oid, xid: Xid, id: EventId, truncates: bool) -> Option<Loss> {
        let leaf = self.schema_mapping.lineage(table);
        let family = self.family(self.root(table))?;
        let track = family.tracks.get(&leaf)?;
        let shape = family.shape.clone();
        if truncates {
            let holds_rows = track.moments.last().is_some_and(|last| !last.version.def.partitioned);
            return holds_rows.then(|| Loss {
                shape,
                table,
                leaf,
                id,
                xid,
                class: self.schema_mapping.class(xid, id, table),
                cells: None,
            });
        }
        let at = track.moments.iter().position(|moment| moment.version.since == id).filter(|at| *at > 0)?;
        let moment = Some(&track.moments[at]).filter(|moment| !moment.version.def.partitioned)?;
        let mut loss = Loss { shape, table: moment.version.def.oid, leaf, id, xid, class: moment.class, cells: None };
        if moment.version.dropped {
            return (loss.class != EventClass::Kept || leaf != loss.shape.oid).then_some(loss);
        }
        let mut cells = Vec::new();
        for column in 0..loss.shape.columns.len() {
            match track.change(at, column) {
                ColumnChange::Dropped => cells.push((column, self.absent(&loss.shape, column), false)),
                ColumnChange::Retyped(_) if moment.class != EventClass::Kept => cells.push((column, UNSEEN, false)),
                ColumnChange::Returned(value) => {
                    // Whoever made a successor, the values that it starts with stand in for what was dropped.
                    if dropped_by(track, at, column) == EventClass::Selected {
                        loss.class = EventClass::Selected;
                    }
                    let is_empty = value != UNSEEN;
                    cells.push((column, value, is_empty));
                }
                _ => {}
            }
        }
        (!cells.is_empty()).then_some(Loss { cells: Some(cells), ..loss })
    }

    /// The table's rows just before a loss, or why they are not to be had.
    pub fn past(&self, loss: &Loss) -> Result<Result<TableAsOf<'_>, String>> {
        let family = self.family(loss.shape.oid).expect("a loss has a family");
        let track = &family.tracks[&loss.leaf];
        let before = &track.moments[track.moment_at(loss.table, loss.id - 1).expect("the table is of this line")];
        let needed: Vec<i16> =
            (0..loss.shape.columns.len()).filter_map(|column| Some(before.holder(column)?.number)).collect();
        TableAsOf::new(
            &self.view,
            &self.schema_mapping,
            loss.table,
            (loss.id, &|copy| !copy.snapshot.sees(loss.xid)),
            &needed,
        )
    }
}

impl UndoFold {
    /// Had the selection never run, the TRUNCATE or the DROP of a partition would have removed its rows as well.
    fn truncate(&mut self, shapes: &TableShapes, loss: &Loss, txn: &Transaction) -> Result<()> {
        let shape = &loss.shape;
        let catalog = shapes.view.catalog();
        self.duplicates.truncate(shape.oid);
        let Some(followed) = self.tables.get(&shape.oid) else { return Ok(()) };
        let all = catalog.current().all(|def| {
            shapes.root(def.oid) != shape.oid || def.partitioned || txn.truncated().any(|table| table == def.oid)
        });
        for id in followed.rows.clone() {
            let mut row = self.store.load(id)?;
            let row_repair = row.row_repair(Policy::Overwrite);
            if !all
                && row_repair.current.is_some()
                && row_repair.wanted.is_some()
                && shape.routing.iter().any(|column| row_repair.changes(*column))
            {
                return Err(Error::refused(
                    Code::Irreversible,
                    format!("a partition of {} was emptied later", shape.name),
                )
                .detail(format!(
                    "transaction {} truncated or dropped {}, and which damaged rows that would have removed is unknown",
                    loss.xid,
                    catalog.name(loss.table)
                ))
                .hint(format!("leave the table out with {}", except_table(&shape.name))));
            } else if all || row.leaf == loss.leaf {
                self.update(id, Row::finish)?;
                self.tables.get_mut(&shape.oid).expect("found above").rows.remove(id);
            }
        }
        Ok(())
    }

    pub fn note(&mut self, shapes: &TableShapes, txn: &Transaction, at: usize) -> Result<()> {
        let (id, note) = &txn.notes[at];
        if let Note::Truncate(table) = note
            && self.classes.of(txn.xid, *id, None) == EventClass::Kept
        {
            self.truncate_dropped(*table, txn)?;
        }
        for loss in shapes.losses(txn.xid, *id, note) {
            if loss.cells.is_none() && loss.class == EventClass::Kept {
                self.truncate(shapes, &loss, txn)?;
            } else {
                self.lose(shapes, &loss)?;
            }
        }
        Ok(())
    }

    /// CREATE TABLE AS sends its rows before its definition, and the table that it succeeds must be gone by then.
    pub fn make_way(&mut self, shapes: &TableShapes, step: &Step, xid: Xid) -> Result<()> {
        let table = step.leaves[1];
        let defined = shapes.view.catalog().versions(table).first().filter(|first| first.since > step.id);
        match defined
            .filter(|first| !self.lost.contains(&(step.leaf, first.since)))
            .and_then(|first| shapes.loss(table, xid, first.since, false))
        {
            Some(loss) => self.lose(shapes, &loss),
            None => Ok(()),
        }
    }

    fn lose(&mut self, shapes: &TableShapes, loss: &Loss) -> Result<()> {
        let root = loss.shape.oid;
        if !self.lost.insert((loss.leaf, loss.id)) {
            return Ok(());
        }
        let is_new = loss.class == EventClass::Selected && !self.seeded.contains(&loss.leaf);
        let struck = if is_new { self.seed(shapes, loss)? } else { RoaringBitmap::new() };
        let Some(followed) = self.tables.get_mut(&root) else { return Ok(()) };
        followed.emptied |= loss.class == EventClass::Selected && loss.cells.is_none();
        followed.selected = followed.selected.or((loss.class == EventClass::Selected).then_some(loss.id));
        for id in &followed.rows - struck {
            let row = self.row(id)?;
            if row.leaf == loss.leaf && row.fate == RowFate::Live {
                let queued = self.tables[&root].key(&row.image, RowFate::Live);
                self.strike(loss, id, row, Some(queued))?;
            }
        }
        Ok(())
    }

    /// Folds a loss into one live row. `queued` is the key that it is stored under, if it is.
    fn strike(&mut self, loss: &Loss, id: RowId, mut row: Row, queued: Option<u128>) -> Result<()> {
        let mut step = Step::silent(loss, self.tables[&loss.shape.oid].following, row.image.clone());
        let Some(cells) = &loss.cells else {
            self.renumbering.note_old(&loss.shape, &row.image, loss.class);
            self.emptied_rows.entry((loss.id, loss.shape.oid)).or_default().insert(id);
            while let Some(key) = queued
                && self.store.ends(key)?.is_some()
            {
                self.store.pop(key)?;
            }
            row.apply(&step, loss.xid, loss.class, &self.classes, &self.rules);
            return self.land(id, row, None, &step, loss.class);
        };
        let mut after = row.image.clone();
        cells.iter().for_each(|(column, value, _)| after[*column] = value.clone());
        step.after = Some(after);
        row.apply(&step, loss.xid, loss.class, &self.classes, &self.rules);
        for (column, ..) in cells.iter().filter(|(_, _, is_empty)| *is_empty && loss.class == EventClass::Selected) {
            row.yield_to_later(*column);
        }
        self.land(id, row, queued, &step, loss.class)
    }

    /// Follows every row of a table from here on. Returns those into which it has folded the loss already.
    pub fn seed(&mut self, shapes: &TableShapes, loss: &Loss) -> Result<RoaringBitmap> {
        let shape = &loss.shape;
        let root = loss.shape.oid;
        let past = shapes.past(loss)?.map_err(|why| {
            Error::refused(Code::Irreversible, format!("the rows of {} are lost", shape.name)).detail(why)
        })?;
        let layout = Layout::of_stored_columns(past.def);
        let projection = shapes.project(&Arc::new(layout), loss.id - 1, loss.xid).map_err(|why| (*why).clone())?;
        self.tables.entry(root).or_insert_with(|| FollowedTable::new(shape, projection.following));
        self.seeded.insert(loss.leaf);
        self.duplicates.truncate(root);

        // Some are followed already, for what the selection did to them earlier.
        let mut known = HashFile::new(self.scratch.clone(), 4 << 20);
        let earlier = self.tables[&root].rows.clone();
        for id in &earlier {
            let row = self.row(id)?;
            if row.leaf == loss.leaf && row.fate == RowFate::Live {
                let is_exact = projection.following == RowIdentity::Image && !row.image.iter().any(is_stand_in);
                let key = if is_exact { digest(&row.image) } else { self.tables[&root].key(&row.image, RowFate::Live) };
                let count = known.get(key)?;
                known.set(key, count + 1)?;
                self.update(id, |row| row.blur(shape, loss.id, loss.xid))?;
            }
        }
        let scratch = self.scratch.clone();
        let cancel = self.cancel.clone();
        let mut rows = 0;
        let mut struck = RoaringBitmap::new();
        past.rows(&scratch, &cancel, &mut |image| {
            rows += 1;
            let mut step = Step::silent(loss, projection.following, projection.apply(image, &shapes.schema_mapping)?);
            let image = step.before.as_ref().expect("just given");
            let key = self.tables[&root].key(image, RowFate::Live);
            if let count @ 1.. = if earlier.is_empty() { 0 } else { known.get(digest(image))? } {
                return Ok(known.set(digest(image), count - 1)?);
            } else if let count @ 1.. = if earlier.is_empty() { 0 } else { known.get(key)? } {
                known.set(key, count - 1)?;
                let only = self.store.ends(key)?.filter(|(first, last)| first == last && count == 1);
                return only.map_or(Ok(()), |(id, _)| self.update(id, |row| row.learn(image)));
            }
            let mut row = Row::first_seen(&step, EventClass::Kept);
            row.blur(shape, loss.id, loss.xid);
            let id = self.store.allocate();
            // Look-alikes must all be in their queue first.
            if self.tables[&root].following == RowIdentity::Key {
                struck.insert(id);
                return self.strike(loss, id, row, None);
            }
            step.after = step.before.clone();
            self.land(id, row, None, &step, EventClass::Selected)
        })?;
        if past.is_from_backup() {
            self.from_backup.push((shapes.view.catalog().name(loss.table), rows));
        }
        Ok(struck)
    }
}

impl Step {
    /// The loss of a row, or with an `after` image of some of its values.
    pub fn silent(loss: &Loss, following: RowIdentity, before: Image) -> Self {
        Self {
            id: loss.id,
            arrival: None,
            shape: loss.shape.clone(),
            following,
            leaves: [loss.table; 2],
            before: Some(before),
            after: None,
            maybe_moved: false,
            leaf: loss.leaf,
            only_other_columns: false,
            given: Vec::new(),
            live: None,
            class: Some(loss.class),
        }
    }
}
