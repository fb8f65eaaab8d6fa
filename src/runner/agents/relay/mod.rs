//! The driver of agents whose model calls the runner relays. Each supplies a [`Program`]: how to start it and prompt it.
//!
//! Their own protocols differ in what they can carry, and the providers' APIs hardly do. So a prompt is only a token,
//! and the turn's messages, system text and tools are put into each model call on its way out. The answer's tokens go
//! to the journal as they come, and the agent gets the message once it is whole and its tool calls are allowed.

mod dialect;
mod exchange;
mod request;
mod stash;
mod tools;
mod turn;

use std::sync::Arc;

use async_trait::async_trait;
use axum::http::HeaderMap;
use pty_process::Command;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::exchange::Incoming;
pub use self::stash::plain;
use self::tools::Policy;
use super::piped::{Piped, Pipes, unstartable, unwritable};
use super::{Berth, Context, Driver, End, head};
use crate::failure::Failure;
use crate::link::Agent;
use crate::runner::loopback::Loopback;
use crate::runner::marks::Mark;
use crate::runner::reply::Reply;
use crate::turn::{Message, Settings, StopReason};

/// What is particular to one agent.
#[async_trait]
pub trait Program: Sync {
    /// Writes its settings, and gives its command line.
    async fn command(&self, launch: &Launch<'_>) -> anyhow::Result<Command>;

    async fn connect(&self, pipes: Pipes, launch: &Launch<'_>) -> anyhow::Result<Box<dyn Host>>;

    /// Whether its files have what [`Host::open`] needs to go on from `spot`.
    fn remembers(&self, spot: &Spot, is_last: bool) -> bool;

    /// Whether a model call is the conversation's own, and not a subagent's or a summary's.
    fn is_main(&self, session: &str, headers: &HeaderMap, body: &Value) -> bool;

    /// Its tools that wait for a person or cannot work here.
    fn unfit_tools(&self) -> &'static [&'static str];

    /// What it puts before the names of the tools of the MCP server `server`.
    fn mcp_prefix(&self, server: &str) -> String;
}

/// A running agent.
#[async_trait]
pub trait Host: Send + Sync {
    /// Makes a conversation the current one: a new one, or one that goes on from a spot, which may be its last.
    async fn open(&mut self, from: Option<(Spot, bool)>) -> anyhow::Result<Spot>;

    /// Runs a turn of the agent's, and moves `spot` to its end. `earlier` belongs before the user's words.
    async fn prompt(
        &mut self,
        spot: &mut Spot,
        earlier: Option<&str>,
        said: &str,
        cancel: &CancellationToken,
    ) -> anyhow::Result<()>;
}

pub struct Launch<'a> {
    pub agent: &'a Agent,
    pub model: Option<&'a str>,
    /// Where the provider's API is, without its version.
    pub url: &'a str,
    /// The session's MCP servers, as one.
    pub mcp: Option<&'a str>,
}

/// A place in an agent's own transcript.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spot {
    pub session: String,
    /// Whatever else its host needs.
    pub detail: Value,
}

/// This driver's mark.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Place {
    spot: Spot,
    /// Tells the runs of one session apart.
    run: String,
    /// A token for the calls of the client's tools that are open. The agent never hears of them.
    open: Option<String>,
}

struct Process {
    piped: Piped,
    host: Box<dyn Host>,
    calls: mpsc::Receiver<Incoming>,
    model: Option<String>,
    /// Where its current conversation stands. None in the middle of a run.
    place: Option<Place>,
    _port: Loopback,
}

pub struct Relayed {
    program: &'static dyn Program,
    agent: Agent,
    berth: Berth,
    policy: Arc<Policy>,
    process: Option<Process>,
    /// What the next run goes on from: a place and whether it is the last, and messages that the agent has not had.
    from: Option<(Place, bool)>,
    unheard: Vec<Message>,
    /// Set when the agent could not open a conversation, so that the next one is built from the history.
    distrusted: bool,
}

impl Relayed {
    pub fn new(program: &'static dyn Program, agent: Agent, berth: Berth) -> Self {
        let policy = Arc::new(Policy::new(program, &agent));
        Self { program, agent, berth, policy, process: None, from: None, unheard: Vec::new(), distrusted: false }
    }

