//! Times `log`, `report`, the timeline, `history` and `export` on a large journal of small transactions.
//!
//! `CHANGES=1000000 cargo bench -- finding` makes it smaller.

use crate::measure::*;
use crate::support::{Db, Walback, server};

const RUNS: usize = 5;

/// pgbench's own transaction, without the round trips.
const TRAFFIC: &str = "create procedure traffic(transactions int) language plpgsql as $$
  declare account int; teller int; amount int;
  begin for n in 1..transactions loop
    account := 1 + random() * 99999; teller := 1 + n % 10; amount := 1 + random() * 5000;
    update pgbench_accounts set abalance = abalance + amount where aid = account;
    update pgbench_tellers set tbalance = (tbalance + amount) % 1000000 where tid = teller;
    update pgbench_branches set bbalance = (bbalance + amount) % 1000000 where bid = 1;
    insert into pgbench_history values (teller, 1, account, amount, now());
    commit;
  end loop; end $$";

pub fn run() {
    let cluster = server("synchronous_commit = off\nmax_wal_size = 1GB");
    let db = Db::create(&cluster, "live", TRAFFIC);
    db.pgbench_init();
    let walback = Walback::protect(&db);
    let pgbench = || {
        assert!(db.tool("pgbench").args(["-Mprepared", "-c2", "-t25000", &db.url]).output().unwrap().status.success())
    };
    pgbench();
    let backfill = db.commit("update pgbench_accounts set filler = null where aid <= 20000");
    let drop = db.commit("alter table pgbench_tellers drop filler");
    pgbench();
    let check = || {
        let report = walback.get("/v1/report");
        let first = [0, 1].map(|at| report["suspects"][at]["xid"].as_str().unwrap().to_owned());
        assert!(first.contains(&backfill) && first.contains(&drop), "{report:#}");
        println!("The report puts the backfill and the DROP COLUMN first, of {} changes", report["changes"]);
        report["changes"].as_u64().unwrap()
    };
    let rest = crate::support::setting("CHANGES", 10_000_000).saturating_sub(check()).div_ceil(8);
    db.psql(&format!("call traffic({rest})"));
    let middle = db.psql("select now()");
    db.psql(&format!("call traffic({rest})"));
    let changes = check();

    let time = |name: &str, runs: usize, work: &dyn Fn()| {
        Readings((0..runs).map(|_| seconds(work)).collect()).print(name, "s");
    };
    let commands: [&[&str]; 7] = [
        &["log"],
        &["log", "--column", "pgbench_accounts.filler"],
        &["log", "--op", "ddl"],
        &["report"],
        &["report", "--since", &middle, "--table", "pgbench_accounts"],
        &["history", "pgbench_accounts", "77"],
        &["history", "pgbench_branches", "1"],
    ];
    for words in commands {
        time(&words.join(" ").replace(&middle, "TIME"), RUNS, &|| _ = walback.run(words).exits(0));
    }
    time("GET /v1/timeline", RUNS, &|| _ = walback.get("/v1/timeline"));
    time("export, to CSV files", 1, &|| {
        let out = tempfile::tempdir().unwrap();
        let summary = walback.run(&["export", "--json", "--out", out.path().to_str().unwrap()]).exits(0).json();
        let lines: u64 = summary["files"].as_array().unwrap().iter().map(|file| file["lines"].as_u64().unwrap()).sum();
        assert_eq!(lines, changes + 2, "each run of pgbench begins with a TRUNCATE");
    });
    let bytes = walback.get("/v1/status")["journal_bytes"].as_u64().unwrap();
    println!("  journal {} bytes a change; peak memory of serve {} MiB", bytes / changes, walback.peak_mib());
}
