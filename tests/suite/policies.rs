//! What the preview says about conflicts, and undos on top of undos.

use serde_json::{Value, json};

use crate::support::Rig;

const ITEMS: &str = "create table item (id int primary key, v text, n int); insert into item values (1, 'w', 0), (2, 'w', 0), (3, 'w', 0)";

fn xid_of(job: &Value) -> String {
    job["transactions"]["xids"][0].as_str().unwrap().to_owned()
}

#[test]
fn a_refusal_gives_the_rows_the_later_transactions_and_what_each_policy_would_do() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(ITEMS);
    let bad = db.commit("update item set v = 'y'");
    let later = db.commit("update item set v = 'z' where id = 1");
    let ran = walback.run(&["undo", "--xid", &bad]).exits(3);
    assert_eq!(
        ran.stderr,
        format!(
            "error: cannot undo transaction {bad}
detail: 1 row of public.item changed again in a damaged column, by transaction {later}
hint: see them with `walback plan show p1 --conflicts`; keep the later values with --on-conflict keep-later, or later differences with --delta TABLE.COLUMN
This gets past it, and destroys no later data:
  walback undo --xid {bad} --on-conflict keep-later\n"
        )
    );
    let plan = walback.get("/v1/plans/p1");
    let effects: Vec<_> = plan["policies"]
        .as_array()
        .unwrap()
        .iter()
        .map(|tried| json!([tried["policy"], tried["outcome"], tried["rows"]]))
        .collect();
    let expected = json!([
        ["abort", "refused", 0],
        ["keep-later", "complete", 2],
        ["keep-row", "complete", 2],
        ["overwrite", "complete", 3],
        ["cascade", "complete", 3]
    ]);
    assert_eq!(json!(effects), expected);

    let job = walback.undo(&["--xid", &bad, "--on-conflict", "keep-later"]).exits(0).json();
    let passed_over =
        &walback.run(&["job", "show", job["id"].as_str().unwrap(), "--conflicts", "--json"]).json()["items"][0];
    let told = ["old", "bad", "current", "later_xids", "settled"].map(|field| &passed_over[field]);
    assert_eq!(json!(told), json!([{"v": "w"}, {"v": "y"}, {"v": "z"}, [later], "kept_later"]));
}

#[test]
fn the_preview_names_table_locks_and_triggers_and_a_dry_run_leaves_sequences_alone() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(
        "create table step (id serial primary key, pos int unique); insert into step (pos) values (1), (2), (3);
         create function nothing() returns trigger language plpgsql as 'begin return null; end';
         create trigger watch after insert on step execute function nothing(); alter table step enable always trigger watch",
    );
    let bad = db.commit("delete from step where id = 3; update step set pos = -pos; update step set pos = 3 + pos; select setval('step_id_seq', 1)");
    walback
        .run(&["undo", "--xid", &bad, "--dry-run"])
        .exits(0)
        .says(&["public.step in EXCLUSIVE mode", "triggers and rules must not fire again"]);
    assert_eq!(db.psql("select last_value from step_id_seq"), "1");
}

#[test]
fn an_undo_is_in_the_log_can_be_undone_and_is_never_repeated() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(ITEMS);
    let bad = db.commit("update item set n = n + 77; delete from item where id = 3");
    let flags = ["--xid", &bad, "--delta", "item.n"];
    let undo = xid_of(&walback.undo(&flags).exits(0).json());
    walback.run(&["log"]).says(&["UNDO (plan p1, job j1)", &format!("undone by {undo}")]);
    walback.undo(&flags).exits(3).says(&["already undone", &undo]);
    walback
        .undo(&["--xid", &undo, "--where", "id = 1"])
        .exits(3)
        .says(&["only a part", &format!("--except xid={undo}")]);
    walback.undo(&["--xid", &undo]).exits(0);
    assert_eq!(db.rows("item"), "(1,w,77) (2,w,77)");
    walback.undo(&[&flags[..], &["--where", "id = 1"]].concat()).exits(0);
    walback.undo(&flags).exits(0).says(&["already undone"]);
    assert_eq!(db.rows("item"), "(1,w,0) (2,w,0) (3,w,0)");
}

#[test]
fn point_in_time_rollback_goes_back_over_earlier_undos() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(ITEMS);
    let early = db.commit("update item set v = 'early' where id = 3");
    let (then, since) = (db.contents(), db.psql("select now()"));
    let bad = db.commit("update item set v = 'y'; insert into item values (4, 'y', 0)");
    db.psql("update item set v = 'z', n = 1 where id in (1, 4)");
    walback.undo(&["--xid", &bad, "--on-conflict", "keep-row"]).exits(0);
    walback.undo(&["--xid", &early]).exits(0);
    db.psql("delete from item where id = 2");
    walback.undo(&["--since", &since]).exits(0);
    assert_eq!(db.contents(), then);
}

