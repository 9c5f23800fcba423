//! Finding work, and saying which to undo.

use crate::support::{Db, Rig, Walback, server};

const TABLES: &str = r#"create table doc (id int primary key, tenant int, v text); create table "Note" (id int primary key);
    create schema old; create table old.twin (n int); create table public.twin (n int);
    create table tree (n int) partition by list (n); create table tree_1 partition of tree default"#;

fn logged(walback: &Walback, flags: &[&str]) -> Vec<String> {
    let page = walback.run(&[&["log", "--json", "--reverse"], flags].concat()).exits(0).json();
    page["items"].as_array().unwrap().iter().map(|txn| txn["xid"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn every_flag_picks_its_transactions() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(TABLES);
    let x = [
        db.commit("insert into doc values (1, 7, 'a'), (2, 8, 'b')"),
        db.commit(r#"update doc set v = 'x' where id = 1; insert into "Note" values (1)"#),
        db.commit("update doc set tenant = 9 where id = 2"),
        db.commit("select pg_replication_origin_create('feed'); select pg_replication_origin_session_setup('feed'); insert into tree values (1)"),
        db.commit("delete from doc where id = 1"),
        db.commit("truncate old.twin"),
        db.commit("create index on doc (v)"),
    ];
    let third = walback.run(&["show", &x[2], "--json"]).json();
    let (time, lsn) = (third["time"].as_str().unwrap(), third["lsn"].as_str().unwrap());
    let cases: &[(&[&str], &[usize])] = &[
        (&[], &[0, 1, 2, 3, 4, 5, 6]),
        (&["--since", time, "--op", "update", "--op", "delete"], &[2, 4]),
        (&["--until", time, "--table", "DOC"], &[0, 1, 2]),
        (&["--since", "5 min ago", "--from-lsn", &lsn.to_lowercase(), "--to-lsn", lsn], &[2]),
        (&["--xid", &x[4], "--xid", &x[0]], &[0, 4]),
        (&["--from-xid", &x[1], "--to-xid", &x[3]], &[1, 2, 3]),
        (&["--table", "Note"], &[1]),
        (&["--table", r#"public."Note""#, "--table", "tree"], &[1, 3]),
        (&["--table", "*.tw?n"], &[5]),
        (&["--column", "v"], &[1]),
        (&["--table", "doc", "--where", "tenant = 8"], &[0, 2]),
        (&["--origin", "feed"], &[3]),
        (&["--op", "ddl", "--table", "doc"], &[6]),
        (&["--table", "doc", "--except", "where='tenant = 7'", "--except", "op=ddl"], &[0, 2]),
        (&["--op", "update", "--except", "column=doc.v"], &[2]),
    ];
    for (flags, expected) in cases {
        assert_eq!(logged(&walback, flags), expected.iter().map(|at| x[*at].clone()).collect::<Vec<_>>(), "{flags:?}");
    }
    for order in ["newest", "oldest"] {
        assert_eq!(walback.all(&format!("/v1/transactions?limit=2&order={order}")).len(), x.len());
    }
    walback.run(&["show", &x[1]]).exits(0).says(&["id=1", "v: 'a' -> 'x'"]);
}

#[test]
fn a_mistake_is_named_and_changes_nothing() {
    let Rig { mut walback, db, cluster: _cluster } = Rig::new(TABLES);
    let bad = db.commit("insert into doc values (1, 7, 'a'), (2, 7, 'b')");
    let cases: &[(&[&str], i32, &[&str])] = &[
        (&[], 2, &["needs a selection"]),
        (&["--table", "dco"], 2, &["no table dco", "hint"]),
        (&["--table", "twin"], 2, &["old.twin, public.twin"]),
        (&["--column", "doc.tenat"], 2, &["did you mean tenant?"]),
        (&["--since", "yesterdy"], 2, &["is not a time", "15m ago"]),
        (&["--since", "14:02"], 2, &["names no time zone"]),
        (&["--since", "1m ago", "--until", "2m ago"], 2, &["ends before it starts"]),
        (&["--from-lsn", "16B3748"], 2, &["is not an LSN", "0/16B3748"]),
        (&["--xid", "12x"], 2, &["not a transaction id"]),
        (&["--op", "upsert"], 2, &["insert, update, delete"]),
        (&["--xid", &bad, "--where", "tenat = 7"], 2, &["tenat", "does not exist"]),
        (&["--xid", &bad, "--where", "true); delete from doc; select (1"], 2, &["cannot be evaluated"]),
        (&["--xid", &bad, "--where", "lo_create(0) > 0 and nextval('nothing') > 0"], 2, &["cannot be evaluated"]),
        (&["--xid", &bad, "--except", "tabel=doc"], 2, &["unknown field `tabel`"]),
        (&["--xid", &bad, "--except", "xid=99999"], 2, &["99999 is not in the journal"]),
        (&["--xid", &bad, "--delta", "doc.v"], 2, &["the column is text"]),
        (&["--xid", &bad, "--resolver", "doc=nothing"], 2, &["create function nothing("]),
        (&["--xid", &bad, "--xid", "99999"], 3, &["99999"]),
        (&["--from-xid", &bad, "--table", "tree"], 3, &["nothing_selected"]),
        (&["--xid", &bad, "--max-rows", "1"], 3, &["would write 2 rows", "--max-rows allows 1"]),
        (&["--tabel", "doc"], 2, &["--tabel"]),
    ];
    for (flags, code, words) in cases {
        assert!(walback.undo(flags).exits(*code).says(words).json()["error"]["code"].is_string());
    }
    walback.run(&["undo", "--xid", &bad, "--execute"]).exits(2).says(&["--yes"]);
    assert_eq!(db.rows("doc"), "(1,7,a) (2,7,b)");

    walback.env.push(("TZ", "XYZ-2".into()));
    walback.run(&["log", "--until", "2020-05-01 14:02"]).exits(0).says(&["is 2020-05-01T12:02:59.999999Z"]);
}

#[test]
fn values_cannot_drive_the_terminal() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(TABLES);
    let xid = db.commit(r"insert into doc values (1, 1, e'\x1b[2Jgone\nline')");
    for ran in [walback.run(&["show", &xid]), walback.run(&["undo", "--xid", &xid])] {
        assert!(!ran.says(&[r"gone\nline"]).stdout.contains('\x1b'));
    }
}

#[test]
fn the_two_sides_of_many_changes_are_paired_without_a_nested_loop() {
    let cluster = server("shared_preload_libraries = auto_explain\nauto_explain.log_nested_statements = on");
    let db = Db::create(&cluster, "live", "create table t as select id, 10 as v from generate_series(1, 500) id");
    let walback = Walback::protect(&db);
    let bad = db.commit("update t set v = case when id <= 7 then 1 else 9 end");
    db.psql("alter database live set auto_explain.log_min_duration = 0");
    assert_eq!(walback.undo(&["--xid", &bad, "--where", "new.v < old.v / 2"]).exits(0).json()["rows"], 7);
    let log = std::fs::read_to_string(cluster.dir.path().join("postgres.log")).unwrap();
    let joins = |kind: &str| log.lines().filter(|line| line.contains(kind) && line.contains("old.walback_n")).count();
    assert_eq!((joins("Hash Cond") + joins("Merge Cond") > 0, joins("Join Filter")), (true, 0));
}
