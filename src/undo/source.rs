//! Where an undo's journal comes from: a slot, or the comparisons of a rescue.

use std::time::Duration;

use roaring::RoaringBitmap;
use tokio_util::sync::CancellationToken;

use super::plan::UndoFold;
use crate::capture::{Capture, Reread};
use crate::error::Result;
use crate::jobs::Evaluation;
use crate::journal::View;
use crate::model::{Image, Note, ObjectId, Oid, Xid};
use crate::postgres::{Session, Settings};
use crate::repair::TableShape;
use crate::select::Selected;

/// Some of the rows that an undo follows.
pub struct FollowedRows<'a> {
    pub(super) fold: &'a mut UndoFold,
    pub(super) ids: &'a RoaringBitmap,
}

impl FollowedRows<'_> {
    pub fn count(&self) -> u64 {
        self.ids.len()
    }

    /// Visits each as it was before the selected work, and as it is.
    pub fn each(&mut self, mut visit: impl FnMut(&TableShape, &Image) -> Result<()>) -> Result<()> {
        for id in self.ids {
            let row = self.fold.stored_row(id)?;
            for image in row.undamaged().iter().chain([&row.image]) {
                visit(self.fold.shape(row.table), image)?;
            }
        }
        Ok(())
    }
}

pub trait JournalSource: Send + Sync {
    /// The journal as it is, however far behind.
    fn view(&self) -> View;
    fn settings(&self) -> &Settings;
    fn applier(&self) -> &Settings;
    fn connect_to_write(&self, cancel: &CancellationToken) -> Result<Session>;
    fn is_stopped(&self) -> bool;

    /// A view with every mark that has committed.
    fn sync(&self, cancel: &CancellationToken) -> Result<View>;

    /// A view with all that the session's open transaction sees, schema changes included. Without one it serves to select from.
    fn sync_with_catalog(&self, session: Option<&Session>, cancel: &CancellationToken) -> Result<View>;

    /// A view with all that the session's open transaction sees. `rows` are the only ones that the caller is going to write.
    fn catch_up(
        &self,
        session: &Session,
        rows: Option<FollowedRows>,
        limit: Duration,
        cancel: &CancellationToken,
    ) -> Result<View>;

    /// Compares some units of the live schema with the view.
    fn reread(&self, view: &View, units: &[ObjectId]) -> Result<Reread>;

    /// Makes a note a part of the session's open transaction, and returns that one's id. `batch` are the rows that the
    /// transaction has written, if others are to follow.
    fn emit(&self, session: &Session, note: &Note, batch: Option<FollowedRows>) -> Result<Xid>;

    /// Whether it has each transaction whole and by itself, also those of a script.
    fn has_every_transaction(&self) -> bool {
        true
    }

    /// Whether `catch_up` has just compared the followed rows with the live ones, so that a preview need not.
    fn compares_rows(&self) -> bool {
        false
    }

    /// Whether `catch_up` tells what the session itself has written from the work of others.
    fn allows_early_writes(&self) -> bool {
        true
    }

    /// Adds what it knows of the selected work beyond its journal.
    fn amend(&self, _selected: &mut Selected) {}

    /// Adds what its journal cannot show. `is_settled` tells whether later writes to a column make no difference.
    fn qualify(&self, _evaluation: &mut Evaluation, _selected: &Selected, _is_settled: &dyn Fn(Oid, i16) -> bool) {}

    /// The command that lists the conflicts of a `plan` or a `job`.
    fn lists_conflicts(&self, noun: &str, id: &str) -> String {
        format!("walback {noun} show {id} --conflicts")
    }
}

impl JournalSource for Capture {
    fn view(&self) -> View {
        self.journal.view()
    }

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn applier(&self) -> &Settings {
        self.applier()
    }

    fn connect_to_write(&self, cancel: &CancellationToken) -> Result<Session> {
        self.connect_to_write(cancel)
    }

    fn is_stopped(&self) -> bool {
        self.is_stopped()
    }

    fn sync(&self, cancel: &CancellationToken) -> Result<View> {
        self.sync(cancel)
    }

    fn sync_with_catalog(&self, _: Option<&Session>, cancel: &CancellationToken) -> Result<View> {
        self.sync_with_catalog(cancel)
    }

    fn catch_up(
        &self,
        _: &Session,
        _: Option<FollowedRows>,
        limit: Duration,
        cancel: &CancellationToken,
    ) -> Result<View> {
        self.sync_within(limit, cancel)
    }

    fn reread(&self, view: &View, units: &[ObjectId]) -> Result<Reread> {
        self.reread(view, units, None)
    }

    fn emit(&self, session: &Session, note: &Note, _: Option<FollowedRows>) -> Result<Xid> {
        self.emit(session, note)
    }
}
