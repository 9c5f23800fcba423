//! Works out what one table should hold after a rollback, and counts how it differs. No I/O.
//!
//! What the traffic changed should be as the traffic left it, and everything else as it was at the start. Where the
//! migration and the traffic wrote the same thing, hashes cannot tell what is right, and the table is `unproven`.

use rustc_hash::{FxHashMap, FxHashSet};

pub const STAGES: usize = 4;
const KEYS_SHOWN: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Start,
    Migrated,
    /// After the traffic.
    Written,
    RolledBack,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Same,
    Retyped,
    Gone,
    /// The rollback works its value out from other columns, in the rows that the traffic wrote.
    Given,
}

/// One for each column of the start, and a last one for all the columns that the migration added.
type Cells = Vec<Option<i64>>;

/// Equal rows, and how many of them each stage has.
pub struct Group {
    pub cells: Cells,
    pub counts: [i64; STAGES],
}

#[derive(Clone, Default)]
pub struct Tally {
    pub count: u64,
    pub keys: Vec<String>,
}

impl Tally {
    fn add(&mut self, count: i64, key: &str) {
        self.count += count.max(0) as u64;
        if count > 0 && !key.is_empty() && self.keys.len() < KEYS_SHOWN {
            self.keys.push(key.to_owned());
        }
    }
}

#[derive(Default)]
pub struct Merge {
    pub missing: Tally,
    pub extra: Tally,
    /// For each column: the cells that differ, and those of them that should hold something other than NULL.
    pub wrong: Vec<Tally>,
    pub lost: Vec<Tally>,
    pub unproven: bool,
    /// The columns as the traffic found them.
    columns: Vec<Presence>,
    keyed: bool,
    converts: bool,
    key: String,
    groups: Vec<Group>,
    /// The traffic's cells that differ, by column and key. Each is excused if the rest of the table explains it.
    doubts: Vec<(usize, String, Option<i64>)>,
    migrated_columns: FxHashSet<usize>,
    /// What the migration wrote into rows whose keys the traffic removed. A row may have moved, and taken it along.
    moved: FxHashSet<(usize, Option<i64>)>,
    /// Faults in rows that the migration removed. They may have got new keys, under which the traffic wrote them.
    rekeyed: Vec<(String, Option<usize>, bool)>,
    wrote_new_keys: bool,
    written_columns: FxHashSet<usize>,
    /// Whether the traffic added keys, and whether it removed some.
    added: bool,
    removed: bool,
}

impl Merge {
    pub fn new(columns: Vec<Presence>, keyed: bool, converts: bool) -> Self {
        let tallies = vec![Tally::default(); columns.len()];
        Self { wrong: tallies.clone(), lost: tallies, columns, keyed, converts, ..Self::default() }
    }

    /// Groups come in the order of their keys. Those that every stage has equally often may be left out.
    pub fn take(&mut self, key: &str, group: Group) {
        if self.keyed && key != self.key {
            self.row();
            key.clone_into(&mut self.key);
        }
        self.groups.push(group);
    }

    pub fn finish(mut self) -> Self {
        if self.keyed {
            self.row()
        } else {
            self.multiset()
        }
        // A down migration should convert what the traffic wrote, and give a row that moved its dropped values back.
        let may_have_moved = self.added && self.removed && self.columns.contains(&Presence::Gone);
        self.unproven |= self.converts && (may_have_moved || !self.written_columns.is_disjoint(&self.migrated_columns));
        for (column, key, value) in std::mem::take(&mut self.doubts) {
            if self.converts && self.migrated_columns.contains(&column) || self.moved.contains(&(column, value)) {
                self.unproven = true;
            } else {
                self.fault(&key, Some(column), value.is_some());
            }
        }
        for (key, column, had_value) in std::mem::take(&mut self.rekeyed) {
            if self.wrote_new_keys { self.unproven = true } else { self.fault(&key, column, had_value) }
        }
        self
    }

    /// Without a column, the row is missing.
    fn fault(&mut self, key: &str, column: Option<usize>, had_value: bool) {
        let Some(column) = column else { return self.missing.add(1, key) };
        self.wrong[column].add(1, key);
        self.lost[column].add(had_value.into(), key);
    }

