//! `--migration` and `--label`, with the real Alembic and Django, and the other tools as `tests/tools` has them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::support::{Cluster, Db, Ran, Rig, Walback, assert_same, server, wait_for};

const CUSTOMERS: &str =
    "insert into customer (id, email, visits) select n, n || '@example.com', 0 from generate_series(1, 200) n";

fn write(dir: &Path, files: &[(&str, &str)]) {
    for (name, text) in files {
        std::fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
        std::fs::write(dir.join(name), text).unwrap();
    }
}

#[track_caller]
fn python(dir: &Path, db: &Db, words: &[&str]) -> Ran {
    let python = concat!(env!("CARGO_MANIFEST_DIR"), "/target/python/bin/python");
    assert!(Path::new(python).exists(), "run scripts/python-tools first, as `make test` does");
    Ran::of(Command::new(python).arg("-m").args(words).current_dir(dir).env("DATABASE_URL", &db.url)).exits(0)
}

/// `migrate` drops `customer.email`. It is undone by name while visits are counted, and then runs again.
fn round_trip(Rig { walback, db, .. }: &Rig, name: &str, migrate: impl Fn()) {
    db.psql(CUSTOMERS);
    let schema = db.definitions();
    let (open, visits) = (AtomicBool::new(true), AtomicU64::new(0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut client = db.connect();
            for id in (1..=200).cycle().take_while(|_| open.load(Relaxed)) {
                client.batch_execute(&format!("update customer set visits = visits + 1 where id = {id}")).unwrap();
                visits.fetch_add(1, Relaxed);
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
        });
        let _close = crate::support::OnDrop(|| open.store(false, Relaxed));
        let more = || {
            let goal = visits.load(Relaxed) + 100;
            wait_for("traffic", || (visits.load(Relaxed) > goal).then_some(()));
        };
        more();
        migrate();
        more();
        assert!(db.try_psql("select email from customer").is_err());
        walback.undo(&["--migration", name]).exits(0).says(&["the next deploy would run the migration again"]);
        more();
    });
    assert_same(&db.definitions(), &schema);
    let kept = "select count(*), sum(visits) from customer where email = id || '@example.com'";
    assert_eq!(db.psql(kept), format!("200|{}", visits.into_inner()));
    migrate();
    assert!(db.try_psql("select email from customer").is_err());
    walback.undo(&["--migration", "last"]).exits(0);
    assert_same(&db.definitions(), &schema);
}

#[test]
fn an_alembic_migration_is_undone_by_name_and_applied_again() {
    let (rig, dir) = (Rig::new(""), tempfile::tempdir().unwrap());
    let env = "import os, sqlalchemy
from alembic import context
url = os.environ['DATABASE_URL'].replace('postgres:', 'postgresql+psycopg:')
with sqlalchemy.create_engine(url).connect() as connection:
    context.configure(connection=connection)
    with context.begin_transaction():
        context.run_migrations()";
    let first = "import sqlalchemy as sa
from alembic import op
revision, down_revision = 'a1', None
def upgrade():
    op.create_table('customer', sa.Column('id', sa.Integer, primary_key=True),
                    sa.Column('email', sa.String(80), index=True), sa.Column('visits', sa.Integer))";
    let second = "from alembic import op
revision, down_revision = 'b2', 'a1'
def upgrade():
    op.drop_column('customer', 'email')";
    let settings = "[alembic]\nscript_location = .";
    write(
        dir.path(),
        &[("alembic.ini", settings), ("env.py", env), ("versions/a.py", first), ("versions/b.py", second)],
    );
    python(dir.path(), &rig.db, &["alembic", "upgrade", "a1"]);
    round_trip(&rig, "b2", || drop(python(dir.path(), &rig.db, &["alembic", "upgrade", "head"])));
    python(dir.path(), &rig.db, &["alembic", "current"]).says(&["a1"]);
}

