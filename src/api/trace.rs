//! A request's id, on its reply and on every line that is logged for it.

use axum::extract::Request;
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;
use tracing::Instrument;

const HEADER: &str = "x-request-id";

pub async fn identify(request: Request, next: Next) -> Response {
    let plain = |id: &&str| {
        (1..=64).contains(&id.len()) && id.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
    };
    let given = request.headers().get(HEADER).and_then(|id| id.to_str().ok()).filter(plain);
    let id = given.map_or_else(|| format!("req_{}", uuid::Uuid::new_v4().simple()), str::to_owned);
    let span = tracing::info_span!("request", request_id = %id);
    // Never the query, which may hold a signature or a ticket.
    let (method, path) = (request.method().clone(), format!("{:.200}", request.uri().path()));
    let started = std::time::Instant::now();
    let mut response = next.run(request).instrument(span.clone()).await;
    let (status, ms) = (response.status().as_u16(), started.elapsed().as_millis() as u64);
    span.in_scope(|| {
        if method.is_safe() && status < 400 {
            tracing::debug!(%method, ?path, status, ms, "answered");
        } else {
            tracing::info!(%method, ?path, status, ms, "answered");
        }
    });
    response
        .headers_mut()
        .extend(HeaderValue::try_from(id).ok().map(|id| (axum::http::HeaderName::from_static(HEADER), id)));
    response
}
