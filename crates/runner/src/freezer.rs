//! `GET /freeze`: stops the sandbox's processes for as long as the gateway keeps that connection open.
//!
//! Signals need no privilege and no cgroup, so this works the same on every back end. The runner and the watchdog go on
//! running: the link stays up, and a process that has arranged to continue is still held to the sandbox's limits.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::time::Duration;

use axum::Router;
use axum::extract::{Query, Request};
use axum::response::Response;
use axum::routing::get;
use hyper_util::rt::TokioIo;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::wire::Freeze;
use procfs::process::{Process, Stat, all_processes};
use rustix::process::{Pid, Signal, getpid, getppid, kill_process};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::workspace::LinkFailure;

/// Agents and file watchers use a little CPU time and loopback traffic even when they have nothing to do.
const QUIET_SHARE_OF_A_CORE: f64 = 0.05;
const QUIET_BYTES_PER_SECOND: f64 = 1024.0;
const SHORTEST_SAMPLE: Duration = Duration::from_millis(20);
/// How long one generation of processes may take to stop. One that waits for a disk stops when that has answered.
const STOP_PATIENCE: Duration = Duration::from_secs(1);
const MAX_GENERATIONS: usize = 64;

pub fn router() -> Router {
    Router::new().route("/freeze", get(connect))
}

async fn connect(Query(freeze): Query<Freeze>, mut request: Request) -> Result<Response, LinkFailure> {
    if getppid() != Some(Pid::INIT) {
        return Err(LinkFailure(Failure::new(Code::Internal, "A borrowed container cannot be frozen.")));
    }
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        let Ok(gateway) = upgrade.await else { return };
        let (mut from_gateway, to_gateway) = tokio::io::split(TokioIo::new(gateway));
        tokio::select! {
            biased;
            _ = from_gateway.read_u8() => {}
            _ = stay_frozen(freeze, to_gateway) => {}
        }
    });
    Ok(moorage_link::switch_to("freeze"))
}

/// Writes one byte once the processes have stopped. Dropping the future lets them continue.
async fn stay_frozen(freeze: Freeze, mut gateway: impl AsyncWrite + Unpin) -> io::Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    let quiet = Duration::from_millis(freeze.quiet_ms).max(SHORTEST_SAMPLE);
    let _ = timeout(Duration::from_millis(freeze.patience_ms), until_quiet_for(quiet)).await;
    let _stopped = StoppedProcesses::stop_all().await;
    gateway.write_u8(1).await?;
    gateway.flush().await?;
    std::future::pending().await
}

async fn until_quiet_for(time: Duration) {
    let mut before = Activity::measure();
    loop {
        sleep(time).await;
        let after = Activity::measure();
        if after.is_quiet_since(&before, time) {
            return;
        }
        before = after;
    }
}

/// What the sandbox's programs have done so far.
struct Activity {
    /// Each process, with the page faults of the children that it has reaped. These show even the briefest child.
    processes: BTreeMap<i32, u64>,
    cpu_ticks: u64,
    /// All traffic passes the loopback interface, also that to the proxy and to the model.
    network_bytes: u64,
}

impl Activity {
    fn measure() -> Self {
        let own: HashSet<i32> = crate::processes::descendants(Pid::INIT).into_iter().map(Pid::as_raw_pid).collect();
        let stats = Vec::from_iter(other_processes().filter(|stat| own.contains(&stat.pid)));
        Self {
            processes: stats.iter().map(|stat| (stat.pid, stat.cminflt)).collect(),
            cpu_ticks: stats.iter().map(|stat| stat.utime + stat.stime).sum(),
            network_bytes: procfs::net::dev_status().ok().and_then(|all| Some(all.get("lo")?.recv_bytes)).unwrap_or(0),
        }
    }

    fn is_quiet_since(&self, before: &Self, time: Duration) -> bool {
        let cpu_seconds = self.cpu_ticks.saturating_sub(before.cpu_ticks) as f64 / procfs::ticks_per_second() as f64;
        let bytes = self.network_bytes.saturating_sub(before.network_bytes) as f64;
        self.processes == before.processes
            && cpu_seconds <= QUIET_SHARE_OF_A_CORE * time.as_secs_f64()
            && bytes <= QUIET_BYTES_PER_SECOND * time.as_secs_f64()
    }
}

/// Parents stop before their children and continue after them. A shell would otherwise see its job stop, and take the
/// terminal from it.
struct StoppedProcesses(Vec<Pid>);

impl StoppedProcesses {
    /// Leaves out what an engine has started from outside, such as the relay of the link, which has no parent here.
    async fn stop_all() -> Self {
        let mut stopped = Self(Vec::new());
        let mut seen = HashSet::from([Pid::INIT.as_raw_pid(), getpid().as_raw_pid()]);
        for _ in 0..MAX_GENERATIONS {
            let is_next = |stat: &Stat| seen.contains(&stat.ppid) && !seen.contains(&stat.pid);
            let generation = Vec::from_iter(other_processes().filter(is_next));
            if generation.is_empty() {
                break;
            }
            seen.extend(generation.iter().map(|stat| stat.pid));
            // A job that its user has suspended must stay so afterwards.
            let running = generation.iter().filter(|stat| !is_stopped(stat)).filter_map(|stat| Pid::from_raw(stat.pid));
            let signalled = Vec::from_iter(running.filter(|&pid| kill_process(pid, Signal::STOP).is_ok()));
            stopped.0.extend(&signalled);
            let deadline = Instant::now() + STOP_PATIENCE;
            while signalled.iter().any(|&pid| is_running(pid)) && Instant::now() < deadline {
                sleep(Duration::from_millis(1)).await;
            }
        }
        stopped
    }
}

impl Drop for StoppedProcesses {
    fn drop(&mut self) {
        for &pid in self.0.iter().rev() {
            let _ = kill_process(pid, Signal::CONT);
        }
    }
}

fn other_processes() -> impl Iterator<Item = Stat> {
    let stats = all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok());
    stats.filter(|stat| stat.pid != getpid().as_raw_pid())
}

fn is_stopped(stat: &Stat) -> bool {
    matches!(stat.state, 'T' | 't')
}

fn is_running(pid: Pid) -> bool {
    let stat = Process::new(pid.as_raw_pid()).and_then(|process| process.stat());
    stat.is_ok_and(|stat| !is_stopped(&stat) && stat.state != 'Z')
}
