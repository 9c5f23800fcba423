//! The API as a runbook uses it.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::Rig;

const TABLE: &str =
    "create table t (id int primary key, v text); insert into t select n, 'good' from generate_series(1, 5) n";

#[test]
fn preview_dry_run_and_execute() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(TABLE);
    let bad = db.commit("update t set v = 'bad'");
    let (status, plan) =
        walback.http("POST", "/v1/plans", &json!({"kind": "undo", "select": {"xid": [bad]}}).to_string());
    assert_eq!((status, &plan["outcome"], &plan["rows"]), (201, &json!("complete"), &json!(5)));
    let at = format!("/v1/plans/{}", plan["id"].as_str().unwrap());
    assert_eq!(walback.get(&at), plan);
    let changes = walback.all(&format!("{at}/changes?limit=2"));
    assert_eq!(
        (changes.len(), &changes[4]["key"], &changes[4]["restored"]),
        (5, &json!({"id": "5"}), &json!({"v": "good"}))
    );

    let (status, job) = walback.http("POST", &format!("{at}/dry-run"), "");
    assert_eq!(status, 202);
    let job = walback.get(&format!("/v1/jobs/{}?wait=true", job["id"].as_str().unwrap()));
    assert_eq!((&job["outcome"], &job["committed"]), (&json!("complete"), &json!(false)));

    // A refusal changed nothing, so repeating it tries again. A commit is never repeated.
    let later = db.commit("update t set v = 'later' where id = 1");
    let execute = || walback.http("POST", &format!("{at}/execute?wait=true"), "");
    let (status, refused) = execute();
    assert_eq!((status, &refused["code"], &refused["outcome"]), (409, &json!("conflicts"), &json!("refused")));
    assert_eq!(refused["conflicts"]["sample"][0]["later_xids"], json!([later]));
    db.psql("delete from t where id = 1");
    let (status, done) = execute();
    assert_eq!((status, &done["outcome"], &done["rows"]), (200, &json!("complete"), &json!(4)));
    assert_eq!(execute(), (200, done));
    assert_eq!(db.rows("t"), "(2,good) (3,good) (4,good) (5,good)");
    assert_eq!(
        walback.all("/v1/jobs?limit=2").iter().map(|job| &job["outcome"]).collect::<Vec<_>>(),
        ["complete", "refused", "complete"]
    );
}

#[test]
fn a_preview_can_be_a_job_and_plans_outlive_serve() {
    let mut rig = Rig::new(TABLE);
    let bad = rig.db.commit("delete from t");
    let request = json!({"kind": "undo", "select": {"xid": bad}, "except": [{"where": "id > 2"}, "where='id = 1'"]});
    let (status, job) = rig.walback.http("POST", "/v1/plans?wait=false", &request.to_string());
    assert_eq!(status, 202);
    let plan = rig.walback.await_job(job["id"].as_str().unwrap()).exits(0).json()["plan"].as_str().unwrap().to_owned();
    rig.walback.kill();
    std::fs::remove_dir_all(rig.walback.data().join("index")).unwrap();
    rig.walback.start();
    rig.walback.run(&["plan", "list"]).says(&[&plan]);
    rig.walback.run(&["plan", "execute", &plan, "--yes"]).exits(0);
    assert_eq!(rig.db.rows("t"), "(2,good)");
}

