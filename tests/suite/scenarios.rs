//! Runs `tests/scenarios/*.sql`. After an undo the database, and after a redo its copy, must equal one where the bad
//! work never ran.
//!
//! A file has the sections `setup`, `bad`, `later`, and perhaps `before` (run once the database is protected),
//! `expected` (what the control runs instead of `later`) and `probe` (run on all afterwards). Its head may give:
//!
//! | | |
//! |---|---|
//! | `-- undo: FLAGS`, `-- redo: FLAGS` | `no` leaves that repair out. So do flags for the undo alone. |
//! | `-- refused: WORD` | The undo must exit 3, name WORD and change nothing. |
//! | `-- partial: WORD`, `-- aside: WORD` | The undo, or the redo, must exit 4 and name WORD. |
//!
//! `SCENARIO=word` runs only the files with that in their name.

use std::{collections::HashMap, fs, path::Path};

use crate::support::{Cluster, Db, Walback, assert_same, server};

type Parts<'a> = HashMap<&'a str, &'a str>;

fn check(cluster: &Cluster, head: &Parts, sections: &Parts) {
    let section = |name: &str| sections.get(name).copied().unwrap_or_default();

    // Double quotes group words, as in a shell.
    let flags = |repair: &str| -> Vec<&str> {
        let parts = head.get(repair).unwrap_or(&"").split('"').enumerate();
        parts.flat_map(|(at, part)| if at % 2 == 1 { vec![part] } else { part.split_whitespace().collect() }).collect()
    };
    let is_undos = ["undo", "refused", "partial"].iter().any(|key| head.contains_key(key));
    let redoes = head.get("redo").map_or(!is_undos || flags("undo") == ["no"], |flags| *flags != "no");

    let live = Db::create(cluster, "live", section("setup"));
    let mut walback = Walback::protect(&live);
    let copy = redoes.then(|| walback.restored(cluster, "copy"));
    live.psql(section("before"));
    let from = live.lsn();
    live.psql(section("bad"));
    let to = live.lsn();
    live.psql(section("later"));
    let control = std::cell::LazyCell::new(|| {
        let control = Db::create(cluster, "control", section("setup"));
        for sql in [section("before"), sections.get("expected").unwrap_or(&section("later")), section("probe")] {
            control.psql(sql);
        }
        control.everything()
    });
    let repair = |db: &Db, words: Vec<&str>, preview: i32, (code, word): (i32, Option<&&str>)| {
        let damaged = db.everything();
        let plan = walback.run(&words).exits(preview).json()["id"].as_str().unwrap().to_owned();
        walback.run(&["plan", "dry-run", &plan, "--json"]).exits(code).json();
        assert_same(&db.everything(), &damaged);
        let ran = walback.run(&["plan", "execute", &plan, "--json", "--yes"]).exits(code);
        ran.says(word.map_or(&[], std::slice::from_ref));
        db.psql(if code == 3 { "" } else { section("probe") });
        assert_same(&db.everything(), if code == 3 { &damaged } else { &control });
    };
    if let Some(copy) = &copy {
        let bad = format!("from-lsn={from} to-lsn={to}");
        let words = [vec!["redo", "--json", "--target", &copy.url, "--except", &bad], flags("redo")].concat();
        repair(copy, words, 0, (if head.contains_key("aside") { 4 } else { 0 }, head.get("aside")));
    }
    if flags("undo") != ["no"] {
        let words = [vec!["undo", "--json", "--from-lsn", &from, "--to-lsn", &to], flags("undo")].concat();
        let code =
            [("refused", 3), ("partial", 4)].iter().find(|(key, _)| head.contains_key(key)).map_or(0, |exit| exit.1);
        repair(&live, words, code, (code, head.get("refused").or(head.get("partial"))));
    }
    walback.kill();
    live.wait_until("select bool_and(not active) from pg_replication_slots");
}

/// Gives `check` the head and the sections of each file whose name is `wanted`.
pub fn check_all(wanted: impl Fn(&str) -> bool, check: fn(&Cluster, &Parts, &Parts)) {
    let cluster = server("");
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scenarios"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let name = |file: &std::path::PathBuf| file.file_name().unwrap().to_str().unwrap().to_owned();
    let mut files: Vec<_> = files.filter(|file| wanted(&name(file))).collect();
    assert!(!files.is_empty());
    files.retain(|file| {
        std::env::var("SCENARIO").ok().is_none_or(|words| words.split(',').any(|word| name(file).contains(word)))
    });
    files.sort();
    let fails = |file: &&std::path::PathBuf| {
        println!("scenario {}", file.display());
        let text = format!("\n{}", fs::read_to_string(file).unwrap());
        let mut parts = text.split("\n--: ");
        let head =
            parts.next().unwrap().lines().filter_map(|line| line.strip_prefix("-- ")?.split_once(": ")).collect();
        let sections = parts.map(|part| part.split_once('\n').unwrap_or((part, ""))).collect();
        std::panic::catch_unwind(|| check(&cluster, &head, &sections)).is_err()
    };
    assert_eq!(files.iter().filter(fails).collect::<Vec<_>>(), Vec::<&Path>::new());
}

#[test]
fn rows() {
    check_all(|name| name.starts_with("rows_"), check);
}

#[test]
fn values() {
    check_all(|name| name.starts_with("values_"), check);
}

#[test]
fn conflicts() {
    check_all(|name| name.starts_with("conflict_"), check);
}

/// In two halves, as they are many.
#[test]
fn ddl_early() {
    check_all(|name| name.starts_with("ddl_") && name < "ddl_m", check);
}

#[test]
fn ddl_late() {
    check_all(|name| name.starts_with("ddl_") && name >= "ddl_m", check);
}

#[test]
fn redos() {
    check_all(|name| name.starts_with("redo_"), check);
}
