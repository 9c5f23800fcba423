//! The statements that turn the live schema into the target, in two runs with the rows written in between.
//!
//! Before the rows: drop what should go, make what the rows need, and give everything its name. After them: the
//! types that later values must fit, then constraints, indexes and all the rest, so that no trigger sees the rows.

use std::collections::{BTreeMap, BTreeSet};

use super::diff::SchemaDiff;
use super::merge::Aspect;
use super::names::Names;
use super::wanted::{SchemaConflict, WantedSchema};
use crate::model::sql::Sql;
use crate::model::{EventId, Object, ObjectId, ObjectKind as Kind, Oid, UNTRANSLATABLE};
use crate::repair::EventClasses;

pub enum Test {
    NotNull,
    Check(Sql),
    Unique {
        elements: Vec<Sql>,
        predicate: Sql,
        nulls_equal: bool,
    },
    References {
        parent: ObjectId,
        columns: Vec<ObjectId>,
    },
    /// Later values must come through the old type unchanged.
    Fits {
        old_type: Sql,
        time_zone: String,
    },
    /// No value may be one of these labels.
    Avoids(Vec<String>),
}

pub struct Probe {
    /// The constraint, index or column.
    pub object: ObjectId,
    pub table: ObjectId,
    /// The columns that it reads, under the names that its SQL has for them.
    pub columns: Vec<(ObjectId, String)>,
    pub test: Test,
}

/// What the statements must know of the server.
#[derive(serde::Deserialize)]
pub struct Server {
    pub version: u32,
    pub database: String,
    pub is_superuser: bool,
    pub roles: BTreeMap<String, String>,
    pub superusers: Vec<String>,
    /// The roles that default privileges may give rights on what the undo makes.
    pub default_grantees: Vec<String>,
}

/// One piece of a statement that must not hold a table for long.
#[derive(Clone)]
pub enum Online {
    /// In a transaction of its own.
    Brief(Sql),
    Concurrent(Sql),
}

#[derive(Clone)]
pub struct Statement {
    pub sql: Sql,
    /// It is needed only if rows of this table are written. It moves them all.
    pub makes_room_in: Option<ObjectId>,
    /// The same in pieces, for a run in batches. Empty if it is brief anyway.
    pub online: Vec<Online>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub enum Lock {
    Writes,
    Everything,
}

#[derive(Default)]
pub struct Script {
    pub before: Vec<Statement>,
    pub after: Vec<Statement>,
    /// What it does, in words.
    pub summary: Vec<String>,
    /// For each live relation, whether even its readers must wait.
    pub locks: BTreeMap<Oid, bool>,
    /// Tables whose rows may be moved by the statements before.
    pub moves: BTreeSet<ObjectId>,
    /// `after` renames things for a moment, so it must be one transaction.
    pub uses_temporary_names: bool,
    pub probes: Vec<Probe>,
    pub schema_conflicts: Vec<SchemaConflict>,
    pub irreversible: BTreeMap<EventId, String>,
    pub warnings: Vec<String>,
    /// Why some column cannot have its place.
    pub misplaced: Vec<String>,
    /// Some statement may fire no event trigger.
    pub is_partly_unreported: bool,
    /// The units that it relies on.
    pub units: BTreeSet<ObjectId>,
}

pub struct Builder<'a> {
    pub wanted_schema: &'a WantedSchema,
    pub diff: &'a SchemaDiff,
    pub server: &'a Server,
    pub classes: &'a EventClasses,
    pub names: Names,
    pub script: Script,
    /// The rows have been written.
    pub rows_written: bool,
    /// For each object that it has begun to make, the facets that its text gave it.
    pub made: BTreeMap<ObjectId, BTreeMap<String, String>>,
    pub removed: BTreeSet<ObjectId>,
    /// The objects made from their text, in the order that they were.
    pub order: Vec<ObjectId>,
    /// The tables whose last columns it has begun to add and move, and the twin of each column that moves.
    pub laid_out: BTreeSet<ObjectId>,
    pub twins: BTreeMap<ObjectId, Sql>,
    /// The live columns that it has taken NOT NULL from, and the functions that have their definitions back.
    pub loosened: BTreeSet<ObjectId>,
    pub replaced: BTreeSet<ObjectId>,
}

