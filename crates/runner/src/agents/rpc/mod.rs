//! The shared driver for agents that take requests on their standard input: Codex, Gemini CLI and OpenCode.
//!
//! Each agent supplies a [`Program`], which says how to start and prompt it. [`crate::model`] does everything else by
//! rewriting the agent's model calls.

mod blank;
mod turn;

use std::path::PathBuf;

use async_trait::async_trait;
use axum::Router;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use moorage_protocol::failure::Failure;
use moorage_protocol::turn::{Settings, StopReason};
use moorage_protocol::wire::Agent;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::process::Command;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::blank::BlankConversation;
use super::piped::{Piped, Pipes, start_failure};
use super::{Driver, StartingPoint, head};
use crate::context::DriverContext;
use crate::home::unwritable;
use crate::loopback::Loopback;
use crate::marks::Mark;
use crate::mcp::AGENT_SERVER;
use crate::model::placeholders::Name;
use crate::model::{
    AgentCall, CallKind, Earlier, LastExchange, ModelClient, Prompt, PromptStyle, SavedState, ServerInfo, ToolPolicy,
};
use crate::reply::ReplyWriter;
use crate::run::{End, RunInput};
use crate::uplink::ModelCall;

/// The parts of the driver that differ between agents.
#[async_trait]
pub trait Program: Sync {
    /// Writes the agent's settings files, and returns its command line.
    async fn command(&self, launch: &Launch<'_>) -> anyhow::Result<Command>;

    async fn connect(&self, pipes: Pipes, launch: &Launch<'_>) -> anyhow::Result<Box<dyn Host>>;

    /// Whether the agent's files have what [`Host::open`] needs to continue from `cursor`. `is_last` says whether the
    /// cursor is at the end of the transcript.
    fn remembers(&self, cursor: &TranscriptCursor, is_last: bool) -> bool;

    /// The skills that a process would find now, if it does not look for them again when it opens a conversation.
    fn skills_read_once(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// Classifies a model call. `session` is the agent's id for the current conversation.
    fn kind_of(&self, call: &AgentCall, session: &str) -> CallKind;

    /// The agent's tools that must be disabled, because they wait for a person or cannot work in the sandbox.
    fn disabled_tools(&self) -> &'static [&'static str];

    /// The prefix that the agent adds to the tool names of the MCP server `server`.
    fn mcp_prefix(&self, server: &str) -> String;
}

/// A running agent.
#[async_trait]
pub trait Host: Send + Sync {
    /// Opens a new conversation, or continues one from a cursor. The flag says whether that cursor is at the end of the
    /// transcript.
    async fn open(&mut self, from: Option<(TranscriptCursor, bool)>) -> anyhow::Result<TranscriptCursor>;

    /// Runs one turn of the agent, and moves `cursor` to the end of that turn.
    async fn prompt(
        &mut self,
        cursor: &mut TranscriptCursor,
        prompt: Prompt,
        cancel: &CancellationToken,
    ) -> anyhow::Result<()>;
}

pub struct Launch<'a> {
    pub agent: &'a Agent,
    pub model: Option<&'a str>,
    pub server: &'a ServerInfo,
    /// The base URL of the provider's API, without the API version.
    pub url: &'a str,
    /// The URL of the session's combined MCP server.
    pub mcp: Option<&'a str>,
}

/// A position in an agent's own transcript.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TranscriptCursor {
    pub session: String,
    /// Any further data that the agent's [`Host`] needs to continue from here.
    pub detail: Value,
}

/// The content of this driver's [`Mark`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct TurnMark {
    /// None if the agent's transcript may differ from what was reported.
    cursor: Option<TranscriptCursor>,
    /// A random id that distinguishes the runs of one session.
    run: String,
    conversation: SavedState,
    /// The conversation as it was last sent to the model. It is used if the agent cannot continue from `cursor`.
    context: Option<Name>,
}

struct Process {
    piped: Piped,
    host: Box<dyn Host>,
    calls: mpsc::Receiver<AgentCall>,
    model: Option<String>,
    /// The id of the run that the current conversation ends with. None during a run.
    run: Option<String>,
    /// The current conversation, if it has had no run yet.
    blank: Option<BlankConversation>,
    /// What [`Program::skills_read_once`] gave at its start.
    skills: Vec<PathBuf>,
    _port: Loopback,
}

