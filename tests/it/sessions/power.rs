//! A power cut, which loses every write that was not synced.
//!
//! The data directory is on a file system in an image. A copy of that image, made while it is mounted, has only what the
//! kernel has been made to write out.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{HOLD, shell};
use crate::support::Setup;

struct Mounted(PathBuf);

impl Mounted {
    fn new(image: &Path, at: PathBuf) -> Self {
        std::fs::create_dir(&at).unwrap();
        // Left alone, the file system would write its journal out every five seconds.
        run(Command::new("mount").args(["-o", "loop,commit=600"]).arg(image).arg(&at));
        Self(at)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        run(Command::new("umount").arg("--lazy").arg(&self.0));
    }
}

fn run(command: &mut Command) {
    let succeeded = command.status().is_ok_and(|status| status.success());
    assert!(succeeded, "{command:?} failed; this test needs root, loop devices and the package e2fsprogs");
}

#[tokio::test]
async fn a_power_cut_loses_no_finished_turn_and_a_turn_that_had_begun_is_not_run_again() {
    let outer = tempfile::tempdir().unwrap();
    let (image, copy) = (outer.path().join("image"), outer.path().join("copy"));
    std::fs::File::create(&image).unwrap().set_len(1 << 30).unwrap();
    run(Command::new("mkfs.ext4").arg("-q").arg(&image));
    let disk = Mounted::new(&image, outer.path().join("before"));
    let mut gateway = Setup::sqlite().data_dir(disk.0.join("data")).start().await;
    // The gateway has been running for a while.
    run(Command::new("sync").arg("--file-system").arg(&disk.0));

    let (mut chat, session) = shell(&gateway, "echo one").await;
    let large = chat.say("seq 100000").await.text();
    let _running = chat.clone().ask(HOLD).stream().await;
    std::fs::write(disk.0.join("unsynced"), "lost").unwrap();
    gateway.kill();
    run(Command::new("cp").arg("--sparse=always").arg(&image).arg(&copy));

    let after = Mounted::new(&copy, outer.path().join("after"));
    assert_eq!(
        std::fs::read_to_string(after.0.join("unsynced")).unwrap_or_default(),
        "",
        "the cut must lose something"
    );
    super::processes::kill_sandbox(gateway.data_dir(), &session);
    let restarted = Setup::sqlite().data_dir(after.0.join("data")).start().await;
    restarted.wait_for_state(&session, "stopped").await;
    let turns = restarted.turns(&session).await;
    assert!(turns[0]["output"] == "one\n" && turns[1]["output"] == large);
    let mut retry = restarted.conversation("shell");
    retry.messages = chat.messages.clone();
    let refused = retry.ask(HOLD).retried().streamed().await;
    refused.fails(502, "sandbox_lost");
    assert_eq!(refused.header("x-should-retry"), Some("false"));
}
