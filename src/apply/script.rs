//! The staged repair as a script for psql, made of the statements that a run would use.

use std::io::Write;

use super::locate::Locking;
use super::stage::Stage;
use crate::error::Result;
use crate::model::name::literal;
use crate::model::{Mark, Note};
use crate::plan::Fold;

fn guard(condition: &str, message: &str) -> String {
    format!(
        "do {};",
        literal(&format!("begin if {condition} then raise exception '%', {}; end if; end", literal(message)))
    )
}

impl Stage {
    pub fn script(&self, fold: &mut Fold, mark: Mark, out: &mut dyn Write) -> Result<()> {
        writeln!(
            out,
            "-- Undo, plan {}. Run it once, as a superuser, with psql.
-- It locks its tables against writes, and stops unless each row is still as it was when the script was made.
-- Unlike `walback plan execute`, it cannot see a value that has since been changed and changed back.
\\set ON_ERROR_STOP on
{}begin;
set local lock_timeout = '5s';
set local session_replication_role = replica;",
            mark.plan,
            crate::postgres::PIN_SETTINGS
        )?;
        let mut line = Vec::new();
        for table in self.active() {
            writeln!(
                out,
                "\nlock table {} in exclusive mode;\n{}\n{};",
                table.facts.relation,
                table.create_sql(),
                table.copy_sql()
            )?;
            for id in table.rows() {
                let verdict = fold.row(id)?.verdict(fold.rules.policy);
                line.clear();
                table.encode(id, verdict.op().expect("it is staged"), &verdict, &mut line)?;
                out.write_all(&line)?;
            }
            let matched = format!("(select count(*) from {} where walback_same)", table.target());
            let expected = table.updates.len() + table.deletes.len();
            writeln!(
                out,
                "\\.\nanalyze {};\n{};\nanalyze {};",
                table.stage(),
                table.locate_sql("true", Locking::None),
                table.target()
            )?;
            writeln!(
                out,
                "{}",
                guard(&format!("{matched} <> {expected}"), &format!("rows of {} have changed", table.shape.name))
            )?;
        }
        writeln!(out, "\n{};", crate::postgres::USERS_PATH)?;
        for (name, query) in self.violation_queries() {
            writeln!(out, "{}", guard(&format!("exists ({query})"), &format!("the undo would break {name}")))?;
        }
        for table in self.active() {
            write!(out, "{}", table.order_sql(&self.update_handovers(table)))?;
        }
        for statement in self
            .active()
            .flat_map(|table| table.write_sql().into_iter().map(|(sql, _)| sql).chain(table.sequence_sql()))
        {
            writeln!(out, "{statement};")?;
        }
        Ok(writeln!(out, "select walback.emit({});\ncommit;", literal(&serde_json::to_string(&Note::Undo(mark))?))?)
    }
}
