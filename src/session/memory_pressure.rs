//! The load on the machine, and what idle sandboxes give up when its memory is short.

use std::time::Duration;

use super::Sessions;
use crate::capacity::Load;
use crate::memory::Memory;

/// The time between two looks at the memory, in which the last remedy takes effect.
const MEMORY_INTERVAL: Duration = Duration::from_secs(1);

impl Sessions {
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
