//! Lists the keys of the rows in a span, so that a search for a few rows reads only the spans that have them.
//!
//! The list lies in Keys blocks just after its span: a head, and then the sorted prints in one or more parts. It can only
//! spare a read. Where it is missing, damaged or by other columns, the span is read.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use fs_err::File;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::frame::{self, Frame, Kind, sound};
use super::{Span, View};
use crate::error::Result;
use crate::model::{Catalog, EventId, Layout, Oid, RowChange, Value, without_scale};

/// A span with more gets no list, which would have to be in memory whole.
const MOST_KEYS: usize = 4 << 20;
const KEYS_IN_A_PART: usize = 8192;
/// To look for more costs about as much as to read.
const MOST_SOUGHT: usize = 4096;

/// For each table, the columns that its rows are listed by; none if they are not.
type Columns = BTreeMap<Oid, Vec<String>>;

#[derive(Serialize, Deserialize)]
struct Head {
    events: Range<EventId>,
    columns: Columns,
    parts: u32,
}

/// Numbers that differ only in their scale are alike.
pub fn key_hash<'a>(values: impl IntoIterator<Item = &'a Value>) -> u64 {
    let text = |value: &'a Value| without_scale(value.as_deref().unwrap_or_default());
    values
        .into_iter()
        .fold(0, |hash, value| xxh3_64_with_seed(text(value), hash).rotate_left(29) ^ hash.wrapping_mul(3))
}

fn print(table: Oid, hash: u64) -> u32 {
    (hash >> 32) as u32 ^ table.wrapping_mul(0x9e37_79b9)
}

fn part_of(print: u32, parts: u32) -> u32 {
    ((u64::from(print) * u64::from(parts)) >> 32) as u32
}

/// The keys of some rows, on their way to a list.
#[derive(Default)]
pub(super) struct KeyList {
    columns: Columns,
    prints: Vec<u32>,
}

/// Finds the key in the rows of each layout, by its address, which the value keeps alive.
#[derive(Default)]
pub(super) struct KeyPlaces(FxHashMap<usize, (Arc<Layout>, Vec<usize>)>);

impl KeyPlaces {
    /// Empty where the rows have no key that can be trusted.
    pub fn of(&mut self, layout: &Arc<Layout>, key: impl FnOnce() -> Vec<String>) -> &[usize] {
        let find = || {
            let place = |name: &String| layout.columns.iter().position(|sent| sent.name == *name);
            let places = key().iter().map(place).collect::<Option<_>>();
            (layout.clone(), places.filter(|_| layout.full && layout.doubtful.is_empty()).unwrap_or_default())
        };
        &self.0.entry(Arc::as_ptr(layout).addr()).or_insert_with(find).1
    }
}

impl KeyList {
    fn note_columns<'a>(&mut self, table: Oid, names: impl Iterator<Item = &'a String> + Clone) {
        let known = self.columns.entry(table).or_insert_with(|| names.clone().cloned().collect());
        if !known.iter().eq(names) {
            known.clear();
        }
    }

    pub fn add(&mut self, row: &RowChange, places: &[usize]) {
        let images = || row.before.iter().chain(&row.after);
        let is_stand_in =
            |at: &usize| images().any(|image| image[*at].as_ref().is_some_and(|own| own.starts_with_nul()));
        let places = if self.prints.len() >= MOST_KEYS || places.iter().any(is_stand_in) { &[] } else { places };
        self.note_columns(row.layout.table, places.iter().map(|at| &row.layout.columns[*at].name));
        for image in images().take_while(|_| !places.is_empty()) {
            let print = print(row.layout.table, key_hash(places.iter().map(|at| &image[*at])));
            self.prints.extend((self.prints.last() != Some(&print)).then_some(print));
        }
    }

    pub fn absorb(&mut self, mut other: Self) {
        other.columns.iter().for_each(|(table, names)| self.note_columns(*table, names.iter()));
        if other.prints.len() > self.prints.len() {
            std::mem::swap(&mut self.prints, &mut other.prints);
        }
        self.prints.extend(other.prints);
    }

    /// `events` are those whose rows it has all had.
    pub fn encode(mut self, events: Range<EventId>, out: &mut Vec<u8>) -> Result<()> {
        if self.columns.values().all(Vec::is_empty) {
            return Ok(());
        }
        self.prints.sort_unstable();
        self.prints.dedup();
        let parts = self.prints.len().div_ceil(KEYS_IN_A_PART) as u32;
        frame::encode(Kind::Keys, &postcard::to_stdvec(&Head { events, columns: self.columns, parts })?, out)?;
        let mut rest = &self.prints[..];
        for part in 0..parts {
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|print| part_of(*print, parts) == part));
            frame::encode(Kind::Keys, &own.iter().flat_map(|print| print.to_le_bytes()).collect::<Vec<_>>(), out)?;
        }
        Ok(())
    }
}

