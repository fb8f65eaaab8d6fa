//! What a reply must be, by `response_format` and `tool_choice`: telling the agent, and checking it.

use serde_json::Value;

use crate::failure::Failure;
use crate::turn::{Format, Settings, ToolCall, ToolChoice};

/// How many violations of a schema are named, and how much of each: they quote the reply.
const MAX_VIOLATIONS: usize = 5;
const MAX_VIOLATION_CHARS: usize = 300;

pub struct Rules {
    json: bool,
    schema: Option<jsonschema::Validator>,
    choice: ToolChoice,
}

impl Rules {
    /// Takes the rules from `settings`, and adds them to its system text.
    pub fn impose(settings: &mut Settings) -> Result<Self, Failure> {
        const BARE: &str = "with no code fence and no words around it. You may use your tools first.";
        let mut schema = None;
        let format = match &settings.format {
            Format::Text => None,
            Format::JsonObject => Some(format!("Your final message must be one JSON object, {BARE}")),
            Format::JsonSchema(wanted) => {
                schema = Some(jsonschema::validator_for(wanted).map_err(|error| {
                    Failure::invalid("response_format", format!("The JSON Schema cannot be used: {error}"))
                })?);
                Some(format!("Your final message must be one JSON value, {BARE} It must match this schema:\n{wanted}"))
            }
        };
        let rules = Self { json: format.is_some(), schema, choice: settings.tool_choice.clone() };
        let call = rules.wanted_call(settings).map(|call| format!("Do not end this turn with text: call {call}."));
        for rule in format.into_iter().chain(call) {
            settings.system += if settings.system.is_empty() { "" } else { "\n\n" };
            settings.system += &rule;
        }
        Ok(rules)
    }

    fn wanted_call(&self, settings: &Settings) -> Option<String> {
        match &self.choice {
            ToolChoice::Auto | ToolChoice::None => None,
            ToolChoice::Named(name) => Some(format!("the tool {name}")),
            ToolChoice::Required => {
                let names: Vec<_> = settings.tools.iter().map(|tool| tool.name.as_str()).collect();
                Some(format!("one of these tools: {}", names.join(", ")))
            }
        }
    }

    /// Whether no text may be shown before the reply has been checked.
    pub fn hold_text(&self) -> bool {
        self.json || matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// The text to show for a final message, or what is wrong with it.
    pub fn check<'a>(&self, message: &'a str, calls: &[ToolCall], settings: &Settings) -> Result<&'a str, String> {
        if let Some(call) = calls.iter().find(|call| !settings_allow(settings, &call.name)) {
            return Err(format!("the tool {} may not be called in this turn", call.name));
        }
        if !calls.is_empty() {
            return Ok(if self.json { "" } else { message });
        }
        if let Some(call) = self.wanted_call(settings) {
            return Err(format!("the reply must call {call}"));
        }
        if self.json { self.check_json(unfenced(message)) } else { Ok(message) }
    }

    fn check_json<'a>(&self, text: &'a str) -> Result<&'a str, String> {
        let value: Value = serde_json::from_str(text).map_err(|error| format!("the reply is not JSON: {error}"))?;
        let Some(schema) = &self.schema else {
            return if value.is_object() { Ok(text) } else { Err("the reply is not a JSON object".into()) };
        };
        let violations = schema.iter_errors(&value).take(MAX_VIOLATIONS).map(|error| {
            format!("at \"{}\": {error}", error.instance_path()).chars().take(MAX_VIOLATION_CHARS).collect()
        });
        match violations.collect::<Vec<String>>().join("; ") {
            violations if violations.is_empty() => Ok(text),
            violations => Err(format!("the reply does not match the schema: {violations}")),
        }
    }
}

/// Whether the agent may call the client's tool `name` in a turn with these settings.
pub fn settings_allow(settings: &Settings, name: &str) -> bool {
    match &settings.tool_choice {
        ToolChoice::Auto | ToolChoice::Required => true,
        ToolChoice::None => false,
        ToolChoice::Named(wanted) => wanted == name,
    }
}

fn unfenced(message: &str) -> &str {
    let message = message.trim();
    let inside = message.strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    inside.map_or(message, |inside| inside.split_once('\n').map_or(inside, |(_language, code)| code).trim())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn check(mut settings: Settings, message: &str) -> Result<&str, String> {
        Rules::impose(&mut settings).unwrap().check(message, &[], &settings)
    }

    #[test]
    fn only_a_fence_is_forgiven() {
        let object = || Settings { format: Format::JsonObject, ..Settings::default() };
        assert_eq!(check(object(), " ```json\r\n{\"a\": 1}\r\n```\n"), Ok("{\"a\": 1}"));
        assert!(check(object(), "Here: {}").unwrap_err().contains("not JSON"));
        assert!(check(object(), "[]").unwrap_err().contains("not a JSON object"));
    }

    #[test]
    fn a_violation_names_its_place() {
        let format = Format::JsonSchema(json!({"properties": {"age": {"type": "integer"}}}));
        assert!(check(Settings { format, ..Settings::default() }, r#"{"age": "x"}"#).unwrap_err().contains("/age"));
    }

    #[test]
    fn text_is_no_answer_when_a_call_is_required() {
        let settings = Settings { tool_choice: ToolChoice::Named("f".into()), ..Settings::default() };
        assert_eq!(check(settings, "no").unwrap_err(), "the reply must call the tool f");
    }
}
