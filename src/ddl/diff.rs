//! Sorts the differences between the live schema and the target by what must be done about each.

use std::collections::{BTreeMap, BTreeSet};

use super::merge::{Aspect, same_definition};
use super::order::ColumnOrder;
use super::wanted::WantedSchema;
use crate::catalog::{Class, class_of};
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{EventId, Object, ObjectId, ObjectKind as Kind, SessionSettings};

#[derive(Default)]
pub struct ReplayContext {
    /// Added columns, each with the value that the source's older rows got.
    pub given: BTreeMap<ObjectId, Option<String>>,
    /// Columns that get another type, each with its USING expression if it needs one.
    pub converted: BTreeMap<ObjectId, Option<Sql>>,
    /// The names that the source's columns had for those expressions.
    pub names: Vec<(ObjectId, String)>,
    pub settings: SessionSettings,
    pub labels: BTreeSet<ObjectId>,
    pub restarts: Vec<(ObjectId, i128)>,
    pub refreshed: Vec<ObjectId>,
    /// It set or dropped a default without ONLY, and so reaches children that the source no longer has.
    pub hands_defaults_down: bool,
    /// The tables whose columns the command put in another order.
    pub reordered: BTreeSet<ObjectId>,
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
    /// Whether a column that comes back gets its place, and what that takes.
    pub keeps_order: bool,
    pub order: ColumnOrder,
    /// The functions that will give other results, so that what is stored from them must be computed anew.
    recomputed: BTreeSet<ObjectId>,
    /// By name, the triggers of partitioned tables that are dropped and made again.
    pub rebuilt_triggers: BTreeSet<String>,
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

/// The journal has no description of those schemas, so no statement can name them.
fn lies_in_a_system_schema(wanted_schema: &WantedSchema, object: &Object) -> bool {
    object.kind != Kind::Extension && object.parent.is_some_and(|schema| wanted_schema.any(schema).is_none())
}

impl SchemaDiff {
    /// Also decides which partitioned tables must be made again.
    pub fn for_undo(wanted_schema: &mut WantedSchema, fills: &Fills, keeps_order: bool) -> Self {
        loop {
            let diff = Self::new(wanted_schema, fills.clone(), None, keeps_order);
            if diff.order.rekeyed.is_empty() {
                return diff;
            }
            wanted_schema.remade.extend(diff.order.rekeyed);
        }
    }

    pub fn new(
        wanted_schema: &WantedSchema,
        fills: Fills,
        replay_context: Option<ReplayContext>,
        keeps_order: bool,
    ) -> Self {
        let mut diff = Self { fills, replay_context, keeps_order, ..Self::default() };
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
        diff.remake_tables(wanted_schema);
        diff.follow_callers(wanted_schema);
        loop {
            diff.place_columns(wanted_schema);
            diff.reach_wholes(wanted_schema);
            let is_quiet = diff.remove.is_empty()
                && diff.retype.is_empty()
                && diff.fills.is_empty()
                && diff.order.moved.is_empty()
                && diff.recomputed.is_empty();
            if is_quiet || !diff.spread(wanted_schema) {
                break;
            }
        }
        if diff.replay_context.is_none() {
            diff.refuse_undescribed(wanted_schema);
        }
        diff
    }

    /// Where a unit differs only in its catalog rows, no statement would change it. This tells the preview what the
    /// proof would find.
    fn refuse_undescribed(&mut self, wanted_schema: &WantedSchema) {
        let mut undescribed = Vec::new();
        let mut acted_on = BTreeSet::new();
        for lineage in self.causes.keys() {
            let Some(object) = wanted_schema.any(*lineage) else { continue };
            let both = wanted_schema.live(*lineage).zip(wanted_schema.get(*lineage));
            match both.map(|(live, wanted)| Aspect::differing(live, wanted)) {
                Some(aspects)
                    if aspects.iter().all(|own| matches!(own, Aspect::Row(_))) && !self.make.contains(lineage) =>
                {
                    let is_part = object.unit != object.id && !object.row.is_empty();
                    undescribed.extend(aspects.first().filter(|_| is_part).map(|aspect| (object, aspect.noun())));
                }
                _ => _ = acted_on.insert(wanted_schema.lineages.of(object.unit)),
            }
        }
        for (object, what) in undescribed.into_iter().filter(|(object, _)| !acted_on.contains(&object.unit)) {
            self.refuse(wanted_schema, object.id, &format!("was changed in {what}, which walback cannot restore"));
        }
    }

    fn remake_tables(&mut self, wanted_schema: &WantedSchema) {
        let cause = self.causes.values().max().copied().unwrap_or_default();
        for table in &wanted_schema.remade {
            let partitions = wanted_schema.objects().current().filter(|own| own.link("parents") == [*table]);
            for part in partitions.map(|own| own.id).chain([*table]).flat_map(|own| wanted_schema.within(own)) {
                self.causes.entry(part.id).or_insert(cause);
                if part.unit == *table {
                    self.make.insert(part.id);
                    self.remove.extend(wanted_schema.live(part.id).map(|live| live.id));
                }
            }
        }
    }

