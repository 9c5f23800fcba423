//! Runs `docs/runbooks.md` as it is written, with the accidents in between.

use std::process::Command;

use crate::support::{Db, Ran, TOKEN, Walback, server};

const SHOP: &str = "create table customer (id int primary key, email text, visits int default 0);
                    insert into customer select n, n || '@example.com' from generate_series(1, 50) n;
                    create table schema_migrations (version text primary key)";
const VISIT: &str = "sql 'update customer set visits = visits + 1'";
const DAMAGE: &str = "bad=$(sql 'update customer set email = null; select pg_current_xact_id()')";

fn blocks(section: &str) -> Vec<&str> {
    section.split("```sh\n").skip(1).map(|block| block.split_once("```").unwrap().0).collect()
}

/// Runs one of `events` before each block of a runbook. Returns how many right emails and visits `database` then has.
fn follow(title: &str, events: &[&str], database: &str) -> String {
    let cluster = server("");
    let db = Db::create(&cluster, "live", SHOP);
    let mut walback = Walback::new(&db.url);
    let targets = ["recovery", "spare"].map(|name| format!("{name}={}", Db::create(&cluster, name, "").url));
    walback.env.extend([("WALBACK_NAMED_TARGET", targets.join("\n")), ("WALBACK_INIT", "1".into())]);
    walback.start();

    let sections: Vec<_> = include_str!("../../docs/runbooks.md").split("\n## ").collect();
    let steps = blocks(sections.iter().find(|section| section.starts_with(title)).unwrap());
    assert_eq!((sections.len(), steps.len()), (5, events.len()));
    let steps: String = events.iter().zip(steps).map(|(event, step)| format!("{event}\n{step}")).collect();
    let script = format!("sql() {{ \"$PSQL\" -XqAt \"$SOURCE\" -c \"$1\"; }}\n{}{steps}", blocks(sections[0]).concat());
    let mut shell = Command::new("sh");
    shell.args(["-eu", "-c", &script]).env("PSQL", cluster.bin.join("psql")).env("SOURCE", &db.url);
    Ran::of(shell.envs([("WALBACK_URL", walback.url.as_str()), ("WALBACK_TOKEN", TOKEN), ("no_proxy", "*")])).exits(0);
    Db::at(&cluster, database)
        .psql("select count(*) filter (where email = id || '@example.com'), sum(visits) from customer")
}

#[test]
fn a_bad_update() {
    let corrected = "sql \"update customer set email = 'new@example.com' where id = 1\"";
    assert_eq!(follow("A bad UPDATE", &[DAMAGE, corrected, VISIT], "live"), "49|50");
}

#[test]
fn a_bad_migration() {
    let migrate = "sql \"alter table customer drop email; insert into schema_migrations values ('2')\"";
    assert_eq!(follow("A bad migration", &[migrate, VISIT], "live"), "50|50");
}

#[test]
fn redo_and_cutover() {
    let late_point = "post /v1/points '{name: \"too-late\"}'";
    assert_eq!(
        follow("Redo and cutover", &[VISIT, &[DAMAGE, VISIT, late_point].join("\n"), VISIT], "recovery"),
        "50|150"
    );
}

#[test]
fn a_delayed_follower() {
    assert_eq!(follow("A delayed follower", &[VISIT, &[VISIT, DAMAGE].join("\n"), VISIT], "spare"), "50|150");
}
