//! Reads the state of the sandbox's processes from the kernel.

use std::collections::HashMap;
use std::fs;

use procfs::process::{Process, all_processes};
use rustix::process::Pid;

pub fn is_asleep(process: Pid) -> bool {
    Process::new(process.as_raw_pid()).and_then(|process| process.stat()).is_ok_and(|stat| stat.state == 'S')
}

/// Whether it is gone, or only waits to be reaped.
pub fn has_ended(process: Pid) -> bool {
    !Process::new(process.as_raw_pid()).and_then(|process| process.stat()).is_ok_and(|stat| stat.state != 'Z')
}

/// Whether the process is blocked reading its standard input.
pub fn reads_input(process: Pid) -> bool {
    let call = fs::read_to_string(format!("/proc/{}/syscall", process.as_raw_nonzero())).unwrap_or_default();
    call.starts_with(&format!("{} 0x0 ", libc::SYS_read))
}

pub fn descendants(ancestor: Pid) -> Vec<Pid> {
    let mut children = HashMap::<i32, Vec<i32>>::new();
    for stat in all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok()) {
        children.entry(stat.ppid).or_default().push(stat.pid);
    }
    let mut found = children.remove(&ancestor.as_raw_pid()).unwrap_or_default();
    let mut next = 0;
    while let Some(process) = found.get(next) {
        found.extend(children.remove(process).unwrap_or_default());
        next += 1;
    }
    found.into_iter().filter_map(Pid::from_raw).collect()
}

/// Counts the sandbox's processes that the kernel has killed for lack of memory. It reads cgroup v2 or v1.
pub fn oom_kills() -> u64 {
    let files = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"];
    let counts = files.iter().find_map(|file| fs::read_to_string(file).ok()).unwrap_or_default();
    counts.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}
