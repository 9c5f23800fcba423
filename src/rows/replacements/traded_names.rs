//! Tables or columns that the selected commands gave one another's names. Later inserts belong to the name.
//!
//! A later update or delete has also read what lay under the name, so it ends all following.

use crate::ddl::WantedSchema;
use crate::error::Result;
use crate::journal::Window;
use crate::model::{EventId, Object, ObjectId, ObjectKind as Kind, Oid, TableDef, Transaction};
use crate::repair::EventClasses;

pub struct Trade {
    /// The table or column that has had the name since an event, and the one that gets it back.
    pub holder: ObjectId,
    pub owner: ObjectId,
    pub since: EventId,
}

#[derive(Default)]
pub struct TradedNames(Vec<Trade>);

impl Trade {
    fn is_broken_by(&self, txn: &Transaction, classes: &EventClasses) -> bool {
        let table = self.holder.1;
        let has_read = match self.holder.as_relation() {
            Some(_) => {
                let mut own = txn.counts.iter().filter(|(written, _)| *written == table);
                own.any(|(_, counts)| counts.updates + counts.deletes > 0 || txn.mark().is_some())
                    || txn.truncated().any(|truncated| truncated == table)
            }
            None => txn.changed_in(table).iter().any(|changed| ObjectId::column(table, changed.column) == self.holder),
        };
        has_read && txn.events.end > self.since && !txn.events.clone().all(|id| classes.selected.has(id))
    }
}

/// What an insert that names no value gets, and what else it sets off, must be the same under either name.
fn takes_rows_alike(wanted_schema: &WantedSchema, holder: &Object, owner: &Object) -> bool {
    let objects = wanted_schema.objects();
    let default = |column: ObjectId| {
        let own = objects.within(ObjectId::relation(column.1)).find(|part| part.parent == Some(column));
        own.map(|part| part.text("expression")).map(|text| if text.starts_with("nextval(") { "" } else { text })
    };
    let columns = |table: &TableDef| {
        let essence = |own: &crate::model::ColumnDef| {
            (own.name.clone(), own.type_name.clone(), own.generated, default(ObjectId::column(table.oid, own.number)))
        };
        table.columns.iter().map(essence).collect::<Vec<_>>()
    };
    let plain = |object: &Object| {
        let table = wanted_schema.view.catalog().now(object.id.1)?;
        let is_triggered = objects.within(object.unit).any(|part| matches!(part.kind, Kind::Trigger | Kind::Rule));
        (!table.partitioned && table.parents.is_empty() && !is_triggered).then_some(table)
    };
    let Some((first, second)) = plain(holder).zip(plain(owner)) else { return false };
    let is_only_renamed = |table: &TableDef| {
        let parts = wanted_schema.changed.keys().filter_map(|lineage| wanted_schema.any(*lineage));
        let mut own = parts.filter(|part| part.unit.1 == table.oid);
        own.all(|part| match part.kind {
            Kind::Column => {
                holder.kind == Kind::Column
                    && wanted_schema.get(part.id).is_some_and(|wanted| {
                        wanted_schema.live(part.id).is_some_and(|live| live.text("type") == wanted.text("type"))
                    })
            }
            Kind::Default | Kind::Identity | Kind::Trigger | Kind::Rule => false,
            _ => true,
        })
    };
    let is_alike = match holder.kind {
        Kind::Table => columns(first) == columns(second),
        _ => {
            let is_given = |column: &Object| column.text("generated").is_empty() && default(column.id).is_none();
            holder.text("type") == owner.text("type") && is_given(holder) && is_given(owner)
        }
    };
    is_alike && is_only_renamed(first) && is_only_renamed(second)
}

impl TradedNames {
    pub fn find(wanted_schema: &WantedSchema, classes: &EventClasses) -> Result<Self> {
        let place = |object: &Object| (object.kind, object.parent, object.name.clone());
        let both = wanted_schema.changed.keys().filter_map(|id| wanted_schema.live(*id).zip(wanted_schema.get(*id)));
        let renamed: Vec<_> = both
            .filter(|(live, wanted)| matches!(live.kind, Kind::Table | Kind::Column) && place(live) != place(wanted))
            .collect();
        let mut trades = Vec::new();
        for (holder, _) in &renamed {
            let states = wanted_schema.objects().states(holder.id).iter().rev();
            let named = states.take_while(|state| state.object.as_ref().is_some_and(|own| place(own) == place(holder)));
            if let Some((owner, _)) = renamed.iter().find(|(_, wanted)| place(wanted) == place(holder))
                && let Some(since) = named.last().map(|state| state.since).filter(|at| classes.selected.has(*at))
                && takes_rows_alike(wanted_schema, holder, owner)
            {
                trades.push(Trade { holder: holder.id, owner: owner.id, since });
            }
        }
        let Some(first) = trades.iter().map(|trade| trade.since).min() else { return Ok(Self::default()) };
        let tables = Some(trades.iter().map(|trade| trade.holder.1).collect());
        for entry in wanted_schema.view.entries(Window { tables, ..Window::from_event(first) })? {
            let txn = entry?.txn;
            trades.retain(|trade| !trade.is_broken_by(&txn, classes));
        }
        // A column whose value goes to another needs one in return.
        while let Some(open) = trades.iter().position(|trade| {
            trade.holder.as_relation().is_none() && trades.iter().all(|other| other.owner != trade.holder)
        }) {
            trades.remove(open);
        }
        Ok(Self(trades))
    }

    pub fn all(&self) -> impl Iterator<Item = &Trade> {
        self.0.iter()
    }

    /// When the last name in a table was traded.
    pub fn start_in(&self, table: Oid) -> Option<EventId> {
        self.0.iter().filter(|trade| trade.holder.1 == table).map(|trade| trade.since).max()
    }

    /// Those of a table and its columns that are in force at an event.
    pub fn of(&self, table: Oid, id: EventId) -> impl Iterator<Item = &Trade> {
        let since = self.start_in(table);
        self.0.iter().filter(move |trade| trade.holder.1 == table && since <= Some(id))
    }

    pub fn is_broken_by(&self, txn: &Transaction, classes: &EventClasses) -> bool {
        self.0.iter().any(|trade| trade.is_broken_by(txn, classes))
    }
}
