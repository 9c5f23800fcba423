//! Runs `tests/scenarios/*.sql`: after the undo, the database must equal one where the bad work never ran.
//!
//! A file has the sections `setup`, `bad`, `later`, and perhaps `before` (run once the database is protected),
//! `expected` (what the control runs instead of `later`) and `probe` (run on both afterwards). Its head may give
//! `-- undo: FLAGS`, `-- refused: WORD` for an undo that must exit 3, name WORD and change nothing, and
//! `-- partial: WORD` for one that must exit 4. `SCENARIO=word` runs only the files with that in their name.

use std::{collections::HashMap, fs, path::Path};

use crate::support::{Cluster, Db, Walback, assert_same, server};

fn check(cluster: &Cluster, file: &Path) {
    let text = format!("\n{}", fs::read_to_string(file).unwrap());
    let mut parts = text.split("\n--: ");
    let head: HashMap<_, _> =
        parts.next().unwrap().lines().filter_map(|line| line.strip_prefix("-- ")?.split_once(": ")).collect();
    let sections: HashMap<_, _> = parts.map(|part| part.split_once('\n').unwrap_or((part, ""))).collect();
    let section = |name: &str| sections.get(name).copied().unwrap_or_default();

    let live = Db::create(cluster, "live", section("setup"));
    let mut walback = Walback::protect(&live);
    live.psql(section("before"));
    let from = live.lsn();
    live.psql(section("bad"));
    let to = live.lsn();
    live.psql(section("later"));
    let damaged = live.everything();

    // Double quotes group words, as in a shell.
    let flags = head.get("undo").unwrap_or(&"").split('"').enumerate();
    let flags = flags.flat_map(|(at, part)| if at % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
    let undo: Vec<&str> = ["undo", "--json", "--from-lsn", &from, "--to-lsn", &to].into_iter().chain(flags).collect();
    let code = [("refused", 3), ("partial", 4)].iter().find(|(key, _)| head.contains_key(key)).map_or(0, |exit| exit.1);
    walback.run(&undo).exits(code).json();
    walback.run(&[&undo[..], &["--dry-run"]].concat()).exits(code).json();
    assert_same(&live.everything(), &damaged);
    let ran = walback.run(&[&undo[..], &["--execute", "--yes"]].concat()).exits(code);
    ran.says(head.get("refused").or(head.get("partial")).map_or(&[], std::slice::from_ref));
    if code == 3 {
        assert_same(&live.everything(), &damaged);
    } else {
        let control = Db::create(cluster, "control", section("setup"));
        control.psql(section("before"));
        control.psql(sections.get("expected").unwrap_or(&section("later")));
        [&live, &control].iter().for_each(|db| drop(db.psql(section("probe"))));
        assert_same(&live.everything(), &control.everything());
    }
    walback.kill();
    live.wait_until("select bool_and(not active) from pg_replication_slots");
}

fn check_all(prefix: &str) {
    let cluster = server("");
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scenarios"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let name = |file: &std::path::PathBuf| file.file_name().unwrap().to_str().unwrap().to_owned();
    let mut files: Vec<_> = files.filter(|file| name(file).starts_with(prefix)).collect();
    assert!(!files.is_empty());
    files.retain(|file| {
        std::env::var("SCENARIO").ok().is_none_or(|words| words.split(',').any(|word| name(file).contains(word)))
    });
    files.sort();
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
