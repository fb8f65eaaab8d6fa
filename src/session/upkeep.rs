//! What happens to all sessions at once: recovery at the start, deletion of unused ones, and shutdown.

use std::time::Duration;

use moorage_protocol::failure::{Code, Failure};

use super::Sessions;
use super::machine::Input;
use crate::store::{Retention, millis, now};

/// How long idle sandboxes get to stop, and tasks to store what they hold.
const WIND_DOWN: Duration = Duration::from_secs(10);
/// How often a replica that is stopping looks whether it still has clients.
const DRAIN_PAUSE: Duration = Duration::from_millis(250);
/// The least time between two searches for unused sessions.
const EXPIRY_PAUSE: Duration = Duration::from_millis(500);
/// How often the leader looks for garbage and expired files, of which the other replicas do not tell it.
const LOOK_EVERY: Duration = Duration::from_secs(5);
const TIDY_EVERY: Duration = Duration::from_hours(1);
/// Files that belong to no session are those of a warm sandbox, which needs them only while it starts.
const UNOWNED_LIFETIME: Duration = Duration::from_hours(24);

impl Sessions {
    pub(super) async fn recover(&self) -> anyhow::Result<()> {
        self.checkpoints.recover().await.unwrap_or_else(|failure| tracing::warn!("cannot tidy checkpoints: {failure}"));
        self.files.recover().await.unwrap_or_else(|failure| tracing::warn!("cannot tidy files: {failure}"));
        self.remove_snapshot().await;
        self.adopt_sessions().await
    }

    pub(super) fn start_upkeep(&self) {
        let (cluster, started_at) = (self.cluster(), now());
        for retention in [Retention::Usual, Retention::Short] {
            let sessions = self.clone();
            self.until_closing(cluster.clone().lead(move || sessions.clone().expire(retention)));
        }
        let (checkpoints, woken) = (self.checkpoints.clone(), self.checkpoints.clone());
        let collect = move || checkpoints.clone().collect_garbage();
        self.until_closing(cluster.clone().lead_and_wake(collect, LOOK_EVERY, move || woken.collect_garbage_soon()));
        let (files, woken) = (self.files.clone(), self.files.clone());
        let expire = move || files.clone().expire();
        self.until_closing(cluster.clone().lead_and_wake(expire, LOOK_EVERY, move || woken.note_new_expiry()));
        let sessions = self.clone();
        self.until_closing(cluster.clone().lead(move || sessions.clone().finish_deletions(started_at)));
        if self.store().is_shared() || self.store().storage().is_bucket() {
            let sessions = self.clone();
            self.until_closing(cluster.clone().lead(move || sessions.clone().tidy_storage()));
        }
        // Each replica does these after its own sessions, and several may at once.
        self.until_closing(self.clone().tidy_templates());
        self.until_closing(self.clone().settle_directories());
        self.until_closing(self.store().clone().keep_indexing());
        self.until_closing(self.clone().watch_memory());
    }

    pub(super) fn until_closing(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.services.tasks.spawn(self.services.closing.clone().run_until_cancelled_owned(Box::pin(work)));
    }

    /// A crash may have left values whose rows were never written, and turns that were hidden and not erased.
    async fn finish_deletions(self, started_at: i64) {
        // File times can lag the clock a little. A bucket has a clock of its own, and other replicas may be about to write
        // their values' rows.
        let is_alone = !self.store().is_shared() && !self.store().storage().is_bucket();
        let margin = Duration::from_secs(if is_alone { 1 } else { 3600 });
        let removed = self.store().remove_unused_values("", started_at - millis(margin)).await;
        removed.unwrap_or_else(|failure| tracing::warn!("cannot remove unused values: {failure}"));
        for id in self.store().sessions_with_hidden_turns().await.unwrap_or_default() {
            // A failure has been logged.
            let _ = self.erase_deleted_turns(&id).await;
        }
    }

    /// Clears away what is too old to be under way on any replica.
    async fn tidy_storage(self) {
        loop {
            let tidied = async {
                self.store().forget_unowned_files(now() - millis(UNOWNED_LIFETIME)).await?;
                self.files.remove_abandoned().await?;
                self.checkpoints.remove_abandoned().await?;
                self.checkpoints.collect_garbage_soon();
                self.uploads.remove_expired().await
            };
            tidied.await.unwrap_or_else(|failure| tracing::warn!("cannot tidy the storage: {failure}"));
            tokio::time::sleep(TIDY_EVERY).await;
        }
    }

    /// Deletes sessions as they outlive their retention, and sleeps until the next one does or the config changes.
    async fn expire(self, retention: Retention) {
        let mut configs = self.services.config.subscribe();
        loop {
            let config = configs.borrow_and_update().clone();
            let unstored = config.sessions.retain_unstored.filter(|_| retention == Retention::Short);
            let wait = match unstored.into_iter().chain(config.sessions.retain).min() {
                Some(limit) => self.expire_some(retention, limit).await.unwrap_or(Duration::from_mins(1)),
                None => Duration::MAX,
            };
            let _ = tokio::time::timeout(wait.max(EXPIRY_PAUSE), configs.changed()).await;
        }
    }

    /// Returns how long it is until the next session may expire.
    async fn expire_some(&self, retention: Retention, limit: Duration) -> Result<Duration, Failure> {
        let cutoff = now() - millis(limit);
        let oldest = self.store().least_used_sessions(retention, 256).await?;
        let mut result = Ok(if oldest.is_empty() { limit } else { Duration::ZERO });
        for (id, used_at) in oldest {
            if used_at > cutoff {
                return result.map(|_| Duration::from_millis((used_at - cutoff).unsigned_abs()));
            }
            match self.call(&id, |responder| Input::Delete { unused_since: Some(cutoff), responder }).await {
                Err(failure) if failure.code != Code::SessionNotFound => result = Err(failure),
                _ => {}
            }
        }
        result
    }

    /// Lets running turns finish for `shutdown_grace` while idle sessions hibernate. Turns that take longer are left
    /// running, for the next gateway to adopt.
    pub async fn shut_down(&self, hurry: impl Future) {
        let services = &self.services;
        let grace = services.config.get().sessions.shutdown_grace;
        let finish = async {
            // A replica's clients may wait for other replicas, or for a turn that has yet to start. It serves them first.
            while services.cluster.is_shared() {
                self.limits.live.evict_idle(usize::MAX);
                tokio::time::sleep(DRAIN_PAUSE).await;
                if self.clients.is_empty() {
                    break;
                }
            }
            services.closing.cancel();
            services.tasks.close();
            services.tasks.wait().await;
        };
        tokio::select! {
            () = finish => {}
            () = tokio::time::sleep(grace) => tracing::warn!("turns are still running; the next gateway will adopt them"),
            _ = hurry => {}
        }
        services.closing.cancel();
        services.tasks.close();
        services.cluster.keep_leases();
        services.abandoned.cancel();
        let _ = tokio::time::timeout(WIND_DOWN, services.tasks.wait()).await;
    }
}
