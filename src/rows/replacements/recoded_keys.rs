//! Keys that the selected commands replaced by twin columns, with the old value of each new one.
//!
//! The rows that filled a twin hold both values. So a later reference to a new key can follow its parent to the old one.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use tokio_util::sync::CancellationToken;

use crate::ddl::WantedSchema;
use crate::error::{Error, Result};
use crate::journal::{Event, Window};
use crate::model::{EventId, ObjectId, Oid, SentRow, Value, hash};
use crate::repair::EventClasses;
use crate::spill::Store;

#[derive(Default)]
pub struct RecodedKeys {
    /// For each referring column, its key and the event from which that has the new values.
    children: BTreeMap<ObjectId, (ObjectId, EventId)>,
    old_values: Option<RefCell<Store<Value>>>,
}

fn slot(key: ObjectId, value: &Value) -> u128 {
    hash(u64::from(key.1) << 16 | key.2 as u64, [value])
}

impl RecodedKeys {
    pub fn find(
        wanted_schema: &WantedSchema,
        classes: &EventClasses,
        scratch: &Path,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let (view, lineages) = (&wanted_schema.view, &wanted_schema.lineages);
        let catalog = view.catalog();
        let mut children = BTreeMap::new();
        if wanted_schema.changed.is_empty() {
            return Ok(Self::default());
        }
        let earlier = catalog.references_at(classes.start.saturating_sub(1));
        for reference in catalog.references_at(EventId::MAX) {
            let ([child], [key]) = (&reference.columns[..], &reference.referenced[..]) else { continue };
            let is_it = |ids: &[ObjectId], lineage: &ObjectId| matches!(ids, [id] if lineages.of(*id) == *lineage);
            if let [(old, _), (_, since)] = lineages.members(*key)[..]
                && old.1 == key.1
                && classes.selected.has(since)
                && earlier.iter().any(|then| is_it(&then.columns, child) && is_it(&then.referenced, key))
            {
                let child_since = lineages.forebear(*child).map_or(0, |(_, since)| since);
                children.insert(*child, (*key, since.max(child_since)));
            }
        }
        let mut store = Store::new(scratch);
        for (key, until) in children.values().copied().collect::<BTreeMap<_, _>>() {
            let (old, _) = lineages.forebear(key).expect("it is a twin");
            let made = catalog.objects.states(key)[0].since;
            for entry in view.entries(Window { events: made..until, ..Window::default() })? {
                let entry = entry?;
                let is_written = entry.txn.tables().any(|table| catalog.root_at(table, made) == key.1);
                for event in entry.events().take_while(|_| is_written) {
                    let (id, Event::Row(change)) = event? else { continue };
                    if cancel.is_cancelled() {
                        return Err(Error::cancelled());
                    } else if let Some(row) = SentRow::new(catalog, id, &change).filter(|row| row.top.oid == key.1)
                        && let Some(after) = &change.after
                        && let Some((old, new @ Some(_))) =
                            row.value(after, old.2 as i16).zip(row.value(after, key.2 as i16))
                    {
                        let place = store.allocate();
                        store.save(place, old)?;
                        store.push(slot(key, new), place)?;
                    }
                }
            }
        }
        Ok(Self { children, old_values: Some(store.into()) })
    }

    /// The columns of a table that refer to such keys.
    pub fn children_in(&self, table: Oid) -> impl Iterator<Item = ObjectId> {
        self.children.keys().copied().filter(move |child| child.1 == table)
    }

    /// What a value that an event wrote to such a column stands for, if the journal says.
    pub fn old_value(&self, child: ObjectId, id: EventId, value: &Value) -> Result<Option<Value>> {
        let key = self.children.get(&child).filter(|(_, since)| *since < id);
        let Some(((key, _), store)) = key.zip(self.old_values.as_ref()) else { return Ok(None) };
        let store = &mut *store.borrow_mut();
        store.ends(slot(*key, value))?.map(|(_, last)| store.load(last)).transpose()
    }
}
