//! What the CLI calls on its loopback port: the provider's API, and the mod's routes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, post};
use axum::{Json, Router};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::exchange::{self, Caller};
use super::request::CONDUIT;
use crate::lock::Lock;
use crate::runner::agents::Berth;
use crate::runner::agents::refused::refusal;
use crate::runner::approvals::Approvals;
use crate::runner::reply::clip;
use crate::runner::uplink::{ModelCall, Uplink};
use crate::turn::{Event, Usage};

/// A request of the mod may take ten minutes at most, so it asks again for an approval that takes longer.
const PERMIT_POLL: Duration = Duration::from_secs(240);

/// What a process has to say to the running turn, in order.
pub enum Signal {
    /// A model call of the main conversation.
    Call(Box<ModelCall>, Caller),
    /// Another model call has begun: a subagent's, or a compaction.
    Aside,
    /// Such a call has ended.
    Used(Usage),
    Cue(oneshot::Sender<Cue>),
    Report(Report),
    /// This tool is about to run, or to wait for its approval.
    ToolStart(String),
}

/// What the mod is to put into the turn.
#[derive(Clone, Serialize)]
pub struct Cue {
    pub text: Option<String>,
    pub model: Option<String>,
    pub effort: Option<&'static str>,
    pub rehearsal: bool,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Report {
    ToolResult { id: String, text: String, is_error: bool },
    System(Notice),
    Dialog,
    Complete { row: Option<String>, error: Option<String> },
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
    uplink: Uplink,
    session: String,
    approvals: Approvals,
    /// The approvals that the mod is waiting for, by its key.
    permits: Lock<HashMap<u64, Permit>>,
}

type Permit = Shared<BoxFuture<'static, Result<(), String>>>;

#[derive(Deserialize)]
struct Proposal {
    key: u64,
    name: String,
    #[serde(default)]
    input: Value,
}

pub fn router(berth: &Berth, session: &str) -> (Router, mpsc::Receiver<Signal>) {
    let (signals, receiver) = mpsc::channel(64);
    let router = Router::new()
        .route("/v1/{*path}", any(model))
        .route("/mod/cue", post(cue))
        .route("/mod/permit", post(permit))
        .route("/mod/report", post(report))
        .with_state(Arc::new(Server {
            signals,
            uplink: berth.uplink.clone(),
            session: session.to_owned(),
            approvals: berth.approvals.clone(),
            permits: Lock::default(),
        }));
    (router, receiver)
}

async fn model(
    State(server): State<Arc<Server>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    // A CLI that the agent itself starts inherits this port, and has a main conversation too.
    let is_main = uri.path() == "/v1/messages"
        && header("x-claude-code-request-class") == Some("main")
        && header("x-claude-code-session-id") == Some(&server.session);
    let call = ModelCall { method, uri, headers, body };
    let (caller, response) = Caller::new();
    if is_main {
        let _ = server.signals.send(Signal::Call(Box::new(call), caller)).await;
    } else {
        let _ = server.signals.try_send(Signal::Aside);
        tokio::spawn(async move {
            if let Some(usage) = exchange::aside(&server.uplink, call, caller).await {
                let _ = server.signals.send(Signal::Used(usage)).await;
            }
        });
    }
    response.await.unwrap_or_else(|_| refusal(StatusCode::BAD_REQUEST, "The turn is over."))
}

async fn cue(State(server): State<Arc<Server>>) -> Response {
    let (sender, cue) = oneshot::channel();
    let _ = server.signals.send(Signal::Cue(sender)).await;
    cue.await.map(Json).map_err(|_| StatusCode::GONE).into_response()
}

/// The verdict on a tool call, or null if there is none yet.
async fn permit(State(server): State<Arc<Server>>, Json(Proposal { key, name, input }): Json<Proposal>) -> Json<Value> {
    if name == CONDUIT {
        return Json(json!({"decision": "allow"}));
    }
    let _ = server.signals.send(Signal::ToolStart(name.clone())).await;
    let approvals = server.approvals.clone();
    let ask = || async move { approvals.ask(&name, input).await }.boxed().shared();
    let permit = server.permits.lock().entry(key).or_insert_with(ask).clone();
    let Ok(verdict) = tokio::time::timeout(PERMIT_POLL, permit).await else { return Json(Value::Null) };
    server.permits.lock().remove(&key);
    Json(verdict.map_or_else(|reason| json!({"decision": "deny", "reason": reason}), |()| json!({"decision": "allow"})))
}

async fn report(State(server): State<Arc<Server>>, Json(report): Json<Report>) {
    let _ = server.signals.send(Signal::Report(report)).await;
}
