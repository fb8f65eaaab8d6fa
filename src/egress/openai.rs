//! What may cross to and from OpenAI's API, or a server like it.

use axum::http::StatusCode;
use bytes::Bytes;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::rules::{Rules, inside, is_stored, is_unknown, parse, reaches_out};

pub const RULES: Rules = Rules {
    key_header: ("authorization", "Bearer "),
    request_headers: &["user-agent", "originator", "session-id", "x-stainless-"],
    response_headers: &["content-type", "retry-after", "x-request-id", "x-should-retry", "x-ratelimit-"],
    route,
    models_route: "/models",
    check: check_call,
    rewrite: replace_reasoning_ids,
    error,
};

/// Tools that run in the agent.
const LOCAL_TOOLS: &[&str] = &["function", "custom", "namespace", "local_shell", "apply_patch", "tool_search"];
/// The starts of the types of the provider's tools that `provider_tools` allows. Others, such as `file_search`, work on
/// what the provider stores.
const PROVIDER_TOOLS: &[&str] =
    &["web_search", "x_search", "openrouter:web_", "mcp", "code_interpreter", "image_generation"];
/// The parts that a message or a tool's result may have, in both APIs.
#[rustfmt::skip]
const PARTS: &[&str] = &[
    "text", "input_text", "output_text", "refusal", "thinking", "reasoning_text", "summary_text", "encrypted_content",
    "image_url", "input_image", "file", "input_file", "input_audio",
];

/// The base URL has the API's version in it, which not every server calls `v1`.
fn route(path: &str, _: Option<&str>) -> Option<String> {
    let known = |rest: &&str| matches!(*rest, "/responses" | "/responses/compact" | "/chat/completions");
    path.strip_prefix("/v1").filter(known).map(str::to_owned)
}

fn error(status: StatusCode, message: &str) -> Value {
    let (kind, code) = match status.as_u16() {
        401 => ("invalid_request_error", Some("invalid_api_key")),
        429 => ("rate_limit_error", Some("rate_limit_exceeded")),
        500.. => ("server_error", None),
        _ => ("invalid_request_error", None),
    };
    json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
}

/// The body of a call to either API.
#[derive(Deserialize)]
struct Call<'a> {
    #[serde(borrow)]
    input: Option<&'a RawValue>,
    instructions: Option<&'a RawValue>,
    messages: Option<&'a RawValue>,
    tools: Option<Vec<Tool<'a>>>,
    model: Option<String>,
    previous_response_id: Option<IgnoredAny>,
    conversation: Option<IgnoredAny>,
    prompt: Option<IgnoredAny>,
    background: Option<bool>,
    web_search_options: Option<IgnoredAny>,
    plugins: Option<IgnoredAny>,
}

/// An item of the Responses API, or a message of Chat Completions.
#[derive(Deserialize)]
struct Item<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    role: Option<IgnoredAny>,
    content: Option<&'a RawValue>,
    summary: Option<&'a RawValue>,
    output: Option<&'a RawValue>,
    encrypted_content: Option<&'a RawValue>,
    tools: Option<Vec<Tool<'a>>>,
    arguments: Option<IgnoredAny>,
    input: Option<IgnoredAny>,
    action: Option<IgnoredAny>,
    operation: Option<IgnoredAny>,
    status: Option<IgnoredAny>,
    result: Option<IgnoredAny>,
    code: Option<IgnoredAny>,
    audio: Option<IgnoredAny>,
}

/// A part of an item's content, or the `file` or `image_url` object in one.
#[derive(Deserialize)]
struct Part<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(borrow)]
    file: Option<&'a RawValue>,
    image_url: Option<&'a RawValue>,
    url: Option<String>,
    file_id: Option<IgnoredAny>,
    file_url: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Tool<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    tools: Option<Vec<Tool<'a>>>,
    #[serde(borrow)]
    container: Option<&'a RawValue>,
    input_image_mask: Option<IgnoredAny>,
}

/// The only `container` of a tool that names nothing stored: a new one without files.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewContainer {
    #[serde(rename = "type")]
    kind: String,
    #[serde(rename = "memory_limit")]
    _memory_limit: Option<IgnoredAny>,
}

fn check_call(body: &[u8], may_reach_out: bool) -> Result<(), String> {
    let call: Call = parse(body)?;
    if call.previous_response_id.is_some() || call.conversation.is_some() || call.prompt.is_some() {
        return is_stored("`previous_response_id`, `conversation` and `prompt`");
    }
    if call.background == Some(true) {
        return is_stored("`background`");
    }
    let is_search_model =
        |model: &String| ["-search-preview", "-search-api", ":online"].iter().any(|sign| model.contains(sign));
    let searches =
        call.web_search_options.is_some() || call.plugins.is_some() || call.model.as_ref().is_some_and(is_search_model);
    if searches && !may_reach_out {
        return reaches_out("a model that searches the web");
    }
    check_tools(call.tools.as_deref(), may_reach_out)?;
    let items: Vec<Item> = inside(&[call.input, call.instructions, call.messages])?;
    items.iter().try_for_each(|item| check_item(item, may_reach_out))
}

