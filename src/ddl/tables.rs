//! The statements that make tables, and tie them and their parts to their parents.

use std::collections::BTreeMap;

use super::merge::same_definition;
use super::script::{Builder, Lock};
use crate::model::run_as::with_pinned_path;
use crate::model::sql::{Joined, Sql, literal, quote, sql};
use crate::model::{Object, ObjectId, ObjectKind as Kind};

impl<'a> Builder<'a> {
    pub fn is_partitioned(&self, table: ObjectId) -> bool {
        !self.object(table).text("key").is_empty()
    }

    /// The column of the topmost parent that this one is, under whatever name.
    fn top_column(&self, column: &Object) -> ObjectId {
        self.wanted_schema.origin(column.id).unwrap_or(column.id)
    }

    /// Whether a new table must list all its columns and get its parents afterwards, for their order to be the wanted one.
    fn stands_alone(&mut self, wanted: &Object, columns: &[&Object]) -> bool {
        let above = wanted.link("parents").iter().flat_map(|parent| self.wanted_schema.columns_in_order(*parent));
        let mut handed: Vec<&Object> = Vec::new();
        for column in above {
            if handed.iter().all(|earlier| earlier.name != column.name) {
                handed.push(column);
            }
        }
        let place = |above: &&Object| {
            columns.iter().position(|own| self.top_column(own) == self.top_column(above) || own.name == above.name)
        };
        let places: Vec<usize> = handed.iter().filter_map(place).collect();
        if places.iter().copied().eq(0..places.len()) || !self.diff.keeps_order {
            return false;
        }
        // Only a superuser can mark the columns as inherited afterwards.
        let is_possible = places.len() == handed.len()
            && (wanted.facet("bound").is_some()
                || self.server.is_superuser
                || columns.iter().all(|own| own.facet("inherited").is_none()));
        if !is_possible {
            let label = self.wanted_schema.label(wanted.id);
            self.script.misplaced.push(format!("{label} would get its columns in the order of its parent's"));
        }
        is_possible
    }

    /// Whether every row of a table that comes back brings a value for the column.
    fn is_filled(&self, column: &Object) -> bool {
        let end = |id: ObjectId| self.wanted_schema.objects().states(id).last().map(|last| last.since);
        let members = self.wanted_schema.lineages.members(column.id);
        members.iter().all(|(member, _)| end(*member) == end(ObjectId::relation(member.1)))
            && !self.wanted_schema.remade.contains(&column.unit)
            && !self.diff.fills.contains_key(&self.top_column(column))
    }

    /// For a column in CREATE TABLE. One that is not validated may have NULLs in the rows that come back.
    fn early_not_null(&self, wanted: &Object, column: &Object) -> Option<String> {
        let name = column.facet("not_null")?;
        let is_required = wanted.link("parents").iter().any(|parent| {
            let above = self.names.column(*parent, &self.names.places[&column.id].1);
            above.and_then(|above| self.wanted_schema.get(above)).is_some_and(|above| self.has_not_null(above))
        });
        ((is_required || self.is_filled(column)) && column.facet("not_null_limits").is_none()).then(|| name.to_owned())
    }

