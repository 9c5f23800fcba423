//! Undos while the application keeps writing to the very same rows.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::support::{Db, Ran, Rig, Walback, server, wait_for};

fn undo_under_pgbench(flags: &[&str]) {
    let cluster = server("");
    let db = Db::create(&cluster, "live", "");
    db.pgbench_init();
    let walback = Walback::protect(&db);
    let repaired = AtomicBool::new(false);
    let (ran, reports) = std::thread::scope(|scope| {
        // pgbench reports only when it ends by itself, so short runs follow one another.
        let traffic = scope.spawn(|| {
            let runs = std::iter::repeat_with(|| Ran::of(db.tool("pgbench").args(["-n", "-c4", "-T5", &db.url])));
            runs.scan(false, |over, run| (!std::mem::replace(over, repaired.load(Relaxed))).then_some(run))
                .collect::<Vec<_>>()
        });
        db.wait_until("select count(*) > 100 from pgbench_history");
        let bad = db.commit("update pgbench_accounts set abalance = abalance + 77");
        let written: u64 = db.psql("select count(*) from pgbench_history").parse().unwrap();
        db.wait_until(&format!("select count(*) > {written} + 500 from pgbench_history"));
        let ran = walback.undo(&[&["--xid", &bad, "--delta", "pgbench_accounts.abalance"], flags].concat());
        repaired.store(true, Relaxed);
        (ran, traffic.join().unwrap())
    });
    assert_eq!(ran.exits(0).json()["rows"], 100_000);
    for report in reports {
        let report = report.exits(0);
        assert!(
            report.stderr.is_empty()
                && report.stdout.lines().all(|line| !line.contains("failed") || line.contains(": 0 ")),
            "{}{}",
            report.stdout,
            report.stderr
        );
    }
    let unbalanced = "select count(*) from pgbench_accounts left join (select aid, sum(delta) from pgbench_history group by aid) h using (aid)
                      where abalance <> coalesce(sum, 0)";
    assert_eq!(db.psql(unbalanced), "0");
    assert_eq!(
        db.psql("select (select sum(abalance) from pgbench_accounts) = (select sum(bbalance) from pgbench_branches)"),
        "t"
    );
}

#[test]
fn a_bad_increment_is_taken_out_under_pgbench() {
    undo_under_pgbench(&[]);
}

#[test]
fn and_in_batches() {
    undo_under_pgbench(&["--batch-rows", "5000"]);
}

/// Six clients each add 1 to two of `accounts` rows at a time, in order, so they never deadlock among themselves.
fn undo_under_hot_writers(key: &str, accounts: i32) {
    let Rig { walback, db, cluster: _cluster } = Rig::new(&format!(
        "create table account (id int {key}, n int); insert into account select generate_series(1, {accounts}), 0"
    ));
    let bad = db.commit("update account set n = n + 77");
    let (open, commits) = (AtomicBool::new(true), AtomicU64::new(0));
    let ran = std::thread::scope(|scope| {
        for seed in 0..6 {
            let (db, open, commits) = (&db, &open, &commits);
            scope.spawn(move || {
                let (mut client, mut random) = (db.connect(), StdRng::seed_from_u64(seed));
                while open.load(Relaxed) {
                    let mut ids = [0; 2].map(|_| random.random_range(1..=accounts));
                    ids.sort_unstable_by(|a, b| b.cmp(a));
                    client
                        .batch_execute(
                            &ids.map(|id| {
                                format!("update account set n = n + 1 where id = {id}; select pg_sleep(0.002);")
                            })
                            .concat(),
                        )
                        .unwrap();
                    commits.fetch_add(1, Relaxed);
                }
            });
        }
        wait_for("traffic", || (commits.load(Relaxed) > 100).then_some(()));
        let ran = walback.undo(&["--xid", &bad, "--delta", "account.n"]);
        open.store(false, Relaxed);
        ran
    });
    ran.exits(0);
    assert_eq!(db.psql("select sum(n) from account"), (2 * commits.into_inner()).to_string());
}

#[test]
fn a_row_that_is_never_free() {
    undo_under_hot_writers("primary key", 1);
}

#[test]
fn transactions_that_each_hold_several_damaged_rows() {
    undo_under_hot_writers("primary key", 50);
}

#[test]
fn a_busy_table_without_a_key() {
    undo_under_hot_writers("", 20);
}
