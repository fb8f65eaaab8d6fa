//! Copying files between sessions and templates, in sandboxes that last for that long.

use std::time::Duration;

use moorage_link::RunnerClient;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::files::Tree;
use tokio::time::timeout;

use super::Sessions;
use crate::config::Profile;
use crate::id::SessionId;
use crate::sandbox::{Cloning, Spec, run_helper};

const COPY_TIME_LIMIT: Duration = Duration::from_mins(10);

impl Sessions {
    /// Runs `work` in a sandbox that has the home of `id`, and its workspace unless there is a `cloning`.
    pub(super) async fn in_helper_sandbox<F: Future<Output = Result<(), Failure>>>(
        &self,
        id: &SessionId,
        profile: &Profile,
        cloning: Option<Cloning>,
        work: impl FnOnce(RunnerClient) -> F,
    ) -> Result<(), Failure> {
        let _lease = self.cluster().lease(id).await?;
        let spec = Spec { cloning, ..Spec::helper(id, profile) };
        run_helper(&*self.services.backend, &spec, |link| within_limit(work(link))).await
    }

    /// Copies a workspace in a sandbox that sees both directories, which lets the file system share their blocks.
    /// Returns false if that cannot be done, as on Kubernetes or if the owner cannot read a file.
    pub(super) async fn clone_workspace(&self, from: &SessionId, to: &SessionId, profile: &Profile) -> bool {
        // With a bucket, the source may be running on another machine.
        if !self.services.backend.has_local_directories()
            || !self.services.has_newest_files(from).await.unwrap_or(false)
        {
            return false;
        }
        let (id, cloning) = (SessionId::random(), Some(Cloning { from: from.clone(), to: to.clone() }));
        let cloned = self
            .in_helper_sandbox(&id, profile, cloning, |link| async move { Ok(link.clone_workspace().await?) })
            .await;
        let cloned = cloned.and(self.services.backend.erase(&id).await.map_err(Failure::internal));
        cloned.inspect_err(|failure| tracing::warn!("cannot clone the workspace of {from}: {failure}")).is_ok()
    }
}

/// Streams one runner's archive into the other's.
pub async fn copy_tree(tree: Tree, from: &RunnerClient, to: &RunnerClient) -> Result<(), Failure> {
    let copied = within_limit(async { Ok(to.write_archive(tree, from.read_archive(tree).await?).await?) }).await;
    copied.map_err(|failure| Failure {
        message: format!("The {tree} could not be copied. {}", failure.message),
        ..failure
    })
}

pub async fn within_limit(copy: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let late = || Failure::new(Code::SandboxUnavailable, "A copy of files may take ten minutes at most.");
    timeout(COPY_TIME_LIMIT, copy).await.unwrap_or_else(|_| Err(late()))
}
