//! A protected PostgreSQL in a container, for tests that prove that a migration can be taken back.
//!
//! The server runs in Docker, through testcontainers. walback runs inside the test's own process, so it needs no
//! image. Every call blocks, and may be made from an async test too.
//!
//! ```no_run
//! # fn main() -> Result<(), walback::containers::Error> {
//! let db = walback::containers::Sandbox::start()?;
//! db.execute("create table customer (id int primary key, email text); insert into customer values (1, 'a@b.c')")?;
//! let before = db.fingerprint()?;
//! let start = db.mark()?;
//! // Run any migration tool against `db.url()` here.
//! db.undo(start..db.mark()?)?;
//! assert_eq!(db.fingerprint()?, before);
//! # Ok(()) }
//! ```

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{fmt, ops::Range};

use testcontainers::core::IntoContainerPort;
use testcontainers::{ContainerAsync, GenericImage, ImageExt, runners::AsyncRunner};
use tokio_util::sync::CancellationToken;

use crate::error::{self, Code, Kind};
use crate::model::sql::Sql;
use crate::postgres::{Session, Settings, runtime};
use crate::rehearse::{Appliance, Rows, Schema};

const IMAGE: &str = "postgres:17";
const PORT: u16 = 5432;
const STARTUP: Duration = Duration::from_secs(120);

/// Why a call failed, or an undo was refused.
pub struct Error(error::Error);

impl Error {
    /// The same stable code as the HTTP API gives, such as `irreversible` or `conflicts`.
    pub fn code(&self) -> &str {
        &self.0.problem.code
    }

    /// Whether an undo could not be made exactly, and so changed nothing.
    pub fn is_refusal(&self) -> bool {
        self.0.kind == Kind::Refused
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// As `Display`, since this is what a failing test prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Error {}

/// A moment in one sandbox's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

/// The schema and the rows, without regard to column order or the positions of sequences.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fingerprint(BTreeMap<String, String>);

impl Fingerprint {
    /// The objects and the tables' rows that differ, such as `table column public.customer.email`.
    pub fn differences<'a>(&'a self, other: &'a Self) -> Vec<&'a str> {
        let changed = self.0.iter().filter(|(name, own)| other.0.get(*name) != Some(own)).map(|(name, _)| name);
        changed.chain(other.0.keys().filter(|name| !self.0.contains_key(*name))).map(String::as_str).collect()
    }
}

/// What an undo did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Undone {
    /// How many rows it wrote.
    pub rows: u64,
    /// What it did to the schema, in words.
    pub steps: Vec<String>,
    /// How long it took, with its preview.
    pub elapsed: Duration,
}

struct Container(Option<ContainerAsync<GenericImage>>);

impl Drop for Container {
    fn drop(&mut self) {
        let container = self.0.take();
        _ = aside(|| Ok(container.map(|container| runtime().block_on(container.rm()))));
    }
}

/// A protected, empty database. Dropping it removes the container and the journal.
pub struct Sandbox {
    appliance: Appliance,
    settings: Settings,
    url: String,
    _container: Container,
}

/// Our blocking calls would panic on a thread that runs the test's own async runtime.
fn aside<T: Send>(work: impl FnOnce() -> error::Result<T> + Send) -> Result<T, Error> {
    let done = std::thread::scope(|scope| scope.spawn(work).join());
    done.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(Error)
}

fn no_container(why: impl fmt::Display) -> error::Error {
    error::Error::failed(Code::ContainerFailed, "PostgreSQL cannot be started in a container")
        .detail(why.to_string())
        .hint("check that Docker is running and has the image; WALBACK_POSTGRES_IMAGE names another")
}

impl Sandbox {
    /// Starts the image that `WALBACK_POSTGRES_IMAGE` names, or else `postgres:17`.
    pub fn start() -> Result<Self, Error> {
        Self::start_image(
            std::env::var("WALBACK_POSTGRES_IMAGE").ok().filter(|image| !image.is_empty()).as_deref().unwrap_or(IMAGE),
        )
    }

