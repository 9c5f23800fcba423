//! Two databases that are both written, each with an appliance that follows it into the other.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::Value;

use crate::link::Link;
use crate::support::{Cluster, Db, OnDrop, Walback, assert_same, server, setting, wait_for};

pub struct Pair {
    pub appliances: [Walback; 2],
    pub dbs: [Db; 2],
    links: [Link; 2],
    _clusters: [Cluster; 2],
}

impl Pair {
    /// `flags` are for the follower out of each side.
    pub fn new(setup: &str, flags: [&[&str]; 2]) -> Self {
        let clusters = [server(""), server("")];
        let (a, b) = (Db::create(&clusters[0], "live", setup), Db::create(&clusters[1], "live", ""));
        let links = [Link::to(&clusters[0]), Link::to(&clusters[1])];
        let add = |walback: &Walback, target: String, flags: &[&str]| {
            walback.run(&[&["follow", "add", "peer", "--two-way", "--target", &target], flags].concat()).exits(0);
        };
        let first = Walback::protect(&a);
        add(&first, links[1].url(&b), &[flags[0], &["--load"]].concat());
        let second = Walback::protect(&b);
        add(&second, links[0].url(&a), flags[1]);
        Self { appliances: [first, second], dbs: [a, b], links, _clusters: clusters }
    }

    pub fn follow(&self, side: usize, action: &str) {
        self.appliances[side].run(&["follow", action, "peer"]).exits(0);
    }

    /// Waits until a whole look at both sides finds nothing new and nothing left, and returns the followers.
    pub fn settle(&self) -> [Value; 2] {
        let look = || {
            [0, 1].map(|side| {
                self.appliances[side].http("POST", "/v1/sync", "");
                self.appliances[side].get("/v1/followers/peer")
            })
        };
        wait_for("the traffic to end", || {
            let (first, second) = (look(), look());
            let is_still = |side: usize| {
                first[side]["lag_changes"] == 0
                    && first[side]["lsn"] == second[side]["lsn"]
                    && second[side]["lag_changes"] == 0
            };
            (is_still(0) && is_still(1)).then_some(second)
        })
    }

    /// Runs statements on the sides while neither hears of the other, and lets `first` send first.
    pub fn apart(&self, first: usize, statements: &[(usize, &str)]) -> [Value; 2] {
        (0..2).for_each(|side| self.follow(side, "pause"));
        statements.iter().for_each(|(side, sql)| _ = self.dbs[*side].psql(sql));
        self.appliances[first].run(&["follow", "apply-up-to", "peer", "now"]);
        (0..2).for_each(|side| self.follow(side, "resume"));
        self.settle()
    }

    #[track_caller]
    pub fn rows(&self, table: &str) -> String {
        assert_eq!(self.dbs[0].rows(table), self.dbs[1].rows(table));
        self.dbs[0].rows(table)
    }
}

