//! The `claude-code` agent: the real CLI, in a PTY or on pipes.
//!
//! A *mod* (`register.js`, which uses the CLI's plugin API) runs inside the CLI. It supplies each prompt, and reports
//! tool results and the end of the turn. [`crate::model`] does everything else by rewriting the CLI's model calls.
//!
//! A person may type into the CLI, and leave it with a draft, in a menu or in some mode. So such a process never gets a
//! turn from the API. It is replaced by one that resumes the transcript at the end of the last turn.

mod keys;
mod launch;
mod load;
mod prompts;
mod server;
pub mod switches;
mod transcript;
mod turn;
mod turn_end;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use moorage_protocol::failure::Failure;
use moorage_protocol::turn::{Settings, StopReason};
use moorage_protocol::wire::Agent;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use self::launch::{Process, Stage};
use self::transcript::{Transcript, TranscriptCursor};
use self::turn_end::TurnEnd;
use super::{Driver, StartingPoint, instruction_file};
use crate::context::DriverContext;
use crate::home::unwritable;
use crate::marks::Mark;
use crate::model::{Earlier, ModelClient, Prompt, PromptStyle, SavedState};
use crate::reply::ReplyWriter;
use crate::run::{End, RunInput};

/// The CLI writes its transcript about every 100 ms.
const SETTLE_LIMIT: Duration = Duration::from_millis(1500);

pub struct ClaudeCode {
    agent: Agent,
    context: DriverContext,
    client: ModelClient,
    process: Option<Process>,
    /// A warm process that has no conversation, and may load `transcript` in place of a new one.
    spare: Option<Process>,
    /// The transcript position of `process`, or of the next process to start. None for a new conversation, and during a
    /// run.
    cursor: Option<TranscriptCursor>,
    /// The transcript that the next process resumes. If this is none, it starts a new conversation.
    transcript: Option<Transcript>,
    earlier: Earlier,
    /// The text of the next run, if a viewer has typed it.
    typed: Option<String>,
    turn_end: TurnEnd,
}

/// The content of this driver's [`Mark`].
#[derive(Serialize, Deserialize)]
struct TurnMark {
    cursor: TranscriptCursor,
    conversation: SavedState,
}

impl ClaudeCode {
    pub fn new(agent: Agent, context: DriverContext) -> Self {
        Self {
            client: ModelClient::new(&agent, &context, None),
            agent,
            context,
            process: None,
            spare: None,
            cursor: None,
            transcript: None,
            earlier: Earlier::default(),
            typed: None,
            turn_end: TurnEnd::default(),
        }
    }

    async fn launch(&mut self, settings: &Settings) -> Result<Process, Failure> {
        let mut transcript = self.transcript.take().unwrap_or_default();
        if let Some(mut spare) = self.spare.take() {
            if transcript.exists() && spare.can_load(settings) {
                match spare.load(&mut transcript).await {
                    Ok(()) => {
                        transcript.remove();
                        return Ok(spare);
                    }
                    Err(error) => tracing::warn!("Claude Code did not load the conversation: {error:#}"),
                }
            }
            kill(spare).await;
        }
        Process::launch(&self.agent, &self.context, &self.client, transcript, settings).await
    }

    fn live_process(&self) -> Option<&Process> {
        self.process.as_ref().filter(|process| !process.terminal.has_exited())
    }
}

#[async_trait]
impl Driver for ClaudeCode {
    async fn claim(&mut self, typed: Option<String>) {
        self.context.keyboard.close();
        let is_held =
            self.live_process().zip(typed.as_ref()).is_some_and(|(process, text)| process.prompts.holds(text));
        if self.context.keyboard.is_touched() && !is_held {
            self.stop().await;
        }
        self.typed = typed;
    }

    async fn seek(&mut self, start: StartingPoint) -> bool {
        match start {
            StartingPoint::Unmarked => return false,
            StartingPoint::History(history) => {
                // During a warm-up turn the CLI saw an empty workspace with no CLAUDE.md. So that process can be reused
                // only if the workspace is still empty.
                let is_blank = |process: &Process| match process.stage {
                    Stage::Started => process.instructions == instruction_file::for_claude_code(),
                    Stage::WarmUp => workspace_is_empty() && process.has_own_home(),
                    Stage::Used => false,
                };
                if self.cursor.is_some() || !self.live_process().is_some_and(is_blank) {
                    self.stop().await;
                    self.transcript = None;
                }
                self.client.start_conversation();
                self.earlier = Earlier { history, ..Earlier::default() };
            }
            StartingPoint::Mark { mark, unseen, since } => {
                let Some(TurnMark { cursor, conversation }) = mark.read() else { return false };
                if !self.client.resume_conversation(&conversation) {
                    return false;
                }
                if self.live_process().is_none() || self.cursor.as_ref() != Some(&cursor) {
                    let is_untouched = !self.context.keyboard.is_touched();
                    let warm = self.process.take_if(|process| process.stage == Stage::WarmUp && is_untouched);
                    let spare = warm.or_else(|| self.spare.take());
                    self.stop().await;
                    self.spare = spare;
                    let wanted = cursor.clone();
                    self.transcript = tokio::task::spawn_blocking(move || wanted.restore()).await.ok().flatten();
                    if self.transcript.is_none() {
                        return false;
                    }
                    self.cursor = Some(cursor);
                }
                self.earlier = Earlier { context: None, unseen, history: since };
            }
        }
        true
    }

