//! What may cross to and from Anthropic's API.

use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::rules::{Nested, Rules, is_stored, nested, parse, reaches_out};

pub const RULES: Rules = Rules {
    key_header: ("x-api-key", ""),
    request_headers: &["anthropic-version", "anthropic-beta", "user-agent", "x-app", "x-stainless-", "x-claude-code-"],
    response_headers: &[
        "content-type",
        "retry-after",
        "request-id",
        "x-should-retry",
        "anthropic-ratelimit-",
        "anthropic-thinking-prefix-mismatch",
    ],
    route,
    models_route: "/v1/models",
    check: check_call,
    rewrite: |body| body,
    error,
};

/// Tools that have a `type` and yet run in the agent, or reach nothing.
const LOCAL_TOOLS: &[&str] = &["custom", "bash_", "text_editor_", "memory_", "computer_", "tool_search_tool_"];

fn error(status: StatusCode, message: &str) -> Value {
    let kind = match status.as_u16() {
        400 => "invalid_request_error",
        401 => "authentication_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        _ => "api_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": message}})
}

fn route(path: &str, query: Option<&str>) -> Option<String> {
    let beta = query.is_some_and(|query| query.split('&').any(|pair| pair == "beta=true"));
    matches!(path, "/v1/messages" | "/v1/messages/count_tokens")
        .then(|| format!("{path}{}", if beta { "?beta=true" } else { "" }))
}

/// Any object of a call that can hold others.
#[derive(Deserialize)]
struct Node {
    system: Option<Nested<Node>>,
    messages: Option<Nested<Node>>,
    content: Option<Nested<Node>>,
    source: Option<Nested<Node>>,
    #[serde(rename = "type")]
    kind: Option<String>,
    tools: Option<Vec<Node>>,
    mcp_servers: Option<Vec<IgnoredAny>>,
    container: Option<IgnoredAny>,
    thread: Option<IgnoredAny>,
}

fn check_call(body: &[u8], may_reach_out: bool) -> Result<(), String> {
    let call: Node = parse(body)?;
    if call.thread.is_some() {
        return is_stored("`thread`");
    }
    check(&call, may_reach_out, 0)
}

fn check(node: &Node, may_reach_out: bool, depth: usize) -> Result<(), String> {
    let kind = node.kind.as_deref().filter(|_| depth > 0);
    if node.container.is_some() || matches!(kind, Some("file" | "container_upload")) {
        return is_stored("a file or a container");
    }
    if !may_reach_out {
        let mut kinds = node.tools.iter().flatten().filter_map(|tool| tool.kind.as_deref());
        if let Some(kind) = kinds.find(|kind| !LOCAL_TOOLS.iter().any(|local| kind.starts_with(local))) {
            return reaches_out(&format!("the provider's tool {kind:.80}"));
        }
        if node.mcp_servers.as_ref().is_some_and(|servers| !servers.is_empty()) {
            return reaches_out("remote MCP servers");
        }
        if kind == Some("url") {
            return reaches_out("content that the provider would fetch");
        }
    }
    nested([&node.system, &node.messages, &node.content, &node.source], depth)?
        .try_for_each(|node| check(node, may_reach_out, depth + 1))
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
            assert!(check_call(call.as_bytes(), false).is_err(), "{call}");
        }
    }

    #[test]
    fn a_conversation_that_the_provider_stores_cannot_be_named() {
        assert!(check_call(br#"{"thread":{"type":"continue","previous_message_id":"msg_1"}}"#, true).is_err());
    }

    #[test]
    fn a_file_or_a_container_that_the_provider_stores_cannot_be_named() {
        let file = r#"{"messages":[{"content":[{"type":"document","source":{"type":"file","file_id":"file_1"}}]}]}"#;
        for call in [file, r#"{"container":"container_1"}"#] {
            assert!(check_call(call.as_bytes(), true).is_err(), "{call}");
        }
    }

    #[test]
    fn content_that_is_nested_too_deeply_is_refused() {
        for depth in [8, 100_000] {
            let call = format!("{}null{}", r#"{"content":"#.repeat(depth), "}".repeat(depth));
            assert!(check_call(call.as_bytes(), true).is_err());
        }
    }

    #[test]
    fn a_tools_own_arguments_may_look_like_anything() {
        let call = r#"{"system":"s","tools":[{"name":"t","input_schema":{"type":"object"}}],"messages":[
            {"content":"hi"},{"content":[{"type":"tool_use","input":{"source":{"type":"url"}}}]}]}"#;
        assert_eq!(check_call(call.as_bytes(), false), Ok(()));
    }
}
