//! Every build must open the data directories in `tests/kept`, and give the answers that are stored beside each.
//!
//! `KEEP=format-N` stores the directory that today's build makes under that name. A released one is never replaced.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Map, Value};

use crate::support::{Db, Ran, Rig, Walback, kept, wait_for};

const ROUTES: [&str; 9] = [
    "/v1/transactions",
    "/v1/changes",
    "/v1/plans",
    "/v1/plans/p1/changes",
    "/v1/jobs",
    "/v1/points",
    "/v1/set-aside",
    "/v1/history?table=item&key=1",
    "/v1/followers",
];

fn copy(from: &Path, to: &Path) {
    Ran::of(Command::new("cp").arg("-R").arg(from).arg(to)).exits(0);
}

/// What a copy of the directory says, with its source gone.
fn answers(data: &Path) -> Map<String, Value> {
    let nowhere = tempfile::tempdir().unwrap();
    let mut walback = Walback::new(&format!("host={} dbname=live", nowhere.path().display()));
    copy(data, &walback.data());
    walback.env.push(("WALBACK_RETAIN", "forever".into()));
    walback.run(&["verify"]).exits(0).says(&["2 segments and 1 table copy"]);
    walback.launch();
    let mut answers: Map<_, _> =
        ROUTES.iter().map(|route| (route.to_string(), walback.get(route)["items"].clone())).collect();
    answers["/v1/followers"][0].as_object_mut().unwrap().remove("lag_seconds");
    let last = answers["/v1/transactions"][0]["lsn"].as_str().unwrap().to_owned();
    let table = walback.run(&["export", "--table", "item", "--as-of", &last, "--out", "-"]).stdout;
    answers.insert("table".into(), table.into());
    answers
}

/// A later build may add fields.
#[track_caller]
fn assert_within(old: &Value, new: &Value, place: &str) {
    match (old, new) {
        (Value::Object(old), _) => {
            old.iter().for_each(|(key, old)| assert_within(old, &new[key], &format!("{place}.{key}")))
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| assert_within(old, new, place));
        }
        _ => assert_eq!(old, new, "{place}"),
    }
}

#[test]
fn every_kept_data_directory_opens_whole() {
    for dir in kept::all("format-") {
        let stored: Value = serde_json::from_slice(&fs::read(dir.join("answers.json")).unwrap()).unwrap();
        assert_within(&stored, &answers(&dir.join("data")).into(), &dir.display().to_string());
    }
}

#[test]
fn todays_data_directory_opens_without_its_source() {
    let setup =
        "create table item (id int primary key, name text, price numeric); insert into item values (1, 'nail', 0.10)";
    let Rig { mut walback, db, cluster } = Rig::with(setup, &[("WALBACK_ATTRIBUTION", "1")]);
    let purge = |before: &str| _ = walback.run(&["purge", "--yes", "--before", before]).exits(0);
    db.psql("alter table item add note text; insert into item values (2, 'bolt', 'NaN')");
    purge("now");
    db.psql("create index on item (name)");
    let before = db.psql("select clock_timestamp()");
    db.psql("begin; select walback.label('stock'); insert into item values (3, 'süß', null, E'a\\nb'); commit");
    purge(&before);

    let target = Db::create(&cluster, "target", "");
    walback.run(&["point", "create", "mark", "--external"]).exits(0);
    walback.run(&["follow", "add", "copy", "--target", &target.url, "--load"]).exits(0);
    target.psql("delete from item where id = 2");
    db.psql("update item set price = 2 where id = 2");
    walback
        .undo(&["--xid", &db.commit("update item set name = null where id = 1; alter table item drop note")])
        .exits(0);
    wait_for("the follower", || (walback.get("/v1/followers/copy")["lag_changes"] == 0).then_some(()));
    walback.run(&["follow", "pause", "copy"]).exits(0);
    wait_for("the ballast", || walback.data().join("ballast").exists().then_some(()));
    walback.stop();
    for transient in ["index", "scratch", "lock", "url", "read-token", "room", "ballast", ".gitignore"]
        .map(|name| walback.data().join(name))
    {
        fs::remove_file(&transient).or_else(|_| fs::remove_dir_all(&transient)).unwrap();
    }

    let answers = answers(&walback.data());
    assert!(ROUTES.iter().all(|route| answers[*route][0].is_object()), "{answers:#?}");
    assert!(answers["table"].as_str().unwrap().contains("3,süß,,\"a\nb\""), "{}", answers["table"]);
    if let Some(dir) = kept::wanted("format-") {
        fs::create_dir(&dir).unwrap();
        copy(&walback.data(), &dir.join("data"));
        fs::write(dir.join("answers.json"), format!("{:#}\n", Value::from(answers))).unwrap();
    }
}
