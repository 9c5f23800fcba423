//! Histories of statements, with triggers, keys, cascades, conversions and swaps. The oracle is a second database, which runs
//! the later statements and never the bad ones. A repair may be refused, but one that exits 0 must equal it.
//!
//! The journal shows only the reads of a statement that wrote. So each later one finds its row by a name that no bad work
//! changes, and counts only if it wrote that row.

use std::collections::BTreeMap;

use postgres::Client;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};

use crate::support::{Db, Rig, commit, setting};

const SCHEMA: &str = "
    drop schema if exists shop cascade; create schema shop;
    create table payer (id int primary key, name int not null unique, tier int default 1);
    create table invoice (no int primary key, payer_id int not null references payer on update cascade on delete cascade,
                          total int not null default 0, largest int);
    create table line (id int primary key, invoice int references invoice on delete cascade, amount int not null);
    create table audit (payer int, tier int);
    create table product (id int primary key, price numeric(10, 2), width int, height int);
    create table draft (id int primary key, price numeric(10, 2), width int, height int);
    create function add_up() returns trigger language plpgsql as $$ begin
        update shop.invoice set total = total + coalesce(new.amount, 0) - coalesce(old.amount, 0)
        where no = coalesce(new.invoice, old.invoice);
        return null; end $$;
    create function find_largest() returns trigger language plpgsql as $$ begin
        update shop.invoice set largest = (select max(amount) from shop.line where invoice = new.invoice) where no = new.invoice;
        return null; end $$;
    create function note() returns trigger language plpgsql as $$ begin
        insert into shop.audit values (new.name, new.tier); return null; end $$;
    create trigger add_up after insert or update or delete on line for each row execute function add_up();
    create trigger find_largest after insert on line for each row execute function find_largest();
    create trigger note after update of tier on payer for each row execute function note();
    alter table payer enable always trigger note;";

const ROWS: &str = "
    delete from payer; delete from product; delete from draft; delete from audit;
    insert into payer select g, 5 - g, g % 3 from generate_series(1, 4) g;
    insert into invoice (no, payer_id) select g, 1 + g % 4 from generate_series(1, 4) g;
    insert into line select g, 1 + g % 4, g from generate_series(1, 6) g;
    insert into product select g, g + 0.5, g, 10 + g from generate_series(1, 4) g;
    insert into draft values (1, 9, 9, 9);";

/// `KEY` becomes an old key, `NEW` one that no row has had, and `VALUE` a small number.
const BAD_ROWS: [&str; 13] = [
    "update payer set tier = VALUE where name <= KEY",
    "update line set amount = 0 where id = KEY",
    "update product set price = price * 10 where id <= KEY",
    "update product set width = VALUE",
    "update invoice set payer_id = (select min(id) from payer) where no = KEY",
    "update payer set id = id + 100 where name = KEY",
    "update payer set id = -id; update payer set id = name",
    "delete from payer where name = KEY",
    "delete from invoice where no = KEY",
    "delete from line where id <= KEY",
    "delete from product where id = KEY",
    "insert into line select NEW, no, VALUE from invoice where no = KEY",
    "insert into product (id, price, width, height) values (NEW, VALUE, 1, 2)",
];

const BAD_COMMANDS: [&str; 9] = [
    "alter table product alter price type bigint using price * 100",
    "alter table product alter width type bigint",
    "alter table product alter height type text using height::text",
    "alter table payer alter tier set default 7",
    "drop trigger add_up on line",
    "alter table payer disable trigger note",
    "alter table product rename to spare; alter table draft rename to product; alter table spare rename to draft",
    "alter table product rename width to side; alter table product rename height to width;
     alter table product rename side to height",
    "alter table payer add new_id bigint; update payer set new_id = name;
     alter table invoice add new_payer bigint; update invoice set new_payer = new_id from payer where id = payer_id;
     alter table invoice drop payer_id; alter table payer drop id;
     alter table payer rename new_id to id; alter table invoice rename new_payer to payer_id;
     alter table payer add primary key (id);
     alter table invoice alter payer_id set not null, add foreign key (payer_id) references payer on update cascade on delete cascade",
];

