//! Brings a column back to its place in its table.
//!
//! The server can add a column only at the end. So each column that should come after a restored one is moved there:
//! it gets a twin, one rewrite of the table fills all twins, and the originals are dropped. Whatever depends on a moved
//! column is made again. `catalog::aliases` keeps a moved column's identity in the journal.

use std::collections::{BTreeMap, BTreeSet};

use super::wanted::WantedSchema;
use crate::model::{Object, ObjectId, ObjectKind as Kind};

#[derive(Default)]
pub struct ColumnOrder {
    /// For each table, the columns that its own statements add or move, in order.
    pub tails: BTreeMap<ObjectId, Vec<ObjectId>>,
    /// The live columns that move, also with those of a parent.
    pub moved: BTreeSet<ObjectId>,
    /// The tables whose columns end in the wanted order.
    pub tables: BTreeSet<ObjectId>,
    /// The tables that have a moving column in their partition key. The server lets no such column be dropped.
    pub rekeyed: BTreeSet<ObjectId>,
    /// Why some column cannot have its place.
    pub obstacles: Vec<String>,
}

impl WantedSchema {
    /// The columns that a table should have: first as they stood when the selected work began, then as they were added.
    pub fn columns_in_order(&self, table: ObjectId) -> Vec<&Object> {
        let rank = |column: &&Object| {
            let members = self.lineages.members(column.id);
            let at_start = members.iter().rev().find_map(|(member, _)| {
                self.objects().states(*member).iter().rfind(|state| state.since < self.start)?.object.as_ref()
            });
            let first = &self.objects().states(members[0].0)[0];
            at_start.map_or((first.since, members[0].0.2), |then| (0, then.address().2))
        };
        let mut columns = self.within(table);
        columns.retain(|part| part.kind == Kind::Column);
        columns.sort_by_cached_key(rank);
        columns
    }

    /// Whether the selected work has put a live column at the end of its table: by adding it again, or as an undo moves one.
    pub fn has_lost_its_place(&self, column: ObjectId) -> bool {
        let Some((_, cause)) = self.changed.get(&column) else { return false };
        let states = self.objects().states(column);
        let is_restored = |member: ObjectId| {
            self.view.history().undos.iter().any(|undo| undo.events.contains(&self.objects().states(member)[0].since))
        };
        let mut heirs = self.lineages.members(column).into_iter().skip(1);
        let is_successor = heirs.any(|(heir, since)| since >= self.start && !is_restored(heir));
        let was_moved = states.windows(2).filter(|pair| (self.start..=*cause).contains(&pair[1].since)).any(|pair| {
            pair[0]
                .object
                .as_ref()
                .zip(pair[1].object.as_ref())
                .is_some_and(|(old, new)| old.address() != new.address())
        });
        is_successor || was_moved
    }

    /// The parents that a live table keeps throughout. Their order counts, so those after a change are given anew.
    pub fn staying_parents(&self, table: ObjectId) -> &[ObjectId] {
        let Some((live, wanted)) = self.live(table).zip(self.get(table)) else { return &[] };
        let stays = |(a, b): &(&ObjectId, &ObjectId)| a == b && !self.remade.contains(a);
        let same = live.link("parents").iter().zip(wanted.link("parents")).take_while(stays).count();
        if live.facet("bound") == wanted.facet("bound") { &live.link("parents")[..same] } else { &[] }
    }

    /// The live tables below each live table.
    pub fn live_children(&self) -> BTreeMap<ObjectId, Vec<ObjectId>> {
        let mut children: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for table in self.objects().current().filter(|object| object.kind == Kind::Table) {
            self.staying_parents(table.id)
                .iter()
                .for_each(|parent| children.entry(*parent).or_default().push(table.id));
        }
        children
    }

    /// How many tables lie above this one.
    pub fn depth(&self, table: ObjectId) -> usize {
        let parents = self.any(table).map_or(&[][..], |table| table.link("parents"));
        parents.iter().map(|parent| 1 + self.depth(self.lineages.of(*parent))).max().unwrap_or(0)
    }

