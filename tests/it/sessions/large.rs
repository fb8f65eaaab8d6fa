//! Large values, which are stored by reference.

use serde_json::json;

use crate::support::{Gateway, Reply, eventually};

/// The number of files that hold such values.
async fn values(gateway: &Gateway) -> usize {
    let found =
        tokio::process::Command::new("find").arg(gateway.data_dir().join("values")).args(["-type", "f"]).output();
    String::from_utf8(found.await.unwrap().stdout).unwrap().lines().count()
}

#[tokio::test]
async fn a_large_message_is_whole_in_its_turn_its_events_and_a_fork_and_goes_with_its_session() {
    let mut gateway = Gateway::start().await;
    gateway.model.script(|_| Reply::says("ok"));
    let text: String = (0..100_000).map(|number| format!("{number}字字字字字字")).collect();
    let mut chat = gateway.conversation("claude-code");
    let session = chat.say(text.clone()).await.session();
    gateway.restart().await;

    assert!(gateway.turns(&session).await[0]["input"][0]["parts"][0]["text"] == text);
    let mut events = gateway.get(&format!("/sessions/{session}/events?follow=false")).stream().await;
    while events.next().await.is_some() {}
    assert_eq!(events.seen.iter().filter(|frame| frame.json["text"] == text).count(), 1);

    let fork = gateway.post(&format!("/sessions/{session}/fork"), json!({})).await.ok();
    let fork = fork["id"].as_str().unwrap();
    gateway.delete(&format!("/sessions/{session}")).await.ok();
    gateway.conversation("claude-code").ask("and?").session(fork).await.ok();
    assert!(gateway.model.calls().iter().skip(1).any(|call| call.user_texts().contains(&text)));
    gateway.delete(&format!("/sessions/{fork}")).await.ok();
    assert_eq!(values(&gateway).await, 0);
}

#[tokio::test]
async fn a_responses_large_instructions_come_back_whole_and_go_with_it() {
    let gateway = Gateway::start().await;
    let instructions: String = (0..400_000).map(|number| format!("{number}.")).collect();
    let body = json!({"model": "shell", "input": "true", "instructions": instructions});
    let path = format!("/v1/responses/{}", gateway.post("/v1/responses", body).await.ok()["id"].as_str().unwrap());
    assert!(values(&gateway).await > 0 && gateway.get(&path).await.ok()["instructions"] == instructions);
    gateway.delete(&path).await.ok();
    assert_eq!(values(&gateway).await, 0);
}

#[tokio::test]
async fn the_values_of_a_turn_that_was_never_stored_do_not_stay() {
    let mut gateway = Gateway::start().await;
    let refuse = match gateway.database() {
        Some(_) => "ALTER TABLE turns ADD CHECK (FALSE)",
        None => "CREATE TRIGGER refuse BEFORE INSERT ON turns BEGIN SELECT raise(ABORT, 'no'); END",
    };
    gateway.sql(refuse).await;
    assert_eq!(gateway.conversation("shell").ask("x".repeat(3 << 20)).await.status, 500);
    assert_eq!(values(&gateway).await, 0);

    let turn = gateway.data_dir().join(format!("values/sess_{0}/turn_{0}", "0".repeat(32)));
    std::fs::create_dir_all(&turn).unwrap();
    std::fs::File::create(turn.join("left")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    gateway.restart().await;
    eventually("it to be removed", async || (values(&gateway).await == 0).then_some(())).await;
}
