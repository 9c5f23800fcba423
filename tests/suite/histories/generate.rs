//! Random histories over a small schema. Every row has an identity here that the database knows nothing of.

use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

pub const SCHEMA: &str = "
    create table parent (id int primary key, code int unique, a int, n int);
    create table child (id int primary key, parent int references parent on update cascade on delete cascade, a int, n int);
    create table bag (x int, y int, a int, n int);
    create table zoned (id int, zone int, a int, n int, primary key (id, zone)) partition by list (zone);
    create table zoned_0 partition of zoned for values in (0);
    create table zoned_1 partition of zoned default;";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Parent,
    Child,
    Bag,
    Zoned,
}

/// The last column is only ever added to, so it suits `--delta`.
pub const COUNTER: usize = 3;

pub type Values = [Option<i32>; 4];
pub type RowId = (Table, u32);
pub type State = BTreeMap<RowId, Values>;

impl Table {
    pub const ALL: [Self; 4] = [Self::Parent, Self::Child, Self::Bag, Self::Zoned];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn columns(self) -> [&'static str; 4] {
        let [first, second] = [["id", "code"], ["id", "parent"], ["x", "y"], ["id", "zone"]][self as usize];
        [first, second, "a", "n"]
    }

    /// In a table without a key, all columns.
    pub fn key_length(self) -> usize {
        [1, 1, 4, 2][self as usize]
    }

    fn key(self, values: &Values) -> Vec<Option<i32>> {
        values[..self.key_length()].to_vec()
    }
}

pub fn rows(state: &State, table: Table) -> impl Iterator<Item = (&RowId, &Values)> {
    state.iter().filter(move |((of, _), _)| *of == table)
}

pub fn is_valid(state: &State) -> bool {
    let distinct = |keys: Vec<Vec<Option<i32>>>| keys.iter().collect::<BTreeSet<_>>().len() == keys.len();
    [Table::Parent, Table::Child, Table::Zoned]
        .iter()
        .all(|table| distinct(rows(state, *table).map(|(_, row)| table.key(row)).collect()))
        && distinct(
            rows(state, Table::Parent).filter(|(_, row)| row[1].is_some()).map(|(_, row)| vec![row[1]]).collect(),
        )
        && rows(state, Table::Child)
            .all(|(_, child)| child[1].is_none() || rows(state, Table::Parent).any(|(_, parent)| parent[0] == child[1]))
}

#[derive(Clone, Debug)]
pub struct Write {
    pub row: RowId,
    pub before: Option<Values>,
    pub after: Option<Values>,
}

pub struct Transaction {
    pub selected: bool,
    pub sql: String,
    pub writes: Vec<Write>,
}

impl std::fmt::Display for Transaction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let shown = |values: Option<Values>| values.map_or("none".into(), |values| values.map(literal).join(","));
        write!(f, "{}", if self.selected { "selected" } else { "kept" })?;
        self.writes
            .iter()
            .try_for_each(|w| write!(f, "; {} {} -> {}", w.row.0.name(), shown(w.before), shown(w.after)))?;
        writeln!(f)
    }
}

#[derive(Default)]
pub struct History {
    /// Makes the initial state.
    pub setup: String,
    pub initial: State,
    pub transactions: Vec<Transaction>,
    pub state: State,
    /// Kept work chose between identical rows that the selection had made alike.
    pub has_twins: bool,
    /// Selected work inserted a key that it had deleted.
    pub revives: bool,
    /// The rows that selected work has touched, each with the time of its latest write.
    touched: BTreeMap<RowId, u32>,
    /// Rows that selected work deleted. A selected insert of the same key is the same row again.
    deleted: Vec<(RowId, Values)>,
    clock: u32,
}

fn literal(value: Option<i32>) -> String {
    value.map_or("null".into(), |n| n.to_string())
}

fn random_value(random: &mut StdRng, table: Table, column: usize) -> Option<i32> {
    match (table, column) {
        (Table::Bag, 0) | (Table::Zoned, 1) => Some(random.random_range(0..2)),
        (Table::Bag, 1) => random.random_bool(0.5).then_some(1),
        (Table::Bag, _) => Some(random.random_range(0..8) / 7),
        (_, 0 | COUNTER) => Some(random.random_range(0..6)),
        _ => random.random_bool(0.8).then(|| random.random_range(0..6)),
    }
}

