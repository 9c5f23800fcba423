//! Matches staged repairs to their live rows, locks those, and compares each with the journal's image of it.

use roaring::RoaringBitmap;

use super::metadata::{Constraint, ConstraintKind, live_digest};
use super::stage::{Table, among};
use crate::error::Result;
use crate::model::Xid;
use crate::model::run_as::RunAs;
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::postgres::Session;

#[derive(Clone, Copy, PartialEq)]
pub enum Locking {
    /// Under a snapshot or a table lock, where rows cannot move.
    None,
    /// Never waits, so it cannot be part of a deadlock.
    SkipLocked,
    Wait,
}

#[derive(Default)]
pub struct Misses {
    /// The live row is absent, or is not what the journal had.
    pub differing: RoaringBitmap,
    /// Another transaction holds it.
    pub busy: RoaringBitmap,
}

/// The ids in all the arrays that a query selects.
pub(super) fn collect_ids(session: &Session, run_as: &RunAs, sql: &Sql) -> Result<RoaringBitmap> {
    let mut ids = RoaringBitmap::new();
    run_as.each(session, sql, &["int[]"], &[], |found| {
        ids.extend(found.get::<_, Vec<i32>>(0).into_iter().map(|id| id as u32));
        Ok(())
    })?;
    Ok(ids)
}

impl Table {
    /// The stage's columns that tell which row is meant, and how.
    pub(super) fn known_columns(&self) -> Sql {
        let keys: Sql = self.shape.key.iter().map(|column| sql!(", walback_key_{column}", column)).collect();
        sql!("walback_n, walback_op, walback_changed, walback_digest, walback_xid, walback_checked{keys}", keys)
    }

    /// SQL that is true if the live row has the key of the staged row `s`.
    pub(super) fn key_condition(&self) -> Option<Sql> {
        let key = self.metadata.key(&self.shape)?;
        let equal = key.own.elements.iter().zip(&key.operators).map(|(element, operator)| {
            let value = |column: usize| &self.metadata.column(&self.shape.columns[column].name).value;
            let column = self.shape.key.iter().find(|column| element.starts_with(&format!("({})", value(**column))));
            sql!(
                "{element} {operator} s.walback_key_{}",
                column.expect("a key's elements are its columns"),
                element,
                operator
            )
        });
        Some(equal.joined(" and "))
    }

    /// SQL that is true if the live row `t` is what the staged row `s` takes it for. Printing a row for its digest is
    /// slow, so `by_xmin` spares that where the row's writer tells. That holds only in the database itself.
    pub(super) fn sameness(&self, by_xmin: bool) -> Sql {
        // Equal integers print alike, so where only such a key is known, finding the row is all there is to check.
        let is_exact =
            |at| self.shape.key.contains(&at) && self.metadata.column(&self.shape.columns[at].name).is_integer();
        if self.metadata.key(&self.shape).is_some_and(Constraint::is_by_equality) && self.shape.stable().all(is_exact) {
            return "true".into();
        }
        let same = sql!("{} = s.walback_digest", live_digest(&self.shape, false));
        let unwritten = |horizon: Xid| sql!(" or s.walback_checked and age(t.xmin) > age('{}'::xid)", horizon.0 as u32);
        let unwritten = self.checked_before.map(unwritten).unwrap_or_default();
        if by_xmin {
            sql!("case when t.xmin = s.walback_xid{unwritten} then true else {same} end", unwritten, same)
        } else {
            same
        }
    }

    fn staged_sql(&self, subset: &Sql) -> Sql {
        sql!("select {} from {} where walback_op <> 'i' and {subset}", self.known_columns(), self.stage(), subset)
    }

