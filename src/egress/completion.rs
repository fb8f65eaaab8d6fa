//! A model call that the gateway makes by itself, with no agent and no tools.

use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use eventsource_stream::Eventsource;
use futures::StreamExt;
use moorage_protocol::catalog::Protocol;
use moorage_protocol::counts::Counts;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::turn::{Message, Part, StopReason, Usage};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::meter::Meter;
use super::provider::{ProviderClients, redact, redact_stream};
use super::rules;
use crate::config::Provider;
use crate::spending::Metered;
use crate::telemetry::{ModelCallSpan, TraceContext};

const MAX_ANSWER_BYTES: usize = 16 << 20;
/// Anthropic requires a limit, and its current models all take this one.
const OUTPUT_TOKENS: u64 = 8192;

/// The form of a call. OpenAI's protocol has two.
#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Messages,
    Responses,
    Chat,
    Gemini,
}

pub struct ModelCall<'a> {
    pub provider: &'a Provider,
    pub api: Api,
    pub model: &'a str,
    pub system: &'a str,
    /// Calls of tools and their results are sent as text, and images and files are left out.
    pub messages: &'a [Message],
}

/// The model's answer.
#[derive(Debug)]
pub struct Completion {
    pub text: String,
    pub stop_reason: StopReason,
    pub usage: Usage,
}

impl ProviderClients {
    /// Makes the call once. `count` gets its tokens, also if the stream breaks or the future is dropped.
    pub async fn complete(
        &self,
        call: &ModelCall<'_>,
        count: impl FnOnce(Metered) + Send + 'static,
    ) -> Result<Completion, Failure> {
        let provider = call.provider;
        let silent = |_| broken("the provider was silent for its `idle_timeout`");
        let (route, body) = call.request()?;
        let (body, mut headers) = (body.to_string(), HeaderMap::new());
        if call.api == Api::Messages {
            headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
        }
        let call_bytes = body.len();
        let mut span = ModelCallSpan::start(&TraceContext::current(), provider, call.model, &mut headers);
        let sent = timeout(provider.idle_timeout, self.send(provider, Method::POST, &route, headers, body));
        let sent = sent.await.map_err(silent).flatten();
        span.answered(&sent);
        let (head, body) = axum::http::Response::from(sent?).into_parts();
        let body = Body::new(http_body_util::Limited::new(body, MAX_ANSWER_BYTES));
        if !head.status.is_success() {
            let read = timeout(provider.idle_timeout, axum::body::to_bytes(body, MAX_ANSWER_BYTES));
            let text = read.await.map_err(silent)?.unwrap_or_default();
            let text = redact(provider, head.status, &String::from_utf8_lossy(&text));
            return Err(refusal(head.status, &head.headers, &text));
        }

        let count = move |metered: Metered| {
            span.end(metered.usage);
            count(metered);
        };
        let body = Meter::new(provider.protocol, count).watch(redact_stream(provider, body), true, call_bytes);
        let mut events = body.into_data_stream().eventsource();
        let (mut text, mut stop_reason, mut counts) = (String::new(), None, Counts::default());
        while let Some(event) = timeout(provider.idle_timeout, events.next()).await.map_err(silent)? {
            // Chat Completions ends with `[DONE]`, which is not JSON.
            let event: Value = serde_json::from_str(&event.map_err(broken)?.data).unwrap_or_default();
            if let Some(error) = [&event["error"], &event["response"]["error"]].into_iter().find(|it| !it.is_null()) {
                return Err(broken(error.get("message").unwrap_or(error)));
            }
            counts.take_in(&event);
            stop_reason = call.api.read(&event, &mut text).or(stop_reason);
        }
        let stop_reason = stop_reason.ok_or_else(|| broken("its stream ended early"))?;
        Ok(Completion { text, stop_reason, usage: counts.usage(provider.protocol) })
    }

    /// The first chat model that a server lists, if it has such a list.
    pub async fn first_model(&self, provider: &Provider) -> Option<String> {
        let list = async {
            let route = rules::of(provider.protocol).models_route;
            let answer = self.send(provider, Method::GET, route, HeaderMap::new(), "").await.ok()?;
            let body = Body::new(axum::http::Response::from(answer).into_body());
            serde_json::from_slice::<Value>(&axum::body::to_bytes(body, MAX_ANSWER_BYTES).await.ok()?).ok()
        };
        let list = timeout(provider.idle_timeout, list).await.ok()??;
        let mut ids = list["data"].as_array()?.iter().filter_map(|model| model["id"].as_str());
        // A proxy for Anthropic's own models knows their usual names.
        let is_proxy = provider.protocol == Protocol::Anthropic && ids.clone().any(|id| id.starts_with("claude-"));
        ids.find(|id| !is_proxy && !id.contains("embed")).map(str::to_owned)
    }
}

