//! What the tests stand on: the real gateway, a scripted model behind it and a client in front of it.
//!
//! ```ignore
//! let gateway = Gateway::start().await;
//! gateway.model.push([Reply::new().tool("Bash", json!({"command": "touch a"})), Reply::says("Done.")]);
//! let mut chat = gateway.conversation("claude-code");
//! assert_eq!(chat.say("Make a file.").await.text(), "Done.");
//! assert_eq!(gateway.model.calls()[0].user_text(), "Make a file.");
//! ```

mod bucket;
#[cfg(feature = "otel")]
mod collector;
mod conversation;
mod frames;
mod gateway;
mod model;
mod open_responses;
#[path = "../../postgres/mod.rs"]
pub mod postgres;
mod process;
mod programs;
mod request;
mod response;
mod sessions;
pub mod spec;
mod tmpfs;
mod webhook_receiver;

use std::time::Duration;

pub use bucket::{BUCKET_KEY_ID, BUCKET_SECRET, Bucket};
#[cfg(feature = "otel")]
pub use collector::Collector;
pub use conversation::Conversation;
pub use frames::{Frame, Frames};
pub use gateway::{ADMIN_KEY, Gateway, Setup};
pub use model::{Call, Gate, Model, PROVIDER_KEY, Reply};
pub use programs::{MOORAGE, cache, claude, git};
pub use request::{Client, Request};
pub use response::Response;
pub use tmpfs::Tmpfs;
pub use webhook_receiver::WebhookReceiver;

/// An image of one red pixel, as base64.
pub const PNG: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==";

/// Settings for a test that counts all of a gateway's sandboxes.
pub const NOTHING_WARM: &str = "\n[profiles.claude-code]\nwarm = 0\n";

/// How long anything may take before a test calls it a hang.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Awaits `future`, and fails the test if that takes longer than [`PATIENCE`], or `MOORAGE_TEST_PATIENCE`.
pub async fn within<T>(what: &str, future: impl IntoFuture<Output = T>) -> T {
    let patience =
        std::env::var("MOORAGE_TEST_PATIENCE").map_or(PATIENCE, |time| humantime::parse_duration(&time).unwrap());
    tokio::time::timeout(patience, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Asks until `probe` gives something. For what announces itself with no event.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            if let Some(found) = probe().await {
                return found;
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    };
    within(what, poll).await
}
