//! The statements that make things, each after what it needs.

use super::diff::INTEGERS;
use super::merge::same_definition;
use super::script::{Builder, Lock, Online};
use crate::model::sql::{Joined, Sql, literal, quote, sql};
use crate::model::{Object, ObjectId, ObjectKind as Kind};

impl<'a> Builder<'a> {
    /// Makes an object if it is to be made and has not been yet.
    pub fn make(&mut self, lineage: ObjectId) {
        if !self.diff.make.contains(&lineage) || self.made.contains_key(&lineage) {
            return;
        }
        let wanted = self.object(lineage);
        wanted.parent.into_iter().for_each(|parent| self.make(parent));
        if self.made.contains_key(&lineage) {
            return;
        }
        self.made.insert(lineage, Default::default());
        wanted.uses.iter().chain(wanted.link("parents")).for_each(|used| self.make(*used));
        match wanted.kind {
            Kind::Table => self.table(wanted),
            Kind::Column => self.column(wanted),
            Kind::Enum => self.enumeration(wanted),
            Kind::Sequence | Kind::Identity => self.sequence(wanted),
            Kind::Constraint => self.constraint(wanted),
            Kind::Label | Kind::Attribute | Kind::ViewColumn => {}
            _ => self.plain(wanted),
        }
    }

    /// Notes that the next statement makes the object under its final name.
    pub fn claim(&mut self, lineage: ObjectId) {
        let place = self.final_place(lineage);
        self.vacate(lineage, &place);
        self.names.set(lineage, place);
        self.made.entry(lineage).or_default();
    }

