//! Times as operators paste them.

use chrono::{DateTime, FixedOffset, Local, NaiveDate, NaiveTime, SecondsFormat, TimeDelta, TimeZone, Utc};

use crate::error::{Error, Result};

/// PostgreSQL counts microseconds from 2000-01-01; this is that instant in Unix microseconds.
pub const POSTGRES_EPOCH: i64 = 946_684_800_000_000;

/// What to do with a time that names no zone.
#[derive(Clone, Copy)]
pub enum Zoneless {
    Local,
    Reject,
}

/// The instants that a typed time stands for: `14:02` is a whole minute.
#[derive(Debug, PartialEq)]
pub struct Period {
    pub first: DateTime<Utc>,
    pub last: DateTime<Utc>,
}

fn bad_duration(typed: &str) -> Error {
    Error::usage("bad_duration", format!("{typed:?} is not a length of time")).hint("write it like 500ms, 5s or 2m")
}

pub fn duration_or_zero(typed: &str) -> Result<std::time::Duration> {
    humantime::parse_duration(typed).ok().filter(|span| span.as_secs() < 1 << 31).ok_or_else(|| bad_duration(typed))
}

/// One above zero.
pub fn duration(typed: &str) -> Result<std::time::Duration> {
    duration_or_zero(typed).ok().filter(|span| !span.is_zero()).ok_or_else(|| bad_duration(typed))
}

pub fn ago(span: std::time::Duration) -> DateTime<Utc> {
    let instant = TimeDelta::from_std(span).ok().and_then(|span| Utc::now().checked_sub_signed(span));
    instant.unwrap_or_default().max(DateTime::UNIX_EPOCH)
}

pub fn format(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Micros, true)
}

pub fn parse(typed: &str, now: DateTime<Utc>, zoneless: Zoneless) -> Result<Period> {
    let bad = |detail: &str| {
        Error::usage("bad_time", format!("{typed:?} is not a time"))
            .detail(detail)
            .hint("write it like 2026-03-01T14:02:00Z, '2026-03-01 14:02:00+01', '14:02 UTC' or '15m ago'")
    };
    let text = typed.trim().to_ascii_uppercase();
    if text == "NOW" {
        return Ok(Period { first: now, last: now });
    }
    if let Some(span) = text.strip_suffix("AGO") {
        let span = humantime::parse_duration(span.trim().to_lowercase().as_str()).map_err(|e| bad(&e.to_string()))?;
        let instant = TimeDelta::from_std(span).ok().and_then(|span| now.checked_sub_signed(span));
        return instant.map(|at| Period { first: at, last: at }).ok_or_else(|| bad("it is too long ago"));
    }
    let (date, rest) = match NaiveDate::parse_and_remainder(&text, "%Y-%m-%d") {
        Ok((date, rest)) if text.find('-') == Some(4) => (Some(date), rest.strip_prefix('T').unwrap_or(rest).trim()),
        _ => (None, text.as_str()),
    };
    let (clock, zone) =
        rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != ':' && c != '.').unwrap_or(rest.len()));
    let (clock, length) = match clock {
        "" if date.is_some() => (NaiveTime::MIN, TimeDelta::days(1)),
        _ => read_clock(clock).ok_or_else(|| bad(""))?,
    };
    let period = match (zone.trim(), zoneless) {
        ("", Zoneless::Reject) => {
            return Err(Error::usage("time_needs_zone", format!("{typed:?} names no time zone"))
                .detail("over HTTP and with --yes nobody confirms which zone was meant")
                .hint(format!("add one, such as '{0} UTC' or '{0}+01:00'", typed.trim())));
        }
        ("", Zoneless::Local) => place(&Local, date, clock, length, now),
        (zone, _) => {
            let offset = read_zone(zone).ok_or_else(|| {
                bad(&format!("the zone {zone} is unknown or ambiguous; use its UTC offset, with + as %2B in a URL"))
            })?;
            place(&offset, date, clock, length, now)
        }
    };
    period.ok_or_else(|| bad("the clocks changed then, so it happened twice or never; add the UTC offset"))
}

