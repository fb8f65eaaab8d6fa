//! What cannot be checkpointed, kills, and what is stored for how long.

use serde_json::json;

use super::{fork_at, stdout, times_stored, turn};
use crate::support::{Gateway, eventually};

#[tokio::test]
async fn what_is_left_out_is_named_and_a_workspace_past_the_limit_says_so() {
    let gateway = Gateway::start().await;
    turn(&gateway, "mkfifo pipe; echo x > secret; chmod 0 secret; echo 1 > f").await;
    let changes = gateway.turns("s").await[0]["changes"].clone();
    assert_eq!(changes["files"], 1);
    let skipped = ["/workspace/pipe: it is a socket, a pipe or a device", "/workspace/secret: it cannot be read"];
    assert_eq!(changes["skipped"], json!(skipped));
    turn(&gateway, "true").await;
    assert_eq!(gateway.turns("s").await[1]["changes"]["skipped"], json!(skipped), "it is left out again");

    turn(&gateway, "truncate -s 9G huge").await;
    assert!(gateway.turns("s").await[2]["checkpoint_error"].as_str().unwrap().contains("8 GiB"));
    gateway.get("/sessions/s/diff?to=3").await.fails(409, "checkpoint_failed");
    turn(&gateway, "rm huge; chmod 600 secret").await;
    assert_eq!(gateway.get("/sessions/s/files/secret?turn=4").await.body(), "x\n");
}

#[tokio::test]
async fn files_that_change_during_the_walk_give_a_checkpoint_that_can_be_restored() {
    let gateway = Gateway::start().await;
    let churn = "(while :; do seq $RANDOM > busy; mkdir d; date +%N > d/f; rm -r d; done >/dev/null 2>&1 &)";
    turn(&gateway, &format!("echo calm > f; {churn}")).await;
    for _ in 0..5 {
        turn(&gateway, "true").await;
    }
    for (number, turn) in gateway.turns("s").await.iter().enumerate() {
        assert!(turn["checkpoint_error"].is_null(), "{turn}");
        gateway.get(&format!("/sessions/s/diff?to={}", number + 1)).await.ok();
    }
    assert_eq!(stdout(&gateway, &fork_at(&gateway, 2).await, "cat f").await, "calm");
}

#[tokio::test]
async fn a_kill_during_a_checkpoint_leaves_the_last_one_and_the_new_one_is_taken_afterwards() {
    let mut gateway = Gateway::start().await;
    turn(&gateway, "echo 1 > f").await;
    turn(&gateway, "echo 2 > f; head -c 100000000 /dev/urandom > big").await;
    let stored = || super::on_host(gateway.data_dir(), "du -sm checkpoints | cut -f1").parse::<u32>().unwrap();
    eventually("the checkpoint to begin", async || (stored() > 5).then_some(())).await;
    gateway.restart().await;
    assert_eq!(gateway.get("/sessions/s/files/f?turn=1").await.body(), "1\n");
    turn(&gateway, "echo 3 > f").await;
    assert_eq!(gateway.get("/sessions/s/files/f?turn=2").await.body(), "2\n");
    assert_eq!(gateway.get("/sessions/s/files/big?turn=2").await.bytes.len(), 100_000_000);
    // A replica leaves it for two hours, since it could be another's.
    if gateway.database().is_none() {
        let stored = || super::on_host(gateway.data_dir(), "du -sm checkpoints | cut -f1").parse::<u32>().unwrap();
        eventually("the unfinished pack to go", async || (stored() < 100).then_some(())).await;
    }
}

#[tokio::test]
async fn equal_content_is_stored_once_for_a_key_and_goes_with_its_last_session() {
    let gateway = Gateway::start().await;
    let other = gateway.new_key("other").await;
    let mut sessions = Vec::new();
    for (client, own) in [(&*gateway, "first"), (&*gateway, "second"), (&other, "third")] {
        let line = format!("echo common-text | tee a b; echo only-{own} > c");
        let session = client.conversation("shell").say(line).await.session();
        client.turns(&session).await;
        sessions.push(format!("/sessions/{session}"));
    }
    assert_eq!(times_stored(&gateway, "common-text"), 2);
    let is_stored =
        async |text, times| eventually(text, async || (times_stored(&gateway, text) == times).then_some(())).await;
    gateway.delete(&sessions[0]).await.ok();
    is_stored("only-first", 0).await;
    assert_eq!(gateway.get(&format!("{}/files/a?turn=1", sessions[1])).await.body(), "common-text\n");
    gateway.delete(&sessions[1]).await.ok();
    is_stored("common-text", 1).await;
    other.delete(&sessions[2]).await.ok();
    is_stored("common-text", 0).await;
}