impl Script {
    pub fn new(wanted_schema: &WantedSchema, diff: &SchemaDiff, server: &Server, classes: &EventClasses) -> Self {
        let names = Names::live(wanted_schema);
        let script = Self {
            irreversible: diff.irreversible.clone(),
            misplaced: diff.order.obstacles.clone(),
            ..Self::default()
        };
        let (rows_written, made, removed, order) = Default::default();
        let (laid_out, twins, loosened, replaced) = Default::default();
        let mut builder = Builder {
            wanted_schema,
            diff,
            server,
            classes,
            names,
            script,
            rows_written,
            made,
            removed,
            order,
            laid_out,
            twins,
            loosened,
            replaced,
        };
        builder.summarize();
        builder.check_names();
        if builder.script.irreversible.is_empty()
            && builder.script.schema_conflicts.is_empty()
            && builder.script.misplaced.is_empty()
        {
            builder.before_rows();
            builder.rows_written = true;
            builder.after_rows();
            builder.refuse_untranslatable();
        }
        builder.script
    }

    pub fn is_empty(&self) -> bool {
        self.before.is_empty() && self.after.is_empty()
    }
}

impl<'a> Builder<'a> {
    pub fn push(&mut self, sql: Sql) -> &mut Statement {
        let run = if self.rows_written { &mut self.script.after } else { &mut self.script.before };
        run.push(Statement { sql, makes_room_in: None, online: Vec::new() });
        run.last_mut().expect("just pushed")
    }

    /// Notes a lock on the relation that holds an object, if that is there before the undo.
    pub fn lock(&mut self, lineage: ObjectId, lock: Lock) {
        let Some(object) = self.wanted_schema.any(lineage) else { return };
        let holder =
            if object.kind == Kind::Identity { object.parent.map(|column| ObjectId::relation(column.1)) } else { None };
        let unit = self.wanted_schema.lineages.of(holder.unwrap_or(object.unit));
        self.script.units.insert(unit);
        if self
            .wanted_schema
            .live(unit)
            .is_some_and(|unit| matches!(unit.kind, Kind::Table | Kind::View | Kind::MaterializedView))
        {
            *self.script.locks.entry(unit.1).or_default() |= lock == Lock::Everything;
        }
    }

    pub fn refuse(&mut self, lineage: ObjectId, why: &str) {
        let cause = self.diff.causes.get(&lineage).copied().unwrap_or_default();
        self.script.irreversible.entry(cause).or_insert_with(|| format!("{} {why}", self.wanted_schema.label(lineage)));
    }

    fn refuse_untranslatable(&mut self) {
        if !self.script.before.iter().chain(&self.script.after).any(|own| own.sql.contains(UNTRANSLATABLE)) {
            return;
        }
        let concerned = self.concerned();
        let is_it = |own: &&&Object| {
            own.text.values().chain(own.facets.values()).chain([&own.name]).any(|text| text.contains(UNTRANSLATABLE))
        };
        let culprit = concerned.iter().find(is_it).map(|own| own.id).or(self.diff.causes.keys().next().copied());
        culprit
            .into_iter()
            .for_each(|own| self.refuse(own, "is defined with a character that has no equivalent in UTF-8"));
    }

