//! Schema changes in a run with `--batch-rows`, where no step may hold a table for long.
//!
//! | The journal and the schema show | Then |
//! |---|---|
//! | statements still to run before the rows | they commit by themselves, and the plan is evaluated again |
//! | rows still to write | they go in batches, under row locks only |
//! | statements still to run after the rows | each commits by itself: NOT VALID then VALIDATE, indexes CONCURRENTLY |
//!
//! Every step is found by comparing the schema with its target, so a run that was cut off goes on where it was.

use std::time::{Duration, Instant};

use roaring::RoaringBitmap;

use super::commit::{DdlScope, PATIENCE};
use super::evaluate::UndoSession;
use super::run::Run;
use crate::apply::{run_all, run_ddl};
use crate::ddl::Online;
use crate::error::{Code, Error, Kind, Result};
use crate::model::sql::{Sql, sql};

impl UndoSession<'_> {
    pub fn require_batchable(&self) -> Result<()> {
        let schema_mapping = &self.schema_plan.schema_mapping;
        if let Some(column) = schema_mapping.diff.order.moved.first() {
            return Err(Error::refused(Code::NotInBatches, "a column cannot get its place back in batches")
                .detail(format!(
                    "{} would have to move, which rewrites its table under one lock",
                    schema_mapping.wanted_schema.label(*column)
                ))
                .hint("let the restored column come last with --columns-last, or leave --batch-rows out"));
        }
        self.obstacle_to_batches().map_or(Ok(()), |why| {
            Err(Error::refused(Code::NotInBatches, "this undo cannot run in batches")
                .detail(why)
                .hint("leave --batch-rows out, and bound its locks with --max-lock-time"))
        })
    }

    /// Apart from the places of columns.
    pub fn obstacle_to_batches(&self) -> Option<String> {
        let schema_mapping = &self.schema_plan.schema_mapping;
        let keyless = self
            .fold
            .tables
            .values()
            .map(|table| &table.shape)
            .find(|shape| shape.key.is_empty() && shape.live && shape.stable().count() < shape.columns.len());
        Some(match (schema_mapping.diff.retype.keys().next(), keyless) {
            (Some(column), _) => {
                format!(
                    "{} gets another type, which rewrites its table under one lock",
                    schema_mapping.wanted_schema.label(*column)
                )
            }
            (_, Some(shape)) => {
                format!("{} has no key, so a row that a batch has filled cannot be told from the others", shape.name)
            }
            _ if !schema_mapping.replacements.carries.is_empty() || !self.fold.rules.saved.is_empty() => {
                "later data must be carried or saved in the transaction that drops it".into()
            }
            _ if self.fold.renumbering.tables().next().is_some() || self.fold.is_redirected => {
                "later rows follow keys or names, and the application must not see half of that".into()
            }
            _ => return None,
        })
    }
}

impl Run<'_> {
    /// Returns false if a conflict has turned up.
    pub fn open(&mut self, undo: &mut UndoSession) -> Result<bool> {
        undo.batch = Some(RoaringBitmap::new());
        undo.restage_all();
        if !undo.write(DdlScope::BeforeRows, |phase| self.phase(phase))? {
            return Ok(false);
        }
        self.commit(undo, 0, false).map(|()| true)
    }

    pub fn close(&mut self, undo: &mut UndoSession) -> Result<()> {
        self.phase("adding constraints and indexes");
        let first = undo.snapshot.horizon();
        let script = &undo.schema_plan.script;
        let pieces: Vec<Online> = match script.uses_temporary_names {
            true => vec![Online::Brief(script.after.iter().map(|statement| sql!("{};\n", statement.sql)).collect())],
            false => script
                .after
                .iter()
                .flat_map(|statement| {
                    Some(statement.online.clone())
                        .filter(|pieces| !pieces.is_empty())
                        .unwrap_or(vec![Online::Brief(statement.sql.clone())])
                })
                .collect(),
        };
        undo.batch = Some(RoaringBitmap::new());
        undo.stage.passed_over = RoaringBitmap::new();
        for piece in pieces {
            match piece {
                Online::Brief(sql) => self.brief(undo, &sql)?,
                Online::Concurrent(sql) => {
                    undo.session.run(sql!("set lock_timeout = 0; {}", crate::model::run_as::users_path_for_good()))?;
                    run_ddl(&undo.session, &sql)?;
                    undo.session.run("set lock_timeout = '5s'; set search_path = pg_catalog, pg_temp")?;
                }
            }
        }
        undo.session.run("begin")?;
        undo.prove(Some(first))?;
        self.commit(undo, 0, true)
    }

    fn brief(&mut self, undo: &mut UndoSession, sql: &Sql) -> Result<()> {
        let started = Instant::now();
        loop {
            undo.session.run("begin; set local lock_timeout = '150ms'")?;
            match undo.await_safe_moment().and_then(|()| run_all(&undo.session, [sql])) {
                Ok(()) => return self.commit(undo, 0, false),
                Err(error) if error.kind == Kind::Contended && started.elapsed() < PATIENCE => {
                    undo.session.run("rollback")?
                }
                Err(error) => return Err(error),
            }
            undo.session.pause(Duration::from_millis(rand::random_range(100..300)))?;
        }
    }
}
