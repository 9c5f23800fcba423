//! Evaluates the operator's SQL on the rows of a live table, as the journal has them.
//!
//! It runs in the undo's own transaction, read-only, because by then that may hold the table's lock.

use std::sync::Arc;

use super::evaluator::{as_json, typed_rows};
use super::metadata::{TableMetadata, printed};
use crate::error::Result;
use crate::model::run_as::RunAs;
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{Image, Value};
use crate::postgres::Session;
use crate::repair::{TableShape, unknown};

/// Times mean what they do in psql, and print in a form that reads alike under any settings.
const TIMES: &str = "set local timezone to default; set local datestyle to default; set local datestyle = 'ISO'";

pub struct RowExpression {
    shape: Arc<TableShape>,
    metadata: TableMetadata,
    /// It runs as the table's owner, whose functions it may call.
    owner: RunAs,
    value: Sql,
}

impl RowExpression {
    /// `shape` is the table as it is. `to` is the type of the result if that exists, without and with its modifiers.
    pub fn new(session: &Session, shape: Arc<TableShape>, expression: &Sql, to: Option<[Sql; 2]>) -> Result<Self> {
        let value = match to {
            None => sql!("({expression}\n)", expression),
            Some([base, whole]) if !whole.contains('(') => sql!("({expression}\n)::{base}", expression, base),
            // A cast would cut a long text short, where a record rejects it as the column does.
            Some([base, whole]) => sql!(
                "(select walback_v from json_to_record(json_build_object('walback_v', ({expression}\n)::{base}::text)) as walback_r(walback_v {whole}))",
                expression,
                base,
                whole
            ),
        };
        let (metadata, owner) = (TableMetadata::read(session, shape.oid)?, RunAs::owner_of(session, shape.oid)?);
        Ok(Self { shape, metadata, owner, value })
    }

    /// Needs an open transaction. The expression does not see the `hidden` column.
    fn run(&self, session: &Session, hidden: Option<&str>, images: &[Image]) -> Result<Vec<Option<String>>> {
        let visible = self.metadata.columns.iter().filter(|column| Some(column.name.as_str()) != hidden);
        let sql = sql!(
            "select ({})[1] from (select walback_n, {} from (select {} from ({}) r) as {} offset 0) e(n, v) order by n",
            printed(["v".into()]),
            self.value,
            visible.map(|column| quote(&column.name)).chain(["walback_n".into()]).joined(", "),
            typed_rows(&self.shape, &self.metadata),
            quote(&self.shape.def.name)
        );
        let json = as_json(&self.shape, images.iter().map(Some))?;
        // Outside the savepoint, so that the session is equipped once.
        self.owner.scope(session, || Ok(()))?;
        session.run("savepoint walback_expression")?;
        let answers = self
            .owner
            .prepare(session)
            .and_then(|()| session.run(sql!("set local transaction_read_only = on; {TIMES}", TIMES)))
            .and_then(|()| self.owner.column(session, &sql, "text", &[&json]));
        session.run("rollback to walback_expression; release walback_expression").and(answers)
    }

    /// The numbers of the stored columns that it reads: those without which the server rejects it.
    pub fn reads(&self, session: &Session) -> Result<Vec<i16>> {
        self.run(session, None, &[])?;
        let text = self.value.to_lowercase();
        let mut names = Vec::new();
        for column in &self.metadata.columns {
            let is_mentioned = text.contains(&column.name.to_lowercase().replace('"', "\"\""));
            match is_mentioned.then(|| self.run(session, Some(&column.name), &[])) {
                Some(Err(error)) if error.is_state("42") => names.extend(column.inputs.iter().chain([&column.name])),
                Some(Err(error)) => return Err(error),
                _ => {}
            }
        }
        Ok(self.shape.columns.iter().filter(|column| names.contains(&&column.name)).map(|own| own.number).collect())
    }

    /// One for each image. `None` if the expression gave several rows, or none, for some.
    pub fn values(&self, session: &Session, images: &[Image]) -> Result<Option<Vec<Value>>> {
        let answers = self.run(session, None, images)?.into_iter();
        let values = answers.map(|text| unknown::answered(text, self.shape.encoding)).collect::<Result<Vec<_>>>()?;
        Ok(Some(values).filter(|values| values.len() == images.len()))
    }
}