#[test]
fn colliding_traffic_converges_through_cuts_and_kills() {
    let tables =
        ["by_rank", "by_time"].map(|name| format!("create table {name} (id int primary key, a text, b text);"));
    let setup = tables.concat()
        + "create table account (id int primary key, balance bigint, note text); create table log (id uuid, amount int);
           insert into account select n, 0 from generate_series(1, 5) n";
    let flags = |own| ["--on-conflict", own, "--on-conflict", "by_time=latest", "--delta", "account.balance"];
    let mut pair = Pair::new(&setup, [&flags("source"), &flags("target")]);
    let (done, dbs) = (AtomicBool::new(false), pair.dbs.clone());
    std::thread::scope(|scope| {
        let _stop = OnDrop(|| done.store(true, Relaxed));
        for (side, db) in dbs.iter().enumerate() {
            let (done, mut client) = (&done, db.connect());
            let mut random = StdRng::seed_from_u64(2 * setting("FIRST_SEED", 0) + side as u64);
            scope.spawn(move || {
                while !done.load(Relaxed) {
                    let table = ["by_rank", "by_time"][random.random_range(0..2)];
                    let [id, other, value] = [40, 40, 4].map(|most| random.random_range(1..=most));
                    let sql = match random.random_range(0..300) {
                        0 => format!("truncate {table}"),
                        1..60 => {
                            format!("insert into {table} values ({id}, '{value}', '{side}') on conflict do nothing")
                        }
                        60..110 => format!("update {table} set a = '{value}' where id = {id}"),
                        110..150 => format!("update {table} set b = '{value}' where id in ({id}, {other})"),
                        150..180 => format!("delete from {table} where id = {id}"),
                        180..195 => format!("update {table} set id = {other} where id = {id}"),
                        _ => format!(
                            "update account set balance = balance + {id}, note = '{value}' where id = {value};
                             insert into log values (gen_random_uuid(), {id})"
                        ),
                    };
                    // Only its own moves onto a key that is taken may fail.
                    let failure = client.batch_execute(&sql).err();
                    assert!(
                        failure.as_ref().is_none_or(|error| error.code().unwrap().code() == "23505"),
                        "{sql}: {failure:?}"
                    );
                    std::thread::sleep(std::time::Duration::from_millis(2));
                }
            });
        }
        let grown = |side: usize| {
            let before: u64 = dbs[side].psql("select count(*) from log").parse().unwrap();
            dbs[side].wait_until(&format!("select count(*) > {before} + 120 from log"));
        };
        for side in (0..2).cycle().take(setting("ROUNDS", 2) as usize) {
            grown(side);
            pair.links.iter().for_each(|link| link.set_cut(true));
            grown(side);
            pair.links.iter().for_each(|link| link.set_cut(false));
            grown(side);
            pair.appliances[side].kill();
            grown(1 - side);
            pair.appliances[side].start();
        }
        grown(0);
    });
    let followers = pair.settle();
    assert_same(&dbs[0].contents(), &dbs[1].contents());
    assert_eq!(dbs[0].psql("select (select sum(balance) from account) = sum(amount) from log"), "t");
    for (side, follower) in followers.iter().enumerate() {
        assert_eq!(
            follower["set_aside"]["changes"],
            0,
            "{:#?}",
            pair.appliances[side].all("/v1/set-aside?target=peer")
        );
        pair.appliances[side].run(&["compare", "--target", &dbs[1 - side].url]).exits(0).says(&["none differs"]);
    }
    for how in [&["source", "target"][..], &["latest"], &["delta"]] {
        let met =
            followers.iter().flat_map(|follower| how.iter().map(|how| follower["collisions"][how].as_u64().unwrap()));
        assert!(met.sum::<u64>() > 0, "{how:?}");
    }
    // A change goes over once, and nothing follows it.
    pair.settle();
    let last = || pair.appliances.each_ref().map(|own| own.get("/v1/transactions?limit=1")["items"][0]["xid"].clone());
    let (xid, before) = (dbs[0].commit("update account set balance = balance + 1"), last());
    pair.settle();
    let after = last();
    assert!(
        before[0] == xid
            && after[0] == xid
            && after[1] == pair.appliances[1].get("/v1/transactions?limit=1&origin=walback")["items"][0]["xid"]
    );
}

