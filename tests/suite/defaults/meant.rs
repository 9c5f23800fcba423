//! A command that can destroy good data, or fill the source's disk, must be meant.

use super::{ACCOUNTS, answering};
use crate::support::{Db, Rig, Walback, server};

#[test]
fn an_undo_needs_a_start_or_a_name() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(ACCOUNTS);
    db.psql("insert into account values (3, 'good', 0)");
    let bad = db.commit("update account set email = null");
    for flags in
        [["--table", "account"], ["--column", "email"], ["--until", "now"], ["--from-lsn", "0/0"], ["--to-xid", &bad]]
    {
        walback.undo(&flags).exits(3).says(&["no_start", "--since"]);
    }
    walback.undo(&["--table", "account", "--from-xid", &bad]).exits(0);
    assert_eq!(db.rows("account"), "(1,a,100) (2,b,100) (3,good,0)");
}

#[test]
fn a_label_is_undone_whole_or_not_at_all() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(ACCOUNTS);
    let labelled = |label: &str, id: u32| {
        db.commit(&format!("select walback.label('{label}'); update account set balance = balance + 1 where id = {id}"))
    };
    labelled("backfill", 1);
    walback.run(&["purge", "--before", "now", "--force", "--yes"]).exits(0);
    let kept = labelled("backfill", 2);
    walback.undo(&["--label", "backfill"]).exits(3).says(&["discarded"]);
    walback.run(&["export", "--label", "backfill"]).exits(4);
    walback.undo(&["--label", "backfill", "--from-xid", &kept]).exits(0);
    labelled("another", 2);
    walback.undo(&["--label", "another"]).exits(0);
    assert_eq!(db.rows("account"), "(1,a,101) (2,b,100)");
}

#[test]
fn a_group_must_leave_something_out() {
    let Rig { walback, db, cluster } = Rig::new(&format!("{ACCOUNTS} create table quiet (id int)"));
    let (copy, spare) = (walback.restored(&cluster, "copy"), Db::create(&cluster, "spare", ""));
    walback.run(&["follow", "add", "spare", "--target", &spare.url, "--load", "--paused"]).exits(0);
    let bad = db.commit("truncate account");
    for group in ["table=account op=delete", "table=quiet"] {
        walback.redo(&copy, &["--except", group]).exits(3).says(&["matches_nothing"]);
        walback.undo(&["--xid", &bad, "--except", group]).exits(3).says(&["matches_nothing"]);
    }
    walback.run(&["follow", "skip", "spare", "--table", "account", "--op", "delete"]).exits(3).says(&["matches none"]);
    for _ in 0..2 {
        walback.redo(&copy, &["--except", "table=account op=truncate"]).exits(0);
        walback.run(&["follow", "skip", "spare", "--op", "truncate"]).exits(0);
        walback.run(&["follow", "apply-up-to", "spare", "now"]).exits(0);
    }
    assert_eq!([copy.rows("account"), spare.rows("account")], ["(1,a,100) (2,b,100)"; 2]);
}

#[test]
fn a_time_that_has_not_come_or_whose_zone_is_in_doubt_is_refused() {
    let Rig { walback, db, cluster } = Rig::new(ACCOUNTS);
    let copy = walback.restored(&cluster, "copy");
    let bad = db.commit("update account set email = null");
    let soon = db.psql("select now() + interval '1 hour'");
    walback.redo(&copy, &["--stop-at", &soon]).exits(2).says(&["in the future"]);
    walback.undo(&["--from-xid", &bad, "--until", &soon]).exits(2).says(&["in the future"]);
    let request = serde_json::json!({"kind": "redo", "target": copy.url, "stop_at": soon});
    assert_eq!(walback.http("POST", "/v1/plans", &request.to_string()).1["code"], "bad_time");
    walback.run(&["log", "--until", &soon]).exits(0).says(&[&bad]);

    let until = db.psql("select now() at time zone 'UTC'");
    db.psql("insert into account values (3, 'good', 0)");
    let undo = ["undo", "--from-xid", &bad, "--until", &until, "--execute"];
    // A plan looks at the catalog, so ALTER DATABASE is known to come after that time.
    walback.run(&["undo", "--xid", &bad]).exits(0);
    for (zone, code) in [("Asia/Tokyo", 2), ("UTC", 0)] {
        db.psql(&format!("alter database live set timezone = '{zone}'"));
        answering(&walback, &undo, "y").exits(code).says(&[if code == 2 { zone } else { "complete" }]);
    }
    assert_eq!(db.rows("account"), "(1,a,100) (2,b,100) (3,good,0)");
}

