//! What the planner cannot work out alone: predicates, resolvers, and counts of live rows.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use super::convert::Conversions;
use super::metadata::{TableMetadata, live_digest, printed};
use crate::error::{Code, Error, Kind, Result};
use crate::model::run_as::RunAs;
use crate::model::session_settings::USERS_TIMES;
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{Encoding, Image, Oid, Xid, words};
use crate::postgres::{Session, Settings};
use crate::repair::{TableShape, unknown};
use crate::rows::Converter;
use crate::select::{Images, Predicates};

/// Evaluates the operator's SQL on row images, read-only, on a connection of its own.
pub struct SqlEvaluator<'a> {
    settings: &'a Settings,
    cancel: tokio_util::sync::CancellationToken,
    session: Option<Session>,
    /// The SQL runs as the table's owner, whose functions it may call.
    metadata: BTreeMap<Oid, (TableMetadata, RunAs)>,
    /// For each predicate, the tables that lack a column of it, with the server's words.
    misfits: BTreeMap<String, BTreeMap<String, String>>,
    fitted: BTreeSet<String>,
}

/// A SQL function `(before, bad, current)` of a table's row type.
pub struct Resolver(Sql);

/// The images in `$1`, with their 1-based positions, as typed columns. NULL images are left out, by a test that the planner
/// expects most to pass: expecting one row, it would join them to each other in nested loops.
pub(super) fn typed_rows(shape: &TableShape, metadata: &TableMetadata) -> Sql {
    let cast = |(at, column): (usize, &crate::model::ColumnDef)| {
        let metadata = metadata.column(&column.name);
        sql!(", (image ->> {at})::{}{} as {}", metadata.r#type, metadata.collate(), quote(&column.name), at)
    };
    sql!(
        "select *{} from (select walback_n{} from json_array_elements($1::text::json) with ordinality i(image, walback_n)
         where json_typeof(image) <> 'null' offset 0) typed",
        metadata.generated(|_| true),
        shape.columns.iter().enumerate().map(cast).collect::<Sql>()
    )
}

pub(super) fn as_json<'a>(shape: &TableShape, images: impl Iterator<Item = Option<&'a Image>>) -> Result<String> {
    let texts =
        |image: &'a Image| image.iter().map(|value| unknown::exact(value, shape.encoding)).collect::<Result<Vec<_>>>();
    Ok(serde_json::to_string(&images.map(|image| image.map(texts).transpose()).collect::<Result<Vec<_>>>()?)?)
}

impl<'a> SqlEvaluator<'a> {
    pub fn new(settings: &'a Settings, cancel: &tokio_util::sync::CancellationToken) -> Self {
        let (session, metadata, misfits, fitted) = Default::default();
        Self { settings, cancel: cancel.clone(), session, metadata, misfits, fitted }
    }

