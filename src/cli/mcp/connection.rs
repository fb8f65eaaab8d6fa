//! Finding or making the session whose MCP servers the command serves, and ending what it has started.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use axum::http::Method;
use moorage_protocol::exit::Exit;
use moorage_protocol::mcp::McpStatus;
use serde_json::json;
use tokio::time::timeout;

use super::Args;
use super::attached::Attached;
use super::local::{self, LocalSession};
use super::source::Source;
use crate::api::sessions::{CreateSession, Health, SessionView};
use crate::cli::Places;
use crate::cli::client::Client;
use crate::cli::output::note;
use crate::config::{Config, Environment};
use crate::id::SessionId;
use crate::sandbox::{self, Workspace};
use crate::store::SessionSpec;

const NO_SERVERS: &str = "there are no MCP servers to run; add one to an image or a profile in the --config file, \
                          such as `mcp.fs = [\"mcp-server-filesystem\", \"/workspace\"]`";

/// Each part is set as soon as it exists, so a start that is cut short is cleaned up too.
#[derive(Default)]
pub struct Connection {
    /// A session that the gateway runs for this command.
    on_gateway: Option<(Client, SessionId)>,
    local: Option<LocalSession>,
}

impl Connection {
    pub async fn open(&mut self, args: &Args, places: &Places) -> anyhow::Result<Source> {
        let config = Arc::new(places.config_without_providers()?);
        let data_dir = places.data_dir()?;
        let environment = config.environment(args.profile.as_deref(), args.image.as_deref());
        let environment = environment.and_then(|environment| {
            let profile = environment.clone().into_profile(&config)?;
            if profile.servers().is_empty() { Err(NO_SERVERS.into()) } else { Ok(environment) }
        });
        let environment = environment.map_err(|cause| anyhow!(cause));
        let source = match &args.attach {
            Some(container) if args.image.is_some() || args.profile.is_some() => {
                self.attach_container(container, environment?, config, &data_dir).await?
            }
            Some(session) => self.attach_session(session, gateway(args, places).await?, config, &data_dir).await?,
            None => {
                let workspace = args.workspace.as_deref().unwrap_or(Path::new("."));
                let real = workspace.canonicalize().ok().filter(|path| path.is_dir());
                let workspace = real.with_context(|| format!("the workspace {workspace:?} is not a directory"))?;
                match (gateway(args, places).await?, environment) {
                    (None, environment) => self.start_locally(environment?, workspace, config, &data_dir).await?,
                    // The gateway stores what it is sent, so the values of this file's secrets stay in this process.
                    (Some(_), Ok(environment)) if !environment.secrets.is_empty() => {
                        self.start_locally(environment, workspace, config, &data_dir).await?
                    }
                    // A file that was named may be stricter than the gateway's, so that never stands in for it.
                    (Some(_), Err(mistake)) if places.config.is_some() => return Err(mistake),
                    (Some(client), environment) => {
                        self.create_on_gateway(client, args, environment.ok(), workspace, &data_dir).await?
                    }
                }
            }
        };
        if let Some(local) = &self.local {
            local.share(&source)?;
            note(&format!("session {}", local.id));
        }
        Ok(source)
    }

    /// Has the gateway make the session. With no environment, its own config file says what that is made of.
    async fn create_on_gateway(
        &mut self,
        client: Client,
        args: &Args,
        environment: Option<Environment>,
        workspace: PathBuf,
        data_dir: &Path,
    ) -> anyhow::Result<Source> {
        let (by_name, pass) = (environment.is_none(), crate::mcp::Pass::make(data_dir));
        let body = CreateSession {
            agent: Some(false),
            pass: pass.as_ref().and_then(crate::mcp::Pass::name),
            environment,
            profile: args.profile.clone().filter(|_| by_name),
            image: args.image.clone().filter(|_| by_name),
            workspace: Some(workspace.to_str().context("the workspace's path is not UTF-8")?.to_owned()),
            ..CreateSession::default()
        };
        let session: SessionView = client.post("/sessions", &body).await?;
        note(&format!("session {} on the gateway at {}", session.id, client.url));
        self.on_gateway = Some((client.clone(), session.id.clone()));
        Ok(Source::Gateway(client, session.id))
    }

