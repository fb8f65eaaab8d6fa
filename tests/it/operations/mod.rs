//! Backups, PostgreSQL, reloads, traces and the report on the disk.

mod backup;
mod disk;
mod network_file_system;
#[cfg(feature = "cluster")]
mod postgres;
mod reload;
#[cfg(feature = "otel")]
mod traces;

use serde_json::json;

use crate::support::{Client, Gateway};

/// Runs a line as the next turn of a named shell session, and gives what it printed.
async fn shell(client: &Client, name: &str, line: &str) -> String {
    client.conversation("shell").ask(line).session(name).await.ok().text().trim().to_owned()
}

async fn spawn(client: &Client, profile: &str, name: &str) -> String {
    client.post("/sessions", json!({"profile": profile, "name": name})).await.ok()["id"].as_str().unwrap().to_owned()
}

/// The stdout and then the stderr of a command that must end with this code.
async fn run(gateway: &Gateway, args: &[&str], code: i32) -> String {
    let output = gateway.run(args).await;
    assert_eq!(output.status.code(), Some(code), "{args:?}: {output:?}");
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}
