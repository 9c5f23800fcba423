//! No secret gets into a file that need not hold it, the process list, a link or a spreadsheet.

use std::process::{Command, Stdio};

use super::ACCOUNTS;
use crate::support::{Db, Process, Ran, Rig, TOKEN, Walback, server, wait_for};

const SECRET: &str = "made-up-secret";

fn files_with_secret(walback: &Walback) -> String {
    Ran::of(Command::new("grep").args(["-rl", SECRET]).arg(walback.dir.path())).stdout
}

/// The database as a superuser whom the server asks for the password.
fn guarded(rig: &Rig, db: &Db) -> Db {
    let rules = rig.cluster.data().join("pg_hba.conf");
    let others = std::fs::read_to_string(&rules).unwrap();
    std::fs::write(rules, format!("host all keeper 127.0.0.1/32 scram-sha-256\n{others}")).unwrap();
    rig.db.psql(&format!("create role keeper superuser login password '{SECRET}'; select pg_reload_conf()"));
    wait_for("the reload", || db.as_role("keeper:wrong").try_psql("").err());
    db.as_role(&format!("keeper:{SECRET}"))
}

#[test]
fn a_targets_password_is_in_a_file_only_while_a_job_needs_it() {
    let mut rig = Rig::new(ACCOUNTS);
    let plain = rig.walback.restored(&rig.cluster, "copy");
    let (copy, walback, db) = (guarded(&rig, &plain), &mut rig.walback, &rig.db);
    walback
        .run(&["undo", "--xid", &db.commit("truncate account"), "--from-copy", &copy.url, "--execute", "--yes"])
        .exits(0);
    walback.redo(&copy, &[]).exits(0);
    plain.psql("delete from account where id = 2");
    walback.run(&["compare", "--target", &copy.url, "--repair", "--execute", "--yes"]).exits(0);
    plain.psql("delete from account where id = 2");
    db.psql("update account set balance = 1");
    walback.redo(&copy, &[]).exits(4);
    walback.run(&["set-aside", "retry"]).exits(4);
    assert_eq!(files_with_secret(walback), "");

    db.psql("insert into account values (3, 'c', 0)");
    let lock = plain.hold("lock account in exclusive mode");
    let job = walback.redo(&copy, &["--detach"]).exits(0).json()["id"].as_str().unwrap().to_owned();
    walback.kill();
    drop(lock);
    walback.start();
    walback.await_job(&job).exits(4);
    walback.kill();
    walback.start();
    plain.psql("insert into account values (2, 'b', 100)");
    walback.run(&["set-aside", "retry"]).exits(1).says(&["only in memory"]);
    walback.run(&["set-aside", "retry", "--target", &copy.url]).exits(0);
    assert_eq!((files_with_secret(walback), plain.rows("account")), (String::new(), db.rows("account")));
}

#[test]
fn no_secret_stays_in_the_process_list() {
    let mut rig = Rig::new(ACCOUNTS);
    let (source, walback) = (guarded(&rig, &rig.db), &mut rig.walback);
    walback.stop();
    let named = format!("--named-target=spare=host=localhost password={SECRET}");
    let mut serve = walback.command(&["serve", "--source", &source.url, "--token", SECRET, &named]);
    let serve = Process(serve.stderr(Stdio::null()).spawn().unwrap());
    wait_for("serve", || (walback.run(&["log", "--token", SECRET]).code == 0).then_some(()));
    let shown = std::fs::read_to_string(format!("/proc/{}/cmdline", serve.0.id())).unwrap();
    assert!(shown.contains("--source") && !shown.contains(SECRET), "{shown}");
}

#[test]
fn no_message_has_a_password() {
    let setup = format!("{ACCOUNTS} create foreign data wrapper far; create server away foreign data wrapper far");
    let Rig { walback, db, cluster } = Rig::with(&setup, &[("WALBACK_LOG", "debug")]);
    let url = Db::at(&cluster, "missing").as_role(&format!("postgres:{SECRET}")).url;
    for query in [
        format!("create user mapping for app server away options (password '{SECRET}')"),
        format!("create role bot password '{SECRET}'; grant select on account to bot"),
        format!("alter role app password '{SECRET}'; alter table account alter balance type bigint using balance * 2"),
    ] {
        db.commit(&query);
    }
    for words in [
        &["init", &url][..],
        &["init", "--exclude-table", "account", &url],
        &["init", "--source", &url],
        &["log", "--table", "account", &url],
        &["redo", "--target", &url],
        &["undo", "--since", "1s ago", "--from-copy", &url],
        &["export", "--format", "jsonl", "--op", "ddl"],
    ] {
        let Ran { stdout, stderr, .. } = walback.run(words);
        assert!(!(stdout + &stderr).contains(SECRET), "{words:?}");
    }
    assert_eq!(files_with_secret(&walback), "");
}

