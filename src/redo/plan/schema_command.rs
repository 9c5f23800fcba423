//! Replays one of the source's commands in a target, as the difference that it made.
//!
//! The statement itself is not run again: it may be one of many in a string, and it has the source's names. The
//! target's objects are made the live state of a catalog of their own, from which the undo's script builder works.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::naming::Naming;
use super::target_objects as survey;
use super::target_objects::{RoleTokens, Search};
use crate::ddl::{
    Aspect, Proof, Proved, ReplayContext, SchemaDiff, Script, Server, WantedSchema, same_definition, title,
};
use crate::error::Result;
use crate::journal::View;
use crate::model::sql::{Sql, quote, sql};
use crate::model::{
    Catalog, ChangeSet, EventId, Object, ObjectId, ObjectKind as Kind, Oid, Retyping, SchemaChange, SessionSettings,
    TableDef, Transaction, Version,
};
use crate::repair::EventClasses;

/// The event trigger cuts a statement off here.
const LONGEST_STATEMENT: usize = 2000;

/// One object as the command found it and left it. One that it dropped and made again counts as altered.
struct Altered {
    id: ObjectId,
    before: Option<Arc<Object>>,
    after: Option<Arc<Object>>,
}

pub struct Command<'a> {
    naming: Naming<'a>,
    at: EventId,
    change: &'a SchemaChange,
    altered: Vec<Altered>,
    surroundings: BTreeSet<ObjectId>,
    /// A label cannot be used in the transaction that added it, and a dry run is one transaction.
    rebuilds_enums: bool,
}

pub struct Replayed {
    pub statements: Vec<Sql>,
    /// The source's columns whose values the statements do not get right, by the tables that hold the rows.
    pub valueless: Valueless,
    target: WantedSchema,
    diff: SchemaDiff,
    units: BTreeSet<ObjectId>,
    counterparts: BTreeMap<ObjectId, ObjectId>,
    roles: BTreeMap<String, String>,
}

type Valueless = BTreeMap<Oid, Vec<String>>;

impl Replayed {
    /// `found` is what the same search finds once the statements have run.
    pub fn prove(&self, found: &[Arc<Object>]) -> Result<Proved, Vec<String>> {
        let translated = found.iter().map(|object| survey::translate(object, &self.counterparts));
        let mut found: Vec<_> =
            translated.map(|object| Arc::new(RoleTokens::default().recode(&object, &self.roles))).collect();
        // An extension has brought its own, which the source described with another command.
        let members: Vec<ObjectId> =
            found.iter().filter(|own| !own.link("extension").is_empty()).map(|own| own.id).collect();
        found.retain(|own| !members.contains(&own.unit));
        let is_member = |unit: &ObjectId| self.target.any(*unit).is_some_and(|own| !own.link("extension").is_empty());
        let units = self.units.iter().filter(|unit| !is_member(unit)).copied().collect();
        Proof { wanted_schema: &self.target, diff: &self.diff, units: &units, is_kept: &|_| true }.check(&found)
    }
}

/// Whether a USING expression over a table's columns always gives the same value.
pub type Repeats<'a> = &'a mut dyn FnMut(&TableDef, &str, &SessionSettings) -> Result<bool>;

fn same_text(a: &Object, b: &Object) -> bool {
    let parts = ["definition", "expression", "query", "head", "type", "collation", "generated", "key"];
    parts.iter().all(|part| a.text(part) == b.text(part))
}

/// Options are one facet, yet a command changes only some of them.
fn merge_options(states: [&Object; 4], wanted: &mut Object) {
    let [before, after, latest, mut merged] = states.map(|object| {
        object.facet("options").and_then(|json| serde_json::from_str::<Vec<String>>(json).ok()).unwrap_or_default()
    });
    if merged == before || before == after {
        return;
    }
    let name = |entry: &String| entry.split('=').next().unwrap_or_default().to_owned();
    let changed: BTreeSet<_> =
        before.iter().chain(&after).filter(|entry| before.contains(entry) != after.contains(entry)).map(name).collect();
    merged.retain(|entry| !changed.contains(&name(entry)));
    merged.extend(latest.into_iter().filter(|entry| changed.contains(&name(entry))));
    wanted.facets.insert("options".into(), serde_json::json!(merged).to_string());
}