impl ModelCall<'_> {
    /// The route and the body. The answer is streamed, so that a long one is not taken for silence.
    pub(super) fn request(&self) -> Result<(String, Value), Failure> {
        let (model, system) = (self.model, Some(self.system).filter(|text| !text.trim().is_empty()));
        let turns = as_turns(self.messages);
        let messages = turns.iter().map(|(role, text)| json!({"role": role, "content": text}));
        let (route, mut body) = match self.api {
            Api::Messages => {
                let limit = self.provider.max_output_tokens.map_or(OUTPUT_TOKENS, |own| own.min(OUTPUT_TOKENS));
                let messages = Value::from_iter(messages);
                let body = json!({"model": model, "stream": true, "max_tokens": limit, "system": system, "messages": messages});
                ("/v1/messages".to_owned(), body)
            }
            Api::Responses => {
                let input = Value::from_iter(messages);
                let body =
                    json!({"model": model, "stream": true, "store": false, "instructions": system, "input": input});
                ("/responses".to_owned(), body)
            }
            Api::Chat => {
                let system = system.map(|text| json!({"role": "system", "content": text}));
                let body = json!({
                    "model": model, "stream": true, "stream_options": {"include_usage": true},
                    "messages": Value::from_iter(system.into_iter().chain(messages)),
                });
                ("/chat/completions".to_owned(), body)
            }
            Api::Gemini => {
                let content = |(role, text): &(&str, String)| {
                    let role = if *role == "user" { "user" } else { "model" };
                    json!({"role": role, "parts": [{"text": text}]})
                };
                let system = system.map(|text| json!({"parts": [{"text": text}]}));
                // The name is part of the path, so it is checked as a sandbox's call is.
                let path = format!("/v1beta/models/{model}:streamGenerateContent");
                let route = (rules::of(Protocol::Google).route)(&path, Some("alt=sse"));
                let route = route.ok_or_else(|| Failure::new(Code::ModelNotFound, "Google has no such model."))?;
                (route, json!({"systemInstruction": system, "contents": Value::from_iter(turns.iter().map(content))}))
            }
        };
        body.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        // A model's name alone can make the provider search the web.
        (rules::of(self.provider.protocol).check)(body.to_string().as_bytes(), false)
            .map_err(|cause| Failure::invalid("model", cause))?;
        Ok((route, body))
    }
}

impl Api {
    /// Adds an event's text to `text`, and returns the reason for the answer's end if the event has one.
    fn read(self, event: &Value, text: &mut String) -> Option<StopReason> {
        let (choice, candidate) = (&event["choices"][0], &event["candidates"][0]);
        let reason = match self {
            Self::Messages => {
                text.extend(event["delta"]["text"].as_str());
                &event["delta"]["stop_reason"]
            }
            Self::Chat => {
                text.extend(choice["delta"]["content"].as_str());
                &choice["finish_reason"]
            }
            Self::Responses if event["type"] == "response.completed" => return Some(StopReason::EndTurn),
            Self::Responses => {
                text.extend(event["delta"].as_str().filter(|_| event["type"] == "response.output_text.delta"));
                &event["response"]["incomplete_details"]["reason"]
            }
            Self::Gemini => {
                let parts = candidate["content"]["parts"].as_array().into_iter().flatten();
                text.extend(parts.filter(|part| part["thought"] != true).filter_map(|part| part["text"].as_str()));
                candidate.get("finishReason").unwrap_or(&event["promptFeedback"]["blockReason"])
            }
        };
        Some(match reason.as_str().filter(|reason| !reason.is_empty())? {
            "end_turn" | "stop_sequence" | "stop" | "STOP" => StopReason::EndTurn,
            "max_tokens" | "model_context_window_exceeded" | "length" | "max_output_tokens" | "MAX_TOKENS" => {
                StopReason::MaxTokens
            }
            _ => StopReason::Refusal,
        })
    }
}

/// The messages as texts whose roles alternate, from the user's on, as every provider accepts them.
fn as_turns(messages: &[Message]) -> Vec<(&'static str, String)> {
    let text_of = |parts: &[Part]| {
        let texts = parts.iter().map(|part| part.as_text().unwrap_or("[An attachment is left out.]"));
        texts.collect::<Vec<_>>().join("\n")
    };
    let mut turns: Vec<(&str, String)> = Vec::new();
    for message in messages {
        let (role, text) = match message {
            Message::User { parts } => ("user", text_of(parts)),
            Message::Tool { call_id, parts, .. } => ("user", format!("[The result of {call_id}]\n{}", text_of(parts))),
            Message::Assistant { text, calls } => {
                let calls = calls.iter().map(|it| format!("\n[The call {}: {} {}]", it.id, it.name, it.arguments));
                ("assistant", std::iter::once(text.clone()).chain(calls).collect())
            }
        };
        match turns.last_mut() {
            _ if text.trim().is_empty() => {}
            Some((last, earlier)) if *last == role => earlier.extend(["\n\n", &text]),
            None if role == "assistant" => turns.extend([("user", "(no content)".into()), (role, text)]),
            _ => turns.push((role, text)),
        }
    }
    turns
}

fn broken(cause: impl std::fmt::Display) -> Failure {
    Failure::new(Code::ProviderError, format!("The call of the model failed: {:.1000}", cause.to_string()))
}

fn refusal(status: StatusCode, headers: &HeaderMap, text: &str) -> Failure {
    let code = match status.as_u16() {
        401 | 403 => Code::ProviderAuth,
        404 => Code::ModelNotFound,
        413 => Code::ContextLengthExceeded,
        429 => Code::RateLimitExceeded,
        408 | 409 | 500.. => Code::ProviderError,
        _ if ["prompt is too long", "context_length_exceeded"].iter().any(|it| text.contains(it)) => {
            Code::ContextLengthExceeded
        }
        _ => Code::ProviderRefused,
    };
    let body: Value = serde_json::from_str(text).unwrap_or_default();
    let words = body["error"]["message"].as_str().unwrap_or(text);
    let message = format!("The provider refused the call. Status {}: {words:.1000}", status.as_u16());
    let retry_after = headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    Failure { retry_after, ..Failure::new(code, message) }
}
