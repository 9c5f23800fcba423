//! Later data that the selected work, or an earlier undo, moved on before it dropped the place where that was written.
//!
//! Such a place is *passing*: it came and went since the selection began. The journal does not say what a statement read,
//! so each following change that such work makes to the same row counts as a later write. A row goes by its key and its
//! table's name, which a rebuilt table shares with the old one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use roaring::RoaringTreemap;

use super::shadow_tables::ShadowTable;
use crate::ddl::WantedSchema;
use crate::error::Result;
use crate::journal::{Event, Window};
use crate::model::{ColumnDef, EventId, Image, ObjectId, ObjectKind, Oid, Op, SentRow, Value, hash};
use crate::repair::{EventClass, EventClasses};
use crate::spill::HashFile;

#[derive(Default)]
pub struct Relays {
    /// The changes that count as later writes.
    pub events: RoaringTreemap,
    /// The later writes that those, or others after them, stand for.
    pub sources: RoaringTreemap,
    /// By column, the events that gave it the very value which later work had written.
    copies: BTreeMap<ObjectId, RoaringTreemap>,
}

struct Finder<'a> {
    wanted_schema: &'a WantedSchema,
    shadows: &'a [ShadowTable],
    passing: BTreeSet<ObjectId>,
    /// By the name of each table with later data in a passing place, the columns that tell its rows apart.
    keys: BTreeMap<String, Vec<String>>,
    /// A row gives its last such write plus 1, and a row with a value whether that was written.
    written: HashFile,
    found: Relays,
}

fn identity(row: &SentRow, image: &Image, (table, key): (&String, &Vec<String>)) -> Option<u128> {
    let values: Vec<&Value> = key.iter().map(|name| row.named(image, name)).collect::<Option<_>>()?;
    Some(hash(0, [&Some(table.as_bytes().to_vec().into())].into_iter().chain(values)))
}

fn with_value(row: u128, value: &Value) -> u128 {
    hash(row as u64, [value]) ^ row
}

impl Finder<'_> {
    /// What the row goes by afterwards and before, under each name that its table has had.
    fn identities(&self, row: &SentRow) -> Vec<u128> {
        let versions = self.wanted_schema.view.catalog().versions(row.top.oid);
        let names: BTreeSet<String> = versions.iter().map(|version| version.def.qualified()).collect();
        let known = self.keys.iter().filter(|(table, _)| names.contains(*table));
        let images = [&row.change.after, &row.change.before].into_iter().flatten();
        images.flat_map(|image| known.clone().filter_map(|own| identity(row, image, own))).collect()
    }

    fn last_write(&mut self, identities: &[u128]) -> Result<Option<EventId>> {
        let writes = identities.iter().map(|own| self.written.get(*own)).collect::<Result<Vec<_>, _>>()?;
        Ok(writes.into_iter().max().and_then(|write| write.checked_sub(1)))
    }

    fn later_write(&mut self, row: &SentRow) -> Result<()> {
        let catalog = self.wanted_schema.view.catalog();
        let is_passing = |column: &&ColumnDef| self.passing.contains(&ObjectId::column(row.top.oid, column.number));
        let given = |column: &ColumnDef| {
            let unasked = column.missing.as_ref().map(|text| catalog.encoding.value(text));
            row.written(column.number).filter(|value| row.op() == Op::Update || value.is_some() && **value != unasked)
        };
        let values: Vec<&Value> = row.top.columns.iter().filter(is_passing).filter_map(given).collect();
        let has_data = !values.is_empty() || self.passing.contains(&ObjectId::relation(row.top.oid));
        let name = row.top.qualified();
        if has_data && !self.keys.contains_key(&name) {
            let last = catalog.versions(row.top.oid).last().map_or(row.top, |last| &last.def);
            let lasting = row.top.columns.iter().filter(|own| !is_passing(own) && last.column(own.number).is_some());
            let lasting = lasting.filter(|own| !own.generated).map(|own| own.name.clone()).collect();
            self.keys.insert(name.clone(), if row.top.key.is_some() { row.top.key_names() } else { lasting });
        }
        let identities = self.identities(row);
        let earlier = self.last_write(&identities)?;
        let own = self.keys.get_key_value(&name).and_then(|own| identity(row, row.image(), own));
        let Some((own, write)) = own.zip(if has_data { Some(row.id) } else { earlier }) else { return Ok(()) };
        self.found.sources.extend(earlier.filter(|_| has_data || row.op() == Op::Delete));
        self.written.set(own, write + 1)?;
        Ok(values.into_iter().try_for_each(|value| self.written.set(with_value(own, value), 1))?)
    }

    fn relay(&mut self, row: &SentRow) -> Result<()> {
        let is_doomed = |id: ObjectId| self.wanted_schema.is_doomed(id);
        let identities = self.identities(row);
        // Rows of another table cannot be told apart, so any of them may have been made from later data.
        if identities.is_empty() {
            let is_new =
                is_doomed(ObjectId::relation(row.top.oid)) && self.shadows.iter().all(|own| own.shadow != row.top.oid);
            self.found.events.extend((is_new && row.op() == Op::Insert).then_some(row.id));
            return Ok(());
        }
        let columns = row.top.columns.iter().map(|column| ObjectId::column(row.top.oid, column.number));
        let columns: Vec<ObjectId> = columns.filter(|column| is_doomed(*column)).collect();
        let Some(source) = self.last_write(&identities)? else { return Ok(()) };
        self.found.events.insert(row.id);
        self.found.sources.insert(source);
        for (column, value) in columns.into_iter().filter_map(|own| Some((own, row.written(own.2 as i16)?))) {
            for own in &identities {
                if self.written.get(with_value(*own, value))? != 0 {
                    self.found.copies.entry(column).or_default().insert(row.id);
                }
            }
        }
        Ok(())
    }
}

