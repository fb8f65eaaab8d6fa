//! Sending spans to a collector, in batches, as OTLP over HTTP.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::body::Body;
use opentelemetry::trace::TracerProvider;
use opentelemetry::{Key, KeyValue};
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use reqwest::Url;
use tokio::runtime::Handle;

use super::otlp_setting;
use crate::http_client;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a collector may hold up the gateway's exit.
const FLUSH_PATIENCE: Duration = Duration::from_secs(3);
const MAX_ANSWER_BYTES: usize = 1 << 20;

static PROVIDER: OnceLock<SdkTracerProvider> = OnceLock::new();

/// Turns traces on if an endpoint is set. The variables may be meant for another program, so a wrong one stops nothing.
pub fn start() {
    if let Some(endpoint) = super::endpoint() {
        try_start(&endpoint).unwrap_or_else(|error| tracing::error!("no traces are sent: {error:#}"));
    }
}

fn try_start(endpoint: &str) -> anyhow::Result<()> {
    let url = Url::parse(endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("OTEL_EXPORTER_OTLP_ENDPOINT must be a URL such as http://localhost:4318")?;
    let is_supported = otlp_setting("PROTOCOL").is_none_or(|protocol| protocol == "http/protobuf");
    ensure!(is_supported, "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, whose usual port is 4318");
    let timeout = otlp_setting("TIMEOUT").and_then(|ms| ms.parse().ok()).map_or(DEFAULT_TIMEOUT, Duration::from_millis);
    // A redirect would carry the collector's credentials elsewhere.
    let http = http_client::build(&url, |it| it.timeout(timeout).redirect(reqwest::redirect::Policy::none()))?;
    let client = CollectorClient { http, runtime: Handle::current(), is_failing: AtomicBool::new(false) };
    let exporter = SpanExporter::builder().with_http().with_http_client(client).build()?;
    let provider = SdkTracerProvider::builder().with_resource(resource()).with_batch_exporter(exporter).build();
    super::span::TRACER.get_or_init(|| provider.tracer("moorage"));
    PROVIDER.get_or_init(|| provider);
    tracing::info!("traces go to {}", url.origin().ascii_serialization());
    Ok(())
}

/// What the variables say of this process, with defaults for what they leave out.
fn resource() -> Resource {
    let given = Resource::builder().build();
    let defaults = [
        ("service.name", "moorage".to_owned()),
        ("service.version", moorage_protocol::VERSION.to_owned()),
        ("service.instance.id", uuid::Uuid::new_v4().to_string()),
    ];
    let is_missing = |name| given.get(&Key::new(name)).is_none_or(|it| it.as_str().starts_with("unknown_service"));
    let missing = defaults.into_iter().filter(|(name, _)| is_missing(*name));
    Resource::builder().with_attributes(missing.map(|(name, value)| KeyValue::new(name, value))).build()
}

/// Sends the spans that have ended, and no more after those.
pub async fn flush() {
    if let Some(provider) = PROVIDER.get() {
        let flushed = tokio::task::spawn_blocking(|| provider.shutdown_with_timeout(FLUSH_PATIENCE)).await;
        if !matches!(flushed, Ok(Ok(()))) {
            tracing::warn!("the collector has not taken the last traces");
        }
    }
}

/// The SDK exports from a thread of its own, so each request is handed to the gateway's runtime.
#[derive(Debug)]
struct CollectorClient {
    http: reqwest::Client,
    runtime: Handle,
    /// Only the first of a run of failures is logged.
    is_failing: AtomicBool,
}

#[async_trait::async_trait]
impl HttpClient for CollectorClient {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let answer = self.runtime.spawn(send(self.http.clone(), request)).await?;
        let fault = match &answer {
            Ok(answer) if answer.status().is_success() => None,
            Ok(answer) => Some(format!("it answers with status {}", answer.status())),
            Err(cause) => Some(cause.clone()),
        };
        let was_failing = self.is_failing.swap(fault.is_some(), Ordering::Relaxed);
        if let Some(fault) = fault.filter(|_| !was_failing) {
            tracing::warn!("cannot send traces to the collector: {fault}");
        }
        Ok(answer?)
    }
}

async fn send(http: reqwest::Client, request: Request<Bytes>) -> Result<Response<Bytes>, String> {
    let request = reqwest::Request::try_from(request).map_err(http_client::describe_error)?;
    let answer = http.execute(request).await.map_err(http_client::describe_error)?;
    let (head, body) = Response::from(answer).into_parts();
    let body = axum::body::to_bytes(Body::new(body), MAX_ANSWER_BYTES).await.unwrap_or_default();
    Ok(Response::from_parts(head, body))
}