/// The position in the agent's own transcript from which a run continues.
struct Resume {
    cursor: TranscriptCursor,
    run: String,
    is_last: bool,
}

pub struct RpcDriver {
    program: &'static dyn Program,
    agent: Agent,
    context: DriverContext,
    client: ModelClient,
    process: Option<Process>,
    /// Where the next run starts. With none, it opens a new conversation.
    resume: Option<Resume>,
    earlier: Earlier,
    /// The last run's final model call, until `finish` saves it.
    last_exchange: Option<LastExchange>,
    /// Set when the agent could not open a conversation, so that the next run does not depend on its transcript.
    open_failed: bool,
}

impl RpcDriver {
    pub fn new(program: &'static dyn Program, agent: Agent, context: DriverContext) -> Self {
        let policy = ToolPolicy::new(&agent, program.disabled_tools(), program.mcp_prefix(AGENT_SERVER));
        Self {
            program,
            client: ModelClient::new(&agent, &context, Some(policy)),
            agent,
            context,
            process: None,
            resume: None,
            earlier: Earlier::default(),
            last_exchange: None,
            open_failed: false,
        }
    }

    async fn launch(&self, asked_model: Option<&str>) -> Result<Process, Failure> {
        let server = self.client.server_info().await?;
        let model = asked_model.or(server.default_model.as_deref());
        let (router, calls) = router();
        let port = Loopback::serve(router).await.map_err(Failure::internal)?;
        let mcp = self.context.servers.url().await;
        let launch = Launch { agent: &self.agent, model, server, url: &port.url, mcp: mcp.as_deref() };
        let command = self.program.command(&launch).await.map_err(|error| match error.downcast::<Failure>() {
            Ok(failure) => failure,
            Err(error) => start_failure(&self.agent, error),
        })?;
        let skills = self.program.skills_read_once();
        let (piped, pipes) = Piped::spawn(command, &self.agent, &self.context)?;
        let host = piped.prepare(self.program.connect(pipes, &launch)).await?;
        let model = asked_model.map(str::to_owned);
        Ok(Process { piped, host, calls, model, run: None, blank: None, skills, _port: port })
    }

    /// Returns a process that uses `model`, with its conversation at the position that the last `seek` chose.
    async fn ready(&mut self, model: Option<&str>) -> Result<(Process, TranscriptCursor), Failure> {
        let fits = |process: &Process| {
            let lacks_skills = self.resume.is_none() && process.skills != self.program.skills_read_once();
            process.model.as_deref() == model && !process.piped.terminal.has_exited() && !lacks_skills
        };
        if !self.process.as_ref().is_some_and(fits) {
            self.stop().await;
        }
        let mut process = match self.process.take() {
            Some(process) => process,
            None => self.launch(model).await?,
        };
        let blank = process.blank.take().and_then(BlankConversation::into_cursor_if_current);
        let cursor = match (process.run.take(), self.resume.take(), blank) {
            (Some(run), Some(resume), _) if run == resume.run => resume.cursor,
            (_, None, Some(blank)) => blank,
            (_, resume, _) => {
                let opening = process.host.open(resume.map(|resume| (resume.cursor, resume.is_last)));
                let opened = process.piped.prepare(opening).await;
                self.open_failed = opened.is_err();
                opened?
            }
        };
        Ok((process, cursor))
    }

    /// Returns the mark's position in the agent's own transcript, if the agent can continue from it.
    fn resume_at(&self, mark: &TurnMark) -> Option<Resume> {
        let cursor = mark.cursor.clone()?;
        let live = self.process.as_ref().filter(|process| !process.piped.terminal.has_exited());
        let is_live = live.is_some_and(|process| process.run.as_ref() == Some(&mark.run));
        let is_last = is_live || head::is(&mark.run);
        let is_known = is_live || (!self.open_failed && self.program.remembers(&cursor, is_last));
        is_known.then(|| Resume { cursor, run: mark.run.clone(), is_last })
    }
}

