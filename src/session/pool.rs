//! The warm pool: sandboxes whose agent has started and that no conversation has used. They have no row yet.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use moorage_link::RunnerClient;
use moorage_protocol::failure::Failure;
use moorage_protocol::mcp::StatusQuery;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::demand::Demand;
use super::machine::{Input, Preparation, SlotKind};
use super::supervisor::LiveSandbox;
use super::task::UnstoredSession;
use super::working_copy::SaveContext;
use super::workspace_setup::{SetUp, WorkspaceSetup};
use super::{Services, Sessions, profile, repos};
use crate::access::Caller;
use crate::config::{Config, Profile};
use crate::id::{KeyId, SessionId};
use crate::sandbox::Sandbox;
use crate::store::{SessionRecord, SessionSpec};
use crate::{install, profile_files};

/// Starting an agent takes a core for a second, which the turn that has emptied the pool needs first.
const REFILL_DELAY: Duration = Duration::from_secs(1);
/// How often a pool that has grown checks whether it should shrink.
const REVIEW_INTERVAL: Duration = Duration::from_secs(10);
const DEFAULT_MAX_WARM: u8 = 4;

/// The warm sandboxes of each profile that keeps some, by the profile's name.
#[derive(Default)]
pub struct Pool(Mutex<HashMap<String, Arc<ProfilePool>>>);

struct ProfilePool {
    config: Arc<Config>,
    profile: Arc<Profile>,
    /// How many it always keeps, and how many it keeps at most.
    least: usize,
    most: usize,
    demand: Mutex<Demand>,
    ready: Mutex<Vec<WarmSandbox>>,
    wanted: Notify,
    /// The config has been replaced, or the gateway is stopping.
    ended: CancellationToken,
}

/// Dropping one that no session has taken removes the sandbox and its files.
pub struct WarmSandbox {
    services: Arc<Services>,
    /// The id that its session will have.
    id: SessionId,
    sandbox: Option<LiveSandbox>,
    /// Its profile's repositories and setup, if there are any.
    set_up: Option<SetUp>,
    /// The version of the profile's instructions and skills that it has.
    files_version: u64,
    /// Whether it has only its agent, and no clone, setup or MCP server that depends on its present files.
    is_plain: bool,
}

impl Pool {
    /// Keeps the sandboxes that the present config asks for, in place of any earlier ones.
    pub fn renew(&self, sessions: &Sessions) {
        let config = sessions.config();
        let of_profile = |profile: &Arc<Profile>| {
            // An agent reads its workspace's instructions when it starts, and those of a shared workspace may change.
            let is_warm_by_default = profile.name == config.default_profile && profile.workspace.is_none();
            // A warm clone is updated when a session takes it, which needs a workspace of its own that can be written.
            let is_prepared = !profile.repos.is_empty() || !profile.setup.is_empty();
            let can_be_warm = !is_prepared || (!profile.read_only_workspace && profile.workspace.is_none());
            let least: usize = if can_be_warm { profile.warm.unwrap_or(is_warm_by_default.into()).into() } else { 0 };
            let pool = ProfilePool {
                config: config.clone(),
                profile: profile.clone(),
                least,
                most: least.max(profile.max_warm.unwrap_or(DEFAULT_MAX_WARM).into()),
                demand: Mutex::default(),
                ready: Mutex::default(),
                wanted: Notify::new(),
                ended: sessions.services.closing.child_token(),
            };
            (least > 0 && profile.check_key().is_ok()).then(|| (profile.name.clone(), Arc::new(pool)))
        };
        let mut pools = self.0.lock();
        pools.values().for_each(|old| old.ended.cancel());
        *pools = config.profiles.values().filter_map(of_profile).collect();
        for (name, pool) in &*pools {
            let (pool, own) = (pool.clone(), sessions.clone());
            let work = async move {
                pool.ended.run_until_cancelled(pool.keep_full(&own)).await;
                pool.ready.lock().clear();
            };
            sessions.services.tasks.spawn(work.instrument(tracing::info_span!("pool", profile = name)));
        }
    }

