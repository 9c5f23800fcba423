//! More than two databases that follow each other.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::nodes::{Nodes, name};
use crate::support::{Db, OnDrop, setting, wait_for};

const SHOP: &str = "
    create table ranked (id int primary key, a text, b text);
    create table timed (like ranked including all);
    create table merged (like ranked including all);
    create function longer(before merged, incoming merged, current merged) returns merged language sql as
      $$ select case when length(incoming.a) > coalesce(length(current.a), 0) then incoming else current end $$;
    create table account (id int primary key, balance bigint, note text);
    insert into account select n, 0 from generate_series(1, 4) n;
    create table entry (node int, amount int);
    create table reply (id bigserial primary key, parent bigint references reply)";

/// The earlier node has precedence.
fn policies(from: usize, to: usize) -> Vec<&'static str> {
    let ranked = if from < to { "ranked=source" } else { "ranked=target" };
    vec![
        "--on-conflict",
        "latest",
        "--on-conflict",
        ranked,
        "--resolver",
        "merged=longer",
        "--delta",
        "account.balance",
    ]
}

fn forwarding(from: usize, to: usize) -> Vec<&'static str> {
    [policies(from, to), vec!["--forward"]].concat()
}

/// Writes to a node until it is `done`, and counts its entries.
fn write(db: &Db, (node, seed): (usize, u64), done: &AtomicBool, entries: &AtomicU64) {
    let (mut client, mut random) = (db.connect(), StdRng::seed_from_u64(8 * seed + node as u64));
    while !done.load(Relaxed) {
        let table = ["ranked", "timed", "merged"][random.random_range(0..3)];
        let [id, other, size] = [6_usize, 6, 4].map(|most| random.random_range(1..=most));
        let [id, other] = [id, other].map(|n| 10_usize.pow(n as u32) - 3);
        let value = node.to_string().repeat(size);
        let sql = match random.random_range(0..300) {
            0 => format!("truncate {table}"),
            1..60 => format!("insert into {table} values ({id}, '{value}', '{node}') on conflict do nothing"),
            60..110 => format!("update {table} set a = '{value}' where id = {id}"),
            110..150 => format!("update {table} set b = '{value}' where id in ({id}, {other})"),
            150..175 => format!("delete from {table} where id = {id}"),
            175..190 => format!("update {table} set id = {other} where id = {id}"),
            190..230 => format!("insert into reply (parent) select max(id) from reply where id % 5 <> {size}"),
            _ => format!(
                "update account set balance = balance + {id}, note = '{value}' where id = {size}; insert into entry values ({node}, {id})"
            ),
        };
        // Only its own moves onto a key that is taken may fail.
        match client.batch_execute(&sql) {
            Ok(()) => _ = entries.fetch_add(sql.contains("entry").into(), Relaxed),
            Err(error) => {
                assert!(sql.contains("set id") && error.code().unwrap().code() == "23505", "{sql}: {error:?}")
            }
        }
        std::thread::sleep(Duration::from_millis(15));
    }
}

/// Runs `meanwhile` under traffic on all nodes that there are, and checks that each entry has then arrived once.
fn under_traffic(nodes: &mut Nodes, seed: u64, meanwhile: impl FnOnce(&mut Nodes)) {
    nodes.settle();
    let before = nodes.dbs[0].psql("select count(*) from entry").parse().unwrap();
    let (done, entries, dbs) = (AtomicBool::new(false), AtomicU64::new(before), nodes.dbs.clone());
    std::thread::scope(|scope| {
        let _stop = OnDrop(|| done.store(true, Relaxed));
        for (node, db) in dbs.iter().enumerate() {
            let (done, entries) = (&done, &entries);
            scope.spawn(move || write(db, (node, seed), done, entries));
        }
        meanwhile(nodes);
    });
    nodes.assert_equal();
    let books = "select count(*), coalesce(sum(amount), 0) = (select sum(balance) from account) from entry";
    assert_eq!(dbs[0].psql(books), format!("{}|t", entries.into_inner()), "seed {seed}");
}

fn converges_through_cuts_and_kills(mut nodes: Nodes) {
    let (first, size) = (setting("FIRST_SEED", 0), nodes.dbs.len());
    for seed in first..first + setting("NETWORKS", 2) {
        eprintln!("seed {seed}");
        let mut random = StdRng::seed_from_u64(seed);
        under_traffic(&mut nodes, seed, |nodes| {
            let victim = random.random_range(0..size);
            for step in 0..4 {
                nodes.links.values().for_each(|link| link.set_cut(step % 2 == 1 && random.random_bool(0.3)));
                (step == 2).then(|| nodes.appliances[victim].kill());
                std::thread::sleep(Duration::from_millis(random.random_range(100..400)));
            }
            nodes.links.values().for_each(|link| link.set_cut(false));
            nodes.appliances[victim].start();
        });
        for (from, to) in (1..size).map(|to| (nodes.links.keys().find(|link| link.1 == to).unwrap().0, to)) {
            nodes.appliances[from].run(&["compare", "--target", &nodes.dbs[to].url]).exits(0).says(&["none differs"]);
        }
    }
    let met = |how: &&str| nodes.settle().iter().any(|follower| follower["collisions"][how].as_u64() > Some(0));
    assert!(["latest", "delta"].iter().all(met));
}

