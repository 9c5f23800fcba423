//! Fixes the work that an undo takes back, and refuses a selection that it could not take back whole.

use std::collections::BTreeSet;

use tokio_util::sync::CancellationToken;

use super::UndoService;
use super::plan::{check_excluded_partitions, exposed_tables, require_start};
use super::spec::UndoSpec;
use crate::apply::{SqlEvaluator, written_by};
use crate::doubt;
use crate::error::{Code, Error, Result};
use crate::jobs::PlanRequest;
use crate::journal::{View, Window};
use crate::model::{Oid, Op, Relay, any_within, enclosing, keywords, words};
use crate::postgres::Session;
use crate::select::{Rules, Selected, Selection, Selector, lock_tables, out_of_order, require_matches, version_tables};

const ROW_CHANGES: [Op; 4] = [Op::Insert, Op::Update, Op::Delete, Op::Truncate];

/// With all that the request and the rules leave out.
fn selector(view: &View, select: &Selection, request: &PlanRequest, left_alone: &BTreeSet<Oid>) -> Result<Selector> {
    let mut selector = Selector::resolve(view, select, &request.except)?;
    selector.narrow_losses(view);
    selector.leave_out(view, left_alone.clone(), &ROW_CHANGES)?;
    if request.keep_version_row {
        selector.leave_out(view, version_tables(view), &[])?;
    }
    if select.names_migrations() {
        selector.leave_out(view, lock_tables(view), &[Op::Update])?;
    }
    Ok(selector)
}

/// Another node may take the same work back, and both undos would then reach all nodes. That does no harm where they write
/// the same values, but differences add up, and so do rows without a key.
fn require_harmless_twice(
    view: &View,
    selected: &Selected,
    ruled: &BTreeSet<(Oid, i16)>,
    is_delta: bool,
) -> Result<()> {
    let (ids, catalog) = (selected.changes.ids(), view.catalog());
    let adds_up = |table: Oid| {
        let has_key =
            catalog.versions(table).last().is_some_and(|last| last.def.key.as_ref().is_some_and(|key| !key.deferrable));
        is_delta || !has_key || ruled.iter().any(|(own, _)| *own == table)
    };
    let window = Window { events: enclosing(&ids), ..Window::default() };
    for entry in view.entries_where(window, |span| span.activity.replicated && any_within(&ids, &span.events))? {
        let txn = entry?.txn;
        let has_deltas = || txn.relays().any(|(_, relay)| matches!(relay, Relay::Delivery(own) if own.has_deltas));
        let mut tables = txn.tables().filter(|table| selected.tables.contains(table)).map(|table| catalog.root(table));
        if txn.is_from_peer()
            && any_within(&ids, &txn.events)
            && let Some(table) = tables.find(|table| adds_up(*table) || has_deltas())
        {
            return Err(Error::refused(Code::PeersWork, format!("transaction {} came from a peer", txn.xid))
                .detail(format!("if another node undid it too, {} would have it taken back twice", catalog.name(table)))
                .hint("undo it on the node where it was done, which repairs all; if that cannot be, and no other node undoes it, add --from-peer"));
        }
    }
    Ok(())
}