#[test]
fn work_that_was_undone_is_no_later_write() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(ITEMS);
    let first = db.commit("update item set v = 'y'");
    let second = db.commit("update item set v = 'z' where id = 1; delete from item where id = 2");
    walback.undo(&["--xid", &second]).exits(0);
    walback.undo(&["--xid", &first]).exits(0);
    assert_eq!(db.rows("item"), "(1,w,0) (2,w,0) (3,w,0)");

    // In the other order, the second undo must not bring back what the first took out.
    let (first, second) = (db.commit("update item set v = 'y'"), db.commit("update item set v = 'z'"));
    walback.undo(&["--xid", &first, "--on-conflict", "keep-later"]).exits(0);
    walback.undo(&["--xid", &second]).exits(0);
    assert_eq!(db.rows("item"), "(1,w,0) (2,w,0) (3,w,0)");
}

#[test]
fn two_undos_at_once_apply_the_work_once() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(ITEMS);
    let bad = db.commit("update item set n = n + 77");
    (0..2).for_each(|_| drop(walback.run(&["undo", "--xid", &bad, "--delta", "item.n"]).exits(0)));
    let mut holder = db.hold("select from item for update");
    let jobs = ["p1", "p2"].map(|plan| {
        walback.http("POST", &format!("/v1/plans/{plan}/execute"), "").1["id"].as_str().unwrap().to_owned()
    });
    holder.batch_execute("commit").unwrap();
    let mut codes = jobs.map(|job| walback.await_job(&job).code);
    codes.sort_unstable();
    assert_eq!((codes, db.rows("item")), ([0, 3], "(1,w,0) (2,w,0) (3,w,0)".into()));
}

#[test]
fn cascade_spares_what_except_names() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(ITEMS);
    let (bad, later) = (db.commit("update item set v = 'y'"), db.commit("update item set v = 'z'"));
    let flags = ["--xid", &bad, "--on-conflict", "cascade"];
    walback
        .undo(&[&flags[..], &["--except", &format!("xid={later}")]].concat())
        .exits(3)
        .says(&["is left out by --except"]);
    assert_eq!(walback.undo(&flags).exits(0).json()["cascaded"]["xids"], json!([later]));
    walback.undo(&["--xid", &later]).exits(3).says(&["already undone"]);
}

#[test]
fn a_trigger_that_alters_the_repair_stops_it() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(&format!(
        "{ITEMS}; create schema repack; create function repack.bump() returns trigger language plpgsql as 'begin new.n := new.n + 1; return new; end';
         create trigger bump before insert or update on item for each row execute function repack.bump();
         alter table item enable always trigger bump"
    ));
    for bad in ["update item set v = 'y' where id = 1", "delete from item where id = 2"] {
        walback.undo(&["--xid", &db.commit(bad)]).exits(3).says(&["did not take the repair as written", "bump"]);
    }
    assert_eq!(db.rows("item"), "(1,y,1) (3,w,0)");
}

#[test]
fn a_row_that_comes_back_lacks_the_work_that_was_undone_while_it_was_gone() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(ITEMS);
    let first = db.commit("update item set v = 'y', n = n + 77; insert into item values (4, 'y', 0)");
    db.psql("update item set n = n + 5 where id = 1");
    let second = db.commit("delete from item");
    walback.undo(&["--xid", &first, "--delta", "item.n"]).exits(0);
    walback.undo(&["--xid", &second]).exits(0);
    assert_eq!(db.rows("item"), "(1,w,5) (2,w,0) (3,w,0)");
}

#[test]
fn an_earlier_undo_by_difference_is_no_later_write() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(ITEMS);
    let (first, second) = (db.commit("update item set n = n + 77"), db.commit("update item set n = n + 5"));
    walback.undo(&["--xid", &first, "--delta", "item.n"]).exits(0);
    walback.undo(&["--xid", &second]).exits(0);
    assert_eq!(db.rows("item"), "(1,w,0) (2,w,0) (3,w,0)");
}

#[test]
fn a_row_that_was_passed_over_can_be_repaired_once_the_way_is_clear() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(ITEMS);
    let (bad, usurper) = (db.commit("delete from item"), db.commit("insert into item values (1, 'new', 0)"));
    walback.undo(&["--xid", &bad, "--on-conflict", "keep-later"]).exits(0).says(&["still damaged: 1 row"]);
    walback.undo(&["--xid", &usurper]).exits(0);
    assert_eq!(walback.undo(&["--xid", &bad]).exits(0).json()["rows"], 1);
    assert_eq!(db.rows("item"), "(1,w,0) (2,w,0) (3,w,0)");
}

#[test]
fn a_search_by_operation_does_not_take_back_an_earlier_repair() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(ITEMS);
    let from = db.lsn();
    db.psql("delete from item; insert into item values (9, 'bad', 0)");
    let undo = xid_of(&walback.undo(&["--from-lsn", &from, "--op", "delete"]).exits(0).json());
    walback.undo(&["--from-lsn", &from, "--op", "insert"]).exits(3).says(&["matches an earlier repair"]);
    walback.undo(&["--from-lsn", &from, "--op", "insert", "--except", &format!("xid={undo}")]).exits(0);
    assert_eq!(db.rows("item"), "(1,w,0) (2,w,0) (3,w,0)");
}
