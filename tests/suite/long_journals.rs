//! A few rows among much other work, which is passed over by the lists of its keys.

use crate::support::{Db, Rig};

const SHOP: &str = "
    create table item (shop int, id numeric, price int, note text, primary key (shop, id)) partition by list (shop);
    create table near partition of item for values in (1);
    create table far partition of item default;
    insert into item select 1, n, n from generate_series(1, 20) n;
    create procedure other_work() language plpgsql as $$ begin for n in 1..2100 loop
      insert into item values (1 + n % 2, 100 + n, n); update item set price = 0 where id = 100 + n;
      delete from item where id = 100 + n; commit;
    end loop; end $$";

/// Each is alone with other rows' work in its stretch of the journal.
fn spread_out(db: &Db, statements: &[&str]) {
    for sql in statements.iter().chain(&["select"]) {
        db.psql(&format!("call other_work(); {sql}"));
    }
}

#[test]
fn an_undo_and_a_history_follow_a_row_through_its_keys() {
    let Rig { walback, db, cluster } = Rig::new(SHOP);
    let bad = db.commit("update item set price = price + 1000 where id <= 3; delete from item where id = 4");
    let later = [
        "select",
        "update item set id = 50 where id = 1",
        "update item set shop = 2 where id = 50",
        "update item set note = 'moved' where id = 50",
        "alter table item add extra int",
        "update item set note = 'kept' where id = 2",
    ];
    spread_out(&db, &later);
    let history = walback.run(&["history", "item", "1", "50.0", "--json"]).exits(0).json();
    assert_eq!(history["total"], 3, "{history:#}");
    walback.undo(&["--xid", &bad]).exits(0);
    let control = Db::create(&cluster, "control", SHOP);
    control.psql(&later.join(";"));
    assert_eq!(db.contents(), control.contents());
}

#[test]
fn a_conflict_and_a_purge_are_found_among_other_work() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(SHOP);
    let rewritten = db.commit("update item set price = 0 where id = 1");
    let purged = db.commit("update item set price = 0 where id in (2, 3)");
    // The row is as the bad work left it, so only the journal can tell.
    let there_and_back = "update item set price = 5 where id = 1; update item set price = 0 where id = 1";
    spread_out(&db, &["select", there_and_back, "delete from item where id in (2, 3)"]);
    walback.undo(&["--xid", &rewritten]).exits(3).says(&["conflicts"]);
    walback.undo(&["--xid", &purged]).exits(3).says(&["lost every row that was damaged"]);
}

const REGIONS: &str = "create type region as enum ('eu', 'us');
    create table item (region region, id int, price int, amount int, total int, primary key (region, id));
    insert into item values ('eu', 1, 100, 1, 100);
    create procedure other_work() language plpgsql as $$ begin for n in 1..2100 loop
      insert into item values ('us', n); delete from item where id = n and region = 'us'; commit;
    end loop; end $$";
const RENAME: &str = "alter type region rename value 'eu' to 'emea'";

#[test]
fn a_label_in_the_key_that_is_renamed_hides_no_conflict() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(REGIONS);
    let bad = db.commit("update item set price = 0");
    spread_out(&db, &["select", "update item set price = 50; update item set price = 0", RENAME]);
    walback.undo(&["--xid", &bad]).exits(3).says(&["cell_changed"]);
    walback.run(&["history", "item", "emea", "1"]).exits(0).says(&["values of region or their spelling"]);
    let erase = || walback.run(&["erase", "item", "emea", "1", "--execute", "--yes"]).says(&["when it got other keys"]);
    erase().exits(3);
    db.psql("delete from item");
    erase().exits(4);
}

#[test]
fn a_key_that_changes_without_a_row_change_hides_no_doubt() {
    let total = "create function total() returns trigger language plpgsql as 'begin new.total := new.price * new.amount; return new; end';
        create trigger total before update of amount on item for each row execute function total()";
    let keyless = "alter table item drop constraint item_pkey";
    for (setup, change) in [
        ("", RENAME),
        ("", "alter table item alter id type bigint using id + 10000"),
        ("", &format!("{keyless}, add primary key (id, region)")),
        (keyless, "alter table item add note text"),
    ] {
        let Rig { walback, db, cluster: _cluster } = Rig::new(&format!("{REGIONS}; {total}; {setup}"));
        let bad = db.commit("update item set price = 7");
        db.psql(change);
        spread_out(&db, &["update item set amount = 2"]);
        walback.undo(&["--xid", &bad]).exits(3).says(&["derived_value"]);
    }
}

#[test]
fn after_such_a_change_the_rows_with_bad_values_count_as_damaged() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(&format!(
        "{REGIONS}; insert into item select 'eu', n, n from generate_series(2, 6) n; create table archive (like item)"
    ));
    let [purged, spared] =
        ["price = 0 where id < 3", "amount = 0 where id = 3"].map(|set| db.commit(&format!("update item set {set}")));
    let inserted = db.commit("insert into item values ('eu', 7), ('eu', 8)");
    db.psql(RENAME);
    db.psql("delete from item where price = 0; delete from item where id in (4, 5)");
    walback.undo(&["--xid", &purged]).exits(3).says(&["purged"]);
    walback.undo(&["--xid", &spared]).exits(0);
    db.psql("with gone as (delete from item where id = 7 returning *) insert into archive table gone");
    walback.undo(&["--xid", &inserted]).exits(3).says(&["copied"]);
}
