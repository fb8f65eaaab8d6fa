//! What one replica does for all, and what each tells the others.

use serde_json::json;

use super::rig::Replicas;
use crate::support::{NOTHING_WARM, WebhookReceiver};

#[tokio::test]
async fn each_webhook_is_delivered_once_and_another_replica_goes_on_after_the_leader() {
    let mut replicas = Replicas::with(2, &format!("[webhooks]\nnetwork = ['127.0.0.1']{NOTHING_WARM}")).await;
    let mut receiver = WebhookReceiver::start().await;
    let endpoint = json!({"name": "test", "url": receiver.url, "event_types": ["agent.session.idle"]});
    replicas[1].post("/v1/webhook_endpoints", endpoint).await.ok();
    // Events come in order, so a second delivery of one would take the place of the next.
    for index in [1, 0, 1] {
        let session = replicas[index].conversation("shell").say("true").await.session();
        assert_eq!(receiver.next(200).await["data"]["id"], session);
    }
    // One of the two is the leader.
    for (leaving, staying) in [(0, 1), (1, 0)] {
        replicas[leaving].terminate();
        replicas[leaving].exited().await;
        let session = replicas[staying].conversation("shell").say("true").await.session();
        assert_eq!(receiver.next(200).await["data"]["id"], session);
        replicas[leaving].restart().await;
    }
}

#[tokio::test]
async fn a_list_follows_the_sessions_of_other_replicas_and_the_leader_expires_them() {
    let replicas = Replicas::with(2, &format!("sessions.retain_unstored = '1s'{NOTHING_WARM}")).await;
    let key = replicas[1].new_key("ci").await;
    let mut changes = replicas[0].with_key(&key.key).get("/session_changes").stream().await;
    changes.until(|frame| frame["type"] == "reset").await;
    replicas[1].post("/sessions", json!({"profile": "shell"})).await.ok();
    let id = key.post("/v1/responses", json!({"model": "shell", "input": "true", "store": false})).await.ok().session();
    assert_eq!(changes.until(|frame| frame["type"] == "session").await["session"]["id"], id);
    assert_eq!(changes.until(|frame| frame["type"] == "deleted").await["id"], id);
}
