//! Idle sandboxes are frozen, and go on where they were.

use serde_json::json;

use super::engines::Engine;
use super::forward::{ECHO_SERVER, Forward};
use super::{host, session, sh};
use crate::support::{Client, Gateway, NOTHING_WARM, Reply, eventually};

pub const SOON: &str = "\n[sessions]\nfreeze_after = '200ms'\n";

async fn wait_until_frozen(client: &Client, id: &str) {
    eventually("the session to freeze", async || (client.session(id).await["frozen"] == true).then_some(())).await;
}

/// The names of a sandbox's processes that the kernel has stopped.
fn stopped(id: &str) -> Vec<String> {
    let is_stopped = |pid: &i32| host::field(*pid, "State").is_some_and(|state| state.starts_with('T'));
    host::processes_of(id).into_iter().filter(is_stopped).filter_map(|pid| host::field(pid, "Name")).collect()
}

/// A shell has a variable, a job that runs and one that it has suspended. It must notice nothing.
pub async fn a_shell_goes_on(client: &Client) -> String {
    let mut chat = client.conversation("shell");
    let jobs =
        "N=7; sleep 600 & tail -f /dev/null & until grep -q tail /proc/$!/comm; do :; done; kill -STOP $!; wait $!";
    let id = chat.say(jobs).await.session();
    wait_until_frozen(client, &id).await;
    assert_eq!(client.session(&id).await["state"], "idle");
    let names = stopped(&id);
    assert!(["bash", "sleep", "tail"].iter().all(|name| names.iter().any(|it| it == name)), "{names:?}");
    let said = chat.say("echo $N $(jobs -rp | wc -l) $(jobs -sp | wc -l) $(ps -o state= -p $!)").await.text();
    assert_eq!(said.trim(), "7 1 1 T");
    id
}

on!(a_frozen_sandbox_wakes_with_its_shell_and_its_server_also_after_a_crash);
async fn a_frozen_sandbox_wakes_with_its_shell_and_its_server_also_after_a_crash(engine: Engine) {
    let mut gateway = Gateway::with(&format!("{}{SOON}{NOTHING_WARM}", engine.toml())).await;
    let id = a_shell_goes_on(&gateway).await;
    sh(&gateway, &id, ECHO_SERVER).await;
    wait_until_frozen(&gateway, &id).await;
    gateway.restart().await;
    let is_frozen_again = async || stopped(&id).contains(&"perl".into()).then_some(());
    eventually("the next gateway to freeze it", is_frozen_again).await;

    let forward = Forward::start(Forward::command(&gateway, &id)).await;
    assert_eq!(forward.exchange(b"awake").await, b"awake");
    // Another session comes and freezes, and the one whose port is forwarded does not.
    wait_until_frozen(&gateway, &session(&gateway, "shell").await).await;
    assert_eq!((stopped(&id), &gateway.session(&id).await["frozen"]), (vec!["tail".into()], &json!(false)));
    drop(forward);

    wait_until_frozen(&gateway, &id).await;
    gateway.delete(&format!("/sessions/{id}")).await.ok();
    assert_eq!(host::processes_of(&id), [0; 0]);
}

#[tokio::test]
async fn an_agent_answers_from_the_process_that_was_frozen() {
    let pipes = "[profiles.pipes]\nagent = 'claude-code'\ntransport = 'pipes'";
    let gateway = Gateway::with(&format!("{pipes}{SOON}{NOTHING_WARM}")).await;
    for profile in ["claude-code", "pipes"] {
        gateway.model.push([Reply::says("One."), Reply::bash("echo ran"), Reply::says("Two.")]);
        let mut chat = gateway.conversation(profile);
        let id = chat.say("first").await.session();
        wait_until_frozen(&gateway, &id).await;
        let is_stopped = |pid: &i32| host::field(*pid, "State").is_some_and(|state| state.starts_with('T'));
        let agent = host::processes_of(&id).into_iter().find(is_stopped).unwrap();
        assert_eq!(chat.say("second").await.text(), "Two.");
        assert_eq!(gateway.model.last_call().tool_results()[0].text.trim(), "ran");
        assert!(host::processes_of(&id).contains(&agent));
    }
}

#[tokio::test]
async fn work_in_the_background_ends_before_the_freeze_and_a_stop_lets_processes_clean_up() {
    let gateway = Gateway::with(&format!("[sessions]\nfreeze_after = '1s'{NOTHING_WARM}")).await;
    let id = session(&gateway, "shell").await;
    let job = "trap 'touch cleaned; exit' TERM; for n in $(seq 40); do sleep 0.05; done; touch done; sleep 600 & wait";
    sh(&gateway, &id, &format!("({job}) >/dev/null 2>&1 &")).await;
    wait_until_frozen(&gateway, &id).await;
    let workspace = gateway.data_dir().join("sessions").join(&id).join("workspace");
    assert_eq!(host::names_in(&workspace), ["done"]);

    // None of these is a use of the session.
    gateway.get(&format!("/sessions/{id}/logs")).await.ok();
    assert!(gateway.get("/metrics").unchecked().await.body().contains("moorage_frozen_sessions 1\n"));
    assert!(String::from_utf8(gateway.run(&["ls"]).await.stdout).unwrap().contains("idle (frozen)"));

    assert_eq!(gateway.act(&id, "stop").await["frozen"], false);
    assert!(workspace.join("cleaned").exists());
}
