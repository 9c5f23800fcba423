//! What a two-way follower asks of its target, and tells it.

use crate::apply::{TableMetadata, printed};
use crate::error::{Code, Error, Kind, Result};
use crate::model::relay::image;
use crate::model::run_as::RunAs;
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{ColumnDef, Image, Oid, Relay, Value};
use crate::postgres::Session;
use crate::repair::{TableShape, unknown};

pub type Texts = Vec<Option<String>>;

/// A row of the target in all its stored columns, with the table that holds it.
pub type Live = Option<(Oid, Texts)>;

pub fn stored(shape: &TableShape) -> impl Iterator<Item = &ColumnDef> {
    shape.def.columns.iter().filter(|column| !column.generated)
}

/// Reads the rows with the keys of these images.
pub fn read_rows(
    session: &Session,
    (shape, metadata): (&TableShape, &TableMetadata),
    images: &[&Image],
    locks: bool,
) -> Result<Vec<Live>> {
    let key = metadata.key(shape).ok_or_else(|| Error::stale(&format!("{} has lost its key", shape.name)))?;
    let equal = key.own.elements.iter().zip(&key.operators).map(|(element, operator)| {
        let column = |at: &usize| metadata.column(&shape.columns[*at].name);
        let at = shape.key.iter().position(|at| element.starts_with(&format!("({})", column(at).value)));
        let at = at.expect("a key's elements are its columns");
        sql!("{element} {operator} (walback_key ->> {at})::{}", column(&shape.key[at]).r#type, element, operator, at)
    });
    let sql = sql!(
        "select walback_n, found.* from json_array_elements($1::text::json) with ordinality i(walback_key, walback_n),
         lateral (select t.tableoid, {} from {} t where {} {}) found",
        printed(stored(shape).map(|column| sql!("t.{}", quote(&column.name)))),
        metadata.relation,
        equal.joined(" and "),
        if locks { "for no key update" } else { "" }
    );
    let keys =
        images.iter().map(|image| shape.key.iter().map(|at| unknown::exact(&image[*at], shape.encoding)).collect());
    let mut found = vec![None; images.len()];
    let keys = serde_json::to_string(&keys.collect::<Result<Vec<Vec<_>>>>()?)?;
    let reader = RunAs::tables(metadata.code(shape.oid).reading, [shape.oid], false);
    for row in reader.rows(session, &sql, &["int8", "oid", "text[]"], &[&keys])? {
        found[row.get::<_, i64>(0) as usize - 1] = Some((row.get(1), row.try_get(2)?));
    }
    Ok(found)
}

/// Rewrites values as the column would print them.
pub fn reprint(
    session: &Session,
    (shape, metadata): (&TableShape, &TableMetadata),
    column: &ColumnDef,
    mut values: Vec<&mut Value>,
) -> Result<()> {
    values.retain(|value| value.is_some() && !unknown::is_stand_in(value));
    // A cast with a length would cut a value short, where the write refuses it.
    if values.is_empty() || [1042, 1043].contains(&column.form.base) {
        return Ok(());
    }
    let sql = sql!(
        "select ({})[1] from json_array_elements_text($1::text::json) with ordinality u(text, n), lateral (select text::{}) c(v) order by n",
        printed(["v".into()]),
        column.type_name
    );
    let texts = values.iter().map(|value| unknown::exact(value, shape.encoding)).collect::<Result<Vec<_>>>()?;
    let writer = RunAs::tables(metadata.code(shape.oid).writing, [shape.oid], true);
    let printed = writer.column::<Option<String>>(session, &sql, "text", &[&serde_json::to_string(&texts)?])?;
    for (value, text) in values.into_iter().zip(printed) {
        *value = unknown::answered(text, shape.encoding)?;
    }
    Ok(())
}

pub fn draw_default(session: &Session, shape: &TableShape, column: &ColumnDef) -> Result<Option<Value>> {
    let sql = "select case when attidentity = '' then pg_get_expr(adbin, adrelid)
                           else format('pg_catalog.nextval(%L)', pg_get_serial_sequence(attrelid::regclass::text, attname)) end
               from pg_attribute left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum) where (attrelid, attname) = ($1, $2)";
    let Some(default) = session.value::<Option<Sql>>(sql, &[&shape.oid, &column.name])? else { return Ok(None) };
    let sql = sql!(
        "select ({})[1] from (select ({default})::{} offset 0) d(v)",
        printed(["v".into()]),
        column.type_name,
        default
    );
    let text = RunAs::owner_of(session, shape.oid)?.column::<Option<String>>(session, &sql, "text", &[])?.remove(0);
    unknown::answered(text, shape.encoding).map(Some)
}

