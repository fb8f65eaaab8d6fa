//! A full disk.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{printed, shell};
use crate::support::{Setup, eventually};

/// A small file system, for as long as this lives.
struct Disk(PathBuf);

impl Disk {
    fn mount(path: &Path) -> Self {
        std::fs::create_dir(path).unwrap();
        // It also holds the gateway's copy of the runner, which is this build of the binary.
        let size = format!("size={}", std::fs::metadata(crate::support::MOORAGE).unwrap().len() + (32 << 20));
        let mounted = Command::new("mount").args(["-t", "tmpfs", "-o", &size, "tmpfs"]).arg(path).status().unwrap();
        assert!(mounted.success(), "this test mounts a tmpfs: run it as root, or under `unshare -rm`");
        Self(path.to_owned())
    }

    fn fill(&self) {
        let mut file = std::fs::File::create(self.0.join("filler")).unwrap();
        std::io::copy(&mut std::io::repeat(0), &mut file).unwrap_err();
    }

    fn free(&self) {
        std::fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(&self.0).status().unwrap();
    }
}

#[tokio::test]
async fn a_full_disk_gives_a_clear_error_and_loses_nothing_that_was_acknowledged() {
    let outer = tempfile::tempdir().unwrap();
    let disk = Disk::mount(&outer.path().join("disk"));
    let mut gateway = Setup::sqlite().data_dir(disk.0.join("full-disk/data")).start().await;
    let (mut chat, session) = shell(&gateway, "echo one").await;
    let mut running = chat.clone().ask(format!("cd /tmp; {}; cd /workspace", super::HOLD)).stream().await;

    disk.fill();
    let refused = gateway.conversation("shell").ask("true").await;
    assert!(refused.fails(507, "storage_full").contains("disk is full"));
    let gate =
        format!("/proc/{}/root/tmp/gate", super::processes::inside(gateway.data_dir(), &session).last().unwrap());
    std::fs::write(gate, "\n").unwrap();
    assert_eq!(running.finish().await.code(), Some("storage_full"), "a result that is not stored is not given");
    chat.clone().ask("touch /tmp/ran").await.fails(507, "storage_full");
    assert_eq!(gateway.turns(&session).await[0]["output"], "one\n");

    disk.free();
    let settled = async || (gateway.turns(&session).await[1]["error"]["code"] == "storage_full").then_some(());
    eventually("the failure to be stored", settled).await;
    let reply = chat.say("ls /tmp/ran 2>/dev/null; echo two").await;
    assert_eq!((printed(&reply), reply.session()), ("two".into(), session));
    gateway.terminate();
    gateway.exited().await;
    assert_eq!(super::stored::integrity(gateway.data_dir()).await, "ok");
}
