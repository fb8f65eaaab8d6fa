//! Supervising one sandbox: starting it, keeping its link up, reading its journal, and stopping it in the end.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use futures::{FutureExt, TryStreamExt};
use moorage_link::{Error as LinkError, RunnerClient};
use moorage_protocol::exit::Exit;
use moorage_protocol::failure::Code;
use moorage_protocol::id::TurnId;
use moorage_protocol::mcp::{McpStatus, StatusQuery};
use moorage_protocol::turn::{Event, Settings};
use moorage_protocol::wire::{Agent, Hello, JournalEntry};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::machine::{Input, LastOutput};
use super::pool::WarmSandbox;
use super::secrets::OwnSecrets;
use super::working_copy::{SaveContext, WorkingCopy};
use super::{Services, Sessions, grants, profile, reload, secrets};
use crate::access::Caller;
use crate::authority::Authority;
use crate::cluster::Lease;
use crate::config::{Config, Profile};
use crate::egress::{GitProxy, Grant, ModelProxy, NetworkProxy, Recorder, system_resolver};
use crate::sandbox::{CONNECT_PATIENCE, Sandbox, Spec};
use crate::store::SessionRecord;
use crate::{install, profile_files};

/// How long a runner that is about to be stopped may take to give its logs.
const LAST_OUTPUT_PATIENCE: Duration = Duration::from_secs(1);
const KEPT_LOG_LINES: usize = 200;

/// A sandbox that is starting or running. Dropping this leaves it running, for the next gateway to adopt.
pub struct LiveSandbox {
    /// The config that its grant comes from.
    config: Arc<Config>,
    /// The profile that it was started with.
    profile: Arc<Profile>,
    events: mpsc::Receiver<SandboxEvent>,
    link: Option<RunnerClient>,
    /// The back end's handle, once there is one.
    handle: Arc<OnceLock<Arc<dyn Sandbox>>>,
    grant: watch::Sender<Grant>,
    /// The settings with which the agent is started ahead of a turn.
    settings: watch::Sender<Settings>,
    /// Says that a warm sandbox has got its session.
    assigned: Arc<Notify>,
    save_context: watch::Sender<SaveContext>,
    stop: CancellationToken,
    supervisor: AbortOnDropHandle<Option<McpStatus>>,
    trimmed_through: i64,
}

enum SandboxEvent {
    Connected(RunnerClient, Hello),
    Entry(JournalEntry, usize),
    Observed(Event),
    /// Nothing follows this.
    Exited(Exit),
}

impl LiveSandbox {
    /// Starts a sandbox, or takes over the `adopted` one, or else the `warm` one if it can. A sandbox for the pool has
    /// no `owner` yet.
    pub fn spawn(
        sessions: &Sessions,
        config: Arc<Config>,
        session: &SessionRecord,
        profile: Arc<Profile>,
        owner: Option<Caller>,
        adopted: Option<Arc<dyn Sandbox>>,
        warm: Option<WarmSandbox>,
    ) -> Self {
        let services = &sessions.services;
        let (sender, events) = mpsc::channel(32);
        let grant = watch::Sender::new(profile::grant(&config, session, &profile, owner));
        let settings = watch::Sender::new(profile::default_settings(&session.spec, &profile));
        let (stop, assigned) = (CancellationToken::new(), Arc::new(Notify::new()));
        let handle = Arc::<OnceLock<_>>::default();
        let save_context = watch::Sender::new(SaveContext::new(session));
        let supervisor = SandboxSupervisor {
            sessions: sessions.clone(),
            save_context: save_context.subscribe(),
            working_copy: None,
            services: services.clone(),
            delegation_routes: sessions.delegation_routes(&session.id),
            config: config.clone(),
            session: session.clone(),
            profile: profile.clone(),
            grant: grant.subscribe(),
            settings: settings.subscribe(),
            assigned: assigned.clone(),
            events: sender,
            stop: stop.clone(),
            sandbox: adopted,
            handle: handle.clone(),
            link: None,
            lease: None,
        };
        let supervisor = AbortOnDropHandle::new(tokio::spawn(Box::pin(supervisor.run(warm)).in_current_span()));
        Self {
            config,
            profile,
            events,
            link: None,
            handle,
            grant,
            settings,
            assigned,
            save_context,
            stop,
            supervisor,
            trimmed_through: 0,
        }
    }

    /// Gives the sandbox the rights and the settings of its session, as when that has taken it from the warm pool.
    pub fn assign(&self, config: &Config, session: &SessionRecord, profile: &Profile, owner: &Caller) {
        self.grant.send_replace(profile::grant(config, session, profile, Some(owner.clone())));
        self.assigned.notify_one();
        self.save_context.send_modify(|save_context| save_context.session = session.clone());
        let settings = profile::default_settings(&session.spec, profile);
        if *self.settings.borrow() != settings {
            self.settings.send_replace(settings);
        }
    }

