//! A key is the same on every replica.

use reqwest::Method;
use serde_json::{Value, json};

use super::rig::Replicas;

#[tokio::test]
async fn a_key_is_made_changed_rotated_and_revoked_on_all_replicas_at_once() {
    let replicas = Replicas::start(2).await;
    let (a, b) = (&replicas[0], &replicas[1]);
    let first = b.with_key(&a.new_key("ci").await.key);
    assert_eq!(first.get("/keys/self").await.ok()["name"], "ci");
    first.conversation("shell").ask("true").session("work").await.ok();

    let change = a.request(Method::PATCH, "/keys/ci").header("content-type", "application/json");
    change.bytes(json!({"profiles": ["claude-code"]}).to_string()).await.ok();
    first.conversation("shell").ask("true").await.fails(403, "permission_denied");
    assert_eq!(a.sessions().await[0]["state"], "stopped");

    let mut stream = first.get("/session_changes").stream().await;
    let second = b.with_key(a.post("/keys/ci/rotate", json!({})).await.ok()["key"].as_str().unwrap());
    // Nothing but the other replica's notice ends it.
    while stream.next().await.is_some() {}
    first.get("/sessions").await.fails(401, "invalid_api_key");

    let mut stream = second.get("/session_changes").stream().await;
    assert_eq!(stream.head.status, 200);
    a.delete("/keys/ci").await.ok();
    while stream.next().await.is_some() {}
    assert!(second.get("/sessions").await.fails(401, "invalid_api_key").contains("revoked"));
}

#[tokio::test]
async fn a_ticket_works_once_on_any_replica_and_only_for_its_purpose_and_secret() {
    let replicas = Replicas::start(2).await;
    let guest = replicas[0].new_key("guest").await;
    let issue = async |route: &str| guest.post(route, json!({})).await.ok()["ticket"].clone();
    let redeem = |on: usize, ticket: &Value| {
        replicas[on].post("/sign-in", json!({"ticket": ticket})).without_header("authorization").send()
    };
    let ticket = issue("/sign-in/ticket").await;
    let answers = futures::future::join_all([1, 0, 1, 0].map(|on| redeem(on, &ticket))).await;
    assert_eq!(answers.iter().filter(|answer| answer.is_ok()).count(), 1);
    assert_eq!(redeem(1, &issue("/sign-in/ticket").await).await.ok()["key"], guest.key);

    guest.post("/sessions", json!({"profile": "shell", "name": "a"})).await.ok();
    redeem(1, &issue("/sessions/a/terminal/ticket").await).await.fails(401, "invalid_api_key");

    let ticket = issue("/sign-in/ticket").await;
    replicas[0].post("/keys/guest/rotate", json!({})).await.ok();
    redeem(1, &ticket).await.fails(401, "invalid_api_key");
}
