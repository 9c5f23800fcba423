//! Races between an undo, the application and a crash, scripted step by step.

use serde_json::json;

use crate::support::{Db, Rig};

const TABLES: &str = "
    create table team (id int primary key, name text, n int not null default 0);
    create table seat (id int primary key, team int references team on delete cascade);
    insert into team values (1, 'w'), (2, 'w');";

/// Holds an undo that has written `team` just short of its commit, for as long as the returned connection lives.
/// Only pg_repack's triggers fire for an undo, so the gate passes for one.
fn hold_commits(db: &Db) -> postgres::Client {
    db.psql(
        "create schema repack; create function repack.gate() returns trigger language plpgsql as $$
         begin
           while current_setting('application_name') = 'walback' and not pg_try_advisory_xact_lock_shared(1) loop
             perform pg_sleep(0.01);
           end loop;
           return null;
         end $$;
         create constraint trigger gate after insert or update or delete on team initially deferred
           for each row execute function repack.gate();
         alter table team enable always trigger gate",
    );
    db.hold("select pg_advisory_xact_lock(1)")
}

const AT_THE_GATE: &str =
    "select true from pg_stat_activity where application_name = 'walback' and wait_event = 'PgSleep'";
const SOMEONE_WAITS: &str =
    "select count(*) > 0 from pg_stat_activity where application_name <> 'walback' and wait_event_type = 'Lock'";

#[test]
fn a_write_between_preview_and_execute_is_judged() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(TABLES);
    let bad = db.commit("update team set name = 'y'");
    walback.run(&["undo", "--xid", &bad]).exits(0);
    walback.run(&["undo", "--xid", &bad, "--on-conflict", "keep-later"]).exits(0);
    db.psql("update team set name = 'z' where id = 1; update team set name = 'y' where id = 1; update team set n = 5 where id = 2");
    walback.run(&["plan", "execute", "p1", "--yes"]).exits(3).says(&["changed again"]);
    walback.run(&["plan", "execute", "p2", "--yes"]).exits(0);
    assert_eq!(db.rows("team"), "(1,y,0) (2,w,5)");
}

/// Commits `write` only once the undo is waiting for its rows.
fn write_during_execute(bad: &str, flags: &[&str], write: &str, code: i32) -> Rig {
    let rig = Rig::new(TABLES);
    let bad = rig.db.commit(bad);
    let mut writer = rig.db.hold(write);
    let job = rig.walback.start_undo(&[&["--xid", &bad], flags].concat());
    rig.walback.await_job_state(&job, |job| job["progress"]["phase"] == "waiting for locks");
    writer.batch_execute("commit").unwrap();
    rig.walback.await_job(&job).exits(code);
    rig
}

#[test]
fn a_write_during_execute_is_judged() {
    let (bad, there_and_back) = (
        "update team set name = 'y', n = 77",
        "update team set name = 'z' where id = 1; update team set name = 'y' where id = 1",
    );
    assert_eq!(write_during_execute(bad, &[], there_and_back, 3).db.rows("team"), "(1,y,77) (2,y,77)");
    assert_eq!(
        write_during_execute(bad, &["--on-conflict", "keep-later"], there_and_back, 0).db.rows("team"),
        "(1,y,0) (2,w,0)"
    );
    let moves = "update team set n = n + 1, id = 7 where id = 1; delete from team where id = 2";
    assert_eq!(write_during_execute(bad, &["--delta", "team.n"], moves, 0).db.rows("team"), "(7,w,1)");
    let spreads = "update team set n = n + 1 where id = 1; insert into seat values (1, 1)";
    assert_eq!(write_during_execute(bad, &["--on-conflict", "cascade"], spreads, 0).db.rows("seat"), "");
}

