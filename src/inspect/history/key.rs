//! A row's key as an operator types it: `7`, `7,12`, `(7,12)`, `id=7` or `tenant=7 id=12`.

use crate::error::{Code, Error, Result};
use crate::model::{ColumnDef, TableDef, name, words};

/// Splits at the separators that stand outside quotes, and takes the quotes off. Two quotes are one.
fn split(text: &str, is_separator: impl Fn(char) -> bool) -> Vec<String> {
    let mut parts = vec![String::new()];
    let mut quote = None;
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        let part = parts.last_mut().expect("it starts with one");
        match quote {
            Some(open) if c == open && chars.next_if_eq(&open).is_none() => quote = None,
            None if ['\'', '"'].contains(&c) && (part.is_empty() || part.ends_with('=')) => quote = Some(c),
            None if is_separator(c) => parts.push(String::new()),
            None if c == ' ' && part.is_empty() => {}
            _ => part.push(c),
        }
    }
    parts
}

fn unquoted(text: &str) -> String {
    text.strip_prefix('\'')
        .and_then(|rest| rest.strip_suffix('\''))
        .map_or_else(|| text.to_owned(), |inner| inner.replace("''", "'"))
}

/// Each column with its value. `columns` are all that the table has had, the latest first.
pub fn read<'a>(
    table: &'a TableDef,
    columns: &[&'a ColumnDef],
    typed: &[String],
) -> Result<Vec<(&'a ColumnDef, String)>> {
    let key: Vec<&ColumnDef> =
        table.key.iter().flat_map(|key| &key.columns).filter_map(|number| table.column(*number)).collect();
    let column = |typed: &str| {
        let folded = name::parts(typed).ok().and_then(|parts| Some(parts.first()?.folded()));
        [Some(typed.to_owned()), folded]
            .into_iter()
            .flatten()
            .find_map(|name| columns.iter().copied().find(|column| column.name == name))
    };
    let named = |word: &String| {
        word.match_indices('=').find_map(|(at, _)| Some((column(word[..at].trim())?, unquoted(&word[at + 1..]))))
    };
    let pairs = |words: &[String]| words.iter().map(named).collect::<Option<Vec<_>>>();
    let pieces = |is_separator: fn(char) -> bool| match typed {
        [only] => split(only.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).unwrap_or(only), is_separator),
        _ => Vec::new(),
    };
    let mut several = pieces(|c| c == ',' || c == ' ');
    several.retain(|piece| !piece.is_empty());
    if let Some(found) =
        pairs(&several).filter(|found| found.len() > 1).or_else(|| pairs(typed)).filter(|found| !found.is_empty())
    {
        return Ok(found);
    }
    let values =
        if typed.len() == key.len() { typed.iter().map(|word| unquoted(word)).collect() } else { pieces(|c| c == ',') };
    if values.len() == key.len() && !key.is_empty() {
        return Ok(key.into_iter().zip(values).collect());
    }
    let detail = match key.is_empty() {
        true => "it has no key".to_owned(),
        false => format!("its key is ({})", words::list(key.iter().map(|column| &column.name))),
    };
    Err(Error::usage(Code::BadKey, format!("that does not name a row of {}", table.qualified())).detail(detail).hint(
        format!(
            "give the key's values in order, or COLUMN=VALUE for any of {}",
            words::list(table.columns.iter().map(|column| &column.name))
        ),
    ))
}
