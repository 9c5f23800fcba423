//! libpq's password file and service file.

use std::{os::unix::fs::PermissionsExt, path::Path};

use fs_err as fs;

use crate::files::read_text;

/// The password of the first line that matches host, port, database and user.
pub fn password(file: &Path, wanted: [&str; 4]) -> Option<String> {
    if fs::metadata(file).ok()?.permissions().mode() & 0o077 != 0 {
        tracing::warn!("ignoring {}: others can read it; run chmod 600 on it", file.display());
        return None;
    }
    read_text(file).ok()?.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let fields = split_fields(line);
        let matches = fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        if matches { fields.into_iter().nth(4) } else { None }
    })
}

fn split_fields(line: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match c {
            '\\' => field.extend(chars.next()),
            ':' => fields.push(std::mem::take(&mut field)),
            c => field.push(c),
        }
    }
    fields.push(field);
    fields
}

/// The settings of section `[name]`, if the file has one.
pub fn service(file: &Path, name: &str) -> Option<Vec<(String, String)>> {
    let text = read_text(file).ok()?;
    let mut lines = text.lines().map(str::trim).filter(|line| !line.starts_with('#'));
    lines.find(|line| line.starts_with(&format!("[{name}]")))?;
    let pairs = lines.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
    Some(pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).collect())
}
