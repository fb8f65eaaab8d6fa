//! Any replica takes any request.

use serde_json::json;

use super::rig::Replicas;
use crate::fleet::person::Person;
use crate::sessions::{HOLD, printed, release, shell};
use crate::support::{Gate, NOTHING_WARM, Reply};

#[tokio::test]
async fn a_conversation_keeps_its_session_and_its_processes_through_any_replica() {
    let replicas = Replicas::apart(2, NOTHING_WARM).await;
    let (mut chat, session) = shell(&replicas[0], "WORD=kept; echo one > file").await;
    chat.through(&replicas[1]);
    let reply = chat.say("echo $WORD $(cat file)").await;
    assert_eq!((printed(&reply), reply.session()), ("kept one".into(), session.clone()));
    assert_eq!(printed(&chat.say_streamed("echo $WORD again").await), "kept again");

    let other = &replicas[1];
    other.put(&format!("/sessions/{session}/files/sent"), "two").await.ok();
    assert_eq!(other.exec(&session, "cat file sent").await["stdout"], "one\ntwo");
    assert_eq!(other.get(&format!("/sessions/{session}/files/file")).await.ok().body(), "one\n");
    let fork = other.act(&session, "fork").await;
    assert_eq!(replicas[0].exec(fork["id"].as_str().unwrap(), "cat file sent").await["stdout"], "one\ntwo");

    let mut person = Person::runs(other, &["attach", &session]);
    person.sees("kept again").await;
    person.types("echo typed-$WORD\r").await;
    person.sees("typed-kept").await;

    // Once it is stopped, it wakes wherever it is called, with its files.
    assert_eq!(other.act(&session, "stop").await["state"], "stopped");
    assert_eq!(other.exec(&session, "cat file sent").await["stdout"], "one\ntwo");
    replicas[0].delete(&format!("/sessions/{session}")).await.ok();
    other.get(&format!("/sessions/{session}")).await.fails(404, "session_not_found");
}

#[tokio::test]
async fn an_agents_stream_comes_as_it_is_written_and_can_be_interrupted_through_another_replica() {
    let replicas = Replicas::start(2).await;
    let gate = Gate::new();
    replicas.model.push([Reply::says("Hello."), Reply::new().text("First part. ").wait(&gate).text("Never.")]);
    let mut chat = replicas[0].conversation("claude-code");
    let session = chat.say("one").await.session();

    let mut stream = chat.through(&replicas[1]).ask("two").stream().await;
    stream.until_text("First part. ").await;
    assert_eq!(stream.session(), session);
    let second = replicas[1].conversation("claude-code").ask("three").session(&session).await;
    second.fails(409, "session_busy");
    replicas[1].act(&session, "interrupt").await;
    assert_eq!(stream.finish().await.code(), Some("turn_interrupted"));
}

#[tokio::test]
async fn a_retry_at_another_replica_joins_the_turn() {
    let replicas = Replicas::start(2).await;
    let (mut chat, session) = shell(&replicas[0], "true").await;
    let mut lost = chat.ask(format!("echo ran >> runs; {HOLD}; echo done")).stream().await;
    lost.until_text("waiting").await;
    drop(lost);
    let key = |replica: usize| {
        let request = replicas[replica].conversation("shell").ask("echo ran >> runs; wc -l < runs");
        request.header("idempotency-key", "once").send()
    };
    let (first, second) = tokio::join!(key(0), key(1));
    assert_eq!((printed(&first), first.session()), ("1".into(), second.session()));

    let mut retry = chat.through(&replicas[1]).request().retried().stream().await;
    retry.until_text("waiting").await;
    release(&replicas[1], &session).await;
    assert_eq!(printed(&retry.finish().await), "waiting\ndone");
    assert_eq!(replicas[1].exec(&session, "cat runs").await["stdout"], "ran\n");
}

#[tokio::test]
async fn a_name_makes_one_session_and_a_replicas_port_answers_only_replicas() {
    let replicas = Replicas::start(2).await;
    let create = |replica: usize| replicas[replica].post("/sessions", json!({"model": "shell", "name": "a"})).send();
    let (first, second) = tokio::join!(create(0), create(1));
    let (made, refused) = if first.is_ok() { (first, second) } else { (second, first) };
    refused.fails(409, "name_taken");

    let url = format!("https://{}/sessions/{}/commands", replicas.address(0), made["id"].as_str().unwrap());
    let client = reqwest::Client::builder().no_proxy().tls_danger_accept_invalid_certs(true).build().unwrap();
    let answer = client.post(url).bearer_auth(&replicas[0].key).json(&json!("cancel_all")).send().await.unwrap();
    assert_eq!(answer.status(), 401);
}
