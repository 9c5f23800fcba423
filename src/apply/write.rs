//! Orders and runs the statements that change the tables: deletes, then updates in waves, then inserts.
//!
//! An update that wants a unique value waits for the wave in which its holder gives that up. Where values rotate
//! no order works, and a GENERATED ALWAYS identity cannot be updated at all; such rows are deleted and inserted.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::metadata::{Constraint, ConstraintKind};
use super::stage::{Stage, Table, among};
use crate::error::{Code, Error, Kind, Result};
use crate::model::run_as::RunAs;
use crate::model::session_settings::{PINNED_TIMES, USERS_TIMES};
use crate::model::sql::{Joined, Sql, literal, quote, sql};
use crate::model::{Oid, Op, words};
use crate::postgres::Session;

/// A longer chain of handovers is treated as a rotation.
const WAVES: i32 = 8;
/// A value that is further than this ahead of its sequence was put there by hand.
const REACH: i64 = 1000;
const TIMESTAMPTZ: Oid = 1184;

/// A table whose writers must wait for the undo. Its readers wait only for ACCESS EXCLUSIVE.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TableLock {
    pub table: String,
    pub mode: String,
    pub reason: String,
}

impl TableLock {
    pub fn exclusive(table: &str, reason: &str) -> Self {
        Self { table: table.to_owned(), mode: "EXCLUSIVE".into(), reason: reason.to_owned() }
    }
}

/// One statement of a table's repair.
pub enum Write {
    /// It writes no row of the table, and needs the session's own rights.
    Housekeeping(Sql),
    /// With the kind of repair whose values it writes.
    Rows(Sql, Option<Op>),
}

impl Table {
    /// The changed columns that an UPDATE cannot write: an identity that is always generated, and the partition key of a
    /// table in which a foreign key refers to only some partitions.
    fn reinserted_columns(&self) -> Vec<usize> {
        let is_partial = |key: &Constraint| key.kind == ConstraintKind::Referenced && key.own.scope.is_some();
        let cannot_move = self.metadata.constraints.iter().any(is_partial);
        let needs_insert = |column: &usize| {
            self.metadata.column(&self.shape.columns[*column].name).identity_always
                || cannot_move && self.shape.routing.contains(column)
        };
        (0..self.changed.len()).filter(|column| self.changed[*column]).filter(needs_insert).collect()
    }

    /// Sets each located row's wave; -1 stands for delete and insert. Empty if all can go at once.
    pub fn order_sql(&self, handovers: &[Sql]) -> Sql {
        let locations = self.locations();
        let waits = "pg_temp.walback_waits";
        let mut sql = Sql::new();
        if !self.reinserted_columns().is_empty() {
            let touches = self.touches("g", &self.reinserted_columns());
            sql += sql!(
                "update {locations} g set walback_wave = -1 where walback_op = 'u' and {touches};\n",
                locations,
                touches
            );
        }
        if !handovers.is_empty() {
            sql += sql!(
                "create temp table {waits} (n int, holder int);
{};
delete from {waits} using {locations} g where g.walback_wave = -1 and g.walback_n = n;
analyze {waits};
do {};
update {locations} set walback_wave = -1 where walback_n in (select n from {waits});
drop table {waits};\n",
                self.reader().script(&sql!("insert into {waits} {}", handovers.joined("\nunion all "), waits)),
                literal(&sql!(
                    "begin for wave in 1..{WAVES} loop
  with free as (delete from {waits} w where not exists (select from {waits} a join {waits} b on b.n = a.holder where a.n = w.n) returning n)
  update {locations} set walback_wave = wave where walback_n in (select n from free);
  exit when not found;
end loop; end",
                    WAVES,
                    waits,
                    locations
                )),
                waits,
                locations
            );
        }
        sql
    }

    fn supplies_deferrable(&self) -> bool {
        self.metadata
            .in_force()
            .any(|own| own.kind == ConstraintKind::Unique && own.deferrable && self.supplies(&own.own))
    }

