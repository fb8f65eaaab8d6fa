//! Forks, and ties between people who share a key.

use serde_json::json;
use sqlx::ConnectOptions;

use crate::gateway::{Chat, Gateway, MODEL, Reply, eventually};

async fn stored_bytes(gateway: &Gateway) -> i64 {
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(gateway.data_dir().join("moorage.db"));
    let sum = "SELECT (SELECT sum(length(messages) + length(coalesce(exchanges, ''))) FROM turn_inputs)
                    + (SELECT sum(length(event)) FROM events)";
    if let Some(database) = &gateway.database {
        return database.run(sum).parse().unwrap();
    }
    sqlx::query_scalar(sum).fetch_one(&mut options.connect().await.unwrap()).await.unwrap()
}

#[tokio::test]
async fn an_edit_stores_only_its_own_turn_and_its_context_outlives_the_parent() {
    let gateway = Gateway::start("").await;
    let mut chat = Chat::default();
    for turn in 0..30 {
        gateway.say(&mut chat, &format!("{turn} {}", "word ".repeat(600))).await.ok();
    }
    let mut edited = chat.clone();
    let parent = gateway.say(&mut chat, "later secret").await.session();
    let before = stored_bytes(&gateway).await;
    let fork = gateway.say(&mut edited, "an edit").await.ok().session();
    assert_ne!(fork, parent);
    assert!(stored_bytes(&gateway).await - before < 1000);

    gateway.delete(&format!("/sessions/{parent}")).await.ok();
    assert_eq!(gateway.files_with("later secret"), [] as [std::path::PathBuf; 0]);
    gateway.agents.lose_transcripts();
    assert_eq!(gateway.say(&mut edited, "next").await.session(), fork);
    let history: Vec<&str> = edited.0.iter().map(|message| message["content"].as_str().unwrap()).collect();
    assert_eq!(gateway.agents.last_seen().context, history[..history.len() - 1]);

    gateway.delete(&format!("/sessions/{fork}")).await.ok();
    assert_eq!(gateway.files_with("word word"), [] as [std::path::PathBuf; 0]);
}

#[tokio::test]
async fn a_fork_accepts_a_turn_at_once_but_runs_it_only_when_it_has_its_files() {
    let gateway = Gateway::start("").await;
    let parent = gateway.say(&mut Chat::default(), "old").await.session();
    let copy_is_held = gateway.agents.copying.write().await;
    let forked = tokio::spawn(gateway.send("POST", &format!("/sessions/{parent}/fork"), &[], &json!({"name": "f"})));
    eventually(async || gateway.get("/sessions/f").await.status == 200).await;
    let turn = tokio::spawn(gateway.say_to("f", "new", false));
    let command = tokio::spawn(gateway.send("POST", "/sessions/f/exec", &[], &json!({"command": ["command"]})));
    gateway.wait_for_event("f", "user").await;
    assert_eq!(gateway.agents.turns(), 1);

    drop(copy_is_held);
    let fork = forked.await.unwrap().ok();
    Reply::read(turn.await.unwrap()).await.ok();
    command.await.unwrap().ok();
    let mut files = gateway.agents.files(fork.id());
    files.sort();
    assert_eq!(files, ["command", "new", "old"]);
}

#[tokio::test]
async fn a_background_turn_has_its_id_during_the_copy_and_can_be_cancelled() {
    let gateway = Gateway::start("").await;
    let respond = async |body| gateway.post("/v1/responses", body).await.ok();
    let first = respond(json!({"model": MODEL, "input": "one"})).await;
    respond(json!({"model": MODEL, "input": "two", "previous_response_id": first.id()})).await;
    let _copy_is_held = gateway.agents.copying.write().await;
    let branch =
        respond(json!({"model": MODEL, "input": "other", "previous_response_id": first.id(), "background": true}))
            .await;
    let cancelled = gateway.post(&format!("/v1/responses/{}/cancel", branch.id()), json!({})).await;
    assert_eq!((cancelled.json["status"].as_str(), gateway.agents.turns()), (Some("cancelled"), 2));
}

#[tokio::test]
async fn an_edit_never_reaches_the_upload_of_a_stranger_who_opened_with_the_same_words() {
    for uploads_first in [true, false] {
        let gateway = Gateway::start("").await;
        let (mut first, mut second) = (Chat::default(), Chat::default());
        gateway.say(&mut first, "hi").await.ok();
        let theirs = gateway.say(&mut second, "hi").await.session();
        let upload =
            async || gateway.send("PUT", &format!("/sessions/{theirs}/files/private"), &[], &json!("")).await.ok();
        if uploads_first {
            upload().await;
        }
        gateway.say(&mut first.clone(), "message").await.ok();
        upload().await;
        for text in ["edited", "next"] {
            assert_ne!(gateway.say(&mut first, text).await.ok().session(), theirs);
            assert!(!gateway.agents.last_seen().files.contains(&"private".into()));
        }
    }
}

#[tokio::test]
async fn a_tie_stays_one_when_the_other_session_has_been_deleted() {
    let gateway = Gateway::start("").await;
    let mut first = Chat::default();
    let own = gateway.say(&mut first, "hi").await.session();
    let theirs = gateway.say(&mut Chat::default(), "hi").await.session();
    gateway.send("PUT", &format!("/sessions/{theirs}/files/private"), &[], &json!("")).await.ok();
    gateway.delete(&format!("/sessions/{own}")).await.ok();
    assert_ne!(gateway.say(&mut first, "next").await.ok().session(), theirs);
}

#[tokio::test]
async fn a_fork_whose_first_turn_was_cancelled_in_the_queue_still_gets_its_files() {
    let gateway = Gateway::start("[sessions]\nmax_running = 1").await;
    let first = gateway.post("/v1/responses", json!({"model": MODEL, "input": "one"})).await.ok();
    let holder = gateway.say_to(&first.session(), "hold", true).await;
    let body = json!({"model": MODEL, "input": "other", "previous_response_id": first.id(), "background": true});
    let branch = gateway.post("/v1/responses", body).await.ok();
    gateway.post(&format!("/v1/responses/{}/cancel", branch.id()), json!({})).await.ok();
    gateway.agents.release();
    Reply::read(holder).await.ok();
    Reply::read(gateway.say_to(&branch.session(), "again", false).await).await.ok();
    assert!(gateway.agents.last_seen().files.contains(&"one".into()));
}

#[tokio::test]
async fn a_reply_does_not_wait_for_its_checkpoint_but_the_next_turn_does() {
    let gateway = Gateway::start("").await;
    let walk_is_held = gateway.agents.walking.write().await;
    let session = gateway.say(&mut Chat::default(), "one").await.ok().session();
    let next = tokio::spawn(gateway.say_to(&session, "two", false));
    eventually(async || gateway.get(&format!("/sessions/{session}")).await.json["state"] == "busy").await;
    assert_eq!(gateway.agents.turns(), 1);

    drop(walk_is_held);
    Reply::read(next.await.unwrap()).await.ok();
    let turns = gateway.get(&format!("/sessions/{session}/turns")).await.json;
    assert_eq!([&turns["data"][0]["changes"]["files"], &turns["data"][1]["changes"]["files"]], [1, 1]);
}
