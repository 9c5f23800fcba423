//! Each kind of evidence as people keep it, and what is wrong with some.

use std::fs;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Unprotected, archive_all, base_backup, copy_of, unprotected_server, wal_folder};
use crate::support::{Db, Ran, assert_same, wait_for};

const SHOP: &str = "create table customer (id int primary key, email text, visits int default 0);
                    insert into customer values (1, 'ada@example.com'), (2, 'bo@example.com')";
const BAD: &str = "update customer set email = null";

fn files_of(dir: &str) -> String {
    Ran::of(Command::new("sh").args([
        "-c",
        "find \"$0\" -type f -exec cksum {} + -printf '%p %T@ %u %m\n' | sort",
        dir,
    ]))
    .exits(0)
    .stdout
}

#[test]
fn a_compressed_tar_backup_and_a_restore_command_serve_and_stay_as_they_are() {
    let rig = Unprotected::new(SHOP);
    let space = rig.cluster.dir.path().join("space");
    Ran::of(rig.cluster.as_owner("/bin/mkdir").arg(&space)).exits(0);
    rig.db.psql(&format!(
        "create tablespace far location '{}'; alter table customer set tablespace far",
        space.display()
    ));
    let tar = base_backup(&rig.cluster, "tar with a space", &["-Ft", "-z"]);
    let sound = rig.db.everything();
    let bad = rig.db.commit(BAD);
    archive_all(&rig.cluster);
    let packed = rig.cluster.dir.path().join("packed").display().to_string();
    Ran::of(Command::new("sh").args([
        "-c",
        "cp -r \"$0\" \"$1\" && gzip -1 \"$1\"/*",
        &wal_folder(&rig.cluster),
        &packed,
    ]))
    .exits(0);
    let kept = [&tar, &packed].map(|dir| files_of(dir));

    rig.with(&["--backup", &tar, "--wal", &packed], &["--xid", &bad, "--dry-run"]).exits(0).says(&["rolled back"]);
    let fetch = format!("gunzip < {packed}/%f.gz > %p");
    let ran = rig.with(&["--backup", &tar, "--restore-command", &fetch], &["--xid", &bad, "--execute", "--yes"]);
    ran.exits(0).says(&["is complete: 2 rows", "walback init --source"]);
    assert_same(&rig.db.everything(), &sound);
    assert_eq!([&tar, &packed].map(|dir| files_of(dir)), kept);
    // The first backup would replay the tablespace's creation.
    rig.preview(&["--xid", &bad]).exits(1).says(&["a tablespace was created after the backup"]);
}

#[test]
fn evidence_that_cannot_serve_gets_a_clear_error() {
    let rig = Unprotected::new(SHOP);
    let between = archive_all(&rig.cluster);
    let bad = rig.db.commit(BAD);
    archive_all(&rig.cluster);
    let (damaged, wal) = (rig.db.everything(), wal_folder(&rig.cluster));
    let code = |backup: &str, wal: &str| {
        let ran = rig.with(&["--backup", backup, "--wal", wal], &["--xid", &bad, "--json", "--execute", "--yes"]);
        assert!([1, 2].contains(&ran.code), "{}", ran.stdout);
        ran.json()["error"]["code"].as_str().unwrap().to_owned()
    };
    assert_eq!(code(&base_backup(&rig.cluster, "late", &[]), &wal), "backup_too_new");
    assert_eq!(code(&wal, &wal), "bad_evidence");
    assert_eq!(code(&rig.backup, "/nonexistent"), "bad_evidence");
    let other = unprotected_server();
    assert_eq!(code(&base_backup(&other, "backup", &[]), &wal), "another_cluster");
    for (file, from, to, wanted) in
        [("PG_VERSION", "1", "2", "wrong_version"), ("backup_label", "TIMELINE: 1", "TIMELINE: 2", "timeline_changed")]
    {
        let path = format!("{}/{file}", rig.backup);
        let text = fs::read_to_string(&path).unwrap();
        fs::write(&path, text.replacen(from, to, 1)).unwrap();
        assert_eq!(code(&rig.backup, &wal), wanted);
        fs::write(&path, text).unwrap();
    }
    fs::remove_file(format!("{wal}/{between}")).unwrap();
    rig.preview(&["--xid", &bad]).exits(1).says(&[&format!("the WAL file {between} is missing")]);

    let broken = ["--backup", &rig.backup, "--restore-command", "fetch-wal %f %p"];
    rig.with(&broken, &["--xid", &bad]).exits(2).says(&["cannot be run", "fetch-wal"]);
    rig.preview(&["--table", "customer"]).exits(2).says(&["where the bad work starts", "--list"]);
    rig.preview(&["--xid", &bad, "--user", "app"]).exits(3).says(&["cannot select by --user"]);
    rig.with(&["--before", &rig.db.url], &["--table", "customer"]).exits(2).says(&["it is the source itself"]);
    let copy = copy_of(&rig.cluster, "earlier", false);
    rig.with(&["--before", &copy], &[]).exits(2).says(&["needs a selection"]);
    rig.with(&["--before", &copy], &["--xid", &bad]).exits(2).says(&["no transactions"]);
    rig.with(&["--before", &rig.cluster.url("postgres")], &["--table", "customer"])
        .exits(3)
        .says(&["another database"]);
    assert_same(&rig.db.everything(), &damaged);
}