    /// Selects the locations of the staged rows that satisfy `subset`.
    fn matching_sql(&self, subset: &Sql, locking: Locking, by_xmin: bool) -> Sql {
        let relation = &self.metadata.relation;
        let digest = live_digest(&self.shape, false);
        let staged = self.staged_sql(subset);
        let (source, condition) = match self.key_condition() {
            Some(condition) => (staged, condition),
            // A multiset: the first repair of an image takes its first live copy, the second the second.
            None => (
                sql!(
                    "with staged as (select *, row_number() over (partition by walback_digest) as walback_copy from ({staged}) s)
  select * from staged join (
    select *, row_number() over (partition by walback_digest) as walback_copy
    from (select t.tableoid as walback_rel, t.ctid as walback_tid, {digest} as walback_digest from {relation} t offset 0) l
    where walback_digest in (select walback_digest from staged)
      and not exists (select from {locations} g where (g.walback_rel, g.walback_tid) = (l.walback_rel, l.walback_tid))
  ) l using (walback_digest, walback_copy)",
                    locations = self.locations(),
                    staged,
                    digest,
                    relation
                ),
                "t.tableoid = s.walback_rel and t.ctid = s.walback_tid".into(),
            ),
        };
        // The weaker lock lets the application go on inserting children of these rows.
        let keyish = |kind| matches!(kind, ConstraintKind::Unique | ConstraintKind::Referenced);
        let strong =
            !self.deletes.is_empty() || self.metadata.in_force().any(|key| keyish(key.kind) && self.alters(&key.own));
        let mode = if strong { "update" } else { "no key update" };
        let lock = match locking {
            Locking::None => Sql::new(),
            Locking::SkipLocked => sql!(" for {mode} of t skip locked", mode),
            Locking::Wait => sql!(" for {mode} of t", mode),
        };
        sql!(
            "select s.walback_n, s.walback_op, s.walback_changed, t.tableoid, t.ctid, {}
from {relation} t join ({source}) s on {condition}{lock}",
            self.sameness(by_xmin),
            relation,
            source,
            condition,
            lock
        )
    }

    /// Lists the location of every row, in a table that nobody is writing.
    pub(super) fn list_sql(&self, by_xmin: bool) -> Sql {
        sql!("insert into {}\n{}", self.locations(), self.matching_sql(&"true".into(), Locking::None, by_xmin))
    }

    /// A rewrite has moved every row. The table is locked, so each is known by its digest alone.
    pub fn relocate_sql(&self) -> Sql {
        let numbered = "select *, row_number() over (partition by walback_digest) as walback_copy from";
        let reader = RunAs::named_tables(&[&self.shape.quoted_name], false).lending(self.temporary_tables());
        reader.script(&sql!(
            "update {} g set walback_rel = l.walback_rel, walback_tid = l.walback_tid
from ({numbered} (select walback_n, walback_digest from {} where walback_op <> 'i') s) s left join (
  {numbered} (select t.tableoid as walback_rel, t.ctid as walback_tid, {} as walback_digest from {} t offset 0) l
) l using (walback_digest, walback_copy) where s.walback_n = g.walback_n",
            self.locations(),
            self.stage(),
            live_digest(&self.shape, true),
            self.relation(),
            numbered
        ))
    }

