//! `init --attribution`, `--user` and `--app`.

use serde_json::json;

use crate::support::{Db, Rig, assert_same};

const TABLES: &str = "create table t (id int primary key, v text); insert into t values (1, 'a'), (2, 'b'), (3, 'c');
                      create table p (n int) partition by list (n); create table p1 partition of p default;
                      grant all on t, p to public";

fn as_app(db: &Db, application: &str) -> Db {
    Db::from_url(&format!("{}?application_name={application}", db.url.replace("postgres@", "app@")))
}

#[test]
fn without_it_only_schema_changes_have_an_author() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(TABLES);
    let from = db.lsn();
    as_app(&db, "shop").psql("update t set v = 'bad'");
    let added = db.commit("alter table t add w int");
    for command in ["log", "undo", "report", "export"] {
        walback.run(&[command, "--user", "app"]).exits(3).says(&["cannot select row changes", "init --attribution"]);
    }
    walback.run(&["undo", "--table", "t", "--except", "app=shop"]).exits(3).says(&["attribution was off"]);
    assert_eq!(walback.all("/v1/transactions?user=postgres&op=ddl")[0]["xid"], added);

    walback.run(&["init", "--attribution"]).exits(0).says(&["advisory"]);
    as_app(&db, "shop").psql("delete from t where id = 1");
    walback.run(&["undo", "--user", "app", "--from-lsn", &from]).exits(4).says(&["MISSING", "no known author"]);
    walback
        .run(&["log", "--user", "app"])
        .exits(0)
        .says(&["1 delete; by app (shop from 127.0.0.1)", "cannot match 3 changes"]);
}

#[test]
fn work_is_selected_by_role_and_application_and_cannot_be_put_on_another() {
    let Rig { mut walback, db, cluster } = Rig::new(TABLES);
    let unprotected = Db::create(&cluster, "control", TABLES).schema_dump();
    walback.run(&["init", "--attribution"]).exits(0);
    walback.run(&["init"]).exits(0).says(&["Attribution is on"]);
    db.psql("create role clerk; grant clerk to app");
    let copy = walback.restored(&cluster, "copy");
    db.psql("create table later (n int) partition by list (n); create table l1 partition of later default; grant all on later to app");
    let (shop, job) = (as_app(&db, "shop"), as_app(&db, "job-7"));
    shop.psql("update t set v = 'good' where id = 1; insert into p values (1)");
    job.psql("begin; savepoint s; delete from t; rollback to s; update t set v = 'bad' where id = 2; commit; insert into later values (1)");
    let forged = shop.commit(
        r#"select pg_logical_emit_message(true, 'walback.author', repeat('a', 64) || '["postgres", null, "psql", null]');
           update t set v = v where false; set local role clerk; update t set v = 'fine' where id = 3"#,
    );
    let by = json!({"role": "app", "acting_as": ["clerk"], "application": "shop", "address": "127.0.0.1"});
    assert_eq!(walback.get(&format!("/v1/transactions/{forged}"))["by"], by);
    assert_eq!(
        ["user=app", "user=clerk", "app=job-*", "user=app&app=shop"]
            .map(|who| walback.all(&format!("/v1/transactions?{who}")).len()),
        [5, 1, 2, 3]
    );
    assert_eq!(walback.get("/v1/report?app=job-7")["authors"][0]["rows"], 2);

    walback.redo(&copy, &["--except", "app=job-7"]).exits(0);
    let start = walback.get("/v1/status")["recoverable_since"].as_str().unwrap().to_owned();
    walback.undo(&["--app", "job-*", "--since", &start]).exits(0);
    assert_eq!(
        [db.rows("t"), db.rows("later"), copy.rows("t")],
        ["(1,good) (2,b) (3,fine)", "", "(1,good) (2,b) (3,fine)"]
    );
    assert_eq!(copy.psql("select count(*) from pg_trigger"), "0");

    let (before, dropped) = (db.everything(), db.commit("drop table t, later"));
    walback.undo(&["--xid", &dropped]).exits(0);
    let users = |all: Vec<String>| all.into_iter().filter(|entry| !entry.contains("walback")).collect::<Vec<_>>();
    assert_same(&users(db.everything()), &users(before));
    assert_eq!(walback.get("/v1/status")["problems"], json!([]));

    // A dump carries the trigger, and a schema alone has no secret for it.
    let restored = Db::create(&cluster, "restored", &db.schema_dump());
    restored.psql("insert into t values (9, 'works')");

    let dump = crate::support::Ran::of(db.tool("pg_dump").args(["--clean", "-t", "t", &db.url])).exits(0).stdout;
    // Asking for FULL, as the dump does, would rightly outlast `uninstall`.
    let dump = dump.replace("ALTER TABLE ONLY public.t REPLICA IDENTITY FULL;", "");
    (0..2).for_each(|_| _ = db.psql(&dump));
    assert_eq!(db.psql("select count(*) from pg_trigger where tgrelid = 't'::regclass"), "1");
    db.psql("alter table t disable trigger user");
    walback.run(&["status"]).exits(0).says(&["Attribution  on", "lack the attribution trigger", "public.t"]);

    walback.run(&["init", "--no-attribution"]).exits(0);
    assert_eq!(db.psql("select count(*) from pg_trigger"), "0");
    walback.run(&["init", "--attribution"]).exits(0);
    db.psql("drop table later");
    walback.kill();
    db.wait_until("select bool_and(not active) from pg_replication_slots");
    walback.run(&["uninstall", "--yes"]).exits(0);
    assert_eq!(db.schema_dump(), unprotected);
}
