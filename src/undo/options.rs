//! Resolves the options of a request that name tables and columns.

use std::collections::{BTreeMap, BTreeSet};

use super::plan::ConflictOptions;
use crate::apply::{Resolver, SqlEvaluator, TableMetadata};
use crate::ddl::{Fills, WantedSchema};
use crate::error::{Code, Error, Result};
use crate::jobs::PlanRequest;
use crate::model::sql::Sql;
use crate::model::{Object, ObjectId, ObjectKind, Oid, name};
use crate::postgres::Session;
use crate::repair::{Policy, supports_delta};
use crate::rows::TableShapes;
use crate::select::{column_names, resolve_columns, resolve_tables};

pub fn fills(wanted_schema: &WantedSchema, request: &PlanRequest) -> Result<Fills> {
    let mut fills = Fills::new();
    for typed in &request.fill {
        let bad = |why: &str| {
            Error::usage(Code::BadFill, format!("--fill {typed} cannot be used"))
                .detail(why)
                .hint("write TABLE.COLUMN=EXPRESSION, such as \"customer.region='EU'\"")
        };
        let outside_quotes = |(at, _): &(usize, &str)| typed[..*at].matches('"').count().is_multiple_of(2);
        let (at, _) = typed.match_indices('=').find(outside_quotes).ok_or_else(|| bad("it has no expression"))?;
        let mut parts = name::parts(&typed[..at])?;
        let expression = typed[at + 1..].trim();
        let column = match parts.pop() {
            Some(column) if !parts.is_empty() => column,
            _ => return Err(bad("it names no table")),
        };
        let tables = resolve_tables(wanted_schema.view.catalog(), &name::typed(&parts))?;
        let columns: Vec<_> = tables
            .iter()
            .flat_map(|table| wanted_schema.within(wanted_schema.lineages.of(ObjectId::relation(*table))))
            .collect();
        let is_it = |part: &&&Object| {
            part.kind == ObjectKind::Column
                && part.facet("inherited").is_none()
                && [column.folded(), column.text.clone()].contains(&part.name)
        };
        let column = columns.iter().find(is_it).ok_or_else(|| bad("the table will have no such column"))?;
        if expression.is_empty() {
            return Err(bad("it has no expression"));
        } else if column.facet("not_null").is_none() || !wanted_schema.changed.contains_key(&column.id) {
            return Err(bad("the undo does not make that column NOT NULL, so no row lacks a value"));
        }
        fills.insert(column.id, Sql::trusted(expression));
    }
    Ok(fills)
}

pub fn rules(
    session: &Session,
    shapes: &TableShapes,
    request: &PlanRequest,
    policy: Policy,
) -> Result<ConflictOptions> {
    let view = &shapes.view;
    let mut rules = ConflictOptions { policy, ..ConflictOptions::default() };
    for tables in name::lists(&request.renumber, |typed| resolve_tables(view.catalog(), typed))? {
        let roots: BTreeSet<Oid> = tables.iter().map(|table| shapes.root(*table)).collect();
        roots
            .iter()
            .filter_map(|root| shapes.shape(*root))
            .try_for_each(|shape| rules.renumbering.add(&shapes.schema_mapping.wanted_schema, &shape))?;
    }
    for typed in &column_names(view.catalog(), &request.delta)? {
        let bad = |why: String| {
            Error::usage(Code::BadDelta, format!("--delta {typed} cannot be used"))
                .detail(why)
                .hint("name a column of type smallint, integer, bigint, numeric or money as TABLE.COLUMN")
        };
        if name::parts(typed)?.len() < 2 {
            return Err(bad("it names no table".into()));
        }
        for (table, number) in resolve_columns(view.catalog(), typed, None)? {
            let name = view.catalog().now(table).and_then(|def| def.column(number)).map(|column| &column.name);
            let name = Some(name.ok_or_else(|| bad("the column has been dropped".into()))?);
            let metadata = TableMetadata::read(session, table)?;
            let column = metadata
                .columns
                .iter()
                .find(|column| Some(&column.name) == name)
                .ok_or_else(|| Error::stale("a column was dropped"))?;
            if !supports_delta(column.base_type) || column.expression.is_some() {
                let what = if column.expression.is_some() { "generated" } else { &column.r#type };
                return Err(bad(format!("the column is {what}, so a difference cannot be taken out of it exactly")));
            }
            rules.deltas.insert((table, number));
        }
    }
    Ok(rules)
}

pub fn resolvers(
    evaluator: &mut SqlEvaluator,
    shapes: &TableShapes,
    request: &PlanRequest,
) -> Result<BTreeMap<Oid, Resolver>> {
    let view = &shapes.view;
    let mut resolvers = BTreeMap::new();
    for typed in &request.resolver {
        let bad = || {
            Error::usage(Code::BadResolver, format!("--resolver {typed} cannot be used"))
                .hint("write TABLE=FUNCTION, once for each table")
        };
        let (table, function) = typed.rsplit_once('=').ok_or_else(bad)?;
        let roots: BTreeSet<Oid> =
            resolve_tables(view.catalog(), table)?.iter().map(|table| view.catalog().root(*table)).collect();
        // Children by inheritance have row types of their own, and come after their parent.
        let shape = roots.iter().find_map(|root| TableShapes::new(view).shape(*root)).ok_or_else(bad)?;
        if shapes.shape(shape.oid).is_none_or(|wanted| {
            wanted.columns != shape.columns || wanted.column_plans.iter().any(|column_plan| column_plan.cast.is_some())
        }) {
            return Err(bad()
                .detail("the undo changes the table's columns, and with them its row type")
                .hint("choose an --on-conflict policy instead"));
        }
        if resolvers.insert(shape.oid, evaluator.resolver(&shape, function.trim())?).is_some() {
            return Err(bad());
        }
    }
    Ok(resolvers)
}