    /// Takes the grant from a config that may be new. Returns whether that config also calls for a new sandbox.
    pub fn reload(&mut self, config: &Arc<Config>, session: &SessionRecord, owner: &Caller) -> bool {
        if Arc::ptr_eq(&self.config, config) {
            return false;
        }
        let old_config = std::mem::replace(&mut self.config, config.clone());
        let Ok(mut profile) = profile::of(config, session).map(Arc::unwrap_or_clone) else { return true };
        let is_outdated = reload::needs_new_sandbox(config, &session.spec, &self.profile, &profile)
            || old_config.agent(&profile.agent) != config.agent(&profile.agent);
        // A running turn speaks its provider's protocol, and names that provider's models.
        let provider = |profile: &Profile| profile.provider.as_ref().map(|it| (it.name.clone(), it.protocol));
        if provider(&profile) != provider(&self.profile) {
            profile.provider.clone_from(&self.grant.borrow().provider);
            profile.model.clone_from(&self.profile.model);
        }
        self.assign(config, session, &profile, owner);
        is_outdated
    }

    /// For a preparation, which changes what the sandbox may reach as it goes.
    pub fn grant(&self) -> watch::Sender<Grant> {
        self.grant.clone()
    }

    /// The next news for the session's machine. Safe to cancel.
    pub async fn next(&mut self) -> Option<Input> {
        Some(match self.events.recv().await? {
            SandboxEvent::Connected(link, hello) => {
                self.link = Some(link);
                self.trimmed_through = 0;
                Input::Connected(hello)
            }
            SandboxEvent::Entry(entry, bytes) => Input::Entry(entry, bytes),
            SandboxEvent::Observed(event) => Input::Observed(event),
            SandboxEvent::Exited(exit) => {
                tracing::warn!(reason = ?exit.reason, "the sandbox is gone");
                Input::Exited(exit)
            }
        })
    }

    /// The newest link. It may have dropped since.
    pub fn last_link(&self) -> Option<&RunnerClient> {
        self.link.as_ref()
    }

    pub fn is_connected(&self) -> bool {
        self.link.as_ref().is_some_and(|link| !link.is_closed())
    }

    /// Lets the runner forget the entries that are stored.
    pub fn trim_journal(&mut self, through: i64) {
        if let Some(link) = self.link.clone().filter(|_| through > self.trimmed_through) {
            self.trimmed_through = through;
            tokio::spawn(async move { link.trim_journal(through.unsigned_abs()).await });
        }
    }

    /// Drops the link and leaves the sandbox running, for another supervisor.
    pub fn detach(self) -> Option<Arc<dyn Sandbox>> {
        self.handle.get().cloned()
    }

    /// With a bucket, the agent's record is saved up to this turn.
    pub fn note_turn(&self, runner_id: &TurnId) {
        self.save_context.send_modify(|save_context| save_context.last_turn = Some(runner_id.clone()));
    }

    /// It reaches the supervisor during a stop too.
    pub fn save_context(&self) -> watch::Sender<SaveContext> {
        self.save_context.clone()
    }

    pub async fn stop(self, keep_logs: bool) -> LastOutput {
        let mut logs = None;
        if let Some(link) = self.link.filter(|_| keep_logs)
            && let Ok(Ok(last)) = timeout(LAST_OUTPUT_PATIENCE, link.logs(KEPT_LOG_LINES)).await
        {
            logs = Some(last.lines).filter(|lines| !lines.is_empty());
        }
        self.stop.cancel();
        let servers = self.supervisor.await.inspect_err(|error| tracing::error!("the sandbox's task failed: {error}"));
        LastOutput { logs, servers: servers.unwrap_or_default() }
    }
}

struct SandboxSupervisor {
    sessions: Sessions,
    save_context: watch::Receiver<SaveContext>,
    /// `None` with local storage.
    working_copy: Option<WorkingCopy>,
    services: Arc<Services>,
    delegation_routes: Router,
    config: Arc<Config>,
    session: SessionRecord,
    profile: Arc<Profile>,
    grant: watch::Receiver<Grant>,
    settings: watch::Receiver<Settings>,
    assigned: Arc<Notify>,
    events: mpsc::Sender<SandboxEvent>,
    stop: CancellationToken,
    sandbox: Option<Arc<dyn Sandbox>>,
    handle: Arc<OnceLock<Arc<dyn Sandbox>>>,
    link: Option<RunnerClient>,
    /// A warm sandbox has no task that would hold this.
    lease: Option<Lease>,
}

