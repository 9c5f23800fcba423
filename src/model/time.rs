//! Times as operators paste them.

use chrono::format::{Parsed, StrftimeItems, parse_and_remainder};
use chrono::{DateTime, FixedOffset, Local, NaiveDate, NaiveTime, SecondsFormat, TimeDelta, TimeZone, Utc};
use chrono_tz::Tz;

use crate::error::{Code, Error, Result};

/// PostgreSQL counts microseconds from 2000-01-01; this is that instant in Unix microseconds.
pub const POSTGRES_EPOCH: i64 = 946_684_800_000_000;

/// How far another machine's clock may be ahead of ours.
const SKEW: TimeDelta = TimeDelta::seconds(10);

/// chrono's patterns. None begins with the day or the month in digits, which countries order differently. `date` prints
/// the last one, and its year after the clock.
const DAYS: [&str; 9] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%a, %d %B %Y",
    "%a %d %B %Y",
    "%d %B %Y",
    "%B %d, %Y",
    "%B %d %Y",
    "%a %B %d, %Y",
    "%a %B %d",
];
const CLOCKS: [&str; 7] =
    ["%I:%M:%S%.f %p", "%I:%M %p", "%I %p", "%H:%M:%S,%9f", "%H:%M:%S,%3f", "%H:%M:%S%.f", "%H:%M"];

/// One of [`local`], [`zoned`] and [`past`], or the like.
pub type ReadTime<'a> = &'a dyn Fn(&str) -> Result<Period>;

/// The instants that a typed time stands for: `14:02` is a whole minute.
#[derive(Debug, PartialEq)]
pub struct Period {
    pub first: DateTime<Utc>,
    pub last: DateTime<Utc>,
}

fn bad_duration(typed: &str) -> Error {
    Error::usage(Code::BadDuration, format!("{typed:?} is not a length of time")).hint("write it like 500ms, 5s or 2m")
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

/// For a command that only looks. Without a zone it is this machine's time.
pub fn local(typed: &str) -> Result<Period> {
    parse(typed, Utc::now(), Some(&Local))
}

pub fn zoned(typed: &str) -> Result<Period> {
    parse(typed, Utc::now(), None::<&Utc>)
}

/// For a command that changes something. A time that has not come would take in all that there is.
pub fn past(typed: &str) -> Result<Period> {
    zoned(typed)?.passed(typed, Utc::now())
}

/// The same for a time without a zone, which must mean the same on this machine and in the database.
pub fn past_in_both(typed: &str, database_zone: Option<&str>) -> Result<Period> {
    let now = Utc::now();
    let zone = database_zone.and_then(|name| Tz::from_str_insensitive(name).ok());
    let here = parse(typed, now, Some(&Local))?;
    if zone.is_some_and(|zone| parse(typed, now, Some(&zone)).is_ok_and(|there| there == here)) {
        return here.passed(typed, now);
    }
    let there = database_zone.unwrap_or("unknown while it cannot be reached");
    Err(needs_zone(typed, &format!("this machine is at {}, and the database's zone is {there}", Local::now().offset())))
}

fn needs_zone(typed: &str, why: &str) -> Error {
    Error::usage(Code::TimeNeedsZone, format!("{typed:?} names no time zone"))
        .detail(why)
        .hint(format!("add one, such as '{0} UTC', '{0} +01:00' or '{0} Europe/Berlin'", typed.trim()))
}

impl Period {
    fn passed(self, typed: &str, now: DateTime<Utc>) -> Result<Self> {
        if self.first > now + SKEW {
            return Err(Error::usage(Code::BadTime, format!("{typed:?} is in the future"))
                .detail(format!("it is {}, and now is {}", format(self.first), format(now)))
                .hint("add its date or `yesterday`, correct its zone, or write `now`"));
        }
        Ok(Self { last: self.last.min(now.max(self.first)), ..self })
    }
}

enum Day {
    Date(NaiveDate),
    Today,
    Yesterday,
    Unnamed,
}

/// A typed time, apart from its zone.
struct WallClock {
    day: Day,
    clock: NaiveTime,
    length: TimeDelta,
}

/// The fields of the first pattern that the text begins with, and the rest of the text.
fn take<'a>(text: &'a str, patterns: &[&str]) -> Option<(Parsed, &'a str)> {
    patterns.iter().find_map(|pattern| {
        let mut fields = Parsed::new();
        let rest = parse_and_remainder(&mut fields, text, StrftimeItems::new(pattern)).ok()?;
        // The hour of `Mar 1 13:02` is no year.
        let is_hour = fields.year().is_some_and(|year| year < 1000);
        // Nor is the start of `AMERICA/LIMA` a morning.
        let taken = &text[..text.len() - rest.len()];
        let splits_a_word = taken.ends_with(char::is_alphabetic) && rest.starts_with(char::is_alphabetic);
        (!is_hour && !splits_a_word).then_some((fields, rest))
    })
}

