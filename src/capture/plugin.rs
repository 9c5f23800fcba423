//! The slot's output plugin: how to start each, and what reads it.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::checks::Server;
use super::link::Capture;
use super::naming::{Naming, Origins};
use crate::decode::{pgoutput, wal2json};
use crate::error::{Code, Error, Result};
use crate::model::sql::sql;
use crate::model::{Lsn, Scope};
use crate::postgres::{Replication, Session};

/// An origin's number goes to the next one that is made after it is dropped.
const ORIGINS_KEEP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Plugin {
    #[default]
    Pgoutput,
    Wal2json,
}

pub enum Reader<'a> {
    Pgoutput(pgoutput::Decoder),
    Wal2json(Box<Naming<'a>>),
}

impl Plugin {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pgoutput => "pgoutput",
            Self::Wal2json => "wal2json",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Pgoutput, Self::Wal2json].into_iter().find(|plugin| plugin.name() == name)
    }

    /// Refuses one that `output_plugin_libraries` is seen to leave out.
    pub fn require_allowed(self, server: &Server) -> Result<()> {
        let Some(list) = &server.allowed_plugins else { return Ok(()) };
        let mut names: Vec<_> = list.split(',').map(|name| name.trim().trim_matches('"')).collect();
        if names.contains(&self.name()) {
            return Ok(());
        }
        names.retain(|name| !name.is_empty());
        names.push(self.name());
        let wanted: Vec<_> = names.iter().map(|name| format!("'{}'", name.replace('\'', "''"))).collect();
        let set = format!("ALTER SYSTEM SET output_plugin_libraries = {}; SELECT pg_reload_conf();", wanted.join(", "));
        Err(self.not_allowed().detail(format!("it is '{list}'")).hint(format!("as a superuser, run {set}")))
    }

    fn not_allowed(self) -> Error {
        Error::failed(
            Code::PluginMissing,
            format!("the server's output_plugin_libraries does not list {}", self.name()),
        )
    }

    /// Puts the server's refusal to load it in those words. A plain role cannot read the setting beforehand.
    pub(super) fn explain(self, error: Error) -> Error {
        if error.is_state("58P01") {
            Error::failed(Code::PluginMissing, format!("the server cannot load {}", self.name()))
                .detail(error.problem.detail)
                .hint("install it on the server, as with Debian's postgresql-NN-wal2json; or use --plugin pgoutput")
        } else if error.is_state("42501") && error.problem.hint.contains("output_plugin_libraries") {
            self.not_allowed().hint("have a superuser add it to that setting, and reload the server")
        } else {
            error
        }
    }

    pub(super) fn reader<'a>(self, capture: &'a Capture, session: &Session, scope: &Scope) -> Result<Reader<'a>> {
        if self == Self::Pgoutput {
            return Ok(Reader::Pgoutput(Default::default()));
        }
        let decoder = wal2json::Decoder::new(upper_half(session)?);
        let catalog = capture.journal.view().catalog().clone();
        let scratch = capture.dir.subdirectory("scratch")?;
        Ok(Reader::Wal2json(Box::new(Naming::new(decoder, origins(capture), scope.clone(), catalog, scratch))))
    }

    pub(super) async fn start(self, connection: &mut Replication, slot: &str, from: Lsn) -> Result<()> {
        if self == Self::Pgoutput {
            return connection.start(slot, from, pgoutput::OPTIONS).await;
        }
        match connection.start(slot, from, sql!("{}, {}", wal2json::OPTIONS, wal2json::EXACT_NUMBERS)).await {
            Err(error) if error.is_state("22023") => connection.until_ready().await?,
            started => return started,
        }
        connection.run("set client_min_messages = debug1").await?;
        connection.start(slot, from, wal2json::OPTIONS).await
    }
}

/// The characters from 128 on of a database with a single-byte encoding. Empty where text needs no conversion.
pub(super) fn upper_half(session: &Session) -> Result<Vec<String>> {
    let sql = "select name::text, pg_encoding_max_length(pg_char_to_encoding(name)) from getdatabaseencoding() name";
    let row = session.row(sql, &[])?;
    let character = |byte: u8| match session.value("select convert_from($1, getdatabaseencoding())", &[&vec![byte]]) {
        Err(error) if error.is_state("22") => Ok(String::new()),
        converted => converted,
    };
    match (row.get(0), row.get::<_, i32>(1)) {
        ("UTF8" | "SQL_ASCII", _) => Ok(Vec::new()),
        (_, 1) => (128..=255).map(character).collect(),
        (name, _) => Err(Error::failed(Code::PluginUnfit, format!("wal2json cannot be used with the encoding {name}"))
            .hint("use --plugin pgoutput")),
    }
}

fn origins(capture: &Capture) -> Origins<'_> {
    let mut known: FxHashMap<u16, (String, Instant)> = FxHashMap::default();
    Box::new(move |number| {
        if known.get(&number).is_none_or(|(_, read)| read.elapsed() > ORIGINS_KEEP) {
            let sql = "select coalesce(max(roname), '#' || $1::oid) from pg_replication_origin where roident = $1::oid";
            let read = || capture.ask(|session| session.value(sql, &[&u32::from(number)]));
            // The stream's own thread is inside the runtime, where a session cannot wait.
            let name = std::thread::scope(|scope| scope.spawn(read).join()).expect("the query panicked")?;
            known.insert(number, (name, Instant::now()));
        }
        Ok(known[&number].0.clone())
    })
}
