//! The statements that add columns, move them, change their types and make them NOT NULL.

use super::diff::INTEGERS;
use super::script::{Builder, Lock, Online};
use crate::catalog::twin_name;
use crate::model::session_settings::{PINNED_TIMES, with_users_times};
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{Object, ObjectId, ObjectKind as Kind, SessionSettings};

impl<'a> Builder<'a> {
    pub fn type_of(&self, column: &Object, then: &Object) -> Sql {
        let is_own =
            |used: &ObjectId| self.exists(*used) && matches!(self.object(*used).kind, Kind::Enum | Kind::Domain);
        match column.uses.iter().find(|used| is_own(used)) {
            Some(own) if column.text("generated").is_empty() => {
                sql!("{}{}", self.name(*own), if then.text("type").ends_with("[]") { "[]" } else { "" })
            }
            _ => then.sql("type"),
        }
    }

    pub fn declaration(&mut self, column: &Object) -> Sql {
        let (_, then) = self.wording(column);
        sql!("{}{} {}", self.type_of(column, &then), then.sql("collation"), then.sql("generated")).trimmed()
    }

    pub fn column(&mut self, wanted: &Object) {
        self.lock(wanted.id, Lock::Everything);
        if let Some(origin) = self.wanted_schema.origin(wanted.id)
            && self.follows_parent(wanted)
        {
            self.make(origin);
            let name = self.names.place(origin).map_or(&wanted.name, |(_, name)| name).clone();
            return self.names.set(wanted.id, (wanted.parent, name));
        }
        if self.add_given(wanted) {
            return;
        }
        // Rows that were inserted since get the default. Under NOT NULL they can be found later, by their NULL.
        let default = if wanted.facet("not_null").is_none() { self.wanted_schema.supplier(wanted) } else { None };
        default
            .iter()
            .flat_map(|default| &default.uses)
            .filter(|used| **used != wanted.id)
            .for_each(|used| self.make(*used));
        let mut declaration = self.diff.retype.get(&wanted.id).cloned().unwrap_or_else(|| self.declaration(wanted));
        if let Some(default) = default {
            let (_, then) = self.wording(default);
            if self.diff.retype.contains_key(&wanted.id) {
                declaration += sql!(" default pg_catalog.concat({})", then.sql("expression"));
            } else {
                declaration =
                    sql!("{} default {}", self.declaration(wanted), self.wording(default).1.sql("expression"));
            }
            if then.text("constant").is_empty() {
                self.script.moves.insert(wanted.unit);
            }
        }
        self.claim(wanted.id);
        let add = sql!(
            "alter table {} add column {} {declaration}",
            self.holder(wanted.id),
            self.bare(wanted.id),
            declaration
        );
        let expression = [wanted.text("generated"), default.map_or("", |default| default.text("expression"))].concat();
        // That of a serial column is no code of anyone's.
        let is_draw = expression.starts_with("nextval(") && expression.matches('(').count() == 1;
        let objects: Vec<_> = [wanted].into_iter().chain(default).collect();
        let add = self.evaluating(&objects, if is_draw { "" } else { &expression }, add);
        self.push(match default {
            None => add,
            // It is printed, and read again later.
            Some(_) if self.diff.retype.contains_key(&wanted.id) => {
                sql!("set local timezone to default;\n{add};\n{PINNED_TIMES}", add, PINNED_TIMES)
            }
            Some(_) => with_users_times(&add),
        });
        let is_last = self.wanted_schema.columns_in_order(wanted.unit).last().is_some_and(|last| last.id == wanted.id);
        if !self.diff.keeps_order && !is_last {
            self.script.warnings.push(format!("{} comes last in its table", self.wanted_schema.label(wanted.id)));
        }
    }

    /// A column changes type with its parent's, even if the child has declared it too.
    pub fn takes_type_from_above(&self, column: &Object) -> bool {
        self.follows_parent(column) || !self.columns_above(column.id).is_empty()
    }

