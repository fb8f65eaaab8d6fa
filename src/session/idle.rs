//! What idle sandboxes give back: CPU time when they are frozen, and memory when that is short.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use moorage_link::RunnerClient;
use moorage_protocol::wire::Freeze;
use tokio::io::AsyncReadExt;

use super::Sessions;
use super::machine::{FreezerState, Input};
use crate::capacity::Load;
use crate::id::SessionId;
use crate::memory::Memory;

/// The time between two looks at the memory, in which the last remedy takes effect.
const MEMORY_INTERVAL: Duration = Duration::from_secs(1);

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

    /// How `max_running` is being used.
    pub fn load(&self) -> Load {
        self.limits.live.load()
    }

    pub fn is_short_of_memory(&self) -> bool {
        self.services.backend.memory().is_some_and(|memory| memory.shortage() > 0)
    }

    /// When memory is short, frozen sandboxes give theirs up. While it stays so, the longest idle ones stop.
    pub(super) async fn watch_memory(self) {
        let limits = &self.limits;
        if self.services.backend.memory().is_none() {
            return;
        }
        loop {
            tokio::time::sleep(MEMORY_INTERVAL).await;
            if limits.live.load().idle == 0 {
                limits.is_short_of_memory.send_replace(false);
                limits.live.until_one_is_idle().await;
            }
            let shortage = self.services.backend.memory().map_or(0, Memory::shortage);
            let was_short = *limits.is_short_of_memory.borrow();
            // Each change wakes the task of every frozen session.
            if was_short != (shortage > 0) {
                limits.is_short_of_memory.send_replace(shortage > 0);
            }
            if was_short && shortage > 0 {
                let count = limits.live.evict_idle(shortage);
                tracing::warn!(count, "memory is short, so the sessions that have been idle longest hibernate");
            }
        }
    }
}
