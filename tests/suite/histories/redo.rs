//! The same histories, rolled forward without the selected work.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use super::generate::{History, SCHEMA, Table, is_valid, rows};
use super::{contents, oracle, read};
use crate::support::{Db, Rig, Walback, commit, setting};

fn redo(walback: &Walback, copy: &Db, request: &Value, stop_at: Option<&String>) -> Value {
    let mut request = request.clone();
    (request["target"], request["stop_at"]) = (json!(copy.url), json!(stop_at));
    let (status, plan) = walback.http("POST", "/v1/plans", &request.to_string());
    assert_eq!(status, 201, "{plan:#}");
    let (status, job) =
        walback.http("POST", &format!("/v1/plans/{}/execute?wait=true", plan["id"].as_str().unwrap()), "");
    assert_eq!(status, 200, "{job:#}");
    job
}

/// Which of two identical rows selected work wrote is in no journal.
fn selects_a_look_alike(history: &History) -> bool {
    let mut state = history.initial.clone();
    let mut written = std::collections::BTreeSet::new();
    history.transactions.iter().flat_map(|txn| txn.writes.iter().map(|write| (txn.selected, write))).any(
        |(selected, write)| {
            let alike: Vec<_> = rows(&state, Table::Bag).filter(|(_, values)| Some(**values) == write.before).collect();
            let found = selected
                && write.row.0 == Table::Bag
                && alike.len() > 1
                && alike.iter().any(|(row, _)| written.contains(*row));
            written.extend(selected.then_some(write.row));
            match write.after {
                Some(after) => state.insert(write.row, after),
                None => state.remove(&write.row),
            };
            found
        },
    )
}

/// The second copy sometimes gets one transaction at a time, and must come out as the first does.
fn check(seed: u64, Rig { walback, db, .. }: &Rig, [whole, stepped]: &[Db; 2]) -> &'static str {
    let (random, client) = (&mut StdRng::seed_from_u64(seed), &mut db.connect());
    let history = History::random(random);
    for copy in [whole, stepped] {
        walback.http("POST", "/v1/set-aside/discard", &json!({ "target": copy.url, "all": true }).to_string());
    }
    commit(client, &format!("truncate {}; {}", Table::ALL.map(Table::name).join(", "), history.setup));
    let (mut bad, mut told, mut stops) = (Vec::new(), String::new(), Vec::new());
    for txn in &history.transactions {
        let xid = commit(client, &txn.sql);
        told += &format!("{xid} {txn}");
        bad.extend(txn.selected.then_some(xid));
        stops.push(client.query_one("select pg_current_wal_insert_lsn()::text", &[]).unwrap().get::<_, String>(0));
    }
    let delta = random.random_bool(0.5);
    let deltas: Vec<_> =
        Table::ALL.iter().filter(|_| delta).map(|table| table.name() + ".n").chain(["none".into()]).collect();
    let request = json!({ "kind": "redo", "except": [{ "xid": bad }], "delta": deltas });
    let job = redo(walback, whole, &request, None);
    let (now, story) = (read(&mut whole.connect()), format!("seed {seed}, {request}\n{told}{}", job["redo"]));
    assert!(is_valid(&now), "a constraint is broken: {story}");
    let is_ambiguous = history.has_twins || selects_a_look_alike(&history);
    if random.random_bool(0.15) && !is_ambiguous {
        stops.iter().for_each(|stop| drop(redo(walback, stepped, &request, Some(stop))));
        assert_eq!(
            contents(&read(&mut stepped.connect())),
            contents(&now),
            "the size of a batch changed the result: {story}"
        );
    }

    let selected: Vec<bool> = history.transactions.iter().map(|txn| txn.selected).collect();
    let replay = oracle::replay(&history, &selected, "redo", delta);
    let groups = job["redo"]["set_aside"]["groups"].as_array().unwrap();
    if groups.iter().any(|group| group["kind"] != "row_missing") || is_ambiguous {
        return "set aside, or ambiguous";
    }
    assert_eq!(contents(&now), contents(&replay.state), "not as if the selection had never run: {story}");
    "equal"
}

#[test]
fn a_redo_equals_a_replay_of_the_kept_work() {
    let (first, count, rig) = (setting("FIRST_SEED", 0), setting("HISTORIES", 30), Rig::new(SCHEMA));
    let copies = ["whole", "stepped"].map(|name| rig.walback.restored(&rig.cluster, name));
    let mut tally: BTreeMap<&str, u64> = BTreeMap::new();
    for seed in first..first + count {
        *tally.entry(catch_unwind(AssertUnwindSafe(|| check(seed, &rig, &copies))).unwrap_or("WRONG")).or_default() +=
            1;
    }
    println!("{tally:?}");
    assert!(!tally.contains_key("WRONG"));
    assert!(count < 50 || tally["equal"] > count / 5, "too few histories were compared: {tally:?}");
}
