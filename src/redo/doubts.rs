//! What a target may have wrong because applied work rests on work that was left out, or on large objects.

use std::rc::Rc;

use tokio_util::sync::CancellationToken;

use super::RedoService;
use super::documents::RedoOptions;
use super::replay::Source;
use crate::apply::Conversions;
use crate::ddl::WantedSchema;
use crate::doubt::{DoubtKind, Doubts, Repair, large_objects};
use crate::error::Result;
use crate::jobs::Ddl;
use crate::journal::{View, Window};
use crate::model::{ChangeSet, EventId, ObjectId, words};
use crate::repair::{EventClasses, Policy};
use crate::rows::{Converter, Replacements, copied_columns};

/// `window` is the part of the journal that the target gets from us.
pub fn lacked_large_objects(
    view: &View,
    options: &RedoOptions,
    window: Window,
    skipped: &ChangeSet,
) -> Result<Option<String>> {
    let is_followed = |table| options.scope.includes(&view.catalog().objects, ObjectId::relation(table));
    large_objects(view, window, |id, table| !skipped.has(id) && is_followed(table))
}

impl RedoService {
    /// For a target that has all before event `end` but for `skipped`.
    pub fn doubts(
        &self,
        view: &View,
        options: &RedoOptions,
        (skipped, end): (&ChangeSet, EventId),
        has_source: bool,
        cancel: &CancellationToken,
    ) -> Result<Vec<String>> {
        // An undo that is left out with its work leaves no damage. With --ddl off, the target's schema is the operator's.
        let mut no_damage = ChangeSet::default();
        view.history().undos.iter().for_each(|undo| no_damage.insert_range(undo.events.clone()));
        view.catalog().objects.commands.keys().filter(|_| options.ddl == Ddl::Off).for_each(|id| no_damage.insert(*id));
        let mut damage = skipped.clone();
        damage.remove(&no_damage);
        if damage.is_empty() || options.keeps_later || options.two_way.is_some() {
            return Ok(Vec::new());
        }
        let classes = EventClasses::new(view, &damage, None);
        let converter = has_source.then(|| {
            Rc::new(Conversions::new(self.capture.applier(), view.catalog().encoding, cancel)) as Rc<dyn Converter>
        });
        let wanted_schema = WantedSchema::new(view, &classes, &Default::default(), Policy::KeepLater);
        let followed = Replacements { carries: copied_columns(&wanted_schema, &classes)?, ..Replacements::default() };
        let mut doubts = Doubts::new(
            view,
            (Repair::Redo, &classes, Rc::new(followed)),
            Source::deltas(view, options).unwrap_or_default(),
            converter,
            &self.scratch,
        );
        doubts.advance(view, end, cancel)?;
        let found = doubts.found(view).0;
        let described = found.iter().map(|(doubt, evidence)| {
            let exact =
                if doubt.kind == DoubtKind::CellChanged { "apply differences with --delta TABLE.COLUMN, " } else { "" };
            format!(
                "{} {}, by transaction {}; {exact}leave that work out too, or accept it with --on-conflict keep-later",
                doubt.object,
                doubt.shown_by(evidence),
                words::list(&evidence.xids)
            )
        });
        Ok(described.collect())
    }
}
