//! An ordinary connection with a blocking interface: planning and applying are sequential work on their own threads.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};
use std::{pin::pin, time::Duration};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;
use tokio::{
    runtime::Runtime,
    task::{AbortHandle, JoinHandle},
};
use tokio_postgres::types::{FromSql, FromSqlOwned, ToSql, Type};
use tokio_postgres::{Client, Config, NoTls, Row, Statement, config::SslMode};
use tokio_util::sync::CancellationToken;

use super::failure;
use super::handover::Handover;
use super::login::{self, Purpose};
use super::settings::{Endpoint, Settings};
use crate::error::{Error, Result};
use crate::model::sql::{Sql, literal, sql};
use crate::model::{Lsn, Rope, Snapshot, copy_text};

pub type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

/// For what a query of ours has the server print as SQL.
impl FromSql<'_> for Sql {
    fn from_sql(kind: &Type, raw: &[u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        String::from_sql(kind, raw).map(Self::trusted)
    }

    fn accepts(kind: &Type) -> bool {
        <String as FromSql>::accepts(kind)
    }
}

/// The runtime that drives every connection and the HTTP server.
pub fn runtime() -> &'static Runtime {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let built = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
        built.expect("the operating system refused to start threads")
    });
    &RUNTIME
}

/// Dropping it closes the socket at once, which rolls back whatever was open.
pub struct Session {
    client: Arc<Client>,
    connection: AbortHandle,
    endpoint: Endpoint,
    cancel: CancellationToken,
    patience: Option<Duration>,
    users_path: OnceLock<String>,
    has_overflowed: Arc<AtomicBool>,
    has_many_tables: AtomicBool,
    describes_by_itself: AtomicBool,
}

/// The server would drop them in one transaction, with nine locks for each.
const DROP_SINGLY: &str = "do $$ declare own regclass; begin
    foreach own in array array(select oid from pg_catalog.pg_class where relnamespace = pg_catalog.pg_my_temp_schema()
                               and relkind = 'r' and relname ~ '^walback_(stage|locations|text)_' order by oid desc) loop
      execute 'drop table if exists ' || own; commit;
    end loop; end $$";

impl Drop for Session {
    fn drop(&mut self) {
        if !*self.has_many_tables.get_mut() {
            return self.connection.abort();
        }
        let (client, connection) = (self.client.clone(), self.connection.clone());
        runtime().spawn(async move {
            let rollback = client.batch_execute("rollback; select pg_catalog.pg_advisory_unlock_all()");
            if let Ok(Ok(())) = tokio::time::timeout(Duration::from_millis(100), rollback).await {
                _ = tokio::time::timeout(Duration::from_secs(300), client.batch_execute(DROP_SINGLY)).await;
            }
            connection.abort();
        });
    }
}

