//! The state of each schema object at every point of the journal.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{EventId, Object, ObjectId, ObjectKind, Oid, SchemaChange, Writers, Xid};

#[derive(Clone, Debug)]
pub struct State {
    pub since: EventId,
    pub xid: Xid,
    /// `None` once it is dropped.
    pub object: Option<Arc<Object>>,
}

/// A command that the event trigger reported.
#[derive(Clone, Debug)]
pub struct Reported {
    pub xid: Xid,
    pub description: String,

    pub restarts: bool,
    pub time_zone: String,
    /// Why the journal cannot tell all that it did.
    pub opaque: Option<String>,
    /// For each sequence that it named: the next value before it, and after it.
    pub positions: BTreeMap<Oid, (Option<i128>, Option<i128>)>,
}

/// A change to an object that no event trigger reported. The journal has it from the event at which it was found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UnseenChange {
    /// The transaction that made it, if a catalog row says so.
    pub writer: Option<Xid>,
    /// It is only the new owner, which a REASSIGN OWNED gave. The rest is the work of that event's command.
    pub is_only_owner: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Objects {
    states: BTreeMap<ObjectId, Vec<State>>,
    /// All that each unit has ever held.
    members: BTreeMap<ObjectId, BTreeSet<ObjectId>>,
    changed: BTreeMap<EventId, Vec<ObjectId>>,
    /// The identities that each table has ever had.
    identities: BTreeMap<Oid, BTreeSet<ObjectId>>,
    /// The id of each object whose address in the server is another one.
    aliases: BTreeMap<ObjectId, ObjectId>,
    writers: BTreeMap<ObjectId, Writers>,
    /// All the objects have been described with their writers.
    has_writers: bool,
    pub unseen: BTreeMap<(EventId, ObjectId), UnseenChange>,
    pub commands: BTreeMap<EventId, Reported>,
    /// The latest reading of each sequence's next value.
    pub positions: BTreeMap<Oid, i128>,
    /// Units that were locked when they should have been read, so that the journal's idea of them is out of date.
    pub unread: BTreeSet<ObjectId>,
    /// The latest name of each role, by its OID.
    pub roles: BTreeMap<String, String>,
}

/// An object without what changes by itself, so that two readings can be compared.
fn steady(object: &Arc<Object>) -> Arc<Object> {
    let mut object = object.clone();
    if object.text.contains_key("position") {
        Arc::make_mut(&mut object).text.remove("position");
    }
    object
}

