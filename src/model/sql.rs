//! SQL as a type of its own, so that a name or a value cannot get into a statement unquoted.
//!
//! [`sql!`] takes only [`Sql`], numbers and text that is written in the source. What the server prints as SQL, or the
//! operator gives as such, enters by [`Sql::trusted`], or by being read into a field of this type.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::ops::{AddAssign, Deref};

use serde::{Deserialize, Serialize};

use super::{Lsn, Xid};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Sql(Cow<'static, str>);

/// What can stand in a statement as it prints.
pub trait Fragment: Display {}

macro_rules! fragments {
    ($($kind:ty),*) => { $(impl Fragment for $kind {})* };
}
fragments!(Sql, &'static str, Lsn, Xid, bool, i16, i32, i64, i128, u32, u64, u128, usize);
impl<T: Fragment> Fragment for &T {}

pub fn checked(fragment: &impl Fragment) -> &impl Display {
    fragment
}

/// `format!` for fragments. A variable that the text names must be listed too, after the positional arguments:
/// `sql!("drop {} {name}", kind.noun(), name)`.
macro_rules! sql {
    // The `concat!` keeps `format!` from taking variables by itself, unchecked.
    (@ $text:literal [$($done:tt)*]) => {
        $crate::model::sql::Sql::trusted(format!(concat!($text), $($done)*))
    };
    (@ $text:literal [$($done:tt)*] $name:ident $(, $($rest:tt)*)?) => {
        sql!(@ $text [$($done)* $name = $crate::model::sql::checked(&$name),] $($($rest)*)?)
    };
    (@ $text:literal [$($done:tt)*] $name:ident = $value:expr $(, $($rest:tt)*)?) => {
        sql!(@ $text [$($done)* $name = $crate::model::sql::checked(&$value),] $($($rest)*)?)
    };
    (@ $text:literal [$($done:tt)*] $value:expr $(, $($rest:tt)*)?) => {
        sql!(@ $text [$($done)* $crate::model::sql::checked(&$value),] $($($rest)*)?)
    };
    ($text:literal $(, $($arguments:tt)*)?) => {
        sql!(@ $text [] $($($arguments)*)?)
    };
}
pub(crate) use sql;

/// An identifier. Always quoted, so that no keyword or odd name matters.
pub fn quote(name: &str) -> Sql {
    Sql::trusted(format!("\"{}\"", name.replace('"', "\"\"")))
}

/// A string literal that means the same whatever `standard_conforming_strings` is.
pub fn literal(text: &str) -> Sql {
    Sql::trusted(format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''")))
}

impl Sql {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn trusted(text: impl Into<String>) -> Self {
        Self(Cow::Owned(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn replace(&self, from: &'static str, to: impl Fragment) -> Self {
        Self::trusted(self.0.replace(from, &to.to_string()))
    }

    pub fn replace_first(&self, from: &'static str, to: impl Fragment) -> Self {
        Self::trusted(self.0.replacen(from, &to.to_string(), 1))
    }

    /// Without the spaces and the semicolon at its end.
    pub fn trimmed(&self) -> Self {
        Self::trusted(self.trim_end().trim_end_matches(';'))
    }
}

pub trait Joined: IntoIterator<Item: Fragment> + Sized {
    fn joined(self, separator: &'static str) -> Sql {
        Sql::trusted(self.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator))
    }
}

impl<I: IntoIterator<Item: Fragment>> Joined for I {}

impl<F: Fragment> FromIterator<F> for Sql {
    fn from_iter<I: IntoIterator<Item = F>>(fragments: I) -> Self {
        fragments.joined("")
    }
}

impl<F: Fragment> AddAssign<F> for Sql {
    fn add_assign(&mut self, more: F) {
        self.0.to_mut().push_str(&more.to_string());
    }
}

impl From<&'static str> for Sql {
    fn from(text: &'static str) -> Self {
        Self(Cow::Borrowed(text))
    }
}

impl From<&Sql> for Sql {
    fn from(sql: &Sql) -> Self {
        sql.clone()
    }
}

impl Deref for Sql {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl PartialEq<str> for Sql {
    fn eq(&self, text: &str) -> bool {
        self.0 == text
    }
}

impl PartialEq<&str> for Sql {
    fn eq(&self, text: &&str) -> bool {
        self.0 == *text
    }
}

impl Display for Sql {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

#[test]
fn names_and_values_stay_text() {
    let (table, limit) = (quote("a\"; drop"), 3);
    let query = sql!("select {} from {table} limit {limit}", ["it's", "\\"].map(literal).joined(", "), table, limit);
    assert_eq!(query, r#"select E'it''s', E'\\' from "a""; drop" limit 3"#);
}
