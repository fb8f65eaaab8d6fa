//! Webhooks, as an endpoint on loopback gets them.

use std::sync::atomic::Ordering;

use serde_json::json;

use super::clients::{scenario, start, succeeds};
use super::{one, respond, with};
use crate::support::{Client, Gateway, Reply, Response, WebhookReceiver};

const LOOPBACK: &str = "[webhooks]\nnetwork = ['127.0.0.1']";
const ROUTE: &str = "/v1/webhook_endpoints";

async fn register(client: &Client, url: &str, types: &[&str]) -> Response {
    client.post(ROUTE, json!({"name": "test", "url": url, "event_types": types})).await
}

fn route_of(endpoint: &Response) -> String {
    format!("{ROUTE}/{}", endpoint["id"].as_str().unwrap())
}

#[tokio::test]
async fn the_official_sdks_register_endpoints_and_verify_their_events() {
    let gateway = Gateway::with(LOOPBACK).await;
    gateway.model.script(scenario);
    succeeds(start(&gateway, "python sdk_webhooks.py")).await;
    succeeds(start(&gateway, "node sdk_webhooks.cjs")).await;
}

#[tokio::test]
async fn a_key_hears_of_its_own_chats_approvals_ends_and_failures() {
    let gateway = Gateway::with(&format!("{LOOPBACK}\n[profiles.careful]\napprovals = 'ask'")).await;
    let (owner, mut receiver) = (gateway.new_key("owner").await, WebhookReceiver::start().await);
    let types = ["agent.session.action_required", "agent.session.idle", "agent.session.failed", "response.completed"];
    let endpoint = register(&owner, &receiver.url, &types).await.ok();
    gateway.get(&route_of(&endpoint)).await.fails(404, "not_found");
    gateway.chat(one("shell", "true")).await.ok();
    // Only a background response has events of its own.
    let plain = respond(&owner, json!({"input": "true"})).await;
    assert_eq!(receiver.next(200).await["data"]["id"], plain.session());

    gateway.model.push([
        Reply::bash("touch a"),
        Reply::says("Done."),
        Reply::error(401, "authentication_error", "No."),
    ]);
    let reply = tokio::spawn(owner.chat(one("careful", "Go.")).session("a").send());
    let waiting = receiver.next(200).await;
    let (session, action) = (waiting["data"]["id"].as_str().unwrap(), &waiting["data"]["required_action"]);
    assert!(waiting["type"] == types[0] && action["type"] == "mcp_approval_request", "{waiting}");
    let approval = format!("/sessions/{session}/approvals/{}", action["approval_id"].as_str().unwrap());
    owner.post(&approval, json!({"allow": true})).await.ok();
    let idle = receiver.next(200).await;
    let turn = owner.turns(session).await.remove(0);
    assert!(idle["type"] == types[1] && idle["data"]["turn_id"] == turn["id"] && turn["output"] == "Done.", "{idle}");
    reply.await.unwrap().ok();

    owner.chat(one("careful", "Again.")).session("a").await.fails(502, "provider_auth");
    let failed = receiver.next(200).await;
    assert!(failed["type"] == types[2] && failed["data"]["error_code"] == "provider_auth", "{failed}");
}

#[tokio::test]
async fn an_event_is_sent_again_across_a_crash_and_only_where_the_config_allows() {
    let mut gateway = Gateway::with(LOOPBACK).await;
    let mut receiver = WebhookReceiver::start().await;
    let endpoint = register(&gateway, &receiver.url, &["agent.session.idle"]).await.ok();
    receiver.status.store(307, Ordering::Relaxed);
    gateway.chat(one("shell", "true")).session("none").await.ok();
    let event = receiver.next(307).await;
    gateway.kill();
    receiver.status.store(200, Ordering::Relaxed);

    gateway.reconfigure("");
    gateway.restart().await;
    gateway.wait_for_log("its address is not public").await;
    let test =
        gateway.post(&format!("{}/test", route_of(&endpoint)), json!({"event_type": "agent.session.idle"})).await;
    assert!(test.fails(400, "invalid_request").contains("not public"));
    for url in [receiver.url.clone(), receiver.url.replace("http://127.0.0.1", "https://localhost")] {
        assert!(
            register(&gateway, &url, &["response.failed"]).await.fails(400, "invalid_request").contains("[webhooks]")
        );
    }

    gateway.reconfigure(LOOPBACK);
    gateway.restart().await;
    assert_eq!(receiver.next(200).await, event);
    let valid = json!({"name": "test", "url": receiver.url, "event_types": ["response.failed"]});
    for (fields, cause) in [
        (json!({"url": "file:///hook"}), "https://"),
        (json!({"url": receiver.url.replace("127.0.0.1", "localhost")}), "does not allow its host"),
        (json!({"url": null}), "needs `url`"),
        (json!({"name": " "}), "`name`"),
        (json!({"event_types": []}), "at least one"),
        (json!({"event_types": ["batch.completed"]}), "agent.session.idle"),
    ] {
        let refusal = gateway.post(ROUTE, with(valid.clone(), fields)).await;
        assert!(refusal.fails(400, "invalid_request").contains(cause), "{}", refusal.body());
    }
    for _ in 1..16 {
        gateway.post(ROUTE, valid.clone()).await.ok();
    }
    assert!(gateway.post(ROUTE, valid).await.fails(400, "invalid_request").contains("16 webhook endpoints"));
}