    fn ask<T>(
        &mut self,
        shape: &TableShape,
        work: impl FnOnce(&Session, &TableMetadata, &RunAs) -> Result<T>,
    ) -> Result<T> {
        let session = match &mut self.session {
            Some(session) => session,
            none => none.insert(Session::connect(self.settings)?.cancelled_by(&self.cancel)),
        };
        let (metadata, owner) = match self.metadata.entry(shape.oid) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) if !shape.live => {
                let databases =
                    "select datdba from pg_catalog.pg_database where datname = pg_catalog.current_database()";
                let owner = RunAs::known_role(session, &databases.into())?;
                owner.prepare(session)?;
                new.insert((TableMetadata::of_dropped(shape), owner))
            }
            Entry::Vacant(new) => {
                let owner = RunAs::owner_of(session, shape.oid)?;
                owner.prepare(session)?;
                new.insert((TableMetadata::read(session, shape.oid)?, owner))
            }
        };
        if !shape.columns.iter().all(|column| metadata.columns.iter().any(|live| live.name == column.name)) {
            return Err(Error::stale(&format!("{} was altered", shape.name)));
        }
        session.run("begin read only; set local lock_timeout = '1s'; set local statement_timeout = '5min'")?;
        let answer = work(session, metadata, owner);
        session.run("rollback").and(answer)
    }

    /// Warnings about tables that a predicate could not be tried on. It is an error if that was all of them.
    pub fn finish(self) -> Result<Vec<String>> {
        let warn = |(predicate, tables): (&String, &BTreeMap<String, String>)| {
            let said = tables.values().next().map_or("", String::as_str);
            if !self.fitted.contains(predicate) {
                return Err(bad_predicate(&format!("{said}, in {}", words::list(tables.keys()))));
            }
            Ok(format!("a condition matches nothing in {}: {said}", words::list(tables.keys())))
        };
        self.misfits.iter().map(warn).collect()
    }

    pub fn resolver(&mut self, shape: &TableShape, function: &str) -> Result<Resolver> {
        let sql = "select format('%s.%I', pronamespace::regnamespace, proname) from pg_proc, pg_class c
                   where c.oid = $2::text::oid and prorettype = c.reltype and not proretset
                     and pg_proc.oid = to_regprocedure(format('%s(%2$s, %2$s, %2$s)', $1::text, c.reltype::regtype))";
        match self.ask(shape, |session, _, owner| {
            owner.column::<Sql>(session, &sql.into(), "text", &[&function, &shape.oid.to_string()])
        }) {
            Ok(mut found) if !found.is_empty() => Ok(Resolver(found.remove(0))),
            Err(error) if error.kind != Kind::Failed => Err(error),
            _ => Err(Error::usage(Code::BadResolver, format!("there is no resolver {function} for {}", shape.name))
                .hint(format!("create function {function}(before {0}, bad {0}, current {0}) returns {0}", shape.name))),
        }
    }

    /// The row to keep for each `[before, bad, current]`, or `None` where the function returned NULL.
    pub fn resolve(
        &mut self,
        shape: &TableShape,
        resolver: &Resolver,
        cases: &[[Option<Image>; 3]],
    ) -> Result<Vec<Option<Image>>> {
        let images = as_json(shape, cases.iter().flatten().map(Option::as_ref))?;
        let answers = self.ask(shape, |session, metadata, owner| {
            let all: Vec<_> = metadata.columns.iter().map(|column| quote(&column.name)).collect();
            let kept = printed(shape.columns.iter().map(|column| sql!("(kept).{}", quote(&column.name))));
            let sql = sql!(
                "with given as materialized (select walback_n as n, row({})::{} as r from ({}) t)
                 select case when pg_catalog.num_nulls(kept) = 0 then {kept} end from (
                   select c.n, {}(a.r, b.r, c.r) as kept from given c
                   left join given a on a.n = c.n - 2 left join given b on b.n = c.n - 1 where c.n % 3 = 0 offset 0) resolved order by n",
                all.joined(", "),
                metadata.name,
                typed_rows(shape, metadata),
                resolver.0,
                kept
            );
            owner.column::<Option<Vec<Option<String>>>>(session, &sql, "text[]", &[&images])
        });
        let image = |values: Vec<Option<String>>| {
            values.into_iter().map(|text| unknown::answered(text, shape.encoding)).collect()
        };
        match answers {
            Ok(answers) => answers.into_iter().map(|answer| answer.map(image).transpose()).collect(),
            Err(error) if error.kind == Kind::Failed => {
                Err(Error::failed(Code::ResolverFailed, format!("the resolver {} failed", resolver.0))
                    .detail(error.problem.detail)
                    .hint(
                        "correct the function; it runs read-only, and its first argument is NULL for an inserted row",
                    ))
            }
            Err(error) => Err(error),
        }
    }
}

fn bad_predicate(detail: &str) -> Error {
    Error::usage(Code::BadPredicate, "the condition cannot be evaluated")
        .detail(detail)
        .hint("write a read-only SQL condition on the table's columns, such as \"tenant = 7\"")
}

