//! `storage` in a bucket, on a real S3 server.

mod losses;
mod replicas;
mod sessions;
mod start;

use std::path::PathBuf;

use crate::support::{Bucket, Client, Gateway, NOTHING_WARM, Setup};

/// Makes a file of each kind in the workspace and the home, some of which git ignores.
const MAKE_FILES: &str = "git init -q; echo built > .gitignore; mkdir -p built/empty closed/in ~/.cache; \
     seq 50000 > built/out; ln built/out built/twin; echo 1 > run; chmod 751 run; ln -s run link; ln -s none broken; \
     touch \"$(printf 'n\\377')\" closed/in/f ~/notes ~/.cache/kept; echo hidden > closed/unreadable; \
     touch -d '2001-02-03 04:05:06.789' built/out; chmod 0 closed/unreadable; chmod 555 closed/in";
/// Prints all that a session must keep of those.
const LIST_FILES: &str = "find . ~/notes ~/.cache/kept -mindepth 1 -printf '%p %y %m %T@ %l\\n' -type f -printf '%p %s %n\\n' \
     | sort | cat -v; ls ~/notes ~/.cache/kept; cksum built/out";

fn setup(bucket: &Bucket, more: &str) -> Setup {
    Setup::new().config(&format!("{}{more}{NOTHING_WARM}", bucket.config()))
}

/// Runs a line as the next turn of the shell session `s`, and gives what it printed.
async fn turn(client: &Client, line: &str) -> String {
    client.conversation("shell").ask(line).session("s").await.ok().text().trim().to_owned()
}

async fn stdout(client: &Client, session: &str, line: &str) -> String {
    let done = client.exec(session, line).await;
    assert_eq!(done["exit_code"], 0, "{line}: {done}");
    done["stdout"].as_str().unwrap().trim_end().to_owned()
}

async fn id_of(client: &Client, name: &str) -> String {
    client.session(name).await["id"].as_str().unwrap().to_owned()
}

fn directories(gateway: &Gateway) -> Vec<PathBuf> {
    gateway.data_dir().join("sessions").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The names and sizes of the objects below a prefix.
async fn objects(bucket: &Bucket, prefix: &str) -> Vec<(String, u64)> {
    bucket.objects().await.into_iter().filter(|(key, _)| key.starts_with(prefix)).collect()
}
