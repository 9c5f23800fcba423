//! Both kinds of connection, under each way of logging in.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;
use std::process::Command;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::support::{Cluster, Db, Ran, Walback, server};

const PASSWORD: &str = "s3cret/p@ss word";
const IN_URL: &str = "s3cret%2Fp%40ss%20word";

fn write_private(file: &Path, text: &str) {
    fs::write(file, text).unwrap();
    fs::set_permissions(file, fs::Permissions::from_mode(0o600)).unwrap();
    chown(file, Some(fs::metadata(file.parent().unwrap()).unwrap().uid()), None).unwrap();
}

/// A protected database, with the role `admin` let in only as `rules` say.
fn locked_down(rules: &str, settings: impl FnOnce(&Cluster) -> String) -> (Cluster, Db, Walback) {
    let mut cluster = server("");
    let db = Db::create(
        &cluster,
        "live",
        &format!("create table t (n int); create role admin login superuser password '{PASSWORD}'"),
    );
    db.psql(&settings(&cluster));
    let walback = Walback::new(&db.url);
    walback.run(&["init"]).exits(0);
    write_private(&cluster.data().join("pg_hba.conf"), &format!("host all postgres 127.0.0.1/32 trust\n{rules}"));
    cluster.stop(nix::sys::signal::Signal::SIGINT);
    cluster.start().unwrap();
    (cluster, db, walback)
}

#[track_caller]
fn assert_works(db: &Db, walback: &mut Walback, source: &str) {
    walback.source = source.to_owned();
    walback.start();
    walback.undo(&["--xid", &db.commit("insert into t values (1)")]).exits(0);
    assert_eq!(db.rows("t"), "");
    walback.kill();
}

#[test]
fn passwords_come_from_wherever_libpq_takes_them_and_are_never_shown() {
    let (cluster, db, mut walback) =
        locked_down("host all admin 127.0.0.1/32 scram-sha-256\nlocal all admin password", |_| String::new());
    let (port, sockets) = (cluster.port, cluster.dir.path().display());
    let bare = format!("postgres://admin@127.0.0.1:{port}/live");
    for (source, cause) in
        [(bare.replace("admin", "admin:s3cret-wrong"), "rejected the password"), (bare.clone(), "none was given")]
    {
        for command in ["init", "serve"] {
            let ran = walback.run(&[command, "--json", "--source", &source]).exits(1).says(&[cause, "PGPASSWORD"]);
            assert!(!(ran.stdout + &ran.stderr).contains("s3cret"));
        }
    }
    assert!(!walback.run(&["init", &bare.replace("admin", "admin:s3cret")]).exits(2).stderr.contains("s3cret"));

    assert_works(&db, &mut walback, &bare.replace("admin", &format!("admin:{IN_URL}")));
    assert_works(
        &db,
        &mut walback,
        &format!("host={sockets} port={port} user=admin dbname=live password='{PASSWORD}'"),
    );
    write_private(
        &walback.dir.path().join(".pgpass"),
        &format!("elsewhere:*:*:*:no\n127.0.0.1:{port}:*:admin:{PASSWORD}\n"),
    );
    assert_works(&db, &mut walback, &bare);
    fs::remove_file(walback.dir.path().join(".pgpass")).unwrap();
    fs::write(
        walback.dir.path().join(".pg_service.conf"),
        format!("[shop]\nhost=127.0.0.1\nport={port}\ndbname=live\n"),
    )
    .unwrap();
    walback.env.extend([("PGUSER", "admin".into()), ("PGPASSWORD", PASSWORD.into())]);
    assert_works(&db, &mut walback, "service=shop");
    assert!(!fs::read_to_string(walback.dir.path().join("log")).unwrap().contains("s3cret"));
}

#[test]
fn md5_still_works() {
    let settings = |_: &Cluster| format!("set password_encryption = md5; alter role admin password '{PASSWORD}'");
    let (cluster, db, mut walback) = locked_down("host all admin 127.0.0.1/32 md5", settings);
    assert_works(&db, &mut walback, &format!("postgres://admin:{IN_URL}@127.0.0.1:{}/live", cluster.port));
}

