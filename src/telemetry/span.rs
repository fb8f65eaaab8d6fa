//! Spans, and the context that ties them into a trace.

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use axum::http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanBuilder, SpanContext, SpanKind, Status, TraceContextExt};
use opentelemetry::{Context, KeyValue};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracer;

use super::Kind;

/// W3C's Trace Context asks that this much of a `tracestate` be passed on. Each span of the trace has a copy.
const MAX_STATE_BYTES: usize = 512;

pub(super) static TRACER: OnceLock<SdkTracer> = OnceLock::new();

tokio::task_local! {
    static CURRENT: TraceContext;
}

pub fn is_enabled() -> bool {
    TRACER.get().is_some()
}

/// The parent of a new span. It does not keep that parent open. With the default, the span starts a trace.
#[derive(Clone, Debug, Default)]
pub struct TraceContext(Option<Arc<SpanContext>>);

impl TraceContext {
    /// That of the request which this task is working on.
    pub fn current() -> Self {
        CURRENT.try_with(Clone::clone).unwrap_or_default()
    }

    /// Makes this the current context of `work`.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(self, work)
    }

    /// Reads `traceparent` and `tracestate`, and ignores what is malformed.
    pub fn extract(headers: &HeaderMap) -> Self {
        let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &HeaderExtractor(headers));
        let mut parent = context.span().span_context().clone();
        if headers.get("tracestate").is_some_and(|state| state.len() > MAX_STATE_BYTES) {
            parent =
                SpanContext::new(parent.trace_id(), parent.span_id(), parent.trace_flags(), true, Default::default());
        }
        Self(parent.is_valid().then(|| Arc::new(parent)))
    }

    /// Sets `traceparent` and `tracestate`. Without a trace it leaves the headers as they are.
    pub fn inject(&self, headers: &mut HeaderMap) {
        if self.0.is_some() {
            TraceContextPropagator::new().inject_context(&self.as_parent(), &mut HeaderInjector(headers));
            if headers.get("tracestate").is_some_and(|state| state.is_empty()) {
                headers.remove("tracestate");
            }
        }
    }

    fn as_parent(&self) -> Context {
        self.0.as_deref().map_or_else(Context::new, |span| Context::new().with_remote_span_context(span.clone()))
    }
}

/// It ends when it is dropped.
pub struct Span(Option<Box<opentelemetry_sdk::trace::Span>>);

impl Span {
    pub fn start(parent: &TraceContext, kind: Kind, name: String, time: SystemTime) -> Self {
        let kind = match kind {
            Kind::Server => SpanKind::Server,
            Kind::Client => SpanKind::Client,
            Kind::Internal => SpanKind::Internal,
        };
        let builder = SpanBuilder::from_name(name).with_kind(kind).with_start_time(time);
        Self(TRACER.get().map(|tracer| Box::new(builder.start_with_context(tracer, &parent.as_parent()))))
    }

    pub fn context(&self) -> TraceContext {
        TraceContext(self.0.as_ref().map(|span| Arc::new(span.span_context().clone())))
    }

    pub fn set_text(&mut self, name: &'static str, value: &str) {
        if let Some(span) = &mut self.0 {
            span.set_attribute(KeyValue::new(name, value.to_owned()));
        }
    }

    pub fn set_number(&mut self, name: &'static str, value: u64) {
        if let Some(span) = &mut self.0 {
            span.set_attribute(KeyValue::new(name, i64::try_from(value).unwrap_or(i64::MAX)));
        }
    }

    /// `kind` is a code. It is never a message, which could quote a prompt or a file.
    pub fn fail(&mut self, kind: &str) {
        self.set_text("error.type", kind);
        if let Some(span) = &mut self.0 {
            span.set_status(Status::error(""));
        }
    }
}