    fn row(&mut self) {
        let groups = std::mem::take(&mut self.groups);
        let key = self.key.clone();
        let [start, migrated, written, last] =
            std::array::from_fn(|stage| groups.iter().find(|group| group.counts[stage] > 0).map(|group| &group.cells));
        let copies: i64 = groups.iter().map(|group| group.counts[Stage::RolledBack as usize]).sum();
        self.extra.add(copies - 1, &key);
        let is_migrated = |at: usize| start.zip(migrated).is_some_and(|(start, migrated)| start[at] != migrated[at]);
        for at in (0..self.columns.len()).filter(|at| is_migrated(*at)) {
            if migrated.is_some() && self.columns[at] != Presence::Gone {
                self.migrated_columns.extend([at]);
            }
            if written.is_none() {
                self.moved.extend(migrated.map(|migrated| (at, migrated[at])));
            }
        }
        let is_written = migrated != written;
        self.added |= is_written && migrated.is_none();
        self.removed |= is_written && written.is_none();
        // What it wrote to an added column may rightly go back into one that was dropped or rewritten for it.
        let added = self.columns.len();
        let wrote_added = self.converts
            && written.is_some_and(|row| row.get(added) != migrated.map_or(Some(&None), |row| row.get(added)));
        // Only the migration made the row, or only it took the row away, and the traffic has written under that key.
        if is_written && start.is_some() != migrated.is_some() {
            self.wrote_new_keys |= start.is_none();
            self.unproven = true;
            return;
        }
        let is_removed = start.is_some() && migrated.is_none();
        let (wanted, last) = match (if is_written { written } else { start }, last) {
            (None, None) => return,
            (None, Some(_)) => return self.extra.add(1, &key),
            (Some(_), None) if is_removed => return self.rekeyed.push((key, None, true)),
            (Some(_), None) => return self.fault(&key, None, true),
            (Some(wanted), Some(last)) => (wanted, last),
        };
        for at in 0..self.columns.len() {
            let is_untouched = !is_written || migrated.is_some_and(|migrated| migrated[at] == wanted[at]);
            let own = if is_untouched { start } else { None };
            self.written_columns.extend(own.is_none().then_some(at));
            match own {
                _ if is_written && self.columns[at] == Presence::Given => self.unproven = true,
                _ if wrote_added && (is_migrated(at) || self.columns[at] == Presence::Gone) => self.unproven = true,
                Some(start) if start[at] == last[at] => {}
                Some(start) if is_removed => self.rekeyed.push((key.clone(), Some(at), start[at].is_some())),
                Some(start) => self.fault(&key, Some(at), start[at].is_some()),
                None if wanted[at] == last[at] || self.columns[at] == Presence::Gone => {}
                None if is_migrated(at) || self.columns[at] == Presence::Retyped => self.unproven = true,
                None => self.doubts.push((at, key.clone(), wanted[at])),
            }
        }
    }

    /// The surplus of what should be there over what is, for each thing that `part` picks from a row.
    fn balance<K: Eq + std::hash::Hash>(groups: &[Group], part: impl Fn(&Cells) -> K) -> FxHashMap<K, i64> {
        let mut balance = FxHashMap::default();
        for Group { cells, counts: [start, migrated, written, last] } in groups {
            *balance.entry(part(cells)).or_default() += start + written - migrated - last;
        }
        balance
    }

