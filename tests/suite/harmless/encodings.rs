//! The journal holds the server's own bytes.

use serde_json::json;

use crate::support::{Db, Ran, Walback, server};

#[test]
fn text_goes_back_as_it_was_and_is_shown_in_utf8() {
    let cluster = server("");
    // The last of each has no equivalent in UTF-8, or two ways to be written.
    for (encoding, word, odd) in [("WIN1252", "süß€", r"\x81"), ("EUC_JP", "日本語", r"\xad\xf0")] {
        let name = encoding.to_lowercase();
        let create = |name: &str| {
            Db::at(&cluster, "postgres")
                .psql(&format!("create database {name} encoding {encoding} template template0"));
            Db::at(&cluster, name)
        };
        let db = create(&name);
        db.psql(&format!(
            "alter database {name} set client_encoding = UTF8; create type mood as enum ('{word}', 'calm');
             create table t (id int primary key, {word} text unique, mood mood default '{word}', tags text[], doc jsonb);
             insert into t values (1, '{word}', default, '{{{word}}}', to_jsonb('{word}'::text)), (2, E'{odd}', 'calm', array[E'{odd}'], null)"
        ));
        let bytes = |db: &Db| db.psql(&format!("select convert_to(t::text, '{encoding}') from t order by id"));
        let (before, walback) = (bytes(&db), Walback::protect(&db));
        for damage in [
            format!("update t set {word} = {word} || E'{odd}', mood = 'calm'"),
            format!("alter table t drop {word}; alter table t alter mood drop default"),
            "truncate t".into(),
            "drop table t; drop type mood".into(),
            format!("alter table t alter {word} type varchar(1) using id"),
        ] {
            walback.undo(&["--xid", &db.commit(&damage)]).exits(0);
            assert_eq!(bytes(&db), before, "{encoding}: {damage}");
        }
        let bad = db.commit("delete from t");
        walback.run(&["show", &bad, "--full"]).exits(0).says(&[&format!("'{word}'")]);
        walback.run(&["export", "--xid", &bad, "--format", "jsonl"]).says(&[&format!(r#""{word}":"{word}""#)]);
        walback.undo(&["--xid", &bad]).exits(0);

        let bad = db.commit("delete from t where id = 1");
        let script = walback.dir.path().join("undo.sql");
        let mut preview = walback.command(&["undo", "--xid", &bad, "--where", &format!("{word} = '{word}'"), "--sql"]);
        Ran::of(preview.stdout(std::fs::File::create(&script).unwrap())).exits(0);
        db.psql(&format!("\\i {}", script.display()));
        assert_eq!(bytes(&db), before, "{encoding}");

        let copy = create(&format!("{name}_copy"));
        walback.run(&["point", "create", "base"]).exits(0);
        walback.run(&["point", "restore", "base", "--target", &copy.url]).exits(0);
        db.psql(&format!("update t set {word} = {word} || E'{odd}{word}'; insert into t (id) values (3)"));
        walback.redo(&copy, &[]).exits(0);
        assert_eq!((bytes(&copy), &walback.get("/v1/status")["gaps"]), (bytes(&db), &json!([])));
    }
}

#[test]
fn a_name_that_is_not_utf8_does_not_stop_init() {
    let cluster = server("");
    Db::at(&cluster, "postgres").psql("create database live encoding SQL_ASCII template template0");
    let db = Db::at(&cluster, "live");
    db.psql(r"create table t (n int); do $$ begin execute E'create table caf\xe9 (n int)'; end $$");
    Walback::protect(&db).undo(&["--xid", &db.commit("insert into t values (1)")]).exits(0);
    assert_eq!(db.rows("t"), "");
}
