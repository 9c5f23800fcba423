//! Protection must never make the application's own statement fail, or wait.

mod dumps;
mod encodings;
mod feeds;
mod resources;
mod statements;

use serde_json::{Value, json};

use crate::support::{Db, Rig, Walback, server};

fn unprotected(walback: &Walback) -> Vec<Value> {
    walback.get("/v1/status")["unprotected_tables"]
        .as_array()
        .unwrap()
        .iter()
        .map(|table| table["table"].clone())
        .collect()
}

#[test]
fn tables_made_in_any_way_are_writable_and_protected() {
    let Rig { walback, db, cluster: _cluster } = Rig::new("create schema own authorization app");
    db.psql(
        "set role app; set search_path = own;
         create table a (n int); create table b as select 1 as n; select 1 as n into c;
         do $$ begin create table d (n int) partition by list (n); create table d1 partition of d default; end $$;
         create unlogged table e (n int); alter table e set logged;
         begin isolation level repeatable read; create table f (n int); insert into f values (1); update f set n = 1; commit;
         reset role; create schema more create table g (n int);
         set session_replication_role = replica; create table own.h (n int);",
    );
    let tables = ["own.a", "own.b", "own.c", "own.d", "own.e", "own.f", "more.g", "own.h"];
    tables.iter().for_each(|table| drop(db.psql(&format!("insert into {table} values (1)"))));
    let before = db.contents();
    let bad = db.commit(&tables.map(|table| format!("update {table} set n = 2; delete from {table}")).join(";"));
    walback.undo(&["--xid", &bad]).exits(0);
    assert_eq!((db.contents(), unprotected(&walback)), (before, vec![]));
}

#[test]
fn it_withdraws_wherever_full_would_break_writes() {
    let Rig { walback, db, cluster: _cluster } =
        Rig::new("create table keyless (n int); insert into keyless values (1)");
    // A change of identity is remembered for `uninstall`, and the table stays protected.
    db.psql("alter table keyless replica identity default; update keyless set n = 2");
    assert_eq!(db.psql("select relreplident from pg_class where relname = 'keyless'"), "f");
    db.psql("alter publication walback_changes drop table keyless");
    let mut expected = vec!["public.keyless"];
    if db.version() >= 15 {
        db.psql(
            "create table listed (id int primary key, v int); create table added (like listed including all);
             create table tree (like listed including all) partition by list (id); create table leaf partition of tree default;
             insert into listed values (1, 1); insert into added values (1, 1); insert into tree values (1, 1);
             create publication theirs for table listed (id), tree (id) with (publish_via_partition_root);
             alter publication theirs add table added (id);
             update listed set v = 2; update added set v = 2; update tree set v = 2",
        );
        expected.extend(["public.listed", "public.added", "public.leaf"]);
    }
    if db.version() >= 18 {
        db.psql(
            "create table virtual (id int primary key); insert into virtual values (1);
             alter table virtual add twice int generated always as (id * 2) virtual; update virtual set id = 2;
             create table stored (id int primary key, twice int generated always as (id * 2) stored); insert into stored values (1);
             create publication plain for table stored; update stored set id = 2",
        );
        expected.extend(["public.virtual", "public.stored"]);
    }
    assert_eq!(unprotected(&walback), expected);
    // Only the first has no obstacle but the operator's own ALTER.
    walback.run(&["init"]).exits(if expected.len() > 1 { 4 } else { 0 });
    assert_eq!(unprotected(&walback), expected[1..]);
    db.psql(&expected.iter().map(|table| format!("delete from {table};")).collect::<String>());
}

#[test]
fn a_selection_over_a_time_of_lost_protection_is_refused_until_the_table_is_left_out() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(
        "create table a (id int primary key); create table b (like a including all); insert into a values (1); insert into b values (1)",
    );
    db.psql("alter publication walback_changes drop table b");
    let bad = db.commit("delete from a; delete from b");
    walback.undo(&["--xid", &bad]).exits(3).says(&["public.b was not protected", "--except table=public.b"]);
    walback.undo(&["--xid", &bad, "--except", "table=public.b"]).exits(0);
    assert_eq!(db.rows("a"), "(1)");
}

#[test]
fn maintenance_commands_and_dumps_work() {
    let Rig { walback, db, cluster } = Rig::new(
        "create table t (id int primary key, n int); insert into t values (1, 1);
         create table tree (n int) partition by list (n); create table leaf partition of tree for values in (1)",
    );
    db.psql(
        "create index concurrently by_n on t (n); reindex table concurrently t; drop index concurrently by_n; vacuum full t;
         alter table tree detach partition leaf concurrently; create extension citext; drop extension citext;
         refresh materialized view walback.secret; alter table t add extra int",
    );
    walback.undo(&["--xid", &db.commit("delete from t")]).exits(0);
    assert_eq!(walback.get("/v1/status")["gaps"], json!([]));

    for (name, flags) in [("whole", &[][..]), ("bare", &["--schema-only"][..])] {
        let dump = db.tool("pg_dump").args(flags).arg(&db.url).output().unwrap();
        let copy = Db::create(&cluster, name, &String::from_utf8(dump.stdout).unwrap());
        copy.psql("create table fresh (n int); insert into fresh values (1); update fresh set n = 2; drop table leaf");
        assert_eq!(copy.psql("select relreplident from pg_class where relname = 'fresh'"), "d");
        Walback::protect(&copy).undo(&["--xid", &copy.commit("delete from fresh")]).exits(0);
    }
}

