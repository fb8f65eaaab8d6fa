//! The back end for Docker and Podman, through the API that they share.

mod borrowed;
mod container;
mod context;
mod engine;
mod ignore;
mod images;
mod inspect;
mod settings;
mod staging;
mod user;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use bollard::models::ContainerCreateBody;
use bollard::query_parameters::CreateContainerOptions;
use container::Container;
pub use engine::Engine;
use images::Images;
use moorage_protocol::confinement::Confinement;
use staging::StagedMounts;
use tokio::sync::Mutex;
use user::{Accounts, Identity};

use super::files::Files;
use super::handle::{Handle, Process, remove_leftovers};
use super::launcher::Launcher;
use super::limits::Machine;
use super::plan::{self, Bind};
use super::runtime::Runtime;
use super::{Backend, Sandbox, Spec, bubblewrap, handover};
use crate::config::{self, Image, Limits, Mount};
use crate::id::SessionId;
use crate::memory::Memory;

/// The labels of a container: its gateway's data directory, as the engine's host sees it, and its session.
/// The directory is followed by its identity, if it has one.
const GATEWAY_LABEL: &str = "moorage.gateway";
const SESSION_LABEL: &str = "moorage.session";
/// How many images' accounts are remembered.
const MAX_REMEMBERED: usize = 64;

#[derive(Clone)]
pub struct Containers {
    engine: Engine,
    files: Files,
    runtime: Runtime,
    /// Where the engine finds the data directory, if the gateway is in a container.
    volume: Option<PathBuf>,
    /// The value of [`GATEWAY_LABEL`].
    gateway: String,
    images: Images,
    accounts: Arc<Mutex<HashMap<String, Accounts>>>,
    launcher: Launcher,
    machine: Machine,
}

impl Containers {
    pub async fn new(
        engine: Engine,
        settings: &config::Sandbox,
        files: Files,
        runtime: Runtime,
        mut machine: Machine,
    ) -> anyhow::Result<Self> {
        tokio::task::spawn_blocking(StagedMounts::remove_orphans).await?;
        let mut volume = None;
        if let Some(name) = &settings.data_volume {
            let inspected = engine.client.inspect_volume(name).await;
            let inspected = inspected.with_context(|| format!("cannot use [sandbox] data_volume = {name:?}"))?;
            volume = Some(PathBuf::from(inspected.mountpoint));
        }
        let mut gateway = volume.as_deref().unwrap_or(files.data()).display().to_string();
        gateway.extend(super::identity::read_identity(files.data())?.map(|identity| format!("#{identity}")));
        let images = Images::new(engine.client.clone(), settings.base_image.clone(), files.data().to_owned());
        let (accounts, launcher) = Default::default();
        (machine.has_memory_cgroup, machine.has_pids_cgroup) = (engine.limits_memory, engine.limits_pids);
        Ok(Self { engine, files, runtime, volume, gateway, images, accounts, launcher, machine })
    }

    fn name(&self, session: &SessionId) -> String {
        let first = handover::first_id(&self.files, session);
        format!("moorage-{}-{}", first.digits(), &blake3::hash(self.gateway.as_bytes()).to_hex()[..8])
    }

    fn labels(&self, session: &SessionId) -> HashMap<String, String> {
        [(GATEWAY_LABEL.into(), self.gateway.clone()), (SESSION_LABEL.into(), session.to_string())].into()
    }

    fn container(&self, id: String) -> Container {
        Container::new(&self.engine, id)
    }

    async fn create(&self, session: &SessionId, body: ContainerCreateBody) -> anyhow::Result<Container> {
        let options = CreateContainerOptions { name: Some(self.name(session)), ..Default::default() };
        let created = self.engine.client.create_container(Some(options), body).await;
        Ok(self.container(created.context("cannot create a container")?.id))
    }

