//! The processes of a bubblewrap sandbox: starting them apart from the gateway, and finding them again.
//!
//! `bwrap` stays outside as the runner's parent, and writes the runner's pid and later its exit status to a file. It
//! inherits that file with a lock, so from the moment of the fork the lock tells any gateway whether `bwrap` is alive.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use moorage_protocol::confinement::Breach;
use moorage_protocol::exit::Exit;
use rustix::fs::{CWD, FileType, Mode};
use rustix::io::{Errno, FdFlags};
use rustix::process::{Pid, PidfdFlags};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::unix::pipe;
use tokio::time::{sleep, timeout};

use super::arguments::Command;
use super::cgroup::Cgroup;
use super::unprivileged::DropRoot;
use crate::sandbox::files::SandboxDir;
use crate::sandbox::handle::{Process, Signal};
use crate::sandbox::plan;

pub const STATUS: &str = "status";
/// A named pipe, so that the runner's log takes no disk and each gateway in turn can read it.
const LOG: &str = "log";
const LOG_BYTES: usize = 64 << 10;
/// How long `bwrap` may take to fork the runner.
const FORK_LIMIT: Duration = Duration::from_secs(30);
const KILLED: i32 = 128 + libc::SIGKILL;

pub struct Bwrap {
    /// A pidfd, which no later process can come to own. None if the runner had ended already.
    runner: Option<AsyncFd<OwnedFd>>,
    status: File,
    cgroup: Option<Cgroup>,
    log: tokio::sync::Mutex<Option<pipe::Receiver>>,
    /// `bwrap` itself, if this gateway is its parent.
    child: tokio::sync::Mutex<Option<tokio::process::Child>>,
}

impl Bwrap {
    pub async fn spawn(command: Command, drop_root: Option<DropRoot>, dir: &SandboxDir) -> anyhow::Result<Self> {
        let Command { program, options, descriptors, init } = command;
        rustix::fs::mknodat(CWD, dir.join(LOG), FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
        // Open for reading too, or a write while no gateway is there would fail.
        let log = File::options().read(true).write(true).open(dir.join(LOG))?;
        let status = File::create(dir.join(STATUS))?;
        status.lock()?;

        let mut command = tokio::process::Command::new(&program);
        command.args(options).arg("--json-status-fd").arg(status.as_raw_fd().to_string());
        command.arg("--").args(init).env_clear().current_dir("/");
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let kept = descriptors.iter().map(AsRawFd::as_raw_fd).chain([status.as_raw_fd()]).collect();
        let cgroups = Cgroup::of(dir).map(|cgroup| cgroup.entrances()).transpose()?.unwrap_or_default();
        detach(&mut command, kept, cgroups, drop_root);
        let child = command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
        drop((status, descriptors));

        // `command` still holds the pipe open, so what `bwrap` said is there even if it has failed by now.
        let found = Self::find(dir).await?;
        drop(command);
        Ok(Self { child: Some(child).into(), ..found })
    }

    pub async fn find(dir: &SandboxDir) -> anyhow::Result<Self> {
        let status = File::open(dir.join(STATUS))?;
        let log = pipe::OpenOptions::new().open_receiver(dir.join(LOG)).ok();
        let forked = async {
            while is_locked(&status) && reported(&status, "child-pid").is_none() {
                sleep(Duration::from_millis(1)).await;
            }
        };
        timeout(FORK_LIMIT, forked).await.context("bwrap hangs at its start")?;

        let mut runner = None;
        if let Some(pid) = reported(&status, "child-pid").and_then(Pid::from_raw) {
            match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
                // Checked after the pidfd is open, so the pid cannot have passed to another process in between.
                Ok(pidfd) if is_locked(&status) || sees_link(pid, dir) => runner = Some(watch(pidfd)?),
                Ok(_) | Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => {}
                Err(error) => return Err(error).context("cannot watch the sandbox"),
            }
        }
        Ok(Self { runner, status, cgroup: Cgroup::of(dir), log: log.into(), child: None.into() })
    }

    /// The kernel ends the rest of a pid namespace before it lets the first process end.
    async fn ended(&self) -> Option<i32> {
        if let Some(runner) = &self.runner {
            drop(runner.readable().await);
        }
        let own = match self.child.lock().await.as_mut() {
            Some(child) => child.wait().await.ok().and_then(|status| status.code()),
            None => None,
        };
        // `bwrap` has only its last line left to write.
        while is_locked(&self.status) {
            sleep(Duration::from_millis(2)).await;
        }
        reported(&self.status, "exit-code").or(own)
    }
}

