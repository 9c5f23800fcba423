//! Lists, retries and discards the changes that did not fit a target.
//!
//! A retry folds them with all that the target has got since, so each row comes out as if they had been applied in
//! their turn: a cell that a later change has written keeps that later value.

use std::sync::Arc;

use roaring::RoaringTreemap;
use tokio_util::sync::CancellationToken;

use super::RedoService;
use super::documents::{AsideChange, AsideChoice, AsideOutcome};
use super::followers::Followers;
use super::plan::Ledger;
use super::records::Record;
use super::replay::{Replay, Work};
use crate::error::{Code, Error, Result};
use crate::jobs::{Page, SetAside, bad_cursor};
use crate::journal::{Entry, Event, View};
use crate::model::{EventId, Image, Note, Op, Outcome, Relay, any_within, keywords, name, words};

/// A page ends early once its values are this large.
const PAGE_BYTES: usize = 8 << 20;

pub struct SetAsideChanges {
    pub redos: Arc<RedoService>,
    pub followers: Arc<Followers>,
}

fn describe(view: &View, place: &str, ledger: &Ledger, entry: &Entry, (id, event): (EventId, Event)) -> AsideChange {
    let txn = &entry.txn;
    let reason = ledger.reason(id).expect("it is set aside").clone();
    let (table, key_columns, columns, before, after, statement) = Default::default();
    let mut change = AsideChange {
        id: id.to_string(),
        target: place.to_owned(),
        xid: txn.xid,
        lsn: txn.lsn,
        time: txn.time,
        reason,
        op: Op::Ddl,
        table,
        key_columns,
        columns,
        before,
        after,
        statement,
    };
    match (event, txn.notes.iter().find(|(noted, _)| *noted == id)) {
        (Event::Row(row), _) => {
            let named = |image: &Image| {
                row.layout
                    .columns
                    .iter()
                    .zip(image)
                    .map(|(c, value)| (c.name.clone(), view.catalog().encoding.text(value).into()))
                    .collect()
            };
            change.before = row.before.as_ref().map(named);
            change.after = row.after.as_ref().map(named);
            change.op = Op::of(&row.before, &row.after);
            change.table = Some(name::qualified(&row.layout.schema, &row.layout.name));
            let own = view.catalog().versions_for_row(row.layout.table, id, txn.xid).first();
            change.key_columns = own.map(|own| own.def.key_names()).unwrap_or_default();
            let root = view.catalog().versions_for_row(view.catalog().root(row.layout.table), id, txn.xid).first();
            let is_cell = |number| ledger.aside.iter().any(|(_, changes)| changes.has_cell(id, number));
            let cells = root.iter().flat_map(|version| &version.def.columns).filter(|column| is_cell(column.number));
            change.columns = cells
                .take_while(|_| ledger.aside.iter().all(|(_, changes)| !changes.has(id)))
                .map(|column| column.name.clone())
                .collect();
        }
        (_, Some((_, Note::Peer(Relay::Row(row))))) => {
            let top = view.catalog().versions_from(row.table, id).first();
            let names = || top.iter().flat_map(|top| &top.def.columns).filter(|c| !c.generated).map(|c| c.name.clone());
            let named = |image: Image| {
                names().zip(image.iter().map(|value| view.catalog().encoding.text(value).into())).collect()
            };
            change.key_columns = top.map(|top| top.def.key_names()).unwrap_or_default();
            let (before, after) = row.change(view.catalog().encoding);
            change.op = Op::of(&before, &after);
            change.table = Some(view.catalog().name(row.table));
            change.before = before.map(named);
            change.after = after.map(named);
        }
        (_, Some((_, Note::Truncate(table)))) => {
            (change.op, change.table) = (Op::Truncate, Some(view.catalog().name(*table)))
        }
        (_, Some((_, Note::Schema(note)))) => {
            change.statement = note.command.as_ref().and_then(|command| command.statement.clone())
        }
        _ => {}
    }
    change
}

