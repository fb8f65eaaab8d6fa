//! `moorage forward`

use std::net::SocketAddr;
use std::process::Stdio;

use futures::{SinkExt, StreamExt};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, ChildStderr, Command};

use super::engines::Engine;
use super::{session, sh};
use crate::support::{Client, Gateway, cache, within};

/// Answers on port 3000 with all that it was sent, once that has ended. Every image that has git has Perl.
pub const ECHO_SERVER: &str = r#"perl -MIO::Socket::INET -e '
    $server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:3000", Listen => 200, ReuseAddr => 1) or die;
    exit if fork;
    undef $/;
    while ($client = $server->accept) { $all = <$client>; print $client $all; close $client }'"#;

pub struct Forward {
    child: Child,
    address: SocketAddr,
    stderr: Lines<BufReader<ChildStderr>>,
}

impl Forward {
    pub fn command(gateway: &Gateway, session: &str) -> Command {
        gateway.command(&["forward", session, "0:3000", "--json"])
    }

    pub async fn start(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stdout = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut stderr = BufReader::new(child.stderr.take().unwrap()).lines();
        let Some(line) = within("the address", stdout.next_line()).await.unwrap() else {
            panic!("the command failed: {:?}", stderr.next_line().await);
        };
        let address = line.parse::<Value>().unwrap()["address"].as_str().unwrap().parse().unwrap();
        Self { child, address, stderr }
    }

    /// Sends the bytes and the end of the stream, and gives what comes back.
    pub async fn exchange(&self, bytes: &[u8]) -> Vec<u8> {
        let (mut stream, mut answer) = (TcpStream::connect(self.address).await.unwrap(), Vec::new());
        stream.write_all(bytes).await.unwrap();
        stream.shutdown().await.unwrap();
        within("the answer", stream.read_to_end(&mut answer)).await.unwrap();
        answer
    }

    /// Opens a connection that the command cannot carry, and waits for these words on its stderr.
    async fn fails_with(&mut self, words: &str) {
        let _stream = TcpStream::connect(self.address).await.unwrap();
        self.says(words).await;
    }

    async fn says(&mut self, words: &str) {
        while !within(words, self.stderr.next_line()).await.unwrap().expect(words).contains(words) {}
    }

    async fn exit_code(&mut self) -> Option<i32> {
        within("the command to end", self.child.wait()).await.unwrap().code()
    }
}

async fn session_with_server(client: &Client) -> String {
    let id = session(client, "shell").await;
    sh(client, &id, ECHO_SERVER).await;
    id
}

on!(a_forwarded_port_carries_bytes_and_their_end_both_ways);
async fn a_forwarded_port_carries_bytes_and_their_end_both_ways(engine: Engine) {
    let gateway = Gateway::with(&engine.toml()).await;
    let owner = gateway.new_key("owner").await;
    let id = session_with_server(&owner).await;
    // As on another machine, the command has only the gateway's URL and a key.
    let mut command = Forward::command(&gateway, &id);
    command.env("MOORAGE_API_KEY", &owner.key).env_remove("MOORAGE_DATA_DIR").env_remove("MOORAGE_CONFIG");
    let forward = Forward::start(command).await;
    assert_eq!(forward.address.ip().to_string(), "127.0.0.1");
    let large: Vec<u8> = (0..=255).cycle().take(2 << 20).collect();
    assert!(forward.exchange(&large).await == large);
    // These are more connections than a session has at once.
    let answers = futures::future::join_all((0..100).map(|_| forward.exchange(b"ahoy"))).await;
    assert!(answers.iter().all(|answer| answer == b"ahoy"));
}

