//! Runs each history in a protected and an unprotected database. A rescue that says `complete` must agree with the undo.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::generate::{History, SCHEMA, Table, is_valid};
use super::{contents, read};
use crate::rescue::{ARCHIVING, base_backup, copy_of, wal_folder};
use crate::support::{Cluster, Db, Walback, server, setting};

fn check(seed: u64, cluster: &Cluster, protected: (&Db, &Walback)) -> &'static str {
    let random = &mut StdRng::seed_from_u64(seed);
    let history = History::random(random);
    let policy = *["abort", "abort", "keep-later", "keep-row", "overwrite"].choose(random).unwrap();
    let mut flags = vec!["--json".to_owned(), "--execute".into(), "--yes".into(), format!("--on-conflict={policy}")];
    let has_deltas = random.random_bool(0.5);
    flags.extend(Table::ALL.iter().filter(|_| has_deltas).map(|table| format!("--delta={}.n", table.name())));
    flags.extend(random.random_bool(0.15).then(|| "--batch-rows=2".into()));
    let run = |walback: &Walback, words: Vec<String>| {
        walback.run(&words.iter().chain(&flags).map(String::as_str).collect::<Vec<_>>())
    };

    // Copies can tell only one stretch of damage.
    let first_kept = history.transactions.iter().position(|txn| !txn.selected).unwrap_or(history.transactions.len());
    let has_copies = history.transactions[first_kept..].iter().all(|txn| !txn.selected) && random.random_bool(0.5);
    let bare = Db::at(cluster, "live");
    [protected.0, &bare].iter().for_each(|db| _ = db.commit(&history.setup));
    let (mut undo, mut rescue) = (vec!["undo".to_owned()], vec!["rescue".to_owned()]);
    rescue.extend(match has_copies {
        true => vec![format!("--before={}", copy_of(cluster, "earlier", false))],
        false => {
            vec![format!("--backup={}", base_backup(cluster, "backup", &[])), format!("--wal={}", wal_folder(cluster))]
        }
    });
    for (at, txn) in history.transactions.iter().enumerate() {
        let [journaled, xid] = [protected.0, &bare].map(|db| format!("--xid={}", db.commit(&txn.sql)));
        undo.extend(txn.selected.then_some(journaled));
        rescue.extend((txn.selected && !has_copies && !txn.writes.is_empty()).then_some(xid));
        rescue.extend(
            (has_copies && at + 1 == first_kept).then(|| format!("--after={}", copy_of(cluster, "later", false))),
        );
    }

    let (undone, rescued) = (run(protected.1, undo), run(&Walback::new(&bare.url), rescue));
    let [wanted, got] = [protected.0, &bare].map(|db| read(&mut db.connect()));
    let told: String = history.transactions.iter().map(ToString::to_string).collect();
    let story =
        format!("seed {seed}, {flags:?}, from copies: {has_copies}\n{told}{}\n{}", undone.stderr, rescued.stderr);
    assert!(is_valid(&got), "a constraint is broken: {story}");
    match rescued.code {
        0 if undone.code == 3 && undone.json()["error"]["code"] == "not_in_batches" => "not compared",
        0 => {
            assert_eq!((undone.code, contents(&wanted)), (0, contents(&got)), "the undo disagrees: {story}");
            "equal"
        }
        3 => {
            assert_eq!(contents(&got), contents(&history.state), "a refusal changed something: {story}");
            if undone.code == 3 { "both refused" } else { "declined" }
        }
        4 if contents(&wanted) == contents(&got) => "partial, and equal",
        4 => "declined",
        _ => panic!("it failed: {story}"),
    }
}

#[test]
fn a_rescue_agrees_with_the_undo_or_declines() {
    let (first, count) = (setting("FIRST_SEED", 0), setting("HISTORIES", 12));
    let cluster = server(ARCHIVING);
    let [journaled, _] = ["journaled", "live"].map(|name| Db::create(&cluster, name, SCHEMA));
    let walback = Walback::protect(&journaled);
    let mut tally: BTreeMap<&str, u64> = BTreeMap::new();
    for seed in first..first + count {
        let ending =
            catch_unwind(AssertUnwindSafe(|| check(seed, &cluster, (&journaled, &walback)))).unwrap_or("WRONG");
        *tally.entry(ending).or_default() += 1;
        std::fs::read_dir(wal_folder(&cluster))
            .into_iter()
            .flatten()
            .for_each(|file| _ = std::fs::remove_file(file.unwrap().path()));
    }
    println!("{tally:?}");
    assert!(!tally.contains_key("WRONG"));
    assert!(count < 12 || tally["equal"] >= count / 6, "too few histories were compared: {tally:?}");
}
