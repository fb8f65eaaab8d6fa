//! Clearing away what crashes leave in the data directory and in the bucket.

use std::time::Duration;

use futures::FutureExt;
use moorage_protocol::failure::Failure;

use crate::id::SessionId;
use crate::session::{RunnerAccess, Sessions};
use crate::store::{millis, now};

const TIDY_EVERY: Duration = Duration::from_hours(1);
/// Files that belong to no session are those of a warm sandbox, which needs them only while it starts.
const UNOWNED_LIFETIME: Duration = Duration::from_hours(24);

impl Sessions {
    /// Call it before the pool starts, since the directory of a warm sandbox looks like that of a deleted session.
    pub(in crate::session) fn start_scratch_upkeep(&self) {
        let services = &self.services;
        if !services.has_scratch_directories() {
            return;
        }
        let entries = std::fs::read_dir(services.data_dir.join("sessions")).into_iter().flatten().flatten();
        let left: Vec<_> = entries.filter_map(|entry| SessionId::parse(entry.file_name().to_str()?)).collect();
        let sessions = self.clone();
        services.tasks.spawn(services.closing.clone().run_until_cancelled_owned(async move {
            for id in left.iter().filter(|_| sessions.services.backend.can_clone()) {
                let settled = Box::pin(sessions.settle_directory(id)).await;
                settled.unwrap_or_else(|error| tracing::warn!("cannot clear away the directory of {id}: {error:#}"));
            }
            loop {
                let tidied = sessions.tidy_bucket().await;
                tidied.unwrap_or_else(|failure| tracing::warn!("cannot tidy the storage: {failure}"));
                tokio::time::sleep(TIDY_EVERY).await;
            }
        }));
    }

    /// Saves a directory that has its session's newest files, and erases any other.
    async fn settle_directory(&self, id: &SessionId) -> anyhow::Result<()> {
        let services = &self.services;
        let Some(no_sandbox) = services.sandbox_locks.exclusive(id.clone()).now_or_never() else { return Ok(()) };
        let Some(name) = services.working_copy(id).await? else {
            // It was never a working copy. `moorage migrate` promises to leave such directories.
            return Ok(());
        };
        let is_newest = self.store().saved_files(id).await?.is_none_or(|saved| saved.working_copy == Some(name));
        if !is_newest || self.store().session(id).await?.is_none() {
            return services.backend.erase(id).await;
        }
        drop(no_sandbox);
        // A stopped session gets a sandbox for this, and that saves the files when it stops.
        self.borrow(id, RunnerAccess::Maintain).await?;
        Ok(())
    }

    async fn tidy_bucket(&self) -> Result<(), Failure> {
        self.store().forget_unowned_files(now() - millis(UNOWNED_LIFETIME)).await?;
        self.files.remove_abandoned().await?;
        self.checkpoints.remove_abandoned().await?;
        self.checkpoints.collect_garbage_soon();
        self.uploads.remove_expired().await
    }
}
