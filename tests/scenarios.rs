//! One test for each file in `tests/scenarios`. After an undo the database, and after a redo its copy, must equal one
//! where the bad work never ran. `support/scenario.rs` gives the format.
//!
//! `SCENARIO=word,word` runs only the files with one of those in their name. `AS_OWNER=1` has a plain role that
//! owns the database do the work of every scenario that needs no superuser. `SHARE=2/3` runs the second of every three files, and all
//! that need a certain version.

mod support;

use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use libtest_mimic::{Arguments, Trial};
use support::scenario::{self, Parts, Scenario};
use support::{Cluster, Db, Walback, assert_same, in_any_order, server};

const AS_OWNER: &str = "select format('alter database %I owner to app', current_database()) \\gexec\nset role app;\n";

fn check(cluster: &Cluster, head: &Parts, sections: &Parts) {
    let text = |name: &str| sections.get(name).copied().unwrap_or_default();
    let all = ["setup", "before", "bad", "later"].map(text).join("\n");
    let is_owned = std::env::var_os("AS_OWNER").is_some()
        && Db::create(cluster, "live", "").try_psql(&format!("{AS_OWNER}{all}")).is_ok();
    let section = |name: &str| format!("{}{}", if is_owned { AS_OWNER } else { "" }, text(name));

    let flags = |setting: &str| scenario::flags(head, setting);
    let is_undos = ["select", "undo", "refused", "partial"].iter().any(|key| head.contains_key(key));
    let redoes = head.get("redo").map_or(!is_undos || flags("undo") == ["no"], |flags| *flags != "no");

    let live = Db::create(cluster, "live", &section("setup"));
    let mut walback = Walback::protect(&live);
    let copy = redoes.then(|| walback.restored(cluster, "copy"));
    live.psql(&section("before"));
    let from = live.lsn();
    live.psql(&section("bad"));
    let to = live.lsn();
    live.psql(&section("later"));
    let control = std::cell::LazyCell::new(|| {
        let control = Db::create(cluster, "control", &section("setup"));
        for sql in ["before", if sections.contains_key("expected") { "expected" } else { "later" }, "probe"] {
            control.psql(&section(sql));
        }
        control.everything()
    });
    let repair = |db: &Db, mut words: Vec<&str>, preview: i32, (code, word): (i32, Option<&&str>)| {
        if let Some(doubt) = head.get("doubt") {
            walback
                .run(&words)
                .exits(if words[0] == "undo" { 3 } else { 4 })
                .says(&[doubt, "--on-conflict keep-later"]);
            words.extend(["--on-conflict", "keep-later"]);
        }
        let damaged = db.everything();
        let plan = walback.run(&words).exits(preview).json()["id"].as_str().unwrap().to_owned();
        walback.run(&["plan", "dry-run", &plan, "--json"]).exits(code).json();
        assert_same(&db.everything(), &damaged);
        let ran = walback.run(&["plan", "execute", &plan, "--json", "--yes"]).exits(code);
        ran.says(word.map_or(&[], std::slice::from_ref));
        db.psql(&section(if code == 3 { "" } else { "probe" }));
        let wanted: &[String] = if code == 3 { &damaged } else { &control };
        if words.contains(&"--columns-last") {
            assert_same(&in_any_order(&db.everything()), &in_any_order(wanted));
        } else {
            assert_same(&db.everything(), wanted);
        }
    };
    if let Some(copy) = &copy {
        let bad = format!("from-lsn={from} to-lsn={to} {}", head.get("except").unwrap_or(&""));
        let words = [vec!["redo", "--json", "--target", &copy.url, "--except", &bad], flags("redo")].concat();
        repair(copy, words, 0, (if head.contains_key("aside") { 4 } else { 0 }, head.get("aside")));
    }
    if flags("undo") != ["no"] {
        let select =
            if head.contains_key("select") { flags("select") } else { vec!["--from-lsn", &from, "--to-lsn", &to] };
        let words = [vec!["undo", "--json"], select, flags("undo")].concat();
        let code =
            [("refused", 3), ("partial", 4)].iter().find(|(key, _)| head.contains_key(key)).map_or(0, |exit| exit.1);
        repair(&live, words, code, (code, head.get("refused").or(head.get("partial"))));
    }
    walback.kill();
    live.wait_until("select bool_and(not active) from pg_replication_slots");
}

/// It is here since these tests run on every version of the server.
fn every_catalog_column_is_classified() {
    let classes = include_str!("../src/catalog/classes.txt");
    let is_listed = |catalog: &str, column: &str| {
        let mut lines = classes.lines().filter_map(|line| line.strip_prefix(catalog)?.strip_prefix(' '));
        lines.any(|line| line.split(' ').skip(1).any(|word| word == column || word == "*"))
    };
    let cluster = server("");
    let columns = Db::at(&cluster, "postgres").psql(
        "select relname || ' ' || attname from pg_class c join pg_attribute on attrelid = c.oid
         where relnamespace = 'pg_catalog'::regnamespace and relkind = 'r' and attnum > 0",
    );
    let columns: Vec<_> = columns.lines().filter_map(|line| line.split_once(' ')).collect();
    assert!(columns.len() > 500);
    let unlisted: Vec<_> = columns.iter().filter(|(catalog, column)| !is_listed(catalog, column)).collect();
    assert!(unlisted.is_empty(), "src/catalog/classes.txt lacks {unlisted:?}");
}

fn main() -> ExitCode {
    let mut scenarios = scenario::all();
    if let Ok(words) = std::env::var("SCENARIO") {
        for word in words.split(',') {
            assert!(scenarios.iter().any(|scenario| scenario.name.contains(word)), "no scenario is named {word:?}");
        }
        scenarios.retain(|scenario| words.split(',').any(|word| scenario.name.contains(word)));
    }
    if let Ok(share) = std::env::var("SHARE") {
        let (own, of) = share.split_once('/').expect("SHARE is such as 2/3");
        let mut turns = (1..=of.parse::<u32>().unwrap()).cycle().map(|turn| turn.to_string());
        scenarios.retain(|scenario| turns.next().unwrap() == own || scenario.head.contains_key("postgres"));
        assert!(!scenarios.is_empty());
    }
    let first = server("");
    let version = Db::at(&first, "postgres").version();
    // A server goes back here only from a test that has passed.
    let idle = Arc::new(Mutex::new(vec![first]));
    let trial = |scenario: Scenario| {
        let is_too_new = scenario.head.get("postgres").is_some_and(|oldest| oldest.parse::<u32>().unwrap() > version);
        let idle = idle.clone();
        let run = move || {
            let cluster = idle.lock().unwrap().pop();
            let cluster = cluster.unwrap_or_else(|| server(""));
            check(&cluster, &scenario.head, &scenario.sections);
            idle.lock().unwrap().push(cluster);
            Ok(())
        };
        Trial::test(format!("scenarios::{}", scenario.name), run).with_ignored_flag(is_too_new)
    };
    let classes = Trial::test("scenarios::every_catalog_column_is_classified", || {
        every_catalog_column_is_classified();
        Ok(())
    });
    libtest_mimic::run(&Arguments::from_args(), scenarios.into_iter().map(trial).chain([classes]).collect()).exit_code()
}
