//! Reads the catalog in the undo's own transaction, and lets it commit only if that is as it should be.

use super::evaluate::UndoSession;
use crate::catalog::normalize;
use crate::ddl::Proof;
use crate::error::{Code, Error, Kind, Result};
use crate::model::sql::sql;
use crate::model::{Command, Note, ObjectId, SchemaChange, Xid};
use crate::repair::EventClass;

impl UndoSession<'_> {
    /// Needs the open transaction, with all its statements run. A run in batches gives its `first` transaction.
    pub fn prove(&mut self, first: Option<Xid>) -> Result<()> {
        let script = &self.schema_plan.script;
        let mapping = &self.schema_plan.schema_mapping;
        if script.units.is_empty() {
            return Ok(());
        }
        let describer = self.session.describer();
        let written = match first {
            None => sql!("select unnest({describer}.units_written_here())", describer),
            Some(first) => sql!("select unit from {describer}.units_written('{first}')", describer, first),
        };
        let read = sql!(
            "select {describer}.account(array(select jsonb_array_elements($1::text::jsonb) union {written}))::text",
            describer,
            written
        );
        let account: SchemaChange = self.session.json(read, &[&serde_json::to_string(&script.units)?])?;
        if !account.unread.is_empty() {
            return Err(Error::new(Kind::Contended, Code::Locked, "an object of the undo is locked"));
        }
        let mut reading = account.clone();
        normalize(&mut reading, self.view.catalog());
        let saved = super::saving::made_among(self.view.catalog(), &self.schema_plan.saved, &reading.objects);
        reading.objects.retain(|object| !saved.contains(&object.unit));
        if first.is_some() {
            // Others may have changed the schema meanwhile.
            let is_made = |id: &ObjectId, name: &str| {
                self.view.catalog().objects.now(*id).is_none()
                    && mapping
                        .diff
                        .make
                        .iter()
                        .filter_map(|made| mapping.wanted_schema.get(*made))
                        .any(|made| made.name == name)
            };
            let heads = reading
                .objects
                .iter()
                .filter(|own| own.id == own.unit && (script.units.contains(&own.id) || is_made(&own.id, &own.name)));
            let own: Vec<ObjectId> = heads.map(|head| head.id).collect();
            reading.objects.retain(|object| own.contains(&object.unit));
        }
        let classes = &self.fold.classes;
        let commands = &self.view.catalog().objects.commands;
        let is_kept = |at| {
            let xid = commands.get(&at).map_or(Xid(0), |command| command.xid);
            classes.of(xid, at, None) == EventClass::Kept
        };
        let proof = Proof {
            wanted_schema: &mapping.wanted_schema,
            diff: &mapping.diff,
            units: &script.units,
            is_kept: &is_kept,
        };
        self.proved = Some(proof.check(&reading.objects).map_err(|differences| {
            Error::refused(Code::NotProved, "the schema would not be as it was without the selected work")
                .detail(differences[..differences.len().min(20)].join("; "))
                .hint("leave the commands on these objects out with --except, and take them back by hand")
        })?);
        if script.is_partly_unreported && self.will_commit {
            self.report(account)?;
        }
        Ok(())
    }

    /// Says in the journal what the undo has changed where no event trigger fires.
    fn report(&self, mut account: SchemaChange) -> Result<()> {
        let (objects, statement, role) = Default::default();
        account.command =
            Some(Command { tag: "ALTER".into(), objects, statement, role, application: "walback".into() });
        account.sets_owner = true;
        self.undos.source.emit(&self.session, &Note::Schema(Box::new(account)), None).map(drop)
    }
}