    fn parts(&self, whole: &Object, kind: Kind) -> Vec<&'a Object> {
        self.wanted_schema.within(whole.id).into_iter().filter(|part| part.kind == kind).collect()
    }

    /// The kinds that one statement makes from their text.
    fn plain(&mut self, wanted: &Object) {
        let lineage = wanted.id;
        let (since, then) = self.wording(wanted);
        let definition = then.sql("definition");
        if matches!(wanted.kind, Kind::Function | Kind::Index | Kind::Trigger | Kind::Rule | Kind::Statistics) {
            let place = (then.parent.map(|parent| self.wanted_schema.lineages.of(parent)), then.name.clone());
            self.vacate(lineage, &place);
            self.names.set(lineage, place);
        } else {
            self.claim(lineage);
        }
        let name = self.name(lineage);
        let bare = self.bare(lineage);
        let holder = self.holder(lineage);
        let query = then.sql("query").trimmed();
        let sql = match wanted.kind {
            Kind::Schema => sql!("create schema {bare}", bare),
            Kind::Extension => {
                let schema = wanted
                    .parent
                    .filter(|schema| self.exists(*schema))
                    .map(|schema| sql!(" schema {}", self.bare(schema)));
                sql!(
                    "create extension {bare}{} version {}",
                    schema.unwrap_or_default(),
                    literal(wanted.facet("version").unwrap_or_default()),
                    bare
                )
            }
            Kind::Domain | Kind::Type => sql!("create {} {name} as {definition}", wanted.kind.noun(), name, definition),
            Kind::View => sql!("create view {name} as\n{query}", name, query),
            Kind::MaterializedView => sql!("create materialized view {name} as\n{query}\nwith no data", name, query),
            Kind::Default => self.default(wanted, &then.sql("expression")),
            Kind::Policy => {
                sql!("create policy {bare} on {holder} {}{definition}", then.sql("head"), bare, holder, definition)
            }
            Kind::PublicationEntry => {
                sql!("alter publication {bare} add table only {holder}{definition}", bare, holder, definition)
            }
            Kind::Index if self.is_partitioned(wanted.unit) => definition.replace_first(" ON ONLY ", " ON "),
            _ => definition.trimmed(),
        };
        let online = if wanted.kind == Kind::Index { self.concurrently(wanted, &sql) } else { Vec::new() };
        let sql = self.parsing(&[wanted], sql);
        self.push(sql).online = online;
        match wanted.kind {
            // Until then a SECURITY DEFINER function would run as the session's role.
            Kind::Domain | Kind::Function => self.give_to_owner(lineage),
            // The statements that run as an owner need its rights there.
            Kind::Schema => self.adjust(wanted),
            _ => {}
        }
        self.order.push(lineage);
        if wanted.unit != lineage {
            self.lock(
                lineage,
                if matches!(wanted.kind, Kind::Index | Kind::Trigger | Kind::Statistics) {
                    Lock::Writes
                } else {
                    Lock::Everything
                },
            );
        }
        if wanted.kind == Kind::Index {
            self.made.insert(
                lineage,
                then.facets
                    .iter()
                    .filter(|(name, _)| *name == "options")
                    .map(|(a, b)| (a.clone(), b.clone()))
                    .collect(),
            );
            self.probe_unique(wanted, &(since, then.clone()));
        }
        for part in self.parts(wanted, Kind::ViewColumn).into_iter().chain(self.parts(wanted, Kind::Attribute)) {
            let mut members = self
                .wanted_schema
                .lineages
                .members(part.id)
                .into_iter()
                .filter_map(|(member, _)| self.wanted_schema.objects().near(member, since));
            let name = members.find(|member| member.unit == then.id).map_or(&part.name, |member| &member.name);
            self.names.set(part.id, (Some(lineage), name.clone()));
            self.made.entry(part.id).or_default();
        }
    }

    fn default(&self, wanted: &Object, expression: &Sql) -> Sql {
        let holder = self.holder(wanted.id);
        let column = wanted.parent.expect("a default has a parent");
        // A column that comes back also comes to the partitions that were made while it was gone.
        let only =
            if self.diff.make.contains(&column) && !self.diff.make.contains(&wanted.unit) { "" } else { "only " };
        match self.object(column).kind {
            Kind::Domain => sql!("alter domain {holder} set default {expression}", holder, expression),
            _ => sql!(
                "alter table {only}{holder} alter column {} set default {expression}",
                self.bare(column),
                only,
                holder,
                expression
            ),
        }
    }

    pub fn is_partitioned(&self, table: ObjectId) -> bool {
        !self.object(table).text("key").is_empty()
    }

    /// A build that failed has left an invalid index behind.
    fn concurrently(&self, wanted: &Object, create: &Sql) -> Vec<Online> {
        let pieces = [
            sql!("drop index concurrently if exists {}", self.name(wanted.id)),
            create.replace_first(" INDEX ", " INDEX CONCURRENTLY "),
        ];
        if self.is_partitioned(wanted.unit) { Vec::new() } else { pieces.into_iter().map(Online::Concurrent).collect() }
    }

    fn enumeration(&mut self, wanted: &Object) {
        let mut labels = self.parts(wanted, Kind::Label);
        // Adding a label may renumber the others, so all numbers are taken from one moment where they can be.
        let order = |label: &Object| {
            self.wanted_schema.live(label.id).unwrap_or(label).text("order").parse::<f32>().unwrap_or_default()
        };
        let all_live = labels.iter().all(|label| self.wanted_schema.live(label.id).is_some());
        let first = |label: &Object| {
            self.wanted_schema
                .objects()
                .near(self.wanted_schema.lineages.members(label.id)[0].0, self.classes.start)
                .map_or(0.0, |then| then.text("order").parse().unwrap_or_default())
        };
        let succeeded = self.wanted_schema.lineages.forebear(wanted.id).is_some();
        labels.sort_by(|a, b| {
            if all_live && !succeeded { order(a).total_cmp(&order(b)) } else { f32::total_cmp(&first(a), &first(b)) }
        });
        self.claim(wanted.id);
        labels.iter().for_each(|label| self.claim(label.id));
        let texts: Vec<_> = labels.iter().map(|label| literal(&self.final_place(label.id).1)).collect();
        self.push(sql!("create type {} as enum ({})", self.name(wanted.id), texts.joined(", ")));
    }

    fn type_of(&self, column: &Object, then: &Object) -> Sql {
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

    fn table(&mut self, wanted: &Object) {
        let columns = self.parts(wanted, Kind::Column);
        let parents = wanted.link("parents");
        for needed in parents
            .iter()
            .flat_map(|parent| self.wanted_schema.within(*parent))
            .filter(|part| part.kind == Kind::Column)
        {
            self.make(needed.id);
        }
        columns
            .iter()
            .flat_map(|column| &column.uses)
            .filter(|used| self.wanted_schema.any(**used).is_some_and(|used| used.unit != wanted.id))
            .for_each(|used| self.make(*used));
        let (since, then) = self.wording(wanted);
        self.claim(wanted.id);
        let is_partition = wanted.facet("bound").is_some();
        let mut declared = Vec::new();
        for column in &columns {
            let origin = if is_partition || column.facet("inherited").is_some() {
                self.wanted_schema.origin(column.id)
            } else {
                None
            };
            // Generated columns and the partition key name columns, so those get the names that they had then.
            let old_name = || {
                self.wanted_schema
                    .objects()
                    .near(column.id, if then.text("key").is_empty() { u64::MAX } else { since })
                    .map(|then| then.name.clone())
            };
            let name = origin
                .and_then(|origin| Some(self.names.place(origin)?.1.clone()))
                .or_else(old_name)
                .unwrap_or_default();
            let taken = self.names.column(wanted.id, &name).is_some();
            self.names.set(
                column.id,
                (Some(wanted.id), if taken { format!("walback_{}_{}", column.id.1, column.id.2) } else { name }),
            );
            self.made.entry(column.id).or_default();
            declared.extend(origin.is_none().then_some(*column));
        }
        let declare = |column: &&Object| {
            let then = self
                .wanted_schema
                .objects()
                .near(column.id, u64::MAX)
                .filter(|last| same_definition(&self.wanted_schema.lineages.translate(last), column));
            let then = then.map_or(*column, |then| &**then);
            let lineage = sql!(
                "\n  {} {}{} {}",
                self.bare(column.id),
                self.type_of(column, then),
                then.sql("collation"),
                then.sql("generated")
            );
            lineage.trimmed()
        };
        let above: Vec<_> = parents.iter().map(|parent| self.name(*parent)).collect();
        let mut sql = sql!("create table {} (", self.name(wanted.id));
        match is_partition {
            true => sql += sql!("like {} including generated including constraints)", above[0]),
            false => sql += sql!("{})", declared.iter().map(declare).joined(",")),
        }
        if !is_partition && !above.is_empty() {
            sql += sql!(" inherits ({})", above.iter().joined(", "));
            self.names.parents.insert(wanted.id, parents.to_vec());
        }
        if self.is_partitioned(wanted.id) {
            sql += sql!(" partition by {}", then.sql("key"));
            // The first statement to need the key evaluates its constants, for the rest of the transaction.
            if self.as_owner(wanted.id).is_some() && self.uses_any(wanted, &[Kind::Function]) {
                sql += sql!("; insert into {} select where false", self.name(wanted.id));
            }
        }
        self.push(self.parsing(&[&[wanted], &columns[..]].concat(), sql));
        self.give_to_owner(wanted.id);
        parents.iter().for_each(|parent| self.lock(*parent, Lock::Everything));
    }

    pub fn attach(&mut self, wanted: &Object) {
        for parent in wanted.link("parents") {
            if self.names.parents.get(&wanted.id).is_some_and(|parents| parents.contains(parent)) {
                continue;
            }
            for column in self.parts(wanted, Kind::Column) {
                if let Some(place) = self.wanted_schema.origin(column.id).and_then(|origin| self.names.place(origin)) {
                    self.put(column.id, &(Some(wanted.id), place.1.clone()));
                }
            }
            let name = self.name(wanted.id);
            let above = self.name(*parent);
            self.push(match wanted.keyword("bound") {
                Some(bound) => self.reading(
                    &[*parent, wanted.id],
                    sql!("alter table {above} attach partition {name} {bound}", above, name, bound),
                ),
                None => sql!("alter table {name} inherit {above}", name, above),
            });
            self.lock(wanted.id, Lock::Everything);
            self.lock(*parent, Lock::Everything);
            self.names.parents.entry(wanted.id).or_default().push(*parent);
        }
    }

    fn column(&mut self, wanted: &Object) {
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
        self.push(self.evaluating(&objects, if is_draw { "" } else { &expression }, add));
        self.script.warnings.push(format!("{} comes last in its table", self.wanted_schema.label(wanted.id)));
    }

    pub fn retype(&mut self, wanted: &Object) {
        if self.follows_parent(wanted) {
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
            // Later values carry an offset, which a timestamp's own input would simply drop.
            "text" if base == "timestamp without time zone" => sql!(
                " using case when {bare}::text ~ '[0-9]:[0-9.:]+[+-][0-9]' then {bare}::text::timestamptz::timestamp else {bare}::text::timestamp end",
                bare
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
            Some(zone) if base.starts_with("time") => {
                sql!("set local timezone = {};\n{alter};\nset local timezone = 'UTC'", literal(zone), alter)
            }
            _ => alter,
        });
        self.probe_fit(wanted);
    }

    /// The time zone of the selected command that changed an object.
    pub fn zone(&self, lineage: ObjectId) -> Option<&'a str> {
        Some(&self.wanted_schema.objects().commands.get(self.diff.causes.get(&lineage)?)?.time_zone)
    }

    fn constraint(&mut self, wanted: &Object) {
        let lineage = wanted.id;
        let kind = wanted.text("type");
        if kind == "c" && wanted.facet("inherited").is_some() {
            // It comes from its parent, under that one's name.
            return;
        }
        let wording = self.wording(wanted);
        self.claim(lineage);
        let of_domain = self.object(wanted.unit).kind == Kind::Domain;
        let table = sql!("alter {} {}", if of_domain { "domain" } else { "table" }, self.holder(lineage));
        let bare = self.bare(lineage);
        let definition = wording.1.sql("definition");
        // From 18 on, a primary key would make the NOT NULL constraints of a partition, under names of its own.
        if kind == "p" && wanted.facet("inherited").is_some() && self.diff.make.contains(&wanted.unit) {
            for column in self.parts(self.object(wanted.unit), Kind::Column) {
                if let Some(name) =
                    column.facet("not_null").filter(|name| !name.is_empty() && wanted.uses.contains(&column.id))
                {
                    self.push(sql!("{table} add constraint {} not null {}", quote(name), self.bare(column.id), table));
                }
            }
        }
        let add = sql!("{table} add constraint {bare} {definition}", table, bare, definition);
        let unvalidated = wanted.facet("unvalidated").is_some();
        let online = match kind {
            _ if unvalidated || of_domain || self.is_partitioned(wanted.unit) => Vec::new(),
            "c" | "f" => vec![
                Online::Brief(self.parsing(&[wanted], sql!("{add} not valid", add))),
                Online::Brief(self.validating(wanted, sql!("{table} validate constraint {bare}", table, bare))),
            ],
            // A temporal key has an exclusion index, which only its constraint can make.
            "p" | "u" if !definition.contains("DEFERRABLE") && !definition.contains(" WITHOUT OVERLAPS") => {
                let (what, columns) = definition.split_at(definition.find('(').unwrap_or_default());
                let columns = Sql::trusted(columns);
                let nulls = if what.contains("NULLS NOT") { " nulls not distinct" } else { "" };
                let index = sql!(
                    "CREATE UNIQUE INDEX {bare} ON {} {columns}{nulls}",
                    self.holder(lineage),
                    bare,
                    columns,
                    nulls
                );
                let adopt = sql!(
                    "{table} add constraint {bare} {} using index {bare}",
                    if kind == "p" { "primary key" } else { "unique" },
                    table,
                    bare
                );
                self.concurrently(wanted, &index).into_iter().chain([Online::Brief(adopt)]).collect()
            }
            _ => Vec::new(),
        };
        let add = if unvalidated {
            self.parsing(&[wanted], sql!("{add} not valid", add))
        } else {
            self.validating(wanted, add)
        };
        self.push(add).online = online;
        self.lock(lineage, if kind == "f" { Lock::Writes } else { Lock::Everything });
        wanted.link("references").iter().for_each(|column| self.lock(*column, Lock::Writes));
        self.made
            .insert(lineage, unvalidated.then(|| ("unvalidated".to_owned(), "true".to_owned())).into_iter().collect());
        if !unvalidated {
            self.probe_constraint(wanted, &wording);
        }
    }

    /// Gives rows that lack a value the column's default or the operator's, and then makes it NOT NULL.
    pub fn require_values(&mut self, wanted: &Object) {
        let lineage = wanted.id;
        let staying = if self.diff.make.contains(&lineage) { None } else { self.wanted_schema.live(lineage) };
        let had = staying.and_then(|live| live.facet("not_null"));
        let Some(constraint) = wanted.facet("not_null") else { return };
        if had.is_some() || !self.exists(lineage) {
            return;
        }
        let holder = self.holder(lineage);
        let bare = self.bare(lineage);
        let is_restored =
            self.wanted_schema.live(lineage).is_none() || self.wanted_schema.lineages.forebear(lineage).is_some();
        let supplier = if is_restored && self.wanted_schema.live(wanted.unit).is_some() {
            self.wanted_schema.supplier(wanted)
        } else {
            None
        };
        let inherited = self.follows_parent(wanted)
            && self
                .wanted_schema
                .origin(lineage)
                .and_then(|origin| self.wanted_schema.get(origin)?.facet("not_null"))
                .is_some();
        if inherited {
            return;
        }
        let value = match (self.diff.fills.get(&lineage), supplier) {
            (Some(fill), _) => Some(sql!("({fill}\n)", fill)),
            (None, Some(identity)) if identity.kind == Kind::Identity => Some(self.stand_in(identity)),
            (None, Some(_)) => Some("default".into()),
            (None, None) => None,
        };
        if value.is_none() || self.diff.fills.contains_key(&lineage) {
            self.probe_nulls(wanted);
        }
        let fill = value.map(|value| {
            self.filling(
                lineage,
                sql!(
                    "update {holder} set {bare} = {value} where pg_catalog.num_nulls({bare}) = 1",
                    holder,
                    bare,
                    value
                ),
            )
        });
        let set = match constraint {
            "" => sql!("alter table {holder} alter column {bare} set not null", holder, bare),
            name => sql!("alter table {holder} add constraint {} not null {bare}", quote(name), holder, bare),
        };
        // A validated check spares SET NOT NULL its scan. Rows are filled before it too, or they could not be updated.
        let helper = sql!("constraint walback_not_null_{}", lineage.2);
        let pieces = [
            fill.clone(),
            Some(sql!(
                "alter table {holder} drop {helper}",
                helper = helper.replace("constraint", "constraint if exists"),
                holder
            )),
            Some(sql!("alter table {holder} add {helper} check ({bare} is not null) not valid", holder, helper, bare)),
            fill.clone(),
            Some(sql!("alter table {holder} validate {helper}", holder, helper)),
            Some(sql!("{set};\nalter table {holder} drop {helper}", set, holder, helper)),
        ];
        self.push(fill.map_or(set.clone(), |fill| sql!("{fill};\n{set}", fill, set))).online =
            pieces.into_iter().flatten().map(Online::Brief).collect();
        self.lock(lineage, Lock::Everything);
    }

    /// Once it has its owner back, since REFRESH runs the query as the owner.
    pub fn populate(&mut self, wanted: &Object) {
        let last = if self.made.contains_key(&wanted.id) {
            self.wanted_schema.objects().near(wanted.id, u64::MAX)
        } else {
            None
        };
        if wanted.kind == Kind::MaterializedView && last.is_some_and(|last| !last.text("populated").is_empty()) {
            self.push(sql!("refresh {}", self.reference(wanted.id)));
            self.script
                .warnings
                .push(format!("{} is computed anew from today's rows", self.wanted_schema.label(wanted.id)));
        }
    }

    pub fn replace_function(&mut self, wanted: &Object) {
        let live = if wanted.kind == Kind::Function && !self.diff.make.contains(&wanted.id) {
            self.wanted_schema.live(wanted.id)
        } else {
            None
        };
        if live.is_some_and(|live| !same_definition(live, wanted)) {
            let (_, then) = self.wording(wanted);
            self.put(wanted.id, &(then.parent.map(|schema| self.wanted_schema.lineages.of(schema)), then.name.clone()));
            self.push(then.sql("definition").trimmed());
        }
    }
}
