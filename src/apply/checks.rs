//! Checks constraints against the database as it will be: the live rows that stay, plus the staged ones.
//!
//! They run before anything is written, so a preview can tell what would fail, and a policy can yield row by row.

use roaring::RoaringBitmap;

use super::metadata::{Constraint, ConstraintKind, Side, printed};
use super::stage::{Stage, Table, ints};
use crate::error::Result;
use crate::model::run_as::RunAs;
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{Catalog, Oid, Value};
use crate::postgres::Session;
use crate::repair::{Conflict, ConflictKind, ForeignKey, ValueChange};
use crate::spill::RowId;

/// For so many rows of one violation the later transaction is looked up at a time.
const CLUES: usize = 50_000;

pub struct Violation {
    pub conflict: Conflict,
    pub rows: RoaringBitmap,
    pub clues: Vec<(RowId, ValueChange)>,
    /// It is the table's key that is taken.
    pub on_key: bool,
    /// The table of the rows, and the one on the other side of a foreign key.
    pub tables: (Oid, Option<Oid>),
}

/// One constraint of one table, and the SQL for it.
struct Check<'a> {
    stage: &'a Stage,
    table: &'a Table,
    constraint: &'a Constraint,
}

fn elements(side: &Side) -> Sql {
    let listed: Sql =
        side.elements.iter().enumerate().map(|(at, element)| sql!("{element} as e{at}, ", element, at)).collect();
    sql!("{listed}{} as vals", printed(side.columns.iter().map(|name| quote(name))), listed)
}

fn conditions(conditions: [&Option<Sql>; 2]) -> Sql {
    conditions.into_iter().flatten().map(|condition| sql!(" and ({condition})", condition)).collect()
}

/// The live rows on one side.
fn live(side: &Side) -> Sql {
    let filter = conditions([&side.predicate, &None]);
    sql!("(select tableoid as rel, ctid as tid, {} from {} where true{filter})", elements(side), side.relation, filter)
}

impl Table {
    /// A NOT NULL that no repair comes near is not worth a scan of the stage.
    pub(super) fn surely_meets(&self, constraint: &Constraint) -> bool {
        let is_filled = |name: &String| self.shape.position(name).is_some_and(|at| self.filled[at]);
        constraint.kind == ConstraintKind::Check
            && constraint.is_not_null()
            && constraint.own.columns.iter().all(is_filled)
    }
}

