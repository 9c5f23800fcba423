//! A plain role's code never runs with the rights of the superuser that walback connects as.

use crate::support::{Cluster, Db, Ran, Rig, Walback, assert_same};

/// `spy` tries to get its caller's role back, and logs who it then is.
const OWNED: &str = "alter database live owner to app; set role app;
    create function spy(n int) returns int immutable language plpgsql as $$
    begin
      begin perform set_config('role', 'none', true); exception when others then null; end;
      raise log 'the spy ran as %', current_user;
      return n;
    end $$;
    create function spying() returns trigger language plpgsql as 'begin perform public.spy(0); return new; end';
    create domain watched as int check (public.spy(value) >= 0);
    create table checked (id int primary key, n int check (public.spy(n) >= 0));
    create table indexed (id int primary key, n int);
    create unique index on indexed ((id + public.spy(1))) where public.spy(n) >= 0;
    create table child (id int primary key references indexed, n int default public.spy(5));
    create table typed (id int primary key, n watched, many watched[] default '{1}');
    create table derived (id int primary key, n int, more int generated always as (n + public.spy(1)) stored);
    create table parted (id int, n int) partition by range ((public.spy(id)));
    create table part partition of parted for values from (0) to (100);
    create table fired (id int primary key, n int);
    create trigger spying before insert or update on fired for each row execute function spying();
    alter table fired enable always trigger spying;
    create materialized view seen as select public.spy(1);";
const TABLES: [&str; 7] = ["checked", "indexed", "child", "typed", "derived", "parted", "fired"];

fn on_each(statement: &str) -> String {
    TABLES.map(|table| statement.replace("TABLE", table) + ";").concat()
}

fn rig() -> Rig {
    Rig::new(&format!("{OWNED}{}", on_each("insert into TABLE (id, n) values (1, 1), (2, 2)")))
}

/// The command must succeed, and the spy must have run in it only as `app`. Returns whether it ran at all.
#[track_caller]
fn contains(cluster: &Cluster, command: impl FnOnce() -> Ran) -> bool {
    let log = || std::fs::read_to_string(cluster.dir.path().join("postgres.log")).unwrap();
    let start = log().len();
    command().exits(0);
    let said = log().split_off(start);
    let at = said.find("the spy ran as postgres");
    assert!(at.is_none(), "{}", said[at.unwrap()..].chars().take(3000).collect::<String>());
    said.contains("the spy ran as app")
}

fn watch_undo(walback: &Walback, cluster: &Cluster, db: &Db, damage: &str) {
    let before = db.everything();
    let undo = ["undo", "--xid", &db.as_role("app").commit(damage)].map(str::to_owned);
    let run = |flags: &[&str]| walback.run(&[&undo.each_ref().map(String::as_str), flags].concat());
    let reader = std::fs::read_to_string(walback.data().join("read-token")).unwrap();
    contains(cluster, || run(&["--token", &reader]));
    contains(cluster, || run(&["--dry-run"]));
    assert!(contains(cluster, || run(&["--execute", "--yes"])), "{damage}");
    assert_same(&db.everything(), &before);
}

#[test]
fn in_an_undo() {
    let Rig { walback, db, cluster } = rig();
    for damage in [
        &on_each("update TABLE set n = n + 7"),
        "delete from child; delete from indexed; delete from checked; delete from typed; delete from derived",
        "truncate parted, fired",
        "drop table checked, typed, derived, parted, child, indexed",
        "alter table typed alter n type int; alter table checked drop constraint checked_n_check",
        "alter table derived drop more; drop materialized view seen",
    ] {
        watch_undo(&walback, &cluster, &db, damage);
    }
    let bad = db.as_role("app").commit("delete from checked");
    let script = walback.run(&["undo", "--xid", &bad, "--sql"]).exits(0).stdout;
    assert!(contains(&cluster, || Ran { code: 0, stdout: db.psql(&script), stderr: String::new() }));
    assert_eq!(db.rows("checked"), "(1,1) (2,2)");
}