fn take_clock(text: &str) -> Option<(NaiveTime, TimeDelta, &str)> {
    let (mut fields, rest) = take(text, &CLOCKS)?;
    let fraction = text[..text.len() - rest.len()].split(['.', ',']).nth(1).unwrap_or_default();
    let digits = fraction.bytes().take_while(u8::is_ascii_digit).count().min(6) as u32;
    let length = match (fields.minute(), fields.second()) {
        (_, Some(_)) => TimeDelta::microseconds(10_i64.pow(6 - digits)),
        _ => TimeDelta::minutes(1),
    };
    fields.set_minute(fields.minute().unwrap_or(0).into()).ok()?;
    Some((fields.to_naive_time().ok()?, length, rest))
}

/// Also gives the zone, which may be empty. The text is in upper case.
fn read_wall_clock(text: &str) -> Option<(WallClock, &str)> {
    let (date, day, rest) = match (take(text, &DAYS), text.strip_prefix("TODAY"), text.strip_prefix("YESTERDAY")) {
        (Some((date, rest)), ..) => (Some(date), Day::Unnamed, rest),
        (_, Some(rest), _) => (None, Day::Today, rest),
        (.., Some(rest)) => (None, Day::Yesterday, rest),
        _ => (None, Day::Unnamed, text),
    };
    let before_clock = rest.trim_start_matches([',', 'T']).trim_start().trim_start_matches("AT ");
    let whole_day = (rest != text).then_some((NaiveTime::MIN, TimeDelta::days(1), rest));
    let (clock, length, rest) = take_clock(before_clock).or(whole_day)?;
    let mut words: Vec<&str> = rest.split_whitespace().collect();
    let day = match date {
        Some(mut date) => {
            if date.year().is_none() {
                let at = words.iter().position(|word| word.starts_with(|c: char| c.is_ascii_digit()))?;
                date.set_year(words.remove(at).parse().ok()?).ok()?;
            }
            Day::Date(date.to_naive_date().ok()?)
        }
        None => day,
    };
    (words.len() < 2).then(|| (WallClock { day, clock, length }, words.pop().unwrap_or_default()))
}

fn parse<Z: TimeZone>(typed: &str, now: DateTime<Utc>, usual_zone: Option<&Z>) -> Result<Period> {
    let bad = |detail: &str| {
        Error::usage(Code::BadTime, format!("{typed:?} is not a time")).detail(detail).hint(
            "write it like 2026-03-01T14:02:00Z, '2026-03-01 14:02 Europe/Berlin', 'yesterday 14:02 UTC' or '15m ago'",
        )
    };
    let text = typed.trim().to_ascii_uppercase();
    if text == "NOW" {
        return Ok(Period { first: now, last: now });
    }
    if let Some(span) = text.strip_suffix("AGO") {
        let span =
            span.strip_prefix("AN ").or(span.strip_prefix("A ")).map_or(span.to_owned(), |unit| format!("1 {unit}"));
        let span = humantime::parse_duration(span.trim().to_lowercase().as_str()).map_err(|e| bad(&e.to_string()))?;
        let instant = TimeDelta::from_std(span).ok().and_then(|span| now.checked_sub_signed(span));
        return instant.map(|at| Period { first: at, last: at }).ok_or_else(|| bad("it is too long ago"));
    }
    let (wall, zone) =
        read_wall_clock(&text).ok_or_else(|| bad("a date must begin with its year, or name its month"))?;
    let period = if zone.is_empty() {
        let why = "over HTTP and with --yes nobody confirms which zone was meant";
        wall.place(usual_zone.ok_or_else(|| needs_zone(typed, why))?, now)
    } else if zone.contains('/')
        && let Ok(region) = Tz::from_str_insensitive(zone)
    {
        wall.place(&region, now)
    } else {
        let unknown = format!("the zone {zone} is unknown or ambiguous; use its UTC offset, with + as %2B in a URL");
        wall.place(&read_zone(zone).ok_or_else(|| bad(&unknown))?, now)
    };
    period.ok_or_else(|| bad("the clocks changed then, so it happened twice or never; add the UTC offset"))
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
        _ => {
            // chrono wants two digits for the hours.
            let (sign, digits) = zone.split_at_checked(1)?;
            let padding = if digits.split(':').next()?.len() == 1 { "0" } else { "" };
            let padded = format!("{sign}{padding}{digits}");
            let (fields, rest) = take(&padded, &["%#z"])?;
            return if rest.is_empty() { fields.to_fixed_offset().ok() } else { None };
        }
    };
    FixedOffset::east_opt(minutes * 60)
}

impl WallClock {
    fn place<Z: TimeZone>(&self, zone: &Z, now: DateTime<Utc>) -> Option<Period> {
        let now = now.with_timezone(zone).naive_local();
        let date = match self.day {
            Day::Date(date) => date,
            Day::Yesterday => now.date().pred_opt()?,
            // Just after midnight, 23:50 means yesterday.
            Day::Unnamed if self.clock - now.time() > TimeDelta::hours(12) => now.date().pred_opt()?,
            Day::Today | Day::Unnamed => now.date(),
        };
        let start = date.and_time(self.clock);
        let end = start.checked_add_signed(self.length - TimeDelta::microseconds(1))?;
        let instant = |local| zone.from_local_datetime(&local).single().map(|time| time.to_utc());
        Some(Period { first: instant(start)?, last: instant(end)? })
    }
}

