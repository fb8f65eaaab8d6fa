//! `moorage mcp`

use rustix::process::Signal;
use serde_json::json;

use super::rig::{FS, PROBE, Project, Running, call, config, has_container, initialize, initialized};
use crate::sandbox::engines::Engine;
use crate::support::{ADMIN_KEY, Client, Gateway, MOORAGE};

#[tokio::test]
async fn the_python_client_works_on_stdio() {
    let project = Project::new(&config(Engine::Podman, &[FS, PROBE]));
    project.check_with_python(&[MOORAGE, "mcp", "--config", "moorage.toml", "--image", "base"]).await;
    assert_eq!(std::fs::read_to_string(project.workspace().join("auto.txt")).unwrap(), "tide at six");
}

#[tokio::test]
async fn the_end_of_stdin_removes_the_container_and_is_recorded() {
    let project = Project::new(&config(Engine::Docker, &[FS, PROBE]));
    let mut mcp = Running::ready(project.mcp(&[])).await;
    for line in ["server fs: 14 tools\n", "server probe: 9 tools\n", "transport: stdio\n", "ready: 23 tools\n"] {
        assert!(mcp.said.contains(line), "{}", mcp.said);
    }
    let session = mcp.session();
    assert!(has_container(Engine::Docker, &session).await);
    for message in [initialize(), initialized(), call("fs__list_directory", json!({"path": "/workspace"}))] {
        mcp.send(message).await;
    }
    mcp.close_stdin();
    mcp.answer().await;
    assert_eq!(mcp.answer().await["result"]["content"][0]["text"], "[FILE] moorage.toml");
    mcp.exits_with(Some(0)).await;
    assert!(!has_container(Engine::Docker, &session).await);

    let logs = project.program(MOORAGE).args(["logs", &session, "probe"]).output().await.unwrap();
    assert_eq!(String::from_utf8_lossy(&logs.stdout), "the probe is up, ahoy\n", "{logs:?}");
    let row = project.gateway().await.session(&session).await;
    assert_eq!((&row["state"], &row["exit"]["code"]), (&json!("stopped"), &json!(0)));
}

#[tokio::test]
async fn it_serves_http_to_those_who_have_the_key_until_sigterm() {
    let project = Project::new(&config(Engine::Docker, &[FS, PROBE]));
    let mut mcp = Running::ready(project.mcp(&["--listen", "127.0.0.1:0"])).await;
    let url = mcp.word_after("listening on ");
    project.check_with_python(&[&url]).await;

    let client = Client::new(url.trim_end_matches("/mcp"), ADMIN_KEY);
    let post = |body| client.post("/mcp", body).header("accept", "application/json, text/event-stream").unchecked();
    let (first, second) = (post(initialize()).raw().await.unwrap(), post(initialize()).raw().await.unwrap());
    let id = &first.headers()["mcp-session-id"];
    assert_ne!(id, second.headers()["mcp-session-id"]);
    assert_eq!(post(initialized()).header("mcp-session-id", id).await.status, 202);
    post(initialize()).header("origin", "https://elsewhere.test").await.fails(403, "permission_denied");
    post(initialize()).key("wrong").await.fails(401, "invalid_api_key");

    mcp.signal(Signal::TERM);
    mcp.exits_with(Some(0)).await;
    assert!(!has_container(Engine::Docker, &mcp.session()).await);
}

#[tokio::test]
async fn several_run_at_once_and_a_gateway_that_starts_meanwhile_leaves_them_alone() {
    let project = Project::new(&config(Engine::Bubblewrap, &[PROBE]));
    let mut all = futures::future::join_all((0..3).map(|_| Running::ready(project.mcp(&[])))).await;
    let gateway = project.gateway().await;
    let session = all[0].session();
    let refusal = gateway.post(&format!("/sessions/{session}/stop"), json!({})).await;
    assert!(refusal.fails(409, "session_busy").contains("moorage mcp"));
    let logs = gateway.get(&format!("/sessions/{session}/logs?server=probe")).await.ok();
    assert_eq!(logs["lines"], json!(["the probe is up, ahoy"]));
    for mcp in &mut all {
        assert_eq!(gateway.session(&mcp.session()).await["state"], "idle");
        assert_eq!(mcp.text("probe__count", json!({})).await, "1");
        mcp.close_stdin();
        mcp.exits_with(Some(0)).await;
    }
    gateway.delete(&format!("/sessions/{session}")).await.ok();
}

#[tokio::test]
async fn the_next_command_removes_what_a_killed_one_left() {
    let project = Project::new(&config(Engine::Podman, &[PROBE]));
    let mut killed = Running::ready(project.mcp(&[])).await;
    killed.signal(Signal::KILL);
    killed.exits_with(None).await;
    let mut next = Running::spawn(project.mcp(&[]));
    next.close_stdin();
    next.exits_with(Some(0)).await;
    assert!(!has_container(Engine::Podman, &killed.session()).await);
    let row = project.gateway().await.session(&killed.session()).await;
    assert_eq!(row["exit"]["reason"], "its `moorage mcp` was killed");
}

