//! Real clients against the real Claude Code. The scripts in `tests/clients/` hold the clients' side.

use std::process::Stdio;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::support::{Call, Gate, Gateway, Reply, cache, within};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");

fn scenario(call: &Call) -> Reply {
    let text = call.user_text();
    let ada = json!({"name": "Ada", "age": 36});
    match (text.as_str(), call.tool_results().first()) {
        ("Write a note.", None) => {
            Reply::new().tool("Write", json!({"file_path": "/workspace/note", "content": "tide at six"}))
        }
        ("Write a note.", Some(_)) => Reply::new().pieces(["It is ", "written."]),
        ("Read the note.", None) => Reply::bash("cat note"),
        ("Look around.", None) => {
            Reply::new().thinking("Hm.").text("Let me look.").tool("Bash", json!({"command": "echo around"}))
        }
        ("What is the weather in Paris?", None) => Reply::new().tool("get_weather", json!({"city": "Paris"})),
        ("Describe Ada.", _) if call.tool("final_result").is_some() => Reply::new().tool("final_result", ada),
        ("Describe Ada.", _) => Reply::says(ada.to_string()),
        (_, Some(result)) if !result.text.starts_with("Final result") => {
            Reply::new().pieces(["The tool said: ", &result.text])
        }
        _ => Reply::says(format!("Turn {}: ", call.user_texts().len())).text(text),
    }
}

/// A client's program, with nothing in its environment but the way to the gateway.
fn program(gateway: &Gateway, name: &str) -> Command {
    let clients = cache().join("clients");
    assert!(clients.join("node/installed.json").exists(), "the clients are not installed; run tests/clients/setup");
    let mut command = Command::new(if name == "node" { name.into() } else { clients.join("python/bin").join(name) });
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", gateway.dir());
    command.env("OPENAI_BASE_URL", format!("{}/v1", gateway.url)).env("OPENAI_API_KEY", &gateway.key);
    command.env("NODE_PATH", clients.join("node/node_modules")).env("PYTHONDONTWRITEBYTECODE", "1");
    command.env("OPENAI_AGENTS_DISABLE_TRACING", "1").env("LANGSMITH_TRACING", "false");
    command.current_dir(gateway.dir()).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn start(gateway: &Gateway, line: &str) -> Child {
    let mut words = line.split(' ');
    let mut command = program(gateway, words.next().unwrap());
    command.arg(format!("{SCRIPTS}/{}", words.next().unwrap())).args(words);
    command.spawn().expect("the client tests need Python and Node.js; run tests/clients/setup")
}

async fn succeeds(client: Child) {
    let output = within("the client", client.wait_with_output()).await.unwrap();
    let printed = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "the client failed:\n{}", String::from_utf8_lossy(&printed));
}

/// Each of a script's conversations must stay in one session, however the client rewrites its history.
async fn converses(line: &str, conversations: usize) {
    let gateway = Gateway::start().await;
    gateway.model.script(scenario);
    succeeds(start(&gateway, line)).await;
    assert_eq!(gateway.sessions().await.len(), conversations);
    assert_eq!(gateway.model.rejections(), [""; 0]);
}

async fn retries_and_the_agent_runs_once(line: &str) {
    let gateway = Gateway::start().await;
    let gate = Gate::new();
    gateway.model.push([Reply::bash("echo x >> count"), Reply::new().wait(&gate).text("Counted.")]);
    let mut client = start(&gateway, line);
    let mut lines = BufReader::new(client.stdout.take().unwrap()).lines();
    assert_eq!(within("a retry", lines.next_line()).await.unwrap().as_deref(), Some("retrying"));
    gate.open();
    succeeds(client).await;

    let [session] = &gateway.sessions().await[..] else { panic!("the retry made a session of its own") };
    assert_eq!(gateway.exec(session["id"].as_str().unwrap(), "cat count").await["stdout"], "x\n");
    assert_eq!(gateway.model.calls().len(), 2);
}

#[tokio::test]
async fn the_python_sdk_has_the_agent_write_a_file_and_read_it_back() {
    converses("python sdk_chat.py", 1).await;
}

#[tokio::test]
async fn the_python_sdk_uses_responses() {
    converses("python sdk_responses.py", 1).await;
}

#[tokio::test]
async fn the_python_sdk_retries_after_its_timeout_and_the_agent_runs_once() {
    retries_and_the_agent_runs_once("python sdk_retry.py").await;
}

#[tokio::test]
async fn the_node_sdk_chats() {
    converses("node sdk.cjs chat", 1).await;
}

#[tokio::test]
async fn the_node_sdk_uses_responses() {
    converses("node sdk.cjs responses", 1).await;
}

#[tokio::test]
async fn the_node_sdk_retries_after_its_timeout_and_the_agent_runs_once() {
    retries_and_the_agent_runs_once("node sdk.cjs retry").await;
}

#[tokio::test]
async fn openai_agents_works() {
    converses("python with_agents.py", 1).await;
}

#[tokio::test]
async fn langchain_works_on_both_apis() {
    converses("python with_langchain.py", 2).await;
}

#[tokio::test]
async fn pydantic_ai_works_on_both_apis() {
    converses("python with_pydantic_ai.py", 2).await;
}

#[tokio::test]
async fn the_llm_command_works() {
    converses("python with_llm.py", 1).await;
}

#[tokio::test]
async fn schemathesis_finds_no_server_error_and_no_reply_outside_our_specification() {
    let gateway = Gateway::with("default_profile = 'shell'").await;
    let mut command = program(&gateway, "schemathesis");
    command.args(["run", &format!("{}/openapi.json", gateway.url), "--no-color"]);
    command.args(["--header", &format!("Authorization: Bearer {}", gateway.key)]);
    command.args(["--seed", "1", "--max-examples", "15", "--phases", "examples,fuzzing"]);
    command.args(["--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"]);
    // The first never ends, and the second would run random words as commands.
    command.args(["--exclude-path-regex", "/(events|exec)$", "--suppress-health-check", "all"]);
    succeeds(command.spawn().unwrap()).await;
}
