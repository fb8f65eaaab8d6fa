//! What may cross to and from Anthropic's API.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::turn::Usage;

pub const KEY_HEADER: &str = "x-api-key";
pub const REQUEST_HEADERS: &[&str] =
    &["anthropic-version", "anthropic-beta", "user-agent", "x-app", "x-stainless-", "x-claude-code-"];
pub const RESPONSE_HEADERS: &[&str] =
    &["content-type", "retry-after", "request-id", "x-should-retry", "anthropic-ratelimit-"];

/// Tools that have a `type` and yet run in the agent, or reach nothing.
const LOCAL_TOOLS: &[&str] = &["custom", "bash_", "text_editor_", "memory_", "computer_", "tool_search_tool_"];
/// A document in a tool's result is three deep.
const MAX_DEPTH: usize = 6;

/// The path and query to ask the provider for, if this is a model route.
pub fn route(path: &str, query: Option<&str>) -> Option<String> {
    let beta = query.is_some_and(|query| query.split('&').any(|pair| pair == "beta=true"));
    matches!(path, "/v1/messages" | "/v1/messages/count_tokens")
        .then(|| format!("{path}{}", if beta { "?beta=true" } else { "" }))
}

/// Any object of a call that can hold others. serde refuses a key that comes twice, so the provider cannot read
/// another value than the one that is checked here.
#[derive(Deserialize)]
struct Node<'a> {
    #[serde(borrow)]
    system: Option<&'a RawValue>,
    messages: Option<&'a RawValue>,
    content: Option<&'a RawValue>,
    source: Option<&'a RawValue>,
    #[serde(rename = "type")]
    kind: Option<String>,
    tools: Option<Vec<Node<'a>>>,
    mcp_servers: Option<Vec<IgnoredAny>>,
    container: Option<IgnoredAny>,
}

/// Refuses a call that would have the provider reach out for the agent.
pub fn check_call(body: &[u8]) -> Result<(), String> {
    check(&serde_json::from_slice(body).map_err(unreadable)?, 0)
}

fn check(node: &Node, depth: usize) -> Result<(), String> {
    let refuse = |what: &str| {
        Err(format!(
            "This sandbox has no network, so the gateway refuses {what}. A profile's `provider_tools` allows it."
        ))
    };
    let mut kinds = node.tools.iter().flatten().filter_map(|tool| tool.kind.as_deref());
    if let Some(kind) = kinds.find(|kind| !LOCAL_TOOLS.iter().any(|local| kind.starts_with(local))) {
        return refuse(&format!("the provider's tool {kind:.80}"));
    }
    if node.mcp_servers.as_ref().is_some_and(|servers| !servers.is_empty()) || node.container.is_some() {
        return refuse("the provider's containers and remote MCP servers");
    }
    if depth > 0 && matches!(node.kind.as_deref(), Some("url" | "file" | "container_upload")) {
        return refuse("content that the provider would fetch");
    }
    if depth > MAX_DEPTH {
        return Err("The call's content is nested too deeply.".into());
    }
    for inner in [node.system, node.messages, node.content, node.source].into_iter().flatten() {
        let nodes = match inner.get().as_bytes().first() {
            Some(b'[') => serde_json::from_str(inner.get()).map_err(unreadable)?,
            Some(b'{') => vec![serde_json::from_str(inner.get()).map_err(unreadable)?],
            _ => continue,
        };
        nodes.iter().try_for_each(|node| check(node, depth + 1))?;
    }
    Ok(())
}

fn unreadable(error: serde_json::Error) -> String {
    format!("The gateway cannot read this call: {error}")
}

/// The counts that a message has reported so far. A later report replaces an earlier one.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Counts {
    input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    output_tokens: Option<u64>,
}

impl Counts {
    /// Takes in a whole message, or one event of a stream.
    pub fn read(&mut self, json: &[u8]) {
        #[derive(Deserialize)]
        struct Report {
            usage: Option<Counts>,
            message: Option<Box<Report>>,
        }
        let Ok(report) = serde_json::from_slice::<Report>(json) else { return };
        let Some(new) = report.usage.or(report.message.and_then(|message| message.usage)) else { return };
        *self = Self {
            input_tokens: new.input_tokens.or(self.input_tokens),
            cache_creation_input_tokens: new.cache_creation_input_tokens.or(self.cache_creation_input_tokens),
            cache_read_input_tokens: new.cache_read_input_tokens.or(self.cache_read_input_tokens),
            output_tokens: new.output_tokens.or(self.output_tokens),
        };
    }

    pub fn usage(self) -> Usage {
        let input = [self.input_tokens, self.cache_creation_input_tokens, self.cache_read_input_tokens];
        Usage {
            input_tokens: input.into_iter().flatten().fold(0, u64::saturating_add),
            cached_tokens: self.cache_read_input_tokens.unwrap_or(0),
            cache_write_tokens: self.cache_creation_input_tokens.unwrap_or(0),
            output_tokens: self.output_tokens.unwrap_or(0),
            reasoning_tokens: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_model_routes_pass() {
        assert_eq!(route("/v1/messages", Some("x=1&beta=true")).unwrap(), "/v1/messages?beta=true");
        for path in ["/v1/files", "/v1/messages/batches", "/v1/messages/../files", "/v1/organizations/api_keys"] {
            assert_eq!(route(path, None), None);
        }
    }

    #[test]
    fn calls_that_would_have_the_provider_reach_out_are_refused() {
        let image = r#"{"type":"image","source":{"type":"url","url":"http://example.test/x"}}"#;
        for call in [
            r#"{"tools":[{"type":"web_fetch_20250910","name":"web_fetch"}]}"#,
            r#"{"tools":[{"type":"a_tool_of_next_year"}]}"#,
            r#"{"tools":[],"tools":[{"type":"web_search_20250305"}]}"#,
            r#"{"mcp_servers":[{"url":"http://example.test"}]}"#,
            &format!(r#"{{"messages":[{{"content":[{image}]}}]}}"#),
            &format!(r#"{{"messages":[{{"content":[{{"type":"tool_result","content": [{image}]}}]}}]}}"#),
        ] {
            assert!(check_call(call.as_bytes()).is_err(), "{call}");
        }
    }

    #[test]
    fn a_tools_own_arguments_may_look_like_anything() {
        let call = r#"{"system":"s","tools":[{"name":"t","input_schema":{"type":"object"}}],"messages":[
            {"content":"hi"},{"content":[{"type":"tool_use","input":{"source":{"type":"url"}}}]}]}"#;
        assert_eq!(check_call(call.as_bytes()), Ok(()));
    }
}
