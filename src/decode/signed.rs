//! The messages that `walback.emit` signs.

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::error::Result;
use crate::model::{Note, Xid};

pub const PREFIX: &str = "walback";

/// The note in a message, or `None` if we did not sign it in this very transaction.
pub fn open(content: &[u8], secret: &[u8; 64], xid: Xid) -> Result<Option<Note>> {
    let Some((signature, payload)) = content.split_at_checked(32) else { return Ok(None) };
    let inner = Sha256::new().chain_update(&secret[32..]).chain_update(xid.0.to_be_bytes()).chain_update(payload);
    let expected = Sha256::new().chain_update(&secret[..32]).chain_update(inner.finalize()).finalize();
    Ok(if expected[..].ct_eq(signature).into() { Some(serde_json::from_slice(payload)?) } else { None })
}
