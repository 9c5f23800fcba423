//! A redo of pgbench's work beside a native subscription, each into its own copy on a second server.

use crate::measure::*;
use crate::support::{Db, Walback};

fn digest(db: &Db) -> String {
    let one = |table| format!("select count(*), sum(hashtext(t::text)) from pgbench_{table} t;");
    db.psql(&["accounts", "branches", "tellers", "history"].map(one).concat())
}

pub fn run() {
    let (cluster, second) = (durable_server(), durable_server());
    let db = Db::create(&cluster, "live", "");
    db.pgbench_init();
    let walback = Walback::protect(&db);
    db.psql("create publication native for all tables");
    let copies =
        |name: &str| -> Vec<Db> { (0..rounds()).map(|n| walback.restored(&second, &format!("{name}{n}"))).collect() };
    let (subscribers, targets) = (copies("subscriber"), copies("target"));
    for (n, subscriber) in subscribers.iter().enumerate() {
        let options = "copy_data = false, enabled = false";
        subscriber
            .psql(&format!("create subscription s{n} connection '{}' publication native with ({options})", db.url));
    }
    backlog(&db);
    let (end, wanted) = (db.commit("insert into pgbench_history values (0)"), digest(&db));
    drained(&walback);

    let (mut peer, mut own) = (Readings::default(), Readings::default());
    for (n, (subscriber, target)) in subscribers.iter().zip(&targets).enumerate() {
        subscriber.psql(&format!("create index on pgbench_history (tid) where tid = 0; vacuum analyze; checkpoint; alter subscription s{n} enable"));
        // The launcher may take seconds to start the worker, which is not counted.
        subscriber.wait_until("select count(pid) > 0 from pg_stat_subscription");
        peer.time(|| subscriber.wait_until("select exists (select from pgbench_history where tid = 0)"));
        subscriber.psql(&format!("drop subscription s{n}"));
        target.psql("create index on pgbench_history (tid) where tid = 0; vacuum analyze; checkpoint");
        own.time(|| _ = walback.redo(target, &[]).exits(0));
        assert_eq!([digest(subscriber), digest(target)], [&*wanted; 2], "up to transaction {end}");
    }
    println!("Redo of {TRANSACTIONS} pgbench transactions");
    peer.print("a native subscription", "s");
    own.print("walback redo --execute, with its preview", "s");
    at_most("ratio", own.median() / peer.median(), 0.25);
    memory(&walback);
}
