//! What wal2json does differently. The scenarios run with it too, given `WALBACK_PLUGIN=wal2json`.

use serde_json::Value;

use crate::support::{Db, Ran, Rig, TOKEN, Walback, allow_plugins, postgres_bin, server, server_from, wait_for};

const PLUGIN: [(&str, &str); 1] = [("WALBACK_PLUGIN", "wal2json")];

#[test]
fn both_plugins_journal_the_same() {
    let cluster = server("");
    let setup = r#"create domain price as numeric;
        create table t (id int primary key, n numeric, f float8, p price, b bytea, ok bool, big text, j jsonb, a text[],
                        twice int generated always as (id * 2) stored);
        alter table t alter big set storage external;
        create table parts (k int, "odd ""name" text) partition by list (k);
        create table part partition of parts for values in (1);
        create table cache (k int primary key); create unlogged table scratch (k int);
        create materialized view totals as select count(*) from t; create unique index on totals (count)"#;
    let work = r#"insert into t values (1, 1.500, '-0', 'NaN', '\x00ff', true, repeat('é', 9000), '{"a": 1e400}', '{"\\",NULL}'),
                                      (2, 'NaN', '-Infinity', null, '', false, E'\t\n\x01"\\', 'null', '{}'),
                                      (3, null, null, 1, null, null, null, null, null);
        update t set id = id + 10; delete from t where id = 12;
        insert into parts values (1, 'a'); insert into cache values (1); update cache set k = 2; insert into scratch values (1);
        refresh materialized view concurrently totals; create materialized view more as select 1 as one;
        begin; alter table t rename to old; create table t as select id, n from old; update t set n = 7; commit;
        create schema moved; alter table old set schema moved; alter schema moved rename to elsewhere;
        update elsewhere.old set ok = not ok; truncate cache; truncate parts, cache;
        select pg_logical_emit_message(true, 'walback', '\x00ff'::bytea), pg_logical_emit_message(false, 'walback', 'x');
        select pg_replication_origin_session_setup('peer'); select pg_replication_origin_xact_setup('0/1', now());
        insert into parts values (1, 'from afar')"#;
    Db::at(&cluster, "postgres").psql("select pg_replication_origin_create('peer')");
    let journal = |plugin: &str| {
        let db = Db::create(&cluster, plugin, setup);
        let variables = [("WALBACK_PLUGIN", plugin), ("WALBACK_EXCLUDE_TABLE", "cache"), ("WALBACK_ATTRIBUTION", "1")];
        let walback = Walback::protect_with(&db.url, &variables);
        db.psql(work);
        assert_eq!(walback.get("/v1/status")["plugin"], plugin);
        assert_eq!(walback.all("/v1/changes?origin=peer&user=postgres").len(), 1);
        let essence = |change: &Value| ["op", "table", "before", "after"].map(|field| change[field].to_string());
        walback.all("/v1/changes?limit=100").iter().map(essence).collect::<Vec<_>>()
    };
    let changes = journal("wal2json");
    assert_eq!(changes, journal("pgoutput"));
    assert!(changes.len() > 12, "{changes:#?}");
}

#[test]
fn a_special_value_comes_back_exactly_or_is_refused() {
    let Rig { walback, db, cluster } = Rig::with(
        "create table m (id int primary key, a float8, b numeric, note text);
         insert into m values (1, null, null), (2, 'NaN', 'Infinity'), (3, '-Infinity', 1), (4, 'NaN', null)",
        &PLUGIN,
    );
    let (before, copy) = (db.rows("m"), walback.restored(&cluster, "copy"));
    walback.undo(&["--xid", &db.commit("delete from m where id < 4")]).exits(0);
    walback.undo(&["--xid", &db.commit("update m set a = 'NaN', b = 0 where id = 3")]).exits(0);
    assert_eq!(db.rows("m"), before);

    let bad = db.commit("delete from m where id = 4");
    // 2.6 loses nothing.
    if walback.run(&["show", &bad]).stdout.contains("(NULL, NaN or Infinity)") {
        walback.undo(&["--xid", &bad]).exits(3).says(&["value_lost", "wal2json", "a, b"]);
        assert_eq!(db.psql("select count(*) from m"), "3");
        walback.redo(&copy, &[]).exits(4).says(&["wal2json"]);
        walback.run(&["export", "--xid", &bad]).exits(4).says(&["wal2json has lost", "public.m"]);
        let mut curl = std::process::Command::new("curl");
        curl.args(["-si", "--noproxy", "*", "--oauth2-bearer", TOKEN, &format!("{}/v1/export?xid={bad}", walback.url)]);
        Ran::of(&mut curl).exits(0).says(&["walback-outcome: partial"]);
        walback.undo(&["--xid", &db.commit("truncate m")]).exits(3).says(&["value_lost"]);
    } else {
        walback.undo(&["--xid", &bad]).exits(0);
        assert_eq!(db.rows("m"), before);
    }
}

