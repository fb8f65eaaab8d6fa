//! Structured output.

use serde_json::{Value, json};

use crate::support::{Gateway, Reply};

fn person() -> Value {
    let schema = json!({"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]});
    json!({"type": "json_schema", "json_schema": {"name": "person", "strict": true, "schema": schema}})
}

#[tokio::test]
async fn content_is_only_valid_json_though_the_agent_used_tools_and_erred_first() {
    let gateway = Gateway::start().await;
    let mut chat = gateway.conversation("claude-code").field("response_format", person());
    let look = Reply::says("Let me look.").tool("Bash", json!({"command": "true"}));
    gateway.model.push([look, Reply::says(r#"{"age": "old"}"#), Reply::new().pieces([r#"{"age""#, ": 36}"])]);
    assert_eq!(chat.say_streamed("Describe Ada.").await.text().parse::<Value>().unwrap(), json!({"age": 36}));

    chat.fields["response_format"] = json!({"type": "json_object"});
    gateway.model.script(|_| Reply::says(r#"{"a": 1}"#));
    gateway.model.push(Reply::says("No JSON here."));
    assert_eq!(chat.say("In JSON.").await.text().parse::<Value>().unwrap(), json!({"a": 1}));
    assert_eq!(gateway.sessions().await.len(), 1);
}

#[tokio::test]
async fn an_agent_that_keeps_breaking_the_schema_fails_after_a_few_tries() {
    let gateway = Gateway::start().await;
    gateway.model.script(|_| Reply::says("{}"));
    let reply = gateway.conversation("claude-code").field("response_format", person()).ask("Describe Ada.").await;
    assert!(reply.fails(502, "invalid_output").contains("age"), "{}", reply.json);
    assert!((2..=5).contains(&gateway.model.calls().len()));
}
