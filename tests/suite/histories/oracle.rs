//! Replays only the kept work on the initial state. It knows each row's true identity and shares no code with walback.

use std::collections::BTreeSet;

use super::generate::{COUNTER, History, RowId, State, Table, rows};

#[derive(Default)]
pub struct Replay {
    pub state: State,
    /// Rows, still there, whose kept writes landed on selected ones.
    pub rewritten: BTreeSet<RowId>,
    /// A restored child's parent key was at some time given up, so walback may take the parent for a stranger;
    /// or a child may have been deleted only through the parent that selected work gave it.
    pub doubtful_parent: bool,
    /// Kept work deleted a row that selected work had written.
    pub lost_damage: bool,
    /// And the same transaction then inserted into that table.
    pub may_have_reinserted: bool,
    /// A kept child has followed its parent to another key.
    pub has_followed: bool,
}

pub fn replay(history: &History, selected: &[bool], policy: &str, delta: bool) -> Replay {
    let mut replay = Replay { state: history.initial.clone(), ..Replay::default() };
    // Rows that exist only through selected work, as they were inserted; and every row as it really was last.
    let (mut unborn, mut real) = (State::new(), history.initial.clone());
    let mut damaged = BTreeSet::new();
    let mut given_up = BTreeSet::new();
    let mut gone = BTreeSet::new();
    for (txn, selected) in history.transactions.iter().zip(selected) {
        for write in &txn.writes {
            let row = write.row;
            if row.0 == Table::Parent
                && write.before.is_some_and(|before| write.after.is_none_or(|after| after[0] != before[0]))
            {
                given_up.insert((write.before.unwrap()[0], *selected, row));
            }
            let Some(after) = write.after else {
                gone.insert(row);
                if !selected {
                    let was_damaged =
                        unborn.contains_key(&row) || (0..4).any(|column| damaged.contains(&(row, column)));
                    replay.lost_damage |= was_damaged;
                    replay.may_have_reinserted |=
                        was_damaged && txn.writes.iter().any(|other| other.row.0 == row.0 && other.before.is_none());
                    replay.state.remove(&row);
                    replay.rewritten.remove(&row);
                    let deletes_parent =
                        txn.writes.iter().any(|other| other.row.0 == Table::Parent && other.after.is_none());
                    replay.doubtful_parent |= row.0 == Table::Child && deletes_parent && damaged.contains(&(row, 1));
                }
                continue;
            };
            gone.remove(&row);
            // A reference means the row that had that key at the time.
            let parent = rows(&real, Table::Parent).find(|(id, parent)| !gone.contains(*id) && parent[0] == after[1]);
            let meant = parent.and_then(|(id, _)| replay.state.get(id)).map(|parent| parent[0]);
            let is_written = write.before.is_none_or(|before| before[1] != after[1]);
            let followed = meant
                .filter(|key| row.0 == Table::Child && !selected && is_written && policy != "redo" && *key != after[1]);
            replay.has_followed |= followed.is_some();
            let Some(before) = real.insert(row, after) else {
                let values = [after[0], followed.unwrap_or(after[1]), after[2], after[3]];
                if *selected { &mut unborn } else { &mut replay.state }.insert(row, values);
                continue;
            };
            let changed = (0..4).filter(|column| before[*column] != after[*column]);
            if *selected {
                damaged.extend(changed.map(|column| (row, column)));
                continue;
            }
            if unborn.contains_key(&row) && (before != after || policy == "keep-row") {
                replay.rewritten.insert(row);
                replay.state.extend(unborn.remove_entry(&row).filter(|_| policy.starts_with("keep")));
            }
            let Some(values) = replay.state.get_mut(&row) else { continue };
            // A write that changes nothing may have set any column but the key.
            let is_confirmed = |column: &usize| {
                *column >= row.0.key_length() % 4
                    && damaged.contains(&(row, *column))
                    && values[*column] != after[*column]
            };
            let written: Vec<usize> = match policy {
                "keep-row" => (0..4)
                    .filter(|column| damaged.contains(&(row, *column)) || before[*column] != after[*column])
                    .collect(),
                _ if before == after && policy != "redo" => (0..4).filter(is_confirmed).collect(),
                _ => changed.collect(),
            };
            for column in written {
                if delta && column == COUNTER {
                    values[column] = values[column].map(|n| n + after[column].unwrap() - before[column].unwrap());
                    continue;
                }
                if damaged.contains(&(row, column)) {
                    replay.rewritten.insert(row);
                    if policy == "overwrite" {
                        continue;
                    }
                }
                values[column] = after[column];
            }
            values[1] = followed.unwrap_or(values[1]);
        }
    }
    let restored = rows(&replay.state, Table::Child)
        .filter(|(row, child)| history.state.get(row).is_none_or(|now| now[1] != child[1]));
    let stays_away = |(key, selected, row): &(Option<i32>, bool, RowId)| {
        !selected || replay.state.get(row).is_none_or(|parent| parent[0] != *key)
    };
    let lost: Vec<_> = given_up.iter().filter(|parent| stays_away(parent)).map(|(key, ..)| *key).collect();
    replay.doubtful_parent |= restored.into_iter().any(|(_, child)| lost.contains(&child[1]));
    replay
}
