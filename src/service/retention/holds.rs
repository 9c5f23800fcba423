//! What keeps history from being discarded.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::{DateTime, Utc};

use super::Retention;
use crate::error::Result;
use crate::jobs::Plan;
use crate::journal::{Base, Needed, View, Window};
use crate::model::{EventId, Oid, Op, Outcome, Scope, Version, Xid, time};
use crate::redo::plan::Position;

/// How long a plan that has been previewed waits for its run.
const PLAN_WAITS: Duration = Duration::from_secs(3600);

/// Something that needs the journal from an event on.
pub struct Hold {
    pub by: String,
    pub event: EventId,
    pub plan: Option<String>,
}

impl Retention {
    fn plans_in_use(&self) -> Result<Vec<Plan>> {
        let since = time::ago(self.limits.retain.unwrap_or(PLAN_WAITS).min(PLAN_WAITS));
        let mut plans: Vec<Plan> =
            self.redos.jobs.running_plans().iter().filter_map(|id| self.redos.plans.get(id).ok()).collect();
        let recent = self.redos.plans.files.ids(None)?.into_iter().filter_map(|id| self.redos.plans.get(&id).ok());
        let recent = recent.take_while(|plan| plan.created_at > since);
        plans.extend(recent.filter(|plan| plan.outcome != Outcome::Refused && !self.redos.jobs.has_executed(&plan.id)));
        Ok(plans)
    }

    /// Oldest first. Those that the horizon has passed already come too.
    pub fn holds(&self, view: &View) -> Result<Vec<Hold>> {
        let hold = |by: String, event| Hold { by, event, plan: None };
        let mut holds: Vec<Hold> =
            self.redos.capture.journal.pins().into_iter().map(|(by, event)| hold(by, event)).collect();
        holds.extend(
            self.redos.points.positions()?.into_iter().map(|(name, next)| hold(format!("the point {name}"), next)),
        );
        for record in self.redos.records.all()? {
            let (record, ledger) = self.redos.records.current(record)?;
            if let Some(name) = self.followers.of_target(&record.progress.id) {
                holds.push(hold(format!("the follower {name}"), record.progress.position.next));
                let differing = ledger.followed.values().copied().filter(|first| *first >= view.horizon().event).min();
                holds.extend(differing.map(|first| hold(format!("rows that differ for the follower {name}"), first)));
            }
            let pending = ledger.pending().ids().into_iter().find(|id| *id >= view.horizon().event);
            holds.extend(pending.map(|first| hold(format!("changes that are set aside for {}", record.place), first)));
        }
        for Plan { id, selected, evaluation, .. } in self.plans_in_use()? {
            let from = selected.first_lsn.or(evaluation.redo.map(|work| work.from_lsn));
            if let Some(lsn) = from.filter(|lsn| *lsn >= view.horizon().lsn) {
                holds.push(Hold { by: format!("the plan {id}"), event: Position::at(view, lsn)?.next, plan: Some(id) });
            }
        }
        holds.sort_by_key(|hold| hold.event);
        Ok(holds)
    }
}

/// The newest of a table's bases before an event that `is_early`, and all later ones.
fn from_newest(view: &View, table: Oid, until: EventId, is_early: impl Fn(&Base) -> bool) -> Vec<Base> {
    let mut bases = view.bases(table, until);
    bases.drain(..bases.iter().rposition(is_early).unwrap_or(0));
    bases
}

/// Only tables that get new copies count: an old one of any other would hold the journal for ever.
fn of_copied(view: &View, scope: Option<&Scope>, bases: impl Fn(Oid) -> Vec<Base>) -> Needed {
    let tables = view.catalog().all().filter_map(<[Version]>::last).map(|last| &last.def);
    let copied = tables.filter(|table| scope.is_none_or(|scope| scope.wants_copy(table)));
    copied.map(|table| (table.oid, bases(table.oid).into_iter().map(|base| base.copy).collect())).collect()
}

/// What it takes to rebuild each table as of any moment from `since` on, which is event `first`.
pub fn for_window(view: &View, scope: Option<&Scope>, since: DateTime<Utc>, first: EventId) -> Needed {
    of_copied(view, scope, |table| from_newest(view, table, first, |base| base.time <= since))
}

/// What it takes to undo each loss of rows from event `first` on and, `with_future`, any that is yet to come.
pub fn for_losses(view: &View, scope: Option<&Scope>, first: EventId, with_future: bool) -> Result<Needed> {
    let mut losses: BTreeMap<Oid, (EventId, Xid)> = BTreeMap::new();
    let mut note =
        |table, loss: (EventId, Xid)| _ = losses.entry(table).and_modify(|old| *old = loss.min(*old)).or_insert(loss);
    for pair in view.catalog().all().flat_map(|versions| versions.windows(2)).filter(|pair| pair[1].since >= first) {
        let old = &pair[0];
        let new = &pair[1];
        if new.dropped
            || !new.rewritten.is_empty()
            || old.def.columns.iter().any(|own| new.def.column(own.number).is_none())
        {
            note(new.def.oid, (new.since, new.xid));
        }
    }
    let truncates = |span: &crate::journal::Span| span.activity.work.keys().any(|work| work.op == Op::Truncate);
    for entry in view.entries_where(Window::from_event(first), truncates)? {
        let txn = entry?.txn;
        txn.truncated().for_each(|table| note(table, (txn.events.start, txn.xid)));
    }
    Ok(of_copied(view, scope, |table| match losses.get(&table) {
        Some((at, xid)) => {
            from_newest(view, table, *at, |base| base.copy.as_ref().is_none_or(|copy| !copy.snapshot.sees(*xid)))
        }
        None if with_future => from_newest(view, table, EventId::MAX, |_| true),
        None => Vec::new(),
    }))
}