impl<'a> Command<'a> {
    pub fn new(naming: Naming<'a>, at: EventId, change: &'a SchemaChange, rebuilds_enums: bool) -> Self {
        let objects = &naming.then.objects;
        let ids = objects.changes_from(at).next().filter(|(first, _)| *first == at).map_or(&[][..], |(_, ids)| ids);
        let is_wanted = |id: &ObjectId| {
            let spared = naming.ledger.spared.get(&at);
            let unit = objects.near(*id, at).map(|object| object.owning_column().unwrap_or(&object.unit).1);
            // The settings of a target's database are its operator's.
            let is_database = objects.near(*id, at).is_some_and(|object| object.kind == Kind::Database);
            !is_database
                && naming.scope.includes(objects, *id)
                && spared.zip(unit).is_none_or(|(spared, unit)| spared.contains(&unit))
        };
        let mut altered = Vec::new();
        // The script of an extension makes and changes its members in the target too.
        let is_scripted = change.command.as_ref().is_some_and(|command| command.tag.ends_with(" EXTENSION"));
        let is_member = |id: &ObjectId| {
            let unit = objects.near(*id, at).and_then(|object| objects.near(object.unit, at));
            is_scripted && unit.is_some_and(|unit| !unit.link("extension").is_empty())
        };
        for id in ids.iter().copied().filter(|id| is_wanted(id) && !is_member(id)) {
            let states = objects.states(id);
            let now = states.partition_point(|state| state.since < at);
            let before = now.checked_sub(1).and_then(|before| states[before].object.clone());
            altered.push(Altered { id, before, after: states[now].object.clone() });
        }
        let place = |object: &Arc<Object>| (object.kind, object.parent, title(object));
        let mut replaced = BTreeSet::new();
        for at in 0..altered.len() {
            let Altered { before: None, after: Some(new), .. } = &altered[at] else { continue };
            let is_old =
                |old: &&Altered| old.after.is_none() && old.before.as_ref().is_some_and(|old| place(old) == place(new));
            if let Some((id, old)) = altered
                .iter()
                .take_while(|_| !new.kind.holds_data())
                .find(is_old)
                .map(|old| (old.id, old.before.clone()))
            {
                altered[at].before = old;
                replaced.insert(id);
            }
        }
        altered.retain(|one| !replaced.contains(&one.id));
        let units =
            altered.iter().filter_map(|one| one.after.as_ref().or(one.before.as_ref())).map(|object| object.unit);
        let units = units.chain(change.units.iter().copied().filter(is_wanted)).collect();
        let mut command = Self {
            naming,
            at,
            change,
            altered,
            surroundings: &survey::surroundings(objects, units, at) - &replaced,
            rebuilds_enums,
        };
        if command.needs_everything() {
            command.surroundings.extend(objects.current().map(|object| object.id));
        }
        command
    }

    /// Rebuilding a type involves all that uses it.
    fn needs_everything(&self) -> bool {
        self.altered.iter().filter(|one| one.before.is_none() || one.after.is_none()).any(|one| {
            let part = one.after.as_ref().or(one.before.as_ref());
            let is_part = part
                .is_some_and(|part| part.kind == Kind::Attribute || part.kind == Kind::Label && self.rebuilds_enums);
            is_part
                && part.is_some_and(|part| {
                    self.altered
                        .iter()
                        .all(|whole| whole.id != part.unit || whole.before.is_some() && whole.after.is_some())
                })
        })
    }

    /// Nothing of it concerns the target.
    pub fn is_idle(&self) -> bool {
        self.surroundings.is_empty()
    }