#[test]
fn three_nodes_in_a_mesh_converge() {
    converges_through_cuts_and_kills(Nodes::mesh(3, SHOP, policies));
}

#[test]
fn five_nodes_with_forwarding_converge() {
    // A ring of four, and one that hangs on it.
    let mut nodes = Nodes::first(SHOP, forwarding);
    [&[0][..], &[1], &[2, 0], &[3]].into_iter().for_each(|peers| nodes.join(peers));
    converges_through_cuts_and_kills(nodes);
}

#[test]
fn each_policy_picks_its_winner_in_any_order_of_arrival() {
    let nodes = Nodes::mesh(3, SHOP, policies);
    let each = |sql: &str| ["ranked", "timed"].map(|table| sql.replace('@', table)).join(";");
    let orders = [[(0, 2), (1, 2), (2, 0)], [(1, 2), (0, 2), (2, 1)], [(2, 1), (2, 0), (1, 0)]];
    for order in orders {
        nodes.dbs[2].psql(&each("delete from @; insert into @ select n, '-', '-' from generate_series(1, 6) n"));
        nodes.settle();
        let writes = [
            (1, "update @ set a = '1' where id in (1, 2, 3); insert into @ values (7, '1')"),
            (0, "update @ set a = '0' where id in (1, 4, 5); delete from @ where id = 3; update @ set b = '0' where id = 6"),
            (2, "update @ set a = '2' where id in (1, 2, 6); update @ set b = '2' where id = 3; delete from @ where id = 4; insert into @ values (7, '2')"),
            (1, "update @ set a = '1' where id = 5"),
        ]
        .map(|(node, sql)| (node, each(sql)));
        nodes.apart(&writes.each_ref().map(|(node, sql)| (*node, &**sql)), &order);
        assert_eq!(nodes.rows("ranked"), "(1,0,-) (2,1,-) (4,0,-) (5,0,-) (6,2,0) (7,1,)");
        assert_eq!(nodes.rows("timed"), "(1,2,-) (2,2,-) (3,1,2) (5,1,-) (6,2,0) (7,2,)");
    }
}

#[test]
fn a_person_decides_for_all_nodes() {
    let setup = "create table t (id int primary key, v text, w text); insert into t values (1)";
    let nodes = Nodes::mesh(3, setup, |_, _| Vec::new());
    nodes.apart(&[(0, "update t set v = 'a', w = 'a'"), (1, "update t set v = 'b'")], &[(0, 2)]);
    assert_eq!([0, 1].map(|node| nodes.dbs[node].rows("t")), ["(1,a,a)", "(1,b,)"]);
    for (from, to) in [(1, 0), (1, 2), (0, 1), (0, 2)] {
        nodes.appliances[from].run(&["set-aside", "retry", "--target", &name(to)]).exits(0);
    }
    nodes.assert_equal();
    assert_eq!(nodes.rows("t"), "(1,b,a)");

    // Or one node repairs the others, and nothing is left between those either.
    nodes.apart(&[(0, "update t set v = '0'"), (1, "update t set v = '1'"), (2, "update t set v = '2'")], &[]);
    for db in &nodes.dbs[1..] {
        nodes.appliances[0].run(&["compare", "--target", &db.url, "--repair", "--execute", "--yes"]).exits(0);
    }
    nodes.assert_equal();
    nodes.dbs[1].psql("update t set w = 'z'");
    nodes.assert_equal();
    assert_eq!(nodes.rows("t"), "(1,0,z)");
}

#[test]
fn a_retry_goes_on_where_its_transaction_went_without_it() {
    let mut nodes = Nodes::first("create table t (v int)", |_, _| vec!["--forward"]);
    (0..2).for_each(|peer| nodes.join(&[peer]));
    let here_only =
        |sql: &str| nodes.dbs[1].psql(&format!("begin; select walback.relay(array['\"mark\"']); {sql}; commit"));
    here_only("alter table t add constraint small check (v < 5)");
    nodes.dbs[0].psql("insert into t values (1), (9)");
    nodes.settle();
    assert_eq!(nodes.dbs[2].rows("t"), "(1)");
    here_only("alter table t drop constraint small");
    nodes.appliances[0].run(&["set-aside", "retry"]).exits(0);
    nodes.assert_equal();
    assert_eq!(nodes.rows("t"), "(1) (9)");
}