    /// Whether two columns of a parent and its child are one.
    pub fn is_same_column(&self, a: &Object, b: &Object) -> bool {
        match self.live(a.id).zip(self.live(b.id)) {
            Some((a, b)) => a.name == b.name,
            None => a.name == b.name,
        }
    }
}

/// A table and all those below it.
fn family(children: &BTreeMap<ObjectId, Vec<ObjectId>>, table: ObjectId) -> Vec<ObjectId> {
    let below = children.get(&table).into_iter().flatten().flat_map(|child| family(children, *child));
    [table].into_iter().chain(below).collect()
}

impl ColumnOrder {
    /// For these tables and all below them. `made` are the objects that the script makes.
    pub fn new(wanted_schema: &WantedSchema, tables: &BTreeSet<ObjectId>, made: &BTreeSet<ObjectId>) -> Self {
        let mut order = Self::default();
        if tables.is_empty() {
            return order;
        }
        let children = wanted_schema.live_children();
        let mut waiting: BTreeSet<_> = tables.iter().map(|table| (wanted_schema.depth(*table), *table)).collect();
        // What comes to the end of each table, and so of its children.
        let mut appended: BTreeMap<ObjectId, Vec<&Object>> = BTreeMap::new();
        while let Some((_, table)) = waiting.pop_first() {
            let wanted = wanted_schema.columns_in_order(table);
            let parents = wanted_schema.staying_parents(table);
            let stays = |column: &Object| !made.contains(&column.id);
            let mut present: Vec<&Object> = wanted.iter().copied().filter(|column| stays(column)).collect();
            present.sort_by_key(|column| wanted_schema.live(column.id).map(|live| live.address().2));
            let mut own = Vec::new();
            for handed in parents.iter().filter_map(|parent| appended.get(parent)).flatten() {
                let Some(column) = wanted.iter().find(|column| wanted_schema.is_same_column(column, handed)) else {
                    continue;
                };
                if stays(column) && !stays(handed) {
                    continue;
                } else if stays(column) && (parents.len() > 1 || column.facet("inherited").is_none()) {
                    order.obstruct(wanted_schema, column, "it has more than one origin");
                } else if stays(column) && wanted_schema.get(table).is_some_and(Object::is_foreign) {
                    order.obstruct(wanted_schema, column, "a foreign table cannot be rewritten with its parent");
                }
                present.retain(|other| other.id != column.id);
                present.push(column);
                own.push(*column);
            }
            let place = |column: &Object| present.iter().position(|other| other.id == column.id);
            let in_order =
                |at: &usize| place(wanted[*at]).is_some() && (*at == 0 || place(wanted[at - 1]) < place(wanted[*at]));
            let tail = &wanted[(0..wanted.len()).take_while(in_order).count()..];
            for column in tail {
                let mut above = parents.iter().flat_map(|parent| wanted_schema.within(*parent));
                if above.any(|other| other.kind == Kind::Column && wanted_schema.is_same_column(column, other)) {
                    order.obstruct(wanted_schema, column, "it comes from a parent that has another order");
                }
            }
            own.extend(tail);
            let keys = wanted_schema.view.catalog().now(table.1).map_or(&[][..], |def| &def.partition_columns);
            for column in own.iter().filter(|column| stays(column)) {
                order.moved.insert(column.id);
                if wanted_schema.live(column.id).is_some_and(|live| keys.contains(&live.name)) {
                    let lacks_a_column =
                        |below: &ObjectId| wanted_schema.columns_in_order(*below).len() != wanted.len();
                    if family(&children, table).iter().any(lacks_a_column) {
                        order.obstruct(
                            wanted_schema,
                            column,
                            "it is in the key of a table that has got a partition since",
                        );
                    } else {
                        order.rekeyed.insert(table);
                    }
                }
            }
            order.tails.insert(table, tail.iter().map(|column| column.id).collect());
            order.tables.insert(table);
            appended.insert(table, own);
            waiting
                .extend(children.get(&table).into_iter().flatten().map(|child| (wanted_schema.depth(*child), *child)));
        }
        order
    }

    pub fn obstruct(&mut self, wanted_schema: &WantedSchema, column: &Object, why: &str) {
        self.obstacles.push(format!("{} would have to move, and {why}", wanted_schema.label(column.id)));
    }
}
