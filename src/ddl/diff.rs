//! Sorts the differences between the live schema and the target by what must be done about each.

use std::collections::{BTreeMap, BTreeSet};

use super::merge::{Aspect, same_definition};
use super::wanted::WantedSchema;
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{EventId, Object, ObjectId, ObjectKind as Kind};

#[derive(Default)]
pub struct ReplayContext {
    /// Added columns, each with the value that the source's older rows got.
    pub given: BTreeMap<ObjectId, Option<String>>,
    /// Columns that get another type, each with its USING expression if it needs one.
    pub converted: BTreeMap<ObjectId, Option<Sql>>,
    /// The names that the source's columns had for those expressions.
    pub names: Vec<(ObjectId, String)>,
    pub time_zone: String,
    pub labels: BTreeSet<ObjectId>,
    pub restarts: Vec<(ObjectId, i128)>,
    pub refreshed: Vec<ObjectId>,
}

impl ReplayContext {
    pub fn alters(&self, object: &Object) -> bool {
        object.kind == Kind::View || self.converted.contains_key(&object.id)
    }
}

/// The operator's expression for each NOT NULL column that later rows lack.
pub type Fills = BTreeMap<ObjectId, Sql>;

#[derive(Default)]
pub struct SchemaDiff {
    /// Live objects to drop, and objects to make. One that cannot be altered in place is in both.
    pub remove: BTreeSet<ObjectId>,
    pub make: BTreeSet<ObjectId>,
    /// Columns that get their type only after the rows are written, with the type that they have meanwhile.
    pub retype: BTreeMap<ObjectId, Sql>,
    pub fills: Fills,
    /// The selected commands that cannot be reversed, and why.
    pub irreversible: BTreeMap<EventId, String>,
    /// For each object, the selected command behind the work on it.
    pub causes: BTreeMap<ObjectId, EventId>,
    /// Set when a command is replayed rather than undone.
    pub replay_context: Option<ReplayContext>,
}

pub const INTEGERS: [&str; 3] = ["smallint", "integer", "bigint"];

/// A type that holds both the old values and the later ones, and prints them as they were printed.
fn meanwhile(live: &Object, wanted: &Object) -> Sql {
    match [live.text("base"), wanted.text("base")] {
        both if both.iter().all(|base| INTEGERS.contains(base)) => "bigint".into(),
        [old, new] if old == new && live.uses.is_empty() && wanted.uses.is_empty() => live.sql("base"),
        _ => "text".into(),
    }
}

fn is_generated(object: &Object) -> bool {
    !object.text("generated").is_empty()
}

impl SchemaDiff {
    pub fn new(wanted_schema: &WantedSchema, fills: Fills, replay_context: Option<ReplayContext>) -> Self {
        let mut diff = Self { fills, replay_context, ..Self::default() };
        for (lineage, (wanted, cause)) in &wanted_schema.changed {
            diff.causes.insert(*lineage, *cause);
            match (wanted_schema.live(*lineage), wanted) {
                (None, None) => {}
                (None, Some(_))
                    if diff
                        .replay_context
                        .as_ref()
                        .is_some_and(|replay_context| replay_context.labels.contains(lineage)) => {}
                (Some(_), None) => _ = diff.remove.insert(*lineage),
                (None, Some(wanted)) => diff.restore(wanted_schema, wanted),
                (Some(live), Some(wanted)) => diff.compare(wanted_schema, live, wanted),
            }
        }
        // PostgreSQL can drop no label, and cannot use a new one in the transaction that added it.
        for lineage in diff.remove.union(&diff.make).copied().collect::<Vec<_>>() {
            let Some(part) =
                wanted_schema.any(lineage).filter(|part| matches!(part.kind, Kind::Label | Kind::Attribute))
            else {
                continue;
            };
            if let Some(whole) = wanted_schema
                .get(wanted_schema.lineages.of(part.unit))
                .filter(|whole| wanted_schema.live(whole.id).is_some())
            {
                diff.causes.insert(whole.id, diff.causes[&lineage]);
                diff.rebuild(wanted_schema, whole);
            }
        }
        while !(diff.remove.is_empty() && diff.retype.is_empty() && diff.fills.is_empty()) && diff.spread(wanted_schema)
        {
        }
        diff
    }

    fn refuse(&mut self, wanted_schema: &WantedSchema, lineage: ObjectId, why: &str) {
        self.irreversible
            .entry(self.causes[&lineage])
            .or_insert_with(|| format!("{} {why}", wanted_schema.label(lineage)));
    }

    fn restore(&mut self, wanted_schema: &WantedSchema, wanted: &Object) {
        self.make.insert(wanted.id);
        if let Some(what) = wanted.facet("unmodelled") {
            self.refuse(wanted_schema, wanted.id, &format!("has {what}, of which walback keeps no definition"));
        }
        if self.replay_context.as_ref().is_some_and(|replay_context| replay_context.given.contains_key(&wanted.id)) {
            return;
        }
        let holds_rows =
            |other: &std::sync::Arc<Object>| other.kind == Kind::Column && other.uses.contains(&wanted.unit);
        if wanted.kind == Kind::Column
            && wanted_schema.live(wanted.unit).is_some()
            && wanted_schema.objects().current().any(holds_rows)
        {
            self.refuse(
                wanted_schema,
                wanted.id,
                "was also part of the values in another column, which has its table's row type",
            );
        }
        // A domain may forbid the NULL that a new column starts with.
        let of_domain =
            wanted.uses.iter().any(|used| wanted_schema.get(*used).is_some_and(|used| used.kind == Kind::Domain));
        if wanted.kind == Kind::Column
            && of_domain
            && !is_generated(wanted)
            && wanted_schema.live(wanted.unit).is_some()
        {
            self.retype.insert(wanted.id, "text".into());
        }
    }

