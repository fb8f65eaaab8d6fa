//! Pseudo-terminals that tokio can read and write.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use moorage_protocol::exit::Exit;
use portable_pty::{MasterPty, PtySize};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::sync::watch;

/// The master side of a terminal, which reads a program's output and sends it keys.
pub struct Pty {
    master: parking_lot::Mutex<Box<dyn MasterPty + Send>>,
    descriptor: OwnedFd,
    /// That of the slave side.
    pub path: PathBuf,
}

/// The slave side of a terminal, which the program uses.
pub struct Tty(File);

/// A way to send keys to a program that someone else owns.
#[derive(Clone)]
pub(crate) struct KeyPort {
    pub pty: Arc<Pty>,
    pub status: watch::Receiver<Option<Exit>>,
}

#[allow(unsafe_code)]
pub fn open(rows: u16, cols: u16) -> anyhow::Result<(Pty, Tty)> {
    let pair = portable_pty::native_pty_system().openpty(PtySize { rows, cols, ..PtySize::default() })?;
    let (descriptor, path) = pair.master.as_raw_fd().zip(pair.master.tty_name()).context("the terminal has no name")?;
    // SAFETY: `pair` keeps the descriptor open.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?;
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    let tty = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(&path)?;
    Ok((Pty { master: pair.master.into(), descriptor, path }, Tty(tty)))
}

impl Pty {
    pub fn reader(&self) -> io::Result<pipe::Receiver> {
        pipe::Receiver::from_owned_fd_unchecked(self.descriptor.try_clone()?)
    }

    pub fn writer(&self) -> io::Result<pipe::Sender> {
        pipe::Sender::from_owned_fd_unchecked(self.descriptor.try_clone()?)
    }

    pub fn resize(&self, rows: u16, cols: u16) -> anyhow::Result<()> {
        self.master.lock().resize(PtySize { rows, cols, ..PtySize::default() })
    }

    /// Returns the terminal's foreground process group.
    pub fn foreground_group(&self) -> Option<i32> {
        self.master.lock().process_group_leader()
    }
}

impl Tty {
    /// A command whose standard streams are this terminal. The caller may replace its input and output.
    pub fn attach(&self, mut command: Command) -> io::Result<Command> {
        command.stdin(self.0.try_clone()?).stdout(self.0.try_clone()?).stderr(self.0.try_clone()?);
        Ok(command)
    }

    /// Starts `command` as the leader of a new session, with this as its controlling terminal.
    ///
    /// `portable-pty` can start programs too, but it cannot connect them to pipes, and it loses the cause when `exec`
    /// fails.
    #[allow(unsafe_code)]
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let tty = self.0.try_clone()?;
        let lead = move || {
            // SAFETY: it has no arguments. rustix takes its result for a process id, and gVisor may return 0.
            if unsafe { libc::setsid() } < 0 {
                return Err(io::Error::last_os_error());
            }
            Ok(rustix::process::ioctl_tiocsctty(&tty)?)
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(lead) }.spawn()
    }
}

impl KeyPort {
    pub fn has_exited(&self) -> bool {
        self.status.borrow().is_some()
    }

    /// Waits for the program's end.
    pub async fn exits_cleanly(&self) -> bool {
        let mut status = self.status.clone();
        status.wait_for(Option::is_some).await.is_ok_and(|exit| exit.as_ref().is_some_and(|exit| exit.code == Some(0)))
    }

    /// Keys that the program has not read when it ends are dropped.
    pub async fn write(&self, keys: &[u8]) {
        let Ok(mut writer) = self.pty.writer() else { return };
        tokio::select! {
            _ = writer.write_all(keys) => {}
            _ = self.exits_cleanly() => {}
        }
    }
}

impl AsFd for Pty {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl AsFd for Tty {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
