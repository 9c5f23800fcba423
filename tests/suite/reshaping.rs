//! Undos of schema changes: their locks, batches, script and size.

use crate::support::{Rig, assert_same, big_table, in_any_order, wait_for};

const USERS: &str = "create table person (id int primary key, email text not null unique, visits int default 0);
                     insert into person select n, n || '@example.com' from generate_series(1, 1000) n";

#[test]
fn the_preview_names_the_locks_and_a_dry_run_warns_of_them() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(USERS);
    let bad = db.commit("alter table person drop email");
    walback.run(&["undo", "--xid", &bad, "--dry-run"]).exits(0).says(&[
        "bring back column public.person.email",
        "public.person in ACCESS EXCLUSIVE mode",
        "move column public.person.visits",
        "a dry run takes the same table locks",
    ]);
    walback.run(&["undo", "--xid", &bad, "--columns-last"]).exits(0).says(&["comes last in its table"]);
    walback.undo(&["--xid", &bad, "--batch-rows", "50"]).exits(3).says(&["--columns-last"]);
}

#[test]
fn locks_are_given_back_at_their_limit() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(&format!(
        "{USERS}; create schema repack; create function repack.slow() returns trigger language plpgsql as 'begin perform pg_sleep(600); return new; end';
         create trigger slow before update on person for each row execute function repack.slow();
         alter table person enable always trigger slow"
    ));
    let bad = db.commit("alter table person drop email");
    let damaged = db.everything();
    walback.undo(&["--xid", &bad, "--max-lock-time", "soon"]).exits(2);
    walback.undo(&["--xid", &bad, "--max-lock-time", "300ms"]).exits(3).says(&["lock_time_exceeded"]);
    assert_same(&db.everything(), &damaged);
}

#[test]
fn a_column_comes_back_in_batches_through_a_crash_while_the_application_writes() {
    let mut rig = Rig::new(USERS);
    let schema = rig.db.definitions();
    let bad = rig.db.commit("alter table person drop email");
    let job =
        rig.walback.start_undo(&["--xid", &bad, "--columns-last", "--batch-rows", "50", "--rows-per-second", "200"]);
    rig.walback.await_job_state(&job, |job| job["progress"]["rows_done"].as_u64() >= Some(100));
    rig.db.psql("set lock_timeout = '10s'; update person set visits = visits + 1; delete from person where id = 1");
    rig.walback.kill();
    rig.db.psql("update person set visits = visits + 1");
    rig.walback.start();
    rig.walback.await_job(&job).exits(0);
    assert_same(&in_any_order(&rig.db.definitions()), &in_any_order(&schema));
    assert_eq!(rig.db.psql("select count(*) from person where email = id || '@example.com' and visits = 2"), "999");
    rig.walback.undo(&["--xid", &bad]).exits(3).says(&["already_undone"]);
}

#[test]
fn the_script_changes_schema_and_rows() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(&format!("{USERS}; create table note as select 1 as n"));
    let before = db.everything();
    let bad =
        db.commit("alter table person drop email, alter visits type text; drop table note; create table extra ()");
    db.psql(&walback.run(&["undo", "--xid", &bad, "--sql"]).exits(0).stdout);
    assert_same(&db.everything(), &before);
    walback.undo(&["--xid", &bad]).exits(3).says(&["already_undone"]);
}

#[test]
fn the_script_stops_at_a_write_that_it_would_destroy() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(USERS);
    let bad = db.commit("alter table person add note text");
    let script = walback.run(&["undo", "--xid", &bad, "--sql"]).exits(0).stdout;
    db.psql("update person set note = 'kept' where id = 1");
    assert!(db.try_psql(&script).unwrap_err().contains("public.person has been written since"));
}

#[test]
fn an_excluded_table_that_was_truncated_along_is_named() {
    let Rig { walback, db, cluster: _cluster } =
        Rig::new(&format!("{USERS}; create table cache (id int references person)"));
    walback.run(&["init", "--exclude-table", "cache"]).exits(0);
    let bad = db.commit("truncate person cascade");
    walback.undo(&["--xid", &bad]).exits(3).says(&["TRUNCATE public.cache"]);
    walback.undo(&["--xid", &bad, "--skip-irreversible"]).exits(4);
    assert_eq!(db.psql("select count(*) from person"), "1000");
}

#[test]
fn a_column_of_a_million_rows_comes_back_in_bounded_memory() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(&big_table(1_000_000));
    let bad = db.commit("alter table big drop b");
    db.psql("update big set a = -a where id % 10 = 0");
    walback.undo(&["--xid", &bad]).exits(0);
    let counted = "select count(*), count(*) filter (where a < 0) from big where b = md5(id::text)";
    assert_eq!(db.psql(counted), "1000000|100000");
    assert!(walback.peak_mib() < 256, "{} MiB", walback.peak_mib());
}

#[test]
fn migrations_of_one_column_are_undone_newest_first() {
    let Rig { walback, db, cluster: _cluster } =
        Rig::new("create table t (id int primary key, a text); insert into t values (1, 'abcd'), (2, 'x'), (3, null)");
    let before = db.everything();
    let cut = db.commit("alter table t alter a type varchar(2) using left(a, 2)");
    wait_for("a copy of the rewritten table", || {
        let copies = std::fs::read_dir(walback.data().join("copies")).unwrap();
        (copies.filter(|file| file.as_ref().unwrap().path().extension().is_some()).count() > 1).then_some(())
    });
    walback.undo(&["--xid", &db.commit("alter table t drop a")]).exits(0);
    assert_eq!(db.rows("t"), "(1,ab) (2,x) (3,)");
    walback.undo(&["--xid", &cut]).exits(0);
    assert_same(&db.everything(), &before);
}
