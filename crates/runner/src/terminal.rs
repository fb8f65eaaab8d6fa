//! A program in a PTY.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use moorage_protocol::exit::Exit;
use moorage_protocol::turn::Event;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use rustix::termios::{self, LocalModes, OptionalActions};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::sync::{mpsc, watch};

use super::processes::{self, oom_kills};
use super::screen::{Screen, Size};
use crate::context::DriverContext;
use crate::pty::{self, KeyPort, Pty};

/// How long to wait for an exited program's last output, if another process still has its terminal open.
const LAST_OUTPUT: Duration = Duration::from_millis(50);

type Listener = Arc<Mutex<Option<mpsc::Sender<Vec<u8>>>>>;

/// Where a program's standard input and output go. Its standard error always goes to the terminal.
pub enum Streams {
    Terminal,
    Redirected { input: Stdio, output: Stdio },
}

/// A running program. Dropping it kills the program and its descendants.
pub struct Terminal {
    keys: pipe::Sender,
    pty: Arc<Pty>,
    leader: Pid,
    listener: Listener,
    status: watch::Receiver<Option<Exit>>,
    signalled: Arc<AtomicBool>,
}

impl Terminal {
    /// Starts `command` as the session leader of a new terminal with echo off. If the program exits without the runner
    /// having signalled it, an event is added to the journal.
    pub fn spawn(command: Command, streams: Streams, context: &DriverContext) -> anyhow::Result<Self> {
        let mut sizes = context.screen.sizes();
        let Size { rows, cols } = *sizes.borrow_and_update();
        let (pty, tty) = pty::open(rows, cols)?;
        let mut modes = termios::tcgetattr(&tty)?;
        modes.local_modes -= LocalModes::ECHO;
        termios::tcsetattr(&tty, OptionalActions::Now, &modes)?;
        let mut command = tty.attach(command)?;
        if let Streams::Redirected { input, output } = streams {
            command.stdin(input).stdout(output);
        }
        let (output, keys) = (pty.reader()?, pty.writer()?);
        let pty = Arc::new(pty);
        let window = pty.clone();
        let oom_kills_before = oom_kills();
        let mut child = tty.spawn(command)?;
        let leader = child.id().and_then(|id| Pid::from_raw(id as i32));
        let leader = leader.ok_or_else(|| anyhow::anyhow!("the process has no id"))?;
        let listener = Listener::default();
        let mut reader = tokio::spawn(read(output, context.screen.clone(), listener.clone()));
        let signalled = Arc::new(AtomicBool::new(false));
        let (asked, journal) = (signalled.clone(), context.journal.clone());
        let (ended, status) = watch::channel(None);
        tokio::spawn(async move {
            let exit = loop {
                tokio::select! {
                    status = child.wait() => break explain(status.unwrap_or_default(), oom_kills_before),
                    Ok(()) = sizes.changed() => {
                        let Size { rows, cols } = *sizes.borrow_and_update();
                        let _ = window.resize(rows, cols);
                    }
                }
            };
            let _ = tokio::time::timeout(LAST_OUTPUT, &mut reader).await;
            if !asked.load(Ordering::Relaxed) {
                let Exit { code, signal, reason } = exit.clone();
                journal.push(Event::AgentExit { code, signal, reason });
            }
            ended.send_replace(Some(exit));
            ended.closed().await;
            reader.abort();
        });
        Ok(Self { keys, pty, leader, listener, status, signalled })
    }

    /// Programs open the terminal by this. Older versions of gVisor have no `/dev/tty`.
    pub fn path(&self) -> &Path {
        &self.pty.path
    }

    /// Subscribes to the output from now on. The program blocks if the receiver is kept but not read.
    pub fn listen(&self) -> mpsc::Receiver<Vec<u8>> {
        let (sender, receiver) = mpsc::channel(16);
        *self.listener.lock() = Some(sender);
        receiver
    }

    /// Sends keys to the program. The write fails only if the program has exited, which [`Self::exited`] reports.
    pub async fn press(&mut self, keys: &str) {
        let _ = self.keys.write_all(keys.as_bytes()).await;
    }

    pub fn key_port(&self) -> KeyPort {
        KeyPort { pty: self.pty.clone(), status: self.status.clone() }
    }

    pub fn has_exited(&self) -> bool {
        self.status.borrow().is_some()
    }

    pub async fn exited(&self) -> Exit {
        let exit = self.status.clone().wait_for(Option::is_some).await.ok().and_then(|exit| exit.clone());
        exit.unwrap_or_else(|| explain(ExitStatus::default(), u64::MAX))
    }

    /// Sends a terminating signal to the program's own process group.
    pub fn signal(&self, signal: Signal) {
        self.signalled.store(true, Ordering::Relaxed);
        if !self.has_exited() {
            let _ = kill_process_group(self.leader, signal);
        }
    }

    /// Whether the program is waiting for keys: it is either asleep with the terminal in raw mode, or blocked reading
    /// its input.
    pub fn waits_for_keys(&self) -> bool {
        let is_raw = termios::tcgetattr(&self.pty).is_ok_and(|modes| !modes.local_modes.contains(LocalModes::ICANON));
        (is_raw && processes::is_asleep(self.leader)) || processes::reads_input(self.leader)
    }

    /// Kills the job that a shell has put in the foreground, if there is one.
    pub fn kill_job(&self) {
        if let Some(job) = self.pty.foreground_group().and_then(Pid::from_raw).filter(|job| *job != self.leader) {
            let _ = kill_process_group(job, Signal::KILL);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if !self.has_exited() {
            // An agent starts its tools in their own process sessions, so killing its process group would not end them.
            let tools = processes::descendants(self.leader);
            self.signal(Signal::KILL);
            for tool in tools {
                let _ = kill_process(tool, Signal::KILL);
            }
        }
    }
}

async fn read(mut output: pipe::Receiver, screen: Screen, listener: Listener) {
    let mut buffer = vec![0; 16 << 10];
    while let Ok(count @ 1..) = output.read(&mut buffer).await {
        screen.show(&buffer[..count]);
        let listener = listener.lock().clone();
        if let Some(listener) = listener {
            let _ = listener.send(buffer[..count].to_vec()).await;
        }
        // A PTY's reads do not count against tokio's budget, so a flood would starve the other tasks.
        tokio::task::coop::consume_budget().await;
    }
}

fn explain(status: ExitStatus, oom_kills_before: u64) -> Exit {
    let reason = match status.signal() {
        Some(libc::SIGKILL) if oom_kills() > oom_kills_before => "out of memory, killed by signal 9".into(),
        Some(signal) => format!("killed by signal {signal}"),
        None => format!("exit code {}", status.code().unwrap_or_default()),
    };
    Exit { code: status.code(), signal: status.signal(), reason }
}
