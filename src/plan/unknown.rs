//! Stand-ins for values that the journal does not hold. Each starts with NUL, which PostgreSQL's text never does.

use bytes::Bytes;

use crate::model::Value;

/// The row has a value, which a rewrite gave it without saying what it is.
pub const UNSEEN: Value = Some(Bytes::from_static(b"\0?"));

/// The row is older than the column, and would get the column's default.
pub const BLANK: Value = Some(Bytes::from_static(b"\0d"));

/// An old value that cannot be carried through a later change of type. Different ones stay different.
pub fn unfit(old: &Value) -> Value {
    Some([b"\0!", old.as_deref().unwrap_or(b"\0")].concat().into())
}

pub fn is_stand_in(value: &Value) -> bool {
    value.as_ref().is_some_and(|text| text.first() == Some(&0))
}

/// For people, and for the server.
pub fn readable(value: &Value) -> Option<String> {
    match value {
        _ if *value == BLANK => Some("(default)".into()),
        _ if is_stand_in(value) => Some("(unknown)".into()),
        _ => crate::model::text(value),
    }
}

pub fn or_null(value: &Value) -> &Value {
    if is_stand_in(value) { &None } else { value }
}
