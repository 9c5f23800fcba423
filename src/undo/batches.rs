//! Cuts an undo into batches that each leave every constraint whole.
//!
//! Rows go in the reverse of the order that they were damaged in, which is nearly always an order that works, and
//! a batch takes along whatever its rows need. It may therefore exceed its size.

use roaring::RoaringBitmap;

use super::evaluate::UndoSession;
use super::plan::Row;
use crate::apply::{Repairs, Stage};
use crate::error::Result;

pub struct Batches {
    size: usize,
    /// Taken in turn. Rows that a policy passed over come last: until then a resumed run must still see them, or
    /// it would give their children to whoever has their key now.
    queues: [RoaringBitmap; 2],
    /// The rows that need no write. They go with the last batch, so that they are evaluated as late as can be.
    rest: RoaringBitmap,
    done: RoaringBitmap,
}

impl Batches {
    pub fn new(undo: &mut UndoSession, size: u64) -> Result<Self> {
        let writes = undo.stage.rows();
        let mut queues = [RoaringBitmap::new(), RoaringBitmap::new()];
        for id in &writes {
            let passed_over = !undo.fold.row_repair(id)?.1.conflicts.is_empty();
            queues[usize::from(passed_over)].insert(id);
        }
        Ok(Self { size: size as usize, queues, rest: undo.fold.all_rows() - writes, done: RoaringBitmap::new() })
    }

    /// Makes the next batch the undo's current one, and says whether it is the last.
    pub fn next(&mut self, undo: &mut UndoSession) -> Result<bool> {
        let picked: RoaringBitmap = self.queues.iter().flat_map(|queue| queue.iter().rev()).take(self.size).collect();
        let mut batch = Stage::with_needs(&undo.session, &picked)? - &self.done;
        self.queues.iter_mut().for_each(|queue| *queue -= &batch);
        let last = self.queues.iter().all(RoaringBitmap::is_empty);
        if last {
            batch |= std::mem::take(&mut self.rest);
        }
        undo.batch = Some(batch);
        undo.locks.clear();
        undo.restage_all();
        Ok(last)
    }

    /// After the current batch has committed. A dry run never calls this, so its batches take their needs along again.
    pub fn committed(&mut self, undo: &mut UndoSession) -> Result<()> {
        let batch = undo.batch.clone().unwrap_or_default();
        batch.iter().try_for_each(|id| undo.fold.update(id, Row::finish))?;
        self.done |= &batch;
        Stage::forget_needs(&undo.session, &batch)
    }
}