fn check_tools(tools: Option<&[Tool]>, may_reach_out: bool) -> Result<(), String> {
    for tool in tools.unwrap_or_default() {
        let kind = tool.kind.as_deref().unwrap_or("with no type");
        if !LOCAL_TOOLS.contains(&kind) {
            if !PROVIDER_TOOLS.iter().any(|start| kind.starts_with(start)) {
                return is_unknown(&format!("the tool {kind:.80}"));
            }
            if !may_reach_out {
                return reaches_out(&format!("the provider's tool {kind:.80}"));
            }
        }
        let is_new = |json: &RawValue| parse::<NewContainer>(json.get().as_bytes()).is_ok_and(|it| it.kind == "auto");
        if !tool.container.is_none_or(is_new) || tool.input_image_mask.is_some() {
            return is_stored("a tool's container or files");
        }
        check_tools(tool.tools.as_deref(), may_reach_out)?;
    }
    Ok(())
}

/// The provider looks up an item that lacks its content by its id, so each type must bring its content along.
fn check_item(item: &Item, may_reach_out: bool) -> Result<(), String> {
    let kind = item.kind.as_deref().unwrap_or("message");
    let has_content = match kind {
        "message" => item.role.is_some() && (item.content.is_some() || item.id.is_none()),
        "agent_message" => item.content.is_some(),
        "reasoning" => [item.encrypted_content, item.content, item.summary].into_iter().any(is_filled),
        "compaction" | "context_compaction" => is_filled(item.encrypted_content) || item.id.is_none(),
        "compaction_trigger" | "configuration_update" => item.id.is_none(),
        "function_call" | "tool_search_call" => item.arguments.is_some(),
        "custom_tool_call" => item.input.is_some(),
        "local_shell_call" => item.action.is_some(),
        "apply_patch_call" => item.operation.is_some(),
        "function_call_output" | "custom_tool_call_output" | "local_shell_call_output" => item.output.is_some(),
        "apply_patch_call_output" => item.status.is_some(),
        "additional_tools" | "tool_search_output" => item.tools.is_some(),
        "web_search_call" => item.action.is_some() || item.id.is_none(),
        "image_generation_call" if may_reach_out => item.result.is_some(),
        "code_interpreter_call" if may_reach_out => item.code.is_some(),
        "mcp_call" if may_reach_out => item.arguments.is_some(),
        "item_reference" => false,
        _ => return is_unknown(&format!("an item of the type {kind:.80}")),
    };
    if !has_content || item.audio.is_some() {
        return is_stored("a reference to an item");
    }
    check_tools(item.tools.as_deref(), may_reach_out)?;
    let parts: Vec<Part> = inside(&[item.content, item.summary, item.output])?;
    for part in &parts {
        let kind = part.kind.as_deref().unwrap_or("with no type");
        if !PARTS.contains(&kind) {
            return is_unknown(&format!("the content {kind:.80}"));
        }
        let sources: Vec<Part> = inside(&[part.file, part.image_url])?;
        sources.iter().chain([part]).try_for_each(|source| check_source(source, may_reach_out))?;
    }
    Ok(())
}

fn check_source(part: &Part, may_reach_out: bool) -> Result<(), String> {
    if part.file_id.is_some() {
        return is_stored("`file_id`");
    }
    if may_reach_out {
        return Ok(());
    }
    let image = part.image_url.and_then(|url| serde_json::from_str::<String>(url.get()).ok());
    if part.file_url.is_some() || image.iter().chain(&part.url).any(|url| !url.starts_with("data:")) {
        return reaches_out("content that the provider would fetch");
    }
    Ok(())
}

/// Whether a field is a string or a list with something in it.
fn is_filled(field: Option<&RawValue>) -> bool {
    match field.map(|json| json.get().as_bytes()) {
        Some([b'"', text @ .., b'"']) => !text.is_empty(),
        Some([b'[', items @ .., b']']) => !items.trim_ascii().is_empty(),
        _ => false,
    }
}

