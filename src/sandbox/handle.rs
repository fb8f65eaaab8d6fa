//! The part of a sandbox that is the same on every back end: its socket, its end, and the order of stopping it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use moorage_protocol::confinement::Breach;
use moorage_protocol::exit::Exit;
use tokio::net::UnixListener;
use tokio::sync::{OnceCell, watch};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::files::SandboxDir;
use super::git::{self, GitGuard};
use super::{Sandbox, Stream};

/// The time between TERM and KILL.
const GRACE: Duration = Duration::from_secs(5);
/// The time that the kernel or an engine gets to carry out a KILL.
const KILL_LIMIT: Duration = Duration::from_secs(30);
/// How much of the runner's log goes into a message.
const LAST_LINES: usize = 10;
const LAST_CHARS: usize = 300;

/// What a back end can do to the processes of one sandbox.
#[async_trait]
pub trait Process: Send + Sync + 'static {
    /// Waits until no process of the sandbox is left. Called once.
    async fn wait(&self) -> Exit;

    /// Signals the runner. One that has ended is no error.
    async fn signal(&self, signal: Signal) -> anyhow::Result<()>;

    /// Removes what the back end keeps of a sandbox that has ended.
    async fn remove(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Signal {
    Term,
    Kill,
    /// Another gateway listens at the runner's socket.
    Reconnect,
}

pub struct Handle<P> {
    process: Arc<P>,
    dir: SandboxDir,
    listener: UnixListener,
    git: Vec<Arc<GitGuard>>,
    /// Whether the runner is known to have its handler for TERM. Until then, as PID 1, it would ignore that signal.
    ready: AtomicBool,
    exit: watch::Receiver<Option<Exit>>,
    stopped: OnceCell<()>,
    _waiter: AbortOnDropHandle<()>,
}

impl<P: Process> Handle<P> {
    pub fn new(process: P, dir: SandboxDir, listener: UnixListener) -> Self {
        let process = Arc::new(process);
        let (ended, exit) = watch::channel(None);
        let git = GitGuard::load(&dir);
        let (waited, watched) = (process.clone(), git.clone());
        let waiter = AbortOnDropHandle::new(tokio::spawn(async move {
            let watching = async {
                futures::future::join_all(watched.iter().map(GitGuard::watch)).await;
                std::future::pending().await
            };
            let exit = tokio::select! {
                exit = waited.wait() => exit,
                never = watching => never,
            };
            ended.send_replace(Some(exit));
        }));
        Self { process, dir, listener, git, ready: false.into(), exit, stopped: OnceCell::new(), _waiter: waiter }
    }

    /// For a sandbox that an earlier gateway started.
    pub fn adopt(process: P, dir: SandboxDir) -> anyhow::Result<Arc<dyn Sandbox>> {
        let listener = dir.listen().with_context(|| format!("cannot listen in {}", dir.link().display()))?;
        Ok(Arc::new(Self { ready: true.into(), ..Self::new(process, dir, listener) }))
    }

    async fn ends_after(&self, signal: Signal, limit: Duration) -> anyhow::Result<()> {
        let ending = async {
            if self.exit.borrow().is_none() {
                self.process.signal(signal).await?;
                self.exited().await;
            }
            Ok(())
        };
        timeout(limit, ending).await.with_context(|| format!("it is still there after {} s", limit.as_secs()))?
    }
}

#[async_trait]
impl<P: Process> Sandbox for Handle<P> {
    async fn accept(&self) -> io::Result<Box<dyn Stream>> {
        let (stream, _) = self.listener.accept().await?;
        self.ready.store(true, Ordering::Relaxed);
        Ok(git::synced(stream, &self.git))
    }

    async fn take_over(&self, _fence: i64) {
        let told = self.process.signal(Signal::Reconnect).await;
        told.unwrap_or_else(|error| tracing::warn!("cannot tell the runner of its new gateway: {error:#}"));
    }

    async fn exited(&self) -> Exit {
        wait_for_exit(&self.exit).await
    }

    async fn stop(&self) -> anyhow::Result<()> {
        let stop = || async {
            if !self.ready.load(Ordering::Relaxed) || self.ends_after(Signal::Term, GRACE).await.is_err() {
                self.ends_after(Signal::Kill, KILL_LIMIT).await?;
            }
            for git in &self.git {
                git.finish().await;
            }
            self.process.remove().await?;
            anyhow::Ok(self.dir.remove()?)
        };
        self.stopped.get_or_try_init(stop).await.context("cannot stop the sandbox").copied()
    }
}

/// Cleans up after a sandbox of which only the directory is left.
pub async fn remove_leftovers(dir: SandboxDir) -> io::Result<()> {
    for git in GitGuard::load(&dir) {
        git.finish().await;
    }
    dir.remove()
}

/// An exit from a status as a shell gives it, with the end of the runner's log if it failed.
pub fn exit_from_status(status: i32, log: &[u8]) -> Exit {
    if let Some(breach) = Breach::from_exit_code(status) {
        return Exit::because(breach.reason());
    }
    if (129..=192).contains(&status) {
        let signal = status - 128;
        return Exit { code: None, signal: Some(signal), reason: format!("killed by signal {signal}") };
    }
    let log = if status == 0 { String::new() } else { last_lines(log) };
    let colon = if log.is_empty() { "" } else { ": " };
    Exit { code: Some(status), signal: None, reason: format!("exited with code {status}{colon}{log}") }
}

pub async fn wait_for_exit(exits: &watch::Receiver<Option<Exit>>) -> Exit {
    let exit = exits.clone().wait_for(Option::is_some).await.ok().and_then(|exit| exit.clone());
    exit.unwrap_or_else(|| Exit::because("the gateway is shutting down"))
}

/// Waits until a runner that an engine has started with `exec` is ready for the link.
pub async fn expect_greeting(output: &mut (impl tokio::io::AsyncRead + Unpin)) -> anyhow::Result<()> {
    let greeted = moorage_link::stdio::expect_greeting(output).await;
    greeted.map_err(|said| anyhow::anyhow!("the runner gave no answer. {}", last_lines(&said)))
}

/// The end of a log that a sandbox wrote, as plain text.
pub fn last_lines(log: &[u8]) -> String {
    let text = anstream::adapter::strip_str(&String::from_utf8_lossy(log)).to_string();
    let lines = text.lines().filter(|line| !line.trim().is_empty()).rev().take(LAST_LINES);
    let mut lines: Vec<String> =
        lines.map(|line| line.chars().filter(|c| !c.is_control()).take(LAST_CHARS).collect()).collect();
    lines.reverse();
    lines.join("\n")
}
