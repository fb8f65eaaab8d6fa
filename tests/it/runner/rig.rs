//! A real runner in bubblewrap, with the test in the gateway's place and the scripted model behind it.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::Response;
use futures::StreamExt;
use futures::stream::BoxStream;
use moorage::config::{self, Limits, Mount};
use moorage::id::SessionId;
use moorage::sandbox::{self, Backend, Sandbox, Spec};
use moorage_link::RunnerClient;
use moorage_protocol::catalog::Driver;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::files::Tree;
use moorage_protocol::id::TurnId;
use moorage_protocol::place;
use moorage_protocol::turn::{Event, Message, Outcome, Settings, StopReason};
use moorage_protocol::wire::{Agent, Exec, JournalEntry, StartTurn, StartTurnResult};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{MOORAGE, Model, PROVIDER_KEY, claude, within};

pub struct Rig {
    pub model: Model,
    pub agent: Agent,
    pub link: RunnerClient,
    pub sandbox: Arc<dyn Sandbox>,
    /// For the next order.
    pub settings: Settings,
    /// The last turn that did not fail.
    pub after: Option<TurnId>,
    entries: BoxStream<'static, JournalEntry>,
    read: u64,
    backend: Arc<dyn Backend>,
    spec: Spec,
    _dir: Arc<TempDir>,
}

#[derive(Debug)]
pub struct Turn {
    pub id: TurnId,
    pub text: String,
    pub events: Vec<Event>,
    pub outcome: Outcome,
}

pub fn agent(driver: Driver) -> Agent {
    let program = (driver == Driver::ClaudeCode).then(|| place::AGENT.to_owned());
    serde_json::from_value(json!({"driver": driver, "program": program})).unwrap()
}

impl Rig {
    pub async fn shell() -> Self {
        Self::start(agent(Driver::Shell), None).await
    }

    pub async fn claude() -> Self {
        Self::start(agent(Driver::ClaudeCode), None).await
    }

    /// Claude Code, after the lines of `sh` in `prelude` have run in its terminal.
    pub async fn claude_after(prelude: &str) -> Self {
        let agent = Agent { program: Some("/opt/wrapper".into()), ..agent(Driver::ClaudeCode) };
        Self::start(agent, Some(format!("#!/bin/sh\n{prelude}\nexec {} \"$@\"\n", place::AGENT))).await
    }

