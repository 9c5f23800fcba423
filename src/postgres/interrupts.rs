//! Turns Ctrl-C and its kin into cancellation, for the commands that must clean up.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::session::runtime;
use crate::error::Result;

/// The first signal cancels the first token, and the next the second.
pub fn interrupts() -> Result<[CancellationToken; 2]> {
    let _runtime = runtime().enter();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let tokens: [CancellationToken; 2] = Default::default();
    let own = tokens.clone();
    runtime().spawn(async move {
        for (token, is_first) in own.into_iter().zip([true, false]) {
            // A closing terminal may hang up more than once.
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {}, _ = hangup.recv(), if is_first => {} }
            token.cancel();
        }
    });
    Ok(tokens)
}