fn chosen(view: &View, ledger: &Ledger, choice: &AsideChoice) -> Result<RoaringTreemap> {
    let mut ids = ledger.pending().ids();
    let unknown = |what: String| {
        Error::usage(Code::UnknownChange, format!("{what} is not set aside")).hint("see `walback set-aside list`")
    };
    if !choice.id.is_empty() {
        let read = |typed: &str| {
            typed
                .trim()
                .parse()
                .ok()
                .filter(|id| ids.contains(*id))
                .ok_or_else(|| unknown(format!("the change {typed:?}")))
        };
        ids = name::lists(&choice.id, read)?.into_iter().collect();
    }
    let mut within = RoaringTreemap::new();
    for xid in name::lists(&choice.xid, str::parse)? {
        let entry = view.find(view.widen(xid))?.filter(|entry| any_within(&ids, &entry.txn.events));
        within.insert_range(entry.ok_or_else(|| unknown(format!("transaction {xid}")))?.txn.events.clone());
    }
    Ok(if choice.xid.is_empty() { ids } else { ids & within })
}

impl SetAsideChanges {
    /// The targets that have changes set aside, or the one that is named.
    fn targets_with_changes(&self, typed: Option<&str>) -> Result<Vec<(Record, Ledger)>> {
        let mut records = self.redos.records.all()?;
        if let Some(typed) = typed {
            let place = match self.followers.target_of(typed) {
                _ if records.iter().any(|record| record.place == typed) => typed.to_owned(),
                Some(target) => self.redos.targets.place(&target)?,
                None => self.redos.targets.place(typed)?,
            };
            records.retain(|record| record.place == place);
            if records.is_empty() {
                return Err(Error::usage(Code::UnknownTarget, format!("no redo has written to {place}"))
                    .hint("leave --target out to see all"));
            }
        }
        let mut found =
            records.into_iter().map(|record| self.redos.records.current(record)).collect::<Result<Vec<_>>>()?;
        found.retain(|(_, ledger)| typed.is_some() || !ledger.aside.is_empty());
        Ok(found)
    }

    /// In the source's order, target by target. A cursor is a target's id and an event.
    pub fn list(&self, target: Option<&str>, cursor: Option<&str>, limit: usize) -> Result<Page<AsideChange>> {
        let read = |text: &str| {
            text.split_once('-').and_then(|(id, event)| Some((id.to_owned(), event.parse::<EventId>().ok()?)))
        };
        let start = cursor.map(|text| read(text).ok_or_else(bad_cursor)).transpose()?.unwrap_or_default();
        let mut targets = self.targets_with_changes(target)?;
        targets.sort_by(|(a, _), (b, _)| a.progress.id.cmp(&b.progress.id));
        let view = self.redos.capture.journal.view();
        let mut page = Page { items: Vec::new(), next_cursor: None };
        let mut bytes = 0;
        for (record, ledger) in targets.iter().filter(|(record, _)| record.progress.id >= start.0) {
            let mut ids = ledger.pending().ids();
            ids.remove_range(..view.horizon().event.max(if record.progress.id == start.0 { start.1 } else { 0 }));
            for entry in view.holders(&ids)? {
                let entry = entry?;
                for event in entry.events().filter(|event| event.as_ref().map_or(true, |(id, _)| ids.contains(*id))) {
                    let event = event?;
                    if page.items.len() >= limit || bytes >= PAGE_BYTES {
                        return Ok(Page { next_cursor: Some(format!("{}-{}", record.progress.id, event.0)), ..page });
                    }
                    let change = describe(&view, &record.place, ledger, &entry, event);
                    bytes += change
                        .before
                        .iter()
                        .chain(&change.after)
                        .flat_map(|row| row.values())
                        .filter_map(|value| value.as_str())
                        .map(str::len)
                        .sum::<usize>();
                    page.items.push(change);
                }
            }
        }
        Ok(page)
    }

