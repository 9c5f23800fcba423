//! Stand-ins for values that the journal does not hold. Each starts with NUL, which PostgreSQL's text never does.

use std::borrow::Cow;

use crate::error::{Code, Error, Result};
use crate::model::{Text, Value, words};

/// The row has a value, which a rewrite gave it without saying what it is.
pub const UNSEEN: Value = Some(Text::short(b"\0?"));

/// The row is older than the column, and would get the column's default.
pub const BLANK: Value = Some(Text::short(b"\0d"));

/// An old value that cannot be carried through a later change of type. Different ones stay different.
pub fn unfit(old: &Value) -> Value {
    Some([b"\0!", old.as_deref().unwrap_or(b"\0")].concat().into())
}

pub fn is_stand_in(value: &Value) -> bool {
    value.as_ref().is_some_and(|text| text.first() == Some(&0))
}

/// For people, and for the server.
pub fn readable(value: &Value) -> Option<Cow<'_, str>> {
    match value {
        _ if !is_stand_in(value) => value.as_deref().map(crate::model::lossy),
        _ if *value == BLANK => Some("(default)".into()),
        _ => Some("(unknown)".into()),
    }
}

/// For the server, where a value must travel as Unicode. A stand-in becomes NULL.
pub fn exact(value: &Value) -> Result<Option<&str>> {
    or_null(value).as_deref().map(str::from_utf8).transpose().map_err(|_| {
        Error::refused(Code::NotUnicode, "a value of this SQL_ASCII database is not valid UTF-8")
            .detail(format!("it reads {:?}", words::cut(&readable(value).unwrap_or_default(), 60)))
            .hint("it can be put back as it is, but not passed to a predicate, a resolver, a map or a change of type")
    })
}

pub fn or_null(value: &Value) -> &Value {
    if is_stand_in(value) { &None } else { value }
}
