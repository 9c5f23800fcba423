//! Undos of damage to every row, beside the same repairs by hand from a file of the old values.

use crate::measure::*;
use crate::support::{Db, Walback, big_table};

struct Case {
    name: &'static str,
    bad: &'static str,
    /// The columns that the repair by hand needs, and its SQL, which finds them in the table `old`.
    columns: &'static str,
    by_hand: &'static str,
    flags: &'static [&'static str],
    target: f64,
}

const CASES: [Case; 4] = [
    Case {
        name: "an UPDATE of one column",
        bad: "update big set b = 'gone'",
        columns: "id, b",
        by_hand: "update big set b = old.b from old where big.id = old.id and big.b = 'gone'",
        flags: &[],
        target: 1.2,
    },
    Case {
        name: "a DELETE",
        bad: "delete from big",
        columns: "id, a, b, c, d, e",
        by_hand: "insert into big (id, a, b, c, d, e) select * from old",
        flags: &[],
        target: 1.2,
    },
    Case {
        name: "a dropped column, which comes last",
        bad: "alter table big drop b",
        columns: "id, b",
        by_hand: "alter table big add b text; update big set b = old.b from old where big.id = old.id",
        flags: &["--columns-last"],
        target: 1.3,
    },
    Case {
        name: "a dropped column, which gets its place back",
        bad: "alter table big drop b",
        columns: "id, b",
        by_hand: "create table new as select id, a, b, c, d, e from big left join old using (id);
                  drop table big; alter table new rename to big; alter table big add primary key (id); analyze big",
        flags: &[],
        target: 1.3,
    },
];

pub fn digest(db: &Db) -> String {
    db.psql("select count(*), sum(hashtext(row(id, a, b, c, d, e)::text)) from big")
}

/// Returns the plan's id.
pub fn preview(walback: &Walback, xid: &str) -> String {
    preview_with(walback, xid, &[])
}

fn preview_with(walback: &Walback, xid: &str, flags: &[&str]) -> String {
    let plan = walback.run(&[&["undo", "--xid", xid, "--json"], flags].concat()).exits(0).json();
    plan["id"].as_str().unwrap().to_owned()
}

pub fn execute(walback: &Walback, plan: &str) {
    walback.run(&["plan", "execute", plan, "--yes"]).exits(0);
}

/// One repair by each. A new database keeps the earlier rounds out of the history that a lost column is rebuilt from.
fn round(case: &Case, [previews, executes, own, floor, estimates]: &mut [Readings; 5]) -> u64 {
    let (cluster, Case { bad, columns, by_hand, flags, .. }) = (durable_server(), case);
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
        previews.time(|| plan = preview_with(&walback, &xid, flags));
        executes.time(|| execute(&walback, &plan));
    });
    assert_eq!(digest(&db), sound);
    let wait = &walback.get(&format!("/v1/plans/{plan}"))["writer_wait"]["milliseconds"];
    estimates.0.push(wait.as_f64().unwrap_or_default() / 1000.0);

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
        let mut readings = <[Readings; 5]>::default();
        let peak = (0..rounds()).map(|_| round(&case, &mut readings)).max().unwrap_or_default();
        let [previews, executes, own, floor, estimates] = readings;
        println!("Undo of {name}, in {} rows", rows());
        floor.print("COPY and SQL by hand", "s");
        own.print("walback undo, then walback plan execute", "s");
        previews.print("  the preview", "s");
        executes.print("  the execution", "s");
        estimates.print("  the wait of writers, as the preview estimates it", "s");
        at_most("ratio", own.median() / floor.median(), target);
        peak_memory(peak);
    }
}

/// The column is rebuilt from the table's copy, and from the changes since.
pub fn after_changes() {
    let measure = |passes: u64| {
        let cluster = durable_server();
        let db = Db::create(&cluster, "live", &big_table(rows()));
        let walback = Walback::protect(&db);
        (0..passes).for_each(|_| _ = db.psql("update big set b = md5(b)"));
        let (sound, xid) = (digest(&db), db.commit("alter table big drop b"));
        db.psql("vacuum full big; vacuum analyze big; checkpoint");
        drained(&walback);
        let (mut previews, mut plan) = (Readings::default(), String::new());
        (0..rounds()).for_each(|_| previews.time(|| plan = preview_with(&walback, &xid, &["--columns-last"])));
        execute(&walback, &plan);
        assert_eq!(digest(&db), sound);
        previews.print(&format!("preview of a dropped column after {} changes", passes * rows()), "s");
        memory(&walback);
        previews.median()
    };
    let (none, many) = (measure(0), measure(2));
    at_most("ratio", many / none, 1.5);
}

pub fn two_at_once() {
    let cluster = durable_server();
    let db =
        Db::create(&cluster, "live", &format!("{}; create table twin (like big including all)", big_table(rows())));
    db.psql("insert into twin table big");
    let (walback, sound) = (Walback::protect(&db), digest(&db));
    let xids = ["big", "twin"].map(|table| db.commit(&format!("update {table} set b = 'gone'")));
    drained(&walback);
    std::thread::scope(|scope| {
        for xid in &xids {
            scope.spawn(|| execute(&walback, &preview(&walback, xid)));
        }
    });
    assert_eq!((digest(&db), db.psql("select count(*) from (table big except table twin) rest")), (sound, "0".into()));
    println!("Two undos of {} rows each, previewed at once and then executed", rows());
    memory(&walback);
}
