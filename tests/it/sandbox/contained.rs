//! A gateway that is itself in a container, as `docker/compose.yaml` runs it.

use std::process::Output;

use super::engines::{BASE_IMAGE, Engine};
use crate::support::{MOORAGE, eventually, within};

/// An engine's own command line.
pub async fn cli(engine: Engine, arguments: &[&str]) -> Output {
    let mut command = tokio::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/engines"));
    within("the engine", command.arg(format!("{engine:?}").to_lowercase()).args(arguments).output()).await.unwrap()
}

on!(a_gateway_in_a_container_shares_its_volume_with_its_sandboxes: podman, docker);
async fn a_gateway_in_a_container_shares_its_volume_with_its_sandboxes(engine: Engine) {
    let name = format!("moorage-test-{}", uuid::Uuid::new_v4().simple());
    let dir = tempfile::tempdir().unwrap();
    let config = include_str!("../../../docker/gateway.toml").replace("moorage-data", &name);
    std::fs::write(dir.path().join("config.toml"), format!("{config}base_image = {BASE_IMAGE:?}\n")).unwrap();
    let volumes = [
        format!("--volume={name}:/data"),
        format!("--volume={}:/var/run/docker.sock", engine.socket().display()),
        format!("--volume={}:/etc/moorage:ro", dir.path().display()),
        format!("--volume={MOORAGE}:/moorage:ro"),
        // The binary needs the libraries that it was built with.
        "--volume=/usr:/usr:ro".into(),
    ];
    let mut run = vec!["run", "--detach", "--network=none", "--name", &name];
    run.extend(volumes.iter().map(String::as_str));
    run.extend([BASE_IMAGE, "/moorage", "serve", "--config=/etc/moorage/config.toml", "--data-dir=/data"]);
    let started = cli(engine, &run).await;
    assert!(started.status.success(), "{started:?}");

    let inside =
        async |line: &str| String::from_utf8(cli(engine, &["exec", &name, "sh", "-c", line]).await.stdout).unwrap();
    let curl = "curl -s -H \"Authorization: Bearer $(cat /data/admin.key)\" -H 'X-Session-Id: one' 127.0.0.1:8420";
    eventually("the gateway", async || (!inside(&format!("{curl}/healthz")).await.is_empty()).then_some(())).await;
    let chat = r#"{"model": "shell", "messages": [{"role": "user", "content": "id -un | tee who"}]}"#;
    let reply = inside(&format!("{curl}/v1/chat/completions --json '{chat}'")).await;
    let written = inside(&format!("cat /data/sessions/*/workspace/who; {curl}/sessions/one -X DELETE >&2")).await;

    cli(engine, &["kill", &name]).await;
    engine.remove(&name).await;
    cli(engine, &["volume", "rm", &name]).await;
    assert_eq!(written, "agent\n", "{reply}");
}
