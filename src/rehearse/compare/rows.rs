//! The fingerprint of the rows: each one's key and a 64-bit hash of each cell, in a temporary table on the server.
//!
//! Every stage is taken in the shape that the tables had at the start. A renamed table, column or label is read under
//! its old name, and a retyped column is cast back, so that a change which loses nothing shows as none.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::merge::{Group, Merge, Presence, STAGES, Stage, Tally};
use crate::error::Result;
use crate::jobs::Evaluation;
use crate::model::name::{qualified, shown};
use crate::model::sql::{Joined, Sql, literal, quote, sql};
use crate::model::{Oid, words};
use crate::postgres::Session;
use crate::rehearse::documents::{Finding, FindingKind};

const TABLES: &str = "select coalesce(json_agg(json_build_object(
  'oid', oid::int8, 'name', oid::regclass::text, 'partitioned', relkind = 'p',
  'excluded', walback.obstacle(oid) is not distinct from 'excluded',
  'key', coalesce((select indkey[0:indnkeyatts - 1] from pg_index where indexrelid = (select walback.key_index(t.oid))), '{}'),
  'columns', array(
    select json_build_object('number', attnum, 'name', attname, 'type_id', array[atttypid::int8, atttypmod],
      'type_name', format_type(atttypid, atttypmod), 'is_array', typcategory = 'A', 'generated', attgenerated <> '',
      'labels', (select json_object_agg(oid, enumlabel) from pg_enum where enumtypid in (atttypid, typelem, typbasetype)))
    from pg_attribute join pg_type y on y.oid = atttypid
    where attrelid = t.oid and attnum > 0 and not attisdropped order by attnum)) order by nspname, relname), '[]')::text
  from walback.user_tables t";

#[derive(Deserialize)]
struct Table {
    oid: Oid,
    /// As SQL.
    name: String,
    partitioned: bool,
    excluded: bool,
    key: Vec<i16>,
    columns: Vec<Column>,
}

#[derive(Deserialize)]
struct Column {
    number: i16,
    name: String,
    type_id: [i64; 2],
    type_name: Sql,
    is_array: bool,
    generated: bool,
    labels: Option<BTreeMap<String, String>>,
}

/// How one stage found a table of the start.
#[derive(Default)]
struct Taken {
    rows: u64,
    /// Empty if the table was gone.
    columns: Vec<Presence>,
}

pub struct Rows {
    /// By their places, the columns that the undo gave values of the operator's, or of other columns.
    given: BTreeSet<(usize, usize)>,
    /// The tables whose namesakes held later data that the undo dropped or saved.
    displaced: BTreeSet<usize>,
    tables: Vec<(Table, [Option<Taken>; STAGES])>,
}

impl Column {
    /// SQL for the value that `now` holds, as this column would have it.
    fn read_from(&self, now: &Self, session: &Session, from: &Sql) -> Result<(Sql, Presence)> {
        let name = quote(&now.name);
        if self.type_id != now.type_id && self.type_name != now.type_name {
            for cast in [sql!("{name}::{}", self.type_name, name), sql!("{name}::text::{}", self.type_name, name)] {
                match session.run(sql!("select count({cast}) from {from}", cast, from)) {
                    Ok(()) => return Ok((cast, Presence::Retyped)),
                    Err(error) if ["22", "23", "42", "0A", "3F"].iter().any(|state| error.is_state(state)) => {}
                    Err(error) => return Err(error),
                }
            }
            return Ok((name, Presence::Retyped));
        }
        let renamed = now.labels.iter().flatten().filter_map(|(oid, label)| {
            let old = self.labels.as_ref()?.get(oid).filter(|old| *old != label)?;
            Some(sql!(" when {} then {}", literal(label), literal(old)))
        });
        let cases: Sql = renamed.collect();
        let old_label = |value: &Sql| sql!("case {value}::text{cases} else {value}::text end", value, cases);
        let sql = match (cases.is_empty(), now.is_array) {
            (true, _) => name,
            (false, false) => old_label(&name),
            (false, true) => {
                sql!(
                    "case when {name} is not null then array(select {} from unnest({name}) label) end",
                    old_label(&"label".into()),
                    name
                )
            }
        };
        Ok((sql, Presence::Same))
    }
}

