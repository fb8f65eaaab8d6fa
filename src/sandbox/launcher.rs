//! Starts that are safe to cancel: one at a time for a session, each carried through, and undone if nobody waits.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OwnedMutexGuard, oneshot};

use super::Sandbox;
use crate::id::SessionId;
use crate::lock::Lock;

#[derive(Clone, Default)]
pub struct Launcher {
    turns: Arc<Lock<HashMap<SessionId, Weak<Mutex<()>>>>>,
}

impl Launcher {
    /// Waits until no start of the session is under way, and keeps others off.
    pub async fn turn(&self, session: &SessionId) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = self.turns.lock();
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(session).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(session.clone(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }

    pub async fn run(
        &self,
        session: &SessionId,
        start: impl Future<Output = anyhow::Result<Arc<dyn Sandbox>>> + Send + 'static,
    ) -> anyhow::Result<Arc<dyn Sandbox>> {
        let turn = self.turn(session).await;
        let (done, started) = oneshot::channel();
        tokio::spawn(async move {
            if let Err(Ok(unwanted)) = done.send(start.await)
                && let Err(error) = unwanted.stop().await
            {
                tracing::warn!("{error:#}");
            }
            drop(turn);
        });
        started.await?
    }
}
