//! Which timeline's file holds each position in the live server's past.

use crate::model::Lsn;

/// Oldest first, each with the position at which it begins.
#[derive(Clone)]
pub struct Timelines(Vec<(u32, Lsn)>);

impl Timelines {
    pub fn only(timeline: u32) -> Self {
        Self(vec![(timeline, Lsn(0))])
    }

    /// From the history file of `last`.
    pub fn parse(history: &str, last: u32) -> Option<Self> {
        let (mut timelines, mut begins) = (Vec::new(), Lsn(0));
        for line in history.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let mut fields = line.split_whitespace();
            timelines.push((fields.next()?.parse().ok()?, begins));
            begins = fields.next()?.parse().ok()?;
        }
        timelines.push((last, begins));
        Some(Self(timelines))
    }

    pub fn at(&self, lsn: Lsn) -> u32 {
        self.0.iter().rfind(|(_, begins)| *begins <= lsn).map_or(0, |(timeline, _)| *timeline)
    }

    pub fn last(&self) -> (u32, Lsn) {
        self.0[self.0.len() - 1]
    }

    /// A new timeline's first file repeats what the old one had in that segment.
    pub fn file_name(&self, segment: u64, segment_bytes: u64) -> String {
        let timeline = self.at(Lsn((segment + 1) * segment_bytes - 1));
        let in_each = (1 << 32) / segment_bytes;
        format!("{timeline:08X}{:08X}{:08X}", segment / in_each, segment % in_each)
    }
}

#[test]
fn a_segment_is_read_from_the_newest_timeline_that_has_it() {
    let timelines = Timelines::parse("1\t0/3000100\tno target\n\n3\t1/2000000\tbefore 12:00\n", 4).unwrap();
    let names = [2, 3, 0x101, 0x102].map(|segment| timelines.file_name(segment, 16 << 20));
    let wanted = [
        "000000010000000000000002",
        "000000030000000000000003",
        "000000030000000100000001",
        "000000040000000100000002",
    ];
    assert_eq!(names, wanted);
    assert_eq!(timelines.at(Lsn(0x300_0000)), 1);
    assert!(Timelines::parse("one two", 2).is_none());
}
