//! A table with its partitions through time: builds its shape, and a track for each table that holds its rows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::mapping::SchemaMapping;
use super::track::{Change, Moment, Track};
use crate::model::name::{literal, qualified, quote};
use crate::model::{Catalog, ColumnDef, EventId, Object, ObjectId, ObjectKind, Oid, TableDef, Version};
use crate::repair::{EventClass, Following, Placement, TableShape};

pub struct Family {
    pub shape: Arc<TableShape>,
    /// By the line of each table, the top one included.
    pub tracks: BTreeMap<Oid, Track>,
}

/// The versions of every table of a line. One that a successor overlapped ends where that begins.
fn versions(catalog: &Catalog, schema_mapping: &SchemaMapping, line: Oid) -> Vec<(Version, EventClass)> {
    let mut all: Vec<(Version, EventClass)> = Vec::new();
    for (member, _) in schema_mapping.target.lines.members(ObjectId::relation(line)) {
        let own = catalog.versions(member.1);
        if let Some((first, (drop, class))) =
            own.first().zip(all.last().cloned()).filter(|(first, (last, _))| last.since > first.since)
        {
            all.retain(|(version, _)| version.since < first.since);
            let def = all.last().map_or(drop.def.clone(), |(last, _)| last.def.clone());
            all.push((Version { since: first.since, def, ..drop }, class));
        }
        let class = |version: &Version| match schema_mapping.class(version.xid, version.since, member.1) {
            EventClass::Selected if !catalog.objects.commands.contains_key(&version.since) => EventClass::Kept,
            class => class,
        };
        all.extend(own.iter().map(|version| (version.clone(), class(version))));
    }
    all
}

/// The column that stands for a line in one definition of the top table.
fn holder<'a>(schema_mapping: &SchemaMapping, version: &'a Version, line: ObjectId) -> Option<&'a ColumnDef> {
    let lines = &schema_mapping.target.lines;
    let table = version.def.oid;
    let members = lines.members(line);
    let has_taken_over = |(at, (id, since)): &(usize, &(ObjectId, EventId))| {
        id.1 == table && (*since <= version.since || members[at - 1].0.1 != table)
    };
    members.iter().enumerate().rev().filter(has_taken_over).find_map(|(_, (id, _))| version.def.column(id.2 as i16))
}

/// The lines of the columns that the table should have, each with what the plan wants of it if it wants anything.
fn wanted_columns<'a>(schema_mapping: &'a SchemaMapping, def: &TableDef) -> Vec<(ObjectId, Option<&'a Object>)> {
    let parts = schema_mapping.target.within(ObjectId::relation(def.oid));
    if schema_mapping.target.changed.is_empty() || parts.is_empty() {
        let stored = def.columns.iter().filter(|column| !column.generated);
        return stored.map(|column| (ObjectId::column(def.oid, column.number), None)).collect();
    }
    let stored = parts.into_iter().filter(|part| part.kind == ObjectKind::Column && part.text("generated").is_empty());
    stored.map(|column| (column.id, Some(column))).collect()
}

fn default_sql(schema_mapping: &SchemaMapping, line: ObjectId) -> Option<String> {
    let supplier = schema_mapping.target.supplier(schema_mapping.target.get(line)?)?;
    let mut place = schema_mapping.target.place(supplier.id);
    place.drain(1..place.len().max(2) - 1);
    let sequence = place.iter().map(|name| quote(name)).collect::<Vec<_>>().join(".");
    match supplier.kind {
        ObjectKind::Identity => {
            schema_mapping.target.live(supplier.id).map(|_| format!("pg_catalog.nextval({})", literal(&sequence)))
        }
        _ => Some(supplier.text("expression").to_owned()),
    }
}

