//! What the fold makes of one row's history.

use std::rc::Rc;

use tokio_util::sync::CancellationToken;

use super::{ConflictOptions, RowCounter, UndoFold};
use crate::error::Result;
use crate::journal::fixture::{Fixture, image};
use crate::repair::ConflictKind::{CellChanged, InsertedRowChanged, RowWritten};
use crate::repair::Policy::{Abort, Cascade, KeepLater, KeepRow, Overwrite};
use crate::repair::{ConflictKind, EventClasses, Policy, RowRepair, TableShape};
use crate::rows::SchemaMapping;
use crate::select::Rules;
use crate::select::tests::select;

/// Tables with a key need no counting.
struct NoCounts;

impl RowCounter for NoCounts {
    fn count(&mut self, shape: &TableShape, _: &[u128]) -> Result<Vec<(u128, i64)>> {
        panic!("asked to count the rows of {}", shape.name)
    }
}

/// The repair of the one row that the transactions write.
fn undo(transactions: &[&str], selection: &str, options: ConflictOptions) -> RowRepair {
    let journal = Fixture::of_rows(transactions);
    let view = journal.view();
    let policy = options.policy;
    let (selector, selected) = select(&view, selection).unwrap();
    let classes = EventClasses::new(&view, &selected.changes, None);
    let mapping = Rc::new(SchemaMapping::plain(&view, None));
    let cancel = CancellationToken::new();
    let mut fold = UndoFold::new(classes, options, mapping, Rc::new(selector), journal.dir.path(), &cancel);
    fold.advance(&view, &"100:100:".parse().unwrap(), &mut NoCounts).unwrap();
    let rows = fold.all_rows();
    assert_eq!(rows.len(), 1, "{transactions:?}");
    fold.row(rows.min().unwrap()).unwrap().row_repair(policy)
}

fn under(policy: Policy) -> ConflictOptions {
    ConflictOptions { policy, ..ConflictOptions::default() }
}

fn kinds(repair: &RowRepair) -> Vec<ConflictKind> {
    repair.conflicts.iter().map(|(conflict, _)| conflict.kind).collect()
}

#[test]
fn later_writes_stay_and_the_selected_ones_go() {
    for (transactions, selection, wanted) in [
        (&["1 ann 10 -> 1 BAD 10"][..], "xid=1", "1 ann 10"),
        (&["1 ann 10 ->"], "xid=1", "1 ann 10"),
        (&["-> 1 BAD 10"], "xid=1", ""),
        (&["1 ann 10 -> 1 BAD 10", "1 BAD 10 -> 1 BAD 20"], "xid=1", "1 ann 20"),
        (&["1 ann 10 -> 1 BAD 10", "1 BAD 10 -> 2 BAD 10"], "xid=1", "2 ann 10"),
        (&["1 ann 10 -> 1 BAD 10", "1 BAD 10 ->"], "xid=1", ""),
        (&["1 ann 10 -> 1 BAD 10", "1 BAD 10 -> 1 BAD 20", "1 BAD 20 ->"], "xid=1,3", "1 ann 20"),
        (&["1 ann 10 -> 1 BAD 10; 1 BAD 10 -> 1 WORSE 10"], "xid=1", "1 ann 10"),
        (&["1 ann 10 -> 1 BAD 20"], "xid=1&column=account.name", "1 ann 20"),
    ] {
        let repair = undo(transactions, selection, under(Abort));
        assert_eq!((kinds(&repair), repair.wanted), (vec![], image(wanted)), "{transactions:?}");
    }
}

#[test]
fn a_policy_settles_what_a_later_write_changed_again() {
    let rewritten = ["1 ann 10 -> 1 BAD 0", "1 BAD 0 -> 1 bob 0"];
    let written_beside = ["1 ann 10 -> 1 BAD 10", "1 BAD 10 -> 1 BAD 20"];
    let adopted = ["-> 1 BAD 10", "1 BAD 10 -> 1 bob 10"];
    // `None`: the conflict stays open, so the undo is refused.
    for (transactions, policy, conflicts, wanted) in [
        (rewritten, Abort, &[CellChanged][..], None),
        (rewritten, KeepLater, &[CellChanged], Some("1 bob 10")),
        (rewritten, KeepRow, &[CellChanged, RowWritten], Some("1 bob 0")),
        (rewritten, Overwrite, &[CellChanged], Some("1 ann 10")),
        (rewritten, Cascade, &[], Some("1 ann 10")),
        (written_beside, KeepRow, &[RowWritten], Some("1 BAD 20")),
        (written_beside, Cascade, &[], Some("1 ann 20")),
        (adopted, Abort, &[InsertedRowChanged], None),
        (adopted, KeepLater, &[InsertedRowChanged], Some("1 bob 10")),
        (adopted, Overwrite, &[InsertedRowChanged], Some("")),
    ] {
        let repair = undo(&transactions, "xid=1", under(policy));
        let settled = repair.open_conflicts().next().is_none().then_some(repair.wanted.clone());
        assert_eq!((&kinds(&repair)[..], settled), (conflicts, wanted.map(image)), "{transactions:?} under {policy:?}");
    }
}

#[test]
fn a_delta_column_keeps_later_differences() {
    let balance = (100, 3);
    let options = ConflictOptions { standing: Rules { deltas: [balance].into(), ..Rules::default() }, ..under(Abort) };
    let repair = undo(&["1 ann 10 -> 1 ann 500", "1 ann 500 -> 1 ann 497"], "xid=1", options);
    assert_eq!((kinds(&repair), repair.wanted), (vec![], image("1 ann 7")));
}