/// The Keys blocks from an offset on, as far as their headers are sound.
pub(super) fn frames(file: &File, bytes: Range<u64>) -> Result<Vec<Frame>> {
    let (mut frames, mut offset) = (Vec::new(), bytes.start);
    while offset < bytes.end
        && let Some(frame) = sound(Frame::at(file, offset))?.filter(|frame| frame.kind == Kind::Keys)
    {
        offset = frame.end();
        frames.push(frame);
    }
    Ok(frames)
}

/// What a search wants of one table.
pub enum Sought<'a> {
    Nothing,
    /// The rows in which the columns that then had these names have one of these [`key_hash`]es.
    Keys(Vec<String>, &'a BTreeSet<u64>),
    Everything,
}

impl View {
    /// False only if the span has nothing but row changes, and no image in those is sought.
    pub fn may_hold<'a>(&self, span: &Span, sought: impl Fn(Oid) -> Sought<'a>) -> Result<bool> {
        let mut wanted = Vec::new();
        for table in &span.tables {
            let is_redefined = || self.catalog().versions(*table).iter().any(|own| span.events.contains(&own.since));
            match sought(*table) {
                Sought::Nothing => {}
                Sought::Keys(names, hashes) if !names.is_empty() && !is_redefined() => {
                    wanted.push((*table, names, hashes))
                }
                _ => return Ok(true),
            }
        }
        if wanted.is_empty() || span.has_commands() {
            return Ok(span.has_commands());
        }
        let extent = &self.extents()[&span.segment];
        let file = self.journal().open_segment(span.segment, extent.generation)?;
        let frames = frames(&file, span.bytes.end..extent.bytes)?;
        let Some((first, parts)) = frames.split_first() else { return Ok(true) };
        let head = sound(first.body(&file))?.and_then(|body| postcard::from_bytes::<Head>(&body).ok());
        let fits = |head: &Head| {
            (head.events.start <= span.events.start && span.events.end <= head.events.end)
                && head.parts as usize == parts.len()
                && wanted.iter().all(|(table, names, _)| head.columns.get(table) == Some(names))
        };
        let Some(head) = head.filter(fits).filter(|head| head.parts > 0) else { return Ok(true) };
        let mut prints: Vec<u32> =
            wanted.iter().flat_map(|(table, _, hashes)| hashes.iter().map(|hash| print(*table, *hash))).collect();
        prints.sort_unstable();
        for own in prints.chunk_by(|a, b| part_of(*a, head.parts) == part_of(*b, head.parts)) {
            let Some(body) = sound(parts[part_of(own[0], head.parts) as usize].body(&file))? else { return Ok(true) };
            let listed = body.as_chunks().0;
            if own.iter().any(|print| listed.binary_search_by_key(print, |own| u32::from_le_bytes(*own)).is_ok()) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The names of their columns, and their hashes.
type Keys = (Vec<String>, BTreeSet<u64>);

/// The keys of the rows that a repair follows, for as long as they are few.
#[derive(Default)]
pub struct FollowedKeys {
    /// By the top table. `None` where they are not known.
    tables: BTreeMap<Oid, Option<Keys>>,
}

impl FollowedKeys {
    /// `key` gives the names of the key's columns with the row's [`key_hash`], if rows are told apart by those.
    pub fn add(&mut self, top: Oid, key: impl FnOnce() -> Option<(Vec<String>, u64)>) {
        let known = self.tables.entry(top).or_insert_with(|| Some(Default::default()));
        *known = known.take().and_then(|(earlier, mut hashes)| {
            let (names, hash) = key().filter(|(names, _)| hashes.is_empty() || *names == earlier)?;
            hashes.insert(hash);
            (hashes.len() <= MOST_SOUGHT).then_some((names, hashes))
        });
    }

    pub fn has_any(&self, top: Oid) -> bool {
        self.tables.contains_key(&top)
    }

    /// For a table of a span. Its keys must read now as they did then.
    pub fn sought(&self, catalog: &Catalog, (table, top): (Oid, Oid), span: &Span) -> Sought<'_> {
        let versions = catalog.versions_from(table, span.events.start);
        let stays = versions.last().is_some_and(|last| !last.dropped)
            && [table, top].iter().all(|own| catalog.next_identity(*own, span.events.start).is_none());
        match self.tables.get(&top) {
            Some(Some((names, hashes))) if stays => Sought::Keys(names.clone(), hashes),
            _ => Sought::Everything,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::fixture::{Fixture, image};
    use crate::journal::{DataDir, Editor, Journal, Window, fixture};
    use crate::model::Transaction;

    /// Four spans with the accounts from 0, 100,000 and so on, of which the last is growing.
    fn accounts() -> Fixture {
        let inserts = |span: u32| {
            let noise = |id: u32| xxhash_rust::xxh3::xxh3_128(&id.to_le_bytes());
            let ids = span * 100_000..span * 100_000 + if span < 3 { 20_000 } else { 1 };
            ids.map(|id| format!("-> {id} {:x} 0", noise(id))).collect::<Vec<_>>().join(";")
        };
        let mut work = [0, 1, 2, 3].map(inserts);
        work[2] += "; 7 a 0 -> 8.50 a 0; note: -> 100007 a 0";
        Fixture::of_rows(&work.each_ref().map(String::as_str))
    }

    fn holders(view: &View, column: &str, key: &str) -> Vec<usize> {
        let hashes = [key_hash(&image(key).unwrap())].into();
        let sought = |table| if table == 100 { Sought::Keys(vec![column.into()], &hashes) } else { Sought::Nothing };
        let spans = view.spans(&Window::default()).unwrap().map(Result::unwrap).enumerate();
        spans.filter(|(_, span)| view.may_hold(span, sought).unwrap()).map(|(at, _)| at).collect()
    }

    #[test]
    fn only_the_spans_with_a_key_and_those_without_a_list_are_read() {
        let fixture = accounts();
        let reopened = Journal::read_only(&DataDir::at(fixture.dir.path()), fixture::identity()).unwrap();
        // The first span defines the table.
        for view in [fixture.view(), reopened] {
            (100_000..120_000).step_by(97).for_each(|id| assert_eq!(holders(&view, "id", &id.to_string()), [0, 1, 3]));
            ["7", "8.5", "219999"].iter().for_each(|key| assert_eq!(holders(&view, "id", key), [0, 2, 3]));
            assert_eq!(holders(&view, "id", "100007"), [0, 1, 3]);
            assert_eq!(holders(&view, "id", "50000"), [0, 3]);
            assert_eq!(holders(&view, "name", "50000"), [0, 1, 2, 3]);
        }
    }

    #[test]
    fn rows_that_compress_well_fill_a_span_by_their_number() {
        let work = vec!["1 a 0 -> 1 a 1"; 40_000].join(";");
        let fixture = Fixture::of_rows(&[&work, &work, &work]);
        assert_eq!(["1", "2"].map(|key| holders(&fixture.view(), "id", key)), [vec![0, 1, 2], vec![0]]);
    }

    struct Without(&'static str);

    impl Editor for Without {
        fn may_change(&self, span: &Span) -> bool {
            span.tables.contains(&200)
        }

        fn may_change_rows(&self, _: &Transaction) -> bool {
            true
        }

        fn row(&mut self, _: EventId, _: &Transaction, row: &mut RowChange) -> bool {
            row.after.as_ref().is_none_or(|after| after[0] != Some(self.0.into()))
        }

        fn transaction(&mut self, _: &mut Transaction) {}
    }

    #[test]
    fn a_rewrite_keeps_the_lists_without_what_it_erases() {
        let mut fixture = accounts();
        fixture.seal();
        fixture.view().journal().rewrite(&mut Without("200001")).unwrap();
        let found = ["100001", "200001", "200002"].map(|key| holders(&fixture.view(), "id", key));
        assert_eq!(found, [vec![0, 1, 3], vec![0, 3], vec![0, 2, 3]]);
        assert!(fixture.view().verify(&Default::default()).unwrap().faults.is_empty());
    }
}
