//! One lineage's history without the selected commands, aspect by aspect: the same rule as for a row's cells.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::lineages::Lineages;
use crate::model::{EventId, Object, ObjectId, Objects, Xid};
use crate::repair::{EventClass, EventClasses, Policy};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Aspect {
    Name,
    Parent,
    Definition,
    Facet(String),
    Link(String),
    /// A column of a catalog row. It goes with the others, and has no conflicts of its own.
    Row(String),
}

/// Both must be translated. The stamp survives a rename, and the text survives being made again.
pub fn same_definition(a: &Object, b: &Object) -> bool {
    let essential = |object: &Object| {
        (*object.text)
            .clone()
            .into_iter()
            .filter(|(part, _)| part != "populated" && part != "order" && part != "members")
    };
    let uses = |object: &Object| object.uses.iter().copied().collect::<BTreeSet<_>>();
    uses(a) == uses(b) && (a.stamp == b.stamp || essential(a).eq(essential(b)))
}

/// A foreign key's columns and a function's arguments are part of its definition.
const DEFINING_LINKS: [&str; 3] = ["columns", "references", "arguments"];

impl Aspect {
    pub fn differing(a: &Object, b: &Object) -> Vec<Self> {
        let facets = a.facets.keys().chain(b.facets.keys()).cloned().map(Self::Facet);
        let mut all: BTreeSet<Self> = [Self::Name, Self::Parent, Self::Definition].into_iter().chain(facets).collect();
        let links = a.links.keys().chain(b.links.keys()).filter(|name| !DEFINING_LINKS.contains(&name.as_str()));
        all.extend(links.cloned().map(Self::Link));
        all.extend(a.row.keys().chain(b.row.keys()).cloned().map(Self::Row));
        all.into_iter().filter(|aspect| !aspect.agrees(a, b)).collect()
    }

    fn agrees(&self, a: &Object, b: &Object) -> bool {
        match self {
            Self::Name => a.name == b.name,
            Self::Parent => a.parent == b.parent,
            Self::Definition => same_definition(a, b),
            Self::Facet(name) => a.facet(name) == b.facet(name),
            Self::Link(name) => a.link(name) == b.link(name),
            Self::Row(key) => a.row.get(key) == b.row.get(key),
        }
    }

    pub fn copy(&self, from: &Object, to: &mut Object) {
        match self {
            Self::Name => to.name.clone_from(&from.name),
            Self::Parent => to.parent = from.parent,
            Self::Definition => {
                to.stamp = from.stamp.clone();
                to.text = from.text.clone();
                to.uses = from.uses.clone();
                for name in DEFINING_LINKS.into_iter().filter(|name| from.links.contains_key(*name)) {
                    to.links.insert(name.into(), from.link(name).to_vec());
                }
            }
            Self::Facet(name) => match from.facet(name) {
                Some(value) => _ = to.facets.insert(name.clone(), value.to_owned()),
                None => _ = to.facets.remove(name),
            },
            Self::Link(name) => _ = to.links.insert(name.clone(), from.link(name).to_vec()),
            Self::Row(key) => match from.row.get(key) {
                Some(value) => _ = to.row.insert(key.clone(), value.clone()),
                None => _ = to.row.remove(key),
            },
        }
    }

    pub fn noun(&self) -> String {
        match self {
            Self::Name => "name".into(),
            Self::Parent => "schema".into(),
            Self::Definition => "definition".into(),
            Self::Facet(name) if name.starts_with("right ") && name.contains(" default ") => {
                "default privileges".into()
            }
            Self::Facet(name) if name.starts_with("grant ") || name.starts_with("right ") => "privileges".into(),
            Self::Facet(name) if name.starts_with("setting ") => {
                format!("setting {}", name.rsplit(' ').next().unwrap_or_default())
            }
            Self::Row(key) => key.split(' ').next().unwrap_or_default().into(),
            Self::Facet(name) | Self::Link(name) => name.replace('_', " "),
        }
    }
}

/// What a lineage should be.
#[derive(Default)]
pub struct Merged {
    /// Translated.
    pub object: Option<Object>,
    /// The last selected command that changed it.
    pub cause: EventId,
    /// Aspects that kept work changed again, with the first transaction to do so.
    pub clashes: Vec<(Aspect, Xid)>,
}

struct Entry<'a> {
    since: EventId,
    xid: Xid,
    member: ObjectId,
    object: Option<&'a Arc<Object>>,
}

fn history<'a>(objects: &'a Objects, lineages: &Lineages, lineage: ObjectId) -> Vec<Entry<'a>> {
    let mut entries: Vec<Entry> = Vec::new();
    for (member, from) in lineages.members(lineage) {
        let states = objects.states(member);
        let first = states.partition_point(|state| state.since <= from).saturating_sub(1);
        // An object that one command replaced was never absent.
        let replaced = entries.pop_if(|last| last.since == from).map(|last| last.xid);
        for state in &states[first..] {
            let xid = if state.since <= from { replaced.unwrap_or(state.xid) } else { state.xid };
            entries.push(Entry { since: state.since.max(from), xid, member, object: state.object.as_ref() });
        }
    }
    entries
}

