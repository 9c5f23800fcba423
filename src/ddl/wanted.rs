//! The whole schema without the selected commands: the live one, but for the lineages that they touched.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::lineages::{Lineages, title};
use super::merge::{Aspect, merge};
use crate::journal::View;
use crate::model::name::shown;
use crate::model::{EventId, Object, ObjectId, ObjectKind, Objects, Oid, Xid};
use crate::repair::{EventClasses, Policy, Settled};

/// A conflict that concerns an object or a whole table rather than one row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SchemaConflict {
    /// `definition_changed`, `depends`, `name_taken`, `later_data`, `value_missing` or `rows_unfit`; or a doubt, such as `other_unit`.
    pub kind: String,
    /// Such as `column public.orders.note`.
    pub object: String,
    /// Follows the object in a sentence.
    pub problem: String,
    pub later_xids: Vec<Xid>,
    /// Null while it stands in the undo's way.
    pub settled: Option<Settled>,
    pub hint: String,
    /// Whether some `--on-conflict` policy could settle it, so that a preview should try them.
    #[serde(skip)]
    pub is_settleable: bool,
}

impl SchemaConflict {
    pub fn new(kind: &str, object: String, problem: String, hint: &str) -> Self {
        Self {
            kind: kind.into(),
            object,
            problem,
            later_xids: Vec::new(),
            settled: None,
            hint: hint.into(),
            is_settleable: false,
        }
    }

    pub fn describe(&self) -> String {
        match self.later_xids.as_slice() {
            [] => format!("{} {}", self.object, self.problem),
            xids => format!("{} {}, by transaction {}", self.object, self.problem, crate::model::words::list(xids)),
        }
    }
}

pub struct WantedSchema {
    pub view: View,
    pub lineages: Lineages,
    /// The first event that matters.
    pub start: EventId,
    /// The lineages that a selected command changed, with the last such command. `None`: it should not exist.
    pub changed: BTreeMap<ObjectId, (Option<Object>, EventId)>,
    /// The partitioned tables that are made again around their partitions, since a column of their key must move.
    pub remade: BTreeSet<ObjectId>,
    pub schema_conflicts: Vec<SchemaConflict>,
    pub warnings: Vec<String>,
}

/// For a selected command, the tables that the selection leaves out of it.
pub type LeftOutTables = BTreeMap<EventId, Vec<Oid>>;

impl WantedSchema {
    /// The live schema.
    pub fn unchanged(view: &View) -> Self {
        let (changed, remade, schema_conflicts, warnings) = Default::default();
        Self {
            view: view.clone(),
            lineages: Lineages::of_undos(view),
            start: EventId::MAX,
            changed,
            remade,
            schema_conflicts,
            warnings,
        }
    }

    pub fn new(view: &View, classes: &EventClasses, spared: &LeftOutTables, policy: Policy) -> Self {
        let objects = &view.catalog().objects;
        let mut wanted_schema =
            Self { lineages: Lineages::with_namesakes(view, classes), start: classes.start, ..Self::unchanged(view) };
        let counts = |at: EventId, lineage: ObjectId| {
            let object = objects.near(lineage, at);
            let owner = object.and_then(|object| object.link("owned_by").first().or(object.parent.as_ref()));
            let tables = [object.map(|object| object.unit.1), owner.map(|owner| owner.1)];
            objects.commands.contains_key(&at)
                && classes.selected.has(at)
                && spared.get(&at).is_none_or(|spared| !tables.iter().flatten().any(|table| spared.contains(table)))
        };
        let touched = objects.changes_from(classes.start).flat_map(|(at, ids)| {
            ids.iter().filter(move |id| counts(at, **id) || classes.unseen.contains(&(at, **id)))
        });
        for lineage in touched.map(|id| wanted_schema.lineages.of(*id)).collect::<BTreeSet<_>>() {
            let merged = merge(objects, &wanted_schema.lineages, (classes, policy), lineage, |at| counts(at, lineage));
            let doomed = merged.object.is_none();
            wanted_schema.changed.insert(lineage, (merged.object, merged.cause));
            merged
                .clashes
                .into_iter()
                .for_each(|(aspect, xid)| wanted_schema.clash(lineage, &aspect, xid, doomed, policy));
        }
        wanted_schema.follow_parents();
        wanted_schema.follow_attachments();
        while wanted_schema.settle_dependents(policy) {}
        wanted_schema
    }

