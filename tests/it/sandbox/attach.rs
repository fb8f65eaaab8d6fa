//! Containers that the gateway borrows.

use moorage::sandbox::Sandbox;
use moorage_link::RunnerClient;
use moorage_protocol::wire::Exec;

use super::contained::cli;
use super::engines::{BASE_IMAGE, Engine};
use super::lifetime::open;
use crate::support::{MOORAGE, eventually, within};

async fn link(sandbox: &dyn Sandbox) -> RunnerClient {
    RunnerClient::new(within("the runner", sandbox.accept()).await.unwrap(), axum::Router::new())
}

async fn sh(link: &RunnerClient, line: &str, stdin: Option<String>) -> String {
    let exec = Exec { command: ["sh", "-c", line].map(str::to_owned).into(), stdin, ..Exec::default() };
    within(line, link.exec(&exec)).await.unwrap().stdout
}

on!(a_borrowed_container_is_left_as_it_was_and_its_stop_is_noticed: podman, docker);
async fn a_borrowed_container_is_left_as_it_was_and_its_stop_is_noticed(engine: Engine) {
    let (data, name) = (tempfile::tempdir().unwrap(), format!("moorage-test-{}", uuid::Uuid::new_v4().simple()));
    let run = ["run", "--detach", "--network=none", "--user=nobody", "--workdir=/srv", "--name", &name];
    assert!(cli(engine, &[&run[..], &[BASE_IMAGE, "sleep", "300"]].concat()).await.status.success());
    let left = async || {
        let line = "pgrep -af 'sleep [0-9]|ld[.]so' | cut -d' ' -f2-; find /var/tmp/.moorage -mindepth 1";
        String::from_utf8(cli(engine, &["exec", "--user=0", &name, "sh", "-c", line]).await.stdout).unwrap()
    };
    let backend = open(engine, data.path(), MOORAGE).await;
    let missing = backend.attach("no-such-container").await.err().unwrap();
    assert!(missing.to_string().contains("has no container"), "{missing:#}");

    let borrowed = backend.attach(&name).await.unwrap();
    let first = link(&*borrowed).await;
    assert_eq!(sh(&first, "id -un; pwd; setsid sleep 999 &", None).await, "nobody\n/srv\n");
    // Ctrl+P and Ctrl+Q, on which an engine's client detaches, pass as they are.
    let bulk = "\x10\x11 text\n".repeat(100_000);
    assert!(sh(&first, "cat", Some(bulk.clone())).await == bulk);
    within("the stop", borrowed.stop()).await.unwrap();
    eventually("the runner to leave", async || (left().await == "sleep 300\n").then_some(())).await;
    assert!(backend.adopt_all().await.unwrap().is_empty());

    let borrowed = backend.attach(&name).await.unwrap();
    let _second = link(&*borrowed).await;
    cli(engine, &["kill", &name]).await;
    assert_eq!(within("the end", borrowed.exited()).await.reason, "the attached container stopped");
    borrowed.stop().await.unwrap();
    assert!(backend.attach(&name).await.err().unwrap().to_string().contains("not running"));
    engine.remove(&name).await;
}
