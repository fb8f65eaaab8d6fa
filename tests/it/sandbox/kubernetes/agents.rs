//! Each agent in a pod, with an MCP server, the warm pool and the terminal.

use serde_json::json;

use super::{kubectl, on_cluster, setup};
use crate::agents::front::Front;
use crate::agents::subject::{self, Subject};
use crate::fleet::person::Person;
use crate::mcp::rig::{call, initialize, initialized};
use crate::support::{NOTHING_WARM, PROVIDER_KEY, Reply, Setup, eventually};

/// A profile's MCP server, whose one tool counts its calls. The tests' image has neither Python nor Node.
const SERVER: &str = r#"mcp.t = ['sh', '-c', '''
while read -r line; do
    case $line in
    *'"initialize"'*) answer='"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "t", "version": "1"}}' ;;
    *'"tools/list"'*) answer='"result": {"tools": [{"name": "count", "inputSchema": {"type": "object"}}]}' ;;
    *'"tools/call"'*) count=$((count + 1)) answer='"result": {"content": [{"type": "text", "text": "call-'$count'"}]}' ;;
    *'"id"'*) answer='"error": {"code": -32601, "message": "no such method"}' ;;
    *) continue ;;
    esac
    echo '{"jsonrpc": "2.0",' "$(echo "$line" | grep -o '"id":[^,}]*')," "$answer }"
done''']"#;

async fn uses_its_tools_and_wakes_with_its_context(it: Subject) {
    let setup = Setup::new();
    let front = Front::start(&setup.model).await;
    let access = format!("base_url = '{}'\napi_key = '{PROVIDER_KEY}'", front.url);
    let providers = format!("[providers.openai]\n{access}\n[providers.google]\n{access}");
    let more = format!("{providers}\n[profiles.it]\n{}\n{SERVER}{NOTHING_WARM}", it.profile);
    let gateway = on_cluster(setup, "", &more).start().await;
    let has_seen = |text: &str| gateway.model.last_call().all_tool_results().iter().any(|it| it.text.contains(text));
    let mut chat = gateway.conversation("it");

    let count = Reply::new().tool(&format!("{}t__count", it.mcp), json!({}));
    gateway.model.push([it.runs("echo kept-$((6 * 7)) > note"), count, Reply::says("Written.")]);
    let id = chat.say_streamed("Write the note.").await.session();
    assert!(has_seen("call-1"));

    gateway.act(&id, "stop").await;
    gateway.model.push([it.runs("cat note"), Reply::says("Read.")]);
    assert_eq!(chat.say("Read it.").await.session(), id);
    assert!(has_seen("kept-42") && gateway.model.last_call().mentions("Written."));
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn codex_uses_its_tools_and_wakes_with_its_context() {
    uses_its_tools_and_wakes_with_its_context(subject::CODEX).await;
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn gemini_uses_its_tools_and_wakes_with_its_context() {
    uses_its_tools_and_wakes_with_its_context(subject::GEMINI).await;
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn opencode_uses_its_tools_and_wakes_with_its_context() {
    uses_its_tools_and_wakes_with_its_context(subject::OPENCODE).await;
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_warm_claude_code_shares_its_mcp_server_and_its_terminal_and_the_pool_leaves_nothing() {
    let mut gateway = setup(&format!("[profiles.claude-code]\nwarm = 1\n{SERVER}")).start().await;
    let identity = std::fs::read_to_string(gateway.data_dir().join("gateway.id")).unwrap();
    let selector = format!("--selector=moorage.gateway={identity}");
    let sessions_with = async |kinds| {
        kubectl(&["get", kinds, &selector, r"--output=jsonpath={.items[*].metadata.labels.moorage\.session}"]).await
    };
    gateway.wait_for_log("a warm session is ready").await;
    let warm = sessions_with("pods").await;

    gateway.model.push([Reply::new().tool("mcp__tools__t__count", json!({})), Reply::says("Counted.")]);
    assert_eq!(gateway.conversation("claude-code").say("Count.").await.session(), warm);
    assert!(gateway.model.last_call().tool_results()[0].text.contains("call-1"));

    let route = format!("/sessions/{warm}/mcp");
    let post =
        |message| gateway.post(&route, message).header("accept", "application/json, text/event-stream").unchecked();
    let greeting = post(initialize()).raw().await.unwrap();
    let client = greeting.headers()["mcp-session-id"].to_str().unwrap();
    assert_eq!(post(initialized()).header("mcp-session-id", client).await.status, 202);
    let counted = post(call("t__count", json!({}))).header("mcp-session-id", client).raw().await.unwrap();
    assert!(counted.text().await.unwrap().contains("call-2"));

    let mut person = Person::attaches(&gateway, &warm).await;
    gateway.model.push(Reply::says("Typed in a pod."));
    person.types("by hand").await;
    person.sees("by hand").await;
    person.types("\r").await;
    person.sees("Typed in a pod.").await;
    let mut person = Person::runs(&gateway, &["exec", "-it", &warm, "--", "sh", "-c", "stty size; exit 7"]);
    person.sees("40 120").await;
    assert_eq!(person.exit_code().await, Some(7));

    gateway.terminate();
    assert!(gateway.exited().await.success());
    eventually("only the session's claim", async || (sessions_with("pods,pvc").await == warm).then_some(())).await;
}
