//! What may cross to and from Google's Gemini API.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::rules::{Nested, Rules, is_stored, nested, parse, reaches_out};

pub const RULES: Rules = Rules {
    key_header: ("x-goog-api-key", ""),
    request_headers: &["user-agent", "x-goog-api-client"],
    response_headers: &["content-type", "retry-after"],
    route,
    models_route: "/v1beta/models",
    check: |body, may_reach_out| check(&parse(body)?, may_reach_out, 0),
    rewrite: |body| body,
    error,
};

fn route(path: &str, query: Option<&str>) -> Option<String> {
    let rest = path.strip_prefix("/v1beta/models/").or(path.strip_prefix("/v1/models/"))?;
    let (model, action) = rest.split_once(':')?;
    let is_name = model.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    let is_sse = query.is_some_and(|query| query.split('&').any(|pair| pair == "alt=sse"));
    (is_name && matches!(action, "generateContent" | "streamGenerateContent" | "countTokens"))
        .then(|| format!("{path}{}", if is_sse { "?alt=sse" } else { "" }))
}

fn error(status: StatusCode, message: &str) -> Value {
    let name = match status.as_u16() {
        401 => "UNAUTHENTICATED",
        404 => "NOT_FOUND",
        429 => "RESOURCE_EXHAUSTED",
        500.. => "UNAVAILABLE",
        _ => "INVALID_ARGUMENT",
    };
    json!({"error": {"code": status.as_u16(), "message": message, "status": name}})
}

/// Any object of a call that can hold others. Google reads each name in both spellings.
#[derive(Deserialize)]
struct Node {
    contents: Option<Nested<Node>>,
    parts: Option<Nested<Node>>,
    #[serde(alias = "systemInstruction")]
    system_instruction: Option<Nested<Node>>,
    #[serde(alias = "functionResponse")]
    function_response: Option<Nested<Node>>,
    #[serde(alias = "generateContentRequest")]
    generate_content_request: Option<Nested<Node>>,
    #[serde(alias = "fileData")]
    file_data: Option<IgnoredAny>,
    #[serde(alias = "cachedContent")]
    cached_content: Option<IgnoredAny>,
    tools: Option<Vec<BTreeMap<String, IgnoredAny>>>,
}

fn check(node: &Node, may_reach_out: bool, depth: usize) -> Result<(), String> {
    // One field names both stored files and URLs.
    if node.cached_content.is_some() || node.file_data.is_some() {
        return is_stored("`cachedContent` and `fileData`");
    }
    let mut kinds = node.tools.iter().flatten().flat_map(BTreeMap::keys).filter(|_| !may_reach_out);
    if let Some(kind) = kinds.find(|kind| !matches!(kind.as_str(), "functionDeclarations" | "function_declarations")) {
        return reaches_out(&format!("the provider's tool {kind:.80}"));
    }
    let fields = [
        &node.contents,
        &node.parts,
        &node.system_instruction,
        &node.function_response,
        &node.generate_content_request,
    ];
    nested(fields, depth)?.try_for_each(|node| check(node, may_reach_out, depth + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_model_routes_pass() {
        let path = "/v1beta/models/gemini-3.1-pro:streamGenerateContent";
        assert_eq!(route(path, Some("key=x&alt=sse")).unwrap(), format!("{path}?alt=sse"));
        for path in ["/v1beta/files", "/v1beta/models/../files/x:generateContent", "/v1beta/models/m:predict"] {
            assert_eq!(route(path, None), None);
        }
    }

    #[test]
    fn the_providers_tools_and_files_are_refused_in_either_spelling() {
        for call in [
            r#"{"tools":[{"functionDeclarations":[],"googleSearch":{}}]}"#,
            r#"{"tools":[{"url_context":{}}]}"#,
            r#"{"cached_content":"cachedContents/1"}"#,
            r#"{"contents":{"parts":{"file_data":{"file_uri":"http://example.test"}}}}"#,
            r#"{"contents":[{"parts":[{"functionResponse":{"parts":[{"fileData":{}}]}}]}]}"#,
        ] {
            assert!((RULES.check)(call.as_bytes(), false).is_err(), "{call}");
        }
        let call = r#"{"contents":[{"parts":[{"functionCall":{"args":{"fileData":1}}}]}]}"#;
        assert_eq!((RULES.check)(call.as_bytes(), false), Ok(()));
    }
}
