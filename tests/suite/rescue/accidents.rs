//! The files in `tests/scenarios`, rescued from each kind of evidence. `complete` must mean what it means for an undo.
//!
//! `RESCUE_EVERY=1` runs them all, and `SCENARIO=word,word` those with one of the words in their name.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{base_backup, copy_of, unprotected_server, wal_folder};
use crate::support::scenario::{self, Scenario};
use crate::support::{Cluster, Db, Walback, assert_same, in_any_order, setting};

#[derive(Clone, Copy, PartialEq)]
enum Evidence {
    Backup,
    Copies,
    Dumps,
}

/// Returns how it ended, for the tally.
fn check(cluster: &Cluster, scenario: &Scenario, evidence: Evidence) -> &'static str {
    let section = |name: &str| scenario.sections.get(name).copied().unwrap_or_default();
    let live = Db::create(cluster, "live", section("setup"));
    live.psql(section("before"));
    let copy = |name: &str| copy_of(cluster, name, evidence == Evidence::Dumps);
    let (first, from) =
        (if evidence == Evidence::Backup { base_backup(cluster, "backup", &[]) } else { copy("earlier") }, live.lsn());
    live.psql(section("bad"));
    let (second, to) = (if evidence == Evidence::Backup { wal_folder(cluster) } else { copy("later") }, live.lsn());
    live.psql(section("later"));
    let mut words = match evidence {
        Evidence::Backup => vec!["rescue", "--backup", &first, "--wal", &second, "--from-lsn", &from, "--to-lsn", &to],
        _ => vec!["rescue", "--before", &first, "--after", &second],
    };
    words.extend(scenario::flags(&scenario.head, "undo"));
    words.extend(["--json", "--execute", "--yes"]);
    if scenario.head.contains_key("doubt") {
        words.extend(["--on-conflict", "keep-later"]);
    }
    let damaged = live.everything();
    let ran = Walback::new(&live.url).run(&words);
    let said = format!("{}{}", ran.json()["error"], ran.json()["missing"]);
    if ran.code == 3 {
        assert_same(&live.everything(), &damaged);
        if !scenario.head.contains_key("refused") {
            println!("{} is refused: {said:.400}", scenario.name);
        }
        return if scenario.head.contains_key("refused") { "exact" } else { "declined" };
    }
    assert!([0, 4].contains(&ran.code), "{}", ran.stderr);
    assert!(ran.code == 4 || !scenario.head.contains_key("partial"), "an undo would not call it complete");
    let control = Db::create(cluster, "control", section("setup"));
    let kept = if scenario.sections.contains_key("expected") { "expected" } else { "later" };
    let is_comparable = ["before", kept, "probe"].iter().all(|name| control.try_psql(section(name)).is_ok());
    let is_usable = live.try_psql(section("probe")).is_ok();
    let ordered =
        |db: &Db| if words.contains(&"--columns-last") { in_any_order(&db.everything()) } else { db.everything() };
    if ran.code == 0 {
        assert!(is_comparable && is_usable, "the later work or the probe fails");
        assert_same(&ordered(&live), &ordered(&control));
    } else if !is_comparable || !is_usable || ordered(&live) != ordered(&control) {
        println!("{} is partial and differs: {said:.400}", scenario.name);
        return "declined";
    }
    "exact"
}

fn check_all(evidence: Evidence, every: u64) {
    let cluster = unprotected_server();
    let version = Db::at(&cluster, "postgres").version();
    let mut scenarios = scenario::all();
    scenarios.retain(|Scenario { head, sections, .. }| {
        let fits = head.get("postgres").is_none_or(|oldest| oldest.parse::<u32>().unwrap() <= version);
        let needs_journal = head.contains_key("select") || sections.values().any(|sql| sql.contains("walback"));
        fits && !needs_journal && head.get("undo") != Some(&"no") && head.get("rescue") != Some(&"no")
    });
    let chosen: Vec<&Scenario> = match std::env::var("SCENARIO") {
        Ok(words) => scenarios.iter().filter(|own| words.split(',').any(|word| own.name.contains(word))).collect(),
        Err(_) => scenarios.iter().step_by(setting("RESCUE_EVERY", every) as usize).collect(),
    };
    let mut tally: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for scenario in &chosen {
        let ending = catch_unwind(AssertUnwindSafe(|| check(&cluster, scenario, evidence)));
        tally
            .entry(ending.unwrap_or_else(|_| (println!("{} is WRONG", scenario.name), "WRONG").1))
            .or_default()
            .push(scenario.name);
    }
    println!("{:?}", tally.iter().map(|(ending, names)| (ending, names.len())).collect::<Vec<_>>());
    assert_eq!(tally.get("WRONG"), None);
    assert!(2 * tally["exact"].len() > chosen.len(), "too many were declined: {tally:?}");
}

#[test]
fn from_a_backup() {
    check_all(Evidence::Backup, 23);
}

#[test]
fn from_copies_of_the_files() {
    check_all(Evidence::Copies, 19);
}

#[test]
fn from_dumps() {
    check_all(Evidence::Dumps, 29);
}
