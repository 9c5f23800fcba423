//! Folds the rows of a two-way follower by key: for each, what the target should have had, and what the source has.
//!
//! A change of key is the loss of one row and the arrival of another, since the other side may have written either.

use std::rc::Rc;

use super::collision::Winner;
use super::crossing;
use super::keys::{RowKey, key_in};
use super::sections::Remarks;
use crate::error::Result;
use crate::model::relay::{Role, RowDigest};
use crate::model::{EventId, Image, Oid, Op, Standing, Xid};
use crate::redo::plan::fold::{Context, Mode, RedoFold};
use crate::redo::plan::{Binding, Disposition, Route, Row};
use crate::repair::{SetAsideKind, SetAsideReason};
use crate::rows::Step;

/// A change to the row with one key.
struct Half<'a> {
    id: EventId,
    arrival: Option<EventId>,
    leaf: Oid,
    before: Option<&'a Image>,
    after: Option<&'a Image>,
    disposition: Disposition,
    /// The lots of single cells, where those may differ.
    cells: &'a [(usize, Disposition)],
}

impl RedoFold {
    /// Returns the lot under which the step is to be folded as by any redo, if it is.
    pub fn paired_step(
        &mut self,
        cx: &mut Context,
        step: &Step,
        (is_peer, remarks): (bool, &Remarks),
        base: Disposition,
    ) -> Result<Option<Disposition>> {
        let peer_writes = cx.peer_writes.as_deref().expect("it is two-way");
        let binding = cx.target_catalog.binding(&step.shape, step.leaf)?;
        let disposition = self.disposition(step.id, None, base);
        let is_carried = peer_writes.alteration_after(step.shape.oid, step.id).is_some();
        let blanked =
            is_carried.then(|| [&step.before, &step.after].map(|image| crossing::with_blanks(&step.shape, image)));
        let images = blanked.as_ref().map_or([&step.before, &step.after], <[_; 2]>::each_ref).map(Option::as_ref);
        let is_noted = |image: &&Image| remarks.is_noted(key_in(&step.shape, image) as RowDigest);
        if matches!(binding.route, Route::Ignored)
            || base == Disposition::Apply && images.iter().flatten().any(is_noted)
        {
            return Ok(None);
        } else if peer_writes.visits.is_truncated_after(step.leaf, step.id) {
            let keeps_later = *peer_writes.winners.of(step.shape.oid) == Winner::Target;
            if !keeps_later && step.after.is_some() && disposition == Disposition::Apply {
                let why = "the other side's TRUNCATE has since removed its row here too; export it, write it again, and discard it";
                step.ids().for_each(|id| {
                    self.set_aside(&SetAsideReason::new(SetAsideKind::Collision, &step.shape.name, why)).insert(id)
                });
            }
            return Ok(None);
        } else if disposition == Disposition::Apply
            && let Some(reason) = crossing::obstacle(cx, &binding, step.id, images)?
        {
            step.ids().for_each(|id| self.set_aside(&reason).insert(id));
            return Ok(None);
        } else if !binding.is_compared() {
            return Ok((!is_peer || disposition != Disposition::Done).then_some(base));
        }
        let whole = self.disposition(step.id, None, base);
        let width = step.shape.columns.len();
        let disposition = |at: usize| (at, self.disposition(step.id, Some(step.shape.columns[at].number), base));
        let mut cells: Vec<_> = match step.op() {
            Op::Insert if whole == Disposition::Done && self.special.contains(step.id) => {
                (0..width).map(disposition).collect()
            }
            _ => step.changed().map(disposition).collect(),
        };
        let is_active =
            whole == Disposition::Apply || cells.iter().any(|(_, disposition)| *disposition == Disposition::Apply);
        let moves = step.op() == Op::Update && step.changed().any(|at| step.shape.key.contains(&at));
        let mut whole = whole;
        if whole == Disposition::Apply
            && moves
            && binding.target_table().is_some_and(|target_table| !target_table.shape.untouched_columns.is_empty())
        {
            let why = "it changes a key, and the row has columns in the target that could not go along";
            step.ids().for_each(|id| {
                self.set_aside(&SetAsideReason::new(SetAsideKind::Unknowable, &step.shape.name, why)).insert(id)
            });
            whole = Disposition::Aside;
            cells = Vec::new();
        } else if is_active {
            self.leave_lacking(&binding, step, whole, &mut cells);
        }
        let [before, after] = images;
        let half = |before, after| Half {
            id: step.id,
            arrival: step.arrival,
            leaf: step.leaf,
            before,
            after,
            disposition: whole,
            cells: &cells,
        };
        let halves = if moves { vec![half(before, None), half(None, after)] } else { vec![half(before, after)] };
        self.halves(cx, &binding, halves, remarks).map(|()| None)
    }

