//! The `claude-code` agent: the real CLI in a PTY.
//!
//! A mod inside the CLI supplies each prompt and reports tool results and the turn's end. Every model call passes
//! through the runner, which adds the turn's settings on the way out and taps the reply on the way back.

mod exchange;
mod history;
mod launch;
mod message;
mod parts;
mod provider;
mod request;
mod server;
mod transcript;
mod turn;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use self::launch::Process;
use self::transcript::Transcript;
use super::{Berth, Context, Driver, End};
use crate::failure::{Code, Failure};
use crate::link::Agent;
use crate::runner::marks::Mark;
use crate::runner::reply::Reply;
use crate::turn::{Message, Settings, StopReason};

/// The CLI writes its transcript about every 100 ms.
const SETTLE_LIMIT: Duration = Duration::from_millis(1500);

pub struct ClaudeCode {
    agent: Agent,
    berth: Berth,
    process: Option<Process>,
    /// Where `process` stands. None in the middle of a run.
    place: Option<Place>,
    /// What the next process starts from.
    start: history::Start,
}

/// This driver's mark.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Place {
    session: String,
    /// The id of the last record, or of the last tool call in it. None if only the live process is sure to be there.
    row: Option<String>,
    /// The calls of the client's tools that have no result yet.
    open: Vec<String>,
}

impl ClaudeCode {
    pub fn new(agent: Agent, berth: Berth) -> Self {
        Self { agent, berth, process: None, place: None, start: history::Start::default() }
    }
}

#[async_trait]
impl Driver for ClaudeCode {
    async fn seek(&mut self, context: Context) -> bool {
        let start = match context {
            Context::Unmarked => return false,
            Context::History(messages) => {
                self.stop().await;
                Some(history::Start { messages, ..Default::default() })
            }
            Context::Mark(Mark(mark)) => {
                let Ok(place) = serde_json::from_value::<Place>(mark) else { return false };
                let alive = self.process.as_ref().is_some_and(|process| !process.terminal.has_exited());
                if alive && self.place.as_ref() == Some(&place) {
                    return true;
                }
                self.stop().await;
                tokio::task::spawn_blocking(move || transcript::restore(place)).await.ok().flatten()
            }
        };
        start.map(|start| self.start = start).is_some()
    }

    async fn run(&mut self, input: Vec<Message>, settings: Arc<Settings>, reply: &mut Reply) -> Result<End, Failure> {
        let before = self.place.take();
        let (mut process, input) = match self.process.take() {
            Some(process) => (process, input),
            None => {
                let (transcript, input) = std::mem::take(&mut self.start).write(input).map_err(unwritable)?;
                let launch = Process::launch(&self.agent, &self.berth, transcript, &settings);
                match reply.halt().run_until_cancelled(launch).await {
                    Some(process) => (process?, input),
                    None => return Ok(End::new(StopReason::Interrupted)),
                }
            }
        };
        let open = before.as_ref().map_or(&[][..], |place| &place.open);
        match turn::run(&mut process, &self.berth, open, input, &settings, reply).await {
            Ok((end, place)) => {
                let mark = place.as_ref().and_then(|place| serde_json::to_value(place).ok()).map(Mark);
                (self.process, self.place) = (Some(process), place);
                Ok(End { mark, ..end })
            }
            // The CLI's context now has a turn that is on no record, so the next order needs a new process anyway.
            Err(failure) => {
                if !process.terminal.has_exited() {
                    settle(&mut process.transcript, before.as_ref()).await;
                }
                Err(failure)
            }
        }
    }

    async fn settle(&mut self) {
        if let Some(process) = self.process.as_mut().filter(|process| !process.terminal.has_exited()) {
            settle(&mut process.transcript, self.place.as_ref()).await;
        }
    }

    async fn stop(&mut self) {
        self.settle().await;
        self.place = None;
        if let Some(process) = self.process.take() {
            // All that counts is on disk, and a graceful exit would take longer and add records for open calls.
            process.terminal.signal(Signal::KILL);
            process.terminal.exited().await;
        }
    }
}

async fn settle(transcript: &mut Transcript, place: Option<&Place>) {
    if let Some(row) = place.and_then(|place| place.row.as_deref())
        && tokio::time::timeout(SETTLE_LIMIT, transcript.reaches(row)).await.is_err()
    {
        tracing::warn!("the transcript lacks the end of the last turn, which will be restored from its history");
    }
}

fn unwritable(error: std::io::Error) -> Failure {
    let full = matches!(error.kind(), std::io::ErrorKind::StorageFull | std::io::ErrorKind::QuotaExceeded);
    let code = if full { Code::StorageFull } else { Code::AgentFailed };
    Failure::new(code, format!("Claude Code's files cannot be written in the sandbox: {error}."))
}
