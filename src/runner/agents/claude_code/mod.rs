//! The `claude-code` agent: the real CLI, in a PTY or on pipes.
//!
//! A mod inside the CLI supplies each prompt and reports tool results and the turn's end. Every model call passes
//! through the runner, which adds the turn's settings on the way out and taps the reply on the way back.

mod epilogue;
mod exchange;
mod history;
mod launch;
mod message;
mod parts;
mod request;
mod server;
mod transcript;
mod turn;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use self::epilogue::Epilogue;
use self::launch::{Process, Stage};
use self::transcript::Transcript;
use super::piped::unwritable;
use super::{Berth, Context, Driver, End};
use crate::failure::Failure;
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
    /// Where `process` stands, or the next one will. None for a given history, and in the middle of a run.
    place: Option<Place>,
    /// What the next process starts from.
    start: history::Start,
    epilogue: Epilogue,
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

impl Place {
    fn mark(&self) -> Option<Mark> {
        serde_json::to_value(self).ok().map(Mark)
    }
}

impl ClaudeCode {
    pub fn new(agent: Agent, berth: Berth) -> Self {
        Self {
            agent,
            berth,
            process: None,
            place: None,
            start: history::Start::default(),
            epilogue: Epilogue::default(),
        }
    }
}

#[async_trait]
impl Driver for ClaudeCode {
    async fn seek(&mut self, context: Context) -> bool {
        let live = self.process.as_ref().filter(|process| !process.terminal.has_exited());
        match context {
            Context::Unmarked => return false,
            Context::History(messages) => {
                // A rehearsal has shown the CLI an empty workspace, with no CLAUDE.md.
                let is_blank = |stage| stage == Stage::Started || (stage == Stage::Rehearsing && workspace_is_empty());
                if !(messages.is_empty() && self.place.is_none() && live.is_some_and(|process| is_blank(process.stage)))
                {
                    self.stop().await;
                    self.start = history::Start { messages, ..Default::default() };
                }
            }
            Context::Mark(Mark(mark)) => {
                let Ok(place) = serde_json::from_value::<Place>(mark) else { return false };
                if live.is_none() || self.place.as_ref() != Some(&place) {
                    self.stop().await;
                    let wanted = place.clone();
                    let Ok(Some(start)) = tokio::task::spawn_blocking(|| transcript::restore(wanted)).await else {
                        return false;
                    };
                    (self.start, self.place) = (start, Some(place));
                }
            }
        }
        true
    }

    /// A process's first turn loads code and gathers what it tells the model of its surroundings. So a blank one is
    /// given a turn of nothing, which the runner answers by itself and takes out of later model calls.
    async fn warm(&mut self, settings: &Settings) -> Result<(), Failure> {
        // Open calls need their results before a process can resume.
        if self.process.is_some() || !self.start.open.is_empty() {
            return Ok(());
        }
        let (transcript, _) = std::mem::take(&mut self.start).write(Vec::new()).map_err(unwritable)?;
        let mut process = Process::launch(&self.agent, &self.berth, transcript, settings).await?;
        if self.place.is_none() && workspace_is_empty() {
            process.stage = Stage::Rehearsing;
            let mut reply = Reply::new(Default::default(), Default::default(), &[], false);
            reply.halt().cancel();
            turn::run(&mut process, &mut self.epilogue, &self.berth, &[], Vec::new(), settings, &mut reply).await?;
        }
        self.process = Some(process);
        Ok(())
    }

    async fn run(&mut self, input: Vec<Message>, settings: Arc<Settings>, reply: &mut Reply) -> Result<End, Failure> {
        let before = self.place.take().filter(|_| self.process.is_some());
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
        process.stage = Stage::Used;
        let open = before.as_ref().map_or(&[][..], |place| &place.open);
        match turn::run(&mut process, &mut self.epilogue, &self.berth, open, input, &settings, reply).await {
            Ok((end, place)) => {
                let mark = place.as_ref().and_then(Place::mark);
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

    async fn finish(&mut self, mark: Option<Mark>) -> Option<Mark> {
        let (Some(last_word), Some(process)) = (self.epilogue.pending.take(), &mut self.process) else {
            return mark;
        };
        match (self.epilogue.play(last_word, process, &self.berth.journal).await, &mut self.place) {
            (Some(row), Some(place)) => {
                place.row = Some(row);
                mark.and(place.mark())
            }
            _ => {
                (self.process, self.place) = (None, None);
                None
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

fn workspace_is_empty() -> bool {
    std::fs::read_dir(crate::link::place::WORKSPACE).is_ok_and(|mut entries| entries.next().is_none())
}
