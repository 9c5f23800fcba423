//! Measures how far a follower with a delay of 5 s stays behind that delay while pgbench runs, with fsync on.

use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::measure::*;
use crate::support::{Db, Process, Walback};

const SECONDS: u64 = 30;

pub fn run() {
    let cluster = durable_server();
    let db = Db::create(&cluster, "live", "");
    db.pgbench_init();
    db.psql("create index on pgbench_history (mtime)");
    let (walback, copy) = (Walback::protect(&db), Db::create(&cluster, "copy", ""));
    walback.run(&["follow", "add", "f", "--target", &copy.url, "--delay", "5s", "--load"]).exits(0);
    let _traffic =
        Process(db.tool("pgbench").args(["-n", "-c4", "-T900", &db.url]).stdout(Stdio::null()).spawn().unwrap());
    copy.wait_until("select count(*) > 0 from pgbench_history");

    // `mtime` is when a transaction began, so each reading is a little too high.
    let behind =
        "select extract(epoch from clock_timestamp()::timestamp - max(mtime))::float8 - 5 from pgbench_history";
    let (mut target, mut readings, started) = (copy.connect(), Vec::new(), Instant::now());
    while started.elapsed().as_secs() < SECONDS {
        readings.push(target.query_one(behind, &[]).unwrap().get::<_, f64>(0));
        std::thread::sleep(Duration::from_millis(20));
    }
    let readings = Readings(readings);
    let rate = db.psql("select round(count(*) / extract(epoch from max(mtime) - min(mtime))) from pgbench_history");
    println!("A follower with a delay of 5 s, under {rate} pgbench transactions a second");
    readings.print("behind its delay", "s");
    assert!(readings.at(0.0) >= 0.0, "it applied a transaction early");
}
