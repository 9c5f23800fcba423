//! What the event triggers add to a command, in catalogs of two sizes.

use crate::measure::*;
use crate::support::{Db, Walback};

const COLUMNS: &str = "id serial primary key, name text not null, email text unique, made timestamptz default now()";

const AMONG_TABLES: [(&str, &str); 7] = [
    ("CREATE TABLE", "create table s1.fresh (id serial primary key, name text)"),
    ("ADD COLUMN", "alter table s1.t1 add spare int"),
    ("DROP COLUMN", "alter table s1.t1 drop email"),
    ("CREATE INDEX", "create index on s1.t1 (name)"),
    ("GRANT", "grant select on s1.t1 to app"),
    ("DROP TABLE", "drop table s1.t1"),
    ("a temporary table, made and dropped", "create temp table scratch (n int); drop table scratch"),
];

const AMONG_PARTITIONS: [(&str, &str); 4] = [
    ("CREATE TABLE PARTITION OF", "create table event_0 partition of event for values in (0)"),
    ("DETACH PARTITION", "alter table event detach partition event_1"),
    ("DROP TABLE of a partition", "drop table event_1"),
    ("ADD COLUMN to all", "alter table event add spare int"),
];

fn each(count: u32, statement: &str) -> String {
    (1..=count).map(|number| statement.replace('#', &number.to_string())).collect()
}

/// Every command is rolled back. It is timed as the first of a new connection, and then in one that has run it before.
fn compare(title: &str, setup: &str, commands: &[(&str, &str)]) {
    let cluster = durable_server();
    let dbs = ["unprotected", "protected"].map(|name| Db::create(&cluster, name, &format!("{setup} analyze")));
    let walback = Walback::protect(&dbs[1]);
    drained(&walback);
    println!("{title:40} {:>25} {:>25}", "first, ms: plain, protected", "later, ms: plain, protected");
    for (name, command) in commands {
        let (mut first, mut later) = <([Readings; 2], [Readings; 2])>::default();
        for _ in 0..3 * rounds() {
            for (at, db) in dbs.iter().enumerate() {
                let mut client = db.connect();
                let mut time = || {
                    client.batch_execute("rollback; begin").unwrap();
                    1000.0 * seconds(|| client.batch_execute(command).unwrap())
                };
                first[at].0.push(time());
                later[at].0.extend([time(), time(), time()]);
            }
        }
        let medians = first.iter().chain(&later).map(|readings| format!("{:13.1}", readings.median()));
        println!("  {name:38}{}", medians.collect::<String>());
    }
    memory(&walback);
}

pub fn run() {
    let tenant: String = (1..=10).map(|table| format!("create table s#.t{table} ({COLUMNS});")).collect();
    for tenants in [30, 300] {
        compare(
            &format!("Among {tenants}0 tables"),
            &each(tenants, &format!("create schema s#; {tenant}")),
            &AMONG_TABLES,
        );
    }
    for count in [30, 300] {
        let parent = "create table event (id int, day int, note text, primary key (id, day)) partition by list (day);";
        let partitions = each(count, "create table event_# partition of event for values in (#);");
        compare(&format!("With {count} partitions"), &format!("{parent} {partitions}"), &AMONG_PARTITIONS);
    }
}
