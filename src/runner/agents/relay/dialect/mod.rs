//! The providers' four ways of writing a model call and its answer.

mod anthropic;
mod chat;
mod gemini;
mod responses;

use axum::http::{StatusCode, Uri};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::catalog::Protocol;
use crate::link::Counts;
use crate::runner::agents::refused::Refused;
use crate::turn::{Effort, Message, StopReason, ToolCall, Usage};

/// Every `body` is a JSON object.
pub trait Dialect: Sync {
    fn protocol(&self) -> Protocol;

    fn messages_field(&self) -> &'static str {
        "messages"
    }

    fn content_field(&self) -> &'static str {
        "content"
    }

    /// Writes a message that [`mend`](super::stash::mend) has passed.
    fn render(&self, message: Message) -> Vec<Value>;

    /// Joins the neighbours that the provider wants as one message.
    fn join(&self, messages: Vec<Value>) -> Vec<Value>;

    /// The results of tools that one of a call's messages has.
    fn results(&self, message: &Value) -> Vec<Message>;

    fn add_system(&self, body: &mut Value, text: &str);

    fn take_tools(&self, body: &mut Value) -> Vec<Value> {
        into_list(body["tools"].take())
    }

    fn set_tools(&self, body: &mut Value, tools: Vec<Value>) {
        body["tools"] = tools.into();
    }

    fn declare(&self, name: &str, description: &str, schema: Value) -> Value;

    /// Makes the model call this tool, or any.
    fn force(&self, body: &mut Value, tool: Option<&str>);

    fn set_effort(&self, body: &mut Value, effort: Effort);

    /// Takes in one event of a stream, a JSON object.
    fn read(&self, event: Value, answer: &mut Answer) -> Result<(), Refused>;

    /// The stream of a message that has this text and these calls.
    fn says(&self, text: &str, calls: &[Call], usage: Usage) -> String;
}

pub fn of(path: &str) -> Option<&'static dyn Dialect> {
    match path {
        "/v1/messages" => Some(&anthropic::Anthropic),
        "/v1/responses" => Some(&responses::Responses),
        "/v1/chat/completions" => Some(&chat::Chat),
        _ if path.ends_with(":streamGenerateContent") || path.ends_with(":generateContent") => Some(&gemini::Gemini),
        _ => None,
    }
}

pub fn streams(uri: &Uri, body: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Wish {
        stream: bool,
    }
    uri.path().ends_with(":streamGenerateContent") || serde_json::from_slice::<Wish>(body).is_ok_and(|wish| wish.stream)
}

/// A model's message, as far as it has come.
#[derive(Default)]
pub struct Answer {
    /// The stream as it came.
    pub events: String,
    /// Whether `calls` have what `events` lack.
    pub is_amended: bool,
    /// What has not been reported yet.
    pub deltas: Vec<Delta>,
    /// Whether any text of the current block has come as a delta.
    pub has_deltas: bool,
    pub calls: Vec<Call>,
    pub counts: Counts,
    pub stop: Option<StopReason>,
    /// Whether no event that matters can follow.
    pub is_over: bool,
}

pub enum Delta {
    Block,
    Text(String),
    Thinking(String),
}

pub struct Call {
    pub id: String,
    pub name: String,
    /// JSON text.
    pub arguments: String,
    /// As the provider wrote it.
    pub raw: Value,
}

impl Call {
    pub fn input(&self) -> Value {
        object(&self.arguments)
    }

    pub fn to_neutral(&self) -> ToolCall {
        ToolCall { id: self.id.clone(), name: self.name.clone(), arguments: self.input().to_string(), own: true }
    }
}

/// The name of a tool that is offered in a namespace.
pub fn qualified(space: &str, name: &str) -> String {
    match space.trim_end_matches('_') {
        "" | "functions" => name.to_owned(),
        space => format!("{space}__{name}"),
    }
}

/// One event of a stream.
pub fn frame(name: &str, data: &str) -> String {
    // In JSON a line break can only be white space.
    let data = data.replace('\n', " ");
    if matches!(name, "" | "message") {
        format!("data: {data}\n\n")
    } else {
        format!("event: {name}\ndata: {data}\n\n")
    }
}

fn frames(events: impl IntoIterator<Item = Value>) -> String {
    events.into_iter().map(|event| frame(string(&event["type"]), &event.to_string())).collect()
}

/// A call's arguments as the object that providers want.
fn object(arguments: &str) -> Value {
    match serde_json::from_str(arguments) {
        Ok(object @ Value::Object(_)) => object,
        _ if arguments.trim().is_empty() => json!({}),
        _ => json!({"arguments": arguments}),
    }
}

fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn into_list(value: Value) -> Vec<Value> {
    match value {
        Value::Array(items) => items,
        Value::String(text) if !text.is_empty() => vec![json!({"type": "text", "text": text})],
        _ => Vec::new(),
    }
}

/// The text of a string, or of a list of blocks.
fn text_in(content: &Value) -> String {
    let texts = list(content).iter().filter_map(|block| block["text"].as_str());
    content.as_str().map_or_else(|| texts.collect::<Vec<_>>().join("\n"), str::to_owned)
}

/// Joins each message to the one before it, if they have one role and `fit`.
fn join_by(messages: Vec<Value>, field: &str, fit: impl Fn(&Value, &Value) -> bool) -> Vec<Value> {
    let mut joined: Vec<Value> = Vec::with_capacity(messages.len());
    for mut message in messages.into_iter().filter(Value::is_object) {
        if let Some(mut last) = joined.pop_if(|last| last["role"] == message["role"] && fit(last, &message)) {
            let mut content = into_list(last[field].take());
            content.extend(into_list(message[field].take()));
            message[field] = content.into();
        }
        joined.push(message);
    }
    joined
}

/// Sets a field of an object in `body`, which need not be there yet.
fn set(mut body: &mut Value, path: &[&str], value: Value) {
    for field in path {
        if !body.is_object() {
            *body = json!({});
        }
        body = &mut body[field];
    }
    *body = value;
}

/// An error in the middle of a stream, as OpenAI and Google write it.
fn broken_by(error: &Value) -> Refused {
    let status = match (error["code"].as_u64(), string(&error["code"])) {
        (Some(status), _) => u16::try_from(status).ok().and_then(|status| StatusCode::from_u16(status).ok()),
        (_, "rate_limit_exceeded" | "insufficient_quota") => Some(StatusCode::TOO_MANY_REQUESTS),
        (_, "context_length_exceeded") => Some(StatusCode::PAYLOAD_TOO_LARGE),
        (_, "invalid_prompt") => Some(StatusCode::BAD_REQUEST),
        _ => None,
    };
    Refused::new(status.unwrap_or(StatusCode::BAD_GATEWAY), error.as_str().unwrap_or(string(&error["message"])))
}

fn fresh_id(prefix: &str) -> String {
    format!("{prefix}_{}", uuid::Uuid::new_v4().simple())
}

fn data_url(media_type: &str, data: &str) -> String {
    format!("data:{media_type};base64,{data}")
}