const LATER_ROWS: [&str; 16] = [
    "insert into payer (id, name) values (NEW, NEW)",
    "insert into payer (id, name, tier) values (NEW, NEW, VALUE)",
    "insert into invoice (no, payer_id) select NEW, id from payer where name = KEY",
    "insert into invoice (no, payer_id) select NEW, id from payer where name = KEY",
    "insert into line select NEW, no, VALUE from invoice where no = KEY",
    "insert into product (id, price, width, height) values (NEW, VALUE, 3, 4)",
    "insert into product (id, price, width, height) values (NEW, null, VALUE, 5)",
    "update payer set tier = VALUE where name = KEY",
    "update payer set id = NEW where name = KEY",
    "update invoice set payer_id = id from payer where name = KEY and no = 1",
    "update line set amount = amount + 1 where id = KEY",
    "update product set price = VALUE where id = KEY",
    "update product set width = VALUE where id = KEY",
    "delete from line where id = KEY",
    "delete from product where id = KEY",
    "delete from payer where name = KEY",
];

const LATER_COMMANDS: [&str; 4] = [
    "create table rebuilt (id bigint constraint key_NEW primary key, price numeric(10, 2), width int, height int);
     insert into rebuilt select id, price, width, height::int from product; drop table product; alter table rebuilt rename to product",
    "alter table product rename to retired_NEW;
     create table product (like retired_NEW, constraint key_NEW primary key (id)); insert into product select * from retired_NEW",
    "alter table product alter price type numeric(12, 3)",
    "alter table line add remark_NEW text",
];

struct History {
    random: StdRng,
    fresh: u32,
    has_commands: bool,
    story: Vec<String>,
}

impl History {
    fn draw(&mut self, rows: &[&str], commands: &[&str], share_of_commands: f64) -> (String, bool) {
        let is_command = self.random.random_bool(share_of_commands);
        self.has_commands |= is_command;
        self.fresh += 1;
        let statement = if is_command { commands } else { rows }.choose(&mut self.random).unwrap();
        let [key, value] = [1..5, 0..4].map(|range| self.random.random_range(range).to_string());
        let filled = statement.replace("KEY", &key).replace("VALUE", &value).replace("NEW", &self.fresh.to_string());
        (filled, is_command)
    }

    /// Returns the transaction, if the statement was accepted and changed something.
    fn run(&mut self, client: &mut Client, (statement, is_command): &(String, bool)) -> Option<String> {
        let mut txn = client.transaction().unwrap();
        let wrote = |message: &_| matches!(message, postgres::SimpleQueryMessage::CommandComplete(1..));
        txn.simple_query(statement).ok().filter(|messages| *is_command || messages.iter().any(wrote))?;
        let xid = txn.query_one("select pg_current_xact_id()::text", &[]).unwrap().get(0);
        txn.commit().unwrap();
        self.story.push(format!("{xid}: {statement}"));
        Some(xid)
    }

    /// Returns the bad transactions.
    fn play(&mut self, live: &mut Client, control: &mut Client) -> Vec<String> {
        let mut bad = Vec::new();
        while bad.is_empty() || self.random.random_bool(0.25) {
            let statement = self.draw(&BAD_ROWS, &BAD_COMMANDS, 0.2);
            bad.extend(self.run(live, &statement));
        }
        self.story.push("-- later".into());
        for _ in 0..self.random.random_range(1..6) {
            let statement = self.draw(&LATER_ROWS, &LATER_COMMANDS, 0.05);
            if self.run(live, &statement).is_some() {
                // Without the bad work it may be rejected, and then it has done nothing.
                _ = control.batch_execute(&statement.0);
            }
        }
        bad
    }
}

/// Each table's columns in their order, and its rows.
fn state(client: &mut Client) -> Vec<String> {
    let sql = "select format('%s (%s): %s', relname,
                  (select string_agg(attname || ' ' || format_type(atttypid, atttypmod), ', ' order by attnum)
                   from pg_attribute where attrelid = c.oid and attnum > 0 and not attisdropped),
                  query_to_xml(format('select string_agg(t::text, '' '' order by t::text) s from %s t', c.oid::regclass), false, true, ''))
               from pg_class c where relnamespace = 'shop'::regnamespace and relkind = 'r' order by 1";
    client.query(sql, &[]).unwrap().iter().map(|row| row.get::<_, String>(0).replace('\n', "")).collect()
}

