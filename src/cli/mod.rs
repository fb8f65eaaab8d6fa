//! The commands. All but `serve`, `doctor`, `install`, `restore` and `migrate` are clients of the API.

mod approvals;
mod attach;
mod backup;
mod chat;
mod client;
mod costs;
mod cp;
mod df;
mod doctor;
mod events;
mod exec;
mod exec_tty;
mod filter;
mod forward;
mod history;
mod input;
mod install;
mod keys;
mod list;
mod local_checkout;
mod logging;
mod logs;
mod mcp;
mod migrate;
mod open;
mod output;
mod own_environment;
mod push;
mod retire;
mod send;
mod serve;
mod spawn;
mod switch;
mod transcript;
mod tty;
mod wait;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use secrecy::{ExposeSecret, SecretString};

use crate::config::{self, Config, Database};

/// Real coding agents, each in its own sandbox, behind OpenAI's API.
#[derive(Parser)]
#[command(version, after_help = output::EXIT_CODES)]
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
    /// A postgres:// URL [default: `database` in the config file, or SQLite in the data directory]
    #[arg(long, global = true, env = "MOORAGE_DATABASE", hide_env_values = true, value_name = "URL")]
    database: Option<SecretString>,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve(serve::Args),
    /// Try the config file, each profile's sandbox and each provider, and say how to fix what fails
    Doctor(doctor::Args),
    /// Install an agent now, rather than at its first use
    Install(install::Args),
    /// Talk to an agent
    Chat(chat::Args),
    /// Start a named session, and print its name
    Spawn(Box<spawn::Args>),
    /// Send a session a message, also while it works
    Send(send::Args),
    /// Wait until sessions have finished their turns, and print the replies
    Wait(wait::Args),
    /// End sessions' running turns
    Interrupt(retire::Interrupt),
    /// Give a session another profile, and with it another agent
    Switch(switch::Args),
    /// List the sessions, oldest first
    #[command(alias = "ls", alias = "ps")]
    List(list::Args),
    /// Print a session's conversation, with its tool calls and errors
    Logs(logs::Args),
    /// Open an agent's live terminal
    Attach(attach::Args),
    /// Run a command in a session's workspace
    Exec(exec::Args),
    /// Reach a server in a session's sandbox through a port of this machine
    Forward(forward::Args),
    /// Copy a file or directory to or from a session's workspace
    Cp(cp::Args),
    /// Print what a session has changed in its workspace, as a patch
    Diff(history::Diff),
    /// Make a session's changes in the current directory. If one does not fit, none is made
    Apply(history::Span),
    /// Take a session's files and conversation back to an earlier turn
    Rewind(history::Rewind),
    /// Make a new session with another's conversation and files, and print its name
    Fork(history::Fork),
    /// Commit a session's changes and push its branch
    Push(push::Args),
    /// Serve a sandbox's MCP servers as one, on stdio or HTTP
    Mcp(mcp::Args),
    /// List the tool calls that wait for an answer
    Approvals(approvals::List),
    /// Allow a tool call that waits
    Approve(approvals::Approve),
    /// Deny a tool call that waits
    Deny(approvals::Deny),
    /// End sessions' sandboxes. They keep their files, and resume at their next turn
    Stop(retire::Args),
    /// Delete sessions, with their turns and files. A directory that was given as a workspace stays
    Rm(retire::Remove),
    /// Delete the stopped sessions that have not been used for some time
    Clean(retire::Clean),
    /// Show or set what a session may spend
    Budget(costs::Budget),
    /// Print what model calls have used and cost
    Usage(costs::Usage),
    /// Open the web console in a browser, signed in
    Open(open::Args),
    /// List, make, change and revoke API keys
    Keys(keys::Args),
    /// Show what takes the disk, by key and by session
    Df(df::Args),
    /// Write all of a running gateway's data to a file
    Backup(backup::Backup),
    /// Make a new data directory from a backup
    Restore(backup::Restore),
    /// Move a data directory to PostgreSQL, to S3 or to both
    #[command(after_help = migrate::HELP)]
    Migrate,
    /// Print a shell's completions for these commands
    #[command(after_help = "Example:\n  moorage completions bash > ~/.local/share/bash-completion/completions/moorage")]
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a directory
    #[command(hide = true)]
    Man { dir: PathBuf },
}

