//! The web console, in a real browser.

mod browser;
mod recovery;

use std::process::Command;

use crate::support::{Db, Ran, Rig, TOKEN, setting, wait_for};
use browser::{Browser, END, ENTER, ESCAPE, HOME, SHIFT};

const SHOP: &str = include_str!("../../../sql/demo_shop.sql");
const EMAILS: &str = "select count(email), max(email) filter (where id = 1501) from customer";

/// Purchases for so many tenths of a second. The pauses only spread them over the chart.
fn shop(db: &Db, tenths: u64) {
    let tick = "do $$ begin for n in 1..2 + random() * 6 loop
                  with bought as (insert into purchase (customer, amount) values (1 + random() * 1999, 5) returning *)
                  update customer set spent = spent + amount from bought where customer.id = bought.customer; commit;
                end loop; perform pg_sleep(0.1); end $$;";
    db.psql(&format!("set application_name = shop; {}", tick.repeat(tenths as usize)));
}

#[test]
fn from_the_timeline_to_an_executed_undo() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(SHOP);
    walback.run(&["init", "--attribution"]).exits(0);
    let (browser, tenths) = (Browser::start(), setting("SHOP_TENTHS", 5));
    shop(&db, 2 * tenths);
    let bad = db.commit("set local application_name = backfill; update customer set email = null where id > 400");
    shop(&db, tenths / 5);
    db.psql("set application_name = migrate; alter table customer drop phone");
    shop(&db, tenths);
    db.psql("update customer set email = 'new@example.com' where id = 1501");
    let spent = db.psql("select sum(spent) from customer");

    browser.open(&walback.url);
    browser.sees(&["Sign in"]);
    browser.press(&format!("wrong{ENTER}"));
    browser.sees(&["That token is wrong"]);
    assert!(browser.errors().iter().all(|error| error.contains("401")));
    browser.press(&format!("{TOKEN}{ENTER}"));
    browser.sees(&["Set email to NULL in 1584 rows of public.customer", "DROP COLUMN took", "live: streaming"]);

    // From well before the backfill to just past the mark of the DROP COLUMN.
    let mark = browser.evaluate(
        "(box => [box.x, box.y].map(Math.round))(document.querySelector('.mark path').getBoundingClientRect())",
    );
    let [x, y] = [0, 1].map(|at| mark[at].as_i64().unwrap());
    browser.drag([170 + (x - 170) * 2 / 3, y + 50], [x + 20, y + 50]);
    browser.sees(&["Selected:", "Zoom in", "Set email to NULL", "DROP COLUMN took"]);
    assert!(browser.evaluate("location.hash").as_str().unwrap().contains("since=20"));
    browser.screenshot("timeline");
    browser.click("Dark theme");
    browser.screenshot("timeline-dark");
    assert_eq!(browser.evaluate("getComputedStyle(document.body).backgroundColor"), "rgb(15, 18, 24)");
    browser.click("Light theme");

    // The view's own curl command gives what the view shows.
    let curl = browser.evaluate("document.querySelectorAll('#curl pre')[1].textContent");
    let report = Ran::of(
        Command::new("sh").args(["-c", curl.as_str().unwrap()]).envs([("WALBACK_TOKEN", TOKEN), ("no_proxy", "*")]),
    )
    .exits(0)
    .json();
    assert!(report["suspects"].as_array().unwrap().iter().any(|suspect| suspect["xid"] == bad));

    browser.click(&bad);
    browser.sees(&[&format!("Transaction {bad}"), "@example.com → NULL", "backfill"]);
    browser.screenshot("transaction");
    browser.resize(500);
    browser.screenshot("narrow");
    assert_eq!(browser.evaluate("[document.documentElement, ...document.querySelectorAll('.scroll')].some(e => e.scrollWidth > e.clientWidth)"), false);
    browser.resize(1360);
    browser.click("Preview undo");
    browser.sees(&["Plan p1", "refused", "What should win?", "new@example.com"]);
    browser.screenshot("conflicts");
    browser.click("keep-later");
    browser.click("Preview again");
    browser.sees(&["Plan p2", "ready", "It writes 1,583 rows"]);
    browser.click("Dry run");
    browser.sees(&["rolled back"]);
    browser.click("Execute");
    browser.sees(&["Write 1,583 rows to the live database live?"]);
    browser.screenshot("confirmation");
    browser.press(ENTER);
    assert_eq!((db.psql(EMAILS), walback.all("/v1/jobs?").len()), ("397|new@example.com".into(), 3));
    browser.click("Execute");
    browser.sees(&["Write 1,583 rows"]);
    browser.click("Execute plan p2");
    browser.sees(&["executed", "It repaired 1,583 rows"]);
    browser.screenshot("executed");
    assert_eq!([db.psql(EMAILS), db.psql("select sum(spent) from customer")], ["1980|new@example.com".into(), spent]);
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn it_works_by_keyboard_and_data_stays_text() {
    let markup = "<img src=x onerror=alert(1)>";
    let Rig { walback, db, cluster } = Rig::new(&format!(
        r#"create table "{markup}" ("<b>" text primary key, v text); insert into "{markup}" values ($$<i>'$$, '</td><script>alert(2)</script>'), ('', '')"#
    ));
    let before = db.contents();
    let copy = walback.restored(&cluster, "copy");
    walback.run(&["follow", "add", "spare", "--target", &copy.url, "--delay", "1h"]).exits(0);
    let bad = db.commit(&format!(r#"update "{markup}" set v = null"#));

    let browser = Browser::start();
    let is_text =
        || assert_eq!(browser.evaluate("document.querySelectorAll('main img, main b, main i, main script').length"), 0);
    let choose = |name: &str, words: &[&str]| {
        browser.tab_to(name);
        browser.press(ENTER);
        browser.sees(words);
        is_text();
    };
    browser.open(walback.run(&["console"]).exits(0).stdout.trim());
    browser.sees(&["Timeline", markup]);
    assert_eq!(browser.evaluate("location.hash"), "#/");
    browser.tab_to("chart");
    browser.press(&format!("{HOME}{SHIFT}{END}"));
    browser.press(ENTER);
    browser.sees(&["Selected: 2 row changes"]);
    assert_eq!(browser.evaluate("document.activeElement.id"), "chart");
    choose(&bad, &["</td><script>alert(2)</script> → NULL", "empty → NULL"]);
    choose("<b>=<i>'", &["Row history", "1 change"]);
    choose("Timeline", &["Suspects"]);
    choose("Preview undo", &["Plan p1", "ready"]);
    choose("execute", &["Write 2 rows"]);
    browser.press(ESCAPE);
    wait_for("the dialog to go", || {
        (browser.evaluate("document.querySelectorAll('dialog').length") == 0).then_some(())
    });
    assert_eq!(browser.evaluate("document.activeElement.id"), "execute");
    browser.press(ENTER);
    browser.sees(&["Write 2 rows"]);
    choose("yes", &["It repaired 2 rows"]);
    assert_eq!(db.contents(), before);

    choose("Followers", &["spare", "following", "/v1/followers"]);
    choose("Pause", &["paused"]);
    browser.screenshot("followers");
    choose("Points", &["copy", "saved", "/v1/points"]);
    choose("Health", &["up to date", markup, "/v1/status"]);
    browser.screenshot("health");
    choose("Plans", &["Latest jobs", &format!("--xid {bad}")]);
    choose("Transactions", &["undone", "of plan p1"]);
    assert_eq!(browser.errors(), [""; 0]);

    // A link must not be enough to run SQL.
    browser.open(&format!("{}/#/transactions?where=v+is+null", walback.url));
    browser.sees(&["This link has SQL in it"]);
    choose("Run it", &[&bad]);
    browser.open(&format!("{}/#/transactions?table=nonesuch", walback.url));
    browser.sees(&["There is no table nonesuch", "Filter"]);
}
