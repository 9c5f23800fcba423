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
