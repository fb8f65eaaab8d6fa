//! Holding an idle sandbox frozen. `machine/freezing.rs` decides when.

use futures::StreamExt;
use futures::stream::BoxStream;
use moorage_link::RunnerClient;
use moorage_protocol::wire::Freeze;
use tokio::io::AsyncReadExt;

use super::Sessions;
use super::machine::{FreezerState, Input};
use crate::id::SessionId;

impl Sessions {
    /// Freezes a sandbox until the stream is dropped, and tells the session's machine how that goes.
    pub(super) fn freeze(&self, id: SessionId, link: RunnerClient, freeze: Freeze) -> BoxStream<'static, Input> {
        let backend = self.services.backend.clone();
        let mut is_short = self.limits.is_short_of_memory.subscribe();
        let states = async_stream::stream! {
            if let Ok(mut connection) = link.freeze(freeze).await {
                let has_frozen = connection.read_u8().await.is_ok();
                if has_frozen {
                    yield FreezerState::Frozen;
                    // Pages that are read back slow the next turn down, so they stay until their room is needed.
                    let reclaim = async {
                        if is_short.wait_for(|is_short| *is_short).await.is_ok() {
                            backend.reclaim_memory(&id).await;
                        }
                        std::future::pending::<()>().await;
                    };
                    tokio::select! { _ = connection.read_u8() => {}, () = reclaim => {} }
                }
            }
            yield FreezerState::Failed;
        };
        states.map(Input::Freezer).fuse().boxed()
    }
}
