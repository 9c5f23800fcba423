//! Resolves a request's `--delta` and `--resolver` against the live tables.

use std::collections::{BTreeMap, BTreeSet};

use super::PlanRequest;
use crate::apply::{Facts, Questions, Resolver};
use crate::error::{Error, Result};
use crate::journal::View;
use crate::model::Oid;
use crate::plan::{self, Policy, Rules, Shapes};
use crate::postgres::Session;

pub fn rules(session: &Session, view: &View, request: &PlanRequest, policy: Policy) -> Result<Rules> {
    let mut rules = Rules { policy, ..Rules::default() };
    for typed in &request.delta {
        let bad = |why: String| {
            Error::usage("bad_delta", format!("--delta {typed} cannot be used"))
                .detail(why)
                .hint("name a column of type smallint, integer, bigint, numeric or money as TABLE.COLUMN")
        };
        if crate::model::name::parts(typed)?.len() < 2 {
            return Err(bad("it names no table".into()));
        }
        for (table, number) in plan::resolve_columns(view.catalog(), typed, None)? {
            let name = view.catalog().now(table).and_then(|def| def.column(number)).map(|column| &column.name);
            let facts = Facts::read(session, table)?;
            let column = facts
                .columns
                .iter()
                .find(|column| Some(&column.name) == name)
                .ok_or_else(|| Error::stale("a column was dropped"))?;
            if !plan::supports_delta(column.base_type) || column.expression.is_some() {
                let what = if column.expression.is_some() { "generated" } else { &column.r#type };
                return Err(bad(format!("the column is {what}, so a difference cannot be taken out of it exactly")));
            }
            rules.deltas.insert((table, number));
        }
    }
    Ok(rules)
}

pub fn resolvers(questions: &mut Questions, view: &View, request: &PlanRequest) -> Result<BTreeMap<Oid, Resolver>> {
    let mut resolvers = BTreeMap::new();
    for typed in &request.resolver {
        let bad = || {
            Error::usage("bad_resolver", format!("--resolver {typed} cannot be used"))
                .hint("write TABLE=FUNCTION, once for each table")
        };
        let (table, function) = typed.rsplit_once('=').ok_or_else(bad)?;
        let roots: BTreeSet<Oid> =
            plan::resolve_tables(view.catalog(), table)?.iter().map(|table| view.catalog().root(*table)).collect();
        // Children by inheritance have row types of their own, and come after their parent.
        let shape = roots.iter().find_map(|root| Shapes::new(view).shape(*root)).ok_or_else(bad)?;
        if resolvers.insert(shape.oid, questions.resolver(&shape, function.trim())?).is_some() {
            return Err(bad());
        }
    }
    Ok(resolvers)
}
