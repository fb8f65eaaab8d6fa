//! The processes in a gateway's sandboxes, as the host sees them.

use std::fs;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

/// The processes whose home is that of a session of this data directory; `session` may be empty.
pub fn inside(data_dir: &Path, session: &str) -> Vec<i32> {
    // The mount's source is shown from the root of its file system, so only the path's end is sure to be there.
    let own = data_dir.iter().rev().take(2).collect::<Vec<_>>();
    let source = format!("{}/{}/sessions/{session}", own[1].display(), own[0].display());
    let has_home = |pid: &i32| {
        let mounts = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
        mounts.lines().any(|mount| mount.contains(&source) && mount.contains(" /home/agent "))
    };
    fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(has_home)
        .collect()
}

pub fn kill_sandbox(data_dir: &Path, session: &str) -> usize {
    kill(inside(data_dir, session))
}

pub fn kill_agent(data_dir: &Path, session: &str) -> usize {
    kill(agents(data_dir, session))
}

pub fn agents(data_dir: &Path, session: &str) -> Vec<i32> {
    let is_agent =
        |pid: &i32| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.starts_with(b"/opt/moorage/agent"));
    inside(data_dir, session).into_iter().filter(is_agent).collect()
}

fn kill(pids: Vec<i32>) -> usize {
    pids.into_iter().filter(|&pid| kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).is_ok()).count()
}

/// What a process has open, but for its database and its TCP connections, which are kept on purpose.
pub fn descriptors(pid: u32) -> Vec<String> {
    let tcp = fs::read_to_string(format!("/proc/{pid}/net/tcp")).unwrap();
    let tcp: Vec<_> =
        tcp.lines().filter_map(|line| Some(format!("socket:[{}]", line.split_whitespace().nth(9)?))).collect();
    let targets =
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    targets
        .map(|target| target.display().to_string())
        .filter(|it| !it.contains("moorage.db") && !tcp.contains(it))
        .collect()
}
