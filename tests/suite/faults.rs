//! Damage to the data directory, and sources that are out of the ordinary. The journal ends equal to the source, or
//! with a named gap.

use std::fs;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::link::Link;
use crate::support::{Db, Ran, Rig, Walback, big_table, server, wait_for};

const TABLE: &str = "create table t (id int primary key, v text); insert into t values (1, 'a')";

fn only_file(walback: &Walback, dir: &str, extension: &str) -> PathBuf {
    let files = fs::read_dir(walback.data().join(dir)).unwrap().map(|entry| entry.unwrap().path());
    let [file] = files.filter(|file| file.extension().unwrap() == extension).collect::<Vec<_>>().try_into().unwrap();
    file
}

fn flip(file: &PathBuf, offset: u64) {
    use std::os::unix::fs::FileExt;
    let (file, mut byte) = (fs::OpenOptions::new().read(true).write(true).open(file).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).and_then(|()| file.write_all_at(&[byte[0] ^ 1], offset)).unwrap();
}

/// Returns a transaction, and an offset in the segment that lies inside its rows.
fn journaled(Rig { walback, db, .. }: &Rig) -> (String, u64) {
    walback.get("/v1/status");
    let start = only_file(walback, "segments", "seg").metadata().unwrap().len();
    let xid = db.commit("insert into t select n, md5(n::text) from generate_series(2, 1000) n");
    walback.get("/v1/status");
    (xid, start + 5000)
}

#[track_caller]
fn assert_carries_on(Rig { walback, db, .. }: &Rig, lost: &str) {
    wait_for("the gap", || walback.get("/v1/status")["gaps"].get(0).cloned());
    walback.undo(&["--xid", lost]).exits(3);
    let start = walback.get("/v1/status")["gaps"][0]["from_lsn"].as_str().unwrap().to_owned();
    walback.undo(&["--table", "t", "--from-lsn", &start]).exits(3).says(&["has a gap"]);
    wait_for("a new copy", || walback.get("/v1/status")["tables"][0]["rebuildable_since"].as_str().map(drop));
    let before = db.contents();
    walback.undo(&["--xid", &db.commit("truncate t")]).exits(0);
    assert_eq!(db.contents(), before);
}

#[test]
fn a_flipped_byte_is_a_gap_whether_verify_or_a_reader_meets_it() {
    for finder in ["verify", "export"] {
        let mut rig = Rig::new(TABLE);
        let (lost, offset) = journaled(&rig);
        rig.walback.run(&["verify"]).exits(0).says(&["1 segment and 1 table copy", "0 faults"]);
        flip(&only_file(&rig.walback, "segments", "seg"), offset);
        assert!(!rig.walback.run(&[finder]).exits(1).stdout.contains("insert"));
        rig.walback.run(&["status"]).says(&["GAP", ".seg is damaged"]);
        assert_carries_on(&rig, &lost);
        rig.walback.kill();
        rig.walback.run(&["verify"]).exits(1).says(&["DAMAGED"]);
        rig.walback.start();
        assert_carries_on(&rig, &lost);
    }
}

#[test]
fn a_torn_tail_that_was_acknowledged_is_a_gap() {
    let mut rig = Rig::new(TABLE);
    let (lost, offset) = journaled(&rig);
    rig.db.wait_until(&format!("select confirmed_flush_lsn >= '{}' from pg_replication_slots", rig.db.lsn()));
    rig.walback.kill();
    fs::OpenOptions::new()
        .write(true)
        .open(only_file(&rig.walback, "segments", "seg"))
        .unwrap()
        .set_len(offset)
        .unwrap();
    rig.walback.start();
    assert_carries_on(&rig, &lost);
}

#[test]
fn the_index_and_a_damaged_copy_are_made_anew() {
    let mut rig = Rig::new(TABLE);
    let index = rig.walback.data().join("index");
    let bad = rig.db.commit("insert into t values (2, 'b')");
    rig.walback.kill();
    fs::write(index.join("db"), "rubbish").unwrap();
    rig.walback.start();
    rig.walback.run(&["show", &bad]).exits(0);
    rig.walback.kill();
    fs::remove_dir_all(index).unwrap();
    rig.walback.start();
    rig.walback.undo(&["--xid", &bad]).exits(0);

    let copy = only_file(&rig.walback, "copies", "copy");
    flip(&copy, copy.metadata().unwrap().len() - 6);
    assert_eq!(rig.walback.run(&["verify", "--json"]).exits(1).json()["gaps"], json!([]));
    wait_for("a new copy", || rig.walback.get("/v1/status")["tables"][0]["rebuildable_since"].as_str().map(drop));
    rig.walback.undo(&["--xid", &rig.db.commit("truncate t")]).exits(0);
    assert_eq!(rig.db.rows("t"), "(1,a)");
}