/// The quoted name of a function of three rows of one table. Needs an open transaction.
pub fn find_resolver(session: &Session, typed: &str) -> Result<Sql> {
    let sql = "select format('%s.%I', pronamespace::regnamespace, proname) from pg_proc join pg_namespace n on n.oid = pronamespace, parse_ident($1) name
               where proname = name[cardinality(name)] and proargtypes::text = concat_ws(' ', prorettype, prorettype, prorettype)
                 and nspname = any(case cardinality(name) when 1 then $2 else name[1:1] end)
               order by array_position($2::text[], nspname::text)";
    let path: Vec<String> =
        session.with_users_path(|| session.value("select pg_catalog.current_schemas(false)::text[]", &[]))?;
    match session.column::<Sql>(sql, &[&typed, &path]) {
        Ok(mut found) if !found.is_empty() => Ok(found.remove(0)),
        Err(error) if error.kind != Kind::Failed => Err(error),
        _ => Err(Error::usage(
            Code::BadResolver,
            format!("the target has no function {typed} that can settle a collision"),
        )
        .hint("it takes three rows of the table (before, incoming, current), and returns one, or NULL for none")),
    }
}

/// Calls a resolver with rows of stored columns, and returns the shape's columns of its answer.
pub fn resolve(
    session: &Session,
    shape: &TableShape,
    function: &Sql,
    rows: [Option<Texts>; 3],
) -> Result<Option<Image>> {
    let record = |row: Texts| {
        let mut values = row.into_iter();
        let field = |column: &ColumnDef| {
            let value = if column.generated { None } else { values.next().flatten() };
            value.map_or(String::new(), |text| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\"\"")))
        };
        format!("({})", shape.def.columns.iter().map(field).collect::<Vec<_>>().join(","))
    };
    let [before, incoming, current] = rows.map(|row| row.map(record));
    let table = &shape.quoted_name;
    let sql = sql!(
        "select {} from (select {function}($1::text::{table}, $2::text::{table}, $3::text::{table}) offset 0) s(r)
         where pg_catalog.num_nulls(r) = 0",
        printed(shape.columns.iter().map(|column| sql!("(r).{}", quote(&column.name)))),
        function,
        table
    );
    Ok(RunAs::owner_of(session, shape.oid)?
        .column::<Texts>(session, &sql, "text[]", &[&before, &incoming, &current])?
        .pop()
        .as_deref()
        .map(|texts| image(texts, shape.encoding)))
}

/// Says nothing in a database that is not protected, where no follower could hear it.
pub fn relay(session: &Session, notes: &[Relay]) -> Result<()> {
    if notes.is_empty() || session.value("select to_regprocedure('walback.relay(text[])') is null", &[])? {
        return Ok(());
    }
    let notes = notes.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
    session.execute("select walback.relay($1)", &[&notes]).map(drop)
}

/// A table of the target.
pub struct Build {
    pub table: Oid,
    pub root: Oid,
    pub is_rewritten: bool,
    /// A digest of when each column was last altered.
    pub columns: i32,
    /// The open transaction has altered it.
    pub is_ours: bool,
}

pub fn builds(session: &Session) -> Result<Vec<Build>> {
    let sql = "select c.oid, coalesce(pg_partition_root(c.oid)::oid, c.oid), relfilenode <> c.oid,
                 (select hashtext(coalesce(string_agg(xmin::text, ' ' order by attnum), '')) from pg_attribute where attrelid = c.oid and attnum > 0),
                 c.oid in (select relation from pg_locks where (pid, mode, locktype) = (pg_backend_pid(), 'AccessExclusiveLock', 'relation'))
               from pg_class c where relkind = 'r' and relpersistence = 'p' and c.oid >= 16384";
    let build = |row: tokio_postgres::Row| Build {
        table: row.get(0),
        root: row.get(1),
        is_rewritten: row.get(2),
        columns: row.get(3),
        is_ours: row.get(4),
    };
    Ok(session.query(sql, &[])?.into_iter().map(build).collect())
}
