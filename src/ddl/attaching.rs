//! What a table must be given before it can be attached, when the other work has gone on without it.

use super::script::{Builder, Lock};
use crate::model::run_as::RunAs;
use crate::model::sql::{Joined, Sql, sql};
use crate::model::{Object, ObjectId, ObjectKind as Kind};

/// A condition on rows, from what the server prints as a partition key and a bound. ATTACH PARTITION checks both
/// tables afterwards, so one that is not exact fails the statement and misplaces no row.
fn within_bound(key: &str, bound: &str) -> Option<Sql> {
    let (strategy, columns) = key.split_once(' ')?;
    let columns = Sql::trusted(columns);
    if strategy == "LIST" {
        let values = bound.strip_prefix("FOR VALUES IN ")?;
        let has_null = values.trim_matches(['(', ')']).split(", ").any(|value| value == "NULL");
        return Some(sql!(
            "coalesce({columns} in {}, {has_null} and {columns} is null)",
            Sql::trusted(values),
            columns,
            has_null
        ));
    }
    let (from, to) = bound.strip_prefix("FOR VALUES FROM ")?.split_once(") TO (")?;
    let side = |operator: &'static str, values: String| match values.starts_with("(M") {
        true => sql!("{columns} is not null", columns),
        false => sql!("{columns} {operator} {}", Sql::trusted(values), columns, operator),
    };
    Some(sql!("{} and {}", side(">=", format!("{from})")), side("<", format!("({to}"))))
}

impl Builder<'_> {
    /// Rows that belong in a partition have gone to the default one while it was away.
    pub fn leave_default_partition(&mut self, wanted: &Object, parent: ObjectId) {
        let wanted_schema = self.wanted_schema;
        let is_default = |child: &ObjectId| {
            wanted_schema.live(*child).is_some_and(|live| live.facet("bound") == Some("DEFAULT") && !live.is_foreign())
        };
        let Some(default) = self.names.children(parent).into_iter().find(is_default) else { return };
        let key = self.object(parent).text("key");
        let Some(condition) = wanted.facet("bound").and_then(|bound| within_bound(key, bound)) else { return };
        let stored = self.parts(wanted, Kind::Column).into_iter().filter(|column| column.text("generated").is_empty());
        let columns = stored.filter(|column| self.exists(column.id)).map(|column| self.bare(column.id)).joined(", ");
        let (from, to) = (self.name(default), self.name(wanted.id));
        let move_rows = sql!(
            "with moved as (delete from {from} where {condition} returning *)
insert into {to} ({columns}) overriding system value select {columns} from moved",
            from,
            condition,
            to,
            columns
        );
        // A partitioned table has no place for rows until its own partitions are back.
        if !self.is_partitioned(wanted.id) && !wanted.is_foreign() {
            let is_owners = self.as_owner(default).is_some();
            self.push(if is_owners {
                RunAs::named_tables(&[&from, &to], true).statement(&move_rows)
            } else {
                move_rows
            });
            self.lock(default, Lock::Everything);
            self.script.moves.insert(ObjectId::relation(wanted_schema.view.catalog().root(default.1)));
        }
    }

    /// A target's table may have columns that the source's had lost when it got this child.
    pub fn meet_columns(&mut self, wanted: &Object, parent: ObjectId) {
        for above in self.parts(self.object(parent), Kind::Column) {
            let Some((_, name)) = self.names.place(above.id) else { continue };
            if self.names.column(wanted.id, name).is_some() {
                continue;
            }
            let default = self.wanted_schema.supplier(above).filter(|own| own.kind == Kind::Default);
            let default = default.map(|own| sql!(" default {}", own.sql("expression"))).unwrap_or_default();
            let not_null = if above.facet("not_null").is_some() { " not null" } else { "" };
            let declaration = self.declaration(above);
            let add = sql!(
                "alter table {} add column {} {declaration}{default}{not_null}",
                self.name(wanted.id),
                self.bare(above.id),
                declaration,
                default,
                not_null
            );
            self.push(self.evaluating(&[wanted, above], &default, add));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_bound_becomes_a_condition() {
        for (key, bound, condition) in [
            ("RANGE (day)", "FOR VALUES FROM ('a') TO ('b')", Some("(day) >= ('a') and (day) < ('b')")),
            (
                "RANGE (a, b)",
                "FOR VALUES FROM (MINVALUE, MINVALUE) TO (1, 2)",
                Some("(a, b) is not null and (a, b) < (1, 2)"),
            ),
            ("LIST (n)", "FOR VALUES IN (1, NULL)", Some("coalesce((n) in (1, NULL), true and (n) is null)")),
            ("HASH (n)", "FOR VALUES WITH (modulus 2, remainder 0)", None),
        ] {
            assert_eq!(super::within_bound(key, bound).as_deref(), condition);
        }
    }
}
