//! One test for each row of the recovery table in `segment`, and round trips across blocks and segments.

use std::fs::{self, OpenOptions};

use chrono::DateTime;
use proptest::prelude::*;

use super::fixture::identity;
use super::*;
use crate::model::{Layout, LayoutColumn, RowChange, Xid};

struct Rig(tempfile::TempDir);

impl Rig {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn open(&self, segment_bytes: u64) -> (Arc<Journal>, Writer) {
        Journal::open_with(&DataDir::at(self.0.path()), identity(), segment_bytes).unwrap()
    }

    fn segment(&self, number: u64) -> PathBuf {
        segment::path(&self.0.path().join("segments"), number)
    }

    /// Transactions 1 to `count`, each synced.
    fn fill(&self, segment_bytes: u64, count: u64) {
        let (_, mut writer) = self.open(segment_bytes);
        for n in 1..=count {
            write(&mut writer, n, 3, true);
            writer.sync().unwrap();
        }
    }

    fn xids(&self) -> Vec<u64> {
        read(&self.open(u64::MAX).0.view(), Window::default())
    }
}

fn row(n: u64, i: u64) -> RowChange {
    let columns = ["a", "b", "c"].map(|name| LayoutColumn { name: name.into(), type_id: 25 }).to_vec();
    let layout =
        Layout { table: n as u32 % 3, schema: "s".into(), name: "t".into(), full: true, doubtful: vec![], columns };
    let image = |v: u64| vec![Some(format!("{n:0100}").into()), Some(v.to_string().into()), None];
    RowChange {
        layout: Arc::new(layout),
        before: (!i.is_multiple_of(3)).then(|| image(i)),
        after: (i % 3 != 1).then(|| image(0)),
    }
}

fn write(writer: &mut Writer, n: u64, rows: u64, commit: bool) {
    writer.begin(Xid(n), Lsn(n * 10), DateTime::from_timestamp(n as i64, 0).unwrap()).unwrap();
    (0..rows).for_each(|i| writer.row(&row(n, i)).unwrap());
    if commit {
        writer.commit(Lsn(n * 10 + 5)).unwrap();
    }
}

/// The xids in the window, having checked every row of theirs.
fn read(view: &View, window: Window) -> Vec<u64> {
    let check = |entry: Entry| {
        for (i, event) in (0..).zip(entry.events()) {
            assert!(matches!(event.unwrap().1, Event::Row(found) if found == row(entry.txn.xid.0, i)));
        }
        entry.txn.xid.0
    };
    view.entries(window).unwrap().map(Result::unwrap).map(check).collect()
}

#[test]
fn every_index_finds_its_transactions_before_and_after_a_restart() {
    let rig = Rig::new();
    let check = |view: View| {
        let all = Window::default;
        assert_eq!(read(&view, all()), (1..=10_000).collect::<Vec<_>>());
        assert_eq!(read(&view, Window { lsns: Lsn(50_000)..=Lsn(50_010), ..all() }), [5000, 5001]);
        assert_eq!(read(&view, Window { xids: Xid(9999)..=Xid(20_000), ..all() }), [9999, 10_000]);
        let second = DateTime::from_timestamp(7000, 0).unwrap();
        assert_eq!(read(&view, Window { times: second..=second, ..all() }), [7000]);
        assert_eq!(read(&view, Window { tables: Some([2].into()), ..all() }).len(), 3333);
    };
    {
        let (journal, mut writer) = rig.open(20_000);
        (1..=10_000).for_each(|n| write(&mut writer, n, if n == 4500 { 30_000 } else { 2 }, true));
        writer.sync().unwrap();
        check(journal.view());
    }
    assert!(rig.segment(2).exists());
    check(rig.open(20_000).0.view());
}

#[test]
fn a_large_transaction_is_invisible_until_its_commit_and_gone_after_a_crash() {
    let rig = Rig::new();
    {
        let (journal, mut writer) = rig.open(u64::MAX);
        write(&mut writer, 1, 1, true);
        write(&mut writer, 2, 30_000, false);
        assert_eq!(writer.sync().unwrap().position(), Lsn(15));
        assert_eq!(read(&journal.view(), Window::default()), [1]);
    }
    {
        let (_, mut writer) = rig.open(u64::MAX);
        write(&mut writer, 2, 30_000, true);
    }
    assert_eq!(rig.xids(), [1, 2]);
}

