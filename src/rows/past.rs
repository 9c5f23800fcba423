//! A table's rows as they were just before an event, from a copy or a backup and the journal.
//!
//! With a copy the table is a multiset: the copy, less what was removed since, plus what was added. That needs no
//! key, and any row that cannot be accounted for shows. A backup has no known position, so it needs a key: a row
//! that the journal has touched comes from the journal, and the others are the same whenever the backup was taken.

use std::{ops::Range, path::Path, rc::Rc};

use roaring::RoaringTreemap;
use tokio_util::sync::CancellationToken;

use super::mapping::{Backup, SchemaMapping};
use super::projection::require_certain;
use super::track::{ColumnHistory, ColumnRecipe, TableVersion, ValueOrigin};
use crate::error::{Code, Error, Result};
use crate::journal::{Base, Erasure, Event, TableCopy, View, Window};
use crate::model::{EventId, Image, Note, Oid, TableDef, Transaction, WITHHELD, WITHHELD_NEW, Xid, any_within, hash};
use crate::repair::{EventClass, Sieve, When, digest};
use crate::spill::{Groups, HashFile};

const MEMORY: usize = 12 << 20;

enum Start {
    Base(Base),
    /// With the version that its table matches.
    Backup(Rc<dyn Backup>, usize),
}

pub struct TableAsOf<'a> {
    view: &'a View,
    schema_mapping: &'a SchemaMapping,
    until: EventId,
    start: Start,
    /// Its columns are those of `def` that are not generated.
    track: ColumnHistory,
    /// For each moment from the start on, how each column reads. A column that is not needed reads as NULL.
    readings: Vec<Vec<Option<ColumnRecipe>>>,
    /// And whether they all read as they were sent.
    fits: Vec<bool>,
    first: usize,
    pub def: &'a TableDef,
}

/// An insert, an update or a delete; or with neither image, a TRUNCATE.
type Change = (EventId, Option<Image>, Option<Image>);

/// What the journal has done to a table since its copy.
struct Difference {
    /// The events whose rows are still there.
    added: RoaringTreemap,
    /// By the hash of an image, how many such rows of the copy are gone; and how many those are in all.
    removed: HashFile,
    owed: u64,
    is_truncated: bool,
}

impl SchemaMapping {
    /// Visits the rows of a table as it was just before an event of a transaction. False if they cannot be rebuilt.
    pub fn read_past(
        &self,
        table: Oid,
        (until, xid): (EventId, Xid),
        (scratch, cancel): (&Path, &CancellationToken),
        visit: &mut dyn FnMut(Image) -> Result<()>,
    ) -> Result<bool> {
        let view = &self.wanted_schema.view;
        let columns = view.catalog().def_at(table, until - 1).into_iter().flat_map(|def| &def.columns);
        let all: Vec<i16> = columns.map(|column| column.number).collect();
        match TableAsOf::new(view, self, table, (until, &|copy| !copy.snapshot.sees(xid)), &all)? {
            Ok(past) => past.rows(scratch, cancel, visit).map(|()| true),
            Err(_) => Ok(false),
        }
    }
}

