//! The staged repair as a script for psql, made of the statements that a run would use.

use std::io::Write;

use super::stage::{Repairs, Stage};
use super::write::Write as Step;
use crate::ddl::Script;
use crate::error::Result;
use crate::model::run_as::{RunAs, USERS_PATH, with_pinned_path};
use crate::model::sql::{Joined, Sql, literal, sql};
use crate::model::{Mark, Note, Rope, TableDef, Xid, copy_text};

fn guard(condition: &Sql, message: &str) -> Sql {
    sql!(
        "do {}",
        literal(&sql!("begin if {condition} then raise exception '%', {}; end if; end", literal(message), condition))
    )
}

/// Stops the script if a transaction from `since` on has written a row of the table, which must be locked.
pub fn unwritten_guard(table: &TableDef, since: Xid) -> Sql {
    let name = table.quoted();
    let since = since.0 as u32;
    let written =
        sql!("exists (select from {name} where age(xmin) between -1000000 and age('{since}'::xid))", name, since);
    let message = format!("{} has been written since the script was made", table.qualified());
    RunAs::named_tables(&[&name], false).script(&guard(&written, &message))
}

impl Stage {
    pub fn script(
        &self,
        repairs: &mut dyn Repairs,
        schema: &Script,
        (locks, refreshes): (&[Sql], &[Sql]),
        (plan, mark): (&str, Option<Mark>),
        out: &mut dyn Write,
    ) -> Result<()> {
        writeln!(
            out,
            "-- Undo, plan {}. Run it once, as a superuser, with psql.
-- It locks its tables against writes, and stops unless each row is still as it was when the script was made.
-- Unlike an execute by walback, it cannot see a value that has since been changed and changed back.
\\set ON_ERROR_STOP on
{}begin;
set local lock_timeout = '5s';
set local session_replication_role = replica;
set local check_function_bodies = off;",
            plan,
            crate::postgres::PIN_SETTINGS
        )?;
        let mut is_equipped = false;
        let mut emit = |out: &mut dyn Write, sql: &str| {
            if let Some(preamble) = RunAs::preamble(sql)
                && !std::mem::replace(&mut is_equipped, true)
            {
                writeln!(out, "{preamble}")?;
            }
            writeln!(out, "{};", sql.trim_end().trim_end_matches(';'))
        };
        locks.iter().try_for_each(|lock| emit(out, lock))?;
        for table in self.active() {
            if table.shape.live {
                writeln!(out, "\nlock table {} in exclusive mode;", table.metadata.relation)?;
            }
            writeln!(out, "{}\n{};", table.create_sql(), table.copy_sql())?;
            let encoder = table.encoder();
            for id in table.rows() {
                let (_, row_repair) = repairs.row_repair(id)?;
                let mut line = Rope::default();
                encoder.encode(id, row_repair.op().expect("it is staged"), &row_repair, &mut line);
                copy_text::pieces(line).try_for_each(|piece| out.write_all(&piece?))?;
            }
            let matched = sql!("(select count(*) from {} where walback_same)", table.locations());
            let expected = table.updates.len() + table.deletes.len();
            writeln!(out, "\\.")?;
            if let Some(sql) = table.after_copy_sql() {
                emit(out, &table.reader().script(&sql))?;
            }
            writeln!(out, "analyze {};", table.stage())?;
            if expected == 0 {
                continue;
            }
            emit(out, &table.reader().script(&table.list_sql(false)))?;
            writeln!(out, "analyze {};", table.locations())?;
            emit(
                out,
                &guard(
                    &sql!("{matched} <> {expected}", matched, expected),
                    &format!("rows of {} have changed", table.shape.name),
                ),
            )?;
        }
        for (name, query, run_as) in self.violation_queries() {
            emit(
                out,
                &run_as.script(&guard(&sql!("exists ({query})", query), &format!("the undo would break {name}"))),
            )?;
        }
        let orders = self.active().map(|table| table.order_sql(&self.update_handovers(table)));
        let sequences = self.active().flat_map(|table| table.sequence_sql().into_iter().chain(table.setback_sql()));
        let writes = self.active().flat_map(|table| {
            let writer = table.writer(!schema.before.is_empty());
            table.write_sql().into_iter().map(move |step| match step {
                Step::Housekeeping(sql) => sql,
                Step::Rows(sql, _) => writer.script(&sql),
            })
        });
        let statements = orders
            .chain(sequences)
            .chain([USERS_PATH.into()])
            .chain(self.opening_sql(schema))
            .chain([with_pinned_path(&writes.joined(";\n")), "set constraints all immediate".into()])
            .chain(schema.after.iter().map(|statement| statement.sql.clone()))
            .chain(refreshes.iter().cloned());
        statements.filter(|sql| !sql.is_empty()).try_for_each(|sql| emit(out, &sql))?;
        if let Some(mark) = mark {
            writeln!(out, "select walback.emit({});", literal(&serde_json::to_string(&Note::Undo(mark))?))?;
        }
        Ok(writeln!(out, "commit;")?)
    }
}
