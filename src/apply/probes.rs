//! Tries a script's probes on the rows as they will be: the live ones, with the staged repairs laid over them.

use super::stage::Stage;
use crate::ddl::{Probe, SchemaConflict, Test};
use crate::error::{Code, Error, Kind, Result};
use crate::model::name::{literal, quote};
use crate::model::run_as::RunAs;
use crate::model::{ObjectId, words};
use crate::postgres::Session;
use crate::repair::{Placement, TableShape};
use crate::rows::TableShapes;

struct ProjectedRows<'a> {
    stage: &'a Stage,
    shapes: &'a TableShapes,
}

impl ProjectedRows<'_> {
    /// The type to give a staged column's text. One that has yet to be made leaves it text.
    fn typed(&self, lineage: ObjectId, value: String) -> String {
        let target = &self.shapes.schema_mapping.wanted_schema;
        let work = &self.shapes.schema_mapping.diff;
        let Some(column) = target.get(lineage) else { return value };
        match column.uses.iter().any(|used| {
            work.make.contains(used) || target.live(*used).is_some_and(|live| Some(live) != target.get(*used))
        }) {
            true => value,
            false => format!("({value})::{}{}", column.text("type"), column.text("collation")),
        }
    }

    /// Every row, under the names that the columns will have. With `raw`, retyped columns stay text.
    fn rows(&self, shape: &TableShape, raw: bool) -> String {
        let staged = self.stage.active().find(|table| table.shape.oid == shape.oid);
        let select = |existing: bool| {
            let value = |(at, placement): (usize, &Placement)| {
                let name = quote(&shape.columns[at].name);
                // A default that draws from a sequence must not be run here, and gives values that differ anyway.
                let default = placement.default.as_ref().filter(|default| !default.contains("nextval("));
                let otherwise = match (existing && placement.live, default, &placement.cast) {
                    (true, _, None) => format!("t.{name}"),
                    (true, _, Some(_)) => format!("t.{name}::text"),
                    (false, Some(default), Some(_)) => format!("({default})::text"),
                    (false, Some(default), None) => format!("({default})"),
                    (false, None, Some(_)) => "null::text".into(),
                    (false, None, None) => "null".into(),
                };
                let value = match staged.filter(|table| table.staged().contains(&at)) {
                    Some(_) => {
                        format!("case when get_bit(s.walback_changed, {at}) = 1 then s.{name} else {otherwise} end")
                    }
                    None => otherwise,
                };
                let value = if placement.cast.is_some() && !raw { self.typed(placement.lineage, value) } else { value };
                format!("{value} as {}", quote(&placement.name))
            };
            format!("select {}", shape.placements.iter().enumerate().map(value).collect::<Vec<_>>().join(", "))
        };
        let relation = format!(
            "{}{}.{}",
            if shape.def.partitioned { "" } else { "only " },
            quote(&shape.def.schema),
            quote(&shape.def.name)
        );
        let stays: String =
            shape.dropped_partitions.iter().map(|table| format!(" and t.tableoid <> {table}")).collect();
        let existing = shape.live.then(|| match staged {
            None => format!("{} from {relation} t where true{stays}", select(true)),
            Some(table) => format!(
                "{} from {relation} t left join ({} g join {} s using (walback_n)) on (g.walback_rel, g.walback_tid) = (t.tableoid, t.ctid)
                 where g.walback_op is distinct from 'd'{stays}",
                select(true),
                table.target(),
                table.stage()
            ),
        });
        let inserted = staged
            .filter(|table| !table.inserts.is_empty())
            .map(|table| format!("{} from {} s where walback_op = 'i'", select(false), table.stage()));
        let parts: Vec<_> = existing.into_iter().chain(inserted).collect();
        if parts.is_empty() { format!("{} where false", select(false)) } else { parts.join(" union all ") }
    }

    /// Some columns of a table under other names. `None` if it cannot be told what they will hold.
    fn columns(&self, table: ObjectId, columns: &[(ObjectId, String)], raw: bool) -> Option<String> {
        let shape = self.shapes.shape(table.1)?;
        if self.shapes.root(table.1) != table.1 {
            return None;
        }
        let named = |(lineage, alias): &(ObjectId, String)| {
            let name = quote(&shape.placements[shape.position_of(*lineage)?].name);
            let fill = if raw { None } else { self.shapes.schema_mapping.diff.fills.get(lineage) };
            Some(match fill {
                Some(fill) => {
                    format!("coalesce({name}, {}) as {}", self.typed(*lineage, format!("{fill}\n")), quote(alias))
                }
                None => format!("{name} as {}", quote(alias)),
            })
        };
        let list = columns.iter().map(named).collect::<Option<Vec<_>>>()?.join(", ");
        let alias = self.shapes.schema_mapping.wanted_schema.get(table).map_or("f".into(), |table| quote(&table.name));
        Some(format!("(select {list} from ({}) {alias})", self.rows(&shape, raw)))
    }

    /// Selects the values of each row that fails.
    fn failures(&self, probe: &Probe) -> Option<String> {
        let rows =
            self.columns(probe.table, &probe.columns, matches!(probe.test, Test::Fits { .. } | Test::Avoids(_)))?;
        let names: Vec<String> = probe.columns.iter().map(|(_, name)| quote(name)).collect();
        let all = names.join(", ");
        let first = names.first().cloned().unwrap_or_default();
        let column = self.shapes.schema_mapping.wanted_schema.live(probe.object);
        Some(match &probe.test {
            Test::NotNull => format!("select null::text from {rows} r where pg_catalog.num_nulls({first}) = 1"),
            Test::Check(test) => format!("select row({all})::text from {rows} r where ({test}) is false"),
            Test::Unique { elements, predicate, nulls_equal } => {
                let elements = elements.join(", ");
                let predicate = if predicate.is_empty() { "true" } else { predicate };
                let whole = if *nulls_equal { "true".into() } else { format!("pg_catalog.num_nulls({elements}) = 0") };
                format!(
                    "select row({elements})::text from {rows} r where ({predicate}) and {whole} group by {elements} having count(*) > 1"
                )
            }
            Test::References { parent, columns } => {
                let aliased: Vec<_> =
                    columns.iter().enumerate().map(|(at, lineage)| (*lineage, format!("walback_{at}"))).collect();
                let equal: Vec<_> =
                    names.iter().enumerate().map(|(at, name)| format!("p.walback_{at} = r.{name}")).collect();
                format!(
                    "select row({all})::text from {rows} r where pg_catalog.num_nulls({all}) = 0 and not exists (select from {} p where {})",
                    self.columns(*parent, &aliased, false)?,
                    equal.join(" and ")
                )
            }
            Test::Avoids(labels) => {
                let labels: Vec<_> = labels.iter().map(|label| literal(label)).collect();
                let values = if column?.text("type").ends_with("[]") {
                    format!("{first}::text[]")
                } else {
                    format!("array[{first}]")
                };
                format!("select {first} from {rows} r where {values} && array[{}]::text[]", labels.join(", "))
            }
            Test::Fits { .. } => format!("select {first} from {rows} r where not pg_temp.walback_fits({first})"),
        })
    }

    /// A value fits if it is an old one, which reads back as it is, or comes through the old type unchanged.
    fn fits_sql(&self, probe: &Probe) -> Option<String> {
        let Test::Fits { old_type, time_zone } = &probe.test else { return None };
        let new_type = self.shapes.schema_mapping.wanted_schema.live(probe.object)?.text("type");
        let through = if new_type.starts_with("numeric") && old_type.contains("int") { "::numeric" } else { "" };
        let tests = [
            "$1 is null or pg_catalog.concat(old) = $1".to_owned(),
            format!("old::{new_type}::text = $1::{new_type}::text or old::{new_type} = $1::{new_type}"),
            format!("old::text::{new_type}::text = $1::{new_type}::text"),
        ];
        let attempts = tests.map(|test| {
            format!(
                "declare old {old_type}; begin old := $1{through}; if {test} then return true; end if;
         exception when others then null; end;"
            )
        });
        let body = format!("begin {} return $1 is null; end", attempts.join("\n"));
        Some(format!(
            "create function pg_temp.walback_fits(text) returns bool language plpgsql set timezone = {} as {};
             grant execute on function pg_temp.walback_fits to public",
            literal(time_zone),
            literal(&body)
        ))
    }

    fn schema_conflict(&self, probe: &Probe, rows: u64, example: Option<String>) -> SchemaConflict {
        let target = &self.shapes.schema_mapping.wanted_schema;
        let label = target.label(probe.object);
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
        let future = ProjectedRows { stage: self, shapes };
        let mut schema_conflicts = Vec::new();
        let mut unchecked = Vec::new();
        for table in self.active().filter(|table| table.unlisted && !probes.is_empty()) {
            session.run(&format!("truncate {}", table.target()))?;
            table.reader().execute(session, &table.list_sql(true), &[])?;
            session.run(&format!("analyze {}", table.target()))?;
        }
        for probe in probes {
            let owner = shapes
                .schema_mapping
                .wanted_schema
                .any(probe.table)
                .and_then(|table| table.facet("owner")?.parse::<u32>().ok());
            let run_as = RunAs::known_role(session, &owner.unwrap_or_default().to_string())?
                .lending(self.active().flat_map(|table| table.temporary_tables()));
            // Outside the savepoint, so that the session is equipped once.
            run_as.scope(session, || Ok(()))?;
            session.run("savepoint walback_probe")?;
            let found = future.failures(probe).map(|failures| {
                future.fits_sql(probe).map(|sql| session.run(&sql)).transpose()?;
                run_as.prepare(session)?;
                session.run("set local transaction_read_only = on")?;
                let sql = format!("select count(*), min(found) from ({failures}) failures(found)");
                run_as.rows(session, &sql, &["int8", "text"], &[]).map(|mut rows| rows.remove(0))
            });
            session.run("rollback to walback_probe; release walback_probe")?;
            let is_fill =
                matches!(probe.test, Test::NotNull) && shapes.schema_mapping.diff.fills.contains_key(&probe.object);
            match found {
                Some(Ok(row)) => schema_conflicts.extend(
                    Some(row.get::<_, i64>(0))
                        .filter(|rows| *rows > 0)
                        .map(|rows| future.schema_conflict(probe, rows as u64, row.try_get(1).unwrap_or_default())),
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
