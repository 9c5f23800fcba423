//! Standing rules.

use crate::support::{Ran, Rig, Walback};

const SHOP: &str = "create table account (id int primary key, balance int, tags text[], email text, updated_at timestamptz);
    create table visit (id int primary key, updated_at timestamp);
    create table audit (account int, was text);
    create function audit() returns trigger language plpgsql as 'begin insert into audit values (old.id, old.email); return null; end';
    create trigger audit after update on account for each row execute function audit();
    insert into account select n, 10, '{a}', 'old', '2020-01-01' from generate_series(1, 3) n;
    insert into visit values (1, '2020-01-01')";
const RULES: &str =
    "leave_alone = ['audit']\ndelta = ['account.balance']\nmerge = ['account.tags']\ntouch = ['updated_at']\n";

fn set(walback: &Walback, text: &[u8]) -> Ran {
    let file = walback.dir.path().join("rules.toml");
    std::fs::write(&file, text).unwrap();
    walback.run(&["rules", "set", file.to_str().unwrap()])
}

#[test]
fn every_undo_applies_them_and_every_preview_names_them() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(SHOP);
    set(&walback, format!("\u{feff}{}", RULES.replace('\n', "\r\n")).as_bytes()).exits(0);
    assert_eq!(walback.run(&["rules", "show"]).stdout, RULES);
    let bad = db.commit("update account set balance = 99, tags = '{}', email = 'bad' where id < 3; delete from visit");
    db.psql("update account set balance = balance + 1, tags = tags || '{b}', updated_at = '2021-01-01' where id = 1");
    let since = db.psql("select now()");
    walback.run(&["undo", "--xid", &bad]).exits(0).says(&[
        "audit: its rows are left alone",
        "updated_at: gets the present time",
        "'now'",
    ]);
    walback.run(&["undo", "--xid", &bad, "--no-rules"]).exits(3);
    walback.undo(&["--xid", &bad]).exits(0);
    let rows = db.psql(&format!("select balance, tags, email, updated_at > '{since}' from account order by id"));
    assert_eq!(rows, "11|{a,b}|old|t\n10|{a}|old|t\n10|{a}|old|f");
    assert_eq!(
        db.psql(&format!("select count(*), bool_and(updated_at between '{since}' and now()) from audit, visit")),
        "3|t"
    );
}

#[test]
fn a_mistake_is_named_with_its_line_and_changes_nothing() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(SHOP);
    set(&walback, RULES.as_bytes()).exits(0);
    for (text, said) in [
        (&b"\nleave_alone = ['adit']"[..], "did you mean audit?"),
        (b"\ndelta = ['account.email']", "is text"),
        (b"touch = [\n'account.changed_at']", "there is no column"),
        (b"\nleave-alone = []", "leave_alone"),
        (b"\nmerge = 'account.tags'", "sequence"),
        (b"# caf\xe9\nleave_alone = ['caf\xe9']", "UTF-8"),
    ] {
        set(&walback, text).exits(2).says(&["line 2", said]);
    }
    assert_eq!(walback.run(&["rules", "show"]).stdout, RULES);
    let bad = db.commit("delete from visit");
    std::fs::write(walback.data().join("rules.toml"), "\n\ntouch = ['nothing']").unwrap();
    walback.run(&["undo", "--xid", &bad]).exits(2).says(&["line 3"]);
    set(&walback, b"").exits(0);
    walback.undo(&["--xid", &bad]).exits(0);
}

#[test]
fn no_wildcard_leaves_the_version_table_alone() {
    let Rig { walback, db, cluster: _cluster } = Rig::new("create table schema_migrations (version text primary key)");
    set(&walback, b"leave_alone = ['*']").exits(0);
    db.commit("create table doc (); insert into schema_migrations values ('1')");
    walback.undo(&["--deploy", "last"]).exits(0);
    assert_eq!(db.rows("schema_migrations"), "");
}

#[test]
fn a_rebuilt_table_that_is_left_alone_gets_each_row_once() {
    let Rig { walback, db, cluster: _cluster } = Rig::new("create table audit (id int); insert into audit values (1)");
    set(&walback, b"leave_alone = ['audit']").exits(0);
    let bad = db.commit(
        "create table wide (id bigint); insert into wide table audit; drop table audit; alter table wide rename to audit",
    );
    db.psql("insert into audit values (2)");
    walback.undo(&["--xid", &bad]).exits(0);
    assert_eq!(db.rows("audit"), "(1) (2)");
}
