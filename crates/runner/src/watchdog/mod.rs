//! Ending a sandbox that passes a limit.
//!
//! The watchdog runs in the sandbox's first process. There it works the same on every back end and while no gateway
//! runs, and no other process of the sandbox can signal or trace it.

mod disk;
mod processes;

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use disk::DiskCheck;
use moorage_protocol::confinement::{Breach, Confinement};
use processes::ProcessCheck;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Mutex;

/// The longest time between two checks.
const INTERVAL: Duration = Duration::from_millis(200);
/// How long the runner waits for a check that it has asked for.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);

/// In the runner, its socket to the watchdog.
static SOCKET: OnceLock<UnixStream> = OnceLock::new();

/// It is made before the first process forks.
pub struct Watchdog {
    processes: Arc<ProcessCheck>,
    disk: DiskCheck,
    own_end: UnixStream,
    runner_end: UnixStream,
}

/// The watchdog once its threads run.
pub struct Watching(Arc<ProcessCheck>);

impl Watchdog {
    pub fn new(confinement: &Confinement) -> io::Result<Self> {
        let (own_end, runner_end) = UnixStream::pair()?;
        Ok(Self {
            processes: Arc::new(ProcessCheck::new(confinement)?),
            disk: DiskCheck::new(confinement),
            own_end,
            runner_end,
        })
    }

    /// In the first process. Measuring the disk can take seconds, so it has a thread of its own.
    pub fn start(self) -> io::Result<Watching> {
        let Self { processes, disk, own_end, .. } = self;
        let (at_intervals, on_request) = (processes.clone(), processes.clone());
        std::thread::Builder::new().spawn(move || watch_processes(&at_intervals))?;
        std::thread::Builder::new().spawn(move || watch_disk(disk, &on_request, own_end))?;
        Ok(Watching(processes))
    }

    /// In the runner.
    pub fn connect(self) -> io::Result<()> {
        self.runner_end.set_nonblocking(true)?;
        SOCKET.get_or_init(|| self.runner_end);
        Ok(())
    }
}

impl Watching {
    /// Why the runner has ended, if a limit was the cause.
    pub fn breach(&self) -> Option<Breach> {
        self.0.check().err()
    }
}

fn watch_processes(processes: &ProcessCheck) {
    loop {
        or_exit(processes.check());
        std::thread::sleep(INTERVAL);
    }
}

/// Checks the disk after each pause that it gives, and all the limits whenever the runner asks.
fn watch_disk(mut disk: DiskCheck, processes: &ProcessCheck, mut runner: UnixStream) {
    let mut request = None;
    loop {
        let pause = or_exit(disk.check());
        if let Some(number) = request.take() {
            or_exit(processes.check());
            let _ = runner.write_all(&[number]);
        }
        let mut number = [0];
        match runner.set_read_timeout(Some(pause)).and_then(|()| runner.read(&mut number)) {
            Ok(1) => request = Some(number[0]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => std::thread::sleep(pause),
        }
    }
}

fn or_exit<T>(checked: Result<T, Breach>) -> T {
    checked.unwrap_or_else(|breach| std::process::exit(breach as i32))
}

/// Has the limits checked now. The runner calls this before it reports a result, so that work which passed a limit ends
/// with that cause, and does not seem to have finished just before the next check.
pub async fn check_now() {
    static REQUESTS: Mutex<Requests> = Mutex::const_new(Requests { socket: None, last: 0 });
    let Some(socket) = SOCKET.get() else { return };
    let checked = async {
        if REQUESTS.lock().await.send(socket).await.is_err() {
            // The first process is exiting, and the kernel is about to kill this one.
            std::future::pending::<()>().await;
        }
    };
    let _ = tokio::time::timeout(ANSWER_LIMIT, checked).await;
}

/// The runner's requests for a check, which are numbered.
struct Requests {
    /// It is registered with the runtime at the first request.
    socket: Option<tokio::net::UnixStream>,
    last: u8,
}

impl Requests {
    /// Sends one, and waits for its answer.
    async fn send(&mut self, socket: &UnixStream) -> io::Result<()> {
        let socket = match &mut self.socket {
            Some(registered) => registered,
            none => none.insert(tokio::net::UnixStream::from_std(socket.try_clone()?)?),
        };
        self.last = self.last.wrapping_add(1);
        socket.write_u8(self.last).await?;
        // The answer to an earlier request that took too long may come first.
        while socket.read_u8().await? != self.last {}
        Ok(())
    }
}
