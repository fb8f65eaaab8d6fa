//! Traces, which go out by OpenTelemetry if the build has the feature `otel` and an endpoint is set.
//!
//! A span holds only what is set on it by name. Log lines are no part of it, since they may quote a sandbox.

#[cfg(feature = "otel")]
mod exporter;
mod gen_ai;
#[cfg_attr(not(feature = "otel"), path = "no_span.rs")]
mod span;

#[cfg(feature = "otel")]
pub use exporter::{flush, start};
pub use gen_ai::{ModelCallSpan, TurnSpan, context_of_turn};
pub use span::{Span, TraceContext, is_enabled};
#[cfg(not(feature = "otel"))]
pub use span::{flush, start};

/// A span's part in a call between two programs.
#[derive(Clone, Copy)]
pub enum Kind {
    Server,
    Client,
    Internal,
}

/// The collector's URL, unless the standard variables turn traces off.
fn endpoint() -> Option<String> {
    let is = |name, value: &str| variable(name).is_some_and(|set| set.eq_ignore_ascii_case(value));
    if is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none") {
        return None;
    }
    otlp_setting("ENDPOINT")
}

/// The variable for traces, or else the one for all signals.
fn otlp_setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}