    /// Starts an image that behaves as the official one does, such as `postgres:14` or `postgis/postgis:17-3.5`.
    pub fn start_image(image: &str) -> Result<Self, Error> {
        aside(|| {
            let (name, tag) = image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((image, "latest"));
            let password = hex::encode(rand::random::<[u8; 16]>());
            let request = GenericImage::new(name, tag)
                .with_exposed_port(PORT.tcp())
                .with_env_var("POSTGRES_PASSWORD", &password)
                .with_cmd(["postgres", "-c", "wal_level=logical", "-c", "fsync=off"]);
            let container = Container(Some(runtime().block_on(request.start()).map_err(no_container)?));
            let running = container.0.as_ref().expect("just started");
            let host = runtime().block_on(running.get_host()).map_err(no_container)?;
            let port = runtime().block_on(running.get_host_port_ipv4(PORT)).map_err(no_container)?;
            let url = format!("postgres://postgres:{password}@{host}:{port}/postgres");
            let settings = Settings::resolve_with(&url, &|_| None)?;
            let started = Instant::now();
            // The image's first server logs that it is ready and is then restarted, but it never listens on TCP.
            while let Err(error) = Session::connect(&settings) {
                if started.elapsed() > STARTUP || !runtime().block_on(running.is_running()).map_err(no_container)? {
                    let log = runtime().block_on(running.stderr_to_vec()).unwrap_or_default();
                    return Err(no_container(format!("{}\n{}", error.summary(), String::from_utf8_lossy(&log))));
                }
                std::thread::sleep(Duration::from_millis(100));
            }
            let (appliance, _) = Appliance::start(&settings, Default::default())?;
            Ok(Self { appliance, settings, url, _container: container })
        })
    }

    /// A superuser's URL, for migration tools and drivers.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Runs statements as one transaction, unless they say otherwise, on a connection of their own.
    pub fn execute(&self, sql: &str) -> Result<(), Error> {
        self.query(sql).map(drop)
    }

    /// The same, and returns their rows as the server's text, with `None` for NULL.
    pub fn query(&self, sql: &str) -> Result<Vec<Vec<Option<String>>>, Error> {
        aside(|| {
            let session = Session::connect(&self.settings)?;
            session.run("reset all")?;
            session.texts(Sql::trusted(sql))
        })
    }

    /// Now: all that has committed lies before it.
    pub fn mark(&self) -> Result<Mark, Error> {
        aside(|| self.appliance.mark(&CancellationToken::new()).map(Mark))
    }

    /// Executes SQL between two marks, and returns them.
    pub fn migrate(&self, sql: &str) -> Result<Range<Mark>, Error> {
        let start = self.mark()?;
        self.execute(sql)?;
        Ok(start..self.mark()?)
    }

    /// Takes back all that committed between two marks, and keeps what came after. It is refused if that cannot be done
    /// exactly, or if nothing was journaled between them.
    pub fn undo(&self, work: Range<Mark>) -> Result<Undone, Error> {
        aside(|| {
            let undone =
                self.appliance.undo(work.start.0..work.end.0, Default::default(), &CancellationToken::new())?;
            let undone = undone.ok_or_else(|| {
                error::Error::refused(Code::NothingSelected, "there is nothing to undo between the two marks")
                    .hint("check that the migration connects to `url()`, and that it has committed")
            })?;
            let evaluation = undone.evaluation;
            let elapsed = undone.preview + undone.execute;
            Ok(Undone { rows: evaluation.rows, steps: evaluation.schema.steps, elapsed })
        })
    }

    /// Reads the whole database. Nothing should be writing meanwhile.
    pub fn fingerprint(&self) -> Result<Fingerprint, Error> {
        aside(|| {
            let session = Session::connect(&self.settings)?;
            let rows = Rows::start(&session)?.digests(&session)?;
            Ok(Fingerprint(Schema::read(&session)?.entries().chain(rows).collect()))
        })
    }
}
