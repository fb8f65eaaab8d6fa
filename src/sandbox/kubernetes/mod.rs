//! The back end for a cluster: a pod for each live session, and a volume claim for files that no bucket keeps.

mod apis;
mod manifests;
mod phase;
mod pod;

use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail, ensure};
use apis::{Apis, plainly};
use async_trait::async_trait;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, PostParams};
use manifests::{GATEWAY_LABEL, Manifests, PROBE_LABEL, SESSION_LABEL, name};
use moorage_protocol::confinement::Confinement;
use moorage_protocol::exit::Exit;
use phase::Phase;
use pod::Followed;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::launcher::Launcher;
use super::{Backend, Sandbox, Spec};
use crate::config::{Image, Kubernetes, Limits, Mount};
use crate::id::SessionId;

/// The data directory into which the runner's image has its agents installed.
const IMAGE_DATA_DIR: &str = "/opt/moorage";
const CLAIM_PAUSE: Duration = Duration::from_millis(200);
const OR_ALLOW: &str = "or set `allow_open_network` under [sandbox.kubernetes] to let agents use the pods' network";

#[derive(Clone)]
pub struct Cluster {
    apis: Apis,
    manifests: Manifests,
    data_dir: PathBuf,
    launcher: Launcher,
}

impl Cluster {
    pub async fn connect(settings: &Kubernetes, data_dir: &Path) -> anyhow::Result<Self> {
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(data_dir);
        made.with_context(|| format!("cannot create {}", data_dir.display()))?;
        let runner_image = settings.runner_image.clone();
        let runner_image =
            runner_image.context("set `runner_image` under [sandbox.kubernetes] to the gateway's image")?;
        let apis = Apis::connect(settings.namespace.as_deref()).await?;
        Ok(Self {
            apis,
            manifests: Manifests {
                settings: settings.clone(),
                runner_image,
                gateway: super::create_identity(data_dir)?,
            },
            data_dir: data_dir.to_owned(),
            launcher: Launcher::default(),
        })
    }

    fn is_ours(&self, object: &impl ResourceExt) -> bool {
        object.labels().get(GATEWAY_LABEL) == Some(&self.manifests.gateway)
    }

    /// Another replica may be starting, and waiting for this pod.
    fn is_recent_probe(&self, pod: &Pod) -> bool {
        let age = pod.creation_timestamp().and_then(|created| SystemTime::from(created.0).elapsed().ok());
        pod.labels().contains_key(PROBE_LABEL) && age.is_none_or(|age| age <= self.manifests.settings.start_timeout)
    }

    async fn create(&self, pod: &Pod) -> anyhow::Result<Followed> {
        let pod =
            self.apis.pods.create(&PostParams::default(), pod).await.map_err(plainly).context("cannot create a pod")?;
        Ok(Followed::new(&self.apis, &pod))
    }

    async fn clear(&self, session: &SessionId) -> anyhow::Result<()> {
        match self.apis.pods.get_opt(&name(session)).await.map_err(plainly)?.filter(|pod| self.is_ours(pod)) {
            Some(pod) => Followed::new(&self.apis, &pod).stop().await,
            None => Ok(()),
        }
    }

    async fn launch(&self, spec: Spec, pod: Pod) -> anyhow::Result<Followed> {
        self.clear(&spec.session).await?;
        if spec.is_ephemeral {
            return self.create(&pod).await;
        }
        let claim = timeout(self.manifests.settings.start_timeout, self.lasting_claim(&spec.session)).await;
        let claim = claim.context("its last volume claim does not go away")??;
        // A restored gateway has the sessions of its original, and so the same names.
        ensure!(
            claim.as_ref().is_none_or(|claim| self.is_ours(claim)),
            "the volume claim {} belongs to another gateway; give this one another `namespace`",
            name(&spec.session)
        );
        if claim.is_none() {
            let claim = self.apis.claims.create(&PostParams::default(), &self.manifests.claim(&spec.session)?).await;
            claim.map_err(plainly).context("cannot create a volume claim")?;
        }
        self.create(&pod).await
    }

    /// Waits while the session's claim is being deleted, since no pod could mount that one.
    async fn lasting_claim(&self, session: &SessionId) -> anyhow::Result<Option<PersistentVolumeClaim>> {
        loop {
            match self.apis.claims.get_opt(&name(session)).await.map_err(plainly)? {
                Some(claim) if claim.metadata.deletion_timestamp.is_some() => tokio::time::sleep(CLAIM_PAUSE).await,
                claim => return Ok(claim),
            }
        }
    }

    fn why_not(&self, phase: Phase) -> anyhow::Error {
        let limit = humantime::format_duration(self.manifests.settings.start_timeout);
        match phase {
            Phase::Pending(why) => anyhow!("its pod did not start within {limit}: {why}"),
            Phase::Running => anyhow!("its pod did not finish within {limit}"),
            Phase::Ended(exit) => anyhow!(exit.reason),
        }
    }
}

#[async_trait]
impl Backend for Cluster {
    fn describe(&self) -> String {
        self.apis.description.clone()
    }

