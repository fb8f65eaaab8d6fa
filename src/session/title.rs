//! A chat app's request for a title, tags or the like, which the provider's small model answers in one call.

use futures::StreamExt;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::turn::{Event, Format, Outcome, Settings, StopReason, Tool, ToolCall, ToolChoice};
use serde_json::{Value, json};

use super::request::AuthorizedRequest;
use super::{ModelSize, Sessions, TurnStream};
use crate::egress::Completion;

impl Sessions {
    /// Returns the answer as the events of a turn that is not stored. Dropping them ends the call.
    pub(super) fn answer_title(&self, request: std::sync::Arc<AuthorizedRequest>) -> TurnStream {
        let (sessions, trace) = (self.clone(), request.trace.clone());
        let events = async move {
            let (text, outcome) =
                sessions.title(&request).await.unwrap_or_else(|it| (String::new(), Outcome::failed(it)));
            futures::stream::iter([Ok(Event::Text { text }), Ok(Event::Result(outcome))])
        };
        TurnStream::without_session(futures::stream::once(trace.scope(events)).flatten().boxed())
    }

    async fn title(&self, request: &AuthorizedRequest) -> Result<(String, Outcome), Failure> {
        let (settings, messages) = (&request.turn.settings, &request.turn.messages);
        // LibreChat can ask for its title as the arguments of a forced call. Those are asked for as JSON text.
        let tool = forced_tool(settings);
        let schema = match (tool, &settings.format) {
            (Some(tool), _) => Some(tool.parameters.clone()),
            (None, Format::JsonSchema(schema)) => Some(schema.clone()),
            (None, Format::JsonObject) => Some(json!({"type": "object"})),
            (None, Format::Text) => None,
        };
        let rule = schema.as_ref().map(|it| format!("Answer with nothing but JSON that matches this schema:\n{it}"));
        let system = format!("{}\n\n{}", settings.system, rule.unwrap_or_default());
        let Completion { mut text, stop_reason, usage } =
            self.complete(&request.caller, None, &request.choice, ModelSize::Small, system.trim(), messages).await?;

        let mut outcome = Outcome { usage, ..Outcome::new(stop_reason) };
        if let Some(schema) = schema.filter(|_| stop_reason == StopReason::EndTurn) {
            text = valid_json(text, schema).await?;
            if let Some(tool) = tool {
                let id = format!("call_{}", uuid::Uuid::new_v4().simple());
                outcome.calls.push(ToolCall { id, name: tool.name.clone(), arguments: text, own: false });
                return Ok((String::new(), Outcome { stop_reason: StopReason::ToolCalls, ..outcome }));
            }
        }
        if let Some(at) = settings.stop.iter().filter_map(|stop| text.find(stop)).min() {
            text.truncate(at);
            outcome.stop_reason = StopReason::StopSequence;
        }
        if text.len() > settings.max_reply_bytes() {
            text.truncate(text.floor_char_boundary(settings.max_reply_bytes()));
            outcome.stop_reason = StopReason::MaxTokens;
        }
        Ok((text, outcome))
    }
}

fn forced_tool(settings: &Settings) -> Option<&Tool> {
    settings.tools.iter().find(|tool| match &settings.tool_choice {
        ToolChoice::Named(name) => tool.name == *name,
        choice => choice.requires_call() && settings.offers(&tool.name),
    })
}

/// The JSON in a model's text, without the code fence or the words that small models put around an object.
async fn valid_json(text: String, schema: Value) -> Result<String, Failure> {
    let check = move || {
        let validator = jsonschema::options().offline().build(&schema).ok()?;
        let object = text.find('{').zip(text.rfind('}')).and_then(|(start, end)| text.get(start..=end));
        let is_valid = |json: &&str| serde_json::from_str(json).is_ok_and(|value| validator.is_valid(&value));
        [text.trim()].into_iter().chain(object).find(is_valid).map(str::to_owned)
    };
    let invalid = || Failure::new(Code::InvalidOutput, "The model's answer does not match the schema. Try again.");
    tokio::task::spawn_blocking(check).await.map_err(Failure::internal)?.ok_or_else(invalid)
}
