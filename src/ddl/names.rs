//! Keeps track of what everything is called as the script goes on.
//!
//! A definition's text has the names of its day. Rewriting SQL would be guesswork, so whatever it mentions gets that
//! name back while the text is run. Nobody sees this, as it happens inside the transaction.

use std::collections::{BTreeMap, BTreeSet};

use super::wanted::WantedSchema;
use crate::model::ObjectId;

/// What an object lies in, and its name there.
pub type Place = (Option<ObjectId>, String);

#[derive(Default)]
pub struct Names {
    pub places: BTreeMap<ObjectId, Place>,
    /// By bare name, so that a table's move need not be followed through its indexes.
    pub holders: BTreeMap<String, BTreeSet<ObjectId>>,
    /// Those that have been made or renamed.
    pub moved: BTreeSet<ObjectId>,
    /// The tables above each table, and the column that owns each sequence.
    pub parents: BTreeMap<ObjectId, Vec<ObjectId>>,
    pub owners: BTreeMap<ObjectId, ObjectId>,
}

impl Names {
    pub fn live(wanted_schema: &WantedSchema) -> Self {
        let mut names = Self::default();
        for object in wanted_schema.objects().current() {
            names.set(object.id, (object.parent, object.name.clone()));
            names.parents.extend(object.links.get("parents").map(|parents| (object.id, parents.clone())));
            names.owners.extend(object.link("owned_by").first().map(|column| (object.id, *column)));
        }
        names.moved.clear();
        names
    }

    pub fn set(&mut self, lineage: ObjectId, place: Place) {
        self.forget(lineage);
        self.holders.entry(place.1.clone()).or_default().insert(lineage);
        self.places.insert(lineage, place);
        self.moved.insert(lineage);
    }

    pub fn forget(&mut self, lineage: ObjectId) {
        if let Some((_, name)) = self.places.remove(&lineage) {
            self.holders.entry(name).or_default().remove(&lineage);
        }
    }

    pub fn place(&self, lineage: ObjectId) -> Option<&Place> {
        self.places.get(&lineage)
    }

    /// The column of a table that has this name now.
    pub fn column(&self, table: ObjectId, name: &str) -> Option<ObjectId> {
        let is_its = |lineage: &&ObjectId| lineage.2 > 0 && self.places[*lineage].0 == Some(table);
        self.holders.get(name)?.iter().find(is_its).copied()
    }

    /// The same for a constraint.
    pub fn constraint(&self, table: ObjectId, name: &str) -> Option<ObjectId> {
        let is_its = |lineage: &&ObjectId| lineage.is_constraint() && self.places[*lineage].0 == Some(table);
        self.holders.get(name)?.iter().find(is_its).copied()
    }

    /// A table and all those below it.
    pub fn family(&self, table: ObjectId) -> Vec<ObjectId> {
        let mut family = vec![table];
        let mut at = 0;
        while let Some(member) = family.get(at) {
            family.extend(self.children(*member));
            at += 1;
        }
        family
    }

    pub fn children(&self, table: ObjectId) -> Vec<ObjectId> {
        self.parents.iter().filter(|(_, parents)| parents.contains(&table)).map(|(child, _)| *child).collect()
    }
}
