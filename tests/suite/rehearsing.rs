//! `walback rehearse`.

use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::scenario::check_all;
use crate::support::{Cluster, Db, Process, Ran, Walback, assert_same, server};

const SHOP: &str = "create type mood as enum ('glad', 'sad');
    create table customer (id serial primary key, email varchar(40) check (email <> ''), cents numeric(8, 2), mood mood);
    insert into customer (email, cents, mood) select nullif(n, 1) || '@example.com', n * 1.25, 'sad' from generate_series(1, 10) n;
    create table event (what text, n int); insert into event values ('a', 1), ('a', 1), ('b', 2);
    create table wish (id int); create table schema_migrations (version text primary key); insert into schema_migrations values ('1')";

struct Stage {
    walback: Walback,
    db: Db,
    _cluster: Option<Cluster>,
}

impl Stage {
    fn new() -> Self {
        let cluster = server("");
        let mut stage = Self::at(Db::create(&cluster, "live", SHOP));
        stage._cluster = Some(cluster);
        stage
    }

    fn at(db: Db) -> Self {
        let mut walback = Walback::new(&db.url);
        let bin = std::path::Path::new(db.tool("psql").get_program()).parent().unwrap().display().to_string();
        walback
            .env
            .extend([("PATH", format!("{bin}:/usr/bin:/bin")), ("TMPDIR", walback.dir.path().display().to_string())]);
        Self { walback, db, _cluster: None }
    }

    fn command(&self, flags: &[&str], migration: &str) -> Command {
        let mut command = self
            .walback
            .command(&[&["rehearse"], flags, &["--", "psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-f"]].concat());
        let file = self.walback.dir.path().join("migration.sql");
        std::fs::write(&file, migration).unwrap();
        command.arg(file);
        command
    }

    /// Also checks that nothing of walback stays.
    #[track_caller]
    fn rehearse(&self, flags: &[&str], migration: &str, code: i32) -> Ran {
        let ran = Ran::of(&mut self.command(flags, migration)).exits(code);
        self.assert_clean();
        ran
    }

    #[track_caller]
    fn assert_clean(&self) {
        let traces = "select (select count(*) from pg_replication_slots), to_regnamespace('walback'),
                             (select count(*) from pg_event_trigger where evtname like 'walback%')";
        assert_eq!(self.db.psql(traces), "0||0");
        let mut files = std::fs::read_dir(self.walback.dir.path()).unwrap().map(|entry| entry.unwrap());
        assert!(files.all(|entry| entry.file_type().unwrap().is_file()));
    }
}

fn sql(statements: &str) -> String {
    format!("psql -Xq -v ON_ERROR_STOP=1 \"$DATABASE_URL\" <<'END'\n{statements}\nEND")
}

fn found(findings: &Value) -> Vec<String> {
    let line =
        |finding: &Value| format!("{} {} {}", finding["kind"], finding["object"], finding["count"]).replace('"', "");
    findings.as_array().unwrap().iter().map(line).collect()
}

#[test]
fn a_reversible_migration_passes_with_what_it_destroyed_and_locked() {
    let stage = Stage::new();
    let before = stage.db.everything();
    let migration = "begin; alter table customer drop email; alter table customer alter cents type int; drop table event;
                     delete from customer where id = 10; update schema_migrations set version = '2'; create index on wish (id); commit";
    let report = stage.rehearse(&["--json"], migration, 0).json();
    assert_same(&stage.db.everything(), &before);
    assert_eq!(
        found(&report["destroyed"]),
        [
            "rows_deleted public.customer 1",
            "column_dropped public.customer.email 8",
            "values_overwritten public.customer.cents 7",
            "table_dropped public.event 3"
        ]
    );
    let lock = |table: &str| report["locks"].as_array().unwrap().iter().find(|lock| lock["table"] == table).unwrap();
    assert_eq!([&lock("public.customer")["rewritten"], &lock("public.wish")["mode"]], [&json!(true), &json!("SHARE")]);
    assert_eq!(lock("public.event")["blocks"], "reads and writes");
    assert_eq!((&report["reversible"], &report["empty_tables"]), (&json!(true), &json!(["public.wish"])));
    assert!(report["undo"]["milliseconds"].as_u64().unwrap() > 0);

    stage
        .rehearse(&["--fail-on", "data-loss"], migration, 3)
        .says(&["public.customer.email: dropped with 8 values", "destroys data"]);
    let harmless = "alter table customer rename email to mail; alter table customer alter cents type numeric(12, 4), alter id type bigint;
                    update customer set mail = 'none' where mail is null; alter type mood rename value 'sad' to 'blue'; alter table event rename to e";
    stage
        .rehearse(&["--fail-on", "data-loss,no-change"], harmless, 0)
        .says(&["Destroyed: nothing", "empty tables prove nothing"]);
    stage.rehearse(&[], "select 1", 0).says(&["changed nothing"]);
    stage.rehearse(&["--fail-on", "no-change"], "select 1", 3);
    assert_same(&stage.db.everything(), &before);

    // The server prints this differently once it has been made from its own printout.
    stage.db.psql("alter table customer add check (email not in ('a', 'b') and id between 1 and 99)");
    stage.rehearse(&[], "alter table customer drop email", 0);
}

