//! What the kernel tells of the sandbox's processes.

use std::collections::HashMap;
use std::fs;

use rustix::process::Pid;

pub fn is_asleep(process: Pid) -> bool {
    status_field(process, 0).is_some_and(|state| state == "S")
}

/// Whether it is blocked in a read of its standard input.
pub fn reads_input(process: Pid) -> bool {
    let call = fs::read_to_string(format!("/proc/{}/syscall", process.as_raw_nonzero())).unwrap_or_default();
    call.starts_with(&format!("{} 0x0 ", libc::SYS_read))
}

pub fn descendants(ancestor: Pid) -> Vec<Pid> {
    let pid = |text: &str| Pid::from_raw(text.parse().ok()?);
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    for process in entries.filter_map(|entry| pid(entry.file_name().to_str()?)) {
        if let Some(parent) = status_field(process, 1).and_then(|parent| pid(&parent)) {
            children.entry(parent).or_default().push(process);
        }
    }
    let (mut found, mut next) = (children.remove(&ancestor).unwrap_or_default(), 0);
    while let Some(process) = found.get(next) {
        found.extend(children.remove(process).unwrap_or_default());
        next += 1;
    }
    found
}

/// A field of `stat`, counted from the one after the name, which may hold anything.
fn status_field(process: Pid, index: usize) -> Option<String> {
    let stat = fs::read(format!("/proc/{}/stat", process.as_raw_nonzero())).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(index).map(str::to_owned)
}

/// How many of the sandbox's processes the kernel has killed for memory, by cgroup v2 or v1.
pub fn oom_kills() -> u64 {
    let files = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"];
    let counts = files.iter().find_map(|file| fs::read_to_string(file).ok()).unwrap_or_default();
    counts.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}