#[test]
fn a_django_migration_is_undone_by_name_and_applied_again() {
    let settings = "import os, urllib.parse
url = urllib.parse.urlparse(os.environ['DATABASE_URL'])
DATABASES = {'default': {'ENGINE': 'django.db.backends.postgresql', 'NAME': url.path[1:], 'USER': url.username,
                         'HOST': url.hostname, 'PORT': url.port}}
INSTALLED_APPS = ['shop']";
    let first = "from django.db import migrations, models
class Migration(migrations.Migration):
    operations = [migrations.CreateModel('Customer', options={'db_table': 'customer'}, fields=[
        ('id', models.BigAutoField(primary_key=True)), ('email', models.CharField(max_length=80, unique=True)),
        ('visits', models.IntegerField())])]";
    // An index makes Django write the version row in a transaction of its own, and so does `atomic = False`.
    let add = "migrations.AddField('Customer', 'tier', models.IntegerField(null=True, db_index=True))";
    for (atomic, more) in [("True", ""), ("True", add), ("False", add)] {
        let (rig, dir) = (Rig::new(""), tempfile::tempdir().unwrap());
        let second = format!(
            "from django.db import migrations, models
class Migration(migrations.Migration):
    atomic, dependencies = {atomic}, [('shop', '0001_initial')]
    operations = [migrations.RemoveField('Customer', 'email'), {more}]"
        );
        write(
            dir.path(),
            &[
                ("settings.py", settings),
                ("shop/migrations/__init__.py", ""),
                ("shop/migrations/0001_initial.py", first),
                ("shop/migrations/0002_drop_email.py", &second),
            ],
        );
        let migrate =
            |to: &str| python(dir.path(), &rig.db, &["django", "migrate", "shop", to, "--settings", "settings"]);
        migrate("0001");
        round_trip(&rig, "0002_drop_email", || drop(migrate("0002").says(&["Applying shop.0002_drop_email"])));
    }
}

const NOTES: &str = "create table doc (id int primary key, note text); insert into doc values (1, 'a'), (2, 'b')";

/// Every tool's folder in `tests/tools`, where a first run applies one migration and a second three more.
fn folders() -> Vec<PathBuf> {
    let all = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools")).unwrap();
    all.map(|entry| entry.unwrap().path()).collect()
}

/// Takes the second run back as a deploy and, once it has been repeated, by going back to the first migration.
fn roll_back(cluster: &Cluster, folder: &Path, run: impl Fn(&Db, &str)) {
    println!("{}", folder.display());
    let script = std::fs::read_to_string(folder.join("rest.sql")).unwrap();
    let names: Vec<&str> = script.lines().next().unwrap().split(' ').skip(2).collect();
    let db = Db::create(cluster, "live", "");
    run(&db, "first");
    let mut walback = Walback::protect(&db);
    let before = db.everything();
    for select in [["--deploy", "last"], ["--back-to", names[0]]] {
        run(&db, "rest");
        let listed = walback.get("/v1/migrations")["items"][0].clone();
        assert_eq!(listed["migrations"].as_array().unwrap().len(), 3, "{listed:#}");
        assert!(listed.to_string().contains("column public.customer.name"), "{listed:#}");
        walback.run(&["log", "--deploy", names[3], "--include-unclear"]).exits(0).says(&["ALTER TABLE"]);
        db.psql("update customer set visits = visits + 1");
        walback.undo(&[&select[..], &["--include-unclear"]].concat()).exits(0);
        db.psql("update customer set visits = visits - 1");
        assert_same(&db.everything(), &before);
        assert_eq!(walback.get("/v1/migrations")["items"][0]["undone"], true);
    }
    walback.kill();
    db.wait_until("select bool_and(not active) from pg_replication_slots");
}

#[test]
fn a_deploy_of_each_imitated_tool_is_rolled_back() {
    let cluster = server("");
    assert_eq!(folders().len(), 22);
    for folder in folders() {
        roll_back(&cluster, &folder, |db, run| {
            db.psql(&std::fs::read_to_string(folder.join(format!("{run}.sql"))).unwrap());
        });
    }
}

