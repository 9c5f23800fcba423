//! Sets the objects of a target beside the source's that one command concerns, under the source's ids.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;

use super::naming::{Naming, Path};
use crate::ddl::title;
use crate::model::{EventId, FOREIGN, Object, ObjectId, ObjectKind as Kind, Objects};

/// Which of the target's units to read: those that have one of these names in one of these schemas.
#[derive(Default, Serialize)]
pub struct Search {
    pub schemas: BTreeSet<String>,
    pub names: BTreeSet<String>,
    pub everything: bool,
    /// Also all objects of the rarer kinds.
    pub others: bool,
}

/// The objects in these units, and in those that they lie in or use. `before` is where the command starts.
pub fn surroundings(objects: &Objects, units: BTreeSet<ObjectId>, before: EventId) -> BTreeSet<ObjectId> {
    let is_recent =
        |id: &ObjectId| objects.states(*id).last().is_some_and(|last| last.object.is_some() || last.since >= before);
    let members = |units: &BTreeSet<ObjectId>| -> BTreeSet<ObjectId> {
        units.iter().flat_map(|unit| objects.ever_within(*unit)).filter(is_recent).collect()
    };
    let mut all = units;
    for round in 0..4 {
        let states = members(&all)
            .into_iter()
            .flat_map(|id| [objects.near(id, before.saturating_sub(1)), objects.near(id, EventId::MAX)]);
        let needed = states.flatten().flat_map(|object| {
            let used = object.uses.iter().chain(object.links.values().flatten()).take_while(move |_| round == 0);
            used.chain(&object.parent).chain(object.link("parents"))
        });
        all.extend(needed.filter_map(|id| Some(objects.near(*id, EventId::MAX)?.unit)).collect::<Vec<_>>());
    }
    members(&all)
}

impl Search {
    pub fn of(naming: &Naming, ids: &BTreeSet<ObjectId>) -> Self {
        let mut search = Self::default();
        for id in ids
            .iter()
            .filter(|id| naming.then.objects.near(**id, EventId::MAX).is_some_and(|object| object.unit == **id))
        {
            let is_rare =
                |object: &Arc<Object>| matches!(object.kind, Kind::Other | Kind::Defaults) || object.is_foreign();
            search.others |= naming.then.objects.near(*id, EventId::MAX).is_some_and(is_rare);
            for path in naming.paths(*id, &|_| None) {
                search.schemas.extend(path.first().cloned());
                // A function's title has its arguments, and its name may have a parenthesis.
                let title = path.last().cloned().unwrap_or_default();
                search
                    .names
                    .extend(title.match_indices('(').map(|(at, _)| title[..at].to_owned()).chain([title.clone()]));
            }
        }
        search
    }
}

/// Roles have other OIDs in each server, so both sides get tokens that stand for names.
#[derive(Default)]
pub struct RoleTokens(pub BTreeMap<String, String>);

impl RoleTokens {
    fn token(&mut self, oid: &str, names: &BTreeMap<String, String>) -> String {
        let Some(name) = names.get(oid) else { return oid.to_owned() };
        let token = format!("r{}", hex::encode(name));
        self.0.insert(token.clone(), name.clone());
        token
    }

    pub fn recode(&mut self, object: &Object, names: &BTreeMap<String, String>) -> Object {
        Object { facets: object.facets_with_roles(|word| self.token(word, names)), ..object.clone() }
    }
}

/// For each of the target's objects that stands for one of `ids`, that id.
pub fn counterparts(naming: &Naming, ids: &BTreeSet<ObjectId>, found: &[Arc<Object>]) -> BTreeMap<ObjectId, ObjectId> {
    let found: Vec<&Object> = found.iter().map(|object| &**object).collect();
    let by_id: BTreeMap<ObjectId, &Object> = found.iter().map(|object| (object.id, *object)).collect();
    // A column has one identity, whatever its sequence is called.
    let key = |kind: Kind, mut path: Path| {
        path.truncate(path.len() - usize::from(kind == Kind::Identity));
        (kind, if kind == Kind::Extension { path.split_off(path.len() - 1) } else { path })
    };
    let path_of = |object: &Object| {
        let chain = std::iter::successors(Some(object), |object| by_id.get(&object.parent?).copied());
        chain.map(title).collect::<Vec<_>>().into_iter().rev().collect::<Path>()
    };
    let mut free: BTreeMap<_, _> = found.iter().map(|object| (key(object.kind, path_of(object)), *object)).collect();
    let mut sought: Vec<&Arc<Object>> =
        ids.iter().filter_map(|id| naming.then.objects.near(*id, EventId::MAX)).collect();
    sought.sort_by_cached_key(|object| (object.kind, !naming.is_own(object.id)));
    let (mut places, mut sources): (BTreeMap<ObjectId, Path>, BTreeMap<ObjectId, ObjectId>) = Default::default();
    for object in sought {
        let paths = naming.paths(object.id, &|parent| places.get(&parent).cloned());
        if let Some(there) = paths.into_iter().find_map(|path| free.remove(&key(object.kind, path))) {
            places.insert(object.id, path_of(there));
            sources.insert(there.id, object.id);
        }
    }
    sources
}

/// One of the target's objects under the source's ids.
pub fn translate(object: &Object, counterparts: &BTreeMap<ObjectId, ObjectId>) -> Object {
    let mut object = Object { moved_to: (object.kind == Kind::Column).then_some(object.id), ..object.clone() };
    for id in object.references_mut() {
        *id = counterparts.get(id).copied().unwrap_or(ObjectId(id.0 + FOREIGN, id.1, id.2));
    }
    object.uses.sort_unstable();
    object
}