#[test]
fn bad_requests_get_problems() {
    let Rig { walback, .. } = &Rig::new(TABLE);
    for (method, path, body, status, code) in [
        (
            "POST",
            "/v1/plans",
            r#"{"kind": "undo", "select": {"xid": ["1"]}, "on_conflct": "abort"}"#,
            400,
            "unknown_field",
        ),
        ("POST", "/v1/plans", r#"{"kind": "undo", "select": {"tabel": ["t"]}}"#, 400, "unknown_field"),
        (
            "POST",
            "/v1/plans",
            r#"{"kind": "undo", "select": {"table": "t"}, "except": [{"tabel": "t"}]}"#,
            400,
            "unknown_field",
        ),
        ("POST", "/v1/plans", r#"{"kind": "undo", "select": {"table": "t", "xid": []}}"#, 400, "bad_body"),
        ("POST", "/v1/plans", r#"{"kind": "undo", "select": {"since": "2026-01-01 10:00"}}"#, 400, "time_needs_zone"),
        ("POST", "/v1/plans", r#"{"kind": "undo"}"#, 400, "no_selection"),
        ("POST", "/v1/plans", "{", 400, "bad_body"),
        ("POST", "/v1/plans/p9/execute", r#"{"on_conflict": "overwrite"}"#, 400, "unknown_field"),
        ("POST", "/v1/plans/p9/execute", "", 404, "unknown_plan"),
        ("GET", "/v1/plans/..%2Fidentity", "", 404, "unknown_plan"),
        ("GET", "/v1/transactions?tabel=t", "", 400, "unknown_field"),
        ("GET", "/v1/transactions?limit=0", "", 400, "bad_parameter"),
        ("GET", "/v1/changes?cursor=x", "", 400, "bad_cursor"),
        ("GET", "/v1/transactions/99999", "", 404, "unknown_xid"),
        ("GET", "/v1/sync", "", 405, "wrong_method"),
        ("GET", "/v2", "", 404, "unknown_route"),
    ] {
        let (got, problem) = walback.http(method, path, body);
        assert_eq!((got, problem["code"].as_str()), (status, Some(code)), "{path} {body}: {problem}");
        assert!(problem["status"] == status && problem["hint"] != "", "{problem}");
    }
}

fn references(value: &Value, found: &mut Vec<String>) {
    found.extend(value["$ref"].as_str().map(str::to_owned));
    let children =
        value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(|fields| fields.values()));
    children.for_each(|child| references(child, found));
}

#[test]
fn every_documented_route_needs_the_token_that_serve_made() {
    let mut rig = Rig::new(TABLE);
    rig.walback.kill();
    rig.walback.env.clear();
    rig.walback.start();
    let walback = &rig.walback;
    assert_eq!(walback.data().join("token").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    walback.run(&["status"]).exits(0);
    walback.run(&["status", "--token", "wrong"]).exits(1).says(&["token is missing or wrong"]);

    let document = walback.http_as("", "GET", "/openapi.json", "").1;
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.contains_key("/v1/plans/{id}/execute") && paths.contains_key("/readyz"));
    for (path, methods) in paths {
        for method in methods.as_object().unwrap().keys() {
            let status = walback.http_as("wrong", &method.to_uppercase(), &path.replace(['{', '}'], ""), "").0;
            let wanted = match path.as_str() {
                "/healthz" | "/readyz" => 200,
                "/v1/sign-in" => 400,
                _ => 401,
            };
            assert_eq!(status, wanted, "{method} {path}");
        }
    }
    let mut found = Vec::new();
    references(&document, &mut found);
    found
        .iter()
        .for_each(|reference| assert!(document.pointer(&reference[1..]).is_some(), "{reference} leads nowhere"));
}

#[test]
fn the_script_does_what_execute_would_and_stops_if_rows_have_changed() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(
        r#"create table "a'b" (id int generated always as identity primary key, pos int unique, v text);
           create table bag (a int references "a'b", v text);
           insert into "a'b" (pos, v) values (1, e'\\.\n$$'), (2, ':x'), (3, null); insert into bag values (1, 'x'), (1, 'x')"#,
    );
    let before = db.contents();
    let bad = db.commit(r#"update "a'b" set pos = -pos, v = ''; update "a'b" set pos = -pos % 3 + 1; delete from bag; insert into bag values (2, 'y')"#);
    let script = walback.run(&["undo", "--xid", &bad, "--sql"]).exits(0).stdout;
    db.psql(&script);
    assert_eq!(db.contents(), before);
    assert!(db.try_psql(&script).unwrap_err().contains("have changed"));
    walback.undo(&["--xid", &bad]).exits(3).says(&["already_undone"]);
}
