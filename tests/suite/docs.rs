//! Runs the documentation as it is written, and the demo.

use std::process::Command;

use crate::support::{Db, Ran, Rig, TOKEN, Walback};

const SHOP: &str = "create table customer (id int primary key, email text, visits int default 0);
                    insert into customer values (1, 'ada@example.com'), (2, 'bo@example.com')";

fn block<'a>(page: &'a str, language: &str) -> &'a str {
    page.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0
}

/// Xids, times and LSNs differ from run to run.
fn without_figures(text: &str) -> Vec<&str> {
    let varies = |word: &str| word.chars().filter(char::is_ascii_digit).count() >= 3 || word.starts_with("0/");
    text.split_whitespace().map(|word| if varies(word) { "#" } else { word }).collect()
}

#[test]
fn the_readme_shows_what_the_commands_print() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(SHOP);
    let bad = db.commit("update customer set email = null");
    db.psql("update customer set visits = 1");
    for exchange in block(include_str!("../../README.md"), "console").split("$ walback ").skip(1) {
        let (command, printed) = exchange.split_once('\n').unwrap();
        let ran = walback.run(&command.replace("931", &bad).split(' ').collect::<Vec<_>>()).exits(0);
        assert_eq!(without_figures(&ran.stdout), without_figures(printed));
    }
    assert_eq!(db.rows("customer"), "(1,ada@example.com,1) (2,bo@example.com,1)");
}

#[test]
fn the_curl_example_repairs_a_delete() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(SHOP);
    let before = db.contents();
    db.psql("delete from customer");
    let mut shell = Command::new("sh");
    shell.args(["-eu", "-c", block(include_str!("../../docs/interface.md"), "sh")]);
    shell.envs([("WALBACK_URL", walback.url.as_str()), ("WALBACK_TOKEN", TOKEN), ("no_proxy", "*")]);
    assert_eq!(Ran::of(&mut shell).exits(0).stdout, "complete\ncomplete\n");
    assert_eq!(db.contents(), before);
}

#[test]
fn the_demo_verifies_itself_and_can_be_kept_and_stopped() {
    // The source in the environment must not be touched, and there is nothing at its address.
    let mut walback = Walback::new("host=/nonexistent");
    walback.env = ["PATH", "PG_BIN"].into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?))).collect();
    walback.run(&["demo"]).exits(0).says(&[
        "restoring email",
        "bring back column public.customer.phone",
        "redo onto",
        "Verified",
    ]);

    walback.run(&["demo", "--rescue"]).exits(0).says(&["DROP COLUMN phone", "protected next time", "Verified"]);

    let kept = walback.run(&["demo", "--keep", "--json"]).exits(0).json();
    let field = |name: &str| kept[name].as_str().unwrap();
    let logged = walback.run(&["log", "--column", "email", "--data-dir", field("data_dir")]);
    let purchases = Db::from_url(field("source")).try_psql("select count(*) from purchase");
    walback.run(&["demo", "--stop", field("dir")]).exits(0);
    logged.exits(0).says(&["UNDO"]);
    assert_eq!(purchases, Ok(kept["purchases"].to_string()));
    assert!(!std::path::Path::new(field("dir")).exists());
    walback.run(&["demo", "--stop", walback.dir.path().to_str().unwrap()]).exits(2);
}

#[test]
fn the_rust_example_is_the_one_that_runs() {
    let example = include_str!("../../examples/rollback.rs").replace("\n    ", "\n");
    assert!(example.contains(block(include_str!("../../docs/rehearsing.md"), "rust")));
}

#[test]
fn bash_completes_commands_and_flags() {
    let walback = Walback::new("");
    let script = walback.run(&["completions", "bash"]).exits(0).stdout;
    let complete = |words: &str, at: usize| {
        let ask = format!(
            "COMP_WORDS=(walback {words}); COMP_CWORD={at}; _walback walback \"${{COMP_WORDS[{at}]}}\" x; echo $COMPREPLY"
        );
        std::fs::write(walback.dir.path().join("script"), format!("{script}\n{ask}")).unwrap();
        Ran::of(Command::new("bash").arg(walback.dir.path().join("script"))).exits(0).stdout
    };
    assert_eq!([complete("rehe", 1), complete("undo --on-c", 2)], ["rehearse\n", "--on-conflict\n"]);
    walback.run(&["completions", "zsh"]).exits(0).says(&["#compdef walback"]);
}
