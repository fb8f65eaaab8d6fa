//! The commands. All but `serve`, `doctor` and `install` are clients of the API.

mod doctor;
mod install;
mod logging;
mod serve;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::config::{self, Config};

/// Real coding agents, each in its own sandbox, behind OpenAI's API.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    places: Places,
}

/// Where the gateway's files are.
#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Files")]
pub struct Places {
    /// The config file [default: ~/.config/moorage/config.toml, if it is there]
    #[arg(long, global = true, env = "MOORAGE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The directory of the database, the sessions and the admin key [default: ~/.local/share/moorage]
    #[arg(long, global = true, env = "MOORAGE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve(serve::Args),
    /// Check that this machine can run sessions, and say how to fix what is missing
    Doctor(doctor::Args),
    /// Install an agent now, rather than at its first use
    Install(install::Args),
}

impl Places {
    pub fn config(&self) -> anyhow::Result<Config> {
        Config::load(self.config.as_deref())
    }

    pub fn data_dir(&self) -> anyhow::Result<PathBuf> {
        config::data_dir(self.data_dir.as_deref())
    }
}

pub fn main() -> ExitCode {
    // The runner forks, so it starts before anything else can have made a thread.
    let is_runner = std::env::args_os().nth(1).is_some_and(|command| command == "runner");
    let ended = if is_runner { crate::runner::main() } else { run(Cli::parse()) };
    ended.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(Cli { command, places }: Cli) -> anyhow::Result<ExitCode> {
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    logging::init(if let Command::Serve(args) = &command { args.log_format } else { logging::Format::Text })?;
    let runtime = tokio::runtime::Runtime::new()?;
    let ended = runtime.block_on(async {
        match command {
            Command::Serve(args) => serve::run(args, &places).await,
            Command::Doctor(args) => doctor::run(args, &places).await,
            Command::Install(args) => install::run(args, &places).await,
        }
    });
    // A thread that waits for the terminal or for a lock must not hold up the exit.
    runtime.shutdown_background();
    ended
}
