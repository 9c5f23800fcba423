//! Times undos beside the same repairs by hand, and a DROP COLUMN beside an unprotected one, with fsync on.
//!
//! `ROWS=100000 cargo bench` makes it smaller.

#[path = "../tests/support/mod.rs"]
mod support;

use std::time::Instant;

use support::{Db, Walback, server};

const DROPS: usize = 9;

fn seconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// The median and the worst time of a DROP COLUMN, in milliseconds. Each is the first command of a new connection.
fn drop_times(db: &Db) -> (f64, f64) {
    let time = |_| {
        db.psql("alter table big add spare int");
        let mut client = db.connect();
        1000.0 * seconds(|| client.batch_execute("alter table big drop spare").unwrap())
    };
    let mut times: Vec<f64> = (0..DROPS).map(time).collect();
    times.sort_by(f64::total_cmp);
    (times[DROPS / 2], times[DROPS - 1])
}

fn main() {
    let rows = support::setting("ROWS", 1_000_000);
    let cluster = server("fsync = on\nshared_buffers = 512MB\nautovacuum = off");
    let db = Db::create(&cluster, "live", &support::big_table(rows));
    let old_values = cluster.dir.path().join("old_values").display().to_string();
    db.psql(&format!("\\copy (select id, b from big) to '{old_values}'\ncheckpoint"));
    println!("{rows} rows, on PostgreSQL {}", db.version());
    let unprotected = drop_times(&db);
    let walback = Walback::protect(&db);
    for (name, (median, worst)) in [("unprotected", unprotected), ("protected", drop_times(&db))] {
        println!("DROP COLUMN, {name}: median {median:.1} ms, worst of {DROPS} {worst:.1} ms");
    }

    let check = || assert_eq!(db.psql("select count(*) from big where b = md5(id::text)"), rows.to_string());
    let journal_bytes = || {
        assert_eq!(walback.http("POST", "/v1/sync", "").0, 200);
        walback.get("/v1/status")["journal_bytes"].as_u64().expect("status has it")
    };
    let cases = [
        (
            "a dropped column, with a tenth of the rows updated later",
            "alter table big drop b",
            "alter table big add b text",
        ),
        ("an UPDATE of every row", "update big set b = 'gone'", ""),
    ];
    for (name, bad, prepare) in cases {
        // Each contender starts from a vacuumed table and a drained slot.
        let damage = || {
            let (bytes, xid) = (journal_bytes(), db.commit(bad));
            let later = if prepare.is_empty() { 0 } else { rows / 10 };
            db.psql(&format!("update big set a = -a where id <= {later}; vacuum analyze big; checkpoint"));
            (xid, (journal_bytes() - bytes) / if later == 0 { rows } else { later })
        };
        let ((xid, bytes), mut plan) = (damage(), String::new());
        let preview = seconds(|| {
            plan = walback.run(&["undo", "--xid", &xid, "--json"]).exits(0).json()["id"].as_str().unwrap().to_owned();
        });
        let execute = seconds(|| drop(walback.run(&["plan", "execute", &plan, "--yes"]).exits(0)));
        check();
        damage();
        let by_hand = seconds(|| {
            db.psql(&format!(
                "create temp table old (id int, b text);\n\\copy old from '{old_values}'\nanalyze old; {prepare};
                 update big set b = old.b from old where big.id = old.id and coalesce(big.b, 'gone') = 'gone'"
            ));
        });
        check();
        let ratio = (preview + execute) / by_hand;
        println!("Undo of {name}");
        println!("  preview                {preview:6.1} s");
        println!("  execute                {execute:6.1} s");
        println!("  COPY and SQL by hand   {by_hand:6.1} s  (preview and execute take {ratio:.1} times that)");
        println!("  peak memory of serve   {:6} MiB, so far", walback.peak_mib());
        println!("  journal                {bytes:6} bytes a change");
    }
}
