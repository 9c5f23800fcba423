//! The report, the timeline, row histories and `show`.

use serde_json::{Value, json};

use crate::support::{Db, Rig, Walback, server};

fn sum(values: &Value) -> u64 {
    values.as_array().unwrap().iter().map(|rows| rows.as_u64().unwrap()).sum()
}

#[test]
fn a_backfill_and_a_dropped_column_come_first_and_figures_agree_with_the_rows() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", "");
    db.pgbench_init();
    let mut walback = Walback::protect(&db);
    // Seeded, since a deposit of 0 to a damaged row would be a conflict.
    let flags = ["-c2", "-t1500", "--random-seed=1", &db.url];
    let traffic = || assert!(db.tool("pgbench").args(flags).output().unwrap().status.success());
    traffic();
    let backfill = db.commit("update pgbench_accounts set filler = 'oops' where aid <= 3000");
    let middle = db.psql("select to_json(now()) #>> '{}'").replace('+', "%2B");
    db.psql("create index on pgbench_history (aid); insert into pgbench_history (aid) select generate_series(1, 5000)");
    let drop = db.commit("alter table pgbench_tellers drop filler");
    traffic();

    let report = walback.run(&["report", "--json"]).exits(0).json();
    let suspects = report["suspects"].as_array().unwrap();
    let mut first: Vec<_> = suspects[..2]
        .iter()
        .map(|suspect| (suspect["kind"].as_str().unwrap(), suspect["xid"].as_str().unwrap()))
        .collect();
    first.sort_unstable();
    assert_eq!(first, [("one_value", &*backfill), ("schema_change", &*drop)]);
    walback.run(&["report"]).exits(0).says(&[
        "DROP COLUMN took the values of public.pgbench_tellers.filler",
        "in 3000 rows of public.pgbench_accounts, where a transaction usually writes about 1",
        &format!("walback undo --xid {backfill}"),
        "TRUNCATE took the rows of public.pgbench_history",
        "init --attribution",
    ]);

    // The figures are kept with the segments, so a restart must not change them.
    walback.kill();
    walback.start();
    let selections = [
        String::new(),
        format!("since={middle}"),
        format!("until={middle}&op=insert"),
        "table=pgbench_accounts&column=filler".into(),
        "table=pgbench_accounts&column=filler&column=abalance".into(),
        format!("except=xid%3D{backfill}&except=table%3Dpgbench_history"),
        "table=pgbench_accounts&where=aid%3C%3D2000".into(),
    ];
    for selection in selections {
        let changes = walback.all(&format!("/v1/changes?limit=1000&{selection}"));
        let (report, timeline) = (
            walback.get(&format!("/v1/report?{selection}")),
            walback.get(&format!("/v1/timeline?buckets=7&{selection}")),
        );
        assert!(!changes.is_empty());
        assert_eq!(report["changes"], changes.len(), "{selection}");
        assert_eq!(report["ended"]["xid"], changes[changes.len() - 1]["xid"], "{selection}");
        let millis =
            |time: &Value| time.as_str().unwrap().parse::<chrono::DateTime<chrono::Utc>>().unwrap().timestamp_millis();
        let mut buckets = vec![0; timeline["buckets"].as_u64().unwrap() as usize];
        for change in changes.iter().filter(|change| change["op"] == "update") {
            buckets[((millis(&change["time"]) - millis(&timeline["since"]))
                / timeline["bucket_milliseconds"].as_i64().unwrap()) as usize] += 1;
        }
        let series = timeline["tables"].as_array().unwrap();
        let updates = |at: usize| series.iter().map(|table| table["updates"][at].as_u64().unwrap()).sum::<u64>();
        assert_eq!((0..buckets.len()).map(updates).collect::<Vec<_>>(), buckets, "{selection}");
        assert_eq!(
            series.iter().map(|table| sum(&table["inserts"]) + sum(&table["updates"])).sum::<u64>(),
            changes.len() as u64
        );
    }
    assert!(
        walback.get("/v1/timeline")["marks"].as_array().unwrap().iter().any(|mark| mark["kind"] == "schema_change")
    );

    let command: Vec<_> = suspects.iter().find(|suspect| suspect["xid"] == backfill).unwrap()["undo"]
        .as_str()
        .unwrap()
        .split(' ')
        .collect();
    walback.undo(&command[2..]).exits(0);
    let after = walback.get("/v1/report?limit=100")["suspects"].as_array().unwrap().clone();
    assert_eq!((&after[0]["xid"], &after[after.len() - 1]["xid"]), (&json!(drop), &json!(backfill)));
}

