//! A project with real MCP servers, and `moorage mcp` as a client sees it.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStderr, ChildStdout, Command};

use crate::sandbox::engines::{BASE_IMAGE, Engine};
use crate::support::{ADMIN_KEY, Gateway, MOORAGE, Setup, cache, postgres, within};

pub const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mcp");
pub const FS: &str = r#"mcp.fs = ["/mnt/mcp/node", "/mnt/mcp/node_modules/.bin/mcp-server-filesystem", "/workspace"]"#;
pub const PROBE: &str =
    r#"mcp.probe = { command = "/mnt/mcp/node", args = ["/mnt/probe.cjs"], env = { GREETING = ", ahoy" } }"#;

/// What a sandbox needs of the host in order to run those.
pub fn mounts() -> Vec<(PathBuf, &'static str)> {
    let installed = cache().join("mcp");
    assert!(installed.join("installed.json").exists(), "the filesystem server is not installed; run tests/mcp/setup");
    let mut mounts = vec![(installed, "/mnt/mcp"), (Path::new(SCRIPTS).join("probe.cjs"), "/mnt/probe.cjs")];
    // Debian's Node.js keeps parts of itself there.
    let parts = Path::new("/usr/share/nodejs");
    mounts.extend(parts.exists().then(|| (parts.into(), "/usr/share/nodejs")));
    mounts
}

/// A config file whose default profile has these servers: through the image `base`, where there are images.
pub fn config(engine: Engine, servers: &[&str]) -> String {
    let mounts = mounts().into_iter().map(|(source, target)| format!("{{ source = {source:?}, target = {target:?} }}"));
    let (mounts, servers) = (mounts.collect::<Vec<_>>().join(", "), servers.join("\n"));
    let image = match engine {
        Engine::Bubblewrap => String::new(),
        _ => format!("image = 'base'\n[images.base]\nname = {BASE_IMAGE:?}\n"),
    };
    format!("{}[profiles.claude-code]\nmounts = [{mounts}]\n{image}{servers}\n", engine.toml())
}

/// A repository with its own config file, on a machine with no gateway and no provider.
pub struct Project {
    dir: TempDir,
    database: Option<postgres::Database>,
}

impl Project {
    pub fn new(config: &str) -> Self {
        let dir = tempfile::Builder::new().prefix("moorage-").tempdir().unwrap();
        let project = Self { dir, database: postgres::is_default().then(postgres::Database::new) };
        std::fs::create_dir(project.workspace()).unwrap();
        std::fs::write(project.workspace().join("moorage.toml"), config).unwrap();
        project
    }

    pub fn workspace(&self) -> PathBuf {
        self.dir.path().join("repository")
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    /// Starts a gateway on the same data.
    pub async fn gateway(&self) -> Gateway {
        let database = self.database.as_ref().map(|database| format!("database = '{}'", database.url));
        Setup::sqlite().config(&database.unwrap_or_default()).data_dir(self.data_dir()).start().await
    }

    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.dir.path());
        command.env("MOORAGE_DATA_DIR", self.data_dir()).env("MOORAGE_API_KEY", ADMIN_KEY);
        command.envs(self.database.iter().map(|database| ("MOORAGE_DATABASE", &database.url)));
        command.env("PYTHONDONTWRITEBYTECODE", "1").current_dir(self.workspace()).kill_on_drop(true);
        command
    }

    pub fn mcp(&self, args: &[&str]) -> Command {
        let mut command = self.program(MOORAGE);
        command.args(["mcp", "--config", "moorage.toml"]).args(args);
        command
    }

    /// Runs the official Python client against a URL or a command.
    pub async fn check_with_python(&self, server: &[&str]) {
        let mut client = self.program(cache().join("clients/python/bin/python"));
        let output = within("the client", client.arg(format!("{SCRIPTS}/client.py")).args(server).output()).await;
        let output = output.expect("the Python client is not installed; run tests/clients/setup");
        assert!(output.status.success(), "the client failed:\n{}", String::from_utf8_lossy(&output.stderr));
    }
}

