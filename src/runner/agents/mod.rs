//! The ways of driving an agent: one trait, and a folder for each driver.

mod acp;
mod asking;
mod claude_code;
mod codex;
mod head;
mod piped;
mod refused;
mod relay;
mod shell;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

use super::approvals::Approvals;
use super::journal::Journal;
use super::marks::Mark;
use super::reply::Reply;
use super::screen::Screen;
use super::uplink::Uplink;
use crate::failure::Failure;
use crate::link::{self, Agent, place};
use crate::turn::{Message, Settings, StopReason, ToolCall};

/// Drives one agent. Dropping a driver kills its agent.
#[async_trait]
pub trait Driver: Send {
    /// Makes `context` what the agent will remember in the next [`Self::run`], or answers that it cannot be sure to.
    /// It never refuses a history, does not wait for an agent to start, and costs nothing at its own latest mark.
    async fn seek(&mut self, context: Context) -> bool;

    /// Gives the agent `input`, starting it if need be, and reports to `reply` until it is done or waits for the
    /// client's tools. Once [`Reply::halt`] is cancelled, it stops the agent and its tools and returns.
    async fn run(&mut self, input: Vec<Message>, settings: Arc<Settings>, reply: &mut Reply) -> Result<End, Failure>;

    /// Called once a turn's result is out, before anything else. A driver whose run ended ahead of its agent waits for
    /// the agent here, and gives the mark that is to be kept in place of the run's.
    async fn finish(&mut self, mark: Option<Mark>) -> Option<Mark> {
        mark
    }

    /// After a [`Self::seek`], starts the agent if it is not running, and makes its next turn quick. The provider is
    /// not called, and the model will see no trace. That turn may have other settings.
    async fn warm(&mut self, _settings: &Settings) -> Result<(), Failure> {
        Ok(())
    }

    /// Whether the agent can be told in words what is wrong with its reply.
    fn takes_corrections(&self) -> bool {
        true
    }

    /// Waits until what the last mark names is on disk.
    async fn settle(&mut self) {}

    /// Settles, and ends the agent.
    async fn stop(&mut self);
}

/// What an agent is to remember.
pub enum Context {
    /// Its own transcript, up to a mark that this driver gave, perhaps in another sandbox.
    Mark(Mark),
    /// These messages, of any source.
    History(Vec<Message>),
    /// The end of a turn that has no mark.
    Unmarked,
}

/// How a run ended, short of a failure.
pub struct End {
    pub reason: StopReason,
    /// The open calls of the client's tools.
    pub calls: Vec<ToolCall>,
    /// None if the transcript may differ from what was reported.
    pub mark: Option<Mark>,
}

impl End {
    pub fn new(reason: StopReason) -> Self {
        Self { reason, calls: Vec::new(), mark: None }
    }
}

/// What the runner lends to every driver.
#[derive(Clone, Default)]
pub struct Berth {
    /// For what the agent does apart from its reply.
    pub journal: Journal,
    pub approvals: Approvals,
    pub screen: Screen,
    pub uplink: Uplink,
    /// The session's MCP servers.
    pub servers: crate::mcp::Hub,
}

pub fn driver(agent: Agent, berth: Berth) -> Box<dyn Driver> {
    match agent.driver {
        link::Driver::ClaudeCode => Box::new(claude_code::ClaudeCode::new(agent, berth)),
        link::Driver::Codex => Box::new(relay::Relayed::new(&codex::Codex, agent, berth)),
        link::Driver::Gemini => Box::new(relay::Relayed::new(&acp::Gemini, agent, berth)),
        link::Driver::Opencode => Box::new(relay::Relayed::new(&acp::OpenCode, agent, berth)),
        link::Driver::Acp => Box::new(acp::Foreign::new(agent, berth)),
        link::Driver::Shell => Box::new(shell::Shell::new(agent, berth)),
    }
}

/// What every agent's environment has, over that of the sandbox's image.
pub fn environment() -> Vec<(&'static str, String)> {
    let inherited = |name, default: &str| (name, std::env::var(name).unwrap_or_else(|_| default.to_owned()));
    let path = inherited("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    [("HOME", place::HOME.to_owned()), path, inherited("LANG", "C.UTF-8")]
        .into_iter()
        .chain(super::proxy::variables())
        .collect()
}

/// Exists while the home is a fork's copy that may still hold turns which are not the fork's.
pub fn copied_flag() -> PathBuf {
    state_dir().join("copied")
}

/// The runner's own directory in the agent's home.
pub fn state_dir() -> PathBuf {
    Path::new(place::HOME).join(".moorage")
}
