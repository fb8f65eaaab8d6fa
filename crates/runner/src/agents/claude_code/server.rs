//! The routes that the CLI calls on its loopback port: the provider's API and the mod's routes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, post};
use axum::{Json, Router};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use moorage_protocol::terminal::TypedPrompt;
use moorage_protocol::turn::{Event, Usage};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::load::{Load, Loader};
use super::prompts::{Asker, Prompts};
use crate::context::DriverContext;
use crate::model::{AgentCall, CallKind, ModelClient};
use crate::reply::clip;
use crate::uplink::ModelCall;

/// A request from the mod times out after ten minutes. So the runner answers "no decision yet" after this long, and the
/// mod asks again.
const PERMIT_POLL: Duration = Duration::from_secs(240);
const MAX_DRAFT_BYTES: usize = 1 << 20;

/// A message from the CLI process to the running turn. Messages arrive in order.
pub enum Signal {
    /// A model call of the main conversation.
    Call(Box<AgentCall>),
    /// Another model call has begun: a subagent's, or a compaction.
    AuxiliaryCall,
    /// An auxiliary call has ended, and used this many tokens.
    Used(Usage),
    /// The mod asks for the turn's prompt and settings.
    Handoff(Asker),
    Report(Report),
    /// The mod asks whether this tool may run.
    ToolCheck(String),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Report {
    /// The ids of the calls that have started since the last report, and the results that have come. A report can
    /// arrive after the model call that has these results.
    Tools {
        started: Vec<String>,
        results: Vec<ToolResult>,
    },
    System(Notice),
    Dialog,
    Complete {
        row: Option<String>,
        error: Option<String>,
    },
}

#[derive(Deserialize)]
pub struct ToolResult {
    pub id: String,
    pub text: String,
    pub is_error: bool,
}

#[derive(Deserialize)]
pub struct Notice {
    subtype: String,
    text: String,
}

impl From<Notice> for Event {
    fn from(Notice { subtype, text }: Notice) -> Self {
        Self::System { subtype: clip(&subtype), text: clip(&text) }
    }
}

struct Server {
    signals: mpsc::Sender<Signal>,
    client: ModelClient,
    loader: Loader,
    context: DriverContext,
    prompts: Prompts,
    /// The approvals that the mod is waiting for, by the key that the mod gave each call.
    permits: Mutex<HashMap<u64, Permit>>,
}

impl Server {
    /// Passes a signal to the turn. Outside one, what a person does in the CLI is no news for it.
    async fn signal(&self, signal: Signal) {
        let is_touched = self.context.keyboard.is_touched();
        match signal {
            Signal::Report(Report::Dialog) if is_touched => {}
            Signal::Report(Report::Complete { .. }) if self.prompts.end_turn() => _ = self.signals.send(signal).await,
            _ if !is_touched || self.prompts.is_in_turn() => _ = self.signals.send(signal).await,
            Signal::Used(usage) => _ = self.context.journal.push(Event::Usage(usage)),
            // A model call that is dropped gets an error.
            _ => {}
        }
    }
}

type Permit = Shared<BoxFuture<'static, Result<(), String>>>;

#[derive(Deserialize)]
struct PermitRequest {
    key: u64,
    call_id: Option<String>,
    name: String,
    #[serde(default)]
    input: Value,
}

pub fn router(
    context: &DriverContext,
    client: &ModelClient,
    prompts: &Prompts,
    loader: &Loader,
) -> (Router, mpsc::Receiver<Signal>) {
    let (signals, receiver) = mpsc::channel(64);
    let router = Router::new()
        .route("/v1/{*path}", any(model))
        .route("/mod/handoff", post(handoff))
        .route("/mod/load", post(load))
        .route("/mod/loaded", post(loaded))
        .route("/mod/draft", post(draft))
        .route("/mod/permit", post(permit))
        .route("/mod/report", post(report))
        .with_state(Arc::new(Server {
            signals,
            client: client.clone(),
            loader: loader.clone(),
            context: context.clone(),
            prompts: prompts.clone(),
            permits: Mutex::default(),
        }));
    (router, receiver)
}

async fn model(State(server): State<Arc<Server>>, request: ModelCall) -> Response {
    let (call, response) = AgentCall::new(request);
    let header = |name| call.request.headers.get(name).and_then(|value| value.to_str().ok());
    // If the agent starts another Claude Code, that process inherits this port and marks its own calls as "main" too.
    // The session id tells them apart.
    let is_this_session = header("x-claude-code-session-id").is_some_and(|id| server.loader.is_session(id));
    let kind = match header("x-claude-code-request-class").filter(|_| is_this_session) {
        Some("main") if call.streams() => CallKind::Main,
        Some("compaction") => CallKind::Compaction,
        _ => CallKind::Auxiliary,
    };
    if kind == CallKind::Main {
        server.signal(Signal::Call(Box::new(call))).await;
    } else {
        let _ = server.signals.try_send(Signal::AuxiliaryCall);
        tokio::spawn(async move {
            let usage = server.client.clone().auxiliary_call(call, kind).await;
            if usage != Usage::default() {
                server.signal(Signal::Used(usage)).await;
            }
        });
    }
    response.wait().await
}

async fn handoff(State(server): State<Arc<Server>>, Json(prompt): Json<TypedPrompt>) -> Response {
    if !server.prompts.take_expected() {
        let held = server.prompts.hold(prompt, &server.context.keyboard).await;
        return held.map(Json).map_err(|reason| Json(json!({"refusal": reason}))).into_response();
    }
    let (sender, handoff) = oneshot::channel();
    server.signal(Signal::Handoff(sender)).await;
    handoff.await.map(Json).map_err(|_| StatusCode::GONE).into_response()
}

/// Returns the conversation that the CLI is to load, or null if there is none yet.
async fn load(State(server): State<Arc<Server>>) -> Json<Option<Load>> {
    Json(tokio::time::timeout(PERMIT_POLL, server.loader.wanted()).await.unwrap_or_default())
}

async fn loaded(State(server): State<Arc<Server>>, Json(answer): Json<String>) {
    server.loader.report(answer);
}

async fn draft(State(server): State<Arc<Server>>, Json(text): Json<String>) {
    if server.context.keyboard.is_touched() && text.len() <= MAX_DRAFT_BYTES {
        server.context.keyboard.set_draft(text);
    }
}

/// Returns the decision on a tool call, or null if there is none yet.
async fn permit(
    State(server): State<Arc<Server>>,
    Json(PermitRequest { key, call_id, name, input }): Json<PermitRequest>,
) -> Json<Value> {
    server.signal(Signal::ToolCheck(name.clone())).await;
    let approvals = server.context.approvals.clone();
    let ask = || async move { approvals.ask(call_id.as_deref(), &name, input).await }.boxed().shared();
    let permit = server.permits.lock().entry(key).or_insert_with(ask).clone();
    let Ok(verdict) = tokio::time::timeout(PERMIT_POLL, permit).await else { return Json(Value::Null) };
    server.permits.lock().remove(&key);
    Json(verdict.map_or_else(|reason| json!({"decision": "deny", "reason": reason}), |()| json!({"decision": "allow"})))
}

async fn report(State(server): State<Arc<Server>>, Json(report): Json<Report>) {
    server.signal(Signal::Report(report)).await;
}
