//! A large plan's run goes on from its preview, whatever happens in between.

use crate::support::{Ran, Rig, big_table};

const ROWS: u64 = 12_000;
const WAITING: &str = "select pid from pg_stat_activity where application_name like 'walback%' and query ~ 'pg_my_temp_schema|discard temp'";

/// Previews the undo of `bad`, and returns the plan once its connection is seen to wait.
fn previewed(rig: &Rig, bad: &str, flags: &[&str]) -> String {
    let plan = rig.walback.run(&[&["undo", "--json", "--xid", &rig.db.commit(bad)], flags].concat()).exits(0).json();
    assert_ne!(rig.db.psql(WAITING), "");
    plan["id"].as_str().unwrap().to_owned()
}

fn execute(rig: &Rig, plan: &str) -> Ran {
    rig.walback.run(&["plan", "execute", plan, "--yes", "--json"])
}

fn damaged(rig: &Rig) -> String {
    rig.db.psql("select count(*) from big where b is distinct from md5(id::text)")
}

#[test]
fn writes_after_the_preview_are_kept_or_conflict() {
    let rig = Rig::new(&big_table(ROWS));
    let plan = previewed(&rig, "update big set b = 'gone'", &[]);
    rig.db.psql("update big set a = -1 where id = 1; update big set id = 0 where id = 2; delete from big where id = 3; vacuum full big");
    assert_eq!(execute(&rig, &plan).exits(0).json()["rows"], ROWS - 1);
    assert_eq!((damaged(&rig), rig.db.psql("select a from big where id = 1")), ("1".into(), "-1".into()));
    assert_eq!(rig.db.psql("update big set id = 2 where id = 0 returning b = md5('2')"), "t");

    let plan = previewed(&rig, "update big set b = 'gone'", &[]);
    rig.db.psql("update big set b = 'z' where id = 5; update big set b = 'gone' where id = 5");
    execute(&rig, &plan).exits(3).says(&["changed again"]);
    assert_eq!(damaged(&rig), (ROWS - 1).to_string());
}

#[test]
fn a_schema_change_an_undo_or_a_lost_connection_has_it_judged_again() {
    let rig = Rig::new(&big_table(ROWS));
    for between in
        ["alter table big rename a to renamed", &format!("select pg_terminate_backend(pid) from ({WAITING}) w")]
    {
        let plan = previewed(&rig, "update big set b = 'gone'", &[]);
        rig.db.psql(between);
        assert_eq!((&execute(&rig, &plan).exits(0).json()["rows"], damaged(&rig)), (&ROWS.into(), "0".into()));
    }
    let plan = previewed(&rig, "delete from big", &[]);
    rig.db.psql(&rig.walback.run(&["plan", "show", &plan, "--sql"]).exits(0).stdout);
    execute(&rig, &plan).exits(3).says(&["already undone"]);
    assert_eq!(rig.db.psql("select count(*) from big"), ROWS.to_string());
}

#[test]
fn a_key_or_a_row_that_came_after_the_preview_is_judged_by_the_policy() {
    let rig = Rig::new(&(big_table(ROWS) + "; alter table big alter b set not null"));
    let plan = previewed(&rig, "delete from big", &["--on-conflict", "keep-later"]);
    rig.db.psql("insert into big (id, b) values (7, 'later')");
    let job = execute(&rig, &plan).json();
    assert_eq!(
        (&job["rows"], &job["conflicts"]["kept_later"], damaged(&rig)),
        (&(ROWS - 1).into(), &1.into(), "1".into())
    );

    let plan = previewed(&rig, "alter table big drop b", &[]);
    rig.db.psql("insert into big values (-1)");
    execute(&rig, &plan).exits(3).says(&["--fill"]);
}

#[test]
fn a_waiting_plan_does_not_hold_on_to_the_applications_types() {
    let rig = Rig::new(&format!(
        "create type mood as enum ('a', 'b'); {}; alter table big add m mood default 'a'",
        big_table(ROWS)
    ));
    let plan = previewed(&rig, "update big set m = 'b'", &[]);
    rig.db.psql("begin; alter table big drop m; drop type mood; rollback");
    assert_eq!(execute(&rig, &plan).exits(0).json()["rows"], ROWS);
    assert_eq!(rig.db.psql("select count(*) from big where m = 'a'"), ROWS.to_string());
}

#[test]
fn a_check_that_a_write_after_the_preview_would_break_is_a_conflict() {
    let rig = Rig::new(&(big_table(ROWS) + "; alter table big add check (b = 'gone' or a > 0)"));
    let plan = previewed(&rig, "update big set b = 'gone'", &["--on-conflict", "keep-later"]);
    rig.db.psql("update big set a = 0 where id = 5");
    let job = execute(&rig, &plan).json();
    assert_eq!(
        (&job["rows"], &job["conflicts"]["kept_later"], damaged(&rig)),
        (&(ROWS - 1).into(), &1.into(), "1".into())
    );

    let plan = previewed(&rig, "update big set b = 'gone'", &[]);
    rig.db.psql("update big set a = 0 where id = 6");
    assert_eq!(execute(&rig, &plan).exits(3).json()["conflicts"]["groups"][0]["kind"], "check_fails");
}
