//! Later writes that put a bad value back.

use serde_json::json;

use crate::support::{Rig, wait_for};

#[test]
fn stale_saves_are_found_shown_and_undone() {
    let Rig { mut walback, db, cluster: _cluster } = Rig::new(
        "create table doc (id int primary key, title text, body text, hits int default 0);
         insert into doc select n, 'title', 'body' from generate_series(1, 5) n",
    );
    let bad = db.commit("update doc set title = 'bad'; insert into doc values (9, 'stray', 'stray')");
    let job = walback.undo(&["--xid", &bad]).exits(0).json()["id"].as_str().unwrap().to_owned();
    db.psql("update doc set title = 'new' where id = 1; update doc set id = 20 where id = 2");
    walback.run(&["relapses", &job]).exits(0);

    db.psql("update doc set title = 'bad', body = 'edited' where id in (20, 3, 4); insert into doc values (9, 'stray', 'stray', 1)");
    db.psql("update doc set title = 'mended' where id = 3; delete from doc where id = 4");
    walback.run(&["relapses", &job]).exits(1).says(&["id=20", "inserted again"]);
    let shown = |walback: &crate::support::Walback, wanted| {
        wait_for("the watch", || (walback.get("/v1/status")["relapses"] == wanted).then_some(()))
    };
    shown(&walback, json!([{"job": job, "changes": 2}]));
    walback.kill();
    walback.start();
    shown(&walback, json!([{"job": job, "changes": 2}]));
    walback.run(&["status"]).says(&[&format!("walback relapses {job}")]);

    walback.run(&["relapses", &job, "--execute", "--yes"]).exits(0);
    assert_eq!(db.rows("doc"), "(1,new,body,0) (20,title,edited,0) (3,mended,edited,0) (5,title,body,0)");
    walback.run(&["relapses", &job]).exits(0);
    shown(&walback, json!([]));
    walback.run(&["relapses", "j99"]).exits(2);
}

#[test]
fn a_column_that_came_back_may_be_emptied_again() {
    let Rig { walback, db, cluster: _cluster } =
        Rig::new("create table doc (id int primary key, note text); insert into doc values (1, 'a')");
    walback.undo(&["--xid", &db.commit("alter table doc drop note")]).exits(0);
    db.psql("update doc set note = null");
    walback.run(&["relapses", "j1"]).exits(0);
}
