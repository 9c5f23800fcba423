//! Turns the plugin's messages into journal transactions.

use std::{collections::BTreeSet, sync::Arc};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use rustc_hash::FxHashMap;

use super::columns::Columns;
use super::link::SYNC_PREFIX;
use super::plugin::Reader;
use crate::catalog::normalize;
use crate::decode::{Decoded, signed};
use crate::error::{Code, Error, Result};
use crate::journal::Writer;
use crate::model::relay::PEER_ORIGIN;
use crate::model::statement::schema_changes_in;
use crate::model::{Catalog, Note, ObjectKind, Oid, Relay, SchemaChange, Scope, TableDef, Xid};

pub struct Assembler<'a> {
    reader: Reader<'a>,
    secret: [u8; 64],
    scope: Scope,
    /// The inserts of those that are excluded arrive all the same, since all tables publish inserts.
    defs: FxHashMap<Oid, Arc<TableDef>>,
    columns: Columns,
    /// The definitions so far, under event ids of its own.
    catalog: Catalog,
    /// Of the transaction being received, or else the last one.
    xid: Xid,
    pub commit_time: DateTime<Utc>,
    /// Markers received since the caller last took them.
    pub markers: Vec<Bytes>,
    /// The first notes of a command that is not over.
    opening: Option<Box<SchemaChange>>,
}

impl<'a> Assembler<'a> {
    pub fn new(reader: Reader<'a>, secret: [u8; 64], scope: Scope, catalog: &Catalog, recent_xid: Xid) -> Self {
        let defs = catalog.current().map(|table| (table.oid, table.clone())).collect();
        let catalog = catalog.clone();
        let (columns, commit_time, markers, opening) = Default::default();
        Self { reader, secret, scope, defs, columns, catalog, xid: recent_xid, commit_time, markers, opening }
    }

    pub fn notice(&mut self, text: &str) {
        if let Reader::Wal2json(naming) = &mut self.reader {
            naming.decoder.notice(text);
        }
    }

    /// Returns whether the message ended a transaction.
    pub fn take(&mut self, message: Bytes, writer: &mut Writer) -> Result<bool> {
        match &mut self.reader {
            Reader::Pgoutput(decoder) => {
                return decoder.decode(message)?.map_or(Ok(false), |decoded| self.accept(decoded, writer));
            }
            Reader::Wal2json(naming) => naming.take(message)?,
        }
        let mut ended = false;
        while let Reader::Wal2json(naming) = &mut self.reader
            && let Some(decoded) = naming.next()?
        {
            ended |= self.accept(decoded, writer)?;
        }
        Ok(ended)
    }

    fn accept(&mut self, decoded: Decoded, writer: &mut Writer) -> Result<bool> {
        if matches!(decoded, Decoded::Begin { .. }) == writer.in_transaction() {
            return Err(Error::failed(Code::BadStream, "the replication stream is out of order"));
        }
        if !matches!(decoded, Decoded::Message { .. }) {
            self.close_opening(writer);
        }
        match decoded {
            Decoded::Begin { xid, lsn, time } => {
                self.xid = self.xid.widen(xid);
                self.commit_time = time;
                writer.begin(self.xid, lsn, time)?;
            }
            Decoded::Origin(name) => {
                writer.origin(name);
                writer.commits_after_the_last();
            }
            Decoded::Row(row) => {
                // The rows of CREATE TABLE AS come before their table's definition.
                let def = self.defs.get(&row.layout.table);
                if def
                    .map_or_else(|| self.scope.includes(&row.layout.schema, &row.layout.name), |def| !def.is_withheld())
                {
                    def.inspect(|def| self.columns.take(&row, def));
                    writer.row(&row)?;
                }
            }
            Decoded::Truncate(tables) => {
                // An excluded table that went with a protected one is noted, so that an undo can say that it stays empty.
                if tables.iter().any(|table| self.defs.get(table).is_none_or(|def| !def.is_excluded())) {
                    tables.into_iter().for_each(|table| writer.note(Note::Truncate(table)));
                }
            }
            Decoded::Message { prefix, content } if prefix == SYNC_PREFIX => self.markers.push(content),
            Decoded::Message { prefix, content } if prefix == signed::PREFIX => {
                match signed::open(&content, &self.secret, self.xid, false)? {
                    Some(Note::Schema(change)) => self.schema_change(change, writer)?,
                    Some(note) => {
                        matches!(note, Note::Peer(Relay::Mark)).then(|| writer.origin(PEER_ORIGIN.into()));
                        writer.note(note);
                    }
                    None => {}
                }
            }
            Decoded::Message { prefix, content } if prefix == signed::AUTHOR_PREFIX => {
                signed::open(&content, &self.secret, self.xid, true)?
                    .into_iter()
                    .for_each(|author| writer.author(author));
            }
            Decoded::Message { .. } => {}
            Decoded::Commit { end } => {
                writer.changed(self.columns.finish());
                return writer.commit(end).map(|()| true);
            }
        }
        Ok(false)
    }