impl SandboxSupervisor {
    /// Returns the state of the MCP servers at the end.
    async fn run(mut self, warm: Option<WarmSandbox>) -> Option<McpStatus> {
        let stop = self.stop.clone();
        let _lock = stop.run_until_cancelled(self.services.sandbox_locks.shared(self.session.id.clone())).await;
        if let Some(warm) = warm.filter(|_| !stop.is_cancelled()) {
            self.sandbox = warm.hand_over(&self.session.id).await;
        }
        // No stop may cut this short, or an adopted sandbox would end unsaved. If it fails, such a sandbox is left running.
        if let Err(error) = Box::pin(self.open_working_copy()).await {
            let _ = self.events.send(SandboxEvent::Exited(Exit::because(format!("{error:#}")))).await;
            return None;
        }
        let supervise = async {
            let exit = self.supervise().await.unwrap_or_else(|error| Exit::because(format!("{error:#}")));
            let _ = self.events.send(SandboxEvent::Exited(exit)).await;
        };
        stop.run_until_cancelled(supervise).await;
        self.services.cluster.in_touch().await;
        let mut servers = None;
        if let Some(link) =
            self.link.as_ref().filter(|_| !self.profile.servers().is_empty() || self.session.spec.is_attached)
        {
            servers = timeout(LAST_OUTPUT_PATIENCE, link.mcp_status(StatusQuery::ALL)).await.ok().and_then(Result::ok);
        }
        if let Some(copy) = self.working_copy {
            Box::pin(copy.close(self.sandbox, self.link)).await;
        } else if let Some(sandbox) = self.sandbox {
            sandbox.stop().await.unwrap_or_else(|error| tracing::error!("cannot stop the sandbox: {error:#}"));
        }
        servers.filter(|status| !status.servers.is_empty())
    }

    async fn open_working_copy(&mut self) -> anyhow::Result<()> {
        self.lease = Some(self.services.cluster.lease(&self.session.id).await?);
        let (spec, is_adopted) = (profile::sandbox(&self.session, &self.profile, None), self.sandbox.is_some());
        self.working_copy = WorkingCopy::open(&self.sessions, self.save_context.clone(), spec, is_adopted).await?;
        Ok(())
    }

    /// Ends when the sandbox does.
    async fn supervise(&mut self) -> anyhow::Result<Exit> {
        let mut spec = profile::sandbox(&self.session, &self.profile, None);
        let owner = self.grant.borrow().owner.clone();
        owner.iter().try_for_each(|owner| grants::check(owner, &self.session, &self.session.profile))?;
        let Services { data_dir, backend, cluster, .. } = &*self.services;
        let config = self.config.clone();
        let installed = install::ensure(&self.profile.agent, &config.agent(&self.profile.agent), data_dir).await?;
        let (own_config, own_profile) = (config.clone(), self.profile.clone());
        let files = tokio::task::spawn_blocking(move || profile_files::read(&own_config, &own_profile)).await??.into();
        if let Some(copy) = &mut self.working_copy {
            let event;
            (spec, event) = Box::pin(copy.prepare(self.sandbox.is_some())).await?;
            if let Some(event) = event {
                let _ = self.events.send(SandboxEvent::Observed(event)).await;
            }
        }
        cluster.in_touch().await;
        let sandbox = match &self.sandbox {
            Some(adopted) => adopted.clone(),
            None => backend.start(&Spec { agent: installed.mount.clone(), ..spec }).await?,
        };
        self.sandbox = Some(self.handle.get_or_init(|| sandbox.clone()).clone());
        let agent = profile::agent(&config, &self.session.spec, &self.profile, installed);
        let authority = secrets::authority(data_dir, &self.session, &self.profile)?;
        let own_secrets = OwnSecrets::of(&self.services, &self.session, &self.profile);
        let secrets = secrets::for_sandbox(&self.profile, own_secrets.as_ref(), authority.as_deref()).await?;
        let agent = Agent { files, secrets, ..agent };
        let routes = self.egress_routes(authority, own_secrets).merge(self.delegation_routes.clone());
        let mut last_entry = self.session.status.journal.unsigned_abs();
        let mut settings = self.settings.clone();
        loop {
            cluster.in_touch().await;
            let link = match in_time(&*sandbox, sandbox.accept()).await? {
                Ok(stream) => RunnerClient::new(stream?, routes.clone()),
                Err(exit) => return Ok(exit),
            };
            if let Some(copy) = &mut self.working_copy {
                copy.fill(&link).await?;
            }
            let connect = async {
                let (hello, told) = tokio::join!(link.hello(), async {
                    self.set_git(&link).await;
                    set_agent(&link, &agent, &mut settings).await
                });
                told.and(hello)
            };
            let connected = match in_time(&*sandbox, connect).await? {
                Ok(connected) => connected,
                Err(exit) => return Ok(exit),
            };
            let ended = match connected {
                Ok(hello) => {
                    self.link = Some(link.clone());
                    tokio::select! {
                        ended = self.read_journal(&link, hello, &mut last_entry) => ended,
                        error = pass_settings_on(&link, &agent, &mut settings) => Err(error),
                        never = self.set_git_when_assigned(&link) => never,
                        never = self.save_conversations(&link) => never,
                    }
                }
                Err(error) => Err(error),
            };
            match ended {
                Ok(()) | Err(LinkError::Down) => self.link = None,
                Err(error) => return Err(error.into()),
            }
        }
    }

