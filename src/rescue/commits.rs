//! The part of a selection that chooses commits, which a rescue applies to the WAL.

use chrono::{DateTime, Utc};

use super::wal::Committed;
use crate::error::{Code, Error, Result};
use crate::jobs::PlanRequest;
use crate::model::{Lsn, Xid, time, words};
use crate::select::Selection;

#[derive(Clone, Default)]
pub struct Commits {
    pub since: Option<DateTime<Utc>>,
    pub until: Option<DateTime<Utc>>,
    pub from_lsn: Option<Lsn>,
    pub to_lsn: Option<Lsn>,
    pub xids: Vec<Xid>,
    pub from_xids: Vec<Xid>,
    pub to_xids: Vec<Xid>,
    /// Those of the three lists that have been met.
    met: Vec<Xid>,
}

/// An id is given with or without its epoch. A row's `xmin` may be that of a subtransaction.
fn is_named(txn: &Committed, xid: Xid) -> bool {
    xid == txn.xid
        || u32::try_from(xid.0).is_ok_and(|short| short == txn.xid.0 as u32 || txn.subtransactions.contains(&short))
}

impl Commits {
    /// Takes those fields out of a selection, whose times have been pinned.
    fn take(selection: &mut Selection) -> Result<Self> {
        fn each<T>(field: &mut Vec<String>, read: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
            std::mem::take(field).iter().map(|typed| read(typed)).collect()
        }
        let xids = |field: &mut Vec<String>| {
            let lists =
                each(field, |typed| typed.split(',').filter(|own| !own.trim().is_empty()).map(str::parse).collect());
            lists.map(|lists: Vec<Vec<Xid>>| lists.concat())
        };
        let commits = Self {
            since: each(&mut selection.since, |typed| Ok(time::past(typed)?.first))?.into_iter().min(),
            until: each(&mut selection.until, |typed| Ok(time::past(typed)?.last))?.into_iter().max(),
            from_lsn: each(&mut selection.from_lsn, str::parse)?.into_iter().min(),
            to_lsn: each(&mut selection.to_lsn, str::parse)?.into_iter().max(),
            xids: xids(&mut selection.xid)?,
            from_xids: xids(&mut selection.from_xid)?,
            to_xids: xids(&mut selection.to_xid)?,
            met: Vec::new(),
        };
        let (table, column, op, r#where) = Default::default();
        let others = Selection { table, column, op, r#where, ..selection.clone() }.to_pairs();
        if !others.is_empty() {
            let flags = words::list(others.iter().map(|(name, _)| format!("--{}", name.replace('_', "-"))));
            return Err(Error::refused(Code::UnknownField, format!("a rescue cannot select by {flags}"))
                .detail("only a journal records that")
                .hint("find the transactions with --list, and name them with --xid"));
        }
        if commits.since.zip(commits.until).is_some_and(|(a, b)| a > b)
            || commits.from_lsn.zip(commits.to_lsn).is_some_and(|(a, b)| a > b)
        {
            return Err(Error::usage(Code::EmptyRange, "the range ends before it begins").hint("exchange its ends"));
        }
        Ok(commits)
    }

    /// Leaves in the request what chooses rows. Returns the commits that it names, and those that it leaves out.
    pub fn split(request: &mut PlanRequest) -> Result<(Self, Vec<Self>)> {
        let mut excepted = Vec::new();
        for group in &mut request.except {
            let commits = Self::take(group)?;
            if !commits.is_empty() && !group.is_empty() {
                return Err(Error::usage(Code::BadGroup, "a rescue cannot leave out a part of some transactions")
                    .hint("let each --except name either transactions or tables, columns and rows"));
            }
            excepted.extend((!commits.is_empty()).then_some(commits));
        }
        request.except.retain(|group| !group.is_empty());
        Ok((Self::take(&mut request.select)?, excepted))
    }

    pub fn has_start(&self) -> bool {
        self.since.is_some() || self.from_lsn.is_some() || !self.xids.is_empty() || !self.from_xids.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        !self.has_start() && self.until.is_none() && self.to_lsn.is_none() && self.to_xids.is_empty()
    }

    /// The ids that it names and has not met.
    pub fn unmet(&self) -> impl Iterator<Item = Xid> {
        self.xids.iter().chain(&self.from_xids).chain(&self.to_xids).copied().filter(|xid| !self.met.contains(xid))
    }

    fn has_met_all(&self, xids: &[Xid]) -> bool {
        !xids.is_empty() && xids.iter().all(|xid| self.met.contains(xid))
    }

    /// Whether it can take no transaction after one that committed at this time.
    pub fn is_over(&self, last_commit: Option<DateTime<Utc>>) -> bool {
        // Commits are not quite in the order of their times.
        let is_late = |(until, last): (DateTime<Utc>, DateTime<Utc>)| last > until + chrono::TimeDelta::seconds(2);
        self.has_met_all(&self.xids)
            || self.has_met_all(&self.to_xids)
            || self.until.zip(last_commit).is_some_and(is_late)
    }

    /// Must be shown every transaction, in the order of their commits.
    pub fn takes(&mut self, txn: &Committed) -> bool {
        let had_ended = self.has_met_all(&self.to_xids);
        let named: Vec<Xid> = self.unmet().filter(|xid| is_named(txn, *xid)).collect();
        self.met.extend(&named);
        !had_ended
            && (self.xids.is_empty() || self.xids.iter().any(|xid| named.contains(xid)))
            && (self.from_xids.is_empty() || self.from_xids.iter().any(|xid| self.met.contains(xid)))
            && self.since.is_none_or(|since| txn.time >= since)
            && self.until.is_none_or(|until| txn.time <= until)
            && self.from_lsn.is_none_or(|from| txn.lsn >= from)
            && self.to_lsn.is_none_or(|to| txn.lsn <= to)
    }
}
