//! Makes sequences and moves them past every value that they have handed out.
//!
//! `setval` outlives a rollback, unless the same transaction has made or altered the sequence. So each is altered
//! first, and a dry run leaves it as it was.

use super::diff::INTEGERS;
use super::script::{Builder, Lock};
use crate::model::run_as::{RunAs, with_pinned_path};
use crate::model::sql::{Fragment, Joined, Sql, literal, sql};
use crate::model::{Object, ObjectId, ObjectKind as Kind};

const OPTIONS: [&str; 5] = ["increment by", "minvalue", "maxvalue", "start with", "cache"];

pub fn options(sequence: &Object) -> Sql {
    let options = OPTIONS.map(|name| sql!("{name} {}", sequence.keyword(name).unwrap_or_default(), name));
    sql!("{} {}cycle", options.joined(" "), if sequence.facet("cycle").is_some() { "" } else { "no " })
}

fn step(sequence: &Object) -> i128 {
    sequence.facet("increment by").and_then(|step| step.parse().ok()).unwrap_or(1)
}

impl<'a> Builder<'a> {
    pub fn sequence(&mut self, wanted: &Object) {
        let lineage = wanted.id;
        self.claim(lineage);
        let name = self.name(lineage);
        let identity_column = if wanted.kind == Kind::Identity { wanted.parent } else { None };
        match identity_column {
            None => self.push(sql!(
                "create sequence {name} as {} {}",
                wanted.keyword("as").unwrap_or("bigint".into()),
                options(wanted),
                name
            )),
            Some(column) => {
                self.lock(column, Lock::Everything);
                let table = self.holder(lineage);
                let column = self.bare(column);
                let when = wanted.keyword("generated").unwrap_or_default();
                self.push(sql!("alter table {table} alter column {column} add generated {when} as identity (sequence name {name} {})", options(wanted), table, column, when, name))
            }
        };
        if wanted.kind == Kind::Sequence {
            self.give_to_owner(lineage);
        }
        let given = |(name, _): &(&String, &String)| {
            OPTIONS.contains(&name.as_str()) || ["as", "cycle", "generated"].contains(&name.as_str())
        };
        self.made.insert(
            lineage,
            wanted.facets.iter().filter(given).map(|(name, value)| (name.clone(), value.clone())).collect(),
        );
        if self.diff.is_rebuilt(lineage) && wanted.kind == Kind::Identity {
            self.advance(&name, wanted, sql!("pg_catalog.current_setting('walback.next_{}')", lineage.1));
        } else if let Some(next) = self.last_known(wanted) {
            self.advance(&name, wanted, next);
        }
    }

