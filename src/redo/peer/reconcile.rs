//! Compares a two-way follower's rows with the target's, and decides what each is to become.
//!
//! Whatever is decided, the sides converge: where the row ends up other than the source has it, or the target had
//! changes of its own, a note gives the other follower both versions, and it sends the difference.

use roaring::RoaringBitmap;
use rustc_hash::FxHashSet;

use super::paired::{self, Live, Texts};
use super::plan::{Clash, RowKey, Sides, Winner, writes as peer_writes};
use crate::error::{Code, Error, Result};
use crate::model::relay::image;
use crate::model::{EventId, Image, Relay, Standing};
use crate::redo::plan::fold::RedoFold;
use crate::redo::plan::{Binding, TargetTable};
use crate::redo::replay::Replay;
use crate::repair::{SetAsideKind, SetAsideReason, unknown};
use crate::spill::RowId;

const CHUNK: usize = 2000;

#[derive(Default)]
pub struct Reconciled {
    pub notes: Vec<Relay>,
    pub for_a_person: Vec<(SetAsideReason, RowId)>,
}

/// One row on its way through.
struct Case {
    id: RowId,
    key: RowKey,
    sides: Sides,
    live: Live,
    result: Option<Image>,
    /// The other side's contests, by the source's columns; and ours, by position in the target or for the whole row.
    answering: Vec<(i16, i64)>,
    raising: Vec<Option<usize>>,
}

/// An image in all of the target's stored columns. Those that have no feed are as in `live`.
fn widened(target_table: &TargetTable, image: &Image, live: &Live) -> Result<Texts> {
    let value = |(at, column): (usize, &crate::model::ColumnDef)| match target_table.shape.position(&column.name) {
        Some(fed) => Ok(unknown::exact(&image[fed], target_table.shape.encoding)?.map(String::from)),
        None => Ok(live.as_ref().and_then(|(_, texts)| texts[at].clone())),
    };
    paired::stored(&target_table.shape).enumerate().map(value).collect()
}

