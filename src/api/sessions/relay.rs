//! Passes a terminal between a client's WebSocket and a runner's.

use std::time::Duration;

use axum::extract::Request;
use axum::response::Response;
use futures::{SinkExt, StreamExt};
use moorage_link::RunnerClient;
use moorage_link::websocket::{self, WebSocket};
use moorage_protocol::failure::Failure;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;

use crate::api::{ApiError, AppState};
use crate::id::SessionId;
use crate::session::RunnerAccess;

/// How long the agent may take to start, and a client to take a message.
pub const PATIENCE: Duration = Duration::from_mins(2);

/// What becomes of text messages. Each side gets only what the gateway has read and written again.
pub struct Texts<C, R> {
    /// Returns the text for the runner, or the reason for closing.
    pub of_client: C,
    /// Returns the text for the client, if there is any.
    pub of_runner: R,
    /// The gateway's own texts for the runner.
    pub own: mpsc::Receiver<String>,
}

/// Answers a request for a WebSocket, and joins that to the one which `connect` opens. The session stays live meanwhile.
pub async fn open<F: Future<Output = Result<WebSocket, moorage_link::Error>>>(
    state: AppState,
    session: &SessionId,
    request: Request,
    connect: impl FnOnce(RunnerClient) -> F,
    texts: Texts<
        impl FnMut(&str) -> Result<String, &'static str> + Send + 'static,
        impl FnMut(&str) -> Option<String> + Send + 'static,
    >,
) -> Result<Response, ApiError> {
    let (response, client) = websocket::accept(request)?;
    let guard = state.sessions.borrow(session, RunnerAccess::Run).await?;
    let runner = timeout(PATIENCE, connect(guard.link.clone())).await.unwrap_or(Err(moorage_link::Error::Down));
    let runner = runner.map_err(Failure::from)?;
    tokio::spawn(async move {
        if let Some(client) = client.await {
            relay(&state, client, runner, texts).await;
        }
        drop(guard);
    });
    Ok(response)
}

/// Each direction goes at its own pace, so that a long paste cannot block the echo that it causes.
async fn relay(
    state: &AppState,
    client: WebSocket,
    runner: WebSocket,
    texts: Texts<impl FnMut(&str) -> Result<String, &'static str>, impl FnMut(&str) -> Option<String>>,
) {
    let Texts { mut of_client, mut of_runner, mut own } = texts;
    let ((mut to_client, mut from_client), (mut to_runner, mut from_runner)) = (client.split(), runner.split());
    let ended = (CloseCode::Normal, "The terminal has closed.");
    let keys = async {
        loop {
            let message = tokio::select! {
                Some(text) = own.recv() => text.into(),
                message = from_client.next() => match message {
                    Some(Ok(Message::Binary(bytes))) => Message::Binary(bytes),
                    Some(Ok(Message::Text(text))) => match of_client(&text) {
                        Ok(text) => text.into(),
                        Err(reason) => return (CloseCode::Unsupported, reason),
                    },
                    Some(Ok(Message::Ping(_) | Message::Pong(_) | Message::Frame(_))) => continue,
                    Some(Ok(Message::Close(_)) | Err(_)) | None => return ended,
                },
            };
            if to_runner.send(message).await.is_err() {
                // The other direction ends too, once it has passed on the runner's last messages.
                std::future::pending::<()>().await;
            }
        }
    };
    let heartbeat = state.config().sessions.heartbeat;
    let output = async {
        loop {
            let message = match timeout(heartbeat, from_runner.next()).await {
                Ok(Some(Ok(Message::Binary(bytes)))) => Message::Binary(bytes),
                Ok(Some(Ok(Message::Text(text)))) => match of_runner(&text) {
                    Some(text) => text.into(),
                    None => continue,
                },
                Ok(Some(Ok(Message::Close(_)) | Err(_)) | None) => return ended,
                Ok(Some(Ok(_))) => continue,
                Err(_) => Message::Ping(Default::default()),
            };
            if !matches!(timeout(PATIENCE, to_client.send(message)).await, Ok(Ok(()))) {
                return ended;
            }
        }
    };
    let (code, reason) = tokio::select! {
        end = keys => end,
        end = output => end,
        () = state.closing.cancelled() => (CloseCode::Away, "The gateway is shutting down."),
    };
    let farewell = async {
        let _ = to_client.send(Message::Close(Some(CloseFrame { code, reason: reason.into() }))).await;
        // Keys that are unread when the connection closes would reset it, and the client could lose the last output.
        let unread = from_client.by_ref().for_each(|_| std::future::ready(()));
        tokio::join!(to_client.close(), to_runner.close(), unread)
    };
    let _ = timeout(Duration::from_secs(1), farewell).await;
}