#[async_trait]
impl Process for Bwrap {
    async fn wait(&self) -> Exit {
        let mut pipe = self.log.lock().await.take();
        let mut log = Vec::new();
        let status = tokio::select! {
            status = self.ended() => status,
            never = follow(&mut pipe, &mut log) => match never {},
        };
        if let Some(pipe) = pipe.and_then(|pipe| pipe.into_nonblocking_fd().ok()) {
            let _ = io::Read::read_to_end(&mut File::from(pipe), &mut log);
        }
        // The kernel may have picked the watchdog, or `bwrap` itself.
        if status.is_none_or(|status| status == KILLED)
            && self.cgroup.as_ref().is_some_and(Cgroup::has_killed_for_memory)
        {
            return Exit { code: None, signal: Some(libc::SIGKILL), reason: Breach::Memory.reason().into() };
        }
        let Some(status) = status else {
            return Exit::because("ended without a status: bwrap was killed, or the machine was restarted");
        };
        let mut exit = crate::sandbox::handle::exit_from_status(status, &log);
        if let Some(advice) = advice(&exit.reason) {
            exit.reason = format!("{}\n{advice}", exit.reason);
        }
        exit
    }

    async fn signal(&self, signal: Signal) -> anyhow::Result<()> {
        let signal = match signal {
            Signal::Term => rustix::process::Signal::TERM,
            Signal::Kill => rustix::process::Signal::KILL,
            Signal::Reconnect => rustix::process::Signal::URG,
        };
        match self.runner.as_ref().map(|runner| rustix::process::pidfd_send_signal(runner, signal)) {
            None | Some(Ok(()) | Err(Errno::SRCH)) => Ok(()),
            Some(Err(error)) => Err(error.into()),
        }
    }

    async fn remove(&self) -> anyhow::Result<()> {
        if let Some(cgroup) = &self.cgroup {
            cgroup.remove().await;
        }
        Ok(())
    }
}

/// Keeps the end of the log. The pause bounds what a sandbox that floods it costs the gateway.
async fn follow(pipe: &mut Option<pipe::Receiver>, log: &mut Vec<u8>) -> std::convert::Infallible {
    if let Some(pipe) = pipe {
        while pipe.take(LOG_BYTES as u64).read_buf(log).await.is_ok_and(|count| count > 0) {
            log.drain(..log.len().saturating_sub(LOG_BYTES / 8));
            sleep(Duration::from_millis(20)).await;
        }
    }
    std::future::pending().await
}

/// What to do about the ways in which `bwrap` is known to fail.
fn advice(reason: &str) -> Option<&'static str> {
    let complaint = reason.split_once("bwrap: ")?.1;
    if complaint.starts_with("Unknown option") {
        return Some("This bubblewrap is too old: install 0.8 or later, with its security updates.");
    }
    ["namespace", "uid map", "RTM_NEW", "mount proc"].iter().any(|sign| complaint.contains(sign)).then_some(
        "This machine does not let bubblewrap make user namespaces. Check `sysctl user.max_user_namespaces`; on \
         Ubuntu, load AppArmor's bwrap-userns-restrict profile (package apparmor-profiles); or use Docker or Podman.",
    )
}

/// Gives the child a session of its own, out of reach of Ctrl+C, and no descriptor but the standard three and `kept`.
/// It joins the `cgroups` before it gives up root.
#[allow(unsafe_code)]
fn detach(command: &mut tokio::process::Command, kept: Vec<RawFd>, cgroups: Vec<File>, drop_root: Option<DropRoot>) {
    // SAFETY: between fork and exec this only makes system calls, and the caller keeps `kept` open until then.
    unsafe {
        command.pre_exec(move || {
            rustix::process::setsid()?;
            for cgroup in &cgroups {
                rustix::io::write(cgroup, b"0")?;
            }
            if libc::syscall(libc::SYS_close_range, 3u32, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0 {
                return Err(io::Error::last_os_error());
            }
            for &fd in &kept {
                rustix::io::fcntl_setfd(BorrowedFd::borrow_raw(fd), FdFlags::empty())?;
            }
            drop_root.as_ref().map_or(Ok(()), DropRoot::run)
        });
    }
}

#[allow(unsafe_code)]
fn watch(pidfd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
    Ok(unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?)
}

fn is_locked(status: &File) -> bool {
    matches!(status.try_lock_shared(), Err(TryLockError::WouldBlock))
}

/// A number from the lines of JSON that `bwrap` has written so far.
fn reported(status: &File, key: &str) -> Option<i32> {
    let mut text = [0; 1024];
    let length = status.read_at(&mut text, 0).ok()?;
    let lines = serde_json::Deserializer::from_slice(&text[..length]).into_iter::<serde_json::Value>();
    lines.map_while(Result::ok).find_map(|line| line.get(key)?.as_i64()?.try_into().ok())
}

/// Recognises a runner that has outlived its `bwrap`.
fn sees_link(pid: Pid, dir: &SandboxDir) -> bool {
    let inside = fs::metadata(format!("/proc/{}/root{}", pid.as_raw_nonzero(), plan::LINK));
    match (inside, fs::metadata(dir.link())) {
        (Ok(inside), Ok(outside)) => (inside.dev(), inside.ino()) == (outside.dev(), outside.ino()),
        _ => false,
    }
}