    /// The sequence that gives a column its values, as the live schema has it or as it should be.
    fn feeder(&self, column: ObjectId, is_live: bool) -> Option<&'a Object> {
        let wanted_schema = self.wanted_schema;
        let find = |id: ObjectId| if is_live { wanted_schema.live(id) } else { wanted_schema.get(id) };
        let is_heir = !is_live && wanted_schema.changed.contains_key(&ObjectId::relation(column.1));
        let untouched = wanted_schema.objects().current().take_while(|_| is_heir).map(|own| own.id);
        let parts = wanted_schema.changed.keys().copied().chain(untouched);
        let supplier = parts.filter_map(find).find(|own| own.parent == Some(column))?;
        let mut drawn = supplier.uses.iter().filter_map(|used| find(*used)).chain([supplier]);
        drawn.find(|own| matches!(own.kind, Kind::Sequence | Kind::Identity) && own.facet("cycle").is_none())
    }

    /// The column itself or, if its table is dropped, its namesake in the table that gets the name.
    fn heir(&self, column: ObjectId) -> Option<ObjectId> {
        let (wanted_schema, table) = (self.wanted_schema, ObjectId::relation(column.1));
        if !wanted_schema.is_doomed(table) {
            return Some(column);
        }
        let (live, name) = (wanted_schema.live(table)?, &wanted_schema.live(column)?.name);
        let mut wanted = wanted_schema.changed.values().filter_map(|(wanted, _)| wanted.as_ref());
        let heir = wanted.find(|own| (own.kind, own.parent, &own.name) == (live.kind, live.parent, &live.name))?;
        wanted_schema
            .within(heir.id)
            .into_iter()
            .find(|own| own.kind == Kind::Column && own.name == *name)
            .map(|own| own.id)
    }

    /// For each column that goes over to another sequence, the one that it has and the one that it gets.
    pub fn successions(&self) -> Vec<(&'a Object, &'a Object)> {
        let changed = self.wanted_schema.changed.keys().filter_map(|lineage| self.wanted_schema.live(*lineage));
        let columns =
            changed.filter(|own| matches!(own.kind, Kind::Default | Kind::Identity)).filter_map(|own| own.parent);
        let pairs = columns.filter_map(|column| self.feeder(column, true).zip(self.feeder(self.heir(column)?, false)));
        pairs.filter(|(old, new)| old.id != new.id && step(old).signum() == step(new).signum()).collect()
    }

    /// Moves a sequence past all that its forerunner has handed out, also for rows that are gone again.
    pub fn succeed(&mut self, (old, new): (&Object, &Object)) {
        self.make_transactional(new);
        let next = sql!("nullif(pg_catalog.current_setting('walback.next_{}', true), '')::numeric", old.id.1);
        // To follow one that is out of range would leave it nothing to hand out.
        let [low, high] = ["minvalue", "maxvalue"].map(|bound| new.keyword(bound).unwrap_or("null".into()));
        let next = sql!("select n from (select {next}) w(n) where n between {low} and {high}", next, low, high);
        self.advance(&self.name(new.id), new, next);
    }

    /// For a sequence that is about to be dropped, and has a successor.
    pub fn keep_position(&mut self, live: &Object) {
        self.push(with_pinned_path(&sql!(
            "select set_config('walback.next_{}', (last_value::numeric + is_called::int * {})::text, true) from {}",
            live.id.1,
            step(live),
            self.name(live.id)
        )));
    }

    /// The clause that brings a sequence back within its bounds, if a selected RESTART has taken it out of them.
    pub fn restart_clause(&self, wanted: &Object) -> Sql {
        let [low, high] =
            ["minvalue", "maxvalue"].map(|bound| wanted.facet(bound).and_then(|bound| bound.parse::<i128>().ok()));
        let commands = self.wanted_schema.objects().commands.range(self.classes.start..);
        let restarts = commands.filter(|(at, command)| command.restarts && self.classes.selected.has(**at));
        let positions: Vec<_> = restarts.filter_map(|(_, command)| command.positions.get(&wanted.id.1)).collect();
        match (positions.first(), positions.last()) {
            (Some((Some(before), _)), Some((_, after))) if !(low..=high).contains(after) => {
                sql!(" restart with {before}", before)
            }
            _ => Sql::new(),
        }
    }

    /// The furthest that the journal has seen any sequence of the lineage.
    pub fn last_known(&self, wanted: &Object) -> Option<i128> {
        let members = self.wanted_schema.lineages.members(wanted.id).into_iter();
        let seen = members.filter_map(|(member, _)| self.wanted_schema.objects().positions.get(&member.1).copied());
        seen.max_by_key(|next| next * step(wanted).signum())
    }

    /// Moves a sequence on, never back, so that it hands out `next` or something later.
    pub fn advance(&mut self, name: &Sql, sequence: &Object, next: impl Fragment) {
        let step = step(sequence);
        let [low, high] = ["minvalue", "maxvalue"].map(|bound| sequence.keyword(bound).unwrap_or("null".into()));
        self.push(with_pinned_path(&sql!(
            "select pg_catalog.setval({}, least(greatest(n, {low}), {high})::bigint, n not between {low} and {high})
from (select ({next})::numeric) w(n), {name} q where (n - q.last_value - q.is_called::int * ({step})::numeric) * ({step}) > 0",
            literal(name),
            low,
            high,
            next,
            name,
            step
        )));
    }

    /// Moves it past the furthest value in a column. That is by whole steps, since the values in between may be a peer's.
    fn advance_beyond(&mut self, name: &Sql, sequence: &Object, column: ObjectId) {
        let furthest = if step(sequence) > 0 { "max" } else { "min" };
        let table = self.holder(column);
        let sql = sql!(
            "select pg_catalog.{furthest}({})::numeric + ({}) from {table}",
            self.bare(column),
            step(sequence),
            furthest,
            table
        );
        let least = RunAs::named_tables(&[&table], false).query(&sql, &["numeric"], 0);
        let next = sql!(
            "select last_value + ceil((({least}) - last_value) / ({step})) * ({step}) from {name}",
            step = step(sequence),
            least,
            name
        );
        self.advance(name, sequence, next);
    }

    fn make_transactional(&mut self, sequence: &Object) {
        if !self.diff.make.contains(&sequence.id) {
            self.push(sql!(
                "alter sequence {} cache {}",
                self.name(sequence.id),
                sequence.keyword("cache").unwrap_or("1".into())
            ));
        }
    }

    /// For a sequence that comes back, or stands in for one that was dropped.
    pub fn position(&mut self, wanted: &Object) {
        let is_new = self.diff.make.contains(&wanted.id) && !self.diff.is_rebuilt(wanted.id);
        if !is_new
            && self.wanted_schema.lineages.forebear(wanted.id).is_none_or(|(_, since)| since < self.classes.start)
        {
            return;
        }
        self.make_transactional(wanted);
        let name = self.name(wanted.id);
        if let Some(next) = self.last_known(wanted)
            && !is_new
        {
            self.advance(&name, wanted, next);
        }
        let defaults = self.wanted_schema.changed.keys().filter_map(|lineage| self.wanted_schema.get(*lineage));
        let fed = defaults
            .filter(|default| default.uses.contains(&wanted.id) && default.text("expression").ends_with("::regclass)"));
        let columns: Vec<_> =
            fed.chain((wanted.kind == Kind::Identity).then_some(wanted)).filter_map(|user| user.parent).collect();
        for column in columns {
            if self.exists(column)
                && INTEGERS.contains(&self.object(column).text("base"))
                && wanted.facet("cycle").is_none()
            {
                self.advance_beyond(&name, wanted, column);
            }
        }
    }

    /// A default that comes back draws on a sequence which has stood still while the column got other values.
    pub fn resume_drawing(&mut self, default: &Object) {
        let was_there = self.wanted_schema.live(default.id).is_some_and(|live| live.uses == default.uses);
        let is_drawn =
            self.diff.make.contains(&default.id) && !was_there && default.text("expression").ends_with("::regclass)");
        let is_counted = |column: &ObjectId| {
            self.wanted_schema.live(*column).is_some() && INTEGERS.contains(&self.object(*column).text("base"))
        };
        let Some(column) = default.parent.filter(|column| is_drawn && is_counted(column)) else { return };
        let wanted_schema = self.wanted_schema;
        for sequence in default
            .uses
            .iter()
            .filter(|used| wanted_schema.live(**used).is_some())
            .filter_map(|used| wanted_schema.get(*used))
        {
            if sequence.kind == Kind::Sequence && sequence.facet("cycle").is_none() {
                self.make_transactional(sequence);
                self.advance_beyond(&self.name(sequence.id), sequence, column);
            }
        }
    }

    /// An expression for an identity that cannot be added until every row has a value.
    pub fn stand_in(&mut self, identity: &Object) -> Sql {
        if self.exists(identity.id) {
            return "default".into();
        }
        let name = sql!("pg_temp.walback_ids_{}", identity.id.1);
        self.push(sql!("create sequence if not exists {name} {}", options(identity), name));
        if let Some(next) = self.last_known(identity) {
            self.advance(&name, identity, next);
        }
        self.advance_beyond(&name, identity, identity.parent.expect("an identity has a column"));
        sql!("pg_catalog.nextval({})", literal(&name))
    }

    /// RESTART changes no definition, so it shows only in the positions read around the command.
    pub fn undo_restarts(&mut self) {
        let wanted_schema = self.wanted_schema;
        let selected = wanted_schema
            .objects()
            .commands
            .range(self.classes.start..)
            .rev()
            .filter(|(at, command)| command.restarts && self.classes.selected.has(**at));
        for (oid, positions) in selected.flat_map(|(_, command)| &command.positions) {
            let lineage = wanted_schema.lineages.of(ObjectId::relation(*oid));
            let (Some(sequence), (Some(before), Some(after))) = (wanted_schema.get(lineage), *positions) else {
                continue;
            };
            if before == after {
                continue;
            }
            let name = self.name(lineage);
            let label = wanted_schema.label(lineage);
            self.make_transactional(sequence);
            self.script.summary.push(format!("restore {label}: position"));
            if (before - after) * step(sequence) > 0 {
                self.advance(&name, sequence, before);
            } else {
                self.push(sql!("select pg_catalog.setval({}, {before}, false) from {name} where last_value = ({after})::int8 and not is_called", literal(&name), before, name, after));
                self.script
                    .warnings
                    .push(format!("{label} goes back to {before} only if it has handed out no value since"));
            }
        }
    }
}