    /// Reads an image's users from a container that is never started. That container has the session's name and labels,
    /// so it is removed like any other if the gateway crashes meanwhile.
    async fn accounts(&self, session: &SessionId, image: &str) -> anyhow::Result<Accounts> {
        let mut remembered = self.accounts.lock().await;
        if let Some(accounts) = remembered.get(image) {
            return Ok(accounts.clone());
        }
        let body = ContainerCreateBody {
            image: Some(image.into()),
            cmd: Some(vec!["never-started".into()]),
            labels: Some(self.labels(session)),
            ..Default::default()
        };
        let asked = self.create(session, body).await?;
        let accounts = Accounts::read(&asked).await.context("cannot read the image's users")?;
        asked.remove().await?;
        if remembered.len() == MAX_REMEMBERED {
            remembered.clear();
        }
        remembered.insert(image.into(), accounts.clone());
        Ok(accounts)
    }

    async fn launch(&self, spec: Spec, image: String) -> anyhow::Result<Arc<dyn Sandbox>> {
        let accounts = self.accounts(&spec.session, &image).await?;
        let dir = self.files.create_sandbox_dir(&spec.session).context("cannot create the sandbox's directory")?;
        let listener = dir.listen().context("cannot listen for the runner")?;
        let (this, session) = (self.clone(), spec.session.clone());
        let (dir, body, staged) = tokio::task::spawn_blocking(move || {
            let identity = Identity::choose(&this.engine, this.volume.is_some(), &spec);
            let (passwd, group) = (identity.inside.passwd(&accounts.passwd), identity.inside.group(&accounts.group));
            let mut plan = plan::prepare(
                &spec,
                &this.files,
                &dir,
                &this.runtime,
                identity.outside,
                this.confinement(&spec.limits),
            )?;
            // The container's own file system has writable places too, such as `/var/tmp`.
            plan.confinement.shared_mounts.push("/".into());
            let staged = StagedMounts::attach(identity.outside, &mut plan.binds)?;
            for (name, content) in [("passwd", passwd), ("group", group)] {
                plan.binds.push(Bind::new(dir.write(name, &content)?, format!("/etc/{name}"), false));
            }
            for bind in &mut plan.binds {
                if let (Some(volume), Ok(below)) = (&this.volume, bind.source.strip_prefix(this.files.data())) {
                    bind.source = volume.join(below);
                }
            }
            let labels = this.labels(&spec.session);
            let body = settings::build(&this.engine, &image, identity, &plan, spec.limits.cpus, labels)?;
            anyhow::Ok((dir, body, staged))
        })
        .await??;
        let container = self.create(&session, body).await?;
        container.start().await.context("cannot start a container")?;
        tokio::task::spawn_blocking(move || drop(staged)).await?;
        Ok(Arc::new(Handle::new(container, dir, listener)))
    }

    /// This gateway's containers among those that have a label, each with the session that it was made for.
    async fn labelled(&self, filter: &str) -> anyhow::Result<impl Iterator<Item = (SessionId, Container)>> {
        // Podman cuts a filter's value at some characters, so the gateway's label is compared here.
        let listed = self.engine.list(filter).await.context("cannot list the containers")?;
        Ok(listed.into_iter().filter_map(|container| {
            let labels = container.labels.filter(|labels| labels.get(GATEWAY_LABEL) == Some(&self.gateway))?;
            Some((SessionId::parse(labels.get(SESSION_LABEL)?)?, self.container(container.id)))
        }))
    }

    /// Stops and removes whatever sandbox a session has, of either back end.
    async fn clear(&self, session: &SessionId) -> anyhow::Result<()> {
        let inspected = self.engine.inspect(&self.name(session)).await.context("the engine does not answer")?;
        let ours = inspected.and_then(|container| {
            (container.config.labels?.get(GATEWAY_LABEL) == Some(&self.gateway)).then_some(container.id)
        });
        match (ours.map(|id| self.container(id)), self.files.sandbox_dir(session)) {
            (Some(container), Some(dir)) if !bubblewrap::made(&dir) => {
                Handle::adopt(container, dir)?.stop().await?;
            }
            (Some(container), _) => container.remove().await?,
            (None, _) => {}
        }
        bubblewrap::clear(&self.files, session).await
    }
}