    fn clash(&mut self, lineage: ObjectId, aspect: &Aspect, xid: Xid, doomed: bool, policy: Policy) {
        // Going back over two conversions would take the later one's values for the old type's.
        let retyped = *aspect == Aspect::Definition && self.any(lineage).is_some_and(|o| o.kind == ObjectKind::Column);
        let (problem, hint) = match doomed {
            true => (
                format!("would be dropped, but its {} changed later", aspect.noun()),
                "drop it even so with --on-conflict overwrite",
            ),
            false => (
                format!("had its {} changed again", aspect.noun()),
                "keep the later change with --on-conflict keep-later, or select that transaction too",
            ),
        };
        let settled = match policy {
            Policy::Overwrite if doomed || !retyped => Some(Settled::Overwritten),
            _ => (policy.keeps_later() && !doomed).then_some(Settled::KeptLater),
        };
        let schema_conflict = SchemaConflict {
            later_xids: vec![xid],
            settled,
            is_settleable: true,
            ..SchemaConflict::new("definition_changed", self.label(lineage), problem, hint)
        };
        self.schema_conflicts.extend(Some(schema_conflict).filter(|new| !self.schema_conflicts.contains(new)));
    }

    /// A child that comes back has the columns of its parent, whatever has happened to those since.
    fn follow_parents(&mut self) {
        let inherited = |object: &Object| object.kind == ObjectKind::Column && object.facet("inherited").is_some();
        let lineages: Vec<_> =
            self.changed.keys().filter(|lineage| self.get(**lineage).is_some_and(inherited)).copied().collect();
        for lineage in lineages {
            let Some(origin) = self.origin(lineage) else { continue };
            if self.live(lineage).is_some() {
                continue;
            }
            let name = self.get(origin).map(|origin| origin.name.clone());
            let (wanted, _) = self.changed.get_mut(&lineage).expect("just listed");
            *wanted = wanted.take().zip(name).map(|(object, name)| Object { name, ..object });
        }
    }

    /// What a partition has from its parent's index or key goes if that goes, or if it leaves the parent. What the parent
    /// only adopted stays, as the partition's own. An index that a failed build left is not made again.
    fn follow_attachments(&mut self) {
        let mut changed = Vec::new();
        let candidates = self.objects().current().take_while(|_| !self.changed.is_empty()).map(|object| object.id);
        for object in candidates.chain(self.changed.keys().copied()).filter_map(|lineage| self.get(lineage)) {
            let is_partitioned = || self.any(object.unit).is_some_and(|table| !table.text("key").is_empty());
            if object.facet("invalid").is_some() && self.live(object.id).is_none() && !is_partitioned() {
                changed.push((object.id, None, object.id));
            }
            let [above] = *object.link("attached") else { continue };
            let Some(table) = self.get(object.unit) else { continue };
            if self.get(above).is_some_and(|above| table.link("parents") == [above.unit]) || self.any(above).is_none() {
                continue;
            }
            let first = self.objects().near(self.lineages.members(object.id)[0].0, 0);
            let mut own = Object { row: Default::default(), ..object.clone() };
            own.links.remove("attached");
            own.facets.remove("inherited");
            let was_adopted = first.is_some_and(|first| first.facet("inherited").is_none());
            changed.push((object.id, was_adopted.then_some(own), above));
        }
        for (lineage, wanted, above) in changed {
            let unit = self.any(lineage).map_or(lineage, |object| object.unit);
            let cause =
                [lineage, above, unit].iter().find_map(|id| self.changed.get(id)).map_or(0, |(_, cause)| *cause);
            self.changed.insert(lineage, (wanted, cause));
        }
    }