    fn check(&self, image: Option<&Image>, limits: &Limits, mounts: &[Mount]) -> anyhow::Result<()> {
        ensure!(mounts.is_empty(), "a pod cannot see the gateway's directories; remove `mounts`");
        ensure!(limits.pids.is_none(), "a pod cannot have `pids`; remove that key, and set the kubelet's podPidsLimit");
        image_name(image).map(drop)
    }

    fn confinement(&self, limits: &Limits) -> Confinement {
        self.manifests.confinement(limits)
    }

    fn check_workspaces(&self) -> anyhow::Result<()> {
        bail!("a pod cannot see the gateway's directories; remove `workspace` and `workspace_roots`")
    }

    async fn check_network(&self, mut listener: SocketAddr) -> anyhow::Result<()> {
        let settings = &self.manifests.settings;
        if settings.allow_open_network {
            tracing::warn!("`allow_open_network` is set: agents can reach whatever the cluster lets their pods reach");
            return Ok(());
        }
        if listener.ip().is_unspecified() {
            listener.set_ip(match settings.gateway_address {
                Some(address) => address,
                None => self.apis.own_address().await?,
            });
        }
        ensure!(
            !listener.ip().is_loopback(),
            "a pod cannot dial {listener}, so there is no telling whether pods have a network. Listen on an address \
             that the cluster can route to, {OR_ALLOW}"
        );
        let probe = self.create(&self.manifests.probe(listener)?).await?;
        let _ = timeout(settings.start_timeout, probe.exited()).await;
        let phase = probe.phase();
        probe.stop().await?;
        match phase {
            Phase::Ended(Exit { code: Some(0), .. }) => Ok(()),
            Phase::Ended(Exit { code: Some(code), .. }) if code == i32::from(moorage_runner::pod::REACHED) => bail!(
                "a session's pod reached the gateway at {listener}, so no NetworkPolicy is in force. Apply \
                 the policies in deploy/ on a cluster whose network plugin enforces them, {OR_ALLOW}"
            ),
            phase => Err(self.why_not(phase).context("cannot test whether pods have a network")),
        }
    }

    async fn start(&self, spec: &Spec) -> anyhow::Result<Arc<dyn Sandbox>> {
        self.check(spec.image.as_ref(), &spec.limits, &spec.mounts)?;
        if spec.workspace.is_some() {
            self.check_workspaces()?;
        }
        let agent = spec.agent.as_ref().map(|agent| match agent.strip_prefix(&self.data_dir) {
            Ok(installed) => Path::new(IMAGE_DATA_DIR).join(installed),
            Err(_) => agent.clone(),
        });
        let manifest = self.manifests.session(spec, image_name(spec.image.as_ref())?, agent.as_deref())?;
        let (this, owned) = (self.clone(), spec.clone());
        // The wait for a node may be long, so it ends early when nobody wants the pod any more.
        let unwanted = CancellationToken::new();
        let _on_cancel = unwanted.clone().drop_guard();
        let start = async move {
            let pod = this.launch(owned, manifest).await?;
            let settled = pod.reach(|phase| !matches!(phase, Phase::Pending(_)));
            unwanted.run_until_cancelled(timeout(this.manifests.settings.start_timeout, settled)).await;
            match pod.phase() {
                Phase::Running => Ok(Arc::new(pod) as Arc<dyn Sandbox>),
                phase => {
                    pod.stop().await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
                    Err(this.why_not(phase))
                }
            }
        };
        self.launcher.run(&spec.session, start).await
    }

    async fn list(&self) -> anyhow::Result<Vec<SessionId>> {
        let ours = ListParams::default().labels(&format!("{GATEWAY_LABEL}={}", self.manifests.gateway));
        let pods = self.apis.pods.list(&ours).await.map_err(plainly).context("cannot list the sessions' pods")?;
        let pods = pods.iter().filter(|pod| !self.is_recent_probe(pod));
        Ok(pods.filter_map(|pod| SessionId::parse(pod.labels().get(SESSION_LABEL)?)).collect())
    }

    async fn adopt(&self, session: &SessionId) -> anyhow::Result<Option<Arc<dyn Sandbox>>> {
        let pod = self.apis.pods.get_opt(&name(session)).await.map_err(plainly)?.filter(|pod| self.is_ours(pod));
        Ok(pod.map(|pod| Arc::new(Followed::new(&self.apis, &pod)) as _))
    }

    async fn erase(&self, session: &SessionId) -> anyhow::Result<()> {
        let _turn = self.launcher.lock(session).await;
        self.clear(session).await?;
        let claim = self.apis.claims.get_opt(&name(session)).await.map_err(plainly)?;
        if claim.is_none_or(|claim| !self.is_ours(&claim)) {
            return Ok(());
        }
        let deleted = self.apis.claims.delete_opt(&name(session), &DeleteParams::default()).await;
        deleted.map(drop).map_err(plainly).context("cannot delete the session's volume claim")
    }
}

fn image_name(image: Option<&Image>) -> anyhow::Result<&str> {
    let image =
        image.context("the built-in image cannot be built on a cluster; set `default_image` under [sandbox]")?;
    image.name.as_deref().context("an image cannot be built on a cluster; push it to a registry and give its `name`")
}
