//! Starts the Claude Code CLI without any dialogs, and detects when it is ready for input.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{fs, io};

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::place;
use moorage_protocol::turn::Settings;
use moorage_protocol::wire::{Agent, Transport};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::sync::mpsc;

use super::keys;
use super::load::Loader;
use super::prompts::{PromptHandoff, Prompts};
use super::server::{self, Signal};
use super::switches::{self, DISABLED_TOOLS, VARIABLES};
use super::transcript::Transcript;
use crate::agents::instruction_file;
use crate::agents::piped::{self, DUMMY_KEY};
use crate::context::DriverContext;
use crate::home::{self, unwritable};
use crate::keyboard::Keyboard;
use crate::loopback::Loopback;
use crate::model::{ModelClient, ServerInfo};
use crate::terminal::{Streams, Terminal};

/// What the runner pastes in place of a prompt. Viewers may see it for a moment.
const PLACEHOLDER: &str = "…";
/// The start of what it writes to a pipe in place of a prompt.
const INLINE_PREFIX: &str = "moorage-turn-";
/// The mod is kept outside the home, because the CLI writes a megabyte of type declarations into its directory.
const MOD_DIR: &str = "/tmp/.moorage-mod";
const MAX_INLINE_BYTES: usize = 2 << 10;
const START_LIMIT: Duration = Duration::from_secs(120);
/// How long the CLI gets to accept a pasted prompt. It normally needs some tens of milliseconds.
const PASTE_LIMIT: Duration = Duration::from_secs(20);
/// The CLI is assumed to be in a dialog if it has printed something and then waited for keys this long without becoming
/// ready.
const DIALOG_AFTER: Duration = Duration::from_secs(3);

/// An MCP server's name and URL.
type Server = (&'static str, String);

/// How much a CLI process has been used.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Started,
    /// The process is running, or has run, only the empty warm-up turn, which the model never sees.
    WarmUp,
    Used,
}

/// A running Claude Code process.
pub struct Process {
    pub terminal: Terminal,
    pub transcript: Transcript,
    pub signals: mpsc::Receiver<Signal>,
    pub prompts: Prompts,
    pub loader: Loader,
    /// The model with which it was started, unless that is its default.
    pub model: Option<String>,
    pub stage: Stage,
    /// The workspace's instructions as they were when it started.
    pub instructions: Vec<Option<String>>,
    /// Whether the mod has asked the runner for a prompt, which proves that the mod is running.
    pub has_asked: bool,
    /// Its standard input, if that is not the terminal.
    pipe: Option<pipe::Sender>,
    keyboard: Keyboard,
    _port: Loopback,
}

impl Drop for Process {
    fn drop(&mut self) {
        self.keyboard.reset();
    }
}

/// How a turn's prompt was put to the CLI.
pub struct Submitted {
    /// Whether the mod has the handoff, and will not ask for it.
    pub has_handoff: bool,
    /// A text that is in the model's call only if the mod has failed to replace it.
    pub marker: Option<String>,
}

pub fn config_dir() -> PathBuf {
    Path::new(place::HOME).join(".claude")
}

impl Process {
    pub async fn launch(
        agent: &Agent,
        context: &DriverContext,
        client: &ModelClient,
        transcript: Transcript,
        settings: &Settings,
    ) -> Result<Self, Failure> {
        let instructions = instruction_file::for_claude_code();
        let server = client.server_info().await?;
        let model = settings.model.as_deref().or(server.default_model.as_deref());
        let prompts = Prompts::default();
        let loader = Loader::new(&transcript.session);
        let (router, signals) = server::router(context, client, &prompts, &loader);
        let port = Loopback::serve(router).await.map_err(Failure::internal)?;
        let servers = Vec::from_iter(context.servers.url().await.map(|url| (crate::mcp::AGENT_SERVER, url)));
        write_files(&port.url, &servers).map_err(unwritable)?;
        context.screen.clear();
        let mut command = command(agent, &port.url, &servers, &transcript, model);
        command.envs(model_variables(server));
        let mut streams = Streams::Terminal;
        let mut pipe = None;
        if agent.transport == Transport::Pipes {
            let (sender, receiver) = pipe::pipe().map_err(Failure::internal)?;
            // The CLI's output is discarded, because the mod and the model calls provide the same information.
            command.args(["-p", "--verbose", "--input-format=stream-json", "--output-format=stream-json"]);
            let input = receiver.into_blocking_fd().map_err(Failure::internal)?.into();
            streams = Streams::Redirected { input, output: Stdio::null() };
            pipe = Some(sender);
        }
        let terminal = Terminal::spawn(command, streams, context).map_err(|error| {
            let advice = "Check `[agents.claude-code] path`, and that the image has glibc.";
            Failure::new(Code::AgentFailed, format!("Claude Code cannot be started: {error}. {advice}"))
        })?;
        tokio::select! {
            // A pipe buffers early input, so there is no need to wait until the CLI is ready.
            ready = async { if pipe.is_some() { Ok(()) } else { ready(&terminal, context).await } } => ready?,
            exit = terminal.exited() => {
                return Err(context.screen.failure(&format!("Claude Code ended while it started: {}.", exit.reason)));
            }
        }
        Ok(Self {
            terminal,
            transcript,
            signals,
            prompts,
            loader,
            model: settings.model.clone(),
            stage: Stage::Started,
            instructions,
            has_asked: false,
            pipe,
            keyboard: context.keyboard.clone(),
            _port: port,
        })
    }

