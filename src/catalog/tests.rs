//! Descriptions as the server gives them, and what the journal keeps of them.

use serde_json::{Value, json};

use super::{Class, class_of, normalize, twin_name};
use crate::model::{Catalog, ObjectId, SchemaChange};

fn part(kind: &str, id: [u32; 3], name: &str) -> Value {
    json!({"kind": kind, "id": id, "unit": [1259, 20000, 0], "name": name, "stamp": "", "facets": {}, "uses": []})
}

/// Records a description of table 20000 with these parts, and returns it as it was journaled.
fn describe(catalog: &mut Catalog, parts: &[Value], more: Value) -> SchemaChange {
    let objects = [&[part("table", [1259, 20000, 0], "sale")], parts].concat();
    let mut note = json!({"units": [[1259, 20000, 0]], "objects": objects});
    note.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let mut change: SchemaChange = serde_json::from_value(note).unwrap();
    normalize(&mut change, catalog);
    let id = catalog.objects.changes_from(0).count() as u64;
    catalog.record(id, Default::default(), &change);
    change
}

#[test]
fn a_column_that_the_list_lacks_is_kept_as_irreversible() {
    let row = json!({"oid": "20000", "relkind": "r", "relpages": 7, "reloftype": "30000", "relfuture": true});
    let rows = json!({"rows": [[[1259, 20000, 0], [[1259, "pg_class", 700, row]]]]});
    let change = describe(&mut Catalog::default(), &[], rows);
    let kept: Vec<_> = change.objects[0].row.iter().map(|(key, value)| (&**key, &**value, class_of(key))).collect();
    assert_eq!(
        kept,
        [
            ("pg_class", "", Class::Restored),
            ("pg_class.relfuture", "true", Class::Irreversible),
            ("pg_class.relkind", "r", Class::Restored),
            ("pg_class.reloftype", "another object", Class::Reference),
        ]
    );
}

#[test]
fn a_moved_column_keeps_its_number_and_its_name() {
    let catalog = &mut Catalog::default();
    let original = part("column", [1259, 20000, 1], "price");
    let twin = part("column", [1259, 20000, 2], &twin_name("price"));
    let renamed = part("column", [1259, 20000, 2], "price");
    let dropping = json!({"gone": [[1259, 20000, 1]]});
    for (parts, more, address) in [
        (vec![original.clone()], json!({}), 1),
        (vec![original, twin.clone()], json!({"rewritten": [20000]}), 1),
        (vec![twin], dropping, 2),
        (vec![renamed], json!({}), 2),
    ] {
        let change = describe(catalog, &parts, more);
        let columns: Vec<_> = change.objects[1..].iter().map(|own| (own.id.2, &*own.name, own.address().2)).collect();
        assert_eq!((columns, change.gone, change.rewritten), (vec![(1, "price", address)], vec![], vec![]));
    }
}

#[test]
fn only_the_drop_of_what_was_never_described_is_unknown() {
    let known = [part("constraint", [2606, 20001, 0], "sale_pkey"), part("index", [1259, 20002, 0], "by_day")];
    for (kind, name, gone, is_unknown) in [
        ("index", "sale_pkey", None, false),
        ("index", "by_day", Some(20002), false),
        ("index", "other", None, true),
        ("trigger", "RI_ConstraintTrigger_a_1", None, false),
        ("table constraint", "sale_day_key", None, true),
        ("policy", "own", None, true),
    ] {
        let catalog = &mut Catalog::default();
        describe(catalog, &known, json!({}));
        let dropped = json!({"gone_names": [[[1, 30000, 0], kind, name, [name], false]]});
        let change = describe(catalog, &known, dropped);
        let expected = (Vec::from_iter(gone.map(ObjectId::relation)), is_unknown);
        assert_eq!((change.gone, !change.unmodelled.is_empty()), expected, "{kind} {name}");
    }
}
