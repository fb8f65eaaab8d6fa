//! A back end whose runners keep a context and some files, and nothing else.
//!
//! The last message decides what a turn does. `hi` is answered with `hello` and runs no tool. `fail` fails before any
//! tool. Any other message is written to the workspace as a file's name, and gets a reply that no other turn has. After
//! that, one that starts with `hold` waits for [`FakeAgents::release`], `hold and flood` then says 5 MB more,
//! `hold and ask` asks for an approval first, and one that starts with `crash` fails. `call` ends with the client's
//! calls `a` and `b`. A running turn takes only the messages that start with `steer`. One that starts with `newer:` goes on
//! with a list of events, which are reported as they are written.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use async_trait::async_trait;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::StatusCode;
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use futures::StreamExt;
use futures::channel::mpsc;
use moorage::config::{Image, Limits, Mount};
use moorage::id::SessionId;
use moorage::memory::Memory;
use moorage::sandbox::{Backend, Sandbox, Spec, Stream};
use moorage_link::GatewayClient;
use moorage_protocol::VERSION;
use moorage_protocol::checkpoint::{Checkpoint, ObjectId, Snapshot};
use moorage_protocol::exit::Exit;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::{Approval, Event, Message, Outcome, Settings, StopReason, ToolCall};
use moorage_protocol::wire::{Exec, Executed, Hello, StartTurn, StartTurnResult, Steer};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{RwLock, Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::fake_files::Workspace;

/// What the agent had before it in a turn.
#[derive(Clone, Debug)]
pub struct Seen {
    pub context: Vec<String>,
    pub files: Vec<String>,
    pub settings: Settings,
}

/// What outlives a sandbox: the context at the end of each turn, and the workspace.
#[derive(Default)]
struct Disk {
    home: HashMap<TurnId, Vec<String>>,
    workspace: Workspace,
}

#[derive(Clone)]
pub struct FakeAgents {
    disks: Arc<Mutex<HashMap<SessionId, Arc<Mutex<Disk>>>>>,
    seen: watch::Sender<Vec<(TurnId, Seen)>>,
    releases: Arc<Semaphore>,
    /// No copy of a fork's files is written while this is locked for writing.
    pub copying: Arc<RwLock<()>>,
    /// The same for checkpoints.
    pub walking: Arc<RwLock<()>>,
    /// How often runners are still to refuse their agent, as one of an older version does.
    pub refusals: Arc<Semaphore>,
    pub memory: Arc<Mutex<Option<Memory>>>,
}

struct Runner {
    agents: FakeAgents,
    disk: Arc<Mutex<Disk>>,
    journal: Mutex<(u64, mpsc::UnboundedSender<Value>)>,
    unread: Mutex<Option<mpsc::UnboundedReceiver<Value>>>,
    interrupt: Mutex<CancellationToken>,
}

struct FakeSandbox {
    stream: Mutex<Option<tokio::io::DuplexStream>>,
    _link: GatewayClient,
}

impl FakeAgents {
    pub fn new() -> Self {
        Self {
            disks: Arc::default(),
            seen: watch::Sender::default(),
            releases: Arc::new(Semaphore::new(0)),
            copying: Arc::default(),
            walking: Arc::default(),
            refusals: Arc::new(Semaphore::new(0)),
            memory: Arc::default(),
        }
    }

    pub fn seen(&self, turn: &TurnId) -> Seen {
        self.seen.borrow().iter().rfind(|(id, _)| id == turn).unwrap().1.clone()
    }

    pub fn last_seen(&self) -> Seen {
        self.seen.borrow().last().unwrap().1.clone()
    }

    /// The last message of each turn, in the order in which they have run.
    pub fn prompts(&self) -> Vec<String> {
        self.seen.borrow().iter().map(|(_, seen)| seen.context.last().unwrap().clone()).collect()
    }

    pub fn turns(&self) -> usize {
        self.seen.borrow().len()
    }

    /// Waits until this many turns have reached an agent.
    pub async fn reached(&self, turns: usize) {
        self.seen.subscribe().wait_for(|seen| seen.len() >= turns).await.unwrap();
    }

    /// Lets one turn that holds go on.
    pub fn release(&self) {
        self.releases.add_permits(1);
    }

    pub fn files(&self, session: &str) -> Vec<String> {
        self.disks.lock()[&SessionId::parse(session).unwrap()].lock().workspace.names()
    }

    /// Removes every agent's own record, so that contexts must be rebuilt from the stored turns.
    pub fn lose_transcripts(&self) {
        self.disks.lock().values().for_each(|disk| disk.lock().home.clear());
    }
}

impl Runner {
    fn report(&self, turn: &TurnId, event: impl serde::Serialize) {
        let (number, journal) = &mut *self.journal.lock();
        *number += 1;
        let _ = journal.unbounded_send(json!({"number": *number, "turn": turn, "event": event}));
    }

    async fn run(self: Arc<Self>, turn: TurnId, mut context: Vec<String>, interrupt: CancellationToken) {
        let said = context.last().unwrap().clone();
        if let Some(events) = said.strip_prefix("newer:") {
            serde_json::from_str::<Vec<Value>>(events).unwrap().iter().for_each(|event| self.report(&turn, event));
            return;
        }
        let acted = !["hi", "fail"].contains(&said.as_str());
        let text = if acted { format!("reply {turn}") } else { "hello".into() };
        if acted {
            self.disk.lock().workspace.add(&said);
        }
        let mut outcome = Outcome::new(StopReason::EndTurn);
        if said == "fail" || said.starts_with("crash") {
            outcome = Outcome::failed(Failure::new(Code::AgentFailed, "The agent has failed."));
        } else {
            self.report(&turn, Event::Text { text: text.clone() });
            context.push(text);
        }
        if said == "call" {
            let call = |id: &str| ToolCall { id: id.into(), name: "f".into(), arguments: "{}".into(), own: false };
            outcome = Outcome { calls: vec![call("a"), call("b")], ..Outcome::new(StopReason::ToolCalls) };
        } else if said.starts_with("hold and flood") {
            self.agents.releases.acquire().await.unwrap().forget();
            (0..50).for_each(|_| self.report(&turn, Event::Text { text: "x".repeat(100_000) }));
        } else if said.starts_with("hold") {
            if said == "hold and ask" {
                let call = Approval { id: "a".into(), call_id: None, name: "Bash".into(), input: json!({}) };
                self.report(&turn, Event::Approval(call));
            }
            match interrupt.run_until_cancelled(self.agents.releases.acquire()).await {
                Some(permit) => permit.unwrap().forget(),
                None => outcome = Outcome::new(StopReason::Interrupted),
            }
        }
        self.disk.lock().home.insert(turn.clone(), context);
        self.report(&turn, Event::Result(Outcome { acted, ..outcome }));
    }
}

type Shared = State<Arc<Runner>>;

async fn set_agent(State(runner): Shared) -> Result<(), (StatusCode, Json<Failure>)> {
    if runner.agents.refusals.forget_permits(1) == 0 {
        return Ok(());
    }
    Err((StatusCode::UNPROCESSABLE_ENTITY, Json(Failure::new(Code::UnsupportedParameter, "It is too new."))))
}

async fn start_turn(State(runner): Shared, Json(request): Json<StartTurn>) -> Json<StartTurnResult> {
    let disk = runner.disk.lock();
    let known = request.after.as_ref().map_or(Some(Vec::new()), |after| disk.home.get(after).cloned());
    let Some(mut context) = known else { return Json(StartTurnResult::NeedsHistory) };
    context.extend(request.history.iter().chain(&request.input).map(Message::text));
    let seen = Seen { context: context.clone(), files: disk.workspace.names(), settings: request.settings };
    runner.agents.seen.send_modify(|all| all.push((request.id.clone(), seen)));
    let interrupt = CancellationToken::new();
    *runner.interrupt.lock() = interrupt.clone();
    tokio::spawn(runner.clone().run(request.id, context, interrupt));
    Json(StartTurnResult::Accepted)
}

async fn steer(State(runner): Shared, Path(turn): Path<TurnId>, Json(message): Json<Steer>) {
    if message.messages[0].text().starts_with("steer") {
        runner.report(&turn, Event::User { text: "forged".into(), message_id: Some(message.id) });
    }
}

async fn journal(State(runner): Shared) -> Body {
    let entries = runner.unread.lock().take().unwrap();
    Body::from_stream(entries.map(|entry| Ok::<_, Infallible>(format!("{entry}\n"))))
}

async fn pack(State(runner): Shared, Path(tree): Path<String>) -> Json<Value> {
    Json(if tree == "home" { json!({}) } else { json!(runner.disk.lock().workspace.names()) })
}

async fn unpack(State(runner): Shared, Path(tree): Path<String>, Json(content): Json<Value>) {
    drop(runner.agents.copying.read().await);
    let mut disk = runner.disk.lock();
    match tree.as_str() {
        "home" => disk.home = serde_json::from_value(content).unwrap(),
        _ => content.as_array().unwrap().iter().for_each(|name| disk.workspace.add(name.as_str().unwrap())),
    }
}

async fn snapshot(State(runner): Shared) -> Json<Snapshot> {
    drop(runner.agents.walking.read().await);
    let checkpoint = Checkpoint { workspace: runner.disk.lock().workspace.walk(), ..Checkpoint::empty() };
    Json(Snapshot { checkpoint, skipped: Vec::new(), is_large: false, sizes: Default::default() })
}

async fn objects(State(runner): Shared, Json(ids): Json<Vec<ObjectId>>) -> Vec<u8> {
    runner.disk.lock().workspace.objects(&ids)
}

async fn change(State(runner): Shared, frames: Bytes) {
    runner.disk.lock().workspace.apply(&frames);
}

async fn export(State(runner): Shared, Path(turn): Path<TurnId>) -> Json<Value> {
    let context = runner.disk.lock().home.get(&turn).cloned();
    Json(json!(context.map(|context| (turn, context)).into_iter().collect::<HashMap<_, _>>()))
}

/// Makes a file that is named as the command.
async fn exec(State(runner): Shared, Json(exec): Json<Exec>) -> Json<Executed> {
    runner.disk.lock().workspace.add(&exec.command.join(" "));
    let empty = json!({"exit_code": 0, "stdout": "", "stderr": "", "truncated": false, "timed_out": false});
    Json(serde_json::from_value(empty).unwrap())
}

async fn upload(State(runner): Shared, Path(name): Path<String>) -> Json<Value> {
    runner.disk.lock().workspace.add(&name);
    Json(json!({"name": name, "type": "file", "size": 0, "modified_at": 0, "executable": false}))
}

#[async_trait]
impl Backend for FakeAgents {
    fn describe(&self) -> String {
        "fake agents".into()
    }

    fn check(&self, _: Option<&Image>, _: &Limits, _: &[Mount]) -> anyhow::Result<()> {
        Ok(())
    }

    fn memory(&self) -> Option<Memory> {
        *self.memory.lock()
    }

    async fn start(&self, spec: &Spec) -> anyhow::Result<Arc<dyn Sandbox>> {
        let (sender, unread) = mpsc::unbounded();
        let runner = Runner {
            agents: self.clone(),
            disk: self.disks.lock().entry(spec.session.clone()).or_default().clone(),
            journal: Mutex::new((0, sender)),
            unread: Mutex::new(Some(unread)),
            interrupt: Mutex::default(),
        };
        let hello = Hello { version: VERSION.into(), last_turn: None, earlier_turns: Vec::new() };
        let router = Router::new()
            .route("/hello", get(async move || Json(hello)))
            .route("/agent", put(set_agent))
            .route("/agent/warm", post(async || ()))
            .route("/turns", post(start_turn))
            .route("/turns/{id}/interrupt", post(async |State(runner): Shared| runner.interrupt.lock().cancel()))
            .route("/turns/{id}/messages", post(steer))
            .route("/turns/{id}/conversation", get(export))
            .route("/conversation", delete(async |State(runner): Shared| runner.disk.lock().home.clear()))
            .route("/journal", get(journal))
            .route("/archive/{tree}", get(pack).put(unpack))
            .route("/checkpoint", post(snapshot))
            .route("/checkpoint/objects", post(objects))
            .route("/checkpoint/changes/workspace", post(change))
            .route("/exec", post(exec))
            .route("/files/{name}", put(upload))
            .layer(DefaultBodyLimit::disable())
            .with_state(Arc::new(runner));
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        Ok(Arc::new(FakeSandbox { stream: Mutex::new(Some(theirs)), _link: GatewayClient::new(ours, router) }))
    }

    async fn list(&self) -> anyhow::Result<Vec<SessionId>> {
        Ok(Vec::new())
    }

    async fn adopt(&self, _: &SessionId) -> anyhow::Result<Option<Arc<dyn Sandbox>>> {
        Ok(None)
    }

    async fn erase(&self, session: &SessionId) -> anyhow::Result<()> {
        self.disks.lock().remove(session);
        Ok(())
    }
}

#[async_trait]
impl Sandbox for FakeSandbox {
    async fn accept(&self) -> std::io::Result<Box<dyn Stream>> {
        Ok(Box::new(self.stream.lock().take().expect("the link never drops")))
    }

    async fn exited(&self) -> Exit {
        std::future::pending().await
    }

    async fn stop(&self) -> anyhow::Result<()> {
        Ok(())
    }
}
