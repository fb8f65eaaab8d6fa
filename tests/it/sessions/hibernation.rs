//! `idle`, `max_running` and `retain`.

use serde_json::json;

use super::{HOLD, printed, processes, release, shell};
use crate::support::{Gateway, Reply, eventually};

#[tokio::test]
async fn an_idle_session_gives_up_its_sandbox_and_resumes_with_its_context_and_files() {
    let gateway = Gateway::with("[sessions]\nidle = '50ms'").await;
    gateway.model.push([
        Reply::bash("echo kept > f"),
        Reply::says("Made."),
        Reply::bash("cat f"),
        Reply::says("Read."),
    ]);
    let mut chat = gateway.conversation("claude-code");
    let session = chat.say("write").await.session();
    assert_eq!(gateway.wait_for_state(&session, "stopped").await["health"], "healthy");
    assert_eq!(processes::inside(gateway.data_dir(), &session), [0; 0]);
    assert_eq!(chat.say("read").await.session(), session);
    let call = gateway.model.last_call();
    assert_eq!(call.transcript(), ["user: write", "assistant: Made.", "user: read"]);
    assert_eq!(call.tool_results()[0].text.trim(), "kept");
}

#[tokio::test]
async fn beyond_max_running_the_longest_idle_hibernates_and_with_none_idle_the_answer_is_429() {
    let gateway = Gateway::with("[sessions]\nmax_running = 2\nqueue_timeout = '1s'").await;
    let (mut a, first) = shell(&gateway, "echo a > f").await;
    let (mut b, second) = shell(&gateway, "echo b > f").await;
    // A session is idle only from the end of its checkpoint, and a diff waits for that.
    gateway.get(&format!("/sessions/{second}/diff")).await.ok();
    a.say("true").await;
    let (mut c, third) = shell(&gateway, "echo c > f").await;
    assert_eq!(gateway.session(&first).await["state"], "idle");
    gateway.wait_for_state(&second, "stopped").await;

    let _held = (a.ask(HOLD).stream().await, c.ask(HOLD).stream().await);
    let refused = b.ask("cat f").await;
    refused.fails(429, "too_many_sessions");
    assert!(refused.header("retry-after").is_some());
    gateway.conversation("shell").ask("true").await.fails(429, "too_many_sessions");
    assert_eq!(gateway.sessions().await.len(), 3);
    release(&gateway, &third).await;
    assert_eq!(printed(&b.send().await), "b");
}

#[tokio::test]
async fn retain_deletes_unused_sessions_but_not_named_ones() {
    let gateway = Gateway::with("[sessions]\nretain = '1s'").await;
    gateway.post("/sessions", json!({"profile": "shell", "name": "keep"})).await.ok();
    let mut busy = gateway.conversation("shell").ask(HOLD).stream().await;
    let (_, unused) = shell(&gateway, "touch f").await;
    eventually("it to go", async || (gateway.get(&format!("/sessions/{unused}")).await.status == 404).then_some(()))
        .await;
    assert!(!gateway.data_dir().join("sessions").join(unused).exists());
    assert_eq!(gateway.sessions().await.len(), 2);
    release(&gateway, &busy.session()).await;
    assert_eq!(busy.finish().await.finish_reason(), "stop");
}
