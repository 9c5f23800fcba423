//! `--migration`, `--deploy` and `--back-to`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::deploys::Deploys;
use super::earlier::applied_before;
use super::records::Migration;
use super::tools::version_tables;
use crate::error::{Code, Error, Result};
use crate::journal::{View, Window};
use crate::model::{ChangeSet, EventId, Oid, Xid, words};
use crate::select::selection::Selection;

pub struct Chosen {
    pub xids: BTreeSet<Xid>,
    /// The migrations' names, oldest first.
    pub names: Vec<String>,
    pub warnings: Vec<String>,
}

type Places = BTreeSet<usize>;

fn listed(xids: &BTreeSet<Xid>) -> String {
    xids.iter().map(Xid::to_string).collect::<Vec<_>>().join(",")
}

fn groups(unclear: &BTreeMap<String, BTreeSet<Xid>>) -> impl Iterator<Item = String> {
    unclear.iter().map(|(what, xids)| {
        format!("{}: {what} ({})", words::count(xids.len() as u64, "transaction"), words::list(xids))
    })
}

impl Deploys<'_> {
    fn places(&self, is_it: impl Fn(&Migration) -> bool) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.migrations.all.len()).filter(move |at| is_it(self.migration(*at)))
    }

    fn unknown(&self, noun: &str, typed: &str) -> Error {
        let all = &self.migrations.all;
        let detail = match all.is_empty() {
            false => format!("the journal has, newest first: {}", words::list(all.iter().rev().map(Migration::name))),
            true if version_tables(self.migrations.view).is_empty() => {
                "no protected table is the version table of a known tool; `serve --version-table` names another".into()
            }
            true => "no migration has been recorded since protection began".into(),
        };
        let hint = words::suggest(
            typed,
            all.iter().flat_map(|own| &own.names).map(String::as_str),
            "`walback migrations` lists them; other work is found with `walback log --op ddl`, and selected with --xid",
        );
        Error::usage(Code::UnknownMigration, format!("there is no {noun} {typed} in the journal"))
            .detail(detail)
            .hint(hint)
    }

    /// Its last run in each version table, since each tenant's schema may have one. Empty if there is none.
    fn named(&self, typed: &str) -> Result<Places> {
        let has_name = |own: &Migration| !own.is_down && own.names.iter().any(|name| name == typed);
        let mut found: Vec<usize> = self.places(has_name).collect();
        if found.is_empty() && typed == "last" {
            let name = self.migrations.all.last().map(Migration::name);
            found = self.places(|own| Some(own.name()) == name).collect();
        }
        let names: BTreeSet<&String> = found.iter().map(|at| self.migration(*at).name()).collect();
        if names.len() > 1 {
            return Err(Error::usage(Code::AmbiguousMigration, format!("several migrations are called {typed}"))
                .detail(words::list(names))
                .hint("name one of these"));
        }
        let last: BTreeMap<Oid, usize> = found.into_iter().map(|at| (self.migration(at).table, at)).collect();
        Ok(last.into_values().collect())
    }

    fn one(&self, typed: &str) -> Result<Places> {
        Some(self.named(typed)?).filter(|found| !found.is_empty()).ok_or_else(|| self.unknown("migration", typed))
    }

    fn deploy(&self, typed: &str) -> Result<Places> {
        let id = typed.parse().ok().map(|xid| self.migrations.view.widen(xid));
        let found = match self.all.iter().find(|deploy| Some(self.id(deploy)) == id) {
            None if typed == "last" => self.all.last(),
            None => self.named(typed)?.last().map(|at| self.of(*at)),
            found => found,
        };
        Ok(found.ok_or_else(|| self.unknown("deploy", typed))?.clone().collect())
    }

    /// The first migration of each version table that had this one before the journal began.
    fn first_after_older(&self, typed: &str) -> Result<Places> {
        let firsts: BTreeMap<Oid, usize> =
            self.places(|_| true).rev().map(|at| (self.migration(at).table, at)).collect();
        let mut found = Places::new();
        for first in firsts.into_values() {
            let applied = applied_before(self.migrations.view, self.migration(first))?;
            let matching: Vec<usize> =
                (0..applied.len()).filter(|at| applied[*at].iter().any(|own| own == typed)).collect();
            let at = match matching[..] {
                [] => continue,
                [at] => at,
                _ => {
                    return Err(Error::usage(
                        Code::AmbiguousMigration,
                        format!("several migrations are called {typed}"),
                    )
                    .detail(words::list(matching.iter().map(|at| &applied[*at][0])))
                    .hint("name one of these"));
                }
            };
            // Django orders the migrations of each app by themselves.
            let app = |names: &[String]| {
                let is_django = self.migration(first).tool.name == "Django";
                is_django.then(|| names[0].split('.').next().unwrap_or_default().to_owned())
            };
            let between: Vec<&String> = applied[at + 1..]
                .iter()
                .filter(|names| app(names) == app(&applied[at]))
                .map(|names| &names[0])
                .collect();
            if let Some(last) = between.last() {
                return Err(Error::refused(Code::BeforeProtection, format!("the journal does not go back to {typed}"))
                    .detail(format!("these came after it, and before the journal begins: {}", words::list(&between)))
                    .hint(format!("the furthest is --back-to {}", crate::model::keywords::shell_word(last))));
            }
            found.insert(first);
        }
        Ok(found)
    }

    fn after(&self, typed: &str) -> Result<Places> {
        let named = self.named(typed)?;
        let mut starts: BTreeMap<Oid, usize> = BTreeMap::new();
        if named.is_empty() {
            starts.extend(self.first_after_older(typed)?.into_iter().map(|at| (self.migration(at).table, at)));
        }
        starts.extend(named.iter().map(|at| (self.migration(*at).table, at + 1)));
        if starts.is_empty() {
            return Err(self.unknown("migration", typed));
        }
        for own in named.iter().map(|at| self.migration(*at)) {
            let shares = |next: &Migration| next.event > own.event && next.records[0].xid == own.last_record().xid;
            if let Some(next) = self.migrations.all.iter().find(|next| next.table == own.table && shares(next)) {
                return Err(Error::refused(Code::SharedTransaction, format!("the database never was at {typed}"))
                    .detail(format!("{} ran in one transaction with {}", own.name(), next.name()))
                    .hint(format!(
                        "take both back with --deploy {}, and migrate up to {typed} again",
                        self.id(self.of(starts[&own.table]))
                    )));
            } else if own.is_undone {
                return Err(Error::refused(Code::AlreadyUndone, format!("{} is undone itself", own.name()))
                    .hint("name a migration that is applied"));
            }
        }
        let is_later = |at: &usize| starts.get(&self.migration(*at).table).is_some_and(|start| at >= start);
        let later: Places = self.places(|_| true).filter(is_later).collect();
        if later.is_empty() {
            return Err(Error::refused(Code::NothingSelected, format!("no migration came after {typed}"))
                .hint("`walback migrations` lists them"));
        }
        let in_force: Places = later.iter().copied().filter(|at| !self.migration(*at).is_undone).collect();
        Ok(if in_force.is_empty() { later } else { in_force })
    }

    /// The transactions of these migrations. `is_run` says that all the work of their runs is meant.
    fn gather(&self, places: &Places, include_unclear: bool, is_run: bool) -> Result<Chosen> {
        let view = self.migrations.view;
        let mut names: Vec<String> = Vec::new();
        for name in places.iter().map(|at| self.migration(*at).name()) {
            names.extend((!names.contains(name)).then(|| name.clone()));
        }
        let subject = format!("migration{} {}", if names.len() == 1 { "" } else { "s" }, words::list(&names));
        let (mut xids, mut warnings, mut usual) = (BTreeSet::new(), Vec::new(), 0);
        let mut unclear: BTreeMap<String, BTreeSet<Xid>> = BTreeMap::new();
        for &at in places {
            let mut work = self.work(at)?;
            if !places.contains(&(at + 1)) || self.of(at).end == at + 1 {
                let ends_run = is_run && self.of(at).end == at + 1;
                let runner = self.of(at).clone().rev().find_map(|own| self.runner(own)).filter(|_| ends_run);
                work.unclear.extend(self.migrations.aftermath(at, runner)?);
            }
            xids.extend(work.xids);
            usual += work.usual;
            work.unclear.into_iter().for_each(|(what, own)| unclear.entry(what).or_default().extend(own));
            if work.is_cut {
                let error = view.horizon().refusal(&format!("{subject} may have begun before the journal does"));
                return Err(error.hint(format!("to undo the part that is left, select with --xid {}", listed(&xids))));
            }
        }
        for at in self.places(|own| own.begins_next) {
            let is_shared = self.of(at).end > at + 1 && places.contains(&at) != places.contains(&(at + 1));
            if is_shared && self.migration(at + 1).table == self.migration(at).table {
                let (first, second) = (self.migration(at).name(), self.migration(at + 1).name());
                let xid = self.migration(at).last_record().xid;
                return Err(Error::refused(
                    Code::SharedTransaction,
                    format!("{first} and {second} cannot be told apart"),
                )
                .detail(format!("transaction {xid} holds the row of the first and the start of the second"))
                .hint(format!("take both back with --deploy {}", self.id(self.of(at)))));
            }
        }
        unclear.retain(|_, own| {
            own.retain(|xid| !xids.contains(xid));
            !own.is_empty()
        });
        if !unclear.is_empty() && !include_unclear {
            let title = format!("the journal cannot tell which transactions make up {subject}");
            let candidates = groups(&unclear).take(20).map(|group| format!("\n  {group}")).collect::<String>();
            return Err(Error::refused(Code::MigrationUnclear, title)
                .detail(format!("it surely has {}; candidates for the rest:{candidates}", words::list(&xids)))
                .hint(format!(
                    "take them in with --include-unclear, and leave out any that is not its own with --except xid=XID; \
                     or select with --xid {} and those that belong to it",
                    listed(&xids)
                )));
        }
        warnings.extend(groups(&unclear).take(20).map(|group| format!("taken in as unclear: {group}")));
        if usual > 0 {
            let others = words::count(usual, "other transaction");
            warnings.push(format!("{others} from the time of {subject} look like the application's, and stay"));
        }
        let shares = |at: &usize| !places.contains(at) && xids.contains(&self.migration(*at).records[0].xid);
        let others: BTreeSet<&String> =
            self.places(|_| true).filter(shares).map(|at| self.migration(at).name()).collect();
        if !others.is_empty() {
            warnings
                .push(format!("{subject} ran in one transaction with {}, which is undone too", words::list(others)));
        }
        let tables: BTreeSet<Oid> = places.iter().map(|at| self.migration(*at).table).collect();
        if tables.len() > 1 {
            let tables = words::list(tables.iter().map(|table| view.catalog().name(*table)));
            warnings.push(format!("{subject} is recorded in {tables}, and is undone for all of them"));
        }
        xids.extend(unclear.into_values().flatten());
        Ok(Chosen { xids, names, warnings })
    }
}

