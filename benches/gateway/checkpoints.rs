//! Checkpoints and forks of a workspace with 50,000 files and 500 MB, against `git status` and `cp -a`.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::figures::{Times, memory, reset_peak, rest, target};

/// Fills the current directory with 500 directories of 100 files each, and commits them.
const MAKE_REPOSITORY: &str = r#"git init -qb main; seq 500 | xargs mkdir; seq 1000000 1001248 > /tmp/lines; python3 -c '
lines = open("/tmp/lines").read()
for n in range(50000): open(f"{n // 100 + 1}/f{n % 100}", "w").write(f"{n}\n{lines}")'
    git -c core.compression=1 -c core.bigFileThreshold=1 add .; git -c gc.auto=0 commit -qm files"#;

fn sh(directory: &Path, line: &str) -> String {
    let output = Command::new("sh").args(["-c", line]).current_dir(directory).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub async fn large_workspace() {
    let gateway = crate::gateway("").await;
    let say = async |line: &str| gateway.conversation("shell").ask(line).session("s").await.ok();
    let mut turns = 0;
    // This is answered once the last turn's checkpoint is on disk.
    let mut checkpoint = async || {
        turns += 1;
        gateway.get(&format!("/sessions/s/files/1/f0?turn={turns}")).await.ok();
    };
    let stored = || sh(gateway.data_dir(), "du -sb checkpoints | cut -f1").trim().parse::<f64>().unwrap();
    let workspace = gateway.data_dir().join("sessions").join(say(MAKE_REPOSITORY).await.session()).join("workspace");
    let [mut first, mut status, mut reply, mut later, mut copy, mut fork]: [Times; 6] = Default::default();
    first.take(checkpoint()).await;
    first.show("the first checkpoint");
    sh(&workspace, "sync");
    rest(2000).await;
    say("git status").await;
    checkpoint().await;

    let before = stored();
    for round in 1..=20 {
        rest(100).await;
        reply.take(say(&format!("echo more >> {round}/f0"))).await;
        later.take(checkpoint()).await;
        rest(100).await;
        status
            .take(async {
                sh(&workspace, "git -c safe.directory='*' -c core.checkStat=minimal --no-optional-locks status")
            })
            .await;
    }
    reply.show("a reply there");
    status.show("`git status`");
    later.compare("a checkpoint after one changed file", &status);
    target("share", later.ratio(&status), 1.5);
    println!("stored for each changed file of 10 kB: {:.1} kB", (stored() - before) / 20e3);

    for _ in 0..3 {
        sh(&workspace, "sync");
        copy.take(async { sh(&workspace, &format!("cp -a . {:?}", gateway.dir().join("copy"))) }).await;
        sh(gateway.dir(), "sync");
        let made = fork.take(gateway.post("/sessions/s/fork", json!({"turn": 10}))).await.ok();
        gateway.delete(&format!("/sessions/{}", made["id"].as_str().unwrap())).await.ok();
        sh(gateway.dir(), "rm -rf copy");
    }
    copy.show("`cp -a`");
    fork.compare("a fork at an earlier turn", &copy);
    target("share", fork.ratio(&copy), 1.0);

    for megabytes in [100, 1000] {
        say(&format!("head -c {megabytes}000000 /dev/zero > large")).await;
        let before = memory(gateway.pid(), "VmRSS");
        reset_peak(gateway.pid());
        checkpoint().await;
        println!(
            "the gateway's growth for a file of {megabytes} MB: {:.1} MB",
            memory(gateway.pid(), "VmHWM") - before
        );
    }
}
