//! The README's example and the runbook of a bad deploy, on django-contrib-comments under traffic.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::support::{Db, Process, Ran, Rig, TOKEN, assert_same};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const OPENING: &str = "import django; django.setup()
from django.contrib.contenttypes.models import ContentType
from django_comments.models import *
def new(**fields): return Comment(content_type=ContentType.objects.first(), object_pk=1, site_id=1, submit_date='2026-01-01T00:00Z', **fields)
";
/// Either release can run it. It counts its writes until its input ends.
const TRAFFIC: &str = "import select, sys
from django.db.models import F, Value
from django.db.models.functions import Concat
count = 0
while not select.select([sys.stdin], [], [], 0.005)[0]:
    count += Comment.objects.filter(id=count % 50 + 1).update(comment=Concat(F('comment'), Value('.')))
    if count == 20: print(flush=True)
print(count)";

/// Python, with the package as it is published or, in `release`, with a copy of it.
fn python(db: &Db, release: Option<&Path>) -> Command {
    let mut command = Command::new(format!("{ROOT}/target/python/bin/python"));
    let path = format!("{}:{ROOT}/tests/django", release.unwrap_or(Path::new("/nonexistent")).display());
    command.envs([("PYTHONPATH", &*path), ("DJANGO_SETTINGS_MODULE", "settings"), ("DATABASE_URL", &db.url)]);
    command.env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

#[track_caller]
fn code(db: &Db, release: Option<&Path>, code: &str) -> String {
    Ran::of(python(db, release).args(["-c", &format!("{OPENING}{code}")])).exits(0).stdout
}

fn second_release(db: &Db, dir: &Path) {
    let installed = code(db, None, "import django_comments; print(django_comments.__path__[0], end='')");
    let package = dir.join("django_comments");
    Ran::of(Command::new("cp").args(["-r", &installed]).arg(&package)).exits(0);
    let migrations = package.join("migrations");
    Ran::of(Command::new("cp").args(["-r", &format!("{ROOT}/tests/django/release_2/.")]).arg(migrations)).exits(0);
    let changes = "
Comment._meta.local_fields = [field for field in Comment._meta.local_fields if field.name != 'user_name']
for name in ('first_name', 'last_name'):
    Comment.add_to_class(name, models.CharField(max_length=50, null=True))
class Reaction(models.Model):
    comment = models.ForeignKey(Comment, models.CASCADE)
    emoji = models.CharField(max_length=8)
";
    fs::write(package.join("models.py"), fs::read_to_string(package.join("models.py")).unwrap() + changes).unwrap();
}

fn blocks(page: &str, heading: &str) -> String {
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    section.split("```sh\n").skip(1).map(|block| block.split_once("```").unwrap().0).collect()
}

#[test]
fn a_deploy_is_rolled_back_under_traffic_and_applied_again() {
    let Rig { walback, db, cluster: _cluster } = &Rig::new("");
    let migrate = |release| Ran::of(python(db, release).args(["-m", "django", "migrate"])).exits(0);
    migrate(None);
    code(db, None, "Comment.objects.bulk_create(new(user_name=f'Ann van Dyk{n}') for n in range(600))");
    let (dir, schema) = (tempfile::tempdir().unwrap(), db.definitions());
    second_release(db, dir.path());
    let mut traffic = python(db, None);
    traffic.args(["-c", &format!("{OPENING}{TRAFFIC}")]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut traffic = Process(traffic.spawn().unwrap());
    let mut counted = BufReader::new(traffic.0.stdout.take().unwrap());
    counted.read_line(&mut String::new()).unwrap();

    let readme = blocks(include_str!("../../../README.md"), "Rolling back a deploy");
    assert_eq!(readme.matches("walback ").count(), 3);
    let runbooks = include_str!("../../../docs/runbooks.md");
    let runbook = format!("set -e\n{}{}", blocks(runbooks, "# Runbooks"), blocks(runbooks, "A bad deploy"));
    for (round, script, saved) in [(1, readme, "saved"), (2, runbook, "saved_2")] {
        migrate(Some(dir.path())).says(&["Applying django_comments.0005_name_parts", "0007_reactions... OK"]);
        let writes = format!(
            "c = Comment.objects.get(id=10{round}); c.last_name = 'Wed'; c.save()
c = new(first_name='New', last_name='Face{round}'); c.save(); Reaction.objects.create(comment=c, emoji='+{round}')"
        );
        code(db, Some(dir.path()), &writes);

        let program = walback.command(&[]);
        let mut shell = Command::new("sh");
        shell.args(["-uc", &format!("walback() {{ yes | \"$0\" \"$@\"; }}\n{script}")]).arg(program.get_program());
        shell.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Ran::of(shell.envs([("WALBACK_URL", &*walback.url), ("WALBACK_TOKEN", TOKEN), ("no_proxy", "*")])).exits(0);
        let reactions = format!(
            "select user_name, emoji from {saved}.django_comments_reaction r join django_comments c on c.id = comment_id"
        );
        assert_eq!(db.psql(&reactions), format!("New Face{round}|+{round}"));
        let names = "print(Comment.objects.filter(user_name__startswith='Ann van Dyk').count(), Comment.objects.filter(user_name='Ann Wed').count())";
        assert_eq!(code(db, None, names), format!("{} {round}\n", 600 - round));
    }
    drop(traffic.0.stdin.take());
    let mut count = String::new();
    counted.read_to_string(&mut count).unwrap();
    assert_eq!(db.psql("select sum(length(comment)) from django_comments"), count.trim());
    db.psql("drop schema saved, saved_2 cascade");
    assert_same(&db.definitions(), &schema);
}
