//! Bounds the time for which a run holds its locks.
//!
//! A `statement_timeout` bounds only one statement, and a closed socket goes unnoticed while the server computes.
//! So at the limit the backend is ended from another connection, which gives its locks back at once.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::error::{Code, Error, Result};
use crate::postgres::{Session, Settings};

pub struct LockWatch {
    started: Instant,
    limit: Duration,
    /// The thread says whether it ended the backend.
    timer: Option<(Sender<()>, JoinHandle<bool>)>,
}

impl LockWatch {
    pub fn start(settings: &Settings, watched: &Session, limit: Option<Duration>) -> Result<Self> {
        let Some(limit) = limit else { return Ok(Self { started: Instant::now(), limit: Duration::MAX, timer: None }) };
        let watcher = Session::connect(settings)?;
        let process = watched.value::<i32>("select pg_backend_pid()", &[])?;
        let (stop, stopped) = channel();
        let thread = std::thread::spawn(move || {
            stopped.recv_timeout(limit) == Err(RecvTimeoutError::Timeout)
                && watcher.execute("select pg_terminate_backend($1)", &[&process]).is_ok()
        });
        Ok(Self { started: Instant::now(), limit, timer: Some((stop, thread)) })
    }

    /// How long the locks were held. After this the backend is safe, so a commit can follow.
    pub fn stop(self) -> Result<Duration> {
        let fired = self.timer.is_some_and(|(stop, thread)| {
            drop(stop);
            thread.join().unwrap_or(false)
        });
        if !fired {
            return Ok(self.started.elapsed());
        }
        Err(Error::refused(
            Code::LockTimeExceeded,
            "the undo would have held its locks for too long, and was rolled back",
        )
        .detail(format!("--max-lock-time allows {}", humantime::format_duration(self.limit)))
        .hint("raise the limit or, unless a type changes, work in short transactions with --batch-rows"))
    }
}
