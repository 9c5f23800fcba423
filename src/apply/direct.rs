//! Tables whose updates need no list of their live rows, since the key finds each and no constraint ties it to another.
//!
//! For those, one statement can lock, check and write every row that nobody has touched. Only the rest go the long way.

use roaring::RoaringBitmap;

use super::locate::collect_ids;
use super::metadata::{Constraint, ConstraintKind};
use super::stage::Table;
use crate::error::Result;
use crate::model::Xid;
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::postgres::Session;

/// Up to so many rows, a hash join fits in its memory and goes through the table once. That is faster than lookups by
/// key. One that outgrows its memory goes through the table once for each part.
const JOINED_AT_ONCE: u64 = 250_000;

impl Table {
    pub fn is_direct(&self) -> bool {
        let shape = &self.shape;
        let metadata = &self.metadata;
        let keeps = |at: &usize| {
            let column_plan = &shape.column_plans[*at];
            !self.changed[*at] && column_plan.cast.is_none() && column_plan.name == shape.columns[*at].name
        };
        let stands_alone = |constraint: &Constraint| {
            let inputs = metadata.inputs(shape, &constraint.own);
            let is_known = inputs.len() == 1 || inputs.iter().all(|at| shape.column_plans[*at].stable);
            !self.alters(&constraint.own) || constraint.kind == ConstraintKind::Check && is_known
        };
        let is_plain =
            |at: usize| !shape.column_plans[at].is_delta && !metadata.column(&shape.columns[at].name).identity_always;
        self.deletes.is_empty()
            && shape.dropped_partitions.is_empty()
            && metadata.triggers.is_empty()
            && metadata.key(shape).is_some_and(|key| !key.deferrable && !key.is_left_to_server)
            && shape.key.iter().chain(&shape.routing).all(keeps)
            && (0..self.changed.len()).filter(|at| self.changed[*at]).all(is_plain)
            && metadata.constraints.iter().all(stands_alone)
    }

    /// Updates the rows that are staged under `subset` and satisfy `guard`.
    pub(super) fn direct_sql(&self, sets: &Sql, subset: &Sql, guard: &Sql) -> Sql {
        let changed = (0..self.changed.len()).filter(|at| self.changed[*at]);
        let values: Sql = changed.map(|at| sql!(", {}", quote(&self.shape.columns[at].name))).collect();
        sql!(
            "update {} t set {sets} from (select {}{values} from {} s where walback_op = 'u' and {subset}) s where {} and {guard}",
            self.relation(),
            self.known_columns(),
            self.staged_rows(),
            self.key_condition().expect("it has a key"),
            sets,
            values,
            subset,
            guard
        )
    }

    /// Runs its writes. Many are looked up by key in the order of the stage, which is that in which they were written,
    /// and so mostly lie. Hash joins are made dear and not forbidden: without the index, a loop would never end.
    pub(super) fn writing<T>(&self, session: &Session, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.updates.difference_len(&self.written) <= JOINED_AT_ONCE || !self.is_direct() {
            return work();
        }
        let tilted = ["random_page_cost", "cpu_operator_cost", "cpu_index_tuple_cost", "enable_mergejoin"];
        let set = |value: &'static str| {
            session.run(tilted.map(|name| sql!("set local {name} = {value};", name, value)).joined(""))
        };
        set("0")?;
        let done = work()?;
        set("default").map(|()| done)
    }

    /// Whether no value that it writes can fail a constraint.
    pub fn is_unconstrained(&self) -> bool {
        self.metadata.in_force().all(|constraint| !self.alters(&constraint.own) || self.surely_meets(constraint))
    }

    /// Writes the updates of the rows that are as staged, and that no transaction from `horizon` on has locked or written.
    /// It may have to wait for one that gets in between, and without a horizon waits for any.
    pub fn write_early(&mut self, session: &Session, horizon: Option<Xid>) -> Result<()> {
        let is_free = |horizon: Xid| {
            let old = sql!("age('{}'::xid)", horizon.0 as u32);
            sql!("(t.xmax = '0' or age(t.xmax) > {old}) and (t.xmin = s.walback_xid or age(t.xmin) > {old})", old)
        };
        let is_free = horizon.map_or("true".into(), is_free);
        // As one condition it is tested at the join, and misleads the planner about neither side.
        let update = self.direct_sql(
            &self.assignments(),
            &"true".into(),
            &sql!("case when {is_free} then {} end", self.sameness(true), is_free),
        );
        let sql = sql!(
            "with written as ({update} returning s.walback_n) select array_agg(walback_n) from written group by walback_n / 65536",
            update
        );
        let written: RoaringBitmap = self.writing(session, || collect_ids(session, &self.writer(false), &sql))?;
        self.unlocated -= &written;
        self.written = written;
        Ok(())
    }
}
