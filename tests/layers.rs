//! The order of imports. A module may import only from the rows above its own.

use std::path::{Path, PathBuf};

/// Modules in one row do not import each other.
const ROWS: [&[&str]; 16] = [
    &["error"],
    &["files", "background", "model"],
    &["postgres", "decode", "spill"],
    &["journal"],
    &["capture", "repair"],
    &["ddl"],
    &["rows"],
    &["select"],
    &["apply"],
    &["jobs"],
    &["undo", "redo", "inspect"],
    &["compare"],
    &["service"],
    &["rehearse", "api"],
    &["containers", "demo", "fuzz"],
    &["cli"],
];

/// These reach no server, so that their rules can be tested without one.
const PURE: [&str; 13] = [
    "error",
    "files",
    "model",
    "decode",
    "spill",
    "journal",
    "repair",
    "ddl",
    "rows",
    "select",
    "undo/plan",
    "redo/plan",
    "redo/peer/plan",
];

fn sources(dir: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

/// Each file's module, with each path that it takes from the crate. Both are written as `undo/plan/fold`.
fn imports() -> Vec<(String, String)> {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut found = Vec::new();
    for file in sources(&src) {
        let module = file.strip_prefix(&src).unwrap().with_extension("").to_str().unwrap().replace("/mod", "");
        let text = std::fs::read_to_string(&file).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        for rest in code.flat_map(|line| line.split("crate::").skip(1)) {
            let path: String = rest.chars().take_while(|c| c.is_alphanumeric() || "_:".contains(*c)).collect();
            found.push((module.clone(), path.replace("::", "/")));
        }
    }
    assert!(found.len() > 500);
    found
}

fn is_within(path: &str, module: &str) -> bool {
    format!("{path}/").starts_with(&format!("{module}/"))
}

#[test]
fn a_module_imports_only_from_the_rows_above() {
    let row = |path: &str| {
        let found = ROWS.iter().position(|row| row.iter().any(|module| is_within(path, module)));
        found.unwrap_or_else(|| panic!("{path} is in no row"))
    };
    let is_own = |(module, path): &(String, String)| module.split('/').next() == path.split('/').next();
    let mut wrong = imports();
    wrong.retain(|import| !is_own(import) && row(&import.1) >= row(&import.0));
    assert_eq!(wrong, []);
}

#[test]
fn a_pure_module_imports_only_pure_ones() {
    let is_pure = |path: &str| PURE.iter().any(|module| is_within(path, module));
    let mut wrong = imports();
    wrong.retain(|(module, path)| is_pure(module) && !is_pure(path));
    assert_eq!(wrong, []);
}