#[test]
fn each_policy_picks_its_winner_whichever_side_sends_first() {
    let names = ["ranked", "timed", "merged"];
    let setup = names
        .map(|name| format!("create table {name} (id int primary key, v text, w text, n int default 0);"))
        .concat()
        + "create function longer(before merged, incoming merged, current merged) returns merged language sql as
           $$ select case when length(incoming.v) > coalesce(length(current.v), 0) then incoming else current end $$";
    let flags = |own| {
        ["--on-conflict", own, "--on-conflict", "timed=latest", "--resolver", "merged=longer", "--delta", "ranked.n"]
    };
    let pair = Pair::new(&setup, [&flags("source"), &flags("target")]);
    let each = |sql: &str| names.map(|name| sql.replace('@', name)).join(";");
    for first in 0..2 {
        pair.dbs[first].psql(&each("truncate @; insert into @ select n, '-', '-' from generate_series(1, 5) n"));
        pair.settle();
        let early = "update @ set v = 'aaa', n = n + 1 where id in (1, 2); delete from @ where id = 3; insert into @ values (6, 'aaa'); update @ set w = 'a' where id = 5";
        let late = "update @ set v = 'b', n = n + 1 where id in (1, 3, 4); delete from @ where id = 2; insert into @ values (6, 'b'); update @ set v = 'b' where id = 5";
        pair.apart(first, &[(0, &each(early)), (1, &each(late)), (0, &each("update @ set v = 'aa' where id = 4"))]);
        assert_eq!(pair.rows("ranked"), "(1,aaa,-,2) (2,aaa,-,1) (4,aa,-,1) (5,b,a,0) (6,aaa,,0)");
        assert_eq!(pair.rows("timed"), "(1,b,-,1) (3,b,-,1) (4,aa,-,1) (5,b,a,0) (6,b,,0)");
        assert_eq!(pair.rows("(select id, v from merged)"), "(1,aaa) (2,aaa) (3,b) (4,aa) (5,b) (6,aaa)");
    }
    let metrics = pair.appliances[0].get("/metrics");
    assert!(metrics.as_str().unwrap().contains(r#"collisions_total{follower="peer",settled="latest"} 10"#));
}

#[test]
fn a_collision_waits_for_a_person_and_so_does_its_row() {
    let pair =
        Pair::new("create table t (id int primary key, v text, w text); insert into t values (1), (2)", [&[], &[]]);
    let followers = pair.apart(0, &[(0, "update t set v = 'a'"), (1, "update t set v = 'b' where id = 1")]);
    assert!(followers.iter().all(|follower| follower["collisions"]["set_aside"] == 1), "{followers:#?}");
    pair.dbs[0].psql("update t set w = 'later'");
    pair.settle();
    assert_eq!(pair.dbs.each_ref().map(|db| db.rows("t")), ["(1,a,later) (2,a,later)", "(1,b,) (2,a,later)"]);
    pair.appliances[0]
        .run(&["set-aside", "list"])
        .exits(0)
        .says(&["both sides changed v", "earlier change to its row"]);
    pair.appliances[0]
        .run(&["follow", "switchover", "peer"])
        .exits(4)
        .says(&["lacks 2 changes", "in reverse has set aside"]);
    for side in [1, 0] {
        pair.appliances[side].run(&["set-aside", "retry"]).exits(0);
    }
    let followers = pair.settle();
    assert_eq!((pair.rows("t"), &followers[0]["set_aside"]["changes"]), ("(1,b,later) (2,a,later)".into(), &0.into()));

    pair.apart(0, &[(0, "update t set v = 'c'"), (1, "update t set v = 'd'")]);
    pair.appliances.iter().for_each(|own| _ = own.run(&["set-aside", "discard", "--all"]).exits(0));
    pair.appliances[0].run(&["follow", "switchover", "peer"]).says(&["discarded: 2 changes", "walback compare"]);

    // A repair ends the warnings of both sides, and takes their entries for its tables off the lists.
    let followers = pair.apart(0, &[(0, "update t set w = 'e'"), (1, "update t set w = 'f'")]);
    assert!(followers.iter().all(|follower| follower["set_aside"]["changes"] == 2), "{followers:#?}");
    pair.appliances[0].run(&["compare", "--target", &pair.dbs[1].url, "--repair", "--execute", "--yes"]).exits(0);
    pair.settle();
    assert_eq!(pair.rows("t"), "(1,c,e) (2,c,e)");
    for own in &pair.appliances {
        assert!(!own.run(&["follow", "switchover", "peer"]).exits(0).stdout.contains("may differ"));
    }
}

#[test]
fn a_write_from_the_other_side_does_not_settle_a_collision() {
    let pair = Pair::new("create table t (id int primary key, v text, w text); insert into t values (1)", [&[], &[]]);
    pair.apart(0, &[(0, "update t set v = 'a'"), (1, "update t set v = 'b'")]);
    pair.appliances[1].run(&["set-aside", "discard", "--all"]).exits(0);
    pair.dbs[1].psql("update t set w = 'x'");
    pair.settle();
    pair.dbs[0].psql("update t set w = 'y'");
    pair.settle();
    assert_eq!(pair.dbs.each_ref().map(|db| db.rows("t")), ["(1,a,y)", "(1,b,x)"]);
    pair.appliances[0].run(&["set-aside", "retry"]).exits(0);
    pair.settle();
    assert_eq!(pair.rows("t"), "(1,a,y)");
}

#[test]
fn schema_changes_go_over_once_and_an_undo_repairs_both() {
    let pair = Pair::new("", [&[], &[]]);
    let ([a, b], [first, second]) = (&pair.dbs, &pair.appliances);
    a.psql("create table t (id serial primary key, v text); insert into t (v) values ('a'), ('b')");
    a.psql("alter table t add w int default 7; create table u as select 1 as id");
    pair.settle();
    b.psql("create index on t (w); insert into u values (2)");
    pair.settle();
    // Each side has its own start of a sequence.
    let [here, there] =
        [a, b].map(|db| db.everything().into_iter().filter(|line| !line.contains("START WITH")).collect::<Vec<_>>());
    assert_same(&here, &there);
    // The first side has also had its new sequence shared out.
    assert_eq!([first, second].map(|own| own.all("/v1/transactions?op=ddl").len()), [5, 4]);

    let bad = a.commit("alter table t drop v; delete from u");
    pair.settle();
    first.undo(&["--xid", &bad]).exits(0);
    pair.settle();
    a.psql("update t set w = 0");
    pair.settle();
    let brought = second.get("/v1/transactions?origin=walback&limit=1")["items"][0]["xid"].clone();
    second.undo(&["--xid", brought.as_str().unwrap()]).exits(0);
    pair.settle();
    assert_eq!((pair.rows("(select id, v, w from t)"), pair.rows("u")), ("(1,a,7) (2,b,7)".into(), "(1) (2)".into()));

    // Each side runs its part of the remedy as it is printed.
    assert!(!first.run(&["doctor"]).stdout.contains("same value"));
    [a, b].iter().for_each(|db| _ = db.psql("select setval('t_id_seq', 9)"));
    let warnings = first.get("/v1/doctor")["warnings"].clone();
    let remedy = warnings.as_array().unwrap().iter().find(|warning| warning["code"] == "sequences_collide").unwrap();
    let lines: Vec<_> = remedy["hint"].as_str().unwrap().lines().collect();
    _ = (a.psql(lines[2]), b.psql(lines[4]), pair.settle());
    a.psql("insert into t (v) select 'c' from generate_series(1, 10)");
    assert!(
        !first.run(&["follow", "switchover", "peer"]).exits(0).says(&["can move there"]).stdout.contains("same value")
    );
    // How far ahead depends on whether one side's part had arrived when the other ran its own.
    let ahead: i64 = b.psql("select nextval('t_id_seq') - max(id) from t").parse().unwrap();
    let step: i64 = a.psql("select increment_by from pg_sequences where sequencename = 't_id_seq'").parse().unwrap();
    assert!(ahead > 0 && ahead % step != 0, "{ahead} ahead, in steps of {step}");
    b.psql("create unlogged table scratch (id int)");
    pair.settle();
    wait_for("the other side to say so", || {
        Some(first.run(&["follow", "switchover", "peer"])).filter(|ran| ran.stdout.contains("not followed in reverse"))
    });

    second.run(&["follow", "remove", "peer"]).exits(0);
    second.run(&["follow", "add", "peer", "--target", &a.url]).exits(3).says(&["would come back"]);
    first.run(&["follow", "switchover", "peer"]).exits(4).says(&["reverse is not running"]);
    let again = ["follow", "add", "peer", "--two-way", "--target", &a.url, "--delta"];
    second.run(&[&again[..], &["t.id"]].concat()).exits(2).says(&["key"]);
    second.run(&[&again[..], &["t.w"]].concat()).exits(0).says(&["sums t.w", "settle collisions differently"]);
}
