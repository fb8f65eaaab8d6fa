//! Stopped sessions and forks that go on in a warm sandbox.

use serde_json::{Value, json};

use super::pool::made;
use super::processes;
use crate::sandbox::engines::Engine;
use crate::support::{Gateway, Reply};

const PROFILES: &str = "[profiles.claude-code]\nwarm = 1\nmax_warm = 1\n[profiles.cold]\nagent = 'claude-code'\n";
const MAKE_FILES: &str = "git init -qb trunk; echo one > a; git add a; git commit -qm First; git switch -qc topic; \
    git update-ref refs/remotes/origin/trunk HEAD; git symbolic-ref refs/remotes/origin/HEAD refs/remotes/origin/trunk; \
    echo 'Say ahoy.' > CLAUDE.md; echo 'Be brief.' > ~/.claude/CLAUDE.md; echo 'export COLOUR=teal' > ~/.bashrc; \
    mkdir -p ~/.claude/skills/ship; printf -- '---\\nname: ship\\ndescription: Ships it.\\n---\\n' > ~/.claude/skills/ship/SKILL.md";

/// Waits for the pool's next sandbox, and gives the agents that are running.
async fn warm_agents(gateway: &Gateway, count: usize) -> Vec<i32> {
    made(gateway, count).await;
    processes::agents(gateway.data_dir(), "")
}

/// Forks a stopped session, and gives the fork's agent and what the model was sent in its next turn.
async fn wake_fork(gateway: &Gateway, parent: &str, profile: &str) -> (i32, Vec<Value>) {
    let fork = gateway.post(&format!("/sessions/{parent}/fork"), json!({"profile": profile})).await.ok().json;
    let fork = fork["id"].as_str().unwrap();
    let look = Reply::new().tool_with_id("toolu_look", "Bash", json!({"command": "cat a; echo $COLOUR $PWD"}));
    let task = json!({"description": "Look", "prompt": "Look around.", "subagent_type": "general-purpose"});
    gateway.model.push([look, Reply::new().tool("Agent", task), Reply::says("Seen."), Reply::says("Done.")]);
    let before = gateway.model.all_calls().len();
    gateway.conversation(profile).header("x-session-id", fork).say("two").await;
    let agent = processes::agents(gateway.data_dir(), fork)[0];
    gateway.act(fork, "stop").await;
    // The last call has the subagent's random id.
    let calls = &gateway.model.all_calls()[before..before + 3];
    assert!(calls[1].mentions("teal /workspace") && calls[2].mentions("Current branch: topic"), "{}", calls[2].body);
    let sent = calls.iter().map(|call| {
        let mut body = Value::clone(&call.body);
        body["metadata"].take();
        body
    });
    (agent, sent.collect())
}

#[track_caller]
fn assert_same(warm: &[Value], cold: &[Value]) {
    let [warm, cold] = [warm, cold].map(|calls| format!("{:#}", json!(calls)).replace("\\n", "\n"));
    for (number, (warm, cold)) in warm.lines().zip(cold.lines()).enumerate() {
        assert_eq!(warm, cold, "in line {number}");
    }
}

#[tokio::test]
async fn the_model_is_sent_the_same_as_after_a_cold_start() {
    let gateway = Gateway::with(PROFILES).await;
    gateway.model.push([Reply::bash(MAKE_FILES), Reply::says("Made.")]);
    let parent = gateway.conversation("cold").say("one").await.session();
    gateway.act(&parent, "stop").await;

    let waiting = warm_agents(&gateway, 1).await;
    let (agent, warm) = wake_fork(&gateway, &parent, "claude-code").await;
    assert_eq!(waiting, [agent], "the warm process has loaded the conversation");
    assert!(["Say ahoy.", "Be brief.", "Ships it."].iter().all(|text| warm[0].to_string().contains(text)));
    assert_same(&warm, &wake_fork(&gateway, &parent, "cold").await.1);

    let define =
        "mkdir ~/.claude/agents; printf -- '---\\nname: x\\ndescription: Audits.\\n---\\nx' > ~/.claude/agents/x.md";
    gateway.exec(&parent, define).await;
    gateway.act(&parent, "stop").await;
    let waiting = warm_agents(&gateway, 2).await;
    let (agent, sent) = wake_fork(&gateway, &parent, "claude-code").await;
    assert!(!waiting.contains(&agent) && sent[0].to_string().contains("Audits."), "only a new process reads this");
}

async fn wakes_and_is_adopted(engine: Engine) {
    let mut gateway = Gateway::with(&(engine.toml() + PROFILES)).await;
    made(&gateway, 1).await;
    let mut chat = gateway.conversation("claude-code");
    gateway.model.push([Reply::bash("echo kept | tee f ~/g"), Reply::says("Made.")]);
    let session = chat.say("one").await.session();
    let mut edited = chat.clone();
    gateway.act(&session, "stop").await;

    let waiting = warm_agents(&gateway, 2).await;
    assert_eq!(chat.say("two").await.session(), session);
    assert_eq!(processes::agents(gateway.data_dir(), &session), waiting);
    assert_eq!(gateway.model.last_call().transcript(), ["user: one", "assistant: Made.", "user: two"]);

    let waiting = warm_agents(&gateway, 3).await;
    let fork = edited.say("other").await.session();
    assert!(fork != session && waiting.contains(&processes::agents(gateway.data_dir(), &fork)[0]));
    assert_eq!(gateway.model.last_call().transcript(), ["user: one", "assistant: Made.", "user: other"]);
    assert_eq!(gateway.exec(&fork, "cat f ~/g; rm f").await["stdout"], "kept\nkept\n");

    gateway.kill();
    gateway.reconfigure(&(engine.toml() + crate::support::NOTHING_WARM));
    gateway.restart().await;
    chat.say("three").await;
    assert!(waiting.contains(&processes::agents(gateway.data_dir(), &session)[0]), "it was adopted");
    gateway.act(&session, "stop").await;
    assert_eq!(processes::inside(gateway.data_dir(), &session), [0; 0]);
    assert!(!gateway.data_dir().join("sandboxes").join(&session).exists());

    chat.say("four").await;
    assert_eq!(gateway.model.last_call().user_texts(), ["one", "two", "three", "four"]);
    assert_eq!(gateway.model.last_call().all_tool_results()[0].text.trim(), "kept");
    assert_eq!(gateway.exec(&session, "cat f ~/g").await["stdout"], "kept\nkept\n");
}

#[tokio::test]
async fn a_session_and_its_fork_go_on_in_warm_sandboxes_that_outlive_the_gateway() {
    wakes_and_is_adopted(Engine::Bubblewrap).await;
}

#[tokio::test]
async fn so_they_do_in_containers() {
    wakes_and_is_adopted(Engine::Podman).await;
}

#[tokio::test]
async fn files_that_a_crash_has_left_half_moved_are_put_back() {
    let gateway = Gateway::with(crate::support::NOTHING_WARM).await;
    let (mut chat, session) = super::shell(&gateway, "echo 1 > a; echo 2 > b").await;
    gateway.act(&session, "stop").await;
    let directory = gateway.data_dir().join("sessions").join(&session);
    std::fs::create_dir(directory.join("workspace.next")).unwrap();
    std::fs::rename(directory.join("workspace/a"), directory.join("workspace.next/a")).unwrap();
    assert_eq!(super::printed(&chat.say("cat a b | xargs").await), "1 2");
}