#[test]
fn an_irreversible_migration_and_a_failed_command_are_told_apart() {
    let stage = Stage::new();
    let (before, file) = (stage.db.everything(), stage.walback.dir.path().join("junit.xml"));
    let flags = ["--json", "--junit", file.to_str().unwrap()];
    let junit = || {
        let list = "import sys, xml.etree.ElementTree as t; print([(c.get('name'), [p.tag for p in c]) for c in t.parse(sys.argv[1]).iter('testcase')])";
        Ran::of(Command::new("python3").args(["-c", list]).arg(&file)).exits(0).stdout.trim().to_owned()
    };

    let report = stage.rehearse(&flags, "alter table customer drop email; select 1/0", 1).json();
    assert_eq!(
        [&report["error"]["code"], &report["reversible"], &report["left_behind"]],
        [&json!("command_failed"), &Value::Null, &json!([])]
    );
    assert_eq!(junit(), "[('migration', ['error'])]");
    assert_same(&stage.db.everything(), &before);
    stage.walback.run(&["rehearse", "--", "/nonexistent"]).exits(1).says(&["cannot be started"]);
    assert_eq!(
        stage.rehearse(&["--json", "--traffic", "false"], "truncate event", 1).json()["error"]["code"],
        "traffic_failed"
    );

    stage.db.psql("create text search template \"<plain\u{1}>\" (lexize = dsimple_lexize)");
    let migration = "alter table customer drop email; drop text search template \"<plain\u{1}>\"";
    let report = stage.rehearse(&flags, migration, 3).says(&["DROP TEXT SEARCH TEMPLATE"]).json();
    assert_eq!(
        (&report["error"]["code"], report["left_behind"].as_array().unwrap().len()),
        (&json!("irreversible"), 1)
    );
    assert_eq!(junit(), "[('migration', []), ('reversible', ['failure'])]");
    assert_eq!(stage.db.psql("select count(email) from customer"), "9");

    // None of this is in the journal.
    let unseen = "select setval('customer_id_seq', 3), lo_from_bytea(77777, 'x')";
    assert_eq!(
        found(&stage.rehearse(&["--json"], unseen, 3).json()["differences"]),
        ["extra large object 77777 null", "sequence_behind sequence public.customer_id_seq null"]
    );
}

