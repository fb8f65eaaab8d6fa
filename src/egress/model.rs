//! The model proxy: it lets model calls through, and adds the key that the sandbox never has.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use moorage_protocol::catalog::Protocol;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::wire::GATEWAY_FAILURE_HEADER;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore, watch};

use super::capped;
use super::meter::Meter;
use super::provider::{ProviderClients, redact, redact_stream};
use super::rules::{self, Rules};
use super::{Grant, Recorder, billed_model};
use crate::config::Provider;
use crate::id::SessionId;
use crate::spending::{Account, Metered, Spending};
use crate::telemetry::{ModelCallSpan, context_of_turn};

/// Providers take 32 MB.
const MAX_CALL_BYTES: usize = 40 << 20;
const MAX_ERROR_BYTES: usize = 1 << 20;
/// Calls of one session that are being read or waiting for the provider's headers, each with its body in memory.
const MAX_PENDING_CALLS: usize = 8;

/// One session's way to its provider.
pub struct ModelProxy {
    clients: ProviderClients,
    grant: watch::Receiver<Grant>,
    spending: Spending,
    session: SessionId,
    /// A warm sandbox has none before it has an owner.
    account: OnceCell<Account>,
    record: Arc<Recorder>,
    /// Only calls under a budget take one.
    open_calls: Arc<Semaphore>,
}

impl ModelProxy {
    pub fn new(
        clients: ProviderClients,
        grant: watch::Receiver<Grant>,
        spending: Spending,
        session: SessionId,
        record: Recorder,
    ) -> Self {
        let open_calls = Arc::new(Semaphore::new(capped::MAX_OPEN_CALLS));
        Self { clients, grant, spending, session, account: OnceCell::new(), record: Arc::new(record), open_calls }
    }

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
        rules::of(self.grant.borrow().provider.as_ref().map_or(Protocol::Anthropic, |provider| provider.protocol))
    }

    async fn forward(&self, request: Request) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        let path = head.uri.path().strip_prefix("/model").unwrap_or_default();
        let rules = self.rules();
        let not_found = || Failure::new(Code::NotFound, "The gateway lets only model calls through.");
        let grant = self.grant.borrow().clone();
        let provider = grant.provider.as_ref().ok_or_else(not_found)?;
        // What a server tells anyone who asks is no secret, and an agent needs a model's name before its first turn.
        if head.method == Method::GET && path == "/v1/models" && provider.is_keyless() {
            let listed = self.clients.send(provider, Method::GET, rules.models_route, HeaderMap::new(), "").await?;
            return Ok(for_sandbox(provider, listed).await);
        }
        let route =
            (rules.route)(path, head.uri.query()).filter(|_| head.method == Method::POST).ok_or_else(not_found)?;
        let unowned = || Failure::new(Code::PermissionDenied, "This sandbox belongs to no session yet.");
        let owner = grant.owner.as_ref().ok_or_else(unowned)?;
        let account = self.account.get_or_try_init(|| self.spending.account(owner, Some(&self.session))).await?;
        let too_large = |_| Failure::new(Code::RequestTooLarge, "A model call may have 40 MiB at most.");
        let body = axum::body::to_bytes(body, MAX_CALL_BYTES).await.map_err(too_large)?;
        let invalid = |cause: String| Failure::new(Code::InvalidRequest, cause);
        (rules.check)(&body, grant.provider_tools).map_err(invalid)?;
        account.refresh().await?;
        let permit = if account.has_cap() { self.wait_for_room(account).await? } else { None };
        let model = billed_model::of(provider.protocol, path, &body).map_err(invalid)?;
        let charge = account.admit(provider, &model)?;
        let body = (rules.rewrite)(body);
        let body = if permit.is_some() && route == "/chat/completions" { capped::ask_for_usage(body) } else { body };
        let call_bytes = body.len();

        let mut headers = only(&head.headers, rules.request_headers);
        let mut span = ModelCallSpan::start(&context_of_turn(&self.session), provider, &model, &mut headers);
        let sent = self.clients.send(provider, Method::POST, &route, headers, body).await;
        span.answered(&sent);
        let answer = for_sandbox(provider, sent?).await;
        if !answer.status().is_success() {
            return Ok(answer);
        }
        let kind = answer.headers().get(header::CONTENT_TYPE);
        let streamed = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        let record = self.record.clone();
        let meter = Meter::new(provider.protocol, move |metered: Metered| {
            span.end(metered.usage);
            if let Some(event) = charge.count(metered) {
                tokio::spawn(record(event));
            }
        });
        let answer = answer.map(|body| meter.watch(body, streamed, call_bytes));
        Ok(match permit {
            Some(permit) => answer.map(|body| capped::read_on(body, permit)),
            None => answer,
        })
    }

    /// Under a budget only a few calls may be open at once.
    async fn wait_for_room(&self, account: &Account) -> Result<Option<OwnedSemaphorePermit>, Failure> {
        if let Ok(permit) = self.open_calls.clone().try_acquire_owned() {
            return Ok(Some(permit));
        }
        let permit = self.open_calls.clone().acquire_owned().await.ok();
        account.refresh().await.map(|()| permit)
    }
}

/// The provider's answer with only the headers that an agent needs, and no secret in an error.
async fn for_sandbox(provider: &Provider, answer: reqwest::Response) -> Response {
    let (head, body) = axum::http::Response::from(answer).into_parts();
    let headers = only(&head.headers, rules::of(provider.protocol).response_headers);
    if head.status.is_success() {
        return (head.status, headers, redact_stream(provider, Body::new(body))).into_response();
    }
    let text = axum::body::to_bytes(Body::new(body), MAX_ERROR_BYTES).await.unwrap_or_default();
    (head.status, headers, redact(provider, head.status, &String::from_utf8_lossy(&text))).into_response()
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
        Code::RateLimitExceeded | Code::KeyQuotaExceeded => StatusCode::TOO_MANY_REQUESTS,
        Code::RequestTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Code::SessionBudgetExceeded | Code::KeyBudgetExceeded => StatusCode::PAYMENT_REQUIRED,
        Code::InvalidRequest | Code::ModelNotPriced => StatusCode::BAD_REQUEST,
        _ => StatusCode::BAD_GATEWAY,
    };
    let body = (rules.error)(status, &failure.message);
    let retry_after = failure.retry_after.map(|seconds| [(header::RETRY_AFTER, seconds)]);
    let code = serde_json::json!(failure.code).as_str().map(|code| [(GATEWAY_FAILURE_HEADER, code.to_owned())]);
    (status, retry_after, code, axum::Json(body)).into_response()
}