#[test]
fn a_node_joins_under_traffic_and_a_lost_ones_last_changes_are_passed_on() {
    let mut nodes = Nodes::mesh(2, SHOP, policies);
    under_traffic(&mut nodes, 0, |nodes| nodes.join(&[1, 0]));
    nodes.follow((2, 0), "pause");
    nodes.dbs[2].psql("insert into reply values (-1); insert into entry values (2, 5); update account set balance = balance + 5 where id = 1");
    nodes.dbs[1].wait_until("select exists (select from reply where id = -1)");
    nodes.appliances[2].kill();
    drop(nodes.clusters.pop());
    nodes.dbs[1].psql("insert into reply values (-2, -1)");
    nodes.leave(2);
    nodes.dbs.pop();
    under_traffic(&mut nodes, 1, |_| std::thread::sleep(Duration::from_millis(300)));
    assert_eq!(nodes.rows("(select from reply where id < 0)").matches('(').count(), 2);
    wait_for("it to be forgotten", || {
        Some(nodes.appliances[0].run(&["doctor"])).filter(|ran| !ran.stdout.contains("no follower"))
    });
}

#[test]
fn commands_and_an_undo_reach_all_nodes_and_new_sequences_are_shared_out() {
    let nodes = Nodes::mesh(3, "create table t (id serial primary key, n int)", |_, _| vec!["--delta", "t.n"]);
    nodes.dbs[1].psql("create table u (id int generated always as identity primary key); insert into u select from generate_series(1, 3000)");
    nodes.settle();
    let draw =
        "insert into u select from generate_series(1, 2000); insert into t (n) select 1 from generate_series(1, 2000)";
    nodes.apart(&[(0, draw), (1, draw), (2, draw)], &[]);
    nodes.assert_equal();
    assert_eq!(nodes.rows("(select count(*), (select count(*) from t) as t from u)"), "(9000,6000)");
    let commands =
        ["alter sequence t_id_seq increment by 1", "alter table u alter id type bigint", "truncate u restart identity"];
    for (db, command) in nodes.dbs.iter().zip(commands).chain([(&nodes.dbs[0], commands[2])]) {
        db.psql(command);
        nodes.settle();
    }
    nodes.apart(&[(0, draw), (1, draw), (2, draw)], &[]);
    nodes.assert_equal();

    nodes.dbs[0].psql("delete from t; insert into t values (1, 1)");
    nodes.settle();
    let add = "update t set n = n + 1";
    nodes.apart(&[(0, "alter table t alter n type bigint using n * 100"), (1, add), (2, add)], &[(0, 1), (2, 1)]);
    assert_eq!(nodes.rows("t"), "(1,300)");
    let bad = nodes.dbs[2].commit("alter table t drop n; delete from u");
    nodes.settle();
    nodes.appliances[2].undo(&["--xid", &bad]).exits(0);
    nodes.assert_equal();
    assert_eq!((nodes.rows("t"), nodes.rows("(select count(*) from u)")), ("(1,300)".into(), "(6000)".into()));
    let columns = "select table_name, column_name, data_type from information_schema.columns where table_schema = 'public' order by 1, 2";
    nodes.dbs.iter().for_each(|db| assert_eq!(db.psql(columns), "t|id|integer\nt|n|bigint\nu|id|bigint"));
}

#[test]
fn work_that_would_be_taken_back_twice_is_undone_where_it_was_done() {
    let parted = "create table visit (n int) partition by list (n); create table any_visit partition of visit default";
    let nodes = Nodes::mesh(2, &format!("{SHOP}; {parted}"), policies);
    let brought = || {
        nodes.settle();
        let found = nodes.appliances[1].get("/v1/transactions?origin=walback&limit=1");
        found["items"][0]["xid"].as_str().unwrap().to_owned()
    };
    for work in ["update account set balance = 7", "insert into entry values (0, 1)", "insert into visit values (1)"] {
        let own = nodes.dbs[0].commit(work);
        let xid = brought();
        nodes.appliances[1].undo(&["--xid", &xid]).exits(3).says(&["peers_work", "--from-peer"]);
        nodes.appliances[0].undo(&["--xid", &own]).exits(0);
        nodes.settle();
        nodes.dbs[0].psql(work);
        nodes.appliances[1].undo(&["--xid", &brought(), "--from-peer"]).exits(0);
        nodes.assert_equal();
    }
    assert_eq!(nodes.rows("(select sum(balance), (select count(*) from entry) from account)"), "(0,0)");
}