    pub fn retype(&mut self, wanted: &Object) {
        if self.takes_type_from_above(wanted) {
            return;
        }
        let meanwhile = &self.diff.retype[&wanted.id];
        let base = self.wanted_schema.base_type(wanted);
        let declaration = self.declaration(wanted);
        let holder = self.holder(wanted.id);
        let bare = self.bare(wanted.id);
        let live = self.wanted_schema.live(wanted.id);
        let from_number = live.is_some_and(|live| ["numeric", "real", "double precision"].contains(&live.text("base")));
        // The last step is an assignment, which unlike a cast refuses to cut a value short.
        let using = match meanwhile.as_str() {
            "text" if from_number && INTEGERS.contains(&base.as_str()) => sql!(" using {bare}::text::numeric", bare),
            // Later values carry an offset, which the input of a type without a zone would simply drop.
            "text" if ["timestamp without time zone", "date"].contains(&base.as_str()) => sql!(
                " using case when {bare}::text ~ '[0-9]:[0-9.:]+[+-][0-9]' then {bare}::text::timestamptz::{base} else {bare}::text::{base} end",
                bare,
                base
            ),
            "text" if wanted.uses.is_empty() => sql!(" using {bare}::text::{base}", bare, base),
            "text" => sql!(" using {bare}::text::{}", self.type_of(wanted, wanted), bare),
            _ => Sql::new(),
        };
        let undefault = if live.is_none() { sql!("alter column {bare} drop default, ", bare) } else { Sql::new() };
        let alter = sql!(
            "alter table {holder} {undefault}alter column {bare} type {declaration}{using}",
            holder,
            undefault,
            bare,
            declaration,
            using
        );
        let alter = self.owners(wanted.id, alter);
        let zone = self.zone(wanted.id);
        self.push(match zone {
            Some(zone) if base.starts_with("time") || base == "date" => SessionSettings::in_zone(&zone).around(&alter),
            _ => alter,
        });
        self.probe_fit(wanted);
    }

    /// The time zone in which a selected command converted a column.
    pub fn zone(&self, lineage: ObjectId) -> Option<String> {
        let at = *self.diff.causes.get(&lineage)?;
        let column = self.wanted_schema.objects().near(lineage, at)?;
        self.wanted_schema.view.catalog().zone_of_conversion(lineage.1, &column.name, at)
    }

    /// Adds and moves the columns at the end of a table, once.
    pub fn lay_out(&mut self, table: ObjectId) {
        let Some(tail) = self.diff.order.tails.get(&table).filter(|_| self.laid_out.insert(table)) else { return };
        self.wanted_schema.staying_parents(table).iter().for_each(|parent| self.lay_out(*parent));
        let is_generated = |column: &ObjectId| !self.object(*column).text("generated").is_empty();
        // Those at the very end wait for the rows.
        let tail = &tail[..tail.iter().rposition(|column| !is_generated(column)).map_or(0, |last| last + 1)];
        let mut twinned = Vec::new();
        for column in tail {
            let column = self.object(*column);
            if self.diff.order.moved.contains(&column.id) {
                twinned.push(self.add_twin(column));
                continue;
            } else if !column.text("generated").is_empty() {
                self.take_over(table, std::mem::take(&mut twinned));
            }
            self.make(column.id);
        }
        self.take_over(table, twinned);
    }

    /// Returns the column with its declaration. The twin has no type of the column's until it is filled, since a domain
    /// may forbid the NULL that it starts with.
    fn add_twin(&mut self, column: &Object) -> (ObjectId, Sql) {
        let declaration = self.diff.retype.get(&column.id).cloned().unwrap_or_else(|| self.declaration(column));
        let empty = if self.object(column.unit).is_foreign() { declaration.clone() } else { "bool".into() };
        self.push(sql!("alter table {} add column {} {empty}", self.name(column.unit), self.twin(column.id), empty));
        self.twins.insert(column.id, self.twin(column.id));
        (column.id, declaration)
    }

    fn twin(&self, column: ObjectId) -> Sql {
        let named = || quote(&twin_name(&self.names.places[&column].1));
        self.twins.get(&column).cloned().unwrap_or_else(named)
    }

    fn take_over(&mut self, table: ObjectId, columns: Vec<(ObjectId, Sql)>) {
        if columns.is_empty() {
            return;
        }
        let name = self.name(table);
        let each = |clause: &dyn Fn(Sql, Sql, &Sql) -> Sql| -> Vec<Sql> {
            columns
                .iter()
                .map(|(column, declaration)| clause(self.bare(*column), self.twin(*column), declaration))
                .collect()
        };
        let fills = each(&|own, twin, declaration| {
            sql!("alter column {twin} type {declaration} using {own}", twin, declaration, own)
        });
        // RESTRICT has the event trigger describe the table, which it spares a plain DROP COLUMN.
        let drops = each(&|own, _, _| sql!("drop column {own} restrict", own));
        let renames = each(&|own, twin, _| sql!("alter table {name} rename column {twin} to {own}", name, twin, own));
        if !self.object(table).is_foreign() {
            self.push(sql!("alter table {name} {}", fills.joined(", "), name));
        }
        self.push(sql!("alter table {name} {}", drops.joined(", "), name));
        renames.into_iter().for_each(|rename| _ = self.push(rename));
        for member in self.names.family(table) {
            self.lock(member, Lock::Everything);
            self.script.moves.insert(member);
            for (column, _) in &columns {
                let own = self.names.column(member, &self.names.places[column].1);
                self.made.extend(own.map(|own| (own, Default::default())));
            }
        }
    }

