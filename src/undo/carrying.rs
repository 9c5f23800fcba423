//! `--carry` and `--fill`: reads them, has the server evaluate them, and reports what was carried.

use std::collections::BTreeMap;

use super::evaluate::UndoSession;
use crate::apply::RowExpression;
use crate::ddl::{Fills, WantedSchema};
use crate::error::{Code, Error, Kind, Result};
use crate::jobs::{Carried, PlanRequest};
use crate::model::name::{self, shown};
use crate::model::sql::Sql;
use crate::model::{Image, Object, ObjectId, ObjectKind, words};
use crate::postgres::Session;
use crate::repair::{BLANK, is_stand_in};
use crate::rows::{CarriedValue, Carry, Replacements, TableShapes};
use crate::select::resolve_tables;
use crate::spill::RowId;

/// So many rows, or bytes of them, go to the server at once.
const AT_ONCE: usize = 2000;
const BYTES_AT_ONCE: usize = 4 << 20;

/// By the place of each carry among the plan's.
pub type Expressions = BTreeMap<usize, RowExpression>;

fn unusable(fills: bool, typed: &str, why: &str) -> Error {
    let (code, flag) = if fills { (Code::BadFill, "fill") } else { (Code::BadCarry, "carry") };
    Error::usage(code, format!("--{flag} {typed} cannot be used"))
        .detail(why)
        .hint("write TABLE.COLUMN=EXPRESSION, with the column as it will be and text in single quotes, such as \"customer.name=first || ' ' || last\"")
}

/// The columns, as they should be, that `TABLE.COLUMN=EXPRESSION` names, and its expression.
fn assignment<'a>(wanted_schema: &'a WantedSchema, typed: &str, fills: bool) -> Result<(Vec<&'a Object>, Sql)> {
    let bad = |why: &str| unusable(fills, typed, why);
    let outside_quotes = |(at, _): &(usize, &str)| typed[..*at].matches('"').count().is_multiple_of(2);
    let (at, _) = typed.match_indices('=').find(outside_quotes).ok_or_else(|| bad("it has no expression"))?;
    let mut parts = name::parts(&typed[..at])?;
    let column = parts.pop().filter(|_| !parts.is_empty()).ok_or_else(|| bad("it names no table"))?;
    let expression =
        Some(typed[at + 1..].trim()).filter(|text| !text.is_empty()).ok_or_else(|| bad("it has no expression"))?;
    let (catalog, table) = (wanted_schema.view.catalog(), name::typed(&parts));
    let tables = resolve_tables(catalog, &table).or_else(|error| {
        // A copy has had the name too, or has it now.
        let had_it = resolve_tables(&catalog.before(wanted_schema.start).present(), &table);
        had_it.ok().filter(|_| error.is(Code::AmbiguousTable)).ok_or(error)
    })?;
    let lineages: std::collections::BTreeSet<_> =
        tables.iter().map(|own| wanted_schema.lineages.of(ObjectId::relation(*own))).collect();
    let mut columns: Vec<&Object> = lineages.into_iter().flat_map(|table| wanted_schema.within(table)).collect();
    columns.retain(|part| part.kind == ObjectKind::Column && part.facet("inherited").is_none());
    let named: Vec<&Object> =
        columns.iter().copied().filter(|own| [column.folded(), column.text.clone()].contains(&own.name)).collect();
    if named.is_empty() {
        let known = words::list(columns.iter().map(|own| shown(&own.name)));
        return Err(bad(&format!("the table will have no column {}; it will have {known}", column.text)));
    } else if named.iter().any(|own| !own.text("generated").is_empty()) {
        return Err(bad("the column is generated"));
    }
    Ok((named, Sql::trusted(expression)))
}