impl Session {
    /// Connects to the first listed host that answers and, when there are several, is not a standby.
    pub fn connect(settings: &Settings) -> Result<Self> {
        let mut failure = failure::unreachable("every listed host is a standby");
        for endpoint in &settings.endpoints {
            match runtime().block_on(Self::log_in(settings, endpoint)) {
                Ok(session) if settings.endpoints.len() > 1 && session.value("select pg_is_in_recovery()", &[])? => {}
                Ok(session) => return Ok(session),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn log_in(settings: &Settings, endpoint: &Endpoint) -> Result<Self> {
        let handover = Handover::new(login::connect(settings, endpoint, Purpose::Queries).await?);
        let has_overflowed = handover.has_overflowed.clone();
        let (client, connection) =
            Config::new().user(&settings.user).ssl_mode(SslMode::Disable).connect_raw(handover, NoTls).await?;
        Ok(Self {
            client: Arc::new(client),
            connection: runtime().spawn(connection).abort_handle(),
            endpoint: endpoint.clone(),
            cancel: CancellationToken::new(),
            patience: None,
            users_path: OnceLock::new(),
            has_overflowed,
            has_many_tables: AtomicBool::new(false),
            describes_by_itself: AtomicBool::new(false),
        })
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Makes every call but [`Self::commit`] end as soon as `token` is cancelled.
    pub fn cancelled_by(mut self, token: &CancellationToken) -> Self {
        self.cancel = token.clone();
        self
    }

    /// Makes a call fail when the server takes longer than this. The session is useless afterwards.
    pub fn within(mut self, patience: Duration) -> Self {
        self.patience = Some(patience);
        self
    }

    /// Makes it drop its stages one by one before it closes, unless it is in the middle of a statement then.
    pub fn drop_temporary_tables_singly(&self) {
        self.has_many_tables.store(true, Relaxed);
    }

    /// Gives it the functions that describe a protected database as temporary ones, so that nothing is installed.
    pub fn learn_to_describe(&self) -> Result<()> {
        let functions = concat!(
            include_str!("../../sql/schema/tables.sql"),
            include_str!("../../sql/schema/objects.sql"),
            include_str!("../../sql/schema/others.sql"),
            include_str!("../../sql/schema/accounts.sql"),
            include_str!("../../sql/schema/rows.sql")
        );
        self.describes_by_itself.store(true, Relaxed);
        self.run(Sql::from(functions).replace("walback.", "pg_temp."))
    }

    /// The schema that has those functions.
    pub fn describer(&self) -> &'static str {
        if self.describes_by_itself.load(Relaxed) { "pg_temp" } else { "walback" }
    }

    /// Leaves it without any of the application's types in a temporary table.
    pub fn discard_temporary_tables(&self) -> Result<()> {
        self.run(DROP_SINGLY)?;
        // DISCARD would take the functions too.
        if self.describes_by_itself.load(Relaxed) { Ok(()) } else { self.run("discard temp") }
    }

    fn explain(&self, error: Error) -> Error {
        if self.has_overflowed.load(Relaxed) { failure::too_large() } else { error }
    }

    fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        runtime().block_on(async {
            tokio::select! {
                biased;
                () = self.cancel.cancelled() => Err(Error::cancelled()),
                done = work => done.map_err(|error| self.explain(error)),
                () = tokio::time::sleep(self.patience.unwrap_or_default()), if self.patience.is_some() => {
                    Err(failure::unreachable("the server stopped answering"))
                }
            }
        })
    }

    /// Runs `work` with the database's own search path behind `pg_catalog`, for SQL that its users wrote: their
    /// functions may name things without a schema. Needs an open transaction.
    pub fn with_users_path<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let path: &String = match self.users_path.get() {
            Some(path) => path,
            None => {
                self.value(crate::model::run_as::USERS_PATH, &[]).map(|path| self.users_path.get_or_init(|| path))?
            }
        };
        self.run(sql!("select set_config('search_path', {}, true)", literal(path)))?;
        let done = work()?;
        self.run("set local search_path = pg_catalog, pg_temp").map(|()| done)
    }

    pub fn pause(&self, length: Duration) -> Result<()> {
        self.wait(async {
            tokio::time::sleep(length).await;
            Ok(())
        })
    }

    /// Runs any number of statements.
    pub fn run(&self, sql: impl Into<Sql>) -> Result<()> {
        self.wait(async { Ok(self.client.batch_execute(sql.into().as_str()).await?) })
    }

    /// Not cancellable: its answer is the quickest way to know what happened.
    pub fn commit(&self) -> Result<()> {
        Ok(runtime().block_on(self.client.batch_execute("commit"))?)
    }

    /// Runs one statement and counts the rows that it affected.
    pub fn execute(&self, sql: impl Into<Sql>, params: Params) -> Result<u64> {
        self.wait(async { Ok(self.client.execute(sql.into().as_str(), params).await?) })
    }

    pub fn query(&self, sql: impl Into<Sql>, params: Params) -> Result<Vec<Row>> {
        self.wait(async { Ok(self.client.query(sql.into().as_str(), params).await?) })
    }

    pub fn row(&self, sql: impl Into<Sql>, params: Params) -> Result<Row> {
        self.wait(async { Ok(self.client.query_one(sql.into().as_str(), params).await?) })
    }

    pub fn value<T: FromSqlOwned>(&self, sql: impl Into<Sql>, params: Params) -> Result<T> {
        Ok(self.row(sql, params)?.try_get(0)?)
    }

    pub fn snapshot(&self) -> Result<Snapshot> {
        self.value::<String>("select pg_current_snapshot()::text", &[])?.parse()
    }

    /// Where the server's next WAL record goes.
    pub fn insert_position(&self) -> Result<Lsn> {
        self.value::<String>("select pg_current_wal_insert_lsn()::text", &[])?.parse()
    }

    pub fn prepare(&self, sql: impl Into<Sql>) -> Result<Statement> {
        self.wait(async { Ok(self.client.prepare(sql.into().as_str()).await?) })
    }

    pub fn prepared<T: FromSqlOwned>(&self, statement: &Statement, params: Params) -> Result<T> {
        self.wait(async { Ok(self.client.query_one(statement, params).await?.try_get(0)?) })
    }

    pub fn column<T: FromSqlOwned>(&self, sql: impl Into<Sql>, params: Params) -> Result<Vec<T>> {
        self.query(sql, params)?.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// Runs any number of statements, and returns their rows as text.
    #[cfg(feature = "testcontainers")]
    pub fn texts(&self, sql: impl Into<Sql>) -> Result<Vec<Vec<Option<String>>>> {
        let replies = self.wait(async { Ok(self.client.simple_query(sql.into().as_str()).await?) })?;
        let row = |reply| match reply {
            tokio_postgres::SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|at| row.get(at).map(str::to_owned)).collect())
            }
            _ => None,
        };
        Ok(replies.into_iter().filter_map(row).collect())
    }

    /// Reads a single text value as JSON.
    pub fn json<T: DeserializeOwned>(&self, sql: impl Into<Sql>, params: Params) -> Result<T> {
        Ok(serde_json::from_str(&self.value::<String>(sql, params)?)?)
    }

    /// Streams a result of any size. `visit` must not use a session.
    pub fn each(&self, sql: impl Into<Sql>, params: Params, mut visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
        self.wait(async {
            let mut rows = pin!(self.client.query_raw(sql.into().as_str(), params.iter().copied()).await?);
            while let Some(row) = rows.next().await {
                visit(row?)?;
            }
            Ok(())
        })
    }

    /// `visit` gets one row at a time. It may block, and use another session.
    pub fn copy_out(&self, sql: impl Into<Sql>, mut visit: impl FnMut(Bytes) -> Result<()>) -> Result<()> {
        let mut rows =
            Box::pin(self.wait(async { Ok(self.client.copy_out(sql.into().as_str()).await?) })?.ready_chunks(64));
        while let Some(chunk) = self.wait(async { Ok(rows.next().await) })? {
            chunk.into_iter().try_for_each(|row| visit(row.map_err(|why| self.explain(why.into()))?))?;
        }
        Ok(())
    }

    /// Lets the caller go on working while the data is made, and the server reads it. It must not use the session meanwhile.
    pub fn start_copy(&self, sql: impl Into<Sql>, data: JoinHandle<Rope>) -> Copying<'_> {
        let client = self.client.clone();
        let sql: Sql = sql.into();
        let task = runtime().spawn(async move {
            let mut sink = pin!(client.copy_in(sql.as_str()).await?);
            for piece in copy_text::pieces(data.await.expect("making the data does not panic")) {
                sink.send(piece?).await?;
            }
            Ok(sink.finish().await.map(drop)?)
        });
        Copying { session: self, task: Some(task) }
    }
}

/// Dropping it waits too, so that no later statement overtakes the COPY.
pub struct Copying<'a> {
    session: &'a Session,
    task: Option<JoinHandle<Result<()>>>,
}

impl Copying<'_> {
    pub fn finish(&mut self) -> Result<()> {
        self.task.take().map_or(Ok(()), |task| self.session.wait(async { task.await.expect("a COPY does not panic") }))
    }
}

impl Drop for Copying<'_> {
    fn drop(&mut self) {
        _ = self.finish();
    }
}
