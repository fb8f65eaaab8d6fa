//! The warm pool.

use serde_json::json;

use super::{printed, processes, shell};
use crate::support::{Gateway, eventually};

/// Waits until the pool has made this many, and gives the directories of all sessions, warm or not.
pub async fn made(gateway: &Gateway, count: usize) -> Vec<String> {
    eventually("the pool", async || (gateway.log().matches("a warm session is ready").count() >= count).then_some(()))
        .await;
    directories(gateway)
}

fn directories(gateway: &Gateway) -> Vec<String> {
    let entries = std::fs::read_dir(gateway.data_dir().join("sessions")).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[tokio::test]
async fn a_warm_agent_takes_a_system_prompt_tools_and_a_model_and_is_used_once() {
    let gateway = Gateway::with("[profiles.claude-code]\nwarm = 1").await;
    let warm = made(&gateway, 1).await;
    assert_eq!((gateway.sessions().await.len(), gateway.model.all_calls().len()), (0, 0));
    let before = processes::inside(gateway.data_dir(), &warm[0]);

    let key = gateway.new_key("user").await;
    let tools = json!([{"type": "function", "function": {"name": "lookup"}}]);
    let mut chat = key.conversation("claude-code/haiku").system("Speak softly.").field("tools", tools);
    assert_eq!(chat.say("hi").await.session(), warm[0]);
    let call = gateway.model.last_call();
    assert!(call.model().contains("haiku") && call.system().contains("Speak softly.") && call.tool("lookup").is_some());
    assert_eq!(call.transcript(), ["user: hi"]);
    let after = processes::inside(gateway.data_dir(), &warm[0]);
    assert!(before.iter().filter(|pid| after.contains(pid)).count() >= 3, "the agent was not started again");
    eventually("the key to be charged", async || {
        (gateway.get("/keys/user").await["usage"]["model_calls"] == 1).then_some(())
    })
    .await;

    let both = made(&gateway, 2).await;
    let second = gateway.conversation("claude-code").say("hi").await.session();
    assert!(second != warm[0] && both.contains(&second));
}

#[tokio::test]
async fn a_warm_sandbox_that_died_costs_no_turn_and_none_outlives_its_gateway() {
    let mut gateway = Gateway::with("[profiles.shell]\nwarm = 1").await;
    let dead = made(&gateway, 1).await.remove(0);
    processes::kill_sandbox(gateway.data_dir(), &dead);
    eventually("it to die", async || processes::inside(gateway.data_dir(), &dead).is_empty().then_some(())).await;
    let (mut chat, session) = shell(&gateway, "true").await;
    assert_eq!(printed(&chat.say("echo fine").await), "fine");

    made(&gateway, 2).await;
    gateway.kill();
    gateway.restart().await;
    made(&gateway, 3).await;
    gateway.terminate();
    gateway.exited().await;
    assert_eq!((directories(&gateway), processes::inside(gateway.data_dir(), "")), (vec![session], vec![]));
}

#[tokio::test]
async fn the_pool_grows_after_a_burst_up_to_max_warm() {
    let config = format!("[profiles.shell]\nwarm = 1\nmax_warm = 3{}", crate::support::NOTHING_WARM);
    let gateway = Gateway::with(&config).await;
    let burst = async || {
        let lines = ["echo 1", "echo 2", "echo 3", "echo 4"];
        futures::future::join_all(lines.map(async |line| shell(&gateway, line).await.1)).await
    };
    made(&gateway, 1).await;
    burst().await;
    let before = made(&gateway, 4).await;
    assert_eq!(burst().await.iter().filter(|session| before.contains(session)).count(), 3);
}
