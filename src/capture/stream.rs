//! The capture thread: connect, check for a gap, stream, and start over when the connection breaks.
//!
//! | On connecting, the slot | Then |
//! |---|---|
//! | is at or behind the journal | stream from the journal's position; the server skips what we have |
//! | is ahead of the journal | it was made anew, or someone else read it: record a gap and go on from there |
//! | is missing or invalidated | halt until `init` makes a new one |
//! | cannot be decoded, as a publication was missing | once that is back, record a gap and go on from now |
//! | is on a promoted standby that had all that the journal has | go on as on the old server |
//! | is on another server, or one that is behind the journal | halt |

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use chrono::Utc;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until};

use super::assemble::Assembler;
use super::checks::{Server, switches};
use super::link::{Capture, State};
use super::plugin::Plugin;
use crate::error::{Code, Error, Kind, Result};
use crate::journal::{Synced, Writer};
use crate::model::{Gap, Lsn};
use crate::postgres::{Replication, Session, StreamMessage, runtime};

/// How long a commit may wait for others to share its fsync.
const GROUP_DELAY: Duration = Duration::from_millis(25);
/// Meanwhile the stream is read only this often, unless a read brings so many bytes. Waking for each message takes
/// processor time from a source on the same machine.
const READ_EVERY: Duration = Duration::from_millis(3);
const TRICKLE: usize = 8 << 10;
/// How long a commit may wait while draining a backlog, where larger groups compress better and nobody is waiting.
const BACKLOG_DELAY: Duration = Duration::from_millis(250);
/// Often enough for the shortest `wal_sender_timeout` in practical use.
const HEARTBEAT: Duration = Duration::from_millis(500);
/// In heartbeats: how often to ask for a keepalive.
const PING_EVERY: u32 = 4;

/// How many heartbeats of silence mean a dead connection. A server that is busy decoding answers no ping, but sends a
/// keepalive at half of its own timeout.
fn silence_limit(server: &Server) -> u32 {
    let milliseconds = match server.sender_timeout {
        0 => 120_000,
        timeout => timeout.saturating_mul(2).max(15_000),
    };
    milliseconds / HEARTBEAT.as_millis() as u32
}

/// Refuses a server whose history is not the journal's. After a failover its position may have passed ours all the same.
fn require_same_history(capture: &Capture, session: &Session, server: &Server, position: Lsn) -> Result<()> {
    let known = capture.dir.timeline()?.unwrap_or(capture.journal.identity().timeline);
    let end = match server.timeline == known {
        true => Some(server.position),
        false if server.timeline < known => None,
        false => {
            let history = runtime().block_on(async {
                Replication::connect(&capture.settings, session).await?.timeline_history(server.timeline).await
            })?;
            switches(&history).into_iter().find(|(from, _)| *from == known).map(|(_, lsn)| lsn)
        }
    };
    if end.is_none_or(|end| end < position) {
        let end = end
            .map_or("is on another timeline".into(), |end| format!("has the journal's history only up to LSN {end}"));
        return Err(Error::failed(Code::Gap, "the source has gone back in time")
            .detail(format!("it {end}, and the journal goes up to {position}"))
            .hint("a restored server, or a standby that was behind, has a history of its own: run `walback init` with a new --data-dir; `walback export` reads from the old one what it lacks"));
    }
    if server.timeline == known { Ok(()) } else { capture.dir.note_timeline(server.timeline) }
}

enum Interrupted {
    Reconnect(Error),
    Halt(Error),
}

impl From<Error> for Interrupted {
    fn from(error: Error) -> Self {
        // 55006: the server has not yet noticed that our previous connection is gone.
        if error.kind == Kind::Unavailable || error.is_state("55006") {
            Self::Reconnect(error)
        } else {
            Self::Halt(error)
        }
    }
}

