//! Finds the sequences that could give both sides of a pair the same value, and gives each side every other one.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use crate::error::{Code, Error, Kind, Result};
use crate::model::sql::{Sql, literal, sql};
use crate::model::words;
use crate::postgres::Session;

/// The most steps left between a sequence and its new place, for what is drawn before the remedy is run.
const HEADROOM: i128 = 1000;

const ATTEMPTS: u32 = 50;

#[derive(Clone, Copy, Deserialize)]
struct Sequence {
    next: i128,
    step: i128,
    last: i128,
}

/// By their quoted names. `schema` is where the session has our functions.
fn read(session: &Session, schema: &'static str) -> Result<BTreeMap<Sql, Sequence>> {
    let sql = sql!(
        "select coalesce(json_object_agg(name, json_build_object('next', next, 'step', seqincrement,
                  'last', case when seqincrement > 0 then seqmax else seqmin end)), '{{}}')::text
         from (select oid::regclass::text as name, {schema}.position(oid)::numeric as next, s.* from pg_class join pg_sequence s on seqrelid = oid
               where relpersistence = 'p' offset 0) s where next is not null",
        schema
    );
    session.json(&sql, &[])
}

fn gcd(a: i128, b: i128) -> i128 {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}

impl Sequence {
    /// The step and position that give this side every other value, or block of values, beyond what both have drawn.
    fn interleave(&self, other: &Self, is_odd: bool) -> Option<(i128, i128)> {
        let sign = self.step.signum();
        let block = self.step.abs().max(other.step.abs());
        let drawn = (self.next * sign).max(other.next * sign);
        let room = ((self.last * sign).min(other.last * sign) - drawn) / block;
        let even = (drawn.div_euclid(block) + HEADROOM.min(room / 4)).div_euclid(2) * 2;
        (room >= 8).then(|| (2 * block * sign, (even + i128::from(is_odd)) * block * sign))
    }

    fn can_meet(&self, other: &Self) -> bool {
        let span = |own: &Self| (own.next.min(own.last), own.next.max(own.last));
        let (low, high) = span(self);
        let (other_low, other_high) = span(other);
        low <= other_high && other_low <= high && (self.next - other.next) % gcd(self.step, other.step) == 0
    }
}

/// Moves one sequence on both sides while the application cannot draw on it. False if it has no room for that.
fn interleave_one(sides: [&Session; 2], name: &Sql, mut found: [Sequence; 2], source_is_odd: bool) -> Result<bool> {
    for (session, sequence) in sides.into_iter().zip(&mut found) {
        let lock = sql!("alter sequence {name} increment by {}", sequence.step, name);
        session.run(sql!("begin; set local lock_timeout = '200ms'; {lock}", lock))?;
        let next = sql!("select pg_temp.position({}::regclass)::text", literal(name));
        sequence.next =
            session.value::<Option<String>>(&next, &[])?.and_then(|next| next.parse().ok()).unwrap_or(sequence.next);
    }
    let [own, other] = &found;
    let Some(moves) = own.interleave(other, source_is_odd).zip(other.interleave(own, !source_is_odd)) else {
        return Ok(false);
    };
    for (session, (step, at)) in sides.into_iter().zip([moves.0, moves.1]) {
        session.run(sql!(
            "alter sequence {name} increment by {step}; select setval({}, {at})",
            literal(name),
            name,
            step,
            at
        ))?;
    }
    sides.iter().try_for_each(|session| session.commit()).map(|()| true)
}

/// Keeps the sequences of the source and the target apart, and returns their names. Both sessions must have learnt to describe.
pub fn interleave(sides: [&Session; 2], source_is_odd: bool) -> Result<Vec<String>> {
    let own = read(sides[0], "pg_temp")?;
    let mut others = read(sides[1], "pg_temp")?;
    let mut moved = Vec::new();
    for (name, own) in own {
        let Some(other) = others.remove(&name).filter(|other| own.can_meet(other)) else { continue };
        let refusal = |why: String| {
            Error::refused(Code::SequencesCollide, format!("both sides could draw the same value from {name}"))
                .detail(why)
                .hint("mend that, or give the sides ranges of their own with ALTER SEQUENCE; then add the follower again, without --load")
        };
        for attempt in 1.. {
            match interleave_one(sides, &name, [own, other], source_is_odd) {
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

/// `places` name the source and the target. Both sides give the odd values to the same one of them.
pub fn collisions(
    source: &Session,
    target: &Session,
    places: [String; 2],
    source_is_odd: bool,
) -> Result<Option<Error>> {
    let own = read(source, "walback")?;
    let other = read(target, "pg_temp")?;
    let pairs = own.iter().filter_map(|(name, own)| Some((name, own, other.get(name)?)));
    let meeting: Vec<_> = pairs.filter(|(_, own, other)| own.can_meet(other)).collect();
    let remedy = |is_odd: bool| {
        let statements = meeting.iter().map(|(name, own, other)| match own.interleave(other, is_odd) {
            Some((step, at)) => {
                format!("  alter sequence {name} increment by {step}; select setval({}, {at});", literal(name))
            }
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
            let ahead = Sequence { next, step, last };
            let behind = Sequence { next: step.signum(), step, last };
            [ahead.interleave(&behind, false), behind.interleave(&ahead, true)]
        };
        assert_eq!(both(3, 1, 1 << 31), [Some((2, 1002)), Some((2, 1003))]);
        assert_eq!(both(32001, 1, 32767), [Some((2, 32192)), Some((2, 32193))]);
        assert_eq!(both(-51, -10, -1000), [Some((-20, -280)), Some((-20, -290))]);
        assert_eq!(both(99, 1, 100), [None, None]);
    }
}