    /// Folds a change that is in a note.
    pub fn standing(
        &mut self,
        cx: &mut Context,
        (id, xid): (EventId, Xid),
        (row, remarks): (&Standing, &Remarks),
        base: Disposition,
    ) -> Result<()> {
        let peer_writes = cx.peer_writes.as_deref().expect("it is two-way");
        let disposition = self.disposition(id, None, base);
        let is_resent = id < self.ledger.resent_before(row.leaf);
        let is_moot = row.role == Role::Defaulted
            || row.role == Role::Owed
                && (!row.is_owed() || is_resent || peer_writes.visits.is_truncated_after(row.leaf, id));
        let Some(shape) = cx.shapes.shape(row.table).filter(|_| !is_moot && disposition != Disposition::Done) else {
            return Ok(());
        };
        let binding = cx.target_catalog.binding(&shape, row.leaf)?;
        let because = |kind, why| Some(SetAsideReason::new(kind, &shape.name, why));
        let (before, after) = crossing::carried(cx.shapes, (id, xid), row)?.unwrap_or_default();
        let is_carried = peer_writes.alteration_after(shape.oid, id).is_some();
        let images =
            [before, after].map(|image| if is_carried { crossing::with_blanks(&shape, &image) } else { image });
        let [before, after] = images.each_ref().map(Option::as_ref);
        let obstacle = match &binding.route {
            Route::Ignored => return Ok(()),
            _ if disposition != Disposition::Apply => None,
            Route::SetAside(reason) => Some(reason.clone()),
            _ if before.or(after).is_none() || !binding.is_compared() => {
                because(SetAsideKind::Unknowable, "it collided here, and its table has been altered since")
            }
            _ if !row.contested.is_empty() => {
                because(SetAsideKind::Collision, "it was being settled when walback was upgraded")
            }
            _ => crossing::obstacle(cx, &binding, id, [before, after])?,
        };
        let half = Half { id, arrival: None, leaf: row.leaf, before, after, disposition, cells: &[] };
        match (obstacle, before.or(after).filter(|_| binding.is_compared())) {
            (None, Some(image)) if row.role == Role::Settled => {
                self.half(&binding, key_in(&shape, image), &half, remarks)
            }
            (None, Some(_)) => self.halves(cx, &binding, vec![half], remarks),
            (Some(reason), _) if row.role != Role::Settled => {
                self.set_aside(&reason).insert(id);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn halves(&mut self, cx: &mut Context, binding: &Rc<Binding>, halves: Vec<Half>, remarks: &Remarks) -> Result<()> {
        let peer_writes = cx.peer_writes.as_deref_mut().expect("it is two-way");
        let shape = &binding.source;
        let mut due = Vec::new();
        let mut obstacle = None;
        let is_aside = |id| self.aside.has(id) && !self.ledger.discarded.has(id);
        for half in halves {
            let key = key_in(shape, half.before.or(half.after).expect("a change has an image"));
            let is_sent = |column: &usize| {
                binding
                    .target_table()
                    .iter()
                    .flat_map(|target_table| &target_table.feeds)
                    .any(|feed| feed.sources().any(|at| at == *column))
            };
            let is_unseen = |(at, _): &(usize, Disposition)| {
                peer_writes.visits.unfed(shape.oid).contains(&shape.columns[*at].number) && is_sent(at)
            };
            let is_unseen = half.cells.iter().any(is_unseen);
            let since = half.id.max(self.ledger.resent_before(half.leaf).saturating_sub(1));
            if peer_writes.visits.is_visited_after(key, since)? {
                let why = "the other side has come to its row since, and does not know the column that it changes";
                obstacle = obstacle.or((is_unseen && half.disposition == Disposition::Apply).then_some((
                    SetAsideKind::Unknowable,
                    why,
                    half.id,
                    half.arrival,
                )));
                continue;
            } else if half.disposition == Disposition::Aside {
                peer_writes.wait(key, half.id, &is_aside)?;
            } else if half.disposition == Disposition::Apply
                && self.mode == Mode::Live
                && peer_writes.is_waiting(key, half.id, &is_aside)?
            {
                obstacle =
                    Some((SetAsideKind::Dependent, "an earlier change to its row is set aside", half.id, half.arrival));
            }
            due.push((key, half));
        }
        if let Some((kind, why, id, arrival)) = obstacle {
            [id].into_iter()
                .chain(arrival)
                .for_each(|id| self.set_aside(&SetAsideReason::new(kind, &shape.name, why)).insert(id));
            return Ok(());
        }
        due.into_iter().try_for_each(|(key, half)| self.half(binding, key, &half, remarks))
    }

    fn half(&mut self, binding: &Rc<Binding>, key: RowKey, half: &Half, remarks: &Remarks) -> Result<()> {
        let disposition = |at: usize| {
            half.cells
                .iter()
                .find(|(column, _)| *column == at)
                .map_or(half.disposition, |(_, disposition)| *disposition)
        };
        let is_active = half.disposition == Disposition::Apply
            || half.cells.iter().any(|(_, disposition)| *disposition == Disposition::Apply);
        let known = self.store.ends(key)?.map(|(id, _)| id);
        let mut row = match (known, half.before, half.after) {
            (Some(id), ..) => self.store.load(id)?,
            _ if !is_active => return Ok(()),
            (_, Some(before), _) => Row::existing(before),
            (_, _, after) => Row::inserted(after.expect("a change has an image"), half.disposition),
        };
        let is_applied = half.disposition == Disposition::Apply;
        let width = row.image.len();
        match (half.before, half.after) {
            (Some(before), Some(after)) => {
                for at in (0..width).filter(|at| before[*at] != after[*at]) {
                    let disposition =
                        if disposition(at) == Disposition::Apply { Disposition::Apply } else { Disposition::Done };
                    // The target has the other part of the sum of two inserts.
                    if row.had || !binding.deltas[at] || disposition == Disposition::Apply {
                        row.write(at, (&before[at], &after[at]), disposition, binding.deltas[at]);
                    }
                }
            }
            (Some(_), None) => {
                row.had &= is_applied;
                row.wanted = false;
            }
            (None, Some(after)) if is_applied => {
                let old = row.want();
                (0..width).for_each(|at| row.write(at, (&old[at], &after[at]), Disposition::Apply, false));
                row.wanted = true;
            }
            (None, after) => {
                row = Row { link: row.link, ..Row::existing(after.expect("a change has an image")) };
                (0..width).filter(|at| disposition(*at) == Disposition::Apply).for_each(|at| row.supply(at));
            }
        }
        let id = known.unwrap_or_else(|| self.store.allocate());
        if is_active {
            let is_changed = |at: &usize| half.before.map(|old| &old[*at]) != half.after.map(|new| &new[*at]);
            row.times.resize(width + 1, 0);
            for at in (0..width).filter(is_changed) {
                row.times[at] = remarks.time(key as RowDigest, binding.source.columns[at].number);
            }
            row.times[width] = remarks.time(key as RowDigest, 0);
            [half.id].into_iter().chain(half.arrival).try_for_each(|event| self.store.link(&mut row.link, event))?;
            self.rows.entry(binding.index).or_default().insert(id);
            self.bindings.entry(binding.index).or_insert_with(|| binding.clone());
        }
        self.store.save(id, &Row { binding: binding.index, leaf: half.leaf, ..row })?;
        known.is_none().then(|| self.store.push(key, id)).transpose().map(drop)
    }
}
