//! `restore --as-of`, and a condition on a past table.

use crate::support::{Db, OnDrop, Rig, assert_same};

const SHOP: &str = "create schema shop; grant usage on schema shop to app; create type shop.tier as enum ('free', 'paid');
    create table shop.customer (id serial primary key, tier shop.tier, email text unique, loud text generated always as (upper(email)) stored);
    create table sale (id int generated always as identity, customer int references shop.customer, day date) partition by range (day);
    create table sale_all partition of sale default;
    create view paying as select id from shop.customer where tier = 'paid';
    create function only_app(n int) returns bool language sql immutable as $$select current_user = 'app'$$;
    create table guarded (n int); insert into guarded values (1);
    alter table guarded owner to app; alter table guarded add check (only_app(n)) not valid;
    alter default privileges grant select on tables to app;
    insert into shop.customer (tier, email) select 'free', n || '@example.com' from generate_series(1, 25000) n;
    insert into sale (customer, day) values (1, '2026-01-01')";

#[test]
fn the_past_has_its_schema_and_its_rows() {
    let Rig { walback, db, cluster } = Rig::new(SHOP);
    db.psql("update shop.customer set tier = 'paid' where id < 4; create materialized view total as select count(*) from paying");
    let (moment, then) = (db.lsn(), db.everything());
    db.psql("drop table sale; alter table shop.customer drop tier cascade; delete from shop.customer where id > 9; create table later ()");

    let past = Db::create(&cluster, "past", "");
    walback.run(&["restore", "--as-of", &moment, "--target", &past.url]).exits(0).says(&["25002 rows in 3 tables"]);
    assert_same(&past.everything(), &then);
    assert_eq!(past.psql("insert into shop.customer default values returning id"), "25001");
    walback.run(&["restore", "--as-of", &moment, "--target", &past.url]).exits(3).says(&["not empty"]);

    let part = Db::create(&cluster, "part", "");
    walback
        .run(&["restore", "--as-of", &moment, "--target", &part.url, "--table", "later"])
        .exits(3)
        .says(&["no table later"]);
    walback.run(&["restore", "--as-of", "2020-01-01 00:00Z", "--target", &part.url]).exits(3);
    walback.run(&["restore", "--as-of", &moment, "--target", &part.url, "--table", "sale"]).exits(0);
    assert_eq!(part.psql("select count(*), to_regclass('shop.customer') from sale"), "1|");

    let export = |condition| walback.run(&["export", "--table", "customer", "--as-of", &moment, "--where", condition]);
    assert_eq!(export("tier = 'paid' and id > 1").exits(0).stdout.lines().count(), 3);
    export("tire = 'paid'").exits(2).says(&["tire"]);
}

#[test]
fn with_no_target_a_server_is_started_that_takes_a_password() {
    let setup = "create table doc (id int); insert into doc values (1); alter table doc owner to app; create table secret (id int)";
    let Rig { mut walback, db, cluster } = Rig::with(setup, &[("WALBACK_EXCLUDE_TABLE", "secret")]);
    walback.env.push(("PG_BIN", cluster.bin.display().to_string()));
    let moment = db.lsn();
    db.psql("drop table doc");
    let restored =
        walback.run(&["restore", "--as-of", &moment, "--json"]).exits(4).says(&["the rows of public.secret"]).json();
    let (url, dir) = (restored["url"].as_str().unwrap(), restored["dir"].as_str().unwrap());
    let stop = OnDrop(|| _ = walback.run(&["restore", "--stop", dir]));
    assert_eq!(Db::from_url(url).rows("doc"), "(1)");
    let stranger = format!("postgres://postgres:wrong@{}", url.split_once('@').unwrap().1);
    assert!(Db::from_url(&stranger).try_psql("select").is_err());
    drop(stop);
    assert!(!std::path::Path::new(dir).exists());
}