    pub fn search(&self) -> Search {
        Search { everything: self.needs_everything(), ..Search::of(&self.naming, &self.surroundings) }
    }

    /// The inner error says why the command does not fit.
    pub fn replay(
        &self,
        view: &View,
        txn: &Transaction,
        (found, server): (&[Arc<Object>], Server),
        repeats: Repeats,
    ) -> Result<Result<Replayed, String>> {
        let objects = &self.naming.then.objects;
        let mut tokens = RoleTokens::default();
        let sources = self.surroundings.iter().filter_map(|id| objects.near(*id, EventId::MAX));
        let sources: Vec<_> = sources.map(|object| Arc::new(tokens.recode(object, &objects.roles))).collect();
        let counterparts = survey::counterparts(&self.naming, &self.surroundings, found);
        let live = found
            .iter()
            .map(|object| Arc::new(tokens.recode(&survey::translate(object, &counterparts), &server.roles)))
            .collect();
        let tables =
            self.surroundings.iter().filter_map(|id| self.naming.then.now(id.as_relation()?)).cloned().collect();
        let mut catalog = Catalog::default();
        catalog.record(
            1,
            (txn.xid, txn.lsn, txn.time),
            &SchemaChange { objects: sources, tables, ..SchemaChange::default() },
        );
        catalog.objects.record(2, txn.xid, &SchemaChange { objects: live, complete: true, ..SchemaChange::default() });
        let mut target = WantedSchema { start: 2, ..WantedSchema::unchanged(&view.with_catalog(catalog)) };
        for one in &self.altered {
            match self.wanted(&target, one, &mut tokens) {
                Ok(wanted) => target.changed.extend(wanted.map(|wanted| (one.id, (wanted, self.at)))),
                Err(why) => return Ok(Err(format!("{} {why}", target.label(one.id)))),
            }
        }
        if let Err(why) = self.complete(&mut target) {
            return Ok(Err(why));
        }
        let (replay_context, valueless) = self.replay_context(&target, repeats)?;
        let diff = SchemaDiff::new(&target, BTreeMap::new(), Some(replay_context), true);
        let roles = server.roles.clone();
        let server = Server { roles: tokens.0, ..server };
        let classes = EventClasses::new(&target.view, &ChangeSet::default(), None);
        let script = Script::new(&target, &diff, &server, &classes);
        let schema_conflict = script
            .schema_conflicts
            .first()
            .map(|schema_conflict| format!("the name of {} is taken", schema_conflict.object));
        if let Some(why) =
            script.irreversible.into_values().next().or(schema_conflict).or(script.misplaced.into_iter().next())
        {
            return Ok(Err(why));
        }
        let statements = script.before.into_iter().chain(script.after).map(|statement| statement.sql).collect();
        Ok(Ok(Replayed { statements, valueless, target, diff, units: script.units, counterparts, roles }))
    }

    /// Whether the command made an object anew only because it changed the type of a column that this uses.
    fn only_rebuilds(&self, before: &Object, after: &Object) -> bool {
        let is_retyped = |column: &ObjectId| {
            let pair = self
                .altered
                .iter()
                .find(|one| one.id == *column)
                .and_then(|one| one.before.as_ref().zip(one.after.as_ref()));
            pair.is_some_and(|(old, new)| old.kind == Kind::Column && old.text("type") != new.text("type"))
        };
        let statement = self.change.command.as_ref().and_then(|command| command.statement.as_deref()).unwrap_or("add");
        let may_state = statement.to_lowercase().split_whitespace().any(|word| ["add", "default"].contains(&word));
        before.uses.iter().chain(&before.parent).any(is_retyped) && (same_text(before, after) || !may_state)
    }