#[test]
fn the_batches_of_a_backfill_are_one_suspect_also_across_partitions() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(
        "create table customer (id int primary key, email text) partition by hash (id);
         create table c0 partition of customer for values with (modulus 2, remainder 0);
         create table c1 partition of customer for values with (modulus 2, remainder 1);
         insert into customer select n, n || '@example.com' from generate_series(0, 999) n",
    );
    let before = db.contents();
    let xids: Vec<_> =
        (0..5).map(|batch| db.commit(&format!("update customer set email = null where id / 200 = {batch}"))).collect();
    let report = walback.get("/v1/report?column=email");
    assert_eq!(report["tables"][0]["columns"], json!([{"column": "email", "rows": 1000}]));
    assert_eq!(report["suspects"][0]["reason"], "set email to NULL in 1000 rows of public.customer; in 5 transactions");
    assert_eq!(report["suspects"][0]["select"], json!({"xid": xids}));
    walback.undo(&["--xid", &xids.join(",")]).exits(0);
    assert_eq!(db.contents(), before);
    walback.run(&["report", "--op", "delete"]).exits(0).says(&["Nothing in the journal matches"]);
    walback.run(&["report", "--table", "custmer"]).exits(2).says(&["did you mean customer?"]);
}

#[test]
fn a_row_is_followed_through_keys_renames_and_commands() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(
        "create table t (id int primary key, a text, b text); insert into t values (1, 'x', 'b'), (2, 'other', 'b');
         create table pair (u uuid, name text, n int, primary key (u, name)); create table loose (n int, note text)",
    );
    db.psql(
        "update t set a = 'y' where id = 1; update t set id = 5 where id = 1; update t set id = 1 where id = 2;
         alter table t rename id to code; alter table t drop b; update t set code = -6, a = 'z' where code = 5; delete from t where code = -6;
         insert into pair values ('a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 'it''s, a=b', 1);
         insert into loose values (1, 'a'), (2, 'b'); update loose set note = 'c' where n = 1; truncate loose",
    );
    let life = |words: &[&str]| -> Vec<String> {
        let history = walback.run(&[&["history", "--json", "--reverse"], words].concat()).exits(0).json();
        let line = |event: &Value| {
            format!("{} {}", event["op"].as_str().unwrap(), event["after"]["a"].as_str().unwrap_or("-"))
        };
        history["items"].as_array().unwrap().iter().map(line).collect()
    };
    for key in ["5", "-6", "code=005", "a=z"] {
        assert_eq!(life(&["t", key]), ["update y", "update y", "ddl -", "update z", "delete -"], "{key}");
    }
    assert_eq!(life(&["t", "2"]), ["update other", "ddl -"]);
    assert_eq!(life(&["t", "1"]).len(), 6);
    assert_eq!(walback.all("/v1/history?table=t&key=5&limit=2").len(), 5);
    let uuid = "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11";
    assert_eq!(life(&["pair", uuid, "it's, a=b"]), ["insert -"]);
    assert_eq!(life(&["pair", &format!("({uuid}, 'it''s, a=b')")]), ["insert -"]);
    assert_eq!(life(&["pair", &format!("name='it''s, a=b' u={uuid}")]), ["insert -"]);
    assert_eq!(life(&["loose", "n=1"]), ["insert -", "update -", "truncate -"]);
    walback.run(&["history", "t", "5"]).exits(0).says(&["code: 5 -> -6", "a: 'y' -> 'z'", "dropped the column b"]);
    walback.run(&["history", "pair", uuid, "nobody"]).exits(0).says(&["no change to public.pair"]);
    walback.run(&["history", "pair", uuid]).exits(2).says(&["its key is (u, name)"]);
    walback.run(&["history", "loose", "1"]).exits(2).says(&["it has no key"]);
    walback.run(&["history", "t", "five"]).exits(2).says(&["is not a value of code"]);
}

