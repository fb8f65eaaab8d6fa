//! The fault run for replicas: three of them are killed, paused, cut off and replaced, and their database crashes, while
//! clients send each request to any of them.
//!
//! `MOORAGE_REPLICA_FAULT_TURNS` and `MOORAGE_FAULT_SEED` set its length and its seed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::rig::Replicas;
use crate::sessions::faults::{Tally, prompts, script, setting};
use crate::support::postgres::Server;
use crate::support::{Client, Conversation, Model, NOTHING_WARM, Response, eventually, within};

const AGENTS: [&str; 5] = ["claude-code", "claude-code", "shell", "shell", "shell"];
const FAULTS: [Fault; 5] = [Fault::Crash, Fault::Kill, Fault::Pause, Fault::Partition, Fault::Upgrade];
/// A run has one round of all faults, and one more for each so many turns.
const TURNS_PER_ROUND: usize = 400;

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// Of the database.
    Crash,
    Kill,
    Pause,
    Partition,
    Upgrade,
}

struct Run {
    clients: Vec<Client>,
    model: Model,
    tally: Tally,
    is_over: AtomicBool,
}

impl Run {
    /// Sends a turn as an SDK with endless retries would, behind a load balancer that knows nothing.
    async fn insist(&self, chat: &mut Conversation, is_streamed: bool, random: &mut fastrand::Rng) -> Response {
        let mut is_retry = false;
        loop {
            let request = chat.through(random.choice(&self.clients).unwrap()).request();
            let request = if std::mem::replace(&mut is_retry, true) { request.retried() } else { request };
            let reply = match is_streamed {
                true => async { request.try_stream().await.ok()?.try_finish().await }.await,
                false => request.try_send().await.ok(),
            };
            match reply {
                Some(reply) if reply.is_ok() => return reply,
                Some(reply) => {
                    let may_retry = reply.header("x-should-retry") != Some("false");
                    assert!(may_retry && matches!(reply.status, 200 | 502 | 503), "{}", reply.body());
                    self.tally.count(&format!("retries after {}", reply.code().unwrap()));
                }
                None => self.tally.count("retries after a lost connection"),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Gives the session, and the prompt and reply of each of its turns.
    async fn converse(&self, number: usize, mut random: fastrand::Rng) -> (String, Vec<(String, String)>) {
        let (agent, mut session, mut turns) = (AGENTS[number], None, Vec::<(String, String)>::new());
        let mut chat = self.clients[0].conversation(agent);
        while !self.is_over.load(Ordering::Relaxed) {
            let prompt = format!("c{number}t{}", turns.len());
            let line = format!("echo {prompt} >> ran; sleep 0.2; echo Done {prompt}");
            chat.add("user", if agent == "shell" { line } else { prompt.clone() });
            let reply = within(&prompt, self.insist(&mut chat, random.bool(), &mut random)).await;
            assert!(reply.text().trim().ends_with(&format!("Done {prompt}")), "{}", reply.text());
            assert_eq!(*session.get_or_insert(reply.session()), reply.session(), "{prompt} has changed sessions");
            chat.keep(&reply);
            turns.push((prompt.clone(), reply.text()));
            if agent != "shell" {
                let call = self.model.calls().into_iter().rfind(|call| prompts(call).last() == Some(&prompt)).unwrap();
                assert_eq!(prompts(&call), Vec::from_iter(turns.iter().map(|(prompt, _)| prompt.as_str())));
            }
            self.tally.ended.fetch_add(1, Ordering::Relaxed);
        }
        (session.unwrap(), turns)
    }

    async fn wait_for_turns(&self, count: usize) {
        while self.tally.ended.load(Ordering::Relaxed) < count {
            let ended = self.tally.ended.load(Ordering::Relaxed);
            eventually("a turn to end", async || (self.tally.ended.load(Ordering::Relaxed) > ended).then_some(()))
                .await;
        }
    }

    /// Gives the longest time from a fault to its replica's expulsion.
    async fn strike(&self, replicas: &mut Replicas, turns: usize, mut random: fastrand::Rng) -> Duration {
        let (faults, mut longest) = (FAULTS.len() * turns.div_ceil(TURNS_PER_ROUND), Duration::ZERO);
        for (number, fault) in FAULTS.into_iter().cycle().take(faults).enumerate() {
            let ended = self.tally.ended.load(Ordering::Relaxed);
            self.wait_for_turns((turns * number / faults).max(ended + AGENTS.len())).await;
            let victim = random.usize(..replicas.len());
            let (expulsions, began) = (replicas.expulsions(victim), Instant::now());
            self.tally.count(&format!("faults: {fault:?}"));
            match fault {
                Fault::Crash => {
                    let server = replicas.database.server().clone();
                    tokio::task::spawn_blocking(move || server.restart()).await.unwrap();
                    continue;
                }
                Fault::Kill => replicas[victim].kill(),
                Fault::Pause => replicas[victim].signal(Signal::STOP),
                Fault::Partition => replicas.set_connected(victim, false),
                Fault::Upgrade => replicas[victim].terminate(),
            }
            if !matches!(fault, Fault::Upgrade) {
                replicas.wait_for_expulsions(victim, expulsions + 1).await;
                longest = longest.max(began.elapsed());
                // It comes back while the others are taking its sessions over, or just afterwards.
                tokio::time::sleep(Duration::from_millis(random.u64(..2000))).await;
                replicas[victim].signal(Signal::CONT);
                replicas.set_connected(victim, true);
            }
            replicas[victim].exited().await;
            replicas[victim].restart().await;
        }
        self.wait_for_turns(turns).await;
        self.is_over.store(true, Ordering::Relaxed);
        longest
    }
}

#[tokio::test]
async fn no_turn_is_lost_mixed_or_run_twice() {
    let (seed, turns) = (setting("MOORAGE_FAULT_SEED", 1), setting("MOORAGE_REPLICA_FAULT_TURNS", 40) as usize);
    let mut replicas = Replicas::custom(3, Server::start().database(), NOTHING_WARM, |setup| setup).await;
    replicas.model.script(|call| script(call, false));
    let clients = replicas.iter().map(|replica| Client::clone(replica)).collect();
    let run = Run { clients, model: replicas.model.clone(), tally: Tally::default(), is_over: false.into() };
    let (mut random, started) = (fastrand::Rng::with_seed(seed), Instant::now());
    let conversations = Vec::from_iter((0..AGENTS.len()).map(|number| run.converse(number, random.fork())));
    let (conversations, longest) =
        tokio::join!(futures::future::join_all(conversations), run.strike(&mut replicas, turns, random));

    assert_eq!(replicas[0].sessions().await.len(), AGENTS.len());
    for (session, turns) in &conversations {
        let stored = replicas[0].get(&format!("/sessions/{session}/turns?limit=1000")).await.data();
        let completed = stored.iter().filter(|turn| turn["status"] == "completed").map(|turn| &turn["output"]);
        assert_eq!(Vec::from_iter(completed), Vec::from_iter(turns.iter().map(|(_, reply)| reply)));
        replicas[1].act(session, "stop").await;
        let ran = String::from_iter(turns.iter().map(|(prompt, _)| format!("{prompt}\n")));
        assert_eq!(replicas[2].exec(session, "cat ran").await["stdout"], ran);
    }
    println!("Three replicas, seed {seed}: {:?} turns in {:.0?}", run.tally.ended, started.elapsed());
    println!("  expelled within {longest:.1?}\n  {:#?}", run.tally.counts.lock().unwrap());
}