    /// Takes a sandbox of this very profile that can be [handed over](WarmSandbox::hand_over).
    pub fn take_plain(&self, profile: &Arc<Profile>) -> Option<WarmSandbox> {
        let pool = self.0.lock().get(&profile.name).cloned().filter(|pool| Arc::ptr_eq(&pool.profile, profile))?;
        let has_other_kind = pool.ready.lock().iter().any(|warm| !warm.is_plain);
        if has_other_kind { None } else { pool.take().filter(|warm| warm.is_plain) }
    }
}

impl Sessions {
    /// Says what a new session needs before its first turn, and gives it a warm sandbox if one would do.
    pub(super) fn plan_session(&self, mut record: SessionRecord, owner: &Caller) -> Result<UnstoredSession, Failure> {
        let needs_preparation = repos::needs_preparation(&record.spec, &*profile::of(&self.config(), &record)?);
        record.status.lacks_files = needs_preparation;
        record.status.files_changed = needs_preparation;
        let (warm, set_up) = self.take_warm(&mut record, owner).unzip();
        let preparation = needs_preparation.then(|| Preparation::Workspace(set_up.flatten()));
        Ok(UnstoredSession { record, point: None, preparation, warm })
    }

    /// Takes a warm sandbox for a new session if one would do, and gives the session that sandbox's id.
    fn take_warm(&self, session: &mut SessionRecord, owner: &Caller) -> Option<(LiveSandbox, Option<SetUp>)> {
        let spec = &session.spec;
        let is_usual =
            spec.own_tools && spec.has_profiles_repos && spec.workspace.is_none() && spec.environment.is_none();
        let is_usual = is_usual
            && (spec.max_delegates.is_none() || self.config().profiles.get(&session.profile)?.delegates.is_empty());
        let is_usual = is_usual && spec.overlay.is_none() && spec.environment_id.is_none();
        let (capacity, key_limit) = self.limits.of(SlotKind::Live, owner);
        // A session that must queue would keep a sandbox running beyond `max_running`.
        let pool = self.pool.0.lock().get(&session.profile).cloned();
        let pool = pool.filter(|_| is_usual && capacity.has_room(owner.id(), key_limit))?;
        let mut warm = pool.take()?;
        session.id = warm.id.clone();
        let sandbox = warm.sandbox.take()?;
        sandbox.assign(&pool.config, session, &pool.profile, owner);
        Some((sandbox, warm.set_up.take()))
    }
}

impl ProfilePool {
    fn take(&self) -> Option<WarmSandbox> {
        self.demand.lock().note(Instant::now(), self.most);
        self.wanted.notify_one();
        let files_version = profile_files::version(&self.config, &self.profile);
        let mut ready = self.ready.lock();
        ready.retain(|warm| warm.files_version == files_version);
        ready.retain(|warm| warm.sandbox.as_ref().is_some_and(LiveSandbox::is_connected));
        ready.pop()
    }

    /// How many sandboxes it should have now. It grows only by as many as could get a slot.
    fn size(&self, sessions: &Sessions) -> usize {
        let peak = self.demand.lock().peak(Instant::now());
        if peak <= self.least {
            return self.least;
        }
        if sessions.is_short_of_memory() {
            // Otherwise it would grow again as soon as it had made room.
            *self.demand.lock() = Demand::default();
            return self.least;
        }
        let load = sessions.limits.live.load();
        let room = load.limit.saturating_sub(load.busy + load.waiting).max(self.ready.lock().len());
        peak.min(room).max(self.least)
    }

    async fn keep_full(&self, sessions: &Sessions) {
        let services = &sessions.services;
        // Nothing is downloaded for a pool that nobody has asked for, until the agent is first used.
        let agent = &self.profile.agent;
        let found = install::find(agent, &self.config.agent(agent), &services.data_dir);
        if self.profile.warm.is_none() && matches!(found, Ok(None)) {
            self.wanted.notified().await;
            tokio::time::sleep(REFILL_DELAY).await;
        }
        loop {
            loop {
                let size = self.size(sessions);
                self.ready.lock().truncate(size);
                if self.ready.lock().len() == size {
                    break;
                }
                match self.start_one(sessions).await {
                    Ok(warm) => self.ready.lock().push(warm),
                    // It is tried again when the next session finds the pool empty.
                    Err(cause) => {
                        tracing::warn!(?cause, "cannot start a warm session");
                        *self.demand.lock() = Demand::default();
                        break;
                    }
                }
                tracing::info!("a warm session is ready");
            }
            let may_change = self.demand.lock().peak(Instant::now()).max(self.ready.lock().len()) > self.least;
            tokio::select! {
                () = self.wanted.notified() => {}
                () = tokio::time::sleep(REVIEW_INTERVAL), if may_change => {}
            }
            tokio::time::sleep(REFILL_DELAY).await;
        }
    }

