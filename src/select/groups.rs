//! Refuses an `--except` group that leaves nothing out. It is a slip, and the work that was meant would be taken in.

use std::ops::ControlFlow;

use super::filter::{Filter, Selector};
use super::scan::{Detail, Predicates};
use super::selection::Selection;
use super::unseen::Takes;
use crate::error::{Code, Error, Result};
use crate::journal::{Unseen, View, Window};
use crate::model::{EventId, Version};

pub fn matches_nothing(group: &Selection, work: &str) -> Error {
    Error::refused(Code::MatchesNothing, format!("{:?} matches none of {work}", group.to_group()))
        .detail("so it would leave nothing out")
        .hint("find the work with `walback log`, and correct the group or remove it")
}

/// Whether it names a whole table that lacked protection at some time, or may mean a schema change that no event trigger
/// reported. Such a group accepts what the journal cannot show.
pub fn accepts_a_lapse(view: &View, group: &Filter) -> bool {
    let has_lapse = |versions: &[Version]| {
        let is_lapse = |(at, version): (usize, &Version)| match versions.get(at + 1).filter(|next| !next.dropped) {
            None => version.def.membership.is_none() && !version.dropped,
            // `init` protects the tables one at a time.
            Some(next) => next.def.membership != version.def.membership && next.time > view.identity().start_time,
        };
        !versions[0].def.partitioned && versions.iter().enumerate().any(is_lapse)
    };
    let is_unseen = |change: &Unseen| {
        change.tables().any(|table| group.takes_definition_of(table))
            && group.takes(view, change, None).is_ok_and(|takes| takes > Takes::No)
    };
    view.catalog().all().any(|versions| group.covers_table(versions[0].def.oid) && has_lapse(versions))
        || view.history().unseen.iter().any(is_unseen)
}

/// A group may be there for later work, which a cascade must not take.
pub fn require_matches(view: &View, include: &Filter, groups: &[Selection], asks: &mut dyn Predicates) -> Result<()> {
    if groups.is_empty() {
        return Ok(());
    }
    let mut start = EventId::MAX;
    for entry in view.entries(include.window.clone())? {
        let txn = entry?.txn;
        if include.admits(&txn) {
            start = txn.events.start;
            break;
        }
    }
    if start >= view.end() {
        return Ok(());
    }
    for typed in groups {
        let mut group = Selector::resolve(view, typed, &[])?;
        group.narrow_losses(view);
        let entries = view.entries(Window { events: start..view.end(), ..group.include.window.clone() })?;
        let mut is_of_use = accepts_a_lapse(view, &group.include);
        group.scan(view, entries, asks, Detail::Transactions, |_, _| {
            is_of_use = true;
            Ok(ControlFlow::Break(()))
        })?;
        if !is_of_use {
            return Err(matches_nothing(typed, "the work from the selection's start on"));
        }
    }
    Ok(())
}
