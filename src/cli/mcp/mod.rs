//! `moorage mcp`

mod attached;
mod connection;
mod front;
mod local;
mod source;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{anyhow, ensure};
use connection::Connection;
use front::Front;
use moorage_protocol::mcp::{McpStatus, ServerState, ServerStatus, StatusQuery};
use moorage_protocol::wire::Logs;
use source::Source;
use tokio::signal::unix::{SignalKind, signal};

use super::Places;
use super::client::Remote;
use super::output::note;

const EXAMPLES: &str = "Examples:
  moorage mcp --config moorage.toml
  moorage mcp --image base --listen 127.0.0.1:8421
  moorage mcp --attach coder-anna
  moorage mcp --attach my-container --image base";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The [images.X] to run [default: the profile's, or else the only one]
    #[arg(long, value_name = "X")]
    image: Option<String>,
    /// The profile whose servers, mounts, limits and network to use; its agent is not started
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// The directory to show as /workspace [default: the current one]
    #[arg(long, value_name = "DIR", conflicts_with = "attach")]
    workspace: Option<PathBuf>,
    /// Serve http://ADDR/mcp, with the admin key, instead of stdin and stdout
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Borrow a session's servers; or, with --image or --profile, run those servers in a container that is running
    #[arg(long, value_name = "SESSION|CONTAINER")]
    attach: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

pub async fn run(args: Args, places: &Places) -> anyhow::Result<ExitCode> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    let (mut connection, mut known) = (Connection::default(), McpStatus::default());
    let work = async {
        let front = Front::open(args.listen.as_deref(), places).await?;
        let source = connection.open(&args, places).await?;
        serve(front, &source, &mut known).await
    };
    let served = tokio::select! {
        served = work => served,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        _ = hang_up.recv() => Ok(()),
    };
    let served = match (served, &args.attach) {
        (Err(error), Some(name)) if error.is::<Stopped>() => Err(anyhow!("the attached container stopped ({name})")),
        (Err(error), None) if error.is::<Stopped>() => Err(anyhow!("{error}: {}", connection.cause_of_end().await)),
        (served, _) => served,
    };
    let closed = connection.close(known, served.as_ref().err()).await;
    served.and(closed).map(|()| ExitCode::SUCCESS)
}

#[derive(Debug, thiserror::Error)]
#[error("the sandbox stopped")]
struct Stopped;

async fn serve(front: Front, source: &Source, known: &mut McpStatus) -> anyhow::Result<()> {
    loop {
        follow(source, known).await?;
        if known.servers.iter().all(|server| server.state != ServerState::Starting) {
            break;
        }
    }
    ensure!(!known.servers.is_empty(), "the session has no MCP servers; give its image or profile an `mcp` table");
    ensure!(known.servers.iter().any(|server| server.state == ServerState::Ready), "no MCP server could start");
    let tools = known.servers.iter().map(|server| server.tools).sum();
    let watch = async {
        loop {
            follow(source, known).await?;
        }
    };
    let served = tokio::select! {
        served = front.serve(source, tools) => served,
        ended = watch => return ended,
    };
    if served.is_err() {
        source.report(StatusQuery::default()).await?;
    }
    served
}

/// Waits for the next report, and prints what is new in it. Its logs are those that are kept if the sandbox goes.
async fn follow(source: &Source, known: &mut McpStatus) -> anyhow::Result<()> {
    let report = source.report(StatusQuery { after: Some(known.revision), ..StatusQuery::ALL }).await?;
    let gist = |server: &ServerStatus| (server.name.clone(), server.state, server.tools);
    for server in report.servers.iter().filter(|server| known.servers.iter().all(|old| gist(old) != gist(server))) {
        match (&server.error, server.state) {
            (Some(error), _) => note(error),
            (None, ServerState::Ready) => note(&format!("server {}: {}", server.name, count(server.tools))),
            (None, _) => {}
        }
    }
    *known = report;
    Ok(())
}

fn count(tools: usize) -> String {
    format!("{tools} tool{}", if tools == 1 { "" } else { "s" })
}

/// `moorage logs SESSION SERVER` where no gateway runs.
pub async fn logs(places: &Places, session: &str, server: &str, tail: usize) -> anyhow::Result<Logs> {
    let data_dir = places.data_dir()?;
    let store = local::open_store(&places.config_without_providers()?, &data_dir).await?;
    let session = local::find(&store, session).await?;
    let report = match local::connect_to_holder(&data_dir, &session).await {
        Some(source) => source.report(StatusQuery::ALL).await?,
        None => store.servers(&session.id).await?,
    };
    Ok(report.tidy(tail).into_logs(server)?)
}