    /// The extension whose script makes the object. That is not so for what a user has added to one of its tables.
    pub fn extension_of(&self, object: &Object) -> Option<ObjectId> {
        let whole = self.any(self.lineages.of(object.unit))?;
        let maker = |id: ObjectId| self.objects().states(id).first().map(|first| first.xid);
        whole
            .link("extension")
            .first()
            .map(|own| self.lineages.of(*own))
            .filter(|_| maker(object.id) == maker(whole.id))
    }

    /// Adding a label may renumber the others, so all numbers are taken from one moment: the last of the type that there
    /// was when the selected work began.
    pub fn labels_in_order(&self, whole: ObjectId) -> Vec<&Object> {
        let members = self.lineages.members(whole);
        let member = members.iter().rfind(|(_, from)| *from < self.start).map_or(whole, |(member, _)| *member);
        let order = |label: &Object| {
            let mut states = self
                .lineages
                .members(label.id)
                .into_iter()
                .filter_map(|(own, _)| self.objects().near(own, EventId::MAX));
            let then = states.rfind(|then| then.unit == member).map_or(label, |then| &**then);
            then.text("order").parse::<f32>().unwrap_or_default()
        };
        let mut labels = self.within(whole);
        labels.retain(|part| part.kind == ObjectKind::Label);
        labels.sort_by(|a, b| order(a).total_cmp(&order(b)));
        labels
    }

    /// The column of the topmost parent that an inherited column comes from.
    pub fn origin(&self, column: ObjectId) -> Option<ObjectId> {
        let states = self.objects().states(column);
        let (since, then) = states.iter().rev().find_map(|state| Some((state.since, state.object.as_ref()?)))?;
        let from_parent = |parent: &ObjectId| {
            let members = self.lineages.members(*parent).into_iter().rev();
            let def =
                members.filter_map(|(member, _)| self.view.catalog().versions_from(member.1, since).first()).next()?;
            Some(self.lineages.of(ObjectId::column(def.def.oid, def.def.column_named(&then.name)?.number)))
        };
        let parent = self.get(self.lineages.of(then.unit))?.link("parents").iter().find_map(from_parent)?;
        Some(self.origin(parent).unwrap_or(parent))
    }

    /// Finds objects that need something which should not exist. Returns whether it gave any up.
    fn settle_dependents(&mut self, policy: Policy) -> bool {
        let any_doomed =
            self.changed.iter().any(|(lineage, (wanted, _))| wanted.is_none() && self.live(*lineage).is_some());
        let untouched = self.objects().current().take_while(|_| any_doomed).map(|object| object.id);
        let lineages: BTreeSet<ObjectId> = self.changed.keys().copied().chain(untouched).collect();
        let lacks = |id: &&ObjectId| self.get(**id).is_none() && self.any(**id).is_some();
        let stranded = lineages.into_iter().filter_map(|lineage| {
            let object = self.get(lineage)?;
            let needed =
                *object.parent.iter().chain(&object.uses).chain(object.links.values().flatten()).find(lacks)?;
            // It would have gone along with a later DROP, with no CASCADE.
            let goes_along = object.unit != lineage
                && self
                    .any(needed)
                    .is_some_and(|needed| needed.unit == object.unit || self.lineages.of(needed.unit) == object.unit)
                || object.kind == ObjectKind::Identity
                || object.link("parents").iter().chain(object.link("owned_by")).any(|id| *id == needed);
            Some((
                lineage,
                needed,
                goes_along,
                object.facet("inherited").is_some() || self.extension_of(object).is_some(),
            ))
        });
        let mut any = false;
        for (lineage, needed, goes_along, inherited) in stranded.collect::<Vec<_>>() {
            let label = self.label(lineage);
            let other = self.label(needed);
            let since = |id| self.objects().states(id).first().map(|state| state.xid);
            let is_part = self.get(lineage).and_then(|o| o.parent).is_some_and(|parent| parent == needed)
                && self.live(needed).is_none();
            let schema_conflict = if self.live(lineage).is_some() && self.live(needed).is_some() {
                let problem = format!("was made later and needs {other}, which the undo would drop");
                let is_data = self
                    .live(lineage)
                    .is_some_and(|object| matches!(object.kind, ObjectKind::Table | ObjectKind::Column));
                let settled = (policy == Policy::Overwrite && !is_data).then_some(Settled::Overwritten);
                let hint = "select that transaction too, or drop both with --on-conflict overwrite";
                (!inherited && since(lineage) != since(needed)).then(|| SchemaConflict {
                    later_xids: since(lineage).into_iter().collect(),
                    settled,
                    is_settleable: true,
                    ..SchemaConflict::new("depends", label, problem, hint)
                })
            } else if self.live(lineage).is_none() && (goes_along || is_part) {
                self.warnings
                    .extend((!is_part).then(|| format!("{label} stays dropped, as {other} was dropped later")));
                None
            } else {
                let later_xids = self.objects().states(needed).last().map(|state| state.xid).into_iter().collect();
                let settled = (policy.keeps_later() && self.live(lineage).is_none()).then_some(Settled::KeptLater);
                let hint = "select that transaction too, or leave the object dropped with --on-conflict keep-later";
                Some(SchemaConflict {
                    later_xids,
                    settled,
                    is_settleable: true,
                    ..SchemaConflict::new("depends", label, format!("needs {other}, which was dropped later"), hint)
                })
            };
            self.schema_conflicts.extend(schema_conflict);
            let cause = [lineage, needed].iter().find_map(|id| self.changed.get(id)).map_or(0, |(_, cause)| *cause);
            self.changed.insert(lineage, (None, cause));
            any = true;
        }
        any
    }

