//! The spans of turns, model calls and tools, named as in OpenTelemetry's conventions for generative AI.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::SystemTime;

use axum::http::HeaderMap;
use moorage_protocol::catalog::Protocol;
use moorage_protocol::turn::{Event, Outcome, Usage};
use parking_lot::Mutex;
use serde::Serialize;

use super::{Kind, Span, TraceContext, is_enabled};
use crate::config::Provider;
use crate::id::SessionId;
use crate::store::{SessionRecord, Turn};

const MAX_NAME_CHARS: usize = 100;
/// A sandbox can report any number of tool calls.
const MAX_TOOL_SPANS: usize = 1000;

/// The running turn of each session, which is the parent of what its sandbox asks the gateway for.
static TURNS: LazyLock<Mutex<HashMap<SessionId, TraceContext>>> = LazyLock::new(Mutex::default);

pub fn context_of_turn(session: &SessionId) -> TraceContext {
    if !is_enabled() {
        return TraceContext::default();
    }
    TURNS.lock().get(session).cloned().unwrap_or_default()
}

pub struct TurnSpan {
    /// The tools that are running, by the ids of their calls. They end before the turn.
    tools: HashMap<String, Span>,
    tools_seen: usize,
    span: Span,
    session: SessionId,
}

impl TurnSpan {
    pub fn start(parent: &TraceContext, session: &SessionRecord, turn: &Turn, time: SystemTime) -> Self {
        let mut span = operation(parent, Kind::Internal, "invoke_agent", &session.profile, time);
        span.set_text("gen_ai.agent.name", &session.profile);
        span.set_text("gen_ai.conversation.id", session.id.as_str());
        span.set_text("moorage.key.id", session.key_id.as_str());
        span.set_text("moorage.turn.id", turn.id.as_str());
        span.set_number("moorage.turn.number", turn.number.unsigned_abs());
        if let Some(model) = &turn.model {
            span.set_text("gen_ai.request.model", &plain(model));
        }
        TURNS.lock().insert(session.id.clone(), span.context());
        Self { tools: HashMap::new(), tools_seen: 0, span, session: session.id.clone() }
    }

    pub fn context(&self) -> TraceContext {
        self.span.context()
    }

    /// Starts or ends the span of a tool.
    pub fn observe(&mut self, event: &Event) {
        match event {
            Event::ToolCall { id, name, .. } if self.tools_seen < MAX_TOOL_SPANS => {
                let (id, name) = (plain(id), plain(name));
                let mut span = operation(&self.context(), Kind::Internal, "execute_tool", &name, SystemTime::now());
                span.set_text("gen_ai.tool.name", &name);
                span.set_text("gen_ai.tool.call.id", &id);
                self.tools.insert(id, span);
                self.tools_seen += 1;
            }
            Event::ToolResult { id, is_error, .. } => {
                if let Some(mut span) = self.tools.remove(&plain(id))
                    && *is_error
                {
                    span.fail("tool_error");
                }
            }
            _ => {}
        }
    }

    pub fn end(mut self, outcome: &Outcome) {
        set_usage(&mut self.span, outcome.usage);
        self.span.set_text("moorage.turn.stop_reason", &name_of(outcome.stop_reason));
        if let Some(failure) = &outcome.error {
            self.span.fail(&name_of(failure.code));
        }
    }
}

impl Drop for TurnSpan {
    fn drop(&mut self) {
        TURNS.lock().remove(&self.session);
    }
}

pub struct ModelCallSpan(Option<Span>);

impl ModelCallSpan {
    /// Also adds the span's `traceparent` to the headers of the call.
    pub fn start(parent: &TraceContext, provider: &Provider, model: &str, headers: &mut HeaderMap) -> Self {
        if !is_enabled() {
            return Self(None);
        }
        let (name, provider_name) = match provider.protocol {
            Protocol::Anthropic => ("chat", "anthropic"),
            Protocol::Openai => ("chat", "openai"),
            Protocol::Google => ("generate_content", "gcp.gemini"),
        };
        let model = plain(model);
        let mut span = operation(parent, Kind::Client, name, &model, SystemTime::now());
        span.set_text("gen_ai.provider.name", provider_name);
        span.set_text("gen_ai.request.model", &model);
        span.set_text("server.address", provider.base_url.host_str().unwrap_or_default());
        span.set_number("server.port", provider.base_url.port_or_known_default().unwrap_or_default().into());
        span.context().inject(headers);
        // A client writes this, and must not get a way to the provider by it.
        headers.remove("tracestate");
        Self(Some(span))
    }

    /// Notes the status of the provider's answer, if there is one.
    pub fn answered<E>(&mut self, answer: &Result<reqwest::Response, E>) {
        let Some(span) = &mut self.0 else { return };
        match answer {
            Ok(answer) if answer.status().is_success() => {}
            Ok(answer) => span.fail(answer.status().as_str()),
            Err(_) => span.fail("provider_error"),
        }
    }

    pub fn end(self, usage: Usage) {
        if let Some(mut span) = self.0 {
            set_usage(&mut span, usage);
        }
    }
}

fn operation(parent: &TraceContext, kind: Kind, name: &str, subject: &str, time: SystemTime) -> Span {
    let mut span = Span::start(parent, kind, format!("{name} {subject}"), time);
    span.set_text("gen_ai.operation.name", name);
    span
}

fn set_usage(span: &mut Span, usage: Usage) {
    span.set_number("gen_ai.usage.input_tokens", usage.input_tokens);
    span.set_number("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens);
    span.set_number("gen_ai.usage.cache_creation.input_tokens", usage.cache_write_tokens);
    span.set_number("gen_ai.usage.output_tokens", usage.output_tokens);
}

/// A name that a sandbox or a client has chosen, as short text that is safe to show.
fn plain(name: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.:/@[]".contains(c);
    name.chars().take(MAX_NAME_CHARS).map(|c| if is_plain(c) { c } else { '?' }).collect()
}

/// A variant's name in the API.
fn name_of(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}
