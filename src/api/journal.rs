//! Routes that read the journal.

use axum::{Json, extract::State};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::input::{Id, Paging, Query};
use super::problem::Problems;
use super::{App, blocking};
use crate::error::{Code, Error, Result};
use crate::inspect::Deploy;
use crate::inspect::history::{RowHistory, RowRequest};
use crate::inspect::{Change, Freshness, Reader, Report, Timeline, TransactionDetail, TransactionSummary};
use crate::jobs::Page;
use crate::model::Lsn;
use crate::select::Selection;

/// An answer, and how current the journal was that gave it.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct FromJournal<T> {
    #[serde(flatten)]
    pub answer: T,
    pub journal: Freshness,
}

#[derive(Serialize, ToSchema)]
pub struct Synced {
    lsn: Lsn,
}

async fn read<T: Send + 'static>(
    app: App,
    work: impl FnOnce(&mut Reader) -> Result<T> + Send + 'static,
) -> Result<Json<FromJournal<T>>> {
    blocking(app, |app, cancel| {
        let mut reader = Reader::new(&app.capture, cancel)?;
        Ok(Json(FromJournal { answer: work(&mut reader)?, journal: reader.freshness }))
    })
    .await
}

/// Returns once the journal holds all that was committed before the call.
#[utoipa::path(post, path = "/v1/sync", responses((status = 200, body = Synced), Problems))]
pub async fn sync(State(app): State<App>) -> Result<Json<Synced>> {
    blocking(app, |app, cancel| Ok(Json(Synced { lsn: app.capture.sync(cancel)?.position() }))).await
}

/// The transactions that hold a selected change.
#[utoipa::path(get, path = "/v1/transactions",
    params(Selection, Paging,
        ("except" = Option<Vec<String>>, Query, description = "A group to leave out, such as `table=doc op=delete`"),
        ("order" = Option<String>, Query, description = "`newest` first (the default) or `oldest` first")),
    responses((status = 200, body = FromJournal<Page<TransactionSummary>>), Problems))]
pub async fn transactions(
    State(app): State<App>,
    mut query: Query,
) -> Result<Json<FromJournal<Page<TransactionSummary>>>> {
    let paging = query.paging()?;
    let newest_first = query.choice("order", ["newest", "oldest"], true)?;
    let (select, except) = query.selection()?;
    read(app, move |reader| {
        reader.transactions((&select, &except), newest_first, paging.cursor.as_deref(), paging.limit)
    })
    .await
}

/// One transaction with its first changes.
#[utoipa::path(get, path = "/v1/transactions/{xid}",
    params(("xid" = String, Path), ("limit" = Option<usize>, Query, description = "How many changes; 100 unless given")),
    responses((status = 200, body = FromJournal<TransactionDetail>), Problems))]
pub async fn transaction(
    State(app): State<App>,
    Id(xid): Id,
    query: Query,
) -> Result<Json<FromJournal<TransactionDetail>>> {
    let xid = xid.parse()?;
    let paging = query.only_paging()?;
    read(app, move |reader| reader.transaction(xid, paging.limit)).await
}

/// The selected row changes in commit order, with their before and after images.
#[utoipa::path(get, path = "/v1/changes",
    params(Selection, Paging, ("except" = Option<Vec<String>>, Query, description = "A group to leave out")),
    responses((status = 200, body = FromJournal<Page<Change>>), Problems))]
pub async fn changes(State(app): State<App>, mut query: Query) -> Result<Json<FromJournal<Page<Change>>>> {
    let paging = query.paging()?;
    let (select, except) = query.selection()?;
    read(app, move |reader| reader.changes((&select, &except), paging.cursor.as_deref(), paging.limit)).await
}

/// When the selected work began and ended, its tables, columns and authors, and what in it looks like damage.
#[utoipa::path(get, path = "/v1/report",
    params(Selection, ("except" = Option<Vec<String>>, Query, description = "A group to leave out"),
        ("limit" = Option<usize>, Query, description = "How many suspects; 10 unless given")),
    responses((status = 200, body = FromJournal<Report>), Problems))]
pub async fn report(State(app): State<App>, mut query: Query) -> Result<Json<FromJournal<Report>>> {
    let limit = query.count("limit", 10)?;
    let (select, except) = query.selection()?;
    read(app, move |reader| reader.report((&select, &except), limit)).await
}

/// The selected changes over time, by table and operation, with schema changes, truncates, undos and gaps.
#[utoipa::path(get, path = "/v1/timeline",
    params(Selection, ("except" = Option<Vec<String>>, Query, description = "A group to leave out"),
        ("buckets" = Option<usize>, Query, description = "The most buckets; 120 unless given")),
    responses((status = 200, body = FromJournal<Timeline>), Problems))]
pub async fn timeline(State(app): State<App>, mut query: Query) -> Result<Json<FromJournal<Timeline>>> {
    let buckets = query.count("buckets", 120)?;
    let (select, except) = query.selection()?;
    read(app, move |reader| reader.timeline((&select, &except), buckets)).await
}

/// One row's changes under every key that it has had, and the commands that took or converted its values.
#[utoipa::path(get, path = "/v1/history",
    params(("table" = String, Query),
        ("key" = Vec<String>, Query, description = "The key's values in order, or `COLUMN=VALUE` for any columns"),
        Paging, ("order" = Option<String>, Query, description = "`newest` first (the default) or `oldest` first")),
    responses((status = 200, body = FromJournal<RowHistory>), Problems))]
pub async fn history(State(app): State<App>, mut query: Query) -> Result<Json<FromJournal<RowHistory>>> {
    let mut tables = query.take("table");
    let key = query.take("key");
    let newest_first = query.choice("order", ["newest", "oldest"], true)?;
    let Paging { cursor, limit } = query.only_paging()?;
    let table = if tables.len() == 1 && !key.is_empty() { tables.pop() } else { None };
    let table = table.ok_or_else(|| {
        Error::usage(Code::BadParameter, "a history needs one table and a key")
            .hint("write it like ?table=customer&key=7")
    })?;
    read(app, move |reader| reader.history(&RowRequest { table, key, newest_first, cursor, limit })).await
}

/// The migrations in the journal by deploy, newest first.
#[utoipa::path(get, path = "/v1/migrations", params(Paging), responses((status = 200, body = FromJournal<Page<Deploy>>), Problems))]
pub async fn migrations(State(app): State<App>, query: Query) -> Result<Json<FromJournal<Page<Deploy>>>> {
    let paging = query.only_paging()?;
    read(app, move |reader| reader.deploys(paging.cursor.as_deref(), paging.limit)).await
}

/// The later row changes that put back a value which the job's undo took out. A plan that selects `relapses` undoes those cells.
#[utoipa::path(get, path = "/v1/jobs/{id}/relapses", params(("id" = String, Path), Paging),
    responses((status = 200, body = FromJournal<Page<Change>>), Problems))]
pub async fn relapses(State(app): State<App>, Id(id): Id, query: Query) -> Result<Json<FromJournal<Page<Change>>>> {
    let paging = query.only_paging()?;
    let select = Selection { relapses: vec![id], ..Selection::default() };
    read(app, move |reader| reader.changes((&select, &[]), paging.cursor.as_deref(), paging.limit)).await
}
