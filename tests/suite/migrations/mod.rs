//! Undoes and redoes random sequences of schema and row changes, and compares what `pg_dump` says.
//!
//! `MIGRATIONS=1000` runs more of them, and `FIRST_SEED=n MIGRATIONS=1` repeats one.

mod generate;

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};

use generate::{RESET, run_some};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::support::{Rig, assert_same, setting, wait_for};

/// The columns of the tables that are not partitions, each with its identity.
const COLUMNS: &str = "select attrelid || ' ' || attnum, attrelid::regclass::text, quote_ident(attname)
    from pg_attribute join pg_class c on c.oid = attrelid
    where relkind in ('r', 'p') and not relispartition and relnamespace::regnamespace::text in ('a', 'b', 'c')
      and attnum > 0 and not attisdropped and attname not in ('id', 'keep') order by attrelid, attnum";

/// Sets `keep` in row 100 of each of these tables that still has it, and returns those.
fn write_later(client: &mut postgres::Client, tables: &[u32], (from, to): (i32, i32)) -> Vec<u32> {
    let written = |table: &&u32| {
        let name = client.query_opt("select oid::regclass::text from pg_class where oid = $1", &[table]).unwrap();
        name.is_some_and(|name| {
            let sql = format!("update only {} set keep = $2 where id = 100 and keep = $1", name.get::<_, &str>(0));
            client.execute(&sql, &[&from, &to]).unwrap() > 0
        })
    };
    tables.iter().filter(written).copied().collect()
}

fn await_copies(rig: &Rig) {
    wait_for("every table to be rebuildable", || {
        let status = rig.walback.get("/v1/status");
        status["tables"].as_array().unwrap().iter().all(|table| table["rebuildable_since"].is_string()).then_some(())
    });
}

/// Returns how it ended, for the tally.
fn check(seed: u64, rig: &Rig, story: &mut Vec<String>) -> &'static str {
    let (random, client) = (&mut StdRng::seed_from_u64(seed), &mut rig.db.connect());
    client.batch_execute(RESET).unwrap();
    let (kept, bad) = (random.random_range(0..12), random.random_range(1..10));
    story.extend(run_some(client, random, kept));
    await_copies(rig);
    let tables = client.query("select oid from pg_class where relkind = 'r' and oid >= 16384", &[]).unwrap();
    let tables: Vec<u32> = tables.iter().map(|table| table.get(0)).collect();
    let (before, from) = (rig.db.everything(), rig.db.lsn());
    story.push("-- bad".into());
    story.extend(run_some(client, random, bad));
    let to = rig.db.lsn();
    let written = write_later(client, &tables[..if random.random_bool(0.5) { tables.len() } else { 0 }], (0, 1));
    story.extend((!written.is_empty()).then(|| "-- later writes".into()));
    let again = random.random_bool(0.3);
    let damaged = again.then(|| rig.db.everything());
    if again {
        // The undo may drop a table that the bad work rewrote, and only a copy can then bring its values back.
        await_copies(rig);
    }

    let ran = rig.walback.undo(&["--from-lsn", &from, "--to-lsn", &to]);
    let job = ran.json();
    if job["error"]["code"] == "nothing_selected" {
        assert_eq!(write_later(client, &tables, (1, 0)), written);
        assert_same(&rig.db.everything(), &before);
        return "changed nothing";
    }
    ran.exits(0);
    if let Some(damaged) = damaged {
        story.push("-- the undo is undone, and done again".into());
        await_copies(rig);
        rig.walback.undo(&["--xid", job["transactions"]["xids"][0].as_str().unwrap()]).exits(0);
        assert_same(&rig.db.everything(), &damaged);
        await_copies(rig);
        rig.walback.undo(&["--from-lsn", &from, "--to-lsn", &to]).exits(0);
    }
    assert_eq!(write_later(client, &tables, (1, 0)), written, "a later write was lost");
    assert_same(&rig.db.everything(), &before);
    if again { "undone twice" } else { "undone" }
}

