//! The repairs as temporary tables: for each table, a stage of wanted values and the list of their live rows.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use roaring::RoaringBitmap;

use super::encoder::Encoder;
use super::metadata::{ReplicaTrigger, Side, TableMetadata};
use crate::error::{Code, Error, Kind, Result};
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{Catalog, Counts, Oid, Op, Rope, Xid};
use crate::postgres::{Copying, Session, runtime};
use crate::repair::{RowRepair, TableShape, unknown};
use crate::spill::RowId;

/// For when a row that was written early turns out to need something else.
pub(super) fn overtaken() -> Error {
    Error::new(Kind::Contended, Code::Locked, "the repair changed while it was being written")
}

/// Rows go to the server so many at a time, or so many bytes of them. Another thread encodes them while the next are worked out.
const CHUNK_ROWS: usize = 8192;
const CHUNK_BYTES: usize = 2 << 20;

/// The most columns that a table can have, and those that a stage has for itself.
const WIDEST: usize = 1600;
const OWN_COLUMNS: usize = 6;

/// Making or dropping a stage takes up to 15 entries of the server's lock table, where using it takes two.
const STAGES_AT_ONCE: usize = 16;

pub struct Table {
    pub shape: Arc<TableShape>,
    pub metadata: TableMetadata,
    pub(super) silenced: Vec<ReplicaTrigger>,
    /// The columns that some update changes.
    pub changed: Vec<bool>,
    /// The columns that get the present time in each row that is written.
    pub touched: Vec<usize>,
    /// For an excluded column, the SQL that gives its value, and the rows that need it. Only the server sees those values.
    pub fills: BTreeMap<usize, (Sql, RoaringBitmap)>,
    /// The columns to which no repair has yet given a NULL, or left it to the server what it gets.
    pub(super) filled: Vec<bool>,
    /// The columns in the stage; `None` until it is created.
    staged: Option<Vec<usize>>,
    /// How many of them are columns of the stage. In the widest tables the rest are the fields of one more.
    unpacked: usize,
    pub inserts: RoaringBitmap,
    pub updates: RoaringBitmap,
    pub deletes: RoaringBitmap,
    /// Updates and deletes that are not yet matched to a live row.
    pub unlocated: RoaringBitmap,
    /// Rows have been located without being listed in its locations, as the table was direct.
    pub(super) unlisted: bool,
    /// The updates that the open transaction has made already.
    pub written: RoaringBitmap,
    /// The rows that were staged when this was set were then as the journal has them. Later writers are from it on.
    pub checked_before: Option<Xid>,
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
    /// Leaves it to the server to find that an insert's unique value is taken. That fails without saying for which row.
    pub skips_unique_check: bool,
    /// While it may end the open transaction and begin another: how many stages it has made.
    made: Option<usize>,
}

/// Where a stage gets its rows from: the fold of an undo, or that of a redo.
pub trait Repairs {
    /// The row's table, and what to do with the row.
    fn row_repair(&mut self, id: RowId) -> Result<(Oid, RowRepair)>;
    fn table(&mut self, session: &Session, catalog: &Catalog, table: Oid) -> Result<Table>;
}

/// SQL that is true of the staged rows with these ids.
pub(super) fn among(ids: &RoaringBitmap) -> Sql {
    sql!("walback_n = any('{{{}}}')", ids.iter().joined(","))
}

pub fn ints(ids: &RoaringBitmap) -> Vec<i32> {
    ids.iter().map(|id| id as i32).collect()
}

impl Table {
    pub fn new(shape: &Arc<TableShape>, metadata: TableMetadata, emptied: bool) -> Self {
        let (staged, inserts, updates, deletes, unlocated, waves, reinserts) = Default::default();
        let (unlisted, written, checked_before) = Default::default();
        let (shape, changed) = (shape.clone(), vec![false; shape.columns.len()]);
        Self {
            filled: vec![true; changed.len()],
            unpacked: 0,
            touched: Vec::new(),
            fills: BTreeMap::new(),
            silenced: Vec::new(),
            shape,
            metadata,
            changed,
            staged,
            inserts,
            updates,
            deletes,
            unlocated,
            unlisted,
            written,
            checked_before,
            waves,
            reinserts,
            emptied,
        }
    }

