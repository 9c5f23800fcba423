//! What each column of each catalog is to a repair. `classes.txt` has the list, and a test holds it against every server.

use std::collections::HashMap;
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Class {
    /// A repair brings it back, and the proof compares its value.
    Restored,
    /// The same for an OID. What comes back has a new one, so a user's object is compared through the dependency on it.
    Reference,
    /// The same for what mentions roles, names or column numbers. It is compared as the object's description has it.
    Described,
    /// The server works it out from the others.
    Derived,
    Bookkeeping,
    /// It belongs to the server and not to one database, and is not journaled.
    Cluster,
    /// No repair brings it back. So is every column that the list lacks.
    Irreversible,
}

static CLASSES: LazyLock<HashMap<(&str, &str), Class>> = LazyLock::new(|| {
    let mut classes = HashMap::new();
    for line in include_str!("classes.txt").lines().filter(|line| line.starts_with("pg_")) {
        let words: Vec<&str> = line.split(' ').collect();
        let class = words[1].parse().expect("the list names only these classes");
        classes.extend(words[2..].iter().map(|column| ((words[0], *column), class)));
    }
    classes
});

/// For a key of [`crate::model::Object::row`].
pub fn class_of(key: &str) -> Class {
    let Some((catalog, column)) = key.split(' ').next().and_then(|name| name.split_once('.')) else {
        return Class::Restored;
    };
    let listed = CLASSES.get(&(catalog, column)).or_else(|| CLASSES.get(&(catalog, "*")));
    listed.copied().unwrap_or(Class::Irreversible)
}

/// Whether only some versions of PostgreSQL have the column, and give it a value unasked.
pub fn differs_by_version(key: &str) -> bool {
    key.starts_with("pg_collation.") || key.contains(".conenforced") || key.contains(".pubgencols")
}
