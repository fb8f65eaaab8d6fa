//! A session that this command runs itself, with the gateway's own session code. Its row is in the gateway's database,
//! whether or not a gateway is running.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use moorage_link::{GatewayClient, RunnerClient};
use moorage_protocol::exit::Exit;
use moorage_protocol::mcp::McpStatus;
use serde_json::Value;

use super::source::Source;
use crate::access::Keys;
use crate::cluster::Cluster;
use crate::config::{Config, Environment};
use crate::id::{KeyId, SessionId};
use crate::mcp::{self, HolderDir};
use crate::sandbox::Backend;
use crate::session::{RunnerGuard, Services, Sessions};
use crate::store::{SessionRecord, SessionSpec, Store};

pub struct LocalSession {
    pub id: SessionId,
    pub dir: HolderDir,
    config: Arc<Config>,
    data_dir: PathBuf,
    store: Store,
    running: Option<(Sessions, Arc<dyn Backend>)>,
    /// Keeps the session from hibernating.
    runner: Option<RunnerGuard>,
}

/// Keeps other such commands waiting while what they all share is made for the first time.
pub async fn lock_setup(data_dir: &Path) -> anyhow::Result<File> {
    let path = data_dir.join("mcp");
    let lock = move || {
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        let dir = File::open(path)?;
        dir.lock().map(|()| dir)
    };
    let locked = tokio::task::spawn_blocking(lock).await?;
    locked.with_context(|| format!("cannot write in the data directory {}", data_dir.display()))
}

pub async fn open_store(config: &Config, data_dir: &Path) -> anyhow::Result<Store> {
    let lock = lock_setup(data_dir).await?;
    let store = Store::open_beside_gateway(config, data_dir).await?;
    Box::pin(crate::storage::attach(&store, data_dir)).await?;
    drop(lock);
    mcp::clean_up_after_killed_commands(data_dir, &store).await;
    Ok(store)
}

pub async fn find(store: &Store, id_or_name: &str) -> anyhow::Result<SessionRecord> {
    let found = match SessionId::parse(id_or_name) {
        Some(id) => store.session(&id).await?,
        None => store.sessions_named(id_or_name, None).await?.pop(),
    };
    found.with_context(|| format!("there is no session {id_or_name:?}"))
}

/// The MCP servers of a session that another such command runs.
pub async fn connect_to_holder(data_dir: &Path, session: &SessionRecord) -> Option<Source> {
    mcp::connect_to_holder(data_dir, session.holder?, &session.id).await.ok().map(Source::Link)
}

impl LocalSession {
    /// Takes a directory for a new session.
    pub async fn claim(config: Arc<Config>, data_dir: &Path) -> anyhow::Result<Self> {
        let (id, store) = (SessionId::random(), open_store(&config, data_dir).await?);
        let dir = HolderDir::claim(data_dir, &id, &config.sandbox)?;
        Ok(Self { id, dir, config, data_dir: data_dir.to_owned(), store, running: None, runner: None })
    }

    /// Stores the session, and waits for its sandbox.
    pub async fn start(
        &mut self,
        backend: Arc<dyn Backend>,
        spec: SessionSpec,
        metadata: Option<Value>,
    ) -> anyhow::Result<RunnerClient> {
        // No request is let in by these keys, so the admin's secret may be any.
        let keys = Keys::load(self.store.clone(), Cluster::alone(), &uuid::Uuid::new_v4().to_string().into()).await?;
        let services = Services::new(
            self.config.clone(),
            &self.data_dir,
            self.store.clone(),
            Cluster::alone(),
            keys,
            backend.clone(),
        );
        let (sessions, _) = self.running.insert((Sessions::for_command(services, self.dir.number)?, backend));
        let record = SessionRecord::new(KeyId::admin(), Environment::PROFILE, spec);
        let runner = sessions.create_for_command(SessionRecord { id: self.id.clone(), metadata, ..record }).await?;
        Ok(self.runner.insert(runner).link.clone())
    }

    /// Lets a gateway and other commands reach the MCP servers.
    pub fn share(&self, source: &Source) -> anyhow::Result<()> {
        let (mut listener, router) = (self.dir.listen()?, source.router());
        tokio::spawn(async move {
            loop {
                let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
                let link = GatewayClient::new(stream, router.clone());
                tokio::spawn(async move { link.closed().await });
            }
        });
        Ok(())
    }

    /// How the sandbox has ended, once its link has dropped.
    pub async fn exit(&self) -> Option<Exit> {
        self.running.as_ref()?.0.exit(&self.id).await.ok()?
    }

    /// Removes the sandbox and records the end. `servers` are stored if the runner can no longer say how they are.
    /// If something cannot be removed, the next command tries again.
    pub async fn end(mut self, servers: &McpStatus, exit: &Exit) -> anyhow::Result<()> {
        self.runner = None;
        let mut removed = Ok(());
        if let Some((sessions, backend)) = &self.running {
            sessions.shut_down(std::future::pending::<()>()).await;
            removed = backend.erase(&self.id).await;
        }
        self.store.release_session(&self.id, exit, Some(servers)).await?;
        removed?;
        Ok(self.dir.release()?)
    }
}
