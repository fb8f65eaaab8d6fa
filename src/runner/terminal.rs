//! A program in a PTY, and what it has shown.

use std::collections::VecDeque;
use std::num::NonZeroU16;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pty_process::{Command, OwnedReadPty, OwnedWritePty, Size};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use rustix::termios::{self, LocalModes, OptionalActions};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, watch};

use super::agents::Berth;
use super::lock;
use super::processes::{self, oom_kills};
use crate::failure::{Code, Failure};
use crate::sandbox::Exit;
use crate::turn::Event;

const ROWS: NonZeroU16 = NonZeroU16::new(50).unwrap();
const COLUMNS: NonZeroU16 = NonZeroU16::new(160).unwrap();
const KEPT_BYTES: usize = 256 << 10;
const MAX_SCROLLBACK: usize = 2000;
/// How long a dead program's last output is waited for, if something else holds its terminal open.
const LAST_OUTPUT: Duration = Duration::from_millis(50);
const LINES_IN_A_FAILURE: usize = 20;

/// The last output of the session's terminals. It is drawn only when somebody asks.
#[derive(Clone, Default)]
pub struct Screen {
    output: Arc<Mutex<VecDeque<u8>>>,
}

impl Screen {
    /// The last `count` lines, free of escape codes.
    pub fn tail(&self, count: usize) -> Vec<String> {
        let mut parser = vt100::Parser::new(ROWS, COLUMNS, count.min(MAX_SCROLLBACK));
        parser.process(lock(&self.output).make_contiguous());
        let screen = parser.screen_mut();
        let mut lines = Vec::new();
        screen.set_scrollback(usize::MAX);
        for back in (1..=screen.scrollback()).rev() {
            screen.set_scrollback(back);
            lines.extend(screen.rows(0, COLUMNS.get()).next());
        }
        screen.set_scrollback(0);
        lines.extend(screen.rows(0, COLUMNS.get()));
        let end = lines.iter().rposition(|line| !line.trim().is_empty()).map_or(0, |last| last + 1);
        lines[end.saturating_sub(count)..end].iter().map(|line| line.trim_end().to_owned()).collect()
    }

    /// A failure of the agent, with what it showed last.
    pub fn failure(&self, what: &str) -> Failure {
        let mut lines = self.tail(ROWS.get().into());
        lines.retain(|line| !line.is_empty());
        let last = lines[lines.len().saturating_sub(LINES_IN_A_FAILURE)..].join("\n");
        let shown = if last.is_empty() { "It showed nothing.".into() } else { format!("Its last output:\n{last}") };
        Failure::new(Code::AgentFailed, format!("{what} The next turn starts it again. {shown}"))
    }

    pub fn clear(&self) {
        lock(&self.output).clear();
    }

    pub fn show(&self, bytes: &[u8]) {
        let mut output = lock(&self.output);
        let bytes = &bytes[bytes.len().saturating_sub(KEPT_BYTES)..];
        let excess = (output.len() + bytes.len()).saturating_sub(KEPT_BYTES);
        output.drain(..excess);
        output.extend(bytes);
    }
}

type Listener = Arc<Mutex<Option<mpsc::Sender<Vec<u8>>>>>;

/// Dropping it kills the program and what that has started.
pub struct Terminal {
    keys: OwnedWritePty,
    master: OwnedFd,
    leader: Pid,
    listener: Listener,
    status: watch::Receiver<Option<Exit>>,
    signalled: Arc<AtomicBool>,
}

impl Terminal {
    /// Starts `command` as the leader of a new terminal that does not echo. If it ends unasked, the journal says so.
    pub fn spawn(command: Command, berth: &Berth) -> anyhow::Result<Self> {
        let (pty, pts) = pty_process::open()?;
        pty.resize(Size::new(ROWS.get(), COLUMNS.get()))?;
        let mut modes = termios::tcgetattr(&pts)?;
        modes.local_modes -= LocalModes::ECHO;
        termios::tcsetattr(&pts, OptionalActions::Now, &modes)?;
        let master = pty.as_fd().try_clone_to_owned()?;
        let oom_kills_before = oom_kills();
        let mut child = command.spawn(pts)?;
        let leader = child.id().and_then(|id| Pid::from_raw(id as i32));
        let leader = leader.ok_or_else(|| anyhow::anyhow!("the process has no id"))?;
        let (output, keys) = pty.into_split();
        let listener = Listener::default();
        let mut reader = tokio::spawn(read(output, berth.screen.clone(), listener.clone()));
        let signalled = Arc::new(AtomicBool::new(false));
        let (asked, journal) = (signalled.clone(), berth.journal.clone());
        let (ended, status) = watch::channel(None);
        tokio::spawn(async move {
            let exit = explain(child.wait().await.unwrap_or_default(), oom_kills_before);
            let _ = tokio::time::timeout(LAST_OUTPUT, &mut reader).await;
            if !asked.load(Ordering::Relaxed) {
                let Exit { code, signal, reason } = exit.clone();
                journal.push(Event::AgentExit { code, signal, reason });
            }
            ended.send_replace(Some(exit));
            ended.closed().await;
            reader.abort();
        });
        Ok(Self { keys, master, leader, listener, status, signalled })
    }

    /// The output from now on. The program is held back while the receiver exists and is not read.
    pub fn listen(&self) -> mpsc::Receiver<Vec<u8>> {
        let (sender, receiver) = mpsc::channel(16);
        *lock(&self.listener) = Some(sender);
        receiver
    }

    /// A program that takes no more keys has ended, which [`Self::exited`] reports.
    pub async fn press(&mut self, keys: &str) {
        let _ = self.keys.write_all(keys.as_bytes()).await;
    }

    pub fn has_exited(&self) -> bool {
        self.status.borrow().is_some()
    }

    pub async fn exited(&self) -> Exit {
        let exit = self.status.clone().wait_for(Option::is_some).await.ok().and_then(|exit| exit.clone());
        exit.unwrap_or_else(|| explain(ExitStatus::default(), u64::MAX))
    }

    /// Sends the program's own process group a signal that is to end it.
    pub fn signal(&self, signal: Signal) {
        self.signalled.store(true, Ordering::Relaxed);
        if !self.has_exited() {
            let _ = kill_process_group(self.leader, signal);
        }
    }

    /// Whether the program is asleep, and has set the terminal up for keys or is reading from it.
    pub fn waits_for_keys(&self) -> bool {
        let is_raw =
            termios::tcgetattr(&self.master).is_ok_and(|modes| !modes.local_modes.contains(LocalModes::ICANON));
        (is_raw && processes::is_asleep(self.leader)) || processes::reads_input(self.leader)
    }

    /// Kills the job that a shell has put in the foreground, if there is one.
    pub fn kill_job(&self) {
        if let Some(job) = termios::tcgetpgrp(&self.master).ok().filter(|job| *job != self.leader) {
            let _ = kill_process_group(job, Signal::KILL);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if !self.has_exited() {
            // An agent starts its tools in sessions of their own, where they would outlive it.
            let tools = processes::descendants(self.leader);
            self.signal(Signal::KILL);
            for tool in tools {
                let _ = kill_process(tool, Signal::KILL);
            }
        }
    }
}

async fn read(mut output: OwnedReadPty, screen: Screen, listener: Listener) {
    let mut buffer = vec![0; 16 << 10];
    while let Ok(count @ 1..) = output.read(&mut buffer).await {
        screen.show(&buffer[..count]);
        let listener = lock(&listener).clone();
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
