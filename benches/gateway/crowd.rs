//! Many `shell` sessions that stream at once, on this build and on the last release.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::figures::{RUNNER, cpu, has_argument, memory, rest, target, target_at_least};
use crate::processes;
use crate::support::{Conversation, Gateway, MOORAGE, NOTHING_WARM, Setup, cache};

const SESSIONS: usize = 200;
const TURNS: usize = 10;
const ROLES: [&str; 4] = ["gateway", "runner", "shell", "client"];

/// The sums of one build's runs.
#[derive(Default)]
struct Totals {
    turns: u32,
    time: Duration,
    /// The CPU time of each of the [`ROLES`].
    cpu: [Duration; 4],
}

impl Totals {
    fn rate(&self) -> f64 {
        f64::from(self.turns) / self.time.as_secs_f64()
    }

    fn show(&self, what: &str) {
        println!("{SESSIONS} sessions at once, {what}: {:.0} turns a second", self.rate());
        let each = ROLES.iter().zip(self.cpu).map(|(role, time)| format!("{role} {:.2?}", time / self.turns));
        println!("    CPU for each turn: {}", Vec::from_iter(each).join(", "));
    }
}

/// Each run has the machine to itself, since idle sandboxes cost something too. The order cancels a drift in its speed.
pub async fn against_last_release() {
    let (this_build, release) = (Path::new(MOORAGE), cache().join("last-release/moorage"));
    let (mut own, mut released) = (Totals::default(), Totals::default());
    run(this_build, &mut own, true).await;
    own.show("this build's first run");
    if !release.exists() {
        return println!("  skipped: the comparison with the last release, which `scripts/last-release` has not built");
    }
    run(&release, &mut released, false).await;
    run(&release, &mut released, false).await;
    run(this_build, &mut own, false).await;
    released.show("the last release");
    own.show("this build");
    target_at_least("ratio", own.rate() / released.rate(), 3.0);
}

async fn run(binary: &Path, totals: &mut Totals, shows_memory: bool) {
    let config = format!("[sessions]\nmax_running = {SESSIONS}{NOTHING_WARM}");
    let gateway = Setup::new().binary(binary).config(&config).start().await;
    rest(500).await;
    if shows_memory {
        println!("the gateway, idle: {:.1} MB of its own", memory(gateway.pid(), "RssAnon"));
        target("MB resident, its program's pages included", memory(gateway.pid(), "VmRSS"), 25.0);
    }
    let mut chats = vec![start_session(&gateway, 0).await];
    let at_one = memory(gateway.pid(), "RssAnon");
    for number in 1..SESSIONS {
        chats.push(start_session(&gateway, number).await);
    }
    rest(500).await;
    if shows_memory {
        let each = (memory(gateway.pid(), "RssAnon") - at_one) * 1000.0 / (SESSIONS - 1) as f64;
        target("KB for each live session", each, 100.0);
    }

    let (runners, shells) =
        processes::inside(gateway.data_dir(), "").into_iter().partition(|&pid| has_argument(pid, RUNNER));
    let roles: [Vec<i32>; 4] = [vec![gateway.pid() as i32], runners, shells, vec![std::process::id() as i32]];
    let used = || roles.each_ref().map(|pids| pids.iter().map(cpu).sum::<Duration>());
    let (cpu_before, started) = (used(), Instant::now());
    futures::future::join_all(chats.iter_mut().enumerate().map(|(number, chat)| talk(chat, number))).await;
    totals.time += started.elapsed();
    for ((total, before), after) in totals.cpu.iter_mut().zip(cpu_before).zip(used()) {
        *total += after.saturating_sub(before);
    }
    totals.turns += (SESSIONS * TURNS) as u32;
}

async fn start_session(gateway: &Gateway, number: usize) -> Conversation {
    let mut chat = gateway.conversation("shell");
    let reply = chat.ask(format!("N={number}")).unchecked().await.ok();
    chat.keep(&reply);
    chat
}

/// Only its own shell knows the number, so a turn that reaches another session fails the run.
async fn talk(chat: &mut Conversation, number: usize) {
    for _ in 0..TURNS {
        let reply = chat.ask("for i in 1 2 3 4 5; do echo $N; done").unchecked().streamed().await.ok();
        assert_eq!(reply.text(), format!("{number}\n").repeat(5));
        chat.keep(&reply);
    }
}
