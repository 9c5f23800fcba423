//! Points, redos, maps, set-aside changes and followers.

mod compare;
mod crossing;
mod followers;
mod maps;
mod nodes;
mod peers;
mod points;
mod set_aside;
mod starts;
pub mod two_way;
mod unlogged;

use std::process::Stdio;

use crate::support::{Cluster, Db, Process};

const ITEMS: &str = "create table item (id serial primary key, name text unique, n int default 0);
                     insert into item (name) values ('a'), ('b'), ('c')";

/// True whenever a reader sees only whole pgbench transactions.
const BALANCED: &str = "select (select sum(abalance) from pgbench_accounts) = all (values
    ((select sum(bbalance) from pgbench_branches)), ((select coalesce(sum(delta), 0) from pgbench_history)))";

/// Runs until it is dropped.
fn pgbench(db: &Db, rate: &str) -> Process {
    let mut command = db.tool("pgbench");
    Process(
        command
            .args(["-n", "-c3", "-T900", "-R", rate, &db.url])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    )
}

fn await_traffic(db: &Db, transactions: u64) {
    let written = db.psql("select count(*) from pgbench_history");
    db.wait_until(&format!("select count(*) > {written} + {transactions} from pgbench_history"));
}

fn stop_traffic(db: &Db, pgbench: Process) {
    drop(pgbench);
    db.wait_until("select count(*) = 0 from pg_stat_activity where application_name = 'pgbench'");
}

/// A physical backup of the server, as a standby with these settings that has yet to be started.
fn base_backup(of: &Cluster, settings: &str) -> Cluster {
    let backup = crate::support::unstarted_server();
    std::fs::remove_dir_all(backup.data()).unwrap();
    let mut command = backup.as_owner("pg_basebackup");
    assert!(
        command
            .args(["-N", "-c", "fast", "-d", &of.url("postgres"), "-D"])
            .arg(backup.data())
            .status()
            .unwrap()
            .success()
    );
    let mut shell = backup.as_owner("/bin/sh");
    let script = "touch \"$1/standby.signal\"; echo \"$2\" >> \"$1/postgresql.auto.conf\"";
    assert!(shell.args(["-c", script, "sh"]).arg(backup.data()).arg(settings).status().unwrap().success());
    backup
}
