//! Terminals as WebSockets: the agent's, and one for any other program.

use axum::extract::{Request, State};
use axum::http::{Extensions, HeaderMap};
use axum::response::Response;
use moorage_link::RunnerClient;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::terminal::{
    MAX_WAITING_PROMPTS, Resize, TerminalControl, TtyControl, TtyExit, TtyStart, TypedPrompt,
};
use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use utoipa::{IntoParams, ToSchema};

use super::relay::{self, Texts};
use super::{InPath, Session};
use crate::access::{Caller, TICKET_LIFE};
use crate::api::{ApiError, AppState, ErrorBody, Json, Path, Query, auth, cutoff};
use crate::id::SessionId;
use crate::session::{RunnerAccess, Sessions};
use crate::store::{SessionRecord, millis, now};

#[derive(Serialize, ToSchema)]
pub struct TerminalTicket {
    ticket: String,
    expires_at: i64,
}

/// Get a ticket that opens one of this session's terminals once, within 30 seconds.
#[utoipa::path(post, path = "/sessions/{id}/terminal/ticket", tag = "sessions", params(InPath),
    responses((status = 200, body = TerminalTicket), (status = "default", body = ErrorBody)))]
pub async fn create_ticket(
    State(state): State<AppState>,
    caller: Caller,
    Session(session): Session,
) -> Result<Json<TerminalTicket>, ApiError> {
    let expires_at = (now() + millis(TICKET_LIFE)) / 1000;
    Ok(Json(TerminalTicket { ticket: state.tickets.issue(&caller, session.id.as_str()).await?, expires_at }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct WithTicket {
    /// In place of a key, for a browser.
    ticket: Option<String>,
}

/// Open the agent's terminal as a WebSocket. The session wakes, and stays live while it is open.
///
/// Binary messages are the terminal's bytes, both ways. A text message `{"cols": 80, "rows": 24}` sets its size.
#[utoipa::path(get, path = "/sessions/{id}/terminal", tag = "sessions", params(InPath, WithTicket),
    responses((status = 101, description = "The WebSocket is open."), (status = "default", body = ErrorBody)))]
pub async fn open_terminal(
    State(state): State<AppState>,
    Path(InPath { id }): Path<InPath>,
    Query(WithTicket { ticket }): Query<WithTicket>,
    request: Request,
) -> Result<Response, ApiError> {
    let (caller, session) = admit(&state, request.headers(), request.extensions(), &id, ticket).await?;
    let (prompts, typed) = mpsc::channel(MAX_WAITING_PROMPTS + 1);
    let (ends, own) = mpsc::channel(MAX_WAITING_PROMPTS + 1);
    tokio::spawn(run_prompts(state.sessions.clone(), caller, session.id.clone(), typed, ends));
    let of_client = |text: &str| rewrite::<Resize>(text).ok_or("Keys are binary messages; text is for a size.");
    let of_runner = move |text: &str| {
        let _ = prompts.try_send(serde_json::from_str(text).ok()?);
        None
    };
    let connect = |link: RunnerClient| async move { link.terminal().await };
    relay::open(state, &session.id, request, connect, Texts { of_client, of_runner, own }).await
}

/// Run a program in a terminal of its own, as a WebSocket. The session wakes, and stays live while it is open.
///
/// The first message is a text such as `{"command": ["bash"], "cols": 80, "rows": 24}`. Binary messages are then the
/// terminal's bytes, both ways. `{"cols": 80, "rows": 24}` sets its size, and `{"signal": "INT"}` sends a signal. The
/// server's last message is a text such as `{"exit_code": 0}`.
#[utoipa::path(get, path = "/sessions/{id}/exec", tag = "sessions", params(InPath, WithTicket),
    responses((status = 101, description = "The WebSocket is open."), (status = "default", body = ErrorBody)))]
pub async fn open_exec(
    State(state): State<AppState>,
    Path(InPath { id }): Path<InPath>,
    Query(WithTicket { ticket }): Query<WithTicket>,
    request: Request,
) -> Result<Response, ApiError> {
    let (_, session) = admit(&state, request.headers(), request.extensions(), &id, ticket).await?;
    let mut is_first = true;
    let of_client = move |text: &str| {
        if std::mem::take(&mut is_first) {
            rewrite::<TtyStart>(text)
                .ok_or("The first message has `cols` and `rows`, and may have `command` and `term`.")
        } else {
            rewrite::<TtyControl>(text).ok_or("Keys are binary messages; text is for a size or a signal.")
        }
    };
    let texts = Texts { of_client, of_runner: rewrite::<TtyExit>, own: mpsc::channel(1).1 };
    relay::open(state, &session.id, request, |link| async move { link.tty().await }, texts).await
}

async fn admit(
    state: &AppState,
    headers: &HeaderMap,
    extensions: &Extensions,
    id: &str,
    ticket: Option<String>,
) -> Result<(Caller, SessionRecord), ApiError> {
    let Some(ticket) = ticket else {
        let caller = auth::admit(state, headers).await?;
        cutoff::watch(extensions, &caller);
        let session = state.sessions.find(&caller, id).await?;
        return Ok((caller, session));
    };
    let void = || Failure::new(Code::InvalidApiKey, "This ticket is used, old or another's. Ask for a new one.");
    let (holder, meant) = state.tickets.redeem(&ticket).await?.ok_or_else(void)?;
    cutoff::watch(extensions, &holder);
    auth::check_origin(&state.config(), headers)?;
    let session = state.sessions.find(&holder, id).await.ok();
    let session = session.filter(|session| session.id.as_str() == meant.expose_secret()).ok_or_else(void)?;
    Ok((holder, session))
}

/// Runs a viewer's prompts in order, even those that still wait when it leaves, and tells the runner how each ends.
async fn run_prompts(
    sessions: Sessions,
    caller: Caller,
    session: SessionId,
    mut typed: mpsc::Receiver<TypedPrompt>,
    ends: mpsc::Sender<String>,
) {
    while let Some(prompt) = typed.recv().await
        && !caller.rotation().is_cancelled()
    {
        // A prompt that has waited must not undo a stop.
        let Ok(Some(_guard)) = sessions.borrow_if_running(&session, RunnerAccess::Run).await else { return };
        let failure = Box::pin(sessions.run_typed(&caller, &session, prompt)).await.err().map(|it| it.message);
        if let Ok(end) = serde_json::to_string(&TerminalControl::PromptEnd { failure }) {
            let _ = ends.send(end).await;
        }
    }
}

/// Returns the text in its usual form, if it is a `T`.
fn rewrite<T: Serialize + DeserializeOwned>(text: &str) -> Option<String> {
    serde_json::to_string(&serde_json::from_str::<T>(text).ok()?).ok()
}