/// `None` if the table is gone and stays gone.
pub fn build(
    catalog: &Catalog,
    schema_mapping: &SchemaMapping,
    root: Oid,
    lifted: &Arc<BTreeSet<(Oid, String)>>,
) -> Option<Family> {
    let target = &schema_mapping.target;
    let own = versions(catalog, schema_mapping, root);
    let (def, live) = own.last().map(|(last, _)| (last.def.clone(), !last.dropped))?;
    let wanted = target.get(ObjectId::relation(root));
    if !live && wanted.is_none() || schema_mapping.is_doomed(root) {
        return None;
    }
    let lines = wanted_columns(schema_mapping, &def);
    let first_held = |(line, _): &(ObjectId, _)| {
        own.iter()
            .find(|(version, _)| holder(schema_mapping, version, *line).is_some())
            .map_or(EventId::MAX, |(version, _)| version.since)
    };
    let first_held: Vec<EventId> = lines.iter().map(first_held).collect();
    let moment = |(version, class): (Version, EventClass)| {
        let above = own.iter().rfind(|(top, _)| top.since <= version.since && !top.dropped).unwrap_or(&own[0]);
        let top = if schema_mapping.line(version.def.oid) == root { &version } else { &above.0 };
        let position = |(line, _): &(ObjectId, _)| {
            let name = &holder(schema_mapping, top, *line)?.name;
            version.def.columns.iter().position(|column| column.name == *name)
        };
        Moment { holders: lines.iter().map(position).collect(), version, class }
    };
    let tables = catalog.all().take_while(|_| def.partitioned).map(|versions| versions[0].def.oid);
    let members: BTreeSet<Oid> = tables
        .filter(|table| schema_mapping.root(catalog, *table) == root)
        .map(|table| schema_mapping.line(table))
        .chain([root])
        .collect();
    let (departing, members): (Vec<Oid>, Vec<Oid>) =
        members.into_iter().partition(|table| schema_mapping.is_doomed(*table));
    let track = |table: Oid| Track {
        moments: versions(catalog, schema_mapping, table).into_iter().map(moment).collect(),
        first_held: first_held.clone(),
    };
    let tracks: BTreeMap<Oid, Track> = members.iter().map(|table| (*table, track(*table))).collect();

    let top = &tracks[&root];
    let mut columns = Vec::new();
    let mut placements = Vec::new();
    for (at, (line, wanted)) in lines.iter().enumerate() {
        let now = top.moments.last().and_then(|last| last.holder(at)).filter(|now| live && !now.generated);
        let last = top.moments.iter().rev().find_map(|moment| moment.holder(at))?;
        let name = wanted.map_or(&last.name, |wanted| &wanted.name).clone();
        let mut column = last.clone();
        if now.is_none() {
            let is_taken = live && def.column_named(&name).is_some();
            column.name = if is_taken { format!("walback_restored_{at}") } else { name.clone() };
            column.number = if line.1 == root { column.number } else { -1 - at as i16 };
        }
        let cast = schema_mapping
            .work
            .retype
            .get(line)
            .cloned()
            .or_else(|| if now.is_none() { wanted.map(|wanted| target.base_type(wanted)) } else { None });
        let stable = (now.is_some() || !live) && tracks.values().all(|track| is_stable(track, at, schema_mapping));
        let default = (!stable).then(|| default_sql(schema_mapping, *line)).flatten();
        placements.push(Placement { line: *line, name, live: now.is_some(), cast, stable, relative: false, default });
        columns.push(column);
    }

    let last = top.moments.last()?;
    let key = key_of(last)
        .filter(|(key, _)| key.iter().all(|column| placements[*column].stable))
        .map(|(key, _)| key)
        .unwrap_or_default();
    let routes = |at: &usize| {
        let lasts = tracks.values().filter_map(|track| track.moments.last());
        lasts.into_iter().any(|last| {
            last.holder(*at).is_some_and(|column| last.version.def.partition_columns.contains(&column.name))
        })
    };
    let place =
        Some(target.place(ObjectId::relation(root))).filter(|place| place.len() == 2 && !target.changed.is_empty());
    let place = place.unwrap_or_else(|| vec![def.schema.clone(), def.name.clone()]);
    let shape = TableShape {
        oid: root,
        name: qualified(&place[0], &place[1]),
        home: format!("{}.{}", quote(&place[0]), quote(&place[1])),
        routing: (0..columns.len()).filter(routes).collect(),
        departing: departing.into_iter().filter(|table| catalog.now(*table).is_some()).collect(),
        lifted: lifted.clone(),
        bystanders: Vec::new(),
        def,
        live,
        columns,
        placements,
        key,
    };
    Some(Family { shape: Arc::new(shape), tracks })
}

fn is_stable(track: &Track, column: usize, schema_mapping: &SchemaMapping) -> bool {
    let first = track.moments.partition_point(|moment| moment.version.since < schema_mapping.start()).saturating_sub(1);
    (first..track.moments.len()).all(|at| {
        let moment = &track.moments[at];
        let lost = match track.change(at, column) {
            Change::Nothing | Change::Added(_) => false,
            Change::Retyped(_) => moment.class != EventClass::Kept,
            Change::Dropped | Change::Returned(_) => true,
        };
        let counts = !moment.version.def.partitioned;
        !(counts
            && (lost && moment.version.since >= schema_mapping.start()
                || moment.holder(column).is_some_and(|held| held.generated)))
    }) && (track.moments[first].version.def.partitioned
        || track.reading(first, column, schema_mapping, true).is_known())
}

/// The followed columns that make up the key, and whether it is deferrable.
fn key_of(moment: &Moment) -> Option<(Vec<usize>, bool)> {
    let key = moment.version.def.key.as_ref()?;
    let position = |number: &i16| {
        (0..moment.holders.len()).find(|at| moment.holder(*at).is_some_and(|held| held.number == *number))
    };
    Some((key.columns.iter().map(position).collect::<Option<_>>()?, key.deferrable))
}

impl Family {
    /// A key made since the event says nothing about the rows of that time.
    pub fn following_from(&self, id: EventId) -> Following {
        let moments = &self.tracks[&self.shape.oid].moments;
        let first = moments.partition_point(|moment| moment.version.since <= id).saturating_sub(1);
        let keys: Vec<_> = moments[first..].iter().map(key_of).collect();
        match keys.iter().map(|key| key.as_ref().filter(|(key, _)| *key == self.shape.key)).collect::<Option<Vec<_>>>()
        {
            Some(keys) if keys.iter().any(|(_, deferrable)| *deferrable) => Following::DeferrableKey,
            Some(_) => Following::Key,
            None => Following::Image,
        }
    }
}