    /// Whether any number of its rows may have to be written together, as each takes another's unique value.
    pub fn is_tied(&self) -> bool {
        self.reinserts > 0 || !self.updates.is_empty() && self.supplies_deferrable()
    }

    fn lock_reason(&self) -> Option<&'static str> {
        if !self.silenced.is_empty() {
            Some("its ALWAYS or REPLICA triggers and rules must not fire again")
        } else if self.reinserts > 0 {
            Some("rows must be deleted and inserted again, and a waiting UPDATE would miss them")
        } else if self.shape.routing.iter().any(|column| self.changed[*column]) {
            Some("rows move between partitions, and a waiting UPDATE would fail")
        } else {
            self.supplies_deferrable().then_some("a deferrable constraint must be checked with no writer in flight")
        }
    }

    /// Whether every row was written, with the values that were staged for it.
    fn write(&self, session: &Session, writer: &RunAs) -> Result<bool> {
        let hash = |op: Op, alias: &'static str| {
            let is_compared = |at: &usize| (self.changed[*at] || op == Op::Insert) && self.is_plain(*at);
            let name =
                |at: usize| if alias == "t" { &self.shape.column_plans[at].name } else { &self.shape.columns[at].name };
            let values: Vec<_> = (0..self.changed.len())
                .filter(is_compared)
                .map(|at| sql!("{alias}.{}", quote(name(at)), alias))
                .collect();
            sql!("pg_catalog.hashtextextended(row({})::text, 0)", values.joined(", "))
        };
        let mut rows = self.written.len();
        let mut balance = 0_i64;
        let has_triggers = !self.firing().is_empty();
        for write in self.write_sql() {
            // Only a trigger can alter what is written, so only then is it read back.
            match write {
                Write::Housekeeping(sql) => session.run(&sql)?,
                Write::Rows(sql, Some(op)) if has_triggers => {
                    writer.each(session, &sql!("{sql} returning {}", hash(op, "t"), sql), &["int8"], &[], |row| {
                        rows += 1;
                        balance = balance.wrapping_add(row.get(0));
                        Ok(())
                    })?
                }
                Write::Rows(sql, _) => rows += writer.execute(session, &sql, &[])?,
            }
        }
        for (op, ids) in [(Op::Update, &self.updates), (Op::Insert, &self.inserts)] {
            if has_triggers && !ids.is_empty() {
                let staged = sql!(
                    "select {} from {} s where walback_op = '{}'",
                    hash(op, "s"),
                    self.staged_rows(),
                    &op.name()[..1]
                );
                session.each(&staged, &[], |row| {
                    balance = balance.wrapping_sub(row.get(0));
                    Ok(())
                })?;
            }
        }
        // A reinserted row is counted when it is saved, deleted and inserted.
        Ok(balance == 0 && rows == self.counts().total() + 2 * self.reinserts)
    }

    /// Its staged value is what is written, in every row.
    fn is_plain(&self, column: usize) -> bool {
        let column_plan = &self.shape.column_plans[column];
        column_plan.stable && column_plan.cast.is_none() && !self.touched.contains(&column)
    }

    /// What to write in a column, from the staged row `s`. Where that holds no value, it is `otherwise`. A fill reads the
    /// select list `row` under the table's name.
    fn value(&self, column: usize, otherwise: Option<&Sql>, row: &Sql) -> Sql {
        let value = self.staged_value(column, otherwise);
        let Some((fill, rows)) = self.fills.get(&column).filter(|(_, rows)| !rows.is_empty()) else { return value };
        sql!(
            "case when s.{} then (select ({fill}\n)::{} from (select {row}) {}) else {value} end",
            among(rows),
            self.shape.column_plans[column].cast.as_ref().unwrap_or(&self.shape.columns[column].type_name),
            quote(&self.shape.def.name),
            fill,
            row,
            value
        )
    }

    fn staged_value(&self, column: usize, otherwise: Option<&Sql>) -> Sql {
        if self.touched.contains(&column) {
            return match self.shape.columns[column].form.base {
                TIMESTAMPTZ => "pg_catalog.statement_timestamp()".into(),
                _ => "pg_catalog.timezone((select reset_val from pg_catalog.pg_settings where name = 'TimeZone'), pg_catalog.statement_timestamp())".into(),
            };
        }
        let cast = self.shape.column_plans[column].cast.as_ref().map_or(Sql::new(), |cast| sql!("::{cast}", cast));
        let staged = sql!("s.{}{cast}", quote(&self.shape.columns[column].name), cast);
        let otherwise = if self.shape.column_plans[column].stable { None } else { otherwise };
        match otherwise {
            Some(otherwise) => {
                sql!(
                    "case when get_bit(s.walback_changed, {column}) = 1 then {staged} else ({otherwise}){cast} end",
                    column,
                    staged,
                    otherwise,
                    cast
                )
            }
            None => staged,
        }
    }

    fn is_set(&self, column: usize) -> bool {
        self.changed[column] || self.touched.contains(&column)
    }

    /// The SET list of an update of `t`.
    pub(super) fn assignments(&self) -> Sql {
        let settable = (0..self.changed.len()).filter(|at| self.is_set(*at) && !self.reinserted_columns().contains(at));
        let set = |at: usize| {
            let name = quote(&self.shape.column_plans[at].name);
            sql!("{name} = {}", self.value(at, Some(&sql!("t.{name}", name)), &"t.*".into()), name)
        };
        settable.map(set).joined(", ")
    }

    pub fn write_sql(&self) -> Vec<Write> {
        let name = &self.shape.quoted_name;
        let relation = self.relation();
        let stage = self.staged_rows();
        let locations = self.locations();
        let names: Vec<Sql> = self.shape.column_plans.iter().map(|column_plan| quote(&column_plan.name)).collect();
        let updated = |column: usize| self.value(column, Some(&sql!("t.{}", names[column])), &"t.*".into());
        let is_located = "t.tableoid = g.walback_rel and t.ctid = g.walback_tid";
        let with_stage = sql!("{locations} g join {stage} s on s.walback_n = g.walback_n", locations, stage);
        let all = names.iter().joined(", ");
        let insert = if all.is_empty() {
            sql!("insert into {name} as t", name)
        } else {
            sql!("insert into {name} as t ({all}) overriding system value", name, all)
        };
        let (silence, resume) = self.silence_sql().unzip();
        let mut statements = Vec::from_iter(silence.map(Write::Housekeeping));
        if self.reinserts > 0 {
            let value = |(column, name): (usize, &Sql)| {
                if self.is_set(column) { sql!("{} as {name}", updated(column), name) } else { sql!("t.{name}", name) }
            };
            let others = self.shape.untouched_columns.iter().map(|name| sql!("t.{}", quote(name)));
            let values: Vec<_> = names.iter().enumerate().map(value).chain(others).collect();
            let from = sql!(
                "{relation} t, {with_stage} where {is_located} and g.walback_wave = -1",
                relation,
                with_stage,
                is_located
            );
            let columns: Vec<_> =
                names.iter().cloned().chain(self.shape.untouched_columns.iter().map(|name| quote(name))).collect();
            let create = sql!(
                "create temp table walback_moved as select {} from {name} with no data",
                columns.joined(", "),
                name
            );
            let save = sql!("insert into pg_temp.walback_moved select {} from {from}", values.joined(", "), from);
            statements.extend([Write::Housekeeping(create), Write::Rows(save, None)]);
        }
        if self.reinserts + self.deletes.len() > 0 {
            let leaving = sql!("{is_located} and (g.walback_op = 'd' or g.walback_wave = -1)", is_located);
            statements.push(Write::Rows(
                sql!("delete from {relation} t using {locations} g where {leaving}", relation, locations, leaving),
                None,
            ));
        }
        let sets = self.assignments();
        let is_direct = self.is_direct();
        let unwritten = &self.updates - &self.written;
        if is_direct && !unwritten.is_empty() {
            let subset = if self.written.is_empty() { Sql::from("true") } else { among(&unwritten) };
            statements.push(Write::Rows(self.direct_sql(&sets, &subset, &"true".into()), Some(Op::Update)));
        }
        if !is_direct && self.updates.len() > self.reinserts {
            for wave in 0..=self.waves {
                let due = sql!("{is_located} and g.walback_op = 'u' and g.walback_wave = {wave}", is_located, wave);
                statements.push(Write::Rows(
                    sql!(
                        "update {relation} t set {sets} from {with_stage} where {due}",
                        relation,
                        sets,
                        with_stage,
                        due
                    ),
                    Some(Op::Update),
                ));
            }
        }
        if self.reinserts > 0 {
            let others: Sql = self.shape.untouched_columns.iter().map(|name| sql!(", {}", quote(name))).collect();
            let back = sql!(
                "insert into {name} as t ({all}{others}) overriding system value select * from pg_temp.walback_moved",
                name,
                all,
                others
            );
            statements.push(Write::Rows(back, Some(Op::Update)));
            statements.push(Write::Housekeeping("drop table pg_temp.walback_moved".into()));
        }
        if !self.inserts.is_empty() {
            let row = (0..names.len()).map(|at| sql!("{} as {}", self.staged_value(at, None), names[at])).joined(", ");
            let values: Vec<_> = (0..names.len())
                .map(|column| self.value(column, self.shape.column_plans[column].default.as_ref(), &row))
                .collect();
            let values = values.joined(", ");
            let has_defaults = self.shape.column_plans.iter().any(|column_plan| column_plan.default.is_some());
            let are_times_free = has_defaults && self.firing().is_empty();
            statements.extend(are_times_free.then(|| Write::Housekeeping(USERS_TIMES.into())));
            statements.push(Write::Rows(
                sql!("{insert} select {values} from {stage} s where walback_op = 'i'", insert, values, stage),
                Some(Op::Insert),
            ));
            statements.extend(are_times_free.then(|| Write::Housekeeping(PINNED_TIMES.into())));
        }
        statements.extend(resume.map(Write::Housekeeping));
        statements
    }

    /// An extension such as pg_cron learns from a statement trigger that its table has been written. This statement
    /// writes nothing, and runs outside the replica role.
    fn announcement_sql(&self) -> Sql {
        sql!(
            "set local session_replication_role = origin; delete from {} where false; set local session_replication_role = replica",
            self.relation()
        )
    }

    /// Moves a sequence past restored values that it is about to hand out again, as after a `setval` that went with
    /// a bad DELETE. Values far ahead of it were put there by hand, and are no reason to use it up. It moves by whole
    /// steps, since the values in between may be a peer's.
    pub fn sequence_sql(&self) -> Vec<Sql> {
        let statement = |column: &usize| {
            let metadata = self.metadata.column(&self.shape.columns[*column].name);
            let is_number = self.shape.column_plans[*column].cast.as_deref() != Some("text");
            if !is_number || !metadata.is_integer() {
                return None;
            }
            let sequence = metadata.sequence.as_ref()?;
            Some(sql!(
                "select setval({name}, least(q.last_value + ceil((max({value}) - q.last_value) / d.seqincrement) * d.seqincrement, d.seqmax)::bigint)
from {} s, {sequence} q, pg_sequence d
where d.seqrelid = {name}::regclass and {} and {value} >= q.last_value + q.is_called::int and {value} < d.seqmax / 2
group by q.last_value, d.seqincrement, d.seqmax having min({value}) - q.last_value <= {reach}",
                self.staged_rows(),
                self.touches("s", &[*column]),
                name = literal(sequence),
                value = sql!("s.{}::numeric", quote(&metadata.name)),
                reach = if self.emptied { i64::MAX } else { REACH },
                sequence
            ))
        };
        self.staged().iter().filter_map(statement).collect()
    }

    /// Moves the key's sequence past the table's rows if it is about to run into them, as after a bad `setval`.
    /// Ordinary traffic cannot make it so: the rows are read under a snapshot that is older than the sequence's position.
    pub fn setback_sql(&self) -> Option<Sql> {
        let key = self.shape.key.first().filter(|_| self.shape.live)?;
        let column = self.metadata.column(&self.shape.columns[*key].name);
        let sequence = column.sequence.as_ref().filter(|_| column.is_integer())?;
        let ahead = sql!(
            "select min({key})::numeric, max({key})::numeric from {} where {key} >= current_setting('walback.next')::int8",
            self.metadata.relation,
            key = quote(&column.name)
        );
        Some(sql!(
            "select set_config('walback.next', least(last_value::numeric + is_called::int, {})::text, true) from {sequence};
select setval(seqrelid, highest::int8) from ({}) a(lowest, highest), {sequence} q, pg_sequence
where seqrelid = {}::regclass and seqincrement = 1 and highest < seqmax / 2
  and highest >= q.last_value::numeric + q.is_called::int and lowest - q.last_value <= {REACH}",
            i64::MAX,
            self.reader().query(&ahead, &["numeric", "numeric"], 0),
            literal(sequence),
            sequence,
            REACH
        ))
    }
}