    /// The planner's statistics went with the originals.
    pub fn analyze_moved(&mut self) {
        for (table, tail) in &self.diff.order.tails {
            let moved: Vec<_> =
                tail.iter().filter(|column| self.twins.contains_key(column)).map(|own| self.bare(*own)).collect();
            if !moved.is_empty() && !self.object(*table).is_foreign() {
                self.push(sql!(
                    "set local default_statistics_target to default; analyze {} ({})",
                    self.name(*table),
                    moved.joined(", ")
                ));
            }
        }
    }

    /// Whether the column is NOT NULL at this point of the script, or its parent's statement will make it so.
    pub fn has_not_null(&self, wanted: &Object) -> bool {
        match self.made.get(&wanted.id) {
            Some(given) => given.contains_key("not_null"),
            None => {
                !self.loosened.contains(&wanted.id)
                    && self.wanted_schema.live(wanted.id).is_some_and(|live| live.facet("not_null").is_some())
            }
        }
    }

    /// The same column of each parent that the table has by now.
    pub fn columns_above(&self, column: ObjectId) -> Vec<&Object> {
        let Some((Some(table), name)) = self.names.place(column) else { return Vec::new() };
        let parents = self.names.parents.get(table).into_iter().flatten();
        parents.filter_map(|parent| self.wanted_schema.get(self.names.column(*parent, name)?)).collect()
    }

    /// Whether its NOT NULL is just what its parent's statement gives it.
    pub fn inherits_not_null(&self, wanted: &Object) -> bool {
        let is_handed_down = |above: &&Object| {
            above.facet("not_null") == wanted.facet("not_null")
                && above.facet("not_null_limits") == wanted.facet("not_null_limits")
                && !self.has_not_null(above)
        };
        let is_own = wanted.facet("not_null") != Some("") && wanted.facet("not_null_inherited").is_none();
        !is_own && self.columns_above(wanted.id).iter().any(is_handed_down)
    }

    /// Makes each column NOT NULL that should be. A child that has a constraint of its own gets it before its parent
    /// hands one down.
    pub fn require_values(&mut self, concerned: &[&Object]) {
        let mut columns: Vec<&Object> =
            concerned.iter().copied().filter(|object| object.kind == Kind::Column).collect();
        columns.extend(self.loosened.iter().filter_map(|column| self.wanted_schema.get(*column)));
        columns.retain(|column| {
            column.facet("not_null").is_some() && self.exists(column.id) && !self.has_not_null(column)
        });
        columns.sort_by_key(|column| (std::cmp::Reverse(self.wanted_schema.depth(column.unit)), column.id));
        columns.dedup_by_key(|column| column.id);
        for column in columns {
            if !self.inherits_not_null(column) {
                self.require_value(column);
            }
        }
    }

