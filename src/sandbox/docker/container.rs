//! One container: waiting for its end, signalling it and removing it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bollard::Docker;
use bollard::errors::Error;
use bollard::models::{ContainerState, ContainerStateStatusEnum};
use bollard::query_parameters::{KillContainerOptions, LogsOptions, RemoveContainerOptions};
use futures::StreamExt;

use super::engine::{Engine, found};
use crate::sandbox::Exit;
use crate::sandbox::handle::{Process, Signal};

/// A container outlives a restart of Podman's service, so an engine that stops answering gets this many seconds.
const RETRIES: u32 = 30;
const KILLED: i64 = 128 + 9;

pub struct Container {
    pub client: Docker,
    pub id: String,
    /// Whether the engine may fail to flag a kill for memory, as Podman does on cgroups v1.
    unsure: bool,
    killed: AtomicBool,
}

impl Container {
    pub fn new(engine: &Engine, id: String) -> Self {
        Self { client: engine.client.clone(), id, unsure: engine.podman, killed: false.into() }
    }

    /// Its state and whether it has a memory limit, or none if it is gone.
    async fn state(&self) -> Result<Option<(ContainerState, bool)>, Error> {
        Ok(found(self.client.inspect_container(&self.id, None).await)?.and_then(|container| {
            Some((container.state?, container.host_config.and_then(|host| host.memory) > Some(0)))
        }))
    }

    async fn exit(&self, state: ContainerState, limited: bool) -> Exit {
        if state.status == Some(ContainerStateStatusEnum::CREATED) {
            return Exit::unknown("its container was never started");
        }
        let status = state.exit_code.unwrap_or_default();
        let mut log = Vec::new();
        if status != 0 && status != KILLED {
            let options = LogsOptions { stdout: true, stderr: true, tail: "20".into(), ..Default::default() };
            let mut lines = self.client.logs(&self.id, Some(options));
            while let Some(Ok(line)) = lines.next().await {
                log.extend_from_slice(line.as_ref());
            }
        }
        let mut exit = Exit::from_status(status as i32, &log);
        // The flag stays set after any process was killed for memory, also if the runner went on.
        if state.oom_killed == Some(true) && status != 0 {
            exit.reason = "out of memory".into();
        } else if self.unsure && limited && status == KILLED && !self.killed.load(Ordering::Relaxed) {
            exit.reason.push_str(", probably out of memory");
        }
        exit
    }
}

#[async_trait]
impl Process for Container {
    async fn wait(&self) -> Exit {
        let mut failures = 0;
        loop {
            let status = match self.client.wait_container(&self.id, None).next().await {
                Some(Ok(ended)) => Some(ended.status_code),
                Some(Err(Error::DockerContainerWaitError { code, .. })) => Some(code),
                _ => None,
            };
            match self.state().await {
                Ok(Some((state, _))) if state.running == Some(true) => failures = 0,
                Ok(Some((state, limited))) => return self.exit(state, limited).await,
                Ok(None) => {
                    let signal = (status == Some(KILLED)).then_some(9);
                    return Exit { signal, ..Exit::unknown("its container was removed") };
                }
                Err(_) if failures == RETRIES => return Exit::unknown("the container engine stopped answering"),
                Err(_) => failures += 1,
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn signal(&self, signal: Signal) -> anyhow::Result<()> {
        self.killed.store(matches!(signal, Signal::Kill), Ordering::Relaxed);
        let signal = match signal {
            Signal::Term => "SIGTERM",
            Signal::Kill => "SIGKILL",
        };
        let sent = self.client.kill_container(&self.id, Some(KillContainerOptions { signal: signal.into() })).await;
        // Engines differ in the status with which they refuse to signal a container that has ended.
        if sent.is_err() && self.state().await?.is_some_and(|(state, _)| state.running == Some(true)) {
            sent?;
        }
        Ok(())
    }

    async fn remove(&self) -> anyhow::Result<()> {
        let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
        match found(self.client.remove_container(&self.id, Some(options)).await) {
            // Someone else is removing it.
            Ok(_) | Err(Error::DockerResponseServerError { status_code: 409, .. }) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