impl Replay<'_> {
    /// `end` is one past the batch. Without it the changes are retried, and a person has decided for the source.
    pub fn reconcile(
        &self,
        fold: &mut RedoFold,
        binding: &Binding,
        (rows, end): (&RoaringBitmap, Option<EventId>),
        done: &mut Reconciled,
    ) -> Result<()> {
        let target_table = binding.target_table().expect("it has rows");
        let pairing = self.pairing.as_ref().expect("it is two-way");
        let winner = if end.is_some() { pairing.peer_writes.winners.of(binding.source.oid) } else { &Winner::Source };
        let deltas: Vec<bool> =
            target_table.shape.column_plans.iter().map(|column_plan| column_plan.is_delta).collect();
        let unfed = paired::stored(&target_table.shape)
            .filter(|column| target_table.shape.untouched_columns.contains(&column.name));
        done.notes
            .push(Relay::Table { table: target_table.shape.oid, unfed: unfed.map(|column| column.number).collect() });
        let mut unusual = Vec::new();
        for ids in rows.iter().collect::<Vec<_>>().chunks(CHUNK) {
            for mut case in self.cases(fold, binding, ids)? {
                if !case.sides.fill_unknown() {
                    let why = "the target has deleted its row, which has since got a value here that the journal lacks";
                    done.for_a_person
                        .push((SetAsideReason::new(SetAsideKind::Unknowable, &binding.source.name, why), case.id));
                    continue;
                }
                let sides = &case.sides;
                let merged = case.sides.merge(&deltas);
                fold.collided.remove(&case.id);
                if end.is_some() && (merged.clash.is_some() || merged.is_summed) {
                    fold.collided.insert(case.id, merged.clash.as_ref().map(|_| winner.clone()));
                }
                case.result = match (&merged.clash, winner) {
                    (None, _) | (_, Winner::Target) => merged.row,
                    (_, Winner::Source) => sides.for_source(&merged),
                    (_, Winner::Function(function)) => self.resolved(target_table, function, &case)?,
                    // Only the other side's journal knows when its change committed, so that follower decides.
                    (Some(clash), Winner::Latest) => {
                        case.raising = match clash {
                            Clash::Cells(cells) => cells.iter().copied().map(Some).collect(),
                            Clash::Existence => vec![None],
                        };
                        merged.row
                    }
                    (Some(clash), Winner::Person) => {
                        let why = sides.describe(clash, |at| target_table.shape.columns[at].name.clone());
                        done.for_a_person
                            .push((SetAsideReason::new(SetAsideKind::Collision, &binding.source.name, why), case.id));
                        continue;
                    }
                };
                case.answering.retain(|_| end.is_some());
                match case.answering.is_empty() && case.raising.is_empty() {
                    true => conclude(fold, target_table, case, Vec::new(), done)?,
                    false => unusual.push(case),
                }
            }
        }
        self.by_time(fold, binding, unusual, end.unwrap_or_default(), done)
    }

    /// The rows that have a difference to send, each with the target's, which is then locked.
    fn cases(&self, fold: &mut RedoFold, binding: &Binding, ids: &[RowId]) -> Result<Vec<Case>> {
        let target_table = binding.target_table().expect("it has rows");
        let mut cases = Vec::new();
        for id in ids {
            let mut row = fold.row(*id)?;
            let (base, mine) = row.images(target_table, &*self.converter)?;
            let key = peer_writes::key_in(&binding.source, &row.image);
            let answering = row.contested.clone();
            row.compared = Some((None, None));
            fold.save(*id, &row)?;
            let sides = Sides { base, mine, theirs: None };
            cases.push(Case { id: *id, key, sides, live: None, result: None, answering, raising: Vec::new() });
        }
        for (at, column) in
            target_table.shape.columns.iter().enumerate().filter(|(at, _)| !target_table.feeds[*at].exact)
        {
            let images = cases.iter_mut().flat_map(|case| case.sides.base.iter_mut().chain(&mut case.sides.mine));
            paired::reprint(
                &self.session,
                (&target_table.shape, &self.bindings.metadata[&binding.index]),
                column,
                images.map(|image| &mut image[at]).collect(),
            )?;
        }
        cases.retain(|case| case.sides.base != case.sides.mine);
        let images: Vec<_> =
            cases.iter().filter_map(|case| case.sides.mine.as_ref().or(case.sides.base.as_ref())).collect();
        let found =
            paired::lock_rows(&self.session, &target_table.shape, &self.bindings.metadata[&binding.index], &images)?;
        let is_fed: Vec<_> = paired::stored(&target_table.shape)
            .map(|column| target_table.shape.position(&column.name).is_some())
            .collect();
        for (case, live) in cases.iter_mut().zip(found) {
            let fed = |texts: &Texts| {
                image(texts, target_table.shape.encoding)
                    .into_iter()
                    .zip(&is_fed)
                    .filter_map(|(value, fed)| fed.then_some(value))
                    .collect()
            };
            case.sides.theirs = live.as_ref().map(|(_, texts)| fed(texts));
            case.live = live;
        }
        Ok(cases)
    }

    fn resolved(&self, target_table: &TargetTable, function: &str, case: &Case) -> Result<Option<Image>> {
        let Sides { base, mine, theirs } = &case.sides;
        let wide =
            |image: &Option<Image>| image.as_ref().map(|image| widened(target_table, image, &case.live)).transpose();
        let function = paired::find_resolver(&self.session, function)?;
        let answer =
            paired::resolve(&self.session, &target_table.shape, &function, [wide(base)?, wide(mine)?, wide(theirs)?])?;
        let keeps_key = |answer: &Image| {
            [mine, theirs]
                .into_iter()
                .flatten()
                .any(|own| target_table.shape.key.iter().all(|at| own[*at] == answer[*at]))
        };
        if answer.as_ref().is_none_or(keeps_key) {
            return Ok(answer);
        }
        let diverted = Error::refused(Code::WriteDiverted, "the resolver returned another row");
        Err(diverted.detail(format!("{function} returned a row with another key")))
    }

    /// Gives way in the contests that the other side has won, and times those that we raise.
    fn by_time(
        &self,
        fold: &mut RedoFold,
        binding: &Binding,
        cases: Vec<Case>,
        end: EventId,
        done: &mut Reconciled,
    ) -> Result<()> {
        let target_table = binding.target_table().expect("it has rows");
        let numbers = |at: Option<usize>| match at {
            Some(at) => target_table.feeds[at].sources().map(|from| binding.source.columns[from].number).collect(),
            None => vec![0],
        };
        let cells = |case: &Case| -> Vec<(RowKey, i16)> {
            let raised = case.raising.iter().flat_map(|at| numbers(*at));
            case.answering.iter().map(|(column, _)| *column).chain(raised).map(|column| (case.key, column)).collect()
        };
        let wanted: FxHashSet<_> = cases.iter().flat_map(cells).collect();
        let times = peer_writes::last_writes(&self.source.latest, binding.source.oid, wanted, end)?;
        for mut case in cases {
            let time = |column: i16| times.get(&(case.key, column)).copied().unwrap_or_default();
            for (lost, _) in case.answering.iter().filter(|(column, theirs)| *theirs > time(*column)) {
                match (&mut case.result, &case.sides.theirs) {
                    (Some(result), Some(theirs)) => {
                        let fed = (0..result.len()).filter(|at| numbers(Some(*at)).contains(lost));
                        fed.for_each(|at| result[at] = theirs[at].clone());
                    }
                    (result, theirs) if *lost == 0 => result.clone_from(theirs),
                    _ => {}
                }
            }
            let raise = |at: &Option<usize>| {
                let number = at.map_or(0, |at| target_table.shape.columns[at].number);
                (number, numbers(*at).into_iter().map(time).max().unwrap_or_default())
            };
            let contested = case.raising.iter().map(raise).collect();
            conclude(fold, target_table, case, contested, done)?;
        }
        Ok(())
    }
}

fn conclude(
    fold: &mut RedoFold,
    target_table: &TargetTable,
    case: Case,
    contested: Vec<(i16, i64)>,
    done: &mut Reconciled,
) -> Result<()> {
    let Case { id, sides: Sides { base, mine, theirs }, live, result, .. } = case;
    if theirs != base || result != mine {
        let there = widened(target_table, mine.as_ref().or(base.as_ref()).expect("they differ"), &live)?;
        let here = result.as_ref().map(|result| widened(target_table, result, &live)).transpose()?;
        let table = target_table.shape.oid;
        let is_there = mine.is_some();
        let leaf = live.as_ref().map_or(table, |(leaf, _)| *leaf);
        done.notes.push(Relay::Row(Box::new(Standing { table, leaf, there, is_there, here, contested })));
    }
    let mut row = fold.row(id)?;
    row.compared = Some((theirs, result));
    fold.save(id, &row)
}
