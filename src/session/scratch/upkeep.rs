//! Clearing away what crashes leave in the data directory.

use futures::FutureExt;

use crate::id::SessionId;
use crate::session::{RunnerAccess, Sessions};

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
        self.until_closing(async move {
            for id in left.iter().filter(|_| sessions.services.backend.can_clone()) {
                let settled = Box::pin(sessions.settle_directory(id)).await;
                settled.unwrap_or_else(|error| tracing::warn!("cannot clear away the directory of {id}: {error:#}"));
            }
        });
    }

    /// Saves a directory that has its session's newest files, and erases any other.
    async fn settle_directory(&self, id: &SessionId) -> anyhow::Result<()> {
        let services = &self.services;
        let Some(no_sandbox) = services.sandbox_locks.exclusive(id.clone()).now_or_never() else { return Ok(()) };
        // Without this, another replica in this data directory may be using it, or it may be about to be adopted.
        let lease = services.cluster.try_unheld_lease(id).await?.filter(|lease| !lease.is_inherited());
        let Some(name) = services.working_copy(id).await? else {
            // It was never a working copy. `moorage migrate` promises to leave such directories.
            return Ok(());
        };
        let is_newest = self.store().saved_files(id).await?.is_none_or(|saved| saved.working_copy == Some(name));
        if !is_newest || self.store().session(id).await?.is_none() {
            return if lease.is_some() { services.backend.erase(id).await } else { Ok(()) };
        }
        drop((no_sandbox, lease));
        // A stopped session gets a sandbox for this, and that saves the files when it stops.
        self.borrow(id, RunnerAccess::Maintain).await?;
        Ok(())
    }
}