    async fn start_one(&self, sessions: &Sessions) -> Result<WarmSandbox, String> {
        let (services, profile) = (&sessions.services, &self.profile);
        let mut session = SessionRecord::new(KeyId::admin(), &profile.name, SessionSpec::default());
        repos::use_profiles(profile, &mut session.spec);
        let files_version = profile_files::version(&self.config, profile);
        let mut warm = WarmSandbox {
            services: services.clone(),
            id: session.id.clone(),
            sandbox: None,
            set_up: None,
            files_version,
            is_plain: false,
        };
        let spawn = || LiveSandbox::spawn(sessions, self.config.clone(), &session, profile.clone(), None, None, None);
        let sandbox = warm.sandbox.insert(spawn());
        let mut link = connect(sandbox).await?;
        if repos::needs_preparation(&session.spec, profile) {
            let setup = WorkspaceSetup {
                sessions,
                session: &session,
                profile: profile.clone(),
                link: &link,
                grant: &sandbox.grant(),
            };
            // The setup's connections are reported, and nothing else reads those reports yet.
            let set_up = tokio::select! {
                set_up = setup.set_up(None) => set_up.map_err(|failure| failure.message)?,
                () = async { while sandbox.next().await.is_some() {} } => return Err("its supervisor has ended".into()),
            };
            warm.set_up = Some(set_up);
            if let Some(used) = warm.sandbox.take() {
                used.stop(false).await;
            }
            link = connect(warm.sandbox.insert(spawn())).await?;
        }
        link.warm().await.map_err(|error| error.to_string())?;
        let has_no_servers = link.mcp_status(StatusQuery::ALL).await.is_ok_and(|status| status.servers.is_empty());
        warm.is_plain = has_no_servers && warm.set_up.is_none();
        Ok(warm)
    }
}

/// What the runner reports after it has connected waits for the session's task.
async fn connect(sandbox: &mut LiveSandbox) -> Result<RunnerClient, String> {
    loop {
        match (sandbox.next().await, sandbox.last_link()) {
            (Some(Input::Exited(exit)), _) => return Err(exit.reason),
            (None, _) => return Err("its supervisor has ended".into()),
            (Some(_), Some(link)) => return Ok(link.clone()),
            (Some(_), None) => {}
        }
    }
}

impl WarmSandbox {
    /// Gives it to a session that has its own id and files. If that fails, it is gone and the session has no sandbox.
    pub async fn hand_over(mut self, session: &SessionId) -> Option<Arc<dyn Sandbox>> {
        // Without its supervisor it would pass for an orphan, whose directories a sweep deletes.
        let _in_use = self.services.sandbox_locks.shared(self.id.clone()).await;
        let _lease = self.services.cluster.lease(&self.id).await.ok()?;
        let sandbox = self.sandbox.take()?.detach()?;
        let handed_over = self.services.backend.hand_over(&self.id, session).await;
        if let Err(error) = &handed_over {
            tracing::warn!("cannot wake the session in a warm sandbox: {error:#}");
            sandbox.stop().await.unwrap_or_else(|error| tracing::error!("cannot stop a warm sandbox: {error:#}"));
        }
        self.remove(None);
        handed_over.is_ok().then_some(sandbox)
    }

    fn remove(&self, sandbox: Option<LiveSandbox>) {
        let (services, id) = (self.services.clone(), self.id.clone());
        self.services.tasks.spawn(async move {
            if let Some(sandbox) = sandbox {
                sandbox.save_context().send_modify(SaveContext::give_up_files);
                sandbox.stop(false).await;
            }
            services
                .erase_files(&id)
                .await
                .unwrap_or_else(|error| tracing::error!("cannot remove a warm session: {error:#}"));
        });
    }
}

impl Drop for WarmSandbox {
    fn drop(&mut self) {
        if let Some(sandbox) = self.sandbox.take() {
            self.remove(Some(sandbox));
        }
    }
}
