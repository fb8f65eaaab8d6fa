//! `GET /tty`: one program in a terminal of its own, over a WebSocket.

use std::io;
use std::time::Duration;

use axum::extract::Request;
use axum::response::Response;
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use moorage_link::websocket::{self, WebSocket};
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::terminal::{TtyControl, TtyExit, TtySignal, TtyStart};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;

use super::{LinkFailure, exec};
use crate::guest;
use crate::pty::{self, Pty};

const MAX_TERMINALS: usize = 16;
const DEFAULT_COMMAND: [&str; 3] = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];
const DEFAULT_TERM: &str = "xterm-256color";
/// How long to wait for an exited program's last output, if another process still has its terminal open.
const LAST_OUTPUT: Duration = Duration::from_millis(50);
/// A terminal holds less than this, so any more is from a process in the background.
const MAX_LAST_BYTES: usize = 128 << 10;

static TERMINALS: Semaphore = Semaphore::const_new(MAX_TERMINALS);

type Sink = SplitSink<WebSocket, Message>;

pub async fn upgrade(request: Request) -> Result<Response, LinkFailure> {
    let permit = TERMINALS.try_acquire().map_err(|_| {
        let message = format!("This session has {MAX_TERMINALS} programs in terminals already. End one of them first.");
        LinkFailure(Failure::new(Code::RateLimitExceeded, message))
    })?;
    let (response, socket) = websocket::accept(request).map_err(LinkFailure)?;
    tokio::spawn(async move {
        if let Some(socket) = socket.await {
            serve(socket).await;
        }
        drop(permit);
    });
    Ok(response)
}

/// If the client leaves first, the terminal is closed, and the kernel sends the program SIGHUP.
async fn serve(socket: WebSocket) -> Option<()> {
    let (mut sink, mut stream) = socket.split();
    let start: TtyStart = serde_json::from_slice(&stream.next().await?.ok()?.into_data()).ok()?;
    let command = start.command.clone().filter(|command| !command.is_empty());
    let command = command.unwrap_or_else(|| DEFAULT_COMMAND.map(str::to_owned).into());
    let (program, arguments) = command.split_first()?;
    let exit_code = match spawn(program, arguments, &start) {
        Ok((pty, child)) => tokio::select! {
            code = pass_output(&pty, child, &mut sink) => code?,
            _ = pass_input(&pty, &mut stream) => return None,
        },
        Err(error) => {
            sink.send(Message::Binary(format!("{program}: {error}\r\n").into())).await.ok()?;
            exec::code_of_error(&error)
        }
    };
    sink.send(serde_json::to_string(&TtyExit { exit_code }).ok()?.into()).await.ok()?;
    sink.close().await.ok()
}

fn spawn(program: &str, arguments: &[String], start: &TtyStart) -> io::Result<(Pty, Child)> {
    let (pty, tty) = pty::open(start.size.rows, start.size.cols).map_err(io::Error::other)?;
    let mut command = Command::new(program);
    command.args(arguments).current_dir(guest::workspace());
    crate::agent_environment::apply_to_command(&mut command);
    command.env("TERM", start.term.as_deref().unwrap_or(DEFAULT_TERM));
    Ok((pty, tty.spawn(tty.attach(command)?)?))
}

/// Returns the program's exit code.
async fn pass_output(pty: &Pty, mut child: Child, sink: &mut Sink) -> Option<i32> {
    let (mut output, mut buffer) = (pty.reader().ok()?, vec![0; 16 << 10]);
    let status = loop {
        tokio::select! {
            status = child.wait() => break status.ok()?,
            // The read fails once every process has closed the terminal.
            Ok(count @ 1..) = output.read(&mut buffer) => sink.send(buffer[..count].to_vec().into()).await.ok()?,
        }
        // A PTY's reads do not count against tokio's budget, so a flood would starve the other tasks.
        tokio::task::coop::consume_budget().await;
    };
    let mut last_bytes = 0;
    while last_bytes < MAX_LAST_BYTES
        && let Ok(Ok(count @ 1..)) = timeout(LAST_OUTPUT, output.read(&mut buffer)).await
    {
        sink.send(buffer[..count].to_vec().into()).await.ok()?;
        // Each read counts for at least this much, so that a trickle ends too.
        last_bytes += count.max(1 << 10);
    }
    crate::watchdog::check_now().await;
    Some(exec::code_of_status(status))
}

/// Returns when the client has gone.
async fn pass_input(pty: &Pty, stream: &mut SplitStream<WebSocket>) -> Option<()> {
    let mut keys = pty.writer().ok()?;
    loop {
        match stream.next().await?.ok()? {
            // The write fails only if the program has closed its terminal.
            Message::Binary(bytes) => drop(keys.write_all(&bytes).await),
            Message::Text(text) => match serde_json::from_str(&text) {
                Ok(TtyControl::Resize(size)) => drop(pty.resize(size.rows, size.cols)),
                Ok(TtyControl::Signal { signal }) => {
                    if let Some(group) = pty.foreground_group().and_then(Pid::from_raw) {
                        let _ = kill_process_group(group, native(signal));
                    }
                }
                // It is a message of a newer gateway.
                Err(_) => {}
            },
            Message::Close(_) => return None,
            Message::Ping(_) | Message::Pong(_) | Message::Frame(_) => {}
        }
    }
}

fn native(signal: TtySignal) -> Signal {
    match signal {
        TtySignal::Hup => Signal::HUP,
        TtySignal::Int => Signal::INT,
        TtySignal::Quit => Signal::QUIT,
        TtySignal::Kill => Signal::KILL,
        TtySignal::Term => Signal::TERM,
    }
}