impl Objects {
    pub fn record(&mut self, id: EventId, xid: Xid, change: &SchemaChange) {
        let mut found: BTreeMap<ObjectId, Option<Arc<Object>>> = BTreeMap::new();
        let all: Vec<ObjectId> = if change.complete { self.members.keys().copied().collect() } else { Vec::new() };
        for unit in change.units.iter().chain(&change.gone).chain(&all).filter(|unit| !change.unread.contains(unit)) {
            found.extend(self.members.get(unit).into_iter().flatten().map(|member| (*member, None)));
        }
        found.extend(change.gone.iter().map(|gone| (*gone, None)));
        // DROP IDENTITY reports no drop, but ALTER TABLE describes each sequence that its table still has.
        let alters = change.command.as_ref().is_some_and(|command| command.tag == "ALTER TABLE");
        let identities = change
            .tables
            .iter()
            .filter(|table| alters && change.units.contains(&ObjectId::relation(table.oid)))
            .filter_map(|table| self.identities.get(&table.oid));
        found.extend(identities.flatten().filter(|own| !change.units.contains(own)).map(|gone| (*gone, None)));
        let columns: BTreeSet<ObjectId> = change.objects.iter().map(|object| object.id).collect();
        for table in change.amended().collect::<BTreeSet<_>>() {
            let defaults = self.within(table).filter(|own| own.kind == ObjectKind::Default);
            found.extend(
                defaults
                    .filter(|own| own.parent.is_some_and(|column| columns.contains(&column)))
                    .map(|own| (own.id, None)),
            );
        }
        found.extend(change.objects.iter().map(|object| (object.id, Some(steady(object)))));

        self.roles.extend(change.roles.clone());
        let mut opaque = self.unmodelled(change);
        let was_unread = change.units.iter().chain(&change.gone).filter(|unit| self.unread.remove(unit)).count() > 0;
        self.unread.extend(change.unread.iter().filter(|unit| !change.recheck || !self.members.contains_key(unit)));
        if was_unread || !change.unread.is_empty() {
            opaque = Some(
                "walback could not read what it changed, which was locked or newer than its transaction's snapshot"
                    .into(),
            );
        }
        let writers: BTreeMap<ObjectId, Writers> = change.writers.iter().copied().collect();
        for (object, now) in found {
            let states = self.states(object);
            // The trigger may have read an older catalog than the one that the journal has by now.
            let seen = states.iter().rposition(|state| change.saw(state.xid, xid));
            let holds = |at: Option<usize>| at.and_then(|at| states[at].object.as_ref()) == now.as_ref();
            let last = states.len().checked_sub(1);
            let is_gone = now.is_none() && change.gone.contains(&object);
            if holds(last) || holds(seen) && !is_gone {
                continue;
            } else if seen != last && !is_gone {
                opaque = Some("it ran beside another change to the same object".into());
            }
            let unseen = self.unseen_part(xid, change, (self.now(object), now.as_ref()), writers.get(&object));
            if let Some(new) = &now
                && last.is_none()
                && if writers.is_empty() { !change.may_create(new) } else { unseen.is_some() && new.kind.holds_data() }
            {
                opaque = Some(format!("the {} {} was made unseen", new.kind.noun(), new.name));
            }
            if now.as_ref().is_some_and(|now| now.facet("invalid").is_none()) {
                self.forget_unfinished_build(object);
            }
            self.unseen.extend(unseen.map(|unseen| ((id, object), unseen)));
            if let Some(now) = &now {
                self.aliases.extend(now.moved_to.map(|address| (address, object)));
                self.members.entry(now.unit).or_default().insert(object);
                if let Some(column) = now.parent
                    && now.kind == ObjectKind::Identity
                {
                    self.identities.entry(column.1).or_default().insert(object);
                }
            }
            self.states.entry(object).or_default().push(State { since: id, xid, object: now });
            self.changed.entry(id).or_default().push(object);
        }

        self.share_reassigning_writer(id);
        for table in change.rewritten.iter().take_while(|_| change.reconciles).map(|table| ObjectId::relation(*table)) {
            self.unseen.insert((id, table), UnseenChange { writer: None, is_only_owner: false });
        }
        self.has_writers |= change.complete && !writers.is_empty();
        self.writers.extend(writers);

        let mut positions: BTreeMap<Oid, (Option<i128>, Option<i128>)> = BTreeMap::new();
        for (sequence, position) in &change.positions {
            positions.entry(*sequence).or_default().0 = position.parse().ok();
        }
        for object in change.objects.iter().filter(|object| object.text.contains_key("position")) {
            positions.entry(object.id.1).or_default().1 = object.text("position").parse().ok();
        }
        self.positions.extend(positions.iter().filter_map(|(oid, (before, after))| Some((*oid, after.or(*before)?))));
        if let Some(command) = &change.command {
            let description = command.describe();
            let time_zone = change.time_zone.clone();
            self.commands
                .insert(id, Reported { xid, description, restarts: change.restarts, time_zone, opaque, positions });
        }
    }

    /// REASSIGN OWNED takes all that a role owns at once, so where one object tells who ran it, that holds for the others.
    fn share_reassigning_writer(&mut self, at: EventId) {
        let changes = self.unseen.range_mut((at, ObjectId(0, 0, 0))..).map(|(_, change)| change);
        let (known, unknown): (Vec<_>, Vec<_>) =
            changes.filter(|own| own.is_only_owner).partition(|own| own.writer.is_some());
        if let Some(first) = known.first().filter(|first| known.iter().all(|own| own.writer == first.writer)) {
            unknown.into_iter().for_each(|change| change.writer = first.writer);
        }
    }