#[test]
fn a_short_sender_timeout_does_not_cut_a_huge_transaction_off() {
    let cluster = server("wal_sender_timeout = 2s");
    let db = Db::create(&cluster, "live", &big_table(0));
    let walback = Walback::protect(&db);
    let xid = db.commit("insert into big (id, b) select n, repeat(md5(n::text), 4) from generate_series(1, 600000) n");
    assert_eq!(walback.get(&format!("/v1/report?xid={xid}"))["tables"][0]["inserts"], 600_000);
    assert_eq!(walback.get("/v1/status")["gaps"], json!([]));
}

#[test]
fn an_epoch_above_zero_and_prepared_transactions() {
    let mut cluster = server("max_prepared_transactions = 2");
    cluster.stop(Signal::SIGINT);
    assert!(cluster.as_owner("pg_resetwal").args(["-e", "3"]).arg(cluster.data()).output().unwrap().status.success());
    cluster.start().unwrap();
    let db = Db::create(&cluster, "live", TABLE);
    let walback = Walback::protect(&db);
    let bad = db.psql("begin; alter table t drop v; select pg_current_xact_id(); prepare transaction 'bad'");
    db.psql("begin; create table never (); prepare transaction 'never'");
    assert_eq!(walback.get("/v1/transactions")["items"], json!([]));
    db.psql("commit prepared 'bad'; rollback prepared 'never'; insert into t values (2)");
    let bad: u64 = bad.parse().unwrap();
    assert_eq!((bad >> 32, walback.all("/v1/transactions?op=ddl").len()), (3, 1));
    walback.undo(&["--xid", &(bad as u32).to_string()]).exits(0).says(&["bring back column"]);
    assert_eq!(db.rows("t"), "(1,a) (2,)");
}

#[test]
fn a_latin1_database() {
    let cluster = server("");
    Db::at(&cluster, "postgres").psql("create database live encoding LATIN1 template template0");
    let db = Db::at(&cluster, "live");
    db.psql("create table größe (id int primary key, süß text); insert into größe values (1, 'Ärger'), (2, 'ÿ')");
    let (before, walback) = (db.contents(), Walback::protect(&db));
    walback
        .undo(&["--xid", &db.commit("delete from größe where id = 1; alter table größe drop süß")])
        .exits(0)
        .says(&["Ärger"]);
    assert_eq!(db.contents(), before);
}

#[test]
fn a_sql_ascii_database_gets_its_bytes_back_or_a_refusal() {
    let cluster = server("");
    Db::at(&cluster, "postgres").psql("create database live encoding SQL_ASCII template template0");
    let db = Db::at(&cluster, "live");
    let bytes = || db.psql("select string_agg(encode(raw(v), 'hex'), ' ' order by id) from t");
    db.psql(
        r"create function raw(text) returns bytea language sql as $$ select convert_to($1, 'SQL_ASCII') $$;
          create table t (id int primary key, v text unique); insert into t values (1, E'\xff\xc4rger'), (2, 'süß')",
    );
    let (before, walback) = (bytes(), Walback::protect(&db));
    assert_eq!(before, "ffc472676572 73c3bcc39f");
    for damage in [r"update t set v = E'\xfe' || id", "delete from t", "alter table t drop v", "drop table t"] {
        let bad = db.commit(damage);
        if damage.starts_with("update") {
            walback.undo(&["--xid", &bad, "--where", "id = 1"]).exits(3).says(&["has no equivalent in UTF-8"]);
        }
        walback.undo(&["--xid", &bad]).exits(0);
        assert_eq!(bytes(), before);
    }
    let bad = db.commit("delete from t");
    db.psql(r"insert into t values (3, E'\xff\xc4rger')");
    walback.undo(&["--xid", &bad]).exits(3).says(&["t_v_key"]);
    assert_eq!(walback.get("/v1/status")["gaps"], json!([]));
}

#[test]
fn a_value_of_100_mb() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(TABLE);
    db.psql("update t set v = repeat('0123456789', 10000000)");
    walback.undo(&["--xid", &db.commit("delete from t")]).exits(0);
    assert_eq!(db.psql("select v = repeat('0123456789', 10000000) from t"), "t");
}

