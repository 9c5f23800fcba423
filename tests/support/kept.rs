//! `tests/kept`: what releases have made and shown, which every later build must honour. None of it is ever replaced.

use std::path::{Path, PathBuf};

fn dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/kept")
}

/// The entries whose names begin so. There is at least one.
pub fn all(prefix: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir()).unwrap().map(Result::unwrap);
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let paths: Vec<_> = named.map(|entry| entry.path()).collect();
    assert!(!paths.is_empty(), "nothing is kept as {prefix}*");
    paths
}

/// Where to keep a new entry, if `KEEP` names one that begins so.
pub fn wanted(prefix: &str) -> Option<PathBuf> {
    let path = dir().join(std::env::var("KEEP").ok().filter(|name| name.starts_with(prefix))?);
    assert!(!path.exists(), "{} is kept already", path.display());
    Some(path)
}
