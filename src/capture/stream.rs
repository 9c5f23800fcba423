//! The capture thread: connect, check for a gap, stream, and start over when the connection breaks.
//!
//! | On connecting, the slot | Then |
//! |---|---|
//! | is at or behind the journal | stream from the journal's position; the server skips what we have |
//! | is ahead of the journal | it was made anew, or someone else read it: record a gap and go on from there |
//! | is missing or invalidated | halt until `init` makes a new one |
//! | cannot be decoded, as [`super::feed`] tells | once the publications are there, record a gap and go on from now |
//! | has notes with a new signature ahead | stream up to the transaction that made the schema anew; the rest is a gap |
//! | is on a promoted standby that had all that the journal has | go on as on the old server |
//! | is on another server, or one that is behind the journal | halt |

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::runtime::Builder;
use tokio::time::{Instant, sleep};

use super::assemble::{Assembler, Signing};
use super::checks::{Server, switches};
use super::feed::Feeds;
use super::link::{Capture, SYNC_PREFIX, State};
use super::pump::{End, Pump, REPLACED, Terms};
use super::slot;
use crate::decode::Plugin;
use crate::error::{Code, Error, Kind, Result};
use crate::journal::{Window, Writer, fingerprint};
use crate::model::{Gap, Lsn, Xid};
use crate::postgres::{Replication, Session, runtime};

const LOOK_EVERY: Duration = Duration::from_millis(250);

/// Where the stream may confirm nothing, the slot is moved on at most this often, and for a small share of the time.
const ADVANCE_EVERY: Duration = Duration::from_secs(10);
const ADVANCE_PAUSE_FACTOR: u32 = 20;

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

pub fn run(capture: &Capture, writer: Writer) {
    std::thread::scope(|scope| {
        scope.spawn(|| keep_looking(capture));
        // The lookout must end with it, also in a panic.
        let _stop = capture.stop.clone().drop_guard();
        keep_streaming(capture, writer);
    });
}

fn keep_looking(capture: &Capture) {
    while runtime().block_on(capture.stop.run_until_cancelled(async { sleep(LOOK_EVERY).await })).is_some() {
        // The stream reports a source that cannot be reached.
        if matches!(capture.state(), State::Streaming) {
            _ = capture.look();
        }
    }
}

