//! What one table should be without some of the commands that changed it, and the statements that lead there.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Fills, LeftOutTables, SchemaDiff, Script, Server, WantedSchema};
use crate::journal::fixture::Fixture;
use crate::model::{ChangeSet, Command, Object, ObjectId, ObjectKind, SchemaChange};
use crate::repair::Policy::{Abort, KeepLater, Overwrite};
use crate::repair::{EventClasses, Policy};

const SCHEMA: ObjectId = ObjectId(2615, 2200, 0);

fn object(kind: ObjectKind, id: ObjectId, parent: Option<ObjectId>, name: &str) -> Object {
    let (stamp, text, facets, links, uses, row, moved_to) = Default::default();
    Object { kind, id, unit: id, parent, name: name.into(), stamp, text, facets, links, uses, row, moved_to }
}

/// The schema with one table, given as its name and perhaps a comment.
fn described(state: &str) -> SchemaChange {
    let mut words = state.split(' ');
    let mut table = object(ObjectKind::Table, ObjectId::relation(300), Some(SCHEMA), words.next().unwrap());
    table.facets.extend(words.next().map(|comment| ("comment".into(), comment.into())));
    let objects = vec![Arc::new(object(ObjectKind::Schema, SCHEMA, None, "public")), Arc::new(table)];
    SchemaChange { units: objects.iter().map(|object| object.id).collect(), objects, ..SchemaChange::default() }
}

/// The table starts in the first state, and command 1 leads to the second. Gives the statements, or the open conflicts.
fn undo(states: &[&str], commands: &[u64], policy: Policy) -> Result<Vec<String>, Vec<String>> {
    let mut journal = Fixture::new(described(states[0]));
    for state in &states[1..] {
        let (objects, statement, role, application) = Default::default();
        let command = Command { tag: "ALTER TABLE".into(), objects, statement, role, application };
        journal.schema_change(SchemaChange { command: Some(command), ..described(state) });
    }
    let view = journal.view();
    let mut selected = ChangeSet::default();
    commands.iter().for_each(|id| selected.insert(*id));
    let classes = EventClasses::new(&view, &selected, None);
    let wanted = WantedSchema::new(&view, &classes, &LeftOutTables::new(), policy);
    let open = wanted.schema_conflicts.iter().filter(|conflict| conflict.settled.is_none());
    let open: Vec<String> = open.map(|conflict| conflict.describe()).collect();
    if !open.is_empty() {
        return Err(open);
    }
    let server = Server {
        version: 150_000,
        database: "shop".into(),
        is_superuser: true,
        roles: BTreeMap::new(),
        superusers: vec![],
        default_grantees: vec![],
    };
    let script = Script::new(&wanted, &SchemaDiff::new(&wanted, Fills::new(), None, true), &server, &classes);
    Ok(script.before.into_iter().chain(script.after).map(|statement| statement.sql.to_string()).collect())
}

#[test]
fn only_what_the_selected_commands_changed_goes_back() {
    let rename_back = r#"alter table "public"."bad" rename to "sale""#;
    for (states, commands, policy, statements) in [
        (&["sale", "bad"][..], &[1][..], Abort, &[rename_back][..]),
        (&["sale", "bad", "bad later"], &[1], Abort, &[rename_back]),
        (&["sale", "worse", "bad"], &[1, 2], Abort, &[rename_back]),
        (&["sale", "bad", "sale"], &[1, 2], Abort, &[]),
        (&["sale", "bad", "sale"], &[1], Abort, &[]),
        (&["sale good", "sale bad", "sales bad"], &[1], Abort, &[r#"comment on table "public"."sales" is E'good'"#]),
        (&["sale", "sale bad"], &[1], Abort, &[r#"comment on table "public"."sale" is null"#]),
        (&["sale", "worse", "bad"], &[1], Overwrite, &[rename_back]),
        (&["sale", "bad", "sales"], &[1], KeepLater, &[]),
    ] {
        assert_eq!(undo(states, commands, policy).unwrap(), statements, "{states:?} without {commands:?}");
    }
}

#[test]
fn a_later_change_to_the_same_aspect_conflicts() {
    for (states, conflict) in [
        (["sale", "bad", "sales"], "table public.sale had its name changed again, by transaction 2"),
        (["sale", "sale bad", "sale later"], "table public.sale had its comment changed again, by transaction 2"),
    ] {
        assert_eq!(undo(&states, &[1], Abort).unwrap_err(), [conflict], "{states:?}");
    }
}
