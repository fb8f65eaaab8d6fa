//! Data directories of earlier releases open whole.
//!
//! `MAKE_FIXTURE=N cargo test --all-features --test it stored -- --test-threads 1` adds format N from this build:
//! `data-N.tar.gz` is a data directory, and `cluster-N.tar.gz` is the same data in PostgreSQL and a bucket. None is ever
//! made again or removed.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use flate2::Compression;
use serde_json::{Value, json};
use sqlx::ConnectOptions;
use sqlx::sqlite::SqliteConnectOptions;

use super::{printed, shell};
use crate::openai::files::upload;
use crate::support::{Client, Gateway, Reply, Setup};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
/// What the clients of the fixture's gateway knew.
const CLIENTS: &str = "clients.json";

pub async fn integrity(data_dir: &Path) -> String {
    let mut connection = SqliteConnectOptions::new().filename(data_dir.join("moorage.db")).connect().await.unwrap();
    sqlx::query_scalar("PRAGMA integrity_check").fetch_one(&mut connection).await.unwrap()
}

/// Every session with its turns and events.
async fn everything(client: &Client) -> Value {
    let mut all = Vec::new();
    for session in client.sessions().await {
        let id = session["id"].as_str().unwrap();
        let mut stream = client.get(&format!("/sessions/{id}/events?follow=false")).stream().await;
        while stream.next().await.is_some() {}
        let events: Vec<_> = stream.seen.iter().map(|frame| frame.json.clone()).collect();
        all.push(json!({"turns": client.turns(id).await, "events": events, "session": session,
            "diff": client.get(&format!("/sessions/{id}/diff")).await.body()}));
    }
    all.into()
}

/// A later release may show more, but nothing less and nothing else.
fn assert_within(old: &Value, new: &Value, path: &str) {
    match (old, new) {
        (Value::Object(old), _) => {
            old.iter().for_each(|(key, old)| assert_within(old, &new[key], &format!("{path}.{key}")))
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| assert_within(old, new, &format!("{path}[]")));
        }
        _ => assert_eq!(old, new, "at {path}"),
    }
}