#[test]
fn a_key_or_a_parent_taken_during_execute_is_a_conflict() {
    assert_eq!(
        write_during_execute("delete from team", &[], "insert into team values (1, 'new')", 3).db.rows("team"),
        "(1,new,0)"
    );
    let rig = Rig::new(&format!("{TABLES} insert into seat values (1, 1)"));
    let bad = rig.db.commit("delete from seat");
    let mut writer = rig.db.hold("delete from team where id = 1");
    let job = rig.walback.start_undo(&["--xid", &bad]);
    rig.walback.await_job_state(&job, |job| job["progress"]["phase"] == "waiting for locks");
    writer.batch_execute("commit").unwrap();
    rig.walback.await_job(&job).exits(3).says(&["parent_gone"]);
}

#[test]
fn a_child_inserted_before_its_parent_is_locked_stops_the_undo() {
    let rig = write_during_execute("insert into team values (3, 'bad')", &[], "insert into seat values (1, 3)", 3);
    assert_eq!(rig.db.psql("select name from team join seat on seat.team = team.id"), "bad");
}

#[test]
fn a_child_inserted_while_its_parent_is_being_removed_is_rejected() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(TABLES);
    let bad = db.commit("insert into team values (3, 'bad')");
    let gate = hold_commits(&db);
    let job = walback.start_undo(&["--xid", &bad]);
    db.wait_until(AT_THE_GATE);
    std::thread::scope(|scope| {
        let child = scope.spawn(|| db.try_psql("insert into seat values (1, 3)"));
        db.wait_until(SOMEONE_WAITS);
        drop(gate);
        assert!(child.join().unwrap().unwrap_err().contains("seat_team_fkey"));
    });
    walback.await_job(&job).exits(0);
    assert_eq!((db.rows("team"), db.rows("seat")), ("(1,w,0) (2,w,0)".into(), "".into()));
}

#[test]
fn the_undo_and_not_the_application_gives_way_in_a_deadlock() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(TABLES);
    let bad = db.commit("update team set name = 'y'");
    let mut writer = db.hold("update team set n = 1 where id = 2");
    let job = walback.start_undo(&["--xid", &bad]);
    // The second statement comes as soon as the undo has row 1, or has had it and let go.
    db.wait_until("select xmax <> '0' from team where id = 1");
    writer.batch_execute("update team set n = 1 where id = 1; commit").unwrap();
    walback.await_job(&job).exits(0);
    assert_eq!(db.rows("team"), "(1,w,1) (2,w,1)");
}

#[test]
fn a_schema_change_during_execute_is_judged() {
    let rig = Rig::new(TABLES);
    let bad = rig.db.commit("update team set n = 77");
    let mut writer = rig.db.hold("select from team for update");
    let job = rig.walback.start_undo(&["--xid", &bad]);
    rig.walback.await_job_state(&job, |job| job["progress"]["phase"] == "waiting for locks");
    rig.db.wait_until(
        "select count(*) > 0 from pg_stat_activity where application_name = 'walback' and wait_event = 'transactionid'",
    );
    writer.batch_execute("alter table team add check (n > 0); commit").unwrap();
    rig.walback.await_job(&job).exits(3).says(&["team_n_check"]);
}

#[test]
fn cancelling_an_undo_changes_nothing() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(TABLES);
    let bad = db.commit("update team set name = 'y'");
    let _writer = db.hold("select from team where id = 1 for update");
    let job = walback.start_undo(&["--xid", &bad]);
    walback.await_job_state(&job, |job| job["progress"]["phase"] == "waiting for locks");
    walback.run(&["job", "cancel", &job]).exits(0);
    assert_eq!(walback.await_job(&job).exits(1).json()["state"], "cancelled");
    assert_eq!(db.rows("team"), "(1,y,0) (2,y,0)");
}

