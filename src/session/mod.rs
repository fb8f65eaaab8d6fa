//! Sessions and their turns. Nothing here knows about HTTP clients or OpenAI.
//!
//! Each session that is in use has one [`task`], which runs its state [`machine`]. Everything that changes a session is
//! a message to that task.

mod adoption;
mod agent_change;
mod approvals;
mod attachments;
mod backup;
mod backup_files;
mod budget;
mod changes;
mod choices;
mod compaction;
mod completion;
mod context;
mod continuation;
mod conversations;
mod create;
mod delegates;
mod demand;
mod disk_usage;
mod dispatch;
mod errors;
mod event_log;
mod file_ids;
mod file_tree;
mod files;
mod fork;
mod fork_files;
mod freezing;
mod grants;
mod guard;
mod helper_sandbox;
mod locate;
mod machine;
mod memory_pressure;
mod messages;
mod operate;
mod overlay;
mod pool;
mod ports;
mod profile;
mod push;
mod query;
mod registry;
mod reload;
mod remote;
mod repos;
mod request;
mod resend;
mod responses;
mod retry;
mod rewind;
mod route;
mod secrets;
mod supervisor;
mod task;
mod templates;
mod title;
mod tools;
mod trace;
mod turn_stream;
mod typed;
mod upkeep;
mod waking;
mod working_copy;
mod workspace_setup;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

pub use attachments::{file_part, image_type};
pub use changes::Changed;
pub use compaction::Compaction;
pub use completion::ModelSize;
pub use conversations::{Conversation, UnlistedTurn};
pub use create::{NewSession, SessionKind};
pub use disk_usage::{DiskUsage, GatewayDiskUsage, KeyDiskUsage, SessionDiskUsage};
pub use file_ids::output_id;
pub use file_tree::FileRange;
pub use guard::{RunnerAccess, RunnerGuard, TRANSFER_STALL};
pub use messages::SendOptions;
use moorage_protocol::failure::Failure;
pub use overlay::{FoundEnvironment, NewFile, NewOverlay, NewServer};
pub use push::{Push, PushedRepo};
pub use reload::check_config;
pub use request::{Delivery, Retry, Target, TurnRequest};
pub use resend::Resend;
pub use rewind::{Rewind, RewindTarget};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
pub use turn_stream::TurnStream;

use self::machine::SlotKind;
use crate::access::{Caller, Keys};
use crate::capacity::{Capacity, NO_LIMIT};
use crate::checkouts::Uploads;
use crate::checkpoint::Checkpoints;
use crate::cluster::Cluster;
use crate::config::{Config, SharedConfig};
use crate::egress::ProviderClients;
use crate::files::Files;
use crate::id::SessionId;
use crate::keyed_lock::KeyedLock;
use crate::memory::Memory;
use crate::sandbox::Backend;
use crate::spending::Spending;
use crate::store::Store;
use crate::telemetry::TraceContext;
use crate::vaults::Vaults;

/// All the sessions of a data directory.
#[derive(Clone)]
pub struct Sessions {
    services: Arc<Services>,
    registry: Arc<registry::Registry>,
    limits: Arc<Limits>,
    pool: Arc<pool::Pool>,
    logs: Arc<event_log::EventLogs>,
    clients: Arc<turn_stream::Clients>,
    changes: changes::Announcer,
    /// `None` in a gateway that is alone.
    mirrors: Option<Arc<dyn event_log::StartMirror>>,
    /// Held while a turn or a message that another replica has sent is being stored.
    command_locks: Arc<KeyedLock<String>>,
    checkpoints: Checkpoints,
    files: Files,
    has_new_template: Arc<tokio::sync::Notify>,
    uploads: Uploads,
}

/// The outside world, as sessions and their sandboxes use it.
pub struct Services {
    config: SharedConfig,
    data_dir: PathBuf,
    store: Store,
    cluster: Cluster,
    keys: Keys,
    vaults: Vaults,
    spending: Spending,
    backend: Arc<dyn Backend>,
    /// Shared while a session has a sandbox, and exclusive while a helper sandbox stands in its place.
    sandbox_locks: KeyedLock<SessionId>,
    providers: ProviderClients,
    /// The directory number of the `moorage mcp` command that this process is, or `None` in a gateway. A process runs
    /// only the sessions whose `holder` is the same.
    holder: Option<u32>,
    tasks: TaskTracker,
    /// From now on no turn starts, and idle sessions hibernate.
    closing: CancellationToken,
    /// From now on running turns are left to the next gateway.
    abandoned: CancellationToken,
}

/// What can be in use at once.
struct Limits {
    live: Capacity,
    /// What the last look at the memory has found. Nobody looks while no session is idle.
    is_short_of_memory: watch::Sender<bool>,
    transfers: Capacity,
    fork_sources: Capacity,
    fork_targets: Capacity,
    /// Contexts that are being rebuilt from stored turns, each of which is in memory.
    rebuilds: Capacity,
    disk_reports: Capacity,
}