#[test]
fn tls_verifies_as_much_as_the_mode_asks() {
    let authority = |name: &str| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    };
    let ours = authority("ours");
    let rules = "hostssl all admin 127.0.0.1/32 scram-sha-256\nhostssl all robot 127.0.0.1/32 cert";
    let (cluster, db, mut walback) = locked_down(rules, |cluster| {
        for (file, name) in [("server", "db.test"), ("client", "robot")] {
            let (mut params, key) = (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
            params.distinguished_name.push(DnType::CommonName, name);
            write_private(&cluster.data().join(format!("{file}.crt")), &params.signed_by(&key, &ours).unwrap().pem());
            write_private(&cluster.data().join(format!("{file}.key")), &key.serialize_pem());
        }
        write_private(&cluster.data().join("ours.crt"), &ours.pem());
        write_private(&cluster.data().join("theirs.crt"), &authority("theirs").pem());
        "create role robot login superuser; alter system set ssl = on; alter system set ssl_ca_file = 'ours.crt'".into()
    });
    let data = cluster.data().display().to_string();
    let lock = format!("pkcs8 -topk8 -in {data}/client.key -out {data}/locked.key -passout pass:open");
    Ran::of(Command::new("openssl").args(lock.split(' '))).exits(0);
    let source = |rest: &str| {
        format!("hostaddr=127.0.0.1 port={} dbname=live user=admin password='{PASSWORD}' {rest}", cluster.port)
    };
    for rest in [
        String::new(),
        "sslmode=allow".into(),
        "sslmode=require channel_binding=require".into(),
        format!("sslmode=verify-ca sslrootcert={data}/ours.crt host=other.test"),
        format!("sslmode=verify-full sslrootcert={data}/ours.crt host=db.test"),
        format!("user=robot sslcert={data}/client.crt sslkey={data}/client.key"),
        format!("user=robot sslcert={data}/client.crt sslkey={data}/locked.key sslpassword=open sslcertmode=require"),
        "require_auth=scram-sha-256 ssl_min_protocol_version=TLSv1.3 gssencmode=prefer sslsni=0 keepalives=1".into(),
    ] {
        assert_works(&db, &mut walback, &source(&rest));
    }
    for (rest, cause) in [
        ("sslmode=disable".into(), "pg_hba.conf"),
        ("sslmode=verify-full".into(), "no root certificate"),
        (format!("sslmode=verify-full sslrootcert={data}/ours.crt host=other.test"), "not valid for name"),
        (format!("sslmode=require sslrootcert={data}/theirs.crt"), "UnknownIssuer"),
        ("require_auth=md5".into(), "require_auth"),
        ("sslcertmode=require".into(), "sslcertmode"),
    ] {
        walback.run(&["init", "--source", &source(&rest)]).exits(1).says(&[cause]);
    }
}

/// PostgreSQL's manual shows how to make one without extensions, which is of version 1.
#[test]
fn what_psql_encrypts_or_refuses_walback_does_too() {
    let (cluster, db, mut walback) = locked_down("host all admin 127.0.0.1/32 trust", |cluster| {
        let openssl =
            |words: &str| Command::new("openssl").current_dir(cluster.data()).args(words.split(' ')).output().unwrap();
        openssl("req -new -nodes -subj /CN=localhost -keyout key -out request");
        // OpenSSL 3.2 and later must be asked for it.
        if !openssl("req -x509v1 -config /dev/null -subj /CN=localhost -key key -out certificate").status.success() {
            openssl("x509 -req -in request -signkey key -out certificate");
        }
        assert!(String::from_utf8(openssl("x509 -text -in certificate").stdout).unwrap().contains("Version: 1"));
        for (from, to) in [("key", "server.key"), ("certificate", "server.crt")] {
            write_private(&cluster.data().join(to), &fs::read_to_string(cluster.data().join(from)).unwrap());
        }
        "alter system set ssl = on".into()
    });
    walback.source = format!("host=127.0.0.1 port={} dbname=live user=admin", cluster.port);
    walback.start();
    assert_eq!(
        db.psql("select bool_and(ssl) from pg_stat_ssl join pg_stat_activity using (pid) where usename = 'admin'"),
        "t"
    );
    for (variable, value) in [
        ("PGREQUIREAUTH", "scram-sha-256"),
        ("PGGSSENCMODE", "require"),
        ("PGSSLCERTMODE", "require"),
        ("PGCHANNELBINDING", "require"),
    ] {
        assert_ne!(Ran::of(walback.command(&["init", "--dry-run"]).env(variable, value)).code, 0, "{variable}");
    }
    walback.run(&["init", "--dry-run"]).exits(0);
}