    /// For a plan that knows only the cells that it writes: gives each staged update what its located row has in the
    /// other columns of a constraint, and adds its differences to what the row holds.
    pub fn complete(&self, session: &Session) -> Result<()> {
        let altered = self.metadata.in_force().filter(|constraint| self.alters(&constraint.own));
        let shared: Vec<usize> = altered
            .map(|c| self.metadata.inputs(&self.shape, &c.own))
            .filter(|inputs| inputs.len() > 1)
            .flatten()
            .collect();
        let set = |at: &usize| {
            let column_plan = &self.shape.column_plans[*at];
            let name = quote(&self.shape.columns[*at].name);
            let own = sql!("t.{name}::{}", self.metadata.column(&column_plan.name).r#type, name);
            let sum = sql!(
                "when {own} <> s.walback_key_{at} and s.{name} is not null then {own} - s.walback_key_{at} + s.{name}",
                own,
                at,
                name
            );
            let sum = if column_plan.is_delta { sum } else { Sql::new() };
            (column_plan.is_delta && self.changed[*at] || shared.contains(at) && !column_plan.stable).then(|| {
                sql!(
                    "{name} = case when get_bit(s.walback_changed, {at}) = 0 then {own} {sum} else s.{name} end",
                    name,
                    at,
                    own,
                    sum
                )
            })
        };
        let sets: Vec<_> = self.staged().iter().filter_map(set).collect();
        if sets.is_empty() || self.updates.is_empty() {
            return Ok(());
        }
        let sql = sql!(
            "update {} s set {} from {} g, {} t
         where g.walback_n = s.walback_n and g.walback_op = 'u' and t.tableoid = g.walback_rel and t.ctid = g.walback_tid",
            self.stage(),
            sets.joined(", "),
            self.locations(),
            self.metadata.relation
        );
        self.reader().execute(session, &sql, &[]).map(drop)
    }

    /// Forgets where the rows were, once the snapshot or the locks that kept them there are gone.
    pub fn unlocate(&mut self, session: &Session) -> Result<()> {
        self.unlocated = &self.updates | &self.deletes;
        self.unlisted = false;
        if self.unlocated.is_empty() { Ok(()) } else { session.run(sql!("truncate {}", self.locations())) }
    }

    /// Takes the rows to be as staged, if `locate` would do nothing but compare them.
    pub fn spare_comparison(&mut self) {
        if self.is_direct() && self.key_condition().is_some() {
            self.unlisted = true;
            self.unlocated.clear();
        }
    }

    pub fn locate(&mut self, session: &Session, ids: &RoaringBitmap, locking: Locking) -> Result<Misses> {
        let mut misses = Misses::default();
        if ids.is_empty() {
            return Ok(misses);
        }
        let all = ids.len() == self.updates.len() + self.deletes.len();
        let subset = &if all { Sql::from("true") } else { among(ids) };
        let reader = self.reader();
        let is_direct = self.is_direct();
        self.unlisted |= is_direct;
        if let Some(key) = self.key_condition()
            && is_direct
            && locking == Locking::None
        {
            let sql = sql!(
                "select array_agg(walback_n) from ({}) s left join {} t on {key} where t.ctid is null or not {} group by walback_n / 65536",
                self.staged_sql(subset),
                self.metadata.relation,
                self.sameness(true),
                key
            );
            self.unlocated -= ids;
            return Ok(Misses { differing: collect_ids(session, &reader, &sql)?, ..misses });
        }
        let mut unmatched = ids.clone();
        let matching = self.matching_sql(subset, locking, true);
        let matched = match is_direct {
            true => sql!("(walback_n, op, changed, rel, tid, walback_same) as ({matching})", matching),
            false => {
                sql!(" as (insert into {} {matching} returning walback_n, walback_same)", self.locations(), matching)
            }
        };
        let sql = sql!(
            "with matched{matched} select array_agg(walback_n), walback_same from matched group by walback_same, walback_n / 65536",
            matched
        );
        reader.each(session, &sql, &["int[]", "bool"], &[], |found| {
            let rows: RoaringBitmap = found.get::<_, Vec<i32>>(0).into_iter().map(|id| id as u32).collect();
            unmatched -= &rows;
            if !found.get::<_, bool>(1) {
                misses.differing |= rows;
            }
            Ok(())
        })?;
        if all && !is_direct {
            session.run(sql!("analyze {}", self.locations()))?;
        }
        if locking != Locking::None && !unmatched.is_empty() {
            let sql = sql!("select walback_n from ({}) m", self.matching_sql(&among(&unmatched), Locking::None, true));
            misses.busy = reader.column::<i32>(session, &sql, "int", &[])?.into_iter().map(|id| id as u32).collect();
        }
        misses.differing |= unmatched - &misses.busy;
        self.unlocated -= ids - &misses.busy;
        Ok(misses)
    }

    /// Waits for the row to be free, without keeping it. `limit` is the statement that sets for how long.
    pub fn await_row(&self, session: &Session, id: u32, limit: &'static str) -> Result<()> {
        let matching = self.matching_sql(&sql!("walback_n = {id}", id), Locking::Wait, true);
        let reader = self.reader();
        let sql = sql!("select pg_catalog.count(*) from ({matching}) m", matching);
        RunAs::equip(session, &reader.script(&sql))?;
        session.run(sql!("{limit}; {}", reader.script(&sql), limit))
    }

    /// Who holds the row, for an error message.
    pub fn holder(&self, session: &Session, id: u32) -> Result<Option<String>> {
        let matching = self.matching_sql(&sql!("walback_n = {id}", id), Locking::None, true);
        let locker = sql!(
            "select t.xmax::text from ({matching}) m(n, op, changed, rel, tid) join {} t on (t.tableoid, t.ctid) = (m.rel, m.tid)",
            self.metadata.relation,
            matching
        );
        let xid = self.reader().column::<String>(session, &locker, "text", &[])?.pop();
        let sql = "select format('process %s (%s, %s since %s)', a.pid, a.usename, a.state, date_trunc('second', a.xact_start))
                   from pg_locks l join pg_stat_activity a using (pid) where l.transactionid::text = $1 and l.granted";
        Ok(session.column(sql, &[&xid])?.pop())
    }
}