/// `None` if the selection names no migration.
pub fn choose(view: &View, selection: &Selection) -> Result<Option<Chosen>> {
    let Selection { migration, deploy, back_to, include_unclear, .. } = selection;
    if !selection.names_migrations() {
        return match include_unclear {
            true => Err(Error::usage(Code::Usage, "--include-unclear needs a migration")
                .hint("add --migration, --deploy or --back-to")),
            false => Ok(None),
        };
    }
    let deploys = Deploys::read(view)?;
    let union = |typed: &[String], find: &dyn Fn(&str) -> Result<Places>| -> Result<Option<Places>> {
        let found = typed.iter().map(|typed| find(typed.trim())).collect::<Result<Vec<_>>>()?;
        Ok(found.into_iter().reduce(|a, b| &a | &b))
    };
    let each = [
        union(migration, &|typed| deploys.one(typed))?,
        union(deploy, &|typed| deploys.deploy(typed))?,
        union(back_to, &|typed| deploys.after(typed))?,
    ];
    let places = each.into_iter().flatten().reduce(|a, b| &a & &b).unwrap_or_default();
    deploys.gather(&places, *include_unclear, migration.is_empty()).map(Some)
}

/// What `--back-to` would take of all that was recorded among these events, with the tool's care of its own tables.
/// `None` if nothing was recorded.
pub fn recorded_within(view: &View, events: Range<EventId>, include_unclear: bool) -> Result<Option<BTreeSet<Xid>>> {
    let deploys = Deploys::read(view)?;
    let places: Places = deploys.places(|own| events.contains(&own.event)).collect();
    if places.is_empty() {
        return Ok(None);
    }
    let mut xids = deploys.gather(&places, include_unclear, true)?.xids;
    for entry in view.entries(Window { events, ..Window::default() })? {
        let txn = entry?.txn;
        let has_work = txn.tables().next().is_some() || txn.schema_changes().next().is_some();
        xids.extend((has_work && deploys.migrations.is_bookkeeping(&txn)).then_some(txn.xid));
    }
    Ok(Some(xids))
}

