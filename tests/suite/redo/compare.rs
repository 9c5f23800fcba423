//! `compare`, and its repair.

use serde_json::json;

use crate::support::{Db, Rig, assert_same, big_table};

const TABLES: &str = r#"create table parent (id int primary key, name text unique, shape box);
    create table child (id int primary key, parent int references parent, twice int generated always as (id * 2) stored);
    create table "no key" (v json); create table parts (k int primary key) partition by range (k);
    create table low partition of parts for values from (0) to (10); create table high partition of parts default;
    insert into parent values (1, 'a', '(0,0),(1,4)'), (2, 'b', null); insert into child values (1, 1), (2, 2);
    insert into "no key" values ('1'), ('1'), ('2'); insert into parts values (1), (11)"#;

#[test]
fn it_finds_every_kind_of_difference_and_a_repair_mends_them() {
    let Rig { walback, db, cluster } = Rig::new(&format!("{TABLES}; {}", big_table(25_000)));
    let copy = Db::create(&cluster, "copy", &format!("{TABLES}; {}", big_table(25_000)));
    let compare = |flags: &[&str]| walback.run(&[&["compare", "--target", &copy.url], flags].concat());
    compare(&[]).exits(0).says(&["25009 rows of 5 tables", "none differs"]);
    copy.psql(
        r#"delete from child where id = 2; delete from parent where id = 2; insert into parent values (3, 'b'); insert into child values (3, 3);
           update parent set shape = '(0,0),(2,2)' where id = 1; delete from parts where k = 11; update big set b = null where id % 50 = 0;
           delete from "no key" where ctid = '(0,1)'; insert into "no key" values ('2'), ('2')"#,
    );
    let (damaged, found) = (copy.contents(), compare(&["--json"]).exits(1).json());
    let figures = found["tables"]
        .as_array()
        .unwrap()
        .iter()
        .map(|table| json!([table["missing"], table["extra"], table["changed"]]));
    assert_eq!(json!(figures.collect::<Vec<_>>()), json!([[1, 2, 0], [0, 0, 500], [1, 1, 0], [1, 1, 1], [1, 0, 0]]));
    compare(&["--table", "parent", "--repair", "--dry-run"]).exits(3).says(&["child_parent_fkey"]);
    compare(&["--repair", "--dry-run"]).exits(0);
    assert_same(&copy.contents(), &damaged);

    let plan = compare(&["--repair", "--json"]).exits(0).json()["id"].as_str().unwrap().to_owned();
    assert_eq!(walback.all(&format!("/v1/plans/{plan}/changes?limit=1000")).len(), 509);
    copy.psql("insert into parts values (5)");
    walback.run(&["plan", "execute", &plan, "--yes"]).exits(4).says(&["did not differ when the plan was made"]);
    compare(&["--repair", "--execute", "--yes"]).exits(0);
    assert_same(&copy.contents(), &db.contents());
    copy.psql("alter table big drop e; drop table child");
    compare(&[])
        .exits(4)
        .says(&["public.big.e: the target has no such column", "public.child: the target has no such table"]);
    walback.run(&["compare", "--target", &db.url]).exits(3).says(&["the source itself"]);
}

#[test]
fn what_a_follower_has_yet_to_bring_is_left_to_it() {
    let Rig { walback, db, cluster } =
        Rig::new("create table t (id int primary key, n int); insert into t values (1, 0), (2, 0)");
    let copy = Db::create(&cluster, "copy", "");
    walback.run(&["follow", "add", "f", "--target", &copy.url, "--load", "--delay", "1h", "--delta", "t.n"]).exits(0);
    _ = (db.psql("update t set n = n + 5 where id = 1"), copy.psql("update t set n = 9 where id = 2"));
    walback
        .run(&["compare", "--target", &copy.url, "--repair", "--execute", "--yes"])
        .exits(4)
        .says(&["1 row: a follower"]);
    walback.run(&["follow", "switchover", "f"]).exits(3).says(&["paused or delayed"]);
    walback.run(&["follow", "apply-up-to", "f", "now"]).exits(0);
    assert_eq!(copy.rows("t"), "(1,5) (2,0)");
    walback.run(&["follow", "switchover", "f"]).exits(4).says(&["nothing follows the target in reverse"]);
}
