//! A runner of another version than its gateway, as in a rolling upgrade.

use serde_json::{Value, json};

use crate::gateway::{Gateway, Reply};

/// A turn whose runner says "Hello", then something that no gateway knows yet, and ends in this way.
async fn newer_turn(gateway: &Gateway, stop_reason: &str, error: Value) -> Reply {
    let events = json!([
        {"type": "text", "text": "Hello"},
        {"type": "from_the_future", "more": [1]},
        {"type": "result", "stop_reason": stop_reason, "error": error, "acted": false, "usage": {}, "duration_ms": 1},
    ]);
    Reply::read(gateway.say_to("s", &format!("newer:{events}"), false).await).await
}

#[tokio::test]
async fn what_a_newer_runner_reports_costs_it_no_sandbox() {
    let gateway = Gateway::start("").await;
    let reply = newer_turn(&gateway, "end_turn", Value::Null).await.ok();
    assert_eq!(reply.json["choices"][0]["message"]["content"], "Hello");

    let reply = newer_turn(&gateway, "failed", json!({"code": "from_the_future", "message": "The cause."})).await;
    reply.assert_fails(500, "unknown");
    assert!(reply.text.contains("The cause."), "{reply:?}");
    newer_turn(&gateway, "from_the_future", Value::Null).await.assert_fails(500, "unknown");

    let session = gateway.get("/sessions/s").await.json;
    assert!(session["state"] != "stopped" && session["exit"].is_null(), "{session}");
    assert!(!gateway.get("/sessions/s/events?follow=false").await.ok().text.contains("event: unknown"));
}

#[tokio::test]
async fn an_older_runner_that_cannot_read_its_agent_keeps_its_sandbox() {
    let gateway = Gateway::start("[profiles.claude-code]\nwarm = 0").await;
    gateway.agents.refusals.add_permits(1);
    Reply::read(gateway.say_to("s", "hi", false).await).await.ok();
    assert_eq!(gateway.agents.refusals.available_permits(), 0);
}
