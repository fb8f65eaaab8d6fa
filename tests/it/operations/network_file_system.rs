//! A data directory on a network file system.

use std::process::Command;

use crate::support::{MOORAGE, within};

#[tokio::test]
async fn a_gateway_does_not_open_sqlite_on_a_network_file_system() {
    let (exported, mounted) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut sshfs = Command::new("sshfs");
    // The server runs in the place of ssh, so there is no connection.
    sshfs.args(["-o", "ssh_command=sh -c /usr/lib/openssh/sftp-server"]);
    let status = sshfs.arg(format!("unused:{}", exported.path().display())).arg(mounted.path()).status();
    assert!(status.expect("this test needs sshfs and openssh-sftp-server").success(), "this test needs /dev/fuse");

    let mut serve = tokio::process::Command::new(MOORAGE);
    serve.args(["serve", "--listen=127.0.0.1:0", "--config=/dev/null", "--data-dir"]).arg(mounted.path().join("data"));
    let output =
        within("the refusal", serve.env_clear().env("HOME", exported.path()).kill_on_drop(true).output()).await;
    Command::new("umount").arg("--lazy").arg(mounted.path()).status().unwrap();

    let log = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(log.contains("is on a network file system (fuse.sshfs)"), "{log}");
    assert!(!exported.path().join("data/moorage.db").exists());
}
