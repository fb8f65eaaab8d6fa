//! OpenAI's Chat Completions API, which most local servers have.

use serde_json::{Value, json};

use super::{
    Answer, Call, Delta, Dialect, broken_by, data_url, frame, frames, fresh_id, join_by, list, string, text_in,
};
use crate::catalog::Protocol;
use crate::runner::agents::refused::Refused;
use crate::runner::agents::relay::stash::result;
use crate::turn::{Effort, Message, Part, StopReason, Usage};

pub struct Chat;

fn call(id: &str, name: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

impl Dialect for Chat {
    fn protocol(&self) -> Protocol {
        Protocol::Openai
    }

    fn render(&self, message: Message) -> Vec<Value> {
        let part = |part| match part {
            Part::Text { text } => json!({"type": "text", "text": text}),
            Part::Image { media_type, data } => {
                json!({"type": "image_url", "image_url": {"url": data_url(&media_type, &data)}})
            }
            Part::File { name, media_type, data } => {
                json!({"type": "file", "file": {"filename": name, "file_data": data_url(&media_type, &data)}})
            }
        };
        vec![match message {
            Message::User { parts } => {
                json!({"role": "user", "content": Value::from_iter(parts.into_iter().map(part))})
            }
            Message::Assistant { text, calls } if calls.is_empty() => json!({"role": "assistant", "content": text}),
            Message::Assistant { text, calls } => {
                let calls: Value = calls.iter().map(|it| call(&it.id, &it.name, &it.arguments)).collect();
                json!({"role": "assistant", "content": text, "tool_calls": calls})
            }
            Message::Tool { ref call_id, .. } => {
                json!({"role": "tool", "tool_call_id": call_id, "content": message.text()})
            }
        }]
    }

    /// Many chat templates want the roles to alternate, and text as a string.
    fn join(&self, messages: Vec<Value>) -> Vec<Value> {
        let mut joined = join_by(messages, "content", |last, _| last["role"] != "tool" && last["tool_calls"].is_null());
        for content in joined.iter_mut().filter_map(|message| message.get_mut("content")) {
            if list(content).iter().all(|part| part["type"] == "text") {
                *content = text_in(content).into();
            }
        }
        joined
    }

    fn results(&self, message: &Value) -> Vec<Message> {
        Vec::from_iter(message["tool_call_id"].as_str().map(|id| result(id, &text_in(&message["content"]), false)))
    }

    fn add_system(&self, body: &mut Value, text: &str) {
        if let Some(messages) = body["messages"].as_array_mut() {
            let at = messages.iter().take_while(|message| message["role"] == "system").count();
            messages.insert(at, json!({"role": "system", "content": text}));
        }
    }

    fn declare(&self, name: &str, description: &str, schema: Value) -> Value {
        json!({"type": "function", "function": {"name": name, "description": description, "parameters": schema}})
    }

    fn force(&self, body: &mut Value, tool: Option<&str>) {
        body["tool_choice"] =
            tool.map_or(json!("required"), |name| json!({"type": "function", "function": {"name": name}}));
    }

    fn set_effort(&self, body: &mut Value, effort: Effort) {
        body["reasoning_effort"] = json!(effort);
    }

    fn read(&self, event: Value, answer: &mut Answer) -> Result<(), Refused> {
        if !event["error"].is_null() {
            return Err(broken_by(&event["error"]));
        }
        let choice = &event["choices"][0];
        let delta = &choice["delta"];
        let thought = delta["reasoning_content"].as_str().or(delta["reasoning"].as_str());
        answer.deltas.extend(thought.map(|text| Delta::Thinking(text.to_owned())));
        answer.deltas.extend(delta["content"].as_str().map(|text| Delta::Text(text.to_owned())));
        for piece in list(&delta["tool_calls"]) {
            let (id, function) = (string(&piece["id"]), &piece["function"]);
            let goes_on = |call: &&mut Call| call.raw == piece["index"] && (id.is_empty() || id == call.id);
            match answer.calls.iter_mut().rfind(goes_on) {
                Some(call) => call.arguments += string(&function["arguments"]),
                None => {
                    answer.is_amended |= id.is_empty();
                    answer.calls.push(Call {
                        id: if id.is_empty() { fresh_id("call") } else { id.to_owned() },
                        name: string(&function["name"]).to_owned(),
                        arguments: string(&function["arguments"]).to_owned(),
                        raw: piece["index"].clone(),
                    });
                }
            }
        }
        answer.stop = match string(&choice["finish_reason"]) {
            "" => answer.stop,
            "length" => Some(StopReason::MaxTokens),
            "content_filter" => Some(StopReason::Refusal),
            _ => Some(StopReason::EndTurn),
        };
        Ok(())
    }

    fn says(&self, text: &str, calls: &[Call], usage: Usage) -> String {
        let reason = if calls.is_empty() { "stop" } else { "tool_calls" };
        let calls = calls.iter().enumerate().map(|(index, it)| {
            let mut call = call(&it.id, &it.name, &it.input().to_string());
            call["index"] = index.into();
            call
        });
        let delta = json!({"role": "assistant", "content": text, "tool_calls": Value::from_iter(calls)});
        frames([json!({
            "id": fresh_id("chatcmpl"),
            "choices": [{"index": 0, "delta": delta, "finish_reason": reason}],
            "usage": {"prompt_tokens": usage.input_tokens, "completion_tokens": usage.output_tokens},
        })]) + &frame("", "[DONE]")
    }
}