fn read_clock(text: &str) -> Option<(NaiveTime, TimeDelta)> {
    if let Ok(clock) = NaiveTime::parse_from_str(text, "%H:%M") {
        return Some((clock, TimeDelta::minutes(1)));
    }
    let digits = text.split_once('.').map_or(0, |(_, fraction)| fraction.len().min(6));
    let clock = NaiveTime::parse_from_str(text, "%H:%M:%S%.f").ok()?;
    Some((clock, TimeDelta::microseconds(10_i64.pow(6 - digits as u32))))
}

fn read_zone(zone: &str) -> Option<FixedOffset> {
    // CST, IST and BST each name several zones, so they are left out.
    let minutes = match zone {
        "Z" | "UTC" | "GMT" | "WET" => 0,
        "CET" | "WEST" => 60,
        "CEST" | "EET" => 120,
        "EEST" | "MSK" => 180,
        "HKT" | "AWST" => 480,
        "JST" | "KST" => 540,
        "AEST" => 600,
        "AEDT" => 660,
        "NZST" => 720,
        "NZDT" => 780,
        "EDT" => -240,
        "EST" | "CDT" => -300,
        "MDT" => -360,
        "MST" | "PDT" => -420,
        "PST" => -480,
        _ if zone.len() == 3 => return format!("{zone}:00").parse().ok(),
        _ if zone.len() <= 6 => return zone.parse().ok(),
        _ => return None,
    };
    FixedOffset::east_opt(minutes * 60)
}

fn place<Z: TimeZone>(
    zone: &Z,
    date: Option<NaiveDate>,
    clock: NaiveTime,
    length: TimeDelta,
    now: DateTime<Utc>,
) -> Option<Period> {
    let date = date.or_else(|| {
        // Just after midnight, 23:50 means yesterday.
        let now = now.with_timezone(zone).naive_local();
        if clock - now.time() > TimeDelta::hours(12) { now.date().pred_opt() } else { Some(now.date()) }
    })?;
    let start = date.and_time(clock);
    let instant = |local| zone.from_local_datetime(&local).single().map(|time| time.to_utc());
    Some(Period { first: instant(start)?, last: instant(start + length - TimeDelta::microseconds(1))? })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(typed: &str) -> Result<(String, String)> {
        let now = "2026-03-01T00:10:00Z".parse().unwrap();
        parse(typed, now, Zoneless::Reject).map(|period| (format(period.first), format(period.last)))
    }

    #[test]
    fn reads_what_operators_paste() {
        for (typed, first, last) in [
            ("2026-02-03T14:02:03.123456Z", "2026-02-03T14:02:03.123456Z", "2026-02-03T14:02:03.123456Z"),
            ("2026-02-03 14:02:03.5+01", "2026-02-03T13:02:03.500000Z", "2026-02-03T13:02:03.599999Z"),
            ("2026-02-03 14:02:03.123 CET", "2026-02-03T13:02:03.123000Z", "2026-02-03T13:02:03.123999Z"),
            ("2026-02-03 14:02-05:30", "2026-02-03T19:32:00.000000Z", "2026-02-03T19:32:59.999999Z"),
            ("2026-02-03 UTC", "2026-02-03T00:00:00.000000Z", "2026-02-03T23:59:59.999999Z"),
            ("23:50 utc", "2026-02-28T23:50:00.000000Z", "2026-02-28T23:50:59.999999Z"),
            ("15m ago", "2026-02-28T23:55:00.000000Z", "2026-02-28T23:55:00.000000Z"),
            ("1 hour ago", "2026-02-28T23:10:00.000000Z", "2026-02-28T23:10:00.000000Z"),
        ] {
            assert_eq!(read(typed).unwrap(), (first.into(), last.into()), "{typed}");
        }
    }

    #[test]
    fn never_guesses() {
        assert_eq!(read("14:02").unwrap_err().problem.code, "time_needs_zone");
        for typed in
            ["", "yesterday", "25:00Z", "2026-02-30 10:00Z", "01/02/2026", "01-02-03 4:05Z", "14:02 IST", "x ago"]
        {
            assert_eq!(read(typed).unwrap_err().problem.code, "bad_time", "{typed}");
        }
    }
}