/// Runs the engine's own command line, and gives what it printed.
pub async fn engine_says(engine: Engine, args: &[&str]) -> String {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/engines"));
    let output = within("the engine", command.arg(format!("{engine:?}").to_lowercase()).args(args).output()).await;
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

pub async fn has_container(engine: Engine, session: &str) -> bool {
    !engine_says(engine, &["ps", "-aq", "--filter", &format!("label=moorage.session={session}")]).await.is_empty()
}

pub fn initialize() -> Value {
    let client = json!({"name": "test", "version": "1"});
    json!({"jsonrpc": "2.0", "id": 0, "method": "initialize",
        "params": {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}})
}

pub fn initialized() -> Value {
    json!({"jsonrpc": "2.0", "method": "notifications/initialized"})
}

pub fn call(tool: &str, arguments: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}})
}

/// One `moorage mcp`. Dropping it asks it to clean up.
pub struct Running {
    child: Child,
    stdout: Lines<BufReader<ChildStdout>>,
    stderr: Lines<BufReader<ChildStderr>>,
    /// Its stderr so far.
    pub said: String,
    greeted: bool,
}

impl Running {
    pub fn spawn(mut command: Command) -> Self {
        let command = command.kill_on_drop(false).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap()).lines();
        let stderr = BufReader::new(child.stderr.take().unwrap()).lines();
        Self { child, stdout, stderr, said: String::new(), greeted: false }
    }

    pub async fn ready(command: Command) -> Self {
        let mut running = Self::spawn(command);
        running.wait_for("ready: ").await;
        running
    }

    pub async fn wait_for(&mut self, text: &str) {
        while !self.said.contains(text) {
            let line = within(text, self.stderr.next_line()).await.unwrap();
            let line = line.unwrap_or_else(|| panic!("it ended without saying {text:?}:\n{}", self.said));
            self.said.extend([&line, "\n"]);
        }
    }

    /// The word of its stderr that follows `text`.
    pub fn word_after(&self, text: &str) -> String {
        self.said.split_once(text).unwrap().1.split_whitespace().next().unwrap().to_owned()
    }

    pub fn session(&self) -> String {
        self.word_after("session ")
    }

    pub async fn send(&mut self, message: Value) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{message}\r\n").as_bytes()).await.unwrap();
    }

    /// The next answer. Whatever else is on stdout must be a message too.
    pub async fn answer(&mut self) -> Value {
        loop {
            let line = within("an answer", self.stdout.next_line()).await.unwrap().expect("stdout has ended");
            let message: Value = serde_json::from_str(&line).unwrap();
            assert_eq!(message["jsonrpc"], "2.0");
            if message.get("id").is_some() {
                return message;
            }
        }
    }

    /// Calls a tool, and gives the text of its result.
    pub async fn text(&mut self, tool: &str, arguments: Value) -> String {
        if !std::mem::replace(&mut self.greeted, true) {
            self.send(initialize()).await;
            self.answer().await;
            self.send(initialized()).await;
        }
        self.send(call(tool, arguments)).await;
        let answer = self.answer().await;
        answer["result"]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{answer}")).to_owned()
    }

    pub fn close_stdin(&mut self) {
        self.child.stdin = None;
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = self.child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            kill_process(pid, signal).unwrap();
        }
    }

    /// Waits for its end, with stdin as it is, and checks its code.
    pub async fn exits_with(&mut self, code: Option<i32>) {
        while let Some(line) = within("it to end", self.stderr.next_line()).await.unwrap() {
            self.said.extend([&line, "\n"]);
        }
        assert_eq!(within("it to end", self.child.wait()).await.unwrap().code(), code, "{}", self.said);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.signal(Signal::TERM);
        for _ in 0..500 {
            if !matches!(self.child.try_wait(), Ok(None)) {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }
}