#[test]
fn sequences_that_were_parted_by_hand_get_starts_of_their_own() {
    let nodes = Nodes::mesh(2, "create table t (id serial primary key)", |_, _| Vec::new());
    nodes.follow_all("pause");
    for db in &nodes.dbs {
        db.psql("begin; select walback.relay(array['\"mark\"']); alter sequence t_id_seq start with 1; commit");
    }
    nodes.follow_all("resume");
    let is_own =
        "select (last_value - seqstart) % 2 = 0 from t_id_seq, pg_sequence where seqrelid = 't_id_seq'::regclass";
    nodes.dbs.iter().for_each(|db| db.wait_until(is_own));
    nodes.settle();
    let restart = "truncate t restart identity; insert into t select from generate_series(1, 5)";
    nodes.apart(&[(0, restart), (1, restart)], &[]);
    assert_eq!(nodes.rows("(select count(*) from t)"), "(10)");
}

#[test]
fn an_undo_leaves_each_node_its_own_sequence_values() {
    let nodes = Nodes::mesh(2, "create table t (id serial primary key, v int)", |_, _| Vec::new());
    let draw = "insert into t (v) select generate_series(1, 10)";
    for bad in ["truncate t", "truncate t restart identity", "alter table t alter id drop default", "drop table t"] {
        nodes.apart(&[(0, draw), (1, draw), (1, draw)], &[]);
        let xid = nodes.dbs[0].commit(bad);
        nodes.settle();
        nodes.appliances[0].undo(&["--xid", &xid]).exits(0);
        nodes.settle();
        let class = "select nextval(seqrelid) % seqincrement, seqincrement from pg_sequence where seqrelid = 't_id_seq'::regclass";
        let [own, other] = [0, 1].map(|node| nodes.dbs[node].psql(class));
        assert!(own != other && own[1..] == other[1..], "{bad}: {own} and {other}");
    }
    nodes.assert_equal();
    assert_eq!(nodes.rows("(select count(*) from t)"), "(120)");
}

#[test]
fn a_write_that_lost_to_the_bad_work_stands_against_its_undo() {
    let nodes = Nodes::mesh(2, SHOP, policies);
    nodes.dbs[0].psql("insert into ranked select n, '-', '-' from generate_series(1, 4) n");
    for (id, bad, good, exit) in [
        (1, "update ranked set a = 'bad'", "update ranked set a = 'good'", 3),
        (2, "delete from ranked", "update ranked set a = 'good'", 3),
        (3, "delete from ranked", "delete from ranked", 3),
        (4, "update ranked set a = 'bad'", "update ranked set b = 'good'", 0),
    ] {
        nodes.settle();
        nodes.follow_all("pause");
        let xid = nodes.dbs[0].commit(&format!("{bad} where id = {id}"));
        nodes.dbs[1].psql(&format!("{good} where id = {id}"));
        nodes.follow_all("resume");
        nodes.settle();
        let ran = nodes.appliances[0].undo(&["--xid", &xid]).exits(exit);
        (exit == 3).then(|| ran.says(&["collided with the selected work", &format!("id={id}")]));
    }
    nodes.assert_equal();
}

#[test]
fn a_repair_of_one_link_leaves_the_next_in_doubt() {
    let setup = "create table t (id int primary key, v int); insert into t values (1)";
    let mut nodes = Nodes::first(setup, |_, _| vec!["--forward"]);
    (0..2).for_each(|peer| nodes.join(&[peer]));
    nodes.apart(&[(0, "update t set v = 0"), (1, "update t set v = 1")], &[(1, 2)]);
    let repair = |from: usize, to: usize| {
        nodes.appliances[from].run(&["compare", "--target", &nodes.dbs[to].url, "--repair", "--execute", "--yes"])
    };
    repair(0, 2).exits(3).says(&["each from its neighbour"]);
    repair(0, 1).exits(0);
    nodes.settle();
    assert_eq!(nodes.dbs[2].rows("t"), "(1,1)");
    nodes.appliances[1].run(&["doctor"]).says(&["repaired here from a third node: public.t"]);
    repair(1, 2).exits(0);
    nodes.assert_equal();
    nodes.appliances.iter().for_each(|own| assert!(!own.run(&["doctor"]).stdout.contains("may differ")));
}

#[test]
fn doctor_names_a_node_that_work_does_not_reach() {
    let mut nodes = Nodes::first("create table t (v int)", |_, _| Vec::new());
    (0..2).for_each(|peer| nodes.join(&[peer]));
    nodes.dbs[2].psql("insert into t values (1)");
    nodes.settle();
    assert_eq!([0, 1].map(|node| nodes.dbs[node].rows("t")), ["", "(1)"]);
    nodes.appliances[1].run(&["follow", "switchover", "to0"]).exits(4).says(&["has not passed on"]);
    wait_for("the cards", || Some(nodes.appliances[2].run(&["doctor"])).filter(|ran| ran.stdout.contains("--forward")));
}
