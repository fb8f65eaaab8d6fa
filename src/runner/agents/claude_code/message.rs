//! A message of the model: put together from its stream, and made a stream again for the CLI.

use std::fmt::Write;

use serde_json::{Map, Value, json};

use super::parts::VOID;
use crate::runner::agents::refused::Refused;
use crate::turn::{StopReason, Usage};

#[derive(Default)]
pub struct Answer {
    /// The `message` of `message_start`.
    head: Map<String, Value>,
    pub blocks: Vec<Block>,
    /// The `message_delta` event, with the stop reason.
    tail: Map<String, Value>,
    usage: Map<String, Value>,
}

pub struct Block {
    start: Value,
    /// The text, the thinking or the input's JSON.
    body: String,
    /// Deltas of other kinds, such as a signature or a citation.
    extras: Vec<Value>,
}

/// What an event adds that a client may be shown.
pub enum Delta {
    Text { text: String, first: bool },
    Thinking(String),
    Nothing,
    Done,
}

impl Answer {
    pub fn take_in(&mut self, mut event: Map<String, Value>) -> Result<Delta, Refused> {
        let kind = event.get("type").and_then(Value::as_str).unwrap_or_default().to_owned();
        let mut field = |name| event.get_mut(name).map(Value::take).unwrap_or_default();
        match kind.as_str() {
            "message_start" => {
                self.head = object(field("message"));
                self.count(self.head.get("usage").cloned().unwrap_or_default());
            }
            "content_block_start" => {
                let mut start = object(field("content_block"));
                let text = start.get_mut("text").map(|text| std::mem::replace(text, json!("")));
                self.blocks.push(Block::new(start.into()));
                if let Some(Value::String(text)) = text {
                    return self.add(None, json!({"type": "text_delta", "text": text}));
                }
            }
            "content_block_delta" => return self.add(field("index").as_u64(), field("delta")),
            "message_delta" => {
                self.count(field("usage"));
                self.tail = event;
            }
            "message_stop" => return Ok(Delta::Done),
            "error" => return Err(Refused::in_stream(field("error"))),
            _ => {}
        }
        Ok(Delta::Nothing)
    }

    fn add(&mut self, index: Option<u64>, delta: Value) -> Result<Delta, Refused> {
        let index = index.map_or(self.blocks.len().saturating_sub(1), |index| index as usize);
        let block = self.blocks.get_mut(index).ok_or_else(|| Refused::broken("a delta has no block"))?;
        let (kind, field) = block.delta_names();
        let Some(text) = delta[field].as_str().filter(|_| delta["type"] == kind) else {
            block.extras.push(delta);
            return Ok(Delta::Nothing);
        };
        let first = block.body.is_empty();
        block.body += text;
        Ok(match field {
            "text" => Delta::Text { text: text.to_owned(), first },
            "thinking" => Delta::Thinking(text.to_owned()),
            _ => Delta::Nothing,
        })
    }

    fn count(&mut self, usage: Value) {
        self.usage.extend(object(usage).into_iter().filter(|(_, count)| !count.is_null()));
    }

    pub fn usage(&self) -> Usage {
        usage_of(&self.usage.clone().into())
    }

    pub fn is_final(&self) -> bool {
        let has_calls = self.blocks.iter().any(|block| block.start["type"] == "tool_use");
        self.stop_reason() == Some("end_turn") && !has_calls && self.blocks.last().is_some_and(Block::has_words)
    }

    fn stop_reason(&self) -> Option<&str> {
        self.tail.get("delta")?["stop_reason"].as_str()
    }

    /// Why the model stopped. After a limit or a refusal the CLI would go on by itself, so it is told `end_turn`; but
    /// for a tool call that the limit cut short, which it asks for again in smaller pieces.
    pub fn conclude(&mut self) -> StopReason {
        let reason = match self.stop_reason() {
            Some("max_tokens" | "model_context_window_exceeded") => StopReason::MaxTokens,
            Some("refusal") => StopReason::Refusal,
            Some("stop_sequence") => StopReason::StopSequence,
            _ => return StopReason::EndTurn,
        };
        let cut_a_call = !self.take_calls().is_empty() && reason == StopReason::MaxTokens;
        if !self.blocks.iter().any(Block::has_words) {
            self.blocks = vec![Block::text(VOID)];
        }
        if !cut_a_call {
            self.end_turn();
        }
        reason
    }