    /// Gives rows that lack a value the column's default or the operator's, and then makes it NOT NULL.
    pub fn require_value(&mut self, wanted: &Object) {
        let lineage = wanted.id;
        let holder = self.holder(lineage);
        let bare = self.bare(lineage);
        let limits = wanted.keyword("not_null_limits").unwrap_or_default();
        // Before 18, a child need not be NOT NULL because its parent is.
        let is_nullable = |child: ObjectId| {
            let own = self.names.column(child, &self.names.places[&lineage].1);
            own.and_then(|own| self.wanted_schema.get(own)).is_some_and(|own| {
                own.facet("not_null").is_none()
                    && self.wanted_schema.objects().states(child)[0].since < self.wanted_schema.start
            })
        };
        let only = if self.names.children(wanted.unit).into_iter().any(is_nullable) { "only " } else { "" };
        let set = match wanted.facet("not_null").unwrap_or_default() {
            "" => sql!("alter table {only}{holder} alter column {bare} set not null", only, holder, bare),
            name => sql!(
                "alter table {holder} add constraint {} not null {bare}{limits}",
                quote(name),
                holder,
                bare,
                limits
            ),
        };
        self.lock(lineage, Lock::Everything);
        if limits.contains("not valid") {
            self.push(set);
            return;
        }
        let is_restored =
            self.wanted_schema.live(lineage).is_none() || self.wanted_schema.lineages.forebear(lineage).is_some();
        let supplier = if is_restored && self.wanted_schema.live(wanted.unit).is_some() {
            self.wanted_schema.supplier(wanted)
        } else {
            None
        };
        let given = self.diff.fills.get(&lineage).or_else(|| self.diff.fills.get(&self.wanted_schema.origin(lineage)?));
        let value = match (given, supplier) {
            (Some(fill), _) => Some(sql!("({fill}\n)", fill)),
            (None, Some(identity)) if identity.kind == Kind::Identity => Some(self.stand_in(identity)),
            (None, Some(_)) => Some("default".into()),
            (None, None) => None,
        };
        if value.is_none() || given.is_some() {
            self.probe_nulls(wanted);
        }
        let fill = value.map(|value| {
            let update = sql!(
                "update {holder} set {bare} = {value} where pg_catalog.num_nulls({bare}) = 1",
                holder,
                bare,
                value
            );
            self.filling(lineage, update)
        });
        // A validated check spares SET NOT NULL its scan. Rows are filled before it too, or they could not be updated.
        let helper = sql!("walback_not_null_{}", lineage.2);
        let pieces = [
            fill.clone(),
            Some(sql!("alter table {holder} drop constraint if exists {helper}", holder, helper)),
            Some(sql!(
                "alter table {holder} add constraint {helper} check ({bare} is not null) not valid",
                holder,
                helper,
                bare
            )),
            fill.clone(),
            Some(sql!("alter table {holder} validate constraint {helper}", holder, helper)),
            Some(sql!("{set};\nalter table {holder} drop constraint {helper}", set, holder, helper)),
        ];
        self.push(fill.map_or(set.clone(), |fill| sql!("{fill};\n{set}", fill, set))).online =
            pieces.into_iter().flatten().map(Online::Brief).collect();
    }

    /// From 18 on, a change of type gives the NOT NULL of each child its parent's name.
    fn loses_not_null_names(&self, wanted: &Object) -> bool {
        let has_another_name = |table: ObjectId| {
            let own = self.names.column(table, &self.names.places[&wanted.id].1);
            own.and_then(|own| self.wanted_schema.get(own)).is_some_and(|own| {
                own.facet("not_null_inherited").is_some() && own.facet("not_null") != wanted.facet("not_null")
            })
        };
        self.diff.retype.contains_key(&wanted.id)
            && !self.takes_type_from_above(wanted)
            && self.names.family(wanted.unit).into_iter().any(has_another_name)
    }

    /// Takes NOT NULL from a column that stays, if it should have none or another.
    pub fn allow_nulls(&mut self, wanted: &Object) {
        let Some(live) = self.wanted_schema.live(wanted.id).filter(|live| live.facet("not_null").is_some()) else {
            return;
        };
        let is_renamed_child = live.facet("not_null") != wanted.facet("not_null")
            && live.facet("not_null_inherited").is_some()
            && wanted.facet("not_null_inherited").is_none();
        let is_alike =
            wanted.facet("not_null").is_some() && live.facet("not_null_limits") == wanted.facet("not_null_limits");
        if is_alike && !is_renamed_child && !self.loses_not_null_names(wanted) || self.diff.remove.contains(&live.id) {
            return;
        }
        self.push(sql!("alter table {} alter column {} drop not null", self.holder(live.id), self.bare(live.id)));
        // That reaches the children, but from 18 on not those with a constraint of their own.
        for table in self.names.family(live.unit) {
            let Some(own) = self.names.column(table, &live.name).and_then(|own| self.wanted_schema.live(own)) else {
                continue;
            };
            let was_there = self.wanted_schema.objects().states(table)[0].since < self.wanted_schema.start;
            let is_handed_down = own.facet("not_null") == Some("") || own.facet("not_null_inherited").is_some();
            if own.id == live.id || is_handed_down && was_there {
                self.loosened.insert(own.id);
            }
            self.lock(table, Lock::Everything);
        }
    }
}
