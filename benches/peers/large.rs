//! Whether time and memory keep in step with a huge transaction, and with a huge journal.

use crate::measure::*;
use crate::support::{Db, Walback, big_table, setting};
use crate::undo;

pub fn transaction() {
    let measure = |rows: u64| {
        let cluster = durable_server();
        let db = Db::create(&cluster, "live", &big_table(rows));
        let (mut walback, sound) = (Walback::protect(&db), undo::digest(&db));
        walback.stop();
        let xid = db.commit("update big set b = 'gone'");
        db.psql("vacuum full big; vacuum analyze big; checkpoint");
        let drain = seconds(|| {
            walback.start();
            drained(&walback);
        });
        let mut plan = String::new();
        let preview = seconds(|| plan = undo::preview(&walback, &xid));
        let execution = seconds(|| undo::execute(&walback, &plan));
        assert_eq!(undo::digest(&db), sound);
        println!(
            "One UPDATE of {rows} rows: into the journal in {drain:.1} s, previewed in {preview:.1} s, undone in {execution:.1} s"
        );
        memory(&walback);
        (drain, preview + execution)
    };
    let (small, large) = (measure(rows()), measure(10 * rows()));
    at_most("ratio of the times into the journal", large.0 / small.0, 12.0);
    at_most("ratio of the times to undo", large.1 / small.1, 11.0);
}

/// Wide rows that do not compress fill the journal soonest. The segment that is open at the kill ends in pgbench's work.
pub fn restart() {
    let cluster = crate::support::server("max_wal_size = 2GB");
    let setup = "create table wide (id int primary key, n int, noise bytea); alter table wide alter noise set storage external;
                 insert into wide select id, 0, (select string_agg(sha256(int8send(id * 10000 + n)), '') from generate_series(1::int8, 2048) n)
                 from generate_series(1, 64) id";
    let db = Db::create(&cluster, "live", setup);
    db.pgbench_init();
    let (mut walback, size) = (Walback::protect(&db), setting("JOURNAL_MB", 10_000) * 1_000_000);
    while drained(&walback) < size {
        db.psql("do $$ begin for step in 1..2048 loop update wide set n = n + 1 where id = 1 + step % 64; commit; end loop; end $$");
    }
    backlog(&db);
    let (bytes, changes, mut starts) = (drained(&walback), journaled_changes(&walback), Readings::default());
    for _ in 0..rounds() {
        walback.kill();
        starts.time(|| walback.start());
        assert_eq!(journaled_changes(&walback), changes);
    }
    println!("Start after kill -9, with a journal of {:.1} GB", bytes as f64 / 1e9);
    starts.print("until it streams again", "s");
    at_most("the slowest, s", starts.at(1.0), 5.0);
    memory(&walback);
}
