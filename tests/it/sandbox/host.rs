//! What the host sees of sandboxes.

use std::fs;
use std::path::{Path, PathBuf};

fn processes() -> impl Iterator<Item = (i32, PathBuf)> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
}

/// The processes in a session's sandbox, known by the mount of its socket, oldest pid first.
pub fn processes_of(session: &str) -> Vec<i32> {
    let mount = format!("/sandboxes/{session}/link");
    let inside = |path: &Path| fs::read_to_string(path.join("mountinfo")).is_ok_and(|mounts| mounts.contains(&mount));
    processes().filter(|(_, path)| inside(path)).map(|(pid, _)| pid).collect()
}

/// The host's pid of the sandbox's first process.
pub fn first_process_of(session: &str) -> i32 {
    let is_first = |pid: &i32| field(*pid, "NSpid").is_some_and(|pids| pids.ends_with("\t1"));
    processes_of(session).into_iter().find(is_first).expect("the session has no sandbox")
}

/// A process's children, zombies included.
pub fn children_of(parent: u32) -> Vec<i32> {
    processes().map(|(pid, _)| pid).filter(|pid| field(*pid, "PPid") == Some(parent.to_string())).collect()
}

pub fn field(pid: i32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

/// A process's descriptors that are pidfds or lead to something of the session's.
pub fn descriptors_for(pid: u32, session: &str) -> Vec<String> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().flat_map(|fd| fs::read_link(fd.path()));
    let links = links.map(|link| link.display().to_string());
    links.filter(|link| link.contains(session) || link.contains("pidfd")).collect()
}

pub fn kill(pid: i32) {
    let pid = rustix::process::Pid::from_raw(pid).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
}

pub fn names_in(dir: &Path) -> Vec<String> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}
