//! Writes the differences between states to a temporary journal, as the transactions that a slot might have sent.
//!
//! A difference has one change for each row. Its deletes come first, then its schema changes, then the other rows.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use roaring::RoaringBitmap;
use xxhash_rust::xxh3::Xxh3Default;

use super::parents::Parents;
use super::rows::{Change, Damage, Difference, LookAlikes, Mirror, Sameness, Table, column_bit, stored};
use super::schema::{Description, Rewrite, commands, refreshes};
use super::unshown::Unshown;
use crate::capture::Columns;
use crate::catalog::normalize;
use crate::error::Result;
use crate::journal::{DataDir, Identity, Journal, TableCopy, Writer};
use crate::model::{
    Encoding, EventId, Layout, Lsn, Mark, Note, ObjectId, ObjectKind, Oid, RowChange, SchemaChange, Snapshot, TableDef,
    Xid, ascii,
};

/// The label of the transactions that are the damage.
pub const DAMAGE: &str = "damage";
/// For the first definitions, for damage by several or unknown transactions, and for such later work.
const NOBODY: Xid = Xid(0);
pub const SEVERAL: Xid = Xid(1);
const SOMEBODY: Xid = Xid(2);
/// So many later changes at a time are sorted by their transactions.
const SORTED: usize = 1 << 20;
const TIMESTAMPTZ: Oid = 1184;

/// Whose work a difference is.
pub enum Author {
    Damage(Xid, DateTime<Utc>),
    /// Those that wrote its rows, as far as this snapshot can name them.
    Others(Snapshot),
    /// A transaction of the rescue itself.
    Own(Xid, Mark),
}

pub struct Recorder {
    pub journal: Arc<Journal>,
    writer: Writer,
    columns: Columns,
    position: Lsn,
    next_event: EventId,
    /// That of the last damage.
    time: DateTime<Utc>,
    pub encoding: Encoding,
    pub scratch: PathBuf,
    /// The state that the journal has come to.
    pub known: Description,
    pub mirrors: BTreeMap<Oid, Mirror>,
    pub unshown: Unshown,
    look_alikes: LookAlikes,
    pub parents: Option<Parents>,
    /// The tables that are followed whole only up to the first reading of the live database, as they have parents.
    pub passing: Vec<Oid>,
    /// Of all the damage's row changes, to know it by.
    pub fingerprint: Xxh3Default,
    /// The `xmin` of its rows.
    pub damage_writers: RoaringBitmap,
    /// The damage has only updated rows, and none of their keys.
    pub is_plain: bool,
}

impl Recorder {
    pub fn open(dir: &DataDir, identity: Identity, first: Description) -> Result<Self> {
        let encoding = identity.encoding.unwrap_or_default();
        let scratch = dir.subdirectory("scratch")?;
        let (journal, writer) = Journal::open(dir, identity)?;
        let mut recorder = Self {
            journal,
            writer,
            columns: Columns::new(encoding),
            position: Lsn(0),
            next_event: 0,
            time: DateTime::UNIX_EPOCH,
            encoding,
            scratch: scratch.clone(),
            known: first,
            mirrors: BTreeMap::new(),
            unshown: Unshown::default(),
            look_alikes: LookAlikes::new(&scratch),
            parents: None,
            passing: Vec::new(),
            fingerprint: Xxh3Default::new(),
            damage_writers: RoaringBitmap::new(),
            is_plain: true,
        };
        recorder.announce(recorder.known.announcement()).map(|()| recorder)
    }

    /// Follows all of a table's rows. `is_copied` gives the journal a copy, which only the first state may.
    pub fn follow_whole(&mut self, table: &Table, is_copied: bool) -> Result<()> {
        let mut mirror = Mirror::new(table, true, &self.scratch);
        let copy =
            || TableCopy::new((*table.def).clone(), "1:1:".parse().expect("it is a snapshot"), Lsn(1), self.time);
        let mut copy = is_copied.then(|| self.journal.copies().begin(copy())).transpose()?;
        mirror.fill(table, |line| copy.as_mut().map_or(Ok(()), |copy| copy.write(line)))?;
        self.mirrors.insert(table.def.oid, mirror);
        copy.map_or(Ok(()), |copy| copy.finish())
    }

