//! Limits and budgets count what is used on all replicas together.

use reqwest::Method;
use serde_json::{Value, json};

use super::rig::Replicas;
use crate::support::{Client, Frames, NOTHING_WARM, Reply, eventually};

/// Only reads of the cache cost anything, a cent for each token.
const CENT_A_READ: &str = "[providers.anthropic.prices]\n'*' = { input = 0, output = 0, cache_read = 10_000 }";
/// The gateway answers this with one model call, and no sandbox.
const TITLE: &str = "### Task:\nGenerate a title.";

/// A new key's client for each of two replicas.
async fn key_with(replicas: &Replicas, key: Value) -> [Client; 2] {
    let key = replicas[0].post("/keys", key).await.ok();
    [0, 1].map(|index| replicas[index].with_key(key["key"].as_str().unwrap()))
}

async fn live(client: &Client) -> Vec<Value> {
    client.get("/sessions?live=true").await.data().iter().map(|session| session["name"].clone()).collect()
}

async fn keep_busy(client: &Client, name: &str) -> Frames {
    let mut stream = client.conversation("shell").ask("echo started; sleep 600").session(name).stream().await;
    stream.until_text("started").await;
    stream
}

#[tokio::test]
async fn requests_that_come_together_are_counted_exactly() {
    let replicas = Replicas::start(2).await;
    let clients = key_with(&replicas, json!({"name": "ci", "requests_per_minute": 7})).await;
    let answers = futures::future::join_all((0..24).map(|index| clients[index % 2].get("/profiles").send())).await;
    let (served, refused): (Vec<_>, Vec<_>) = answers.into_iter().partition(|answer| answer.is_ok());
    assert_eq!(served.len(), 7);
    for answer in refused {
        answer.fails(429, "rate_limit_exceeded");
        assert!((1..=61).contains(&answer.header("retry-after").unwrap().parse::<u64>().unwrap()));
    }
}

#[tokio::test]
async fn max_sessions_counts_all_replicas_and_an_idle_session_makes_room_on_another() {
    let replicas = Replicas::with(2, &format!("sessions.queue_timeout = '1s'{NOTHING_WARM}")).await;
    let [a, b] = key_with(&replicas, json!({"name": "ci", "max_sessions": 1})).await;
    let spawn = |client: &Client, name: &str| client.post("/sessions", json!({"profile": "shell", "name": name}));
    spawn(&a, "idle").await.ok();
    let _busy = keep_busy(&b, "busy").await;
    eventually("the idle session's stop", async || (live(&a).await == ["busy"]).then_some(())).await;
    assert!(spawn(&a, "refused").await.fails(429, "too_many_sessions").contains("1 live sessions"));

    // A background turn waits for as long as it takes.
    a.post("/sessions/idle/messages", json!({"content": "true"})).await.ok();
    b.act("busy", "interrupt").await;
    assert_eq!(a.wait_for_event("idle", |frame| frame.event == "result").await["stop_reason"], "end_turn");
    assert_eq!(live(&a).await, ["idle"]);
}

#[tokio::test]
async fn a_new_max_sessions_counts_the_sessions_that_are_live_already() {
    let replicas = Replicas::start(2).await;
    let [a, b] = key_with(&replicas, json!({"name": "ci"})).await;
    let _busy = keep_busy(&a, "busy").await;
    b.post("/sessions", json!({"profile": "shell", "name": "idle"})).await.ok();
    let change = replicas[0].request(Method::PATCH, "/keys/ci").header("content-type", "application/json");
    change.bytes(json!({"max_sessions": 1}).to_string()).await.ok();
    eventually("the idle session's stop", async || (live(&a).await == ["busy"]).then_some(())).await;
}

#[tokio::test]
async fn what_a_key_has_used_on_one_replica_counts_on_another() {
    let replicas = Replicas::with(2, &format!("{CENT_A_READ}{NOTHING_WARM}")).await;
    let limits = [
        (json!({"name": "dollars", "budget": {"day": 1}}), 402, "key_budget_exceeded"),
        (json!({"name": "tokens", "tokens_per_day": 1000}), 429, "key_quota_exceeded"),
    ];
    for (key, status, code) in limits {
        let clients = key_with(&replicas, key).await;
        for (client, calls) in [(&clients[0], 1), (&clients[0], 2), (&clients[1], 3)] {
            replicas[0].model.push(Reply::says("A title").usage(300, 10).cache(40, 0));
            client.conversation("claude-code").say(TITLE).await.ok();
            let is_stored = async || (client.get("/usage").await["total"]["model_calls"] == calls).then_some(());
            eventually("the call's row", is_stored).await;
        }
        for client in &clients {
            client.conversation("claude-code").ask(TITLE).await.fails(status, code);
        }
    }
}

#[tokio::test]
async fn a_session_and_its_fork_share_a_budget_across_replicas() {
    let replicas = Replicas::with(2, &format!("{CENT_A_READ}{NOTHING_WARM}")).await;
    let (a, b) = (&replicas[0], &replicas[1]);
    let turn = |client: &Client, name: &str| client.conversation("claude-code").ask("Go.").session(name);
    a.model.push([60, 40, 1].map(|cents| Reply::says("Yes.").cache(cents, 0)));
    a.post("/sessions", json!({"name": "parent", "budget": 1})).await.ok();
    turn(a, "parent").await.ok();
    b.post("/sessions/parent/fork", json!({"name": "fork"})).await.ok();
    turn(b, "fork").await.ok();
    turn(a, "parent").await.fails(402, "session_budget_exceeded");
    b.post("/sessions/fork/budget", json!({"budget": 2})).await.ok();
    turn(a, "parent").await.ok();
}
