//! libpq's `key=value key='a value'` syntax, which connection strings and `--except` groups share.

/// The pairs in order, or why there are none. The reason never quotes the text, which may hold a password.
pub fn parse(text: &str) -> Result<Vec<(String, String)>, &'static str> {
    pairs(text, false)
}

/// The same, but a word that is no key goes with the value before it, as in `xid=7, 8` or `since=1h ago`.
pub fn parse_group(text: &str) -> Result<Vec<(String, String)>, &'static str> {
    pairs(text, true)
}

fn pairs(text: &str, joins_words: bool) -> Result<Vec<(String, String)>, &'static str> {
    let mut pairs: Vec<(String, String)> = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let (word, after) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        let is_key = word.contains('=') || after.trim_start().starts_with('=');
        if let Some((_, value)) = pairs.last_mut()
            && joins_words
            && !is_key
        {
            value.extend([" ", word]);
            rest = after.trim_start();
            continue;
        }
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

/// Whether it may be a connection string with a password in it.
pub fn holds_password(text: &str) -> bool {
    let login = text.split_once("://").and_then(|(_, rest)| Some(rest.rsplit_once('@')?.0));
    login.is_some_and(|login| login.contains(':'))
        || text.split("password").skip(1).any(|after| after.trim_start().starts_with('='))
}

/// A word for a POSIX shell, for commands that we suggest.
pub fn shell_word(text: &str) -> String {
    let plain =
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.,=/:@".contains(&byte));
    let quoted = |text: &str| format!("'{}'", text.replace('\'', "'\\''"));
    if plain {
        text.to_owned()
    } else if text.contains(|own: char| own.is_ascii_control()) {
        // On one line, or indenting and pasting would change it. Not every `sh` knows $'…'.
        let escape = |own: char| match own {
            '\n' => r"\n".to_owned(),
            _ if own == '\\' || own.is_ascii_control() => format!(r"\0{:03o}", own as u8),
            _ => own.to_string(),
        };
        format!("\"$(printf %b {})\"", quoted(&text.chars().map(escape).collect::<String>()))
    } else {
        quoted(text)
    }
}

/// The flag that leaves a table out, ready to paste.
pub fn except_table(table: &str) -> String {
    format!("--except {}", shell_word(&format("table", table)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_quotes_escapes_and_spaces() {
        let pairs = parse(r"table = doc  where='name = \'a b\'' empty='' x=a\ b").unwrap();
        let pairs: Vec<_> = pairs.iter().map(|(k, v)| (k.as_str(), v.as_str())).collect();
        assert_eq!(pairs, [("table", "doc"), ("where", "name = 'a b'"), ("empty", ""), ("x", "a b")]);
        assert!(parse("a='b").is_err() && parse("a=b c").is_err() && parse("a b=c").is_err());
    }

    #[test]
    fn a_shell_reads_a_word_back_from_one_line() {
        for text in ["plain", "", "it's $HOME \\n", "s <> 'a\n1\r\t\\n %s \\c é' `x`"] {
            let word = shell_word(text);
            let read = std::process::Command::new("sh").args(["-c", &format!("printf %s {word}")]).output().unwrap();
            assert_eq!((&read.stdout[..], word.lines().count()), (text.as_bytes(), 1), "{word}");
        }
    }

    #[test]
    fn a_group_takes_lists_and_times_without_quotes() {
        let pairs = parse_group("xid=7, 8\n9 since = 1h ago").unwrap();
        assert_eq!(pairs, [("xid".into(), "7, 8 9".into()), ("since".into(), "1h ago".into())]);
        assert!(parse_group("7 xid=8").is_err());
    }

    #[test]
    fn passwords_are_recognised() {
        assert!(["postgres://u:p@h/d", "n=postgres://u:p/@h", "host=h password = p"].into_iter().all(holds_password));
        assert!(!["postgres://u@h:5432/d", "account.password", "host=h"].into_iter().any(holds_password));
    }
}