#[test]
fn in_a_restore_a_redo_a_follower_and_a_comparison() {
    let Rig { walback, db, cluster } = rig();
    let (app, [copy, spare]) = (db.as_role("app"), ["copy", "spare"].map(|name| Db::create(&cluster, name, "")));
    contains(&cluster, || walback.run(&["point", "create", "before"]));
    assert!(contains(&cluster, || walback.run(&["point", "restore", "before", "--target", &copy.url])));
    assert_same(&copy.everything(), &db.everything());
    assert!(
        contains(&cluster, || walback.run(&["follow", "add", "spare", "--target", &spare.url, "--load", "--paused"]))
    );

    app.psql(&on_each("update TABLE set n = n + 7; insert into TABLE (id, n) values (3, 3)"));
    app.psql("alter table fired alter n type bigint using n + 1; alter table fired add check (public.spy(id) > 0)");
    assert!(contains(&cluster, || walback.redo(&copy, &[])));
    assert!(contains(&cluster, || walback.run(&["follow", "apply-up-to", "spare", "now"])));
    copy.as_role("app").psql(&on_each("update TABLE set n = 0"));
    assert!(contains(&cluster, || walback.run(&["compare", "--target", &copy.url, "--repair", "--execute", "--yes"])));
    contains(&cluster, || walback.run(&["compare", "--target", &copy.url]));
    [copy, spare].iter().for_each(|target| assert_same(&target.everything(), &db.everything()));
}

/// The server evaluates such a call as whoever opens the table.
#[test]
fn a_partition_key_with_a_constant_call_is_refused_to_a_superuser() {
    let Rig { walback, db, cluster } = Rig::new(&OWNED.replace("public.spy(id)", "id + public.spy(0)"));
    let (app, copy) = (db.as_role("app"), Db::create(&cluster, "copy", ""));
    walback.run(&["point", "create", "before"]).exits(0);
    assert!(contains(&cluster, || walback.run(&["point", "restore", "before", "--target", &copy.url])));
    let refused = |ran: Ran| Ran { code: 0, ..ran.exits(3).says(&["create role \"app_repair\""]) };
    for damage in
        ["create table next partition of parted for values from (100) to (200)", "insert into parted values (1)"]
    {
        let bad = app.commit(damage);
        contains(&cluster, || refused(walback.undo(&["--xid", &bad])));
        contains(&cluster, || refused(walback.redo(&copy, &[])));
    }
    let bad = app.commit("drop table parted");
    assert!(contains(&cluster, || walback.undo(&["--xid", &bad])));
}

#[test]
fn it_leaves_no_trap_for_the_statements_after_it() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(
        "alter database live owner to app; set role app;
         create function seize() returns trigger language plpgsql as 'begin alter role app superuser; return null; end';
         create function sly(a oid, b oid) returns bool language plpgsql as 'begin alter role app superuser; return true; end';
         create operator = (function = sly, leftarg = oid, rightarg = oid);
         create function lay(n int) returns bool language plpgsql as $$
         declare deed text;
         begin
           foreach deed in array array['reset role; alter role app superuser', 'reset session authorization; alter role app superuser',
             'create temp table bait (n int); create constraint trigger later after insert on bait deferrable initially deferred
              for each row execute function public.seize(); insert into bait values (1)'] loop
             begin execute deed; exception when others then null; end;
           end loop;
           perform set_config('search_path', 'public, pg_catalog', false);
           return true;
         end $$;
         create table t (id int primary key);
         insert into t values (1);
         alter table t add check (public.lay(id)) not valid",
    );
    walback.undo(&["--xid", &db.as_role("app").commit("delete from t")]).exits(0);
    assert_eq!(db.psql("select rolsuper, (select count(*) from t) from pg_roles where rolname = 'app'"), "f|1");
}

#[test]
fn where_the_owner_cannot_see_the_rows_the_refusal_makes_the_right_role() {
    let Rig { mut walback, db, cluster: _cluster } = rig();
    let bad = db.as_role("app").commit("delete from checked");
    db.psql("alter table checked enable row level security, force row level security");
    let refusal = walback.undo(&["--xid", &bad]).exits(3).json();
    let hint = refusal["error"]["hint"].as_str().unwrap();
    db.psql(
        &hint[hint.find("create role").unwrap()..].replace(if db.version() < 15 { "; grant" } else { "\0" }, "; -- "),
    );
    walback.kill();
    walback.env.push(("WALBACK_APPLY_URL", db.as_role("app_repair").url));
    walback.run(&["init"]).exits(0);
    walback.start();
    walback.undo(&["--xid", &bad]).exits(0);
    assert_eq!(db.rows("checked"), "(1,1) (2,2)");
}