    fn begin(&mut self, xid: Xid, time: DateTime<Utc>) -> Result<()> {
        self.position.0 += 1;
        self.writer.begin(xid, self.position, time)
    }

    fn commit(&mut self) -> Result<()> {
        self.position.0 += 1;
        self.writer.changed(self.columns.finish());
        self.writer.commit(self.position)
    }

    fn note(&mut self, note: Note) -> EventId {
        self.writer.note(note);
        self.next_event += 1;
        self.next_event - 1
    }

    fn announce(&mut self, change: SchemaChange) -> Result<()> {
        self.begin(NOBODY, self.time)?;
        self.note(Note::Schema(Box::new(change)));
        self.commit().and_then(|()| self.writer.sync()).map(drop)
    }

    /// Returns the damage that the row has afterwards.
    fn row(
        &mut self,
        (def, layout): &Shape,
        change: Change,
        author: &Author,
        loss: Option<Damage>,
    ) -> Result<Option<Damage>> {
        let is_damage = matches!(author, Author::Damage(..));
        if matches!(author, Author::Others(_)) {
            self.unshown.later_change(def, &change, loss, self.encoding);
        }
        let Change { before, after, sameness, damage } = change;
        match (&mut self.parents, &before, author) {
            (Some(parents), Some(before), Author::Damage(..)) => parents.damage(def, before, after.as_ref())?,
            (Some(parents), Some(before), Author::Others(_)) if sameness == Sameness::Written => {
                parents.children_of(def, before)?.into_iter().for_each(|child| self.unshown.stranger(child, def));
            }
            _ => {}
        }
        let is_write = !matches!(sameness, Sameness::Unwritten | Sameness::Unknown) && (is_damage || damage.is_some());
        if before == after && !is_write {
            return Ok(damage);
        }
        let differs = |at: usize| before.as_ref().zip(after.as_ref()).is_none_or(|(old, new)| old[at] != new[at]);
        let changed = stored(def).enumerate().filter(|(at, _)| differs(*at));
        let columns = changed.fold(damage.map_or(0, |own| own.columns), |bits, (_, own)| bits | column_bit(own.number));
        let row = RowChange { layout: layout.clone(), before, after };
        if is_damage && def.key.is_none() {
            self.look_alikes.damage(def.oid, row.before.as_ref(), row.after.as_ref())?;
        }
        if is_damage {
            let values = row.before.iter().chain(&row.after).flatten().flatten();
            values.for_each(|text| self.fingerprint.update(text));
        }
        self.columns.take(&row, def);
        self.writer.row(&row)?;
        self.next_event += 1;
        Ok(match author {
            Author::Damage(..) => Some(Damage { event: self.next_event - 1, columns }),
            Author::Others(_) => damage,
            Author::Own(..) => None,
        })
    }

    /// Works on a table's mirror, which the recorder lacks meanwhile.
    fn with_mirror<T>(&mut self, table: Oid, work: impl FnOnce(&mut Self, &mut Mirror) -> Result<T>) -> Result<T> {
        let mut mirror = self.mirrors.remove(&table).expect("a difference is made by a mirror");
        let done = work(self, &mut mirror);
        self.mirrors.insert(table, mirror);
        done
    }

    /// `new` is the next state, if its definitions may be other than the known ones.
    pub fn record(&mut self, new: Option<Description>, mut differences: Vec<Difference>, author: Author) -> Result<()> {
        self.doubt(new.as_ref(), &differences, &author)?;
        let traded = differences.iter().filter(|own| own.trades_keys).map(|own| own.def().oid);
        self.follow_by_image(traded.collect())?;
        let (xid, time) = match &author {
            Author::Damage(xid, time) => (*xid, *time),
            Author::Others(_) => (SOMEBODY, self.time),
            Author::Own(xid, _) => (*xid, Utc::now()),
        };
        let is_damage = matches!(author, Author::Damage(..));
        self.begin(xid, time)?;
        if is_damage {
            self.time = time;
            self.note(Note::Label(DAMAGE.into()));
        }
        for difference in &mut differences {
            self.is_plain &=
                !is_damage || difference.inserts == 0 && difference.deleted.is_empty() && !difference.moves_keys;
            self.with_mirror(difference.def().oid, |this, mirror| this.deletes(mirror, difference, &author))?;
        }
        if let Some(new) = new {
            self.schema_changes(new, &mut differences, xid, is_damage);
        }
        match &author {
            Author::Others(snapshot) => {
                self.commit().and_then(|()| self.later_rows(&mut differences, snapshot, &author))?
            }
            _ => {
                differences.iter_mut().try_for_each(|difference| self.arrivals(difference, &author))?;
                if let Author::Own(_, mark) = author {
                    self.note(Note::Undo(mark));
                }
                self.commit()?;
            }
        }
        self.writer.sync().map(drop)
    }

