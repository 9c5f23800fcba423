//! Who may call a route, and the record of those who did.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::extract::{ConnectInfo, Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::problem;
use crate::error::{Code, Error, Result};
use crate::jobs::PlanRequest;
use crate::journal::{DataDir, audit};
use crate::select::Selection;

const LIFETIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Codes(Mutex<HashMap<String, (Access, Instant)>>);

impl Codes {
    pub fn unexpired(&self) -> MutexGuard<'_, HashMap<String, (Access, Instant)>> {
        let mut codes = self.0.lock().expect("a request panicked");
        codes.retain(|_, (_, made)| made.elapsed() < LIFETIME);
        codes
    }
}

pub struct Guard {
    pub token: String,
    pub read_token: String,
    pub dir: DataDir,
    pub codes: Codes,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Full,
    /// It can look and preview, but not change anything, pass SQL or name a target.
    Read,
}

impl Access {
    fn require_full(self, what: &str) -> Result<()> {
        match self {
            Self::Full => Ok(()),
            Self::Read => {
                Err(Error::usage(Code::ReadOnly, format!("the read-only token cannot {what}"))
                    .hint("use the full token"))
            }
        }
    }

    pub fn admit_selections<'a>(self, selections: impl IntoIterator<Item = &'a Selection>) -> Result<()> {
        let has_sql = selections.into_iter().any(|selection| !selection.r#where.is_empty());
        if has_sql { self.require_full("pass SQL") } else { Ok(()) }
    }

    pub fn admit_plan(self, request: &PlanRequest) -> Result<()> {
        if request.target.is_some() || request.from_copy.is_some() {
            self.require_full("name a target")?;
        } else if [&request.fill, &request.carry, &request.resolver].iter().any(|sql| !sql.is_empty()) {
            self.require_full("pass SQL")?;
        }
        self.admit_selections(request.except.iter().chain([&request.select]))
    }
}

pub async fn authorize(State(guard): State<Arc<Guard>>, mut request: Request, next: Next) -> Result<Response> {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, token)| token.trim());
    let is = |token: &String| bool::from(given.as_bytes().ct_eq(token.as_bytes()));
    let (access, who) = match (is(&guard.token), is(&guard.read_token)) {
        (true, _) => (Access::Full, "token"),
        (_, true) => (Access::Read, "read-only token"),
        _ => {
            let error = Error::failed(Code::Unauthorized, "the token is missing or wrong").hint(
                "send Authorization: Bearer TOKEN; it is WALBACK_TOKEN, or else the file `token` in the data directory",
            );
            let reply = problem::reply(StatusCode::UNAUTHORIZED, error, None);
            return Ok(([(header::WWW_AUTHENTICATE, "Bearer")], reply).into_response());
        }
    };
    let method = request.method();
    let path = request.uri().path();
    let acts = ![Method::GET, Method::HEAD].contains(method)
        && !["/v1/sync", "/v1/plans", "/v1/sign-in-codes"].contains(&path);
    if acts {
        access.require_full("run or change anything")?;
    }
    if path == "/v1/purge" {
        guard.dir.make_room();
    }
    if acts || path == "/v1/export" || path.ends_with("/sql") {
        let from =
            request.extensions().get::<ConnectInfo<SocketAddr>>().map_or(String::new(), |peer| peer.ip().to_string());
        // Another route's query would be a mistake, and may hold a password.
        let asked = if acts { format!("{method} {path}") } else { format!("{method} {}", request.uri()) };
        let recorded = tokio::task::spawn_blocking(move || audit(&guard.dir, who, &from, &asked)).await;
        recorded.map_err(|why| Error::failed(Code::Internal, why.to_string()))??;
    }
    request.extensions_mut().insert(access);
    Ok(next.run(request).await)
}
