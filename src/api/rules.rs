//! Routes for the standing rules.

use axum::{Json, extract::State};
use serde::Deserialize;
use utoipa::ToSchema;

use super::input::{Body, Query};
use super::problem::Problems;
use super::{App, blocking};
use crate::error::Result;
use crate::undo::StandingRules;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RulesRequest {
    /// In TOML. An empty text removes them.
    text: String,
}

/// The rules that every undo applies.
#[utoipa::path(get, path = "/v1/rules", operation_id = "show_rules", responses((status = 200, body = StandingRules), Problems))]
pub async fn show(State(app): State<App>, query: Query) -> Result<Json<StandingRules>> {
    query.finish()?;
    blocking(app, |app, _| app.undos.rules()).await.map(Json)
}

/// Replaces the rules, for the plans that are made from now on.
#[utoipa::path(put, path = "/v1/rules", operation_id = "set_rules", request_body = RulesRequest,
    responses((status = 200, body = StandingRules), Problems))]
pub async fn set(
    State(app): State<App>,
    query: Query,
    Body(request): Body<RulesRequest>,
) -> Result<Json<StandingRules>> {
    query.finish()?;
    blocking(app, |app, cancel| app.undos.set_rules(request.text, cancel)).await.map(Json)
}
