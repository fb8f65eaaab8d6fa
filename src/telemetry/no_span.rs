//! What stands in for `span.rs` in a build without the feature `otel`.

use std::time::SystemTime;

use axum::http::HeaderMap;

use super::Kind;

pub fn start() {
    if super::endpoint().is_some() {
        tracing::warn!("no traces are sent, since this build lacks the feature `otel`");
    }
}

pub async fn flush() {}

pub fn is_enabled() -> bool {
    false
}

#[derive(Clone, Debug, Default)]
pub struct TraceContext(());

impl TraceContext {
    pub fn current() -> Self {
        Self(())
    }

    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> + use<F> {
        work
    }

    pub fn extract(_: &HeaderMap) -> Self {
        Self(())
    }

    pub fn inject(&self, _: &mut HeaderMap) {}
}

pub struct Span(());

impl Span {
    pub fn start(_: &TraceContext, _: Kind, _: String, _: SystemTime) -> Self {
        Self(())
    }

    pub fn context(&self) -> TraceContext {
        TraceContext(())
    }

    pub fn set_text(&mut self, _: &'static str, _: &str) {}

    pub fn set_number(&mut self, _: &'static str, _: u64) {}

    pub fn fail(&mut self, _: &str) {}
}
