//! Routes for the changes that did not fit a target.

use axum::{Json, extract::State};

use super::input::{Body, Paging, Query};
use super::problem::Problems;
use super::{App, blocking};
use crate::error::Result;
use crate::jobs::Page;
use crate::redo::{AsideChange, AsideChoice, AsideOutcome};

/// The changes that are set aside, in the source's order, with their reasons and whole images.
#[utoipa::path(get, path = "/v1/set-aside", operation_id = "list_set_aside",
    params(Paging, ("target" = Option<String>, Query, description = "A follower, a named target, or `host:port/database`")),
    responses((status = 200, body = Page<AsideChange>), Problems))]
pub async fn list(State(app): State<App>, mut query: Query) -> Result<Json<Page<AsideChange>>> {
    let target = query.take("target").pop();
    let paging = query.only_paging()?;
    blocking(app, move |app, _| app.set_aside.list(target.as_deref(), paging.cursor.as_deref(), paging.limit))
        .await
        .map(Json)
}

/// Applies those that fit now. The others stay, with their new reasons.
#[utoipa::path(post, path = "/v1/set-aside/retry", operation_id = "retry_set_aside", request_body = AsideChoice, responses((status = 200, body = AsideOutcome), Problems))]
pub async fn retry(
    State(app): State<App>,
    query: Query,
    Body(choice): Body<AsideChoice>,
) -> Result<Json<AsideOutcome>> {
    query.finish()?;
    blocking(app, move |app, cancel| app.set_aside.settle(&choice, false, cancel)).await.map(Json)
}

/// Gives changes up for good.
#[utoipa::path(post, path = "/v1/set-aside/discard", operation_id = "discard_set_aside", request_body = AsideChoice, responses((status = 200, body = AsideOutcome), Problems))]
pub async fn discard(
    State(app): State<App>,
    query: Query,
    Body(choice): Body<AsideChoice>,
) -> Result<Json<AsideOutcome>> {
    query.finish()?;
    blocking(app, move |app, cancel| app.set_aside.settle(&choice, true, cancel)).await.map(Json)
}