    fn doubt(&mut self, new: Option<&Description>, differences: &[Difference], author: &Author) -> Result<()> {
        match author {
            Author::Damage(..) => differences.iter().for_each(|difference| self.unshown.damage(difference)),
            Author::Others(_) => {
                new.iter().for_each(|new| self.unshown.later_names(&self.known, new));
                for difference in differences {
                    let mirror = self.mirrors.get_mut(&difference.def().oid).filter(|own| own.def().key.is_none());
                    let meets_look_alikes =
                        mirror.map(|own| self.look_alikes.are_written(own, difference)).transpose()?;
                    self.unshown.later_work(difference, meets_look_alikes == Some(true));
                }
            }
            Author::Own(..) => {}
        }
        Ok(())
    }

    /// With one change for each row, a key can be taken before it is given up, as a deferrable one can.
    fn follow_by_image(&mut self, tables: Vec<Oid>) -> Result<()> {
        let roots = tables.iter().filter_map(|table| Some(self.known.tables.get(table)?.root)).collect::<Vec<_>>();
        let deferrable = |def: &Arc<TableDef>| {
            let mut def = (**def).clone();
            def.key.iter_mut().for_each(|key| key.deferrable = true);
            Arc::new(def)
        };
        let tables: Vec<_> =
            self.known.tables.values().filter(|def| roots.contains(&def.root)).map(deferrable).collect();
        if tables.is_empty() { Ok(()) } else { self.announce(SchemaChange { tables, ..SchemaChange::default() }) }
    }

    fn deletes(&mut self, mirror: &mut Mirror, difference: &mut Difference, author: &Author) -> Result<()> {
        let (shape, is_damage) = (shape(mirror.def()), matches!(author, Author::Damage(..)));
        if is_damage && difference.is_truncation(mirror) {
            self.note(Note::Truncate(shape.0.oid));
        } else {
            for at in &difference.deleted {
                let change = difference.deletion(mirror, at, is_damage)?;
                self.row(&shape, change, author, mirror.loss)?;
            }
        }
        difference.begin(mirror)
    }

    fn schema_changes(&mut self, new: Description, differences: &mut [Difference], xid: Xid, is_damage: bool) {
        let mut rewrites: BTreeMap<Oid, Rewrite> = BTreeMap::new();
        for difference in differences.iter_mut().filter(|own| !own.keeps_versions()) {
            let def = difference.def().clone();
            let Some(old) = self.known.tables.get(&def.oid) else { continue };
            let is_computed = |number: i16| {
                let column = Some(ObjectId::column(def.oid, number));
                new.objects()
                    .any(|own| own.parent == column && matches!(own.kind, ObjectKind::Default | ObjectKind::Identity))
            };
            let added = || stored(&def).filter(|own| old.column(own.number).is_none());
            if !difference.conversions.is_empty() || added().any(|own| own.missing.is_none() && is_computed(own.number))
            {
                difference.filled = added().map(|column| column.number).collect();
                let is_cast = |number: &i16| (*number, !difference.recomputed.contains(number));
                rewrites.insert(def.oid, difference.conversions.iter().map(is_cast).collect());
            }
        }
        let view = self.journal.view();
        for mut change in
            commands(&self.known, &new, &rewrites, xid).into_iter().chain(refreshes(&self.known, &new, xid))
        {
            normalize(&mut change, view.catalog());
            let tables = change.tables.clone();
            let event = self.note(Note::Schema(Box::new(change)));
            self.is_plain &= !is_damage;
            for def in tables.iter().filter(|_| is_damage) {
                let recomputed = rewrites.get(&def.oid).into_iter().flatten().filter(|(_, is_cast)| !is_cast);
                let columns = recomputed.fold(0, |bits, (number, _)| bits | column_bit(*number));
                let old = self.known.tables.get(&def.oid).into_iter().flat_map(|old| stored(old));
                if let Some(mirror) = self.mirrors.get_mut(&def.oid)
                    && (columns != 0 || old.into_iter().any(|column| def.column(column.number).is_none()))
                {
                    mirror.loss = Some(Damage { event, columns });
                }
            }
        }
        self.mirrors.retain(|table, _| new.leaf(*table).is_some());
        self.known = new;
    }

