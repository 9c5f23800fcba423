//! What every kind of evidence is read beside: the live database, and a place for files.

use std::collections::BTreeSet;

use chrono::DateTime;
use tokio_util::sync::CancellationToken;

use super::facts::Facts;
use super::live;
use super::recorder::{Author, Recorder};
use super::schema::Description;
use super::states::TrailSource;
use super::workspace::Workspace;
use crate::error::{Code, Error, Result};
use crate::journal::{DataDir, Identity};
use crate::model::name::{self, Pattern};
use crate::model::{Lsn, ObjectKind, Oid};
use crate::postgres::{Session, Settings};

const OLDEST_VERSION: u32 = 14;

pub struct Setting<'a> {
    pub workspace: &'a Workspace,
    /// It has a transaction open only while it is read.
    pub live: Session,
    pub facts: Facts,
    pub cancel: CancellationToken,
    pub tell: &'a dyn Fn(&str),
}

impl<'a> Setting<'a> {
    pub fn open(
        source: &Settings,
        workspace: &'a Workspace,
        cancel: &CancellationToken,
        tell: &'a dyn Fn(&str),
    ) -> Result<Self> {
        let live = Session::connect(source)?.cancelled_by(cancel);
        let facts = Facts::read(&live)?;
        if facts.version < OLDEST_VERSION {
            return Err(Error::failed(
                Code::ServerTooOld,
                format!("a rescue needs PostgreSQL {OLDEST_VERSION} or newer"),
            ));
        } else if facts.is_standby {
            return Err(Error::failed(Code::Standby, "the source is a standby").hint("name the primary in --source"));
        }
        Ok(Self { workspace, live, facts, cancel: cancel.clone(), tell })
    }

    pub fn equip(&self) -> Result<()> {
        live::equip(&self.live)
    }

    pub fn describe(&self) -> Result<Description> {
        self.live.run("begin isolation level repeatable read")?;
        let description = Description::read(&self.live)?;
        self.live.commit().map(|()| description)
    }

    /// A new journal that begins with a state.
    pub fn recorder(&self, first: Description) -> Result<Recorder> {
        let Facts { system, database_oid, database, encoding, .. } = &self.facts;
        let id = hex::encode(rand::random::<[u8; 8]>());
        let dir = DataDir::at(&self.workspace.private(&format!("journal-{id}"))?);
        let identity = Identity {
            format: Identity::FORMAT,
            id,
            system: system.to_string(),
            timeline: 0,
            database_oid: *database_oid,
            database: database.clone(),
            slot: String::new(),
            start_lsn: Lsn(0),
            start_time: DateTime::UNIX_EPOCH,
            encoding: *encoding,
        };
        Recorder::open(&dir, identity, first)
    }

    /// Records all that lies between the journal's last state and the live database.
    pub fn record_later_work(&self, recorder: &mut Recorder, trails: Option<&TrailSource>) -> Result<()> {
        self.live.run("begin isolation level repeatable read")?;
        let mut now = Description::read(&self.live)?;
        now.complete_from(&recorder.known);
        now.roles.extend(
            recorder
                .known
                .roles
                .iter()
                .filter(|(oid, _)| !now.roles.contains_key(*oid))
                .map(|(a, b)| (a.clone(), b.clone()))
                .collect::<Vec<_>>(),
        );
        let differences = recorder.compare_all(&self.live, &now, trails)?;
        let author = Author::Others(self.live.snapshot()?);
        self.live.commit()?;
        recorder.record(Some(now), differences, author)?;
        for table in std::mem::take(&mut recorder.passing) {
            match recorder.mirrors.get_mut(&table) {
                Some(mirror) if mirror.is_damaged => mirror.narrow()?,
                _ => _ = recorder.mirrors.remove(&table),
            }
        }
        Ok(())
    }
}

/// Every reading of each name in `--table`.
pub fn table_patterns(typed: &[String]) -> Result<Vec<Pattern>> {
    Ok(name::lists(typed, |typed| Ok(Pattern::readings(&name::parts(typed)?)))?.concat())
}

/// The tables that `--table` may mean, with their partitions and all that refer to them. `None` for all.
pub fn tables_in_scope(typed: &[String], states: &[&Description]) -> Result<Option<BTreeSet<Oid>>> {
    let patterns = table_patterns(typed)?;
    let defs = || states.iter().flat_map(|state| state.tables.values());
    let named = defs().filter(|def| patterns.iter().any(|own| own.matches_in_any_case(&def.schema, &def.name)));
    let mut tables: BTreeSet<Oid> = named.map(|def| def.oid).collect();
    // What a trigger wrote goes with the rows that fired it, and may be anywhere.
    let mut objects = states.iter().flat_map(|state| state.objects());
    let mut count = 0;
    while count < tables.len() {
        count = tables.len();
        let family: Vec<_> = defs()
            .filter(|def| tables.contains(&def.oid) || def.parents.iter().any(|own| tables.contains(own)))
            .collect();
        tables.extend(family.iter().flat_map(|def| [def.oid, def.root]));
        let keys = states.iter().flat_map(|state| state.objects());
        let children: Vec<_> =
            keys.filter(|own| own.link("references").iter().any(|column| tables.contains(&column.1))).collect();
        tables.extend(children.iter().map(|key| key.unit.1));
    }
    let has_triggers =
        objects.any(|own| matches!(own.kind, ObjectKind::Trigger | ObjectKind::Rule) && tables.contains(&own.unit.1));
    Ok((!typed.is_empty() && !has_triggers).then_some(tables))
}