#[test]
fn show_cuts_long_values_where_they_differ() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(
        "create table t (id int primary key, a text, b text); insert into t values (1, repeat('x', 200) || 'old', '')",
    );
    let xid = db.commit("update t set a = replace(a, 'old', 'new'), b = null");
    walback
        .run(&["show", &xid])
        .exits(0)
        .says(&["a: …'xxxxxxxxxxxxxxxold' -> …'xxxxxxxxxxxxxxxnew'\n", "b: '' -> NULL"]);
    walback.run(&["show", &xid, "--full"]).exits(0).says(&[&format!("'{}new'", "x".repeat(200))]);
}

#[test]
fn a_history_keeps_to_its_own_row() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(
        "create table d (id int primary key deferrable, a text); create extension citext;
         create table person (email citext, score numeric, primary key (email, score));
         create table p (id int primary key) partition by range (id);
         create table p1 partition of p for values from (0) to (10); create table p2 partition of p default",
    );
    db.psql(
        "insert into d values (1, 'a'), (2, 'b'); update d set id = id + 1; update d set id = 5 - id; update d set a = upper(a);
         insert into person values ('Ada@X', 1.50); insert into p values (1); truncate p2; alter table p detach partition p2",
    );
    let values = |path: &str| {
        walback.all(path).iter().map(|event| event["after"]["a"].as_str().unwrap_or("-").to_owned()).collect::<String>()
    };
    assert_eq!(values("/v1/history?table=d&key=1&order=oldest"), "aaaA");
    walback.run(&["history", "person", "ada@x", "1.5"]).exits(0).says(&["1 change"]);
    walback.run(&["history", "p", "1"]).exits(0).says(&["public.p id=1: 1 change", "were a part of it: public.p2"]);
    walback.run(&["export", "--table", "p", "--as-of", "now"]).exits(0).says(&["id\n1\n"]);
    walback.run(&["export", "--table", "p"]).exits(0).says(&["walback_before,id\n"]);
    walback.run(&["export", "--after-lsn", "FF/0"]).exits(3).says(&["does not reach"]);

    walback.run(&["init", "--exclude-table", "d"]).exits(0);
    walback.run(&["init", "--include-table", "d"]).exits(0);
    walback.run(&["history", "d", "1"]).exits(0).says(&["not protected throughout"]);
}

#[test]
fn a_report_counts_a_row_once_and_partly_undone_work_as_suspect() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(
        "create table item (id int primary key, n int); insert into item select g, g from generate_series(1, 20) g;
         create table hit (page text); insert into hit values ('a'), ('a'), ('b')",
    );
    let bad = db.commit(
        "update item set n = 0; update item set id = -id where id < 6; update item set n = 1 where id < 0;
         update hit set page = 'c' where page = 'a'; delete from hit",
    );
    let report = || walback.run(&["report", "--xid", &bad, "--json"]).exits(0).json();
    assert_eq!(json!([report()["rows"], report()["changes"]]), json!([23, 35]));
    assert_eq!(report()["tables"][0]["columns"], json!([{"column": "n", "rows": 20}, {"column": "id", "rows": 5}]));
    walback.undo(&["--xid", &bad, "--table", "hit"]).exits(0);
    assert_eq!(report()["suspects"][0]["undone_by"], json!([]));
    walback.undo(&["--xid", &bad]).exits(0);
    assert_ne!(report()["suspects"][0]["undone_by"], json!([]));
}
