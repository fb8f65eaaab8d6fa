//! The baselines: Claude Code driven directly, with no sandbox, no mod and no gateway.

use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use moorage_runner::claude_code_switches as switches;
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::watch;

use crate::figures::rest;
use crate::support::{Model, PROVIDER_KEY, claude, within};

#[derive(Clone, Copy, PartialEq)]
pub enum Switches {
    /// Those with which the gateway starts the CLI in a sandbox that has no network.
    Gateway,
    /// Only those that it needs to run unattended and offline.
    Default,
}

struct Home {
    dir: TempDir,
    arguments: Vec<String>,
    env: Vec<(&'static str, String)>,
}

impl Home {
    fn new(model: &Model) -> Self {
        Self::with(model, Switches::Gateway)
    }

    fn with(model: &Model, chosen: Switches) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().display().to_string();
        let state = json!({
            "hasCompletedOnboarding": true,
            "projects": {&path: {"hasTrustDialogAccepted": true}},
            "customApiKeyResponses": {"approved": [&PROVIDER_KEY[PROVIDER_KEY.len() - 20..]]},
        });
        std::fs::write(dir.path().join(".claude.json"), state.to_string()).unwrap();
        let mut arguments = vec!["--dangerously-skip-permissions".to_owned()];
        let mut fixed = vec![
            ("ANTHROPIC_API_KEY", PROVIDER_KEY),
            ("PATH", "/usr/bin:/bin"),
            ("LANG", "C.UTF-8"),
            ("IS_SANDBOX", "1"),
            ("DISABLE_AUTOUPDATER", "1"),
            ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
        ];
        if chosen == Switches::Gateway {
            fixed.extend(switches::VARIABLES);
            fixed.push(("CLAUDE_CODE_CERT_STORE", "bundled"));
            arguments.extend(["--strict-mcp-config", "--setting-sources=user"].map(String::from));
            arguments.push(format!("--disallowedTools={}", switches::DISABLED_TOOLS));
            arguments.push(format!("--settings={}", switches::settings()));
        }
        let mut env = Vec::from_iter(fixed.into_iter().map(|(name, value)| (name, value.to_owned())));
        env.extend([("HOME", path.clone()), ("CLAUDE_CONFIG_DIR", path), ("ANTHROPIC_BASE_URL", model.url())]);
        Self { dir, arguments, env }
    }

    fn command(&self) -> Command {
        let mut command = Command::new(claude());
        command.env_clear().envs(self.env.clone()).current_dir(&self.dir).args(&self.arguments).kill_on_drop(true);
        command
    }

    fn print_mode(&self) -> Command {
        let mut command = self.command();
        command.arg("-p").stdout(Stdio::piped());
        command
    }
}

/// One whole run of `claude -p`.
pub async fn once(model: &Model) {
    let home = Home::new(model);
    let output = home.print_mode().arg("hello").stdin(Stdio::null()).output().await.unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("hello"), "{output:?}");
}

/// A conversation that has had one turn, and has no process.
pub struct Stored(Home);

impl Stored {
    pub async fn new(model: &Model) -> Self {
        let stored = Self(Home::new(model));
        stored.run(&["hello"]).await;
        stored
    }

    /// One whole run of `claude --continue -p`.
    pub async fn go_on(&self) {
        self.run(&["--continue", "again"]).await;
    }

    async fn run(&self, arguments: &[&str]) {
        let output = self.0.print_mode().args(arguments).stdin(Stdio::null()).output().await.unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("You said"), "{output:?}");
    }
}

/// The CLI in a terminal of the size that a session's has.
pub struct Pty {
    keys: tokio::net::unix::pipe::Sender,
    screen: watch::Receiver<vt100::Parser>,
    pub child: Child,
    home: Home,
}

impl Pty {
    pub async fn start(model: &Model) -> Self {
        let (home, rows, columns) = (Home::new(model), 50, 160);
        let (pty, tty) = moorage_runner::pty::open(rows, columns).unwrap();
        let child = tty.spawn(tty.attach(home.command()).unwrap()).unwrap();
        let (mut output, keys) = (pty.reader().unwrap(), pty.writer().unwrap());
        let parser = vt100::Parser::new(rows.try_into().unwrap(), columns.try_into().unwrap(), 0);
        let (shown, screen) = watch::channel(parser);
        tokio::spawn(async move {
            let mut buffer = vec![0; 16 << 10];
            while let Ok(count @ 1..) = output.read(&mut buffer).await {
                shown.send_modify(|parser| parser.process(&buffer[..count]));
            }
        });

        let status = home.dir.path().join(format!("sessions/{}.json", child.id().unwrap()));
        let ready = async {
            while !std::fs::read_to_string(&status).is_ok_and(|status| status.contains("\"idle\"")) {
                rest(4).await;
            }
        };
        within("the CLI to start", ready).await;
        Self { keys, screen, child, home }
    }

    /// Ends when the screen has the end of the reply, which must be `You said: TEXT`.
    pub async fn turn(&mut self, text: &str) {
        self.submit(text, text).await;
    }

    pub async fn turn_with_image(&mut self, text: &str, png: &[u8]) {
        let name = format!("{}.png", fastrand::u64(..));
        std::fs::write(self.home.dir.path().join(&name), png).unwrap();
        self.submit(&format!("@{name} {text}"), text).await;
    }

    async fn submit(&mut self, prompt: &str, echoed: &str) {
        self.keys.write_all(format!("\x1b[200~{prompt}\x1b[201~\r").as_bytes()).await.unwrap();
        let end = format!("You said: {echoed}");
        let has_reply = |parser: &vt100::Parser| parser.screen().contents().contains(&end);
        within("the reply on the screen", self.screen.wait_for(has_reply)).await.unwrap();
    }
}

/// The CLI kept alive with `stream-json` on pipes.
pub struct Pipes {
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    pub child: Child,
    _home: Home,
}

impl Pipes {
    pub fn start(model: &Model, switches: Switches) -> Self {
        let home = Home::with(model, switches);
        let formats =
            ["--input-format=stream-json", "--output-format=stream-json", "--verbose", "--include-partial-messages"];
        let mut child = home.print_mode().args(formats).stdin(Stdio::piped()).spawn().unwrap();
        let (input, output) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
        Self { input, output, child, _home: home }
    }

    /// Ends with the last event of the model's last message.
    pub async fn turn(&mut self, content: impl serde::Serialize) {
        let line = json!({"type": "user", "message": {"role": "user", "content": content}});
        self.input.write_all(format!("{line}\n").as_bytes()).await.unwrap();
        self.line_with(&[r#""type":"message_delta""#, r#""stop_reason":"end_turn""#]).await;
        self.line_with(&[r#""type":"message_stop""#]).await;
    }

    pub async fn turn_with_image(&mut self, text: &str, png: &[u8]) {
        let source = json!({"type": "base64", "media_type": "image/png", "data": BASE64_STANDARD.encode(png)});
        self.turn(json!([{"type": "image", "source": source}, {"type": "text", "text": text}])).await;
    }

    /// Waits until the CLI has closed the turn.
    pub async fn result(&mut self) {
        self.line_with(&[r#""type":"result""#]).await;
    }

    async fn line_with(&mut self, parts: &[&str]) {
        loop {
            let line = within("a line", self.output.next_line()).await.unwrap().unwrap();
            if parts.iter().all(|part| line.contains(part)) {
                return;
            }
        }
    }
}
