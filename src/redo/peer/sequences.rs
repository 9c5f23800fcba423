//! Keeps the peers from drawing the same value from a sequence.
//!
//! Each node draws from a class of values of its own. A node that joins gets half of its neighbour's, and a sequence that
//! is made later is shared out among all at once. Either way a node only gets values beyond those drawn from its class.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use serde::Deserialize;

use super::paired;
use crate::error::{Code, Error, Kind, Result};
use crate::model::run_as::RunAs;
use crate::model::sql::{Joined, Sql, literal, quote, sql};
use crate::model::{EventId, ObjectId, Objects, Oid, Relay, words};
use crate::postgres::Session;
use crate::redo::replay::Replay;

/// The most steps left between a sequence and its new place, for what is drawn before it is moved.
const HEADROOM: i128 = 1000;

const ATTEMPTS: u32 = 50;
/// One at a time moves the sequences of a database. The bytes spell "walseq".
const MOVING: i64 = 0x77_61_6c_73_65_71;

#[derive(Clone, Copy, Deserialize)]
struct Sequence {
    oid: Oid,
    next: i128,
    step: i128,
    start: i128,
    last: i128,
}

/// By their quoted names. `schema` is where the session has our functions.
fn read(session: &Session, schema: &'static str, only: Option<&Sql>) -> Result<BTreeMap<Sql, Sequence>> {
    let sql = sql!(
        "select coalesce(json_object_agg(name, json_build_object('oid', seqrelid::int8, 'next', next, 'step', seqincrement, 'start', seqstart,
                  'last', case when seqincrement > 0 then seqmax else seqmin end)), '{{}}')::text
         from (select oid::regclass::text as name, {schema}.position(oid)::numeric as next, s.* from pg_class join pg_sequence s on seqrelid = oid
               where relpersistence = 'p' and coalesce(oid = to_regclass($1), $1 is null) offset 0) s where next is not null",
        schema
    );
    session.json(&sql, &[&only.map(Sql::as_str)])
}

fn gcd(a: i128, b: i128) -> i128 {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}

impl Sequence {
    /// The first value of this one's class that is well beyond what both have drawn. `None` if `parts` nodes would each have too few.
    fn beyond(&self, other: &Self, parts: i128) -> Option<i128> {
        let (sign, size) = (self.step.signum(), self.step.abs());
        let drawn = (self.next * sign).max(other.next * sign);
        let room = ((self.last * sign).min(other.last * sign) - drawn) / size;
        let steps = (drawn - self.next * sign + size - 1) / size + HEADROOM.min(room / 4);
        (room >= 4 * parts).then_some(self.next + steps * self.step)
    }

    /// The step and position that give this side every other value of the narrower class.
    fn interleave(&self, other: &Self, is_odd: bool) -> Option<(i128, i128)> {
        let narrower = [self, other].into_iter().max_by_key(|own| (own.step.abs(), own.next.rem_euclid(own.step)))?;
        let step = narrower.step.abs() * self.step.signum();
        let start = Self { step, ..*narrower }.beyond(if std::ptr::eq(narrower, self) { other } else { self }, 2)?;
        let is_odd_now = start.div_euclid(step.abs()).rem_euclid(2) == 1;
        Some((2 * step, if is_odd_now == is_odd { start } else { start + step }))
    }

    /// SQL that puts it at a value with a step. Its start goes into that class too, for a TRUNCATE that restarts it.
    fn moved(&self, name: &Sql, (step, at): (i128, i128)) -> Sql {
        let start = self.start + step.signum() * ((at - self.start) * step.signum()).rem_euclid(step);
        let start = if (self.last - start) * step.signum() < 0 { at } else { start };
        sql!(
            "alter sequence {name} increment by {step} start with {start}; select setval({}, {at}, false)",
            literal(name),
            name,
            step,
            start,
            at
        )
    }

    fn starts_in_its_class(&self) -> bool {
        (self.next - self.start) % self.step == 0
    }

