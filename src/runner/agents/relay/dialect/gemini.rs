//! Google's Gemini API.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{Answer, Call, Delta, Dialect, broken_by, frames, fresh_id, into_list, join_by, list, object, set, string};
use crate::catalog::Protocol;
use crate::runner::agents::refused::Refused;
use crate::runner::agents::relay::stash::{NO_CONTENT, result};
use crate::turn::{Effort, Message, Part, StopReason, Usage};

/// What Google has a call carry when its own signature is not at hand.
const UNSIGNED: &str = "skip_thought_signature_validator";

pub struct Gemini;

impl Dialect for Gemini {
    fn protocol(&self) -> Protocol {
        Protocol::Google
    }

    fn messages_field(&self) -> &'static str {
        "contents"
    }

    fn content_field(&self) -> &'static str {
        "parts"
    }

    fn render(&self, message: Message) -> Vec<Value> {
        let part = |part| match part {
            Part::Text { text } => json!({"text": text}),
            Part::Image { media_type, data } | Part::File { media_type, data, .. } => {
                json!({"inlineData": {"mimeType": media_type, "data": data}})
            }
        };
        let (role, parts): (_, Value) = match message {
            Message::User { parts } => ("user", parts.into_iter().map(part).collect()),
            Message::Assistant { text, calls } => {
                let calls = calls.into_iter().map(|call| {
                    let call = json!({"id": call.id, "name": call.name, "args": object(&call.arguments)});
                    json!({"functionCall": call, "thoughtSignature": UNSIGNED})
                });
                ("model", (!text.is_empty()).then(|| json!({"text": text})).into_iter().chain(calls).collect())
            }
            Message::Tool { ref call_id, is_error, .. } => {
                let field = if is_error { "error" } else { "output" };
                ("user", json!([{"functionResponse": {"id": call_id, "response": {field: message.text()}}}]))
            }
        };
        vec![json!({"role": role, "parts": parts})]
    }

    /// A result also names its tool, which only its call tells.
    fn join(&self, mut messages: Vec<Value>) -> Vec<Value> {
        if messages.first().is_some_and(|first| first["role"] == "model") {
            messages.insert(0, json!({"role": "user", "parts": [{"text": NO_CONTENT}]}));
        }
        let mut names = HashMap::new();
        for part in messages.iter_mut().filter_map(|message| message.get_mut("parts")?.as_array_mut()).flatten() {
            if let Some(call) = part.get("functionCall") {
                names.insert(call["id"].to_string(), call["name"].clone());
            } else if let Some(Value::Object(response)) = part.get_mut("functionResponse")
                && let Some(name) = response.get("id").and_then(|id| names.remove(&id.to_string()))
            {
                response.entry("name").or_insert(name);
            }
        }
        let answers = |message: &Value| !message["parts"][0]["functionResponse"].is_null();
        join_by(messages, "parts", |last, next| answers(last) == answers(next))
    }

    fn results(&self, message: &Value) -> Vec<Message> {
        let read = |it: &Value| {
            let response = &it["response"];
            let text = ["error", "output", "content"].iter().find_map(|field| response[field].as_str());
            let text = text.map_or_else(|| response.to_string(), str::to_owned);
            result(string(&it["id"]), &text, !response["error"].is_null())
        };
        list(&message["parts"]).iter().filter_map(|part| part.get("functionResponse")).map(read).collect()
    }

    fn add_system(&self, body: &mut Value, text: &str) {
        let parts = list(&body["systemInstruction"]["parts"]).iter().cloned().chain([json!({"text": text})]).collect();
        set(body, &["systemInstruction", "parts"], parts);
    }

    /// Takes the functions. Google's own tools, such as its search, count as one each.
    fn take_tools(&self, body: &mut Value) -> Vec<Value> {
        let tools = into_list(body["tools"].take()).into_iter();
        let functions = |mut tool: Value| tool.get_mut("functionDeclarations").map(Value::take).ok_or(tool);
        tools.flat_map(|tool| functions(tool).map_or_else(|own| vec![own], into_list)).collect()
    }

    fn set_tools(&self, body: &mut Value, tools: Vec<Value>) {
        let (functions, mut tools): (Vec<_>, Vec<_>) = tools.into_iter().partition(|tool| tool["name"].is_string());
        tools.extend((!functions.is_empty()).then(|| json!({"functionDeclarations": functions})));
        body["tools"] = tools.into();
    }

    fn declare(&self, name: &str, description: &str, schema: Value) -> Value {
        json!({"name": name, "description": description, "parametersJsonSchema": schema})
    }

    fn force(&self, body: &mut Value, tool: Option<&str>) {
        let choice = tool.map_or(json!({"mode": "ANY"}), |name| json!({"mode": "ANY", "allowedFunctionNames": [name]}));
        set(body, &["toolConfig", "functionCallingConfig"], choice);
    }

    fn set_effort(&self, body: &mut Value, effort: Effort) {
        let level = match effort {
            Effort::None | Effort::Minimal | Effort::Low => "LOW",
            Effort::Medium => "MEDIUM",
            Effort::High | Effort::Xhigh | Effort::Max => "HIGH",
        };
        set(body, &["generationConfig", "thinkingConfig"], json!({"includeThoughts": true, "thinkingLevel": level}));
    }

    fn read(&self, event: Value, answer: &mut Answer) -> Result<(), Refused> {
        if !event["error"].is_null() {
            return Err(broken_by(&event["error"]));
        }
        let candidate = &event["candidates"][0];
        for part in list(&candidate["content"]["parts"]) {
            if let Some(call @ Value::Object(_)) = part.get("functionCall") {
                // Older models give a call no id, and its result could not be told from another's.
                answer.is_amended |= !call["id"].is_string();
                let id = call["id"].as_str().map_or_else(|| fresh_id("call"), str::to_owned);
                let mut raw = part.clone();
                raw["functionCall"]["id"] = id.clone().into();
                let arguments = call.get("args").map(Value::to_string).unwrap_or_default();
                answer.calls.push(Call { id, name: string(&call["name"]).to_owned(), arguments, raw });
            } else if let Some(text) = part["text"].as_str().map(str::to_owned) {
                answer.deltas.push(if part["thought"] == true { Delta::Thinking(text) } else { Delta::Text(text) });
            }
        }
        answer.stop = match string(&candidate["finishReason"]) {
            "" if event["promptFeedback"]["blockReason"].is_null() => answer.stop,
            "STOP" => Some(StopReason::EndTurn),
            "MAX_TOKENS" => Some(StopReason::MaxTokens),
            reason @ ("MALFORMED_FUNCTION_CALL" | "UNEXPECTED_TOOL_CALL" | "OTHER") => {
                return Err(Refused::broken(reason));
            }
            _ => Some(StopReason::Refusal),
        };
        Ok(())
    }

    fn says(&self, text: &str, calls: &[Call], usage: Usage) -> String {
        let parts: Value =
            [json!({"text": text})].into_iter().chain(calls.iter().map(|call| call.raw.clone())).collect();
        frames([json!({
            "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
            "usageMetadata": {
                "promptTokenCount": usage.input_tokens, "candidatesTokenCount": usage.output_tokens,
                "totalTokenCount": usage.total(),
            },
        })])
    }
}
