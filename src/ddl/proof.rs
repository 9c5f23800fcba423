//! Compares what the catalog holds after a script with what it should hold.
//!
//! Always: each object that was read is compared in its place, its facets, its dependencies and its catalog rows, and
//! each wanted object of the script's units must have been read. So a property that no statement restores is found.
//! Expressions are compared as printed, but not if something that they name has been renamed since, and not in a redo,
//! whose target may print them otherwise.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::diff::SchemaDiff;
use super::lineages::title;
use super::merge::{Aspect, wordings};
use super::wanted::WantedSchema;
use crate::catalog::{Class, class_of, differs_by_version};
use crate::model::{EventId, Object, ObjectId, ObjectKind as Kind, words};

/// What a run compared with the wanted schema before it committed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Proved {
    /// Schema objects that were found as they should be.
    pub objects: u64,
    /// Those of them that were compared only by their definitions. The journal has no catalog rows of what was
    /// described before an upgrade from 0.1, nor of a mixture that a conflict policy has made.
    pub without_catalog_rows: u64,
}

impl std::ops::AddAssign for Proved {
    fn add_assign(&mut self, more: Self) {
        self.objects += more.objects;
        self.without_catalog_rows += more.without_catalog_rows;
    }
}

pub struct Proof<'a> {
    pub wanted_schema: &'a WantedSchema,
    pub diff: &'a SchemaDiff,
    /// The units that the script relies on.
    pub units: &'a BTreeSet<ObjectId>,
    /// Whether the selection leaves an event's changes in force.
    pub is_kept: &'a dyn Fn(EventId) -> bool,
}

/// An expression that is printed and read again gains or loses parentheses, casts to text and names for constants.
pub fn steady_words(text: &str) -> Vec<&str> {
    let words = text.split(|c: char| c.is_whitespace() || "()[],:;".contains(c));
    words.filter(|word| !["", "text", "AS", "\"?column?\""].contains(word)).collect()
}

fn sorted(list: &str) -> BTreeSet<&str> {
    list.split(['[', ']', ',', ' ']).collect()
}