#[test]
fn the_data_directory_is_private_and_out_of_git() {
    let Rig { walback, db, cluster } = Rig::new(ACCOUNTS);
    let copy = walback.restored(&cluster, "copy");
    walback.undo(&["--xid", &db.commit("delete from account")]).exits(0);
    walback.redo(&copy, &[]).exits(0);
    assert_eq!(Ran::of(Command::new("find").arg(walback.data()).args(["-perm", "/077"])).exits(0).stdout, "");
    assert_eq!(std::fs::read_to_string(walback.data().join(".gitignore")).unwrap(), "*\n");
}

#[test]
fn the_consoles_link_works_once_and_for_its_own_token() {
    let Rig { walback, cluster: _cluster, .. } = Rig::new(ACCOUNTS);
    for token in [TOKEN.to_owned(), std::fs::read_to_string(walback.data().join("read-token")).unwrap()] {
        let link = walback.run(&["console", "--token", &token]).exits(0).stdout;
        assert!(!link.contains(&token));
        let body = serde_json::json!({ "code": link.trim().split_once("#code=").unwrap().1 }).to_string();
        assert_eq!(walback.http_as("", "POST", "/v1/sign-in", &body).1["token"], token);
        assert_eq!(walback.http_as("", "POST", "/v1/sign-in", &body).0, 404);
    }
    assert_eq!(walback.http_as("", "POST", "/v1/sign-in-codes", "").0, 401);
}

#[test]
fn an_exclusion_follows_its_table() {
    let setup = "alter role app replication; alter database live owner to app; set role app;
        create table card (id int primary key, number text); create table session_1 (token text); create table plain (id int);
        create table debit () inherits (card);
        create table vault (k int, secret text) partition by list (k); create table vault_1 partition of vault for values in (1)";
    let cluster = server("");
    for role in ["postgres", "app"] {
        let db = Db::create(&cluster, "live", setup).as_role(role);
        let mut walback = Walback::protect_with(&db.url, &[("WALBACK_EXCLUDE_TABLE", "Card, session_*,vault")]);
        let excluded = |walback: &Walback| walback.run(&["init", "--json"]).exits(0).json()["excluded"].to_string();
        walback.kill();
        db.psql("alter table card rename to payment; alter table session_1 rename to login; alter table vault detach partition vault_1");
        assert_eq!(excluded(&walback), r#"["public.payment","public.login","public.debit","public.vault_1"]"#);
        walback.start();
        db.psql(&format!("insert into payment values (1, '{SECRET}'); insert into login values ('{SECRET}'); insert into vault_1 values (1, '{SECRET}')"));
        assert_eq!(walback.run(&["export", "--format", "jsonl"]).exits(0).stdout, "");

        // The OIDs of a restored dump are others.
        let restored = Db::create(&cluster, "restored", "");
        restored.psql(&db.schema_dump());
        let second = Walback::new(&restored.url);
        assert_eq!(excluded(&second).matches("public.").count(), 4);
        second.run(&["uninstall", "--yes"]).exits(0);

        walback.env.retain(|(name, _)| *name != "WALBACK_EXCLUDE_TABLE");
        walback.run(&["init", "--include-table", "login", "card"]).exits(0);
        assert_eq!(excluded(&walback), r#"["public.vault_1"]"#);
        walback.stop();
        db.wait_until("select not active from pg_replication_slots");
    }
}

#[test]
fn an_export_with_no_format_writes_no_formula() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(ACCOUNTS);
    db.psql("insert into account select n, 'a-b', -n from generate_series(3, 5000) n");
    let exact = |flags: &[&str]| walback.run(&[&["export", "--table", "account"], flags].concat());
    assert_eq!(exact(&[]).exits(0).stdout, exact(&["--format", "csv"]).exits(0).stdout);
    db.psql("insert into account values (0, '=1+1', 0)");
    let out = walback.dir.path().join("out");
    for flags in [&[][..], &["--as-of", "now"], &["--offline"], &["--follow"], &["--out", out.to_str().unwrap()]] {
        assert_eq!(exact(flags).exits(3).says(&["--format csv", "--spreadsheet"]).stdout, "");
    }
    assert_eq!(std::fs::read_dir(out).unwrap().count(), 0);
    assert_eq!(walback.http("GET", "/v1/export?table=account", "").1["code"], "formula");
    exact(&["--format", "csv"]).exits(0).says(&[",=1+1,"]);
    exact(&["--spreadsheet"]).exits(0).says(&["\"'=1+1\""]);
}
