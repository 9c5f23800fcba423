//! `walback demo`: the whole story on a throwaway server, told with the real commands.

mod cluster;
mod throwaway;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use fs_err as fs;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Serialize;

use crate::error::{Code, Error, Result};
use crate::journal::DataDir;
use crate::model::keywords::shell_word;
use crate::model::sql::sql;
use crate::postgres::major_version;
use crate::postgres::{Session, Settings, runtime};
use cluster::Cluster;
use throwaway::MARKER;
pub use throwaway::Throwaway;

const MIGRATION: &str = "alter table customer drop column phone;\nupdate customer set email = 'unknown@example.com'";
const PURCHASE: &str = "with bought as (insert into purchase (customer, amount) values ($1, 1 + $1 % 50) returning *)
                        update customer set spent = spent + amount from bought where customer.id = bought.customer";
const CONTACTS: &str = "select string_agg(row(id, email, phone)::text, ',' order by id) from customer";
const BOOKS: &str = "select (select count(*) from purchase), (select count(*) from customer c
                     where spent <> (select coalesce(sum(amount), 0) from purchase where customer = c.id))";

#[derive(Serialize)]
pub struct Report {
    purchases: i64,
    /// The rest is set with `--keep`.
    dir: Option<PathBuf>,
    source: Option<String>,
    data_dir: Option<PathBuf>,
}

impl Report {
    pub fn text(&self) -> String {
        let verified = format!(
            "\nVerified, in the shop and in the copy: every email and phone number is as it was, and all {} purchases and their totals are kept.",
            self.purchases
        );
        let (Some(dir), Some(source), Some(data_dir)) = (&self.dir, &self.source, &self.data_dir) else {
            return verified;
        };
        let word = |path: &Path| shell_word(&path.to_string_lossy());
        let me = word(&std::env::current_exe().unwrap_or_default());
        format!(
            "{verified}\n\nIt is all still running. To play:\n  export WALBACK_DATA_DIR={}\n  psql {source}\n  {me} report\n  {me} console\nTo stop and delete it:\n  {me} demo --stop {}",
            word(data_dir),
            word(dir)
        )
    }
}

struct Serve(Child);

impl Drop for Serve {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

struct Story<'a> {
    data_dir: PathBuf,
    tell: &'a dyn Fn(&str),
}

fn failed(what: impl Into<String>) -> Error {
    Error::failed(Code::DemoFailed, what)
}

fn wait_until(what: &str, mut condition: impl FnMut() -> bool) -> Result<()> {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() > Duration::from_secs(60) {
            return Err(failed(format!("the demo waited in vain for {what}")));
        }
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

impl Story<'_> {
    /// This program, deaf to variables that may point at a real database or appliance.
    fn walback(&self, words: &[&str]) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        for (name, _) in std::env::vars_os()
            .filter(|(name, _)| ["WALBACK_", "PG"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)))
        {
            command.env_remove(name);
        }
        command.args(words).env("WALBACK_DATA_DIR", &self.data_dir).stdin(Stdio::null());
        Ok(command)
    }

    fn show(&self, comment: &str, words: &[&str]) -> Result<()> {
        (self.tell)(&format!(
            "\n# {comment}\n$ walback {}",
            words.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" ")
        ));
        let output = self.walback(words)?.output()?;
        (self.tell)(String::from_utf8_lossy(&output.stdout).trim_start());
        if output.status.success() {
            Ok(())
        } else {
            Err(failed(format!("walback {} failed", words[0])).detail(String::from_utf8_lossy(&output.stderr)))
        }
    }

    /// Returns the id of the bad transaction.
    fn damage_and_repair(&self, admin: &Session, more_traffic: impl Fn() -> Result<()>) -> Result<String> {
        more_traffic()?;
        self.show("Save a point, as a nightly job would.", &["point", "create", "before"])?;
        (self.tell)(&format!(
            "\n# Customers are shopping. A migration drops the wrong column, and forgets a WHERE clause:\n{MIGRATION};"
        ));
        admin.run(sql!("begin; {MIGRATION}", MIGRATION))?;
        let xid: String = admin.value("select pg_current_xact_id()::text", &[])?;
        admin.commit()?;
        more_traffic()?;
        self.show("The shop writes on, to the same rows. What happened?", &["report"])?;
        self.show("Preview the undo.", &["undo", "--xid", &xid])?;
        self.show("Rehearse it.", &["plan", "dry-run", "p1"])?;
        self.show("Run it, with the shop still open.", &["plan", "execute", "p1", "--yes"]).map(|()| xid)
    }

    fn roll_forward(&self, copy: &str, bad: &str) -> Result<()> {
        self.show(
            "The other way, for damage too wide to undo: restore the point elsewhere.",
            &["point", "restore", "before", "--target", copy],
        )?;
        let except = format!("xid={bad}");
        self.show(
            "Roll that copy forward, with everything but the migration.",
            &["redo", "--target", copy, "--except", &except, "--execute", "--yes"],
        )
    }
}

