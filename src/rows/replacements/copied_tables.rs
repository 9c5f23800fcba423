//! Damaged tables whose names kept work has given to copies of them, as an online rebuild does.
//!
//! If the two held the same rows at that moment, the copy's own earlier changes are passed over, and those of the original
//! count as the copy's.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::error::Result;
use crate::journal::{View, Window};
use crate::model::{EventId, Image, Layout, Oid, RowChange, TableDef, Version, Xid};
use crate::repair::{EventClass, EventClasses, digest};

/// Reads a table as it was just before an event of a transaction. False if the journal cannot rebuild it.
pub type ReadTable<'a> = &'a dyn Fn(Oid, (EventId, Xid), &mut dyn FnMut(Image) -> Result<()>) -> Result<bool>;

pub struct CopiedTable {
    pub original: Arc<TableDef>,
    copy: Arc<TableDef>,
    layout: Arc<Layout>,
    /// The end of the transaction that moved the name.
    pub since: EventId,
    pub xid: Xid,
}

/// Oldest first.
#[derive(Default)]
pub struct CopiedTables(Vec<CopiedTable>);

fn stored(table: &TableDef) -> impl Iterator<Item = &String> {
    table.columns.iter().filter(|column| !column.generated).map(|column| &column.name)
}

fn is_plain_and_keyed(table: &TableDef) -> bool {
    !table.partitioned && table.parents.is_empty() && table.key.as_ref().is_some_and(|key| !key.deferrable)
}

/// Sums up some columns of a table, whatever the order of its rows.
#[derive(Default, PartialEq)]
struct Contents {
    rows: u64,
    sum: u128,
    /// The columns in which the rows differ.
    varied: BTreeSet<String>,
}

fn contents(table: &TableDef, names: &[&String], at: (EventId, Xid), read: ReadTable) -> Result<Option<Contents>> {
    let places: Vec<usize> = names.iter().filter_map(|name| stored(table).position(|own| own == *name)).collect();
    let mut contents = Contents::default();
    let mut first = None;
    let is_known = read(table.oid, at, &mut |image| {
        contents.rows += 1;
        contents.sum = contents.sum.wrapping_add(digest(places.iter().map(|place| &image[*place])));
        let first = first.get_or_insert_with(|| image.clone());
        for (place, name) in places.iter().zip(names) {
            if image[*place] != first[*place] && !contents.varied.contains(*name) {
                contents.varied.insert((*name).clone());
            }
        }
        Ok(())
    })?;
    Ok(is_known.then_some(contents))
}

impl CopiedTable {
    fn find(view: &View, classes: &EventClasses, table: Oid, from: EventId, read: ReadTable) -> Result<Option<Self>> {
        let catalog = view.catalog();
        let Some((leaving, heir)) = catalog.successor(table, from) else { return Ok(None) };
        let Some(swap) = view.find(leaving.xid)?.map(|entry| entry.txn) else { return Ok(None) };
        let since = swap.events.end;
        let (first, later) = catalog.versions_from(table, from).split_first().expect("it has a successor");
        let copies = catalog.versions_from(heir, since - 1);
        let (original, copy) = (&first.def, &copies[0].def);
        let earlier: Vec<_> = later.iter().take_while(|version| version.since < since).collect();
        let is_unaltered = |version: &&Version| {
            let has_key = version.xid == swap.xid || version.def.key_names() == original.key_names();
            version.dropped || version.def.same_rows(original) && version.rewritten.is_empty() && has_key
        };
        let fits = classes.of(swap.xid, leaving.since, None) == EventClass::Kept
            && !classes.involve(&swap)
            && [original, copy].into_iter().all(|own| is_plain_and_keyed(own))
            && original.key_names() == copy.key_names()
            && stored(copy).all(|name| stored(original).any(|own| own == name))
            && earlier.iter().all(is_unaltered)
            && copies.iter().all(|version| stored(&version.def).eq(stored(copy)));
        if !fits {
            return Ok(None);
        }

        let mut damaged_columns = BTreeSet::new();
        let window = Window { tables: Some([table, heir].into()), events: from..since, ..Window::default() };
        for entry in view.entries(window)? {
            let txn = entry?.txn;
            if txn.truncated().any(|truncated| [table, heir].contains(&truncated)) {
                return Ok(None);
            } else if classes.involve(&txn) {
                let changed = txn.changed_in(table).iter().filter_map(|changed| original.column(changed.column));
                damaged_columns.extend(changed.map(|column| &column.name));
            }
        }
        let names: Vec<&String> = stored(copy).collect();
        let end = earlier.last().filter(|last| last.dropped).map_or(since, |last| last.since);
        let Some(had) = contents(original, &names, (end, swap.xid), read)? else { return Ok(None) };
        // Where the damage made all values alike, as with 0 or NULL, a conversion may have looked like a copy.
        let is_telling = |name: &&String| !damaged_columns.contains(name) || had.varied.contains(*name);
        if had.rows == 0
            || !names.iter().all(is_telling)
            || contents(copy, &names, (since, swap.xid), read)? != Some(had)
        {
            return Ok(None);
        }
        let layout = Arc::new(Layout::of_stored_columns(copy));
        Ok(Some(Self { original: original.clone(), copy: copy.clone(), layout, since, xid: swap.xid }))
    }

    /// A change to the original as a change to the copy.
    pub fn repeat(&self, change: &RowChange) -> RowChange {
        let carry = |image: &Image| {
            let place = |name: &String| change.layout.columns.iter().position(|sent| sent.name == *name);
            stored(&self.copy).map(|name| place(name).and_then(|place| image[place].clone())).collect()
        };
        let [before, after] = [&change.before, &change.after].map(|image| image.as_ref().map(carry));
        RowChange { layout: self.layout.clone(), before, after }
    }
}

impl CopiedTables {
    pub fn find(view: &View, classes: &EventClasses, damaged: &[Oid], read: ReadTable) -> Result<Self> {
        let mut found: Vec<CopiedTable> = Vec::new();
        for table in damaged.iter().copied().collect::<BTreeSet<_>>() {
            let made = view.catalog().versions(table).first().map_or(0, |first| first.since);
            let mut next = (table, classes.start.max(made));
            while found.iter().all(|known| known.original.oid != next.0)
                && let Some(copied) = CopiedTable::find(view, classes, next.0, next.1, read)?
            {
                next = (copied.copy.oid, copied.since - 1);
                found.push(copied);
            }
        }
        found.sort_by_key(|copied| copied.since);
        Ok(Self(found))
    }

    /// The table's copy, the copy of that, and so on.
    pub fn of(&self, table: Oid) -> impl Iterator<Item = &CopiedTable> {
        let copy_of = |table: Oid| self.0.iter().find(|copied| copied.original.oid == table);
        std::iter::successors(copy_of(table), move |copied| copy_of(copied.copy.oid))
    }

    /// The table and its copies.
    pub fn with_copies(&self, table: Oid) -> impl Iterator<Item = Oid> {
        std::iter::once(table).chain(self.of(table).map(|copied| copied.copy.oid))
    }

    /// Whether the table is a copy that had yet to take over at this event.
    pub fn is_being_filled(&self, table: Oid, id: EventId) -> bool {
        self.0.iter().any(|copied| copied.copy.oid == table && id < copied.since)
    }

    /// The table that this one stands for, through all copying.
    pub fn first_original(&self, table: Oid) -> Option<&Arc<TableDef>> {
        let original = &self.0.iter().find(|copied| copied.copy.oid == table)?.original;
        self.first_original(original.oid).or(Some(original))
    }
}
