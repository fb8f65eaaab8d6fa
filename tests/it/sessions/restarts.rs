//! The gateway, the agent and the sandbox dying.

use serde_json::json;

use super::{HOLD, printed, processes, release, shell};
use crate::support::{Gate, Gateway, Reply, eventually};

#[tokio::test]
async fn after_kill_9_in_a_tool_the_turn_finishes_and_the_retry_gets_the_whole_reply() {
    let mut gateway = Gateway::start().await;
    let tool = json!({"command": format!("echo ran >> log; {HOLD}")});
    gateway.model.push([Reply::new().text("Before.").tool("Bash", tool), Reply::says("After.")]);
    let mut chat = gateway.conversation("claude-code");
    let mut stream = chat.ask("work").stream().await;
    stream.until_text("Before.").await;
    let session = stream.session();
    gateway.exec(&session, "until [ -p gate ]; do sleep 0.02; done").await;
    gateway.kill();
    gateway.restart().await;
    release(&gateway, &session).await;
    gateway.wait_for_event(&session, |frame| frame.event == "result").await;

    let reply = chat.request().retried().streamed().await.ok();
    assert_eq!((reply.text(), reply.session()), ("Before.\n\nAfter.".into(), session.clone()));
    assert_eq!(gateway.exec(&session, "cat log").await["stdout"], "ran\n");
    chat.keep(&reply);
    assert_eq!(chat.say("next").await.session(), session);
}

#[tokio::test]
async fn after_kill_9_in_a_model_call_the_retry_sees_only_the_second_try() {
    let mut gateway = Gateway::start().await;
    let never = Gate::new();
    gateway.model.push([Reply::new().text("First try").wait(&never), Reply::says("Second try.")]);
    let mut chat = gateway.conversation("claude-code");
    let mut stream = chat.ask("talk").stream().await;
    stream.until_text("First try").await;
    gateway.kill();
    gateway.restart().await;
    gateway.wait_for_event(&stream.session(), |frame| frame.event == "result").await;
    assert_eq!(chat.request().retried().streamed().await.ok().text(), "Second try.");
    assert_eq!(gateway.turns(&stream.session()).await.len(), 1);
}

#[tokio::test]
async fn at_the_start_rows_without_a_sandbox_stop_and_sandboxes_without_a_row_go() {
    let mut gateway = Gateway::start().await;
    let (mut chat, lost) = shell(&gateway, "echo kept > f").await;
    let (_, orphan) = shell(&gateway, "true").await;
    let (mut spared, _) = shell(&gateway, "V=alive").await;
    let _cut = chat.clone().ask(HOLD).stream().await;
    gateway.kill();
    processes::kill_sandbox(gateway.data_dir(), &lost);
    gateway.sql(&format!("DELETE FROM sessions WHERE id = '{orphan}'")).await;
    gateway.restart().await;

    assert_eq!(gateway.wait_for_state(&lost, "stopped").await["health"], "exited");
    let retry = chat.clone().ask(HOLD).retried().streamed().await;
    retry.fails(502, "sandbox_lost");
    assert_eq!(retry.header("x-should-retry"), Some("false"), "its outcome is unknown");
    assert_eq!(printed(&chat.say("cat f").await), "kept");
    assert_eq!(printed(&spared.say("echo $V").await), "alive");
    eventually("the orphan to go", async || processes::inside(gateway.data_dir(), &orphan).is_empty().then_some(()))
        .await;
}

#[tokio::test]
async fn sigterm_lets_a_running_turn_finish_and_leaves_no_process() {
    let mut gateway = Gateway::start().await;
    shell(&gateway, "true").await;
    let gate = Gate::new();
    gateway.model.push([Reply::new().text("Nearly").wait(&gate).text(" done.")]);
    let mut stream = gateway.conversation("claude-code").ask("talk").stream().await;
    stream.until_text("Nearly").await;
    gateway.terminate();
    gateway.wait_for_log("stopping").await;
    gate.open();
    assert_eq!(stream.finish().await.text(), "Nearly done.");
    assert!(gateway.exited().await.success());
    assert_eq!(processes::inside(gateway.data_dir(), ""), [0; 0]);
}

#[tokio::test]
async fn a_turn_that_outlasts_the_shutdown_grace_is_left_to_the_next_gateway() {
    let mut gateway = Gateway::with("[sessions]\nshutdown_grace = '100ms'").await;
    let mut chat = gateway.conversation("shell");
    let mut stream = chat.ask(format!("{HOLD}; echo done")).stream().await;
    gateway.terminate();
    assert_eq!(stream.finish().await.code(), Some("shutting_down"));
    assert!(gateway.exited().await.success());
    gateway.restart().await;
    let mut retry = chat.request().retried().stream().await;
    release(&gateway, &stream.session()).await;
    assert_eq!(retry.finish().await.text(), "waiting\ndone\n");
}

#[tokio::test]
async fn when_the_agent_or_the_sandbox_dies_the_turn_names_the_cause_and_the_next_resumes() {
    let gateway = Gateway::start().await;
    let mut chat = gateway.conversation("claude-code");
    let session = chat.say("one").await.session();
    type Kill = fn(&std::path::Path, &str) -> usize;
    for (kill, code) in [(processes::kill_agent as Kill, "agent_failed"), (processes::kill_sandbox, "sandbox_lost")] {
        let never = Gate::new();
        gateway.model.push([Reply::new().wait(&never)]);
        let killer = async {
            never.reached().await;
            assert!(kill(gateway.data_dir(), &session) > 0);
        };
        let (failed, ()) = tokio::join!(chat.clone().ask("doomed").send(), killer);
        assert!(failed.fails(502, code).contains("signal 9"), "{}", failed.body());
        let seen = gateway.session(&session).await;
        assert_eq!((&seen["health"], &seen["exit"]["signal"]), (&json!("exited"), &json!(9)));
        assert_eq!(chat.say("again").await.session(), session);
        let call = gateway.model.last_call();
        assert!(call.mentions("You said: one") && !call.mentions("doomed"));
    }
}
