//! Measures what attribution costs pgbench on a protected database, with fsync on. Runs alternate.

use crate::measure::*;
use crate::support::{Db, Walback};

pub fn run() {
    let cluster = durable_server();
    let db = Db::create(&cluster, "live", "");
    db.pgbench_init();
    let walback = Walback::protect(&db);
    let mut runs = [("--no-attribution", Readings::default()), ("--attribution", Readings::default())];
    for _ in 0..3 * rounds() {
        for (flag, figures) in &mut runs {
            walback.run(&["init", flag]).exits(0);
            db.psql("vacuum; checkpoint");
            figures.0.push(pgbench(&db, &["-c4", "-T3"]));
        }
    }
    assert!(walback.get("/v1/transactions?limit=1")["items"][0]["by"]["application"] == "pgbench");
    println!("pgbench with 4 clients, at scale 1");
    runs.iter().for_each(|(flag, figures)| figures.print(flag, "a second"));
    println!("  Attribution costs {:.1}%", 100.0 * (1.0 - runs[1].1.median() / runs[0].1.median()));
}