    /// Updates before inserts, which may take their keys.
    fn arrivals(&mut self, difference: &mut Difference, author: &Author) -> Result<()> {
        let (shape, vacates) = (shape(difference.def()), matches!(author, Author::Damage(..)));
        let passes = [(false, difference.pairs), (true, difference.inserts)].into_iter().filter(|(_, rows)| *rows > 0);
        self.with_mirror(shape.0.oid, |this, mirror| {
            for (of_inserts, _) in passes {
                let mut at = 0;
                while let Some((writer, is_insert, next)) = difference.peek(at)? {
                    if is_insert == of_inserts {
                        let first = this.next_event;
                        difference.arrival(mirror, (at, vacates), |change| this.row(&shape, change, author, None))?;
                        this.damage_writers.extend((vacates && this.next_event > first).then_some(writer));
                    }
                    at = next;
                }
            }
            Ok(())
        })
    }

    /// One transaction for each writer, so that rows which were written together stay together.
    fn later_rows(&mut self, differences: &mut [Difference], snapshot: &Snapshot, author: &Author) -> Result<()> {
        let shapes: Vec<Shape> = differences.iter().map(|own| shape(own.def())).collect();
        let (mut table, mut at) = (0, 0);
        while table < differences.len() {
            let mut rows: Vec<(Xid, bool, u32, u64)> = Vec::new();
            while table < differences.len() && rows.len() < SORTED {
                let Some((writer, is_insert, next)) = differences[table].peek(at)? else {
                    (table, at) = (table + 1, 0);
                    continue;
                };
                let xid = Some(snapshot.next().widen(writer)).filter(|xid| snapshot.sees(*xid) && xid.is_normal());
                // A row may take a key that a later transaction's row had given up before.
                let xid = xid.filter(|_| !differences[table].moves_keys);
                rows.push((xid.unwrap_or(SOMEBODY), is_insert, table as u32, std::mem::replace(&mut at, next)));
            }
            rows.sort_unstable();
            for own in rows.chunk_by(|a, b| a.0 == b.0) {
                let mut is_open = false;
                for &(xid, _, table, at) in own {
                    let (difference, shape) = (&mut differences[table as usize], &shapes[table as usize]);
                    self.with_mirror(shape.0.oid, |this, mirror| {
                        let loss = mirror.loss;
                        difference.arrival(mirror, (at, false), |change| {
                            if !std::mem::replace(&mut is_open, true) {
                                this.begin(xid, stamp(&shape.0, &change).unwrap_or(this.time))?;
                            }
                            this.row(shape, change, author, loss)
                        })
                    })?;
                }
                self.commit()?;
            }
        }
        Ok(())
    }
}

type Shape = (Arc<TableDef>, Arc<Layout>);

fn shape(def: &Arc<TableDef>) -> Shape {
    (def.clone(), Arc::new(Layout::of_stored_columns(def)))
}

/// A row does not tell when it was written, unless by a column such as `updated_at` that has moved on to a past time.
fn stamp(def: &TableDef, change: &Change) -> Option<DateTime<Utc>> {
    let (before, after) = change.before.as_ref().zip(change.after.as_ref())?;
    let time = |value| Some(DateTime::parse_from_str(ascii(value)?, "%Y-%m-%d %H:%M:%S%.f%#z").ok()?.to_utc());
    let stamps = stored(def).enumerate().filter(|(_, column)| column.form.base == TIMESTAMPTZ);
    let moved =
        stamps.filter_map(|(at, _)| time(&after[at]).filter(|new| time(&before[at]).is_some_and(|old| old < *new)));
    moved.filter(|time| *time <= Utc::now()).max()
}
