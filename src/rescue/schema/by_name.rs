//! Gives the objects of a copy from a dump the ids that their namesakes have in a later state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::description::Description;
use crate::ddl::{steady_words, title};
use crate::model::{ColumnDef, FIRST_USER_OID, Object, ObjectId, ObjectKind as Kind, Oid, TableDef};

/// The numbers from here on are none that the server is going to give to a new column.
const SPARE_COLUMN_NUMBERS: i32 = 2000;

/// Hands out ids that no server has used.
pub struct Renumbering {
    next: Oid,
}

type Name = (Kind, Vec<String>);

fn names(description: &Description) -> BTreeMap<Name, &Arc<Object>> {
    let by_id: BTreeMap<ObjectId, &Arc<Object>> = description.objects().map(|object| (object.id, object)).collect();
    let name = |object: &Arc<Object>| {
        let chain = std::iter::successors(Some(object), |object| by_id.get(&object.parent?).copied());
        // A column has one identity, whatever its sequence is called.
        let skipped = usize::from(matches!(object.kind, Kind::Identity | Kind::Database));
        (object.kind, chain.skip(skipped).map(|object| title(object)).collect())
    };
    description.objects().map(|object| (name(object), object)).collect()
}

fn reads_alike(a: &Object, b: &Object) -> bool {
    let words = |object: &Object| -> Vec<(String, String)> {
        let parts = object.text.iter().filter(|(part, _)| !["position", "members", "order"].contains(&part.as_str()));
        parts.map(|(part, text)| (part.clone(), steady_words(text).join(" "))).collect()
    };
    words(a) == words(b)
}

impl Renumbering {
    pub fn beside(live: &Description) -> Self {
        let used: BTreeSet<Oid> = live.objects().map(|object| object.id.1).chain([FIRST_USER_OID, Oid::MAX]).collect();
        let gaps = used.iter().zip(used.iter().skip(1));
        Self { next: gaps.max_by_key(|(low, high)| *high - *low).map_or(0, |(low, high)| low + (high - low) / 2) }
    }

    fn fresh(&mut self) -> Oid {
        self.next += 1;
        self.next
    }

    /// A column that the later state lacks gets a number that keeps its place, if one is free there.
    fn number_columns(own: &[Arc<Object>], table: Oid, taken: &[&Description], ids: &mut BTreeMap<ObjectId, ObjectId>) {
        let members = taken.iter().flat_map(|later| later.within(ObjectId(own[0].unit.0, table, 0)));
        let mut used: BTreeSet<i32> = members.filter(|object| object.id.1 == table).map(|object| object.id.2).collect();
        let (mut last, highest) = (0, used.last().copied().unwrap_or_default());
        for column in own.iter().filter(|object| object.id.2 != 0) {
            let mut numbers = (last + 1..highest).chain(SPARE_COLUMN_NUMBERS..);
            let free = numbers.find(|number| !used.contains(number)).unwrap_or_default();
            last = ids.entry(column.id).or_insert(ObjectId(column.id.0, table, free)).2;
            used.insert(last);
        }
    }

