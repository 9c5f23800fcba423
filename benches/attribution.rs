//! Measures what attribution costs pgbench on a protected database, with fsync on. Runs alternate.

#[path = "../tests/support/mod.rs"]
mod support;

use support::{Db, Ran, Walback, server};

const ROUNDS: usize = 5;

fn main() {
    let cluster = server("fsync = on");
    let db = Db::create(&cluster, "live", "");
    db.pgbench_init();
    let walback = Walback::protect(&db);
    let mut runs = [("--no-attribution", Vec::new()), ("--attribution", Vec::new())];
    for _ in 0..ROUNDS {
        for (flag, figures) in &mut runs {
            walback.run(&["init", flag]).exits(0);
            db.psql("vacuum; checkpoint");
            let said = Ran::of(db.tool("pgbench").args(["-c4", "-T10", &db.url])).exits(0).stdout;
            figures.push(said.split("tps = ").nth(1).unwrap().split(' ').next().unwrap().parse::<f64>().unwrap());
        }
    }
    assert!(walback.get("/v1/transactions?limit=1")["items"][0]["by"]["application"] == "pgbench");
    for (flag, figures) in &mut runs {
        figures.sort_by(f64::total_cmp);
        let (least, median, most) = (figures[0], figures[ROUNDS / 2], figures[ROUNDS - 1]);
        println!("pgbench with {flag:16}: median {median:.0} transactions a second, from {least:.0} to {most:.0}");
    }
    println!("Attribution costs {:.1}%", 100.0 * (1.0 - runs[1].1[ROUNDS / 2] / runs[0].1[ROUNDS / 2]));
}