#[tokio::test]
async fn a_websocket_works_through_a_forwarded_port() {
    let python = cache().join("clients/python/lib");
    let gateway =
        Gateway::with(&format!("[profiles.shell]\nmounts = [{{ source = {python:?}, target = '/mnt/python' }}]")).await;
    let id = session(&gateway, "shell").await;
    let server = "import os\nfrom websockets.sync.server import serve\n\
                  server = serve(lambda socket: [socket.send(text.upper()) for text in socket], '127.0.0.1', 3000)\n\
                  os._exit(0) if os.fork() else server.serve_forever()";
    sh(&gateway, &id, &format!("PYTHONPATH=$(echo /mnt/python/*/site-packages) python3 -c \"{server}\"")).await;
    let forward = Forward::start(Forward::command(&gateway, &id)).await;
    let stream = TcpStream::connect(forward.address).await.unwrap();
    let handshake = tokio_tungstenite::client_async(format!("ws://{}/", forward.address), stream);
    let (mut socket, _) = within("the handshake", handshake).await.unwrap();
    for (sent, expected) in [("ebb", "EBB"), ("flood", "FLOOD")] {
        socket.send(sent.into()).await.unwrap();
        assert_eq!(within("a message", socket.next()).await.unwrap().unwrap().to_text().unwrap(), expected);
    }
}

#[tokio::test]
async fn a_session_stays_awake_while_it_is_forwarded_and_hibernates_afterwards() {
    let gateway = Gateway::with("sessions.idle = '1s'").await;
    let id = session(&gateway, "shell").await;
    let mut forward = Forward::start(Forward::command(&gateway, &id)).await;
    sh(&gateway, &id, ECHO_SERVER).await;
    gateway.wait_for_state(&session(&gateway, "shell").await, "stopped").await;
    assert_eq!(forward.exchange(b"awake").await, b"awake");
    kill_process(Pid::from_raw(forward.child.id().unwrap().cast_signed()).unwrap(), Signal::INT).unwrap();
    assert_eq!(forward.exit_code().await, Some(0));
    gateway.wait_for_state(&id, "stopped").await;
}

#[tokio::test]
async fn forwarding_outlasts_a_restart_and_a_stop_and_ends_with_the_session() {
    let mut gateway = Gateway::start().await;
    let id = session(&gateway, "shell").await;
    let mut forward = Forward::start(Forward::command(&gateway, &id)).await;
    forward.fails_with("Nothing accepts connections on port 3000").await;
    sh(&gateway, &id, ECHO_SERVER).await;

    gateway.restart().await;
    forward.says("forwarding resumes").await;
    assert_eq!(forward.exchange(b"restarted").await, b"restarted");

    gateway.act(&id, "stop").await;
    forward.fails_with("The session has stopped").await;
    let keepalive = reqwest::Client::new().get(format!("{}/sessions/{id}/keepalive?wake=false", gateway.url));
    let keepalive = keepalive.bearer_auth(&gateway.key).headers(moorage_link::websocket::request_headers());
    assert_eq!(keepalive.send().await.unwrap().status(), 404);
    assert_eq!(gateway.session(&id).await["state"], "stopped");
    sh(&gateway, &id, ECHO_SERVER).await;
    assert_eq!(forward.exchange(b"woken").await, b"woken");

    gateway.delete(&format!("/sessions/{id}")).await.ok();
    forward.fails_with("error: ").await;
    assert_eq!(forward.exit_code().await, Some(4));
}

#[tokio::test]
async fn a_port_or_session_that_cannot_be_forwarded_is_named() {
    let gateway = Gateway::start().await;
    gateway.post("/sessions", json!({"profile": "shell", "name": "s"})).await.ok();
    let taken = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mapping = format!("{}:3000", taken.local_addr().unwrap().port());
    for (session, port, code, words) in [
        ("s", "0", 2, "from 1 to 65535"),
        ("s", "80:http", 2, "LOCAL:PORT"),
        ("s", &mapping, 1, "0:3000 for any free one"),
        ("nobody", "0:3000", 4, "nobody"),
    ] {
        let output = gateway.run(&["forward", session, port]).await;
        assert!(
            output.status.code() == Some(code) && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }
    gateway.get("/sessions/s/ports/0").await.fails(400, "invalid_request");
    assert!(gateway.get("/sessions/s/ports/3000").await.fails(400, "invalid_request").contains("WebSocket"));
}