#[test]
fn a_fault_in_the_trigger_becomes_a_gap_and_not_the_users_error() {
    let Rig { walback, db, cluster: _cluster } = Rig::new("create table t (n int)");
    let bad = db.commit("insert into t values (1)");
    db.psql("alter function walback.tables_touched rename to broken; alter table t add extra int");
    walback.undo(&["--xid", &bad]).exits(3).says(&["a schema change went unrecorded"]);
}

#[test]
fn a_plain_role_can_neither_forge_nor_hide_anything() {
    let cluster = server("");
    let db = Db::create(
        &cluster,
        "live",
        "create table t (n int); alter table t owner to app;
         alter default privileges grant all on tables to app; alter default privileges grant all on schemas to app",
    );
    let walback = Walback::protect(&db);
    let app = Db::at(&cluster, "live?user=app");
    assert!(app.try_psql("select * from walback.secret").unwrap_err().contains("permission denied"));
    assert!(app.try_psql("select walback.emit('{}')").unwrap_err().contains("permission denied"));
    let bad = app.commit("insert into t values (1)");
    app.psql(
        r#"select pg_logical_emit_message(true, 'walback', repeat('a', 64) || '{"schema": {"fault": "forged"}}');
           select pg_logical_emit_message(true, 'walback', ''), pg_logical_emit_message(false, 'walback', 'x'),
                  pg_logical_emit_message(true, 'walback.sync', 'x')"#,
    );
    walback.undo(&["--xid", &bad]).exits(0);
    let hidden = app.commit("set walback.silent = on; alter table t add extra int");
    walback.undo(&["--xid", &hidden]).exits(0).says(&["drop column public.t.extra"]);
}

#[test]
fn a_statement_with_a_password_is_not_journaled() {
    let Rig { walback, db, cluster: _cluster } = Rig::new("");
    let xid = db.commit("create table t (n int); alter role app password 's3cret'");
    assert!(!walback.run(&["show", &xid, "--json"]).says(&["CREATE TABLE"]).stdout.contains("s3cret"));
}

#[test]
fn a_subscriber_to_all_tables_gets_the_repair_and_nothing_of_ours() {
    let tables = "create table t (id int primary key, pos int unique);";
    let Rig { walback, db, cluster: _cluster } =
        Rig::new(&format!("{tables} create publication everything for all tables"));
    let downstream = server("");
    let mut options = vec![("plain", "")];
    options.extend((db.version() >= 16).then_some(("local", "with (origin = none)")));
    let subscribe = |(name, with): &(&str, &str)| {
        Db::create(
            &downstream,
            name,
            &format!("{tables} create subscription {name} connection '{}' publication everything {with}", db.url),
        )
    };
    let copies: Vec<Db> = options.iter().map(subscribe).collect();
    copies.iter().for_each(|copy| copy.wait_until("select bool_and(srsubstate = 'r') from pg_subscription_rel"));
    db.psql("insert into t select n, n from generate_series(1, 4) n");
    let bad = db.commit("delete from t where id = 4; update t set pos = -pos; update t set pos = -pos % 3 + 1; insert into t values (9, 9)");
    copies.iter().for_each(|copy| copy.wait_until("select true from t where id = 9"));
    walback.undo(&["--xid", &bad]).exits(0);
    for copy in &copies {
        copy.wait_until("select true from t where id = 4");
        assert_eq!(copy.rows("t"), "(1,1) (2,2) (3,3) (4,4)");
    }
}

#[test]
fn serve_withdraws_where_the_trigger_cannot() {
    let Rig { walback, db, cluster: _cluster } =
        Rig::new("create table t (id int primary key, n int); insert into t values (1, 1)");
    // Column lists came with 15; before that, an exclusion by schema makes the same demand.
    let harm = if db.version() >= 15 {
        "create publication theirs for table t (id)"
    } else {
        "alter schema public rename to elsewhere"
    };
    walback.run(&["init", "--schema", "public"]).exits(0);
    db.commit(&format!("declare reading cursor for select * from t; {harm}"));
    db.wait_until("select relreplident = 'd' from pg_class where relname = 't'");
    db.psql("set search_path = public, elsewhere; update t set n = 2");
    assert_eq!(walback.get("/v1/status")["gaps"], json!([]));
}