/// Adds the request's carries to those that were found, and with them each fill that reads what the undo drops.
/// Returns the other fills, which the server applies by itself.
pub fn read(
    session: &Session,
    wanted_schema: &WantedSchema,
    request: &PlanRequest,
    replacements: &mut Replacements,
) -> Result<(Fills, Expressions)> {
    let live = TableShapes::new(&wanted_schema.view);
    let (mut fills, mut given) = (Fills::new(), Vec::new());
    let typed = request.carry.iter().map(|typed| (typed, false)).chain(request.fill.iter().map(|typed| (typed, true)));
    for (typed, is_fill) in typed {
        let bad = |why: &str| unusable(is_fill, typed, why);
        let (columns, sql) = assignment(wanted_schema, typed, is_fill)?;
        for column in columns {
            if is_fill && (column.facet("not_null").is_none() || !wanted_schema.changed.contains_key(&column.id)) {
                return Err(bad(
                    "the undo does not make that column NOT NULL, so no row lacks a value; --carry may be meant",
                ));
            }
            let shadow = replacements.shadows.iter().find(|own| own.original == column.unit.1);
            let source = shadow.map_or(column.unit.1, |own| own.shadow);
            let to = column.uses.is_empty().then(|| wanted_schema.base_type(column));
            let expression =
                live.shape(source).map(|shape| RowExpression::new(session, shape, &sql, to)).transpose()?;
            let reads = match expression.as_ref().map(|expression| expression.reads(session)) {
                Some(Err(error)) if error.kind != Kind::Failed || error.sqlstate.is_none() => return Err(error),
                Some(reads) => reads.map_err(|error| error.problem.detail),
                None => Err("the table is not there now, so no later work wrote it".into()),
            };
            let goes = |number: &i16| {
                let name = wanted_schema.live(ObjectId::column(source, *number)).map(|own| &own.name);
                wanted_schema
                    .within(column.unit)
                    .iter()
                    .all(|own| own.kind != ObjectKind::Column || Some(&own.name) != name)
            };
            if is_fill && !reads.as_ref().is_ok_and(|reads| reads.iter().any(goes)) {
                fills.insert(column.id, sql.clone());
                continue;
            }
            let reads = reads.map_err(|why| bad(&why))?;
            if reads.is_empty() {
                return Err(bad("it names no column of the table, so no later write could be carried"));
            } else if given.iter().any(|(own, _): &(Carry, _)| own.target == column.id && !is_fill) {
                return Err(bad("another --carry names that column"));
            }
            let value = CarriedValue::Expression { sql: sql.clone(), fills: is_fill };
            given.extend(expression.map(|own| (Carry { target: column.id, source, reads, value }, own)));
        }
    }
    let is_overruled = |found: &Carry| given.iter().any(|(own, _)| own.target == found.target && !own.fills());
    replacements.carries.retain(|found| !is_overruled(found));
    let mut expressions = Expressions::new();
    for (carry, expression) in given {
        expressions.insert(replacements.carries.len(), expression);
        replacements.carries.push(carry);
    }
    Ok((fills, expressions))
}

impl UndoSession<'_> {
    /// Gives each row the values that it waits for.
    pub fn evaluate_carries(&mut self) -> Result<()> {
        let pending = std::mem::take(&mut self.fold.later_data.pending);
        for at in self.schema_plan.expressions.keys().copied().collect::<Vec<_>>() {
            let (mut ids, mut images, mut bytes) = (Vec::new(), Vec::new(), 0);
            for id in &pending {
                let carried = self.fold.row(id)?.carried.into_iter().find(|own| own.carry == at);
                if let Some(image) = carried.and_then(|own| own.pending) {
                    bytes += image.iter().flatten().map(|text| text.len()).sum::<usize>();
                    ids.push(id);
                    images.push(image);
                }
                if ids.len() >= AT_ONCE || bytes >= BYTES_AT_ONCE || !ids.is_empty() && Some(id) == pending.max() {
                    self.answer(at, &std::mem::take(&mut ids), &std::mem::take(&mut images))?;
                    bytes = 0;
                }
            }
        }
        Ok(())
    }

    fn answer(&mut self, at: usize, ids: &[RowId], images: &[Image]) -> Result<()> {
        let mapping = self.schema_plan.schema_mapping.clone();
        let carry = &mapping.replacements.carries[at];
        let bad =
            |why: &str| unusable(carry.fills(), &format!("for {}", mapping.wanted_schema.label(carry.target)), why);
        let stored =
            self.view.catalog().now(carry.source).into_iter().flat_map(|def| &def.columns).filter(|own| !own.generated);
        for (place, column) in stored.enumerate().filter(|(_, column)| carry.reads.contains(&column.number)) {
            if images.iter().any(|image| is_stand_in(&image[place]) && image[place] != BLANK) {
                return Err(bad(&format!(
                    "later values of {} cannot be followed through a change of its type",
                    column.name
                )));
            }
        }
        let values = match self.schema_plan.expressions[&at].values(&self.session, images) {
            Err(error) if error.kind == Kind::Failed && error.sqlstate.is_some() => Err(bad(&error.problem.detail)),
            values => values?.ok_or_else(|| bad("it does not give one value for each row")),
        }?;
        ids.iter().zip(values).try_for_each(|(id, value)| self.fold.update(*id, |row| row.take_answer(at, value)))
    }

    pub fn carried(&self) -> Vec<Carried> {
        let mapping = &self.schema_plan.schema_mapping;
        let wanted_schema = &mapping.wanted_schema;
        let entry = |target: ObjectId, from: String, is_counted: bool| {
            let place = wanted_schema.place(target);
            let rows = self.fold.later_data.carried.get(&target).map_or(0, |rows| rows.len());
            let table = place.iter().take(2).map(|name| shown(name)).collect::<Vec<_>>().join(".");
            Carried { table, column: place.get(2).cloned(), from, rows: is_counted.then_some(rows) }
        };
        let carries = mapping.replacements.carries.iter().map(|carry| {
            let from = match &carry.value {
                CarriedValue::Expression { sql, .. } => sql.to_string(),
                CarriedValue::Copy(_) => {
                    format!("its copy {}", shown(&self.view.catalog().column_name(carry.source, carry.reads[0])))
                }
            };
            entry(carry.target, from, true)
        });
        let shadows = mapping.replacements.shadows.iter();
        let shadows =
            shadows.map(|own| entry(ObjectId::relation(own.original), "the copy that took its name".into(), true));
        let fills = mapping.diff.fills.iter().map(|(column, sql)| entry(*column, sql.to_string(), false));
        carries.chain(shadows).chain(fills).collect()
    }
}
