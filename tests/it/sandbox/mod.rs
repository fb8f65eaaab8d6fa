//! Sandboxes, on bubblewrap, Podman and Docker.

/// Makes a test of an `async fn(Engine)` for each engine named, or else for all three.
macro_rules! on {
    ($test:ident) => {
        $crate::sandbox::on!($test: bubblewrap, podman, docker);
    };
    ($test:ident: $($engine:ident),+) => {
        mod $test {
            $(
                #[tokio::test]
                async fn $engine() {
                    super::$test(crate::sandbox::engines::Engine::named(stringify!($engine))).await;
                }
            )+
        }
    };
}
pub(crate) use on;

mod attach;
mod choice;
mod commands;
mod contained;
pub mod engines;
mod exec;
mod forward;
mod freezing;
mod git;
mod git_commands;
mod host;
mod images;
mod isolation;
mod kubernetes;
mod lifetime;
mod limits;
mod mounts;
mod profiles;
mod root;
mod toolchains;
mod unprivileged;

use serde_json::{Value, json};

use crate::support::Client;

/// A new session of a profile. Its sandbox starts with its first command.
async fn session(client: &Client, profile: &str) -> String {
    session_with(client, json!({"profile": profile})).await
}

async fn session_with(client: &Client, body: Value) -> String {
    client.post("/sessions", body).await.ok()["id"].as_str().unwrap().to_owned()
}

/// The output of a line of `sh` that must succeed.
async fn sh(client: &Client, session: &str, line: &str) -> String {
    let done = client.exec(session, line).await;
    assert_eq!(done["exit_code"], 0, "{line}: {done}");
    done["stdout"].as_str().unwrap().trim_end().to_owned()
}

/// Asserts that a line of `sh` fails, and in what words.
async fn refused(client: &Client, session: &str, line: &str, words: &str) {
    let done = client.exec(session, line).await;
    assert!(done["exit_code"] != 0 && done["stderr"].as_str().unwrap().contains(words), "{line}: {done}");
}