    /// What of the difference between two states of an object is not the work of this note's transaction.
    fn unseen_part(
        &self,
        xid: Xid,
        change: &SchemaChange,
        (old, new): (Option<&Arc<Object>>, Option<&Arc<Object>>),
        writers: Option<&Writers>,
    ) -> Option<UnseenChange> {
        let last = writers.map(|writers| xid.widen(writers.last));
        let earlier = last.filter(|last| *last < xid);
        let whole = |writer| Some(UnseenChange { writer, is_only_owner: false });
        let is_reading = change.reconciles || change.recheck || change.unwatched;
        match (old, new) {
            (Some(old), Some(new)) if old.agrees_with(new) => None,
            _ if change.unwatched && !self.has_writers => None,
            // Where a row was deleted, the others say nothing of who did it.
            (_, new) if is_reading && self.has_writers => {
                let known = new.and_then(|new| self.writers.get(&new.id)).map(|known| xid.widen(known.last));
                whole(last.filter(|last| Some(*last) != known))
            }
            _ if change.command.is_none() => None,
            (None, Some(new)) if self.has_writers && new.kind != ObjectKind::Label => {
                earlier.and_then(|writer| whole(Some(writer)))
            }
            (Some(old), Some(new)) if old.facet("owner") != new.facet("owner") && !change.sets_owner => {
                let stays = (old.parent, &old.name) == (new.parent, &new.name);
                let by_row_type = writers.and_then(|writers| writers.row_type).filter(|_| stays);
                Some(UnseenChange {
                    writer: by_row_type.map(|writer| xid.widen(writer)).or(earlier),
                    is_only_owner: true,
                })
            }
            _ => None,
        }
    }

    /// An index that was found while it was being built concurrently is the work of the command that completes it.
    fn forget_unfinished_build(&mut self, index: ObjectId) {
        if let [State { since, object: Some(only), .. }] = self.states(index)
            && only.facet("invalid").is_some()
            && let since = *since
            && self.unseen.remove(&(since, index)).is_some()
        {
            self.states.remove(&index);
            self.changed.entry(since).or_default().retain(|other| *other != index);
        }
    }

    /// The id of the object that has this address in the server.
    pub fn id_at(&self, address: ObjectId) -> ObjectId {
        self.aliases.get(&address).copied().unwrap_or(address)
    }

    /// Whether a unit has been described with a row that this transaction wrote.
    pub fn has_writer(&self, unit: ObjectId, writer: Xid) -> bool {
        let mut known = self.ever_within(unit).filter_map(|member| self.writers.get(&member));
        known.any(|known| known.last == writer.0 as u32 || known.row_type == Some(writer.0 as u32))
    }

    /// What an extension or a range type brought along needs no model of its own.
    fn unmodelled(&self, change: &SchemaChange) -> Option<String> {
        let owners = change.gone.iter().filter_map(|gone| self.now(*gone));
        let brought: BTreeSet<Oid> =
            owners.flat_map(|owner| owner.text("members").split(' ')).filter_map(|oid| oid.parse().ok()).collect();
        let names: Vec<_> = change.unmodelled.iter().filter(|(oid, _)| !brought.contains(oid)).collect();
        let list = super::words::list(names.iter().map(|(_, name)| name));
        (!names.is_empty()).then(|| format!("walback keeps no definition of {list}"))
    }

    /// The units that were dropped before an event.
    pub fn dropped_before(&self, end: EventId) -> BTreeSet<ObjectId> {
        let is_over =
            |id: &ObjectId| self.states(*id).last().is_none_or(|last| last.object.is_none() && last.since < end);
        self.members.iter().filter(|(_, members)| members.iter().all(is_over)).map(|(unit, _)| *unit).collect()
    }

    /// Forgets some units, and the commands that changed nothing else.
    pub fn forget(&mut self, units: &BTreeSet<ObjectId>) {
        let ids: BTreeSet<ObjectId> = units.iter().filter_map(|unit| self.members.remove(unit)).flatten().collect();
        self.states.retain(|id, _| !ids.contains(id));
        self.writers.retain(|id, _| !ids.contains(id));
        self.aliases.retain(|_, id| !ids.contains(id));
        self.unseen.retain(|(_, id), _| !ids.contains(id));
        self.identities.retain(|table, _| !ids.contains(&ObjectId::relation(*table)));
        self.positions.retain(|sequence, _| !ids.contains(&ObjectId::relation(*sequence)));
        self.changed.retain(|at, changed| {
            changed.retain(|id| !ids.contains(id));
            if changed.is_empty() {
                self.commands.remove(at);
            }
            !changed.is_empty()
        });
    }

    /// As they were before an event.
    pub fn before(&self, end: EventId) -> Self {
        let mut earlier = self.clone();
        for object in earlier.changed.split_off(&end).into_values().flatten() {
            earlier.states.entry(object).or_default().retain(|state| state.since < end);
        }
        earlier.commands.split_off(&end);
        earlier.unseen.retain(|(at, _), _| *at < end);
        earlier
    }

