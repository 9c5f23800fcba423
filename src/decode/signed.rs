//! The messages that `walback.sign` signs.

use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::error::Result;
use crate::model::Xid;

/// Of a note, and of a transaction's author.
pub const PREFIX: &str = "walback";
pub const AUTHOR_PREFIX: &str = "walback.author";

/// What a message says, or `None` if we did not sign it in this very transaction. The prefix is not signed, so
/// each kind must be told by its payload too.
pub fn open<T: DeserializeOwned>(content: &[u8], secret: &[u8; 64], xid: Xid, is_list: bool) -> Result<Option<T>> {
    let Some((signature, payload)) = content.split_at_checked(32) else { return Ok(None) };
    let inner = Sha256::new().chain_update(&secret[32..]).chain_update(xid.0.to_be_bytes()).chain_update(payload);
    let expected = Sha256::new().chain_update(&secret[..32]).chain_update(inner.finalize()).finalize();
    let is_ours = bool::from(expected[..].ct_eq(signature)) && payload.starts_with(b"[") == is_list;
    Ok(if is_ours { Some(serde_json::from_slice(payload)?) } else { None })
}
