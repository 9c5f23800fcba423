//! The statements that take things away. None says CASCADE: what we do not know of must stop us, not vanish.

use std::collections::BTreeMap;

use super::script::{Builder, Lock};
use crate::model::sql::{Sql, sql};
use crate::model::{Object, ObjectId, ObjectKind as Kind};

type Dependents = BTreeMap<ObjectId, Vec<ObjectId>>;

impl Builder<'_> {
    /// Frees an object that stays from the ties and limits that it should not have.
    pub fn release(&mut self, wanted: &Object) {
        let Some(live) = self.wanted_schema.live(wanted.id) else { return };
        if self.diff.remove.contains(&wanted.id) {
            return;
        }
        let name = self.name(live.id);
        self.untype(live);
        if live.link("owned_by").iter().any(|column| {
            wanted.link("owned_by") != [*column]
                || self.diff.order.moved.contains(column)
                || self.diff.is_rebuilt(*column)
        }) {
            self.push(sql!("alter sequence {name} owned by none", name));
            self.names.owners.remove(&live.id);
        }
        if live.facet("not_null").is_some() && wanted.facet("not_null").is_none() && live.kind == Kind::Domain {
            self.push(sql!("alter domain {name} drop not null", name));
        }
        for parent in &live.link("parents")[self.wanted_schema.staying_parents(live.id).len()..] {
            self.lock(*parent, Lock::Everything);
            self.lock(live.id, Lock::Everything);
            self.names.parents.entry(live.id).or_default().retain(|other| other != parent);
            if live.facet("bound").is_none() {
                self.push(sql!("alter table {name} no inherit {}", self.name(*parent), name));
                continue;
            }
            self.push(sql!("alter table {} detach partition {name}", self.name(*parent), name));
        }
    }

    /// First of all, as one keeps the partitions that it refers to from being detached.
    pub fn remove_foreign_keys(&mut self) {
        let removed = self.diff.remove.iter().filter_map(|lineage| self.wanted_schema.live(*lineage));
        for key in removed.filter(|live| {
            live.text("type") == "f" && live.link("attached").is_empty() && live.kind == Kind::Constraint
        }) {
            self.remove(key.id, &Dependents::new());
        }
    }

    pub fn remove_all(&mut self) {
        let mut dependents = Dependents::new();
        let mut lineages: Vec<&Object> = self
            .diff
            .remove
            .iter()
            .chain(self.diff.retype.keys())
            .filter_map(|lineage| self.wanted_schema.live(*lineage))
            .collect();
        for live in &lineages {
            // A column or an attribute goes with its whole, which must therefore go before what the part uses.
            let goes_along = self.is_part_of_removed(live);
            for needed in live.uses.iter().chain(&live.parent).chain(live.link("parents")).chain(live.link("type")) {
                dependents.entry(*needed).or_default().push(if goes_along && *needed != live.unit {
                    live.unit
                } else {
                    live.id
                });
            }
        }
        lineages.sort_by_key(|live| (std::cmp::Reverse(live.kind), self.wanted_schema.depth(live.unit)));
        lineages.iter().filter(|live| live.kind != Kind::Schema).for_each(|live| self.remove(live.id, &dependents));
    }

    fn is_part_of_removed(&self, live: &Object) -> bool {
        // A parent may have handed down the same check.
        let is_check_of_a_child = live.kind == Kind::Constraint
            && live.text("type") == "c"
            && self.wanted_schema.live(live.unit).is_some_and(|table| !table.link("parents").is_empty());
        (is_check_of_a_child || matches!(live.kind, Kind::Column | Kind::ViewColumn | Kind::Label | Kind::Attribute))
            && self.diff.remove.contains(&live.unit)
    }

    /// A foreign key to a table above it keeps it from being dropped while it is attached.
    fn is_referenced_partition(&self, table: &Object) -> bool {
        let mut above = Vec::new();
        let mut own = table;
        while let ([parent], Some(_)) = (own.link("parents"), own.facet("bound")) {
            above.push(parent.1);
            own = self.wanted_schema.live(*parent).unwrap_or_else(|| self.object(*parent));
        }
        let mut keys = self.wanted_schema.objects().current().take_while(|_| !above.is_empty());
        keys.any(|key| {
            key.link("references").first().is_some_and(|column| above.contains(&column.1))
                && !self.removed.contains(&key.id)
        })
    }

    /// The statement for its parent does it too.
    pub fn follows_parent(&self, object: &Object) -> bool {
        object.facet("inherited").is_some()
            && self.names.parents.get(&object.unit).is_some_and(|parents| !parents.is_empty())
    }

    fn remove(&mut self, lineage: ObjectId, dependents: &Dependents) {
        if !self.removed.insert(lineage) {
            return;
        }
        let live = self.wanted_schema.live(lineage).expect("only what is live is removed");
        let mut first: Vec<ObjectId> = dependents.get(&lineage).cloned().unwrap_or_default();
        // A command on a table also acts on the tables below it, which must be ready for it.
        let mut below = if live.kind == Kind::Column && !self.is_part_of_removed(live) {
            self.names.children(live.unit)
        } else {
            Vec::new()
        };
        while let Some(table) = below.pop() {
            first.extend(
                self.names.column(table, &live.name).and_then(|column| dependents.get(&column)).into_iter().flatten(),
            );
            below.extend(self.names.children(table));
        }
        first.sort_by_key(|other| self.wanted_schema.depth(self.object(*other).unit));
        first.into_iter().for_each(|other| self.remove(other, dependents));

        let holder = self.holder(lineage);
        let bare = self.bare(lineage);
        if !self.diff.remove.contains(&lineage) {
            return self.loosen(live);
        }
        if live.kind == Kind::Other && !live.text("arguments").is_empty() {
            self.wording(live);
        } else if live.kind == Kind::Identity && self.diff.is_rebuilt(lineage) {
            self.keep_position(live);
        }
        self.script.is_partly_unreported |= live.text("noun") == "event trigger";
        let of_domain = self.object(live.unit).kind == Kind::Domain;
        let column = || self.bare(live.parent.expect("it belongs to a column"));
        let sql = match live.kind {
            _ if self.is_part_of_removed(live) => None,
            Kind::Column | Kind::Index | Kind::Constraint if self.follows_parent(live) => None,
            _ if self
                .wanted_schema
                .extension_of(live)
                .is_some_and(|extension| self.diff.remove.contains(&extension)) =>
            {
                None
            }
            Kind::Label | Kind::Attribute | Kind::ViewColumn => None,
            // It may have gone with its parent's, before its table was detached.
            Kind::Constraint if !live.link("attached").is_empty() => {
                Some(sql!("alter table {holder} drop constraint if exists {bare}", holder, bare))
            }
            Kind::Other if live.text("noun") == "publication namespace" => {
                Some(live.sql("definition").replace(" add tables in ", " drop tables in "))
            }
            // A base type and the functions that read and write it need each other.
            Kind::Other if live.text("noun") == "type" => Some(sql!("drop {} cascade", self.reference(lineage))),
            Kind::Function if self.uses_any(live, &[Kind::Other]) => {
                Some(self.reference(lineage).replace_first("routine", "drop routine if exists"))
            }
            Kind::Table if self.is_referenced_partition(live) => Some(sql!(
                "alter table {} detach partition {name};\ndrop {}",
                self.name(live.link("parents")[0]),
                self.reference(lineage),
                name = self.name(lineage)
            )),
            Kind::Column => Some(sql!("alter table {holder} drop column {bare}", holder, bare)),
            Kind::Default if of_domain => Some(sql!("alter domain {holder} drop default", holder)),
            Kind::Default => {
                Some(sql!("alter table {}{holder} alter column {} drop default", self.diff.only(), column(), holder))
            }
            Kind::Identity => Some(sql!("alter table {holder} alter column {} drop identity", column(), holder)),
            Kind::Constraint => Some(sql!(
                "alter {} {holder} drop constraint {bare}",
                if of_domain { "domain" } else { "table" },
                holder,
                bare
            )),
            Kind::PublicationEntry => {
                Some(sql!("alter publication {} drop table only {holder}", self.publication(live), holder))
            }
            // It may have gone with the column that owned it.
            Kind::Sequence => Some(sql!("drop sequence if exists {}", self.name(lineage))),
            _ => Some(sql!("drop {}", self.reference(lineage))),
        };
        if let Some(sql) = sql {
            self.push(sql);
        }
        for locked in live.link("references").iter().chain(live.link("parents")).chain([&lineage]) {
            self.lock(*locked, Lock::Everything);
        }
        self.names.owners.remove(&lineage);
        if !self.is_part_of_removed(live) {
            self.names.forget(lineage);
        }
        if live.unit == lineage {
            self.wanted_schema.objects().within(lineage).for_each(|part| self.names.forget(part.id));
            self.names.parents.remove(&lineage);
        }
    }

    /// Gives a column a type that can hold its old values and its later ones.
    fn loosen(&mut self, live: &Object) {
        let meanwhile = &self.diff.retype[&live.id];
        let bare = self.bare(live.id);
        self.lock(live.id, Lock::Everything);
        if self.takes_type_from_above(live) || meanwhile == live.text("type") {
            return;
        }
        // A cast would trim `char` and spell out booleans, and the rows could then no longer be recognised.
        let using = match meanwhile == "text" && live.text("base") != "character varying" {
            true => sql!(" using case when pg_catalog.num_nulls({bare}) = 0 then pg_catalog.concat({bare}) end", bare),
            false => Sql::new(),
        };
        let inherited = !self.is_partitioned(live.unit) && !self.names.children(live.unit).is_empty();
        let type_goes = live.uses.iter().any(|used| self.diff.remove.contains(used));
        self.push(sql!(
            "alter table {} alter column {bare} type {meanwhile}{using}",
            self.holder(live.id),
            bare,
            meanwhile,
            using
        ))
        .makes_room_in = (!type_goes && !inherited).then_some(live.unit);
        self.script.moves.insert(live.unit);
    }

    /// Last of all, as what stays may first have to move out.
    pub fn remove_schemas(&mut self) {
        for lineage in self.diff.remove.iter().filter(|lineage| {
            self.wanted_schema.live(**lineage).is_some_and(|live| {
                live.kind == Kind::Schema && live.link("extension").iter().all(|own| !self.diff.remove.contains(own))
            })
        }) {
            self.push(sql!("drop {}", self.reference(*lineage)));
        }
    }
}