    async fn start_locally(
        &mut self,
        environment: Environment,
        workspace: PathBuf,
        config: Arc<Config>,
        data_dir: &Path,
    ) -> anyhow::Result<Source> {
        ensure!(config.sandbox.data_volume.is_none(), "with `data_volume`, this needs `moorage serve` to be running");
        let local = self.local.insert(LocalSession::claim(config.clone(), data_dir).await?);
        let workspace = Workspace::resolve(std::slice::from_ref(&workspace), &workspace, data_dir)?;
        let spec = SessionSpec { workspace: Some(workspace), environment: Some(environment), ..SessionSpec::default() };
        let backend = sandbox::open(&config.sandbox, &local.dir.path).await?;
        local.start(backend, spec, None).await.map(Source::Link)
    }

    /// The container keeps the user, the mounts and the network that its owner gave it.
    async fn attach_container(
        &mut self,
        container: &str,
        environment: Environment,
        config: Arc<Config>,
        data_dir: &Path,
    ) -> anyhow::Result<Source> {
        let local = self.local.insert(LocalSession::claim(config.clone(), data_dir).await?);
        let backend = Attached::Container(sandbox::open(&config.sandbox, &local.dir.path).await?, container.to_owned());
        let metadata = json!({"attached_to": container});
        local.start(Arc::new(backend), attached_spec(environment), Some(metadata)).await.map(Source::Link)
    }

    async fn attach_session(
        &mut self,
        name: &str,
        gateway: Option<Client>,
        config: Arc<Config>,
        data_dir: &Path,
    ) -> anyhow::Result<Source> {
        const HINT: &str = "cannot attach to a session (for a container, add --image X)";
        let stopped = || anyhow!("the session {name:?} has stopped, so there is nothing to attach to");
        let (id, source) = match gateway {
            Some(client) => {
                let session = client.session(name).await.context(HINT)?;
                if session.health == Health::Exited && session.started_at.is_none() {
                    return Err(stopped());
                }
                let source = Source::Gateway(client, session.id.clone());
                // This wakes one that hibernates.
                source.stream().await?;
                (session.id, source)
            }
            None => {
                let session = local::find(&local::open_store(&config, data_dir).await?, name).await.context(HINT)?;
                (session.id.clone(), local::connect_to_holder(data_dir, &session).await.ok_or_else(stopped)?)
            }
        };
        let local = self.local.insert(LocalSession::claim(config, data_dir).await?);
        let backend = Arc::new(Attached::Session(source.clone()));
        local.start(backend, attached_spec(Environment::default()), Some(json!({"attached_to": id}))).await?;
        Ok(source)
    }

    /// Why a sandbox that this command did not stop has ended.
    pub async fn cause_of_end(&self) -> String {
        let exit = async {
            match (&self.on_gateway, &self.local) {
                (Some((client, id)), _) => client.session(id.as_str()).await.ok()?.exit,
                (None, local) => local.as_ref()?.exit().await,
            }
        };
        let exit = timeout(Duration::from_secs(2), exit).await.ok().flatten();
        exit.map_or_else(|| "it is gone".into(), |exit| exit.reason)
    }

    /// Stops what this command has started, and records why.
    pub async fn close(self, servers: McpStatus, failure: Option<&anyhow::Error>) -> anyhow::Result<()> {
        if let Some((client, id)) = self.on_gateway {
            client.post::<serde_json::Value>(&format!("/sessions/{id}/stop"), &json!({})).await?;
        }
        let Some(local) = self.local else { return Ok(()) };
        let reason = failure.map_or_else(|| "stopped".into(), |error| format!("{error:#}"));
        local.end(&servers, &Exit { code: Some(i32::from(failure.is_some())), signal: None, reason }).await
    }
}

fn attached_spec(environment: Environment) -> SessionSpec {
    SessionSpec { environment: Some(environment), is_attached: true, ..SessionSpec::default() }
}

/// The gateway of this data directory or of `MOORAGE_URL`, if it is running.
async fn gateway(args: &Args, places: &Places) -> anyhow::Result<Option<Client>> {
    if args.remote.known_address(places).is_none() {
        return Ok(None);
    }
    let client = args.remote.client(places)?;
    if client.send(client.request(Method::GET, "/healthz").timeout(Duration::from_secs(5))).await.is_err() {
        note(&format!("no gateway answers at {}; going on without one", client.url));
        return Ok(None);
    }
    Ok(Some(client))
}
