//! Limits on memory, processors and processes.

use serde_json::json;

use super::engines::Engine;
use super::{session, sh};
use crate::support::{Gateway, Setup};

const SMALL: &str = "[profiles.small]\nagent = 'shell'\nmemory = '64MiB'\ncpus = 0.5\npids = 40\n";

on!(limits_are_enforced: podman, docker);
async fn limits_are_enforced(engine: Engine) {
    let gateway = Gateway::with(&(engine.toml() + SMALL)).await;
    let id = session(&gateway, "small").await;
    let quota = "cd /sys/fs/cgroup; cat cpu.max 2>/dev/null || echo $(cat cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us)";
    assert_eq!(sh(&gateway, &id, quota).await, "50000 100000");
    assert_eq!(gateway.exec(&id, "head -c 200M /dev/zero | tail -n 1 > /dev/null").await["exit_code"], 137);
    let forks = gateway.exec(&id, "for n in $(seq 60); do sleep 99 & done").await;
    assert!(forks["stderr"].as_str().unwrap().contains("fork"), "{forks}");
}

on!(a_sandbox_that_runs_out_of_memory_says_so: podman, docker);
async fn a_sandbox_that_runs_out_of_memory_says_so(engine: Engine) {
    let gateway = Gateway::with(&(engine.toml() + SMALL)).await;
    let id = session(&gateway, "small").await;
    // The kernel would rather kill the greedy process than the runner.
    let line = "echo 1000 > /proc/1/oom_score_adj; head -c 200M /dev/zero > /tmp/full; sleep 60";
    gateway.post(&format!("/sessions/{id}/exec"), json!({"command": ["sh", "-c", line]})).await;
    let stopped = gateway.wait_for_state(&id, "stopped").await;
    assert!(stopped["exit"]["reason"].as_str().unwrap().ends_with("out of memory"), "{stopped}");
}

#[tokio::test]
async fn bubblewrap_refuses_at_the_start_what_it_cannot_honour() {
    for (key, value) in [("memory", "'1GiB'"), ("cpus", "1"), ("pids", "100"), ("image", "'base'")] {
        let config = format!("[images.base]\nname = 'base'\n[profiles.small]\n{key} = {value}\n");
        let log = Setup::new().config(&config).try_start().await.err().expect("the gateway started");
        assert!(log.contains("small") && log.contains(&format!("cannot honour `{key}`")), "{log}");
    }
}