impl Predicates for SqlEvaluator<'_> {
    fn converter(&self, encoding: Encoding) -> std::rc::Rc<dyn Converter> {
        std::rc::Rc::new(Conversions::new(self.settings, encoding, &self.cancel))
    }

    fn test(&mut self, shape: &TableShape, predicate: &str, changes: &[Images]) -> Result<Vec<bool>> {
        let mut answers = vec![false; changes.len()];
        let images = || changes.iter().flatten().copied();
        if self.misfits.get(predicate).is_some_and(|tables| tables.contains_key(&shape.name)) {
            return Ok(answers);
        }
        let is_unknown = |at: &usize| {
            images().flatten().any(|image| unknown::is_stand_in(&image[*at]) && image[*at] != unknown::BLANK)
        };
        let named = |at: &usize| predicate.to_lowercase().contains(&shape.columns[*at].name.to_lowercase());
        if let Some(at) = (0..shape.columns.len()).find(|at| named(at) && is_unknown(at)) {
            return Err(bad_predicate(&format!(
                "old values of {} in {} are excluded, or cannot be carried through a later change of its type",
                shape.columns[at].name, shape.name
            )));
        }
        let json = as_json(shape, images())?;
        let satisfied = self.ask(shape, |session, metadata, owner| {
            // A literal such as '2026-03-01 14:00' means what it would in psql.
            session.run(USERS_TIMES)?;
            let (rows, table, test) = (typed_rows(shape, metadata), quote(&shape.def.name), Sql::trusted(predicate));
            let sql = match words::has_any(predicate, &["old", "new"]) {
                false => sql!("select walback_n from ({rows}) as {table} where {test}", rows, table, test),
                // The inner query's own columns hide those of the two sides.
                true => sql!(
                    "with walback_images as materialized ({rows}) select walback_image.walback_n from walback_images walback_image
                     left join walback_images old on old.walback_n = (walback_image.walback_n - 1) / 2 * 2 + 1
                     left join walback_images new on new.walback_n = (walback_image.walback_n - 1) / 2 * 2 + 2
                     where (select {test} from (select walback_image.*) as {table})",
                    rows,
                    test,
                    table
                ),
            };
            owner.column::<i64>(session, &sql, "int8", &[&json])
        });
        match satisfied {
            Ok(positions) => {
                self.fitted.insert(predicate.to_owned());
                positions
                    .into_iter()
                    .for_each(|n| _ = answers.get_mut((n as usize).wrapping_sub(1) / 2).map(|answer| *answer = true));
            }
            Err(error) if error.is_state("42703") || error.is_state("42P01") => {
                self.misfits.entry(predicate.to_owned()).or_default().insert(shape.name.clone(), error.problem.detail);
            }
            Err(error) if error.kind == Kind::Failed && error.sqlstate.is_some() => {
                return Err(bad_predicate(&format!("{}, in {}", error.problem.detail, shape.name)));
            }
            Err(error) => return Err(error),
        }
        Ok(answers)
    }
}

/// How many live rows have each of the digests.
pub fn count_copies(session: &Session, shape: &TableShape, digests: &[u128]) -> Result<Vec<(u128, i64)>> {
    let relation = shape.def.relation();
    let sql = sql!(
        "select d, count(*) from (select {} as d from {relation} t offset 0) l
         where d in (select decode(digest, 'hex') from string_to_table($1::text, ' ') digest) group by d",
        live_digest(shape, false),
        relation
    );
    let listed = digests.iter().map(|digest| format!("{digest:032x}")).collect::<Vec<_>>().join(" ");
    let mut counts = Vec::new();
    RunAs::reader(session, shape.oid)?.each(session, &sql, &["bytea", "int8"], &[&listed], |row| {
        counts.extend(row.get::<_, &[u8]>(0).first_chunk().map(|digest| (u128::from_be_bytes(*digest), row.get(1))));
        Ok(())
    })?;
    Ok(counts)
}

/// Whether a table shows rows written by these transactions. It cannot show what they deleted, and the search is
/// given up after a moment, so only a yes is certain.
pub fn written_by(session: &Session, table: Oid, xids: &[Xid]) -> Result<bool> {
    let Some(name) = session.column::<Sql>("select oid::regclass::text from pg_class where oid = $1", &[&table])?.pop()
    else {
        return Ok(false);
    };
    let short: Vec<_> = xids.iter().map(|xid| xid.0 as u32).collect();
    let sql =
        sql!("select exists (select from only {name} where xmin::text::int8 = any('{{{}}}'))", short.joined(","), name);
    let reader = RunAs::reader(session, table)?;
    session.run("begin; set local statement_timeout = '1s'")?;
    let found = reader.column::<bool>(session, &sql, "bool", &[]).map(|found| found[0]);
    session.run("rollback")?;
    found.or_else(|error| if error.is_state("57014") { Ok(false) } else { Err(error) })
}