#[test]
fn the_traffic_is_kept_and_may_stand_in_the_way() {
    let stage = Stage::new();
    let traffic = sql("update customer set cents = 0 where id = 2; delete from customer where id = 3;
                       insert into customer (cents) values (1); insert into event values ('c')");
    let migration = "alter table customer drop email; update customer set mood = 'glad'; alter table event drop n";
    stage.rehearse(&["--traffic", &traffic], migration, 0).says(&["with the traffic's writes"]);
    assert_eq!(stage.db.psql("select email, cents, mood from customer where id in (2, 3)"), "2@example.com|0.00|sad");

    let (before, traffic) = (stage.db.everything(), sql("update customer set cents = cents + 1"));
    stage.rehearse(&["--traffic", &sql("create table t ()")], "truncate event", 1).says(&["changed more than rows"]);
    stage.rehearse(&["--traffic", &traffic], "update customer set cents = cents + 50", 3).says(&["--on-conflict"]);
    assert_same(&stage.db.everything(), &before);
    stage
        .rehearse(&["--traffic", &traffic, "--delta", "customer.cents"], "update customer set cents = cents + 50", 0)
        .says(&["cannot be checked"]);
}

#[test]
fn a_down_migration_shows_the_data_that_it_loses() {
    let stage = Stage::new();
    let before = stage.db.everything();
    let down = sql("alter table customer add email varchar(40)");
    let report = stage.rehearse(&["--json", "--down", &down], "alter table customer drop email", 3).json();
    assert_eq!(
        found(&report["differences"]),
        [
            "missing table constraint customer_email_check on public.customer null",
            "values_differ public.customer.email 9"
        ]
    );
    assert_same(&stage.db.everything(), &before);
    assert_eq!(
        stage.rehearse(&["--json", "--down", "exit 9"], "truncate event", 1).json()["error"]["code"],
        "down_failed"
    );

    let (traffic, down) = (sql("insert into event values ('late', 3)"), sql("delete from event where n > 2"));
    stage
        .rehearse(&["--traffic", &traffic, "--down", &down], "insert into event values ('seed', 9)", 3)
        .says(&["public.event: 1 row missing"]);
    let down = sql("alter table customer drop note; insert into schema_migrations values ('undone')");
    stage.rehearse(&["--traffic", &traffic, "--down", &down], "alter table customer add note text", 0);
}

#[test]
fn a_down_migration_never_passes_as_exact_where_the_traffic_hides_the_truth() {
    let cluster = server("");
    let swap = "create table c2 (like customer including all); insert into c2 select * from customer; alter table customer rename to old; alter table c2 rename to customer";
    let (back, insert) =
        ("drop table customer; alter table old rename to customer", "insert into customer (cents) values (1)");
    let moved = |from, to| {
        format!(
            "alter table customer add {to} numeric(8, 2); update customer set {to} = {from}; alter table customer drop {from}"
        )
    };
    for (migration, traffic, down, code, said) in [
        ("update customer set cents = cents * 2", "update customer set cents = cents + 1", "", 0, "as far as"),
        (
            "alter table event drop n",
            "update event set what = what || '!'",
            "alter table event add n int",
            0,
            "as far as",
        ),
        (
            "alter table customer drop cents",
            "update customer set id = id + 20",
            "alter table customer add cents numeric(8, 2)",
            0,
            "as far as",
        ),
        (
            &moved("cents", "price"),
            "update customer set price = 0 where id = 1",
            &moved("price", "cents"),
            0,
            "as far as",
        ),
        ("create table n (id int)", "insert into n values (1)", "drop table n", 0, "as far as"),
        (swap, insert, back, 3, "1 row missing"),
        (swap, insert, &format!("insert into old select * from customer on conflict do nothing; {back}"), 0, "exactly"),
        ("", insert, "select setval('customer_id_seq', 10)", 3, "repeat values"),
        ("update schema_migrations set version = '2'", "", "", 0, "its records differ"),
    ] {
        Stage::at(Db::create(&cluster, "live", SHOP))
            .rehearse(&["--traffic", &sql(traffic), "--down", &sql(down)], migration, code)
            .says(&[said]);
    }
}

#[test]
fn it_refuses_a_protected_database_and_cleans_up_when_interrupted() {
    let stage = Stage::new();
    let before = stage.db.everything();
    let elsewhere = stage.db.url.replace("postgres:", "postgresql+psycopg:") + "2";
    Ran::of(stage.command(&[], "drop table event").env("DATABASE_URL", elsewhere)).exits(2).says(&["DATABASE_URL"]);
    let slow = "drop table event; update customer set email = null where pg_sleep(600) is not null";
    let mut running = Process(stage.command(&[], slow).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    let watcher = Db::from_url(&stage.db.url.replace("/live", "/postgres"));
    watcher.wait_until("select count(*) = 1 from pg_stat_activity where wait_event = 'PgSleep'");
    stage.walback.run(&["rehearse", "--", "true"]).exits(3).says(&["another rehearsal"]);
    kill(Pid::from_raw(running.0.id() as i32), Signal::SIGHUP).unwrap();
    assert_eq!(running.0.wait().unwrap().code(), Some(1));
    stage.assert_clean();
    assert_same(&stage.db.everything(), &before);

    let protector = Walback::protect(&stage.db);
    Ran::of(&mut stage.command(&["--json"], "drop table event")).exits(3).says(&["already_protected"]);
    assert_same(&stage.db.everything(), &before);
    let dump = stage.db.schema_dump();
    drop(protector);
    let cluster = server("");
    Stage::at(Db::create(&cluster, "restored", &dump))
        .rehearse(&[], "drop table event", 0)
        .says(&["as a restored dump does"]);
}

/// The fingerprint must find no fault with an undo that the scenarios know to be exact.
#[test]
fn the_fingerprint_agrees_with_the_scenarios() {
    check_all("ddl_drop", |cluster, head, sections| {
        if ["undo", "refused", "partial"].iter().any(|key| head.contains_key(key)) || sections.contains_key("before") {
            return;
        }
        let stage = Stage::at(Db::create(cluster, "live", sections["setup"]));
        let traffic = ["--traffic", &sql(sections.get("later").unwrap_or(&""))];
        let ran = Ran::of(&mut stage.command(&traffic, sections["bad"]));
        if !ran.stderr.contains("the traffic changed more than rows") {
            ran.exits(0);
        }
    });
}

#[test]
fn it_fails_a_migration_that_production_would_not_undo_whole() {
    let stage = Stage::new();
    let (backfill, record) = ("update customer set cents = 0", "insert into schema_migrations values ('2')");
    stage.rehearse(&[], &format!("{backfill}; {record}"), 3).says(&["--deploy would be refused"]);
    let recorded = format!("begin; alter table wish add note text; {record}; commit");
    stage.rehearse(&[], &format!("{recorded}; {backfill}"), 3).says(&["--migration does not take"]);
    stage.assert_clean();
}