    fn multiset(&mut self) {
        let groups = std::mem::take(&mut self.groups);
        let surplus = |from: usize, over: usize| {
            groups.iter().map(|group| (group.counts[from] - group.counts[over]).max(0)).sum::<i64>()
        };
        let removed = surplus(1, 2);
        self.removed = removed > 0;
        self.added = surplus(2, 1) > 0;
        let is_written = self.removed || self.added;
        let (compared, other): (Vec<usize>, Vec<usize>) =
            (0..self.columns.len()).partition(|at| !is_written || self.columns[*at] == Presence::Same);
        let part = |cells: &Cells| compared.iter().map(|at| cells[*at]).collect::<Cells>();
        let mut counts: FxHashMap<Cells, [i64; STAGES]> = FxHashMap::default();
        for group in &groups {
            let sum = counts.entry(part(&group.cells)).or_default();
            *sum = std::array::from_fn(|stage| sum[stage] + group.counts[stage]);
        }
        // The traffic removed a row that the migration had written.
        if counts.values().any(|[start, migrated, written, _]| written < migrated && start < migrated) {
            self.unproven = true;
            return;
        }
        let balance = Self::balance(&groups, part);
        let absent = balance.values().filter(|n| **n > 0).sum::<i64>();
        let net = balance.values().sum::<i64>();
        self.missing.add(net, "");
        self.extra.add(-net, "");
        if is_written && self.converts && counts.values().any(|[start, migrated, ..]| start > migrated) {
            self.unproven = true;
            return;
        }
        for at in compared.iter().copied() {
            let balance = Self::balance(&groups, |cells| cells[at]);
            let short = |nulls: bool| {
                balance.iter().filter(|(cell, n)| **n > 0 && (nulls || cell.is_some())).map(|(_, n)| n).sum::<i64>()
            };
            self.wrong[at].add(short(true) - net.max(0), "");
            self.lost[at].add(short(false) - net.max(0), "");
        }
        // Values that went to other rows show in no single column, and nor do those of the columns left out.
        let unexplained = if other.is_empty() { absent } else { absent.max(surplus(0, 3) - removed) } - net.max(0);
        if self.wrong.iter().all(|tally| tally.count == 0) {
            self.missing.add(unexplained, "");
            self.extra.add(unexplained, "");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each stage is rows such as `1:ab`, with a key and a letter for each cell. Gives missing, extra, wrong and unproven.
    fn merge(stages: [&str; STAGES], keyed: bool) -> (u64, u64, [u64; 2], bool) {
        let mut groups = std::collections::BTreeMap::<_, [i64; STAGES]>::new();
        for (stage, rows) in stages.iter().enumerate() {
            rows.split_whitespace().for_each(|row| groups.entry(row.split_once(':').unwrap()).or_default()[stage] += 1);
        }
        let mut merge = Merge::new(vec![Presence::Same; 2], keyed, false);
        for ((key, cells), counts) in groups {
            merge.take(key, Group { cells: cells.bytes().map(|cell| Some(cell.into())).collect(), counts });
        }
        let merge = merge.finish();
        (merge.missing.count, merge.extra.count, [merge.wrong[0].count, merge.wrong[1].count], merge.unproven)
    }

    #[test]
    fn the_traffic_stays_and_the_migration_goes() {
        let story = |last| ["1:ab 2:ab 3:ab", "1:xb 2:xb 4:ab", "1:xy 4:ab 5:cd", last];
        assert_eq!(merge(story("1:ay 3:ab 5:cd"), true), (0, 0, [0, 0], false));
        assert_eq!(merge(story("1:xy 3:ab 5:cd"), true), (0, 0, [1, 0], false));
        assert_eq!(merge(story("1:ab 3:ab 5:cz"), true), (0, 0, [0, 2], false));
        assert_eq!(merge(story("1:ay 2:ab 4:ab"), true), (2, 2, [0, 0], false));
    }

    #[test]
    fn what_both_wrote_is_unproven() {
        assert_eq!(merge(["1:ab", "1:xb", "1:yb", "1:zb"], true), (0, 0, [0, 0], true));
        assert_eq!(merge(["1:ab", "1:xb", "2:xb", "2:ab"], true), (0, 0, [0, 0], true));
        assert_eq!(merge(["1:ab", "2:ab", "2:ay", "1:ay"], true), (0, 0, [0, 0], true));
        assert_eq!(merge([":ab", ":xb", ":xy", ":ay"], false), (0, 0, [0, 0], true));
    }

    #[test]
    fn rows_without_a_key_are_counted() {
        let story = |last| [":ab :ab :cd", ":ab :xd", ":ab :xd :ef", last];
        assert_eq!(merge(story(":ab :ab :cd :ef"), false), (0, 0, [0, 0], false));
        assert_eq!(merge(story(":ab :cd :ef"), false), (1, 0, [0, 0], false));
        assert_eq!(merge(story(":ab :ab :xd :ef"), false), (0, 0, [1, 0], false));
        assert_eq!(merge(story(":ab :ad :cb :ef"), false), (2, 2, [0, 0], false));
    }
}
