//! Finds the journal's evidence that later work rests on the selected work, where no repair can follow it.
//!
//! The journal sees writes, not reads. So a doubt is never proof, and the lack of one is none either. An undo takes each
//! for a conflict; a redo or a follower applies the later work, and is then not complete.
//!
//! Ordinary traffic costs only a look at each transaction's counts. Rows are read where those show a reason.

mod damaged_rows;
mod definitions;
mod findings;
mod unjournaled;
mod watch;

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use tokio_util::sync::CancellationToken;

pub use self::findings::{DoubtKind, Findings};
pub use self::unjournaled::{large_objects, writer_of};
use self::{damaged_rows::DamagedRows, definitions::Definitions, watch::Watch};
use crate::error::{Error, Result};
use crate::journal::{Entry, Event, Span, View, Window};
use crate::model::{EventId, Oid, SentRow};
use crate::repair::{EventClass, EventClasses};
use crate::rows::{Converter, Replacements};

/// An undo follows each row by itself, and needs to hear less.
#[derive(Clone, Copy, PartialEq)]
pub enum Repair {
    Undo,
    Redo,
}

pub struct Doubts {
    classes: EventClasses,
    watches: Vec<Watch>,
    damaged: DamagedRows,
    followed: Rc<Replacements>,
    /// Without it, what only a server could clear up stays in doubt.
    converter: Option<Rc<dyn Converter>>,
    found: Findings,
    cursor: EventId,
}

impl Doubts {
    /// Later writes to the columns in `deltas` count as differences, which is exact. So is what the repair has `followed`.
    pub fn new(
        view: &View,
        (repair, classes, followed): (Repair, &EventClasses, Rc<Replacements>),
        deltas: BTreeSet<(Oid, i16)>,
        converter: Option<Rc<dyn Converter>>,
        scratch: &Path,
    ) -> Self {
        Self {
            watches: Definitions::watches(view, classes, &followed),
            damaged: DamagedRows::new(repair, classes.start, deltas, followed.clone(), scratch),
            followed,
            classes: classes.clone(),
            converter,
            found: Findings::default(),
            cursor: classes.start.max(view.horizon().event),
        }
    }

    /// What later triggers wrote to these tables is a record of what happened, and stays true.
    pub fn leaving_alone(mut self, tables: &BTreeSet<Oid>) -> Self {
        self.damaged.left_alone.clone_from(tables);
        self
    }

    /// Takes in the transactions before event `end` that it has not seen yet.
    pub fn advance(&mut self, view: &View, end: EventId, cancel: &CancellationToken) -> Result<()> {
        'again: while self.cursor < end {
            let window = Window { events: self.cursor..end, ..Window::default() };
            for span in view.spans(&window)? {
                if cancel.is_cancelled() {
                    return Err(Error::cancelled());
                } else if !self.span(view, &span?, &window)? {
                    self.cursor = self.classes.start.max(view.horizon().event);
                    self.found = Findings::default();
                    continue 'again;
                }
            }
            self.cursor = end;
        }
        Ok(())
    }

    /// Returns what [`Self::transaction`] does.
    fn span(&mut self, view: &View, span: &Span, window: &Window) -> Result<bool> {
        let catalog = view.catalog();
        if let Some(whole) = span.as_one()
            && window.covers(span)
            && !span.activity.replicated
            && !self.classes.involve(&whole)
            && !self.watches.iter().any(|watch| watch.concerns(catalog, &whole))
        {
            match self.damaged.prepare(catalog, &whole, &self.classes) {
                None => return Ok(false),
                Some(false) => return Ok(true),
                Some(true) if !self.damaged.must_read(view, span)? => return Ok(true),
                Some(true) => {}
            }
        }
        for entry in view.read(span, window)? {
            if !self.transaction(view, &entry)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// False if it needs to know more of the damaged rows than was kept, so that all must be read again.
    fn transaction(&mut self, view: &View, entry: &Entry) -> Result<bool> {
        let (catalog, txn) = (view.catalog(), &entry.txn);
        let Some(follows_rows) = self.damaged.prepare(catalog, txn, &self.classes) else { return Ok(false) };
        let watches: Vec<&Watch> = self.watches.iter().filter(|watch| watch.concerns(catalog, txn)).collect();
        if !self.classes.involve(txn) {
            self.damaged.find_lost_writes(catalog, txn, &mut self.found)?;
        }
        for event in entry.events().take_while(|_| follows_rows || !watches.is_empty()) {
            let (id, Event::Row(change)) = event? else { continue };
            let Some(row) = SentRow::new(catalog, id, &change) else { continue };
            if follows_rows && let Some(row) = self.damaged.as_original(catalog, &row) {
                self.damaged.take(catalog, (txn, &row), &self.classes, &mut self.found)?;
            }
            for watch in &watches {
                match self.classes.of(txn.xid, id, None) {
                    EventClass::Selected => watch.learn(&row),
                    EventClass::Kept
                        if txn.mark().is_none() && watch.is_met(&row, &self.followed, self.converter.as_deref())? =>
                    {
                        self.found.add(&watch.doubt, txn.xid, Some(&row));
                    }
                    _ => {}
                }
            }
        }
        for watch in self.watches.iter().filter(|watch| watch.is_met_by_commands(txn)) {
            self.found.add(&watch.doubt, txn.xid, None);
        }
        self.damaged.find_replacements(catalog, txn, &self.classes, &mut self.found);
        Ok(true)
    }

    pub fn found(&self, view: &View) -> Findings {
        let mut found = self.found.clone();
        self.damaged.find_purges(view.catalog(), &self.classes, &mut found);
        found
    }
}