    pub fn objects(&self) -> &Objects {
        &self.view.catalog().objects
    }

    pub fn live(&self, lineage: ObjectId) -> Option<&Object> {
        self.objects().now(lineage).map(|object| &**object)
    }

    /// As it should be.
    pub fn get(&self, lineage: ObjectId) -> Option<&Object> {
        self.changed.get(&lineage).map_or_else(|| self.live(lineage), |(wanted, _)| wanted.as_ref())
    }

    /// As it should be, or else as it last was.
    pub fn any(&self, lineage: ObjectId) -> Option<&Object> {
        self.get(lineage).or_else(|| self.objects().near(lineage, EventId::MAX).map(|object| &**object))
    }

    /// What should be in a unit, in the order of its catalog.
    pub fn within(&self, unit: ObjectId) -> Vec<&Object> {
        let members =
            self.lineages.members(unit).into_iter().flat_map(|(member, _)| self.objects().ever_within(member));
        let mut seen = BTreeSet::new();
        members
            .map(|id| self.lineages.of(id))
            .filter(|lineage| seen.insert(*lineage))
            .filter_map(|lineage| self.get(lineage))
            .collect()
    }

    /// The selection made it, and it should go.
    pub fn is_doomed(&self, lineage: ObjectId) -> bool {
        self.changed.get(&lineage).is_some_and(|(wanted, _)| wanted.is_none())
    }

    /// The names that lead to the object once the undo is done.
    pub fn place(&self, lineage: ObjectId) -> Vec<String> {
        let Some(object) = self.any(lineage) else { return Vec::new() };
        let mut place = object.parent.map(|parent| self.place(self.lineages.of(parent))).unwrap_or_default();
        place.push(title(object));
        place
    }

    /// For people, such as `column public.orders.note`.
    pub fn label(&self, lineage: ObjectId) -> String {
        let Some(object) = self.any(lineage) else { return "an unknown object".into() };
        if object.kind == ObjectKind::Other {
            let schema =
                object.parent.and_then(|schema| self.any(schema)).map(|schema| format!("{}.", shown(&schema.name)));
            return format!(
                "{} {}{}{}",
                object.noun(),
                schema.unwrap_or_default(),
                object.name,
                object.text("arguments")
            );
        } else if object.kind <= ObjectKind::Defaults {
            return "the database".into();
        }
        let names = self.place(lineage).into_iter().filter(|name| !name.is_empty());
        let names: Vec<_> =
            names.map(|name| if object.kind == ObjectKind::Function { name } else { shown(&name) }).collect();
        format!("{} {}", object.noun(), names.join("."))
    }
}