    pub fn table(&mut self, wanted: &Object) {
        let columns = self.wanted_schema.columns_in_order(wanted.id);
        let parents = wanted.link("parents");
        for parent in parents {
            self.lay_out(*parent);
            self.parts(self.object(*parent), Kind::Column).into_iter().for_each(|column| self.make(column.id));
        }
        let is_elsewhere = |used: &&ObjectId| self.wanted_schema.any(**used).is_some_and(|used| used.unit != wanted.id);
        let used: Vec<ObjectId> =
            columns.iter().flat_map(|column| &column.uses).filter(is_elsewhere).copied().collect();
        used.into_iter().for_each(|used| self.make(used));
        let (since, then) = self.wording(wanted);
        self.claim(wanted.id);
        let stands_alone = self.stands_alone(wanted, &columns)
            || parents.is_empty()
            || wanted.is_foreign() && wanted.facet("bound").is_some();
        let is_copy = wanted.facet("bound").is_some() && !stands_alone;
        let mut declared = Vec::new();
        for column in &columns {
            let origin = if is_copy || column.facet("inherited").is_some() {
                self.wanted_schema.origin(column.id)
            } else {
                None
            };
            // Generated columns and the partition key name columns, so those get the names that they had then.
            let old = self
                .wanted_schema
                .objects()
                .near(column.id, if then.text("key").is_empty() { u64::MAX } else { since });
            let handed_name =
                origin.and_then(|origin| Some(self.names.place(origin)?.1.clone())).filter(|_| !stands_alone);
            let name = handed_name.or_else(|| Some(old?.name.clone())).unwrap_or_default();
            let is_taken = self.names.column(wanted.id, &name).is_some();
            let name = if is_taken { format!("walback_{}_{}", column.id.1, column.id.2) } else { name };
            self.names.set(column.id, (Some(wanted.id), name));
            self.made.entry(column.id).or_default();
            if stands_alone || origin.is_none() {
                declared.push(self.column_clause(column));
            }
        }
        let name = self.name(wanted.id);
        let mut afterwards = Vec::new();
        for column in &columns {
            let Some(constraint) = self.early_not_null(wanted, column) else { continue };
            let bare = self.bare(column.id);
            let handed =
                parents.iter().filter_map(|parent| self.names.column(*parent, &self.names.places[&column.id].1));
            let handed =
                handed.filter_map(|above| self.wanted_schema.get(above)).find(|above| self.has_not_null(above));
            let handed = handed.and_then(|above| self.not_null_name(above)).filter(|_| !stands_alone);
            match handed {
                Some(same)
                    if same == constraint && (same.is_empty() || column.facet("not_null_inherited").is_some()) => {}
                Some(other) if is_copy => afterwards.push(sql!(
                    "alter table {name} rename constraint {} to {}",
                    quote(&other),
                    quote(&constraint),
                    name
                )),
                _ if constraint.is_empty() => {
                    afterwards.push(sql!("alter table {name} alter column {bare} set not null", name, bare))
                }
                _ => declared.push(sql!("\n  constraint {} not null {bare}", quote(&constraint), bare)),
            }
            self.made.insert(column.id, BTreeMap::from([("not_null".into(), constraint)]));
        }
        if is_copy {
            declared.insert(0, sql!("like {} including generated", self.name(parents[0])));
        }
        // Were it logged for a moment, a protected target would count it as a table that has lost its protection.
        let unlogged = wanted.facet("unlogged").filter(|_| self.diff.replay_context.is_some());
        self.made.entry(wanted.id).or_default().extend(unlogged.map(|yes| ("unlogged".into(), yes.into())));
        let persistence = if unlogged.is_some() { "unlogged " } else { "" };
        let mut create =
            sql!("create {persistence}{} {name} ({})", wanted.noun(), declared.joined(","), persistence, name);
        if !stands_alone && !is_copy {
            create += sql!(" inherits ({})", parents.iter().map(|parent| self.name(*parent)).joined(", "));
            self.names.parents.insert(wanted.id, parents.to_vec());
        }
        if wanted.is_foreign() {
            create += sql!(" server {}", then.sql("server"));
        } else if self.is_partitioned(wanted.id) {
            create += sql!(" partition by {}", then.sql("key"));
            // The first statement to need the key evaluates its constants, for the rest of the transaction.
            if self.as_owner(wanted.id).is_some() && self.uses_any(wanted, &[Kind::Function]) {
                create += sql!("; insert into {name} select where false", name);
            }
        }
        self.push(self.parsing(&[&[wanted], &columns[..]].concat(), create));
        afterwards.into_iter().for_each(|statement| _ = self.push(statement));
        self.give_to_owner(wanted.id);
        parents.iter().for_each(|parent| self.lock(*parent, Lock::Everything));
    }

    /// What the column's NOT NULL is called at this point of the script.
    fn not_null_name(&self, column: &Object) -> Option<String> {
        let facets = self.made.get(&column.id).or(self.wanted_schema.live(column.id).map(|live| &*live.facets));
        facets?.get("not_null").cloned()
    }