impl Rows {
    /// Takes the first stage. The session must be kept for the others.
    pub fn start(session: &Session) -> Result<Self> {
        session.run(
            "create temp table walback_rows (place int, stage int, key text collate \"C\", cells int8[]);
             create index on walback_rows (place, stage)",
        )?;
        let mut tables: Vec<Table> = session.json(TABLES, &[])?;
        tables.retain(|table| !table.partitioned && !table.excluded);
        tables.iter_mut().for_each(|table| table.columns.retain(|column| !column.generated));
        let mut rows = Self {
            given: BTreeSet::new(),
            displaced: BTreeSet::new(),
            tables: tables.into_iter().map(|table| (table, Default::default())).collect(),
        };
        rows.take(session, Stage::Start).map(|()| rows)
    }

    /// After a rollback things go by their names. Before it they go by identity, and by name once they are gone.
    pub fn take(&mut self, session: &Session, stage: Stage) -> Result<()> {
        let (present, by_name): (Vec<Table>, _) = (session.json(TABLES, &[])?, stage == Stage::RolledBack);
        let known: BTreeSet<Oid> = self.tables.iter().map(|(table, _)| table.oid).collect();
        session.execute("delete from pg_temp.walback_rows where stage = $1", &[&(stage as i32)])?;
        for (place, (table, stages)) in self.tables.iter_mut().enumerate() {
            let taken = stages[stage as usize].insert(Taken::default());
            // What is written to a new table that has taken an old one's name should be carried back.
            let succeeded = present.iter().any(|now| now.name == table.name && !known.contains(&now.oid));
            let same = present.iter().find(|now| now.oid == table.oid && !by_name && !succeeded);
            let Some(now) = same.or_else(|| present.iter().find(|now| now.name == table.name)) else { continue };
            let from = sql!("{}{}", if now.partitioned { "" } else { "only " }, Sql::trusted(&now.name));
            let mut values = BTreeMap::<i16, Sql>::new();
            let mut added = now.columns.iter().filter(|now| !now.generated).collect::<Vec<_>>();
            for column in &table.columns {
                let own = same.and_then(|same| same.columns.iter().find(|now| now.number == column.number));
                let found = own.or_else(|| now.columns.iter().find(|now| now.name == column.name));
                added.retain(|other| found.is_none_or(|found| found.number != other.number));
                let read = found.map(|found| column.read_from(found, session, &from)).transpose()?;
                let (sql, presence) = read.unwrap_or(("null".into(), Presence::Gone));
                values.insert(column.number, sql);
                taken.columns.push(presence);
            }
            let key: Vec<_> = table.key.iter().map(|number| &values[number]).collect();
            // `concat` prints a value as its type does, and `num_nulls` is not fooled by a composite of NULLs.
            let hash = |sql: &Sql| {
                sql!("case when num_nulls({sql}) = 0 then hashtextextended(concat({sql}) collate \"C\", 0) end", sql)
            };
            let added: Vec<_> = added.iter().map(|column| quote(&column.name)).collect();
            let added = if by_name || added.is_empty() { "null".into() } else { sql!("row({})", added.joined(", ")) };
            let key = key.joined(", ");
            let cells = values.values().chain([&added]).map(hash).joined(", ");
            let select = sql!(
                "select {place}, {}, row({key})::text, array[{cells}]::int8[] from {from}",
                stage as i32,
                place,
                key,
                cells,
                from
            );
            taken.rows = session.execute(sql!("insert into pg_temp.walback_rows {select}", select), &[])?;
        }
        session.run("analyze pg_temp.walback_rows (place, stage)")
    }

