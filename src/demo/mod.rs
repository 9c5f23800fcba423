//! `walback demo`: the whole story on a throwaway server, told with the real commands.

mod cluster;
mod shop;
mod story;
mod throwaway;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use fs_err as fs;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Serialize;

use crate::error::{Code, Error, Result};
use crate::journal::DataDir;
use crate::model::keywords::shell_word;
use crate::postgres::{major_version, runtime, server_account};
use shop::Shop;
use story::{failed, wait_until};
use throwaway::MARKER;
pub use throwaway::Throwaway;

#[derive(Serialize)]
pub struct Report {
    purchases: i64,
    #[serde(skip)]
    databases: &'static str,
    /// The rest is set with `--keep`.
    dir: Option<PathBuf>,
    source: Option<String>,
    data_dir: Option<PathBuf>,
}

impl Report {
    pub fn text(&self) -> String {
        let verified = format!(
            "\nVerified, in {}: every email and phone number is as it was, and all {} purchases and their totals are kept.",
            self.databases, self.purchases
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

/// Ctrl-C stops the server, and we live on to clean up after it.
fn outlive_interrupts() -> Result<impl Sized> {
    Ok(runtime().block_on(async { tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt()) })?)
}

/// The story of a database that is protected.
pub fn run(keep: bool, tell: &dyn Fn(&str)) -> Result<Report> {
    let _interrupts = outlive_interrupts()?;
    let shop = Shop::open("", keep, tell)?;
    let (story, source) = (&shop.story, shop.cluster.url("shop"));
    story.show("Protect the shop, before anything goes wrong.", &["init", "--source", &source])?;
    tell(&format!("\n$ walback serve --source {source} --listen 127.0.0.1:0 &"));
    let mut serve = story.walback(&["serve", "--source", &source, "--listen", "127.0.0.1:0"])?;
    serve.stdout(Stdio::null()).stderr(fs::File::create(shop.cluster.dir.path().join("serve.log"))?.into_file());
    let serve = Serve(if keep { serve.process_group(0) } else { &mut serve }.spawn()?);
    wait_until("`serve` to listen", || story.data_dir.join(crate::api::URL_FILE).exists())?;

    let bad = shop.during_traffic(|more_traffic| {
        more_traffic()?;
        story.show("Save a point, as a nightly job would.", &["point", "create", "before"])?;
        let xid = shop.migrate()?;
        more_traffic()?;
        story.show("The shop writes on, to the same rows. What happened?", &["report"])?;
        story.show("Preview the undo.", &["undo", "--xid", &xid])?;
        story.show("Rehearse it.", &["plan", "dry-run", "p1"])?;
        story.show("Run it, with the shop still open.", &["plan", "execute", "p1", "--yes"]).map(|()| xid)
    })?;

    shop.connect("postgres")?.run("create database copy")?;
    let copy = shop.cluster.url("copy");
    story.show(
        "The other way, for damage too wide to undo: restore the point elsewhere.",
        &["point", "restore", "before", "--target", &copy],
    )?;
    story.show(
        "Roll that copy forward, with everything but the migration.",
        &["redo", "--target", &copy, "--except", &format!("xid={bad}"), "--execute", "--yes"],
    )?;

    let purchases = shop.verify("shop").and_then(|_| shop.verify("copy"))?;
    let (dir, data_dir) = (keep.then(|| shop.cluster.dir.path().to_owned()), keep.then(|| story.data_dir.clone()));
    if keep {
        std::mem::forget((serve, shop.cluster));
    }
    Ok(Report { purchases, databases: "the shop and in the copy", dir, source: keep.then_some(source), data_dir })
}

/// The story of one that has only a backup and its WAL.
pub fn rescue(tell: &dyn Fn(&str)) -> Result<Report> {
    let _interrupts = outlive_interrupts()?;
    let settings = "wal_level = replica\narchive_mode = on\narchive_command = 'cp %p ../wal/%f'";
    let shop = Shop::open(settings, false, tell)?;
    let (story, cluster) = (&shop.story, &shop.cluster);
    let [backup, wal] = ["backup", "wal"].map(|name| cluster.dir.path().join(name).display().to_string());
    fs::create_dir(&wal)?;
    server_account()?.map(|owner| std::os::unix::fs::chown(&wal, Some(owner.uid.as_raw()), None)).transpose()?;
    let source = cluster.url("shop");
    tell(&format!(
        "\n# Nothing protects the shop but its WAL archive and a nightly backup.\n$ pg_basebackup -d {source} -D {backup}"
    ));
    let taken = cluster
        .as_owner("pg_basebackup")
        .env_clear()
        .args(["-d", &source, "-D", &backup, "-N", "-c", "fast"])
        .output()?;
    if !taken.status.success() {
        return Err(failed("pg_basebackup failed").detail(String::from_utf8_lossy(&taken.stderr)));
    }

    let rescue = ["rescue", "--source", &source, "--backup", &backup, "--wal", &wal];
    shop.during_traffic(|more_traffic| {
        more_traffic()?;
        let xid = shop.migrate()?;
        more_traffic()?;
        story.show(
            "The shop writes on, to the same rows. What happened?",
            &[&rescue[..], &["--list", "-n", "3"]].concat(),
        )?;
        let comment = "Take it back, with the shop still open. It says what a backup cannot show of the later writes.";
        story.show(comment, &[&rescue[..], &["--xid", &xid, "--execute", "--yes"]].concat())
    })?;
    Ok(Report { purchases: shop.verify("shop")?, databases: "the shop", dir: None, source: None, data_dir: None })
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
