//! A server and three data directories with one of everything in them, as a release leaves them when it is killed.
//!
//! The database `control` has had all the good work of `live`, and none of the bad.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::support::{Cluster, Db, Ran, Walback, postgres_bin, server_from, wait_for};

const SHOP: &str = "create table customer (id serial primary key, email text unique, phone text, visits int default 0);
    create table purchase (id serial primary key, customer int references customer, total numeric);
    create table coupon (code text primary key, percent int);
    create view big_coupon as select * from coupon where percent > 10;
    create table stock (id int primary key, n int);
    create table card (id int primary key, number text);
    create table schema_migrations (version text primary key);
    insert into customer (email, phone) select n || '@example.com', '555-' || n from generate_series(1, 20) n;
    insert into purchase (customer, total) select n, n * 1.5 from generate_series(3, 12) n;
    insert into coupon values ('spring', 5), ('süß', 20);
    insert into stock select n, n from generate_series(1, 300) n";

const NAMES: [&str; 3] = ["live", "east", "west"];
pub const PASSWORD: &str = "made-up-password";

#[derive(Serialize, Deserialize)]
pub struct Facts {
    /// The transactions that `control` has not had.
    pub bad_xids: Vec<String>,
    /// The plan that was never run.
    pub plan: String,
    /// The batched undo that was cut off.
    pub job: String,
}

pub struct Installation {
    /// Of the databases `live`, `east` and `west`. The last two are a two-way pair.
    pub appliances: [Walback; 3],
    pub facts: Facts,
    pub cluster: Cluster,
}

/// The followers name their targets, since the port differs each time.
fn appliances(cluster: &Cluster) -> [Walback; 3] {
    let targets = ["spare", "east", "west"].map(|name| format!("{name}={}", cluster.url(name))).join("\n");
    NAMES.map(|name| {
        let mut walback = Walback::new(&cluster.url(name));
        walback.env.extend([
            ("WALBACK_NAMED_TARGET", targets.clone()),
            ("WALBACK_RETAIN", "forever".into()),
            ("PG_BIN", cluster.bin.display().to_string()),
        ]);
        walback
    })
}

fn run(program: &str, words: &[&str], paths: &[&Path]) {
    Ran::of(Command::new(program).args(words).args(paths)).exits(0);
}

fn damage_a_shop(cluster: &Cluster, walback: &mut Walback) -> Facts {
    let [live, control] = ["live", "control"].map(|name| Db::create(cluster, name, SHOP));
    let good = |sql: &str| [&live, &control].map(|db| db.psql(sql));
    walback.run(&["init", "--attribution", "--exclude-table", "card"]).exits(0);
    walback.start();
    walback.run(&["point", "create", "nightly"]).exits(0);
    Db::create(cluster, "spare", "");
    walback.run(&["follow", "add", "spare", "--target", "spare", "--load", "--delay", "60years"]);
    walback.get("/v1/followers/spare");
    good("alter table customer add note text; insert into coupon values ('autumn', 15)");

    let copy = Db::create(cluster, "copy", "").as_role(&format!("postgres:{PASSWORD}"));
    walback.run(&["point", "restore", "nightly", "--target", &copy.url]).says(&["nightly"]);
    copy.psql("delete from customer where id = 2");
    good("update customer set visits = 7 where id = 2");
    walback.redo(&copy, &[]).exits(4);

    let migration = live.commit(
        "drop table coupon cascade; alter table customer drop phone; insert into schema_migrations values ('2')",
    );
    good(
        "update customer set visits = visits + 1 where id > 10; insert into customer (email) values ('new@example.com')",
    );

    let free = live.commit("update purchase set total = 0");
    let plan = walback.run(&["undo", "--xid", &free, "--json"]).exits(0).json()["id"].as_str().unwrap().to_owned();

    let miscount = live.commit("update stock set n = n + 77");
    // Rows go in reverse, so the job cannot end while this is held.
    let first_row = live.hold("select from stock where id = 1 for update");
    let job = walback.start_undo(&["--xid", &miscount, "--batch-rows", "50", "--delta", "stock.n"]);
    walback.await_job_state(&job, |job| job["progress"]["rows_done"].as_u64() >= Some(100));
    walback.kill();
    drop(first_row);

    // This waits in the slot.
    good(
        "update stock set n = n + 1; create index on purchase (customer); update customer set note = 'vip' where id = 1",
    );
    Facts { bad_xids: vec![migration, free, miscount], plan, job }
}

