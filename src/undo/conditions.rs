//! Applies `--where` and `--except where=` to the rows that a DROP or a TRUNCATE took.

use super::evaluate::UndoSession;
use super::plan::Row;
use crate::error::Result;
use crate::model::Image;
use crate::select::Predicates;

const AT_ONCE: usize = 2000;

impl UndoSession<'_> {
    /// Forgets those of the rows that are not to come back.
    pub fn apply_conditions(&mut self) -> Result<()> {
        for ((event, table), rows) in std::mem::take(&mut self.fold.emptied_rows) {
            let Some(conditions) = self.spec.selected.conditions.get(&event) else { continue };
            let shape = self.fold.shape(table).clone();
            let mut rows = rows.into_iter().peekable();
            while rows.peek().is_some() {
                let mut lost = Vec::new();
                for id in rows.by_ref().take(AT_ONCE) {
                    lost.extend(self.fold.row(id)?.lost_images().map(|images| (id, images)));
                }
                let images: Vec<&Image> = lost.iter().flat_map(|(_, images)| images).collect();
                for condition in conditions.iter().filter(|own| {
                    own.tables
                        .iter()
                        .any(|own| self.schema_plan.schema_mapping.root(self.view.catalog(), *own) == table)
                }) {
                    let answers = self.evaluator.test(&shape, &condition.predicate, &images)?;
                    for ((id, _), answers) in lost.iter().zip(answers.chunks(2)) {
                        if answers.contains(&true) == condition.leaves_out {
                            self.fold.update(*id, Row::finish)?;
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
