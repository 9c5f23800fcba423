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
    // An undo cannot know what was written in between.
    walback.undo(&["--xid", &earlier]).exits(3).says(&["Load; set", "not protected"]);
    walback.redo(&copy, &[]).exits(0);
    assert_same(&copy.everything(), &db.everything());
}

#[test]
fn tables_that_are_created_at_the_same_time_wait_for_nothing_and_reach_a_copy() {
    let Rig { walback, db, cluster } = Rig::new("");
    let copy = walback.restored(&cluster, "copy");
    let create =
        |n| format!("set local lock_timeout = '20s'; create table t{n} as select {n} as n; update t{n} set n = -n");
    let mut open: Vec<_> = (0..20).map(|n| db.hold(&create(n))).collect();
    open.iter_mut().rev().for_each(|client| client.batch_execute("commit").unwrap());
    assert!(unprotected(&walback).is_empty());
    walback.redo(&copy, &[]).exits(0);
    assert_same(&copy.everything(), &db.everything());
    walback.undo(&["--xid", &db.commit("drop table t19")]).exits(0);
    assert_same(&db.everything(), &copy.everything());
}

#[test]
fn past_that_a_plain_roles_table_is_left_to_serve() {
    let Rig { walback, db, cluster: _cluster } = Rig::new("create schema app authorization app");
    // As on a managed service, where the owner of the trigger's function is no superuser.
    db.psql("create or replace function walback.writes_catalog() returns bool language sql as 'select false'");
    let app = db.as_role("app");
    let mut open: Vec<_> = (0..16).map(|n| app.hold(&format!("create table t{n} ()"))).collect();
    app.psql("set lock_timeout = '20s'; create table late as select 1 as n; update late set n = 2");
    // 14 does not lock a publication.
    assert!(db.version() == 14 || unprotected(&walback) == ["app.late"]);
    open.iter_mut().for_each(|client| client.batch_execute("commit").unwrap());
    wait_for("serve to enrol it", || unprotected(&walback).is_empty().then_some(()));
    walback.undo(&["--xid", &app.commit("delete from late")]).exits(0);
    assert_eq!((app.rows("late"), &walback.get("/v1/status")["gaps"]), ("(2)".into(), &json!([])));
}

#[test]
fn set_unlogged_is_read_however_it_is_typed_and_waits_for_no_other_table() {
    let Rig { walback, db, cluster } = Rig::new(
        "create table t (n int); create table u (n int); alter table t owner to app; create schema hidden create table t (n int)",
    );
    let _others = [db.hold("create table fresh ()"), db.hold("alter table u set unlogged")];
    for typed in [
        r#"alter table"t"set unlogged"#,
        "-- why\ralter table t set unlogged",
        "create temp table t (); set search_path = public, pg_temp; alter table t set unlogged",
        "set role app; set search_path = hidden, public; alter table t set unlogged",
    ] {
        let mut client = db.hold("set lock_timeout = '20s'");
        typed.split("; ").for_each(|statement| client.batch_execute(statement).unwrap());
    }
    drop(_others);
    assert!(unprotected(&walback).is_empty());
    let dump = db.tool("pg_dump").arg(&db.url).output().unwrap();
    Db::create(&cluster, "copy", &String::from_utf8(dump.stdout).unwrap())
        .psql("alter table t set unlogged; alter table u replica identity default; update u set n = 1");
}

#[test]
fn a_command_under_an_old_snapshot_fails_nothing_and_is_never_undone_wrongly() {
    let Rig { walback, db, cluster: _cluster } =
        Rig::new(&format!("{TREE}; create table c (id int primary key, v int)"));
    let earlier = db.commit("insert into plain (n) values (1)");
    for (meanwhile, command, table) in [
        ("alter table c add w int; insert into c values (1, 1, 8)", "alter table c drop w", "c"),
        ("truncate c", "alter table c drop v", "c"),
        ("create table n (a int); insert into n values (1)", "alter table n add b int", "n"),
        ("create table k (a int); insert into k values (1)", "alter table k replica identity default", "k"),
        (
            "create table three partition of tree default; insert into tree values (3, 3, 'x')",
            "alter table tree drop note",
            "tree",
        ),
        ("create table u (a int)", "alter table u set unlogged; alter table u set logged", "u"),
    ] {
        let mut client = db.connect();
        client.batch_execute("begin isolation level repeatable read; select").unwrap();
        db.psql(meanwhile);
        let wanted = db.everything();
        client.batch_execute(command).unwrap();
        let bad: String = client.query_one("select pg_current_xact_id()::text", &[]).unwrap().get(0);
        client.batch_execute("commit").unwrap();
        let (done, ran) = (db.everything(), walback.undo(&["--xid", &bad]));
        assert!([0, 3].contains(&ran.code), "{command}: {}", ran.stderr);
        assert_same(&db.everything(), if ran.code == 0 { &wanted } else { &done });

        wait_for(command, || unprotected(&walback).is_empty().then_some(()));
        db.psql(&format!("insert into {table} values (9)"));
        let wanted = db.everything();
        walback.undo(&["--xid", &db.commit(&format!("delete from {table}"))]).exits(0);
        assert_same(&db.everything(), &wanted);
    }
    walback.undo(&["--xid", &earlier]).exits(0);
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
