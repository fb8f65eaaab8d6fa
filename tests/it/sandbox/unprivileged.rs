//! A gateway that is not root. It runs as the user of the tests' rootless Podman.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::process::Stdio;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::engines::{self, Engine};
use super::{freezing, host, limits, refused, session_with, sh};
use crate::support::{ADMIN_KEY, Client, MOORAGE, within};

#[tokio::test]
async fn a_user_can_run_sandboxes_on_bubblewrap() {
    as_a_user(Engine::Bubblewrap.toml()).await;
}

#[tokio::test]
async fn a_user_can_run_sandboxes_on_rootless_podman() {
    as_a_user(engines::containers_at(&engines::socket("rootless"))).await;
}

async fn as_a_user(sandbox: String) {
    let user = fs::metadata(engines::socket("rootless")).unwrap();
    let scratch = tempfile::tempdir().unwrap();
    let (dir, project) = (scratch.path(), scratch.path().join("src/project"));
    fs::create_dir_all(project.join(".git")).unwrap();
    for path in [dir, &project, &project.join(".git")] {
        chown(path, Some(user.uid()), Some(user.gid())).unwrap();
    }
    fs::write(dir.join("config.toml"), sandbox + limits::SMALL + freezing::SOON + "workspace_roots = ['src']").unwrap();
    // That user may have no way to the binary where it is. A copy made by this process might be busy when it is run.
    assert!(std::process::Command::new("cp").arg(MOORAGE).arg(dir).status().unwrap().success());
    let mut command = tokio::process::Command::new(dir.join("moorage"));
    command.args(["serve", "--listen", "127.0.0.1:0", "--config", "config.toml", "--data-dir", "data"]);
    command.env_clear().env("PATH", "/usr/bin:/bin").env("MOORAGE_API_KEY", ADMIN_KEY).current_dir(dir);
    let mut gateway =
        command.uid(user.uid()).gid(user.gid()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut log = BufReader::new(gateway.stderr.take().unwrap()).lines();
    let client = loop {
        let line = within("the gateway", log.next_line()).await.unwrap().expect("the gateway did not start");
        match line.split_once("listening on ") {
            Some((_, url)) => break Client::new(url.trim(), ADMIN_KEY),
            None => eprintln!("{line}"),
        }
    };

    let id = session_with(&client, json!({"profile": "shell", "workspace": project})).await;
    let line = "touch made && mkdir -p ~/closed/in && chmod 0 ~/closed && test $(id -u) != 0 && id -un";
    assert_eq!(sh(&client, &id, line).await, "agent");
    refused(&client, &id, "touch .git/hooks/pre-commit", "Read-only").await;
    assert_eq!(fs::metadata(project.join("made")).unwrap().uid(), user.uid());

    client.delete(&format!("/sessions/{id}")).await.ok();
    client.delete(&format!("/sessions/{}", freezing::a_shell_goes_on(&client).await)).await.ok();
    // This user has no cgroups here, so the watchdog measures.
    limits::pass_each_limit(&client).await;
    assert_eq!(host::processes_of(&id), [0; 0]);
    assert_eq!(host::names_in(&dir.join("data/sessions")), [""; 0]);
}
