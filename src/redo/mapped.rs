//! Runs the SQL of a map in the target: computed columns, and the functions that take a table's changes.

use serde_json::{Map, Value as Json, json};

use super::plan::{Call, Computed};
use crate::apply::printed;
use crate::error::{Error, Kind, Result};
use crate::model::run_as::RunAs;
use crate::model::sql::{Sql, literal, quote, sql};
use crate::model::{ColumnDef, Image, Value};
use crate::postgres::Session;
use crate::repair::{TableShape, bad_map, unknown};

/// An error in the SQL itself is the operator's to mend; one that a row caused is that row's.
fn unless_faulty(what: &str) -> impl Fn(Error) -> Error {
    move |error| {
        if error.is_state("42") && error.kind == Kind::Failed {
            bad_map(format!("{what}: {}", error.problem.detail))
        } else {
            error
        }
    }
}

/// The column's value for each of the source's rows. Needs an open transaction.
pub fn compute(
    session: &Session,
    owner: &RunAs,
    source: &TableShape,
    (computed, column): (&Computed, &ColumnDef),
    images: &[Image],
) -> Result<Vec<Value>> {
    let input = |(place, (at, name)): (usize, &(usize, String))| {
        let own = &source.columns[*at];
        // The target need not have the source's own types.
        let type_name = own.built_in_type();
        sql!(", (image ->> {place})::{type_name} as {}", quote(name), place, type_name)
    };
    let sql = sql!(
        "select ({})[1] from (select walback_n, ({}\n)::{} from (
           select walback_n{} from json_array_elements($1::text::json) with ordinality i(image, walback_n) offset 0) {} offset 0) c(walback_n, v)
         order by walback_n",
        printed(["v".into()]),
        computed.expression,
        // A cast with a length would cut a value short, where the write refuses it.
        if column.form.base == 1042 || column.form.base == 1043 { "text".into() } else { column.type_name.clone() },
        computed.inputs.iter().enumerate().map(input).collect::<Sql>(),
        quote(&source.def.name)
    );
    let row = |image| {
        computed.inputs.iter().map(move |(at, _)| unknown::exact(&Vec::as_slice(image)[*at], source.encoding)).collect()
    };
    let json = serde_json::to_string(&images.iter().map(row).collect::<Result<Vec<Vec<_>>>>()?)?;
    let values = owner.column::<Option<String>>(session, &sql, "text", &[&json]);
    values
        .map_err(unless_faulty(&computed.expression))?
        .into_iter()
        .map(|text| unknown::answered(text, source.encoding))
        .collect()
}

/// The function's full name, quoted. Needs an open transaction.
pub fn find_function(session: &Session, typed: &str) -> Result<Sql> {
    let sql = "select pg_catalog.format('%s.%I', pronamespace::regnamespace, proname) from pg_proc
               where oid = to_regprocedure($1::text || '(text, jsonb, jsonb)'::text)::oid";
    match session.with_users_path(|| session.column::<Sql>(sql, &[&typed])) {
        Ok(mut found) if !found.is_empty() => Ok(found.remove(0)),
        Err(error) if error.kind != Kind::Failed => Err(error),
        _ => Err(bad_map(format!("the target has no function {typed}(op text, old jsonb, new jsonb)"))),
    }
}

/// Hands changes of one table to its function, in order. Needs an open transaction.
pub fn call(session: &Session, function: &Sql, source: &TableShape, calls: &[Call]) -> Result<()> {
    let named = |image: &Image| -> Result<Map<String, Json>> {
        let pairs = source.columns.iter().zip(image);
        pairs.map(|(column, value)| Ok((column.name.clone(), unknown::exact(value, source.encoding)?.into()))).collect()
    };
    let change = |call: &Call| {
        Ok(json!([call.op, call.old.as_ref().map(named).transpose()?, call.new.as_ref().map(named).transpose()?]))
    };
    let changes: Vec<_> = calls.iter().map(change).collect::<Result<_>>()?;
    let sql = sql!(
        "select {function}(c ->> 0, nullif(c -> 1, 'null'), nullif(c -> 2, 'null')) from jsonb_array_elements($1::text::jsonb) c",
        function
    );
    let json = serde_json::to_string(&changes)?;
    caller(session, function)?.execute(session, &sql, &[&json]).map(drop).map_err(unless_faulty(function))
}

/// The function's owner. A superuser's function may write any table, and so run the code of the database's owner.
fn caller(session: &Session, function: &Sql) -> Result<RunAs> {
    let role = sql!(
        "select case when rolsuper then datdba else proowner end from pg_proc p join pg_roles r on r.oid = proowner, pg_database
         where p.oid = {}::regprocedure and datname = current_database()",
        literal(&sql!("{function}(text, jsonb, jsonb)", function))
    );
    RunAs::known_role(session, &role)
}