    /// The columns whose current values are staged too, as `walback_key_N`.
    fn known(&self) -> impl Iterator<Item = usize> {
        let deltas = (0..self.changed.len()).filter(|column| self.shape.column_plans[*column].is_delta);
        self.shape.key.iter().copied().chain(deltas)
    }

    pub fn stage(&self) -> Sql {
        sql!("pg_temp.walback_stage_{}", self.shape.oid)
    }

    /// The stage for a FROM clause, with every staged value as a column. A query can have a few more than a table.
    pub fn staged_rows(&self) -> Sql {
        match self.unpacked < self.staged().len() {
            true => sql!("(select *, (walback_rest).* from {})", self.stage()),
            false => self.stage(),
        }
    }

    pub fn locations(&self) -> Sql {
        sql!("pg_temp.walback_locations_{}", self.shape.oid)
    }

    pub(super) fn text_stage(&self) -> Sql {
        sql!("pg_temp.walback_text_{}", self.shape.oid)
    }

    /// Reading a value's text can run the checks of a domain inside it, and COPY runs only with the session's rights.
    fn is_copied_as_text(&self) -> bool {
        self.reader().is_owner() && self.metadata.columns.iter().any(|column| column.base_type >= 16384)
    }

    /// The table in a FROM clause, under the name that it has when it is written.
    pub fn relation(&self) -> Sql {
        sql!("{}{}", if self.shape.def.partitioned { "" } else { "only " }, self.shape.quoted_name)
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
        self.metadata.inputs(&self.shape, side).iter().any(|column| self.changed[*column])
    }

    /// SQL that is true of the staged or located row `alias` if its repair changes one of the columns.
    pub fn touches(&self, alias: &'static str, columns: &[usize]) -> Sql {
        let width = self.changed.len();
        let mask: Sql = (0..width).map(|column| if columns.contains(&column) { "1" } else { "0" }).collect();
        sql!("({alias}.walback_changed & B'{mask}') <> B'{}'", std::iter::repeat_n("0", width).joined(""), alias, mask)
    }

    /// What is written, and what the constraints on that need to see.
    fn needed(&self) -> Vec<usize> {
        let mut needed: Vec<bool> = self.changed.iter().map(|changed| *changed || !self.inserts.is_empty()).collect();
        for constraint in self.metadata.in_force().filter(|constraint| self.alters(&constraint.own)) {
            self.metadata.inputs(&self.shape, &constraint.own).into_iter().for_each(|column| needed[column] = true);
        }
        (0..needed.len()).filter(|column| needed[*column]).collect()
    }

