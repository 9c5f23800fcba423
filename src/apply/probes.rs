//! Tries a script's probes on the rows as they will be: the live ones, with the staged repairs laid over them.

use super::stage::Stage;
use crate::ddl::{Probe, SchemaConflict, Test};
use crate::error::{Code, Error, Kind, Result};
use crate::model::run_as::RunAs;
use crate::model::session_settings::USERS_TIMES;
use crate::model::sql::{Joined, Sql, literal, quote, sql};
use crate::model::{ObjectId, words};
use crate::postgres::Session;
use crate::repair::{ColumnPlan, TableShape};
use crate::rows::TableShapes;

struct ProjectedRows<'a> {
    stage: &'a Stage,
    shapes: &'a TableShapes,
}

impl ProjectedRows<'_> {
    /// The type to give a staged column's text. One that has yet to be made leaves it text.
    fn typed(&self, lineage: ObjectId, value: Sql) -> Sql {
        let wanted_schema = &self.shapes.schema_mapping.wanted_schema;
        let diff = &self.shapes.schema_mapping.diff;
        let Some(column) = wanted_schema.get(lineage) else { return value };
        match column.uses.iter().any(|used| {
            diff.make.contains(used)
                || wanted_schema.live(*used).is_some_and(|live| Some(live) != wanted_schema.get(*used))
        }) {
            true => value,
            false => sql!("({value})::{}{}", column.sql("type"), column.sql("collation"), value),
        }
    }

    /// Every row, under the names that the columns will have. With `raw`, retyped columns stay text.
    fn rows(&self, shape: &TableShape, raw: bool) -> Sql {
        let staged = self.stage.active().find(|table| table.shape.oid == shape.oid);
        let select = |existing: bool| {
            let value = |(at, column_plan): (usize, &ColumnPlan)| {
                let name = quote(&shape.columns[at].name);
                // A default that draws from a sequence must not be run here, and gives values that differ anyway.
                let default = column_plan.default.as_ref().filter(|default| !default.contains("nextval("));
                let otherwise = match (existing && column_plan.live, default, &column_plan.cast) {
                    (true, _, None) => sql!("t.{name}", name),
                    (true, _, Some(_)) => sql!("t.{name}::text", name),
                    (false, Some(default), Some(_)) => sql!("({default})::text", default),
                    (false, Some(default), None) => sql!("({default})", default),
                    (false, None, Some(_)) => "null::text".into(),
                    (false, None, None) => "null".into(),
                };
                let value = match staged.filter(|table| table.staged().contains(&at)) {
                    Some(_) => {
                        sql!(
                            "case when get_bit(s.walback_changed, {at}) = 1 then s.{name} else {otherwise} end",
                            at,
                            name,
                            otherwise
                        )
                    }
                    None => otherwise,
                };
                let value =
                    if column_plan.cast.is_some() && !raw { self.typed(column_plan.lineage, value) } else { value };
                sql!("{value} as {}", quote(&column_plan.name), value)
            };
            sql!("select {}", shape.column_plans.iter().enumerate().map(value).joined(", "))
        };
        let relation = shape.def.relation();
        let stays: Sql =
            shape.dropped_partitions.iter().map(|table| sql!(" and t.tableoid <> {table}", table)).collect();
        let existing = shape.live.then(|| match staged {
            None => sql!("{} from {relation} t where true{stays}", select(true), relation, stays),
            Some(table) => sql!(
                "{} from {relation} t left join ({} g join {} s using (walback_n)) on (g.walback_rel, g.walback_tid) = (t.tableoid, t.ctid)
                 where g.walback_op is distinct from 'd'{stays}",
                select(true),
                table.locations(),
                table.staged_rows(),
                relation,
                stays
            ),
        });
        let inserted = staged
            .filter(|table| !table.inserts.is_empty())
            .map(|table| sql!("{} from {} s where walback_op = 'i'", select(false), table.staged_rows()));
        let parts: Vec<_> = existing.into_iter().chain(inserted).collect();
        if parts.is_empty() { sql!("{} where false", select(false)) } else { parts.joined(" union all ") }
    }

    /// Some columns of a table under other names. `None` if it cannot be told what they will hold.
    fn columns(&self, table: ObjectId, columns: &[(ObjectId, String)], raw: bool) -> Option<Sql> {
        let shape = self.shapes.shape(table.1)?;
        if self.shapes.root(table.1) != table.1 {
            return None;
        }
        let named = |(lineage, alias): &(ObjectId, String)| {
            let name = quote(&shape.column_plans[shape.position_of(*lineage)?].name);
            let fill = if raw { None } else { self.shapes.schema_mapping.diff.fills.get(lineage) };
            Some(match fill {
                Some(fill) => {
                    sql!("coalesce({name}, {}) as {}", self.typed(*lineage, sql!("{fill}\n", fill)), quote(alias), name)
                }
                None => sql!("{name} as {}", quote(alias), name),
            })
        };
        let list = columns.iter().map(named).collect::<Option<Vec<_>>>()?.joined(", ");
        let alias = self.shapes.schema_mapping.wanted_schema.get(table).map_or("f".into(), |table| quote(&table.name));
        Some(sql!("(select {list} from ({}) {alias})", self.rows(&shape, raw), list, alias))
    }

    /// Selects the values of each row that fails.
    fn failures(&self, probe: &Probe) -> Option<Sql> {
        let rows =
            self.columns(probe.table, &probe.columns, matches!(probe.test, Test::Fits { .. } | Test::Avoids(_)))?;
        let names: Vec<Sql> = probe.columns.iter().map(|(_, name)| quote(name)).collect();
        let all = names.iter().joined(", ");
        let first = names.first().cloned().unwrap_or_default();
        let column = self.shapes.schema_mapping.wanted_schema.live(probe.object);
        Some(match &probe.test {
            Test::NotNull => {
                sql!("select null::text from {rows} r where pg_catalog.num_nulls({first}) = 1", rows, first)
            }
            Test::Check(test) => sql!("select row({all})::text from {rows} r where ({test}) is false", all, rows, test),
            Test::Unique { elements, predicate, nulls_equal } => {
                let elements = elements.iter().joined(", ");
                let predicate = if predicate.is_empty() { "true".into() } else { predicate.clone() };
                let whole = if *nulls_equal {
                    Sql::from("true")
                } else {
                    sql!("pg_catalog.num_nulls({elements}) = 0", elements)
                };
                sql!(
                    "select row({elements})::text from {rows} r where ({predicate}) and {whole} group by {elements} having count(*) > 1",
                    elements,
                    rows,
                    predicate,
                    whole
                )
            }
            Test::References { parent, columns } => {
                let aliased: Vec<_> =
                    columns.iter().enumerate().map(|(at, lineage)| (*lineage, format!("walback_{at}"))).collect();
                let equal: Vec<_> =
                    names.iter().enumerate().map(|(at, name)| sql!("p.walback_{at} = r.{name}", at, name)).collect();
                sql!(
                    "select row({all})::text from {rows} r where pg_catalog.num_nulls({all}) = 0 and not exists (select from {} p where {})",
                    self.columns(*parent, &aliased, false)?,
                    equal.joined(" and "),
                    all,
                    rows
                )
            }
            Test::Avoids(labels) => {
                let labels: Vec<_> = labels.iter().map(|label| literal(label)).collect();
                let values = if column?.text("type").ends_with("[]") {
                    sql!("{first}::text[]", first)
                } else {
                    sql!("array[{first}]", first)
                };
                sql!(
                    "select {first} from {rows} r where {values} && array[{}]::text[]",
                    labels.joined(", "),
                    first,
                    rows,
                    values
                )
            }
            Test::Fits { .. } => {
                sql!("select {first} from {rows} r where not pg_temp.walback_fits({first})", first, rows)
            }
        })
    }

    /// A value fits if it is an old one, which reads back as it is, or comes through the old type unchanged.
    fn fits_sql(&self, probe: &Probe) -> Option<Sql> {
        let Test::Fits { old_type, time_zone } = &probe.test else { return None };
        let new_type = self.shapes.schema_mapping.wanted_schema.live(probe.object)?.sql("type");
        let through = if new_type.starts_with("numeric") && old_type.contains("int") { "::numeric" } else { "" };
        let is_same =
            sql!("old::{new_type}::text = $1::{new_type}::text or old::{new_type} = $1::{new_type}", new_type);
        let as_text = sql!("$1{through}", through);
        let tests = [
            (as_text.clone(), "$1 is null or pg_catalog.concat(old) = $1".into()),
            (as_text.clone(), is_same.clone()),
            (as_text, sql!("old::text::{new_type}::text = $1::{new_type}::text", new_type)),
            (sql!("$1::{new_type}", new_type), is_same),
        ];
        let attempts = tests.map(|(value, test)| {
            sql!(
                "declare old {old_type}; begin old := {value}; if {test} then return true; end if;
         exception when others then null; end;",
                old_type,
                value,
                test
            )
        });
        let body = sql!("begin {} return $1 is null; end", attempts.joined("\n"));
        Some(sql!(
            "create function pg_temp.walback_fits(text) returns bool language plpgsql set timezone = {} as {};
             grant execute on function pg_temp.walback_fits to public",
            literal(time_zone),
            literal(&body)
        ))
    }

    fn schema_conflict(&self, probe: &Probe, rows: u64, example: Option<String>) -> SchemaConflict {
        let wanted_schema = &self.shapes.schema_mapping.wanted_schema;
        let label = wanted_schema.label(probe.object);
        let many = words::count(rows, "row");
        let example = example.map_or(String::new(), |values| format!(", such as {:.80}", values));
        let mend = "change or delete those rows, or select the transactions that wrote them too";
        match &probe.test {
            Test::NotNull => {
                let column = label.trim_start_matches("column ").to_owned();
                let hint = format!(
                    "give them a value with --fill {}",
                    crate::model::keywords::shell_word(&format!("{column}=EXPRESSION"))
                );
                SchemaConflict::new(
                    "value_missing",
                    label,
                    format!("is NOT NULL, and {many} would have no value in it"),
                    &hint,
                )
            }
            Test::Fits { old_type, .. } => SchemaConflict::new(
                "rows_unfit",
                label,
                format!("has later values in {many} that {old_type} cannot hold{example}"),
                mend,
            ),
            Test::Avoids(_) => SchemaConflict::new(
                "later_data",
                label,
                format!("has a label that the undo would drop in {many}{example}"),
                mend,
            ),
            Test::Unique { .. } => SchemaConflict::new(
                "rows_unfit",
                label,
                format!("cannot come back: {} would be repeated{example}", words::count(rows, "value")),
                mend,
            ),
            _ => SchemaConflict::new(
                "rows_unfit",
                label,
                format!("cannot come back: {many} would break it{example}"),
                mend,
            ),
        }
    }
}

