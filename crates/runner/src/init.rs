//! The duties of a sandbox's first process: confining the others, reaping orphans, and ending everything.

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use moorage_protocol::confinement::Confinement;
use rustix::process::{
    DumpableBehavior, Pid, Signal, kill_process_group, set_dumpable_behavior, test_kill_process_group,
};

use crate::seccomp;
use crate::watchdog::Watchdog;

/// How long processes get to act on TERM. The kernel kills the rest when the first process exits.
const GRACE: Duration = Duration::from_secs(2);

/// Confines the sandbox, and forks as [`split`] does.
pub fn start(confinement: &Confinement) -> anyhow::Result<Option<ExitCode>> {
    ensure!(rustix::process::getpid().is_init(), "the runner must be the first process of a sandbox");
    seccomp::install(confinement).context("cannot filter the sandbox's system calls")?;
    let watchdog = Watchdog::new(confinement).context("cannot set the sandbox's limits")?;
    // This keeps the other processes, which have the same user, from tracing this one.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let Some(runner) = fork()? else {
        set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        // When memory runs out, the kernel then picks one of these processes before the watchdog or the gateway. This
        // fails if the score is higher already, as on Kubernetes.
        let _ = std::fs::write("/proc/self/oom_score_adj", "900");
        watchdog.connect()?;
        return Ok(None);
    };
    let watching = watchdog.start().context("cannot start the watchdog")?;
    let code = runner.wait();
    Ok(Some(watching.breach().filter(|_| code != 0).map_or(code, |breach| breach as u8).into()))
}

/// Forks. The child gets `None` at once; the parent reaps until the child has ended, and gets its exit code.
///
/// One process cannot do both jobs: waiting for any child would take the statuses that tokio waits for.
pub fn split() -> io::Result<Option<ExitCode>> {
    Ok(fork()?.map(|runner| runner.wait().into()))
}

/// The child, as its parent has it.
struct Runner {
    pid: libc::pid_t,
    /// The parent has blocked these, to wait for them.
    signals: libc::sigset_t,
}

/// The child gets `None`.
#[allow(unsafe_code)]
fn fork() -> io::Result<Option<Runner>> {
    // SAFETY: the process has one thread, so the child may do anything; every pointer is to a live local.
    unsafe {
        let (mut signals, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigemptyset(&mut signals);
        for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGURG, libc::SIGCHLD] {
            libc::sigaddset(&mut signals, signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, &signals, &mut before);
        match libc::fork() {
            ..0 => Err(io::Error::last_os_error()),
            0 => {
                libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
                Ok(None)
            }
            pid => Ok(Some(Runner { pid, signals })),
        }
    }
}

impl Runner {
    /// Reaps orphans and passes on TERM and URG until the runner has ended, and gives its status as a shell would.
    #[allow(unsafe_code)]
    fn wait(self) -> u8 {
        // SAFETY: every pointer is to a live local.
        unsafe {
            loop {
                let (mut signal, mut status) = (0, 0);
                libc::sigwait(&self.signals, &mut signal);
                if signal != libc::SIGCHLD {
                    libc::kill(self.pid, if signal == libc::SIGURG { signal } else { libc::SIGTERM });
                }
                while let ended @ 1.. = libc::waitpid(-1, &mut status, libc::WNOHANG) {
                    if ended == self.pid {
                        let killed = libc::WIFSIGNALED(status);
                        return if killed { 128 + libc::WTERMSIG(status) } else { libc::WEXITSTATUS(status) } as u8;
                    }
                }
            }
        }
    }
}

/// Sends TERM to every other process of the sandbox, and waits until they are gone.
pub async fn end_other_processes() {
    // Group 1 stands for all processes but the caller and the first one.
    let _ = kill_process_group(Pid::INIT, Signal::TERM);
    let gone = async {
        // They are not our children, so nothing tells us of their end.
        while test_kill_process_group(Pid::INIT).is_ok() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    let _ = tokio::time::timeout(GRACE, gone).await;
}

/// Ends the agent's processes, also those that ignore TERM. The link stays up, since on Kubernetes its relay is no
/// descendant of the first process. In a container that someone else has started, it does nothing.
pub async fn end_processes_of_session() {
    if rustix::process::getppid() != Some(Pid::INIT) {
        return;
    }
    let others = || {
        let all = crate::processes::descendants(Pid::INIT).into_iter();
        all.filter(|&pid| pid != rustix::process::getpid() && !crate::processes::has_ended(pid)).collect::<Vec<_>>()
    };
    for signal in [Signal::TERM, Signal::KILL] {
        for pid in others() {
            let _ = rustix::process::kill_process(pid, signal);
            let _ = rustix::process::kill_process(pid, Signal::CONT);
        }
        let gone = async {
            while !others().is_empty() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let _ = tokio::time::timeout(GRACE, gone).await;
    }
}
