//! The proof before commit, and schema changes that no event trigger reports.

use crate::support::{Rig, assert_same, wait_for};

const SHOP: &str = "create table item (id int primary key, code text not null, price int default 1 check (price > 0));
    create unique index by_code on item (code); alter table item cluster on by_code, alter code set storage main;
    alter table item enable row level security; grant select on item to app; comment on table item is 'goods';
    create function same() returns trigger language plpgsql cost 7 as 'begin return new; end';
    create trigger same before update on item for each row execute function same();
    insert into item values (1, 'a', 5)";

/// An event trigger of the user's takes one property away again, straight from the catalog, so that no event tells.
#[test]
fn an_undo_that_leaves_out_one_property_is_rolled_back() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(&format!(
        "{SHOP}; create table spoiler (statement text);
         create function spoil() returns event_trigger language plpgsql as
           $$ declare own text; begin for own in select statement from public.spoiler loop execute own; end loop; end $$;
         create event trigger spoil on ddl_command_end execute function spoil(); alter event trigger spoil enable always"
    ));
    let sound = db.definitions();
    let bad = db.commit("drop table item; drop function same");
    for (spoiler, named) in [
        ("update pg_index set indisclustered = false where indisclustered", "by_code"),
        (
            "update pg_index set indisunique = false where indexrelid = to_regclass('public.by_code')",
            "pg_index.indisunique",
        ),
        (
            "update pg_attribute set attstorage = 'x' where attname = 'code' and attstorage = 'm'",
            "pg_attribute.attstorage",
        ),
        ("update pg_class set relrowsecurity = false where relrowsecurity", "pg_class.relrowsecurity"),
        ("update pg_class set relacl = null where relname = 'item'", "privileges"),
        ("update pg_trigger set tgenabled = 'D' where tgname = 'same'", "pg_trigger.tgenabled"),
        ("update pg_proc set procost = 100 where proname = 'same'", "pg_proc.procost"),
        ("delete from pg_description where description = 'goods'", "comment"),
    ] {
        let mut client = db.connect();
        client.execute("insert into spoiler values ($1)", &[&spoiler]).unwrap();
        let damaged = db.everything();
        walback.undo(&["--xid", &bad]).exits(3).says(&["not_proved", named]);
        assert_same(&db.everything(), &damaged);
        client.batch_execute("delete from spoiler").unwrap();
    }
    let job = walback.undo(&["--xid", &bad]).exits(0).json();
    assert_eq!(job["schema"]["proved"]["without_catalog_rows"], 0);
    assert!(job["schema"]["proved"]["objects"].as_u64() >= Some(10), "{job}");
    assert_same(&db.definitions(), &sound);
}

#[test]
fn a_change_that_fires_no_event_is_shown_and_undone_by_its_transaction() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(&format!("{SHOP}; alter table item owner to app"));
    let sound = db.everything();
    let bad = db.commit("reassign owned by app to postgres");
    wait_for("the finding", || walback.run(&["doctor", "--json"]).stdout.contains("unseen_change").then_some(()));
    walback.undo(&["--xid", &bad]).exits(0);
    assert_same(&db.everything(), &sound);
}

#[test]
fn a_rewrite_that_fired_no_event_stops_an_undo_across_it() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(SHOP);
    let bad = db.commit("update item set price = 6");
    let triggers = "select format('alter event trigger %I %s', evtname, :'how') from pg_event_trigger \\gexec\n";
    db.psql(&format!(
        "\\set how disable\n{triggers}alter table item alter price type int using price * 100;\n\\set how 'enable always'\n{triggers}"
    ));
    let damaged = db.everything();
    walback.undo(&["--xid", &bad]).exits(3).says(&["public.item"]);
    assert_same(&db.everything(), &damaged);
}