/// What SQL calls the present time.
pub const CLOCK_FUNCTIONS: [&str; 7] = [
    "now",
    "current_timestamp",
    "current_date",
    "localtimestamp",
    "clock_timestamp",
    "statement_timestamp",
    "transaction_timestamp",
];

/// Whether an expression, as the server prints it, is the present time with nothing added.
pub fn is_clock(expression: &str) -> bool {
    let mut words = expression.split(|c: char| !c.is_alphanumeric() && c != '_');
    words.any(|word| CLOCK_FUNCTIONS.contains(&word.to_lowercase().as_str()))
        && !expression.contains(" + ")
        && !expression.contains(" - ")
}

/// Whether the server's text for a date or a timestamp could be its clock's reading in a transaction that ended then.
pub fn is_reading_of_clock(text: &str, commit: DateTime<Utc>) -> bool {
    let Ok((day, rest)) = NaiveDate::parse_and_remainder(text, "%Y-%m-%d") else { return false };
    // What has no zone may be in any.
    let (clock, hours) = match NaiveTime::parse_and_remainder(rest, " %H:%M:%S%.f") {
        Ok((clock, "+00")) => (clock, 2),
        Ok((clock, _)) => (clock, 16),
        Err(_) => (NaiveTime::MIN, 38),
    };
    (day.and_time(clock).and_utc() - commit).abs() <= TimeDelta::hours(hours)
}

/// Whether the server's text for a timestamp is the time of a transaction that ended then, so that it owes nothing to the value before.
pub fn is_time_of(text: &str, commit: DateTime<Utc>) -> bool {
    let time = chrono::NaiveDateTime::parse_from_str(text.trim_end_matches("+00"), "%Y-%m-%d %H:%M:%S%.f");
    time.is_ok_and(|time| (-SKEW..=TimeDelta::minutes(1)).contains(&(commit - time.and_utc())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(typed: &str) -> Result<(String, String)> {
        let now = "2026-03-01T00:10:00Z".parse().unwrap();
        parse(typed, now, None::<&Utc>).map(|period| (format(period.first), format(period.last)))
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
    fn one_instant_has_many_spellings() {
        for typed in [
            "2026-02-03 14:02 Europe/Berlin",
            "2026-02-03 08:02 america/new_york",
            "2026-02-03 8:02 am America/New_York",
            "2026-02-03 08:02:00 America/Lima",
            "2026-02-03 14:02+1",
            "2026-02-03 18:32 +5:30",
            "2026-02-03T14:02:00+0100",
            "2026-02-03 1:02 PM UTC",
            "2026-02-03 13:02:00,000 UTC",
            "2026-02-03T13:02:00,000000000+00:00",
            "2026/02/03 13:02:00 UTC",
            "Tue Feb  3 13:02:00 UTC 2026",
            "Tue Feb 3 14:02:00 2026 +0100",
            "Tue 03 Feb 2026 01:02:00 PM UTC",
            "Tue, 03 Feb 2026 13:02:00 GMT",
            "3 February 2026 13:02Z",
            "February 3, 2026 at 1:02\u{202f}pm utc",
        ] {
            assert_eq!(read(typed).unwrap().0, "2026-02-03T13:02:00.000000Z", "{typed}");
        }
        for (typed, first) in [
            ("yesterday UTC", "2026-02-28T00:00"),
            ("today America/New_York", "2026-02-28T05:00"),
            ("yesterday 2pm +01", "2026-02-28T13:00"),
            ("an hour ago", "2026-02-28T23:10"),
            ("12:00am utc", "2026-03-01T00:00"),
        ] {
            assert!(read(typed).unwrap().0.starts_with(first), "{typed}");
        }
    }

    #[test]
    fn never_guesses() {
        for typed in ["14:02", "yesterday", "2026-02-03"] {
            assert_eq!(read(typed).unwrap_err().problem.code, "time_needs_zone", "{typed}");
        }
        for typed in [
            "",
            "25:00Z",
            "2026-02-30 10:00Z",
            "2026-02-03 25:00Z",
            "01/02/2026",
            "01-02-03 4:05Z",
            "14:02 IST",
            "14:02 UTC+1",
            "14:02 +01:00x",
            "x ago",
            "Mon, 03 Feb 2026 13:02:00 GMT",
            "2025-10-26 02:30 Europe/Berlin",
        ] {
            assert_eq!(read(typed).unwrap_err().problem.code, "bad_time", "{typed}");
        }
    }

    #[test]
    fn a_change_takes_only_what_has_passed() {
        let now = "2026-03-01T09:00:30Z".parse().unwrap();
        let passed = |typed| parse(typed, now, Some(&Utc)).unwrap().passed(typed, now);
        assert_eq!(passed("today").unwrap().last, now);
        assert!(passed("09:00:35").is_ok() && passed("09:01").is_err() && passed("17:30").is_err());
    }
}
