//! Columns that get their values from what later work wrote elsewhere: as the operator says, or as the selected work
//! plainly copied them.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use crate::ddl::WantedSchema;
use crate::error::Result;
use crate::journal::{Event, Window};
use crate::model::sql::Sql;
use crate::model::{
    ColumnDef, EventId, FIRST_USER_OID, ObjectId, ObjectKind, Oid, Retyping, SentRow, SessionSettings, Value, ascii,
};
use crate::repair::EventClasses;
use crate::repair::delta::{are_alike, is_rounded};
use crate::rows::conversion::{Conversion, Converter};

pub enum CarriedValue {
    /// The one column that is read, by way of the old type if that is another.
    Copy(Option<Rc<Conversion>>),
    /// The operator's SQL. One that `fills` applies only where the row has no value.
    Expression { sql: Sql, fills: bool },
}

pub struct Carry {
    /// The lineage of the column that gets the value.
    pub target: ObjectId,
    /// The live top table, and its columns that are read.
    pub source: Oid,
    pub reads: Vec<i16>,
    pub value: CarriedValue,
    /// Writes before this event were still in the old form.
    pub since: EventId,
}

impl Carry {
    pub fn fills(&self) -> bool {
        matches!(self.value, CarriedValue::Expression { fills: true, .. })
    }

    /// Whether it takes care of later data in a live column.
    pub fn takes(&self, column: ObjectId) -> bool {
        !self.fills() && column.1 == self.source && self.reads.contains(&(column.2 as i16))
    }

    /// It converts the column's own later values.
    pub fn converts(&self) -> bool {
        self.takes(self.target)
    }
}

/// How a value of one column gets into another. `None` if it can go as it is.
pub fn conversion(from: &ColumnDef, to: &ColumnDef) -> Option<Rc<Conversion>> {
    // A type of the user's may be gone, and is then checked when the value is written.
    (from.type_name != to.type_name && to.type_id < FIRST_USER_OID).then(|| {
        Rc::new(Conversion {
            column: to.name.clone(),
            from: from.built_in_type(),
            to: to.type_name.clone(),
            how: Retyping::Cast,
            settings: SessionSettings::default(),
            owner: None,
        })
    })
}

/// The value in the other column. `None` if that cannot hold it whole.
pub fn copied(conversion: Option<&Rc<Conversion>>, value: &Value, converter: &dyn Converter) -> Result<Option<Value>> {
    match conversion.filter(|_| value.is_some()) {
        None => Ok(Some(value.clone())),
        Some(conversion) => Ok(converter.convert(conversion, value)?.filter(|old| are_alike(old, value))),
    }
}

/// Two flags must each have been copied so often.
const FLAGS_COPIED: u64 = 10;

/// What the selected rows show of a new column beside an old one.
#[derive(Default)]
struct Evidence {
    differs: bool,
    /// The first three different values that it got, each with its number of rows.
    values: Vec<(Value, u64)>,
}

impl Evidence {
    fn add(&mut self, value: &Value, is_copy: bool) {
        self.differs |= !is_copy;
        match self.values.iter().position(|(known, _)| known == value) {
            Some(at) => self.values[at].1 += 1,
            None if self.values.len() < 3 => self.values.push((value.clone(), 1)),
            None => {}
        }
    }

    /// Zero is zero in any unit.
    fn tells_unit(&self) -> bool {
        let texts = self.values.iter().filter_map(|(value, _)| value.as_ref());
        texts.into_iter().any(|text| text.is_large() || text.iter().any(|byte| !b"0.".contains(byte)))
    }

    /// Unrelated columns often agree in one value, or in a few rows with a flag set.
    fn tells_origin(&self) -> bool {
        let is_flag = |value: &Value| ascii(value).is_some_and(|text| text.len() == 1 && !("2"..="9").contains(&text));
        let is_chance = |(value, rows): &(Value, u64)| is_flag(value) && *rows < FLAGS_COPIED;
        self.values.len() > 2 || self.values.len() == 2 && !self.values.iter().any(is_chance)
    }
}