impl Places {
    pub fn config(&self) -> anyhow::Result<Config> {
        self.with_database(Config::load(self.config.as_deref())?)
    }

    /// For a command that calls no model.
    pub fn config_without_providers(&self) -> anyhow::Result<Config> {
        self.with_database(Config::load_without_providers(self.config.as_deref())?)
    }

    fn with_database(&self, mut config: Config) -> anyhow::Result<Config> {
        if let Some(url) = self.database.as_ref().map(ExposeSecret::expose_secret).filter(|url| !url.is_empty()) {
            let parsed = Database::parse(url).map_err(anyhow::Error::msg);
            config.database = Some(parsed.context("cannot use --database or MOORAGE_DATABASE")?);
        }
        Ok(config)
    }

    pub fn data_dir(&self) -> anyhow::Result<PathBuf> {
        config::data_dir(self.data_dir.as_deref())
    }
}

pub fn main() -> ExitCode {
    // The runner forks, so it starts before anything else can have made a thread.
    let is_runner = std::env::args_os().nth(1).is_some_and(|command| command == "runner");
    let ended = if is_runner { moorage_runner::main() } else { run(Cli::parse()) };
    ended.unwrap_or_else(|error| output::report(&error))
}

fn run(Cli { command, places }: Cli) -> anyhow::Result<ExitCode> {
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    logging::init(if let Command::Serve(args) = &command { args.log_format } else { logging::Format::Text })?;
    // A build without optimisation can need more than the usual 2 MiB for one request. Unused pages cost nothing.
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(8 << 20).build()?;
    let ended = runtime.block_on(async {
        match command {
            Command::Serve(args) => serve::run(args, &places).await,
            Command::Doctor(args) => doctor::run(args, &places).await,
            Command::Install(args) => install::run(args, &places).await,
            Command::Chat(args) => chat::run(args, &places).await,
            Command::Spawn(args) => spawn::run(*args, &places).await,
            Command::Send(args) => send::run(args, &places).await,
            Command::Wait(args) => wait::run(args, &places).await,
            Command::Interrupt(args) => retire::interrupt(args, &places).await,
            Command::Switch(args) => switch::run(args, &places).await,
            Command::List(args) => list::run(args, &places).await,
            Command::Logs(args) => logs::run(args, &places).await,
            Command::Attach(args) => attach::run(args, &places).await,
            Command::Exec(args) => exec::run(args, &places).await,
            Command::Forward(args) => forward::run(args, &places).await,
            Command::Cp(args) => cp::run(args, &places).await,
            Command::Diff(args) => history::diff(args, &places).await,
            Command::Apply(args) => history::apply(args, &places).await,
            Command::Rewind(args) => history::rewind(args, &places).await,
            Command::Fork(args) => history::fork(args, &places).await,
            Command::Push(args) => push::run(args, &places).await,
            Command::Mcp(args) => mcp::run(args, &places).await,
            Command::Approvals(args) => approvals::list(args, &places).await,
            Command::Approve(args) => approvals::approve(args, &places).await,
            Command::Deny(args) => approvals::deny(args, &places).await,
            Command::Stop(args) => retire::stop(args, &places).await,
            Command::Rm(args) => retire::remove(args, &places).await,
            Command::Clean(args) => retire::clean(args, &places).await,
            Command::Budget(args) => costs::budget(args, &places).await,
            Command::Usage(args) => costs::usage(args, &places).await,
            Command::Open(args) => open::run(args, &places).await,
            Command::Keys(args) => keys::run(args, &places).await,
            Command::Df(args) => df::run(args, &places).await,
            Command::Backup(args) => backup::backup(args, &places).await,
            Command::Restore(args) => backup::restore(args, &places).await,
            Command::Migrate => migrate::run(&places).await,
            Command::Completions { shell } => completions(shell),
            Command::Man { dir } => manual_pages(&dir),
        }
    });
    // A thread that waits for the terminal or for a lock must not hold up the exit.
    runtime.shutdown_background();
    ended
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    // The library panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "moorage", &mut script);
    output::raw(&script)?;
    Ok(ExitCode::SUCCESS)
}

fn manual_pages(dir: &Path) -> anyhow::Result<ExitCode> {
    clap_mangen::generate_to(Cli::command(), dir).with_context(|| format!("cannot write in {}", dir.display()))?;
    Ok(ExitCode::SUCCESS)
}