#[test]
fn killed_just_before_its_commit_the_undo_is_not_applied_and_says_so() {
    let mut rig = Rig::new(TABLES);
    let bad = rig.db.commit("update team set n = n + 77");
    let gate = hold_commits(&rig.db);
    let job = rig.walback.start_undo(&["--xid", &bad, "--delta", "team.n"]);
    rig.db.wait_until(AT_THE_GATE);
    rig.walback.kill();
    rig.db.wait_until(&format!("not exists ({AT_THE_GATE})"));
    drop(gate);
    rig.walback.start();
    let told = rig.walback.await_job(&job).exits(1).json();
    assert_eq!((&told["committed"], &told["error"]["code"]), (&json!(false), &json!("interrupted")));
    assert_eq!(rig.db.rows("team"), "(1,w,77) (2,w,77)");
    rig.walback.run(&["plan", "execute", "p1", "--yes"]).exits(0);
    assert_eq!(rig.db.rows("team"), "(1,w,0) (2,w,0)");
}

/// A standby that does not exist keeps the undo from hearing of its own commit until `interrupt` has run.
fn interrupted_just_after_its_commit(interrupt: impl FnOnce(&mut Rig)) {
    let mut rig = Rig::new(TABLES);
    let bad = rig.db.commit("update team set n = n + 77");
    let gate = hold_commits(&rig.db);
    let job = rig.walback.start_undo(&["--xid", &bad, "--delta", "team.n"]);
    rig.db.wait_until(AT_THE_GATE);
    rig.db.psql("alter system set synchronous_standby_names = 'nobody'; select pg_reload_conf()");
    rig.db.wait_until("current_setting('synchronous_standby_names') = 'nobody'");
    // The checkpointer is the one that puts the setting into force.
    rig.db.psql("checkpoint");
    drop(gate);
    rig.db.wait_until("select true from pg_stat_activity where wait_event = 'SyncRep'");
    interrupt(&mut rig);
    rig.db.psql("alter system reset all; select pg_reload_conf()");
    let told = rig.walback.await_job(&job).exits(0).json();
    assert_eq!(
        (&told["committed"], &told["rows"], &told["transactions"]["count"]),
        (&json!(true), &json!(2), &json!(1))
    );
    assert_eq!(rig.walback.run(&["plan", "execute", "p1", "--yes", "--json"]).exits(0).json()["id"], job);
    assert_eq!(rig.db.rows("team"), "(1,w,0) (2,w,0)");
}

#[test]
fn killed_just_after_its_commit_the_undo_is_applied_once_and_says_so() {
    interrupted_just_after_its_commit(|rig| {
        rig.walback.kill();
        rig.walback.start();
    });
}

#[test]
fn a_connection_lost_at_the_commit_is_settled_from_the_journal() {
    interrupted_just_after_its_commit(|rig| {
        drop(rig.db.psql("select pg_terminate_backend(pid) from pg_stat_activity where wait_event = 'SyncRep'"))
    });
}

#[test]
fn an_undo_that_cannot_learn_its_outcome_says_why_and_can_be_cancelled() {
    let mut rig = Rig::new(TABLES);
    let bad = rig.db.commit("update team set n = 77");
    let gate = hold_commits(&rig.db);
    let job = rig.walback.start_undo(&["--xid", &bad]);
    rig.db.wait_until(AT_THE_GATE);
    rig.walback.kill();
    rig.db.wait_until(&format!("not exists ({AT_THE_GATE})"));
    drop(gate);
    let admin = Db::at(&rig.cluster, "postgres");
    admin.psql("alter database live allow_connections false");
    rig.walback.launch();
    let shows_why = |job: &serde_json::Value| job["progress"]["phase"].to_string().contains("not currently accepting");
    rig.walback.await_job_state(&job, shows_why);
    rig.walback.run(&["job", "cancel", &job]).exits(0);
    let told = rig.walback.await_job(&job).exits(1).json();
    assert_eq!((&told["state"], &told["error"]["code"]), (&json!("cancelled"), &json!("outcome_unknown")));

    admin.psql("alter database live allow_connections true");
    rig.walback.await_ready();
    rig.walback.run(&["plan", "execute", "p1", "--yes"]).exits(0);
    assert_eq!(rig.db.rows("team"), "(1,w,0) (2,w,0)");
}
