//! Turns the plugin's messages into journal transactions.

use bytes::Bytes;
use chrono::{DateTime, Utc};
use rustc_hash::FxHashMap;

use crate::decode::{Decoded, pgoutput::Decoder, signed};
use crate::error::{Error, Result};
use crate::journal::Writer;
use crate::model::{Catalog, Note, Oid, Scope, Xid};

/// The prefix of the markers that [`super::Capture::sync`] waits for. They are not journaled.
pub const SYNC_PREFIX: &str = "walback.sync";

pub struct Assembler {
    decoder: Decoder,
    secret: [u8; 64],
    scope: Scope,
    /// Their inserts arrive all the same, since all tables publish inserts.
    excluded: FxHashMap<Oid, bool>,
    /// Of the transaction being received, or else the last one.
    xid: Xid,
    pub commit_time: DateTime<Utc>,
    /// Markers received since the caller last took them.
    pub markers: Vec<Bytes>,
}

impl Assembler {
    pub fn new(secret: [u8; 64], scope: Scope, catalog: &Catalog, recent_xid: Xid) -> Self {
        let excluded = catalog.current().map(|table| (table.oid, table.is_excluded())).collect();
        let (decoder, commit_time, markers) = Default::default();
        Self { decoder, secret, scope, excluded, xid: recent_xid, commit_time, markers }
    }

    /// Returns whether the message ended a transaction.
    pub fn take(&mut self, message: Bytes, writer: &mut Writer) -> Result<bool> {
        let Some(decoded) = self.decoder.decode(message)? else { return Ok(false) };
        if matches!(decoded, Decoded::Begin { .. }) == writer.in_transaction() {
            return Err(Error::failed("bad_stream", "the replication stream is out of order"));
        }
        match decoded {
            Decoded::Begin { xid, lsn, time } => {
                (self.xid, self.commit_time) = (self.xid.widen(xid), time);
                writer.begin(self.xid, lsn, time)?;
            }
            Decoded::Origin(name) => writer.origin(name),
            Decoded::Row(row) => {
                // The rows of CREATE TABLE AS come before their table's definition.
                let known = self.excluded.get(&row.layout.table).copied();
                if !known.unwrap_or_else(|| !self.scope.includes(&row.layout.schema, &row.layout.name)) {
                    writer.row(&row)?;
                }
            }
            Decoded::Truncate(mut tables) => {
                tables.retain(|table| self.excluded.get(table) != Some(&true));
                if !tables.is_empty() {
                    writer.note(Note::Truncate(tables));
                }
            }
            Decoded::Message { prefix, content } if prefix == SYNC_PREFIX => self.markers.push(content),
            Decoded::Message { prefix, content } if prefix == signed::PREFIX => {
                if let Some(note) = signed::open(&content, &self.secret, self.xid)? {
                    if let Note::Schema(change) = &note {
                        self.excluded.extend(change.tables.iter().map(|table| (table.oid, table.is_excluded())));
                    }
                    writer.note(note);
                }
            }
            Decoded::Message { .. } => {}
            Decoded::Commit { end } => return writer.commit(end).map(|()| true),
        }
        Ok(false)
    }
}