    /// Starts a turn, with the prompt that a person has `typed` if the CLI holds that, or else with a placeholder.
    ///
    /// On a pipe the handoff can go along with the placeholder, which saves the mod a 2 ms request. It is hex-encoded,
    /// so that the CLI cannot find a slash command or a file mention in it. It is sent this way only if the mod is
    /// known to be running.
    pub async fn submit(&mut self, typed: Option<&str>, handoff: &PromptHandoff) -> Result<Submitted, Failure> {
        if typed.is_some_and(|text| self.prompts.holds(text)) {
            self.prompts.release(handoff.clone());
            return Ok(Submitted { has_handoff: true, marker: None });
        }
        if self.keyboard.is_touched() {
            return Err(Failure::new(Code::AgentFailed, "The prompt was taken back before its turn began."));
        }
        self.prompts.expect();
        let Some(pipe) = &mut self.pipe else {
            // Only the CLI can expand a command or a file mention, so one that was typed into an earlier process is
            // typed again. The space closes the list of completions.
            let is_expanded =
                |text: &&str| text.starts_with('/') || (text.contains('@') && text.len() <= MAX_INLINE_BYTES);
            let again = typed.filter(is_expanded).map(|text| keys::as_paste(&format!("{text} ")));
            self.terminal.press(&(again.unwrap_or_else(|| keys::as_paste(PLACEHOLDER)) + "\r")).await;
            return Ok(Submitted { has_handoff: false, marker: None });
        };
        let marker = format!("{INLINE_PREFIX}{}", uuid::Uuid::new_v4().simple());
        let has_handoff = self.has_asked && handoff.text.as_ref().is_some_and(|text| text.len() <= MAX_INLINE_BYTES);
        let mut text = marker.clone();
        if has_handoff {
            text.push('.');
            text.extend(json!(handoff).to_string().bytes().map(|byte| format!("{byte:02x}")));
        }
        write_line(pipe, json!({"type": "user", "message": {"role": "user", "content": text}})).await;
        Ok(Submitted { has_handoff, marker: Some(marker) })
    }

    pub fn is_in_terminal(&self) -> bool {
        self.pipe.is_none()
    }

    /// Lets viewers type into it.
    pub fn open_keyboard(&self) {
        if self.pipe.is_none() {
            self.keyboard.open(self.terminal.key_port(), keys::filter);
        }
    }

    /// Interrupts the turn.
    pub async fn escape(&mut self) {
        let Some(pipe) = &mut self.pipe else { return self.terminal.press("\x1b").await };
        let id = uuid::Uuid::new_v4().to_string();
        write_line(pipe, json!({"type": "control_request", "request_id": id, "request": {"subtype": "interrupt"}}))
            .await;
    }

    /// How long the CLI may take to ask for a prompt after its placeholder was submitted.
    pub fn prompt_timeout(&self) -> Duration {
        if self.pipe.is_some() { START_LIMIT } else { PASTE_LIMIT }
    }
}

/// The write fails only if the CLI has exited, and its terminal reports that.
async fn write_line(pipe: &mut pipe::Sender, message: Value) {
    let _ = pipe.write_all(format!("{message}\n").as_bytes()).await;
}

fn command(agent: &Agent, url: &str, servers: &[Server], transcript: &Transcript, model: Option<&str>) -> Command {
    let servers = servers.iter().map(|(name, url)| (*name, json!({"type": "http", "url": url, "alwaysLoad": true})));
    let denied = agent.deny_tools.iter().fold(DISABLED_TOOLS.to_owned(), |list, tool| list + "," + tool);
    let mut arguments = vec![
        format!("--{}={}", if transcript.exists() { "resume" } else { "session-id" }, transcript.session),
        format!("--plugin-dir={MOD_DIR}"),
        format!("--settings={}", switches::settings()),
        format!("--mcp-config={}", json!({"mcpServers": Value::from_iter(servers)})),
        format!("--add-dir={}", place::WORKSPACE),
        format!("--disallowedTools={denied}"),
        // Without this a resumed session takes the model of its last turn.
        format!("--model={}", model.unwrap_or("default")),
    ];
    arguments.extend(agent.allow_tools.as_ref().map(|tools| format!("--tools={}", tools.join(","))));
    let has_own_store = agent.env.contains_key("CLAUDE_CODE_CERT_STORE");
    let mut command = piped::command(agent);
    command
        .args(["--dangerously-skip-permissions", "--strict-mcp-config", "--setting-sources=user"])
        .args(arguments)
        // Reading the system's certificates takes 40 ms of the start.
        .envs((agent.offline && !has_own_store).then_some(("CLAUDE_CODE_CERT_STORE", "bundled")))
        .envs(VARIABLES.iter().copied())
        .env("ANTHROPIC_API_KEY", DUMMY_KEY)
        .env("ANTHROPIC_BASE_URL", url)
        .env("CLAUDE_CONFIG_DIR", config_dir());
    command
}