/// Every state of a lineage in which it had this definition.
pub fn wordings(objects: &Objects, lineages: &Lineages, wanted: &Object) -> Vec<(EventId, Arc<Object>)> {
    let states = lineages.members(wanted.id).into_iter().flat_map(|(member, _)| objects.states(member));
    let present = states.filter_map(|state| Some((state.since, state.object.clone()?)));
    present
        .filter(|(_, object)| object.stamp == wanted.stamp && same_definition(&lineages.translate(object), wanted))
        .collect()
}

/// `is_selected` says whether a selected event counts for this lineage.
pub fn merge(
    objects: &Objects,
    lineages: &Lineages,
    (classes, policy): (&EventClasses, Policy),
    lineage: ObjectId,
    is_selected: impl Fn(EventId) -> bool,
) -> Merged {
    let mut merged = Merged::default();
    let mut real = None::<Object>;
    let mut wanted = None::<Object>;
    let mut exists = false;
    let mut existence_damaged = false;
    let mut present = false;
    let mut has_rows = true;
    let mut damaged: BTreeMap<Aspect, Option<Xid>> = BTreeMap::new();
    for entry in history(objects, lineages, lineage) {
        let unseen = objects.unseen.get(&(entry.since, entry.member));
        let unseen_class = unseen.map(|unseen| classes.of_unseen(entry.since, entry.member, unseen));
        let class = match (unseen_class, classes.of(entry.xid, entry.since, None)) {
            (Some(class), _) if unseen.is_some_and(|unseen| !unseen.is_only_owner) => class,
            (_, EventClass::Selected) if !is_selected(entry.since) => EventClass::Kept,
            (_, class) => class,
        };
        let xid = unseen.and_then(|unseen| unseen.writer).unwrap_or(entry.xid);
        if [Some(class), unseen_class].contains(&Some(EventClass::Selected)) {
            merged.cause = entry.since;
            has_rows &= entry.object.is_none_or(|object| !object.row.is_empty());
        }
        let appears = entry.object.is_some() && !present;
        let undone_drop = existence_damaged && exists;
        if entry.object.is_some() != present {
            present = !present;
            match class {
                EventClass::Selected => existence_damaged = true,
                EventClass::Kept if !(appears && undone_drop) => {
                    exists = present;
                    existence_damaged = false;
                }
                _ if !existence_damaged => exists = present,
                _ => {}
            }
        }
        let Some(now) = entry.object.map(|object| lineages.translate(object)) else { continue };
        let (Some(before), Some(wanted), false) =
            (&real, &mut wanted, appears && class == EventClass::Kept && !undone_drop)
        else {
            real = Some(now.clone());
            wanted = Some(now);
            damaged.clear();
            continue;
        };
        for aspect in Aspect::differing(before, &now) {
            let class = if aspect == Aspect::Facet("owner".into()) { unseen_class.unwrap_or(class) } else { class };
            let own_work = aspect == Aspect::Definition && !now.kind.holds_data();
            match class {
                // A stand-in for what the selection dropped gives way to the original, but not a new definition.
                EventClass::Kept if appears && own_work => _ = damaged.insert(aspect, Some(xid)),
                _ if appears && undone_drop => _ = damaged.entry(aspect).or_default(),
                EventClass::Selected => _ = damaged.entry(aspect).or_default(),
                EventClass::Kept if !exists && existence_damaged => {
                    damaged.entry(aspect).or_default().get_or_insert(xid);
                }
                _ => match damaged.get_mut(&aspect) {
                    None => aspect.copy(&now, wanted),
                    Some(clash) if class == EventClass::Kept => _ = clash.get_or_insert(xid),
                    Some(_) => {}
                },
            }
        }
        real = Some(now);
    }

    if let (Some(real), Some(wanted), true) = (&real, &mut wanted, present) {
        for (aspect, xid) in damaged.into_iter().filter_map(|(aspect, clash)| Some((aspect, clash?))) {
            // A later grant or comment on something that the undo drops is no work of its own.
            let matters =
                if exists { !aspect.agrees(real, wanted) } else { matches!(aspect, Aspect::Name | Aspect::Definition) };
            if !matters || matches!(aspect, Aspect::Row(_)) {
                continue;
            }
            if policy.keeps_later() {
                aspect.copy(real, wanted);
                has_rows = false;
            }
            merged.clashes.push((aspect, xid));
        }
    }
    if let Some(wanted) = &mut wanted
        && !has_rows
    {
        wanted.row.clear();
    }
    Merged { object: if exists { wanted } else { None }, ..merged }
}