impl Stage {
    /// The rows must be located. Returns what would fail, and the objects that only a run can check.
    pub fn probe(
        &self,
        session: &Session,
        shapes: &TableShapes,
        probes: &[Probe],
    ) -> Result<(Vec<SchemaConflict>, Vec<String>)> {
        let projected = ProjectedRows { stage: self, shapes };
        let mut schema_conflicts = Vec::new();
        let mut unchecked = Vec::new();
        for table in self.active().filter(|table| table.unlisted && !probes.is_empty()) {
            session.run(sql!("truncate {}", table.locations()))?;
            table.reader().execute(session, &table.list_sql(true), &[])?;
            session.run(sql!("analyze {}", table.locations()))?;
        }
        for probe in probes {
            let owner = shapes
                .schema_mapping
                .wanted_schema
                .any(probe.table)
                .and_then(|table| table.facet("owner")?.parse::<u32>().ok());
            let run_as = RunAs::known_role(session, &sql!("{}", owner.unwrap_or_default()))?
                .lending(self.active().flat_map(|table| table.temporary_tables()));
            // Outside the savepoint, so that the session is equipped once.
            run_as.scope(session, || Ok(()))?;
            session.run("savepoint walback_probe")?;
            let found = projected.failures(probe).map(|failures| {
                projected.fits_sql(probe).map(|sql| session.run(&sql)).transpose()?;
                run_as.prepare(session)?;
                session.run("set local transaction_read_only = on")?;
                // The others print values, to compare them with ours.
                if !matches!(probe.test, Test::Fits { .. }) && shapes.schema_mapping.diff.retype.is_empty() {
                    session.run(USERS_TIMES)?;
                }
                let sql = sql!("select count(*), min(found) from ({failures}) failures(found)", failures);
                run_as.rows(session, &sql, &["int8", "text"], &[]).map(|mut rows| rows.remove(0))
            });
            session.run("rollback to walback_probe; release walback_probe")?;
            let is_fill =
                matches!(probe.test, Test::NotNull) && shapes.schema_mapping.diff.fills.contains_key(&probe.object);
            match found {
                Some(Ok(row)) => schema_conflicts.extend(
                    Some(row.get::<_, i64>(0))
                        .filter(|rows| *rows > 0)
                        .map(|rows| projected.schema_conflict(probe, rows as u64, row.try_get(1).unwrap_or_default())),
                ),
                // The server checks it in the run.
                Some(Err(error)) if error.is_state("42501") && !is_fill => {
                    unchecked.push(shapes.schema_mapping.wanted_schema.label(probe.object))
                }
                Some(Err(error)) if error.kind != Kind::Failed || error.sqlstate.is_none() => return Err(error),
                Some(Err(error)) if is_fill && !error.is_state("25006") => {
                    return Err(Error::usage(
                        Code::BadFill,
                        format!(
                            "the value for {} cannot be computed",
                            shapes.schema_mapping.wanted_schema.label(probe.object)
                        ),
                    )
                    .detail(error.problem.detail)
                    .hint("write a SQL expression, with text in single quotes; it may use the row's other columns"));
                }
                _ => unchecked.push(shapes.schema_mapping.wanted_schema.label(probe.object)),
            }
        }
        Ok((schema_conflicts, unchecked))
    }
}
