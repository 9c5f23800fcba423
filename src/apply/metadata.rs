//! A live table's types and constraints, as fragments of SQL.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::catalog::as_journaled;
use crate::error::{Code, Error, Result};
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{Catalog, ColumnDef, Oid, TableDef};
use crate::postgres::{Session, TableCode};
use crate::repair::TableShape;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct TableMetadata {
    /// Quoted, with its schema.
    pub name: Sql,
    /// The same for a FROM clause: without the children that inherit from it.
    pub relation: Sql,
    pub columns: Vec<Column>,
    pub constraints: Vec<Constraint>,
    /// The triggers and rules that fire even for a replica.
    pub triggers: Vec<ReplicaTrigger>,
    /// It is an extension's table, and its only statement triggers on DELETE are that extension's, written in C.
    pub has_extension_trigger: bool,
    members: Vec<Oid>,
    /// Of the table, and of those on the other side of its foreign keys.
    #[serde(skip)]
    code: BTreeMap<Oid, TableCode>,
}

/// An ALWAYS or REPLICA trigger or rule of the table or of a partition.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct ReplicaTrigger {
    pub oid: Oid,
    pub name: String,
    pub is_rule: bool,
    pub is_always: bool,
    /// pg_repack must hear of every write to a table that it is copying.
    pub is_repack: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Column {
    pub name: String,
    /// Its base type, without a length.
    pub r#type: Sql,
    pub base_type: Oid,
    /// The column as an expression of that type.
    pub value: Sql,
    collation: Option<Sql>,
    pub identity_always: bool,
    /// For a generated column, with the columns that it reads.
    pub expression: Option<Sql>,
    pub inputs: Vec<String>,
    pub sequence: Option<Sql>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ConstraintKind {
    /// Exclusion constraints too: they differ only in their operators.
    Unique,
    Check,
    References,
    Referenced,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Constraint {
    pub kind: ConstraintKind,
    pub name: String,
    pub own: Side,
    /// The other table of a foreign key.
    pub other: Option<Side>,
    /// One for each element. For a foreign key the parent goes on the left.
    #[serde(default)]
    pub operators: Vec<Sql>,
    #[serde(default)]
    pub deferrable: bool,
    #[serde(default)]
    pub nulls_equal: bool,
    #[serde(default)]
    pub match_full: bool,
    #[serde(default)]
    pub temporal: bool,
    /// A unique index of bare columns over the whole table.
    #[serde(default)]
    pub plain: bool,
    /// The plan drops it, or changes what it reads, so it is the server that checks the result.
    #[serde(default)]
    pub is_left_to_server: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Side {
    pub root: Oid,
    pub relation: Sql,
    /// Which rows belong to this partition.
    pub scope: Option<Sql>,
    pub predicate: Option<Sql>,
    pub elements: Vec<Sql>,
    pub columns: Vec<String>,
}

impl Constraint {
    pub fn is_by_equality(&self) -> bool {
        self.operators.iter().all(|operator| operator == "operator(pg_catalog.=)")
    }

    pub fn is_not_null(&self) -> bool {
        self.own.elements.iter().all(|test| test.starts_with("pg_catalog.num_nulls("))
    }
}

impl Column {
    pub fn is_integer(&self) -> bool {
        [20, 21, 23].contains(&self.base_type)
    }

    pub fn collate(&self) -> Sql {
        self.collation.as_ref().map_or(Sql::new(), |name| sql!(" collate {name}", name))
    }
}

impl TableMetadata {
    pub fn read(session: &Session, table: Oid) -> Result<Self> {
        crate::postgres::require_harmless_keys(session, &[table])?;
        let metadata: Self = session.json(include_str!("../../sql/table_facts.sql"), &[&table])?;
        let others = metadata.constraints.iter().filter_map(|constraint| Some(constraint.other.as_ref()?.root));
        let code = TableCode::read(session, &others.chain([table]).collect::<Vec<_>>())?;
        Ok(Self { code, ..metadata })
    }

    /// Enough to evaluate a condition on its rows. The user's types may have gone with it, and are read as text.
    pub fn of_dropped(shape: &TableShape) -> Self {
        let column = |column: &ColumnDef| {
            let r#type = column.built_in_type();
            Column { name: column.name.clone(), r#type, ..Column::default() }
        };
        Self { columns: shape.columns.iter().map(column).collect(), ..Self::default() }
    }

    /// A table that does not exist yet has none.
    pub fn code(&self, table: Oid) -> TableCode {
        self.code.get(&table).copied().unwrap_or_default()
    }

    /// The facts that will still hold when the plan writes the table's rows.
    pub fn of(session: &Session, shape: &TableShape) -> Result<Self> {
        let absent =
            || Self { name: shape.quoted_name.clone(), relation: shape.quoted_name.clone(), ..Self::default() };
        let mut metadata = if shape.live { Self::read(session, shape.oid)? } else { absent() };
        for (column, _) in shape.columns.iter().zip(&shape.column_plans).filter(|(_, column_plan)| !column_plan.live) {
            metadata.columns.push(Column { name: column.name.clone(), r#type: "text".into(), ..Column::default() });
        }
        let is_plain = |name: &String| shape.position(name).is_some_and(|at| shape.column_plans[at].cast.is_none());
        let is_readable = |name: &String| {
            let column = metadata.columns.iter().find(|column| column.name == *name);
            is_plain(name)
                || column.is_some_and(|column| column.expression.is_some() && column.inputs.iter().all(is_plain))
        };
        for constraint in &mut metadata.constraints {
            let owner = match &constraint.other {
                Some(other) if constraint.kind == ConstraintKind::Referenced => other,
                _ => &constraint.own,
            };
            constraint.is_left_to_server = shape.dropped_constraints.contains(&(owner.root, constraint.name.clone()))
                || !constraint.own.columns.iter().all(is_readable);
            if !shape.dropped_partitions.is_empty() {
                constraint.own.relation = sql!(
                    "(select tableoid, ctid, * from {} where tableoid not in ({})) t",
                    constraint.own.relation,
                    shape.dropped_partitions.iter().joined(", ")
                );
            }
        }
        Ok(metadata)
    }

    /// The shape's columns that some constraint other than NOT NULL reads.
    pub fn constrained<'a>(&'a self, shape: &'a TableShape) -> impl Iterator<Item = usize> {
        self.constraints
            .iter()
            .filter(|constraint| !constraint.is_not_null())
            .flat_map(|constraint| self.inputs(shape, &constraint.own))
    }

    /// A constraint that a write could break, and that neither we nor a server in the replica role would check.
    pub fn uncheckable(&self, shape: &TableShape) -> Option<&Constraint> {
        self.constraints.iter().filter(|constraint| constraint.is_left_to_server).find(|constraint| {
            match constraint.kind {
                ConstraintKind::Referenced => true,
                ConstraintKind::References => !self.inputs(shape, &constraint.own).is_empty(),
                _ => constraint.deferrable && !self.inputs(shape, &constraint.own).is_empty(),
            }
        })
    }

    pub fn is_referenced(&self) -> bool {
        self.constraints.iter().any(|constraint| constraint.kind == ConstraintKind::Referenced)
    }

    /// The constraints that the repair must be checked against.
    pub fn in_force(&self) -> impl Iterator<Item = &Constraint> {
        self.constraints.iter().filter(|constraint| !constraint.is_left_to_server)
    }

    /// Reads them, and makes sure that the table is what the journal takes it for.
    pub fn read_verified(session: &Session, catalog: &Catalog, shape: &TableShape) -> Result<Self> {
        let changed = || {
            Error::new(
                crate::error::Kind::Stale,
                Code::SchemaChanged,
                format!("{} is not as the journal describes it", shape.name),
            )
            .detail("it is being altered, or was altered while walback's event triggers were off")
            .hint("run `walback init` again to journal its definition")
        };
        if shape.live && !session.value::<bool>("select exists (select from pg_class where oid = $1)", &[&shape.oid])? {
            return Err(changed());
        }
        let metadata = Self::of(session, shape)?;
        let live: Vec<TableDef> =
            session.json(sql!("select {}.describe($1)::text", session.describer()), &[&metadata.members])?;
        let agrees = |table: TableDef| {
            catalog.now(table.oid).is_some_and(|known| known.same_rows(&as_journaled(table, catalog)))
        };
        if live.into_iter().all(agrees) { Ok(metadata) } else { Err(changed()) }
    }

    pub fn column(&self, name: &str) -> &Column {
        self.columns.iter().find(|column| column.name == name).expect("facts were verified against the shape")
    }

    /// The stored columns that decide whether a row satisfies one side of a constraint.
    pub fn inputs(&self, shape: &TableShape, side: &Side) -> Vec<usize> {
        let names = side.columns.iter().flat_map(|name| std::iter::once(name).chain(&self.column(name).inputs));
        let mut columns: Vec<usize> = names.filter_map(|name| shape.position(name)).collect();
        let routing = shape.routing.iter().filter(|column| side.scope.is_some() && !columns.contains(column));
        columns.extend(routing.collect::<Vec<_>>());
        columns
    }

    /// The constraint behind the shape's key, if it still exists.
    pub fn key(&self, shape: &TableShape) -> Option<&Constraint> {
        let is_key = |name: &String| shape.position(name).is_some_and(|column| shape.key.contains(&column));
        self.constraints
            .iter()
            .find(|key| key.plain && key.own.columns.len() == shape.key.len() && key.own.columns.iter().all(is_key))
    }

    /// `, expression as "name"` for each generated column among `names`.
    pub fn generated(&self, wanted: impl Fn(&String) -> bool) -> Sql {
        let computed = |column: &Column| {
            Some(sql!(", ({})::{} as {}", column.expression.as_ref()?, column.r#type, quote(&column.name)))
        };
        self.columns.iter().filter(|column| wanted(&column.name)).filter_map(computed).collect()
    }
}

/// The same as [`TableShape::digest`], of the row `t`: as it is now, or once the plan has changed its table.
pub fn live_digest(shape: &TableShape, reshaped: bool) -> Sql {
    let name = |at: usize| if reshaped { &shape.column_plans[at].name } else { &shape.columns[at].name };
    let columns: Vec<_> = shape.stable().map(|at| sql!("t.{}", quote(name(at)))).collect();
    sql!("substr(sha256(convert_to(row({})::text, {})), 1, 16)", columns.joined(", "), shape.encoding.sql())
}

/// An array of the values as their types print them. A cast to text would not do: it trims `char` and spells out booleans.
pub fn printed(values: impl IntoIterator<Item = Sql>) -> Sql {
    let one = |value: Sql| {
        sql!("case when pg_catalog.num_nulls({value}) = 0 then pg_catalog.concat({value}) end collate \"C\"", value)
    };
    sql!("array[{}]::text[]", values.into_iter().map(one).joined(", "))
}
