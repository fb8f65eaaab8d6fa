//! API keys and their limits.

use serde_json::{Value, json};

use super::{names, printed, printed_json, refused, spawn, string, turn};
use crate::support::{Client, Gateway, Reply, eventually};

async fn key_with(gateway: &Gateway, mut limits: Value) -> Client {
    limits["name"] = "limited".into();
    gateway.with_key(&string(&gateway.post("/keys", limits).await.ok()["key"]))
}

#[tokio::test]
async fn a_key_is_shown_once_stored_hashed_and_revoked_for_good() {
    let mut gateway = Gateway::start().await;
    let secret = printed(&gateway, &["keys", "create", "ci", "--profiles", "shell,scout"]).await.trim().to_owned();
    assert!(refused(&gateway, &["keys", "create", "ci"], 1).await.contains("already a key"));
    gateway.post("/keys", json!({"name": "x", "tokens": 1})).await.fails(400, "invalid_request");
    assert!(printed(&gateway, &["keys"]).await.contains("profiles shell,scout"));
    assert!(!printed_json(&gateway, &["keys", "list"]).await.to_string().contains(&secret));
    for entry in std::fs::read_dir(gateway.data_dir()).unwrap() {
        let stored = std::fs::read(entry.unwrap().path()).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&stored).contains(&secret));
    }

    let ci = gateway.with_key(&secret);
    assert_eq!(names(&ci.get("/profiles").await), ["scout", "shell"]);
    ci.post("/sessions", json!({"profile": "coder"})).await.fails(403, "permission_denied");
    turn(&ci, "sonnet", "x", "hi").await.fails(403, "permission_denied");
    spawn(&ci, "shell", "a").await;
    ci.post("/v1/vaults", json!({"name": "walrus-vault"})).await.ok();
    let mut events = ci.get("/sessions/a/events").stream().await;

    assert_eq!(printed(&gateway, &["keys", "revoke", "ci"]).await, "Revoked ci.\n");
    let read = |file| String::from_utf8_lossy(&std::fs::read(gateway.data_dir().join(file)).unwrap()).into_owned();
    let stored = gateway.database().map_or_else(|| read("moorage.db") + &read("moorage.db-wal"), |it| it.dump());
    assert!(!stored.contains("walrus-vault"));
    refused(&gateway, &["keys", "revoke", "nobody"], 4).await;
    assert_eq!(gateway.session("a").await["stopped_by"], "admin");
    gateway.act("a", "stop").await;
    gateway.delete("/sessions/a").await.ok();
    assert!(events.next().await.is_none());
    gateway.restart().await;
    assert!(gateway.with_key(&secret).get("/sessions").await.fails(401, "invalid_api_key").contains("revoked"));
}

#[tokio::test]
async fn requests_beyond_a_keys_rate_are_refused_with_the_time_to_wait() {
    let gateway = Gateway::start().await;
    let limited = key_with(&gateway, json!({"requests_per_minute": 2})).await;
    limited.get("/sessions").await.ok();
    limited.get("/v1/models").await.ok();
    let third = limited.get("/sessions").await;
    third.fails(429, "rate_limit_exceeded");
    assert!((1..=61).contains(&third.header("retry-after").unwrap().parse::<u64>().unwrap()));
    gateway.get("/sessions").await.ok();
}

#[tokio::test]
async fn a_key_has_only_so_many_live_sessions() {
    let gateway = Gateway::with("sessions.queue_timeout = '1s'").await;
    let limited = key_with(&gateway, json!({"max_sessions": 1})).await;
    spawn(&gateway, "shell", "admins").await;
    spawn(&limited, "shell", "first").await;
    let mut busy = turn(&limited, "shell", "second", "echo started; sleep 600").stream().await;
    busy.until_text("started").await;
    assert_eq!(names(&gateway.get("/sessions?live=true").await), ["admins", "second"]);
    limited.post("/sessions", json!({"profile": "shell"})).await.fails(429, "too_many_sessions");
}

#[tokio::test]
async fn a_key_that_has_used_its_tokens_calls_no_model_even_within_a_turn_or_after_a_restart() {
    let mut gateway = Gateway::start().await;
    let limited = key_with(&gateway, json!({"tokens_per_day": 1000})).await;
    gateway.model.push([Reply::says("One.").usage(400, 100), Reply::bash("true").usage(500, 100)]);
    turn(&limited, "claude-code", "a", "First.").await.ok();
    let second = turn(&limited, "claude-code", "a", "Second.").await;
    assert!(second.fails(429, "key_quota_exceeded").starts_with("This key has used its 1000 tokens"));
    assert_eq!(gateway.model.calls().len(), 2);
    let usage = gateway.get("/keys/limited").await.ok()["usage"].clone();
    let expected = 1100 + 15 * (gateway.model.all_calls().len() - 2);
    assert_eq!(usage["tokens_today"], expected);
    let line = format!(r#"moorage_tokens_total{{key="limited",kind="output"}} {}"#, usage["output_tokens"]);
    assert!(gateway.get("/metrics").await.body().contains(&line));

    gateway.restart().await;
    let third = turn(&gateway.with_key(&limited.key), "claude-code", "a", "Third.").await;
    third.fails(429, "key_quota_exceeded");
    assert!(third.header("retry-after").is_some() && gateway.model.calls().len() == 2);

    printed(&gateway, &["keys", "update", "limited", "--tokens-per-day", "5000"]).await;
    turn(&gateway.with_key(&limited.key), "claude-code", "a", "Fourth.").await.ok();
    assert!(gateway.model.last_call().body.to_string().contains("First."));

    assert_eq!(gateway.get("/keys/self").await["usage"]["model_calls"], 0);
    turn(&gateway, "claude-code", "own", "Mine.").await.ok();
    let is_counted = async || (gateway.get("/keys").await.data()[0]["usage"]["model_calls"] != 0).then_some(());
    eventually("the admin's usage", is_counted).await;
}
