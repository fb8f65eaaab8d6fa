//! The runner's side of the link over standard input and output. [`moorage_link::stdio`] has the format.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use moorage_link::stdio::{GREETING, HEARTBEAT, read_frames};
use moorage_protocol::place;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal};

/// `moorage runner relay`: listens on the gateway's socket path in the sandbox, accepts one connection from the runner,
/// and relays it over standard input and output. A replica that has taken the sandbox over gives its lease's `fence`.
pub fn main(fence: u64) -> anyhow::Result<ExitCode> {
    let checked = check_fence(Path::new(&format!("{}.fence", place::SOCKET)), fence)?;
    let _only_one = replace_old_relay()?;
    drop(checked);
    let _ = fs::remove_file(place::SOCKET);
    let listener = UnixListener::bind(place::SOCKET)?;
    wait_readable(&listener)?;
    let (runner, _) = listener.accept()?;
    drop(listener);
    let (input, output) = take_standard_streams()?;
    let (ended, end) = std::sync::mpsc::sync_channel(2);
    relay_bytes(input, output, runner, move || {
        let _ = ended.send(());
    })?;
    end.recv()?;
    Ok(ExitCode::SUCCESS)
}

/// Refuses a replica from which another has taken the sandbox over. No other relay passes while the file is open.
fn check_fence(path: &Path, fence: u64) -> anyhow::Result<File> {
    let file = File::options().create(true).append(true).open(path)?;
    file.lock()?;
    let highest = fs::read_to_string(path)?.parse().unwrap_or(0);
    anyhow::ensure!(fence >= highest, "another replica has taken this sandbox over");
    fs::write(path, fence.to_string())?;
    Ok(file)
}

/// Kills any relay that an earlier gateway started, because it may still hold the runner's link. Returns the locked
/// file that identifies this process as the current relay.
fn replace_old_relay() -> io::Result<File> {
    let path = format!("{}.relay", place::SOCKET);
    let mut file = File::options().create(true).append(true).open(&path)?;
    while file.try_lock().is_err() {
        if let Some(pid) = fs::read_to_string(&path)?.parse().ok().filter(|&pid| pid > 1).and_then(Pid::from_raw) {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    file.set_len(0)?;
    file.write_all(std::process::id().to_string().as_bytes())?;
    Ok(file)
}

/// Takes over standard input and output, and replaces them with `/dev/null` so that nothing else can use them.
pub(super) fn take_standard_streams() -> io::Result<(File, File)> {
    let taken = (io::stdin().as_fd().try_clone_to_owned()?.into(), io::stdout().as_fd().try_clone_to_owned()?.into());
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(taken)
}

/// Copies bytes in both directions on two threads. Each thread calls `ended` when its direction ends.
pub(super) fn relay_bytes(
    input: File,
    mut output: File,
    runner: UnixStream,
    ended: impl Fn() + Clone + Send + 'static,
) -> io::Result<()> {
    output.write_all(GREETING)?;
    let (from_runner, also_ended) = (runner.try_clone()?, ended.clone());
    std::thread::spawn(move || {
        let _ = copy(from_runner, output);
        also_ended();
    });
    std::thread::spawn(move || {
        let _ = read_frames(TimeoutReader(input), &runner);
        let _ = runner.shutdown(Shutdown::Both);
        ended();
    });
    Ok(())
}

/// This replaces `io::copy`, which uses `splice`. That would keep the pipe locked against its reader while it waits for
/// the socket.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut chunk = vec![0; 32 << 10];
    loop {
        match from.read(&mut chunk) {
            Ok(0) => return Ok(()),
            Ok(count) => to.write_all(&chunk[..count])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// A reader that fails when no input has arrived for three heartbeats.
struct TimeoutReader(File);

impl Read for TimeoutReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        wait_readable(&self.0)?;
        self.0.read(buffer)
    }
}

fn wait_readable(source: &impl AsFd) -> io::Result<()> {
    let limit = Timespec { tv_sec: 3 * HEARTBEAT.as_secs().cast_signed(), tv_nsec: 0 };
    match poll(&mut [PollFd::new(source, PollFlags::IN)], Some(&limit))? {
        0 => Err(io::ErrorKind::TimedOut.into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relay_with_a_lower_fence_than_an_earlier_one_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let passes = |fence| check_fence(&directory.path().join("fence"), fence).is_ok();
        assert_eq!([0, 0, 17, 0, 9, 17, 100, 17].map(passes), [true, true, true, false, false, true, true, false]);
    }
}
