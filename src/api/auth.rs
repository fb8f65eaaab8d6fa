//! Letting requests in by their key, before any of their body is read.

use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::Response;
use moorage_protocol::failure::{Code, Failure};

use super::{ApiError, AppState, cutoff};
use crate::access::Caller;
use crate::config::Config;

fn no_key() -> Failure {
    Failure::new(Code::InvalidApiKey, "This route needs a key. Send the header `Authorization: Bearer KEY`.")
}

/// The key that a request has.
pub fn bearer(headers: &HeaderMap) -> Result<&str, Failure> {
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let bearer =
        value.and_then(|value| value.split_once(' ')).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    Ok(bearer.ok_or_else(no_key)?.1.trim())
}

pub async fn admit(state: &AppState, headers: &HeaderMap) -> Result<Caller, Failure> {
    state.keys.admit(bearer(headers)?).await
}

/// Browsers apply no same-origin rule to WebSockets; they only say which page is asking.
pub fn check_origin(config: &Config, headers: &HeaderMap) -> Result<(), Failure> {
    let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
    let origin = origin.to_str().unwrap_or_default();
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    let is_own = origin.split_once("://").zip(host).is_some_and(|((_, from), host)| from.eq_ignore_ascii_case(host));
    let public = config.public_url.as_deref().and_then(|url| reqwest::Url::parse(url).ok());
    let is_public = public.is_some_and(|url| url.origin().ascii_serialization() == origin);
    if is_own || is_public || config.cors_origins.iter().any(|allowed| allowed == origin || allowed == "*") {
        return Ok(());
    }
    let message = format!("A page from {origin:.200} may not open a WebSocket. Set `public_url` or `cors_origins`.");
    Err(Failure::new(Code::PermissionDenied, message))
}

pub async fn authenticate(
    State(state): State<AppState>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let caller = admit(&state, request.headers()).await?;
    cutoff::watch(request.extensions(), &caller);
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        Ok(parts.extensions.get::<Self>().cloned().ok_or_else(no_key)?)
    }
}
