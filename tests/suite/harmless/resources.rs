//! What `serve` takes of its own machine, and of the server.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::json;

use crate::support::{Db, Rig, TOKEN, Walback, assert_same, server, wait_for};

#[test]
fn a_value_of_50_mb_fits_in_the_memory_bound() {
    let Rig { walback, db, cluster } = Rig::new(
        "create table file (id int primary key, reads int, body text); alter table file alter body set storage external",
    );
    let copy = walback.restored(&cluster, "copy");
    db.psql("insert into file select 1, 0, repeat(string_agg(md5(n::text), ''), 25) from generate_series(1, 62500) n");
    let digest = |db: &Db| db.rows("(select id, reads, md5(body) from file)");
    let before = digest(&db);
    walback.redo(&copy, &[]).exits(0);
    assert_eq!(digest(&copy), before);
    for damage in ["update file set reads = 1", "update file set body = body || '!'", "drop table file"] {
        walback.undo(&["--xid", &db.commit(damage)]).exits(0);
        assert_eq!(digest(&db), before);
        assert!(walback.peak_mib() < 256, "{} MiB after {damage}", walback.peak_mib());
    }
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| walback.run(&["history", "file", "reads=7"]).exits(0));
        }
    });
    assert!(walback.peak_mib() < 256, "{} MiB with two readers", walback.peak_mib());
}

#[test]
fn an_undo_of_many_tables_leaves_room_in_the_lock_table() {
    let cluster = server("");
    let each = |statement: &str| (1..=100).map(|n| statement.replace('#', &n.to_string())).collect::<String>();
    let db = Db::create(
        &cluster,
        "live",
        &each("create table t# (id int primary key, v text); insert into t# values (1, 'a'), (2, 'b');"),
    );
    let (before, walback) = (db.contents(), Walback::protect(&db));
    let bad = db.commit(&each("update t# set v = 'bad'; delete from t# where id = 2;"));
    let mut hog = Db::at(&cluster, "postgres").connect();
    hog.batch_execute(
        "do $$ declare taken int := 0; begin
           begin loop taken := taken + 1; perform pg_advisory_lock(taken); end loop; exception when out_of_memory then null; end;
           perform pg_advisory_unlock(n) from generate_series(1, 700) n;
         end $$",
    )
    .unwrap();
    walback.undo(&["--xid", &bad]).exits(0);
    db.wait_until("not exists (select from pg_class where relpersistence = 't')");
    assert_same(&db.contents(), &before);
}

#[test]
fn a_client_that_says_nothing_or_stops_is_let_go() {
    let Rig { walback, db: _db, cluster: _cluster } = Rig::new("");
    let head = format!("Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\n");
    let clients = [
        String::new(),
        "GET /v1/status HTTP/1.1\r\nHo".into(),
        format!("GET /v1/status HTTP/1.1\r\n{head}\r\n"),
        format!("POST /v1/plans HTTP/1.1\r\n{head}Content-Length: 100\r\n\r\n{{"),
    ]
    .map(|start| {
        let mut client = TcpStream::connect(walback.url.trim_start_matches("http://")).unwrap();
        client.write_all(start.as_bytes()).unwrap();
        client.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        client
    });
    let nested = format!("{}true{}", "(".repeat(100_000), ")".repeat(100_000));
    let (status, said) =
        walback.http("POST", "/v1/plans", &json!({"kind": "undo", "select": {"where": nested}}).to_string());
    assert_eq!((status, &said["code"]), (400, &json!("bad_predicate")));
    clients.into_iter().for_each(|mut client| _ = client.read_to_end(&mut Vec::new()).unwrap());
}

#[test]
fn a_kill_leaves_no_child_and_no_scratch_file() {
    let Rig { mut walback, db, cluster: _cluster } = Rig::new("create table t (n int)");
    let dumping =
        "select count(*) from pg_stat_activity where application_name like 'walback point%' and query like 'SELECT%'";
    // `pg_dump` reads this catalog, and `serve` does not.
    let _lock = db.hold("lock table pg_seclabel");
    db.psql("alter database live set client_connection_check_interval = '50ms'");
    let mut point = walback.command(&["point", "create", "base"]).stderr(std::process::Stdio::null()).spawn().unwrap();
    db.wait_until(&format!("({dumping} and wait_event_type = 'Lock') > 0"));
    walback.kill();
    assert!(!point.wait().unwrap().success());
    db.wait_until(&format!("({dumping}) = 0"));

    let left = walback.data().join("scratch/load");
    std::fs::create_dir(&left).unwrap();
    walback.start();
    assert!(!left.exists());
    wait_for("room to be set aside for a purge", || walback.data().join("ballast").exists().then_some(()));
}