    /// Makes it a finished message that says `text` and no more.
    pub fn cut_to(&mut self, text: &str, model: Value) {
        if self.head.is_empty() {
            let id = format!("msg_{}", uuid::Uuid::new_v4().simple());
            self.head =
                object(json!({"id": id, "type": "message", "role": "assistant", "model": model, "content": []}));
            self.count(json!({"input_tokens": 0, "output_tokens": 0}));
            self.head.insert("usage".into(), self.usage.clone().into());
        }
        self.blocks = vec![Block::text(if text.trim().is_empty() { VOID } else { text })];
        self.end_turn();
    }

    fn end_turn(&mut self) {
        self.tail = object(json!({"delta": {"stop_reason": "end_turn", "stop_sequence": null}}));
    }

    pub fn take_calls(&mut self) -> Vec<Block> {
        self.blocks.extract_if(.., |block| block.start["type"] == "tool_use").collect()
    }

    pub fn to_events(&self) -> String {
        let mut events = String::new();
        let mut emit = |kind: &str, mut event: Value| {
            event["type"] = kind.into();
            let _ = write!(events, "event: {kind}\ndata: {event}\n\n");
        };
        // The CLI keeps a block out of its transcript while it has no stop reason, and may not look again until its
        // tools have returned.
        let mut head = self.head.clone();
        head.insert("stop_reason".into(), self.tail.get("delta").map(|delta| delta["stop_reason"].clone()).into());
        emit("message_start", json!({"message": head}));
        for (index, block) in self.blocks.iter().enumerate() {
            emit("content_block_start", json!({"index": index, "content_block": block.start}));
            let (kind, field) = block.delta_names();
            let body = (!block.body.is_empty()).then(|| json!({"type": kind, field: block.body}));
            for delta in body.iter().chain(&block.extras) {
                emit("content_block_delta", json!({"index": index, "delta": delta}));
            }
            emit("content_block_stop", json!({"index": index}));
        }
        let mut tail = self.tail.clone();
        tail.insert("usage".into(), self.usage.clone().into());
        emit("message_delta", tail.into());
        emit("message_stop", json!({}));
        events
    }
}

impl Block {
    fn new(start: Value) -> Self {
        Self { start, body: String::new(), extras: Vec::new() }
    }

    fn text(text: &str) -> Self {
        Self { body: text.to_owned(), ..Self::new(json!({"type": "text", "text": ""})) }
    }

    pub fn call(id: &str, name: &str, input: &Value) -> Self {
        Self { body: input.to_string(), ..Self::new(json!({"type": "tool_use", "id": id, "name": name, "input": {}})) }
    }

    fn has_words(&self) -> bool {
        self.start["type"] == "text" && !self.body.trim().is_empty()
    }

    /// The type of the deltas that make its body, and their field.
    fn delta_names(&self) -> (&'static str, &'static str) {
        match self.start["type"].as_str() {
            Some("text") => ("text_delta", "text"),
            Some("thinking") => ("thinking_delta", "thinking"),
            _ => ("input_json_delta", "partial_json"),
        }
    }

    pub fn id(&self) -> &str {
        self.start["id"].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.start["name"].as_str().unwrap_or_default()
    }

    pub fn input(&self) -> Value {
        serde_json::from_str(&self.body).ok().or_else(|| self.start.get("input").cloned()).unwrap_or_else(|| json!({}))
    }
}

pub fn usage_of(usage: &Value) -> Usage {
    let count = |name: &str| usage[name].as_u64().unwrap_or(0);
    let cached_tokens = count("cache_read_input_tokens");
    Usage {
        input_tokens: count("input_tokens")
            .saturating_add(count("cache_creation_input_tokens"))
            .saturating_add(cached_tokens),
        cached_tokens,
        cache_write_tokens: count("cache_creation_input_tokens"),
        output_tokens: count("output_tokens"),
        reasoning_tokens: usage["output_tokens_details"]["thinking_tokens"].as_u64().unwrap_or(0),
    }
}

fn object(value: Value) -> Map<String, Value> {
    if let Value::Object(object) = value { object } else { Map::new() }
}