impl Stage {
    /// Settles the order of the writes, and returns the table locks that they need.
    pub fn order(&mut self, session: &Session) -> Result<Vec<(Oid, TableLock)>> {
        let scripts: Vec<_> =
            self.active().map(|table| (table.shape.oid, table.order_sql(&self.update_handovers(table)))).collect();
        let mut locks = Vec::new();
        for (oid, script) in scripts {
            let table = self.tables.get_mut(&oid).expect("just listed");
            table.waves = 0;
            table.reinserts = 0;
            if !script.is_empty() {
                RunAs::equip(session, &script).and_then(|()| session.run(&script))?;
                let sql = sql!(
                    "select greatest(max(walback_wave), 0), count(*) filter (where walback_wave = -1) from {}",
                    table.locations()
                );
                let found = session.row(&sql, &[])?;
                (table.waves, table.reinserts) = (found.get(0), found.get::<_, i64>(1) as u64);
            }
            let mut lock = table.lock_reason().map(|reason| TableLock::exclusive(&table.shape.name, reason));
            if let Some(lock) = lock.as_mut().filter(|_| table.silenced.iter().any(|own| own.is_rule)) {
                lock.mode = "ACCESS EXCLUSIVE".into();
            }
            locks.extend(lock.map(|lock| (oid, lock)));
        }
        Ok(locks)
    }