    /// `later` are the states after it, the next one first. With `keeps_rights`, what has a namesake gets its owner and rights.
    pub fn apply(&mut self, copy: &Description, later: &[&Description], keeps_rights: bool) -> Description {
        let (next, theirs) = (later[0], names(later[0]));
        let pairs = names(copy).into_iter().filter_map(|(name, own)| Some((own.id, *theirs.get(&name)?)));
        let twins: BTreeMap<ObjectId, &Arc<Object>> = pairs.collect();
        let mut ids: BTreeMap<ObjectId, ObjectId> = twins.iter().map(|(id, twin)| (*id, twin.id)).collect();
        for object in copy.objects().filter(|object| object.id.2 == 0) {
            ids.entry(object.id).or_insert_with(|| ObjectId(object.id.0, self.fresh(), 0));
        }
        for objects in copy.units.values() {
            if let Some(holder) = objects.iter().find(|object| object.id.2 != 0) {
                let whole = ObjectId(holder.id.0, holder.id.1, 0);
                let table = ids.entry(whole).or_insert_with(|| ObjectId(whole.0, self.fresh(), 0)).1;
                let known = objects.iter().filter_map(|own| ids.get(&own.id)).find(|id| id.2 != 0).map(|id| id.1);
                Self::number_columns(objects, known.unwrap_or(table), later, &mut ids);
            }
        }
        let id = |own: ObjectId| ids.get(&own).copied().unwrap_or(own);
        let live_roles: BTreeMap<&String, &String> = next.roles.iter().map(|(oid, name)| (name, oid)).collect();
        let mut found = Description { roles: next.roles.clone(), ..Description::default() };
        let mut roles: BTreeMap<&String, String> = BTreeMap::new();
        for (oid, name) in &copy.roles {
            let new = live_roles.get(name).map_or_else(|| self.fresh().to_string(), |oid| (*oid).clone());
            found.roles.insert(new.clone(), name.clone());
            roles.insert(oid, new);
        }

        for own in copy.objects() {
            let facets = own.facets_with_roles(|word| roles.get(&word.to_owned()).cloned().unwrap_or(word.into()));
            let mut object = Object { facets, ..(**own).clone() };
            object.references_mut().for_each(|own| *own = id(*own));
            object.uses.sort_unstable();
            if let Some(twin) = twins.get(&own.id) {
                // Stamps and rows are made with OIDs and with what a restore does not keep.
                if reads_alike(own, twin) {
                    (object.stamp, object.text) = (twin.stamp.clone(), twin.text.clone());
                    if let Some(position) = own.text.get("position") {
                        object.text.insert("position".into(), position.clone());
                    }
                } else {
                    object.stamp += " in the copy";
                }
                if keeps_rights {
                    let is_right =
                        |name: &str| name == "owner" || name.starts_with("grant ") || name.starts_with("right ");
                    object.facets.retain(|name, _| !is_right(name));
                    object.facets.extend(
                        twin.facets.iter().filter(|(name, _)| is_right(name)).map(|(a, b)| (a.clone(), b.clone())),
                    );
                }
                if (&object.stamp, &object.facets) == (&twin.stamp, &twin.facets) {
                    object.row = twin.row.clone();
                }
            }
            found.writers.extend(copy.writers.get(&own.id).map(|writers| (object.id, *writers)));
            found.units.entry(object.unit).or_default().push(Arc::new(object));
        }
        found.units.values_mut().for_each(|objects| objects.sort_by_key(|object| object.id));

        let columns = next.tables.values().flat_map(|def| &def.columns);
        let mut types: BTreeMap<String, Oid> = columns.map(|own| (own.type_name.to_string(), own.type_id)).collect();
        for def in copy.tables.values() {
            let new = self.table(def, &id, next, &mut types);
            found.own_oids.insert(new.oid, def.oid);
            found.tables.insert(new.oid, Arc::new(new));
        }
        found
    }

    fn table(
        &mut self,
        def: &TableDef,
        id: &dyn Fn(ObjectId) -> ObjectId,
        next: &Description,
        types: &mut BTreeMap<String, Oid>,
    ) -> TableDef {
        let relation = |oid: &mut Oid| *oid = id(ObjectId::relation(*oid)).1;
        let number = |number: &mut i16| *number = id(ObjectId::column(def.oid, *number)).2 as i16;
        let mut new = def.clone();
        [&mut new.oid, &mut new.root].into_iter().chain(&mut new.parents).for_each(relation);
        if let Some(key) = &mut new.key {
            relation(&mut key.index);
            key.columns.iter_mut().for_each(number);
        }
        for cascade in &mut new.cascades {
            relation(&mut cascade.parent);
            cascade.columns.iter_mut().for_each(number);
        }
        let later = next.tables.get(&new.oid);
        for column in &mut new.columns {
            number(&mut column.number);
            let twin = later.and_then(|def| def.column(column.number)).filter(|own| own.type_name == column.type_name);
            self.column(column, twin, id, types);
        }
        new.key
            .iter_mut()
            .zip(later.and_then(|def| def.key.as_ref()))
            .filter(|(a, b)| a.columns == b.columns)
            .for_each(|(a, b)| a.index = b.index);
        new
    }

    fn column(
        &mut self,
        column: &mut ColumnDef,
        twin: Option<&ColumnDef>,
        id: &dyn Fn(ObjectId) -> ObjectId,
        types: &mut BTreeMap<String, Oid>,
    ) {
        if column.type_id >= FIRST_USER_OID {
            let new = *types.entry(column.type_name.to_string()).or_insert_with(|| self.fresh());
            column.form.base = if column.form.base == column.type_id { new } else { column.form.base };
            column.type_id = new;
        }
        let fact = |fact: &String| {
            let (oid, name) = fact.strip_prefix("label ")?.split_once(' ')?;
            Some(format!("label {} {name}", id(ObjectId::label(oid.parse().ok()?)).1))
        };
        let is_fields = |fact: &&String| fact.starts_with("fields ");
        let fields = twin.unwrap_or(column).type_facts.iter().filter(is_fields).cloned();
        let mut facts: Vec<String> = column.type_facts.iter().filter_map(fact).chain(fields).collect();
        facts.sort();
        column.type_facts = facts;
        if let Some(twin) = twin {
            (column.form, column.stamp, column.missing) = (twin.form, twin.stamp.clone(), twin.missing.clone());
        }
    }
}
