//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::{Answer, Call, Delta, Dialect, frames, fresh_id, into_list, join_by, list, object, set, string, text_in};
use crate::catalog::Protocol;
use crate::runner::agents::refused::Refused;
use crate::runner::agents::relay::stash::{NO_CONTENT, result};
use crate::turn::{Effort, Message, Part, StopReason, Usage};

pub struct Anthropic;

fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

impl Dialect for Anthropic {
    fn protocol(&self) -> Protocol {
        Protocol::Anthropic
    }

    fn render(&self, message: Message) -> Vec<Value> {
        let source = |media_type, data| json!({"type": "base64", "media_type": media_type, "data": data});
        let block = |part| match part {
            Part::Text { text } => text_block(&text),
            Part::Image { media_type, data } => json!({"type": "image", "source": source(media_type, data)}),
            Part::File { media_type, data, .. } => json!({"type": "document", "source": source(media_type, data)}),
        };
        let (role, content): (_, Value) = match message {
            Message::User { parts } => ("user", parts.into_iter().map(block).collect()),
            Message::Assistant { text, calls } => {
                let calls = calls.into_iter().map(|call| {
                    json!({"type": "tool_use", "id": call.id, "name": call.name, "input": object(&call.arguments)})
                });
                ("assistant", (!text.trim().is_empty()).then(|| text_block(&text)).into_iter().chain(calls).collect())
            }
            Message::Tool { ref call_id, is_error, .. } => {
                let text = message.text();
                (
                    "user",
                    json!([{"type": "tool_result", "tool_use_id": call_id, "content": text, "is_error": is_error}]),
                )
            }
        };
        vec![json!({"role": role, "content": content})]
    }

    fn join(&self, mut messages: Vec<Value>) -> Vec<Value> {
        if messages.first().is_some_and(|first| first["role"] == "assistant") {
            messages.insert(0, json!({"role": "user", "content": NO_CONTENT}));
        }
        join_by(messages, "content", |_, _| true)
    }

    fn results(&self, message: &Value) -> Vec<Message> {
        let results = list(&message["content"]).iter().filter(|block| block["type"] == "tool_result");
        results.map(|it| result(string(&it["tool_use_id"]), &text_in(&it["content"]), it["is_error"] == true)).collect()
    }

    fn add_system(&self, body: &mut Value, text: &str) {
        body["system"] = into_list(body["system"].take()).into_iter().chain([text_block(text)]).collect();
    }

    fn declare(&self, name: &str, description: &str, schema: Value) -> Value {
        json!({"name": name, "description": description, "input_schema": schema})
    }

    fn force(&self, body: &mut Value, tool: Option<&str>) {
        body["tool_choice"] = tool.map_or(json!({"type": "any"}), |name| json!({"type": "tool", "name": name}));
        // A forced call cannot be combined with thinking.
        body.as_object_mut().map(|body| body.shift_remove("thinking"));
    }

    fn set_effort(&self, body: &mut Value, effort: Effort) {
        let effort = if matches!(effort, Effort::None | Effort::Minimal) { Effort::Low } else { effort };
        set(body, &["output_config", "effort"], json!(effort));
    }

    fn read(&self, event: Value, answer: &mut Answer) -> Result<(), Refused> {
        let (block, delta) = (&event["content_block"], &event["delta"]);
        match (string(&event["type"]), block["type"].as_str().or(delta["type"].as_str()).unwrap_or_default()) {
            ("content_block_start", "text") => {
                answer.deltas.extend([Delta::Block, Delta::Text(string(&block["text"]).to_owned())]);
            }
            ("content_block_start", "tool_use") => answer.calls.push(Call {
                id: string(&block["id"]).to_owned(),
                name: string(&block["name"]).to_owned(),
                arguments: Some(block["input"].to_string()).filter(|it| it != "{}" && it != "null").unwrap_or_default(),
                raw: event["index"].clone(),
            }),
            (_, "text_delta") => answer.deltas.push(Delta::Text(string(&delta["text"]).to_owned())),
            (_, "thinking_delta") => answer.deltas.push(Delta::Thinking(string(&delta["thinking"]).to_owned())),
            (_, "input_json_delta") => {
                if let Some(call) = answer.calls.iter_mut().rfind(|call| call.raw == event["index"]) {
                    call.arguments += string(&delta["partial_json"]);
                }
            }
            ("message_delta", _) => {
                answer.stop = Some(match string(&delta["stop_reason"]) {
                    "max_tokens" | "model_context_window_exceeded" => StopReason::MaxTokens,
                    "stop_sequence" => StopReason::StopSequence,
                    "refusal" => StopReason::Refusal,
                    _ => StopReason::EndTurn,
                });
            }
            ("message_stop", _) => answer.is_over = true,
            ("error", _) => return Err(Refused::in_stream(event["error"].clone())),
            _ => {}
        }
        Ok(())
    }

    fn says(&self, text: &str, calls: &[Call], usage: Usage) -> String {
        let usage = json!({"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens});
        let message = json!({"id": fresh_id("msg"), "role": "assistant", "content": [], "usage": usage});
        let mut events = vec![json!({"type": "message_start", "message": message})];
        let said = (text_block(""), json!({"type": "text_delta", "text": text}));
        let called = calls.iter().map(|call| {
            let block = json!({"type": "tool_use", "id": call.id, "name": call.name, "input": {}});
            (block, json!({"type": "input_json_delta", "partial_json": call.input().to_string()}))
        });
        for (index, (block, delta)) in [said].into_iter().chain(called).enumerate() {
            events.push(json!({"type": "content_block_start", "index": index, "content_block": block}));
            events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
            events.push(json!({"type": "content_block_stop", "index": index}));
        }
        let reason = if calls.is_empty() { "end_turn" } else { "tool_use" };
        events.push(json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}));
        events.push(json!({"type": "message_stop"}));
        frames(events)
    }
}