#[test]
fn a_connection_that_stalls_in_silence_is_replaced() {
    let cluster = server("wal_sender_timeout = 2s");
    let db = Db::create(&cluster, "live", TABLE);
    let link = Link::to(&cluster);
    let walback = Walback::protect(&Db::from_url(&link.url(&db)));
    link.stall();
    let (bad, lsn) = (db.commit("delete from t"), db.lsn());
    db.wait_until(&format!("select confirmed_flush_lsn >= '{lsn}' from pg_replication_slots"));
    walback.undo(&["--xid", &bad]).exits(0);
    assert_eq!((db.rows("t"), &walback.get("/v1/status")["gaps"]), ("(1,a)".into(), &json!([])));
}

/// From 17 on the slot follows to the standby. Before, it is lost, and that is a gap.
#[test]
fn a_failover_keeps_the_journal_unless_the_standby_was_behind() {
    for is_behind in [false, true] {
        let (mut primary, mut standby) = (server("hot_standby_feedback = on"), crate::support::unstarted_server());
        let old = Db::create(&primary, "live", TABLE);
        let (mut walback, keeps_slot) = (Walback::protect(&old), old.version() >= 17);
        fs::remove_dir_all(standby.data()).unwrap();
        let mut backup = standby.as_owner("pg_basebackup");
        Ran::of(backup.args(["-RCN", "-Sstandby", "-cfast", "-d", &old.url, "-D"]).arg(standby.data())).exits(0);
        let syncing = if keeps_slot { "sync_replication_slots = on" } else { "" };
        let settings = format!("primary_conninfo = '{}'\nprimary_slot_name = 'standby'\n{syncing}", old.url);
        fs::write(standby.data().join("postgresql.auto.conf"), settings).unwrap();
        standby.start().unwrap();
        let new = Db::at(&standby, "live");
        let caught_up = || {
            new.wait_until(&format!(
                "select pg_last_wal_replay_lsn() >= '{}'",
                old.psql("select pg_current_wal_flush_lsn()")
            ))
        };
        let bad = old.commit("update t set v = 'bad'");
        wait_for("the slot to be synced", || {
            // It is kept only once the primary's has moved past where the standby began.
            let is_synced =
                !keeps_slot || new.psql("select count(*) from pg_replication_slots where not temporary") == "1";
            old.psql(if is_synced { "" } else { "select pg_current_xact_id(); select pg_log_standby_snapshot()" });
            walback.get("/v1/status");
            is_synced.then_some(())
        });
        walback.kill();
        caught_up();
        new.psql("select pg_promote()");
        if is_behind {
            old.psql("insert into t values (7, 'only on the old primary')");
            walback.start();
            walback.get("/v1/status");
            walback.kill();
        }
        primary.stop(Signal::SIGQUIT);
        new.psql("insert into t values (2, 'b'); select pg_switch_wal(); checkpoint");

        walback.source = format!("{},127.0.0.1:{}/live", old.url.trim_end_matches("/live"), standby.port);
        walback.launch();
        if is_behind {
            walback.undo(&["--xid", &bad]).exits(1).says(&["gone back in time"]);
        } else if keeps_slot {
            walback.undo(&["--xid", &bad]).exits(0);
            walback.kill();
            walback.start();
            walback.undo(&["--xid", &new.commit("drop table t")]).exits(0);
            assert_eq!((new.rows("t"), &walback.get("/v1/status")["gaps"]), ("(1,a) (2,b)".into(), &json!([])));
        } else {
            walback.undo(&["--xid", &bad]).exits(1).says(&["is gone"]);
            walback.run(&["init"]).exits(0);
            assert_carries_on(&Rig { walback, db: new, cluster: standby }, &bad);
        }
    }
}

#[test]
fn a_panic_in_a_background_thread_ends_serve() {
    let mut rig = Rig::new("create table t (id int); insert into t values (1)");
    // The copier expects a definition, and the rewrite makes it ask for one.
    rig.db.psql(
        "alter function walback.describe rename to original;
         create function walback.describe(rels oid[]) returns jsonb language sql
           as $$ select walback.original(rels) where current_setting('application_name') <> 'walback' $$;
         alter table t add luck float default random()",
    );
    rig.walback.await_exit().exits(1).says(&["the copying of tables stopped on a fault"]);
}

#[test]
fn a_file_that_cannot_be_used_is_named() {
    let mut rig = Rig::new("");
    let audit = rig.walback.data().join("audit.jsonl");
    std::fs::create_dir(&audit).unwrap();
    rig.walback.run(&["point", "create", "first"]).exits(1).says(&[audit.to_str().unwrap()]);
    rig.walback.kill();
    let segment = rig.walback.data().join("segments/0000000009.seg");
    std::fs::create_dir(&segment).unwrap();
    rig.walback.run(&["serve"]).exits(1).says(&[segment.to_str().unwrap()]);
}
