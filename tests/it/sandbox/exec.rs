//! Commands that are run in a session.

use serde_json::{Value, json};

use super::{session, sh};
use crate::support::{Gateway, eventually};

async fn exec(gateway: &Gateway, id: &str, body: Value) -> Value {
    gateway.post(&format!("/sessions/{id}/exec"), body).await.ok().json
}

async fn wait_for_sleepers(gateway: &Gateway, id: &str, count: &str) {
    let probe = async || (sh(gateway, id, "pgrep -cx sleep; true").await == count).then_some(());
    eventually(&format!("{count} sleeping processes"), probe).await;
}

#[tokio::test]
async fn a_command_gives_its_status_and_a_bounded_output() {
    let gateway = Gateway::start().await;
    let id = session(&gateway, "shell").await;

    let done = exec(&gateway, &id, json!({"command": ["sh", "-c", "cat; echo oh >&2; exit 3"], "stdin": "é\n"})).await;
    assert_eq!(
        done,
        json!({"exit_code": 3, "stdout": "é\n", "stderr": "oh\n", "truncated": false, "timed_out": false})
    );
    assert_eq!(exec(&gateway, &id, json!({"command": ["no-such-program"]})).await["exit_code"], 127);
    assert_eq!(gateway.exec(&id, "kill -TERM $$").await["exit_code"], 143);

    let done = exec(&gateway, &id, json!({"command": ["cat"], "stdin": "x".repeat(3 << 20)})).await;
    assert_eq!((done["stdout"].as_str().unwrap().len(), &done["truncated"]), (1 << 20, &json!(true)));

    for body in [json!({"command": []}), json!({"command": ["a\0"]}), json!({"command": ["true"], "timeout": 0})] {
        gateway.post(&format!("/sessions/{id}/exec"), body).await.fails(400, "invalid_request");
    }
}

#[tokio::test]
async fn a_command_is_killed_with_its_children_at_its_time_limit_or_when_its_caller_leaves() {
    let gateway = Gateway::start().await;
    let id = session(&gateway, "shell").await;
    let command = json!(["sh", "-c", "echo begun; sleep 999 & sleep 999"]);

    let done = exec(&gateway, &id, json!({"command": command, "timeout": 1})).await;
    assert_eq!((&done["timed_out"], &done["exit_code"]), (&json!(true), &json!(137)));
    wait_for_sleepers(&gateway, &id, "0").await;

    tokio::select! {
        done = exec(&gateway, &id, json!({"command": command})) => panic!("it ended by itself: {done}"),
        () = wait_for_sleepers(&gateway, &id, "2") => {}
    }
    wait_for_sleepers(&gateway, &id, "0").await;
}

#[tokio::test]
async fn a_background_process_does_not_hold_the_answer_and_can_go_on_writing() {
    let gateway = Gateway::start().await;
    let id = session(&gateway, "shell").await;
    let line = "mkfifo go; (read line < go; seq 100000 && exec sleep 999) & echo started";
    assert_eq!(sh(&gateway, &id, line).await, "started");
    sh(&gateway, &id, "echo > go").await;
    wait_for_sleepers(&gateway, &id, "1").await;
}

#[tokio::test]
async fn a_fork_copies_closed_files_and_keeps_sparse_ones_sparse() {
    let gateway = Gateway::start().await;
    let id = session(&gateway, "shell").await;
    sh(&gateway, &id, "mkdir d && echo text > d/f && chmod 0 d/f d && truncate -s 20G holes && echo end >> holes")
        .await;

    let fork = gateway.act(&id, "fork").await["id"].as_str().unwrap().to_owned();

    let look = "stat -c %a d && chmod 700 d && stat -c %a d/f && chmod 600 d/f && cat d/f && tail -c 4 holes";
    for session in [&id, &fork] {
        assert_eq!(sh(&gateway, session, look).await, "0\n0\ntext\nend");
        sh(&gateway, session, "test $(du -k holes | cut -f1) -lt 1000").await;
    }
}
