//! SQL names: showing them, and reading them as operators type them.

use serde::{Deserialize, Serialize};

use super::sql::quote;
use crate::error::{Code, Error, Result};

/// A name for people, quoted only where it must be.
pub fn shown(name: &str) -> String {
    let plain = name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_');
    if plain { name.to_owned() } else { quote(name).to_string() }
}

/// A table's name for people, in a form that `--table` reads back.
pub fn qualified(schema: &str, table: &str) -> String {
    format!("{}.{}", shown(schema), shown(table))
}

/// One dot-separated part of a typed name.
#[derive(Clone, Debug)]
pub struct Part {
    pub text: String,
    pub quoted: bool,
}

impl Part {
    /// The name that SQL would take it for.
    pub fn folded(&self) -> String {
        if self.quoted { self.text.clone() } else { self.text.to_ascii_lowercase() }
    }

    fn like(&self, fold: bool) -> String {
        let text = if fold { self.folded() } else { self.text.clone() };
        if self.quoted { escaped(&text) } else { wildcards(&text) }
    }
}

fn escaped(text: &str) -> String {
    text.replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_")
}

/// Text with `*` and `?` as a pattern for [`like`].
pub fn wildcards(text: &str) -> String {
    escaped(text).replace('*', "%").replace('?', "_")
}

pub fn parts(typed: &str) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    let mut part = Part { text: String::new(), quoted: false };
    let mut inside = false;
    let mut chars = typed.trim().chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            '"' if inside && chars.next_if_eq(&'"').is_some() => part.text.push('"'),
            '"' => {
                inside = !inside;
                part.quoted = true;
            }
            '.' if !inside => parts.push(std::mem::replace(&mut part, Part { text: String::new(), quoted: false })),
            c => part.text.push(c),
        }
    }
    parts.push(part);
    if inside || parts.iter().any(|part| part.text.is_empty() || part.text.contains('\0')) {
        return Err(Error::usage(Code::BadName, format!("{typed:?} is not a name"))
            .hint("write it as in SQL, such as orders, public.orders or '\"My Schema\".\"Orders\"'"));
    }
    Ok(parts)
}

/// The pieces between separators that stand outside double quotes.
fn split(typed: &str, is_separator: fn(char) -> bool) -> Vec<&str> {
    let mut inside = false;
    let pieces = typed.split(|c| {
        inside ^= c == '"';
        !inside && is_separator(c)
    });
    pieces.map(str::trim).filter(|piece| !piece.is_empty()).collect()
}

/// Reads a list with commas, lines or spaces between its items. A name may hold those too, since shells eat quotes, so
/// text is taken apart only where `read` does not know it whole. An empty list gets the error of an empty item.
pub fn list<T>(typed: &str, read: &impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
    let unknown = match read(typed) {
        Ok(item) => return Ok(vec![item]),
        Err(error) => error,
    };
    let ways = [split(typed, |c| c == ',' || c == '\n'), split(typed, char::is_whitespace)];
    let Some(pieces) = ways.into_iter().find(|pieces| !pieces.is_empty() && *pieces != [typed]) else {
        return Err(unknown);
    };
    let lists = pieces.into_iter().map(|piece| list(piece, read)).collect::<Result<Vec<_>>>()?;
    Ok(lists.into_iter().flatten().collect())
}

/// The items of all the lists that a repeated flag gave.
pub fn lists<T>(typed: &[String], read: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
    let lists = typed.iter().map(|text| list(text, &read)).collect::<Result<Vec<_>>>()?;
    Ok(lists.into_iter().flatten().collect())
}

/// The parts as they were typed.
pub fn typed(parts: &[Part]) -> String {
    parts
        .iter()
        .map(|part| if part.quoted { quote(&part.text).to_string() } else { part.text.clone() })
        .collect::<Vec<_>>()
        .join(".")
}

/// A table pattern in the syntax of LIKE, so that the event trigger and this program agree on what it matches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pattern {
    pub schema: String,
    pub table: String,
}

impl Pattern {
    /// The readings of `[schema.]table`, best first: as SQL folds it, then as typed, since shells eat quotes.
    pub fn readings(parts: &[Part]) -> Vec<Self> {
        let mut readings: Vec<Self> = [true, false]
            .into_iter()
            .filter_map(|fold| match parts {
                [table] => Some(Self { schema: "%".into(), table: table.like(fold) }),
                [schema, table] => Some(Self { schema: schema.like(fold), table: table.like(fold) }),
                _ => None,
            })
            .collect();
        readings.dedup();
        readings
    }

