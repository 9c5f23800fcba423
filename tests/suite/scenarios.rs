//! Runs `tests/scenarios/*.sql`: after the undo, the database must equal one where the bad work never ran.
//!
//! A file has the sections `setup`, `bad`, `later`, and perhaps `expected` (what the control runs instead of `later`)
//! and `probe` (run on both afterwards). Its head may give `-- undo: FLAGS`, and `-- refused: WORD` for an undo that
//! must exit 3, name WORD and change nothing.

use std::{collections::HashMap, fs, path::Path};

use crate::support::{Cluster, Db, Walback, server};

fn check(cluster: &Cluster, file: &Path) {
    let text = format!("\n{}", fs::read_to_string(file).unwrap());
    let mut parts = text.split("\n--: ");
    let head: HashMap<_, _> =
        parts.next().unwrap().lines().filter_map(|line| line.strip_prefix("-- ")?.split_once(": ")).collect();
    let sections: HashMap<_, _> = parts.map(|part| part.split_once('\n').unwrap_or((part, ""))).collect();
    let section = |name: &str| sections.get(name).copied().unwrap_or_default();

    let live = Db::create(cluster, "live", section("setup"));
    let mut walback = Walback::protect(&live);
    let from = live.lsn();
    live.psql(section("bad"));
    let to = live.lsn();
    live.psql(section("later"));
    let damaged = live.contents();

    // Double quotes group words, as in a shell.
    let flags = head.get("undo").unwrap_or(&"").split('"').enumerate();
    let flags = flags.flat_map(|(at, part)| if at % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
    let undo: Vec<&str> = ["undo", "--json", "--from-lsn", &from, "--to-lsn", &to].into_iter().chain(flags).collect();
    let code = if head.contains_key("refused") { 3 } else { 0 };
    walback.run(&undo).exits(code).json();
    walback.run(&[&undo[..], &["--dry-run"]].concat()).exits(code).json();
    assert_eq!(live.contents(), damaged, "the preview or the dry run changed something");
    let ran = walback.run(&[&undo[..], &["--execute", "--yes"]].concat()).exits(code);
    if let Some(word) = head.get("refused") {
        assert!(ran.json()["error"].to_string().contains(word), "{}", ran.stdout);
        assert_eq!(live.contents(), damaged, "the refused undo changed something");
    } else {
        let control = Db::create(cluster, "control", section("setup"));
        control.psql(sections.get("expected").unwrap_or(&section("later")));
        [&live, &control].iter().for_each(|db| drop(db.psql(section("probe"))));
        assert_eq!(live.contents(), control.contents());
    }
    walback.kill();
    live.wait_until("select bool_and(not active) from pg_replication_slots");
}

fn check_all(prefix: &str) {
    let cluster = server("");
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scenarios"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let files: Vec<_> = files.filter(|file| file.file_name().unwrap().to_str().unwrap().starts_with(prefix)).collect();
    assert!(!files.is_empty());
    let fails = |file: &&std::path::PathBuf| {
        println!("scenario {}", file.display());
        std::panic::catch_unwind(|| check(&cluster, file)).is_err()
    };
    assert_eq!(files.iter().filter(fails).collect::<Vec<_>>(), Vec::<&Path>::new());
}

#[test]
fn rows() {
    check_all("rows_");
}

#[test]
fn values() {
    check_all("values_");
}

#[test]
fn conflicts() {
    check_all("conflict_");
}

#[test]
fn schema_changes() {
    check_all("ddl_");
}