    /// What the object should become, if it should change.
    fn wanted(
        &self,
        target: &WantedSchema,
        one: &Altered,
        tokens: &mut RoleTokens,
    ) -> Result<Option<Option<Object>>, &'static str> {
        let objects = &self.naming.then.objects;
        let live = target.live(one.id);
        let Some(after) = &one.after else { return Ok(live.map(|_| None)) };
        // For a command that is retried, later ones may have changed the object again.
        let Some(mut latest) = objects.now(one.id).map(|latest| tokens.recode(latest, &objects.roles)) else {
            return Ok(None);
        };
        if self.naming.mapping.of(self.naming.then.root(latest.unit.1)).is_some_and(|rule| {
            rule.function.is_some() || latest.kind == Kind::Column && rule.ignored.contains(&(latest.id.2 as i16))
        }) {
            return Ok(None);
        }
        let mapped = self.naming.mapped(&latest);
        latest.name = mapped.as_ref().map_or(latest.name, |(_, name)| name.clone());
        let before = one.before.as_ref().map(|o| tokens.recode(o, &objects.roles));
        let after = tokens.recode(after, &objects.roles);
        let is_replaced = before.as_ref().is_some_and(|before| before.id != one.id);
        let may_replace = is_replaced || matches!(latest.kind, Kind::Function | Kind::View | Kind::Default);
        match (before, live) {
            // The server has rebuilt it for a change of type, and will do so with whatever the target has.
            (Some(before), live)
                if is_replaced
                    && self.only_rebuilds(&before, &after)
                    && live.is_none_or(|live| !same_text(live, &before)) =>
            {
                Ok(None)
            }
            // ALTER FUNCTION changes a part of the definition, which cannot be told from the rest.
            (Some(before), Some(live))
                if latest.kind == Kind::Function
                    && self.change.command.as_ref().is_some_and(|command| command.tag.starts_with("ALTER"))
                    && Aspect::differing(&before, &after).contains(&Aspect::Definition)
                    && !same_text(live, &before)
                    && !same_text(live, &latest) =>
            {
                Err("has another definition in the target; alter it there by hand")
            }
            (Some(before), None) if is_replaced && same_text(&before, &after) && latest.kind != Kind::Default => {
                Ok(None)
            }
            (Some(before), None) if !is_replaced => match Aspect::differing(&before, &after).is_empty() {
                true => Ok(None),
                false if self.naming.is_dispensable(one.id) || latest.facet("inherited").is_some() => Ok(None),
                false => Err("is not in the target"),
            },
            (_, None) => Ok(Some(Some(latest))),
            (Some(before), Some(live))
                if !is_replaced
                    || same_text(live, &latest) && same_text(&before, &after) && latest.kind != Kind::Default =>
            {
                let mut wanted = live.clone();
                let is_free = |aspect: &Aspect| match aspect {
                    Aspect::Name | Aspect::Parent => mapped.is_none(),
                    Aspect::Definition => !is_replaced && (latest.kind == Kind::Type || !same_text(live, &latest)),
                    _ => true,
                };
                Aspect::differing(&before, &after)
                    .into_iter()
                    .filter(is_free)
                    .for_each(|aspect| aspect.copy(&latest, &mut wanted));
                merge_options([&before, &after, &latest, live], &mut wanted);
                // The rows of an object that differs in the target cannot be foreseen.
                if live.row != before.row {
                    wanted.row.clear();
                }
                Ok(Some(Some(wanted)))
            }
            (None, Some(live))
                if same_text(live, &latest) || live.facet("inherited").is_some() && latest.kind != Kind::Column =>
            {
                Ok(None)
            }
            (_, Some(_)) if may_replace => Ok(Some(Some(latest))),
            _ => Err("is in the target already, with another definition"),
        }
    }

    /// Drops what goes along with a dropped object, and checks that all which is wanted has what it needs.
    fn complete(&self, target: &mut WantedSchema) -> Result<(), String> {
        loop {
            let strands = |object: &&Arc<Object>| {
                let needs = object
                    .uses
                    .iter()
                    .chain(&object.parent)
                    .chain(object.link("parents"))
                    .chain(object.link("attached"))
                    .chain(object.link("extension"))
                    .chain(object.link("owned_by"));
                target.get(object.id) == Some(&***object) && needs.into_iter().any(|needed| target.is_doomed(*needed))
            };
            let Some(object) = target.objects().current().find(strands).cloned() else { break };
            let is_part = |id: &ObjectId| {
                target.is_doomed(*id) && target.live(*id).is_some_and(|whole| whole.unit == object.unit)
            };
            let goes_along = object.uses.iter().chain(&object.parent).any(is_part) && object.kind != Kind::Column
                || target.is_doomed(object.unit)
                || object.kind == Kind::Identity
                || object.facet("bound").is_some()
                || object.link("attached").iter().chain(object.link("extension")).any(|whole| target.is_doomed(*whole))
                || object.link("owned_by").iter().any(|column| target.is_doomed(*column));
            if !goes_along {
                return Err(format!("{} in the target needs what it drops", target.label(object.id)));
            }
            target.changed.insert(object.id, (None, self.at));
        }
        for lineage in target.changed.keys().copied().collect::<Vec<_>>() {
            let Some(wanted) = target.get(lineage).filter(|wanted| target.live(lineage) != Some(wanted)).cloned()
            else {
                continue;
            };
            let is_new = |id: &ObjectId| self.altered.iter().any(|one| one.id == *id && one.before.is_none());
            if wanted.kind == Kind::Column && is_new(&wanted.unit) && target.live(wanted.unit).is_some() {
                return Err(format!("{} is in the target already, with other columns", target.label(wanted.unit)));
            }
            for needed in wanted.parent.iter().chain(&wanted.uses).chain(wanted.links.values().flatten()) {
                let lacking = if target.get(*needed).is_none() { target.any(*needed).cloned() } else { None };
                match lacking {
                    Some(schema) if schema.kind == Kind::Schema && self.naming.is_own(*needed) => {
                        target.changed.insert(*needed, (Some(schema), self.at));
                    }
                    Some(absent)
                        if !matches!(absent.kind, Kind::Index | Kind::Constraint)
                            && absent.link("extension").is_empty() =>
                    {
                        return Err(format!("the target lacks {}", target.label(*needed)));
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// The tables that hold rows, as the command found them and left them.
    fn versions(&self) -> impl Iterator<Item = (&Version, &Version)> {
        let pairs = self.change.tables.iter().flat_map(|table| self.naming.then.versions(table.oid).windows(2));
        pairs.filter(|pair| pair[1].since == self.at && !pair[1].def.partitioned).map(|pair| (&pair[0], &pair[1]))
    }

    fn replay_context(&self, target: &WantedSchema, repeats: Repeats) -> Result<(ReplayContext, Valueless)> {
        let recorded = self.versions().next().map(|(_, new)| (*new.settings).clone());
        let settings = recorded.unwrap_or_else(|| self.change.session_settings(false));
        let mut replay_context = ReplayContext { settings, ..ReplayContext::default() };
        let statement =
            self.change.command.as_ref().and_then(|command| command.statement.as_deref()).unwrap_or_default();
        let lower = statement.to_lowercase();
        let words: Vec<&str> =
            lower.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty()).collect();
        replay_context.hands_defaults_down = !words.contains(&"only")
            && statement.chars().count() < LONGEST_STATEMENT
            && words.windows(2).any(|pair| pair == ["set", "default"] || pair == ["drop", "default"]);
        let mut valueless = Valueless::new();
        for (table, column) in
            self.change.tables.iter().flat_map(|table| table.columns.iter().map(move |column| (table, column)))
        {
            let lineage = ObjectId::column(table.oid, column.number);
            let Some(wanted) = target.get(lineage) else {
                continue;
            };
            if target.live(ObjectId::relation(table.oid)).is_none() {
                continue;
            }
            let own = |(_, version): &(&Version, &Version)| version.def.oid == table.oid || table.partitioned;
            let holder = self
                .versions()
                .filter(own)
                .find_map(|(old, new)| Some((old, new, new.def.column_named(&column.name)?)));
            let how = holder.and_then(|(_, new, held)| new.rewrite_of(held.number));
            let is_new = self.altered.iter().any(|one| one.id == lineage && one.before.is_none());
            let repeatable = match target.live(lineage) {
                _ if column.generated
                    && target.live(lineage).is_none_or(|live| live.text("type") == wanted.text("type")) =>
                {
                    true
                }
                // With no partition left, the source has no value for older rows, and the target's get the default.
                None if how.is_none() && (holder.is_some() || !table.partitioned) => {
                    replay_context.given.insert(lineage, holder.and_then(|(.., held)| held.missing.clone())).is_none()
                }
                None => target.supplier(wanted).is_none_or(|default| !default.text("constant").is_empty()),
                Some(_) if is_new => true,
                Some(live) => {
                    replay_context.names.push((lineage, column.name.clone()));
                    let old_type =
                        holder.and_then(|(old, _, held)| old.def.column(held.number)).map(|old| &old.type_name);
                    let is_ahead = old_type != Some(&column.type_name) && column.type_name == live.text("type");
                    let is_altered = !same_definition(live, wanted) || how.is_some() && !is_ahead;
                    let stated =
                        || Retyping::expression(self.change.retyping.as_ref()?, (&column.name, &column.type_name));
                    let cast = || Some(sql!("{}::text::{}", quote(&column.name), column.type_name));
                    let using = match how {
                        _ if !is_altered => continue,
                        Some(Retyping::Unknown) => cast(),
                        None if holder.is_none() => Retyping::expression(statement, (&column.name, &column.type_name))
                            .map(Sql::trusted)
                            .or_else(cast),
                        _ => stated().map(Sql::trusted),
                    };

                    replay_context.converted.insert(lineage, using);
                    match (how, holder) {
                        (Some(Retyping::Using(expression)), Some((old, ..))) => {
                            repeats(&old.def, expression, &replay_context.settings)?
                        }
                        _ => how != Some(&Retyping::Unknown),
                    }
                }
            };
            if !repeatable && !table.partitioned {
                valueless.entry(table.oid).or_default().push(column.name.clone());
            }
        }
        let is_added_label = |lineage: &&ObjectId| {
            let label =
                target.get(**lineage).filter(|label| label.kind == Kind::Label && target.live(**lineage).is_none());
            !self.rebuilds_enums && label.is_some_and(|label| target.live(label.unit).is_some())
        };
        replay_context.labels = target.changed.keys().filter(is_added_label).copied().collect();
        let positions =
            self.naming.then.objects.commands.get(&self.at).into_iter().flat_map(|command| &command.positions);
        if self.change.restarts {
            for (oid, (before, after)) in positions {
                let sequence = Some(ObjectId::relation(*oid))
                    .filter(|sequence| before != after && target.live(*sequence).is_some());
                replay_context.restarts.extend(sequence.zip(*after));
            }
        }
        let is_refresh = self.change.command.as_ref().is_some_and(|command| command.is_refresh());
        let populated = |unit: &&ObjectId| {
            let view = self.change.objects.iter().find(|object| object.id == **unit);
            is_refresh && target.live(**unit).is_some() && view.is_some_and(|view| !view.text("populated").is_empty())
        };
        replay_context.refreshed = self.change.units.iter().filter(populated).copied().collect();
        for pair in self.change.tables.iter().flat_map(|table| self.naming.then.versions(table.oid).windows(2)) {
            let shared = |of: &TableDef, with: &TableDef| -> Vec<i16> {
                of.columns.iter().map(|column| column.number).filter(|number| with.column(*number).is_some()).collect()
            };
            if pair[1].since == self.at && shared(&pair[0].def, &pair[1].def) != shared(&pair[1].def, &pair[0].def) {
                replay_context.reordered.insert(ObjectId::relation(pair[1].def.oid));
            }
        }
        Ok((replay_context, valueless))
    }
}