fn keep_streaming(capture: &Capture, mut writer: Writer) {
    let mut feeds = Feeds::default();
    let mut pause = Duration::ZERO;
    let mut last_logged = String::new();
    while !capture.stop.is_cancelled() {
        let started = Instant::now();
        let interrupted = match attempt(capture, &mut writer, &mut feeds) {
            Ok(End::Stopped) => return,
            Ok(End::Again) => continue,
            Err(interrupted) => interrupted,
        };
        if capture.is_stopped() {
            return;
        } else if started.elapsed() > Duration::from_secs(15) {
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

/// Records that the journal lacks all from `from_lsn` to `to_lsn`, and has the definitions journaled again.
fn skip(
    writer: &mut Writer,
    (session, server): (&Session, &Server),
    (from_lsn, to_lsn): (Lsn, Lsn),
    reason: String,
) -> Result<()> {
    tracing::error!("gap from LSN {from_lsn} to {to_lsn}: {reason}");
    session.run("select walback.adopt_identities()")?;
    session.run("select walback.announce()")?;
    writer.gap(Gap { from_lsn, to_lsn, until: server.now, reason });
    writer.sync().map(drop)
}

/// Where the journal took in the first transaction from this one on, if it has.
fn first_commit_from(capture: &Capture, xid: Xid) -> Result<Option<Lsn>> {
    let window = Window { xids: xid..=Xid(u64::MAX), ..Window::default() };
    Ok(capture.journal.view().entries(window)?.next().transpose()?.map(|entry| entry.txn.lsn))
}

fn attempt(capture: &Capture, writer: &mut Writer, feeds: &mut Feeds) -> Result<End, Interrupted> {
    let identity = capture.journal.identity();
    let started = Instant::now();
    let reached = writer.discard_unsynced()?.position();
    writer.seal_if_due().and_then(|()| writer.require_room())?;
    let session = Session::connect(&capture.settings)?.cancelled_by(&capture.stop).within(Duration::from_secs(60));
    session.run("set synchronous_commit = local")?;
    if matches!(capture.state(), State::Streaming) {
        slot::await_release(&session, &identity.slot)?;
    }
    let server = Server::read(&session)?;
    server.require_owner_of(identity, &capture.dir)?;
    server.require_suitable()?;
    server.require_current_schema()?;
    require_same_history(capture, &session, &server, reached)?;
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
    } else if !server.has_publications() && feeds.obstacle.is_some() {
        return Err(lost("one of walback's publications is gone".into()).into());
    }
    let known_secret = capture.dir.signing_key()?;
    let is_replaced = known_secret.is_some_and(|known| fingerprint(&known) != fingerprint(&secret));
    let replaced_by = if is_replaced { server.secret.map(|own| server.next_xid.widen(own.writer)) } else { None };
    let confirmed = slot.confirmed.unwrap_or_default();
    let session = session.within(Duration::MAX);
    let mut signing = Signing { key: secret, until: None };
    if let Some(reason) = feeds.obstacle.clone() {
        let unsigned = replaced_by.map(|xid| first_commit_from(capture, xid)).transpose()?.flatten();
        let reason = if replaced_by.is_some() { REPLACED.into() } else { reason };
        skip(writer, (&session, &server), (unsigned.unwrap_or(reached), server.position), reason)?;
        *feeds = Feeds::default();
    } else if confirmed > reached {
        let reason = match capture.dir.last_id()? {
            0 => "the slot was made anew or read by someone else, or the journal lost its end",
            _ => {
                "a data directory was lost while its archive was behind, or the slot was made anew or read by someone else"
            }
        };
        skip(writer, (&session, &server), (reached, confirmed), reason.into())?;
    } else if let Some((key, xid)) = known_secret.zip(replaced_by) {
        signing = Signing { key, until: Some(xid) };
        // So that there is a transaction to stop at.
        session.execute("select pg_logical_emit_message(true, $1, ''::text)", &[&SYNC_PREFIX])?;
    }
    if known_secret != Some(signing.key) {
        capture.dir.note_signing_key(&signing.key)?;
    }
    if capture.journal.lacks_definitions.load(Relaxed) {
        tracing::error!("a file of the journal is damaged or missing, which is a gap; all definitions are read anew");
        session.run("select walback.announce()")?;
        capture.journal.lacks_definitions.store(false, Relaxed);
    }
    let position = writer.synced().position();
    capture.look()?;
    let sighting = *capture.lookout.last();
    let must_advance = sighting.counts_as_standby && confirmed < sighting.releasable;
    if must_advance {
        let advance = "select pg_replication_slot_advance($1, $2::text::pg_lsn)";
        session.execute(advance, &[&identity.slot, &sighting.releasable.to_string()])?;
    }
    let terms = Terms {
        sender_timeout: server.sender_timeout,
        is_watched: server.publishes_all,
        secret: server.secret.map(|secret| secret.oid),
        forgotten: capture.journal.view().history().forgotten,
        confirmed: if must_advance { sighting.releasable } else { confirmed },
        advance_due: Instant::now() + ADVANCE_EVERY.max(started.elapsed() * ADVANCE_PAUSE_FACTOR),
    };

    let plugin = slot.plugin.as_deref().and_then(Plugin::named);
    let plugin = plugin.ok_or_else(|| lost(format!("the slot {} has a plugin that walback cannot read", slot.name)))?;
    plugin.require_allowed(&server)?;
    let view = capture.journal.view();
    let feed = feeds.choose(plugin, terms.is_watched, view.catalog(), position);
    let mut settings = capture.settings.clone();
    if capture.is_synchronous {
        super::standby::Standby::of(&server, &identity.slot).require_fit()?;
        settings.application.clone_from(&identity.slot);
    }
    // While commits wait, this thread watches the socket itself, and is not woken by another.
    let own = capture
        .is_synchronous
        .then(|| Builder::new_current_thread().enable_all().build())
        .transpose()
        .map_err(Error::from)?;
    let runtime = own.as_ref().unwrap_or(runtime());
    let mut connection = runtime.block_on(Replication::connect(&settings, &session))?;
    drop(session);
    let start = plugin.start(&mut connection, (identity, &server), position, &feed);
    runtime.block_on(start).map_err(|error| plugin.explain(error))?;
    let reader = plugin.reader(capture, &server, &installation.scope, &feed)?;
    let mut assembler =
        Assembler::new((reader, feed.clone()), signing, installation.scope, view.catalog(), server.next_xid);
    assembler.complaint = feeds.complaint().to_owned();
    drop(view);
    if !matches!(capture.state(), State::Streaming) {
        tracing::info!("streaming from slot {} at LSN {position}", identity.slot);
        capture.set_state(State::Streaming);
    }
    let mut pump = Pump::new((capture, writer, feeds), connection, assembler, terms);
    let error = match runtime.block_on(pump.run()) {
        Ok(End::Stopped) => {
            capture.dir.storage().catch_up();
            _ = capture.look().and_then(|()| runtime.block_on(pump.confirm()));
            return Ok(End::Stopped);
        }
        Ok(End::Again) => return Ok(End::Again),
        Err(error) => error,
    };
    drop(pump);
    if error.sqlstate.is_some() {
        writer.sync()?;
        if feeds.failed(&error, (plugin, &feed), capture.journal.view().catalog(), writer.open_commit()) {
            return Ok(End::Again);
        }
    }
    Err(error.into())
}