#[test]
#[ignore = "installing the tools takes minutes, so `make test-tools` runs it"]
fn a_deploy_of_each_real_tool_is_rolled_back() {
    let cluster = server("");
    let real: Vec<_> = folders().into_iter().filter(|folder| folder.join("migrate").exists()).collect();
    assert_eq!(real.len(), 6);
    for folder in real {
        roll_back(&cluster, &folder, |db, run| {
            let mut tool = Command::new(folder.join("migrate"));
            tool.arg(run).env("DATABASE_URL", &db.url).env("PGPORT", cluster.port.to_string());
            Ran::of(tool.envs([("PGHOST", "127.0.0.1"), ("PGUSER", "postgres"), ("PGDATABASE", "live")])).exits(0);
        });
    }
}

#[test]
fn another_version_table_can_be_named() {
    let setup = format!("{NOTES}; create table upgrades (step text, at timestamptz default now())");
    let Rig { walback, db, cluster: _cluster } = Rig::with(&setup, &[("WALBACK_VERSION_TABLE", "upgrades.step")]);
    let before = db.everything();
    db.psql("alter table doc drop note; insert into upgrades values ('one'); drop table doc; insert into upgrades values ('two')");
    walback.run(&["migrations"]).exits(0).says(&[
        "one",
        "destroyed column public.doc.note",
        "destroyed table public.doc",
    ]);
    walback.undo(&["--deploy", "last"]).exits(0);
    assert_same(&db.everything(), &before);
}

#[test]
fn the_version_row_can_stay() {
    let Rig { walback, db, cluster: _cluster } =
        Rig::new(&format!("{NOTES}; create table schema_migrations (version text)"));
    db.commit("alter table doc drop note; insert into schema_migrations values ('1')");
    walback.undo(&["--migration", "2"]).exits(2).says(&["unknown_migration", "newest first: 1"]);
    walback.undo(&["--migration", "1", "--keep-version-row"]).exits(0).says(&["the version row stays"]);
    assert_eq!((db.rows("doc"), db.rows("schema_migrations")), ("(1,a) (2,b)".into(), "(1)".into()));
}

#[test]
fn a_migration_whose_transactions_cannot_be_told_is_refused_with_the_candidates() {
    let Rig { walback, db, cluster: _cluster } =
        Rig::new(&format!("{NOTES}; create table schema_migrations (version text)"));
    let mut tool = db.connect();
    tool.batch_execute("alter table doc add tag text").unwrap();
    let backfill = crate::support::commit(&mut tool, "update doc set note = null");
    tool.batch_execute("insert into schema_migrations values ('1')").unwrap();
    walback.undo(&["--migration", "1"]).exits(3).says(&["migration_unclear", &backfill]);
}

#[test]
fn a_version_stamp_after_a_migration_is_refused_with_a_selection_that_works() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(&format!(
        "{NOTES}; create table schema_migrations (version text); create table app_version (n int); insert into app_version values (1)"
    ));
    let before = db.everything();
    let migration = db.commit("alter table doc add tag text; insert into schema_migrations values ('1')");
    let stamp = db.commit("update app_version set n = 2");
    walback.undo(&["--migration", "1"]).exits(3).says(&[&format!("--xid {migration}"), &stamp]);
    walback.undo(&["--xid", &migration, &stamp]).exits(0);
    assert_same(&db.everything(), &before);
}

#[test]
fn any_role_can_label_its_work() {
    let Rig { walback, db, cluster } = Rig::new(&format!("{NOTES}; grant all on doc to app"));
    let app = Db::at(&cluster, "live?user=app");
    for id in [1, 2] {
        app.commit(&format!("select walback.label('tidy up'); update doc set note = null where id = {id}"));
    }
    app.psql("insert into doc values (3, 'c')");
    walback.run(&["log"]).says(&["label tidy up"]);
    walback.undo(&["--label", "tidy"]).exits(2).says(&["did you mean tidy up?"]);
    walback.undo(&["--label", "tidy up"]).exits(0);
    assert_eq!(db.rows("doc"), "(1,a) (2,b) (3,c)");
}
