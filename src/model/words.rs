//! Small pieces of the sentences that users read.

use std::fmt::Display;

/// `1 row`, `3 rows`.
pub fn count(n: u64, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// `a, b, c and 4 more`.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}

/// A hint that names the known word that `typed` is most likely a slip for, if there is one.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>, otherwise: &str) -> String {
    let typed = typed.rsplit('.').next().unwrap_or(typed).to_lowercase();
    let scored = known.into_iter().map(|word| (strsim::jaro_winkler(&typed, &word.to_lowercase()), word));
    let nearest = scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0));
    nearest.map_or_else(|| otherwise.to_owned(), |(_, word)| format!("did you mean {word}?"))
}

/// At most so many characters, and an ellipsis if there were more.
pub fn cut(text: &str, chars: usize) -> String {
    text.char_indices().nth(chars).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

/// Whether SQL has one of these words, given in lower case, anywhere.
pub fn has_any(sql: &str, wanted: &[&str]) -> bool {
    sql.to_lowercase().split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| wanted.contains(&word))
}
