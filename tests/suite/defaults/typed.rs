//! Times, lists, names and files as people type and save them.

use std::os::unix::fs::PermissionsExt;

use super::ACCOUNTS;
use crate::support::{Rig, TOKEN};

const INVOICES: &str =
    r#"create table "Invoice" ("Id" int primary key, "dueDate" date); insert into "Invoice" values (1, null)"#;

/// As editors save a text: plainly, with a byte order mark and Windows' line ends, in UTF-16, and in Latin-1.
fn savings(text: &str) -> [Vec<u8>; 4] {
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    [text.into(), marked.into(), utf16, text.chars().map(|c| c as u8).collect()]
}

#[test]
fn lists_names_and_times() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(&format!("{ACCOUNTS}{INVOICES}"));
    let (a, b) = (db.commit("update account set email = null"), db.commit(r#"update "Invoice" set "dueDate" = now()"#));
    let lists =
        [format!("{a}, {b}"), format!("{a} {b}"), format!("{a}\n{b}"), format!("{a},{b},"), format!("xid={a}, {b}")];
    for (flags, found) in [
        (&["--xid", &lists[0]][..], 2),
        (&["--xid", &lists[1]], 2),
        (&["--xid", &lists[2]], 2),
        (&["--xid", &lists[3]], 2),
        (&["--xid", &a, &b], 2),
        (&["--table", "account,Invoice"], 2),
        (&["--table", "ACCOUNT", "invoice"], 2),
        (&["--column", "email, dueDate"], 2),
        (&["--column", "invoice.duedate"], 1),
        (&["--since", "yesterday 2pm", "--until", "today"], 2),
        (&["--since", "2026/03/01 13:02 Europe/Berlin", "--except", &lists[4]], 0),
    ] {
        let page = walback.run(&[&["log", "--op", "update", "--json"], flags].concat()).exits(0).json();
        assert_eq!(page["items"].as_array().unwrap().len(), found, "{flags:?}");
    }
    walback.undo(&["--since", "1h ago", "--xid", " , "]).exits(2);
    walback.run(&["log", "--table", "account,invoices"]).exits(2).says(&["there is no table invoices"]);
    walback.run(&["log", "--table", "\"invoice\""]).exits(2);
    db.psql(r#"create table "INVOICE" ()"#);
    walback.run(&["log", "--table", "invoice"]).exits(2).says(&["several tables"]);
    db.psql("create table invoice ()");
    walback.run(&["log", "--table", "Invoice"]).exits(2).says(&["several tables"]);
    walback.run(&["init", "--exclude-table", "Invoice"]).exits(2).says(&["two cases"]);
}

#[test]
fn maps() {
    let Rig { walback, db, cluster } = Rig::new(ACCOUNTS);
    let (copy, file) = (walback.restored(&cluster, "copy"), walback.dir.path().join("map.toml"));
    let redo = |contents: &[u8]| {
        std::fs::write(&file, contents).unwrap();
        walback.redo(&copy, &["--map", file.to_str().unwrap()])
    };
    for saved in savings("# für alle\n[tables.public.Account]\nignore = ['Email']\n") {
        db.psql("update account set email = email || '!', balance = balance + 1");
        redo(&saved).exits(0);
    }
    assert_eq!(copy.rows("account"), "(1,a,104) (2,b,104)");
    redo(&savings("[tables.account]\ncompute = { email = \"'für'\" }")[3]).exits(2).says(&["UTF-8"]);
}

#[test]
fn password_service_and_token_files() {
    let Rig { mut walback, db, cluster } = Rig::new(ACCOUNTS);
    let rules = cluster.data().join("pg_hba.conf");
    std::fs::write(&rules, format!("host all keeper 127.0.0.1/32 md5\n{}", std::fs::read_to_string(&rules).unwrap()))
        .unwrap();
    db.psql("create role keeper superuser login password 'made-up'; select pg_reload_conf()");
    crate::support::wait_for("the reload", || db.as_role("keeper:wrong").try_psql("").err());
    let source = format!("service=shop host=127.0.0.1 port={}", cluster.port);
    let services = savings("[shop] # für alle\ndbname=live\nuser=keeper\n");
    for (service, passwords) in services.iter().zip(savings("*:*:*:keeper:made-up\n# für alle\n")) {
        for (name, contents) in [(".pg_service.conf", service), (".pgpass", &passwords)] {
            let file = walback.dir.path().join(name);
            std::fs::write(&file, contents).unwrap();
            std::fs::set_permissions(file, PermissionsExt::from_mode(0o600)).unwrap();
        }
        walback.run(&["init", "--dry-run", "--source", &source]).exits(0);
    }

    let file = walback.data().join("token");
    walback.env.retain(|(name, _)| *name != "WALBACK_TOKEN");
    for saved in savings(&format!("{TOKEN}\n")) {
        walback.kill();
        std::fs::write(&file, &saved).unwrap();
        walback.launch();
        walback.run(&["job", "list"]).exits(0);
        assert_eq!((walback.http("GET", "/v1/jobs", "").0, std::fs::read(&file).unwrap()), (200, saved));
    }
    walback.kill();
    std::fs::write(&file, b"f\xfcr").unwrap();
    walback.run(&["serve"]).exits(2).says(&["printable ASCII"]);
    assert_eq!(std::fs::read(&file).unwrap(), b"f\xfcr");
}
