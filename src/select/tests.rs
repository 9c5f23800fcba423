//! Which changes a selection takes.

use std::rc::Rc;

use super::{Predicates, Selected, Selection, Selector};
use crate::error::{Code, Result};
use crate::journal::View;
use crate::journal::fixture::Fixture;
use crate::model::Value;
use crate::model::sql::Sql;
use crate::repair::TableShape;
use crate::rows::{Conversion, Converter};

/// For selections that have nothing to ask a server.
struct NoQuestions;

impl Predicates for NoQuestions {
    fn test(&mut self, _: &TableShape, predicate: &str, _: &[super::Images]) -> Result<Vec<bool>> {
        panic!("asked about {predicate}")
    }

    fn converter(&self, _: crate::model::Encoding) -> Rc<dyn Converter> {
        Rc::new(Self)
    }
}

impl Converter for NoQuestions {
    fn convert(&self, conversion: &Rc<Conversion>, _: &Value) -> Result<Option<Value>> {
        panic!("asked to convert to {}", conversion.to)
    }

    fn evaluate(&self, expression: &Sql, _: &Sql, _: Option<String>) -> Result<Option<Value>> {
        panic!("asked for {expression}")
    }
}

/// From `FIELD=VALUE` with `&` between.
fn selection(typed: &str) -> Result<Selection> {
    Selection::from_pairs(typed.split('&').filter_map(|pair| pair.split_once('=')).map(|(a, b)| (a.into(), b.into())))
}

/// Groups to leave out follow the selection, each after ` except `.
pub fn select(view: &View, typed: &str) -> Result<(Selector, Selected)> {
    let groups = typed.split(" except ").map(selection).collect::<Result<Vec<_>>>()?;
    let selector = Selector::resolve(view, &groups[0], &groups[1..])?;
    let selected = Selected::find(view, &selector, &mut NoQuestions)?;
    Ok((selector, selected))
}

/// Its row changes are the events 1 to 6.
fn journal() -> Fixture {
    Fixture::of_rows(&[
        "-> 1 ann 10; note: -> 1 hello 0",
        "1 ann 10 -> 1 bob 10",
        "1 bob 10 -> 1 bob 20; note: 1 hello 0 ->",
        "1 bob 20 ->",
    ])
}

#[test]
fn fields_intersect_and_their_values_unite() {
    let journal = journal();
    for (typed, events) in [
        ("xid=1", &[1, 2][..]),
        ("xid=1, 3", &[1, 2, 4, 5]),
        ("from-xid=3", &[4, 5, 6]),
        ("from-xid=2&to-xid=3", &[3, 4, 5]),
        ("from-lsn=0/400", &[4, 5, 6]),
        ("since=2026-01-01 00:02Z&until=2026-01-01 00:03Z", &[3, 4, 5]),
        ("from-xid=1&table=note", &[2, 5]),
        ("from-xid=1&table=public.acc*", &[1, 3, 4, 6]),
        ("from-xid=1&op=delete", &[5, 6]),
        ("from-xid=1&op=INSERT&op=delete&table=account", &[1, 6]),
        ("from-xid=1&column=account.balance", &[4]),
        ("xid=2&table=note", &[]),
        ("from-xid=1 except table=note", &[1, 3, 4, 6]),
        ("from-xid=1 except table=note&op=delete", &[1, 2, 3, 4, 6]),
        ("from-xid=1 except xid=1 except op=update", &[5, 6]),
    ] {
        let (_, selected) = select(&journal.view(), typed).unwrap();
        assert_eq!(Vec::from_iter(selected.changes.ids()), events, "{typed}");
    }
}

#[test]
fn a_slip_is_an_error_and_never_a_wider_selection() {
    let journal = journal();
    for (typed, code) in [
        ("tabel=note", Code::UnknownField),
        ("table=notes", Code::UnknownTable),
        ("column=account.total", Code::UnknownColumn),
        ("op=upsert", Code::BadOp),
        ("xid=two", Code::BadXid),
        ("from-xid=9", Code::UnknownXid),
        ("from-xid=3&to-xid=2", Code::EmptyRange),
        ("since=2026-01-01 00:02", Code::TimeNeedsZone),
        ("label=release", Code::UnknownLabel),
        ("from-xid=1 except xid=9", Code::UnknownXid),
        ("from-xid=1 except ", Code::BadGroup),
    ] {
        let error = select(&journal.view(), typed).err().unwrap_or_else(|| panic!("{typed} was accepted"));
        assert!(error.is(code), "{typed}: {error}");
    }
}
