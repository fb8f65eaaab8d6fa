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
mod tokens;
mod turns;
mod wakes;

use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::LocalBoxFuture;

const OFFLINE: &str = "MOORAGE_BENCH_OFFLINE";
/// A part that takes longer hangs.
const PART_LIMIT: Duration = Duration::from_mins(5);

/// A gateway that has only the warm sessions that `toml` asks for, so that a cold start is one.
async fn gateway(toml: &str) -> support::Gateway {
    support::Gateway::with(&format!("{toml}{}", support::NOTHING_WARM)).await
}

fn main() -> ExitCode {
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
        ("tokens", tokens::through_the_gateway().boxed_local()),
        #[cfg(feature = "cluster")]
        ("replicas", tokens::through_another_replica().boxed_local()),
        ("wakes", wakes::stopped_and_forked().boxed_local()),
        ("codex", starts::other_agent("codex").boxed_local()),
        ("gemini", starts::other_agent("gemini").boxed_local()),
        ("opencode", starts::other_agent("opencode").boxed_local()),
        ("crowd", crowd::against_last_release().boxed_local()),
        ("frozen", freezing::frozen().boxed_local()),
        ("cache", cache::shares().boxed_local()),
        ("starts", starts::starts().boxed_local()),
        ("refills", starts::refills().boxed_local()),
        ("containers", starts::containers().boxed_local()),
        ("history", history::long_history().boxed_local()),
        ("stored", stored::routing_and_listing().boxed_local()),
        ("search", stored::search().boxed_local()),
        ("checkpoints", checkpoints::large_workspace().boxed_local()),
        ("repositories", repositories::second_session().boxed_local()),
        ("pressure", pressure::all().boxed_local()),
    ];
    let names = parts.each_ref().map(|(name, _)| *name);
    if let Some(unknown) = chosen.iter().find(|chosen| !names.contains(&chosen.as_str())) {
        eprintln!("There is no part `{unknown}`. The parts are: {}", names.join(" "));
        return ExitCode::FAILURE;
    }
    let mut failed = Vec::new();
    for (name, part) in parts {
        if (chosen.is_empty() || chosen.iter().any(|chosen| chosen == name)) && !run(name, part) {
            failed.push(name);
        }
    }
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    println!("\nThese parts have failed: {}", failed.join(" "));
    ExitCode::FAILURE
}

/// Returns whether the part has run to its end. It has a runtime of its own, so it leaves no task to the next.
fn run(name: &str, part: LocalBoxFuture<()>) -> bool {
    println!("\n== {name}");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let started = Instant::now();
    let in_time = async { tokio::time::timeout(PART_LIMIT, part).await.expect("the part hangs") };
    let has_ended = catch_unwind(AssertUnwindSafe(|| runtime.block_on(in_time))).is_ok();
    println!("-- {name} {} after {:.0?}", if has_ended { "ended" } else { "FAILED" }, started.elapsed());
    has_ended
}
