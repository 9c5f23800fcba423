//! The slot's output plugin: how to start each, and what reads it.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::checks::{SPARES, Server};
use super::feed::Feed;
use super::link::Capture;
use super::naming::{Naming, Origins};
use crate::decode::{Plugin, pgoutput, wal2json};
use crate::error::{Code, Error, Result};
use crate::journal::Identity;
use crate::model::sql::{Sql, literal, sql};
use crate::model::{Encoding, Lsn, Scope};
use crate::postgres::Replication;

/// An origin's number goes to the next one that is made after it is dropped.
const ORIGINS_KEEP: Duration = Duration::from_secs(1);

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

    /// wal2json converts nothing, so its bytes must be ones that we can read.
    pub fn require_encoding(self, server: &Server) -> Result<()> {
        if self == Self::Pgoutput || Encoding::named(&server.encoding).is_some() {
            return Ok(());
        }
        Err(Error::failed(Code::PluginUnfit, format!("wal2json cannot be used with the encoding {}", server.encoding))
            .hint("use --plugin pgoutput"))
    }

    pub(super) fn reader<'a>(
        self,
        capture: &'a Capture,
        server: &Server,
        scope: &Scope,
        feed: &Feed,
    ) -> Result<Reader<'a>> {
        let catalog = capture.journal.view().catalog().clone();
        let own = Encoding::named(&server.encoding).unwrap_or_default();
        if self == Self::Pgoutput {
            let has_values = !matches!(feed, Feed::WithoutValues(_));
            return Ok(Reader::Pgoutput(pgoutput::Decoder::new(
                if has_values { catalog.encoding } else { own },
                has_values,
            )));
        }
        let decoder = wal2json::Decoder::new(own, catalog.encoding);
        let scratch = capture.dir.subdirectory("scratch")?;
        Ok(Reader::Wal2json(Box::new(Naming::new(decoder, origins(capture), scope.clone(), catalog, scratch))))
    }

    pub(super) async fn start(
        self,
        connection: &mut Replication,
        (identity, server): (&Identity, &Server),
        from: Lsn,
        feed: &Feed,
    ) -> Result<()> {
        let slot = &identity.slot;
        connection.run("set client_min_messages = warning").await?;
        if identity.encoding.is_some() || matches!(feed, Feed::WithoutValues(_)) {
            connection.run(&sql!("set client_encoding = {}", literal(&server.encoding))).await?;
        }
        if self == Self::Pgoutput {
            let inserts = if matches!(feed, Feed::Protected(_)) { "" } else { "walback_inserts," };
            let listing =
                listing_publications(server.publishes_all && *feed != Feed::WithoutSpares || *feed == Feed::All);
            let binary = if matches!(feed, Feed::WithoutValues(_)) { ", binary 'true'" } else { "" };
            let options =
                sql!("{}, publication_names '{inserts}{listing}'{binary}", pgoutput::OPTIONS, inserts, listing, binary);
            return connection.start(slot, from, options).await;
        }
        let options = sql!("{}{}", wal2json::OPTIONS, table_filter(feed));
        match connection.start(slot, from, sql!("{options}, {}", wal2json::EXACT_NUMBERS, options)).await {
            Err(error) if error.is_state("22023") => connection.until_ready().await?,
            started => return started,
        }
        connection.run("set client_min_messages = debug1").await?;
        connection.start(slot, from, options).await
    }
}

/// The publications in which protected tables are listed.
pub(super) fn listing_publications(with_spares: bool) -> Sql {
    let spares =
        (2..u32::from(SPARES) + 2).take_while(|_| with_spares).map(|number| sql!(",walback_changes_{number}", number));
    sql!("walback_changes{}", spares.collect::<Sql>())
}

/// A name that would need escaping is left to be dropped on arrival.
fn table_filter(feed: &Feed) -> Sql {
    let Feed::Protected(withheld) = feed else { return Sql::new() };
    let is_plain = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-$".contains(&byte));
    let plain = withheld.iter().filter(|(schema, table)| is_plain(schema) && is_plain(table));
    let names: Vec<String> = plain.map(|(schema, table)| format!("{schema}.{table}")).collect();
    if names.is_empty() { Sql::new() } else { sql!(", \"filter-tables\" '{}'", Sql::trusted(names.join(","))) }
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