    fn overlaps(&self, other: &Self) -> bool {
        let span = |own: &Self| (own.next.min(own.last), own.next.max(own.last));
        let (low, high) = span(self);
        let (other_low, other_high) = span(other);
        low <= other_high && other_low <= high
    }

    fn can_meet(&self, other: &Self) -> bool {
        self.overlaps(other) && (self.next - other.next) % gcd(self.step, other.step) == 0
    }
}

/// Reads a sequence again, and keeps the application from drawing on it until the commit.
fn hold(session: &Session, name: &Sql) -> Result<Sequence> {
    session.run(sql!("select pg_advisory_xact_lock({MOVING})", MOVING))?;
    let find =
        || read(session, "pg_temp", Some(name))?.remove(name).ok_or_else(|| Error::stale("a sequence was dropped"));
    session.run(sql!("alter sequence {name} increment by {}", find()?.step, name))?;
    find()
}

/// Each node's sequences are its own affair, so the commands must not travel.
fn commit(session: &Session) -> Result<()> {
    paired::relay(session, &[Relay::Mark]).and_then(|()| session.commit())
}

/// Moves one sequence on both sides. False if it has no room for that.
fn interleave_one(sides: [&Session; 2], name: &Sql, source_is_odd: bool) -> Result<bool> {
    sides.iter().try_for_each(|session| session.run("begin; set local lock_timeout = '200ms'"))?;
    let (own, other) = (hold(sides[0], name)?, hold(sides[1], name)?);
    let moves = match own.interleave(&other, source_is_odd).zip(other.interleave(&own, !source_is_odd)) {
        // Their schemas should stay alike.
        _ if !own.can_meet(&other) => {
            [&own, &other].map(|side| (own.step.abs().max(other.step.abs()) * side.step.signum(), side.next))
        }
        Some(moves) => moves.into(),
        None => return Ok(false),
    };
    sides
        .into_iter()
        .zip([own, other])
        .zip(moves)
        .try_for_each(|((session, side), to)| session.run(side.moved(name, to)))?;
    sides.into_iter().try_for_each(commit).map(|()| true)
}

/// Keeps the sequences of the source and the target apart, and returns their names. Both sessions must have learnt to describe.
pub fn interleave(sides: [&Session; 2], source_is_odd: bool) -> Result<Vec<String>> {
    let own = read(sides[0], "pg_temp", None)?;
    let mut others = read(sides[1], "pg_temp", None)?;
    let mut moved = Vec::new();
    for (name, own) in own {
        let is_wider = |wide: &Sequence, narrow: &Sequence| wide.step != narrow.step && narrow.step % wide.step == 0;
        let is_due = |other: &Sequence| {
            let is_uneven = is_wider(&own, other) || is_wider(other, &own);
            own.can_meet(other)
                || own.overlaps(other) && (is_uneven || !own.starts_in_its_class() || !other.starts_in_its_class())
        };
        if !others.remove(&name).is_some_and(|other| is_due(&other)) {
            continue;
        }
        let refusal = |why: String| {
            Error::refused(Code::SequencesCollide, format!("both sides could draw the same value from {name}"))
                .detail(why)
                .hint("mend that, or give the sides ranges of their own with ALTER SEQUENCE; then add the follower again, without --load")
        };
        for attempt in 1.. {
            match interleave_one(sides, &name, source_is_odd) {
                Ok(true) => break,
                Ok(false) => {
                    return Err(refusal("it has too few values left to give each side every other one".into()));
                }
                Err(error) if error.kind == Kind::Contended && attempt < ATTEMPTS => {
                    sides.iter().try_for_each(|session| session.run("rollback"))?;
                    sides[1].pause(Duration::from_millis(200))?;
                }
                Err(error) if error.sqlstate.is_some() => return Err(refusal(error.summary())),
                Err(error) => return Err(error),
            }
        }
        moved.push(name.to_string());
    }
    Ok(moved)
}

