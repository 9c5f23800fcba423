//! Routes for followers.

use axum::http::StatusCode;
use axum::{Json, extract::State};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::input::{Body, Id, Nothing, Paging, Query};
use super::problem::Problems;
use super::{App, blocking};
use crate::error::Result;
use crate::jobs::Page;
use crate::redo::followers::{Follower, FollowerRequest, Skipped, Switchover};
use crate::select::Selection;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SkipRequest {
    pub select: Selection,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ApplyRequest {
    /// A time, an LSN, or `now` for all that has committed.
    pub stop_at: String,
}

/// Adds a follower. With `load`, it answers once the target is filled.
#[utoipa::path(post, path = "/v1/followers", operation_id = "add_follower", request_body = FollowerRequest, responses((status = 201, body = Follower), Problems))]
pub async fn add(
    State(app): State<App>,
    query: Query,
    Body(request): Body<FollowerRequest>,
) -> Result<(StatusCode, Json<Follower>)> {
    query.finish()?;
    Ok((StatusCode::CREATED, Json(blocking(app, move |app, cancel| app.followers.add(request, cancel)).await?)))
}

/// Every follower, with its lag.
#[utoipa::path(get, path = "/v1/followers", operation_id = "list_followers", params(Paging), responses((status = 200, body = Page<Follower>), Problems))]
pub async fn list(State(app): State<App>, query: Query) -> Result<Json<Page<Follower>>> {
    let paging = query.only_paging()?;
    blocking(app, move |app, _| {
        Page::of_named(app.followers.list()?, |follower| &follower.name, paging.cursor.as_deref(), paging.limit)
    })
    .await
    .map(Json)
}

/// One follower, with its lag.
#[utoipa::path(get, path = "/v1/followers/{name}", operation_id = "show_follower",
    params(("name" = String, Path)), responses((status = 200, body = Follower), Problems))]
pub async fn show(State(app): State<App>, Id(name): Id) -> Result<Json<Follower>> {
    blocking(app, move |app, _| app.followers.get(&name)).await.map(Json)
}

/// Stops a follower for good. Its target keeps its data and its position.
#[utoipa::path(delete, path = "/v1/followers/{name}", operation_id = "remove_follower",
    params(("name" = String, Path)), responses((status = 200, body = Follower), Problems))]
pub async fn remove(State(app): State<App>, Id(name): Id) -> Result<Json<Follower>> {
    blocking(app, move |app, _| app.followers.remove(&name)).await.map(Json)
}

/// Nothing more is applied once this has answered.
#[utoipa::path(post, path = "/v1/followers/{name}/pause", operation_id = "pause_follower",
    params(("name" = String, Path)), responses((status = 200, body = Follower), Problems))]
pub async fn pause(State(app): State<App>, Id(name): Id, _: Body<Nothing>) -> Result<Json<Follower>> {
    blocking(app, move |app, _| app.followers.pause(&name, true)).await.map(Json)
}

/// Follows again, with its delay.
#[utoipa::path(post, path = "/v1/followers/{name}/resume", operation_id = "resume_follower",
    params(("name" = String, Path)), responses((status = 200, body = Follower), Problems))]
pub async fn resume(State(app): State<App>, Id(name): Id, _: Body<Nothing>) -> Result<Json<Follower>> {
    blocking(app, move |app, _| app.followers.pause(&name, false)).await.map(Json)
}

/// Leaves work out. It is refused if the follower has applied some of it.
#[utoipa::path(post, path = "/v1/followers/{name}/skip", operation_id = "skip_work", request_body = SkipRequest,
    params(("name" = String, Path)), responses((status = 200, body = Skipped), Problems))]
pub async fn skip(State(app): State<App>, Id(name): Id, Body(request): Body<SkipRequest>) -> Result<Json<Skipped>> {
    blocking(app, move |app, cancel| app.followers.skip(&name, request.select, cancel)).await.map(Json)
}

/// Starts applying up to there, whatever the delay. The state is `catching-up` until it pauses there.
#[utoipa::path(post, path = "/v1/followers/{name}/apply-up-to", operation_id = "apply_up_to", request_body = ApplyRequest,
    params(("name" = String, Path)), responses((status = 200, body = Follower), Problems))]
pub async fn apply_up_to(
    State(app): State<App>,
    Id(name): Id,
    Body(request): Body<ApplyRequest>,
) -> Result<Json<Follower>> {
    blocking(app, move |app, cancel| app.followers.apply_up_to(&name, &request.stop_at, cancel)).await.map(Json)
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SwitchoverRequest {
    /// How long it may take to catch up; `60s` unless given.
    pub timeout: Option<String>,
}

/// Waits until the target has all that has committed, moves its sequences on, and says what is not ready.
#[utoipa::path(post, path = "/v1/followers/{name}/switchover", operation_id = "switchover", request_body = SwitchoverRequest,
    params(("name" = String, Path)), responses((status = 200, body = Switchover), Problems))]
pub async fn switchover(
    State(app): State<App>,
    Id(name): Id,
    Body(request): Body<SwitchoverRequest>,
) -> Result<Json<Switchover>> {
    let limit = crate::model::time::duration(request.timeout.as_deref().unwrap_or("60s"))?;
    blocking(app, move |app, cancel| app.followers.switchover(&name, limit, cancel)).await.map(Json)
}
