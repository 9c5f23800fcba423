//! What the event triggers add to the application's commands.

use serde_json::json;

use super::unprotected;
use crate::support::{Db, Rig, Walback, assert_same, server, wait_for};

const TREE: &str = "create table tree (id int primary key, n int, note text) partition by list (id);
                    create table one partition of tree for values in (1); create table two partition of tree for values in (2);
                    create table plain (id serial primary key, n int); insert into tree values (1, 1), (2, 2)";

#[test]
fn a_command_locks_no_more_of_the_applications_tables_than_it_does_unprotected() {
    let Rig { walback, db, cluster } = Rig::new(TREE);
    let control = Db::create(&cluster, "control", TREE);
    let locks = |db: &Db, command: &str| {
        db.psql(&format!(
            "begin; {command};
             select relname, max(array_position('{{AccessShareLock, RowShareLock, RowExclusiveLock, ShareUpdateExclusiveLock,
               ShareLock, ShareRowExclusiveLock, ExclusiveLock, AccessExclusiveLock}}', mode))
             from pg_locks join pg_class c on c.oid = relation
             where pid = pg_backend_pid() and relnamespace = 'public'::regnamespace and relkind in ('r', 'p') group by 1 order by 1"
        ))
    };
    for command in [
        "create index on only tree (n)",
        "create index on one (n)",
        "alter table one alter n set default 1",
        "alter table only tree alter n set statistics 10",
        "comment on column tree.n is 'a count'",
        "grant select on tree to app",
        "create table three partition of tree for values in (3)",
        "create table three (like tree); alter table tree attach partition three for values in (3)",
        "create view seen as select * from tree",
        "alter table plain add foreign key (n) references one",
        "alter sequence plain_id_seq restart",
    ] {
        assert_eq!(locks(&db, command), locks(&control, command), "{command}");
    }
    assert_eq!(walback.get("/v1/status")["gaps"], json!([]));
}

#[test]
fn a_migration_uses_no_subtransaction_ids_and_survives_exit_on_error() {
    let Rig { walback, db, cluster: _cluster } = Rig::with(TREE, &[("WALBACK_EXCLUDE_TABLE", "skipped_*")]);
    db.psql("alter system set autovacuum = off; select pg_reload_conf()");
    let before = db.everything();
    let step = |n| {
        format!(
            "create table t{n} (id int); alter table plain add c{n} int; create index on t{n} (id); create table skipped_{n} ();
             drop table skipped_{n}; create temp table scratch (); drop table scratch;"
        )
    };
    let bad = db.commit(&format!("set exit_on_error = on; {}", (0..10).map(step).collect::<String>()));
    let written = db.psql(&format!(
        "select count(*) from (select xmin from pg_class union all select xmin from pg_publication_rel
                               union all select xmin from pg_description) rows where xmin::text::int8 > {bad}"
    ));
    assert_eq!((written, unprotected(&walback)), ("0".into(), vec![]));
    walback.undo(&["--xid", &bad]).exits(0);
    assert_same(&db.everything(), &before);
}