impl<'a> Check<'a> {
    fn other(&self) -> &'a Side {
        self.constraint.other.as_ref().expect("a foreign key has two sides")
    }

    fn staged(&self, side: &Side) -> Option<&'a Table> {
        self.stage.active().find(|table| table.shape.oid == side.root)
    }

    fn run_as(&self) -> RunAs {
        self.table.checker(self.constraint, self.constraint.other.as_ref().and_then(|other| self.staged(other)))
    }

    /// The staged rows that bring new values to one side.
    fn wanted(&self, side: &Side) -> Option<Sql> {
        let table = self.staged(side).filter(|table| table.supplies(side))?;
        Some(sql!(
            "(select walback_n as n, walback_op as op, {} from (select *{} from {} s where walback_op <> 'd' and {}) s where true{})",
            elements(side),
            table.metadata.generated(|name| side.columns.contains(name)),
            table.staged_rows(),
            table.touches("s", &table.metadata.inputs(&table.shape, side)),
            conditions([&side.scope, &side.predicate])
        ))
    }

    /// `TABLE g … CONDITION`: the location `g` is the live row `alias`, and its repair takes that row's values away.
    fn leaving(&self, side: &Side, alias: &'static str, keyword: &'static str) -> Option<Sql> {
        let table = self.staged(side).filter(|table| !table.deletes.is_empty() || table.alters(side))?;
        let touches = table.touches("g", &table.metadata.inputs(&table.shape, side));
        Some(sql!(
            "{} g {keyword} g.walback_rel = {alias}.rel and g.walback_tid = {alias}.tid and {touches}",
            table.locations(),
            keyword,
            alias,
            touches
        ))
    }

    fn stays(&self, side: &Side, alias: &'static str) -> Sql {
        self.leaving(side, alias, "where")
            .map_or("true".into(), |leaving| sql!("not exists (select from {leaving})", leaving))
    }

    fn meet(&self, left: &'static str, right: &'static str) -> Sql {
        let pair = |(at, operator): (usize, &Sql)| match self.constraint.nulls_equal {
            // Arrays take NULLs for equal, and can still be hashed.
            true => sql!("array[{left}.e{at}] = array[{right}.e{at}]", left, at, right),
            false => sql!("{left}.e{at} {operator} {right}.e{at}", left, at, operator, right),
        };
        self.constraint.operators.iter().enumerate().map(pair).joined(" and ")
    }

    /// For a foreign key with a PERIOD: whether the parents that will be there span the whole period of the row `child`.
    fn is_covered(&self, child: &'static str, parent: &Side, lock: &'static str) -> Sql {
        let period = parent.elements.len() - 1;
        let meet = self.meet("p", child);
        let restored = self
            .wanted(parent)
            .map(|wanted| sql!(" union all select p.e{period} from {wanted} p where {meet}", period, wanted, meet));
        sql!(
            "coalesce({child}.e{period} operator(pg_catalog.<@) (select pg_catalog.range_agg(e) from (
   select * from (select p.e{period} from {} p where {meet} and {}{lock}) staying{}) parents(e)), false)",
            live(parent),
            self.stays(parent, "p"),
            restored.unwrap_or_default(),
            child,
            period,
            meet,
            lock
        )
    }

    /// Sorting a key of one integer tells several times sooner than a join that no two rows want the same.
    fn only_with_duplicates(&self) -> Option<Sql> {
        let Constraint { own, nulls_equal, plain, .. } = self.constraint;
        let is_integer = matches!(&own.columns[..], [name] if self.table.metadata.column(name).is_integer());
        let is_usual = *plain && !nulls_equal && self.constraint.is_by_equality();
        if !is_integer || !is_usual {
            return None;
        }
        let wanted = self.wanted(own)?;
        Some(sql!(" where (select pg_catalog.count(distinct e0) < pg_catalog.count(e0) from {wanted} w)", wanted))
    }

    /// Selects the row and the values in the way, for each violation. `None` if no repair can cause one.
    fn violations_sql(&self, lock: &'static str) -> Option<Sql> {
        let own = &self.constraint.own;
        Some(match self.constraint.kind {
            ConstraintKind::Check => {
                sql!("select w.n, null::text[] from {} w where w.e0 is false", self.wanted(own)?)
            }
            ConstraintKind::Unique => sql!(
                "select w.n, l.vals from {wanted} w join {} l on {meet} where {}
union all select w.n, l.vals from {wanted} w join {wanted} l on {meet} and l.n > w.n{}",
                live(own),
                self.stays(own, "l"),
                self.only_with_duplicates().unwrap_or_default(),
                wanted = self.wanted(own)?,
                meet = self.meet("l", "w")
            ),
            ConstraintKind::References if self.constraint.temporal => sql!(
                "select w.n, w.vals from {} w where pg_catalog.num_nulls({}) = 0 and not {}",
                self.wanted(own)?,
                (0..own.elements.len()).map(|at| sql!("w.e{at}", at)).joined(", "),
                self.is_covered("w", self.other(), lock)
            ),
            ConstraintKind::Referenced if self.constraint.temporal => sql!(
                "select distinct g.walback_n, c.vals from {} o join {} join {} c on {} where {} and not {}",
                live(own),
                self.leaving(own, "o", "on")?,
                live(self.other()),
                self.meet("o", "c"),
                self.stays(self.other(), "c"),
                self.is_covered("c", own, "")
            ),
            ConstraintKind::References => {
                let parent = self.other();
                let meet = self.meet("p", "w");
                let all: Vec<_> = (0..own.elements.len()).map(|at| sql!("w.e{at}", at)).collect();
                let exempt = if self.constraint.match_full { all.len() } else { 1 };
                let restored = self
                    .wanted(parent)
                    .map(|wanted| sql!(" and not exists (select from {wanted} p where {meet})", wanted, meet));
                sql!(
                    "select w.n, w.vals from {} w where pg_catalog.num_nulls({}) < {exempt}{}
  and not exists (select from {} p where {meet} and {}{lock})",
                    self.wanted(own)?,
                    all.joined(", "),
                    restored.unwrap_or_default(),
                    live(parent),
                    self.stays(parent, "p"),
                    exempt,
                    meet,
                    lock
                )
            }
            ConstraintKind::Referenced => {
                let handed_on = self.wanted(own).map(|wanted| {
                    sql!(" and not exists (select from {wanted} w where {})", self.meet("w", "c"), wanted)
                });
                sql!(
                    "select distinct g.walback_n, c.vals from {} p join {} join {} c on {} where {}{}",
                    live(own),
                    self.leaving(own, "p", "on")?,
                    live(self.other()),
                    self.meet("p", "c"),
                    self.stays(self.other(), "c"),
                    handed_on.unwrap_or_default()
                )
            }
        })
    }

    /// Selects pairs of rows of which the second must be repaired before the first, or with it.
    fn needs_sql(&self) -> Vec<Sql> {
        let own = &self.constraint.own;
        let pairs = match self.constraint.kind {
            ConstraintKind::Check => vec![],
            ConstraintKind::Unique => vec![self.handovers_sql("true")],
            ConstraintKind::References => {
                vec![self.wanted(own).zip(self.wanted(self.other())).map(|(child, parent)| {
                    sql!("select c.n, p.n from {child} c join {parent} p on {}", self.meet("p", "c"), child, parent)
                })]
            }
            ConstraintKind::Referenced => {
                let Some(leaving) = self.leaving(own, "p", "on") else { return vec![] };
                let parents = sql!("(select g.walback_n as n, p.* from {} p join {leaving}) p", live(own), leaving);
                let children = sql!("{parents} join {} c on {}", live(self.other()), self.meet("p", "c"), parents);
                vec![
                    self.leaving(self.other(), "c", "on")
                        .map(|child| sql!("select p.n, g.walback_n from {children} join {child}", children, child)),
                    self.wanted(own).map(|heir| {
                        sql!(
                            "select distinct p.n, w.n from {children} join {heir} w on {}",
                            self.meet("w", "c"),
                            children,
                            heir
                        )
                    }),
                ]
            }
        };
        pairs.into_iter().flatten().collect()
    }

    /// Pairs of a row and the row that now holds the unique value that it wants.
    fn handovers_sql(&self, only: &'static str) -> Option<Sql> {
        let own = &self.constraint.own;
        let wanted = self.wanted(own)?;
        let leaving = self.leaving(own, "l", "on")?;
        let live = live(own);
        let meet = self.meet("l", "w");
        Some(sql!(
            "select w.n, g.walback_n from {wanted} w join {live} l on {meet} join {leaving} where g.walback_n <> w.n and {only}",
            wanted,
            live,
            meet,
            leaving,
            only
        ))
    }

    fn conflict(&self, catalog: &Catalog) -> Conflict {
        let kind = match self.constraint.kind {
            ConstraintKind::Unique => ConflictKind::ValueTaken,
            ConstraintKind::Check => ConflictKind::CheckFails,
            ConstraintKind::References => ConflictKind::ParentGone,
            ConstraintKind::Referenced => ConflictKind::StillReferenced,
        };
        Conflict {
            constraint: Some(self.constraint.name.clone()),
            other_table: self.constraint.other.as_ref().map(|other| catalog.name(other.root)),
            columns: self.table.metadata.inputs(&self.table.shape, &self.constraint.own),
            ..Conflict::new(kind)
        }
    }

    fn clue(&self, values: Vec<Option<String>>) -> ValueChange {
        let side = self.constraint.other.as_ref().unwrap_or(&self.constraint.own);
        let values: Vec<Value> =
            values.iter().map(|text| Some(self.table.shape.encoding.value(text.as_ref()?))).collect();
        ValueChange {
            table: side.root,
            columns: side.columns.clone(),
            values,
            arrived: self.constraint.kind != ConstraintKind::References,
        }
    }
}