/// Runs `check` for each seed, and prints the statements of those that fail.
fn for_each_seed(check: impl Fn(u64, &Rig, &mut Vec<String>) -> &'static str) -> BTreeMap<&'static str, u64> {
    let (first, count) = (setting("FIRST_SEED", 1), setting("MIGRATIONS", 12));
    let (mut tally, mut failed) = (BTreeMap::new(), Vec::new());
    for seeds in (first..first + count).collect::<Vec<_>>().chunks(30) {
        let rig = Rig::new("");
        for seed in seeds {
            let mut story = Vec::new();
            match catch_unwind(AssertUnwindSafe(|| check(*seed, &rig, &mut story))) {
                Ok(ending) => *tally.entry(ending).or_default() += 1,
                Err(_) => {
                    println!("seed {seed} failed:\n{};\n", story.join(";\n"));
                    failed.push(seed.to_owned());
                }
            }
        }
    }
    println!("{tally:?}");
    assert_eq!(failed, Vec::<u64>::new(), "these seeds failed");
    tally
}

#[test]
fn random_migrations_are_undone_to_an_equal_dump() {
    let tally = for_each_seed(check);
    assert!(tally.get("changed nothing").copied().unwrap_or(0) * 4 <= tally.values().sum::<u64>().max(4));
}

/// Writes a value of its own to some rows of each table and column that is not among the `old` ones, where one fits.
fn write_to_what_is_new(client: &mut postgres::Client, old: &[String]) -> Vec<String> {
    let mut written = Vec::new();
    for (row, n) in client.query(COLUMNS, &[]).unwrap().iter().filter(|row| !old.contains(&row.get(0))).zip(70..100) {
        let (table, column): (String, String) = (row.get(1), row.get(2));
        let writes = [
            format!("update {table} set {column} = '{n}' where id = 100"),
            format!("insert into {table} (id, {column}) values (1{n}, '{n}')"),
        ];
        written.extend(writes.into_iter().find(|sql| client.execute(sql, &[]).is_ok_and(|rows| rows > 0)));
    }
    written
}

/// The later values that some table holds. The generator uses none of them.
fn later_values(client: &mut postgres::Client) -> BTreeSet<String> {
    let tables = "select oid::regclass::text from pg_class where relkind = 'r' and relnamespace::regnamespace::text in ('a', 'b', 'c', 'saved')";
    let mut found = BTreeSet::new();
    for table in client.query(tables, &[]).unwrap() {
        let values = format!(
            "select substring(value from '^([7-9][0-9])(\\.0*)?$') from only {} t, jsonb_each_text(to_jsonb(t.*))",
            table.get::<_, &str>(0)
        );
        found.extend(client.query(&values, &[]).unwrap().iter().filter_map(|row| row.get::<_, Option<String>>(0)));
    }
    found
}

fn check_saved(seed: u64, rig: &Rig, story: &mut Vec<String>) -> &'static str {
    let (random, client) = (&mut StdRng::seed_from_u64(seed), &mut rig.db.connect());
    client.batch_execute(&format!("drop schema if exists saved cascade; {RESET}")).unwrap();
    await_copies(rig);
    let old: Vec<String> = client.query(COLUMNS, &[]).unwrap().iter().map(|row| row.get(0)).collect();
    let (before, from) = (rig.db.definitions(), rig.db.lsn());
    while story.len() < 40 && client.query(COLUMNS, &[]).unwrap().iter().all(|row| old.contains(&row.get(0))) {
        story.extend(run_some(client, random, 4));
    }
    let to = rig.db.lsn();
    story.push("-- later".into());
    story.extend(write_to_what_is_new(client, &old));
    let (values, damaged) = (later_values(client), rig.db.everything());

    let job = rig.walback.undo(&["--from-lsn", &from, "--to-lsn", &to, "--save-later", "saved"]).json();
    if job["outcome"] == "refused" {
        // The later rows may well break what comes back, or have taken a bad default.
        let conflicts = job["schema"]["conflicts"].as_array().unwrap();
        assert!(conflicts.iter().all(|own| own["kind"] != "later_data"), "{job:#}");
        assert_same(&rig.db.everything(), &damaged);
        return "refused";
    }
    assert_eq!(job["outcome"], "complete", "{job:#}");
    assert_eq!(later_values(client), values, "a later value was lost");
    client.batch_execute("drop schema if exists saved cascade").unwrap();
    assert_same(&rig.db.definitions(), &before);
    if values.is_empty() { "nothing written" } else { "kept" }
}

#[test]
fn later_writes_to_what_random_migrations_made_are_kept() {
    let tally = for_each_seed(check_saved);
    assert!(tally.get("kept").copied().unwrap_or(0) * 2 >= tally.values().sum::<u64>() / 4 * 4);
}

/// Kept work is replayed and bad work left out. Then the source undoes that, and both go on together.
fn check_redo(seed: u64, rig: &Rig, story: &mut Vec<String>) -> &'static str {
    let (random, client) = (&mut StdRng::seed_from_u64(seed), &mut rig.db.connect());
    client.batch_execute(RESET).unwrap();
    rig.walback.run(&["point", "drop", "copy"]);
    let copy = rig.walback.restored(&rig.cluster, "copy");
    let (kept, bad, skips) = (random.random_range(1..14), random.random_range(1..8), random.random_bool(0.7));
    story.extend(run_some(client, random, kept));
    await_copies(rig);
    let (before, from) = (rig.db.everything(), rig.db.lsn());
    story.push(format!("-- bad, and left out: {skips}"));
    story.extend(run_some(client, random, bad));
    let to = rig.db.lsn();
    let group = format!("from-lsn={from} to-lsn={to}");
    // A rewrite's values are gone if the table changed again before it could be copied.
    let redo = |flags: &[&str]| {
        let ran = rig.walback.redo(&copy, flags);
        (ran.json()["error"]["code"] != "values_unknown").then(|| ran.exits(0))
    };
    let is_journaled = !rig.walback.all(&format!("/v1/transactions?from_lsn={from}&to_lsn={to}")).is_empty();
    if skips && is_journaled {
        let Some(_) = redo(&["--except", &group]) else { return "values unknown" };
        assert_same(&copy.everything(), &before);
    }
    story.push("-- undone on the source".into());
    rig.walback.undo(&["--from-lsn", &from, "--to-lsn", &to]);
    let more = random.random_range(0..6);
    story.extend(run_some(client, random, more));
    let Some(_) = redo(&[]) else { return "values unknown" };
    assert_same(&copy.everything(), &rig.db.everything());
    "equal"
}

#[test]
fn random_migrations_are_redone_to_an_equal_dump() {
    let tally = for_each_seed(check_redo);
    assert!(tally.get("values unknown").copied().unwrap_or(0) * 4 <= tally.values().sum::<u64>().max(4));
}