impl UndoService {
    /// A refusal may leave in `wider` a selection that takes in what this one lacks.
    pub fn select(
        &self,
        view: &View,
        UndoSpec { request, rules, .. }: &UndoSpec,
        wider: &mut Option<Selection>,
        cancel: &CancellationToken,
    ) -> Result<Selected> {
        let mut rules = Rules::resolve(view, rules)?;
        let find = |rules: &Rules| -> Result<(Selector, Selected)> {
            let selector = selector(view, &request.select, request, &rules.left_alone)?;
            require_start(view, &selector)?;
            let mut evaluator = SqlEvaluator::new(self.source.applier(), cancel);
            let mut selected = Selected::find(view, &selector, &mut evaluator)?;
            selected.warnings.extend(evaluator.finish()?);
            Ok((selector, selected))
        };
        let found = find(&rules)?;
        let rebuilt = rules.release_rebuilt(view.catalog(), &found.1.changes);
        let (ref selector, mut selected) = if rebuilt.is_empty() { found } else { find(&rules)? };
        self.source.amend(&mut selected);
        selected.warnings.extend(rebuilt.iter().map(|table| {
            let table = view.catalog().name(*table);
            format!(
                "the selected work rebuilt {table}, so what it wrote to the new table is undone in spite of leave_alone"
            )
        }));
        let left_alone = rules.left_alone;
        if !request.no_dependents {
            self.add_dependents(view, request, &left_alone, &mut selected, cancel)?;
        }
        let recorded = version_tables(view).into_iter().find(|table| selected.tables.contains(table));
        if recorded.is_some()
            && !request.out_of_order
            && let Some((error, selection)) = out_of_order(view, &selected.changes)?
        {
            *wider = Some(selection);
            return Err(error);
        }
        selected.warnings.extend(match recorded.map(|table| view.catalog().name(table)) {
            Some(table) => Some(format!("the version row in {table} is undone too, so the next deploy would run the migration again; --keep-version-row leaves it")),
            None => request.keep_version_row.then(|| "the version row stays, so the migration tool takes the migration for applied".into()),
        });
        if !request.from_peer {
            require_harmless_twice(view, &selected, &rules.deltas, !request.delta.is_empty())?;
        }
        if request.from_copy.is_some() && view.horizon().event > 0 {
            let horizon = view.horizon().describe();
            selected
                .warnings
                .push(format!("{horizon}, so the backup must be newer than that, which cannot be checked"));
        }
        selected.add_unseen(view, selector)?;
        let mut exposed = exposed_tables(view, selector, &selected).map_err(|error| {
            match error.is(Code::NothingSelected) && !left_alone.is_empty() {
                true => error.hint(
                    "look for it with `walback log`; --no-rules also takes in the tables that the rules leave alone",
                ),
                false => error,
            }
        })?;
        exposed.retain(|table| !left_alone.contains(table));
        require_matches(
            view,
            &selector.include,
            &request.except,
            &mut SqlEvaluator::new(self.source.applier(), cancel),
        )?;

        let ids = selected.changes.ids();
        let window = Window { events: enclosing(&ids), ..Window::default() };
        let large_objects = doubt::large_objects(view, window, |id, _| ids.contains(id))?;
        if let Some(detail) = large_objects.as_ref().filter(|_| !request.skip_irreversible) {
            return Err(Error::refused(
                Code::Irreversible,
                "the selected work may have changed large objects, which cannot be undone",
            )
            .detail(detail)
            .hint(
                "undo the rows alone with --skip-irreversible, and take the large objects from a backup or a point",
            ));
        }
        if !selected.missing.is_empty() && !request.skip_irreversible {
            return Err(Error::refused(
                Code::Irreversible,
                "the selected work may have changed the schema, which cannot be undone",
            )
            .detail(selected.missing.join("; "))
            .hint(match selected.unplaced.first() {
Some(xid) => format!("leave that change alone with --except xid={xid}; `walback undo --xid {xid}` takes it back by itself"),
None => "undo the rest with --skip-irreversible, and mend the schema by hand; or select only rows, with --op".into(),
}));
        }
        selected.missing.extend(large_objects);
        if let Some(unattributed) = &selector.include.unattributed {
            selected.warnings.retain(|warning| warning != unattributed);
            selected.missing.push(unattributed.clone());
        }
        check_excluded_partitions(view, selector, &selected)?;
        if exposed.is_empty() {
            return Ok(selected);
        }
        let session = Session::connect(self.source.settings())?.cancelled_by(cancel);
        for table in &exposed {
            // One that our role may not read gets only the warning.
            let written = written_by(&session, *table, &selected.xids);
            let name = view.catalog().name(*table);
            let def = view.catalog().now(*table);
            let (verb, how) = if !written.as_ref().is_err_and(|error| error.is_state("42501")) && written? {
                ("also wrote", String::new())
            } else if let Some(writer) =
                def.map(|def| doubt::writer_of(view, &selected.changes, def)).transpose()?.flatten()
            {
                ("may have changed", format!("it is written through {writer}; "))
            } else {
                continue;
            };
            return Err(Error::refused(Code::Gap, format!("the selected work {verb} {name}, which is not protected"))
                .detail(format!("{how}its changes are not in the journal, so the undo would be incomplete"))
                .hint(format!("undo the rest with {}", keywords::except_table(&name))));
        }
        let names = words::list(exposed.iter().map(|table| view.catalog().name(*table)));
        selected.warnings.push(format!("not protected, so anything that the selected work did there stays: {names}"));
        Ok(selected)
    }

    fn add_dependents(
        &self,
        view: &View,
        request: &PlanRequest,
        left_alone: &BTreeSet<Oid>,
        selected: &mut Selected,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let (table, column, op, r#where) = Default::default();
        let whole = Selection { table, column, op, r#where, ..request.select.clone() };
        if whole == request.select {
            return Ok(());
        }
        let mut allowed = None;
        let selector = selector(view, &whole, request, left_alone)?;
        if !selector.except.is_empty() {
            allowed =
                Some(Selected::gather(view, &selector, &mut SqlEvaluator::new(self.source.applier(), cancel))?.changes);
        }
        selected.add_dependents(view, allowed.as_ref(), &self.scratch)
    }
}