    fn close_opening(&mut self, writer: &mut Writer) {
        if let Some(opening) = self.opening.take() {
            self.journal(opening, writer);
        }
    }

    /// A table that a rename or a DETACH takes out of an exclusion stays out until the operator says otherwise.
    fn keep_secrets(&self, change: &mut SchemaChange) {
        for table in
            change.tables.iter_mut().filter(|new| !new.partitioned && new.membership.is_none() && !new.is_excluded())
        {
            let was_out = |old: &&Arc<TableDef>| {
                old.is_withheld() && (old.schema == table.schema || self.scope.schemas.is_empty())
            };
            if self.defs.get(&table.oid).filter(was_out).is_some() {
                Arc::make_mut(table).obstacle = Some(TableDef::WAS_EXCLUDED.into());
            }
        }
        if let Some(command) = &mut change.command {
            command.statement = command.statement.take().and_then(|query| schema_changes_in(query, false));
        }
        change.retyping = change.retyping.take().and_then(|query| schema_changes_in(query, true));
    }

    /// One command may fire three triggers. It becomes one note, so that it is selected whole or not at all.
    fn schema_change(&mut self, mut change: Box<SchemaChange>, writer: &mut Writer) -> Result<()> {
        self.keep_secrets(&mut change);
        let tag = |change: &SchemaChange| change.command.as_ref().map(|command| command.tag.clone());
        if let Some(opening) = self.opening.take_if(|opening| tag(opening) == tag(&change)) {
            change.absorb(*opening);
        }
        self.close_opening(writer);
        if change.opening {
            self.opening = Some(change);
            return Ok(());
        }
        normalize(&mut change, &self.catalog);
        if let Reader::Wal2json(naming) = &mut self.reader {
            naming.learn(self.xid, &change)?;
        }
        while let Reader::Wal2json(naming) = &mut self.reader
            && let Some(row) = naming.released()?
        {
            self.accept(row, writer)?;
        }
        self.journal(change, writer);
        Ok(())
    }

    fn journal(&mut self, mut change: Box<SchemaChange>, writer: &mut Writer) {
        if change.opening {
            normalize(&mut change, &self.catalog);
        } else if change.dropped.is_empty() {
            // A DROP names only the index, the trigger or the like.
            let parts = change.gone.iter().filter_map(|gone| self.catalog.objects.now(*gone));
            let parts = parts.filter(|part| part.kind > ObjectKind::ViewColumn && part.id != part.unit);
            let tables: BTreeSet<Oid> = parts.filter_map(|part| part.unit.as_relation()).collect();
            change.affected = tables.into_iter().filter(|table| self.defs.contains_key(table)).collect();
        }
        self.defs.extend(change.tables.iter().map(|table| (table.oid, table.clone())));
        let id = self.catalog.objects.last_event() + 1;
        self.catalog.record(id, (self.xid, Default::default(), self.commit_time), &change);
        writer.note(Note::Schema(change));
    }
}