    /// The catalog does not say which functions a body calls, so any that has the name in it counts.
    fn follow_callers(&mut self, wanted_schema: &WantedSchema) {
        let mut pending: Vec<ObjectId> = self.recomputed.iter().copied().collect();
        while let Some(called) = pending.pop() {
            let name = wanted_schema.live(called).map(|function| function.name.to_lowercase()).unwrap_or_default();
            for caller in wanted_schema.objects().current().filter(|object| object.kind == Kind::Function) {
                if caller.text("definition").to_lowercase().contains(&name) && self.recomputed.insert(caller.id) {
                    let cause = self.causes[&called];
                    self.causes.entry(caller.id).or_insert(cause);
                    pending.push(caller.id);
                }
            }
        }
    }

    fn place_columns(&mut self, wanted_schema: &WantedSchema) {
        let returns = |lineage: &&ObjectId| self.make.contains(lineage) || wanted_schema.has_lost_its_place(**lineage);
        let columns = self
            .causes
            .keys()
            .filter(returns)
            .filter_map(|lineage| wanted_schema.get(*lineage))
            .filter(|own| own.kind == Kind::Column);
        let mut tables = match &self.replay_context {
            Some(replay_context) => replay_context.reordered.clone(),
            None => columns.take_while(|_| self.keeps_order).map(|column| column.unit).collect(),
        };
        tables.retain(|table| wanted_schema.live(*table).is_some() && !self.make.contains(table));
        self.order = ColumnOrder::new(wanted_schema, &tables, &self.make);
        let cause = self.causes.values().max().copied().unwrap_or_default();
        let generated: Vec<_> = self
            .order
            .moved
            .iter()
            .filter_map(|column| wanted_schema.get(*column))
            .filter(|own| is_generated(own))
            .collect();
        self.order.moved.iter().for_each(|column| _ = self.causes.entry(*column).or_insert(cause));
        if !generated.is_empty() {
            generated.into_iter().for_each(|column| self.rebuild(wanted_schema, column));
            return self.place_columns(wanted_schema);
        }
        let mut early = Vec::new();
        for tail in self.order.tails.values() {
            let columns = tail.iter().rev().filter_map(|column| wanted_schema.get(*column));
            early.extend(
                columns
                    .skip_while(|column| is_generated(column))
                    .filter(|column| is_generated(column))
                    .map(|column| (column, tail)),
            );
        }
        let is_ready = |(column, tail): &(&Object, &Vec<ObjectId>)| {
            let later = &tail[tail.iter().position(|own| *own == column.id).unwrap_or(0) + 1..];
            column.uses.iter().all(|used| !later.contains(used) && !self.retype.contains_key(used))
        };
        let unready: Vec<&Object> = early.iter().filter(|early| !is_ready(early)).map(|(column, _)| *column).collect();
        for column in unready {
            self.order.obstruct(wanted_schema, column, "it is computed from a column that comes back after it");
        }
    }

