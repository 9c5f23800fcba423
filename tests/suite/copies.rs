//! Table copies, and backups in their place.

use serde_json::Value;

use crate::support::{Db, Rig, Walback, assert_same, big_table, server, wait_for};

const TABLES: &str = "create table a (id int primary key, v text); create table b (id int primary key, v text);
                      insert into a values (1, 'x'), (2, 'y'), (3, 'z'); insert into b table a";

fn rebuildable_since(walback: &Walback, table: &str) -> Value {
    let status = walback.get("/v1/status");
    status["tables"].as_array().unwrap().iter().find(|entry| entry["table"] == table).unwrap()["rebuildable_since"]
        .clone()
}

#[test]
fn a_drop_is_undone_although_serve_starts_only_afterwards() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", TABLES);
    let mut walback = Walback::new(&db.url);
    walback.run(&["init"]).exits(0);
    db.psql("update a set v = 'new' where id = 1; delete from a where id = 2; insert into a values (4, 'w')");
    let before = db.everything();
    let bad = db.commit("drop table a");
    walback.start();
    walback.undo(&["--xid", &bad]).exits(0);
    assert_same(&db.everything(), &before);
}

#[test]
fn without_a_copy_the_rows_come_from_a_restored_backup() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", TABLES);
    let mut walback = Walback::new(&db.url);
    walback.run(&["init", "--no-copies", "a"]).exits(0).says(&["--from-copy: public.a"]);
    walback.start();
    walback.run(&["status"]).says(&["NOT REBUILDABLE: --no-copies"]);
    assert!(rebuildable_since(&walback, "public.b").is_string());
    let backup = Db::create(&cluster, "backup", TABLES);
    db.psql("update a set v = 'new' where id = 1; delete from a where id = 2; insert into a values (4, 'w')");
    let before = db.everything();
    let bad = db.commit("alter table a drop v; truncate b");

    walback.undo(&["--xid", &bad]).exits(3).says(&["there is no copy of it", "--from-copy"]);
    walback.undo(&["--xid", &bad, "--from-copy", &db.url]).exits(2).says(&["the source itself"]);
    let other = Db::create(&cluster, "other", &format!("{TABLES}; update a set v = 'never' where id = 1"));
    walback.undo(&["--xid", &bad, "--from-copy", &other.url]).exits(3).says(&["copy_disagrees"]);
    let with_password = backup.url.replace("postgres@", "postgres:s3cret@");
    walback.undo(&["--xid", &bad, "--from-copy", &with_password]).exits(0);
    assert_same(&db.everything(), &before);
    assert!(!walback.run(&["plan", "list", "--json"]).stdout.contains("s3cret"));
}

#[test]
fn a_copy_is_renewed_after_a_rewrite_and_after_damage() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(TABLES);
    let renewed = |since: &Value| {
        wait_for("a new copy", || {
            Some(rebuildable_since(&walback, "public.a")).filter(|now| now.is_string() && now != since)
        })
    };
    let first = rebuildable_since(&walback, "public.a");
    db.psql("alter table a alter v type text using v || random()");
    let second = renewed(&first);
    let before = db.everything();
    walback.undo(&["--xid", &db.commit("truncate a")]).exits(0);
    assert_same(&db.everything(), &before);

    for file in std::fs::read_dir(walback.data().join("copies")).unwrap() {
        let (path, mut bytes) = file.map(|file| (file.path(), std::fs::read(file.path()).unwrap())).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        std::fs::write(path, bytes).unwrap();
    }
    walback.undo(&["--xid", &db.commit("truncate b")]).exits(3).says(&["copy_damaged"]);
    assert_eq!((db.rows("b"), rebuildable_since(&walback, "public.a")), (String::new(), second));
    wait_for("a new copy", || rebuildable_since(&walback, "public.b").is_string().then_some(()));
}

#[test]
fn a_copy_gives_way_to_the_applications_ddl() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", &big_table(300_000));
    let mut walback = Walback::new(&db.url);
    walback.run(&["init", "--no-copies"]).exits(0);
    walback.env.push(("WALBACK_COPY_RATE", "1".into()));
    walback.start();
    walback.run(&["init", "--copies"]).exits(0);
    // At this rate the copy would hold its lock for half a minute.
    db.wait_until("select count(*) > 0 from pg_stat_progress_copy");
    db.psql("set lock_timeout = '10s'; alter table big add extra int");
    assert!(rebuildable_since(&walback, "public.big").is_null());
}