/// If the changes take a version row away while later ones stay: the refusal, and a selection that takes those too.
pub fn out_of_order(view: &View, changes: &ChangeSet) -> Result<Option<(Error, Selection)>> {
    let deploys = Deploys::read(view)?;
    let all = &deploys.migrations.all;
    let is_applied = |at: &usize| {
        let own = &all[*at];
        let gone = format!("down from {}", own.name());
        let takes_it_down = |later: &Migration| later.table == own.table && !later.is_undone && *later.name() == gone;
        !own.is_down && !own.is_undone && !all[*at..].iter().any(takes_it_down)
    };
    let (taken, left): (Vec<usize>, Vec<usize>) =
        (0..all.len()).filter(is_applied).partition(|at| changes.touches(all[*at].event));
    let follows = |earlier: usize, later: usize| earlier < later && all[earlier].table == all[later].table;
    let Some(&first) = taken.iter().find(|at| left.iter().any(|later| follows(**at, *later))) else { return Ok(None) };
    let staying: Vec<&String> = left.iter().filter(|later| follows(first, **later)).map(|at| all[*at].name()).collect();

    let is_before = |at: &&usize| follows(**at, first) && all[**at].last_record().xid != all[first].records[0].xid;
    let mut base = left.iter().rfind(is_before).map(|at| all[*at].name().clone());
    if let Some(oldest) = all.iter().find(|own| own.table == all[first].table).filter(|_| base.is_none()) {
        base = applied_before(view, oldest)?.pop().map(|names| names[0].clone());
    }
    let (wider, way) = match base {
        Some(base) => {
            let way = format!("--back-to {}", crate::model::keywords::shell_word(&base));
            (Selection { back_to: vec![base], ..Selection::default() }, way)
        }
        None => {
            let migration = [all[first].name()].into_iter().chain(staying.iter().copied()).cloned().collect();
            (Selection { migration, ..Selection::default() }, "--migration for each".into())
        }
    };
    let error = Error::refused(Code::OutOfOrder, format!("migrations after {} stay applied", all[first].name()))
        .detail(format!("most tools then refuse to run, or skip it for good; later: {}", words::list(staying)))
        .hint(format!(
            "take them all back with {way}; if just this is meant, add --out-of-order or --keep-version-row"
        ));
    Ok(Some((error, wider)))
}
