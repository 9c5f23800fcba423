//! Which migrations and transactions `--deploy`, `--back-to` and `--include-unclear` take.

use super::paste;
use crate::support::{Db, Rig, assert_same};

const SHOP: &str = "create table account (id int primary key, email text, logins int default 0);
    insert into account select n, 'u' || n || '@example.com' from generate_series(1, 3000) n;
    create table schema_migrations (version text primary key); insert into schema_migrations values ('1')";

fn migration(version: u32, work: &str) -> String {
    format!("begin; {work}; insert into schema_migrations values ('{version}'); commit;")
}

fn deploys(rig: &Rig) -> Vec<String> {
    let names = |deploy: &serde_json::Value| {
        let each = deploy["migrations"].as_array().unwrap().iter().map(|own| own["name"].as_str().unwrap());
        each.collect::<Vec<_>>().join(" ")
    };
    rig.walback.all("/v1/migrations").iter().map(names).collect()
}

fn logins(db: &Db) -> String {
    db.psql("select sum(logins), count(*) filter (where email = 'u' || id || '@example.com') from account")
}

#[test]
fn each_run_of_the_tool_is_a_deploy() {
    let rig = Rig::new(SHOP);
    let Rig { walback, db, .. } = &rig;
    db.psql(&(migration(2, "alter table account add a int") + &migration(3, "update account set a = 1")));
    let first = db.everything();
    let second =
        [migration(4, "update account set email = null"), migration(5, "alter table account drop a"), migration(6, "")];
    db.psql(&second.concat());
    assert_eq!(deploys(&rig), ["4 5 6", "2 3"]);
    walback.run(&["migrations"]).says(&["by Rails or dbmate", "destroyed values in 3000 rows of public.account"]);
    walback.run(&["undo", "--deploy", "last"]).exits(0).says(&["Migrations: 4, 5, 6"]);
    walback.undo(&["--deploy", "last"]).exits(0);
    assert_same(&db.everything(), &first);
    // A script that is run again must not take the deploy before.
    walback.undo(&["--deploy", "last"]).exits(3).says(&["already_undone"]);
    walback.undo(&["--deploy", "7"]).exits(2).says(&["unknown_migration"]);
    walback.undo(&["--back-to", "1"]).exits(0);
    assert_eq!(db.rows("schema_migrations"), "(1)");
}

#[test]
fn a_migration_under_later_ones_is_refused_unless_meant() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(SHOP);
    let before = db.everything();
    for (version, work) in [(2, "alter table account add a int"), (3, "create table b ()"), (4, "create table c ()")] {
        db.psql(&migration(version, work));
    }
    walback.undo(&["--migration", "3"]).exits(3).says(&["out_of_order", "--back-to 2"]);
    walback.undo(&["--migration", "3", "--out-of-order"]).exits(0);
    let refusal = walback.run(&["undo", "--migration", "2", "--execute", "--yes"]).exits(3).says(&["later: 4"]);
    paste(&walback, &refusal).exits(0);
    assert_same(&db.everything(), &before);
}

#[test]
fn a_version_that_the_journal_does_not_reach_is_refused() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(&format!("{SHOP}, ('2')"));
    db.psql(&migration(3, "create table b ()"));
    walback.undo(&["--back-to", "1"]).exits(3).says(&["before_protection", "--back-to 2"]);
    walback.undo(&["--back-to", "3"]).exits(3).says(&["no migration came after 3"]);
}

#[test]
fn a_backfill_in_a_thousand_batches_takes_one_more_flag() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(SHOP);
    let (mut app, mut tool) = (db.connect(), db.connect());
    tool.batch_execute(&migration(2, "alter table account add is_clean bool")).unwrap();
    for batch in 0..1000 {
        tool.execute("update account set email = upper(email), is_clean = true where id % 1000 = $1", &[&batch])
            .unwrap();
        app.execute("update account set logins = logins + 1 where id = $1 + 1", &[&batch]).unwrap();
    }
    tool.batch_execute("insert into schema_migrations values ('3')").unwrap();
    app.batch_execute("update account set logins = logins + 1 where id = 1").unwrap();
    let refusal = walback.run(&["undo", "--deploy", "last", "--execute", "--yes"]).exits(3);
    let refusal = refusal.says(&["1000 transactions: update 1 to 9 rows of public.account (email, is_clean)"]);
    assert!(
        refusal.stderr.ends_with("this takes them in:\n  walback undo --deploy last --include-unclear --execute\n")
    );
    paste(&walback, &refusal).exits(0);
    assert_eq!(logins(&db), "1001|3000");
}

#[test]
fn what_a_failed_migration_left_is_not_passed_over() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(SHOP);
    let before = db.everything();
    db.psql(&(migration(2, "create table b ()") + "alter table account drop email"));
    walback.undo(&["--deploy", "last"]).exits(3).says(&["migration_unclear", "which no version row records"]);
    walback.undo(&["--deploy", "last", "--include-unclear"]).exits(0);
    assert_same(&db.everything(), &before);
}

#[test]
fn going_back_takes_the_tools_own_downgrade_too() {
    let rig = Rig::new(SHOP);
    let before = rig.db.everything();
    rig.db.psql(&migration(2, "alter table account drop email"));
    rig.db.commit("alter table account add email text; delete from schema_migrations where version = '2'");
    assert_eq!(deploys(&rig), ["down from 2", "2"]);
    rig.walback.undo(&["--back-to", "1"]).exits(0);
    assert_same(&rig.db.everything(), &before);
}