fn collide_in_a_pair(cluster: &Cluster, [first, second]: [&mut Walback; 2]) {
    let setup = "create table doc (id int primary key, body text); insert into doc values (1, 'draft'), (2, 'draft')";
    let (east, west) = (Db::create(cluster, "east", setup), Db::create(cluster, "west", ""));
    for (walback, flags) in [(&mut *first, &["--target", "west", "--load"][..]), (second, &["--target", "east"])] {
        walback.run(&["init"]).exits(0);
        walback.start();
        walback.run(&[&["follow", "add", "peer", "--two-way"], flags].concat()).exits(0);
    }
    for walback in [&*first, second] {
        walback.run(&["follow", "pause", "peer"]).exits(0);
    }
    east.psql("update doc set body = 'east' where id = 1");
    west.psql("update doc set body = 'west' where id = 1");
    for walback in [&*first, second] {
        walback.run(&["follow", "resume", "peer"]).exits(0);
    }
    for walback in [&*first, second] {
        wait_for("the collision", || (walback.get("/v1/followers/peer")["set_aside"]["changes"] == 1).then_some(()));
    }
    first.kill();
    second.kill();
    east.psql("insert into doc values (3, 'from the east')");
    west.psql("update doc set body = 'from the west' where id = 2");
}

impl Installation {
    /// With the binary of the tests, or that of `WALBACK_BIN`.
    pub fn make() -> Self {
        let cluster = server_from(postgres_bin(15), "");
        let [mut live, mut east, mut west] = appliances(&cluster);
        let facts = damage_a_shop(&cluster, &mut live);
        collide_in_a_pair(&cluster, [&mut east, &mut west]);
        Self { appliances: [live, east, west], facts, cluster }
    }

    pub fn pack(mut self, archive: &Path) {
        self.cluster.stop(Signal::SIGINT);
        let dir = self.cluster.dir.path();
        fs::write(dir.join("facts.json"), serde_json::to_vec(&self.facts).unwrap()).unwrap();
        for (walback, name) in self.appliances.iter().zip(NAMES) {
            run("mv", &[], &[&walback.data(), &dir.join(name)]);
        }
        fs::write(self.cluster.data().join("postgresql.auto.conf"), "").unwrap();
        let mut tar = Command::new("tar");
        tar.env("XZ_OPT", "-9")
            .arg("-cJf")
            .arg(archive)
            .args(["--exclude=postmaster.opts", "--exclude=ballast", "-C"])
            .arg(dir);
        Ran::of(tar.args(["postgres", "facts.json"]).args(NAMES)).exits(0);
    }

    /// The server runs, and no `serve` does.
    pub fn unpack(archive: &Path) -> Self {
        let mut cluster = Cluster::empty(postgres_bin(15), false).unwrap();
        let dir = cluster.dir.path().to_owned();
        Ran::of(Command::new("tar").args(["--no-same-owner", "-xJf"]).arg(archive).arg("-C").arg(&dir)).exits(0);
        run("chown", &["-R", &dir.metadata().unwrap().uid().to_string()], &[&cluster.data()]);
        let mut settings = fs::OpenOptions::new().append(true).open(cluster.data().join("postgresql.conf")).unwrap();
        writeln!(settings, "unix_socket_directories = ''").unwrap();
        cluster.start().unwrap();
        let appliances = appliances(&cluster);
        for (walback, name) in appliances.iter().zip(NAMES) {
            run("mv", &[], &[&dir.join(name), &walback.data()]);
        }
        let facts = serde_json::from_slice(&fs::read(dir.join("facts.json")).unwrap()).unwrap();
        Self { appliances, facts, cluster }
    }

    pub fn db(&self, name: &str) -> Db {
        Db::at(&self.cluster, name)
    }
}