    /// Takes from an undo's report only where the result rests on the operator's flags, and so cannot be checked.
    pub fn excuse(&mut self, session: &Session, evaluation: &Evaluation) -> Result<()> {
        for (place, (table, _)) in self.tables.iter().enumerate() {
            let tops =
                "select n.nspname::text, c.relname::text from pg_class c join pg_namespace n on n.oid = relnamespace
                        where c.oid in (to_regclass($1), pg_partition_root(to_regclass($1)))";
            let names: Vec<String> =
                session.query(tops, &[&table.name])?.iter().map(|row| qualified(row.get(0), row.get(1))).collect();
            let carried = evaluation
                .carried
                .iter()
                .filter(|own| names.contains(&own.table))
                .filter_map(|own| own.column.as_ref());
            self.given.extend(
                carried.filter_map(|name| Some((place, table.columns.iter().position(|own| own.name == *name)?))),
            );
            let is_dropped = |name: &String| evaluation.schema.steps.contains(&format!("drop table {name}"));
            let is_followed = evaluation.carried.iter().any(|own| names.contains(&own.table) && own.column.is_none());
            let has_lost_data = evaluation.schema.conflicts.iter().any(|own| own.kind == "later_data")
                || evaluation.schema.steps.iter().any(|step| step.starts_with("save "));
            self.displaced.extend((has_lost_data && names.iter().any(is_dropped) && !is_followed).then_some(place));
        }
        Ok(())
    }

    /// Whether a table of the start had this identity or this name.
    pub fn knows(&self, table: Oid, name: &str) -> bool {
        self.tables.iter().any(|(own, _)| own.oid == table || own.name == name)
    }

    pub fn empty_tables(&self) -> impl Iterator<Item = &String> {
        let is_empty = |stages: &[Option<Taken>; STAGES]| stages[0].as_ref().is_some_and(|start| start.rows == 0);
        self.tables.iter().filter(move |(_, stages)| is_empty(stages)).map(|(table, _)| &table.name)
    }

    /// Each table with its number of rows and a digest of them, as of the start.
    #[cfg(feature = "testcontainers")]
    pub fn digests(&self, session: &Session) -> Result<Vec<(String, String)>> {
        let digest = |(place, (table, _)): (usize, &(Table, _))| {
            let mut order: Vec<_> = table.columns.iter().map(|column| &column.name).zip(1..).collect();
            order.sort();
            let cells: Vec<_> = order.iter().map(|(_, at)| sql!("cells[{at}]", at)).collect();
            let sql = sql!(
                "select concat_ws(' ', count(*), sum(hashtextextended(array[{}]::int8[]::text, 0)))
                 from pg_temp.walback_rows where (place, stage) = ({place}, 0)",
                cells.joined(", "),
                place
            );
            Ok((format!("rows of {}", table.name), session.value(&sql, &[])?))
        };
        self.tables.iter().enumerate().map(digest).collect()
    }

    /// Compares the stages that play each part of [`Stage`].
    fn merge(&self, session: &Session, place: usize, parts: [Stage; STAGES], converts: bool) -> Result<Merge> {
        let (table, stages) = &self.tables[place];
        let presence = |part: Stage, at: usize| {
            let taken = stages[parts[part as usize] as usize].as_ref();
            taken.and_then(|taken| taken.columns.get(at).copied()).unwrap_or(Presence::Gone)
        };
        let columns = |part| (0..table.columns.len()).map(|at| presence(part, at)).collect::<Vec<_>>();
        let migrated = columns(Stage::Written);
        let last = columns(Stage::RolledBack);
        let mut key = table.columns.iter().enumerate().filter(|(_, column)| table.key.contains(&column.number));
        let is_gone = migrated.iter().all(|presence| *presence == Presence::Gone);
        let keyed = !table.key.is_empty()
            && key.all(|(at, _)| (is_gone || migrated[at] != Presence::Gone) && last[at] != Presence::Gone);
        let counts = parts.map(|stage| sql!("count(*) filter (where stage = {})", stage as i32));
        let counts = counts.joined(", ");
        let key = if keyed { "key" } else { "''::text" };
        let sql = sql!(
            "select {key}, cells, array[{counts}] from pg_temp.walback_rows where place = {place}
             group by 1, 2 having least({counts}) <> greatest({counts}) order by 1",
            key,
            counts,
            place
        );
        let mut migrated = migrated;
        for (_, at) in
            self.given.range((place, 0)..(place + 1, 0)).filter(|_| parts[Stage::Written as usize] == Stage::Written)
        {
            migrated[*at] = Presence::Given;
        }
        let mut merge = Merge::new(migrated, keyed, converts);
        session.each(&sql, &[], |row| {
            let counts: Vec<i64> = row.get(2);
            merge.take(
                row.try_get(0)?,
                Group { cells: row.try_get(1)?, counts: std::array::from_fn(|part| counts[part]) },
            );
            Ok(())
        })?;
        Ok(merge.finish())
    }