/// The columns that the selection made and filled with the values of one that it dropped, or whose name it gave them.
/// A column that is still there under its name may have been copied as a snapshot, so it is no candidate. If it has the
/// same values, it may well have been the source.
pub fn copied_columns(wanted_schema: &WantedSchema, classes: &EventClasses) -> Result<Vec<Carry>> {
    let (view, catalog) = (&wanted_schema.view, wanted_schema.view.catalog());
    let is_stored = |id: &&ObjectId| {
        let is_top = catalog.now(id.1).is_some_and(|table| table.root == id.1);
        let column = wanted_schema.any(**id).filter(|own| own.kind == ObjectKind::Column);
        is_top && column.is_some_and(|own| own.text("generated").is_empty() && wanted_schema.get(own.unit).is_some())
    };
    let columns: Vec<ObjectId> = wanted_schema.changed.keys().filter(is_stored).copied().collect();
    let has_name = |new: ObjectId, old: ObjectId| {
        wanted_schema.live(new).zip(wanted_schema.get(old)).is_some_and(|(new, old)| new.name == old.name)
    };
    let is_recomputed = |new: &ObjectId| {
        let versions = catalog.all().flatten().filter(|own| own.def.root == new.1 && own.since >= classes.start);
        versions.flat_map(|own| own.rewritten.iter().map(move |(number, how)| (own.def.column(*number), how))).any(
            |(own, how)| {
                matches!(how, Retyping::Using(_))
                    && own.is_some_and(|own| wanted_schema.any(*new).is_some_and(|new| new.name == own.name))
            },
        )
    };
    let mut pairs: BTreeMap<(ObjectId, ObjectId), Evidence> = BTreeMap::new();
    let mut rivals = BTreeSet::new();
    for new in columns.iter().filter(|new| wanted_schema.is_doomed(**new) && wanted_schema.live(**new).is_some()) {
        let is_replaced = |old: &&ObjectId| {
            old.1 == new.1
                && wanted_schema.get(**old).is_some()
                && (wanted_schema.live(**old).is_none() || has_name(*new, **old))
        };
        let olds: Vec<ObjectId> = columns.iter().filter(is_replaced).filter(|_| !is_recomputed(new)).copied().collect();
        let present = catalog.now(new.1).into_iter().flat_map(|table| &table.columns);
        let mut staying: Vec<ObjectId> = present.map(|column| ObjectId::column(new.1, column.number)).collect();
        staying.retain(|own| !wanted_schema.is_doomed(*own) && !olds.contains(own) && !olds.is_empty());
        pairs.extend(olds.iter().chain(&staying).map(|old| ((*new, *old), Evidence::default())));
        rivals.extend(staying.into_iter().map(|own| (*new, own)));
    }
    // An undo may have made a column again since the selected work filled it.
    let as_filled = |column: ObjectId| {
        let members = wanted_schema.lineages.members(column).into_iter().map(|(member, _)| member);
        let made = |own: &ObjectId| catalog.objects.states(*own).first().map_or(0, |first| first.since);
        let mut earlier = members.filter(|own| made(own) < classes.start || classes.selected.has(made(own)));
        earlier.rfind(|own| own.1 == column.1).unwrap_or(column).2 as i16
    };
    let numbers: BTreeMap<ObjectId, i16> = pairs.keys().map(|(new, _)| (*new, as_filled(*new))).collect();
    let ids = classes.selected.ids();
    let events = classes.start..ids.max().filter(|_| !pairs.is_empty()).map_or(classes.start, |last| last + 1);
    for entry in view.entries(Window { events, ..Window::default() })? {
        let entry = entry?;
        let is_open = |table: Oid| pairs.iter().any(|((new, _), own)| new.1 == catalog.root(table) && !own.differs);
        let matters = classes.involve(&entry.txn) && entry.txn.tables().any(is_open);
        for event in entry.events().take_while(|_| matters) {
            let (id, Event::Row(change)) = event? else { continue };
            let Some(row) = SentRow::new(catalog, id, &change).filter(|_| ids.contains(id)) else { continue };
            for ((new, old), evidence) in
                pairs.iter_mut().filter(|((new, _), own)| new.1 == row.top.oid && !own.differs)
            {
                let Some(value @ Some(_)) = row.written(numbers[new]) else { continue };
                let is_copy = row
                    .value(row.image(), old.2 as i16)
                    .is_some_and(|had| are_alike(had, value) || is_rounded(had, value) && has_name(*new, *old));
                evidence.add(value, is_copy);
            }
            if pairs.values().all(|evidence| evidence.differs) {
                return Ok(Vec::new());
            }
        }
    }
    pairs.retain(|_, evidence| !evidence.differs);
    rivals.retain(|pair| pairs.remove(pair).is_some());
    pairs.retain(|(new, old), evidence| match has_name(*new, *old) {
        true => evidence.tells_unit(),
        false => evidence.tells_origin() && rivals.iter().all(|(own, _)| own != new),
    });
    let is_only = |pair: &&(ObjectId, ObjectId)| {
        pairs.keys().all(|other| other == *pair || other.0 != pair.0 && other.1 != pair.1)
    };
    let def = |id: &ObjectId| catalog.versions(id.1).iter().rev().find_map(|version| version.def.column(id.2 as i16));
    let carry = |(new, old): &(ObjectId, ObjectId)| {
        let value = CarriedValue::Copy(conversion(def(new)?, def(old)?));
        Some(Carry { target: *old, source: new.1, reads: vec![new.2 as i16], value, since: 0 })
    };
    Ok(pairs.keys().filter(is_only).filter_map(carry).collect())
}
