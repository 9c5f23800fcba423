//! The files in `tests/scenarios`.
//!
//! A file has the sections `setup`, `bad`, `later`, and perhaps `before` (run once the database is protected),
//! `expected` (what the control runs instead of `later`) and `probe` (run on all afterwards). Its head may give:
//!
//! | | |
//! |---|---|
//! | `-- undo: FLAGS`, `-- redo: FLAGS` | `no` leaves that repair out. So do flags for the undo alone. |
//! | `-- rescue: no` | What matters in it leaves no trace in the rows, so no rescue is tried. |
//! | `-- select: FLAGS` | What the undo selects, in place of all the bad work. |
//! | `-- except: SETTINGS` | Narrows what the redo leaves out. |
//! | `-- refused: WORD` | The undo must exit 3, name WORD and change nothing. |
//! | `-- partial: WORD`, `-- aside: WORD` | The undo, or the redo, must exit 4 and name WORD. |
//! | `-- doubt: WORD` | The undo must exit 3 and the redo 4, naming WORD. Both are then run with `--on-conflict keep-later`. |
//! | `-- postgres: N` | On an older server it is reported as ignored. |

use std::{collections::HashMap, fs};

use super::{Cluster, server};

const HEAD_KEYS: [&str; 10] =
    ["select", "except", "doubt", "undo", "redo", "rescue", "refused", "partial", "aside", "postgres"];
const SECTIONS: [&str; 6] = ["setup", "before", "bad", "later", "expected", "probe"];

pub type Parts = HashMap<&'static str, &'static str>;

pub struct Scenario {
    pub name: &'static str,
    pub head: Parts,
    pub sections: Parts,
}

fn parse(name: &'static str, text: &'static str) -> Scenario {
    let mut parts = text.split("\n--: ");
    let settings = parts.next().unwrap().lines().filter_map(|line| line.strip_prefix("-- ")?.split_once(": "));
    // A sentence may have a colon too.
    let head: Parts = settings.filter(|(key, _)| !key.contains(' ')).collect();
    let sections: Parts = parts.map(|part| part.split_once('\n').unwrap_or((part, ""))).collect();
    head.keys().for_each(|key| assert!(HEAD_KEYS.contains(key), "{name} has the unknown setting {key:?}"));
    sections.keys().for_each(|key| assert!(SECTIONS.contains(key), "{name} has the unknown section {key:?}"));
    Scenario { name, head, sections }
}

/// The words of a setting. Double quotes group them, as in a shell.
pub fn flags(head: &Parts, setting: &str) -> Vec<&'static str> {
    let parts = head.get(setting).unwrap_or(&"").split('"').enumerate();
    parts.flat_map(|(at, part)| if at % 2 == 1 { vec![part] } else { part.split_whitespace().collect() }).collect()
}

/// In the order of their names.
pub fn all() -> Vec<Scenario> {
    let read = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().unwrap().leak().trim_end_matches(".sql");
        parse(name, format!("\n{}", fs::read_to_string(entry.path()).unwrap()).leak())
    };
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scenarios")).unwrap();
    let mut scenarios: Vec<_> = files.map(|entry| read(entry.unwrap())).collect();
    scenarios.sort_by_key(|scenario| scenario.name);
    scenarios
}

/// Gives `check` the head and the sections of each scenario whose name begins so.
pub fn check_all(prefix: &str, check: fn(&Cluster, &Parts, &Parts)) {
    let (cluster, mut scenarios) = (server(""), all());
    scenarios.retain(|scenario| scenario.name.starts_with(prefix));
    assert!(!scenarios.is_empty(), "no scenario's name begins with {prefix:?}");
    for Scenario { name, head, sections } in scenarios {
        println!("scenario {name}");
        check(&cluster, &head, &sections);
    }
}