#[tokio::test]
async fn a_gateway_ends_the_session_of_a_killed_command_whoever_was_running_it() {
    let project = Project::new(&config(Engine::Bubblewrap, &[PROBE]));
    let alone = Running::ready(project.mcp(&[])).await;
    let gateway = project.gateway().await;
    let through_gateway = Running::ready(project.mcp(&[])).await;
    assert!(through_gateway.said.contains("on the gateway at"), "{}", through_gateway.said);
    for mut command in [alone, through_gateway] {
        command.signal(Signal::KILL);
        command.exits_with(None).await;
        gateway.wait_for_state(&command.session(), "stopped").await;
        assert_eq!(crate::sessions::processes::inside(gateway.data_dir(), &command.session()), [0; 0]);
    }
}

#[tokio::test]
async fn it_goes_through_a_running_gateway_with_a_config_file_of_its_own() {
    let (gateway, project) = (Gateway::start().await, Project::new(&config(Engine::Bubblewrap, &[FS, PROBE])));
    let command = |args: &[&str]| {
        let mut command = gateway.command(&["mcp", "--config", "moorage.toml"]);
        command.args(args).env("MOORAGE_DATA_DIR", gateway.data_dir()).current_dir(project.workspace());
        command
    };
    let mut mcp = Running::ready(command(&[])).await;
    assert!(mcp.said.contains("on the gateway at"), "{}", mcp.said);
    assert_eq!(mcp.text("fs__list_directory", json!({"path": "/workspace"})).await, "[FILE] moorage.toml");
    assert_eq!(gateway.exec(&mcp.session(), "ls").await["stdout"], "moorage.toml\n");
    mcp.close_stdin();
    mcp.exits_with(Some(0)).await;
    assert_eq!(gateway.session(&mcp.session()).await["state"], "stopped");
    let ended = format!("/sessions/{}", mcp.session());
    gateway.get(&format!("{ended}/files/moorage.toml")).await.fails(403, "permission_denied");
    gateway.post(&format!("{ended}/fork"), json!({})).await.fails(403, "permission_denied");
    let slip = command(&["--profile", "dve"]).output().await.unwrap();
    assert!(String::from_utf8_lossy(&slip.stderr).contains("there is no profile `dve`"), "{slip:?}");

    let mut listening = Running::ready(command(&["--listen", "127.0.0.1:0"])).await;
    project.check_with_python(&[&listening.word_after("listening on ")]).await;
    gateway.act(&listening.session(), "stop").await;
    listening.exits_with(Some(1)).await;
    assert!(listening.said.contains("the sandbox stopped"), "{}", listening.said);

    let body = json!({"agent": false, "environment": {}, "workspace": project.workspace()});
    gateway.new_key("other").await.post("/sessions", body.clone()).await.fails(403, "permission_denied");
    gateway.post("/sessions", body).await.fails(403, "permission_denied");
    let body = json!({"agent": false, "pass": "moorage.db", "workspace": project.workspace()});
    gateway.post("/sessions", body).await.fails(403, "permission_denied");
}

#[tokio::test]
async fn it_needs_no_providers_key_though_the_file_names_one() {
    let file = config(Engine::Bubblewrap, &[PROBE]) + "\n[providers.anthropic]\napi_key = '${NOT_SET}'\n";
    let project = Project::new(&file);
    let mut mcp = Running::ready(project.mcp(&[])).await;
    mcp.close_stdin();
    mcp.exits_with(Some(0)).await;
}

#[tokio::test]
async fn a_server_that_fails_or_dies_is_named_with_its_last_output_and_the_others_go_on() {
    let broken = "mcp.broken = ['sh', '-c', 'echo no such flag >&2; exit 3']\nmcp.absent = ['no-such-program']\n\
                  mcp.twice = ['/mnt/mcp/node', '/mnt/probe.cjs', 'count']";
    let project = Project::new(&config(Engine::Bubblewrap, &[FS, PROBE, broken]));
    let mut mcp = Running::ready(project.mcp(&[])).await;
    for words in [
        "`broken` failed: it ended (exit status: 3). Its last output:\nno such flag",
        "`absent` failed: cannot run `no-such-program`",
        "`twice` failed: it has two tools named `count`",
    ] {
        assert!(mcp.said.contains(words), "{}", mcp.said);
    }
    for tool in ["probe__die", "probe__count"] {
        let text = mcp.text(tool, json!({})).await;
        assert!(text.contains("`probe` failed") && text.ends_with("the probe gives up"), "{text}");
    }
    mcp.wait_for("the probe gives up").await;
    assert_eq!(mcp.text("fs__list_directory", json!({"path": "/workspace"})).await, "[FILE] moorage.toml");
}

#[tokio::test]
async fn a_start_that_cannot_work_says_why() {
    for (servers, args, cause) in [
        ("", &[][..], "no MCP servers"),
        ("mcp.a__b = ['true']", &[], "could clash"),
        ("mcp.a = ['false']", &[], "no MCP server could start"),
        (PROBE, &["--image", "nope"], "no image `nope`"),
        (PROBE, &["--workspace", "nowhere"], "not a directory"),
        (PROBE, &["--workspace", ".."], "data directory"),
        (PROBE, &["--attach", "nobody"], "no session \"nobody\""),
    ] {
        let project = Project::new(&config(Engine::Bubblewrap, &[servers]));
        let mut mcp = Running::spawn(project.mcp(args));
        mcp.exits_with(Some(1)).await;
        assert!(mcp.said.contains(cause), "{}", mcp.said);
    }
}
