//! What a frozen sandbox costs, and how long it takes to wake.

use std::time::Duration;

use crate::agent::turn;
use crate::figures::{Times, cpu, memory, rest, target};
use crate::processes;
use crate::support::{Gateway, eventually};

const ROUNDS: usize = 10;

pub async fn frozen() {
    let awake = crate::gateway("").await;
    let frozen = crate::gateway("[sessions]\nfreeze_after = '200ms'").await;
    for profile in ["shell", "claude-code"] {
        let mut chats = [awake.conversation(profile), frozen.conversation(profile)];
        let ids = [chats[0].say("true").await.session(), chats[1].say("true").await.session()];
        let mut times: [Times; 2] = Default::default();
        for _ in 0..ROUNDS {
            wait_until_frozen(&frozen, &ids[1]).await;
            for (chat, times) in chats.iter_mut().zip(&mut times) {
                rest(100).await;
                turn(chat, times, "true").await;
            }
        }
        times[0].show(&format!("a turn of an idle `{profile}`"));
        times[1].compare("the same when it is frozen", &times[0]);
        target("ms to wake", times[1].over(&times[0]), 50.0);

        wait_until_frozen(&frozen, &ids[1]).await;
        let sandboxes = [processes::inside(awake.data_dir(), &ids[0]), processes::inside(frozen.data_dir(), &ids[1])];
        let used = |pids: &Vec<i32>| pids.iter().map(cpu).sum::<Duration>();
        let before = sandboxes.each_ref().map(used);
        rest(3000).await;
        for ((what, pids), before) in ["idle", "frozen"].into_iter().zip(&sandboxes).zip(before) {
            let private: f64 = pids.iter().map(|pid| memory(pid, "RssAnon")).sum();
            let time = used(pids).saturating_sub(before);
            println!("the whole sandbox, {what}: {time:.1?} of CPU in 3 s, {private:.0} MB of its own");
        }
    }
}

async fn wait_until_frozen(gateway: &Gateway, id: &str) {
    eventually("the session to freeze", async || (gateway.session(id).await["frozen"] == true).then_some(())).await;
}
