//! Undoes random selections of random histories on a real server, and compares with an oracle.
//!
//! `HISTORIES=5000` runs more of them, and `FIRST_SEED=n HISTORIES=1` repeats one.

mod generate;
mod oracle;
mod redo;
mod rescue;
mod statements;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use generate::{History, SCHEMA, State, Table, Values, is_valid};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};

use crate::support::{Rig, Walback, commit, setting};

fn read(client: &mut postgres::Client) -> State {
    let all = Table::ALL.map(|table| format!("select {}, * from {}", table as i32, table.name())).join(" union all ");
    let rows = client.query(&all, &[]).unwrap();
    rows.iter()
        .zip(0..)
        .map(|(row, n)| ((Table::ALL[row.get::<_, i32>(0) as usize], n), [1, 2, 3, 4].map(|at| row.get(at))))
        .collect()
}

fn contents(state: &State) -> Vec<(Table, Values)> {
    let mut rows: Vec<_> = state.iter().map(|((table, _), values)| (*table, *values)).collect();
    rows.sort_unstable();
    rows
}

/// The job, or the plan if that was refused.
fn undo(walback: &Walback, xids: &[&String], options: &Value) -> Value {
    let mut request = options.clone();
    (request["kind"], request["select"]) = (json!("undo"), json!({ "xid": xids }));
    let (status, plan) = walback.http("POST", "/v1/plans", &request.to_string());
    assert_eq!(status, 201, "{plan:#}");
    if plan["outcome"] == "refused" {
        return plan;
    }
    let (status, job) =
        walback.http("POST", &format!("/v1/plans/{}/execute?wait=true", plan["id"].as_str().unwrap()), "");
    assert_eq!((status, &job["rows"]), (200, &plan["rows"]), "the run differs from its preview: {job:#}");
    job
}

/// Returns how the history ended, for the tally.
fn check(seed: u64, walback: &Walback, client: &mut postgres::Client) -> &'static str {
    let random = &mut StdRng::seed_from_u64(seed);
    let history = History::random(random);
    commit(client, &history.setup);
    let xids: Vec<String> = history.transactions.iter().map(|txn| commit(client, &txn.sql)).collect();
    assert_eq!(contents(&read(client)), contents(&history.state), "the generator is wrong about seed {seed}");

    let policy = *["abort", "abort", "keep-later", "keep-row", "overwrite", "cascade"].choose(random).unwrap();
    let delta = random.random_bool(0.5);
    let deltas: Vec<_> = Table::ALL.iter().filter(|_| delta).map(|table| table.name() + ".n").collect();
    let options = json!({ "on_conflict": policy, "delta": deltas, "batch_rows": random.random_bool(0.2).then_some(2) });
    let mut selected: Vec<bool> = history.transactions.iter().map(|txn| txn.selected).collect();
    let picked: Vec<&String> =
        xids.iter().zip(&selected).filter(|(_, selected)| **selected).map(|(xid, _)| xid).collect();
    let uses_bag = history.transactions.iter().flat_map(|txn| &txn.writes).any(|write| write.row.0 == Table::Bag);

    // Sometimes the oldest or newest selected transaction goes first, alone: the second undo must then see through the first.
    let staged = policy == "abort" && !uses_bag && !history.revives && picked.len() > 1 && random.random_bool(0.5);
    let alone = if random.random_bool(0.5) { 0 } else { picked.len() - 1 };
    let first_done = staged && undo(walback, &picked[alone..=alone], &options)["outcome"] == "complete";
    let damaged = read(client);
    let result = undo(walback, &picked, &options);
    let now = read(client);
    let told: String = xids.iter().zip(&history.transactions).map(|(xid, txn)| format!("{xid} {txn}")).collect();
    let story = format!("seed {seed}, {options}, in two undos: {first_done}\n{told}{result}");
    assert!(is_valid(&now), "a constraint is broken: {story}");

    let cascaded = result["cascaded"]["xids"].as_array().unwrap();
    selected.iter_mut().zip(&xids).for_each(|(selected, xid)| *selected |= cascaded.contains(&json!(xid)));
    let replay = oracle::replay(&history, &selected, policy, delta);
    let structural = !is_valid(&replay.state) || replay.doubtful_parent || history.has_twins;
    if result["outcome"] == "refused" {
        assert_eq!(contents(&now), contents(&damaged), "a refusal changed something: {story}");
        let reason = match policy {
            _ if result["error"]["code"] == "not_in_batches" => {
                replay.has_followed || structural || policy == "cascade"
            }
            "abort" if result["schema"]["conflicts"][0]["kind"] == "purged" => replay.lost_damage,
            "abort" => structural || replay.may_have_reinserted || !replay.rewritten.is_empty(),
            "overwrite" => structural || replay.may_have_reinserted,
            "cascade" => structural,
            _ => false,
        };
        assert!(reason, "refused for no reason: {story}");
        return "refused";
    }

    // Where the kept work alone is no valid database, the policy decides; the oracle has nothing to compare with.
    // It also cannot tell which of several identical rows a cascade or a twin stood for.
    let decided = structural && policy != "abort" && policy != "cascade" || uses_bag && !cascaded.is_empty();
    if !decided {
        assert_eq!(contents(&now), contents(&replay.state), "not as if the selection had never run: {story}");
        // Of two undos, the first may rightly find a rewritten row deleted, and the second has no part in the rewrite.
        assert!(policy != "abort" || first_done || replay.rewritten.is_empty(), "a conflict went unnoticed: {story}");
    }
    if random.random_bool(0.3) {
        let own: Vec<String> = serde_json::from_value(result["transactions"]["xids"].clone()).unwrap();
        let back = undo(walback, &own.iter().collect::<Vec<_>>(), &json!({}));
        assert_eq!(contents(&read(client)), contents(&damaged), "the undo of the undo is not exact: {back}\n{story}");
    }
    match (decided, first_done) {
        (true, _) => "settled by the policy",
        (_, true) => "equal after two undos",
        _ => "equal",
    }
}

#[test]
fn an_undo_equals_a_replay_of_the_kept_work() {
    let (first, count) = (setting("FIRST_SEED", 0), setting("HISTORIES", 80));
    let Rig { walback, db, cluster: _cluster } = Rig::new(SCHEMA);
    let mut client = db.connect();
    let mut tally: BTreeMap<&str, u64> = BTreeMap::new();
    for seed in first..first + count {
        let ending = catch_unwind(AssertUnwindSafe(|| check(seed, &walback, &mut client))).unwrap_or("WRONG");
        *tally.entry(ending).or_default() += 1;
    }
    println!("{tally:?}");
    assert!(!tally.contains_key("WRONG"));
    assert!(count < 50 || tally["equal"] > count / 3, "too few histories were compared: {tally:?}");
}
