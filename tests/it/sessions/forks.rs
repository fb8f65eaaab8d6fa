//! Editing, regenerating and `POST /sessions/{id}/fork`.

use serde_json::json;

use super::{printed, shell};
use crate::support::{Gateway, Reply, Setup};

#[tokio::test]
async fn an_edit_forks_with_the_agents_own_context_and_leaves_the_parent_untouched() {
    let gateway = Gateway::start().await;
    gateway.model.push([Reply::bash("echo tool-$((40 + 2)) | tee f"), Reply::says("Made.")]);
    let mut chat = gateway.conversation("claude-code");
    let parent = chat.say("one").await.session();
    let mut edited = chat.clone();
    chat.say("old two").await;
    chat.say("old three").await;

    let fork = edited.clone().say("new two").await.session();
    let call = gateway.model.last_call();
    assert_eq!(call.transcript(), ["user: one", "assistant: Made.", "user: new two"]);
    assert_eq!(call.all_tool_results()[0].text.trim(), "tool-42");
    assert!(!call.mentions("old t"));
    assert_eq!(gateway.session(&fork).await["parent_id"], parent);
    assert_eq!(gateway.exec(&fork, "cat f; rm f").await["stdout"], "tool-42\n");

    let again = edited.say("newer two").await.session();
    assert_eq!(gateway.session(&again).await["parent_id"], parent, "editing twice is no tie");
    assert_eq!(chat.say("four").await.session(), parent);
    assert_eq!(gateway.exec(&parent, "cat f").await["stdout"], "tool-42\n");

    gateway.delete(&format!("/sessions/{parent}")).await.ok();
    gateway.act(&again, "stop").await;
    std::fs::remove_dir_all(gateway.data_dir().join("sessions").join(&again).join("home/.claude")).unwrap();
    assert_eq!(edited.say("three").await.session(), again);
    let call = gateway.model.last_call();
    assert_eq!(call.user_texts(), ["one", "newer two", "three"], "rebuilt without its parent or its transcript");
    assert_eq!(call.all_tool_results()[0].text.trim(), "tool-42");
}

#[tokio::test]
async fn a_fork_from_before_any_tool_ran_gets_a_fresh_workspace() {
    let gateway = Gateway::start().await;
    let mut chat = gateway.conversation("claude-code");
    chat.say("hi").await;
    let mut edited = chat.clone();
    gateway.model.push([Reply::bash("touch later"), Reply::says("Done.")]);
    chat.say("private words").await;
    let fork = edited.say("other").await.session();
    assert_eq!(gateway.exec(&fork, "ls -A; grep -rl 'private words' ~").await["stdout"], "");
}

#[tokio::test]
async fn one_chats_branches_keep_its_files_when_they_are_alike_or_trimmed() {
    let gateway = Gateway::start().await;
    let mut chat = gateway.conversation("shell").header("x-openwebui-chat-id", "c");
    let parent = chat.say("echo 1").await.session();
    gateway.exec(&parent, "touch upload").await;
    chat.clone().say("echo 2").await;
    let fork = chat.say("echo 2").await.session();
    assert_eq!(chat.say("touch mine; echo 3").await.session(), fork, "regenerated to the same words");
    chat.clone().say("echo 4").await;
    chat.messages.drain(..3);
    let edit = chat.say("ls").await;
    assert_eq!(
        (edit.text().split_whitespace().count(), &gateway.session(&edit.session()).await["parent_id"]),
        (2, &json!(fork))
    );
}

#[tokio::test]
async fn what_was_uploaded_for_a_turn_is_there_when_that_turn_is_regenerated() {
    let gateway = Gateway::start().await;
    let mut chat = gateway.conversation("claude-code");
    let parent = chat.say("hi").await.session();
    gateway.put(&format!("/sessions/{parent}/files/data"), "rows").await.ok();
    chat.clone().say("read it").await;
    let fork = chat.say("read it").await.session();
    assert_eq!(gateway.exec(&fork, "cat data").await["stdout"], "rows");
}

#[tokio::test]
async fn a_fork_whose_copy_was_cut_short_is_gone_after_the_restart() {
    let mut gateway = Gateway::start().await;
    let (_, parent) = shell(&gateway, "head -c 300000000 /dev/zero | tr '\\0' x > big").await;
    let forking = tokio::spawn(gateway.post(&format!("/sessions/{parent}/fork"), json!({"name": "half"})).try_send());
    crate::support::eventually("the fork's row", async || gateway.get("/sessions/half").await.is_ok().then_some(()))
        .await;
    gateway.kill();
    assert!(forking.await.unwrap().is_err());
    gateway.restart().await;
    gateway.get("/sessions/half").await.fails(404, "session_not_found");
}

#[tokio::test]
async fn the_fork_route_copies_a_stopped_sessions_files_without_waking_it() {
    let gateway = Gateway::with("[sessions]\nmax_running = 1").await;
    let (mut chat, parent) = shell(&gateway, "mkdir d; echo 1 > d/f; ln -s /etc/passwd link").await;
    gateway.act(&parent, "stop").await;
    let fork = gateway.post(&format!("/sessions/{parent}/fork"), json!({"name": "copy"})).await;
    assert_eq!((fork.status, &fork["parent_id"]), (201, &json!(parent)));
    assert_eq!(gateway.session(&parent).await["state"], "stopped");
    assert_eq!(gateway.exec("copy", "cat d/f; readlink link; echo 2 > d/f").await["stdout"], "1\n/etc/passwd\n");
    let reply = chat.say("cat d/f").await;
    assert_eq!((printed(&reply), reply.session()), ("1".into(), parent.clone()));
    gateway.post(&format!("/sessions/{parent}/fork"), json!({"turn": 9})).await.fails(400, "invalid_request");
}

#[tokio::test]
async fn a_named_workspace_is_shared_and_outlives_its_sessions() {
    let setup = Setup::new().config("[sessions]\nworkspace_roots = ['~/src']");
    let dir = setup.dir().join("src/project");
    std::fs::create_dir_all(&dir).unwrap();
    let gateway = setup.start().await;
    gateway.post("/sessions", json!({"profile": "shell", "name": "a", "workspace": dir})).await.ok();
    gateway.exec("a", "echo 1 > f").await;
    gateway.post("/sessions/a/fork", json!({"name": "b"})).await.ok();
    gateway.exec("b", "echo 2 >> f").await;
    gateway.delete("/sessions/a").await.ok();
    gateway.delete("/sessions/b").await.ok();
    assert_eq!(std::fs::read_to_string(dir.join("f")).unwrap(), "1\n2\n");
}