fn connect(db: &Db) -> Client {
    let mut client = db.connect();
    client.batch_execute("set search_path = shop; set client_min_messages = warning").unwrap();
    client
}

/// The job, or the plan if that was refused.
fn repair(rig: &Rig, request: &Value) -> Value {
    let (status, plan) = rig.walback.http("POST", "/v1/plans", &request.to_string());
    assert_eq!(status, 201, "{plan:#}");
    let path = format!("/v1/plans/{}/execute?wait=true", plan["id"].as_str().unwrap());
    if plan["outcome"] == "refused" { plan } else { rig.walback.http("POST", &path, "").1 }
}

/// `prepare` runs before each history. It gives the copy for a redo, or none for an undo.
fn check_all(count: u64, prepare: impl Fn(&Rig) -> Option<Db>) {
    let first = setting("FIRST_SEED", 0);
    let mut tally = BTreeMap::<String, u64>::new();
    for seeds in (first..first + count).collect::<Vec<_>>().chunks(100) {
        let rig = Rig::new("");
        let (live, control) = (&mut connect(&rig.db), &mut connect(&Db::create(&rig.cluster, "control", "")));
        let mut is_altered = true;
        for seed in seeds {
            for client in [&mut *live, &mut *control] {
                commit(client, &format!("{}{ROWS}", if is_altered { SCHEMA } else { "" }));
            }
            let copy = prepare(&rig);
            let random = StdRng::seed_from_u64(*seed);
            let mut history = History { random, fresh: 10, has_commands: false, story: Vec::new() };
            let bad = json!({ "xid": history.play(live, control) });
            is_altered = history.has_commands;
            let damaged = state(live);
            let (result, repaired) = match &copy {
                None => (repair(&rig, &json!({ "kind": "undo", "select": bad })), state(live)),
                Some(copy) => {
                    let request = json!({ "kind": "redo", "target": copy.url, "except": [bad] });
                    (repair(&rig, &request), state(&mut connect(copy)))
                }
            };
            let wanted = state(control);
            let ending = match result["outcome"].as_str().unwrap_or_default() {
                "complete" if repaired == wanted => "equal".into(),
                "refused" if copy.is_some() || repaired == damaged => {
                    let kinds = [&result["schema"]["conflicts"][0]["kind"], &result["conflicts"]["groups"][0]["kind"]];
                    let why = kinds.into_iter().chain([&result["error"]["code"]]).find_map(Value::as_str);
                    format!("refused: {}", why.unwrap())
                }
                "partial" if copy.is_some() => "partial".into(),
                outcome => {
                    let differing = |a: &[String], b: &[String]| {
                        a.iter().filter(|own| !b.contains(own)).cloned().collect::<Vec<_>>()
                    };
                    println!(
                        "seed {seed} is {outcome} {}\n{}\n     got {:?}\n  wanted {:?}\n",
                        result["error"],
                        history.story.join("\n"),
                        differing(&repaired, &wanted),
                        differing(&wanted, &repaired)
                    );
                    "WRONG".into()
                }
            };
            *tally.entry(ending).or_default() += 1;
        }
    }
    println!("{tally:?}");
    assert!(!tally.contains_key("WRONG"));
    assert!(count < 50 || tally["equal"] > count / 2, "too many were refused: {tally:?}");
}

#[test]
fn an_undo_that_completes_equals_the_later_statements_alone() {
    check_all(setting("HISTORIES", 60), |_| None);
}

#[test]
fn a_redo_that_completes_equals_the_later_statements_alone() {
    check_all(setting("HISTORIES", 60).div_ceil(10), |rig| {
        rig.walback.run(&["point", "drop", "copy"]);
        Some(rig.walback.restored(&rig.cluster, "copy"))
    });
}