    pub fn create_sql(&self) -> Sql {
        let declare = |column: usize, name: Sql| {
            let metadata = self.metadata.column(&self.shape.columns[column].name);
            sql!(", {name} {}{}", metadata.r#type, metadata.collate(), name)
        };
        let key = self.known().map(|column| declare(column, sql!("walback_key_{column}", column)));
        let declared = self.staged().iter().map(|column| {
            match (quote(&self.shape.columns[*column].name), &self.shape.column_plans[*column].cast) {
                (name, Some(_)) => sql!(", {name} text", name),
                (name, None) => declare(*column, name),
            }
        });
        let mut values: Vec<Sql> = declared.collect();
        let rest = sql!("{}_rest", self.stage());
        let packed: Sql = values.split_off(self.unpacked).into_iter().collect();
        let mut rest_type = Sql::new();
        if !packed.is_empty() {
            rest_type = sql!(
                "\ndrop table if exists {rest}; create temp table {rest} ({});",
                packed.replace_first(", ", ""),
                rest
            );
            values.push(sql!(", walback_rest {rest}", rest));
        }
        // With a bound on its length, the list of locations gets no TOAST table, which would take two more locks.
        let common = sql!("walback_n int, walback_op \"char\", walback_changed varbit({})", self.changed.len().max(1));
        let texts: Vec<_> =
            (0..OWN_COLUMNS + self.known().count() + values.len()).map(|at| sql!("c{at} text", at)).collect();
        let text_stage = match self.is_copied_as_text() {
            true => {
                sql!("\ndrop table if exists {0}; create temp table {0} ({1});", self.text_stage(), texts.joined(", "))
            }
            false => Sql::new(),
        };
        sql!(
            "drop table if exists {stage}, {locations};{text_stage}{rest_type}
create temp table {stage} ({common}, walback_digest bytea, walback_xid xid, walback_checked bool{columns});
create temp table {locations} ({common}, walback_rel oid, walback_tid tid, walback_same bool, walback_wave int default 0);",
            stage = self.stage(),
            locations = self.locations(),
            columns = key.chain(values).collect::<Sql>(),
            text_stage, rest_type,
            common
        )
    }

    fn create(&mut self, session: &Session, made: &mut Option<usize>) -> Result<()> {
        if let Some(count) = made {
            *count += 1;
            if count.is_multiple_of(STAGES_AT_ONCE) {
                session.drop_temporary_tables_singly();
                session.run("commit; begin")?;
            }
        }
        let needed = self.needed();
        let room = WIDEST - OWN_COLUMNS - self.known().count();
        self.unpacked = if needed.len() <= room { needed.len() } else { room - 1 };
        self.staged = Some(needed);
        self.unlisted = false;
        self.checked_before = None;
        session.run(self.create_sql())
    }

    fn classify(&mut self, id: RowId, op: Op, row_repair: &RowRepair) {
        for (column, value) in row_repair.wanted.iter().flatten().enumerate() {
            self.filled[column] &= unknown::or_null(value).is_some() || !row_repair.changes(column);
        }
        for (column, (_, rows)) in &mut self.fills {
            let is_filled = row_repair.wanted.as_ref().is_some_and(|wanted| wanted[*column] == unknown::FILLED);
            _ = if is_filled { rows.insert(id) } else { rows.remove(id) };
        }
        match op {
            Op::Insert => self.inserts.insert(id),
            Op::Delete => self.deletes.insert(id),
            _ => {
                self.changed
                    .iter_mut()
                    .enumerate()
                    .for_each(|(column, changed)| *changed = *changed || row_repair.changes(column));
                self.updates.insert(id)
            }
        };
    }

    pub fn copy_sql(&self) -> Sql {
        let stage = if self.is_copied_as_text() { self.text_stage() } else { self.stage() };
        sql!("copy {stage} from stdin{}", self.shape.encoding.copy_options(), stage)
    }

    /// What must follow that, as [`Self::reader`].
    pub(super) fn after_copy_sql(&self) -> Option<Sql> {
        self.is_copied_as_text().then(|| {
            sql!(
                "with taken as (delete from {} t returning t::text)
insert into {stage} select (s).* from (select t::{stage} from taken offset 0) typed(s)",
                self.text_stage(),
                stage = self.stage()
            )
        })
    }

    pub fn encoder(&self) -> Encoder {
        let (unpacked, packed) = self.staged().split_at(self.unpacked.min(self.staged().len()));
        Encoder {
            shape: self.shape.clone(),
            known: self.known().collect(),
            unpacked: unpacked.to_vec(),
            packed: packed.to_vec(),
            is_first: self.checked_before.is_none(),
        }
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
            (table.unlisted, table.checked_before) = Default::default();
        }
    }

    /// For after a rollback.
    pub fn roll_back(&mut self) {
        self.clear();
        self.tables.values_mut().for_each(|table| table.written.clear());
    }

    /// Forgets every row, but keeps the temporary tables for the next ones.
    pub fn empty(&mut self, session: &Session) -> Result<()> {
        let used: Vec<_> = self.active().flat_map(|table| [table.stage(), table.locations()]).collect();
        for table in self.tables.values_mut() {
            table.changed.fill(false);
            (table.inserts, table.updates, table.deletes, table.unlocated) = Default::default();
            (table.unlisted, table.written) = Default::default();
        }
        if used.is_empty() { Ok(()) } else { session.run(sql!("truncate {}", used.joined(", "))) }
    }

    /// Lets [`Self::put`] commit as it goes, so that many stages do not fill the server's lock table.
    pub fn allow_commits(&mut self) {
        self.made = Some(0);
    }

    /// Ends that, and tells whether it has committed.
    pub fn has_committed(&mut self) -> bool {
        self.made.take().is_some_and(|made| made >= STAGES_AT_ONCE)
    }

