//! Replays a transaction that holds schema changes or truncates, piece by piece.
//!
//! A command that does not fit is set aside, with two exceptions that stop the run: a TRUNCATE, and a change of type
//! that computes new values. Retried after the rows that follow them, these would destroy or convert those too.

use std::collections::BTreeSet;
use std::ops::Range;

use super::bindings::TableBinder;
use super::peer::plan::sections::sections;
use super::plan::fold::TargetCatalog;
use super::plan::{Call, Command, LaterCopy, Ledger, Route};
use super::replay::{Replay, Work};
use super::{mapped, target};
use crate::apply::{roles, run_all};
use crate::error::{Code, Error, Result};
use crate::jobs::SetAsideUnit;
use crate::journal::Entry;
use crate::model::run_as::RunAs;
use crate::model::sql::{Sql, sql};
use crate::model::{ColumnDef, EventId, Note, Oid, Op, Relay, SchemaChange, Transaction, any_within, keywords, words};
use crate::repair::{SetAsideKind, SetAsideReason};

fn stopped(code: Code, txn: &Transaction, title: String, detail: &str, mend: &str) -> Error {
    let group = keywords::shell_word(&format!("xid={} op=ddl,truncate", txn.xid));
    Error::refused(code, title)
        .detail(format!("{detail}; the target stays just before transaction {}", txn.xid))
        .hint(format!("{mend}, or leave the transaction's commands out with --except {group}"))
}

