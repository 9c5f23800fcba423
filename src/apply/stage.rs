//! The repairs as temporary tables: for each table, a stage of wanted values and the list of their live rows.

use std::collections::{BTreeMap, btree_map::Entry};
use std::{io::Write, sync::Arc};

use roaring::RoaringBitmap;

use super::facts::{Facts, Side};
use crate::error::Result;
use crate::model::copy_text::encode_value;
use crate::model::name::quote;
use crate::model::{Catalog, Counts, Oid, Op};
use crate::plan::{Fold, RowId, Shape, Verdict, unknown};
use crate::postgres::Session;

const COPY_BYTES: usize = 4 << 20;

pub struct Table {
    pub shape: Arc<Shape>,
    pub facts: Facts,
    /// The columns that some update changes.
    pub changed: Vec<bool>,
    /// The columns in the stage; `None` until it is created.
    staged: Option<Vec<usize>>,
    pub inserts: RoaringBitmap,
    pub updates: RoaringBitmap,
    pub deletes: RoaringBitmap,
    /// Updates and deletes that are not yet matched to a live row.
    pub unlocated: RoaringBitmap,
    /// The last wave of updates, and how many rows must be deleted and inserted instead.
    pub waves: i32,
    pub reinserts: u64,
    /// The selection truncated it, so its sequence may have gone back any distance.
    pub emptied: bool,
}

#[derive(Default)]
pub struct Stage {
    pub tables: BTreeMap<Oid, Table>,
    /// The rows with a conflict that nothing has settled.
    pub open: RoaringBitmap,
    /// The rows that a policy leaves damaged.
    pub passed_over: RoaringBitmap,
}

/// Where a stage gets its rows from: the fold of an undo, or that of a redo.
pub trait Repairs {
    /// The row's table, and what to do with the row.
    fn verdict(&mut self, id: RowId) -> Result<(Oid, Verdict)>;
    fn table(&mut self, session: &Session, catalog: &Catalog, table: Oid) -> Result<Table>;
}

impl Repairs for Fold {
    fn verdict(&mut self, id: RowId) -> Result<(Oid, Verdict)> {
        self.row(id).map(|mut row| (row.table, row.verdict(self.rules.policy)))
    }

    fn table(&mut self, session: &Session, catalog: &Catalog, table: Oid) -> Result<Table> {
        let shape = self.shape(table);
        Ok(Table::new(shape, Facts::read_verified(session, catalog, shape)?, self.tables[&table].emptied))
    }
}

pub fn ints(ids: &RoaringBitmap) -> Vec<i32> {
    ids.iter().map(|id| id as i32).collect()
}

impl Table {
    pub fn new(shape: &Arc<Shape>, facts: Facts, emptied: bool) -> Self {
        let (staged, inserts, updates, deletes, unlocated, waves, reinserts) = Default::default();
        let (shape, changed) = (shape.clone(), vec![false; shape.columns.len()]);
        Self { shape, facts, changed, staged, inserts, updates, deletes, unlocated, waves, reinserts, emptied }
    }

    /// The columns whose current values are staged too, as `walback_key_N`.
    fn known(&self) -> impl Iterator<Item = usize> {
        let relative = (0..self.changed.len()).filter(|column| self.shape.placements[*column].relative);
        self.shape.key.iter().copied().chain(relative)
    }

    pub fn stage(&self) -> String {
        format!("pg_temp.walback_stage_{}", self.shape.oid)
    }

    pub fn target(&self) -> String {
        format!("pg_temp.walback_target_{}", self.shape.oid)
    }

    /// The table in a FROM clause, under the name that it has when it is written.
    pub fn home(&self) -> String {
        format!("{}{}", if self.shape.def.partitioned { "" } else { "only " }, self.shape.home)
    }

    pub fn rows(&self) -> RoaringBitmap {
        &self.inserts | &self.updates | &self.deletes
    }

    pub fn counts(&self) -> Counts {
        Counts { inserts: self.inserts.len(), updates: self.updates.len(), deletes: self.deletes.len() }
    }

    pub fn staged(&self) -> &[usize] {
        self.staged.as_deref().unwrap_or_default()
    }

    /// Whether some repair gives the side's columns new values.
    pub fn supplies(&self, side: &Side) -> bool {
        !self.inserts.is_empty() || self.alters(side)
    }

    pub fn alters(&self, side: &Side) -> bool {
        self.facts.inputs(&self.shape, side).iter().any(|column| self.changed[*column])
    }

    /// SQL that is true of the staged or target row `alias` if its repair changes one of the columns.
    pub fn touches(&self, alias: &str, columns: &[usize]) -> String {
        let width = self.changed.len();
        let mask: String = (0..width).map(|column| if columns.contains(&column) { '1' } else { '0' }).collect();
        format!("({alias}.walback_changed & B'{mask}') <> B'{}'", "0".repeat(width))
    }

    /// What is written, and what the constraints on that need to see.
    fn needed(&self) -> Vec<usize> {
        let mut needed: Vec<bool> = self.changed.iter().map(|changed| *changed || !self.inserts.is_empty()).collect();
        for constraint in self.facts.in_force().filter(|constraint| self.alters(&constraint.own)) {
            self.facts.inputs(&self.shape, &constraint.own).into_iter().for_each(|column| needed[column] = true);
        }
        (0..needed.len()).filter(|column| needed[*column]).collect()
    }