    fn finding(
        table: &Table,
        column: Option<&Column>,
        kind: FindingKind,
        tally: &Tally,
        what: &str,
    ) -> Option<Finding> {
        let key = table.key.iter().filter_map(|number| table.columns.iter().find(|column| column.number == *number));
        let key = key.map(|column| shown(&column.name)).collect::<Vec<_>>().join(",");
        (tally.count > 0).then(|| Finding {
            kind,
            object: column.map_or(table.name.clone(), |column| format!("{}.{}", table.name, shown(&column.name))),
            detail: what.replace('#', &words::count(tally.count, if column.is_some() { "value" } else { "row" })),
            count: Some(tally.count),
            keys: tally.keys.iter().map(|values| format!("({key})={}", words::cut(values, 60))).collect(),
        })
    }

    /// The rows and the values other than NULL that were there at the start and are not after the migration.
    pub fn destroyed(&self, session: &Session, ignored: &BTreeSet<String>) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        for (place, (table, stages)) in
            self.tables.iter().enumerate().filter(|(_, (table, _))| !ignored.contains(&table.name))
        {
            let Some(now) = &stages[Stage::Migrated as usize] else { continue };
            let merge =
                self.merge(session, place, [Stage::Start, Stage::Start, Stage::Start, Stage::Migrated], false)?;
            let (kind, what) = match now.columns.is_empty() {
                true => (FindingKind::TableDropped, "dropped with #"),
                false => (FindingKind::RowsDeleted, "# deleted"),
            };
            findings.extend(Self::finding(table, None, kind, &merge.missing, what));
            for ((column, presence), tally) in table.columns.iter().zip(&now.columns).zip(&merge.lost) {
                let (kind, what) = match presence {
                    Presence::Gone => (FindingKind::ColumnDropped, "dropped with #"),
                    Presence::Retyped => (FindingKind::ValuesOverwritten, "# changed by the new type"),
                    Presence::Same | Presence::Given => (FindingKind::ValuesOverwritten, "# overwritten"),
                };
                findings.extend(Self::finding(table, Some(column), kind, tally, what));
            }
        }
        Ok(findings)
    }

    /// How the last stage differs from the start, with the traffic's writes if they are `kept`. It adds to `unproven`
    /// the tables in which some of those cannot be checked. A down migration `converts` values back.
    pub fn differences(
        &self,
        session: &Session,
        wanted: &dyn Fn(&str) -> bool,
        (kept, converts): (bool, bool),
        unproven: &mut Vec<String>,
    ) -> Result<Vec<Finding>> {
        let between = if kept { [Stage::Migrated, Stage::Written] } else { [Stage::Start; 2] };
        let mut findings = Vec::new();
        for (place, (table, stages)) in self.tables.iter().enumerate().filter(|(_, (table, _))| wanted(&table.name)) {
            if kept && self.displaced.contains(&place) {
                unproven.push(table.name.clone());
                continue;
            }
            let merge =
                self.merge(session, place, [Stage::Start, between[0], between[1], Stage::RolledBack], converts)?;
            findings.extend(Self::finding(table, None, FindingKind::RowsMissing, &merge.missing, "# missing"));
            findings.extend(Self::finding(table, None, FindingKind::RowsExtra, &merge.extra, "# too many"));
            let presence = stages[Stage::RolledBack as usize].iter().flat_map(|taken| &taken.columns);
            for ((column, tally), presence) in table.columns.iter().zip(&merge.wrong).zip(presence) {
                let what = if *presence == Presence::Gone { "# missing" } else { "# wrong or lost" };
                findings.extend(Self::finding(table, Some(column), FindingKind::ValuesDiffer, tally, what));
            }
            unproven.extend(merge.unproven.then(|| table.name.clone()));
        }
        Ok(findings)
    }
}