    /// A part that cannot change alone takes its whole along.
    fn reach_wholes(&mut self, wanted_schema: &WantedSchema) {
        for lineage in self.causes.keys().copied().collect::<Vec<_>>() {
            let cause = self.causes[&lineage];
            let Some(object) = wanted_schema.any(lineage) else { continue };
            let unit = wanted_schema.lineages.of(object.unit);
            let is_typed = wanted_schema.live(unit).is_some_and(|table| !table.link("type").is_empty());
            if object.kind == Kind::Column && is_typed {
                self.causes.entry(unit).or_insert(cause);
            }
            let comes_or_goes = self.make.contains(&lineage) != self.remove.contains(&lineage);
            let extension =
                object.link("extension").first().map(|own| wanted_schema.lineages.of(*own)).filter(|_| comes_or_goes);
            // An attached index leaves its parent's only by being dropped with it.
            let live_above = wanted_schema.live(lineage).and_then(|live| live.link("attached").first());
            let leaves = self.remove.contains(&lineage)
                || wanted_schema.get(lineage).is_some_and(|own| own.link("attached").first() != live_above);
            let above = live_above.copied().filter(|_| leaves && !wanted_schema.staying_parents(unit).is_empty());
            for whole in extension.into_iter().chain(above) {
                if wanted_schema.live(whole).is_some() && wanted_schema.get(whole).is_some() {
                    self.causes.entry(whole).or_insert(cause);
                    self.remove.insert(whole);
                    self.make.insert(whole);
                }
            }
        }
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
        if lies_in_a_system_schema(wanted_schema, wanted) {
            self.refuse(wanted_schema, wanted.id, "lies in a schema of the system");
        }
        let lost = wanted.row.keys().find(|key| class_of(key) == Class::Irreversible);
        if let Some(key) = lost {
            self.refuse(wanted_schema, wanted.id, &format!("has {key}, which walback cannot restore"));
        } else if wanted.kind == Kind::Other && wanted.text("definition").is_empty() {
            self.refuse(wanted_schema, wanted.id, "is of a kind that walback keeps no definition of");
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
                (Aspect::Row(key), _) if !wanted.row.is_empty() && class_of(key) == Class::Irreversible => {
                    self.refuse(
                        wanted_schema,
                        wanted.id,
                        &format!("was changed in {}, which walback cannot restore", aspect.noun()),
                    );
                }
                (Aspect::Definition, Kind::Function) if live.text("interface") == wanted.text("interface") => {
                    let has_same_body = ["pg_proc.prosrc", "pg_proc.proisstrict", "pg_proc.proconfig"]
                        .iter()
                        .all(|key| live.row.get(*key) == wanted.row.get(*key));
                    if self.replay_context.is_none() && (!has_same_body || !wanted.row.contains_key("pg_proc.prosrc")) {
                        self.recomputed.insert(wanted.id);
                    }
                }
                (Aspect::Parent, _) if [live, wanted].iter().any(|own| lies_in_a_system_schema(wanted_schema, own)) => {
                    self.refuse(wanted_schema, wanted.id, "was moved into or out of a schema of the system");
                }
                (Aspect::Definition, Kind::Other) if wanted.text("definition").is_empty() => {
                    self.refuse(wanted_schema, wanted.id, "is of a kind that walback keeps no definition of");
                }
                (Aspect::Facet(name), _)
                    if name == "invalid"
                        && wanted.facet(name).is_some()
                        && wanted.link("attached") == live.link("attached") =>
                {
                    self.rebuild(wanted_schema, wanted);
                }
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
            Kind::Column if !is_generated(wanted) && !self.remove.contains(&wanted.unit) => {
                let live = wanted_schema.live(wanted.id).expect("only what is live is rebuilt");
                self.retype.insert(wanted.id, meanwhile(live, wanted));
            }
            Kind::Table | Kind::Extension if wanted.link("extension").iter().all(|own| !self.remove.contains(own)) => {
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
        let size = |diff: &Self| diff.remove.len() + diff.retype.len() + diff.rebuilt_triggers.len();
        let before = size(self);
        for live in wanted_schema.objects().current().filter(|live| wanted_schema.get(live.id).is_some()) {
            let wanted = wanted_schema.get(live.id).expect("just checked");
            // These only let go of what they need, and take it up again afterwards.
            let is_let_go = |id: &&ObjectId| {
                self.order.moved.contains(id)
                    || self.is_rebuilt(**id)
                    || live.kind == Kind::Table && self.causes.contains_key(id)
            };
            if let Some(needed) = live.link("owned_by").iter().chain(live.link("type")).find(is_let_go) {
                let cause = self.causes[needed];
                self.causes.entry(live.id).or_insert(cause);
            }
            if live.kind == Kind::Table
                && live
                    .facets
                    .keys()
                    .any(|name| name.strip_prefix("trigger ").is_some_and(|own| self.rebuilt_triggers.contains(own)))
            {
                self.causes.entry(live.id).or_default();
            } else if live.kind == Kind::Trigger && self.is_rebuilt(live.id) {
                self.rebuilt_triggers.insert(live.name.clone());
            }
            let shaken = |id: &&ObjectId| {
                let retyped =
                    self.retype.get(id).is_some_and(|meanwhile| live.kind != Kind::Identity || meanwhile != "bigint");
                // The filled values are written with foreign keys off, so those are checked by adding them again.
                let filled = self.fills.contains_key(id) && live.kind == Kind::Constraint && live.text("type") != "c";
                let is_schema = || wanted_schema.any(**id).is_some_and(|object| object.kind == Kind::Schema);
                let is_stored = matches!(live.kind, Kind::Index | Kind::Table | Kind::Column)
                    || live.kind == Kind::Constraint && live.text("type") == "x";
                let recomputed = is_stored && self.recomputed.contains(id);
                **id != live.id
                    && (self.remove.contains(id) && !is_schema()
                        || retyped
                        || filled
                        || recomputed
                        || self.order.moved.contains(id))
            };
            let needs = live
                .uses
                .iter()
                .chain(&live.parent)
                .chain(live.link("attached"))
                .chain(live.link("extension"))
                .find(shaken);
            let Some(needed) = needs else { continue };
            if self.remove.contains(&live.id)
                || !live.link("attached").is_empty()
                    && live.link("attached") == [*needed]
                    && wanted_schema.staying_parents(live.unit).is_empty()
                    && live.text("type") != "f"
            {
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

    /// For the statement that sets or drops a default.
    pub fn only(&self) -> &'static str {
        if self.replay_context.as_ref().is_some_and(|own| own.hands_defaults_down) { "" } else { "only " }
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