    /// Brings the stage in line with what the fold now wants for these rows.
    pub fn put(
        &mut self,
        session: &Session,
        catalog: &Catalog,
        fold: &mut dyn Repairs,
        ids: &RoaringBitmap,
    ) -> Result<()> {
        for table in self.tables.values_mut() {
            if !table.written.is_empty() && (table.staged.is_none() || !table.written.is_disjoint(ids)) {
                return Err(overtaken());
            }
            let stale = table.rows() & ids;
            if !stale.is_empty() {
                for name in [table.stage(), table.locations()].iter() {
                    session.execute(sql!("delete from {name} where walback_n = any($1)", name), &[&ints(&stale)])?;
                }
            }
            for set in [&mut table.inserts, &mut table.updates, &mut table.deletes, &mut table.unlocated] {
                *set -= ids;
            }
        }
        self.open -= ids;
        self.passed_over -= ids;

        let outgrown = self.load(session, catalog, fold, ids)?;
        for (oid, table) in &mut self.tables {
            let is_new = outgrown.contains(oid);
            if !table.written.is_empty() && (is_new || !table.is_direct()) {
                return Err(overtaken());
            } else if is_new {
                table.create(session, &mut self.made)?;
            } else if table.unlisted && !table.is_direct() {
                table.unlocate(session)?;
            }
        }
        let again = outgrown.iter().fold(RoaringBitmap::new(), |all, oid| all | self.tables[oid].rows());
        self.load(session, catalog, fold, &again)?;
        for table in self.tables.values_mut() {
            let loaded = table.rows() & (ids | &again);
            table.unlocated |= &loaded - &table.inserts;
            if loaded.len() * 2 > table.counts().total() {
                session.run(sql!("analyze {}", table.stage()))?;
            }
        }
        Ok(())
    }

    /// Classifies the rows and copies them to their stages. Returns the tables whose stage lacks a column for that.
    fn load(
        &mut self,
        session: &Session,
        catalog: &Catalog,
        fold: &mut dyn Repairs,
        ids: &RoaringBitmap,
    ) -> Result<BTreeSet<Oid>> {
        let mut outgrown = BTreeSet::new();
        let mut ids = ids.iter().peekable();
        let mut copying = None;
        let await_copy = |copying: &mut Option<Copying>| copying.take().map_or(Ok(()), |mut copying| copying.finish());
        while ids.peek().is_some() {
            let (mut chunk, mut bytes) = (BTreeMap::<Oid, Vec<_>>::new(), 0);
            for id in ids.by_ref().take(CHUNK_ROWS) {
                let (oid, row_repair) = fold.row_repair(id)?;
                self.note_conflicts(id, &row_repair);
                let Some(op) = row_repair.op() else { continue };
                let table = match self.tables.entry(oid) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => {
                        new.insert(await_copy(&mut copying).and_then(|()| fold.table(session, catalog, oid))?)
                    }
                };
                table.classify(id, op, &row_repair);
                bytes += row_repair
                    .current
                    .iter()
                    .chain(&row_repair.wanted)
                    .flatten()
                    .map(|value| 32 + value.as_ref().map_or(0, |text| text.len()))
                    .sum::<usize>();
                chunk.entry(oid).or_default().push((id, op, row_repair));
                if bytes >= CHUNK_BYTES {
                    break;
                }
            }
            for (oid, rows) in chunk {
                let table = self.tables.get_mut(&oid).expect("it was just classified");
                if table.staged.is_none() {
                    await_copy(&mut copying).and_then(|()| table.create(session, &mut self.made))?;
                } else if outgrown.contains(&oid)
                    || table.needed().iter().any(|column| !table.staged().contains(column))
                {
                    outgrown.insert(oid);
                    continue;
                }
                let encoder = table.encoder();
                let data = runtime().spawn_blocking(move || {
                    let mut data = Rope::with_capacity(rows.len() * 128);
                    rows.into_iter().for_each(|(id, op, row_repair)| encoder.encode(id, op, &row_repair, &mut data));
                    data
                });
                await_copy(&mut copying)?;
                copying = Some(session.start_copy(table.copy_sql(), data));
                if let Some(sql) = table.after_copy_sql() {
                    await_copy(&mut copying)?;
                    table.reader().execute(session, &sql, &[])?;
                }
            }
        }
        await_copy(&mut copying).map(|()| outgrown)
    }

    fn note_conflicts(&mut self, id: RowId, row_repair: &RowRepair) {
        if row_repair.open_conflicts().next().is_some() {
            self.open.insert(id);
        } else if !row_repair.conflicts.is_empty() && row_repair.is_passed_over() {
            self.passed_over.insert(id);
        }
    }
}