    pub fn exactly(schema: &str, table: &str) -> Self {
        Self { schema: escaped(schema), table: escaped(table) }
    }

    /// Every table of the schemas that a part matches.
    pub fn of_schema(part: &Part) -> Self {
        Self { schema: part.like(true), table: "%".into() }
    }

    pub fn matches(&self, schema: &str, table: &str) -> bool {
        like(&self.schema, schema) && like(&self.table, table)
    }

    pub fn matches_in_any_case(&self, schema: &str, table: &str) -> bool {
        let both = [(&self.schema, schema), (&self.table, table)];
        both.iter().all(|(pattern, name)| like(&pattern.to_lowercase(), &name.to_lowercase()))
    }
}

/// `[[schema.]table.]column`, for a setting that must hold for tables that are yet to be made too.
#[derive(Clone, Debug)]
pub struct ColumnPattern {
    tables: Vec<Pattern>,
    column: Part,
}

impl ColumnPattern {
    pub fn parse(typed: &str) -> Result<Self> {
        let mut parts = parts(typed)?;
        let column = parts.pop().expect("a name has a part");
        let any = [Part { text: "*".into(), quoted: false }];
        Ok(Self { tables: Pattern::readings(if parts.is_empty() { &any } else { &parts }), column })
    }

    pub fn find<'a>(&self, table: &'a super::TableDef) -> Option<&'a super::ColumnDef> {
        let column = table.column_named(&self.column.folded()).or_else(|| table.column_named(&self.column.text));
        column.filter(|_| self.tables.iter().any(|pattern| pattern.matches(&table.schema, &table.name)))
    }
}

/// The known name that an unquoted one differs from only in case, if there is just one such.
pub fn only_spelling<'a>(typed: &Part, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let wanted = typed.text.to_lowercase();
    let mut alike = known.filter(|name| !typed.quoted && name.to_lowercase() == wanted);
    alike.next().filter(|first| alike.all(|other| other == *first))
}

pub fn has_wildcard(parts: &[Part]) -> bool {
    parts.iter().any(|part| !part.quoted && part.text.contains(['*', '?']))
}

pub fn like(pattern: &str, name: &str) -> bool {
    let name: Vec<char> = name.chars().collect();
    // reached[i]: the pattern so far can match the first i characters.
    let mut reached = vec![false; name.len() + 1];
    reached[0] = true;
    let mut pattern = pattern.chars();
    while let Some(c) = pattern.next() {
        if c == '%' {
            (1..reached.len()).for_each(|i| reached[i] |= reached[i - 1]);
            continue;
        }
        let wanted = if c == '\\' { pattern.next() } else { Some(c).filter(|c| *c != '_') };
        (1..reached.len()).rev().for_each(|i| reached[i] = reached[i - 1] && wanted.is_none_or(|c| c == name[i - 1]));
        reached[0] = false;
    }
    reached[name.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finds(typed: &str, schema: &str, table: &str) -> bool {
        Pattern::readings(&parts(typed).unwrap()).iter().any(|pattern| pattern.matches(schema, table))
    }

    #[test]
    fn names_are_read_as_typed() {
        assert!(finds("Orders", "public", "orders") && finds("PriceList", "public", "PriceList"));
        assert!(finds("shop.order_*", "shop", "order_line") && !finds("shop.order_*", "shop", "orders"));
        assert!(!finds("\"a*\"", "public", "ab") && !finds("a%", "public", "ab"));
        assert!(finds(&qualified("My.Schema", "a\"b"), "My.Schema", "a\"b"));
    }

    #[test]
    fn a_list_is_split_only_where_no_name_fits() {
        let known = ["a", "b", "order line", "x,y", "\"p, q\""];
        let read =
            |typed: &str| known.into_iter().find(|name| *name == typed).ok_or(Error::usage(Code::UnknownTable, typed));
        for (typed, items) in [
            ("a, b,", &["a", "b"][..]),
            ("a b\r\na", &["a", "b", "a"]),
            ("order line,a", &["order line", "a"]),
            ("x,y", &["x,y"]),
            ("a \"p, q\"", &["a", "\"p, q\""]),
        ] {
            assert_eq!(list(typed, &read).unwrap(), items);
        }
        assert_eq!(list("a, c", &read).unwrap_err().problem.title, "c");
        assert!(["", " ", ",", ", ,"].iter().all(|typed| list(typed, &read).is_err()));
    }

    #[test]
    fn broken_names_are_errors() {
        for typed in ["", "a.", ".a", "\"open"] {
            assert!(parts(typed).is_err(), "{typed}");
        }
    }
}
