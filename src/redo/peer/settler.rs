//! Settles the rows of the protected database that are in doubt, and tells the peers what they have become.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};
use std::panic::AssertUnwindSafe;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use roaring::RoaringTreemap;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio_util::sync::CancellationToken;

use super::corrections::{Correction, Corrections, read_images};
use super::node::{Node, Part};
use super::paired;
use super::plan::cards::Cards;
use super::plan::doubts::{Doubt, Doubts};
use super::plan::keys::{has_plain_key, key_in};
use super::plan::sections::images_of;
use super::plan::trace::Answer;
use super::plan::{Winners, carried};
use super::turns::SHORT_WAITS;
use crate::apply::{Conversions, TableMetadata};
use crate::error::{Code, Error, Kind, Result};
use crate::journal::View;
use crate::model::relay::{Purpose, RowDigest};
use crate::model::{Delivery, EventId, Image, Lsn, Note, Oid, Relay};
use crate::postgres::Session;
use crate::redo::plan::shapes_since;
use crate::redo::replay::Source;
use crate::redo::{RedoService, target};
use crate::repair::TableShape;
use crate::rows::TableShapes;

const TICK: Duration = Duration::from_millis(100);
const JOURNAL_WAIT: Duration = Duration::from_secs(10);
/// A row that could not be written is tried again this often.
const BLOCKED_PAUSE: Duration = Duration::from_secs(5);

struct Settler<'a> {
    redos: &'a RedoService,
    session: Session,
    node: Node,
    doubts: Doubts,
    /// The changes that our own followers have set aside, and their rows.
    aside: (RoaringTreemap, FxHashSet<RowDigest>),
    /// Why the rows that a TRUNCATE took from a table without a key cannot come back.
    unrestored: Option<(String, Instant)>,
    /// For reading only, with the schema change since which it holds.
    metadata: (EventId, BTreeMap<Oid, TableMetadata>),
}

/// Runs for as long as there is a two-way follower.
pub fn run(redos: &RedoService) {
    let is_wanted = || redos.group.size() > 0;
    let settle = || {
        let mut settler = Settler::open(redos)?;
        while is_wanted() {
            let started = Instant::now();
            settler.step()?;
            redos.group.set_problem(None);
            // Each step holds up the followers into this database, and may give every peer something to settle.
            std::thread::sleep((3 * started.elapsed()).clamp(TICK, 10 * TICK));
        }
        Ok(())
    };
    while is_wanted() {
        let Err(error) = std::panic::catch_unwind(AssertUnwindSafe(settle))
            .unwrap_or_else(|_| Err(Error::failed(Code::Internal, "a fault in walback")))
        else {
            break;
        };
        let is_passing = matches!(error.kind, Kind::Contended | Kind::Stale);
        if !is_passing && redos.group.set_problem(Some(error.summary())) != Some(error.summary()) {
            tracing::warn!("collisions cannot be settled for now: {error}");
        }
        std::thread::sleep(if is_passing { TICK } else { 10 * TICK });
    }
    redos.group.set_unsettled(None);
}

fn is_due(blocked: &Option<(String, Instant)>) -> bool {
    blocked.as_ref().is_none_or(|(_, again)| *again <= Instant::now())
}

/// The row's key, from the note that raised the doubt.
fn noted_image(shapes: &TableShapes, doubt: &Doubt) -> Result<Option<Image>> {
    let Some((txn, id)) = &doubt.note else { return Ok(None) };
    let Some(Note::Peer(Relay::Row(row))) = txn.note(*id) else { return Ok(None) };
    Ok(carried(shapes, (*id, txn.xid), row)?.and_then(|(before, after)| before.or(after)))
}

impl<'a> Settler<'a> {
    fn open(redos: &'a RedoService) -> Result<Self> {
        let session = redos.capture.connect_to_write(&CancellationToken::new())?;
        session.learn_to_describe()?;
        let node = Node::introduce(&session, None)?;
        session.run(SHORT_WAITS)?;
        let doubts = Doubts::new(node.id, node.settled, node.held_since);
        Ok(Self {
            redos,
            session,
            node,
            doubts,
            aside: Default::default(),
            unrestored: None,
            metadata: Default::default(),
        })
    }

    fn shapes(&self, view: &View) -> TableShapes {
        let settings = self.redos.capture.applier();
        let converter = Conversions::new(settings, view.catalog().encoding, &CancellationToken::new());
        shapes_since(view, Some(Rc::new(converter)), u64::MAX)
    }

