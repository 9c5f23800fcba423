//! The HTTP interface. The OpenAPI document is generated from the handlers and their types.

mod console;
mod export;
mod followers;
mod input;
mod jobs;
mod journal;
mod plans;
mod points;
mod problem;
mod serve;
mod set_aside;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, routing::get};
pub use export::Frame;
pub use journal::FromJournal;
pub use serve::{TOKEN_FILE, URL_FILE, serve};
use subtle::ConstantTimeEq;
use tokio_util::sync::CancellationToken;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::capture;
use crate::error::{Error, Kind, Result};
use crate::recover::Recovery;

const BODY_BYTES: usize = 1 << 20;

type App = Arc<Recovery>;

#[derive(OpenApi)]
#[openapi(info(title = "walback"), security(("token" = [])))]
struct Document;

fn router(app: App, token: String) -> Router {
    let guarded = OpenApiRouter::new()
        .routes(routes!(journal::status))
        .routes(routes!(journal::sync))
        .routes(routes!(journal::transactions))
        .routes(routes!(journal::transaction))
        .routes(routes!(journal::changes))
        .routes(routes!(journal::report))
        .routes(routes!(journal::timeline))
        .routes(routes!(journal::history))
        .routes(routes!(export::export))
        .routes(routes!(plans::create, plans::list))
        .routes(routes!(plans::show))
        .routes(routes!(plans::changes))
        .routes(routes!(plans::conflicts))
        .routes(routes!(plans::sql))
        .routes(routes!(plans::dry_run))
        .routes(routes!(plans::execute))
        .routes(routes!(jobs::list))
        .routes(routes!(jobs::show))
        .routes(routes!(jobs::conflicts))
        .routes(routes!(jobs::cancel))
        .routes(routes!(points::create, points::list))
        .routes(routes!(points::show, points::remove))
        .routes(routes!(points::renew))
        .routes(routes!(points::finish))
        .routes(routes!(points::restore))
        .routes(routes!(followers::add, followers::list))
        .routes(routes!(followers::show, followers::remove))
        .routes(routes!(followers::pause))
        .routes(routes!(followers::resume))
        .routes(routes!(followers::skip))
        .routes(routes!(followers::apply_up_to))
        .routes(routes!(set_aside::list))
        .routes(routes!(set_aside::retry))
        .routes(routes!(set_aside::discard))
        .route_layer(middleware::from_fn_with_state(Arc::<str>::from(token), authorize));
    let (router, mut document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(healthz))
        .routes(routes!(readyz))
        .merge(guarded)
        .split_for_parts();
    document
        .components
        .get_or_insert_default()
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    let unknown = |code, title| Error::new(Kind::NotFound, code, title).hint("/openapi.json lists the routes");
    router
        .route("/openapi.json", get(async move || Json(document)))
        .merge(console::router())
        .fallback(async move || unknown("unknown_route", "there is no such route"))
        .method_not_allowed_fallback(async move || {
            problem::reply(
                StatusCode::METHOD_NOT_ALLOWED,
                unknown("wrong_method", "this route takes another method"),
                None,
            )
        })
        .layer(DefaultBodyLimit::max(BODY_BYTES))
        .with_state(app)
}

async fn authorize(State(token): State<Arc<str>>, request: Request, next: Next) -> Response {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    if given.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer") && given.trim().as_bytes().ct_eq(token.as_bytes()).into()
    }) {
        return next.run(request).await;
    }
    let error = Error::failed("unauthorized", "the token is missing or wrong")
        .hint("send Authorization: Bearer TOKEN; it is WALBACK_TOKEN, or else the file `token` in the data directory");
    ([(header::WWW_AUTHENTICATE, "Bearer")], problem::reply(StatusCode::UNAUTHORIZED, error, None)).into_response()
}

/// Runs blocking work for a request, and cancels it if the client goes away.
async fn blocking<T: Send + 'static>(
    app: App,
    work: impl FnOnce(&App, &CancellationToken) -> Result<T> + Send + 'static,
) -> Result<T> {
    let cancel = CancellationToken::new();
    let _on_disconnect = cancel.clone().drop_guard();
    let done = tokio::task::spawn_blocking(move || work(&app, &cancel)).await;
    done.unwrap_or_else(|_| {
        Err(Error::failed("internal", "the request stopped on a fault in walback")
            .hint("report it with the log of `serve`"))
    })
}

/// The process is alive.
#[utoipa::path(get, path = "/healthz", security(()), responses((status = 200, body = String)))]
async fn healthz() -> &'static str {
    "ok\n"
}

/// The slot is streaming.
#[utoipa::path(get, path = "/readyz", security(()), responses((status = 200, body = String), problem::Problems))]
async fn readyz(State(app): State<App>) -> Result<&'static str> {
    match app.capture.state() {
        capture::State::Streaming => Ok("ok\n"),
        // This route needs no token, so it says nothing about the source.
        _ => Err(Error::new(Kind::Unavailable, "not_streaming", "the slot is not streaming")
            .hint("`walback status` says why")),
    }
}