    /// What should exist and may differ from what does, parents first.
    fn concerned(&self) -> Vec<&'a Object> {
        let lineages = self.diff.causes.keys().chain(self.diff.fills.keys()).collect::<BTreeSet<_>>();
        let mut objects: Vec<_> = lineages.into_iter().filter_map(|lineage| self.wanted_schema.get(*lineage)).collect();
        objects.sort_by_key(|object| (object.kind, self.wanted_schema.depth(object.unit)));
        objects
    }

    fn summarize(&mut self) {
        let wanted_schema = self.wanted_schema;
        let diff = self.diff;
        let mut lineages = Vec::new();
        for lineage in diff.causes.keys() {
            let Some(object) = wanted_schema.any(*lineage) else { continue };
            self.script.units.insert(wanted_schema.lineages.of(object.unit));
            let state = |lineage: &ObjectId| (diff.remove.contains(lineage), diff.make.contains(lineage));
            let is_detail = object.facet("inherited").is_some() || object.link("extension").iter().any(|own| state(own) != (false, false))
                || object.parent.is_some_and(|parent| {
                    let parent = wanted_schema.lineages.of(parent);
                    state(&parent) != (false, false) && (object.unit != object.id || object.kind == Kind::Identity)
                        && !matches!((object.kind, state(lineage)), (Kind::Label, (true, false) | (false, true)) if diff.is_rebuilt(parent))
                });
            let label = wanted_schema.label(*lineage);
            let text = match (state(lineage), wanted_schema.live(*lineage), wanted_schema.get(*lineage)) {
                _ if is_detail => continue,
                ((true, false), ..) => format!("drop {label}"),
                ((false, true), ..) => format!("bring back {label}"),
                (_, Some(live), Some(wanted)) => {
                    let say = |aspect: &Aspect| match (aspect, wanted.kind) {
                        (Aspect::Name, _) => format!("name (now {})", live.name),
                        (Aspect::Definition, Kind::Column) => {
                            format!("type {} (now {})", wanted.text("type"), live.text("type"))
                        }
                        _ => aspect.noun(),
                    };
                    let described =
                        Aspect::differing(live, wanted).into_iter().filter(|aspect| !matches!(aspect, Aspect::Row(_)));
                    let mut aspects: Vec<_> = described.map(|aspect| say(&aspect)).collect();
                    aspects.dedup();
                    match aspects.is_empty() {
                        false => format!("restore {label}: {}", aspects.join(", ")),
                        true if diff.order.moved.contains(lineage) => format!("move {label} behind what comes back"),
                        true if diff.is_rebuilt(*lineage) => format!("drop and make again {label}"),
                        true => continue,
                    }
                }
                _ => continue,
            };
            lineages.push((object.kind, text));
        }
        lineages.sort();
        self.script.summary = lineages.into_iter().map(|(_, text)| text).collect();
    }

    fn before_rows(&mut self) {
        let concerned = self.concerned();
        self.successions().into_iter().for_each(|(old, _)| self.keep_position(old));
        self.remove_foreign_keys();
        concerned.iter().for_each(|object| self.release(object));
        self.remove_all();
        concerned.iter().filter(|object| object.kind == Kind::Column).for_each(|column| self.allow_nulls(column));
        self.add_labels();
        let diff = self.diff;
        let is_standing = |object: &&&Object| !diff.make.contains(&object.id);
        for whole in
            concerned.iter().filter(is_standing).filter(|object| matches!(object.kind, Kind::Table | Kind::Domain))
        {
            self.give_to_owner(whole.id);
        }
        // Generated columns are computed by these. One with a parsed body may need what comes after the rows.
        for function in concerned
            .iter()
            .filter(|object| !self.uses_any(object, &[Kind::Table, Kind::Column, Kind::View, Kind::ViewColumn]))
            .collect::<Vec<_>>()
        {
            self.replace_function(function);
        }
        let in_new = |lineage: ObjectId| diff.make.contains(&lineage) && !diff.retype.contains_key(&lineage);
        // A domain takes no constraint once an array of it is in a table.
        for constraint in concerned.iter().filter(|object| object.kind == Kind::Constraint && in_new(object.unit)) {
            if self.wanted_schema.get(constraint.unit).is_some_and(|unit| unit.kind == Kind::Domain) {
                self.make(constraint.id);
            }
        }
        for object in concerned.iter().filter(|object| diff.make.contains(&object.id)) {
            let needed = match object.kind {
                Kind::Schema
                | Kind::Extension
                | Kind::Enum
                | Kind::Domain
                | Kind::Type
                | Kind::Sequence
                | Kind::Table => true,
                Kind::Column => object.text("generated").is_empty(),
                Kind::Default => object.parent.is_some_and(in_new),
                // ATTACH PARTITION would otherwise make its own, under other names.
                Kind::Index | Kind::Constraint => {
                    let waits = object.text("type") == "f"
                        && object.link("attached").iter().any(|above| diff.make.contains(above));
                    let is_remade = self.wanted_schema.remade.contains(&object.unit);
                    let parents = |table: Option<&Object>| table.map(|table| table.link("parents").len());
                    let joins = diff.replay_context.is_some()
                        && parents(self.wanted_schema.live(object.unit)) < parents(self.wanted_schema.get(object.unit));
                    (in_new(object.unit) || joins) && object.facet("inherited").is_some() && !waits && !is_remade
                }
                _ => false,
            };
            if needed {
                self.make(object.id);
            }
        }
        diff.order.tails.keys().for_each(|table| self.lay_out(*table));
        self.alter_in_place();
        self.settle_names();
        concerned.iter().filter(|object| object.kind == Kind::Table).for_each(|table| self.attach(table));
    }

    fn after_rows(&mut self) {
        let mut concerned = self.concerned();
        concerned
            .iter()
            .filter(|object| self.diff.retype.contains_key(&object.id))
            .for_each(|column| self.retype(column));
        self.diff.order.tails.values().flatten().for_each(|column| self.make(*column));
        for object in concerned.iter().filter(|object| matches!(object.kind, Kind::Column | Kind::Default)) {
            self.make(object.id);
        }
        concerned.iter().filter(|object| object.kind == Kind::Sequence).for_each(|sequence| self.position(sequence));
        concerned.iter().filter(|object| object.kind == Kind::Default).for_each(|default| self.resume_drawing(default));
        self.require_values(&concerned);
        // A partitioned table adopts the indexes and keys that its partitions have, so those come first.
        let turn = |object: &Object| {
            let height = usize::MAX - self.wanted_schema.depth(object.unit);
            match (object.kind, object.text("type")) {
                (Kind::Other, _) if object.text("noun") == "event trigger" => (4, 0),
                (Kind::Other, _) => (0, 0),
                (Kind::Constraint, "f") => (2, height),
                (Kind::Index | Kind::Constraint, _) => (1, height),
                _ => (3, 0),
            }
        };
        let mut in_turn = concerned.clone();
        in_turn.sort_by_key(|object| turn(object));
        for object in &in_turn {
            self.make(object.id);
            if object.text("type") != "f" && self.made.contains_key(&object.id) {
                in_turn
                    .iter()
                    .filter(|below| below.link("attached") == [object.id])
                    .for_each(|below| self.attach_index(below));
            }
        }
        for below in
            in_turn.iter().filter(|below| below.link("attached").iter().any(|above| !self.diff.make.contains(above)))
        {
            self.attach_index(below);
        }
        concerned.iter().for_each(|object| self.replace_function(object));
        self.settle_names();
        // A sequence can be owned only by a table of its own owner.
        concerned.sort_by_key(|object| object.kind == Kind::Sequence);
        concerned.iter().for_each(|object| self.adjust(object));
        self.settle_names();
        let tables = concerned.iter().filter(|object| object.kind == Kind::Table);
        tables.for_each(|table| self.give_type(table));
        let is_shared =
            |object: &&&Object| matches!(object.kind, Kind::Table | Kind::Column) || object.text("type") == "c";
        for table in concerned.iter().filter(is_shared).map(|object| object.unit).collect::<BTreeSet<_>>() {
            if !self.object(table).link("parents").is_empty() {
                self.mark_inherited(self.object(table));
            }
        }
        self.analyze_moved();
        concerned.iter().filter(|object| object.kind == Kind::Identity).for_each(|identity| self.position(identity));
        self.order.clone().into_iter().for_each(|lineage| self.populate(self.object(lineage)));
        self.successions().into_iter().for_each(|pair| self.succeed(pair));
        self.undo_restarts();
        self.repeat_the_rest();
        self.remove_schemas();
    }
}
