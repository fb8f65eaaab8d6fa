//! One container: waiting for its end, signalling it and removing it.

use std::time::Duration;

use async_trait::async_trait;
use bollard::container::AttachContainerResults;
use bollard::errors::Error;
use bollard::models::ContainerWaitResponse;
use bollard::query_parameters::{AttachContainerOptions, KillContainerOptions, LogsOptions, RemoveContainerOptions};
use futures::StreamExt;
use moorage_protocol::confinement::Breach;
use moorage_protocol::exit::Exit;
use parking_lot::Mutex;

use super::engine::{Engine, found};
use super::inspect::Inspected;
use crate::sandbox::handle::{Process, Signal};

/// A container outlives a restart of Podman's service, so an engine that stops answering gets this many seconds.
const RETRIES: u32 = 30;
/// Bounds what a sandbox that floods its output costs the gateway.
const READ_PAUSE: Duration = Duration::from_millis(5);
const KILLED: i64 = 128 + 9;

pub struct Container {
    pub engine: Engine,
    pub id: String,
    /// On Podman, the attachment that was made before the start.
    attached: Mutex<Option<AttachContainerResults>>,
}

impl Container {
    pub fn new(engine: &Engine, id: String) -> Self {
        Self { engine: engine.clone(), id, attached: Mutex::default() }
    }

    pub async fn start(&self) -> Result<(), Error> {
        // Podman prepares a container that has ended for another start when it is attached to, and forgets its exit
        // code. So a container that may end at once is attached to first.
        if self.engine.podman {
            *self.attached.lock() = self.attach().await.ok();
        }
        self.engine.client.start_container(&self.id, None).await
    }

    async fn attach(&self) -> Result<AttachContainerResults, Error> {
        let options = AttachContainerOptions { stream: true, stdout: true, ..Default::default() };
        self.engine.client.attach_container(&self.id, Some(options)).await
    }

    /// None if that cannot be told just now.
    async fn next_end(&self) -> Option<Result<ContainerWaitResponse, Error>> {
        let client = &self.engine.client;
        let mut end = client.wait_container(&self.id, None);
        if !self.engine.podman {
            return end.next().await;
        }
        // Podman 4 serves a wait by asking itself without a pause, which takes a core. An attachment costs nothing.
        let mut attached = self.attached.lock().take();
        if attached.is_none() && self.engine.inspect(&self.id).await.ok()??.state.running {
            attached = self.attach().await.ok();
        }
        if let Some(mut attached) = attached {
            while let Some(Ok(_)) = attached.output.next().await {
                tokio::time::sleep(READ_PAUSE).await;
            }
        }
        tokio::time::timeout(Duration::from_secs(1), end.next()).await.ok()?
    }

    async fn exit(&self, Inspected { state, .. }: Inspected) -> Exit {
        if matches!(&*state.status, "created" | "configured" | "initialized") {
            return Exit::because("its container was never started");
        }
        let status = state.exit_code;
        let mut log = Vec::new();
        if status != 0 && status != KILLED {
            let options = LogsOptions { stdout: true, stderr: true, tail: "20".into(), ..Default::default() };
            let mut lines = self.engine.client.logs(&self.id, Some(options));
            while let Some(Ok(line)) = lines.next().await {
                log.extend_from_slice(line.as_ref());
            }
        }
        let mut exit = crate::sandbox::handle::exit_from_status(status as i32, &log);
        // The watchdog gives the cause itself, unless the kernel has picked the watchdog. On cgroups v1, Podman does not
        // flag that, so it looks like any other kill.
        if state.oom_killed && status == KILLED {
            exit.reason = Breach::Memory.reason().into();
        }
        exit
    }
}

#[async_trait]
impl Process for Container {
    async fn wait(&self) -> Exit {
        let mut failures = 0;
        loop {
            let status = match self.next_end().await {
                Some(Ok(ended)) => Some(ended.status_code),
                Some(Err(Error::DockerContainerWaitError { code, .. })) => Some(code),
                _ => None,
            };
            match self.engine.inspect(&self.id).await {
                Ok(Some(container)) if container.state.running => failures = 0,
                Ok(Some(container)) => return self.exit(container).await,
                Ok(None) => {
                    let signal = (status == Some(KILLED)).then_some(9);
                    return Exit { signal, ..Exit::because("its container was removed") };
                }
                Err(_) if failures == RETRIES => return Exit::because("the container engine stopped answering"),
                Err(_) => failures += 1,
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn signal(&self, signal: Signal) -> anyhow::Result<()> {
        let signal = match signal {
            Signal::Term => "SIGTERM",
            Signal::Kill => "SIGKILL",
            Signal::Reconnect => "SIGURG",
        };
        let sent =
            self.engine.client.kill_container(&self.id, Some(KillContainerOptions { signal: signal.into() })).await;
        // Engines differ in the status with which they refuse to signal a container that has ended.
        if sent.is_err() && self.engine.inspect(&self.id).await?.is_some_and(|container| container.state.running) {
            sent?;
        }
        Ok(())
    }

    async fn remove(&self) -> anyhow::Result<()> {
        let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
        match found(self.engine.client.remove_container(&self.id, Some(options)).await) {
            // Someone else is removing it.
            Ok(_) | Err(Error::DockerResponseServerError { status_code: 409, .. }) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
