//! `make bench`: the gateway against baselines that are measured in the same run. `docs/performance.md` has the method.
//!
//! Arguments choose parts by name: `make bench ARGS="-- turns tokens"`.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod agent;
mod bare;
mod cache;
mod checkpoints;
mod crowd;
#[allow(dead_code)]
#[path = "../../tests/it/sandbox/engines.rs"]
mod engines;
mod figures;
mod freezing;
#[allow(dead_code)]
#[path = "../../tests/it/agents/front/mod.rs"]
mod front;
#[allow(dead_code)]
#[path = "../../tests/it/repos/gitea.rs"]
mod gitea;
mod history;
mod one_shot;
mod pressure;
#[allow(dead_code)]
#[path = "../../tests/it/sessions/processes.rs"]
mod processes;
mod repositories;
mod starts;
mod stored;
#[allow(dead_code)]
#[path = "../../tests/it/agents/subject.rs"]
mod subject;
#[allow(dead_code, unused_imports, clippy::duplicated_attributes)]
#[path = "../../tests/it/support/mod.rs"]
mod support;
mod turns;

use std::os::unix::process::CommandExt;

use futures::FutureExt;

const OFFLINE: &str = "MOORAGE_BENCH_OFFLINE";

/// A gateway that has only the warm sessions that `toml` asks for, so that a cold start is one.
async fn gateway(toml: &str) -> support::Gateway {
    support::Gateway::with(&format!("{toml}{}", support::NOTHING_WARM)).await
}

fn main() {
    // The bare CLI has no sandbox of its own, so the whole run gets a network with nothing but loopback.
    if std::env::var_os(OFFLINE).is_none() {
        let mut bwrap = std::process::Command::new("bwrap");
        bwrap.args(["--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]).args(std::env::args_os());
        panic!("cannot run bwrap: {}", bwrap.env(OFFLINE, "1").exec());
    }
    let chosen: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let parts = [
        ("turns", turns::short_context().boxed_local()),
        ("contexts", turns::long_context().boxed_local()),
        ("tokens", agent::tokens().boxed_local()),
        ("cache", cache::shares().boxed_local()),
        ("starts", starts::starts().boxed_local()),
        ("wakes", starts::wakes().boxed_local()),
        ("agents", starts::other_agents().boxed_local()),
        ("refills", starts::refills().boxed_local()),
        ("containers", starts::containers().boxed_local()),
        ("frozen", freezing::frozen().boxed_local()),
        ("history", history::long_history().boxed_local()),
        ("crowd", crowd::against_last_release().boxed_local()),
        ("stored", stored::routing_and_listing().boxed_local()),
        ("search", stored::search().boxed_local()),
        ("checkpoints", checkpoints::large_workspace().boxed_local()),
        ("repositories", repositories::second_session().boxed_local()),
        ("pressure", pressure::all().boxed_local()),
    ];
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for (name, part) in parts {
        if chosen.is_empty() || chosen.iter().any(|chosen| chosen == name) {
            println!("\n== {name}");
            runtime.block_on(part);
        }
    }
}