#[async_trait]
impl Backend for Containers {
    fn describe(&self) -> String {
        self.engine.description.clone()
    }

    fn check(&self, image: Option<&Image>, limits: &Limits, mounts: &[Mount]) -> anyhow::Result<()> {
        image.map(images::check).transpose()?;
        self.engine.check(limits)?;
        plan::check(mounts, &self.files)
    }

    fn confinement(&self, limits: &Limits) -> Confinement {
        // Rootless Podman makes a user namespace for each container that keeps the user's id.
        let has_own_user_namespace = self.engine.podman && self.engine.rootless && self.volume.is_none();
        Confinement { has_own_user_namespace, ..self.machine.confinement(limits) }
    }

    /// Containers are not in the gateway's cgroup. Of an engine in a virtual machine, only the size is known.
    fn memory(&self) -> Option<Memory> {
        let own = Memory::of_machine();
        let is_elsewhere = |total: &u64| own.is_none_or(|own| own.total.abs_diff(*total) > own.total / 100);
        self.engine.memory.filter(is_elsewhere).map(|total| Memory { total, available: total }).or(own)
    }

    fn has_local_directories(&self) -> bool {
        true
    }

    async fn start(&self, spec: &Spec) -> anyhow::Result<Arc<dyn Sandbox>> {
        self.check(spec.image.as_ref(), &spec.limits, &spec.mounts)?;
        let image = self.images.ensure(spec.image.as_ref()).await?;
        let (this, owned) = (self.clone(), spec.clone());
        let start = async move {
            let session = owned.session.clone();
            this.clear(&session).await?;
            let started = this.launch(owned, image).await;
            if started.is_err()
                && let Err(error) = this.clear(&session).await
            {
                tracing::warn!("cannot clear away the sandbox of {session}: {error:#}");
            }
            started
        };
        self.launcher.run(&spec.session, start).await
    }

    async fn attach(&self, container: &str) -> anyhow::Result<Arc<dyn Sandbox>> {
        borrowed::attach(&self.engine, container, self.runtime.dir(), self.files.data()).await
    }

    async fn hand_over(&self, from: &SessionId, to: &SessionId) -> anyhow::Result<()> {
        let _turn = self.launcher.lock(to).await;
        handover::run(&self.files, from, to).await
    }

    async fn list(&self) -> anyhow::Result<Vec<SessionId>> {
        let ours = self.labelled(GATEWAY_LABEL).await?.map(|(session, _)| session);
        let (mut others, mut sessions) = (BTreeSet::from_iter(ours), self.files.sessions_with_sandbox_dirs()?);
        // A container that was handed over still has the label of the warm sandbox that it was.
        for session in &sessions {
            others.remove(session);
            others.remove(&handover::first_id(&self.files, session));
        }
        sessions.extend(others);
        Ok(sessions)
    }

    async fn adopt(&self, session: &SessionId) -> anyhow::Result<Option<Arc<dyn Sandbox>>> {
        let filter = format!("{SESSION_LABEL}={}", handover::first_id(&self.files, session));
        let container = self.labelled(&filter).await?.next().map(|(_, container)| container);
        match (container, self.files.sandbox_dir(session)) {
            (_, Some(dir)) if bubblewrap::made(&dir) => return bubblewrap::adopt(dir).await.map(Some),
            (Some(container), Some(dir)) => return Handle::adopt(container, dir).map(Some),
            (None, Some(dir)) => remove_leftovers(dir).await?,
            (Some(_), None) if handover::was_handed_over(&self.files, session)? => {}
            // It has lost the directory of its socket, so no gateway can reach it.
            (Some(container), None) => container.remove().await?,
            (None, None) => {}
        }
        Ok(None)
    }

    async fn erase(&self, session: &SessionId) -> anyhow::Result<()> {
        let _turn = self.launcher.lock(session).await;
        if self.files.sandbox_dir(session).is_some() {
            self.clear(session).await?;
        }
        self.files.erase(session).await
    }
}