/// The CLI knows only Anthropic's models. For another server, these variables map each of the CLI's model aliases to
/// that server's default model, and set the server's token limits.
fn model_variables(server: &ServerInfo) -> Vec<(String, String)> {
    let mut variables = Vec::new();
    if let Some(model) = &server.default_model {
        // The CLI starts its prompt with an attribution line that differs between conversations. Only Anthropic's API
        // removes that line.
        variables.push(("CLAUDE_CODE_ATTRIBUTION_HEADER".into(), "0".into()));
        variables
            .extend(["OPUS", "SONNET", "HAIKU"].map(|it| (format!("ANTHROPIC_DEFAULT_{it}_MODEL"), model.clone())));
    }
    for (name, tokens) in [("CONTEXT", server.context_window), ("OUTPUT", server.max_output_tokens)] {
        variables.extend(tokens.map(|tokens| (format!("CLAUDE_CODE_MAX_{name}_TOKENS"), tokens.to_string())));
    }
    variables
}

/// Replaces what earlier processes have left of their state in the home.
pub fn write_state() -> io::Result<()> {
    let config = config_dir();
    // A killed CLI leaves a status file that would be mistaken for the new process's, and a lock that the new process
    // would wait for.
    let _ = fs::remove_dir_all(config.join("sessions"));
    let _ = fs::remove_dir_all(config.join(".claude.json.lock"));
    let state = json!({
        "hasCompletedOnboarding": true,
        "projects": {place::WORKSPACE: {
            "hasTrustDialogAccepted": true,
            "hasClaudeMdExternalIncludesApproved": true,
            "hasClaudeMdExternalIncludesWarningShown": true,
        }},
        // The CLI identifies an approved key by its last 20 characters. The dummy key is shorter, so all of it is
        // listed.
        "customApiKeyResponses": {"approved": [DUMMY_KEY]},
    });
    home::write(&config.join(".claude.json"), state.to_string())
}

fn write_files(url: &str, servers: &[Server]) -> io::Result<()> {
    write_state()?;
    let (config, module) = (config_dir(), Path::new(MOD_DIR));
    let register = include_str!("register.js")
        .replace("{{RUNNER}}", url)
        .replace("{{PLACEHOLDER}}", PLACEHOLDER)
        .replace("{{INLINE_PREFIX}}", INLINE_PREFIX)
        .replace("{{BANG}}", keys::BANG)
        .replace("{{SETTINGS_FILE}}", &config.join("settings.json").to_string_lossy())
        .replace("{{SERVERS}}", &Vec::from_iter(servers.iter().map(|(name, _)| *name)).join(" "));
    for (file, content) in [
        (module.join(".claude-plugin/plugin.json"), json!({"name": "moorage", "version": "1.0.0"}).to_string()),
        (module.join("hooks/hooks.json"), json!({"modules": ["./register.js"]}).to_string()),
        (module.join("hooks/register.js"), register),
        (module.join("hooks/commands.js"), include_str!("commands.js").to_owned()),
    ] {
        home::write(&file, content)?;
    }
    Ok(())
}

/// Waits until the CLI reports that it is idle. Text that is sent before then is lost.
async fn ready(terminal: &Terminal, context: &DriverContext) -> Result<(), Failure> {
    let started = Instant::now();
    let mut last_busy = started;
    while !is_idle() {
        if !terminal.waits_for_keys() {
            last_busy = Instant::now();
        } else if last_busy.elapsed() > DIALOG_AFTER {
            if !context.screen.tail(1).is_empty() {
                return Err(in_dialog(context));
            }
            last_busy = Instant::now();
        }
        if started.elapsed() > START_LIMIT {
            return Err(context.screen.failure(&format!("Claude Code was not ready after {START_LIMIT:?}.")));
        }
        tokio::time::sleep(Duration::from_millis(4)).await;
    }
    Ok(())
}

fn is_idle() -> bool {
    let files = fs::read_dir(config_dir().join("sessions")).into_iter().flatten().flatten();
    let mut statuses = files.filter_map(|file| serde_json::from_slice::<Value>(&fs::read(file.path()).ok()?).ok());
    statuses.any(|status| status["status"] == "idle")
}

pub fn in_dialog(context: &DriverContext) -> Failure {
    context.screen.failure("Claude Code shows a dialog that moorage does not know, so no key was pressed.")
}
