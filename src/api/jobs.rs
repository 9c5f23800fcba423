//! Routes for jobs.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Json, extract::State};

use super::input::{Id, Paging, Query};
use super::problem::{self, Problems};
use super::{App, blocking};
use crate::error::{Error, Kind, Result};
use crate::jobs::{Job, JobState, Page, RowConflict};
use crate::model::Outcome;

pub fn accepted(job: Job) -> Response {
    (StatusCode::ACCEPTED, [(header::LOCATION, format!("/v1/jobs/{}", job.id))], Json(job)).into_response()
}

/// Waits for the job's end. Anything but a complete job is a problem that carries the job's fields.
pub async fn outcome(app: App, id: String) -> Result<Response> {
    app.jobs.ended(&id).await;
    let job = blocking(app, move |app, _| app.jobs.get(&id)).await?;
    let Some(problem) = job.evaluation.error.clone() else { return Ok(Json(job).into_response()) };
    let failed = job.outcome == Some(Outcome::Failed) && job.state != JobState::Cancelled;
    let status = if failed { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::CONFLICT };
    Ok(problem::reply(status, Error::of(Kind::Failed, problem), Some(serde_json::to_value(job)?)))
}

/// Every job, newest first.
#[utoipa::path(get, path = "/v1/jobs", operation_id = "list_jobs", params(Paging), responses((status = 200, body = Page<Job>), Problems))]
pub async fn list(State(app): State<App>, query: Query) -> Result<Json<Page<Job>>> {
    let paging = query.only_paging()?;
    blocking(app, move |app, _| app.jobs.list(paging.cursor.as_deref(), paging.limit)).await.map(Json)
}

/// A job's progress, or the record of how it ended.
#[utoipa::path(get, path = "/v1/jobs/{id}", operation_id = "show_job",
    params(("id" = String, Path), ("wait" = Option<bool>, Query, description = "With `true`, answers when the job ends")),
    responses((status = 200, body = Job), Problems))]
pub async fn show(State(app): State<App>, Id(id): Id, query: Query) -> Result<Json<Job>> {
    if query.only_wait(false)? {
        app.jobs.ended(&id).await;
    }
    blocking(app, move |app, _| app.jobs.get(&id)).await.map(Json)
}

/// Every conflict that the run met, with those that its policy settled.
#[utoipa::path(get, path = "/v1/jobs/{id}/conflicts", operation_id = "job_conflicts", params(("id" = String, Path), Paging),
    responses((status = 200, body = Page<RowConflict>), Problems))]
pub async fn conflicts(State(app): State<App>, Id(id): Id, query: Query) -> Result<Json<Page<RowConflict>>> {
    let paging = query.only_paging()?;
    blocking(app, move |app, _| app.jobs.conflicts(&id, paging.cursor.as_deref(), paging.limit)).await.map(Json)
}

/// Asks a job to stop. Batches that have committed stay, and a commit that has begun goes through.
#[utoipa::path(post, path = "/v1/jobs/{id}/cancel", operation_id = "cancel_job", params(("id" = String, Path)),
    responses((status = 200, body = Job, description = "The job, ended unless it is still committing"), Problems))]
pub async fn cancel(State(app): State<App>, Id(id): Id) -> Result<Json<Job>> {
    let id = blocking(app.clone(), move |app, _| app.jobs.cancel(&id)).await?.id;
    _ = tokio::time::timeout(std::time::Duration::from_secs(5), app.jobs.ended(&id)).await;
    blocking(app, move |app, _| app.jobs.get(&id)).await.map(Json)
}
