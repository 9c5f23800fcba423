//! What the rows must satisfy for the script to succeed, in a form that can be tried without running it.
//!
//! The server checks all of this for itself when the script runs. The probes let a preview say so beforehand.

use std::sync::Arc;

use super::script::{Builder, Probe, Test};
use crate::model::{EventId, Object, ObjectId, ObjectKind as Kind};

type Wording = (EventId, Arc<Object>);

impl Builder<'_> {
    fn probe(&mut self, wanted: &Object, columns: Vec<(ObjectId, String)>, test: Test) {
        if wanted.facet("inherited").is_none()
            && self.object(wanted.unit).kind == Kind::Table
            && !self.object(wanted.unit).is_foreign()
        {
            self.script.probes.push(Probe { object: wanted.id, table: wanted.unit, columns, test });
        }
    }

    fn named(&self, columns: &[ObjectId], (since, then): &Wording) -> Vec<(ObjectId, String)> {
        let found = columns.iter().filter_map(|id| self.wanted_schema.objects().near(*id, *since));
        let own = found.filter(|column| column.kind == Kind::Column && column.unit == then.unit);
        own.map(|column| (self.wanted_schema.lineages.of(column.id), column.name.clone())).collect()
    }

    pub fn probe_unique(&mut self, wanted: &Object, wording: &Wording) {
        let then = &wording.1;
        if let Ok(elements) = serde_json::from_str(then.text("elements")) {
            let predicate = then.sql("predicate");
            let nulls_equal = !then.text("nulls_equal").is_empty();
            self.probe(wanted, self.named(&then.uses, wording), Test::Unique { elements, predicate, nulls_equal });
        }
    }

    pub fn probe_constraint(&mut self, wanted: &Object, wording: &Wording) {
        let then = &wording.1;
        let references = wanted.link("references");
        match (then.text("type"), references.first()) {
            ("c", _) => self.probe(wanted, self.named(&then.uses, wording), Test::Check(then.sql("test"))),
            ("f", Some(first)) => {
                let test = Test::References { parent: self.object(*first).unit, columns: references.to_vec() };
                self.probe(wanted, self.named(then.link("columns"), wording), test);
            }
            _ => self.probe_unique(wanted, wording),
        }
    }

    pub fn probe_nulls(&mut self, column: &Object) {
        self.probe(column, vec![(column.id, column.name.clone())], Test::NotNull);
    }

    pub fn probe_fit(&mut self, column: &Object) {
        let wanted_schema = self.wanted_schema;
        let Some(live) = wanted_schema.live(column.id) else { return };
        let enumeration =
            column.uses.iter().find(|used| wanted_schema.get(**used).is_some_and(|used| used.kind == Kind::Enum));
        let test = match enumeration.filter(|own| live.uses.contains(own)) {
            Some(own) => {
                let going = wanted_schema.objects().within(*own).filter(|label| wanted_schema.get(label.id).is_none());
                Test::Avoids(going.map(|label| label.name.clone()).collect())
            }
            None if [column, live]
                .iter()
                .all(|side| side.text("base").starts_with("timestamp") && !side.text("base").ends_with("[]")) =>
            {
                return;
            }
            None if column.uses.iter().any(|used| self.diff.make.contains(used)) => return,
            None => Test::Fits {
                old_type: column.sql("type"),
                time_zone: self.zone(column.id).unwrap_or_else(|| "UTC".into()),
            },
        };
        self.probe(column, vec![(column.id, column.name.clone())], test);
    }
}