#[test]
fn a_torn_tail_loses_only_its_own_group() {
    let rig = Rig::new();
    rig.fill(u64::MAX, 3);
    let file = OpenOptions::new().write(true).open(rig.segment(1)).unwrap();
    file.set_len(file.metadata().unwrap().len() - 5).unwrap();
    assert_eq!(rig.xids(), [1, 2]);
}

#[test]
fn a_segment_without_its_start_holds_nothing() {
    let rig = Rig::new();
    rig.fill(1, 2);
    fs::write(rig.segment(9), b"walb").unwrap();
    assert_eq!(rig.xids(), [1, 2]);
}

#[test]
fn a_flipped_byte_in_a_sealed_segment_is_never_read_as_data() {
    let rig = Rig::new();
    rig.fill(200, 3);
    let mut bytes = fs::read(rig.segment(1)).unwrap();
    bytes[120] ^= 1;
    fs::write(rig.segment(1), bytes).unwrap();
    let read =
        rig.open(200).0.view().find(Xid(1)).and_then(|entry| entry.unwrap().events().try_for_each(|e| e.map(drop)));
    assert_eq!(read.unwrap_err().problem.code, "journal_damaged");
}

#[test]
fn zeros_ahead_are_no_damage_and_leave_a_sealed_segment() {
    let rig = Rig::new();
    let (journal, mut writer) = rig.open(1000);
    writer.writes_zeros_ahead = true;
    for n in 1..=20 {
        write(&mut writer, n, 3, true);
        writer.sync().unwrap();
    }
    let length = |number| fs::metadata(rig.segment(number)).unwrap().len();
    assert!(length(1) < 5000 && length(*journal.view().extents().keys().last().unwrap()) > 250_000);
    drop((journal, writer));
    let stopped = Journal::read_only(&DataDir::at(rig.0.path()), identity()).unwrap();
    assert!(stopped.verify(&Default::default()).unwrap().faults.is_empty());
    assert_eq!(rig.xids(), Vec::from_iter(1..=20));
}

#[test]
fn a_missing_segment_is_a_gap() {
    let rig = Rig::new();
    rig.fill(200, 3);
    fs::remove_file(rig.segment(2)).unwrap();
    let view = rig.open(200).0.view();
    assert_eq!(
        view.history().gaps.iter().map(|gap| (gap.from_lsn, gap.to_lsn)).collect::<Vec<_>>(),
        [(Lsn(15), Lsn(25))]
    );
}

#[test]
fn a_header_that_claims_too_much_is_damage() {
    let mut header = [&[2][..], &(1_u64 << 60).to_le_bytes(), &u64::MAX.to_le_bytes(), &[0; 4]].concat();
    header.extend(crc32fast::hash(&header).to_le_bytes());
    let mut file = crate::files::nameless_in(std::env::temp_dir()).unwrap();
    std::io::Write::write_all(&mut file, &header).unwrap();
    assert!(frame::is_damage(&frame::Frame::at(&file, 0).unwrap().body(&file).unwrap_err()));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    /// What is missing at the very end is for capture to notice, as the slot is then ahead.
    #[test]
    fn after_any_damage_each_transaction_is_whole_or_in_a_gap(
        number in 1..=3_u64, at in any::<prop::sample::Index>(), mask in any::<u8>(),
    ) {
        let rig = Rig::new();
        rig.fill(400, 9);
        let mut bytes = fs::read(rig.segment(number)).unwrap();
        let at = at.index(bytes.len());
        if mask % 4 == 0 { bytes.truncate(at) } else { bytes[at] ^= mask }
        fs::write(rig.segment(number), bytes).unwrap();
        rig.open(400).0.view().verify(&Default::default()).unwrap();
        let view = rig.open(400).0.view();
        let found = read(&view, Window::default());
        for n in (1..=9).filter(|n| Lsn(n * 10) < view.position()) {
            let in_gap = view.history().gaps.iter().any(|gap| (gap.from_lsn..gap.to_lsn).contains(&Lsn(n * 10)));
            prop_assert_ne!(found.contains(&n), in_gap, "transaction {}", n);
        }
    }
}