/// OpenAI looks up a reasoning item by its id unless it has `encrypted_content`, whatever text it has. Local servers
/// send their reasoning as text, and some require an id. So such an item gets an id that names nothing. The same id
/// always gets the same replacement, which keeps a prompt cache valid.
fn replace_reasoning_ids(body: Bytes) -> Bytes {
    let Ok(call) = parse::<Call>(&body) else { return body };
    let items: Vec<Item> = inside(&[call.input, call.instructions]).unwrap_or_default();
    let is_looked_up = |item: &&Item| item.kind.as_deref() == Some("reasoning") && !is_filled(item.encrypted_content);
    let mut ids: Vec<&str> = items.iter().filter(is_looked_up).filter_map(|item| item.id).map(RawValue::get).collect();
    if ids.is_empty() {
        return body;
    }
    // Each id is a slice of the body.
    ids.sort_by_key(|id| id.as_ptr());
    let (mut rewritten, mut copied) = (Vec::with_capacity(body.len()), 0);
    for id in ids {
        let start = id.as_ptr().addr() - body.as_ptr().addr();
        rewritten.extend_from_slice(&body[copied..start]);
        rewritten.extend(format!("\"rs_{}\"", &blake3::hash(id.as_bytes()).to_hex()[..32]).bytes());
        copied = start + id.len();
    }
    rewritten.extend_from_slice(&body[copied..]);
    rewritten.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_model_routes_pass() {
        assert_eq!(route("/v1/responses", Some("x=1")).unwrap(), "/responses");
        for path in ["/v1/files", "/v1/responses/resp_1", "/v1/responses/../files", "/v1/conversations"] {
            assert_eq!(route(path, None), None);
        }
    }

    #[test]
    fn the_provider_reaches_out_only_if_the_profile_allows_it() {
        for call in [
            r#"{"tools":[{"type":"web_search"}]}"#,
            r#"{"tools":[{"type":"namespace","tools":[{"type":"mcp"}]}]}"#,
            r#"{"input":[{"type":"additional_tools","tools":[{"type":"code_interpreter"}]}]}"#,
            r#"{"input":[{"role":"user","content":[{"type":"input_image","image_url":"http://example.test"}]}]}"#,
            r#"{"input":[{"type":"function_call_output","output":[{"type":"input_file","file_url":"http://example.test"}]}]}"#,
            r#"{"messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"http://example.test"}}]}]}"#,
            r#"{"web_search_options":{}}"#,
            r#"{"plugins":[{"id":"web"}]}"#,
        ] {
            assert!((RULES.check)(call.as_bytes(), false).is_err(), "{call}");
            assert_eq!((RULES.check)(call.as_bytes(), true), Ok(()));
        }
    }

    #[test]
    fn nothing_that_the_provider_stores_can_be_named() {
        for call in [
            r#"{"previous_response_id":"resp_1"}"#,
            r#"{"conversation":{"id":"conv_1"}}"#,
            r#"{"conversation":"conv_1","conversation":null}"#,
            r#"{"input":[{"id":"msg_1"}]}"#,
            r#"{"input":[{"type":"item_reference","id":"msg_1"}]}"#,
            r#"{"input":[{"type":"reasoning","id":"rs_1"}]}"#,
            r#"{"input":[{"type":"reasoning","id":"rs_1","summary":[ ],"encrypted_content":""}]}"#,
            r#"{"input":[{"type":"message","role":"assistant","id":"msg_1"}]}"#,
            r#"{"input":[{"type":"function_call","id":"fc_1"}]}"#,
            r#"{"input":[{"type":"compaction","id":"cmp_1"}]}"#,
            r#"{"input":[{"type":"web_search_call","id":"ws_1"}]}"#,
            r#"{"input":[{"type":"file_search_call","id":"fs_1","queries":[]}]}"#,
            r#"{"input":[{"type":"an_item_of_next_year","id":"x_1","content":"text"}]}"#,
            r#"{"input":[{"role":"user","content":[{"type":"a_part_of_next_year","id":"x_1"}]}]}"#,
            r#"{"tools":[{"type":"file_search","vector_store_ids":["vs_1"]}]}"#,
            r#"{"tools":[{"type":"code_interpreter","container":"cntr_1"}]}"#,
            r#"{"tools":[{"type":"code_interpreter","container":{"type":"auto","file_ids":["file_1"]}}]}"#,
            r#"{"messages":[{"role":"assistant","audio":{"id":"audio_1"}}]}"#,
            r#"{"messages":[{"role":"user","content":[{"type":"file","file":{"file_id":"file_1"}}]}]}"#,
        ] {
            assert!((RULES.check)(call.as_bytes(), true).is_err(), "{call}");
        }
    }

    #[test]
    fn only_reasoning_that_the_provider_would_look_up_gets_another_id() {
        let call = json!({"input": [
            {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "reasoning", "id": "rs_2", "summary": [], "encrypted_content": "c2VhbGVk"},
            {"type": "function_call", "id": "fc_1", "call_id": "1", "name": "f", "arguments": "{}"},
        ]});
        assert_eq!(check_call(call.to_string().as_bytes(), false), Ok(()));
        let mut sent: Value = parse(&replace_reasoning_ids(call.to_string().into())).unwrap();
        assert_ne!(std::mem::replace(&mut sent["input"][0]["id"], "rs_1".into()), "rs_1");
        assert_eq!(sent, call);
    }
}