pub fn run(capture: &Capture, mut writer: Writer) {
    let mut undecodable = false;
    let mut pause = Duration::ZERO;
    let mut last_logged = String::new();
    while !capture.stop.is_cancelled() {
        let started = Instant::now();
        let Err(interrupted) = attempt(capture, &mut writer, &mut undecodable) else { return };
        if started.elapsed() > Duration::from_secs(15) {
            (pause, last_logged) = Default::default();
        }
        let (Interrupted::Reconnect(error) | Interrupted::Halt(error)) = &interrupted;
        if error.summary() != last_logged {
            tracing::warn!("capture is interrupted: {error}");
            last_logged = error.summary();
        }
        capture.set_state(match interrupted {
            Interrupted::Reconnect(error) => State::Reconnecting(error),
            Interrupted::Halt(error) => State::Halted(error),
        });
        pause = (pause * 2).clamp(Duration::from_millis(50), Duration::from_secs(2));
        runtime().block_on(async {
            tokio::select! {
                () = sleep(pause) => {}
                () = capture.hurry.notified() => {}
                () = capture.stop.cancelled() => {}
            }
        });
    }
}

/// Returns `Ok` only when asked to stop.
fn attempt(capture: &Capture, writer: &mut Writer, undecodable: &mut bool) -> Result<(), Interrupted> {
    let identity = capture.journal.identity();
    let mut synced = writer.discard_unsynced()?;
    writer.seal_if_due().and_then(|()| writer.require_room())?;
    let session = Session::connect(&capture.settings)?.within(Duration::from_secs(60));
    let server = Server::read(&session)?;
    server.require_owner_of(identity, &capture.dir)?;
    server.require_suitable()?;
    server.require_current_schema()?;
    require_same_history(capture, &session, &server, synced.position())?;
    let reached = synced.position();
    let lost = |what: String| {
        Error::failed(Code::Gap, what)
            .detail(format!("changes since LSN {reached} are not being journaled"))
            .hint("run `walback init` again; work from before the gap can then no longer be undone")
    };
    let installation =
        server.installation(&session)?.ok_or_else(|| lost("walback is not installed in the source".into()))?;
    let slot = server.slot(&identity.slot).ok_or_else(|| lost(format!("the slot {} is gone", identity.slot)))?;
    let secret = super::link::secret(&session)?.ok_or_else(|| lost("the signing key is gone".into()))?;
    if slot.lost {
        return Err(lost(format!("the server has invalidated the slot {}", identity.slot)).into());
    }
    if !server.has_publications() && *undecodable {
        return Err(lost("one of walback's publications is gone".into()).into());
    }
    let resume = match slot.confirmed.filter(|confirmed| *confirmed > synced.position()) {
        _ if *undecodable => Some((server.position, "one of walback's publications was missing")),
        confirmed => {
            confirmed.map(|lsn| (lsn, "the slot was made anew or read by someone else, or the journal lost its end"))
        }
    };
    if let Some((to_lsn, reason)) = resume {
        tracing::error!("gap from LSN {} to {to_lsn}: {reason}", synced.position());
        session.run("set synchronous_commit = local; select walback.announce()")?;
        writer.gap(Gap { from_lsn: synced.position(), to_lsn, until: server.now, reason: reason.into() });
        synced = writer.sync()?;
        *undecodable = false;
    }

    if capture.journal.lacks_definitions.load(Relaxed) {
        tracing::error!("a file of the journal is damaged or missing, which is a gap; all definitions are read anew");
        session.run("set synchronous_commit = local; select walback.announce()")?;
        capture.journal.lacks_definitions.store(false, Relaxed);
    }
    let mut connection = runtime().block_on(Replication::connect(&capture.settings, &session))?;
    let plugin = slot.plugin.as_deref().and_then(Plugin::named);
    let plugin = plugin.ok_or_else(|| lost(format!("the slot {} has a plugin that walback cannot read", slot.name)))?;
    plugin.require_allowed(&server)?;
    let reader = plugin.reader(capture, &session, &installation.scope)?;
    drop(session);
    let assembler =
        Assembler::new(reader, secret, installation.scope, capture.journal.view().catalog(), server.next_xid);
    let streamed = runtime().block_on(async {
        plugin
            .start(&mut connection, &identity.slot, synced.position())
            .await
            .map_err(|error| plugin.explain(error))?;
        capture.set_state(State::Streaming);
        tracing::info!("streaming from slot {} at LSN {}", identity.slot, synced.position());
        Pump { capture, connection, assembler, writer, sent: Lsn(0), due: None }.run(silence_limit(&server)).await
    });
    if let Err(error) = &streamed
        && error.is_state("42704")
    {
        writer.sync()?;
        *undecodable = true;
    }
    Ok(streamed?)
}

