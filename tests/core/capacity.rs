//! How many sessions are live, and who waits for a slot.

use moorage::memory::Memory;
use serde_json::json;

use crate::fake_agent::FakeAgents;
use crate::gateway::{Chat, Gateway, MODEL, Reply, eventually};

#[tokio::test]
async fn a_burst_waits_with_heartbeats_and_does_not_hold_up_another_key() {
    let gateway = Gateway::start("[sessions]\nmax_running = 1\nheartbeat = '10ms'").await;
    let other = gateway.post("/keys", json!({"name": "other"})).await.ok().json["key"].take();
    let mut replies = vec![gateway.say_to("holder", "hold", true).await];
    for name in ["a", "b", "c"] {
        // The headers come with the first heartbeat.
        replies.push(gateway.say_to(name, name, true).await);
    }
    let body = json!({"model": MODEL, "stream": true, "messages": [{"role": "user", "content": "other"}]});
    let key = format!("Bearer {}", other.as_str().unwrap());
    replies.push(gateway.open("POST", "/v1/chat/completions", &[("authorization", &key)], &body).await);
    assert!(gateway.get("/metrics").await.text.contains("moorage_queued_sessions 4\n"));

    gateway.agents.release();
    for reply in replies {
        let reply = Reply::read(reply).await.ok();
        assert!(reply.text.contains(r#""finish_reason":"stop""#), "{}", reply.text);
    }
    assert_eq!(gateway.agents.prompts(), ["hold", "a", "other", "b", "c"]);
}

#[tokio::test]
async fn max_running_follows_the_memory_and_a_shortage_stops_the_longest_idle_session() {
    let agents = FakeAgents::new();
    *agents.memory.lock() = Some(Memory { total: 3 << 30, available: 2 << 30 });
    let gateway = Gateway::with_agents("", agents).await;
    assert!(gateway.get("/metrics").await.text.contains("moorage_max_running 6\n"));
    let _busy = gateway.say_to("busy", "hold", true).await;
    let older = gateway.say(&mut Chat::default(), "hi").await.ok().session();
    let newer = gateway.say(&mut Chat::default(), "hi").await.ok().session();

    *gateway.agents.memory.lock() = Some(Memory { total: 3 << 30, available: 0 });
    let state = async |id: &str| gateway.get(&format!("/sessions/{id}")).await.json["state"].take();
    eventually(async || state(&older).await == "stopped").await;
    assert_eq!([state(&newer).await, state("busy").await], ["idle", "busy"]);
}
