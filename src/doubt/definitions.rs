//! What to look for in later rows, because they were written under definitions that the selected commands gave.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use super::findings::{Doubt, DoubtKind};
use super::watch::{Sign, Twin, Watch};
use crate::ddl::Lineages;
use crate::journal::View;
use crate::model::name::shown;
use crate::model::time::is_clock;
use crate::model::{
    Catalog, EventId, Object, ObjectId, ObjectKind as Kind, Reference, Retyping, SessionSettings, TriggerCode,
    Triggers, Version,
};
use crate::repair::{EventClass, EventClasses};
use crate::rows::{Conversion, Replacements};

const UUID: u32 = 2950;

pub struct Definitions<'a> {
    catalog: &'a Catalog,
    classes: &'a EventClasses,
    followed: &'a Replacements,
    lineages: Lineages,
    triggers: Triggers,
    watches: Vec<Watch>,
}

/// A time in which an object was not as it would have been without the selected commands.
struct Lapse<'a> {
    events: Range<EventId>,
    wanted: Option<&'a Object>,
    was: Option<&'a Object>,
}

fn same_definition(a: &Object, b: &Object) -> bool {
    (a.stamp == b.stamp || a.text("definition") == b.text("definition")) && a.facet("firing") == b.facet("firing")
}

/// A change of type gives a default another cast.
fn same_default(a: &Object, b: &Object) -> bool {
    let [first, second] = [a, b].map(|default| default.text("expression"));
    let is_constant = !a.text("constant").is_empty() && !b.text("constant").is_empty();
    let [bare_first, bare_second] =
        [first, second].map(|text| text.split("::").next().map(|own| own.trim_matches(['(', ')', '\''])));
    a.stamp == b.stamp
        || first == second
        || is_constant && bare_first == bare_second
        || is_clock(first) && is_clock(second)
}

impl<'a> Definitions<'a> {
    pub fn watches(view: &'a View, classes: &'a EventClasses, followed: &'a Replacements) -> Vec<Watch> {
        let catalog = view.catalog();
        let objects = &catalog.objects;
        let is_selected = |at: &EventId| classes.selected.has(*at);
        let Some(last) = objects.commands.range(classes.start..).map(|(at, _)| *at).rfind(is_selected) else {
            return Vec::new();
        };
        let lineages = Lineages::with_namesakes(view, classes);
        let changes = objects.changes_from(classes.start).filter(|(at, _)| is_selected(at));
        let changed: BTreeSet<ObjectId> = changes.flat_map(|(_, ids)| ids).map(|id| lineages.of(*id)).collect();
        let mut own = Self { catalog, classes, followed, lineages, triggers: Triggers::default(), watches: Vec::new() };
        let mut has_references = false;
        for object in changed.into_iter().filter_map(|lineage| objects.near(lineage, EventId::MAX)) {
            match object.kind {
                Kind::Schema | Kind::Table | Kind::Label => own.name(object.id),
                Kind::Column => {
                    own.name(object.id);
                    own.twin(object.id);
                }
                Kind::Default => own.default(object.id),
                Kind::Trigger | Kind::Rule if object.facet("inherited").is_none() => own.trigger(object.id),
                Kind::Function if object.text("definition").contains("RETURNS trigger") => own.function(object.id),
                Kind::Constraint => has_references |= !object.link("references").is_empty(),
                _ => {}
            }
        }
        if has_references {
            own.references(last);
        }
        let changes = objects.changes_from(classes.start).filter(|(at, _)| is_selected(at));
        let mut altered: BTreeMap<ObjectId, EventId> = changes
            .flat_map(|(at, ids)| ids.iter().filter_map(move |id| Some((objects.near(*id, at)?.unit, at))))
            .collect();
        let rewrites =
            catalog.all().flatten().filter(|version| !version.rewritten.is_empty() && is_selected(&version.since));
        altered.extend(rewrites.map(|version| (ObjectId::relation(version.def.root), version.since)));
        altered.into_iter().for_each(|(unit, at)| own.copy_of(unit, at));
        catalog
            .all()
            .flat_map(|versions| versions.windows(2))
            .filter(|pair| is_selected(&pair[1].since))
            .for_each(|pair| own.conversions(&pair[0], &pair[1]));
        let mut watches = std::mem::take(&mut own.watches);
        let is_carried = |watch: &Watch| {
            let (Sign::OtherUnit { column, .. } | Sign::WritesNewCode(column)) = watch.sign else { return false };
            let column = own.lineages.of(ObjectId::column(catalog.root(watch.table), column));
            followed.carries.iter().any(|carry| carry.target == column && carry.converts())
        };
        watches.retain(|watch| !is_carried(watch));
        watches
    }

