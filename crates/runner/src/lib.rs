//! The runner: the first process of each sandbox. It runs the agent, keeps a journal of its events, and serves the
//! gateway over the link.

mod agent_environment;
mod agents;
mod approvals;
mod attach;
pub mod bundle;
mod checkpoint;
mod context;
mod dialogue;
mod environment;
mod format;
mod freezer;
mod git;
mod guest;
mod home;
mod init;
mod journal;
mod keyboard;
mod loopback;
mod marks;
mod mcp;
mod model;
mod outputs;
pub mod pod;
mod ports;
mod processes;
mod proxy;
pub mod pty;
mod reply;
mod routes;
mod run;
mod run_turn;
mod screen;
mod seccomp;
mod secrets;
mod stdio_link;
mod steering;
mod terminal;
mod turns;
mod uplink;
pub mod walk;
mod watchdog;
mod workspace;

use std::process::ExitCode;
use std::sync::Arc;

pub use home::is_agent_record;
use tokio::signal::unix::{SignalKind, signal};

pub use self::agents::claude_code::switches as claude_code_switches;

/// Runs as the sandbox's first process until it is told to stop. Call it before any thread is started, because it
/// forks.
pub fn main() -> anyhow::Result<ExitCode> {
    let arguments: Vec<String> = std::env::args().skip(2).collect();
    let (ended, owns_sandbox) = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["init", confinement] => (init::start(&serde_json::from_str(confinement)?)?, true),
        ["guest"] => (guest::enter()?, false),
        ["relay"] => return stdio_link::main(0),
        ["relay", fence] => return stdio_link::main(fence.parse()?),
        ["bring", ref agent @ ..] => return pod::bring(agent.first().copied()),
        ["probe", address] => return pod::probe(address),
        _ => anyhow::bail!("`moorage runner` is for the gateway to start"),
    };
    // Both have forked. The parent has an exit code once the child has ended, and the child goes on as the runner.
    ended.map_or_else(|| run(owns_sandbox), Ok)
}

fn run(owns_sandbox: bool) -> anyhow::Result<ExitCode> {
    // The caller may have set up logging already.
    let _ = tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).with_target(false).try_init();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(serve(owns_sandbox));
    runtime.shutdown_background();
    served.map(|()| ExitCode::SUCCESS)
}

async fn serve(owns_sandbox: bool) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let turns = Arc::new(turns::Turns::new(context::DriverContext::default()));
    tokio::spawn(turns.context.uplink.clone().stay_connected(routes::router(turns.clone())));
    terminate.recv().await;
    turns.context.journal.seal();
    turns.close().await;
    if owns_sandbox {
        init::end_other_processes().await;
    }
    Ok(())
}