    pub fn create_sql(&self) -> String {
        let declare = |column: usize, name: String| {
            let facts = self.facts.column(&self.shape.columns[column].name);
            format!(", {name} {}{}", facts.r#type, facts.collate())
        };
        let key = self.known().map(|column| declare(column, format!("walback_key_{column}")));
        let values = self.staged().iter().map(|column| {
            match (quote(&self.shape.columns[*column].name), &self.shape.placements[*column].cast) {
                (name, Some(_)) => format!(", {name} text"),
                (name, None) => declare(*column, name),
            }
        });
        let common = "walback_n int, walback_op \"char\", walback_changed varbit";
        format!(
            "drop table if exists {stage}, {target};
create temp table {stage} ({common}, walback_digest bytea{columns});
create temp table {target} ({common}, walback_rel oid, walback_tid tid, walback_same bool, walback_wave int default 0);",
            stage = self.stage(),
            target = self.target(),
            columns = key.chain(values).collect::<String>(),
        )
    }

    pub fn copy_sql(&self) -> String {
        format!("copy {} from stdin", self.stage())
    }

    /// One line of COPY's text format.
    pub fn encode(&self, id: RowId, op: Op, verdict: &Verdict, out: &mut Vec<u8>) -> Result<()> {
        write!(out, "{id}\t{}\t", &op.name()[..1])?;
        let is_given =
            |column: usize| verdict.target.as_ref().is_none_or(|target| !unknown::is_stand_in(&target[column]));
        out.extend(
            (0..self.changed.len()).map(|column| if verdict.changes(column) && is_given(column) { b'1' } else { b'0' }),
        );
        match &verdict.current {
            Some(current) => write!(out, "\t\\\\x{:032x}", self.shape.digest(current))?,
            None => out.extend(b"\t\\N"),
        }
        let current = self.known().map(|column| (column, &verdict.current));
        for (column, image) in current.chain(self.staged().iter().map(|column| (*column, &verdict.target))) {
            encode_value(image.as_ref().map_or(&None, |image| unknown::or_null(&image[column])), out);
        }
        out.push(b'\n');
        Ok(())
    }
}

impl Stage {
    pub fn rows(&self) -> RoaringBitmap {
        self.tables.values().fold(RoaringBitmap::new(), |all, table| all | table.rows())
    }

    /// The tables that have something to write.
    pub fn active(&self) -> impl Iterator<Item = &Table> {
        self.tables.values().filter(|table| table.counts().total() > 0)
    }

    /// Forgets every row: for a new batch, or because a rollback has left the temporary tables in an unknown state.
    pub fn clear(&mut self) {
        (self.open, self.passed_over) = Default::default();
        for table in self.tables.values_mut() {
            table.changed.fill(false);
            (table.staged, table.inserts, table.updates, table.deletes, table.unlocated) = Default::default();
        }
    }

    /// Forgets every row, but keeps the temporary tables for the next ones.
    pub fn empty(&mut self, session: &Session) -> Result<()> {
        let used: Vec<_> = self.active().flat_map(|table| [table.stage(), table.target()]).collect();
        for table in self.tables.values_mut() {
            table.changed.fill(false);
            (table.inserts, table.updates, table.deletes, table.unlocated) = Default::default();
        }
        if used.is_empty() { Ok(()) } else { session.run(&format!("truncate {}", used.join(", "))) }
    }

    /// Brings the stage in line with what the fold now wants for these rows.
    pub fn put(
        &mut self,
        session: &Session,
        catalog: &Catalog,
        fold: &mut dyn Repairs,
        ids: &RoaringBitmap,
    ) -> Result<()> {
        let mut stale = BTreeMap::new();
        for (oid, table) in &mut self.tables {
            stale.insert(*oid, table.rows() & ids);
            for set in [&mut table.inserts, &mut table.updates, &mut table.deletes, &mut table.unlocated] {
                *set -= ids;
            }
        }
        self.open -= ids;
        self.passed_over -= ids;
        for id in ids {
            self.classify(session, catalog, fold, id)?;
        }

        for (oid, table) in &mut self.tables {
            let (needed, mut load) = (table.needed(), table.rows());
            if table.staged.as_ref().is_some_and(|staged| needed.iter().all(|column| staged.contains(column))) {
                load &= ids;
                for name in [table.stage(), table.target()].iter().filter(|_| !stale[oid].is_empty()) {
                    session.execute(&format!("delete from {name} where walback_n = any($1)"), &[&ints(&stale[oid])])?;
                }
            } else if !load.is_empty() {
                table.staged = Some(needed);
                session.run(&table.create_sql())?;
            }
            table.unlocated |= &load - &table.inserts;
            let mut data = Vec::new();
            for id in &load {
                let (_, verdict) = fold.verdict(id)?;
                table.encode(id, verdict.op().expect("it was just classified"), &verdict, &mut data)?;
                if data.len() >= COPY_BYTES || Some(id) == load.max() {
                    session.copy_in(&table.copy_sql(), std::mem::take(&mut data).into())?;
                }
            }
            if load.len() * 2 > table.counts().total() {
                session.run(&format!("analyze {}", table.stage()))?;
            }
        }
        Ok(())
    }

    fn classify(&mut self, session: &Session, catalog: &Catalog, fold: &mut dyn Repairs, id: RowId) -> Result<()> {
        let (oid, verdict) = fold.verdict(id)?;
        if verdict.open_conflicts().next().is_some() {
            self.open.insert(id);
        } else if verdict.is_passed_over() {
            self.passed_over.insert(id);
        }
        let Some(op) = verdict.op() else { return Ok(()) };
        let table = match self.tables.entry(oid) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(fold.table(session, catalog, oid)?),
        };
        match op {
            Op::Insert => table.inserts.insert(id),
            Op::Delete => table.deletes.insert(id),
            _ => {
                table.changed.iter_mut().enumerate().for_each(|(column, changed)| *changed |= verdict.changes(column));
                table.updates.insert(id)
            }
        };
        Ok(())
    }
}
