//! Undos of damage to every row, beside the same repairs by hand from a file of the old values.

use crate::measure::*;
use crate::support::{Db, Walback, big_table};

struct Case {
    name: &'static str,
    bad: &'static str,
    /// The columns that the repair by hand needs, and its SQL, which finds them in the table `old`.
    columns: &'static str,
    by_hand: &'static str,
    target: f64,
}

const CASES: [Case; 3] = [
    Case {
        name: "an UPDATE of one column",
        bad: "update big set b = 'gone'",
        columns: "id, b",
        by_hand: "update big set b = old.b from old where big.id = old.id and big.b = 'gone'",
        target: 1.5,
    },
    Case {
        name: "a DELETE",
        bad: "delete from big",
        columns: "id, a, b, c, d, e",
        by_hand: "insert into big (id, a, b, c, d, e) select * from old",
        target: 1.5,
    },
    Case {
        name: "a dropped column",
        bad: "alter table big drop b",
        columns: "id, b",
        by_hand: "alter table big add b text; update big set b = old.b from old where big.id = old.id",
        target: 2.0,
    },
];

pub fn digest(db: &Db) -> String {
    db.psql("select count(*), sum(hashtext(row(id, a, b, c, d, e)::text)) from big")
}

/// Returns the plan's id.
pub fn preview(walback: &Walback, xid: &str) -> String {
    // The repair by hand puts a column last too.
    walback.run(&["undo", "--xid", xid, "--columns-last", "--json"]).exits(0).json()["id"].as_str().unwrap().to_owned()
}

pub fn execute(walback: &Walback, plan: &str) {
    walback.run(&["plan", "execute", plan, "--yes"]).exits(0);
}

/// One repair by each. A new database keeps the earlier rounds out of the history that a lost column is rebuilt from.
fn round(case: &Case, [previews, executes, own, floor]: &mut [Readings; 4]) -> u64 {
    let (cluster, Case { bad, columns, by_hand, .. }) = (durable_server(), case);
    let db = Db::create(&cluster, "live", &big_table(rows()));
    let (file, sound) = (cluster.dir.path().join("old").display().to_string(), digest(&db));
    db.psql(&format!("\\copy (select {columns} from big) to '{file}'"));
    let walback = Walback::protect(&db);
    // Each starts from the same packed table, a checkpoint and a drained slot.
    let damage = || {
        let xid = db.commit(bad);
        db.psql("vacuum full big; vacuum analyze big; checkpoint");
        drained(&walback);
        xid
    };
    let (xid, mut plan) = (damage(), String::new());
    own.time(|| {
        previews.time(|| plan = preview(&walback, &xid));
        executes.time(|| execute(&walback, &plan));
    });
    assert_eq!(digest(&db), sound);

    damage();
    let load = "set work_mem = '64MB'; set temp_buffers = '64MB'; begin; create temp table old as select";
    let columns = columns.replace(", b", ", ''::text as b");
    let script =
        format!("{load} {columns} from big limit 0;\n\\copy old from '{file}'\nanalyze old; {by_hand}; commit");
    floor.time(|| _ = db.psql(&script));
    assert_eq!(digest(&db), sound);
    walback.peak_mib()
}

pub fn run() {
    for case @ Case { name, target, .. } in CASES {
        let mut readings = <[Readings; 4]>::default();
        let peak = (0..rounds()).map(|_| round(&case, &mut readings)).max().unwrap_or_default();
        let [previews, executes, own, floor] = readings;
        println!("Undo of {name}, in {} rows", rows());
        floor.print("COPY and SQL by hand", "s");
        own.print("walback undo, then walback plan execute", "s");
        previews.print("  the preview", "s");
        executes.print("  the execution", "s");
        at_most("ratio", own.median() / floor.median(), target);
        peak_memory(peak);
    }
}