    /// Retries the chosen changes or, with `discard`, gives them up. A follower of the target waits meanwhile.
    pub fn settle(&self, choice: &AsideChoice, discard: bool, cancel: &CancellationToken) -> Result<AsideOutcome> {
        if discard && !choice.all && choice.id.is_empty() && choice.xid.is_empty() {
            return Err(Error::usage(Code::NoSelection, "a discard needs to be told which changes")
                .hint("name them with --id or --xid, or say --all"));
        }
        let mut targets = self.targets_with_changes(choice.target.as_deref())?;
        if targets.len() > 1 {
            return Err(Error::usage(Code::AmbiguousTarget, "several targets have changes set aside")
                .detail(words::list(targets.iter().map(|(record, _)| &record.place)))
                .hint("name one with --target"));
        }
        let Some((mut record, _)) = targets.pop() else {
            chosen(&self.redos.capture.journal.view(), &Ledger::default(), choice)?;
            return Ok(AsideOutcome {
                outcome: Outcome::Complete,
                target: String::new(),
                settled: 0,
                set_aside: SetAside::default(),
            });
        };
        let follower = self.followers.of_target(&record.progress.id).and_then(|name| self.followers.target_of(&name));
        let given = choice.target.clone().filter(|typed| keywords::holds_password(typed));
        record.options.target = given
            .or(follower)
            .unwrap_or_else(|| self.redos.targets.with_password(&record.progress.id, &record.options.target));
        // What the other side has decided on the same rows must count as earlier.
        if record.options.two_way.is_some() && !discard {
            self.followers.await_caught_up(&record.progress.id, cancel)?;
        }
        self.followers.without_follower(&record.progress.id, || {
            let view = self.redos.capture.journal.view();
            let mut replay = Replay::open(&self.redos, &record.options, &view, false, cancel)?;
            let ids = chosen(&view, &replay.ledger, choice)?;
            let before = replay.ledger.pending().ids().len();
            if discard {
                replay.begin()?;
                let given_up = replay.ledger.withdraw(&ids);
                replay.ledger.discarded.extend(&given_up);
            } else {
                replay.begin_prepared(&ids)?;
                replay.retry(&view, &ids)?;
            }
            replay.commit()?;
            if replay.pairing.is_none() {
                replay.advance_sequences()?;
            }
            let set_aside = SetAside::of(&replay.ledger);
            let outcome = if discard || set_aside.changes == 0 { Outcome::Complete } else { Outcome::Partial };
            Ok(AsideOutcome {
                outcome,
                target: record.place.clone(),
                settled: before.saturating_sub(set_aside.changes),
                set_aside,
            })
        })
    }
}

impl Replay<'_> {
    /// Schema changes go first, as the rows are applied in the shape that their tables have by now.
    fn retry(&mut self, view: &View, ids: &RoaringTreemap) -> Result<()> {
        if ids.min().is_some_and(|first| first < view.horizon().event) {
            let hint =
                "retry the later ones with --id or --xid, and give the rest up with `walback set-aside discard --all`";
            return Err(view.horizon().refusal("the journal no longer has some of these changes").hint(hint));
        }
        let mut rows = ids.clone();
        for entry in view.holders(ids)? {
            let txn = entry?.txn;
            for (id, note) in txn.notes.iter().filter(|(id, note)| !matches!(note, Note::Peer(_)) && rows.remove(*id)) {
                let Note::Schema(change) = note else { continue };
                let mut ledger = self.ledger.clone();
                ledger.withdraw(&[*id].into_iter().collect());
                self.command(&txn, *id, change, &mut ledger)?;
                self.ledger = ledger;
                self.end_retry(&[*id].into_iter().collect())?;
                self.commit()?;
                self.begin_prepared(ids)?;
                self.rebind()?;
            }
        }
        let mut ledger = self.ledger.clone();
        let retried = ledger.withdraw(&rows);
        self.apply(&Work::Retry(&retried), &mut ledger)?;
        self.ledger = ledger;
        self.end_retry(&rows)
    }
}