pub fn run(keep: bool, tell: &dyn Fn(&str)) -> Result<Report> {
    // Ctrl-C stops the server, and we live on to clean up after it.
    let _interrupts =
        runtime().block_on(async { tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt()) })?;
    let no_server = |why: std::io::Error| failed("the demo cannot start its server").detail(why.to_string());
    let mut cluster = cluster::find_binaries().and_then(|bin| Cluster::create(bin, "", keep)).map_err(no_server)?;
    cluster.start().map_err(no_server)?;
    fs::write(cluster.dir.path().join(MARKER), "")?;
    tell(&format!("# A throwaway PostgreSQL from {} is running on port {}.", cluster.bin.display(), cluster.port));
    let connect = |database: &str| {
        let session = Session::connect(&Settings::resolve_with(&cluster.url(database), &|_| None)?)?;
        session.run("set search_path = public").map(|()| session)
    };
    connect("postgres")?.run("create database shop")?;
    let admin = connect("shop")?;
    let shopper = connect("shop")?;
    let source = cluster.url("shop");
    admin.run(include_str!("../../sql/demo_shop.sql"))?;
    let contacts: String = admin.value(CONTACTS, &[])?;

    let story = Story { data_dir: cluster.dir.path().join("walback"), tell };
    story.show("Protect the shop, before anything goes wrong.", &["init", "--source", &source])?;
    tell(&format!("\n$ walback serve --source {source} --listen 127.0.0.1:0 &"));
    let mut serve = story.walback(&["serve", "--source", &source, "--listen", "127.0.0.1:0"])?;
    serve
        .env("PG_BIN", &cluster.bin)
        .stdout(Stdio::null())
        .stderr(fs::File::create(cluster.dir.path().join("serve.log"))?.into_file());
    let serve = Serve(if keep { serve.process_group(0) } else { &mut serve }.spawn()?);
    wait_until("`serve` to listen", || story.data_dir.join(crate::api::URL_FILE).exists())?;

    let open = AtomicBool::new(true);
    let placed = AtomicI64::new(0);
    let bad = thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            while open.load(Relaxed) {
                shopper.execute(PURCHASE, &[&rand::random_range(1..=2000_i32)])?;
                placed.fetch_add(1, Relaxed);
                thread::sleep(Duration::from_millis(2));
            }
            Ok(())
        });
        let told = story.damage_and_repair(&admin, || {
            let goal = placed.load(Relaxed) + 200;
            wait_until("purchases", || placed.load(Relaxed) >= goal || traffic.is_finished())
        });
        open.store(false, Relaxed);
        let shopped: Result<()> = traffic.join().expect("the traffic does not panic");
        told.and_then(|bad| shopped.map(|()| bad))
    })?;

    connect("postgres")?.run("create database copy")?;
    story.roll_forward(&cluster.url("copy"), &bad)?;

    let purchases = placed.into_inner();
    for database in ["shop", "copy"] {
        let session = connect(database)?;
        let books = session.row(BOOKS, &[])?;
        if session.value::<String>(CONTACTS, &[])? != contacts || (books.get(0), books.get(1)) != (purchases, 0_i64) {
            return Err(
                failed(format!("the {database} is not as if the migration had never run")).hint("please report this")
            );
        }
    }
    let dir = keep.then(|| cluster.dir.path().to_owned());
    if keep {
        std::mem::forget((serve, cluster));
    }
    Ok(Report { purchases, dir, source: keep.then_some(source), data_dir: keep.then_some(story.data_dir) })
}

pub fn stop(dir: &Path) -> Result<()> {
    if !dir.join(MARKER).exists() {
        return Err(Error::usage(
            Code::NotADemo,
            format!("{} was not left by `walback demo --keep` or `walback restore`", dir.display()),
        )
        .hint("name the directory that it printed"));
    }
    let process = |file: &Path| {
        Some(Pid::from_raw(fs::read_to_string(file).ok()?.lines().next()?.parse().ok().filter(|pid| *pid > 1)?))
    };
    // A process id in a file may have been reused, so each is signalled only while it shows signs of being ours.
    let data_dir = DataDir::at(&dir.join("walback"));
    if let Some(serve) = process(&data_dir.path().join("lock"))
        && data_dir.lock().is_err()
    {
        _ = kill(serve, Signal::SIGTERM);
        wait_until("`serve` to stop", || data_dir.lock().is_ok())?;
    }
    let pid_file = dir.join("postgres/postmaster.pid");
    let answers =
        fs::read_dir(dir)?.flatten().any(|entry| std::os::unix::net::UnixStream::connect(entry.path()).is_ok());
    if let Some(postgres) = process(&pid_file)
        && answers
    {
        _ = kill(postgres, Signal::SIGQUIT);
        wait_until("PostgreSQL to stop", || !pid_file.exists())?;
    }
    Ok(fs::remove_dir_all(dir)?)
}
