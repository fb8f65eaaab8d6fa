//! Sessions through the API: routing, hibernation, restarts and retries.

mod api;
mod disk;
pub mod faults;
mod forks;
mod hibernation;
mod large;
pub mod pool;
mod power;
pub mod processes;
mod restarts;
mod retries;
mod routing;
mod starting;
mod stored;
mod waking;

use crate::support::{Client, Conversation, Response};

/// A shell conversation after its first turn, and its session.
pub async fn shell(client: &Client, line: &str) -> (Conversation, String) {
    let mut chat = client.conversation("shell");
    let session = chat.say(line).await.session();
    (chat, session)
}

/// What a shell printed.
pub fn printed(reply: &Response) -> String {
    reply.text().trim().to_owned()
}

/// A command line that prints `waiting`, and goes on once [`release`] has been called.
pub const HOLD: &str = "mkfifo gate; echo waiting; read _ < gate; rm gate";

pub async fn release(client: &Client, session: &str) {
    client.exec(session, "until [ -p gate ]; do sleep 0.02; done; echo > gate").await;
}