    async fn set_git(&self, link: &RunnerClient) {
        let settings = self.grant.borrow().git.settings();
        if !self.session.spec.is_attached {
            // A sandbox is of use without git's settings, and a runner of an earlier release takes none.
            link.set_git(&settings).await.unwrap_or_else(|error| tracing::debug!("cannot set git up: {error}"));
        }
    }

    async fn set_git_when_assigned<T>(&self, link: &RunnerClient) -> T {
        loop {
            self.assigned.notified().await;
            self.set_git(link).await;
        }
    }

    async fn save_conversations<T>(&self, link: &RunnerClient) -> T {
        match &self.working_copy {
            Some(copy) => Box::pin(copy.save_conversations(link)).await,
            None => std::future::pending().await,
        }
    }

    /// What the sandbox can call on the gateway.
    fn egress_routes(&self, authority: Option<Arc<Authority>>, own_secrets: Option<OwnSecrets>) -> Router {
        let Services { providers, spending, .. } = &*self.services;
        let session = self.session.id.clone();
        let model = ModelProxy::new(providers.clone(), self.grant.clone(), spending.clone(), session, self.recorder());
        let network =
            NetworkProxy::new(self.grant.clone(), system_resolver(), self.recorder()).with_authority(authority);
        let network = network.with_own_secrets(own_secrets.map(OwnSecrets::into_source));
        model.router().merge(network.router()).merge(GitProxy::new(self.grant.clone()).router())
    }

    fn recorder(&self) -> Recorder {
        let events = self.events.clone();
        Box::new(move |event| {
            let events = events.clone();
            async move { events.send(SandboxEvent::Observed(event)).await.unwrap_or_default() }.boxed()
        })
    }

    /// Passes entries on until the link drops.
    async fn read_journal(&self, link: &RunnerClient, hello: Hello, last_entry: &mut u64) -> Result<(), LinkError> {
        let send = async |event| self.events.send(event).await.map_err(|_| LinkError::Down);
        send(SandboxEvent::Connected(link.clone(), hello)).await?;
        let mut entries = link.journal(*last_entry).await?;
        while let Some((entry, bytes)) = entries.try_next().await? {
            if entry.number != *last_entry + 1 {
                return Err(LinkError::Garbled(format!("entry {} came after entry {last_entry}", entry.number)));
            }
            if entry.event.is_gateways_own() {
                return Err(LinkError::Garbled("an event that only the gateway may record".into()));
            }
            *last_entry = entry.number;
            send(SandboxEvent::Entry(entry, bytes)).await?;
        }
        Ok(())
    }
}

/// Waits for a step of connecting to a runner, or for the end of its sandbox.
async fn in_time<T>(sandbox: &dyn Sandbox, step: impl Future<Output = T>) -> anyhow::Result<Result<T, Exit>> {
    tokio::select! {
        exit = sandbox.exited() => Ok(Err(exit)),
        done = timeout(CONNECT_PATIENCE, step) => {
            done.map(Ok).map_err(|_| anyhow::anyhow!("its runner did not answer within a minute"))
        }
    }
}

async fn set_agent(
    link: &RunnerClient,
    agent: &Agent,
    settings: &mut watch::Receiver<Settings>,
) -> Result<(), LinkError> {
    let settings = settings.borrow_and_update().clone();
    match link.set_agent(&Agent { settings, ..agent.clone() }).await {
        // A runner of an older version finishes its turn, takes no other, and is replaced once it is idle.
        Err(LinkError::Refused(failure)) if failure.code == Code::UnsupportedParameter => {
            tracing::warn!("{failure}");
            Ok(())
        }
        told => told,
    }
}

async fn pass_settings_on(link: &RunnerClient, agent: &Agent, settings: &mut watch::Receiver<Settings>) -> LinkError {
    while settings.changed().await.is_ok() {
        if let Err(error) = set_agent(link, agent, settings).await {
            return error;
        }
    }
    std::future::pending().await
}
