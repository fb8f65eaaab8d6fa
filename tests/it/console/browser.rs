//! The page in real Chromium, with the real Claude Code. The scripts in `tests/console/` hold the browser's side.

use std::process::Stdio;

use serde_json::json;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use super::replies;
use crate::repos::gitea::{GITEA, Repository};
use crate::support::{Gateway, PATIENCE, Setup, cache};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/console");

/// A script prints `kill` or `start` to have that done to the gateway, and reads a line once it is.
async fn browse(gateway: &mut Gateway, script: &str, env: &[(&str, &str)]) {
    let installed = cache().join("console");
    assert!(installed.join("node_modules/axe-core").exists(), "The tools are not installed; run tests/console/setup");
    gateway.model.script(replies::script());
    let mut node = Command::new("node");
    node.arg(format!("{SCRIPTS}/{script}.cjs")).stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
    node.env("NODE_PATH", installed.join("node_modules")).env("HOME", gateway.dir()).envs(env.iter().copied());
    let mut node =
        node.env("MOORAGE_URL", &gateway.url).env("MOORAGE_API_KEY", &gateway.key).spawn().expect("no Node.js");
    let (mut answers, mut orders) = (node.stdin.take().unwrap(), BufReader::new(node.stdout.take().unwrap()).lines());
    let serve = async {
        while let Some(order) = orders.next_line().await.unwrap() {
            match order.as_str() {
                "kill" => gateway.kill(),
                "start" => gateway.restart().await,
                _ => panic!("the script printed {order:?}"),
            }
            answers.write_all(b"done\n").await.unwrap();
        }
        node.wait().await.unwrap()
    };
    let status = tokio::time::timeout(5 * PATIENCE, Box::pin(serve)).await.expect("the browser hangs");
    assert!(status.success(), "{script}.cjs failed, and has printed why");
}

#[tokio::test]
async fn a_conversation_is_rendered_safely_steered_and_sent_once_and_outlives_the_gateway() {
    let setup = Setup::new();
    let port = setup.model.address.port();
    let env = format!("env.TARGETS = '127.0.0.1:{port} localhost:{port}'");
    let setup = setup.config(&format!("[profiles.online]\nnetwork = ['127.0.0.1:{port}']\n{env}"));
    browse(&mut setup.start().await, "conversation", &[]).await;
}

#[tokio::test]
async fn an_agents_work_is_reviewed_edited_rewound_forked_and_pushed_as_a_pull_request() {
    let repo = Repository::with(&format!("cp {SCRIPTS}/tides/* ."));
    browse(&mut GITEA.setup("").start().await, "review", &[("REPOSITORY", &repo.url)]).await;
    assert_eq!(repo.api("pulls/1")["title"], "Wrap the tides at midnight");
    assert!(repo.sh("git fetch -q; git show origin/moorage/coder-anna:tides.py").contains("% DAY"));
}

#[tokio::test]
async fn sessions_that_need_someone_stand_out_and_approvals_are_answered_also_on_a_phone() {
    let config = "sessions.stale = '3s'\nprofiles.careful.approvals = 'ask'\nprofiles.lead.delegates = ['shell']";
    browse(&mut Gateway::with(config).await, "fleet", &[]).await;
}

#[tokio::test]
async fn files_and_terminals_follow_the_agent_and_no_upload_is_lost_or_replaces_a_file_unasked() {
    browse(&mut Gateway::start().await, "workspace", &[]).await;
}

#[tokio::test]
async fn many_sessions_are_searched_a_long_one_comes_in_pages_and_keys_and_costs_are_managed() {
    let mut gateway = crate::support::Setup::sqlite().start().await;
    gateway.post("/sessions", json!({"profile": "shell", "name": "long", "prompt": "echo albatross"})).await.ok();
    gateway.wait_for_event("long", |frame| frame.json["type"] == "result").await;
    gateway.act("long", "stop").await;
    gateway.kill();
    let mut db = SqliteConnectOptions::new().filename(gateway.data_dir().join("moorage.db")).connect().await.unwrap();
    let fill = std::fs::read_to_string(format!("{SCRIPTS}/crowd.sql")).unwrap();
    sqlx::raw_sql(AssertSqlSafe(fill)).execute(&mut db).await.unwrap();
    db.close().await.unwrap();
    gateway.restart().await;
    browse(&mut gateway, "crowd", &[]).await;
}
