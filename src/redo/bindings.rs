//! Finds the target's table for each of the source's, and answers the fold's questions about it.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::plan::fold::TargetCatalog;
use super::plan::{Binding, Naming, Route, TargetTable};
use super::{mapped, target};
use crate::apply::{TableMetadata, count_copies};
use crate::error::Result;
use crate::model::{EventId, ObjectId, ObjectKind, Oid};
use crate::postgres::Session;
use crate::repair::{SetAsideKind, SetAsideReason, TableShape};

#[derive(Default)]
pub struct Bindings {
    by_leaf: FxHashMap<Oid, Rc<Binding>>,
    /// By the source's table and the target's. Partitions share one, unless the target has some of them apart.
    by_pair: BTreeMap<(Oid, Oid), Rc<Binding>>,
    /// By binding.
    pub metadata: BTreeMap<usize, TableMetadata>,
    /// By binding, the names of the triggers and rules that the source has too.
    pub source_triggers: BTreeMap<usize, BTreeSet<String>>,
    made: usize,
    counts: FxHashMap<(usize, u128), i64>,
    unasked: BTreeMap<usize, (TableShape, Vec<u128>)>,
}

impl Bindings {
    /// Answers what the last fold asked, and says whether it asked anything.
    pub fn answer(&mut self, session: &Session) -> Result<bool> {
        let asked = std::mem::take(&mut self.unasked);
        for (binding, (shape, looks)) in &asked {
            self.counts.extend(looks.iter().map(|look| ((*binding, *look), 0)));
            self.counts.extend(count_copies(session, shape, looks)?.into_iter().map(|(look, n)| ((*binding, look), n)));
        }
        Ok(!asked.is_empty())
    }

    /// For when the target has been written.
    pub fn forget_counts(&mut self) {
        (self.counts, self.unasked) = Default::default();
    }
}

pub struct TableBinder<'a> {
    pub session: &'a Session,
    pub naming: Naming<'a>,
    pub deltas: &'a BTreeSet<(Oid, i16)>,
    pub known: &'a mut Bindings,
}

impl TableBinder<'_> {
    pub fn find(&self, table: Oid) -> Result<Option<Oid>> {
        target::find_table(self.session, &self.naming.paths(ObjectId::relation(table), &|_| None))
    }

    /// `unsure` are the numbers of columns whose values the target has yet to be given.
    pub fn bind(&mut self, source: &Arc<TableShape>, leaf: Oid, unsure: &[i16]) -> Result<Rc<Binding>> {
        let naming = self.naming;
        let index = self.known.made;
        self.known.made += 1;
        let deltas: Vec<bool> =
            source.columns.iter().map(|column| self.deltas.contains(&(source.oid, column.number))).collect();
        let routed = |route| Rc::new(Binding::new(index, source.clone(), route, deltas.clone()));
        let rule = naming.mapping.of(source.oid);
        let line = ObjectId::relation(leaf);
        if self.ignores(leaf) {
            return Ok(routed(Route::Ignored));
        } else if let Some(function) = rule.and_then(|rule| rule.function.as_ref()) {
            return Ok(routed(Route::Function(mapped::find_function(self.session, function)?)));
        }
        let is_moved = rule.is_some_and(|rule| rule.to.is_some());
        let found = match if is_moved { None } else { self.find(leaf)? } {
            None if is_moved || leaf != source.oid && !(naming.is_own(line) && naming.is_dispensable(line)) => {
                self.find(source.oid)?
            }
            found => found,
        };
        let Some(found) = found else {
            let missing = SetAsideReason::new(SetAsideKind::TableMissing, &source.name, "the target has no such table");
            return Ok(routed(if naming.is_dispensable(line) && !is_moved {
                Route::Ignored
            } else {
                Route::SetAside(missing)
            }));
        };
        let table = target::describe_root(self.session, found)?;
        let pair = (source.oid, table.oid);
        if let Some(shared) = self.known.by_pair.get(&pair)
            && unsure.is_empty()
        {
            return Ok(shared.clone());
        }
        let target_table = TargetTable::new(&naming, (source, leaf), table, &deltas, unsure)?;
        let metadata = TableMetadata::of(self.session, &target_table.shape)?;
        if let Some(constraint) = metadata.uncheckable(&target_table.shape) {
            let why = format!(
                "the target's constraint {} cannot be checked, as it reads a column that the source lacks; compute that with --map",
                constraint.name
            );
            return Ok(routed(Route::SetAside(SetAsideReason::new(SetAsideKind::Unknowable, &source.name, why))));
        }
        let constrained: Vec<usize> =
            metadata.constrained(&target_table.shape).flat_map(|at| target_table.feeds[at].sources()).collect();
        let mut binding = Binding::new(index, source.clone(), Route::Table(Box::new(target_table)), deltas);
        constrained.into_iter().for_each(|column| binding.watched[column] = true);
        let binding = Rc::new(binding);
        if !metadata.triggers.is_empty() {
            let family = naming.then.current().filter(|table| table.root == source.oid);
            let parts = family.flat_map(|table| naming.then.objects.ever_within(ObjectId::relation(table.oid)));
            let triggers = parts.filter_map(|part| naming.then.objects.near(part, EventId::MAX));
            let triggers = triggers.filter(|part| matches!(part.kind, ObjectKind::Trigger | ObjectKind::Rule));
            self.known.source_triggers.insert(index, triggers.map(|part| part.name.clone()).collect());
        }
        self.known.metadata.insert(index, metadata);
        self.known.by_pair.extend(unsure.is_empty().then(|| (pair, binding.clone())));
        Ok(binding)
    }
}

impl TargetCatalog for TableBinder<'_> {
    fn binding(&mut self, source: &Arc<TableShape>, leaf: Oid) -> Result<Rc<Binding>> {
        if let Some(known) = self.known.by_leaf.get(&leaf) {
            return Ok(known.clone());
        }
        self.bind(source, leaf, &[]).inspect(|binding| _ = self.known.by_leaf.insert(leaf, binding.clone()))
    }

    fn ignores(&self, table: Oid) -> bool {
        !self.naming.scope.includes(&self.naming.then.objects, ObjectId::relation(table))
    }

    fn count(&mut self, binding: &Binding, look: u128) -> Option<i64> {
        let known = self.known.counts.get(&(binding.index, look)).copied();
        let target_table = binding.target_table()?;
        if known.is_none() {
            self.known
                .unasked
                .entry(binding.index)
                .or_insert_with(|| (target_table.lookalike(), Vec::new()))
                .1
                .push(look);
        }
        known
    }
}
