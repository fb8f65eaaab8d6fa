//! Roles, commands, files, keys, approvals and metrics.

mod approvals;
mod chat;
mod commands;
mod copying;
mod costs;
mod examples;
mod files;
mod key_changes;
mod keys;
mod links;
mod operations;
pub mod person;
mod recipes;
mod roles;
mod routes;
mod sign_in;
mod terminal;
mod typing;
mod waiting;

use std::process::{Output, Stdio};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader};
use tokio::process::Child;

use crate::support::{Client, Gateway, Request, Response, within};

/// Makes a named session, and gives its id.
async fn spawn(client: &Client, profile: &str, name: &str) -> String {
    string(&client.post("/sessions", json!({"profile": profile, "name": name})).await.ok()["id"])
}

/// The next turn of a named session.
fn turn(client: &Client, profile: &str, name: &str, text: &str) -> Request {
    client.conversation(profile).ask(text).session(name)
}

/// A request to a signed link, as someone without a key makes it.
fn follow(gateway: &Gateway, method: reqwest::Method, url: &str) -> Request {
    let path = url.strip_prefix(&gateway.url).unwrap_or_else(|| panic!("{url} is not the gateway's"));
    gateway.request(method, path).without_header("authorization")
}

/// The stdout of a command that must succeed.
async fn printed(gateway: &Gateway, args: &[&str]) -> String {
    let output = gateway.run(args).await;
    assert!(output.status.success(), "{args:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

async fn printed_json(gateway: &Gateway, args: &[&str]) -> Value {
    printed(gateway, &[args, &["--json"]].concat()).await.parse().unwrap()
}

/// The stderr of a command that must fail with this code.
async fn refused(gateway: &Gateway, args: &[&str], code: i32) -> String {
    let output = gateway.run(args).await;
    assert_eq!(output.status.code(), Some(code), "{args:?}: {output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// Starts a command whose output the test reads.
fn started(gateway: &Gateway, args: &[&str]) -> Child {
    gateway.command(args).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Reads on to the first line with `text`, and nothing beyond it.
async fn read_to(stream: &mut Option<impl AsyncRead + Unpin>, text: &str) {
    let mut lines = BufReader::with_capacity(1, stream.as_mut().unwrap()).lines();
    while !within(text, lines.next_line()).await.unwrap().expect(text).contains(text) {}
}

/// The exit code, and what is left of stdout and stderr.
async fn ended(command: Child) -> (i32, String, String) {
    let Output { status, stdout, stderr } = within("the command", command.wait_with_output()).await.unwrap();
    (status.code().unwrap(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

async fn run_with_input(gateway: &Gateway, args: &[&str], input: &[u8]) -> Output {
    let mut command = gateway.command(args);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).await.unwrap();
    within("the command", child.wait_with_output()).await.unwrap()
}

#[track_caller]
fn string(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("not a string: {value}")).to_owned()
}

fn names(list: &Response) -> Vec<String> {
    list.data().iter().map(|item| string(&item["name"])).collect()
}
