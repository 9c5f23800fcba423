//! Runs `docs/runbooks.md` as it is written, with the accidents in between.

use std::process::Command;

use crate::support::{Cluster, Db, Ran, TOKEN, Walback, assert_same, server};

const SHOP: &str = "create table customer (id int primary key, email text, visits int default 0);
                    insert into customer select n, n || '@example.com' from generate_series(1, 50) n;
                    create table schema_migrations (version text primary key)";
const VISIT: &str = "sql 'update customer set visits = visits + 1'";
const DAMAGE: &str = "bad=$(sql 'update customer set email = null; select pg_current_xact_id()' | tee \"$NOTE\")";

fn blocks(section: &str) -> Vec<&str> {
    section.split("```sh\n").skip(1).map(|block| block.split_once("```").unwrap().0).collect()
}

struct Shop {
    walback: Walback,
    db: Db,
    cluster: Cluster,
}

impl Shop {
    fn new() -> Self {
        let cluster = server("");
        let db = Db::create(&cluster, "live", SHOP);
        let targets = ["recovery", "spare", "new"].map(|name| format!("{name}={}", Db::create(&cluster, name, "").url));
        Self { walback: serve(&db, &targets.join("\n")), db, cluster }
    }

    /// Runs the blocks of a runbook from number `first` on, each after one of `events`. Returns how many are left.
    fn run(&self, title: &str, first: usize, events: &[&str], env: &[(&str, &str)]) -> usize {
        let (ran, left) = self.attempt(title, first, events, env);
        ran.exits(0);
        left
    }

    fn attempt(&self, title: &str, first: usize, events: &[&str], env: &[(&str, &str)]) -> (Ran, usize) {
        let sections: Vec<_> = include_str!("../../docs/runbooks.md").split("\n## ").collect();
        assert_eq!(sections.len(), 7, "each runbook has a test");
        let steps = &blocks(sections.iter().find(|section| section.starts_with(title)).unwrap())[first..];
        let script: String = events.iter().zip(steps).map(|(event, step)| format!("{event}\n{step}")).collect();
        let script = format!(
            "sql() {{ \"$PSQL\" -XqAt \"${{2:-$SOURCE}}\" -c \"$1\"; }}\n{}{script}",
            blocks(sections[0]).concat()
        );
        let mut shell = Command::new("sh");
        shell.args(["-eu", "-c", &script]).env("PSQL", self.cluster.bin.join("psql")).env("SOURCE", &self.db.url);
        shell.envs([("WALBACK_URL", self.walback.url.as_str()), ("WALBACK_TOKEN", TOKEN), ("no_proxy", "*")]);
        (Ran::of(shell.envs(env.iter().copied())), steps.len() - events.len())
    }

    /// How many right emails and visits `database` has.
    fn count(&self, database: &str) -> String {
        Db::at(&self.cluster, database)
            .psql("select count(*) filter (where email = id || '@example.com'), sum(visits) from customer")
    }
}

fn serve(db: &Db, targets: &str) -> Walback {
    let mut walback = Walback::new(&db.url);
    walback.env.extend([("WALBACK_NAMED_TARGET", targets.into()), ("WALBACK_INIT", "1".into())]);
    walback.start();
    walback
}

/// The second run must change nothing.
fn follow(title: &str, events: &[&str], database: &str) -> String {
    let shop = Shop::new();
    // Good work that looks much like the bad.
    shop.db.psql(
        "alter table customer add note text; insert into schema_migrations values ('1');
                  update customer set email = null; update customer set email = id || '@example.com'",
    );
    let note = shop.walback.dir.path().join("bad");
    let (env, target) = ([("NOTE", note.to_str().unwrap())], Db::at(&shop.cluster, database));
    assert_eq!(shop.run(title, 0, events, &env), 0);
    let repaired = target.everything();
    let again = vec!["bad=$(cat \"$NOTE\" || true)"; events.len()];
    assert_ne!(shop.attempt(title, 0, &again, &env).0.code, 0);
    assert_same(&target.everything(), &repaired);
    shop.count(database)
}

#[test]
fn a_bad_update() {
    let corrected = "sql \"update customer set email = 'new@example.com' where id = 1\"";
    assert_eq!(follow("A bad UPDATE", &[DAMAGE, corrected, VISIT], "live"), "49|50");
}

#[test]
fn a_bad_migration() {
    let migrate = "sql \"alter table customer drop email; insert into schema_migrations values ('2')\"";
    assert_eq!(follow("A bad migration", &[migrate, VISIT], "live"), "50|50");
}

#[test]
fn redo_and_cutover() {
    let late_point = "post /v1/points '{name: \"too-late\"}'";
    assert_eq!(
        follow("Redo and cutover", &[VISIT, &[DAMAGE, VISIT, late_point].join("\n"), VISIT], "recovery"),
        "50|150"
    );
}

#[test]
fn a_delayed_follower() {
    assert_eq!(follow("A delayed follower", &[VISIT, &[VISIT, DAMAGE].join("\n"), VISIT], "spare"), "50|150");
}

#[test]
fn an_upgrade_with_a_fallback() {
    let (shop, title) = (Shop::new(), "An upgrade with a fallback");
    shop.run(title, 0, &[VISIT], &[]);
    let new = Db::at(&shop.cluster, "new");
    new.psql(
        "alter table customer add login text, add domain text;
         update customer set login = split_part(email, '@', 1), domain = split_part(email, '@', 2);
         alter table customer drop email",
    );
    let second = serve(&new, &format!("old={}", shop.db.url));
    let on_old = "sql \"insert into customer values (51, '51@example.org', 7)\"";
    let on_new = "sql \"update customer set visits = visits + 1, domain = 'example.com';
                  insert into customer values (52, 100, '52', 'example.com'); delete from customer where id = 1\" \"$NEW\"";
    let env = [("NEW_URL", second.url.as_str()), ("NEW_TOKEN", TOKEN), ("NEW", &new.url)];
    let straggler = "sql 'update customer set visits = visits + 1 where id between 2 and 51'";
    assert_eq!(shop.run(title, 1, &[on_old, VISIT, &[on_new, straggler].join("\n")], &env), 0);
    assert_eq!(shop.count("live"), format!("51|{}", 49 * 4 + 10 + 100));
    assert_eq!(
        new.rows("(select id, login, domain from customer where id > 50)"),
        "(51,51,example.com) (52,52,example.com)"
    );
}