impl Services {
    pub fn new(
        config: Arc<Config>,
        data_dir: &Path,
        store: Store,
        cluster: Cluster,
        keys: Keys,
        backend: Arc<dyn Backend>,
    ) -> Self {
        let tasks = TaskTracker::new();
        Self {
            config: SharedConfig::new(config),
            spending: Spending::new(store.clone(), keys.clone(), tasks.clone()),
            data_dir: data_dir.to_owned(),
            vaults: Vaults::new(store.clone(), cluster.clone(), data_dir),
            store,
            cluster,
            keys,
            backend,
            sandbox_locks: KeyedLock::default(),
            providers: ProviderClients::default(),
            holder: None,
            tasks,
            closing: CancellationToken::new(),
            abandoned: CancellationToken::new(),
        }
    }

    pub fn shared_config(&self) -> SharedConfig {
        self.config.clone()
    }
}

impl Limits {
    const REBUILDS_PER_KEY: usize = 2;
    /// A cluster may add nodes for more pods, so its size is no guide to what its owner means to pay for.
    const MAX_RUNNING_IN_A_CLUSTER: usize = 16;

    fn new(config: &Config, backend: &dyn Backend) -> Self {
        Self {
            live: Capacity::new(Self::max_running(config, backend)),
            is_short_of_memory: watch::Sender::new(false),
            transfers: Capacity::new(32),
            fork_sources: Capacity::new(16),
            fork_targets: Capacity::new(16),
            rebuilds: Capacity::new(4),
            disk_reports: Capacity::new(2),
        }
    }

    fn max_running(config: &Config, backend: &dyn Backend) -> usize {
        match config.sessions.max_running {
            Some(limit) => limit.get().into(),
            None => backend.memory().map_or(Self::MAX_RUNNING_IN_A_CLUSTER, Memory::sessions),
        }
    }

    /// The capacity for a kind of slot, and how much of it one key may hold.
    fn of(&self, kind: SlotKind, owner: &Caller) -> (&Capacity, usize) {
        match kind {
            SlotKind::Live => (&self.live, owner.limits().max_sessions.map_or(NO_LIMIT, |limit| limit.get().into())),
            SlotKind::Transfer => (&self.transfers, 8),
            SlotKind::ForkSource => (&self.fork_sources, 4),
            SlotKind::ForkTarget => (&self.fork_targets, 4),
        }
    }
}

impl Sessions {
    /// Takes over the stored sessions, with the sandboxes that an earlier gateway has left running.
    pub async fn open(services: Services) -> anyhow::Result<Self> {
        let sessions = Self::new(services)?;
        sessions.share_key_limits();
        sessions.share_changes();
        sessions.recover().await?;
        sessions.serve_peers();
        sessions.start_upkeep();
        sessions.pool.renew(&sessions);
        Ok(sessions)
    }

    /// For a `moorage mcp` command, which runs its own session and leaves all others alone.
    pub fn for_command(services: Services, holder: u32) -> anyhow::Result<Self> {
        Self::new(Services { holder: Some(holder), ..services })
    }

    fn new(services: Services) -> anyhow::Result<Self> {
        Ok(Self {
            checkpoints: Checkpoints::new(services.store.clone()),
            files: Files::new(services.store.clone()),
            mirrors: remote::Mirrors::of(&services),
            has_new_template: Arc::default(),
            uploads: Uploads::new(&services.store, &services.data_dir)?,
            limits: Arc::new(Limits::new(&services.config.get(), &*services.backend)),
            pool: Arc::default(),
            services: Arc::new(services),
            registry: Arc::default(),
            logs: Arc::default(),
            clients: Arc::default(),
            changes: changes::Announcer::default(),
            command_locks: Arc::default(),
        })
    }

    fn store(&self) -> &Store {
        &self.services.store
    }

    fn cluster(&self) -> &Cluster {
        &self.services.cluster
    }

    /// The config as it is now. A reload may replace it.
    pub fn config(&self) -> Arc<Config> {
        self.services.config.get()
    }

    /// Runs `work` to its end even if the caller goes away, so that nothing is left half done.
    pub async fn run_to_end<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, Failure>> + Send + 'static,
    ) -> Result<T, Failure> {
        let work = TraceContext::current().scope(tracing::Instrument::in_current_span(work));
        self.services.tasks.spawn(work).await.map_err(Failure::internal)?
    }
}

/// Tells this build of the program from others, also from those with the same version number.
fn build_id() -> &'static str {
    static ID: LazyLock<String> = LazyLock::new(|| match std::fs::metadata("/proc/self/exe") {
        Ok(file) => format!("{}-{}.{}", file.len(), file.mtime(), file.mtime_nsec()),
        Err(_) => uuid::Uuid::new_v4().to_string(),
    });
    &ID
}