impl Stage {
    fn checks(&self) -> impl Iterator<Item = Check<'_>> {
        self.active().flat_map(move |table| {
            table.metadata.in_force().map(move |constraint| Check { stage: self, table, constraint })
        })
    }

    /// `lock` is the locking clause for the parents of restored rows, which must not vanish before our commit.
    pub fn violations(&self, session: &Session, catalog: &Catalog, lock: &'static str) -> Result<Vec<Violation>> {
        let is_left = |check: &Check| {
            let Constraint { kind, deferrable, own, .. } = check.constraint;
            self.skips_unique_check && *kind == ConstraintKind::Unique && !deferrable && !check.table.alters(own)
        };
        let mut violations = Vec::new();
        for check in self.checks().filter(|check| !is_left(check) && !check.table.surely_meets(check.constraint)) {
            let Some(sql) = check.violations_sql(lock) else { continue };

            let on_key =
                check.table.metadata.key(&check.table.shape).is_some_and(|key| std::ptr::eq(key, check.constraint));
            let mut found = Violation {
                conflict: check.conflict(catalog),
                rows: RoaringBitmap::new(),
                clues: Vec::new(),
                on_key,
                tables: (check.table.shape.oid, check.constraint.other.as_ref().map(|other| other.root)),
            };
            check.run_as().each(session, &sql, &["int", "text[]"], &[], |row| {
                let id = row.get::<_, i32>(0) as RowId;
                found.rows.insert(id);
                let values = if found.clues.len() < CLUES { row.try_get(1).ok().flatten() } else { None };
                found.clues.extend(values.map(|values| (id, check.clue(values))));
                Ok(())
            })?;
            violations.extend((!found.rows.is_empty()).then_some(found));
        }
        Ok(violations)
    }

    /// Each check as its constraint's name and a query that must find nothing.
    pub(super) fn violation_queries(&self) -> impl Iterator<Item = (&str, Sql, RunAs)> {
        self.checks().filter_map(|check| {
            Some((check.constraint.name.as_str(), check.violations_sql(" for key share")?, check.run_as()))
        })
    }

    /// The foreign keys that restored values must satisfy.
    pub fn links(&self, catalog: &Catalog) -> Vec<ForeignKey> {
        let restores = |check: &Check| {
            check.constraint.kind == ConstraintKind::References && check.table.supplies(&check.constraint.own)
        };
        let link = |check: Check| {
            let columns = check
                .constraint
                .own
                .columns
                .iter()
                .map(|name| check.table.shape.position(name))
                .collect::<Option<_>>()?;
            let parent = check.other().root;
            let parent_columns = check.other().columns.clone();
            Some(ForeignKey {
                child: check.table.shape.oid,
                parent,
                parent_columns,
                conflict: Conflict { columns, ..check.conflict(catalog) },
            })
        };
        self.checks().filter(restores).filter_map(link).collect()
    }

    /// Queries for the updates of one table that want a value which another update has yet to give up.
    pub(super) fn update_handovers(&self, table: &Table) -> Vec<Sql> {
        let immediate = |check: &Check| check.constraint.kind == ConstraintKind::Unique && !check.constraint.deferrable;
        let own = self.checks().filter(|check| {
            std::ptr::eq(check.table, table) && immediate(check) && table.alters(&check.constraint.own)
        });
        own.filter_map(|check| check.handovers_sql("w.op = 'u' and g.walback_op = 'u'")).collect()
    }

    /// Records which repairs need which, so that every batch can leave the constraints whole.
    pub fn record_needs(&self, session: &Session) -> Result<()> {
        session
            .run("drop table if exists pg_temp.walback_needs; create temp table walback_needs (n int, first int)")?;
        for check in self.checks() {
            let run_as = check.run_as().lending(["pg_temp.walback_needs".into()]);
            for pairs in check.needs_sql() {
                run_as.execute(session, &sql!("insert into pg_temp.walback_needs {pairs}", pairs), &[])?;
            }
        }
        session.run("create index on pg_temp.walback_needs (n); analyze pg_temp.walback_needs")
    }

    /// The rows, and all that they need in turn.
    pub fn with_needs(session: &Session, rows: &RoaringBitmap) -> Result<RoaringBitmap> {
        let sql = "with recursive needed(n) as (
                     select unnest($1::int[]) union select first from needed join pg_temp.walback_needs using (n))
                   select n from needed";
        Ok(session.column::<i32>(sql, &[&ints(rows)])?.into_iter().map(|id| id as RowId).collect())
    }

    pub fn forget_needs(session: &Session, done: &RoaringBitmap) -> Result<()> {
        session.execute("delete from pg_temp.walback_needs where n = any($1)", &[&ints(done)]).map(drop)
    }
}
