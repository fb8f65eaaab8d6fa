//! The model proxy: it lets model calls through, and adds the key that the sandbox never has.

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use secrecy::ExposeSecret;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use super::meter::Meter;
use super::rules::{self, Rules};
use crate::access::{Caller, Keys};
use crate::catalog::Protocol;
use crate::config::Profile;
use crate::failure::{Code, Failure};

/// Providers take 32 MB.
const MAX_CALL_BYTES: usize = 40 << 20;
const MAX_ERROR_BYTES: usize = 1 << 20;
/// Calls of one session that are being read or waiting for the provider's headers, each with its body in memory.
const MAX_PENDING_CALLS: usize = 8;

/// One session's way to its provider.
pub struct ModelProxy {
    pub client: reqwest::Client,
    pub profile: Arc<Profile>,
    pub keys: Keys,
    /// Unset while a warm sandbox waits for its session.
    pub owner: Arc<OnceLock<Caller>>,
    pub tasks: TaskTracker,
}

impl ModelProxy {
    pub fn router(self) -> Router {
        let shared = Arc::new((self, Semaphore::new(MAX_PENDING_CALLS)));
        let handle = async |State(shared): State<Arc<(Self, Semaphore)>>, request: Request| {
            let _pending = shared.1.acquire().await;
            shared.0.forward(request).await.unwrap_or_else(|failure| refusal(shared.0.rules(), failure))
        };
        Router::new()
            .route("/model/{*path}", any(handle).layer(axum::middleware::from_fn(crate::heavy::by_body)))
            .with_state(shared)
    }

    fn rules(&self) -> &'static Rules {
        rules::of(self.profile.provider.as_ref().map_or(Protocol::Anthropic, |provider| provider.protocol))
    }

    async fn forward(&self, request: Request) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        let path = head.uri.path().strip_prefix("/model").unwrap_or_default();
        let rules = self.rules();
        let route = (rules.route)(path, head.uri.query()).filter(|_| head.method == Method::POST);
        let (Some(provider), Some(route)) = (&self.profile.provider, route) else {
            return Err(Failure::new(Code::NotFound, "The gateway lets only model calls through."));
        };
        let key = provider.key()?.expose_secret();
        let unowned = || Failure::new(Code::PermissionDenied, "This sandbox belongs to no session yet.");
        let owner = self.owner.get().ok_or_else(unowned)?;
        owner.check_tokens()?;
        let too_large = |_| Failure::new(Code::RequestTooLarge, "A model call may have 40 MiB at most.");
        let body = axum::body::to_bytes(body, MAX_CALL_BYTES).await.map_err(too_large)?;
        (rules.check)(&body, self.profile.provider_tools).map_err(|cause| Failure::new(Code::InvalidRequest, cause))?;
        let call_bytes = body.len();

        let mut headers = only(&head.headers, rules.request_headers);
        let (key_header, scheme) = rules.key_header;
        let mut secret = HeaderValue::from_str(&format!("{scheme}{key}")).map_err(Failure::internal)?;
        secret.set_sensitive(true);
        headers.insert(key_header, secret);
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let unreachable = |error: reqwest::Error| {
            let cause = anyhow::Error::from(error.without_url());
            Failure::new(Code::ProviderError, format!("Cannot reach the provider `{}`: {cause:#}", provider.name))
        };
        let call = self.client.post(format!("{}{route}", provider.base_url)).headers(headers).body(body);
        let answer = axum::http::Response::from(call.send().await.map_err(unreachable)?);

        let (status, headers) = (answer.status(), only(answer.headers(), rules.response_headers));
        let body = Body::new(answer.into_body());
        if !status.is_success() {
            // Some servers quote the key that they refuse.
            let text = axum::body::to_bytes(body, MAX_ERROR_BYTES).await.unwrap_or_default();
            return Ok((status, headers, String::from_utf8_lossy(&text).replace(key, "[key]")).into_response());
        }
        let streamed =
            headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        let (keys, owner, tasks) = (self.keys.clone(), owner.clone(), self.tasks.clone());
        let meter = Meter::new(provider.protocol, move |usage| drop(tasks.spawn(keys.count(&owner, usage))));
        Ok((status, headers, meter.watch(body, streamed, call_bytes)).into_response())
    }
}

/// The headers whose names start with one of `prefixes`.
fn only(headers: &HeaderMap, prefixes: &[&str]) -> HeaderMap {
    let wanted = headers.iter().filter(|(name, _)| prefixes.iter().any(|prefix| name.as_str().starts_with(prefix)));
    wanted.map(|(name, value)| (name.clone(), value.clone())).collect()
}

fn refusal(rules: &Rules, failure: Failure) -> Response {
    let status = match failure.code {
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::ProviderAuth | Code::PermissionDenied => StatusCode::UNAUTHORIZED,
        Code::RateLimitExceeded => StatusCode::TOO_MANY_REQUESTS,
        Code::RequestTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Code::InvalidRequest => StatusCode::BAD_REQUEST,
        _ => StatusCode::BAD_GATEWAY,
    };
    let body = (rules.error)(status, &failure.message);
    let retry_after = failure.retry_after.map(|seconds| [(header::RETRY_AFTER, seconds)]);
    (status, retry_after, axum::Json(body)).into_response()
}
