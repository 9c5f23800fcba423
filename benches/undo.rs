//! Times the undo of a large UPDATE beside the same repair by hand, on a real server with fsync on.
//!
//! `ROWS=100000 cargo bench` makes it smaller.

#[path = "../tests/support/mod.rs"]
mod support;

use std::time::Instant;

use support::{Db, Walback, server};

fn seconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

fn main() {
    let rows: u64 = std::env::var("ROWS").map_or(1_000_000, |text| text.parse().expect("ROWS is a number"));
    let cluster = server("fsync = on\nshared_buffers = 512MB\nautovacuum = off");
    let db = Db::create(&cluster, "live", &support::big_table(rows));
    let old_values = cluster.dir.path().join("old_values").display().to_string();
    db.psql(&format!("\\copy (select id, b from big) to '{old_values}'"));
    let walback = Walback::protect(&db);

    // Each contender starts from a vacuumed table and a drained slot.
    let damage = || {
        let xid = db.commit("update big set b = 'gone'");
        db.psql("vacuum analyze big; checkpoint");
        assert_eq!(walback.http("POST", "/v1/sync", "").0, 200);
        xid
    };
    let check = || assert_eq!(db.psql("select count(*) from big where b = md5(id::text)"), rows.to_string());

    let xid = damage();
    let journal_bytes = walback.get("/v1/status")["journal_bytes"].as_u64().expect("status has it");
    let preview = seconds(|| drop(walback.run(&["undo", "--xid", &xid]).exits(0)));
    let execute = seconds(|| drop(walback.run(&["plan", "execute", "p1", "--yes"]).exits(0)));
    check();
    damage();
    let by_hand = seconds(|| {
        db.psql(&format!(
            "create temp table old (id int, b text);\n\\copy old from '{old_values}'\nanalyze old;
             update big set b = old.b from old where big.id = old.id and big.b = 'gone'"
        ));
    });
    check();

    println!("Undo of an UPDATE of {rows} rows, on PostgreSQL {}", db.version());
    println!("  preview                {preview:6.1} s");
    println!("  execute                {execute:6.1} s");
    println!(
        "  COPY and UPDATE alone  {by_hand:6.1} s  (preview and execute take {:.1} times that)",
        (preview + execute) / by_hand
    );
    println!("  peak memory of serve   {:6} MiB", walback.peak_mib());
    println!("  journal                {:6} bytes a change", journal_bytes / rows);
}