    pub fn states(&self, object: ObjectId) -> &[State] {
        self.states.get(&object).map_or(&[], Vec::as_slice)
    }

    pub fn now(&self, object: ObjectId) -> Option<&Arc<Object>> {
        self.states(object).last()?.object.as_ref()
    }

    /// As it was just after an event.
    pub fn at(&self, object: ObjectId, id: EventId) -> Option<&Arc<Object>> {
        self.states(object).iter().rfind(|state| state.since <= id)?.object.as_ref()
    }

    /// All that there were just after an event.
    pub fn all_at(&self, id: EventId) -> impl Iterator<Item = &Arc<Object>> {
        self.states.values().filter_map(move |states| states.iter().rfind(|state| state.since <= id)?.object.as_ref())
    }

    /// The last event up to this one that changed any object.
    pub fn last_change(&self, id: EventId) -> EventId {
        self.changed.range(..=id).next_back().map_or(0, |(at, _)| *at)
    }

    /// As it was just after an event or, if it did not exist then, when it last did or first did.
    pub fn near(&self, object: ObjectId, id: EventId) -> Option<&Arc<Object>> {
        let (past, future) = self.states(object).split_at(self.states(object).partition_point(|s| s.since <= id));
        past.iter().rev().chain(future).find_map(|state| state.object.as_ref())
    }

    pub fn current(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.states.values().filter_map(|states| states.last()?.object.as_ref())
    }

    /// The name of the role that owned a table around an event.
    pub fn owner(&self, table: Oid, id: EventId) -> Option<String> {
        self.roles.get(self.near(ObjectId::relation(table), id)?.facet("owner")?).cloned()
    }

    /// The objects that exist in a unit.
    pub fn within(&self, unit: ObjectId) -> impl Iterator<Item = &Arc<Object>> {
        self.ever_within(unit).filter_map(|member| self.now(member))
    }

    pub fn ever_within(&self, unit: ObjectId) -> impl Iterator<Item = ObjectId> {
        self.members.get(&unit).into_iter().flatten().copied()
    }

    pub fn last_event(&self) -> EventId {
        self.changed.keys().next_back().max(self.commands.keys().next_back()).copied().unwrap_or_default()
    }

    /// Each event from this one on that changed objects, with those.
    pub fn changes_from(&self, id: EventId) -> impl Iterator<Item = (EventId, &[ObjectId])> {
        self.changed.range(id..).map(|(id, objects)| (*id, objects.as_slice()))
    }

    /// Whether an expression has the name of a function of the user's in it.
    pub fn may_be_called_by(&self, expression: &str) -> bool {
        let all = self.states.values().flatten().filter_map(|state| state.object.as_ref());
        let text = expression.to_lowercase();
        let words: Vec<&str> = text.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
        all.filter(|object| object.kind == ObjectKind::Function).any(|function| {
            let name = function.name.to_lowercase();
            name.split(|c: char| !c.is_alphanumeric() && c != '_').next().is_some_and(|first| words.contains(&first))
        })
    }

    /// Whether any function has been replaced or altered after an event. One may call another.
    pub fn has_altered_function(&self, after: EventId) -> bool {
        self.changes_from(after + 1).any(|(at, ids)| {
            let pairs = ids.iter().flat_map(|id| self.states(*id).windows(2)).filter(|pair| pair[1].since == at);
            pairs.filter_map(|pair| pair[0].object.as_ref()).any(|old| old.kind == ObjectKind::Function)
        })
    }

    /// The names of the object and of what it lies in, outermost first.
    pub fn path(&self, object: ObjectId, id: EventId) -> Vec<String> {
        let Some(found) = self.near(object, id) else { return Vec::new() };
        let mut path = found.parent.map(|parent| self.path(parent, id)).unwrap_or_default();
        path.push(found.name.clone());
        path
    }

    /// Whether a fresh reading of some units is what the journal has.
    pub fn agree(&self, reading: &SchemaChange) -> bool {
        let read = reading.units.iter().filter(|unit| !reading.unread.contains(unit));
        let is_known = |live: &Arc<Object>| {
            self.now(live.id).is_some_and(|known| known.agrees_with(live) && known.moved_to == live.moved_to)
        };
        read.flat_map(|unit| self.within(*unit)).count() == reading.objects.len()
            && reading.objects.iter().all(is_known)
    }
}
