//! The drivers that control each kind of agent. Each has a folder, and implements [`Driver`].

mod acp;
pub mod claude_code;
mod codex;
mod head;
pub mod instruction_file;
mod json_rpc;
mod piped;
mod rpc;
mod shell;
pub mod skills;

use std::io;
use std::path::PathBuf;

use async_trait::async_trait;
use moorage_protocol::failure::Failure;
use moorage_protocol::turn::{Message, Settings};
use moorage_protocol::wire::{Agent, Transport};

use super::marks::Mark;
use super::model::placeholders;
use super::reply::ReplyWriter;
use crate::context::DriverContext;
use crate::run::{End, RunInput};

/// Drives one agent. Dropping a driver kills its agent.
#[async_trait]
pub trait Driver: Send {
    /// Takes the agent from its viewers, before the [`Self::seek`] for a turn. `typed` is the turn's text if a viewer
    /// has typed it. Nothing else that they have done in the agent's interface may affect the turn.
    async fn claim(&mut self, _typed: Option<String>) {}

    /// Sets the agent's context for the next [`Self::run`] to `start`. Returns false if that cannot be guaranteed.
    ///
    /// It always accepts a [`StartingPoint::History`], and it does not wait for an agent to start. Seeking to the
    /// driver's latest mark costs nothing.
    async fn seek(&mut self, start: StartingPoint) -> bool;

    /// Gives the agent `input`, starting it if need be, and reports to `reply` until it is done or waits for the
    /// client's tools. Once [`ReplyWriter::halt`] is cancelled, it stops the agent and its tools and returns.
    async fn run(&mut self, input: &RunInput, reply: &mut ReplyWriter) -> Result<End, Failure>;

    /// Called right after a turn's result has been sent. If [`Self::run`] returned before the agent closed its turn,
    /// this waits for the agent. Returns the mark to save in place of the one from the run.
    async fn finish(&mut self, mark: Option<Mark>) -> Option<Mark> {
        mark
    }

    /// After a [`Self::seek`], starts the agent if needed and prepares it so that its next turn is fast. It does not
    /// call the provider, and leaves nothing that the model will see. The next turn may use different settings.
    async fn warm(&mut self, _settings: &Settings) -> Result<(), Failure> {
        Ok(())
    }

    /// Whether the agent can be sent a message that asks it to correct an invalid reply.
    fn takes_corrections(&self) -> bool {
        true
    }

    /// Waits until the transcript is on disk up to the last mark.
    async fn settle(&mut self) {}

    /// Waits for the transcript as [`Self::settle`] does, and then ends the agent.
    async fn stop(&mut self);
}

/// The context that an agent should have when its next run starts.
pub enum StartingPoint {
    /// The agent's own transcript up to a mark that this driver returned, possibly in another sandbox. `unseen` is the
    /// end of the reply at that mark, which the client never received. `since` holds the messages of later turns that
    /// have no mark.
    Mark { mark: Mark, unseen: String, since: Vec<Message> },
    /// A list of messages, which need not come from this agent.
    History(Vec<Message>),
    /// The end of a turn that has no mark.
    Unmarked,
}

/// What an agent has to offer a viewer of its terminal.
#[derive(Clone, Copy, PartialEq)]
pub enum Interface {
    /// An interface of its own, which takes keys.
    Own,
    /// Only its output.
    Output,
    None,
}

impl Interface {
    pub fn of(agent: &Agent) -> Self {
        match agent.driver {
            moorage_protocol::catalog::Driver::ClaudeCode if agent.transport == Transport::Pty => Self::Own,
            moorage_protocol::catalog::Driver::Shell => Self::Output,
            _ => Self::None,
        }
    }
}

pub fn driver(agent: Agent, context: DriverContext) -> Box<dyn Driver> {
    match agent.driver {
        moorage_protocol::catalog::Driver::ClaudeCode => Box::new(claude_code::ClaudeCode::new(agent, context)),
        moorage_protocol::catalog::Driver::Codex => Box::new(rpc::RpcDriver::new(&codex::Codex, agent, context)),
        moorage_protocol::catalog::Driver::Gemini => Box::new(rpc::RpcDriver::new(&acp::Gemini, agent, context)),
        moorage_protocol::catalog::Driver::Opencode => Box::new(rpc::RpcDriver::new(&acp::OpenCode, agent, context)),
        moorage_protocol::catalog::Driver::Acp => Box::new(acp::CustomAgent::new(agent, context)),
        moorage_protocol::catalog::Driver::Shell => Box::new(shell::Shell::new(agent, context)),
    }
}

/// Returns the path and content of each file in the home that holds the conversation up to `mark`. Later turns are left
/// out.
pub fn conversation_files(mark: &Mark) -> io::Result<Vec<(PathBuf, Vec<u8>)>> {
    let mut files = claude_code::transcript_up_to(mark)?;
    let mut references = mark.0.to_string().into_bytes();
    references.extend(files.iter().flat_map(|(_, content)| content));
    for name in placeholders::reachable_from(&references) {
        files.push((name.path(), std::fs::read(name.path())?));
    }
    Ok(files)
}
