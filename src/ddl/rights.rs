//! The statements that can run an owner's code get only that owner's rights.
//!
//! The others keep the session's, since an owner may lack what it takes to make its own objects again.

use super::script::{Builder, Lock};
use crate::model::run_as::RunAs;
use crate::model::session_settings::with_users_times;
use crate::model::sql::{Sql, literal, quote, sql};
use crate::model::{Object, ObjectId, ObjectKind as Kind};

/// Whether SQL as the server prints it has a name before a parenthesis.
fn calls(expression: &str) -> bool {
    let is_in_name = |c: char| c.is_alphanumeric() || ['_', '"', '$'].contains(&c);
    expression.match_indices('(').any(|(at, _)| expression[..at].ends_with(is_in_name))
}

/// Whether it has the literal of an array, a composite or a range. Parsing one checks the domains inside it.
fn has_nested_literal(sql: &str) -> bool {
    ["}'::", ")'::", "]'::"].iter().any(|end| sql.contains(end))
}

impl Builder<'_> {
    /// The quoted name of the role that should own what holds the object, unless that is a superuser.
    fn plain_owner(&self, lineage: ObjectId) -> Option<Sql> {
        let name = self.server.roles.get(self.object(self.object(lineage).unit).facet("owner")?)?;
        (!self.server.superusers.contains(name)).then(|| quote(name))
    }

    pub fn uses_any(&self, object: &Object, kinds: &[Kind]) -> bool {
        object.uses.iter().filter_map(|used| self.wanted_schema.any(*used)).any(|used| kinds.contains(&used.kind))
    }

    pub fn as_owner(&self, lineage: ObjectId) -> Option<RunAs> {
        self.plain_owner(lineage).map(|owner| RunAs::role(&sql!("{}::regrole::oid", literal(&owner))))
    }

    /// For a statement that converts or checks rows in any way that the owner may have chosen.
    pub fn owners(&self, lineage: ObjectId, sql: Sql) -> Sql {
        self.as_owner(lineage).map_or(sql.clone(), |owner| owner.statement(&sql))
    }

    /// For a statement that evaluates `expression`, which is the text of `objects`.
    pub fn evaluating(&self, objects: &[&Object], expression: &str, sql: Sql) -> Sql {
        let kinds = [Kind::Function, Kind::Enum, Kind::Domain, Kind::Type];
        let has_code = calls(expression) || objects.iter().any(|object| self.uses_any(object, &kinds));
        if has_code { self.owners(objects[0].id, sql) } else { sql }
    }

    /// For a statement that only parses the definitions of `objects`, and folds the constants of generated columns and keys.
    pub fn parsing(&self, objects: &[&Object], sql: Sql) -> Sql {
        let runs_code = |object: &&Object| {
            let is_folded = object.kind == Kind::Table || !object.text("generated").is_empty();
            is_folded && self.uses_any(object, &[Kind::Function])
                || has_nested_literal(&sql) && self.uses_any(object, &[Kind::Domain, Kind::Type])
        };
        if objects.iter().any(runs_code) { self.owners(objects[0].id, sql) } else { sql }
    }

    /// For a statement that reads the tables which hold these objects.
    pub fn reading(&self, lineages: &[ObjectId], sql: Sql) -> Sql {
        if lineages.iter().all(|lineage| self.plain_owner(*lineage).is_none()) {
            return sql;
        }
        let names: Vec<_> = lineages.iter().map(|lineage| self.name(self.object(*lineage).unit)).collect();
        RunAs::named_tables(&names.iter().collect::<Vec<_>>(), false).statement(&sql)
    }

    /// For a statement that checks a constraint against the rows. The server itself builds an index as its table's owner.
    pub fn validating(&self, constraint: &Object, sql: Sql) -> Sql {
        match (constraint.text("type"), constraint.link("references").first()) {
            ("c", _) => with_users_times(&self.evaluating(&[constraint], constraint.text("definition"), sql)),
            ("f", Some(parent)) => self.reading(&[constraint.id, *parent], sql),
            _ => self.parsing(&[constraint], sql),
        }
    }

    /// For an update that gives rows a default, or else what the operator wrote.
    pub fn filling(&self, column: ObjectId, sql: Sql) -> Sql {
        let Some(owner) = self.as_owner(column) else { return with_users_times(&sql) };
        let is_operators = self.diff.fills.contains_key(&column);
        let run_as = if is_operators { owner } else { RunAs::named_tables(&[&self.holder(column)], true) }.lending(
            self.wanted_schema.supplier(self.object(column)).map(|own| sql!("pg_temp.walback_ids_{}", own.id.1)),
        );
        with_users_times(&run_as.statement(&sql))
    }

    /// A table, a domain, a function or a sequence needs its owner before any of that.
    pub fn give_to_owner(&mut self, lineage: ObjectId) {
        let live = if !self.made.contains_key(&lineage) { self.wanted_schema.live(lineage) } else { None };
        let has_it = live.is_some_and(|live| live.facet("owner") == self.object(lineage).facet("owner"));
        if let Some(owner) = self.plain_owner(lineage)
            && !has_it
            && self.exists(lineage)
        {
            self.push(sql!("alter {} owner to {owner}", self.reference(lineage), owner));
            self.lock(lineage, Lock::Everything);
        }
    }
}
