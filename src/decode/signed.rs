//! The messages that `walback.sign` signs.

use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::error::Result;
use crate::model::Xid;

/// Of a note, and of a transaction's author.
pub const PREFIX: &str = "walback";
pub const AUTHOR_PREFIX: &str = "walback.author";

/// As `walback.sign` does.
pub fn sign(payload: &[u8], secret: &[u8; 64], xid: Xid) -> String {
    let inner = Sha256::new().chain_update(&secret[32..]).chain_update(xid.0.to_be_bytes()).chain_update(payload);
    hex::encode(Sha256::new().chain_update(&secret[..32]).chain_update(inner.finalize()).finalize())
}

/// What a message says, or `None` if we did not sign it in this very transaction. The prefix is not signed, so
/// each kind must be told by its payload too.
pub fn open<T: DeserializeOwned>(content: &[u8], secret: &[u8; 64], xid: Xid, is_list: bool) -> Result<Option<T>> {
    let Some((signature, payload)) = content.split_at_checked(64) else { return Ok(None) };
    let is_ours =
        bool::from(sign(payload, secret, xid).as_bytes().ct_eq(signature)) && payload.starts_with(b"[") == is_list;
    // An author's name in a SQL_ASCII database may be any bytes.
    Ok(if is_ours { Some(serde_json::from_str(&String::from_utf8_lossy(payload))?) } else { None })
}
