//! `--user` and `--app`, and what the journal cannot tell about them.

use super::filter::Filter;
use crate::error::{Code, Error, Result};
use crate::journal::{View, Window};
use crate::model::{Author, Op, Work, name, words};

#[derive(Clone, Default)]
pub struct Authors {
    roles: Vec<String>,
    /// In the syntax of LIKE.
    applications: Vec<String>,
}

impl Authors {
    pub fn new(roles: &[String], applications: &[String]) -> Self {
        // As it was typed, and as SQL would read it.
        let folded = roles
            .iter()
            .filter_map(|typed| Some(name::parts(typed).ok().filter(|parts| parts.len() == 1)?[0].folded()));
        Self {
            roles: roles.iter().cloned().chain(folded).collect(),
            applications: applications.iter().map(|typed| name::wildcards(typed)).collect(),
        }
    }

    pub fn is_anyone(&self) -> bool {
        self.roles.is_empty() && self.applications.is_empty()
    }

    pub fn admit(&self, author: Option<&Author>) -> bool {
        let Some(author) = author else { return self.is_anyone() };
        (self.roles.is_empty() || self.roles.iter().any(|role| *role == author.role || author.acting_as.contains(role)))
            && (self.applications.is_empty()
                || self.applications.iter().any(|pattern| name::like(pattern, &author.application)))
    }
}

/// Refuses to select row changes by author if the journal knows none, and warns if it knows only some.
pub fn check(view: &View, filter: &Filter) -> Result<Option<String>> {
    if filter.authors.is_anyone() || filter.ops == [Op::Ddl] {
        return Ok(None);
    }
    let is_unnamed = |work: &Work| {
        work.author.is_none() && !work.is_undo && work.op != Op::Ddl && filter.admits_row(work.table, work.op)
    };
    let mut unnamed = 0;
    for span in view.spans(&filter.window)? {
        let span = span?;
        let rows: u64 =
            span.activity.work.iter().filter(|(work, _)| is_unnamed(work)).map(|(_, tally)| tally.rows).sum();
        if rows == 0 || filter.window.covers(&span) && filter.xids.is_none() {
            unnamed += rows;
            continue;
        }
        for txn in view.read(&span, &filter.window)?.into_iter().map(|entry| entry.txn) {
            let is_asked = filter.xids.as_ref().is_none_or(|xids| xids.contains(&txn.xid));
            let work = txn.work().filter(|(table, op, _)| filter.admits_row(*table, *op) && is_asked);
            if txn.known_author().is_none() && txn.mark().is_none() {
                unnamed += work.map(|(.., rows)| rows).sum::<u64>();
            }
        }
    }
    if unnamed == 0 {
        return Ok(None);
    }
    for span in view.spans(&Window::default())?.rev() {
        if span?.activity.work.keys().any(|work| work.author.is_some()) {
            let changes = words::count(unnamed, "change");
            return Ok(Some(format!(
                "--user and --app cannot match {changes} with no known author, such as those from before attribution was on"
            )));
        }
    }
    Err(Error::refused(Code::NoAttribution, "--user and --app cannot select row changes")
        .detail("the WAL does not say who changed a row, and attribution was off")
        .hint("select by time, table or xid; add --op ddl for schema changes, whose author is always known; for later work, run `walback init --attribution`"))
}