    /// Where the oldest business is that is open, with or without what is blocked.
    fn oldest(&self, with_blocked: bool) -> (Lsn, u64) {
        let rows = self.doubts.rows.values().filter(|doubt| with_blocked || doubt.blocked.is_none());
        let crossings = self.doubts.crossings.iter().filter(|_| with_blocked || self.unrestored.is_none());
        rows.map(|doubt| doubt.since).chain(crossings.map(|own| own.since)).fold(self.doubts.next, Ord::min)
    }

    fn step(&mut self) -> Result<()> {
        let view = self.redos.capture.journal.view();
        self.doubts.scan(&view)?;
        self.redos.group.set_unsettled(Some(self.oldest(false).1));
        let has_work = self.doubts.asked > self.node.answered
            || !self.doubts.crossings.is_empty() && is_due(&self.unrestored)
            || self.doubts.rows.values().any(|doubt| is_due(&doubt.blocked));
        if has_work { self.settle(&view) } else { Ok(()) }
    }

    /// Reads the rows that the notes name. That holds for those of which a later view shows no change.
    fn read_early(&mut self, view: &View) -> Result<FxHashMap<RowDigest, Option<Image>>> {
        let shapes = self.shapes(view);
        let mut by_table = BTreeMap::<Oid, Vec<_>>::new();
        for (row, doubt) in self.doubts.rows.iter().filter(|(_, doubt)| is_due(&doubt.blocked)) {
            by_table.entry(doubt.table).or_default().extend(noted_image(&shapes, doubt)?.map(|image| (*row, image)));
        }
        let mut found = FxHashMap::default();
        self.session.run("begin")?;
        let (described, known) = &mut self.metadata;
        if std::mem::replace(described, view.catalog().objects.last_event()) != *described {
            known.clear();
        }
        for (table, rows) in by_table.into_iter().filter(|(_, rows)| !rows.is_empty()) {
            let Some(shape) = live_shape(&shapes, table) else { continue };
            let metadata = match known.entry(table) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(TableMetadata::read_verified(&self.session, view.catalog(), &shape)?),
            };
            let keys: Vec<_> = rows.iter().map(|(_, image)| image).collect();
            let live = read_images(&self.session, (&shape, metadata), &keys, false)?;
            found.extend(rows.iter().map(|(row, _)| *row).zip(live));
        }
        self.session.commit().map(|()| found)
    }

    /// A row with a change that is set aside is meant to differ until a person decides.
    fn drop_held(&mut self, shapes: &TableShapes) -> Result<()> {
        let records = &self.redos.records;
        let mut ids = RoaringTreemap::new();
        for record in self.redos.group.followers().keys().filter_map(|id| records.get(id)) {
            ids |= records.current(record)?.1.pending().ids();
        }
        let (known, rows) = &mut self.aside;
        if !known.is_subset(&ids) {
            (*known, *rows) = Default::default();
        }
        images_of(&shapes.view, shapes, &(&ids - &*known), |table, _, image| {
            rows.extend(shapes.shape(table).map(|shape| key_in(&shape, image) as RowDigest));
            Ok(())
        })?;
        *known = ids;
        let is_held = |row: &&RowDigest| rows.contains(row) || self.doubts.is_held(**row);
        let held: Vec<_> = self.doubts.rows.keys().filter(is_held).copied().collect();
        held.iter().for_each(|row| _ = self.doubts.rows.remove(row));
        Ok(())
    }

    fn settle(&mut self, earlier: &View) -> Result<()> {
        let mut early = self.read_early(earlier)?;
        let cards = self.redos.cards(self.node.id)?;
        self.session.run("begin")?;
        target::take_turn(&self.session)?;
        self.node = Node::read(&self.session)?;
        let view = self.redos.capture.sync_within(JOURNAL_WAIT, &CancellationToken::new())?;
        if view.catalog().objects.commands.range(earlier.end()..).next().is_some() {
            early.clear();
        }
        let wanted = self.decide(&view, &cards, early)?;
        let mut corrections = Corrections::new(&self.session, view.catalog());
        let staged = corrections.stage(wanted)?;
        let is_told = !staged.notes.is_empty();
        if is_told {
            let mut clock = self.node.clock.clone();
            clock.come_to(self.node.id, view.position());
            let (origin, time, purpose) = (self.node.id, Utc::now().timestamp_micros(), Purpose::Settlement(clock));
            let delivery = Relay::Delivery(Box::new(Delivery { origin, time, purpose, ..Delivery::default() }));
            paired::relay(&self.session, &[staged.notes, vec![delivery]].concat())?;
        }
        if corrections.write()? || is_told {
            let had = Relay::Had { clock: self.node.clock.clone(), asked: self.node.asked };
            paired::relay(&self.session, &[had, Relay::Mark])?;
        }
        self.conclude(&view, &staged.done, staged.blocked);
        self.node.write(&self.session).and_then(|()| self.session.commit())
    }

    /// What each row that is due should be. `early` are some of them as they are.
    fn decide(
        &mut self,
        view: &View,
        cards: &Cards,
        mut early: FxHashMap<RowDigest, Option<Image>>,
    ) -> Result<Vec<Correction>> {
        let (shapes, catalog) = (self.shapes(view), view.catalog());
        let followers = self.redos.group.followers();
        let policies = followers.values().find_map(|options| options.two_way.clone()).unwrap_or_default();
        let winners = Winners::resolve(catalog, &policies).unwrap_or_default();
        let deltas: BTreeSet<_> =
            followers.values().flat_map(|own| Source::deltas(view, own).unwrap_or_default()).collect();
        let deltas =
            |shape: &TableShape| shape.columns.iter().map(|own| deltas.contains(&(shape.oid, own.number))).collect();

        self.doubts.scan(view)?;
        let lost = self.doubts.cross(&shapes, &winners, self.node.restored)?;
        self.drop_held(&shapes)?;
        let due = self.doubts.rows.iter().filter(|(_, doubt)| is_due(&doubt.blocked)).map(|(row, _)| *row).collect();
        let mut ranks = BTreeMap::new();
        let mut wanted = Vec::new();
        for (row, trace) in self.doubts.trace(&shapes, &due, (&self.node.clock, &deltas))? {
            let doubt = &self.doubts.rows[&row];
            let key = noted_image(&shapes, doubt)?.or(trace.key.clone());
            let Some((shape, key)) = live_shape(&shapes, doubt.table).filter(|shape| has_plain_key(shape)).zip(key)
            else {
                self.doubts.rows.remove(&row);
                continue;
            };
            let Some(stored) = trace.stored.clone().or_else(|| early.remove(&row)) else { continue };
            let rank =
                ranks.entry(shape.oid).or_insert_with(|| cards.precedence(self.node.id, &catalog.name(shape.oid)));
            let (answer, is_told) = match trace.answer((&shape, &deltas(&shape)), &doubt.question, &stored, rank) {
                Answer::Taken(answer) => (answer, false),
                Answer::Made(answer) => (answer, true),
            };
            wanted.push(Correction { row: Some(row), shape, key, stored, answer, is_told });
        }
        let restored = |(table, key): (Oid, Image)| {
            let (shape, answer) = (live_shape(&shapes, table)?, Some(key.clone()));
            Some(Correction { row: None, shape, key, stored: None, answer, is_told: false })
        };
        wanted.extend(lost.into_iter().filter_map(restored));
        Ok(wanted)
    }

    /// Strikes off what is done, and notes in the node what is left.
    fn conclude(&mut self, view: &View, done: &[RowDigest], blocked: Vec<(Option<RowDigest>, String)>) {
        let again = Instant::now() + BLOCKED_PAUSE;
        done.iter().for_each(|row| _ = self.doubts.rows.remove(row));
        self.unrestored = None;
        for (row, why) in blocked {
            *row.and_then(|row| self.doubts.rows.get_mut(&row))
                .map_or(&mut self.unrestored, |doubt| &mut doubt.blocked) = Some((why, again));
        }
        if let Some(last) = self.doubts.crossings.last().filter(|_| self.unrestored.is_none()) {
            self.node.restored = Lsn(last.since.0.0 + 1);
            self.doubts.crossings.clear();
        }
        if self.oldest(false).1 == view.end() {
            self.node.answered = self.node.asked;
        }
        let reasons = self.doubts.rows.values().filter_map(|doubt| doubt.blocked.as_ref()).chain(&self.unrestored);
        let reasons: BTreeSet<_> = reasons.map(|(why, _)| why.clone()).collect();
        self.node.blocked = reasons.into_iter().take(10).collect();
        (self.node.settled, self.node.held_since) = (self.oldest(true).0, self.doubts.held_since());
    }
}

fn live_shape(shapes: &TableShapes, table: Oid) -> Option<Arc<TableShape>> {
    shapes.shape(table).filter(|shape| shape.live)
}
