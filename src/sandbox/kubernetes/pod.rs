//! One pod: following it, linking to it and deleting it.

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, DeleteParams, Preconditions, WatchEvent, WatchParams};
use kube::{Api, ResourceExt};
use moorage_protocol::exit::Exit;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::apis::{Apis, plainly};
use super::manifests::MAIN;
use super::phase::{self, Phase};
use crate::sandbox::{Sandbox, Stream};

const RETRY: Duration = Duration::from_millis(500);
/// How long a pod may take to go. It is never forced: on a node that is cut off, it may still be writing its volume.
const DELETE_LIMIT: Duration = Duration::from_secs(60);
const BUFFER_BYTES: usize = 64 << 10;

pub struct Followed {
    pods: Api<Pod>,
    execs: Api<Pod>,
    name: String,
    uid: Option<String>,
    /// Closed once the pod is gone. Its first end stays.
    phase: watch::Receiver<Phase>,
    /// That of the lease with which it was taken over from another replica.
    fence: OnceLock<i64>,
    _watcher: AbortOnDropHandle<()>,
}

impl Followed {
    pub fn new(apis: &Apis, pod: &Pod) -> Self {
        let (pods, execs) = (apis.pods.clone(), apis.execs.clone());
        let (name, uid) = (pod.name_any(), pod.uid());
        let (news, phase) = watch::channel(phase::of(pod));
        let watcher = AbortOnDropHandle::new(tokio::spawn(follow(pods.clone(), name.clone(), uid.clone(), news)));
        Self { pods, execs, name, uid, phase, fence: OnceLock::new(), _watcher: watcher }
    }

    pub fn phase(&self) -> Phase {
        self.phase.borrow().clone()
    }

    /// Waits until the phase is one that is `wanted`, or the pod is gone.
    pub async fn reach(&self, wanted: impl FnMut(&Phase) -> bool) -> Phase {
        let _ = self.phase.clone().wait_for(wanted).await;
        self.phase()
    }

    async fn link(&self) -> anyhow::Result<Box<dyn Stream>> {
        let options = AttachParams::default().container(MAIN).stdin(true).stderr(false);
        let options = options.max_stdin_buf_size(BUFFER_BYTES).max_stdout_buf_size(BUFFER_BYTES);
        let mut command = [moorage_runner::bundle::runner_command(), vec!["relay".into()]].concat();
        command.extend(self.fence.get().map(i64::to_string));
        let mut process = self.execs.exec(&self.name, command, &options).await?;
        let (input, mut output) = process.stdin().zip(process.stdout()).context("the exec has no streams")?;
        crate::sandbox::handle::expect_greeting(&mut output).await?;
        let (stream, work) = moorage_link::stdio::connect(input, output, CancellationToken::new());
        tokio::spawn(async move {
            work.await;
            drop(process);
        });
        Ok(Box::new(stream))
    }
}

async fn follow(pods: Api<Pod>, name: String, uid: Option<String>, news: watch::Sender<Phase>) {
    let tell = |next: Phase| {
        news.send_if_modified(|phase| !matches!(phase, Phase::Ended(_)) && std::mem::replace(phase, next) != *phase);
    };
    // True when the pod is gone. The server ends a watch after some minutes.
    let watch_once = async || -> kube::Result<bool> {
        let Some(pod) = pods.get_opt(&name).await?.filter(|pod| pod.uid() == uid) else { return Ok(true) };
        tell(phase::of(&pod));
        let only_this = WatchParams::default().fields(&format!("metadata.name={name}"));
        let mut events = Box::pin(pods.watch(&only_this, &pod.resource_version().unwrap_or_default()).await?);
        while let Some(event) = events.try_next().await? {
            match event {
                WatchEvent::Added(pod) | WatchEvent::Modified(pod) => tell(phase::of(&pod)),
                WatchEvent::Deleted(_) => return Ok(true),
                WatchEvent::Bookmark(_) => {}
                WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
            }
        }
        Ok(false)
    };
    let mut pause = RETRY;
    loop {
        match watch_once().await {
            Ok(true) => return tell(Phase::Ended(Exit::because("its pod was deleted"))),
            Ok(false) => pause = RETRY,
            Err(error) => {
                tracing::warn!("cannot watch the pod {name}: {:#}", plainly(error));
                pause = (pause * 2).min(20 * RETRY);
            }
        }
        sleep(pause).await;
    }
}

#[async_trait]
impl Sandbox for Followed {
    async fn accept(&self) -> io::Result<Box<dyn Stream>> {
        loop {
            if self.reach(|phase| *phase == Phase::Running).await != Phase::Running {
                return std::future::pending().await;
            }
            match self.link().await {
                Ok(stream) => return Ok(stream),
                Err(error) if is_forbidden(&error) => {
                    return Err(io::Error::other(
                        "the gateway may not exec into pods; see deploy/kubernetes/rbac.yaml",
                    ));
                }
                Err(error) => tracing::debug!("cannot link to the pod {}: {error:#}", self.name),
            }
            sleep(RETRY).await;
        }
    }

    async fn take_over(&self, fence: i64) {
        self.fence.get_or_init(|| fence);
    }

    async fn exited(&self) -> Exit {
        match self.reach(|phase| matches!(phase, Phase::Ended(_))).await {
            Phase::Ended(exit) => exit,
            _ => Exit::because("the gateway is shutting down"),
        }
    }

    async fn stop(&self) -> anyhow::Result<()> {
        let this_one = Some(Preconditions { uid: self.uid.clone(), resource_version: None });
        match self.pods.delete(&self.name, &DeleteParams { preconditions: this_one, ..Default::default() }).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
            deleted => drop(deleted.map_err(plainly).with_context(|| format!("cannot delete the pod {}", self.name))?),
        }
        let gone = timeout(DELETE_LIMIT, self.reach(|_| false)).await;
        gone.map(drop).with_context(|| format!("the pod {} does not go away; is its node down?", self.name))
    }
}

fn is_forbidden(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(kube::Error::UpgradeConnection(kube::client::UpgradeConnectionError::ProtocolSwitch(status))) => {
            *status == 403
        }
        Some(kube::Error::Api(status)) => status.code == 403,
        _ => false,
    }
}
