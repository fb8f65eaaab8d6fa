//! `moorage serve`

use std::fs::{DirBuilder, File, TryLockError};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{Places, logging};
use crate::access::admin_key;
use crate::api::{self, AppState};
use crate::cluster::{Cluster, Joining};
use crate::config::Config;
use crate::session::{Sessions, check_config};
use crate::store::Store;
use crate::{sandbox, telemetry};

/// How long the last replies get to reach their clients.
const LAST_WRITES: Duration = Duration::from_secs(2);

/// In the data directory while a gateway listens, so that commands find it on any port.
pub const ADDRESS_FILE: &str = "address";

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; port 0 picks one [default: 127.0.0.1:8420]
    #[arg(long, env = "MOORAGE_LISTEN", value_name = "ADDR")]
    listen: Option<String>,
    /// How log lines are written. MOORAGE_LOG sets their level
    #[arg(long, env = "MOORAGE_LOG_FORMAT", value_enum, default_value_t, ignore_case = true)]
    pub log_format: logging::Format,
}

pub async fn run(args: Args, places: &Places) -> anyhow::Result<ExitCode> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut told_to_stop = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let hangup = signal(SignalKind::hangup())?;
    let (config, data_dir) = (Arc::new(places.config()?), places.data_dir()?);
    let _lock = lock_with(&data_dir, if config.database.is_some() { File::try_lock_shared } else { File::try_lock })?;
    crate::backup::check_not_restoring(&data_dir)?;
    let address =
        args.listen.as_ref().unwrap_or(&config.listen).trim().trim_start_matches("http://").trim_end_matches('/');
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {address}; --listen HOST:PORT chooses another"))?;
    let address = listener.local_addr()?;

    telemetry::start();
    let store = Store::open_configured(&config, &data_dir).await?;
    Box::pin(crate::storage::attach(&store, &data_dir)).await?;
    let state = open(config, &data_dir, store.clone(), address).await?;
    let closing = state.closing.clone();
    let server = tokio::spawn(api::serve(listener, api::router(state.clone()), closing.clone()));
    tokio::spawn(closing.clone().run_until_cancelled_owned(reload_on(hangup, places.clone(), state.sessions.clone())));
    crate::heavy::return_freed_memory();
    let address_file = data_dir.join(ADDRESS_FILE);
    let url = format!("http://{address}\n");
    let written = std::fs::write(&address_file, &url);
    written.unwrap_or_else(|error| tracing::warn!("cannot write {}: {error}", address_file.display()));
    eprintln!("listening on http://{address}");

    told_to_stop().await;
    let grace = humantime::format_duration(state.config().sessions.shutdown_grace);
    tracing::info!("stopping; running turns have {grace} to finish, or until the next signal");
    closing.cancel();
    // Another replica may have written its own address there since.
    if std::fs::read_to_string(&address_file).is_ok_and(|written| written == url) {
        let _ = std::fs::remove_file(address_file);
    }
    state.sessions.shut_down(told_to_stop()).await;
    let _ = tokio::time::timeout(LAST_WRITES, server).await;
    let _ = tokio::time::timeout(LAST_WRITES, store.close()).await;
    state.cluster.leave().await;
    telemetry::flush().await;
    Ok(ExitCode::SUCCESS)
}

async fn open(config: Arc<Config>, data_dir: &Path, store: Store, address: SocketAddr) -> anyhow::Result<AppState> {
    // Each live session takes a few descriptors, and the usual soft limit is 1,024.
    let limit = getrlimit(Resource::Nofile);
    let current = limit.current.max(Some(limit.maximum.unwrap_or(u64::MAX).min(65_536)));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });

    crate::mcp::clean_up_after_killed_commands(data_dir, &store).await;
    let admin_key = admin_key(data_dir)?;
    let backend = sandbox::open(&config.sandbox, data_dir).await?;
    check_config(&config, &*backend, data_dir)?;
    backend.check_network(address).await?;
    tracing::info!("sandboxes run on {}", backend.describe());
    for (key, detail) in sandbox::describe_limits(&backend.confinement(&Default::default())) {
        tracing::info!("a sandbox's default `{key}` is {detail}");
    }
    tracing::info!("the data directory is {}", data_dir.display());
    if std::env::var_os("MOORAGE_API_KEY").is_none() {
        tracing::info!("the admin key is in {}", data_dir.join("admin.key").display());
    }
    // The others wait for a replica's answers from when it joins, so all that may take long comes before.
    let cluster = match store.coordination() {
        Some(database) => {
            let joining =
                Joining { settings: &config.replica, data_dir, has_remote_sandboxes: !backend.has_local_directories() };
            Box::pin(Cluster::join(database, joining)).await?
        }
        None => Cluster::alone(),
    };
    tokio::spawn(exit_when_expelled(cluster.clone()));
    let opened = crate::app::open(config, data_dir, store, cluster.clone(), &admin_key, backend).await;
    if opened.is_err() {
        cluster.leave().await;
    }
    opened
}

/// Nothing is stopped or cleaned up, because its sessions and their sandboxes now belong to others.
async fn exit_when_expelled(cluster: Cluster) {
    cluster.expelled().await;
    tracing::error!("this replica was out of touch for too long, and the others have taken over; start it again");
    std::process::exit(1);
}

async fn reload_on(mut hangup: Signal, mut places: Places, sessions: Sessions) {
    // Once there has been a file, its absence is an error. The defaults would drop its approvals and network rules.
    places.config = crate::config::find_file(places.config.as_deref());
    while hangup.recv().await.is_some() {
        places.config = crate::config::find_file(places.config.as_deref());
        match async { sessions.reload(places.config()?).await }.await {
            Ok(fixed) => {
                for setting in fixed {
                    tracing::warn!("`{setting}` has changed, and keeps its old value until the gateway is restarted");
                }
                tracing::info!("the config is reloaded");
            }
            Err(error) => tracing::error!("the config is not reloaded, and the old one stays in force: {error:#}"),
        }
    }
}

/// Makes the data directory this gateway's alone, for as long as the file is open.
pub(super) fn lock(data_dir: &Path) -> anyhow::Result<File> {
    lock_with(data_dir, File::try_lock)
}

fn lock_with(data_dir: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> anyhow::Result<File> {
    let file = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(data_dir)
        .and_then(|()| File::create(data_dir.join("lock")));
    let file = file.with_context(|| format!("cannot write in the data directory {}", data_dir.display()))?;
    match try_lock(&file) {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            bail!("another gateway is using {}; stop it, or pass another --data-dir", data_dir.display())
        }
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", data_dir.display())),
    }
}