#[test]
fn the_wal_is_followed_through_a_promotion() {
    let mut rig = Unprotected::new(SHOP);
    let bad = rig.db.commit(BAD);
    rig.cluster.stop(Signal::SIGINT);
    fs::write(rig.cluster.data().join("standby.signal"), "").unwrap();
    fs::write(rig.cluster.data().join("postgresql.auto.conf"), "hot_standby = on").unwrap();
    rig.cluster.start().unwrap();
    rig.db.psql("select pg_promote()");
    let worse = rig.db.commit("delete from customer where id = 2");
    rig.db.psql("update customer set visits = 1");
    archive_all(&rig.cluster);
    rig.rescue(&["--xid", &bad, &worse]).exits(0);
    assert_eq!(rig.db.rows("customer"), "(1,ada@example.com,1) (2,bo@example.com,0)");
}

#[test]
fn the_list_puts_what_destroys_first_and_its_commands_work() {
    let rig = Unprotected::new(&format!(
        "{SHOP}; create table old (id int primary key); create table log (id int); create table wide (id int primary key, gone text);
         insert into old values (1); insert into log values (1); insert into wide values (1, 'x')"
    ));
    let bad = ["drop table old", "truncate log", "alter table wide drop gone", BAD].map(|sql| rig.db.commit(sql));
    rig.db.commit("update customer set visits = 1 where id = 1");
    let found = rig.preview(&["--list", "--json"]).exits(0).json();
    let items = found["items"].as_array().unwrap();
    let ddl = |xid: &String| items.iter().find(|own| own["xid"] == **xid).unwrap()["ddl"][0].clone();
    assert_eq!(
        [0, 1, 2].map(|at| ddl(&bad[at])),
        ["DROP TABLE public.old", "TRUNCATE public.log", "ALTER TABLE public.wide DROP COLUMN gone"]
    );
    assert_eq!(
        (&items[3]["xid"], &items[3]["tables"][0]["updates"], items.len()),
        (&bad[3].as_str().into(), &2.into(), 5)
    );
    rig.preview(&["--list", "--table", "log"]).exits(0).says(&["TRUNCATE public.log", &format!("--xid {}", bad[1])]);

    let dropped = items.iter().find(|own| own["xid"] == *bad[0]).unwrap();
    let words: Vec<&str> = dropped["command"].as_str().unwrap().split(' ').skip(2).collect();
    rig.with(&words, &["--execute", "--yes"]).exits(0);
    assert_eq!(rig.db.rows("old"), "(1)");
}

#[test]
fn scratch_servers_go_with_an_interrupt_or_a_kill() {
    let rig = Unprotected::new(SHOP);
    let bad = rig.db.commit(BAD);
    // It waits for this lock while its servers are running.
    let _lock = rig.db.hold("lock table pg_catalog.pg_policy");
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let mut command = rig.command(&["--backup", &rig.backup, "--wal", &wal_folder(&rig.cluster)], &["--xid", &bad]);
        let mut rescue = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let server = wait_for("a scratch server", || {
            let dir = fs::read_dir(rig.scratch()).ok()?.next()?.ok()?.path();
            let mut files = fs::read_dir(dir).ok()?.flatten().map(|entry| entry.path().join("postmaster.pid"));
            files.find_map(|file| fs::read_to_string(file).ok())?.lines().next()?.parse::<i32>().ok()
        });
        kill(Pid::from_raw(rescue.id() as i32), signal).unwrap();
        assert!(!rescue.wait().unwrap().success());
        let is_empty = || fs::read_dir(rig.scratch()).unwrap().count() == 0;
        assert!(signal == Signal::SIGKILL || is_empty());
        let has_ended = || fs::read_to_string(format!("/proc/{server}/cmdline")).unwrap_or_default().is_empty();
        wait_for("the cleaning up", || (is_empty() && has_ended()).then_some(()));
    }
}

#[test]
fn one_copy_gives_back_what_is_selected_and_never_says_complete() {
    let rig = Unprotected::new(&format!("{SHOP}; create table other as select 1 as n"));
    let copy = copy_of(&rig.cluster, "earlier", true);
    rig.db.psql(&format!(
        "{BAD}; update customer set visits = 5; insert into customer values (3, 'cy'); update other set n = 2"
    ));
    let flags = ["--table", "customer", "--column", "email", "--where", "id = 1", "--execute", "--yes"];
    rig.with(&["--before", &copy], &flags).exits(4).says(&["one copy cannot tell"]);
    assert_eq!(rig.db.rows("customer"), "(1,ada@example.com,5) (2,,5) (3,cy,0)");
    assert_eq!(rig.db.rows("other"), "(2)");
    assert_eq!(Db::from_url(&copy).rows("customer"), "(1,ada@example.com,0) (2,bo@example.com,0)");
}

#[test]
fn the_commands_of_the_manual_run() {
    let rig = Unprotected::new(SHOP);
    let (sound, before) = (rig.db.everything(), copy_of(&rig.cluster, "earlier", false));
    let page = include_str!("../../../docs/rescue.md");
    for block in page.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0) {
        let bad = rig.db.commit(BAD);
        let script = block.replace("/backups/base", &rig.backup).replace("/backups/wal", &wal_folder(&rig.cluster));
        let script = format!("walback() {{ \"$BIN\" \"$@\" --yes; }}\n{}", script.replace("8841", &bad));
        let (walback, mut shell) = (rig.walback.command(&[]), Command::new("sh"));
        shell.args(["-ec", &script]).envs(walback.get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell
            .env("BIN", walback.get_program())
            .env("BEFORE", &before)
            .env("AFTER", copy_of(&rig.cluster, "later", false));
        Ran::of(&mut shell).exits(0);
        assert_same(&rig.db.everything(), &sound);
    }
}
