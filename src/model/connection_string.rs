//! The text of a connection string. No error from here quotes it, since any part of a mistyped one may be the password.

use super::keywords;
use crate::error::{Code, Error, Result};

pub fn bad(detail: impl Into<String>) -> Error {
    Error::usage(Code::BadConnectionString, "the connection string cannot be read")
        .detail(detail)
        .hint("write postgres://user:password@host:5432/database, percent-encoding the password, or 'host=… dbname=…'")
}

/// The same connection string without its password, if it has one.
pub fn without_password(text: &str) -> Result<Option<String>> {
    let (passwords, others): (Vec<_>, Vec<_>) = pairs(text)?
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .partition(|(key, _)| key.ends_with("password") || key.ends_with("_secret"));
    let others: Vec<_> = others.iter().map(|(key, value)| keywords::format(key, value)).collect();
    // Without any "=" it would be taken for a name.
    Ok((!passwords.is_empty()).then(|| others.join(" ") + " password=''"))
}

/// The settings in order, from a URL, `key=value` text or the name of a database.
pub fn pairs(text: &str) -> Result<Vec<(String, String)>> {
    let text = text.trim();
    match text.split_once("://").filter(|(scheme, _)| !scheme.contains('=')) {
        Some(("postgres" | "postgresql", rest)) => url(rest),
        Some(_) => Err(bad("a URL must start with postgres:// or postgresql://")),
        None if text.contains(['=', ':', '@']) => keywords::parse(text).map_err(bad),
        None => Ok(vec![("dbname".to_owned(), text.to_owned())]),
    }
}

fn url(rest: &str) -> Result<Vec<(String, String)>> {
    let (login, rest) = match rest[..rest.find('/').unwrap_or(rest.len())].rfind('@') {
        Some(at) => (&rest[..at], &rest[at + 1..]),
        None => ("", rest),
    };
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    if database.contains('@') {
        return Err(bad("there is an \"@\" after a \"/\"; write a \"/\" in a password as %2F"));
    }
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = authority
        .split(',')
        .map(|place| match place.strip_prefix('[').and_then(|place| place.split_once(']')) {
            Some((host, port)) => (host, port.trim_start_matches(':')),
            None => place.split_once(':').unwrap_or((place, "")),
        })
        .unzip();
    let hosts = hosts.join(",");
    let ports = ports.join(",");
    let mut pairs =
        vec![("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(match pair.split_once('=').ok_or_else(|| bad("a parameter has no \"=\""))? {
            ("ssl", "true") => ("sslmode", "require"),
            pair => pair,
        });
    }
    let decode = |text: &str| match percent_encoding::percent_decode_str(text).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(bad("a percent escape is not UTF-8")),
    };
    pairs.into_iter().map(|(key, value)| Ok((decode(key)?, decode(value)?))).collect()
}
