//! `--carry`, `--save-later` and the command that a refusal offers, beyond what a scenario can show.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use serde_json::json;

use super::paste;
use crate::support::{Db, OnDrop, Rig, TOKEN, Walback, assert_same, server, wait_for};

const PEOPLE: &str =
    "create table person (id int primary key, name varchar(40), tags jsonb default '{}', age int default 1);
    insert into person select n, 'A B C' from generate_series(1, 20) n";
const SPLIT: &str = "alter table person add first text, add last text;
    update person set first = 'A', last = 'B'; alter table person drop name;
    create table note (id serial primary key, body text)";
const CARRY: &str = "person.name=first || ' ' || last";

#[test]
fn bad_flags_are_errors_in_the_preview() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(PEOPLE);
    let bad = db.commit(SPLIT);
    db.psql("update person set last = 'x' where id = 1");
    let before = db.everything();
    for (flag, value, said) in [
        ("--carry", "person.name=first ||", "syntax error"),
        ("--carry", "person.name=frist", "frist"),
        ("--carry", "person.nmae=first", "no column nmae"),
        ("--carry", "people.name=first", "no table people"),
        ("--carry", "person.name='last'", "names no column"),
        ("--carry", "person.name=last::int", "invalid input"),
        ("--carry", "person.name=last || nextval('note_id_seq')", "read-only"),
        ("--carry", "person.age=length(unnest(array[first, last]))", "one value for each row"),
        ("--carry", "person.name=repeat(last, 41)", "too long"),
        ("--carry", "person.name=max(last)", "aggregate"),
        ("--carry", "person.name", "no expression"),
        ("--merge", "person.age", "not a jsonb or array column"),
        ("--merge", "person.tgas", "did you mean tags?"),
        ("--on-conflict", "people=overwrite", "no table people"),
        ("--on-conflict", "person=newest", "keep-later"),
        ("--save-later", "pg_saved", "reserved"),
        ("--save-later", "a.b", "not the name of a schema"),
        ("--where", "old.nmae is null", "nmae"),
    ] {
        walback.run(&["undo", "--xid", &bad, flag, value]).exits(2).says(&[said]);
    }
    walback
        .undo(&["--xid", &bad, "--carry", CARRY, "--batch-rows", "5", "--columns-last"])
        .exits(3)
        .says(&["not_in_batches"]);
    assert_same(&db.everything(), &before);
}

#[test]
fn a_refusal_ends_with_a_command_that_destroys_nothing() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(&format!("{PEOPLE}; create schema saved"));
    let bad = db.commit(&format!("update person set tags = '{{\"a\": 1}}', age = 0; {SPLIT}"));
    db.psql("update person set tags = tags || '{\"b\": 2}' where id = 1; update person set age = 9 where id = 2");
    db.psql("insert into note (body) values ('it''s new'); update person set last = 'D' where id = 3");
    let refusal = walback.run(&["undo", "--xid", &bad, "--carry", CARRY, "--execute", "--yes"]).exits(3);
    paste(&walback, &refusal).exits(0);
    assert_eq!(
        db.psql("select name, tags, age from person where id < 4 order by id"),
        "A B C|{\"b\": 2}|1\nA B C|{}|9\nA D|{}|1"
    );
    assert_eq!(db.psql("table saved_2.note"), "1|it's new");
}

#[test]
fn no_command_is_offered_where_only_the_operator_knows_the_value() {
    let Rig { walback, db, cluster: _cluster } =
        Rig::new(&format!("{PEOPLE}; alter table person alter name set not null"));
    let bad = db.commit(SPLIT);
    db.psql("insert into person (id, first) values (30, 'x')");
    let plan = walback.run(&["undo", "--xid", &bad, "--json"]).exits(3).json();
    assert_eq!((&plan["error"]["command"], &plan["remedy"]), (&json!(null), &json!(null)));
}

#[test]
fn a_unit_is_converted_back_only_by_the_operator_and_only_after_its_change() {
    let setup =
        "create table parcel (id int primary key, grams int, cents int); insert into parcel values (1, 1500, 1)";
    let Rig { walback, db, cluster: _cluster } = Rig::new(setup);
    let label = |work: &str| db.commit(&format!("select walback.label('units'); {work}"));
    label("alter table parcel add note text");
    db.psql("insert into parcel values (2, 5999, 20)");
    label("alter table parcel alter grams type bigint using grams / 1000");
    db.psql("insert into parcel values (3, 7, 30)");
    label("update parcel set cents = cents * 100 where id = 1");
    db.psql("insert into parcel values (4, 8, 4000)");
    let refusal = walback.run(&["undo", "--label", "units", "--json"]).exits(3).says(&["--carry"]).json();
    assert_eq!(refusal["remedy"], json!(null));
    walback
        .undo(&["--label", "units", "--carry", "parcel.grams=grams * 1000", "--carry", "parcel.cents=cents / 100"])
        .exits(0);
    assert_eq!(db.rows("parcel"), "(1,1500,1) (2,5999,20) (3,7000,30) (4,8000,40)");
}

#[test]
fn what_is_neither_carried_nor_saved_draws_a_warning() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(PEOPLE);
    let bad = db.commit(&format!("{SPLIT}; insert into note values (1, 'a')"));
    db.psql("delete from note; update person set last = 'x' where id = 1");
    let carry = "person.name=(select body from note where body = first || last)";
    let preview = walback.run(&["undo", "--xid", &bad, "--carry", carry, "--save-later", "saved"]).exits(0);
    preview.says(&["NULL in 1 row", "only what its subquery reads", "deleted 1 row of public.note"]);
}