    pub async fn start(agent: Agent, wrapper: Option<String>) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let settings = config::Sandbox { backend: config::Backend::Bubblewrap, ..Default::default() };
        let data = dir.path().join("data");
        std::fs::create_dir(&data).unwrap();
        let backend = sandbox::open_with_runner(&settings, &data, Path::new(MOORAGE)).await.unwrap();
        let mounts = Vec::from_iter(wrapper.map(|script| {
            let source = dir.path().join("wrapper");
            std::fs::write(&source, script).unwrap();
            std::fs::set_permissions(&source, PermissionsExt::from_mode(0o755)).unwrap();
            Mount { source, target: PathBuf::from("/opt/wrapper"), writable: false }
        }));
        let spec = Spec {
            session: SessionId::random(),
            image: None,
            workspace: None,
            read_only_workspace: false,
            is_ephemeral: false,
            cloning: None,
            agent: (agent.driver == Driver::ClaudeCode).then(claude),
            mounts,
            limits: Limits::default(),
        };
        Self::launch(backend, spec, agent, Model::start(), Arc::new(dir)).await
    }

    async fn launch(backend: Arc<dyn Backend>, spec: Spec, agent: Agent, model: Model, dir: Arc<TempDir>) -> Self {
        let sandbox = backend.start(&spec).await.unwrap();
        let (link, entries) = connect(sandbox.as_ref(), &model, 0).await;
        let (settings, after) = Default::default();
        Self { model, agent, link, sandbox, settings, after, entries, read: 0, backend, spec, _dir: dir }
    }

    async fn sibling(&self, spec: Spec) -> Self {
        let (agent, model) = (self.agent.clone(), self.model.clone());
        let mut rig = Self::launch(self.backend.clone(), spec, agent, model, self._dir.clone()).await;
        (rig.settings, rig.after) = (self.settings.clone(), self.after.clone());
        rig
    }

    /// Stops the sandbox, and starts another on its files.
    pub async fn hibernate(&mut self) {
        self.sandbox.stop().await.unwrap();
        self.sandbox = self.backend.start(&self.spec).await.unwrap();
        self.read = 0;
        (self.link, self.entries) = connect(self.sandbox.as_ref(), &self.model, 0).await;
    }

    /// Another session with the conversation so far.
    pub async fn fork(&self) -> Self {
        self.fork_at(self.after.as_ref().unwrap()).await
    }

    pub async fn fork_at(&self, turn: &TurnId) -> Self {
        let archive = self.link.export_conversation(turn).await.unwrap();
        let fork = self.sibling(Spec { session: SessionId::random(), ..self.spec.clone() }).await;
        fork.link.write_archive(Tree::Home, archive).await.unwrap();
        fork
    }

    /// Drops the link, as a gateway that is killed does, and takes the runner's next one.
    pub async fn reconnect(&mut self) {
        self.link = RunnerClient::new(tokio::io::empty(), Router::new());
        self.entries = futures::stream::empty().boxed();
        (self.link, self.entries) = connect(self.sandbox.as_ref(), &self.model, self.read).await;
    }

    pub fn order(&self, input: Vec<Message>) -> StartTurn {
        let (after, settings) = (&self.after, &self.settings);
        let order = json!({"id": TurnId::random(), "after": after, "input": input, "settings": settings});
        serde_json::from_value(order).unwrap()
    }

    pub async fn set_agent(&self) {
        self.link.set_agent(&self.agent).await.unwrap();
    }

    pub async fn warm(&self) {
        self.set_agent().await;
        within("warming", self.link.warm()).await.unwrap();
    }

    pub async fn offer(&self, order: &StartTurn) -> StartTurnResult {
        self.set_agent().await;
        within("a receipt", self.link.start_turn(order)).await.unwrap()
    }

    pub async fn begin(&self, text: &str) -> TurnId {
        let order = self.order(vec![Message::user(text)]);
        assert_eq!(self.offer(&order).await, StartTurnResult::Accepted);
        order.id
    }

    pub async fn say(&mut self, text: &str) -> Turn {
        self.send(vec![Message::user(text)]).await
    }

    pub async fn send(&mut self, input: Vec<Message>) -> Turn {
        self.run(self.order(input)).await
    }

    pub async fn run(&mut self, order: StartTurn) -> Turn {
        assert_eq!(self.offer(&order).await, StartTurnResult::Accepted);
        self.finish().await
    }

    pub async fn interrupt(&self, turn: &TurnId) {
        self.link.interrupt(turn).await.unwrap();
    }

    pub async fn next(&mut self) -> JournalEntry {
        let entry = within("an event", self.entries.next()).await.expect("the journal ended");
        self.read += 1;
        assert_eq!(entry.number, self.read);
        self.link.trim_journal(self.read).await.unwrap();
        entry
    }

    pub async fn until(&mut self, wanted: impl Fn(&Event) -> bool) -> Event {
        loop {
            match self.next().await.event {
                event if wanted(&event) => return event,
                Event::Result(outcome) => panic!("the turn ended first: {outcome:?}"),
                _ => {}
            }
        }
    }

    /// As [`Self::finish`], for a turn in which the model is meant to refuse a call.
    pub async fn until_result(&mut self) -> Outcome {
        loop {
            if let Event::Result(outcome) = self.next().await.event {
                return outcome;
            }
        }
    }

    /// The entries up to the link's end.
    pub async fn rest(&mut self) -> Vec<JournalEntry> {
        within("the journal's end", self.entries.by_ref().collect()).await
    }

    /// Reads on to the next result.
    pub async fn finish(&mut self) -> Turn {
        let (mut text, mut events) = (String::new(), Vec::new());
        loop {
            let JournalEntry { turn, event, .. } = self.next().await;
            event.apply_to(&mut text);
            let Event::Result(outcome) = event else {
                events.push(event);
                continue;
            };
            if outcome.stop_reason != StopReason::Failed {
                self.after.clone_from(&turn);
            }
            assert_eq!(self.model.rejections(), [""; 0]);
            return Turn { id: turn.unwrap(), text, events, outcome };
        }
    }

    /// The standard output of a line of `sh`.
    pub async fn sh(&self, line: &str) -> String {
        let exec = Exec { command: vec!["sh".into(), "-c".into(), line.into()], timeout: Some(60), ..Exec::default() };
        self.link.exec(&exec).await.unwrap().stdout
    }

    /// The ids of the processes whose command line starts with `command`.
    pub async fn processes(&self, command: &str) -> String {
        let list = "for p in /proc/[0-9]*; do case $(tr '\\0' ' ' <$p/cmdline) in";
        self.sh(&format!("{list} '{command}'*) echo ${{p#/proc/}};; esac; done")).await
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let sandbox = self.sandbox.clone();
        tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(sandbox.stop())).unwrap();
    }
}

impl Turn {
    /// The text of a turn that ended for this reason.
    #[track_caller]
    pub fn ended(&self, reason: StopReason) -> &str {
        assert_eq!(self.outcome.stop_reason, reason, "{:?}", self.outcome);
        &self.text
    }

    #[track_caller]
    pub fn ok(&self) -> &str {
        self.ended(StopReason::EndTurn)
    }

    #[track_caller]
    pub fn failed(&self, code: Code) -> &Failure {
        self.outcome
            .error
            .as_ref()
            .filter(|failure| failure.code == code)
            .unwrap_or_else(|| panic!("{:?}", self.outcome))
    }
}

async fn connect(sandbox: &dyn Sandbox, model: &Model, after: u64) -> (RunnerClient, BoxStream<'static, JournalEntry>) {
    let stream = within("the runner", sandbox.accept()).await.unwrap();
    let link = RunnerClient::new(stream, Router::new().fallback(proxy).with_state(model.address));
    let journal = link.journal(after).await.unwrap().take_while(|entry| std::future::ready(entry.is_ok()));
    (link, journal.map(|entry| entry.unwrap().0).boxed())
}

async fn proxy(State(model): State<std::net::SocketAddr>, mut request: Request) -> Response {
    let path = request.uri().to_string();
    *request.uri_mut() = format!("http://{model}{}", path.strip_prefix("/model").unwrap()).parse().unwrap();
    request.headers_mut().insert("x-api-key", PROVIDER_KEY.parse().unwrap());
    request.headers_mut().remove(header::HOST);
    let client = hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new()).build_http();
    match client.request(request).await {
        Ok(response) => response.map(Body::new),
        Err(error) => Response::builder().status(502).body(error.to_string().into()).unwrap(),
    }
}
