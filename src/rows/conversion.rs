//! Conversions of values, which only a server can compute.

use std::rc::Rc;

use crate::error::Result;
use crate::model::sql::Sql;
use crate::model::{Retyping, SessionSettings, Value};

/// A change of a column's type, to be repeated on a value from before it.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Conversion {
    pub column: String,
    pub from: Sql,
    pub to: Sql,
    pub how: Retyping,
    pub settings: SessionSettings,
    /// The role whose code it is.
    pub owner: Option<String>,
}

/// Computes values, which only a server can.
pub trait Converter {
    /// `None` if the conversion rejects the value, or cannot be repeated exactly.
    fn convert(&self, conversion: &Rc<Conversion>, value: &Value) -> Result<Option<Value>>;

    /// A constant expression as a value of a type, if it can still be evaluated. Both are the code of `owner`.
    fn evaluate(&self, expression: &Sql, type_name: &Sql, owner: Option<String>) -> Result<Option<Value>>;
}