#[test]
fn writes_that_race_the_undo_are_carried_or_saved() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(PEOPLE);
    let bad = db.commit(SPLIT);
    let (open, written) = (AtomicBool::new(true), AtomicU64::new(0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut client = db.connect();
            for n in (100..).take_while(|_| open.load(Relaxed)) {
                let write = format!(
                    "insert into person (id, first, last) values ({n}, 'N', {n}); insert into note (body) values ({n})"
                );
                written.fetch_add(client.batch_execute(&write).is_ok().into(), Relaxed);
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
        });
        let _close = OnDrop(|| open.store(false, Relaxed));
        wait_for("traffic", || (written.load(Relaxed) > 20).then_some(()));
        walback.undo(&["--xid", &bad, "--carry", CARRY, "--save-later", "saved"]).exits(0);
    });
    let kept = "select count(*) from person join saved.note on body = person.id::text where name = 'N ' || body";
    assert_eq!(db.psql(kept), written.into_inner().to_string());
}

#[test]
fn a_script_carries_and_saves_and_the_undo_can_be_undone() {
    let owned = format!("{PEOPLE}; alter table person owner to app");
    let Rig { walback, db, cluster: _cluster } = Rig::new(&owned);
    let bad = db.commit(SPLIT);
    db.psql("insert into note (body) values ('n'); update person set last = current_user where id = 1");
    let damaged = db.everything();
    let flags = ["undo", "--xid", &bad, "--carry", "person.name=last || ' ' || current_user", "--save-later", "saved"];
    db.psql(&walback.run(&[&flags[..], &["--sql"]].concat()).exits(0).stdout);
    assert_eq!(db.psql("select name, body from person, saved.note where person.id = 1"), "postgres app|n");
    let undo = walback.get("/v1/transactions?limit=1")["items"][0]["xid"].as_str().unwrap().to_owned();
    walback.undo(&["--xid", &undo]).exits(0);
    assert_same(&db.everything(), &damaged);
}

#[test]
fn a_shadow_table_that_a_trigger_kept_in_step_is_followed() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(PEOPLE);
    let label = |work: &str| db.commit(&format!("select walback.label('swap'); {work}"));
    label(
        "create table shadow (like person including all); insert into shadow table person;
           create function mirror() returns trigger language plpgsql as
             'begin update shadow set age = new.age where id = new.id; return null; end';
           create trigger mirror after update on person for each row execute function mirror()",
    );
    db.psql("update person set age = 2 where id = 1");
    label("drop function mirror cascade; alter table person rename to retired; alter table shadow rename to person");
    db.psql("update person set age = age + 1 where id < 3");
    label("drop table retired");
    db.psql("delete from person where id > 3");
    walback.undo(&["--label", "swap"]).exits(0);
    assert_eq!(db.psql("select string_agg(age::text, ' ' order by id) from person"), "3 2 1");
}

#[test]
fn a_rehearsal_takes_the_same_flags() {
    let cluster = server("");
    let loosen = "alter table person alter age drop not null";
    let traffic = "update person set last = 'D' where id = 1; insert into note (body) values ('n');
                   insert into person (id, first, last, age) values (30, 'E', 'F', null)";
    let db = Db::create(&cluster, "live", &format!("{PEOPLE}; alter table person alter age set not null"));
    let psql = cluster.bin.join("psql").display().to_string();
    let traffic = format!("{psql} -Xq -c \"{traffic}\"");
    let flags = ["--carry", CARRY, "--fill", "person.age=length(last)", "--save-later", "saved", "--traffic", &traffic];
    let migration = ["--", &psql, "-Xq", "-c", &format!("{SPLIT}; {loosen}")].map(str::to_owned);
    let words = [&["rehearse"], &flags[..], &migration.each_ref().map(String::as_str)].concat();
    Walback::new(&db.url).run(&words).exits(0);
    assert_eq!(db.psql("select name, age from person where id in (1, 30) order by id"), "A D|1\nE F|1");
}

#[test]
fn a_repeated_request_gives_the_first_ones_plan_or_job() {
    let Rig { mut walback, db, cluster: _cluster } = Rig::new(PEOPLE);
    let request = json!({"kind": "undo", "select": {"xid": db.commit("delete from person")}}).to_string();
    let post = |walback: &Walback, key: &str, path: &str, body: &str| {
        let agent: ureq::Agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let sent = agent.post(format!("{}{path}", walback.url)).header("Authorization", format!("Bearer {TOKEN}"));
        let answer: serde_json::Value =
            sent.header("Idempotency-Key", key).send(body).unwrap().body_mut().read_json().unwrap();
        answer["id"].as_str().or(answer["code"].as_str()).unwrap().to_owned()
    };
    let at_once = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(|| post(&walback, "a", "/v1/plans", &request))).map(|own| own.join().unwrap())
    });
    assert_eq!(at_once, ["p1"; 3]);
    assert_eq!(post(&walback, "b", "/v1/plans/p1/dry-run?wait=true", ""), "j1");
    walback.kill();
    walback.start();
    assert_eq!(post(&walback, "a", "/v1/plans", &request), "p1");
    assert_eq!(post(&walback, "b", "/v1/plans/p1/dry-run", ""), "j1");
    assert_eq!(post(&walback, "b", "/v1/plans/p1/execute", ""), "key_reused");
    assert_eq!(post(&walback, "c", "/v1/plans", &request), "p2");
}