#[test]
fn a_new_slot_must_be_bounded() {
    let cluster = server("max_slot_wal_keep_size = -1");
    let db = Db::create(&cluster, "live", ACCOUNTS);
    let (walback, before) = (Walback::new(&db.url), db.schema_dump());
    for words in [&["init"][..], &["init", "--dry-run"], &["serve", "--init"]] {
        walback.run(words).exits(3).says(&["ALTER SYSTEM SET max_slot_wal_keep_size", "--unbounded-slot"]);
    }
    assert_eq!((db.schema_dump(), db.psql("select count(*) from pg_replication_slots")), (before, "0".into()));
    let migration = [&cluster.bin.join("psql").display().to_string(), "-c", "alter table account drop email"];
    walback.run(&[&["rehearse", "--"], &migration[..]].concat()).exits(0);
    walback.run(&["init", "--unbounded-slot"]).exits(0);
    walback.run(&["init"]).exits(0).says(&["without limit"]);
}

#[test]
fn uninstall_needs_an_answer() {
    let Rig { mut walback, db, cluster: _cluster } = Rig::new(ACCOUNTS);
    walback.stop();
    db.wait_until("select not active from pg_replication_slots");
    walback.run(&["uninstall"]).exits(2).says(&["--yes"]);
    answering(&walback, &["uninstall"], "n").exits(3);
    assert_eq!(db.psql("select count(*) from pg_replication_slots"), "1");
    answering(&walback, &["uninstall"], "y").exits(0);
    assert_eq!(db.psql("select count(*) from pg_replication_slots"), "0");
}

#[test]
fn a_rehearsal_takes_back_nobody_elses_writes() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", ACCOUNTS);
    let (walback, psql) = (Walback::new(&db.url), cluster.bin.join("psql").display().to_string());
    let other = db.connect();
    walback
        .run(&["rehearse", "--", &psql, "-c", "delete from account"])
        .exits(3)
        .says(&["others are using", "--allow-sessions"]);
    walback.run(&["rehearse", "--allow-sessions", "--", &psql, "-c", "delete from account"]).exits(0);
    drop(other);

    // This one comes while the migration runs.
    let [started, written] = ["started", "written"].map(|name| walback.dir.path().join(name));
    let migration = format!("touch {}; until test -e {}; do sleep 0.05; done", started.display(), written.display());
    std::thread::scope(|scope| {
        let rehearsal = scope.spawn(|| walback.run(&["rehearse", "--", "/bin/sh", "-c", &migration]));
        crate::support::wait_for("the migration", || started.exists().then_some(()));
        let mut other = db.connect();
        other.batch_execute("insert into account values (3, 'c', 0)").unwrap();
        std::fs::write(&written, "").unwrap();
        rehearsal.join().unwrap().exits(3).says(&["others are using"]);
    });
    assert_eq!(db.rows("account"), "(1,a,100) (2,b,100) (3,c,0)");
}

#[test]
fn a_rehearsal_notices_a_writer_that_is_never_seen_connected() {
    let cluster = server("");
    // It writes in the rehearsal's own session, as soon as that makes anything.
    let intruder = "create function intrude() returns event_trigger language plpgsql as $$
                    begin update public.account set balance = balance + 1 where current_query() ~* 'create temp'; end $$;
                    create event trigger intrude on ddl_command_end execute function intrude()";
    let db = Db::create(&cluster, "live", &format!("{ACCOUNTS}{intruder}"));
    let psql = cluster.bin.join("psql").display().to_string();
    Walback::new(&db.url)
        .run(&["rehearse", "--", &psql, "-c", "delete from account"])
        .exits(3)
        .says(&["wrote rows while none"]);
    assert_eq!(db.psql("select count(*) from account where balance > 100"), "2");
}
