//! Sandboxes that have no agent and no network, and last for one piece of work on a session's files.

use moorage_link::RunnerClient;
use moorage_protocol::failure::{Code, Failure};

use super::{Backend, Spec};
use crate::config::Profile;
use crate::id::SessionId;

impl Spec {
    /// A sandbox with the session's home and its own workspace, and of the profile only the image and the limits.
    pub fn helper(session: &SessionId, profile: &Profile) -> Self {
        Self {
            session: session.clone(),
            image: profile.image.clone(),
            workspace: None,
            read_only_workspace: false,
            is_ephemeral: false,
            cloning: None,
            agent: None,
            mounts: Vec::new(),
            limits: profile.limits,
        }
    }

    /// For a sandbox that writes files which are known already, whatever their size.
    pub fn without_disk_limit(mut self) -> Self {
        self.limits.disk = Some(1 << 60);
        self
    }
}

/// Starts a sandbox, runs `work` with its link, and stops it.
pub async fn run_helper<T, E: From<Failure>, F: Future<Output = Result<T, E>>>(
    backend: &dyn Backend,
    spec: &Spec,
    work: impl FnOnce(RunnerClient) -> F,
) -> Result<T, E> {
    let lost = |cause: String| {
        Failure::new(Code::SandboxUnavailable, format!("The sandbox for a copy of files failed: {cause}."))
    };
    let sandbox = backend.start(spec).await.map_err(|error| lost(format!("{error:#}")))?;
    let work = async {
        let stream = tokio::time::timeout(super::CONNECT_PATIENCE, sandbox.accept()).await;
        let stream = stream.map_err(|_| lost("its runner did not answer within a minute".into()))?;
        work(RunnerClient::new(stream.map_err(|error| lost(error.to_string()))?, axum::Router::new())).await
    };
    let done = tokio::select! {
        done = work => done,
        exit = sandbox.exited() => Err(lost(exit.reason).into()),
    };
    let stopped = sandbox.stop().await.map_err(|error| lost(format!("{error:#}")));
    let done = done?;
    stopped?;
    Ok(done)
}