    async fn launch(&self, model: Option<&str>) -> Result<Process, Failure> {
        let (router, calls) = exchange::router();
        let port = Loopback::serve(router).await.map_err(Failure::internal)?;
        let mcp = self.berth.servers.url().await;
        let launch = Launch { agent: &self.agent, model, url: &port.url, mcp: mcp.as_deref() };
        let command = self.program.command(&launch).await.map_err(|error| match error.downcast::<Failure>() {
            Ok(failure) => failure,
            Err(error) => unstartable(&self.agent, error),
        })?;
        let (piped, pipes) = Piped::spawn(command, &self.agent, &self.berth)?;
        let host = piped.prepare(self.program.connect(pipes, &launch)).await?;
        Ok(Process { piped, host, calls, model: model.map(str::to_owned), place: None, _port: port })
    }

    /// A process with the model, whose conversation stands where the last `seek` asked.
    async fn ready(&mut self, model: Option<&str>) -> Result<(Process, Spot), Failure> {
        let fits = |process: &Process| process.model.as_deref() == model && !process.piped.terminal.has_exited();
        if !self.process.as_ref().is_some_and(fits) {
            self.stop().await;
        }
        let mut process = match self.process.take() {
            Some(process) => process,
            None => self.launch(model).await?,
        };
        let spot = match (process.place.take(), self.from.take()) {
            (Some(place), Some((from, _))) if place == from => place.spot,
            (_, from) => {
                let opening = process.host.open(from.map(|(place, is_last)| (place.spot, is_last)));
                let opened = process.piped.prepare(opening).await;
                self.distrusted = opened.is_err();
                opened?
            }
        };
        Ok((process, spot))
    }
}

#[async_trait]
impl Driver for Relayed {
    async fn seek(&mut self, context: Context) -> bool {
        (self.from, self.unheard) = match context {
            Context::Unmarked => return false,
            Context::History(messages) => (None, messages),
            Context::Mark(mark) => {
                let Ok(place) = Place::deserialize(&mark.0) else { return false };
                let live = self.process.as_ref().filter(|process| !process.piped.terminal.has_exited());
                let is_live = live.is_some_and(|process| process.place.as_ref() == Some(&place));
                let is_last = is_live || head::is(&mark);
                let is_known = is_live || (!self.distrusted && self.program.remembers(&place.spot, is_last));
                match place.open.as_deref().map_or(Some(Vec::new()), stash::find) {
                    Some(open) if is_known => (Some((place, is_last)), open),
                    _ => return false,
                }
            }
        };
        true
    }

    async fn run(&mut self, input: Vec<Message>, settings: Arc<Settings>, reply: &mut Reply) -> Result<End, Failure> {
        let messages = std::mem::take(&mut self.unheard).into_iter().chain(input).collect();
        let prompt = stash::prompt(messages).map_err(unwritable)?;
        let Some(ready) = reply.halt().run_until_cancelled(self.ready(settings.model.as_deref())).await else {
            return Ok(End::new(StopReason::Interrupted));
        };
        let (mut process, mut spot) = ready?;
        head::forget().map_err(unwritable)?;
        // A failure of the agent's own ends its process; one of the provider's leaves it running.
        let outcome = turn::run(self, &mut process, &mut spot, prompt, &settings, reply).await?;
        let process = self.process.insert(process);
        let (end, is_exact) = outcome?;
        if !is_exact {
            return Ok(end);
        }
        let calls = [Message::Assistant { text: String::new(), calls: end.calls.clone() }];
        let open = (!end.calls.is_empty()).then(|| stash::keep(&calls)).transpose().map_err(unwritable)?;
        let place = Place { spot, run: uuid::Uuid::new_v4().simple().to_string(), open };
        let mark = Mark(serde_json::to_value(&place).map_err(Failure::internal)?);
        head::set(&mark);
        // A correction follows with no `seek`.
        (self.from, process.place) = (Some((place.clone(), true)), Some(place));
        self.unheard = calls.into();
        Ok(End { mark: Some(mark), ..end })
    }

    async fn warm(&mut self, settings: &Settings) -> Result<(), Failure> {
        if self.process.is_none() {
            // Much of an agent's start is put off until its first conversation.
            let mut process = self.launch(settings.model.as_deref()).await?;
            process.piped.prepare(process.host.open(None)).await?;
            self.process = Some(process);
        }
        Ok(())
    }

    async fn stop(&mut self) {
        if let Some(process) = self.process.take() {
            process.piped.terminal.signal(rustix::process::Signal::KILL);
            process.piped.terminal.exited().await;
        }
    }
}