impl Proof<'_> {
    fn is_replay(&self) -> bool {
        self.diff.replay_context.is_some()
    }

    /// `found` is what the catalog has of the script's units, and of all that it has written to. An object that the
    /// script has made has a new id, and is known by its place.
    fn identify(&self, found: &[Arc<Object>]) -> Vec<Object> {
        let wanted_schema = self.wanted_schema;
        let present: BTreeSet<ObjectId> = found.iter().map(|object| object.id).collect();
        let made = self.diff.make.iter().filter_map(|lineage| wanted_schema.get(*lineage));
        // The server makes some things again by itself, such as the checks of a column whose type changes.
        let beside = self.units.iter().flat_map(|unit| wanted_schema.within(*unit));
        let absent: BTreeMap<ObjectId, &Object> =
            made.chain(beside).filter(|own| !present.contains(&own.id)).map(|own| (own.id, own)).collect();
        let mut unclaimed: BTreeMap<_, Vec<&Object>> = BTreeMap::new();
        for wanted in absent.into_values() {
            unclaimed.entry((wanted.kind, &wanted.name)).or_default().push(wanted);
        }
        let mut new: Vec<&Arc<Object>> =
            found.iter().filter(|object| wanted_schema.live(object.id).is_none()).collect();
        new.sort_by_key(|object| object.kind);
        let mut lineages: BTreeMap<ObjectId, ObjectId> = BTreeMap::new();
        for object in new {
            let parent = object.parent.map(|parent| lineages.get(&parent).copied().unwrap_or(parent));
            let Some(namesakes) = unclaimed.get_mut(&(object.kind, &object.name)) else { continue };
            // A sequence goes with its table, and a title has the names of its time.
            let lies_there = |wanted: &&Object| {
                wanted.parent == parent || !wanted.link("owned_by").is_empty() && namesakes.len() == 1
            };
            let is_titled = |wanted: &&Object| lies_there(wanted) && title(wanted) == title(object);
            let is_alike = |wanted: &&Object| {
                lies_there(wanted) && wanted.text("noun") == object.text("noun") && wanted.row == object.row
            };
            if let Some(at) = namesakes.iter().position(is_titled).or_else(|| namesakes.iter().position(is_alike)) {
                lineages.insert(object.id, namesakes.remove(at).id);
            }
        }
        let translated = found.iter().map(|object| {
            let mut own = Object { moved_to: Some(object.address()), ..(**object).clone() };
            own.references_mut().for_each(|id| *id = lineages.get(id).copied().unwrap_or(*id));
            own
        });
        translated.collect()
    }

    /// Whether it comes from a parent, and kept work has changed its table or one above. The server has then handed
    /// down what the journal never saw.
    fn follows_later_work(&self, object: &Object) -> bool {
        let is_handed_down = ["inherited", "not_null_inherited"].iter().any(|facet| object.facet(facet).is_some())
            || object.kind == Kind::Default
                && self.wanted_schema.any(object.unit).is_some_and(|table| !table.link("parents").is_empty());
        is_handed_down && (self.is_replay() || self.has_later_work(object.unit))
    }

    fn has_later_work(&self, table: ObjectId) -> bool {
        let wanted_schema = self.wanted_schema;
        let objects = wanted_schema.objects();
        let members =
            wanted_schema.lineages.members(table).into_iter().flat_map(|(member, _)| objects.ever_within(member));
        let mut states = members.flat_map(|member| objects.states(member));
        states.any(|state| state.since >= wanted_schema.start && (self.is_kept)(state.since))
            || wanted_schema
                .any(table)
                .is_some_and(|own| own.link("parents").iter().any(|parent| self.has_later_work(*parent)))
    }

    /// Whether something that its text may mention has ever had another name or definition than it should have.
    fn is_aged(&self, wanted: &Object) -> bool {
        let wanted_schema = self.wanted_schema;
        let since = wordings(wanted_schema.objects(), &wanted_schema.lineages, wanted)
            .iter()
            .map(|(since, _)| *since)
            .max()
            .unwrap_or(0);
        let mut pending: Vec<ObjectId> = wanted.uses.iter().copied().chain([wanted.id]).collect();
        let mut seen = BTreeSet::new();
        while let Some(lineage) = pending.pop() {
            let Some(now) = wanted_schema.any(lineage).filter(|_| seen.insert(lineage)) else { continue };
            let members = wanted_schema.lineages.members(lineage);
            let member = members.iter().rfind(|(_, from)| *from <= since).map_or(lineage, |(member, _)| *member);
            let then = wanted_schema.objects().near(member, since).map(|then| wanted_schema.lineages.translate(then));
            if then.is_some_and(|then| {
                (&then.name, then.parent, then.text("type")) != (&now.name, now.parent, now.text("type"))
            }) {
                return true;
            }
            pending.extend(now.parent);
            if matches!(now.kind, Kind::Enum | Kind::Type) {
                pending.extend(wanted_schema.within(lineage).iter().map(|part| part.id));
            } else if now.kind == Kind::Column {
                pending.extend(&now.uses);
            }
        }
        false
    }

    fn has_definition(&self, wanted: &Object, found: &Object) -> bool {
        let is_known = |id: &&ObjectId| {
            // A foreign key takes whichever unique index fits.
            self.wanted_schema.get(**id).is_some_and(|used| !matches!(used.kind, Kind::Index | Kind::Constraint))
        };
        let uses = |object: &Object| object.uses.iter().filter(is_known).copied().collect::<BTreeSet<_>>();
        if self.is_replay() || uses(wanted) != uses(found) {
            return self.is_replay();
        }
        let reads_alike = |then: &Object| {
            let parts = ["definition", "expression", "query", "head", "type", "collation", "generated", "key"];
            parts.iter().all(|part| steady_words(then.text(part)) == steady_words(found.text(part)))
        };
        wanted.stamp == found.stamp
            || wordings(self.wanted_schema.objects(), &self.wanted_schema.lineages, wanted)
                .iter()
                .any(|(_, then)| reads_alike(then))
            || self.is_aged(wanted)
    }

    /// Whether a difference in this aspect is none.
    fn is_idle(&self, aspect: &Aspect, wanted: &Object, found: &Object) -> bool {
        let follows_table = wanted.owning_column().is_some();
        let is_old = wanted.row.is_empty();
        match aspect {
            Aspect::Name => wanted.kind == Kind::PublicationEntry,
            Aspect::Parent => follows_table,
            Aspect::Definition => self.has_definition(wanted, found),
            Aspect::Link(name) => {
                is_old && wanted.link(name).is_empty() && !["parents", "owned_by"].contains(&name.as_str())
            }
            Aspect::Facet(name) => match (name.as_str(), wanted.facet(name), found.facet(name)) {
                ("owner", ..) => follows_table,
                ("options" | "roles", Some(a), Some(b)) => sorted(a) == sorted(b),
                // Only newer servers name it.
                ("not_null", Some(a), Some(b)) => a.is_empty() || b.is_empty(),
                ("bound", Some(a), Some(b)) => steady_words(a) == steady_words(b),
                ("unmodelled", ..) => true,
                (_, None, _) if !name.starts_with("grant ") => {
                    is_old || self.is_replay() && name.starts_with("not_null_")
                }
                _ => name
                    .split(' ')
                    .nth(1)
                    .is_some_and(|grantee| name.starts_with("grant ") && found.facet("owner") == Some(grantee)),
            },
            Aspect::Row(key) => {
                let catalog = key.split(['.', ' ']).next().unwrap_or_default();
                let is_on_one_side = !wanted.row.contains_key(catalog) || !found.row.contains_key(catalog);
                let is_not_null = catalog == "pg_constraint" && matches!(wanted.kind, Kind::Column | Kind::Domain);
                is_old
                    || self.is_replay() && (differs_by_version(key) || is_not_null && is_on_one_side)
                    || class_of(key) == Class::Reference && self.is_aged(wanted)
            }
        }
    }

    fn is_in_order(&self, whole: &Object, found: &[&Object]) -> bool {
        let wanted = match whole.kind {
            Kind::Table if self.diff.order.tables.contains(&whole.id) => self.wanted_schema.columns_in_order(whole.id),
            Kind::Table if self.diff.make.contains(&whole.id) && self.diff.keeps_order && !self.is_replay() => {
                self.wanted_schema.columns_in_order(whole.id)
            }
            Kind::Enum if self.diff.make.contains(&whole.id) => self.wanted_schema.labels_in_order(whole.id),
            _ => return true,
        };
        let place = |part: &&Object| {
            let own = found.iter().find(|own| own.id == part.id)?;
            Some(own.text("order").parse::<f32>().unwrap_or(own.address().2 as f32))
        };
        wanted.iter().filter_map(place).is_sorted()
    }

    /// What was proved, or else each difference in words.
    pub fn check(&self, found: &[Arc<Object>]) -> Result<Proved, Vec<String>> {
        let wanted_schema = self.wanted_schema;
        let found = self.identify(found);
        let mut units: BTreeMap<ObjectId, Vec<&Object>> = self.units.iter().map(|unit| (*unit, Vec::new())).collect();
        found.iter().for_each(|object| units.entry(object.unit).or_default().push(object));
        let mut proved = Proved::default();
        let mut differences = Vec::new();
        for (unit, parts) in &units {
            for wanted in wanted_schema.within(*unit) {
                if parts.iter().all(|own| own.id != wanted.id) && !self.follows_later_work(wanted) {
                    differences.push(format!("{} is missing", wanted_schema.label(wanted.id)));
                }
            }
            for own in parts {
                let Some(wanted) = wanted_schema.get(own.id) else {
                    if !self.follows_later_work(own) {
                        let within = wanted_schema.get(*unit).map(|_| format!(" of {}", wanted_schema.label(*unit)));
                        differences.push(format!(
                            "{} {}{} should not be there",
                            own.noun(),
                            own.name,
                            within.unwrap_or_default()
                        ));
                    }
                    continue;
                };
                let differing =
                    Aspect::differing(wanted, own).into_iter().filter(|aspect| !self.is_idle(aspect, wanted, own));
                let mut aspects: Vec<String> = differing.map(|aspect| aspect.noun()).collect();
                if !self.is_in_order(wanted, parts) {
                    aspects.push("order".into());
                }
                aspects.dedup();
                if aspects.is_empty() {
                    proved.objects += 1;
                    proved.without_catalog_rows += u64::from(wanted.row.is_empty() && !own.row.is_empty());
                } else if !self.follows_later_work(wanted) {
                    differences.push(format!("{} differs in {}", wanted_schema.label(own.id), words::list(aspects)));
                }
            }
        }
        if differences.is_empty() { Ok(proved) } else { Err(differences) }
    }
}