impl<'a> TableAsOf<'a> {
    /// `needed` are column numbers. `is_earlier` says whether a copy holds nothing from `until` on. The error says
    /// why the rows are lost.
    pub fn new(
        view: &'a View,
        schema_mapping: &'a SchemaMapping,
        table: Oid,
        (until, is_earlier): (EventId, &dyn Fn(&TableCopy) -> bool),
        needed: &[i16],
    ) -> Result<Result<Self, String>> {
        let Some((versions, protected)) = view.protected_versions(table, until) else {
            return Ok(Err("it was not protected".into()));
        };
        let def = &*versions[versions.len() - 1].def;
        let stored: Vec<i16> =
            def.columns.iter().filter(|column| !column.generated).map(|column| column.number).collect();
        let moment = |version: &crate::model::Version| {
            let holders = stored
                .iter()
                .map(|number| version.def.columns.iter().position(|column| column.number == *number))
                .collect();
            TableVersion { version: version.clone(), class: EventClass::Kept, holders }
        };
        let first_held = |number: &i16| {
            versions.iter().find(|version| version.def.column(*number).is_some()).map_or(0, |version| version.since)
        };
        let track = ColumnHistory {
            encoding: schema_mapping.wanted_schema.view.catalog().encoding,
            moments: versions.iter().map(moment).collect(),
            first_held: stored.iter().map(first_held).collect(),
        };
        let reading = |at: usize| -> Vec<_> {
            (0..stored.len())
                .map(|column| {
                    needed.contains(&stored[column]).then(|| track.reading(at, column, schema_mapping, false))
                })
                .collect()
        };
        let is_known = |at: usize| {
            let sent = |reading: &ColumnRecipe| !matches!(reading.source, ValueOrigin::Held(held) if versions[at].def.columns[held].generated);
            reading(at).iter().flatten().all(|reading| reading.is_known() && sent(reading))
        };

        let bases = view.bases(table, until);
        let earlier = |base: &Base| base.copy.as_deref().is_none_or(is_earlier);
        let any = bases.iter().any(earlier);
        let mut start = bases
            .into_iter()
            .rfind(|base| earlier(base) && is_known(base.version))
            .map(|base| (base.version, Start::Base(base)));
        if let (None, Some(backup)) = (&start, &schema_mapping.backup) {
            let first =
                (protected..versions.len()).find(|at| is_known(*at)).expect("the last version needs no carrying");
            let mut matching = (first..versions.len())
                .rev()
                .filter_map(|at| backup.has(&versions[at].def).map(|has| has.then_some(at)).transpose());
            let Some(version) = matching.next().transpose()? else {
                return Ok(Err("the backup does not have it, with the columns that it had".into()));
            };
            start = Some((first, Start::Backup(backup.clone(), version)));
        }
        let Some((first, start)) = start else {
            return Ok(Err(if any {
                "it had been rewritten since its last copy"
            } else {
                "there is no copy of it from before"
            }
            .into()));
        };
        let readings: Vec<_> = (first..versions.len()).map(reading).collect();
        let is_as_sent = |(at, reading): (usize, &Option<ColumnRecipe>)| {
            reading
                .as_ref()
                .is_some_and(|own| own.is_direct() && matches!(own.source, ValueOrigin::Held(held) if held == at))
        };
        let fits = |(own, version): (&Vec<_>, &crate::model::Version)| {
            own.len() == version.def.columns.len() && own.iter().enumerate().all(is_as_sent)
        };
        let fits = readings.iter().zip(&versions[first..]).map(fits).collect();
        Ok(Ok(Self { view, schema_mapping, until, start, track, readings, fits, first, def }))
    }

    /// Those that have taken rows out of what it starts from, each with whether the source still had some of them.
    pub fn erasures(&self) -> impl Iterator<Item = (&Erasure, bool)> {
        let copy = match &self.start {
            Start::Base(base) => base.copy.as_ref(),
            Start::Backup(..) => None,
        };
        let all = self.view.history().erasures.all.iter();
        all.filter(move |own| own.tables.contains(&self.def.oid) && copy.is_none_or(|copy| own.has_thinned(copy)))
            .map(|own| (own, own.survivors.contains_key(&self.def.oid)))
    }

    pub fn is_from_backup(&self) -> bool {
        matches!(self.start, Start::Backup(..))
    }

