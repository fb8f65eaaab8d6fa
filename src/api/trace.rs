//! What a request can be followed by: its id, on its reply and on every line that is logged for it, and its span.

use std::time::SystemTime;

use axum::Router;
use axum::body::Body;
use axum::extract::{MatchedPath, Request};
use axum::http::HeaderValue;
use axum::middleware::{self, Next};
use axum::response::Response;
use http_body_util::BodyExt;
use tower::ServiceBuilder;
use tower_http::request_id::{MakeRequestId, PropagateRequestIdLayer, RequestId, SetRequestIdLayer};
use tracing::Instrument;

use crate::telemetry::{Kind, Span, TraceContext};

const HEADER: &str = "x-request-id";
/// Probes and scrapers call these all day.
const UNTRACED: [&str; 3] = ["/healthz", "/readyz", "/metrics"];

pub fn with_request_ids(router: Router) -> Router {
    let layers = ServiceBuilder::new()
        .map_request(remove_unfit_id)
        .layer(SetRequestIdLayer::x_request_id(RandomId))
        .layer(PropagateRequestIdLayer::x_request_id())
        .layer(middleware::from_fn(log));
    router.layer(layers)
}

#[derive(Clone)]
struct RandomId;

impl MakeRequestId for RandomId {
    fn make_request_id<B>(&mut self, _: &Request<B>) -> Option<RequestId> {
        HeaderValue::try_from(format!("req_{}", uuid::Uuid::new_v4().simple())).ok().map(RequestId::new)
    }
}

/// A client's own id is written to the log, so it is kept only if it is one short word.
fn remove_unfit_id(mut request: Request) -> Request {
    let id = request.headers().get(HEADER).map(HeaderValue::as_bytes).unwrap_or_default();
    let is_word = id.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte));
    if !is_word || !(1..=64).contains(&id.len()) {
        request.headers_mut().remove(HEADER);
    }
    request
}

async fn log(request: Request, next: Next) -> Response {
    let id = request.headers().get(HEADER).and_then(|id| id.to_str().ok()).unwrap_or_default();
    let span = tracing::info_span!("request", request_id = %id);
    // Never the query, which may hold a signature or a ticket.
    let (method, path) = (request.method().clone(), format!("{:.200}", request.uri().path()));
    let started = std::time::Instant::now();
    let response = next.run(request).instrument(span.clone()).await;
    let (status, ms) = (response.status().as_u16(), started.elapsed().as_millis() as u64);
    span.in_scope(|| {
        if method.is_safe() && status < 400 {
            tracing::debug!(%method, ?path, status, ms, "answered");
        } else {
            tracing::info!(%method, ?path, status, ms, "answered");
        }
    });
    response
}

/// Gives a request a span that lasts until its reply is sent. It names the route, since a path may name a user's file.
pub async fn in_span(request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
    let Some(route) = route.filter(|route| !UNTRACED.contains(route)) else { return next.run(request).await };
    let known = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];
    let method = known.into_iter().find(|known| request.method() == *known).unwrap_or("_OTHER");
    let parent = TraceContext::extract(request.headers());
    let mut span = Span::start(&parent, Kind::Server, format!("{method} {route}"), SystemTime::now());
    span.set_text("http.request.method", method);
    span.set_text("http.route", route);
    if let Some(id) = request.headers().get(HEADER).and_then(|id| id.to_str().ok()) {
        span.set_text("moorage.request.id", id);
    }
    let response = span.context().scope(next.run(request)).await;
    span.set_number("http.response.status_code", response.status().as_u16().into());
    if response.status().is_server_error() {
        span.fail(response.status().as_str());
    }
    // Unlike the other adapters, this one keeps the body's length known.
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _held = &span;
            error
        }))
    })
}
