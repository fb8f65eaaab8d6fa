//! A conversation that goes on with another agent.

use serde_json::json;

use crate::gateway::{Chat, Gateway, MODEL, Reply};

const CONFIG: &str = "[providers.openai]\napi_key = 'unused'\n[agents.codex]\npath = '/bin/sh'\n\
                      [profiles.careful]\nagent = 'codex'\napprovals = 'ask'";

async fn say(gateway: &Gateway, model: &str, chat: &mut Chat, text: &str) -> Reply {
    chat.0.push(json!({"role": "user", "content": text}));
    let reply = gateway.post("/v1/chat/completions", json!({"model": model, "messages": chat.0})).await.ok();
    chat.0.push(reply.json["choices"][0]["message"].clone());
    reply
}

async fn profile(gateway: &Gateway, session: &str) -> String {
    gateway.get(&format!("/sessions/{session}")).await.json["profile"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn a_history_keeps_its_session_and_an_edit_gets_the_agent_that_it_asks_for() {
    let gateway = Gateway::start(CONFIG).await;
    let mut chat = Chat::default();
    let session = say(&gateway, MODEL, &mut chat, "one").await.session();
    let early = chat.clone();
    assert_eq!(say(&gateway, "codex", &mut chat, "two").await.session(), session);
    assert_eq!(
        (profile(&gateway, &session).await, gateway.agents.last_seen().files),
        ("codex".into(), vec!["one".into()])
    );

    let fork = say(&gateway, MODEL, &mut early.clone(), "other").await.session();
    assert_eq!((profile(&gateway, &fork).await, gateway.agents.files(&fork).len()), (MODEL.into(), 2));
    let shell = say(&gateway, "shell", &mut chat.clone(), "ls").await.session();
    assert_eq!(gateway.agents.files(&shell), ["ls"]);
    assert_eq!(say(&gateway, MODEL, &mut chat, "three").await.session(), session);

    // A chat app that compares two agents sends both the same history at once.
    let (mut left, mut right, turns) = (chat.clone(), chat, gateway.agents.turns());
    let other = async {
        gateway.agents.reached(turns + 1).await;
        let reply = say(&gateway, "codex", &mut right, "beside").await;
        gateway.agents.release();
        reply
    };
    let (left, right) = tokio::join!(say(&gateway, MODEL, &mut left, "hold"), other);
    assert_eq!(left.session(), session);
    assert_eq!(gateway.agents.files(&right.session()), ["beside", "one", "three", "two"]);
}

#[tokio::test]
async fn the_same_words_with_two_agents_are_a_tie() {
    let gateway = Gateway::start(CONFIG).await;
    let (mut mine, mut strangers) = (Chat::default(), Chat::default());
    say(&gateway, MODEL, &mut mine, "hi").await;
    let stranger = say(&gateway, "codex", &mut strangers, "hi").await.session();
    gateway.post(&format!("/sessions/{stranger}/exec"), json!({"command": ["private"]})).await.ok();
    assert_ne!(say(&gateway, "codex", &mut mine, "look").await.session(), stranger);
    assert_eq!(gateway.agents.last_seen().files, [] as [String; 0]);
}

#[tokio::test]
async fn a_model_alone_never_loosens_a_session_and_nothing_makes_it_a_shell() {
    let gateway = Gateway::start(CONFIG).await;
    let respond = |model: &str, after: &Reply| {
        gateway.post("/v1/responses", json!({"model": model, "input": "more", "previous_response_id": after.id()}))
    };
    let first = gateway.post("/v1/responses", json!({"model": MODEL, "input": "one"})).await.ok();
    let session = first.session();
    let change =
        |name: &str| gateway.send("POST", &format!("/sessions/{session}/profile"), &[], &json!({"profile": name}));
    respond("shell", &first).await.assert_fails(400, "invalid_request");
    change("shell").await.assert_fails(400, "invalid_request");
    let second = respond("careful", &first).await.ok();
    assert_eq!((second.session(), profile(&gateway, &session).await), (session.clone(), "careful".into()));
    let refused = respond(MODEL, &second).await;
    refused.assert_fails(400, "invalid_request");
    assert!(refused.text.contains("`approvals`"), "{refused:?}");

    assert_eq!(change("reviewer").await.ok().json["state"], "stopped");
    let held = gateway.say_to(&session, "hold", true).await;
    assert_eq!(profile(&gateway, &session).await, "reviewer");
    change("codex").await.assert_fails(409, "session_busy");
    drop(held);
}

#[tokio::test]
async fn a_session_never_gets_a_profile_that_its_key_may_not_use() {
    let gateway = Gateway::start(CONFIG).await;
    let key = gateway.post("/keys", json!({"name": "limited", "profiles": [MODEL]})).await.ok();
    let owner = gateway.state.keys.holder(&moorage::id::KeyId::parse(key.id()).unwrap()).await.unwrap();
    let new = moorage::session::NewSession { profile: Some(MODEL.into()), ..Default::default() };
    let session = gateway.state.sessions.create(&owner, new).await.unwrap();
    let by_route = gateway.post(&format!("/sessions/{session}/profile"), json!({"profile": "codex"})).await;
    by_route.assert_fails(403, "permission_denied");
    let body = json!({"model": "codex", "input": "hi"});
    let by_model = gateway.send("POST", "/v1/responses", &[("x-session-id", session.as_str())], &body).await;
    by_model.assert_fails(403, "permission_denied");
}

#[tokio::test]
async fn a_named_session_and_a_conversation_change_their_agent_too() {
    let gateway = Gateway::start(CONFIG).await;
    let conversation = gateway.post("/v1/conversations", json!({})).await.ok();
    for (headers, conversation) in [(&[("x-session-id", "s")][..], None), (&[][..], Some(conversation.id()))] {
        let ask = |model: &str, input: &str| {
            let body = json!({"model": model, "input": input, "conversation": conversation});
            gateway.send("POST", "/v1/responses", headers, &body)
        };
        let session = ask("claude-code/haiku", "one").await.ok().session();
        assert_eq!(ask("codex", "two").await.ok().session(), session);
        let seen = gateway.agents.last_seen();
        assert_eq!((seen.files, seen.context.len(), seen.settings.model), (vec!["one".into()], 3, None));
        assert_eq!(profile(&gateway, &session).await, "codex");
    }
}