    fn compare(&mut self, wanted_schema: &WantedSchema, live: &Object, wanted: &Object) {
        for aspect in Aspect::differing(live, wanted) {
            match (&aspect, wanted.kind) {
                (Aspect::Definition, Kind::Function) if live.text("interface") == wanted.text("interface") => {}
                (Aspect::Definition, _)
                    if self.replay_context.as_ref().is_some_and(|replay_context| replay_context.alters(wanted)) => {}
                (Aspect::Definition, _) => self.rebuild(wanted_schema, wanted),
                (Aspect::Facet(name), _) if ["unmodelled", "version"].contains(&name.as_str()) => {
                    self.refuse(wanted_schema, wanted.id, "was changed in a way that walback cannot reverse or repeat");
                }
                (Aspect::Facet(name), Kind::Constraint) if name == "unvalidated" && wanted.facet(name).is_some() => {
                    self.rebuild(wanted_schema, wanted);
                }
                // A partition's own index goes when the parent's index that adopted it does.
                (Aspect::Facet(name), Kind::Index | Kind::Constraint)
                    if name == "inherited" && live.facet(name).is_some() =>
                {
                    let parents = |table: Option<&Object>| table.map(|table| table.link("parents").to_vec());
                    if parents(wanted_schema.live(live.unit)) == parents(wanted_schema.get(live.unit)) {
                        self.rebuild(wanted_schema, wanted);
                    }
                }
                _ => {}
            }
        }
    }

    fn rebuild(&mut self, wanted_schema: &WantedSchema, wanted: &Object) {
        match wanted.kind {
            Kind::Column if !is_generated(wanted) => {
                let live = wanted_schema.live(wanted.id).expect("only what is live is rebuilt");
                self.retype.insert(wanted.id, meanwhile(live, wanted));
            }
            Kind::Table | Kind::Extension => {
                self.refuse(wanted_schema, wanted.id, "would have to be made anew, and all that it holds with it");
            }
            _ => {
                self.remove.insert(wanted.id);
                self.make.insert(wanted.id);
            }
        }
    }

    /// Rebuilds what depends on something that is dropped or retyped. Returns whether there was any.
    fn spread(&mut self, wanted_schema: &WantedSchema) -> bool {
        let size = |diff: &Self| diff.remove.len() + diff.retype.len();
        let before = size(self);
        for live in wanted_schema.objects().current().filter(|live| wanted_schema.get(live.id).is_some()) {
            let wanted = wanted_schema.get(live.id).expect("just checked");
            let shaken = |id: &&ObjectId| {
                let retyped =
                    self.retype.get(id).is_some_and(|meanwhile| live.kind != Kind::Identity || meanwhile != "bigint");
                // The filled values are written with foreign keys off, so those are checked by adding them again.
                let filled = self.fills.contains_key(id) && live.kind == Kind::Constraint && live.text("type") != "c";
                let is_schema = || wanted_schema.any(**id).is_some_and(|object| object.kind == Kind::Schema);
                **id != live.id && (self.remove.contains(id) && !is_schema() || retyped || filled)
            };
            let needs = live.uses.iter().chain(&live.parent).find(shaken);
            let Some(needed) = needs else { continue };
            if self.remove.contains(&live.id) {
                continue;
            }
            let cause = self.causes.get(needed).copied().unwrap_or_default();
            self.causes.entry(live.id).or_insert(cause);
            let is_composite = wanted_schema.live(*needed).is_some_and(|needed| needed.kind == Kind::Type);
            if live.kind == Kind::Column && is_composite && same_definition(live, wanted) {
                self.refuse(wanted_schema, live.id, "holds values of a composite type whose attributes were changed");
            }
            self.rebuild(wanted_schema, wanted);
        }
        size(self) > before
    }

    pub fn is_rebuilt(&self, lineage: ObjectId) -> bool {
        self.remove.contains(&lineage) && self.make.contains(&lineage)
    }
}

impl WantedSchema {
    /// The type that a column should have, without a length, under the name that it should have.
    pub fn base_type(&self, column: &Object) -> Sql {
        let is_type =
            |used: &&Object| matches!(used.kind, Kind::Enum | Kind::Domain | Kind::Type | Kind::Table | Kind::View);
        let named = column.uses.iter().filter_map(|used| self.get(*used)).find(is_type);
        match named.filter(|named| !is_generated(column) && !named.text("definition").starts_with("range")) {
            None => column.sql("base"),
            Some(named) => {
                let name = self.place(named.id).iter().map(|part| quote(part)).joined(".");
                sql!("{name}{}", if column.text("base").ends_with("[]") { "[]" } else { "" }, name)
            }
        }
    }

    /// The default or the identity that a column should have, or else the default of its domain.
    pub fn supplier(&self, column: &Object) -> Option<&Object> {
        let is_its = |object: &&Object| object.parent == Some(column.id);
        let default = self.within(column.unit).into_iter().find(is_its);
        let live = || self.objects().current().filter(|o| o.kind == Kind::Identity).filter_map(|o| self.get(o.id));
        let restored = self.changed.values().filter_map(|(wanted, _)| wanted.as_ref());
        let of_domain = || {
            if column.text("base").ends_with("[]") {
                return None;
            }
            let domains = column.uses.iter().filter_map(|used| self.get(*used));
            let parts = domains.filter(|used| used.kind == Kind::Domain).flat_map(|domain| self.within(domain.id));
            parts.into_iter().find(|part| part.kind == Kind::Default)
        };
        default
            .or_else(|| restored.chain(live().take_while(|_| column.facet("not_null").is_some())).find(is_its))
            .or_else(of_domain)
    }
}