struct Pump<'a> {
    capture: &'a Capture,
    connection: Replication,
    assembler: Assembler<'a>,
    writer: &'a mut Writer,
    /// The latest keepalive's position that arrived between transactions.
    sent: Lsn,
    /// When the commits that wait in memory must be synced.
    due: Option<Instant>,
}

impl Pump<'_> {
    async fn run(mut self, silence_limit: u32) -> Result<()> {
        let mut heartbeat = interval(HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut beats = 0_u32;
        let mut silent = 0;
        loop {
            tokio::select! {
                biased;
                _ = heartbeat.tick() => {
                    beats = beats.wrapping_add(1);
                    silent += 1;
                    if silent > silence_limit {
                        return Err(Error::new(Kind::Unavailable, Code::SourceUnreachable, "the source has gone silent"));
                    }
                    // Following keepalives lets a quiet database release the WAL of its busy neighbours.
                    if beats.is_multiple_of(PING_EVERY) {
                        self.writer.reach(self.sent);
                    }
                    self.flush(beats.is_multiple_of(PING_EVERY)).await?;
                    self.writer.seal_if_due()?;
                }
                () = self.capture.stop.cancelled() => return self.flush(false).await,
                () = sleep_until(self.due.unwrap_or_else(Instant::now)), if self.due.is_some() => self.flush(false).await?,
                message = self.connection.next() => {
                    silent = 0;
                    let mut message = Some(message?);
                    let mut bytes = 0;
                    while let Some(next) = message {
                        bytes += if let StreamMessage::Data(data) = &next { data.len() } else { 0 };
                        self.handle(next).await?;
                        message = self.connection.buffered()?;
                    }
                    if bytes < TRICKLE && self.due.is_some() && !self.is_behind() {
                        sleep(READ_EVERY).await;
                    }
                }
            }
        }
    }

    fn is_behind(&self) -> bool {
        (Utc::now() - self.assembler.commit_time).num_seconds() >= 1
    }

    async fn handle(&mut self, message: StreamMessage) -> Result<()> {
        match message {
            StreamMessage::Data(data) => {
                if !self.assembler.take(data, self.writer)? {
                    return Ok(());
                }
                self.assembler.markers.retain(|marker| self.capture.is_awaited(marker));
                if !self.assembler.markers.is_empty() {
                    return self.flush(false).await;
                }
                if self.due.is_none() {
                    self.due = Some(Instant::now() + if self.is_behind() { BACKLOG_DELAY } else { GROUP_DELAY });
                }
            }
            StreamMessage::Notice(text) => self.assembler.notice(&text),
            StreamMessage::Keepalive { sent, reply } => {
                if !self.writer.in_transaction() {
                    self.sent = sent;
                }
                // A server that is shutting down waits until we confirm all that it has sent.
                if reply {
                    self.writer.reach(self.sent);
                    self.flush(false).await?;
                }
            }
        }
        Ok(())
    }

    async fn flush(&mut self, ping: bool) -> Result<()> {
        let synced = self.writer.sync()?;
        self.due = None;
        if !self.writer.in_transaction() && !self.assembler.markers.is_empty() {
            self.capture.markers_synced(self.assembler.markers.drain(..));
        }
        self.acknowledge(synced, ping).await
    }

    async fn acknowledge(&mut self, upto: Synced, ping: bool) -> Result<()> {
        self.connection.acknowledge(upto.position(), ping).await
    }
}