#[test]
fn a_table_can_be_unlogged_for_a_bulk_load() {
    let Rig { walback, db, cluster } = Rig::new(
        r#"create table "Load; set" (n int); create table other (id int primary key); insert into other values (1);
           alter table "Load; set" owner to app"#,
    );
    let copy = walback.restored(&cluster, "copy");
    let earlier = db.commit(r#"insert into "Load; set" values (0)"#);
    let app = db.as_role("app");
    app.psql(r#"begin; alter table "Load; set" set unlogged; rollback"#);
    assert!(app.try_psql("alter table other set unlogged").unwrap_err().contains("must be owner"));
    assert!(unprotected(&walback).is_empty());

    let beside = db.commit("delete from other");
    app.psql(r#"do $$ begin execute format('alter table %I set unlogged', 'Load; set'); end $$"#);
    app.psql(r#"insert into "Load; set" values (1); update "Load; set" set n = n + 1"#);
    assert_eq!(unprotected(&walback).len(), 1);
    app.psql(r#"alter table "Load; set" set logged"#);
    walback.undo(&["--xid", &db.commit(r#"delete from "Load; set""#)]).exits(0);
    walback.undo(&["--xid", &beside]).exits(0);
    assert_eq!((db.rows(r#""Load; set""#), db.rows("other")), ("(1) (2)".into(), "(1)".into()));

    let within = db.commit(
        "alter table other set unlogged; delete from other; alter table other set logged; create table made ()",
    );
    walback.undo(&["--xid", &within]).exits(3).says(&["public.other was not protected"]);
    // Neither repair can know what was written in between.
    walback.undo(&["--xid", &earlier]).exits(3).says(&["Load; set", "not protected"]);
    assert_ne!(walback.redo(&copy, &[]).says(&["Load; set"]).code, 0);
}

#[test]
fn tables_that_are_created_at_the_same_time_wait_for_nothing_and_reach_a_copy() {
    let Rig { walback, db, cluster } = Rig::new("");
    let copy = walback.restored(&cluster, "copy");
    let create =
        |n| format!("set local lock_timeout = '20s'; create table t{n} as select {n} as n; update t{n} set n = -n");
    let mut open: Vec<_> = (0..16).map(|n| db.hold(&create(n))).collect();
    open.iter_mut().rev().for_each(|client| client.batch_execute("commit").unwrap());
    assert!(unprotected(&walback).is_empty());
    walback.redo(&copy, &[]).exits(0);
    assert_same(&copy.everything(), &db.everything());

    // With every publication taken, one more is left to `serve`. 14 does not lock them.
    let mut open: Vec<_> = (16..32).map(|n| db.hold(&create(n))).collect();
    db.commit(&create(32));
    assert!(db.version() == 14 || unprotected(&walback) == ["public.t32"]);
    open.iter_mut().for_each(|client| client.batch_execute("commit").unwrap());
    wait_for("serve to enrol it", || unprotected(&walback).is_empty().then_some(()));
    walback.undo(&["--xid", &db.commit("delete from t32; delete from t20")]).exits(0);
    assert_eq!((db.rows("t32"), db.rows("t20")), ("(-32)".into(), "(-20)".into()));
    assert_eq!(walback.get("/v1/status")["gaps"], json!([]));
    assert_eq!(walback.redo(&copy, &[]).code == 0, copy.everything() == db.everything());
}

#[test]
fn capture_never_stands_in_for_a_synchronous_standby() {
    let cluster = server("synchronous_commit = local");
    let db = Db::create(&cluster, "live", "create table t (n int)");
    let walback = Walback::protect(&db);
    walback.undo(&["--xid", &db.commit("insert into t values (0)")]).exits(0);
    db.psql("alter system set synchronous_standby_names = '*'; select pg_reload_conf()");
    db.wait_until("current_setting('synchronous_standby_names') = '*'");
    db.wait_until("select bool_and(flush_lsn is null) from pg_stat_replication");

    let waiting = "select pid from pg_stat_activity where wait_event = 'SyncRep'";
    std::thread::scope(|scope| {
        scope.spawn(|| db.psql("set synchronous_commit = on; insert into t values (1)"));
        db.wait_until(&format!("exists ({waiting})"));
        // The slot gets past that commit, so WAL is let go, and the commit still waits.
        db.wait_until(&format!("select confirmed_flush_lsn >= '{}' from pg_replication_slots", db.lsn()));
        assert_eq!(db.psql(&format!("select pg_cancel_backend(pid) from ({waiting}) w")), "t");
    });
    walback.await_ready();
    walback.undo(&["--xid", &db.commit("delete from t")]).exits(0);
    assert_eq!((db.rows("t"), &walback.get("/v1/status")["gaps"]), ("(1)".into(), &json!([])));
}
