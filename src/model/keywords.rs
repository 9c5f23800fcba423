//! libpq's `key=value key='a value'` syntax, which connection strings and `--except` groups share.

/// The pairs in order, or why there are none. The reason never quotes the text, which may hold a password.
pub fn parse(text: &str) -> Result<Vec<(String, String)>, &'static str> {
    let mut pairs = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let (key, after) = rest.split_once('=').ok_or("a word has no \"=\" after it")?;
        let key = key.trim_end();
        if key.is_empty() || key.contains(char::is_whitespace) {
            return Err("a word has no \"=\" after it");
        }
        let after = after.trim_start();
        let quoted = after.starts_with('\'');
        let mut chars = after[usize::from(quoted)..].chars();
        let mut value = String::new();
        loop {
            match chars.next() {
                None if quoted => return Err("a quoted value has no closing quote"),
                None => break,
                Some('\\') => value.extend(chars.next()),
                Some('\'') if quoted => break,
                Some(c) if c.is_whitespace() && !quoted => break,
                Some(c) => value.push(c),
            }
        }
        pairs.push((key.to_owned(), value));
        rest = chars.as_str().trim_start();
    }
    Ok(pairs)
}

pub fn format(key: &str, value: &str) -> String {
    let plain = !value.is_empty() && !value.contains(|c: char| c.is_whitespace() || c == '\'' || c == '\\');
    if plain {
        format!("{key}={value}")
    } else {
        format!("{key}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'"))
    }
}

/// A word for a POSIX shell, for commands that we suggest.
pub fn shell_word(text: &str) -> String {
    let plain =
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.,=/:@".contains(&byte));
    if plain { text.to_owned() } else { format!("'{}'", text.replace('\'', "'\\''")) }
}

/// The flag that leaves a table out, ready to paste.
pub fn except_table(table: &str) -> String {
    format!("--except {}", shell_word(&format("table", table)))
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn reads_quotes_escapes_and_spaces() {
        let pairs = parse(r"table = doc  where='name = \'a b\'' empty='' x=a\ b").unwrap();
        let pairs: Vec<_> = pairs.iter().map(|(k, v)| (k.as_str(), v.as_str())).collect();
        assert_eq!(pairs, [("table", "doc"), ("where", "name = 'a b'"), ("empty", ""), ("x", "a b")]);
        assert!(parse("a='b").is_err() && parse("a=b c").is_err() && parse("a b=c").is_err());
    }
}
