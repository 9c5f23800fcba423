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
use crate::model::{EventId, Image, ObjectId, Oid, SentRow, Value, hash};
use crate::repair::EventClasses;
use crate::spill::Store;

#[derive(Default)]
pub struct RecodedKeys {
    /// For each referring column, its key and the event from which that has the new values.
    children: BTreeMap<ObjectId, (ObjectId, EventId)>,
    old_values: Option<RefCell<OldValues>>,
}

fn slot(key: ObjectId, value: &Value) -> u128 {
    hash(u64::from(key.1) << 16 | key.2 as u64, [value])
}

/// For each value of a key or of its twin, what the key would be without the selected work.
struct OldValues(Store<Value>);

impl OldValues {
    fn get(&mut self, column: ObjectId, value: &Value) -> Result<Option<Value>> {
        self.0.ends(slot(column, value))?.map(|(_, last)| self.0.load(last)).transpose()
    }

    fn set(&mut self, column: ObjectId, value: &Value, old: &Value) -> Result<()> {
        let place = self.0.allocate();
        self.0.save(place, old)?;
        self.0.push(slot(column, value), place).map(drop)
    }

    /// The selected work may have renumbered the key in place before it filled the twin.
    fn learn(&mut self, row: &SentRow, (key, twin): (ObjectId, ObjectId), is_selected: bool) -> Result<()> {
        let value = |image: &Option<Image>, column: ObjectId| row.value(image.as_ref()?, column.2 as i16).cloned();
        let Some(now) = value(&row.change.after, key) else { return Ok(()) };
        let before = value(&row.change.before, key);
        let old = match before.as_ref().filter(|before| is_selected || **before == now) {
            Some(before) => self.get(key, before)?.unwrap_or(before.clone()),
            None => now.clone(),
        };
        if before.as_ref() != Some(&now) {
            self.set(key, &now, &old)?;
        }
        value(&row.change.after, twin).filter(Option::is_some).map_or(Ok(()), |new| self.set(twin, &new, &old))
    }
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
            if let [(old, _), twins @ ..] = &lineages.members(*key)[..]
                && let Some(&(_, since)) = twins.last()
                && old.1 == key.1
                && twins.iter().all(|(_, since)| classes.selected.has(*since))
                && earlier.iter().any(|then| is_it(&then.columns, child) && is_it(&then.referenced, key))
            {
                let child_since = lineages.forebear(*child).map_or(0, |(_, since)| since);
                children.insert(*child, (*key, since.max(child_since)));
            }
        }
        let mut old_values = OldValues(Store::new(scratch));
        for (key, until) in children.values().copied().collect::<BTreeMap<_, _>>() {
            let members = lineages.members(key);
            for entry in view.entries(Window { events: classes.start..until, ..Window::default() })? {
                let entry = entry?;
                let is_written = entry.txn.tables().any(|table| catalog.root_at(table, until) == key.1);
                for event in entry.events().take_while(|_| is_written) {
                    let (id, Event::Row(change)) = event? else { continue };
                    if cancel.is_cancelled() {
                        return Err(Error::cancelled());
                    } else if let Some(row) = SentRow::new(catalog, id, &change).filter(|row| row.top.oid == key.1) {
                        let pair = members.windows(2).rfind(|pair| pair[0].1 <= id).expect("the first has no start");
                        let (old, twin) = (pair[0].0, pair[1].0);
                        old_values.learn(&row, (old, twin), classes.selected.has_cell(id, old.2 as i16))?;
                    }
                }
            }
        }
        Ok(Self { children, old_values: Some(old_values.into()) })
    }

    /// The columns of a table that refer to such keys.
    pub fn children_in(&self, table: Oid) -> impl Iterator<Item = ObjectId> {
        self.children.keys().copied().filter(move |child| child.1 == table)
    }

    /// What a value that an event wrote to such a column stands for, if the journal says.
    pub fn old_value(&self, child: ObjectId, id: EventId, value: &Value) -> Result<Option<Value>> {
        let key = self.children.get(&child).filter(|(_, since)| *since < id);
        let Some(((key, _), store)) = key.zip(self.old_values.as_ref()) else { return Ok(None) };
        store.borrow_mut().get(*key, value)
    }
}
