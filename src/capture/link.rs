//! The rest of the program's handle on capture: its state, and a way to wait until the journal is current.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio_util::sync::CancellationToken;

use super::assemble::SYNC_PREFIX;
use super::stream;
use crate::error::{Error, Kind, Result};
use crate::journal::{DataDir, Journal, View, Writer};
use crate::model::time;
use crate::postgres::{Session, Settings};

/// How long a sync waits for a broken stream to come back.
const RECONNECT_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub enum State {
    Starting,
    Streaming,
    /// The slot is keeping what we miss.
    Reconnecting(Error),
    /// Changes are being lost, or will be, until an operator acts.
    Halted(Error),
}

struct Shared {
    state: State,
    /// Whether each awaited marker has arrived.
    markers: HashMap<Bytes, bool>,
}

pub struct Capture {
    pub settings: Settings,
    pub journal: Arc<Journal>,
    pub dir: DataDir,
    pub(super) stop: CancellationToken,
    /// Cuts short the pause before the next connection attempt.
    pub(super) hurry: tokio::sync::Notify,
    shared: Mutex<Shared>,
    changed: Condvar,
    control: Mutex<Option<Session>>,
}

impl Capture {
    pub fn start(
        settings: Settings,
        dir: DataDir,
        journal: Arc<Journal>,
        writer: Writer,
    ) -> (Arc<Self>, JoinHandle<()>) {
        let shared = Mutex::new(Shared { state: State::Starting, markers: HashMap::new() });
        let (stop, hurry, changed, control) = Default::default();
        let capture = Arc::new(Self { settings, journal, dir, stop, hurry, shared, changed, control });
        let own = capture.clone();
        (capture, std::thread::spawn(move || stream::run(&own, writer)))
    }

    /// Starts the threads that keep protection and the table copies up to date. The rate is in bytes a second.
    pub fn look_after(self: &Arc<Self>, copy_rate: u64) {
        let (keeper, copier) = (self.clone(), self.clone());
        std::thread::spawn(move || super::keeper::run(&keeper));
        std::thread::spawn(move || super::copier::run(&copier, copy_rate));
    }

    /// Which tables the operator wants protected and copied.
    pub fn scope(&self) -> Result<crate::model::Scope> {
        self.ask(super::copier::scope)
    }

    /// Whether attribution is on, and the tables that it has not reached.
    pub fn attribution(&self) -> Result<(bool, Vec<crate::model::TableDef>)> {
        self.ask(|session| {
            let is_on = session.value("select coalesce((walback.settings() ->> 'attribution')::bool, false)", &[])?;
            Ok((is_on, if is_on { super::locking::unfit_for_attribution(session)? } else { Vec::new() }))
        })
    }

    pub fn stop(&self) {
        self.stop.cancel();
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.is_cancelled()
    }

    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().expect("capture panicked")
    }

    pub fn state(&self) -> State {
        self.shared().state.clone()
    }

    pub(super) fn set_state(&self, state: State) {
        self.shared().state = state;
        self.changed.notify_all();
    }

    pub(super) fn is_awaited(&self, marker: &Bytes) -> bool {
        self.shared().markers.contains_key(marker)
    }

    pub(super) fn markers_synced(&self, markers: impl Iterator<Item = Bytes>) {
        let mut shared = self.shared();
        markers.for_each(|marker| _ = shared.markers.entry(marker).and_modify(|arrived| *arrived = true));
        self.changed.notify_all();
    }

    /// Runs a short piece of work on a shared connection to the source, reconnecting once if that has died.
    pub fn ask<T>(&self, work: impl Fn(&Session) -> Result<T>) -> Result<T> {
        let mut control = self.control.lock().expect("a caller panicked");
        if let Some(session) = control.take() {
            match work(&session) {
                Err(error) if error.kind == Kind::Unavailable => {}
                done => {
                    *control = Some(session);
                    return done;
                }
            }
        }
        let session = Session::connect(&self.settings)?.within(Duration::from_secs(15));
        // A marker must be flushed to be decoded, but need not wait for a standby.
        session.run("set synchronous_commit = local")?;
        let done = work(&session)?;
        *control = Some(session);
        Ok(done)
    }

    /// A view that holds everything that committed before this call. It waits for as long as capture is running.
    ///
    /// It commits a marker and waits for that: comparing WAL positions would miss asynchronous commits.
    pub fn sync(&self, cancel: &CancellationToken) -> Result<View> {
        self.sync_within(Duration::MAX, cancel)
    }

    pub fn sync_within(&self, limit: Duration, cancel: &CancellationToken) -> Result<View> {
        let text = hex::encode(rand::random::<[u8; 16]>());
        let marker = Bytes::from(text.clone());
        self.shared().markers.insert(marker.clone(), false);
        self.hurry.notify_one();
        let emit = |session: &Session| {
            session.execute("select pg_logical_emit_message(true, $1, $2::text)", &[&SYNC_PREFIX, &text])
        };
        let started = Instant::now();
        // Sent again now and then: a marker that falls into a gap never arrives.
        let waited = loop {
            match self
                .ask(emit)
                .and_then(|_| self.await_marker(&marker, limit.saturating_sub(started.elapsed()), cancel))
            {
                Ok(false) => {}
                done => break done.map(drop),
            }
        };
        self.shared().markers.remove(&marker);
        let view = self.journal.view();
        match waited {
            Ok(()) => Ok(view),
            Err(error) if matches!(error.kind, Kind::Cancelled | Kind::Contended) => Err(error),
            Err(error) => {
                let last = view.last_commit_time().map_or("none".into(), time::format);
                let extent = format!("the journal goes up to LSN {} (last commit: {last})", view.position());
                Err(Error::new(Kind::Unavailable, &error.problem.code, "the journal cannot be brought up to date")
                    .detail(format!("{}; {extent}", error.summary()))
                    .hint(error.problem.hint))
            }
        }
    }

    fn await_marker(&self, marker: &Bytes, limit: Duration, cancel: &CancellationToken) -> Result<bool> {
        let started = Instant::now();
        let mut last_streaming = started;
        let mut shared = self.shared();
        while !shared.markers[marker] {
            match &shared.state {
                _ if cancel.is_cancelled() => return Err(Error::cancelled()),
                _ if started.elapsed() > limit => {
                    return Err(Error::new(Kind::Contended, "capture_lags", "capture is too far behind the source"));
                }
                State::Streaming if started.elapsed() > RECONNECT_GRACE => return Ok(false),
                State::Streaming | State::Starting => last_streaming = Instant::now(),
                State::Halted(why) if last_streaming.elapsed() > RECONNECT_GRACE / 5 => return Err(why.clone()),
                State::Reconnecting(why) if last_streaming.elapsed() > RECONNECT_GRACE => return Err(why.clone()),
                State::Halted(_) | State::Reconnecting(_) => {}
            }
            shared = self.changed.wait_timeout(shared, Duration::from_millis(50)).expect("capture panicked").0;
        }
        Ok(true)
    }
}