    fn column_clause(&self, column: &Object) -> Sql {
        let last = self.wanted_schema.objects().near(column.id, u64::MAX);
        let then = last.filter(|last| same_definition(&self.wanted_schema.lineages.translate(last), column));
        let then = then.map_or(column, |then| &**then);
        sql!(
            "\n  {} {}{} {}",
            self.bare(column.id),
            self.type_of(column, then),
            then.sql("collation"),
            then.sql("generated")
        )
        .trimmed()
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
            if self.diff.replay_context.is_some() {
                self.meet_columns(wanted, *parent);
            } else {
                self.leave_default_partition(wanted, *parent);
            }
            self.meet_constraints(wanted, *parent);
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

    /// A table can get a parent only if it has that one's checks, and is NOT NULL where that one is.
    fn meet_constraints(&mut self, wanted: &Object, parent: ObjectId) {
        for above in
            self.wanted_schema.within(parent).into_iter().filter(|part| self.exists(part.id)).collect::<Vec<_>>()
        {
            let name = self.names.places[&above.id].1.clone();
            if above.kind == Kind::Column && self.has_not_null(above) && !self.diff.make.contains(&wanted.id) {
                let own = self.names.column(wanted.id, &name).and_then(|own| self.wanted_schema.get(own));
                if let Some(own) = own.filter(|own| own.facet("not_null").is_some() && !self.has_not_null(own)) {
                    self.require_value(own);
                    self.made.insert(own.id, (*self.wanted_schema.live(own.id).unwrap_or(own).facets).clone());
                    self.made
                        .entry(own.id)
                        .or_default()
                        .insert("not_null".into(), own.facet("not_null").unwrap_or_default().into());
                }
            }
            if above.text("type") != "c"
                || above.text("definition").ends_with(" NO INHERIT")
                || above.kind != Kind::Constraint
            {
                continue;
            }
            let own = self.parts(wanted, Kind::Constraint).into_iter().find(|own| own.name == above.name);
            match own {
                Some(own) if !self.diff.make.contains(&own.id) => {}
                Some(own) if own.facet("inherited").is_none() => self.make(own.id),
                _ if self.has_check(wanted.id, &name) => {}
                _ => {
                    let definition = self.wording(above).1.sql("definition");
                    let valid = if own.unwrap_or(above).facet("unvalidated").is_some() { " not valid" } else { "" };
                    let add = sql!(
                        "alter table {} add constraint {} {definition}{valid}",
                        self.name(wanted.id),
                        quote(&name),
                        definition,
                        valid
                    );
                    self.push(self.validating(above, add));
                }
            }
        }
    }

    /// Whether a parent that the table has by now has handed it a check of this name.
    fn has_check(&self, table: ObjectId, name: &str) -> bool {
        self.names
            .parents
            .get(&table)
            .into_iter()
            .flatten()
            .any(|parent| self.names.constraint(*parent, name).is_some())
    }

    /// Whether the index or key of a partitioned table must not reach its partitions by itself, since the wanted schema
    /// says which index of each belongs to it. A partition that was made later has none, and gets one from the server.
    pub fn is_made_alone(&self, wanted: &Object) -> bool {
        let has_own =
            |child: ObjectId| self.wanted_schema.within(child).iter().any(|part| part.link("attached") == [wanted.id]);
        wanted.facet("invalid").is_some() || self.names.children(wanted.unit).into_iter().all(has_own)
    }

    pub fn attach_index(&mut self, wanted: &Object) {
        let [above] = *wanted.link("attached") else { return };
        let was_attached = self.wanted_schema.live(wanted.id).is_some_and(|live| live.link("attached") == [above]);
        let is_new = self.made.contains_key(&wanted.id) || self.made.contains_key(&above);
        if wanted.text("type") != "f" && (!was_attached || is_new) && self.exists(above) {
            self.push(sql!("alter index {} attach partition {}", self.name(above), self.name(wanted.id)));
        }
    }

    /// Says of a child's columns and checks whether they are its own as well as its parent's. No command sets that
    /// alone, so where it differs this writes the catalog, as `pg_upgrade` does. That takes a superuser.
    pub fn mark_inherited(&mut self, table: &Object) {
        let is_partition = table.facet("bound").is_some();
        let mut columns = Vec::new();
        let mut constraints = Vec::new();
        for part in self.wanted_schema.within(table.id) {
            let entry = |name: &str, facet: &str| sql!("({}, {})", literal(name), part.facet(facet).is_none());
            match (part.kind, part.facet("not_null")) {
                (Kind::Constraint, _) if part.text("type") == "c" && !is_partition => {
                    constraints.push(entry(&part.name, "inherited"))
                }
                (Kind::Column, not_null) => {
                    columns.extend((!is_partition).then(|| entry(&part.name, "inherited")));
                    let named = not_null.filter(|name| !name.is_empty() && !part.row.is_empty());
                    constraints.extend(named.map(|name| entry(name, "not_null_inherited")));
                }
                _ => {}
            }
        }
        let mut body = Sql::new();
        for (catalog, prefix, entries) in [("pg_attribute", "att", columns), ("pg_constraint", "con", constraints)] {
            if entries.is_empty() {
                continue;
            }
            let differing = sql!(
                "{prefix}relid = {}::regclass and {prefix}inhcount > 0 and ({prefix}name::text, not {prefix}islocal) in (values {})",
                literal(&self.name(table.id)),
                entries.joined(", "),
                prefix
            );
            body += sql!(
                "if exists (select from {catalog} where {differing}) then
                 update {catalog} set {prefix}islocal = not {prefix}islocal where {differing}; end if;\n",
                catalog,
                differing,
                prefix
            );
        }
        if !body.is_empty() {
            self.push(with_pinned_path(&sql!("do {}", literal(&sql!("begin {body} end", body)))));
            self.script.is_partly_unreported = true;
        }
    }

    /// A typed table follows its type and takes no command of its own, so it is a plain one while either changes.
    pub fn untype(&mut self, live: &Object) {
        if !live.link("type").is_empty() {
            self.push(sql!("alter table {} not of", self.name(live.id)));
            self.lock(live.id, Lock::Everything);
        }
    }

    pub fn give_type(&mut self, wanted: &Object) {
        if let [whole] = wanted.link("type") {
            self.push(sql!("alter table {} of {}", self.name(wanted.id), self.name(*whole)));
        }
    }
}
