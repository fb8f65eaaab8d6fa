//! OpenAI's Responses API.

use serde_json::{Value, json};

use super::{
    Answer, Call, Delta, Dialect, broken_by, data_url, frames, fresh_id, list, qualified, set, string, text_in,
};
use crate::catalog::Protocol;
use crate::runner::agents::refused::Refused;
use crate::runner::agents::relay::stash::result;
use crate::turn::{Effort, Message, Part, StopReason, Usage};

pub struct Responses;

impl Dialect for Responses {
    fn protocol(&self) -> Protocol {
        Protocol::Openai
    }

    fn messages_field(&self) -> &'static str {
        "input"
    }

    fn render(&self, message: Message) -> Vec<Value> {
        let item = |role, content: Value| json!({"type": "message", "role": role, "content": content});
        let part = |part| match part {
            Part::Text { text } => json!({"type": "input_text", "text": text}),
            Part::Image { media_type, data } => {
                json!({"type": "input_image", "image_url": data_url(&media_type, &data), "detail": "auto"})
            }
            Part::File { name, media_type, data } => {
                let name = if name.is_empty() { "document.pdf" } else { &name };
                json!({"type": "input_file", "filename": name, "file_data": data_url(&media_type, &data)})
            }
        };
        match message {
            Message::User { parts } => vec![item("user", parts.into_iter().map(part).collect())],
            Message::Assistant { text, calls } => {
                let said =
                    (!text.is_empty()).then(|| item("assistant", json!([{"type": "output_text", "text": text}])));
                let calls = calls.into_iter().map(|call| {
                    json!({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments})
                });
                said.into_iter().chain(calls).collect()
            }
            Message::Tool { ref call_id, .. } => {
                vec![json!({"type": "function_call_output", "call_id": call_id, "output": message.text()})]
            }
        }
    }

    fn join(&self, messages: Vec<Value>) -> Vec<Value> {
        messages
    }

    fn results(&self, item: &Value) -> Vec<Message> {
        let is_result = string(&item["type"]).ends_with("_call_output");
        Vec::from_iter(is_result.then(|| result(string(&item["call_id"]), &text_in(&item["output"]), false)))
    }

    fn add_system(&self, body: &mut Value, text: &str) {
        if let Some(items) = body["input"].as_array_mut() {
            let at = items.iter().take_while(|item| matches!(string(&item["role"]), "system" | "developer")).count();
            let content = json!([{"type": "input_text", "text": text}]);
            items.insert(at, json!({"type": "message", "role": "developer", "content": content}));
        }
    }

    fn declare(&self, name: &str, description: &str, schema: Value) -> Value {
        json!({"type": "function", "name": name, "description": description, "parameters": schema, "strict": false})
    }

    fn force(&self, body: &mut Value, tool: Option<&str>) {
        body["tool_choice"] = tool.map_or(json!("required"), |name| json!({"type": "function", "name": name}));
    }

    fn set_effort(&self, body: &mut Value, effort: Effort) {
        set(body, &["reasoning", "effort"], json!(effort));
    }

    fn read(&self, mut event: Value, answer: &mut Answer) -> Result<(), Refused> {
        let item = event["item"].take();
        let delta = || string(&event["delta"]).to_owned();
        match (string(&event["type"]), string(&item["type"])) {
            ("response.output_text.delta" | "response.refusal.delta", _) => {
                answer.has_deltas = true;
                answer.deltas.push(Delta::Text(delta()));
            }
            ("response.reasoning_summary_text.delta" | "response.reasoning_text.delta", _) => {
                answer.deltas.push(Delta::Thinking(delta()));
            }
            ("response.output_item.done", "message") => {
                if !std::mem::take(&mut answer.has_deltas) {
                    answer.deltas.push(Delta::Text(text_in(&item["content"])));
                }
                answer.deltas.push(Delta::Block);
                if list(&item["content"]).iter().any(|part| part["type"] == "refusal") {
                    answer.stop = Some(StopReason::Refusal);
                }
            }
            ("response.output_item.done", "function_call" | "custom_tool_call") => answer.calls.push(Call {
                id: string(&item["call_id"]).to_owned(),
                name: qualified(string(&item["namespace"]), string(&item["name"])),
                arguments: match item.get("input") {
                    Some(input) => json!({"input": input}).to_string(),
                    None => string(&item["arguments"]).to_owned(),
                },
                raw: item.clone(),
            }),
            ("response.completed", _) => {
                (answer.stop, answer.is_over) = (answer.stop.or(Some(StopReason::EndTurn)), true);
            }
            ("response.incomplete", _) => {
                let filtered = event["response"]["incomplete_details"]["reason"] == "content_filter";
                answer.stop = Some(if filtered { StopReason::Refusal } else { StopReason::MaxTokens });
                answer.is_over = true;
            }
            ("response.failed", _) => return Err(broken_by(&event["response"]["error"])),
            ("error", _) => return Err(broken_by(event.get("error").unwrap_or(&event))),
            _ => {}
        }
        Ok(())
    }

    fn says(&self, text: &str, calls: &[Call], usage: Usage) -> String {
        let id = fresh_id("msg");
        let content = json!([{"type": "output_text", "text": text, "annotations": []}]);
        let message = json!({"type": "message", "id": id, "role": "assistant", "content": content});
        let mut response = json!({"id": fresh_id("resp"), "created_at": 0, "model": ""});
        let mut events = vec![json!({"type": "response.created", "response": response})];
        for (index, item) in [&message].into_iter().chain(calls.iter().map(|call| &call.raw)).enumerate() {
            let mut start = item.clone();
            start.get_mut("content").into_iter().for_each(|content| *content = json!([]));
            events.push(json!({"type": "response.output_item.added", "output_index": index, "item": start}));
            if index == 0 {
                events.push(json!({
                    "type": "response.output_text.delta", "item_id": id, "output_index": 0, "content_index": 0,
                    "delta": text,
                }));
            }
            events.push(json!({"type": "response.output_item.done", "output_index": index, "item": item}));
        }
        response["usage"] = json!({
            "input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens, "total_tokens": usage.total(),
        });
        events.push(json!({"type": "response.completed", "response": response}));
        frames(events)
    }
}
