//! The statements that make things, each after what it needs.

use super::merge::same_definition;
use super::script::{Builder, Lock, Online};
use crate::model::session_settings::with_users_times;
use crate::model::sql::{Joined, Sql, literal, sql};
use crate::model::{Object, ObjectId, ObjectKind as Kind};

impl<'a> Builder<'a> {
    /// Makes an object if it is to be made and has not been yet.
    pub fn make(&mut self, lineage: ObjectId) {
        if !self.diff.make.contains(&lineage) || self.made.contains_key(&lineage) {
            return;
        }
        let wanted = self.object(lineage);
        if let Some(extension) = self.wanted_schema.extension_of(wanted)
            && self.diff.make.contains(&extension)
        {
            return self.make(extension);
        }
        wanted.parent.into_iter().for_each(|parent| self.make(parent));
        if wanted.kind == Kind::Column {
            self.lay_out(wanted.unit);
        }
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

    pub fn parts(&self, whole: &Object, kind: Kind) -> Vec<&'a Object> {
        self.wanted_schema.within(whole.id).into_iter().filter(|part| part.kind == kind).collect()
    }

    /// The kinds that one statement makes from their text.
    fn plain(&mut self, wanted: &Object) {
        let lineage = wanted.id;
        let (since, then) = self.wording(wanted);
        let definition = then.sql("definition");
        if matches!(
            wanted.kind,
            Kind::Function | Kind::Other | Kind::Index | Kind::Trigger | Kind::Rule | Kind::Statistics
        ) {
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
                sql!(
                    "alter publication {} add table only {holder}{definition}",
                    self.publication(wanted),
                    holder,
                    definition
                )
            }
            Kind::Index if self.is_partitioned(wanted.unit) && !self.is_made_alone(wanted) => {
                definition.replace_first(" ON ONLY ", " ON ")
            }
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
            Kind::Extension => self.take_members(wanted),
            Kind::Other if wanted.text("noun") == "event trigger" => self.script.is_partly_unreported = true,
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

    /// Its script has made its tables and sequences. The rows that come back take the place of those that it gave them.
    fn take_members(&mut self, extension: &Object) {
        let wanted_schema = self.wanted_schema;
        let members = self.diff.make.iter().filter_map(|lineage| wanted_schema.get(*lineage));
        let members: Vec<&Object> =
            members.filter(|own| wanted_schema.extension_of(own) == Some(extension.id)).collect();
        for member in &members {
            self.claim(member.id);
            self.made.insert(member.id, (*member.facets).clone());
        }
        for member in members {
            if member.kind == Kind::Table && self.diff.replay_context.is_none() {
                self.push(sql!("delete from only {}", self.name(member.id)));
            } else if let (Kind::Sequence | Kind::Identity, Some(next)) = (member.kind, self.last_known(member)) {
                self.advance(&self.name(member.id), member, next);
            }
        }
    }

    /// The name that the publication of an entry has by now.
    pub fn publication(&self, entry: &Object) -> Sql {
        let is_it = |used: &&ObjectId| self.exists(**used) && self.object(**used).text("noun") == "publication";
        self.bare(*entry.uses.iter().find(is_it).unwrap_or(&entry.id))
    }

    fn default(&self, wanted: &Object, expression: &Sql) -> Sql {
        let holder = self.holder(wanted.id);
        let column = wanted.parent.expect("a default has a parent");
        // A column that comes back also comes to the partitions that were made while it was gone.
        let only = if self.diff.make.contains(&column) && !self.diff.make.contains(&wanted.unit) {
            ""
        } else {
            self.diff.only()
        };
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

    /// A build that failed has left an invalid index behind.
    fn concurrently(&self, wanted: &Object, create: &Sql) -> Vec<Online> {
        let pieces = [
            sql!("drop index concurrently if exists {}", self.name(wanted.id)),
            create.replace_first(" INDEX ", " INDEX CONCURRENTLY "),
        ];
        if self.is_partitioned(wanted.unit) { Vec::new() } else { pieces.into_iter().map(Online::Concurrent).collect() }
    }

    fn enumeration(&mut self, wanted: &Object) {
        let labels = self.wanted_schema.labels_in_order(wanted.id);
        self.claim(wanted.id);
        labels.iter().for_each(|label| self.claim(label.id));
        let texts: Vec<_> = labels.iter().map(|label| literal(&self.final_place(label.id).1)).collect();
        self.push(sql!("create type {} as enum ({})", self.name(wanted.id), texts.joined(", ")));
    }

    fn constraint(&mut self, wanted: &Object) {
        let lineage = wanted.id;
        let kind = wanted.text("type");
        let handed_down = wanted.link("attached").first().map(|above| self.object(*above));
        if kind == "c" && wanted.facet("inherited").is_some()
            || kind == "f" && handed_down.is_some_and(|above| above.name == wanted.name)
        {
            // It comes from its parent, under that one's name.
            self.names.set(lineage, self.final_place(lineage));
            let is_unchecked = kind == "c" || wanted.facet("unvalidated").is_some();
            self.made.insert(
                lineage,
                is_unchecked.then(|| ("unvalidated".to_owned(), "true".to_owned())).into_iter().collect(),
            );
            return;
        }
        let wording = self.wording(wanted);
        self.claim(lineage);
        let of_domain = self.object(wanted.unit).kind == Kind::Domain;
        let is_alone =
            !of_domain && !["c", "f"].contains(&kind) && self.is_partitioned(wanted.unit) && self.is_made_alone(wanted);
        let table = match (of_domain, is_alone) {
            (true, _) => sql!("alter domain {}", self.holder(lineage)),
            (false, true) => sql!("alter table only {}", self.holder(lineage)),
            (false, false) => sql!("alter table {}", self.holder(lineage)),
        };
        let bare = self.bare(lineage);
        let definition = wording.1.sql("definition");
        let add = sql!("{table} add constraint {bare} {definition}", table, bare, definition);
        let unvalidated = wanted.facet("unvalidated").is_some();
        let not_valid = if definition.ends_with(" NOT ENFORCED") { "" } else { " not valid" };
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
            self.parsing(&[wanted], sql!("{add}{not_valid}", add, not_valid))
        } else {
            self.validating(wanted, add)
        };
        self.push(add).online = online;
        self.lock(lineage, if kind == "f" { Lock::Writes } else { Lock::Everything });
        wanted.link("references").iter().for_each(|column| self.lock(*column, Lock::Writes));
        self.made
            .insert(lineage, unvalidated.then(|| ("unvalidated".to_owned(), "true".to_owned())).into_iter().collect());
        // A probe compares by equality, which is not what a period needs.
        if !unvalidated && !definition.contains("PERIOD ") && !definition.contains(" WITHOUT OVERLAPS") {
            self.probe_constraint(wanted, &wording);
        }
    }

    /// Once it has its owner back, since REFRESH runs the query as the owner.
    pub fn populate(&mut self, wanted: &Object) {
        // A description from version 1 of the schema has no such facet.
        let is_populated = match self.wanted_schema.objects().near(wanted.id, u64::MAX) {
            Some(last) if wanted.row.is_empty() => !last.text("populated").is_empty(),
            _ => wanted.facet("unpopulated").is_none(),
        };
        if wanted.kind == Kind::MaterializedView && self.made.contains_key(&wanted.id) && is_populated {
            self.push(with_users_times(&sql!("refresh {}", self.reference(wanted.id))));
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
        if live.is_some_and(|live| !same_definition(live, wanted)) && self.replaced.insert(wanted.id) {
            wanted.uses.iter().for_each(|used| self.make(*used));
            let (_, then) = self.wording(wanted);
            self.put(wanted.id, &(then.parent.map(|schema| self.wanted_schema.lineages.of(schema)), then.name.clone()));
            self.push(then.sql("definition").trimmed());
        }
    }
}