    /// The rows must be located and locked, and the stage ordered. See [`Table::writer`] for `is_reshaped`.
    pub fn write(&self, session: &Session, is_reshaped: bool) -> Result<()> {
        for table in self.active() {
            if !table.writing(session, || table.write(session, &table.writer(is_reshaped)))? {
                return Err(Error::refused(
                    Code::WriteDiverted,
                    format!("{} did not take the repair as written", table.shape.name),
                )
                .detail(format!("a trigger or rule skipped or altered rows: {}", words::list(table.firing())))
                .hint("switch it from ALWAYS or REPLICA to plain ENABLE for the undo"));
            }
        }
        for table in self.active().filter(|table| table.metadata.has_extension_trigger) {
            session.run(table.announcement_sql())?;
        }
        // Deferred ALWAYS triggers would otherwise wait for the commit, which a dry run never reaches.
        session.with_users_path(|| session.run("set constraints all immediate"))
    }

    /// Not for a dry run: a rollback does not take `setval` back.
    pub fn advance_sequences(&self, session: &Session) -> Result<()> {
        self.active().flat_map(Table::sequence_sql).try_for_each(|sql| session.run(&sql))
    }

    /// The same holds for this.
    pub fn undo_setbacks(&self, session: &Session) -> Result<()> {
        let run = |sql: Sql| RunAs::equip(session, &sql).and_then(|()| session.run(&sql));
        self.active().filter_map(Table::setback_sql).try_for_each(run)
    }
}

/// A repaired value that its column or a constraint rejects is a refusal like any other conflict.
pub fn as_refusal(error: Error) -> Error {
    if error.kind == Kind::Failed && (error.is_state("22") || error.is_state("23")) {
        let refusal = Error::refused(Code::Constraint, "the database rejects a repaired row")
            .detail(error.problem.detail.clone());
        return refusal.hint("change that constraint, or leave the row out with --except");
    }
    error
}
