//! Saving or erasing the working copies that have no sandbox, which crashes and failed saves leave.

use std::time::Duration;

use futures::FutureExt;

use crate::id::SessionId;
use crate::session::{RunnerAccess, Sessions};

/// A replica that has just started soon looks again, since it leaves a session alone while that is being adopted.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_hours(1);

impl Sessions {
    /// Runs for as long as the gateway does.
    pub(in crate::session) async fn settle_directories(self) {
        let services = &self.services;
        let mut pause = if services.cluster.is_shared() { FIRST_PAUSE } else { LONGEST_PAUSE };
        while services.has_working_copies() && services.backend.has_local_directories() {
            let entries = std::fs::read_dir(services.data_dir.join("sessions")).into_iter().flatten().flatten();
            let ids: Vec<_> = entries.filter_map(|entry| SessionId::parse(entry.file_name().to_str()?)).collect();
            for id in ids {
                let settled = Box::pin(self.settle_directory(&id)).await;
                settled.unwrap_or_else(|error| tracing::warn!("cannot clear away the directory of {id}: {error:#}"));
            }
            tokio::time::sleep(pause).await;
            pause = (4 * pause).min(LONGEST_PAUSE);
        }
    }

    /// Saves a directory that has its session's newest files, and erases any other.
    async fn settle_directory(&self, id: &SessionId) -> anyhow::Result<()> {
        let services = &self.services;
        if services.working_copy(id).await?.is_none() {
            // It was never a working copy. `moorage migrate` promises to leave such directories.
            return Ok(());
        }
        let Some(no_sandbox) = services.sandbox_locks.exclusive(id.clone()).now_or_never() else { return Ok(()) };
        // Another replica may be using the same directory.
        let lease = services.cluster.try_unheld_lease(id).await?;
        let Some(_lease) = lease.filter(|lease| !lease.is_inherited()) else { return Ok(()) };
        if !services.has_newest_files(id).await? || self.store().session(id).await?.is_none() {
            services.cluster.in_touch().await;
            return services.backend.erase(id).await;
        }
        drop(no_sandbox);
        // A stopped session gets a sandbox for this, and that saves the files when it stops.
        self.borrow(id, RunnerAccess::Maintain).await?;
        Ok(())
    }
}