impl Relays {
    pub fn find(
        wanted_schema: &WantedSchema,
        (classes, shadows): (&EventClasses, &[ShadowTable]),
        scratch: &Path,
    ) -> Result<Self> {
        let (view, catalog, objects) = (&wanted_schema.view, wanted_schema.view.catalog(), wanted_schema.objects());
        let holds_data = |id: &ObjectId| {
            objects
                .near(*id, EventId::MAX)
                .is_some_and(|own| matches!(own.kind, ObjectKind::Table | ObjectKind::Column))
        };
        let is_passing = |id: &ObjectId| {
            let [first, .., last] = objects.states(*id) else { return false };
            first.since >= classes.start
                && last.object.is_none()
                && classes.of(last.xid, last.since, None) != EventClass::Kept
                && wanted_schema.get(wanted_schema.lineages.of(*id)).is_none()
        };
        let changed = objects.changes_from(classes.start).flat_map(|(_, ids)| ids).copied();
        let changed: BTreeSet<ObjectId> = changed.filter(holds_data).collect();
        let passing: BTreeSet<ObjectId> = changed.iter().copied().filter(is_passing).collect();
        if passing.is_empty() || wanted_schema.changed.is_empty() {
            return Ok(Self::default());
        }
        let [altered, with_passing] =
            [&changed, &passing].map(|ids| ids.iter().map(|id| id.1).collect::<BTreeSet<Oid>>());
        let written = HashFile::new(scratch.into(), 4 << 20);
        let mut finder =
            Finder { wanted_schema, shadows, passing, keys: BTreeMap::new(), written, found: Self::default() };
        let last_undo = view.history().undos.last().map(|undo| undo.events.end);
        let events = classes.start..classes.selected.ids().max().max(last_undo).map_or(classes.start, |last| last + 1);
        for entry in view.entries(Window { tables: Some(altered), events, ..Window::default() })? {
            let entry = entry?;
            let txn = &entry.txn;
            let matters = match classes.involve(txn) {
                true => !finder.keys.is_empty(),
                false => txn.tables().any(|table| with_passing.contains(&table)),
            };
            for event in entry.events().take_while(|_| matters) {
                let (id, Event::Row(change)) = event? else { continue };
                let Some(row) = SentRow::new(catalog, id, &change) else { continue };
                match classes.of(txn.xid, id, None) {
                    EventClass::Kept => finder.later_write(&row)?,
                    _ => finder.relay(&row)?,
                }
            }
        }
        Ok(finder.found)
    }

    /// Whether an event may have put later data in a column. One that plainly copied such data did so only there.
    pub fn may_write(&self, id: EventId, column: ObjectId) -> bool {
        let mut copied = self.copies.iter().filter(|(_, events)| events.contains(id)).peekable();
        copied.peek().is_none() || copied.any(|(own, _)| *own == column)
    }
}