#[async_trait]
impl Driver for RpcDriver {
    async fn seek(&mut self, start: StartingPoint) -> bool {
        match start {
            StartingPoint::Unmarked => return false,
            StartingPoint::History(history) => {
                self.client.start_conversation();
                self.resume = None;
                self.earlier = Earlier { history, ..Earlier::default() };
            }
            StartingPoint::Mark { mark, unseen, since } => {
                let Some(mark) = mark.read::<TurnMark>() else { return false };
                let resume = self.resume_at(&mark);
                let context = mark.context.filter(|name| resume.is_none() && name.path().exists());
                if (resume.is_none() && context.is_none()) || !self.client.resume_conversation(&mark.conversation) {
                    return false;
                }
                self.resume = resume;
                self.earlier = Earlier { context, unseen, history: since };
            }
        }
        true
    }

    async fn run(&mut self, input: &RunInput, reply: &mut ReplyWriter) -> Result<End, Failure> {
        let halt = reply.halt();
        let prepare = async {
            let prompt = self.client.prompt(std::mem::take(&mut self.earlier), input, PromptStyle::Tokens).await?;
            Ok::<_, Failure>((prompt, self.ready(input.settings.model.as_deref()).await?))
        };
        let Some(prepared) = halt.run_until_cancelled(prepare).await else {
            return Ok(End::new(StopReason::Interrupted));
        };
        let (prompt, (mut process, mut cursor)) = prepared?;
        head::forget().map_err(unwritable)?;
        let ran = turn::run(self, &mut process, &mut cursor, prompt, input, reply, turn::GRACE).await;
        let run = uuid::Uuid::new_v4().simple().to_string();
        if ran.is_exact {
            head::set(&run);
            process.run = Some(run.clone());
            // If the reply needs a correction, the next run starts here without a call to `seek`.
            self.resume = Some(Resume { cursor: cursor.clone(), run: run.clone(), is_last: true });
        }
        self.process = ran.is_usable.then_some(process);
        self.last_exchange = ran.last_exchange;
        let cursor = ran.is_exact.then_some(cursor);
        let mark = TurnMark { cursor, run, conversation: self.client.save_conversation()?, context: None };
        Ok(End { mark: Some(Mark::of(&mark)), ..ran.end })
    }

    /// Saves the context. This happens after the result has been sent, so that the client does not wait for it.
    async fn finish(&mut self, mark: Option<Mark>) -> Option<Mark> {
        let last_exchange = self.last_exchange.take();
        let mut mark: TurnMark = mark?.read()?;
        match last_exchange.map(LastExchange::save).transpose() {
            Ok(context) => mark.context = context,
            Err(error) => tracing::warn!("cannot save the turn's context: {error}"),
        }
        Some(Mark::of(&mark))
    }

    /// Agents put off much of their start-up until their first conversation and its first turn. So a new process gets
    /// an empty turn, which the runner answers itself, in a conversation that is then left for a new one.
    async fn warm(&mut self, settings: &Settings) -> Result<(), Failure> {
        if self.process.is_some() {
            return Ok(());
        }
        let mut process = self.launch(settings.model.as_deref()).await?;
        let mut cursor = process.piped.prepare(process.host.open(None)).await?;
        if self.resume.is_none() {
            if !turn::warm_up(self, &mut process, &mut cursor).await {
                return Err(self.context.screen.failure("The agent failed in its warm-up turn."));
            }
            let opened = process.piped.prepare(process.host.open(None)).await?;
            // The runner cannot tell when the date changes in a time zone of the profile's.
            process.blank = BlankConversation::new(opened).filter(|_| !self.agent.env.contains_key("TZ"));
        }
        self.process = Some(process);
        Ok(())
    }

    async fn stop(&mut self) {
        if let Some(process) = self.process.take() {
            process.piped.terminal.signal(rustix::process::Signal::KILL);
            process.piped.terminal.exited().await;
        }
    }
}

/// The provider's API as the agent sees it.
fn router() -> (Router, mpsc::Receiver<AgentCall>) {
    let (sender, calls) = mpsc::channel(16);
    let receive = async move |request: ModelCall| {
        if request.method != Method::POST {
            return StatusCode::NOT_FOUND.into_response();
        }
        let (call, response) = AgentCall::new(request);
        // If no driver receives the call, the response tells the agent that the turn is over.
        let _ = sender.send(call).await;
        response.wait().await
    };
    (Router::new().fallback(receive), calls)
}