/// Makes one of each thing that is stored beside sessions. Returns the routes that show them, with their answers.
async fn make_resources(gateway: &Gateway) -> Value {
    let create =
        async |route: &str, body| format!("{route}/{}", gateway.post(route, body).await.ok()["id"].as_str().unwrap());
    let file = upload(gateway, "a.json", br#"{"kept": true}"#, &[]).await.ok().json;
    let conversation =
        create("/v1/conversations", json!({"items": [{"role": "developer", "content": "A rule."}]})).await;
    let turn = json!({"model": "shell", "input": "echo listed", "conversation": conversation.rsplit('/').next()});
    gateway.post("/v1/responses", turn).await.ok();
    let vault = create("/v1/vaults", json!({"name": "team"})).await;
    let auth = json!({"type": "static_bearer", "mcp_server_url": "https://mcp.invalid/", "token": "not-a-real-token"});
    let routes = [
        format!("/v1/files/{}/content", file["id"].as_str().unwrap()),
        format!("{conversation}/items"),
        create(&format!("{vault}/credentials"), json!({"name": "token", "auth": auth})).await,
        create("/v1/agents", json!({"model": "claude-code", "instructions": "Be brief."})).await,
    ];
    let mut answers = json!({});
    for route in routes {
        answers[&route] = gateway.get(&route).await.ok().json;
    }
    answers
}

async fn make(archive: &Path) {
    let mut gateway = Gateway::start().await;
    let key = gateway.new_key("team").await;
    let (shell, _) = shell(&key, "echo kept > f; echo é").await;
    // A history that is stored by reference. The shell keeps no copy of it.
    let mut large = gateway.conversation("shell");
    large.add("user", "é".repeat(1100 << 10)).add("assistant", "noted").say("true").await;
    gateway.model.push([Reply::bash("echo tool-$((40 + 2)) | tee f"), Reply::says("Made.")]);
    let mut chat = gateway.conversation("claude-code").field("user", json!("u"));
    chat.say("one").await;
    let mut edited = chat.clone();
    chat.say("two").await;
    edited.say("edited").await;
    let response = gateway.post("/v1/responses", json!({"model": "shell", "input": "echo stored > f"})).await.ok().json;
    let git = |arguments: &[&str]| {
        assert!(Command::new("git").args(arguments).current_dir(gateway.dir()).status().unwrap().success())
    };
    git(&["init", "-q", "app"]);
    git(&["-C", "app", "remote", "add", "origin", "https://git.invalid/team/app.git"]);
    let spawn = ["spawn", "app", "-p", "shell", "--repo", "app", "--author", "Team <team@example.com>"];
    assert!(gateway.run(&spawn).await.status.success());
    gateway.conversation("shell").ask("echo 1 > f; echo log > .gitignore; touch log").session("app").await.ok();
    let resources = make_resources(&gateway).await;
    for session in gateway.sessions().await {
        gateway.act(session["id"].as_str().unwrap(), "stop").await;
    }
    let clients = json!({"key": key.key, "shell": shell.messages, "chats": [chat.messages, edited.messages],
        "response": response, "resources": resources, "everything": everything(&gateway).await});
    gateway.terminate();
    gateway.exited().await;
    std::fs::write(gateway.data_dir().join(CLIENTS), clients.to_string()).unwrap();
    // The agent's own files are in its maker's format and words. Without them, its context must come from our record.
    for session in std::fs::read_dir(gateway.data_dir().join("sessions")).unwrap() {
        let _ = std::fs::remove_dir_all(session.unwrap().path().join("home/.claude"));
    }
    let parts = ["sessions", "values", "checkpoints", "files", "vault.key", "moorage.db", CLIENTS];
    pack(gateway.data_dir(), &parts, archive);
}

fn pack(directory: &Path, parts: &[&str], archive: &Path) {
    let mut tar =
        tar::Builder::new(flate2::write::GzEncoder::new(File::create_new(archive).unwrap(), Compression::best()));
    tar.follow_symlinks(false);
    tar.mode(tar::HeaderMode::Deterministic);
    for (part, path) in parts.iter().map(|part| (part, directory.join(part))) {
        if path.is_dir() { tar.append_dir_all(part, path) } else { tar.append_path_with_name(path, part) }.unwrap();
    }
    tar.into_inner().unwrap().finish().unwrap();
}

/// The path of the fixture that `MAKE_FIXTURE` asks for.
fn new_fixture(prefix: &str) -> Option<PathBuf> {
    Some(Path::new(FIXTURES).join(format!("{prefix}{}.tar.gz", std::env::var("MAKE_FIXTURE").ok()?)))
}

fn fixtures(prefix: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(FIXTURES).unwrap().flatten();
    let chosen = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let archives: Vec<_> = chosen.map(|entry| entry.path()).collect();
    assert!(!archives.is_empty());
    archives
}

/// Returns what the clients knew.
fn unpack(archive: &Path, directory: &Path) -> Value {
    tar::Archive::new(flate2::read::GzDecoder::new(File::open(archive).unwrap())).unpack(directory).unwrap();
    serde_json::from_slice(&std::fs::read(directory.join(CLIENTS)).unwrap()).unwrap()
}

async fn check(setup: Setup, clients: &Value) {
    let gateway = setup.start().await;
    assert_within(&clients["everything"], &everything(&gateway).await, "");
    for (route, answer) in clients["resources"].as_object().into_iter().flatten() {
        assert_within(answer, &gateway.get(route).await.ok().json, route);
    }

    let found = async |query: &str| gateway.get(&format!("/sessions?{query}")).await.data();
    let made = found("q=made+two&outcome=completed").await;
    assert_eq!(Vec::from_iter(made.iter().map(|session| &session["title"])), ["one"], "old turns are indexed");
    assert!(gateway.sessions().await.iter().all(|session| session["title"].is_string()));

    let shell_key = gateway.with_key(clients["key"].as_str().unwrap());
    let mut shell = shell_key.conversation("shell");
    shell.messages = clients["shell"].as_array().unwrap().clone();
    let reply = shell.say("cat f; echo more >> f").await;
    assert_eq!(printed(&reply), "kept");
    let diff = shell_key.get(&format!("/sessions/{}/diff", reply.session())).await.body();
    assert!(diff.ends_with("kept\n+more\n"), "checkpoints begin with the next turn at the latest: {diff}");
    for (history, second) in clients["chats"].as_array().unwrap().iter().zip(["two", "edited"]) {
        let mut chat = gateway.conversation("claude-code").field("user", json!("u"));
        chat.messages = history.as_array().unwrap().clone();
        chat.say("three").await;
        let call = gateway.model.last_call();
        assert_eq!(call.user_texts(), ["one", second, "three"]);
        assert_eq!(call.all_tool_results()[0].text.trim(), "tool-42");
    }
    let id = clients["response"]["id"].as_str().unwrap();
    assert_within(
        &clients["response"],
        &gateway.get(&format!("/v1/responses/{id}")).unchecked().await.json,
        "response",
    );
    let next =
        gateway.post("/v1/responses", json!({"model": "shell", "input": "cat f", "previous_response_id": id})).await;
    assert!(next.ok().body().contains("stored"));
    let sessions = clients["everything"].as_array().unwrap().len();
    assert_eq!(gateway.sessions().await.len(), sessions, "every history found its own session");
}

#[tokio::test]
async fn each_fixture_opens_whole_and_its_conversations_go_on() {
    if let Some(archive) = new_fixture("data-") {
        make(&archive).await;
    }
    for archive in fixtures("data-") {
        let setup = Setup::sqlite();
        let clients = unpack(&archive, &setup.dir().join("data"));
        check(setup, &clients).await;
    }
}

#[cfg(feature = "cluster")]
mod on_a_cluster {
    use super::*;
    use crate::support::Bucket;

    const DUMP: &str = "database.sql";
    const OBJECTS: &str = "objects";
    /// Lists the objects, one to a line.
    const KEYS: &str = "keys.txt";

    /// Gives a gateway that has nothing of the data directory, its bucket, and what the clients knew.
    async fn migrated(archive: &Path) -> (Setup, Bucket, Value) {
        let bucket = Bucket::new().await;
        let setup = Setup::postgres().config(&bucket.config());
        let data = setup.dir().join("data");
        let clients = unpack(archive, &data);
        let output = setup.command(&["migrate"]).output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        std::fs::rename(&data, data.with_extension("old")).unwrap();
        (setup, bucket, clients)
    }

    async fn make_from(data: &Path, archive: &Path) {
        let ((setup, bucket, clients), parts) = (migrated(data).await, tempfile::tempdir().unwrap());
        let keys = bucket.keys().await;
        keys.iter().for_each(|key| bucket.download(key, &parts.path().join(OBJECTS).join(key)));
        // Only recent versions of psql know these commands.
        let is_portable = |line: &&str| !line.starts_with("\\restrict") && !line.starts_with("\\unrestrict");
        let dump = Vec::from_iter(setup.database().unwrap().dump().lines().filter(is_portable)).join("\n");
        for (name, content) in [(DUMP, dump), (KEYS, keys.join("\n")), (CLIENTS, clients.to_string())] {
            std::fs::write(parts.path().join(name), content).unwrap();
        }
        pack(parts.path(), &[DUMP, KEYS, OBJECTS, CLIENTS], archive);
    }

    #[tokio::test]
    async fn each_data_directory_is_whole_after_a_migration() {
        for archive in fixtures("data-") {
            let (setup, _, clients) = migrated(&archive).await;
            check(setup, &clients).await;
        }
    }

    #[tokio::test]
    async fn each_database_and_bucket_opens_whole() {
        if let Some((data, archive)) = new_fixture("data-").zip(new_fixture("cluster-")) {
            make_from(&data, &archive).await;
        }
        for archive in fixtures("cluster-") {
            let (bucket, parts) = (Bucket::new().await, tempfile::tempdir().unwrap());
            let (setup, clients) = (Setup::postgres().config(&bucket.config()), unpack(&archive, parts.path()));
            let read = |name| std::fs::read_to_string(parts.path().join(name)).unwrap();
            setup.database().unwrap().run(&read(DUMP));
            read(KEYS).lines().for_each(|key| bucket.upload(key, &parts.path().join(OBJECTS).join(key)));
            check(setup, &clients).await;
        }
    }
}
