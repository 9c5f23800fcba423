//! Refuses a redo that something missing from the journal would make wrong.

use super::naming::FollowerScope;
use super::position::Position;
use super::unlogged::UnloggedTime;
use crate::error::{Code, Error, Result};
use crate::journal::{View, Window};
use crate::model::{Lsn, ObjectId, Oid, Version, keywords, time};
use crate::select::Selector;

/// Inserts are journaled even without protection. A new table that got none before its protection lost nothing.
fn was_empty(view: &View, versions: &[Version], until: &Version) -> Result<bool> {
    let table = until.def.oid;
    if !view.catalog().objects.commands.contains_key(&versions[0].since)
        || versions.iter().take_while(|version| version.since < until.since).any(|early| early.def.obstacle.is_some())
    {
        return Ok(false);
    }
    for entry in view.entries(Window { tables: Some([table].into()), events: 0..until.since, ..Window::default() })? {
        if entry?.txn.tables().any(|written| written == table) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// What a redo is to bring to its target.
pub struct Extent<'a> {
    pub groups: &'a [Selector],
    pub scope: &'a FollowerScope,
    /// The target's tables are the source's, and nobody else writes them.
    pub is_mirror: bool,
}

impl Extent<'_> {
    pub fn includes(&self, view: &View, table: Oid) -> bool {
        !self.groups.iter().any(|group| group.include.covers_table(table))
            && self.scope.includes(&view.catalog().objects, ObjectId::relation(table))
    }

    /// Whether the target may take a table's rows from the copy after this time, on its way to a position.
    fn may_reload(&self, view: &View, time: &UnloggedTime, to: &Position) -> Result<bool> {
        for group in self.groups {
            if time.is_reached_by(view, &group.include)? {
                return Ok(false);
            }
        }
        Ok(self.is_mirror && time.end.since < to.next)
    }
}

pub struct Coverage<'a> {
    /// The tables that have never been protected.
    pub exposed: Vec<Oid>,
    /// After each of these, a table's rows come from a copy.
    pub reloads: Vec<UnloggedTime<'a>>,
}

/// Checks the way from one position to another.
pub fn check_coverage<'a>(view: &'a View, (from, to): (&Position, &Position), extent: &Extent) -> Result<Coverage<'a>> {
    let identity = view.identity();
    if from.next < view.horizon().event || from.lsn < view.horizon().lsn.max(view.horizon().unbroken_from) {
        return Err(view
            .horizon()
            .refusal(&format!("the copy is at LSN {}, where the journal no longer reaches", from.lsn)));
    } else if from.lsn < identity.start_lsn {
        return Err(Error::refused(Code::BeforeProtection, "the copy is older than the journal")
            .detail(format!(
                "it is at LSN {}, and the journal begins at {} ({})",
                from.lsn,
                identity.start_lsn,
                time::format(identity.start_time)
            ))
            .hint("restore a newer backup, or recover this one further from its WAL archive"));
    }
    let mut gaps = view.history().gaps.iter();
    let before = |lsn: Lsn| Lsn(lsn.0.saturating_sub(1));
    if let Some(gap) = gaps.find(|gap| (gap.to_lsn > from.lsn || gap.from_lsn >= from.lsn) && gap.from_lsn < to.lsn) {
        return Err(Error::refused(Code::Gap, "the journal has a gap on the way")
            .detail(format!("changes between LSN {} and {} are missing: {}", gap.from_lsn, gap.to_lsn, gap.reason))
            .hint(format!("stop before it with --stop-at {}, or start from a later copy", before(gap.from_lsn))));
    }
    let (mut exposed, mut reloads) = (Vec::new(), Vec::new());
    for versions in view.catalog().all() {
        let table = &versions[versions.len() - 1].def;
        if table.partitioned || !extent.includes(view, table.oid) {
            continue;
        }
        let earlier = reloads.len();
        for time in UnloggedTime::all(versions).filter(|time| time.end.since >= from.next) {
            if extent.may_reload(view, &time, to)? {
                reloads.push(time);
            }
        }
        for (at, version) in versions.iter().enumerate() {
            let next = versions.get(at + 1);
            let relisted =
                |next: &Version| version.def.membership.zip(next.def.membership).is_some_and(|(a, b)| a != b);
            let uncovered = !version.dropped
                && (version.def.membership.is_none() || next.is_some_and(relisted))
                && !reloads[earlier..].iter().any(|time| time.has(version.since));
            if !uncovered || version.since >= to.next || next.is_some_and(|next| next.since < from.next) {
                continue;
            }
            let Some(first) = versions.iter().find(|version| version.def.membership.is_some()) else {
                exposed.extend((exposed.last() != Some(&table.oid)).then_some(table.oid));
                continue;
            };
            if version.since < first.since && was_empty(view, versions, first)? {
                continue;
            }
            let reason = version.def.obstacle.as_deref().unwrap_or("it was not listed with REPLICA IDENTITY FULL");
            let since = time::format(version.time);
            let until = next.map_or("now".into(), |next| time::format(next.time));
            return Err(Error::refused(Code::Gap, format!("{} was not protected all the way", table.qualified()))
                .detail(format!("its changes from {since} until {until} are not in the journal: {reason}"))
                .hint(format!(
                    "leave it out with {}, or start from a later copy",
                    keywords::except_table(&table.qualified())
                )));
        }
    }
    Ok(Coverage { exposed, reloads })
}