    /// `names` are those of the image's values.
    fn carry<'n>(&self, at: usize, image: Image, names: impl Iterator<Item = &'n String> + Clone) -> Result<Image> {
        let def = &self.track.moments[at].version.def;
        if self.fits[at - self.first] && def.columns.len() == image.len() && !image.contains(&WITHHELD_NEW) {
            return Ok(image);
        }
        let value = |reading: &Option<ColumnRecipe>| {
            let Some(reading) = reading else { return Ok(None) };
            let value = match &reading.source {
                ValueOrigin::Held(held) if def.columns.len() == image.len() => image[*held].clone(),
                ValueOrigin::Held(held) => {
                    let sent = names.clone().position(|name| *name == def.columns[*held].name);
                    image[sent
                        .ok_or_else(|| self.disagree("its definition changed while the event triggers were off"))?]
                    .clone()
                }
                ValueOrigin::Constant(value) => value.clone(),
                ValueOrigin::Absent => None,
            };
            reading.carry(if value == WITHHELD_NEW { WITHHELD } else { value }, self.schema_mapping)
        };
        self.readings[at - self.first].iter().map(value).collect()
    }

    fn disagree(&self, detail: &str) -> Error {
        let (source, hint) = match self.start {
            Start::Base(_) => {
                ("its copy", "restore a backup from before the loss, and do the repair from that by hand")
            }
            Start::Backup(..) => {
                ("the backup", "restore a backup that was taken after the journal begins and before the loss")
            }
        };
        Error::refused(
            Code::CopyDisagrees,
            format!("the rows of {} cannot be rebuilt from {source}", self.def.qualified()),
        )
        .detail(detail)
        .hint(hint)
    }

    /// With `only`, just the new images of those events.
    fn changes(
        &self,
        cancel: &CancellationToken,
        only: Option<&RoaringTreemap>,
        mut visit: impl FnMut(Change) -> Result<()>,
    ) -> Result<()> {
        let table = self.def.oid;
        let moments = &self.track.moments;
        let mut window = Window { tables: Some([table].into()), events: 0..self.until, ..Window::default() };
        let snapshot = match &self.start {
            Start::Base(Base { copy, .. }) => copy.as_ref().map(|copy| &copy.snapshot),
            Start::Backup(..) => None,
        };
        window.xids = snapshot.map_or(Xid(0), |snapshot| snapshot.horizon())..=Xid(u64::MAX);
        let after_gaps = self
            .view
            .history()
            .gaps
            .iter()
            .map(|gap| gap.to_lsn)
            .chain([moments[self.first].version.lsn])
            .max()
            .unwrap_or_default();
        let counts = |txn: &Transaction| snapshot.map_or(txn.lsn >= after_gaps, |snapshot| !snapshot.sees(txn.xid));
        let is_due = |events: &Range<EventId>| only.is_none_or(|only| any_within(only, events));
        for entry in self.view.entries_where(window, |span| is_due(&span.events))? {
            let entry = entry?;
            let is_read = counts(&entry.txn) && is_due(&entry.txn.events);
            for event in entry.events_of(|own| own == table).take_while(|_| is_read) {
                match event? {
                    _ if cancel.is_cancelled() => return Err(Error::cancelled()),
                    (id, _) if id >= self.until => return Ok(()),
                    (id, _) if only.is_some_and(|only| !only.contains(id)) => {}
                    (id, Event::Note) => match entry.txn.note(id) {
                        Some(Note::Truncate(truncated)) if *truncated == table => visit((id, None, None))?,
                        _ => {}
                    },
                    (id, Event::Row(row)) => {
                        require_certain(&row.layout)?;
                        let at = self.track.moment_at(table, id).unwrap_or_default();
                        let names = row.layout.columns.iter().map(|column| &column.name);
                        let carry =
                            |image: Option<Image>| image.map(|image| self.carry(at, image, names.clone())).transpose();
                        if at >= self.first {
                            visit((id, carry(row.before.filter(|_| only.is_none()))?, carry(row.after)?))?;
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn stored(&self, at: usize, image: Image) -> Result<Image> {
        let columns = self.track.moments[at].version.def.columns.iter();
        self.carry(at, image, columns.filter(|column| !column.generated).map(|column| &column.name))
    }

    /// Visits each row, in bounded memory.
    pub fn rows(
        &self,
        scratch: &Path,
        cancel: &CancellationToken,
        visit: &mut dyn FnMut(Image) -> Result<()>,
    ) -> Result<()> {
        match &self.start {
            Start::Base(base) => self.rows_from_base(base, scratch, cancel, visit),
            Start::Backup(backup, version) => self.rows_from_backup(&**backup, *version, scratch, cancel, visit),
        }
    }

    fn rows_from_base(
        &self,
        base: &Base,
        scratch: &Path,
        cancel: &CancellationToken,
        visit: &mut dyn FnMut(Image) -> Result<()>,
    ) -> Result<()> {
        let Difference { added, mut removed, mut owed, is_truncated } = self.difference(scratch, cancel)?;
        if let Some(copy) = base.copy.as_ref().filter(|_| !is_truncated) {
            self.view.copies().read(copy, |image| {
                let image = self.stored(base.version, image)?;
                let key = (owed > 0).then(|| hash(0, &image));
                match key.map(|key| removed.get(key)).transpose()?.zip(key) {
                    _ if cancel.is_cancelled() => Err(Error::cancelled()),
                    Some((count @ 1.., key)) => {
                        owed -= 1;
                        Ok(removed.set(key, count - 1)?)
                    }
                    _ => visit(image),
                }
            })?;
        }
        drop(removed);
        if owed > self.view.history().erasures.survivors(self.def.oid) {
            return Err(self.disagree(&format!(
                "the journal changes {} that it does not hold",
                crate::model::words::count(owed, "row")
            )));
        }
        self.changes(cancel, Some(&added), |(_, _, after)| after.map_or(Ok(()), &mut *visit))
    }

    fn difference(&self, scratch: &Path, cancel: &CancellationToken) -> Result<Difference> {
        const REMOVAL: u64 = u64::MAX;
        let (mut images, mut is_truncated) = (Groups::new(scratch.into()), false);
        self.changes(cancel, None, |(id, before, after)| {
            if before.is_none() && after.is_none() {
                (images, is_truncated) = (Groups::new(scratch.into()), true);
            }
            let mut both =
                [(before, REMOVAL), (after, id)].into_iter().filter_map(|(image, value)| Some((image?, value)));
            Ok(both.try_for_each(|(image, value)| images.add(hash(0, &image), value))?)
        })?;
        let removed = HashFile::new(scratch.into(), 4 * MEMORY);
        let mut net = Difference { added: RoaringTreemap::new(), removed, owed: 0, is_truncated };
        images.each(|alike| {
            let (additions, removals) = alike.split_at(alike.partition_point(|(_, value)| *value != REMOVAL));
            additions.iter().skip(removals.len()).for_each(|(_, id)| _ = net.added.insert(*id));
            let owed = removals.len().saturating_sub(additions.len()) as u64;
            net.owed += owed;
            if owed > 0 { net.removed.set(alike[0].0, owed) } else { Ok(()) }
        })?;
        Ok(net)
    }

    fn rows_from_backup(
        &self,
        backup: &dyn Backup,
        version: usize,
        scratch: &Path,
        cancel: &CancellationToken,
        visit: &mut dyn FnMut(Image) -> Result<()>,
    ) -> Result<()> {
        let always = self.track.moments[self.first..].iter().all(|moment| {
            moment.version.def.key.as_ref().map(|key| &key.columns) == self.def.key.as_ref().map(|key| &key.columns)
        });
        let stored: Vec<i16> =
            self.def.columns.iter().filter(|column| !column.generated).map(|column| column.number).collect();
        let position =
            |number: &i16| stored.iter().position(|own| own == number).filter(|at| self.readings[0][*at].is_some());
        let key: Option<Vec<usize>> = self
            .def
            .key
            .as_ref()
            .filter(|key| always && !key.deferrable)
            .and_then(|key| key.columns.iter().map(position).collect());
        let key_of = |image: &Image| digest(key.iter().flatten().map(|column| &image[*column]));
        // For each key, twice the last event that touched it plus 2, and 1 more while it has always been there.
        let mut touched = HashFile::new(scratch.into(), MEMORY);
        let mut states = HashFile::new(scratch.into(), MEMORY);
        let mut lasting = 0;
        self.changes(cancel, None, |(id, before, after)| {
            if key.is_none() || before.is_none() && after.is_none() {
                return Err(self
                    .disagree("it was truncated, or written while it had no key, and the backup's moment is unknown"));
            }
            let stays = before.as_ref().map(key_of) == after.as_ref().map(key_of);
            for image in before.iter().chain(&after) {
                let old = touched.get(key_of(image))?;
                let lasts = u64::from(stays && (old == 0 || old % 2 == 1));
                lasting = lasting + lasts - old % 2;
                touched.set(key_of(image), 2 * id + 2 + lasts)?;
                states.set(digest(image), 1)?;
            }
            Ok(())
        })?;
        let (then, catalog) = (&self.track.moments[version].version.def, self.view.catalog());
        let (excluded, erasures) = (catalog.excluded.places(then), &self.view.history().erasures.all);
        let sieves: Vec<_> = erasures.iter().map(|own| (own, Sieve::for_table(catalog, &own.traces, then))).collect();
        backup.read(then, &mut |mut image| {
            if sieves.iter().any(|(own, sieve)| !sieve.sift(own, &mut image, When::Unknown)) {
                return Ok(());
            }
            for at in &excluded {
                image[*at] = image[*at].as_ref().and(WITHHELD);
            }
            let image = self.stored(version, image)?;
            match touched.get(key_of(&image))? {
                0 => visit(image),
                _ if states.get(digest(&image))? == 0 => {
                    Err(self.disagree("it has a row in a state that the journal never saw"))
                }
                last => {
                    lasting -= last % 2;
                    Ok(())
                }
            }
        })?;
        if lasting > 0 {
            return Err(self.disagree("it lacks rows that the table had throughout"));
        }
        self.changes(cancel, None, |(id, _, after)| match after {
            Some(image) if touched.get(key_of(&image))? / 2 == id + 1 => visit(image),
            _ => Ok(()),
        })
    }
}