    /// A process's first turn is slow, because the CLI loads code and gathers facts about its environment. So a new
    /// process gets an empty warm-up turn, which the runner answers itself and removes from later model calls.
    async fn warm(&mut self, settings: &Settings) -> Result<(), Failure> {
        if let Some(process) = &self.process {
            process.open_keyboard();
            return Ok(());
        }
        self.typed = None;
        let mut process = self.launch(settings).await?;
        if self.cursor.is_none() && workspace_is_empty() {
            process.stage = Stage::WarmUp;
            process.mark_home().map_err(unwritable)?;
            let mut reply = ReplyWriter::unseen();
            reply.halt().cancel();
            let input = RunInput { settings: settings.clone(), ..RunInput::default() };
            turn::run(self, &mut process, Prompt::empty(), &input, &mut reply).await?;
        }
        process.open_keyboard();
        self.process = Some(process);
        Ok(())
    }

    async fn run(&mut self, input: &RunInput, reply: &mut ReplyWriter) -> Result<End, Failure> {
        let before = self.cursor.take().filter(|_| self.process.is_some());
        let halt = reply.halt();
        let prepare = async {
            let process = match self.process.take() {
                Some(process) => process,
                None => self.launch(&input.settings).await?,
            };
            let prompt = self.client.prompt(std::mem::take(&mut self.earlier), input, PromptStyle::Text).await?;
            Ok::<_, Failure>((process, prompt))
        };
        let Some(prepared) = halt.run_until_cancelled(prepare).await else {
            return Ok(End::new(StopReason::Interrupted));
        };
        let (mut process, prompt) = prepared?;
        process.stage = Stage::Used;
        match turn::run(self, &mut process, prompt, input, reply).await {
            Ok((end, row)) => {
                let cursor = TranscriptCursor { session: process.transcript.session.clone(), row };
                let mark = TurnMark { cursor: cursor.clone(), conversation: self.client.save_conversation()? };
                self.process = Some(process);
                self.cursor = Some(cursor);
                Ok(End { mark: Some(Mark::of(&mark)), ..end })
            }
            // The process is dropped. Its context now has a turn that no mark covers, so the next turn needs a new
            // process anyway.
            Err(failure) => {
                if !process.terminal.has_exited() {
                    settle(&mut process.transcript, before.as_ref()).await;
                }
                Err(failure)
            }
        }
    }

    async fn finish(&mut self, mark: Option<Mark>) -> Option<Mark> {
        let (held, Some(process)) = (self.turn_end.pending.take(), &mut self.process) else { return mark };
        let Some(held) = held else {
            process.open_keyboard();
            return mark;
        };
        let row = self.turn_end.complete(held, process, &self.context.journal).await;
        let Some(cursor) = self.cursor.as_mut().filter(|_| row.is_some()) else {
            self.process = None;
            self.cursor = None;
            return None;
        };
        process.open_keyboard();
        cursor.row = row;
        Some(Mark::of(&TurnMark { cursor: cursor.clone(), ..mark?.read()? }))
    }

    async fn settle(&mut self) {
        if let Some(process) = self.process.as_mut().filter(|process| !process.terminal.has_exited()) {
            settle(&mut process.transcript, self.cursor.as_ref()).await;
        }
    }

    async fn stop(&mut self) {
        self.context.keyboard.close();
        self.settle().await;
        self.cursor = None;
        for process in [self.process.take(), self.spare.take()].into_iter().flatten() {
            kill(process).await;
        }
    }
}

/// Everything that matters is on disk, and a graceful exit would take longer.
async fn kill(process: Process) {
    process.terminal.signal(Signal::KILL);
    process.terminal.exited().await;
}

/// Returns the files of the transcript up to `mark`. There are none if the mark belongs to another driver or is not in
/// the transcript.
pub fn transcript_up_to(mark: &Mark) -> io::Result<Vec<(PathBuf, Vec<u8>)>> {
    mark.read::<TurnMark>().map_or(Ok(Vec::new()), |mark| mark.cursor.export())
}

async fn settle(transcript: &mut Transcript, cursor: Option<&TranscriptCursor>) {
    if let Some(row) = cursor.and_then(|cursor| cursor.row.as_deref())
        && tokio::time::timeout(SETTLE_LIMIT, transcript.reaches(row)).await.is_err()
    {
        tracing::warn!("the transcript lacks the end of the last turn, which will be restored from its history");
    }
}

fn workspace_is_empty() -> bool {
    std::fs::read_dir(moorage_protocol::place::WORKSPACE).is_ok_and(|mut entries| entries.next().is_none())
}