/// What some commands have done to a sequence.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    Other,
    Moved,
    Made,
}

fn changes_by(objects: &Objects, events: Range<EventId>) -> BTreeMap<Oid, Change> {
    let positions = objects.commands.range(events.clone()).flat_map(|(_, command)| &command.positions);
    let mut changes = BTreeMap::new();
    for (oid, (before, after)) in positions.filter(|(_, (_, after))| after.is_some()) {
        let states = objects.states(ObjectId::relation(*oid));
        let step = |end: EventId| {
            let state = states.iter().rfind(|state| state.since < end)?;
            state.object.as_ref().map(|object| object.facet("increment by"))
        };
        let change = match step(events.start) {
            None => Change::Made,
            earlier if after != before || earlier != step(events.end) => Change::Moved,
            _ => Change::Other,
        };
        let known = changes.entry(*oid).or_insert(change);
        *known = change.max(*known);
    }
    changes
}

/// Returns whether its start had to move.
fn start_in_class(session: &Session, name: &Sql, found: &Sequence) -> Result<bool> {
    if found.starts_in_its_class() {
        return Ok(false);
    }
    let held = hold(session, name)?;
    session.run(held.moved(name, (held.step, held.next))).map(|()| true)
}

impl Replay<'_> {
    /// `None` while it is away.
    fn reach_source(&self) -> Result<Option<Session>> {
        match self.redos.capture.connect_to_write(&self.cancel) {
            Err(error) if error.kind == Kind::Unavailable => Ok(None),
            source => source.and_then(|source| source.learn_to_describe().map(|()| Some(source))),
        }
    }

    /// Where the sides' values were parted by hand, both would still restart at the same one.
    pub fn part_starts(&mut self) -> Result<()> {
        let mut theirs = read(&self.session, "pg_temp", None)?;
        theirs.retain(|_, own| !own.starts_in_its_class());
        let source = if theirs.is_empty() { None } else { self.reach_source()? };
        let Some(source) = source else { return Ok(()) };
        for (name, ours) in read(&source, "pg_temp", None)? {
            if let Some(theirs) = theirs.get(&name).filter(|own| own.overlaps(&ours) && !own.can_meet(&ours)) {
                self.begin()?;
                self.paired().turn.is_writing |= start_in_class(&self.session, &name, theirs)?;
                self.commit()?;
            }
        }
        Ok(())
    }

    /// For a table that has just got columns from sequences, and has other rows than the source had. The source has
    /// drawn the same values for some of its own, so all rows get new ones first. False if there are no such columns.
    pub fn draw_again(
        &mut self,
        events: Range<EventId>,
        (table, name): (Oid, &Sql),
        columns: &[String],
    ) -> Result<bool> {
        let sql = "select attname::text from pg_attribute left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
                   where attrelid = coalesce(pg_partition_root($1::oid), $1) and attname = any($2::text[])
                     and (attidentity <> '' or pg_get_expr(adbin, adrelid) like '%nextval(%')";
        let drawn: Vec<String> = self.session.column(sql, &[&table, &columns])?;
        if drawn.is_empty() {
            return Ok(false);
        }
        self.place_sequences(events)?;
        let top: Sql = self.session.value("select coalesce(pg_partition_root($1::oid), $1)::text", &[&table])?;
        let defaults = drawn.iter().map(|column| sql!("{} = default", quote(column))).joined(", ");
        let update = sql!("update {top} set {defaults} where tableoid = {}::regclass", literal(name), top, defaults);
        RunAs::owner_of(&self.session, table)?.execute(&self.session, &update, &[]).map(|_| true)
    }

    /// Gives the target its own values of the sequences that some commands have just made, restarted or given a step there, before its
    /// application can draw on them. Where that cannot be done, `doctor` says what to run.
    pub fn place_sequences(&mut self, events: Range<EventId>) -> Result<()> {
        let events = std::mem::replace(&mut self.paired().turn.placed, events.end).max(events.start)..events.end;
        let changes = changes_by(&self.source.latest.catalog().objects, events);
        if changes.is_empty() {
            return Ok(());
        }
        let Some(source) = self.reach_source()? else { return Ok(()) };
        let (own, peer) = (self.paired().own, self.paired().node.id);
        let mut members = self.redos.cards(own)?.members(own);
        members.insert(peer);
        let parts = members.len().next_power_of_two() as i128;
        let distance = (members.range(..peer).count() as i128 - members.range(..own).count() as i128).rem_euclid(parts);
        let theirs = read(&self.session, "pg_temp", None)?;
        for (name, ours) in read(&source, "pg_temp", None)? {
            let Some((change, theirs)) =
                changes.get(&ours.oid).zip(theirs.get(&name).filter(|own| own.overlaps(&ours)))
            else {
                continue;
            };
            if *change == Change::Other && !ours.can_meet(theirs) {
                start_in_class(&self.session, &name, theirs)?;
                continue;
            }
            let is_shared_out =
                |ours: &Sequence| ours.step % parts == 0 && !(*change == Change::Made && ours.step == theirs.step);
            let mut ours = ours;
            if !is_shared_out(&ours) || !ours.starts_in_its_class() {
                source.run("begin; set local lock_timeout = '200ms'")?;
                ours = hold(&source, &name)?;
                if !is_shared_out(&ours) && ours.beyond(theirs, parts).is_some() {
                    ours.step *= parts;
                }
                source.run(ours.moved(&name, (ours.step, ours.next))).and_then(|()| commit(&source))?;
            }
            if let Some(start) = ours.beyond(theirs, 1).filter(|_| is_shared_out(&ours)) {
                self.session.run(theirs.moved(&name, (ours.step, start + distance * ours.step / parts)))?;
            }
        }
        Ok(())
    }
}

