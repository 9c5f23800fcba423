//! Joins objects that stand for one another into lineages.
//!
//! An object continues a dropped one if an undo made it in that one's place, or if it took that one's name. A lineage
//! goes by the id of its latest object, so a live object's id is its lineage's.

use std::collections::{BTreeMap, BTreeSet};

use crate::journal::View;
use crate::model::{EventId, Object, ObjectId, ObjectKind, Objects};
use crate::repair::{EventClass, EventClasses};

#[derive(Default)]
pub struct Lineages {
    heirs: BTreeMap<ObjectId, ObjectId>,
    /// With the event from which the heir stands for it.
    forebears: BTreeMap<ObjectId, (ObjectId, EventId)>,
}

/// What tells an object from its siblings.
pub fn title(object: &Object) -> String {
    match object.kind {
        ObjectKind::Function => format!("{}({})", object.name, object.text("arguments")),
        ObjectKind::Other => format!("{}{} as {}", object.name, object.text("arguments"), object.text("noun")),
        _ => object.name.clone(),
    }
}

/// Whether the object has this place, in the form that an undo's mark gives it.
fn lies_at(objects: &Objects, id: ObjectId, at: EventId, place: &[String]) -> bool {
    let mut path = objects.path(id, at);
    path.pop();
    path.extend(objects.near(id, at).map(|object| title(object)));
    path == place
}

impl Lineages {
    /// Only what the marks of undos say.
    pub fn of_undos(view: &View) -> Self {
        let objects = &view.catalog().objects;
        let mut lineages = Self::default();
        for undo in &view.history().undos {
            let Some((_, mark)) = undo.mark().filter(|(_, mark)| !mark.restored.is_empty()) else { continue };
            let changes = objects.changes_from(undo.events.start).take_while(|(id, _)| *id < undo.events.end);
            let mut made: BTreeMap<_, Vec<_>> = BTreeMap::new();
            for (at, id) in changes.flat_map(|(at, ids)| ids.iter().map(move |id| (at, *id))) {
                if let Some(object) = objects.near(id, undo.events.end - 1)
                    && objects.states(id)[0].since == at
                {
                    made.entry((object.kind, title(object))).or_default().push((id, at));
                }
            }
            for (old, place) in &mark.restored {
                let Some((object, last)) = objects.near(*old, EventId::MAX).zip(objects.states(*old).last()) else {
                    continue;
                };
                let namesakes = made.get(&(object.kind, place.last().cloned().unwrap_or_default()));
                let new = namesakes
                    .into_iter()
                    .flatten()
                    .rfind(|(new, _)| lies_at(objects, *new, undo.events.end - 1, place));
                if let Some((new, at)) = new
                    && last.object.is_none()
                {
                    lineages.join(*old, *new, last.since.max(*at));
                }
            }
        }
        lineages
    }

    /// Also joins each object that was dropped since the selected work began to the one that took its name.
    pub fn with_namesakes(view: &View, classes: &EventClasses) -> Self {
        let objects = &view.catalog().objects;
        let mut lineages = Self::of_undos(view);
        let changed: BTreeSet<ObjectId> =
            objects.changes_from(classes.start).flat_map(|(_, ids)| ids).copied().collect();
        let mut dropped = Vec::new();
        let mut takers: BTreeMap<_, Vec<ObjectId>> = BTreeMap::new();
        for id in changed {
            let states = objects.states(id);
            let named: BTreeSet<_> =
                states.iter().flat_map(|state| &state.object).map(|o| (o.kind, title(o))).collect();
            if let Some((last, (kind, _))) = states.last().filter(|last| last.object.is_none()).zip(named.first()) {
                dropped.push((*kind, last.since, id));
            }
            if states.first().is_some_and(|first| first.since >= classes.start) {
                for name in named {
                    takers.entry(name).or_default().push(id);
                }
            }
        }
        // Parents go first, as a namesake must lie in the same lineage. Of two that had a name, the later was succeeded.
        dropped.sort_by_key(|(kind, at, _)| (*kind, std::cmp::Reverse(*at)));
        for (kind, at, old) in dropped {
            let class =
                |id: ObjectId, n: usize| classes.of(objects.states(id)[n].xid, objects.states(id)[n].since, None);
            let end = objects.states(old).len() - 1;
            if kind.holds_data() && class(old, end) == EventClass::Kept {
                continue;
            }
            let known_as = [objects.near(old, classes.start.saturating_sub(1)), objects.near(old, at)];
            let succeeds = |was: &Object, new: ObjectId| {
                let states = objects.states(new);
                let overlaps = states[0].since < at;
                let from = states.partition_point(|state| state.since <= at).saturating_sub(1);
                let fits = |now: &Object| {
                    (title(now), now.parent.map(|id| lineages.of(id)))
                        == (title(was), was.parent.map(|id| lineages.of(id)))
                        && (kind != ObjectKind::Table || now.text("key") == was.text("key"))
                        && now.text("generated").is_empty() == was.text("generated").is_empty()
                };
                // Two tables can count as one only if nothing else can have written either in between.
                let alone = kind != ObjectKind::Table || states[0].xid == objects.states(old)[end].xid;
                let free = new != old && !lineages.forebears.contains_key(&new) && lineages.of(new) != old;
                let state = states[from..].iter().find(|state| state.object.as_deref().is_some_and(fits));
                let state = state?;
                let may_overlap = || class(new, 0) != EventClass::Kept && alone;
                (free && (!overlaps || may_overlap())).then_some((state.since.max(at), new))
            };
            let candidates = known_as.into_iter().flatten().flat_map(|was| {
                takers.get(&(kind, title(was))).into_iter().flatten().filter_map(|new| succeeds(was, *new))
            });
            if let Some((since, new)) = candidates.min() {
                lineages.join(old, new, since);
            }
        }
        lineages
    }

    fn join(&mut self, old: ObjectId, new: ObjectId, since: EventId) {
        if !self.heirs.contains_key(&old) && !self.forebears.contains_key(&new) && self.of(new) != old {
            self.heirs.insert(old, new);
            self.forebears.insert(new, (old, since));
        }
    }

    pub fn of(&self, mut id: ObjectId) -> ObjectId {
        while let Some(heir) = self.heirs.get(&id) {
            id = *heir;
        }
        id
    }

    pub fn forebear(&self, id: ObjectId) -> Option<(ObjectId, EventId)> {
        self.forebears.get(&id).copied()
    }

    /// The objects of a lineage, oldest first, each with the event from which it stands for the lineage.
    pub fn members(&self, lineage: ObjectId) -> Vec<(ObjectId, EventId)> {
        let mut members = Vec::new();
        let mut id = lineage;
        while let Some((older, since)) = self.forebear(id) {
            members.push((id, since));
            id = older;
        }
        members.push((id, 0));
        members.reverse();
        members
    }

    /// The object with every reference replaced by its lineage.
    pub fn translate(&self, object: &Object) -> Object {
        let mut object = object.clone();
        object.references_mut().for_each(|id| *id = self.of(*id));
        object.uses.sort_unstable();
        object
    }
}
