//! An export of ten tables' changes to CSV files, beside COPY TO of as many rows.

use crate::measure::*;
use crate::support::{Db, Walback, big_table};

const TABLES: u64 = 10;

pub fn run() {
    let (cluster, each) = (durable_server(), rows() / TABLES);
    let all =
        |sql: &dyn Fn(String) -> String| (0..TABLES).map(|n| sql(format!("big{n}"))).collect::<Vec<_>>().join("\n");
    let db = Db::create(&cluster, "live", &all(&|table| big_table(each).replace("big", &table) + ";"));
    let walback = Walback::protect(&db);
    // Transactions of 1,000 rows, the tables in turn.
    for first in (0..each).step_by(1000) {
        db.psql(&all(&|table| format!("update {table} set a = -a where id > {first} and id <= {first} + 1000;")));
    }
    db.psql("vacuum full; vacuum analyze; checkpoint");
    drained(&walback);

    let (mut peer, mut own) = (Readings::default(), Readings::default());
    for _ in 0..rounds() {
        let dir = tempfile::tempdir().unwrap();
        let out = dir.path().display();
        // An export is on disk when it ends.
        peer.time(|| {
            _ = db.psql(
                &(all(&|table| format!("\\copy {table} to '{out}/{table}.csv' (format csv, header)"))
                    + &format!("\n\\! sync {out}/*.csv")),
            )
        });
        own.time(|| _ = walback.run(&["export", "--out", &format!("{out}/changes")]).exits(0));
        let load = |table| {
            format!("\\i public.{table}.sql\n\\copy {table}_changes from public.{table}.csv (format csv, header)")
        };
        let check = |table| format!("select count(*) from {table}_changes c join {table} t using (id, a, b, c, d, e);");
        let target = Db::create(
            &cluster,
            "loaded",
            &all(&|table| big_table(each).replace("big", &table).replace("select n, n,", "select n, -n,") + ";"),
        );
        let counts = target.psql(&format!("\\cd {out}/changes\n{}\n{}", all(&load), all(&check)));
        assert_eq!(counts, all(&|_| each.to_string()));
    }
    println!("Export of {} changes of {TABLES} tables", each * TABLES);
    peer.print("COPY TO of as many rows", "s");
    own.print("walback export", "s");
    at_most("ratio", own.median() / peer.median(), 1.5);
    memory(&walback);
}
