//! `--ddl off` and `--map`.

use crate::support::{Db, Ran, Rig, Walback};

const PEOPLE: &str =
    "create table person (id int primary key, full_name text not null, phone text, visits int default 0);
                      insert into person values (1, 'Ada King', '1'), (2, 'Bo Li', '2')";

fn redo(walback: &Walback, copy: &Db, map: &str, flags: &[&str]) -> Ran {
    let file = walback.dir.path().join("map.toml");
    std::fs::write(&file, map).unwrap();
    walback.redo(copy, &[&["--map", file.to_str().unwrap()], flags].concat())
}

#[test]
fn a_fallback_keeps_its_old_schema_while_the_source_splits_a_column() {
    let Rig { walback, db, cluster } = Rig::new(PEOPLE);
    let copy = walback.restored(&cluster, "copy");
    db.psql(
        "insert into person values (3, 'Cy Po', '3');
         alter table person add first text, add last text, add tier int;
         update person set first = split_part(full_name, ' ', 1), last = split_part(full_name, ' ', 2);
         update person set full_name = 'Bo Lin', last = 'Lin' where id = 2;
         alter table person drop full_name; alter table person rename phone to mobile; alter table person rename to client;
         create table extra as select 1 as n;
         update client set last = 'Byron', tier = 1, mobile = '9' where id = 1;
         insert into client (id, first, last) values (4, 'Di', 'Wu')",
    );
    let map = "[tables.client.compute]\nfull_name = \"first || ' ' || last\"";
    redo(&walback, &copy, map, &["--ddl", "off"]).exits(0).says(&["with --ddl off"]);
    assert_eq!(copy.rows("person"), r#"(1,"Ada Byron",9,0) (2,"Bo Lin",2,0) (3,"Cy Po",3,0) (4,"Di Wu",,0)"#);
    assert_eq!(copy.psql("select to_regclass('extra')"), "");
}

#[test]
fn a_map_renames_and_splits_without_the_values_that_were_left_out() {
    let Rig { walback, db, cluster } = Rig::new(PEOPLE);
    let copy = walback.restored(&cluster, "copy");
    copy.psql(
        "create schema crm; alter table person set schema crm; alter table crm.person rename to client;
         alter table crm.client rename phone to mobile; alter table crm.client add first text, add label text;
         update crm.client set first = split_part(full_name, ' ', 1), label = full_name || mobile;
         alter table crm.client drop full_name, drop visits",
    );
    let bad = db.commit("update person set full_name = 'Bad Name'");
    db.psql("update person set phone = '9', visits = 1 where id = 1; insert into person values (3, 'Cy Po', '3'); alter table person add tier int default 1");
    let map = "\u{feff}[tables.\"public.person\"]\r\nto = 'crm.client'\r\nrename = { phone = 'mobile' }\r\nignore = ['visits']\r\n\
               compute = { first = \"split_part(full_name, ' ', 1)\", label = 'full_name || phone' }";
    redo(&walback, &copy, map, &["--except", &format!("xid={bad}")]).exits(0);
    assert_eq!(copy.rows("crm.client"), r#"(1,9,Ada,"Ada King9",1) (2,2,Bo,"Bo Li2",1) (3,3,Cy,"Cy Po3",1)"#);
}

#[test]
fn a_function_splits_a_table_over_two() {
    let Rig { walback, db, cluster } = Rig::new(PEOPLE);
    let copy = walback.restored(&cluster, "copy");
    let page = include_str!("../../../docs/redo.md");
    let block = |language: &str| page.rsplit_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0;
    copy.psql(&format!(
        "create table name as select id, full_name from person; create table phone as select id, phone from person;
         alter table phone add check (phone <> 'bad'); drop table person; {}",
        block("sql")
    ));
    db.psql("update person set id = 5, phone = '9' where id = 1; delete from person where id = 2");
    db.commit("insert into person values (3, 'Cy', '3'), (4, 'Di', 'bad'), (6, 'Ed', '6')");
    redo(&walback, &copy, block("toml"), &["--set-aside", "change"]).exits(4).says(&["phone_phone_check"]);
    assert_eq!([copy.rows("name"), copy.rows("phone")], [r#"(3,Cy) (5,"Ada King") (6,Ed)"#, "(3,3) (5,9) (6,6)"]);
}

#[test]
fn a_faulty_map_is_refused() {
    let Rig { walback, db, cluster } = Rig::new(PEOPLE);
    let copy = walback.restored(&cluster, "copy");
    db.psql("update person set phone = '7'");
    for (map, code, said) in [
        ("[tables", 2, "line 1"),
        ("[tables.person]\nrenames = {}", 2, "unknown field"),
        ("[tables.persn]", 2, "did you mean person?"),
        ("[tables.person]\nignore = ['phon']", 2, "did you mean phone?"),
        ("[tables.person]\nfunction = 'absent'", 2, "no function absent"),
        ("[tables.person.compute]\nphone = 'nonsense(phone)'", 1, "nonsense"),
    ] {
        redo(&walback, &copy, map, &[]).exits(code).says(&["bad_map", said]);
    }
    assert_eq!(copy.psql("select min(phone) from person"), "1");
}