    fn label(&self, noun: &str, id: ObjectId, at: EventId) -> String {
        format!(
            "{noun} {}",
            self.catalog.objects.path(id, at).iter().map(|name| shown(name)).collect::<Vec<_>>().join(".")
        )
    }

    fn watch(&mut self, doubt: Doubt, table: ObjectId, events: Range<EventId>, sign: Sign) {
        self.watches.push(Watch { doubt, table: table.1, events, sign, twin: None });
    }

    /// Whether it would exist without the selected commands. What they made is dropped, with a conflict if it holds later data.
    fn is_old(&self, id: ObjectId) -> bool {
        let (first, _) = self.lineages.members(self.lineages.of(id))[0];
        self.catalog.objects.states(first).first().is_some_and(|state| !self.classes.selected.has(state.since))
    }

    /// Rows are read by the columns of their top table.
    fn is_top(&self, id: ObjectId, at: EventId) -> bool {
        self.catalog.root_at(id.1, at) == id.1
    }

    fn lapses(&self, lineage: ObjectId, same: impl Fn(&Object, &Object) -> bool) -> Vec<Lapse<'a>> {
        let objects = &self.catalog.objects;
        let members = self.lineages.members(lineage).into_iter();
        let states: Vec<_> = members
            .flat_map(|(id, from)| objects.states(id).iter().map(move |state| (state.since.max(from), state)))
            .collect();
        let agree =
            |a: Option<&Object>, b: Option<&Object>| a.zip(b).map_or(a.is_none() && b.is_none(), |(a, b)| same(a, b));
        let (mut wanted, mut previous, mut lapses) = (None, None, Vec::new());
        for (n, (from, state)) in states.iter().enumerate() {
            let was = state.object.as_deref();
            if self.classes.of(state.xid, state.since, None) != EventClass::Selected && !agree(previous, was) {
                wanted = was;
            }
            previous = was;
            let events = *from..states.get(n + 1).map_or(EventId::MAX, |(until, _)| *until);
            if !events.is_empty() && !agree(wanted, was) {
                lapses.push(Lapse { events, wanted, was });
            }
        }
        lapses
    }

    /// Those that changed the object, a part of it, or something that uses it.
    fn kept_commands_on(&self, object: ObjectId, events: &Range<EventId>) -> Vec<EventId> {
        let objects = &self.catalog.objects;
        let is_kept = |at: EventId| {
            objects.commands.get(&at).is_some_and(|command| self.classes.of(command.xid, at, None) == EventClass::Kept)
        };
        let concerns = |own: &Object| {
            [own.id, own.unit].contains(&object) || own.parent == Some(object) || own.uses.contains(&object)
        };
        let changes = objects.changes_from(events.start).take_while(|(at, _)| *at < events.end);
        changes
            .filter(|(at, ids)| {
                is_kept(*at) && ids.iter().filter_map(|id| objects.near(*id, *at)).any(|own| concerns(own))
            })
            .map(|(at, _)| at)
            .collect()
    }

    /// A schema, a table, a column or an enum's label under the name of another.
    fn name(&mut self, lineage: ObjectId) {
        let objects = &self.catalog.objects;
        let same_name = |a: &Object, b: &Object| {
            a.name == b.name && a.parent.map(|id| self.lineages.of(id)) == b.parent.map(|id| self.lineages.of(id))
        };
        let mut found = Vec::new();
        for lapse in self.lapses(lineage, same_name) {
            let Some((wanted, was)) = lapse.wanted.zip(lapse.was) else { continue };
            let since_start = objects.changes_from(self.classes.start).flat_map(|(_, ids)| ids);
            let mut earlier = since_start.filter_map(|id| objects.at(*id, self.classes.start.checked_sub(1)?));
            if earlier
                .any(|other| other.kind == was.kind && self.lineages.of(other.id) != lineage && same_name(other, was))
            {
                found.push((lapse.events, wanted, was));
            }
        }
        for (events, wanted, was) in found {
            let problem = format!(
                "was {} before, and later writes went to it by a name that is another's",
                self.label(wanted.kind.noun(), wanted.id, self.classes.start.saturating_sub(1))
            );
            let doubt = Doubt::new(DoubtKind::NameTraded, self.label(was.kind.noun(), was.id, events.start), problem);
            self.watch(doubt.clone(), was.id, 0..0, Sign::Commands(self.kept_commands_on(was.id, &events)));
            let is_followed = self.followed.trades.all().any(|trade| trade.holder == was.id);
            let followed_from = self.followed.trades.start_in(was.id.1).filter(|_| is_followed);
            let events = events.start..events.end.min(followed_from.unwrap_or(EventId::MAX));
            match was.kind {
                Kind::Table => self.watch(doubt, was.id, events, Sign::AnyChange),
                Kind::Schema => {
                    for table in
                        objects.all_at(events.start).filter(|own| own.kind == Kind::Table && own.parent == Some(was.id))
                    {
                        self.watch(doubt.clone(), table.id, events.clone(), Sign::AnyChange);
                    }
                }
                Kind::Column if self.is_top(was.id, events.start) => {
                    self.watch(doubt, was.id, events, Sign::Writes(vec![was.id.2 as i16]))
                }
                Kind::Label => {
                    for table in self.catalog.current().filter(|table| table.root == table.oid) {
                        for column in table.columns.iter().filter(|column| column.form.base == was.unit.1) {
                            let sign = Sign::WritesValue(column.number, Some(self.catalog.encoding.value(&was.name)));
                            self.watch(doubt.clone(), ObjectId::relation(table.oid), events.clone(), sign);
                        }
                    }
                }
                _ => {}
            }
        }
    }

    /// A table that later work made to replace one, after a selected command had altered that.
    fn copy_of(&mut self, table: ObjectId, altered: EventId) {
        let successor = table.as_relation().and_then(|table| self.catalog.successor(table, altered));
        if let Some((leaving, heir)) = successor
            && self.classes.of(leaving.xid, leaving.since, None) == EventClass::Kept
        {
            let problem = "was later replaced by a copy, which holds the damage";
            let doubt = Doubt::new(DoubtKind::Copied, self.label("table", table, altered), problem);
            self.watch(doubt, ObjectId::relation(heir), altered..EventId::MAX, Sign::AnyChange);
        }
    }

    /// A column that was filled from another and then took its name, and the columns that refer to it.
    fn twin(&mut self, lineage: ObjectId) {
        for pair in self.lineages.members(lineage).windows(2) {
            let [(old, _), (new, since)] = *pair else { continue };
            let made = self.catalog.objects.states(new)[0].since;
            let overlapped = self.catalog.objects.at(old, made).is_some();
            if old.1 != new.1 || !overlapped || !self.classes.selected.has(since) || !self.is_top(new, since) {
                continue;
            }
            // A rewrite, as for a serial twin, gives it values that the journal lacks.
            let is_recoded = self.catalog.rewrite_at(new.1, made).is_some().into();
            let twin = Rc::new(Twin { table: new.1, old: old.2 as i16, new: new.2 as i16, is_recoded });
            let object = self.label("column", new, since);
            let problem = "was replaced by a twin with other values, and later values are in the twin's terms";
            let mut signs = vec![(Doubt::new(DoubtKind::OtherUnit, object.clone(), problem), new)];
            for reference in self.catalog.references_at(EventId::MAX) {
                for (child, _) in
                    reference.columns.iter().zip(&reference.referenced).filter(|(_, parent)| **parent == new)
                {
                    let problem = format!("later referred to {object}, whose values go back to other ones");
                    signs.push((
                        Doubt::new(DoubtKind::ReferenceMoved, self.label("column", *child, EventId::MAX), problem),
                        *child,
                    ));
                }
            }
            self.watches.extend(signs.into_iter().map(|(doubt, column)| Watch {
                doubt,
                table: column.1,
                events: since..EventId::MAX,
                sign: Sign::WritesNewCode(column.2 as i16),
                twin: Some(twin.clone()),
            }));
        }
    }

    fn default(&mut self, lineage: ObjectId) {
        for Lapse { events, wanted, was } in self.lapses(lineage, same_default) {
            let Some(column) = was.or(wanted).and_then(|default| default.parent).filter(|column| self.is_old(*column))
            else {
                continue;
            };
            let members = self.lineages.members(self.lineages.of(column));
            let Some((column, _)) = members.into_iter().rfind(|(_, since)| *since <= events.start) else { continue };
            let Some(def) = self.catalog.def_at(column.1, events.start).and_then(|table| table.column(column.2 as i16))
            else {
                continue;
            };
            // Any fresh key is as good as another.
            let draws = |default: &Object| default.text("expression").starts_with("nextval(");
            let is_random = def.form.base == UUID
                && [wanted, was].iter().all(|own| own.is_some_and(|own| own.text("constant").is_empty()));
            if wanted.into_iter().chain(was).any(draws)
                || is_random
                || def.generated
                || !self.is_top(column, events.start)
            {
                continue;
            }
            let sign = match was {
                None => Sign::InsertsNull(def.number),
                Some(was) if was.text("constant").is_empty() => Sign::InsertsAnyValue(def.number),
                Some(was) => Sign::InsertsConstant {
                    column: def.number,
                    expression: was.sql("expression"),
                    type_name: def.type_name.clone(),
                    owner: self.catalog.objects.owner(column.1, events.start),
                    value: Default::default(),
                },
            };
            let [was, wanted] =
                [was, wanted].map(|default| default.map_or("NULL", |default| default.text("expression")));
            let problem = format!("had the default {was} in place of {wanted}, and later inserts may have taken it");
            self.watch(
                Doubt::new(DoubtKind::TookDefault, self.label("column", column, events.start), problem),
                column,
                events,
                sign,
            );
        }
    }

    fn code(&self, trigger: Option<&Object>, at: EventId) -> Option<TriggerCode> {
        self.triggers.code(self.catalog, trigger?, at).filter(|code| !code.only_stamps_time() && !code.is_idle())
    }

    /// It keeps a shadow table in step, which the undo follows and drops.
    fn only_fills_shadow(&self, code: &TriggerCode, at: EventId) -> bool {
        self.followed
            .shadows
            .iter()
            .filter_map(|own| self.catalog.def_at(own.shadow, at))
            .any(|own| code.writes_only(own))
    }

    fn trigger(&mut self, lineage: ObjectId) {
        for Lapse { events, wanted, was } in self.lapses(lineage, same_definition) {
            let Some(trigger) = was.or(wanted).filter(|trigger| self.is_old(trigger.unit)) else { continue };
            let missed = self
                .code(wanted, self.classes.start.saturating_sub(1))
                .map(|code| (code, "did not fire as it should for later rows"));
            let fired = self.code(was, events.start).filter(|code| {
                code.writes_any() && !self.only_fills_shadow(code, events.start) || !code.assigns.is_empty()
            });
            if let Some((code, problem)) =
                missed.or(fired.map(|code| (code, "fired for later rows, and its work stays")))
            {
                let object =
                    format!("{} {} of {}", trigger.noun(), shown(&trigger.name), self.catalog.name(trigger.unit.1));
                let table = self
                    .lineages
                    .members(self.lineages.of(trigger.unit))
                    .into_iter()
                    .rfind(|(_, since)| *since <= events.start);
                self.watch(
                    Doubt::new(DoubtKind::TriggerDiffered, object, problem),
                    table.map_or(trigger.unit, |(id, _)| id),
                    events,
                    Sign::Fires(code),
                );
            }
        }
    }

    fn function(&mut self, lineage: ObjectId) {
        for Lapse { events, wanted, was } in self.lapses(lineage, same_definition) {
            let Some(function) = wanted.and(was) else { continue };
            let is_caller = |trigger: &Object| {
                trigger.kind == Kind::Trigger
                    && trigger.uses.contains(&function.id)
                    && trigger.facet("inherited").is_none()
            };
            for trigger in self.catalog.objects.all_at(events.start).filter(|trigger| is_caller(trigger)) {
                let times = [events.start, self.classes.start.saturating_sub(1)];
                let Some(code) = times.into_iter().find_map(|at| self.code(Some(trigger), at)) else { continue };
                let problem = format!("had another body when trigger {} ran it for later rows", shown(&trigger.name));
                let doubt =
                    Doubt::new(DoubtKind::TriggerDiffered, self.label("function", function.id, events.start), problem);
                self.watch(doubt, trigger.unit, events.clone(), Sign::Fires(code));
            }
        }
    }

    /// Columns that referred to one table before the selected commands, and to another after the last of them.
    fn references(&mut self, last: EventId) {
        let sides = |reference: &Reference| {
            [&reference.columns, &reference.referenced]
                .map(|side| side.iter().map(|id| self.lineages.of(*id)).collect::<Vec<_>>())
        };
        let before: Vec<_> =
            self.catalog.references_at(self.classes.start.saturating_sub(1)).iter().map(sides).collect();
        let after = self.catalog.references_at(last);
        let all_after: Vec<_> = after.iter().map(sides).collect();
        for (reference, now) in after.iter().zip(&all_after).filter(|(_, now)| !before.contains(now)) {
            let Some([_, old]) = before.iter().find(|then| then[0] == now[0] && !all_after.contains(then)) else {
                continue;
            };
            if self.followed.shadows.iter().any(|own| (own.shadow, own.original) == (reference.parent, old[0].1)) {
                continue;
            }
            let [new, old] = [reference.parent, old[0].1].map(|table| self.catalog.name(table));
            let problem = format!("referred to {new} when later rows were written, and goes back to {old}");
            let doubt =
                Doubt::new(DoubtKind::ReferenceMoved, self.label("column", reference.columns[0], last), problem);
            let columns = reference.columns.iter().map(|column| column.2 as i16).collect();
            self.watch(doubt, reference.columns[0], last..EventId::MAX, Sign::Writes(columns));
        }
    }

    /// Only tables that hold rows are rewritten, so each partition is watched by itself.
    fn conversions(&mut self, before: &Version, after: &Version) {
        let (table, at) = (after.def.oid, after.since);
        for (number, how) in after.rewritten.iter().filter(|(_, how)| matches!(how, Retyping::Using(_))) {
            let Some((old, new)) = before.def.column(*number).zip(after.def.column(*number)) else { continue };
            let top = self.catalog.def_at(after.def.root, at).and_then(|top| top.column_named(&new.name));
            let Some(column) =
                top.map(|top| ObjectId::column(after.def.root, top.number)).filter(|id| self.is_old(*id))
            else {
                continue;
            };
            let old_type = if old.form.label { "text".into() } else { old.type_name.clone() };
            let owner = self.catalog.objects.owner(table, at);
            let zone = self.catalog.zone_of_conversion(table, &new.name, at).unwrap_or_default();
            let is_time = [old, new].iter().all(|side| [1082, 1114, 1184].contains(&side.form.base));
            let back = Conversion {
                column: old.name.clone(),
                from: if is_time { new.type_name.clone() } else { "text".into() },
                to: old_type.clone(),
                how: Retyping::Cast,
                settings: SessionSettings::in_zone(&zone),
                owner: owner.clone(),
            };
            let settings = (*after.settings).clone();
            let forth = Conversion {
                column: old.name.clone(),
                from: old_type,
                to: new.type_name.clone(),
                how: how.clone(),
                settings,
                owner,
            };
            let problem = "was converted with USING, and later values are in its new unit or form";
            let doubt = Doubt::new(DoubtKind::OtherUnit, self.label("column", column, at), problem);
            let sign = Sign::OtherUnit { column: column.2 as i16, back: Rc::new(back), forth: Rc::new(forth) };
            self.watch(doubt, ObjectId::relation(table), at..EventId::MAX, sign);
        }
    }
}
