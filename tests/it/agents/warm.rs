//! The first turn of an agent that has had a warm-up turn and opened its conversation in advance.

use serde_json::json;

use super::subject::{self, Subject};
use crate::support::NOTHING_WARM;

async fn sends_what_a_cold_one_does(it: Subject) {
    let more = format!("warm = 1\nmax_warm = 1\n[profiles.cold]\n{}\n{NOTHING_WARM}", it.profile);
    let (gateway, _front) = it.gateway(&more).await;
    let warm = crate::sessions::pool::made(&gateway, 1).await;
    assert_eq!(gateway.model.all_calls().len(), 0);
    let mut sent = Vec::new();
    for profile in ["it", "cold"] {
        let session = gateway.conversation(profile).system("Rhyme.").say("hi").await.session();
        assert_eq!(warm.contains(&session), profile == "it");
        let body = gateway.model.last_call().body;
        sent.push(json!([body["model"], body["system"], body["messages"], body["tools"]]).to_string());
    }
    assert_eq!(sent[0], sent[1]);

    crate::sessions::pool::made(&gateway, 2).await;
    gateway.post("/sessions", json!({"profile": "it", "name": "s"})).await.ok();
    let add_skill = "mkdir -p ~/.agents/skills/ship; cd ~/.agents/skills/ship; \
                     printf -- '---\\nname: ship\\ndescription: Ships the parser.\\n---\\nx' > SKILL.md";
    gateway.exec("s", add_skill).await;
    gateway.conversation("it").header("x-session-id", "s").say("hi").await;
    assert!(gateway.model.last_call().mentions("Ships the parser."));
}

#[tokio::test]
async fn codex_sends_what_a_cold_one_does() {
    sends_what_a_cold_one_does(subject::CODEX).await;
}

#[tokio::test]
async fn gemini_sends_what_a_cold_one_does() {
    sends_what_a_cold_one_does(subject::GEMINI).await;
}

#[tokio::test]
async fn opencode_sends_what_a_cold_one_does() {
    sends_what_a_cold_one_does(subject::OPENCODE).await;
}