impl Replay<'_> {
    pub fn binder<'b>(&'b mut self, ledger: &'b Ledger, pending: Option<EventId>) -> TableBinder<'b> {
        let naming = self.source.naming(self.options, ledger, pending);
        TableBinder { session: &self.session, naming, deltas: &self.source.deltas, known: &mut self.bindings }
    }

    pub fn transaction_with_commands(&mut self, entry: &Entry, ledger: &mut Ledger) -> Result<()> {
        let txn = &entry.txn;
        let untouched = ledger.clone();
        if self.options.set_aside_unit == SetAsideUnit::Change {
            return self.pieces(entry, ledger);
        }
        self.session.run("savepoint walback_transaction")?;
        self.pieces(entry, ledger)?;
        let pending = ledger.pending().ids();
        if any_within(&pending, &txn.events) {
            let cannot_wait = |(id, note): &(EventId, Note)| {
                !ledger.skipped.has(*id)
                    && (matches!(note, Note::Truncate(_)) || !self.recomputed(*id, note).is_empty())
            };
            if txn.notes.iter().any(cannot_wait) {
                let why = txn.events.clone().find_map(|id| ledger.reason(id)).map_or("", |reason| &reason.reason);
                let title =
                    "a transaction that truncates or converts a table does not fit, and cannot be set aside whole"
                        .into();
                return Err(stopped(Code::CommandRejected, txn, title, why, "mend the target, use --set-aside change"));
            }
            self.session.run("rollback to walback_transaction")?;
            *ledger = Ledger { aside: std::mem::take(&mut ledger.aside), ..untouched };
            ledger.set_aside_whole(txn, None);
            self.diverged = None;
            self.reshape(txn.events.start)?;
            self.pieces(entry, ledger)?;
        }
        self.session.run("release walback_transaction")
    }

    fn pieces(&mut self, entry: &Entry, ledger: &mut Ledger) -> Result<()> {
        let txn = &entry.txn;
        let is_held = self.progress.position.held.contains(&entry.txn.xid);
        // Of a peer's transaction, only the commands in its delivery are passed on.
        let delivered = || sections(txn).last().map_or(0, |(events, _)| events.end);
        let end = if self.pairing.is_some() && txn.is_from_peer() { delivered() } else { txn.events.end };
        let mut from = txn.events.start;
        let mut truncated = Vec::new();
        // The target runs the script of an extension itself, with all that it writes.
        let mut is_in_script = false;
        for (at, (id, note)) in txn.notes.iter().enumerate() {
            let is_held = is_held || *id >= end;
            let rows = if is_in_script { 0..0 } else { from..*id };
            match note {
                Note::Schema(change)
                    if change.in_extension
                        && change.command.as_ref().is_some_and(|command| !command.tag.ends_with(" EXTENSION")) =>
                {
                    self.rows_between(entry, rows, ledger)?;
                    is_in_script = true;
                }
                Note::Schema(change) => {
                    is_in_script &= change.command.as_ref().is_none_or(|command| !command.tag.ends_with(" EXTENSION"));
                    let catalog = self.source.latest.catalog();
                    // The rows of CREATE TABLE AS come before their table's definition.
                    let fills = change
                        .command
                        .as_ref()
                        .is_some_and(|command| ["CREATE TABLE AS", "SELECT INTO"].contains(&&*command.tag))
                        && change
                            .touched()
                            .any(|table| catalog.versions(table).first().is_some_and(|first| first.since == *id));
                    let (before, after) = if fills { (0..0, rows) } else { (rows, 0..0) };
                    self.rows_between(entry, before, ledger)?;
                    if !is_held {
                        self.empty_unlogged(*id, change, ledger)?;
                    }
                    self.reshape(id + 1)?;
                    self.note_tables(change.touched(), *id, ledger);
                    if !is_held && (ledger.took(*id, 0) || ledger.spared.contains_key(id)) {
                        self.command(txn, *id, change, ledger)?;
                        self.note_command(txn, (*id, change), ledger)?;
                    }
                    if !is_held {
                        self.reload_logged(*id, change, ledger)?;
                    }
                    self.rows_between(entry, after, ledger)?;
                }
                Note::Truncate(table) => {
                    self.rows_between(entry, rows, ledger)?;
                    self.note_tables([*table], *id, ledger);
                    truncated.extend((!is_held && ledger.took(*id, 0)).then_some(*table));
                    if !matches!(txn.notes.get(at + 1), Some((next, Note::Truncate(_))) if *next == id + 1) {
                        self.truncate(txn, &std::mem::take(&mut truncated), ledger)?;
                    }
                }
                Note::Undo(_) | Note::Label(_) | Note::Peer(_) | Note::Erased(..) => continue,
            }
            from = id + 1;
        }
        self.rows_between(entry, from..txn.events.end, ledger)
    }

    /// The diverged rows of these tables must be followed through the command, and if it is left out, the tables differ.
    fn note_tables(&mut self, tables: impl IntoIterator<Item = Oid>, at: EventId, ledger: &mut Ledger) {
        let catalog = self.source.shapes.view.catalog();
        for root in tables.into_iter().map(|table| catalog.root(table)) {
            self.diverged.take_if(|_| ledger.followed.keys().any(|table| catalog.root(*table) == root));
            ledger.diverged.extend((!ledger.took(at, root)).then_some(root));
        }
    }

    fn rows_between(&mut self, entry: &Entry, events: Range<EventId>, ledger: &mut Ledger) -> Result<()> {
        let is_rowless =
            |(id, note): &&(EventId, Note)| events.contains(id) && !matches!(note, Note::Peer(Relay::Row(_)));
        let notes = entry.txn.notes.iter().filter(is_rowless).count() as u64;
        if events.end - events.start > notes {
            self.apply(&Work::Live(std::slice::from_ref(entry), events), ledger)?;
        }
        Ok(())
    }

    fn truncate(&mut self, txn: &Transaction, tables: &[Oid], ledger: &Ledger) -> Result<()> {
        let view = self.source.shapes.view.clone();
        let mut found = BTreeSet::new();
        for table in tables
            .iter()
            .filter(|table| view.catalog().now(**table).is_some_and(|def| def.membership.is_some() || def.partitioned))
        {
            let root = view.catalog().root(*table);
            let Some(shape) = self.source.shapes.shape(root) else { continue };
            let mut binder = self.binder(ledger, None);
            let binding = binder.binding(&shape, *table)?;
            let is_whole =
                view.catalog().current().all(|def| def.root != root || def.partitioned || tables.contains(&def.oid));
            let there = match &binding.route {
                Route::Ignored => continue,
                Route::Function(function) if found.insert((root, true)) && is_whole => {
                    let call =
                        Call { binding: binding.index, op: Op::Truncate, old: None, new: None, events: Vec::new() };
                    mapped::call(binder.session, function, &shape, &[call])?;
                    continue;
                }
                Route::Function(_) if is_whole => continue,
                // The target may have other partitions, or none, so only a whole table is taken through its top.
                _ if is_whole
                    && root != *table
                    && binder.naming.then.current().all(|def| {
                        def.root != root || binder.naming.is_own(crate::model::ObjectId::relation(def.oid))
                    }) =>
                {
                    [binder.find(root)?, binder.find(*table)?]
                }
                _ => [binder.find(*table)?, if is_whole { binder.find(root)? } else { None }],
            };
            if there == [None, None] && !matches!(binding.route, Route::SetAside(_)) {
                let title = format!("the TRUNCATE of the partition {} cannot be replayed", view.catalog().name(*table));
                return Err(stopped(Code::CommandRejected, txn, title, "the target has no such partition", "make it"));
            }
            found.extend(there.into_iter().flatten().map(|table| (table, false)));
        }
        let oids: Vec<Oid> =
            found.into_iter().filter(|(_, is_function)| !is_function).map(|(table, _)| table).collect();
        target::truncate(&self.session, &oids).map_err(|error| match error.is_state("0A") {
            true => stopped(
                Code::CommandRejected,
                txn,
                "the target rejects a TRUNCATE".into(),
                &error.problem.detail,
                "mend the target",
            ),
            false => error,
        })
    }

    fn recomputed(&self, at: EventId, note: &Note) -> Vec<Oid> {
        let Note::Schema(change) = note else { return Vec::new() };
        self.source.latest.catalog().recomputed_by(at, change)
    }

    /// Replays one command or sets it aside. The source's tables must be as they are after it.
    pub fn command(
        &mut self,
        txn: &Transaction,
        at: EventId,
        change: &SchemaChange,
        ledger: &mut Ledger,
    ) -> Result<()> {
        let Some(described) = change.command.as_ref().map(|command| command.describe()) else { return Ok(()) };
        let Err(why) = self.try_command(txn, at, change, ledger)? else { return Ok(()) };
        for table in self.source.latest.catalog().recomputed_by(at, change) {
            if self.binder(ledger, Some(at)).find(table)?.is_some() {
                let title = format!("{described} does not fit the target, and the later rows depend on it");
                return Err(stopped(Code::CommandRejected, txn, title, &why, "mend the target"));
            }
        }
        ledger.aside_for(&SetAsideReason::new(SetAsideKind::Schema, &described, why)).insert(at);
        self.note_tables(change.touched(), at, ledger);
        Ok(())
    }

    fn try_command(
        &mut self,
        txn: &Transaction,
        at: EventId,
        change: &SchemaChange,
        ledger: &mut Ledger,
    ) -> Result<Result<(), String>> {
        let naming = self.source.naming(self.options, ledger, Some(at));
        let command = Command::new(naming, at, change, self.dry);
        match naming.then.objects.commands.get(&at).and_then(|reported| reported.opaque.clone()) {
            Some(why) if !command.is_idle() || self.options.scope == Default::default() => {
                return Ok(Err(format!("{why}; run it in the target by hand")));
            }
            _ if command.is_idle() => return Ok(Ok(())),
            _ => {}
        }
        let session = &self.session;
        let search = command.search();
        let found = target::objects(&self.session, &search)?;
        let repeats = &mut |table: &_, expression: &str, settings: &_| {
            target::is_repeatable(
                session,
                table,
                (&Sql::trusted(expression), settings),
                &target::owner(session, table)?,
            )
        };
        let replayed = match command.replay(&self.source.latest, txn, (&found, roles(session)?), repeats)? {
            Ok(replayed) => replayed,
            Err(why) => return Ok(Err(why)),
        };
        self.session.run("savepoint walback_command")?;
        let proved = match run_all(&self.session, &replayed.statements) {
            Err(error) if error.is(Code::SchemaRejected) => Err(error.problem.detail),
            Err(error) => return Err(error),
            Ok(()) => replayed
                .prove(&target::objects(&self.session, &search)?)
                .map_err(|differences| format!("afterwards {}", words::list(differences))),
        };
        match proved {
            Ok(proved) => self.proved += proved,
            Err(why) => {
                return self.session.run("rollback to walback_command; release walback_command").map(|()| Err(why));
            }
        }
        self.session.run("release walback_command")?;
        self.allow_null(at, change, ledger)?;
        // A command that is retried comes after later rows, which have their own values.
        let is_due = at >= self.progress.position.next;
        for (table, columns) in &replayed.valueless {
            self.take_values(txn, at, (*table, columns), ledger, is_due)?;
        }
        Ok(Ok(()))
    }

    /// The excluded columns of a new partition get no values. They may be NULL if they may in the target's parent.
    fn allow_null(&mut self, at: EventId, change: &SchemaChange, ledger: &Ledger) -> Result<()> {
        let view = self.source.latest.clone();
        let catalog = view.catalog();
        for first in change.touched().filter_map(|table| catalog.versions(table).first()) {
            let def = &first.def;
            let needs_value = |column: &&ColumnDef| column.not_null && catalog.excluded.has(def.oid, column.number);
            for column in def.columns.iter().filter(|column| first.since == at && needs_value(column)) {
                let Some(table) = self.binder(ledger, None).find(def.oid)? else { continue };
                let statements = "select format('alter table %s alter %I drop not null', inhrelid::regclass, attname)
                    from pg_inherits join pg_attribute on attrelid = inhparent where inhrelid = $1 and attname = $2 and not attnotnull";
                for row in self.session.query(statements, &[&table, &column.name])? {
                    self.session.run(Sql::trusted(row.get::<_, &str>(0)))?;
                }
            }
        }
        Ok(())
    }

    /// Gives a table the values that a rewrite gave the source's, and that the target has computed differently.
    fn take_values(
        &mut self,
        txn: &Transaction,
        at: EventId,
        (leaf, names): (Oid, &[String]),
        ledger: &mut Ledger,
        is_due: bool,
    ) -> Result<()> {
        let Some(shape) = self.source.shapes.shape(self.source.shapes.root(leaf)) else { return Ok(()) };
        let columns: Vec<usize> = names.iter().filter_map(|name| shape.position(name)).collect();
        let numbers: Vec<i16> = columns.iter().map(|at| shape.columns[*at].number).collect();
        let mut binder = self.binder(ledger, None);
        let binding = binder.bind(&shape, leaf, &numbers)?;
        let own = binder.find(leaf)?;
        let Some(target_table) = binding.target_table() else { return Ok(()) };
        let table = own.unwrap_or(target_table.shape.oid);
        let name: Sql = self.session.value("select $1::oid::regclass::text", &[&table])?;
        let has_rows = sql!("select exists (select from {name})", name);
        if !RunAs::reader(&self.session, table)?.column::<bool>(&self.session, &has_rows, "bool", &[])?[0] {
            return Ok(());
        }
        let needed: Vec<bool> =
            (0..shape.columns.len()).map(|at| columns.contains(&at) || binding.watched[at]).collect();
        let found = if is_due && target_table.blind.is_none() {
            self.redos.await_copy(leaf, txn.xid, &self.cancel)?
        } else {
            None
        };
        let copy = found.as_ref().map(|(copy, view)| {
            LaterCopy::new(view, copy.clone(), view.catalog().versions_from(leaf, at), &shape.columns, &needed)
        });
        let Some(copy) = copy.transpose()?.flatten() else {
            let title = format!(
                "the values that a rewrite gave {} ({}) cannot be computed again",
                shape.name,
                names.join(", ")
            );
            let detail =
                "they depend on the time, on chance or on other rows, and no later copy of the table tells them";
            return Err(stopped(
                Code::ValuesUnknown,
                txn,
                title,
                detail,
                "run again once `walback status` shows a new copy, start from a later point",
            ));
        };
        let work = Work::Values { at, binding: &binding, leaf, copy: &copy, columns: Some(&columns) };
        let mut applied = self.apply(&work, ledger);
        if self.pairing.is_some() && applied.as_ref().err().is_none_or(|error| error.is(Code::ValuesUnknown)) {
            let mut rows = 0;
            copy.rows(&self.redos.scratch, &mut |_| {
                rows += 1;
                Ok(())
            })?;
            let count = sql!("select count(*) from only {name}", name);
            let is_alike = !std::mem::take(&mut self.paired().turn.misses_rows)
                && RunAs::reader(&self.session, table)?.column::<i64>(&self.session, &count, "int8", &[])? == [rows];
            if !is_alike && self.draw_again(txn.events.start..at + 1, (table, &name), names)? {
                applied = self.apply(&work, ledger);
            }
        }
        applied?;
        self.rebind()
    }
}
