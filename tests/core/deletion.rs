//! Deleted text is gone from every route and file once no later turn depends on it.

use serde_json::json;

use crate::gateway::{Chat, Gateway, MODEL, Reply, files_below};

async fn respond(gateway: &Gateway, input: &str, previous: Option<&Reply>) -> Reply {
    let body = json!({"model": MODEL, "input": input, "previous_response_id": previous.map(Reply::id)});
    gateway.post("/v1/responses", body).await.ok()
}

async fn delete(gateway: &Gateway, response: &Reply) {
    gateway.delete(&format!("/v1/responses/{}", response.id())).await.ok();
}

async fn is_served(gateway: &Gateway, session: &str, text: &str) -> bool {
    let turns = gateway.get(&format!("/sessions/{session}/turns")).await.ok();
    let events = gateway.get(&format!("/sessions/{session}/events?follow=false")).await.ok();
    turns.text.contains(text) || events.text.contains(text)
}

fn is_stored(gateway: &Gateway, text: &str) -> bool {
    !gateway.files_with(text).is_empty()
}

#[tokio::test]
async fn a_deleted_response_is_hidden_at_once_and_erased_with_the_last_turn_that_needs_it() {
    let gateway = Gateway::start("").await;
    let first = respond(&gateway, "first words", None).await;
    let second = respond(&gateway, "second words", Some(&first)).await;
    let third = respond(&gateway, "third words", Some(&second)).await;
    let session = first.session();
    assert!(is_served(&gateway, &session, "second words").await);

    delete(&gateway, &second).await;
    assert!(!is_served(&gateway, &session, "second words").await && is_stored(&gateway, "second words"));
    delete(&gateway, &third).await;
    assert!(!is_stored(&gateway, "second words") && !is_stored(&gateway, "third words"));

    assert_eq!(respond(&gateway, "next", Some(&first)).await.session(), session);
    let context = gateway.agents.last_seen().context;
    assert_eq!((context.len(), context[0].as_str(), context[2].as_str()), (3, "first words", "next"));
}

#[tokio::test]
async fn a_fork_keeps_a_deleted_response_until_it_is_deleted_too() {
    let gateway = Gateway::start("").await;
    let first = respond(&gateway, "first words", None).await;
    let fork = gateway.post(&format!("/sessions/{}/fork", first.session()), json!({})).await.ok();
    delete(&gateway, &first).await;
    assert!(is_stored(&gateway, "first words"));
    gateway.delete(&format!("/sessions/{}", fork.id())).await.ok();
    assert!(!is_stored(&gateway, "first words"));
}

#[tokio::test]
async fn a_large_message_is_stored_by_reference_and_goes_with_the_last_session_that_needs_it() {
    let gateway = Gateway::start("").await;
    let text: String = (0..100_000).map(|number| format!("{number}字")).collect();
    let session = gateway.say(&mut Chat::default(), &text).await.ok().session();
    let values = gateway.data_dir().join("values");
    assert!(gateway.files_with("99999字").iter().all(|file| file.starts_with(&values)));
    let turns = gateway.get(&format!("/sessions/{session}/turns")).await;
    assert!(turns.json["data"][0]["input"][0]["parts"][0]["text"] == text);

    let stored = files_below(&values);
    let fork = gateway.post(&format!("/sessions/{session}/fork"), json!({})).await.ok();
    gateway.delete(&format!("/sessions/{session}")).await.ok();
    assert_eq!(files_below(&values), stored);
    gateway.agents.lose_transcripts();
    Reply::read(gateway.say_to(fork.id(), "and?", false).await).await.ok();
    assert!(gateway.agents.last_seen().context[0] == text);
    gateway.delete(&format!("/sessions/{}", fork.id())).await.ok();
    assert_eq!(files_below(&values).len(), 0);
}

#[tokio::test]
async fn a_client_that_is_still_reading_a_deleted_turn_gets_an_error_and_no_shortened_reply() {
    for deletes_session in [true, false] {
        let gateway = Gateway::start("").await;
        let body = json!({"model": MODEL, "input": "hold and flood", "stream": true});
        let unread = gateway.open("POST", "/v1/responses", &[("x-session-id", "s")], &body).await;
        gateway.agents.release();
        gateway.wait_for_event("s", "result").await;
        let turn =
            gateway.get("/sessions/s/turns").await.json["data"][0]["id"].as_str().unwrap().replace("turn_", "resp_");
        gateway
            .delete(&if deletes_session { "/sessions/s".into() } else { format!("/v1/responses/{turn}") })
            .await
            .ok();
        let text = Reply::read(unread).await.text;
        assert!(text.contains("response.failed") && !text.contains("response.completed"));
    }
}

#[tokio::test]
async fn text_that_is_deleted_during_a_backup_is_gone_soon_after_it() {
    use sqlx::{ConnectOptions, Connection};
    if crate::postgres::is_default() {
        // Only SQLite has a log that the gateway empties.
        return;
    }
    let gateway = Gateway::start("").await;
    let session = gateway.say(&mut Chat::default(), "secret words").await.session();
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(gateway.data_dir().join("moorage.db"));
    let mut backup = options.connect().await.unwrap();
    sqlx::raw_sql("BEGIN; SELECT count(*) FROM turns").execute(&mut backup).await.unwrap();
    gateway.delete(&format!("/sessions/{session}")).await.ok();
    assert!(is_stored(&gateway, "secret words"));
    backup.close().await.unwrap();
    crate::gateway::eventually(async || !is_stored(&gateway, "secret words")).await;
}
