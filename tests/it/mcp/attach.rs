//! `moorage mcp --attach`

use serde_json::json;

use super::rig::{PROBE, Project, Running, config, engine_says, mounts};
use crate::sandbox::engines::{BASE_IMAGE, Engine};
use crate::support::Gateway;

const STOPPED: &str = "the attached container stopped";

#[tokio::test]
async fn a_gateways_session_is_borrowed_and_never_stopped() {
    let gateway = Gateway::with(&config(Engine::Bubblewrap, &[PROBE])).await;
    let owner = gateway.post("/sessions", json!({"name": "owner"})).await.ok();
    let mut first = Running::ready(gateway.command(&["mcp", "--attach", "owner"])).await;
    assert_eq!(first.text("probe__count", json!({})).await, "1");
    first.close_stdin();
    first.exits_with(Some(0)).await;
    let row = gateway.session(&first.session()).await;
    assert_eq!((&row["state"], &row["metadata"]["attached_to"]), (&json!("stopped"), &owner["id"]));
    assert_eq!(gateway.run(&["logs", &first.session(), "probe"]).await.stdout, b"the probe is up, ahoy\n");

    let mut second = Running::ready(gateway.command(&["mcp", "--attach", "owner"])).await;
    assert_eq!(second.text("probe__count", json!({})).await, "2");
    gateway.act("owner", "stop").await;
    second.exits_with(Some(1)).await;
    assert!(second.said.contains(STOPPED), "{}", second.said);
    assert_eq!(gateway.session("owner").await["state"], "stopped");
    assert_eq!(gateway.run(&["logs", &second.session(), "probe"]).await.stdout, b"the probe is up, ahoy\n");
}

#[tokio::test]
async fn another_commands_session_is_borrowed_without_a_gateway() {
    let project = Project::new(&config(Engine::Bubblewrap, &[PROBE]));
    let mut owner = Running::ready(project.mcp(&[])).await;
    let mut guest = Running::ready(project.mcp(&["--attach", &owner.session()])).await;
    assert_eq!(owner.text("probe__count", json!({})).await, "1");
    assert_eq!(guest.text("probe__count", json!({})).await, "2");
    owner.close_stdin();
    guest.exits_with(Some(1)).await;
    assert!(guest.said.contains(STOPPED), "{}", guest.said);
}

/// Dropping it removes it.
struct Foreign(Engine, String);

impl Drop for Foreign {
    fn drop(&mut self) {
        let mut command = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/engines"));
        let _ = command.args([&format!("{:?}", self.0).to_lowercase(), "rm", "--force", &self.1]).output();
    }
}

async fn a_foreign_container_is_borrowed(engine: Engine) {
    let volumes = mounts().into_iter().map(|(source, target)| format!("--volume={}:{target}:ro", source.display()));
    let volumes: Vec<_> = volumes.collect();
    let mut run = vec!["run", "--detach", "--network=none", "--stop-signal=KILL"];
    run.extend(volumes.iter().map(String::as_str).chain([BASE_IMAGE, "sleep", "600"]));
    let container = Foreign(engine, engine_says(engine, &run).await);
    let project = Project::new(&config(engine, &[PROBE]));
    let attach = async || Running::ready(project.mcp(&["--attach", &container.1, "--image", "base"])).await;

    let mut first = attach().await;
    assert_eq!(first.text("probe__count", json!({})).await, "1");
    first.close_stdin();
    first.exits_with(Some(0)).await;
    let left = engine_says(engine, &["exec", &container.1, "ps", "-eo", "args"]).await;
    assert!(left.contains("sleep 600") && !left.contains("probe"), "{left}");

    let mut second = attach().await;
    engine_says(engine, &["kill", &container.1]).await;
    second.exits_with(Some(1)).await;
    assert!(second.said.contains(STOPPED), "{}", second.said);
    engine_says(engine, &["inspect", &container.1]).await;
}

#[tokio::test]
async fn a_foreign_container_is_borrowed_on_podman() {
    a_foreign_container_is_borrowed(Engine::Podman).await;
}

#[tokio::test]
async fn a_foreign_container_is_borrowed_on_docker() {
    a_foreign_container_is_borrowed(Engine::Docker).await;
}
