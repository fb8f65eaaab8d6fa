//! The live terminal. A viewer gets the agent's screen, and types into the agent's own interface if it has one, or else
//! into a line below the screen.
//!
//! Either way, a prompt goes to the gateway over the viewer's socket, and comes back as a turn like any other. While a
//! tool call waits for approval, the keys answer that instead.

mod approval;
mod draft;
mod frame;
mod viewer;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use moorage_link::websocket::{self, WebSocket};
use moorage_protocol::terminal::{MAX_WAITING_PROMPTS, TerminalControl};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_tungstenite::tungstenite::Message;

use self::draft::Draft;
use self::frame::Frame;
use self::viewer::{Editor, Viewer};
use super::turns::{Origin, Turns};
use crate::agents::Interface;
use crate::keyboard::Typist;

const FRAME: Duration = Duration::from_millis(16);
/// How many messages with keys may wait for the agent, before the viewer is held back.
const TYPE_AHEAD: usize = 64;

pub async fn upgrade(State(turns): State<Arc<Turns>>, request: Request) -> Response {
    match websocket::accept(request) {
        Ok((response, socket)) => {
            tokio::spawn(async {
                if let Some(socket) = socket.await {
                    serve(turns, socket).await;
                }
            });
            response
        }
        Err(failure) => (StatusCode::BAD_REQUEST, axum::Json(failure)).into_response(),
    }
}

async fn serve(turns: Arc<Turns>, mut socket: WebSocket) -> Option<()> {
    let (context, interface) = (&turns.context, turns.interface());
    let (typist, mut submissions) = mpsc::channel(MAX_WAITING_PROMPTS + 1);
    let (keys, typed) = mpsc::channel(TYPE_AHEAD);
    tokio::spawn(pass_keys(turns.clone(), typed, typist.clone()));
    let editor = if interface == Interface::Own { Editor::Agent(keys) } else { Editor::Line(Draft::default()) };
    let screen = if interface == Interface::None { &context.dialogue } else { &context.screen };
    let mut viewer = Viewer::new(turns.clone(), typist.clone(), editor);
    let (mut view, mut running, mut waiting) = (screen.view(), turns.running(), context.approvals.waiting());
    let (mut painted, mut next_frame) = (Frame::default(), Instant::now());
    loop {
        tokio::select! {
            biased;
            _ = running.changed() => {}
            _ = waiting.changed() => {}
            () = context.keyboard.quit_by(&typist) => return socket.close(None).await.ok(),
            Some(submission) = submissions.recv() => {
                if let Some(prompt) = viewer.submit(submission) {
                    socket.send(serde_json::to_string(&prompt).ok()?.into()).await.ok()?;
                }
            }
            message = socket.next(), if viewer.has_room() => match message?.ok()? {
                Message::Binary(bytes) => {
                    if viewer.press(bytes).is_break() {
                        return socket.close(None).await.ok();
                    }
                }
                Message::Text(text) => match serde_json::from_str(&text) {
                    Ok(TerminalControl::Resize(size)) => {
                        viewer.resize(size.into());
                        screen.resize(size.into());
                        painted = Frame::default();
                    }
                    Ok(TerminalControl::PromptEnd { failure }) => viewer.end_prompt(failure),
                    // It is a message of a newer gateway.
                    Err(_) => continue,
                },
                Message::Ping(_) | Message::Pong(_) | Message::Frame(_) => continue,
                Message::Close(_) => return None,
            },
            () = async { sleep_until(next_frame).await; view.changed().await } => {}
            () = tokio::time::sleep(FRAME), if !viewer.has_room() => {}
        }
        viewer.follow(*running.borrow_and_update(), waiting.borrow_and_update().first());
        let frame = viewer.draw(&mut view);
        let bytes = frame.paint(&painted);
        // A viewer that is slow to read skips frames, and holds nothing else up.
        if !bytes.is_empty() {
            socket.send(Message::Binary(bytes.into())).await.ok()?;
        }
        (painted, next_frame) = (frame, Instant::now() + FRAME);
    }
}

/// Starts the agent, and gives it each message of keys as soon as it can take them.
async fn pass_keys(turns: Arc<Turns>, mut typed: mpsc::Receiver<Bytes>, typist: Typist) {
    let keyboard = &turns.context.keyboard;
    // A failure to start shows on the screen.
    let _ = turns.warm().await;
    keyboard.press(&[], &typist).await;
    while let Some(keys) = typed.recv().await {
        let (mut running, mut has_warmed) = (turns.running(), false);
        while !keyboard.press(&keys, &typist).await {
            let origin = *running.borrow_and_update();
            match origin {
                Some(Origin::Typed) => tokio::select! {
                    () = keyboard.opened() => {}
                    _ = running.changed() => {}
                },
                None if !std::mem::replace(&mut has_warmed, true) => drop(turns.warm().await),
                Some(Origin::Requested) | None => break,
            }
        }
    }
}
