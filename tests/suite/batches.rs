//! `--batch-rows`.

use serde_json::json;

use crate::support::Rig;

const COUNTERS: &str =
    "create table t (id int primary key, n int); insert into t select g, 0 from generate_series(1, 1000) g";

#[test]
fn every_batch_leaves_the_constraints_whole() {
    // The trigger checks, at each commit, the foreign keys that PostgreSQL does not enforce for an undo.
    let Rig { walback, db, cluster: _cluster } = Rig::new(
        "create table team (id int primary key, lead int, pos int unique);
         create table seat (id int primary key, team int references team on delete cascade on update cascade);
         alter table team add foreign key (lead) references seat;
         insert into team select g, null, g from generate_series(1, 30) g;
         insert into seat select g, g % 30 + 1 from generate_series(1, 90) g;
         update team set lead = id - 1 where id between 2 and 6;",
    );
    let before = db.contents();
    let bad = db.commit(
        "delete from team where id <= 10; update team set id = id + 100 where id <= 15;
         update team set pos = -pos where id between 20 and 24; update team set pos = -pos % 5 + 20 where pos < 0;
         insert into team values (50, null, 1); insert into seat values (500, 50), (501, 50); update seat set team = 50 where id = 28",
    );
    // Only pg_repack's triggers fire for an undo.
    db.psql(
        "create schema repack; create function repack.audit() returns trigger language plpgsql as $$
         begin
           assert not exists (select from seat where team not in (select id from team));
           assert not exists (select from team where lead not in (select id from seat));
           return null;
         end $$;
         create constraint trigger audit after insert or update or delete on team initially deferred for each row execute function repack.audit();
         create constraint trigger audit after insert or update or delete on seat initially deferred for each row execute function repack.audit();
         alter table team enable always trigger audit; alter table seat enable always trigger audit",
    );
    let damaged = db.contents();
    let rehearsed = walback.run(&["undo", "--xid", &bad, "--batch-rows", "3", "--dry-run", "--json"]).exits(0).json();
    assert_eq!(db.contents(), damaged);
    let job = walback.undo(&["--xid", &bad, "--batch-rows", "3"]).exits(0).json();
    assert!(job["transactions"]["count"].as_u64().unwrap() > 10, "{job:#}");
    assert_eq!(job["tables"], rehearsed["tables"]);
    db.psql("drop schema repack cascade");
    assert_eq!(db.contents(), before);
}

fn start_slowly(rig: &Rig, bad: &str, flags: &[&str]) -> String {
    let job =
        rig.walback.start_undo(&[&["--xid", bad, "--batch-rows", "50", "--rows-per-second", "200"], flags].concat());
    rig.walback.await_job_state(&job, |job| {
        job["progress"]["rows_done"].as_u64() >= Some(100) && job["progress"]["rows_total"] == 1000
    });
    job
}

#[test]
fn after_crashes_it_resumes_without_applying_a_batch_twice() {
    let mut rig = Rig::new(COUNTERS);
    let bad = rig.db.commit("update t set n = n + 77");
    let job = start_slowly(&rig, &bad, &["--delta", "t.n"]);
    rig.walback.kill();
    rig.db.psql("update t set n = n + 1");
    rig.walback.start();
    rig.walback.await_job_state(&job, |job| job["progress"]["rows_done"].as_u64() >= Some(400));
    rig.cluster.stop(nix::sys::signal::Signal::SIGQUIT);
    rig.cluster.start().unwrap();
    let done = rig.walback.await_job(&job).exits(0).json();
    assert_eq!((&done["rows"], &done["transactions"]["count"]), (&json!(1000), &json!(20)));
    assert_eq!(rig.db.psql("select min(n), max(n) from t"), "1|1");
}

#[test]
fn a_cancelled_job_is_partial_and_the_same_undo_does_only_the_rest() {
    let rig = Rig::new(COUNTERS);
    let bad = rig.db.commit("update t set n = n + 77");
    let job = start_slowly(&rig, &bad, &["--delta", "t.n"]);
    rig.walback.run(&["job", "cancel", &job]).exits(0);
    let stopped = rig.walback.await_job(&job).exits(4).says(&["stay repaired"]).json();
    let done = stopped["rows"].as_u64().unwrap();
    assert_eq!(rig.db.psql("select count(*) from t where n = 0"), done.to_string());
    assert_eq!(rig.walback.undo(&["--xid", &bad, "--delta", "t.n"]).exits(0).json()["rows"], 1000 - done);
    assert_eq!(rig.db.psql("select min(n), max(n) from t"), "0|0");
}

#[test]
fn a_write_between_batches_is_judged() {
    for (policy, code, first_row) in [("abort", 4, "5"), ("keep-later", 0, "5"), ("cascade", 0, "0")] {
        let rig = Rig::new(COUNTERS);
        let bad = rig.db.commit("update t set n = 77");
        // Rows go in reverse, so the first is still damaged, and cannot be repaired while this is open.
        let mut writer = rig.db.hold("update t set n = 5 where id = 1");
        let job = start_slowly(&rig, &bad, &["--on-conflict", policy]);
        writer.batch_execute("commit; update t set n = 6 where id = 1000").unwrap();
        rig.walback.await_job(&job).exits(code);
        assert_eq!(
            rig.db.psql("select n from t where id in (1, 1000) order by id"),
            format!("{first_row}\n6"),
            "{policy}"
        );
    }
}

#[test]
fn a_preview_offers_batches_where_writers_would_wait_long() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(
        "create table t (id int primary key, a int, b int); insert into t select n, n, n from generate_series(1, 20000) n;
         select format('create index on t (b) where id = %s', n) from generate_series(1, 50) n \\gexec",
    );
    let wait = |xid: &str| walback.run(&["undo", "--xid", xid, "--json"]).exits(0).json()["writer_wait"].clone();
    assert_eq!(wait(&db.commit("delete from t where id = 1")), json!(null));
    assert_eq!(
        wait(&db.commit("update t set a = 0 where id = 2")),
        json!({"milliseconds": 0, "batched_command": null})
    );

    db.psql("alter table t add constraint once unique (a) deferrable");
    let shifted = wait(&db.commit("update t set a = a + 1 where id > 2"));
    assert!(shifted["milliseconds"].as_u64() > Some(1000) && shifted["batched_command"].is_null(), "{shifted}");
    db.psql("alter table t drop constraint once");

    let (wanted, bad) = (db.rows("(select id, a, b from t)"), db.commit("alter table t drop a"));
    walback.run(&["undo", "--xid", &bad]).exits(0).says(&[
        "Writers would wait",
        "with restored columns last",
        "--batch-rows",
    ]);
    let command = wait(&bad)["batched_command"].as_str().unwrap().to_owned();
    let job = walback.undo(&command.split(' ').skip(2).collect::<Vec<_>>()).exits(0).json();
    assert!(job["progress"]["batches"].as_u64() > Some(10), "{job:#}");
    assert_eq!(db.rows("(select id, a, b from t)"), wanted);
}
