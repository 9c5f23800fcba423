//! A sign to look for in the later rows of one table.

use std::cell::{Cell, OnceCell};
use std::ops::Range;
use std::rc::Rc;

use super::findings::Doubt;
use crate::error::Result;
use crate::model::sql::Sql;
use crate::model::{Catalog, EventId, ObjectId, Oid, Op, SentRow, Transaction, TriggerCode, Value};
use crate::repair::delta::{are_alike, is_rounded};
use crate::rows::{Conversion, Converter, Replacements};

pub struct Watch {
    pub doubt: Doubt,
    pub table: Oid,
    pub events: Range<EventId>,
    pub sign: Sign,
    /// It counts only once the selected work has been seen to give this twin other values than the column had.
    pub twin: Option<Rc<Twin>>,
}

/// A column that took the name of another.
pub struct Twin {
    pub table: Oid,
    pub old: i16,
    pub new: i16,
    pub is_recoded: Cell<bool>,
}

pub enum Sign {
    AnyChange,
    /// Not a row, but one of these commands.
    Commands(Vec<EventId>),
    /// It gives one of these columns a value.
    Writes(Vec<i16>),
    /// It gives a value that the repair cannot translate to this twin column, or to a reference to one.
    WritesNewCode(i16),
    WritesValue(i16, Value),
    InsertsNull(i16),
    InsertsAnyValue(i16),
    InsertsConstant {
        column: i16,
        expression: Sql,
        type_name: Sql,
        owner: Option<String>,
        value: OnceCell<Option<Value>>,
    },
    Fires(TriggerCode),
    /// It writes a value that is another after the way back and the way forth.
    OtherUnit {
        column: i16,
        back: Rc<Conversion>,
        forth: Rc<Conversion>,
    },
}

impl Watch {
    pub fn concerns(&self, catalog: &Catalog, txn: &Transaction) -> bool {
        let writes = |wanted: Oid| {
            txn.counts.iter().any(|(table, _)| *table == wanted || catalog.root_at(*table, txn.events.start) == wanted)
        };
        let is_meanwhile = txn.events.end > self.events.start && txn.events.start < self.events.end;
        let may_fill = |twin: &Rc<Twin>| txn.events.start < self.events.start && writes(twin.table);
        is_meanwhile && writes(self.table) || self.twin.as_ref().is_some_and(may_fill)
    }

    pub fn is_met_by_commands(&self, txn: &Transaction) -> bool {
        matches!(&self.sign, Sign::Commands(commands) if commands.iter().any(|command| txn.events.contains(command)))
    }

    /// Takes in a selected change.
    pub fn learn(&self, row: &SentRow) {
        let Some(twin) = self.twin.as_ref().filter(|twin| twin.table == row.top.oid) else { return };
        if let Some((old, new @ Some(_))) = row.value(row.image(), twin.old).zip(row.written(twin.new))
            && old.is_some()
            && !are_alike(old, new)
            && !is_rounded(old, new)
        {
            twin.is_recoded.set(true);
        }
    }

    pub fn is_met(&self, row: &SentRow, followed: &Replacements, converter: Option<&dyn Converter>) -> Result<bool> {
        let is_meant = [row.top.oid, row.change.layout.table].contains(&self.table) && self.events.contains(&row.id);
        if !is_meant || self.twin.as_ref().is_some_and(|twin| !twin.is_recoded.get()) {
            return Ok(false);
        }
        let inserted = |column: &i16| row.written(*column).filter(|_| row.op() == Op::Insert);
        Ok(match &self.sign {
            Sign::AnyChange => true,
            Sign::Commands(_) => false,
            Sign::Writes(columns) => columns.iter().any(|column| matches!(row.written(*column), Some(Some(_)))),
            Sign::WritesNewCode(column) => match row.written(*column) {
                Some(value @ Some(_)) => {
                    followed.keys.old_value(ObjectId::column(self.table, *column), row.id, value)?.is_none()
                }
                _ => false,
            },
            Sign::WritesValue(column, value) => row.written(*column) == Some(value),
            Sign::InsertsNull(column) => inserted(column) == Some(&None),
            Sign::InsertsAnyValue(column) => matches!(inserted(column), Some(Some(_))),
            Sign::InsertsConstant { column, expression, type_name, owner, value } => {
                let Some(inserted) = inserted(column) else { return Ok(false) };
                if let (None, Some(converter)) = (value.get(), converter) {
                    _ = value.set(converter.evaluate(expression, type_name, owner.clone())?);
                }
                value.get().and_then(Option::as_ref).is_none_or(|constant| constant == inserted)
            }
            Sign::Fires(code) => code.fires_for(row),
            Sign::OtherUnit { column, back, forth } => match (row.written(*column), converter) {
                (None | Some(None), _) => false,
                (Some(_), None) => true,
                (Some(value), Some(converter)) => match converter.convert(back, value)? {
                    // One that the old type rejects is a conflict of its own.
                    None => false,
                    Some(old) => converter.convert(forth, &old)?.is_none_or(|again| again != *value),
                },
            },
        })
    }
}