impl History {
    pub fn random(random: &mut StdRng) -> Self {
        let mut history = Self::default();
        let mut setup = Transaction {
            selected: false,
            sql: "delete from child; delete from parent; delete from bag; delete from zoned;".into(),
            writes: vec![],
        };
        for table in Table::ALL {
            (0..6).for_each(|_| history.insert(random, table, &mut setup));
        }
        (history.setup, history.initial) = (setup.sql, history.state.clone());
        // Fewer tables mean more writes to the same rows.
        let count = random.random_range(1..=3);
        let tables: Vec<Table> = Table::ALL.sample(random, count).copied().collect();
        while history.transactions.len() < 3 || random.random_bool(0.75) {
            let selected = history.transactions.is_empty() || random.random_bool(0.4);
            let mut txn = Transaction { selected, sql: String::new(), writes: vec![] };
            while txn.writes.is_empty() || random.random_bool(0.6) {
                let table = *tables.choose(random).unwrap();
                match random.random_range(0..10) {
                    0..2 => history.insert(random, table, &mut txn),
                    kind => history.change(random, table, kind < 4, &mut txn),
                }
            }
            history.transactions.push(txn);
        }
        history
    }

    fn insert(&mut self, random: &mut StdRng, table: Table, txn: &mut Transaction) {
        // To the journal, this would look like a row moving between partitions.
        if table == Table::Zoned
            && txn.writes.iter().rfind(|write| write.row.0 == table).is_some_and(|write| write.after.is_none())
        {
            return;
        }
        let values = [0, 1, 2, 3].map(|column| random_value(random, table, column));
        let again = self
            .deleted
            .iter()
            .position(|(row, old)| txn.selected && row.0 == table && table.key(old) == table.key(&values));
        let row = again.map_or((table, self.clock), |at| self.deleted[at].0);
        let sql = format!("insert into {} values ({});", table.name(), values.map(literal).join(", "));
        if self.attempt(txn, sql, vec![Write { row, before: None, after: Some(values) }]) {
            self.revives |= again.map(|at| self.deleted.remove(at)).is_some();
        }
    }

    fn change(&mut self, random: &mut StdRng, table: Table, delete: bool, txn: &mut Transaction) {
        let mut candidates: Vec<_> = rows(&self.state, table).collect();
        if random.random_bool(0.5) && candidates.iter().any(|(row, _)| self.touched.contains_key(row)) {
            candidates.retain(|(row, _)| self.touched.contains_key(row));
        }
        let Some((_, &before)) = candidates.choose(random).copied() else { return };
        // Among identical rows, kept work takes one that the selection never touched, and selected work one that it did.
        let mut copies: Vec<RowId> =
            rows(&self.state, table).filter(|(_, values)| **values == before).map(|(row, _)| *row).collect();
        copies.sort_by_key(|row| (self.touched.contains_key(row) != txn.selected, self.touched.get(row).copied()));
        let row = copies[0];
        self.has_twins |= !txn.selected && copies.len() > 1 && self.touched.contains_key(&row);

        let (name, columns) = (table.name(), table.columns());
        let matches: Vec<_> = columns
            .iter()
            .zip(before)
            .map(|(column, value)| format!("{column} is not distinct from {}", literal(value)))
            .collect();
        let which =
            format!("(tableoid, ctid) = (select tableoid, ctid from {name} where {} limit 1)", matches.join(" and "));
        let column = random.random_range(0..4);
        let mut after = before;
        after[column] = if column == COUNTER {
            before[column].map(|n| n + random.random_range(0..4))
        } else {
            random_value(random, table, column)
        };
        let (sql, after) = match delete {
            true => (format!("delete from {name} where {which};"), None),
            false => (
                format!("update {name} set {} = {} where {which};", columns[column], literal(after[column])),
                Some(after),
            ),
        };
        let mut writes = vec![Write { row, before: Some(before), after }];
        if table == Table::Parent && after.is_none_or(|after| after[0] != before[0]) {
            let follow = |(row, child): (&RowId, &Values)| Write {
                row: *row,
                before: Some(*child),
                after: after.map(|parent| [child[0], parent[0], child[2], child[3]]),
            };
            writes.extend(rows(&self.state, Table::Child).filter(|(_, child)| child[1] == before[0]).map(follow));
        }
        self.attempt(txn, sql, writes);
    }

    /// Adds the statement unless it would break a constraint.
    fn attempt(&mut self, txn: &mut Transaction, sql: String, writes: Vec<Write>) -> bool {
        let mut next = self.state.clone();
        for write in &writes {
            match write.after {
                Some(after) => next.insert(write.row, after),
                None => next.remove(&write.row),
            };
        }
        if !is_valid(&next) {
            return false;
        }
        for write in &writes {
            self.clock += 1;
            if txn.selected || self.touched.contains_key(&write.row) {
                let since = self.touched.entry(write.row).or_insert(self.clock);
                *since = if write.before == write.after { *since } else { self.clock };
            }
            self.deleted.extend(
                write.before.filter(|_| txn.selected && write.after.is_none()).map(|before| (write.row, before)),
            );
        }
        self.state = next;
        txn.sql += &sql;
        txn.writes.extend(writes);
        true
    }
}