#[test]
fn the_plugin_stays_and_a_single_byte_encoding_is_converted() {
    let cluster = server("");
    Db::at(&cluster, "postgres").psql(
        "create database live encoding WIN1252 template template0; create database wide encoding EUC_TW template template0",
    );
    Walback::new(&cluster.url("wide")).run(&["init", "--plugin", "wal2json"]).exits(1).says(&["EUC_TW", "pgoutput"]);
    let db = Db::at(&cluster, "live");
    db.psql("create table größe (id int primary key, süß text); insert into größe values (1, '€ÿ')");
    let (before, mut walback) = (db.contents(), Walback::protect_with(&db.url, &PLUGIN));
    walback.env.pop();
    assert_eq!(walback.run(&["init", "--json"]).exits(0).json()["plugin"], "wal2json");
    walback.run(&["init", "--plugin", "pgoutput"]).exits(2).says(&["uses wal2json"]);
    walback.undo(&["--xid", &db.commit("delete from größe; alter table größe drop süß")]).exits(0);
    assert_eq!(db.contents(), before);
}

#[test]
fn without_event_triggers_names_that_were_swapped_and_swapped_back_are_a_gap() {
    let cluster = server("");
    let setup =
        "alter role app replication; alter database live owner to app; grant all on schema public to app; set role app;
                 create table a (id int); create table b as select 1 as id";
    let app = Db::create(&cluster, "live", setup).as_role("app");
    let walback = Walback::protect_with(&app.url, &PLUGIN);
    let swap = "alter table a rename to c; alter table b rename to a; alter table c rename to b";
    walback.undo(&["--xid", &app.commit(&format!("{swap}; delete from a; {swap}"))]).exits(3).says(&["has a gap"]);
}

#[test]
fn rows_of_a_table_that_fired_no_trigger_are_never_given_to_another() {
    let Rig { walback, db, cluster: _cluster } = Rig::with("create table t (id int)", &PLUGIN);
    let bad = db.commit("insert into t values (1); explain analyze create table unseen as select 1 as id");
    walback.undo(&["--xid", &bad]).exits(3).says(&["public.unseen"]);
    db.commit("explain analyze create table u as select 1 as id; drop table u; create table u (id int)");
    walback.undo(&["--xid", &db.commit("drop table u")]).exits(0);
    assert_eq!(db.rows("u"), "");
}

#[test]
fn a_server_that_does_not_allow_it_is_told_which_setting_to_change() {
    let cluster = server_from(postgres_bin(15), "");
    let db = Db::create(&cluster, "live", "alter role app replication; alter database live owner to app");
    let (mut walback, plain) = (Walback::new(&db.url), Walback::new(&db.as_role("app").url));
    assert!(allow_plugins(&cluster, "pgoutput"), "the tests need PostgreSQL 15.19 or later");
    let before = db.schema_dump();
    plain.run(&["init", "--plugin", "wal2json"]).exits(1).says(&["output_plugin_libraries does not list wal2json"]);
    let refusal = walback.run(&["init", "--plugin", "wal2json", "--json"]).exits(1).json();
    assert_eq!(db.schema_dump(), before);
    let remedy = refusal["error"]["hint"].as_str().unwrap().split_once("run ").unwrap().1;
    db.psql(remedy);
    db.wait_until("current_setting('output_plugin_libraries') = 'pgoutput, wal2json'");
    db.psql("create table t (id int)");
    walback.run(&["init", "--plugin", "wal2json"]).exits(0);

    // As after a minor upgrade of the server.
    allow_plugins(&cluster, "pgoutput");
    let bad = db.commit("insert into t values (1)");
    walback.run(&["doctor"]).exits(1).says(&[remedy]);
    walback.launch();
    wait_for("capture to halt", || (walback.get("/v1/status")["state"] == "halted").then_some(()));
    walback.run(&["doctor"]).exits(1).says(&[remedy, "1 problem"]);
    db.psql(remedy);
    walback.await_ready();
    walback.undo(&["--xid", &bad]).exits(0);
    assert_eq!(db.rows("t"), "");
}
