//! The settings under which an expression gives its value: a command's own, or the database's.

use std::collections::BTreeMap;

use super::Oid;
use super::sql::{Joined, Sql, literal, sql};

/// What our sessions have, so that values print alike everywhere. `sql/pin_settings.sql` sets them.
const PINNED: [(&str, &str); 6] = [
    ("timezone", "UTC"),
    ("datestyle", "ISO, MDY"),
    ("intervalstyle", "postgres"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
];

/// Gives the rest of the transaction the database's own idea of times. What we have printed reads the same under any.
pub const USERS_TIMES: &str =
    "set local timezone to default; set local datestyle to default; set local intervalstyle to default";
pub const PINNED_TIMES: &str =
    "set local timezone = 'UTC'; set local datestyle = 'ISO, MDY'; set local intervalstyle = postgres";

/// For a statement that evaluates what users wrote, such as a default or a check.
pub fn with_users_times(sql: &Sql) -> Sql {
    sql!("{USERS_TIMES};\n{sql};\n{PINNED_TIMES}", USERS_TIMES, sql, PINNED_TIMES)
}

/// Those of the session that ran a command, by their names. One that is absent is as in our own sessions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SessionSettings(pub BTreeMap<String, String>);

impl SessionSettings {
    pub fn in_zone(zone: &str) -> Self {
        Self(BTreeMap::from([("timezone".into(), zone.into())]))
    }

    fn get(&self, name: &str) -> &str {
        let pinned = PINNED.iter().find(|(known, _)| *known == name).map_or("", |(_, value)| value);
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty()).unwrap_or(pinned)
    }

    pub fn zone(&self) -> &str {
        self.get("timezone")
    }

    /// Whether the values of a type print as they do in the journal.
    pub fn prints_as_pinned(&self, base_type: Oid) -> bool {
        let dates = self.get("datestyle").starts_with("ISO");
        let instants = dates && ["UTC", "Etc/UTC", "GMT"].contains(&self.zone());
        let intervals = self.get("intervalstyle") == "postgres";
        let floats = self.get("extra_float_digits").parse().is_ok_and(|digits: i32| digits > 0);
        let bytes = self.get("bytea_output") == "hex";
        match base_type {
            // Integers, numeric, uuid, json and times of day.
            20 | 21 | 23 | 1700 | 2950 | 114 | 3802 | 1083 | 1266 => true,
            1082 | 1114 => dates,
            1184 => instants,
            1186 => intervals,
            700 | 701 => floats,
            17 => bytes,
            790 => self.get("lc_monetary") == "C",
            _ => instants && intervals && floats && bytes,
        }
    }

    /// The calls that put them in force until the transaction ends. Their search path goes before the present one.
    fn calls(&self) -> Sql {
        let set = |(name, _): (&'static str, _)| {
            sql!("pg_catalog.set_config('{name}', {}, true)", literal(self.get(name)), name)
        };
        sql!("{}, {}", PINNED.map(set).joined(", "), self.path_call(true))
    }

    pub fn path_call(&self, is_local: bool) -> Sql {
        sql!(
            "pg_catalog.set_config('search_path', pg_catalog.concat_ws(', ', 'pg_catalog', nullif({}, ''), \
             pg_catalog.current_setting('search_path')), {is_local})",
            literal(self.get("search_path")),
            is_local
        )
    }

    /// Runs a statement under them, inside a transaction.
    pub fn around(&self, statement: &Sql) -> Sql {
        sql!(
            "select pg_catalog.set_config('walback.path', pg_catalog.current_setting('search_path'), true);
select {};\n{statement};
select {}, pg_catalog.set_config('search_path', pg_catalog.current_setting('walback.path'), true)",
            self.calls(),
            Self::default().calls(),
            statement
        )
    }

    /// The end of a CREATE FUNCTION whose PL/pgSQL block runs under them. The SET clauses take them back on return.
    pub fn function_body(&self, block: &Sql) -> Sql {
        let names = PINNED.map(|(name, _)| name).into_iter().chain(["search_path"]);
        let clauses = names.map(|name| sql!("set {name} from current", name)).joined(" ");
        let body = sql!("begin perform {}; {block}; end", self.calls(), block);
        sql!("language plpgsql {clauses} as {}", literal(&body), clauses)
    }
}