/// `places` name the source and the target. Both sides give the odd values to the same one of them.
pub fn collisions(
    source: &Session,
    target: &Session,
    places: [String; 2],
    source_is_odd: bool,
) -> Result<Option<Error>> {
    let own = read(source, "walback", None)?;
    let other = read(target, "pg_temp", None)?;
    let pairs = own.iter().filter_map(|(name, own)| Some((name, own, other.get(name)?)));
    let meeting: Vec<_> = pairs.filter(|(_, own, other)| own.can_meet(other)).collect();
    let remedy = |is_odd: bool| {
        let statements = meeting.iter().map(|(name, own, other)| match own.interleave(other, is_odd) {
            Some(to) => format!("  {};", own.moved(name, to)),
            None => format!(
                "  -- {} has too few values left; raise its limit first",
                name.as_str().replace(['\n', '\r'], " ")
            ),
        });
        statements.collect::<Vec<_>>().join("\n")
    };
    let [here, there] = places;
    Ok((!meeting.is_empty()).then(|| {
        Error::failed(Code::SequencesCollide, "both sides can draw the same value from a sequence")
            .detail(words::list(meeting.iter().map(|(name, ..)| name)))
            .hint(format!(
                "give one side the odd values and the other the even ones.\nIn {here}:\n{}\nIn {there}:\n{}",
                remedy(source_is_odd),
                remedy(!source_is_odd)
            ))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_keeps_blocks_apart_and_stays_in_bounds() {
        let both = |next, step, last| {
            let ahead = Sequence { oid: 0, next, step, start: step.signum(), last };
            let behind = Sequence { next: next % step + step, ..ahead };
            [ahead.interleave(&behind, false), behind.interleave(&ahead, true)]
        };
        assert_eq!(both(3, 1, 1 << 31), [Some((2, 1004)), Some((2, 1003))]);
        assert_eq!(both(32001, 1, 32767), [Some((2, 32192)), Some((2, 32193))]);
        assert_eq!(both(-51, -10, -1000), [Some((-20, -291)), Some((-20, -281))]);
        assert_eq!(both(99, 1, 100), [None, None]);
    }
}
