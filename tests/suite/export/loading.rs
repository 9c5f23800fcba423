//! Exports are loaded with `\copy`, as their own SQL says, and compared with the source.

use std::collections::{BTreeMap, HashMap};

use postgres::SimpleQueryMessage;

use crate::support::scenario::check_all;
use crate::support::{Cluster, Db, Walback, server};

type Row = BTreeMap<String, Option<String>>;
type Tables = BTreeMap<String, Vec<Row>>;

fn query(db: &Db, sql: &str) -> Vec<Row> {
    let replies =
        db.connect().simple_query(&format!("{};{sql}", include_str!("../../../sql/pin_settings.sql"))).unwrap();
    let last = replies.rsplit(|reply| matches!(reply, SimpleQueryMessage::RowDescription(_))).next().unwrap();
    let row = |reply: &SimpleQueryMessage| match reply {
        SimpleQueryMessage::Row(row) => Some(
            row.columns()
                .iter()
                .enumerate()
                .map(|(at, column)| (column.name().to_owned(), row.get(at).map(str::to_owned)))
                .collect(),
        ),
        _ => None,
    };
    last.iter().filter_map(row).collect()
}

/// The rows of each table, by its name as walback shows it.
fn source_rows(db: &Db) -> Tables {
    let sql = r#"select (select string_agg(case when part ~ '^[a-z0-9_]*$' then part else quote_ident(part) end, '.') from unnest(array[nspname, relname]) part) as name,
                   format('select %s from %s %s', (select string_agg(quote_ident(attname), ', ') from pg_attribute
                          where attrelid = c.oid and attnum > 0 and not attisdropped and attgenerated = ''),
                          case relkind when 'r' then 'only' end, c.oid::regclass) as sql
                 from pg_class c join pg_namespace n on n.oid = relnamespace where relkind in ('r', 'p') and c.oid >= 16384 and not relispartition"#;
    let text = |row: &Row, name: &str| row[name].clone().unwrap();
    sorted(query(db, sql).iter().map(|table| (text(table, "name"), query(db, &text(table, "sql")))).collect())
}

fn sorted(mut tables: Tables) -> Tables {
    tables.values_mut().for_each(|rows| rows.sort());
    tables
}

fn load(walback: &Walback, into: &Db, flags: &[&str]) -> Tables {
    let out = tempfile::tempdir().unwrap();
    let summary = walback
        .run(&[&["export", "--format", "csv", "--json", "--out", out.path().to_str().unwrap()], flags].concat())
        .exits(0)
        .json();
    let load = |file: &serde_json::Value| {
        let sql =
            std::fs::read_to_string(out.path().join(file["file"].as_str().unwrap()).with_extension("sql")).unwrap();
        into.psql(&format!(
            "drop schema public cascade; create schema public;\n\\cd {}\n{}",
            out.path().display(),
            sql.replace("-- \\copy", "\\copy")
        ));
        let name = into.psql("select 'public.' || quote_ident(tablename) from pg_tables where schemaname = 'public'");
        let mut rows = query(into, &format!("select * from {name}"));
        rows.sort_by_key(|row| row.get("walback_seq").cloned().flatten().map(|seq| seq.parse::<u64>().unwrap()));
        assert_eq!(file["lines"], rows.len());
        (file["table"].as_str().unwrap().to_owned(), rows)
    };
    summary["files"].as_array().unwrap().iter().map(load).collect()
}

fn replay(mut tables: Tables, changes: Tables) -> Tables {
    for (name, mut row) in
        changes.into_iter().flat_map(|(name, rows)| rows.into_iter().map(move |row| (name.clone(), row)))
    {
        let (op, before) = (row["walback_op"].clone().unwrap(), row["walback_before"].clone());
        row.retain(|column, _| !column.starts_with("walback_"));
        let (rows, mut old) = (tables.get_mut(&name).unwrap(), row.clone());
        old.extend(before.map_or_else(Row::new, |before| serde_json::from_str(&before).unwrap()));
        match &*op {
            "insert" => {}
            "truncate" => rows.clear(),
            _ => {
                _ = rows.swap_remove(
                    rows.iter().position(|known| *known == old).unwrap_or_else(|| panic!("{name} lacks {old:?}")),
                )
            }
        }
        rows.extend(["insert", "update"].contains(&&*op).then_some(row));
    }
    sorted(tables)
}

/// The tables as of before the scenario are as they were then, and its changes lead from there to the source.
fn check(cluster: &Cluster, _: &HashMap<&str, &str>, sections: &HashMap<&str, &str>) {
    let section = |name: &str| sections.get(name).copied().unwrap_or_default();
    let (live, scratch) = (Db::create(cluster, "live", section("setup")), Db::create(cluster, "scratch", ""));
    let mut walback = Walback::protect(&live);
    live.psql(section("before"));
    let (start, moment) = (source_rows(&live), live.lsn());
    live.psql(section("bad"));
    live.psql(section("later"));
    assert_eq!(sorted(load(&walback, &scratch, &["--table", "*", "--as-of", &moment])), start);
    assert_eq!(sorted(load(&walback, &scratch, &["--table", "*", "--as-of", &live.lsn()])), source_rows(&live));
    for net in [&[][..], &["--net"]]
        .into_iter()
        .filter(|_| walback.all(&format!("/v1/transactions?op=ddl&from_lsn={moment}")).is_empty())
    {
        assert_eq!(
            replay(start.clone(), load(&walback, &scratch, &[&["--after-lsn", &moment], net].concat())),
            source_rows(&live)
        );
    }
    walback.kill();
    live.wait_until("select bool_and(not active) from pg_replication_slots");
}

/// `EXPORTED=rows_` tries other scenarios.
#[test]
fn the_values_of_every_type_come_through() {
    let prefix = std::env::var("EXPORTED").unwrap_or("values_".into());
    check_all(&prefix, check);
}

#[test]
fn so_does_what_could_be_taken_for_csv_syntax() {
    let sections = [
        (
            "setup",
            "create table t (v text); create table wide (id int primary key, v text, j json); insert into t values (null), ('')",
        ),
        (
            "bad",
            r#"insert into t values ('\.'), (E'a\n\\.\nb'), (E'a\r\n\\.\r\n'), ('\N'), ('"'), (','), (E'\r'), (' '), ('NULL'), ('=1'), (E'\uFEFFé');
                   insert into wide select row_number() over (), v, to_json(v) from t"#,
        ),
        (
            "later",
            "update wide set v = j::text, j = 'null'; update t set v = coalesce(nullif(v, ''), 'x'); delete from t where v = '\\.'",
        ),
    ];
    check(&server(""), &HashMap::new(), &sections.into());
}

#[test]
fn a_change_table_has_every_column_that_its_table_had() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", "create table t (walback_op int, a text, b int, c int)");
    let walback = Walback::protect(&db);
    db.psql(
        "insert into t values (1, 'old', 2, 3); alter table t drop a; alter table t rename b to a; alter table t alter c type bool using true;
         insert into t values (4, 5, false)",
    );
    let rows = load(&walback, &Db::create(&cluster, "scratch", ""), &[]).remove("public.t").unwrap();
    let cells = |row: &Row| {
        ["walback__op", "walback_op", "a_dropped", "a", "c"]
            .map(|name| row[name].clone().unwrap_or("NULL".into()))
            .join(" ")
    };
    assert_eq!(rows.iter().map(cells).collect::<Vec<_>>(), ["insert 1 old 2 3", "insert 4 NULL 5 f"]);
}
