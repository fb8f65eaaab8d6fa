//! Turns of the real Claude Code with an instant model, interleaved with their baselines.

use std::time::Instant;

use futures::StreamExt;
use serde_json::json;

use crate::figures::{Times, cpu, memory, rest, target};
use crate::support::{Conversation, Gate, Model, PROVIDER_KEY, Reply};
use crate::{bare, processes};

pub const PIPES: &str = "[profiles.pipes]\ntransport = 'pipes'\n";

/// One turn, to the last byte of its reply. The checks against OpenAI's specification are left out of its time.
pub async fn turn(chat: &mut Conversation, times: &mut Times, text: &str) -> String {
    let reply = times.take(chat.ask(text).unchecked()).await.ok();
    chat.keep(&reply);
    reply.session()
}

/// The times of turns: whole, and until the model is called.
#[derive(Default)]
struct Split {
    whole: Times,
    until_call: Times,
}

impl Split {
    async fn take<T>(&mut self, model: &Model, turn: impl Future<Output = T>) -> T {
        let started = Instant::now();
        let result = self.whole.take(turn).await;
        self.until_call.add(model.last_call().arrived - started);
        result
    }

    fn compare(&self, what: &str, bare: &Self) {
        bare.whole.show(&format!("follow-up, bare {what}"));
        bare.until_call.show("  until the model is called");
        self.whole.compare(&format!("follow-up, gateway {what}"), &bare.whole);
        self.until_call.compare("  until the model is called", &bare.until_call);
        target("ms over the bare CLI", self.whole.over(&bare.whole), 5.0);
    }
}

pub async fn follow_ups() {
    let gateway = crate::gateway(PIPES).await;
    let model = &gateway.model;
    let (mut bare_pty, mut bare_pipes) = (bare::Pty::start(model).await, bare::Pipes::start(model));
    let (mut pty, mut pipes) = (gateway.conversation("claude-code"), gateway.conversation("pipes"));
    let (mut times, mut session, mut unused): ([Split; 4], _, Times) = Default::default();
    for round in 0..55 {
        if round == 5 {
            times = Default::default();
        }
        let text = format!("turn {round}");
        times[0].take(model, bare_pty.turn(&text)).await;
        rest(250).await;
        session = times[1].take(model, turn(&mut pty, &mut unused, &text)).await;
        rest(250).await;
        times[2].take(model, bare_pipes.turn(&text)).await;
        rest(150).await;
        times[3].take(model, turn(&mut pipes, &mut unused, &text)).await;
        rest(150).await;
    }
    times[1].compare("in a PTY", &times[0]);
    times[3].compare("on pipes", &times[2]);
    target("share of the bare CLI's in a PTY", times[3].whole.ratio(&times[0].whole), 0.4);

    let mut any_turn = async |side, times: &mut Times| match side {
        0 => times.take(bare_pty.turn("again")).await,
        1 => drop(turn(&mut pty, times, "again").await),
        2 => times.take(bare_pipes.turn("again")).await,
        _ => drop(turn(&mut pipes, times, "again").await),
    };

    // With no pause, a turn also waits for what the CLI has left to do of the one before.
    let mut rushed: [Times; 4] = Default::default();
    for _ in 0..3 {
        for (side, times) in rushed.iter_mut().enumerate() {
            for _ in 0..10 {
                any_turn(side, times).await;
            }
            rest(250).await;
        }
    }
    rushed[1].compare("follow-up with no pause, gateway in a PTY", &rushed[0]);
    rushed[3].compare("follow-up with no pause, gateway on pipes", &rushed[2]);

    // After a tool of its own, the client waits for the CLI to end the turn.
    let mut working: [Times; 4] = Default::default();
    for _ in 0..20 {
        for (side, times) in working.iter_mut().enumerate() {
            model.push([Reply::bash("true"), Reply::says("Done.")]);
            any_turn(side, times).await;
            rest(200).await;
        }
    }
    working[1].compare("follow-up with a tool, gateway in a PTY", &working[0]);
    working[3].compare("follow-up with a tool, gateway on pipes", &working[2]);

    let is_runner =
        |pid: &i32| std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().contains("\0runner\0init\0");
    let runner: Vec<i32> = processes::inside(gateway.data_dir(), &session).into_iter().filter(is_runner).collect();
    assert_eq!(runner.len(), 2, "the runner and its init");
    target("MB of a runner's and its init's own", runner.iter().map(|pid| memory(pid, "RssAnon")).sum(), 5.0);
    rest(1000).await;
    let used = || (cpu(gateway.pid()), runner.iter().map(cpu).sum::<std::time::Duration>());
    let before = used();
    rest(5000).await;
    let after = used();
    println!(
        "CPU in 5 idle seconds: gateway {:.1?}, runner {:.1?}",
        after.0.saturating_sub(before.0),
        after.1 - before.1
    );
}

/// The model is held before each token, and the time runs from letting it go to the client's having the token.
pub async fn tokens() {
    const TOKENS: usize = 300;
    let gateway = crate::gateway(PIPES).await;
    let body = |model| json!({"model": model, "stream": true, "max_tokens": 4096, "messages": [{"role": "user", "content": "go"}]});
    let direct = gateway.http.post(format!("{}/v1/messages", gateway.model.url())).header("x-api-key", PROVIDER_KEY);
    let through = || gateway.http.post(format!("{}/v1/chat/completions", gateway.url)).bearer_auth(&gateway.key);
    let mut streams = Vec::new();
    for request in [direct.json(&body("model")), through().json(&body("claude-code")), through().json(&body("pipes"))] {
        let gates: Vec<Gate> = (0..=TOKENS).map(|_| Gate::new()).collect();
        gateway.model.push([gates.iter().fold(Reply::says("first"), |reply, gate| reply.wait(gate).text("tick"))]);
        let frames = eventsource_stream::Eventsource::eventsource(request.send().await.unwrap().bytes_stream());
        streams.push((gates, frames, Times::default()));
    }
    for token in 0..TOKENS {
        for (gates, frames, times) in &mut streams {
            gates[token].reached().await;
            rest(7).await;
            let started = Instant::now();
            gates[token].open();
            let ticks = loop {
                match frames.next().await.unwrap().unwrap().data.matches("tick").count() {
                    0 => {}
                    ticks => break ticks,
                }
            };
            times.add(started.elapsed());
            assert_eq!(ticks, 1, "one chunk out for each in");
        }
    }
    streams[0].2.show("token, straight from the model");
    for (what, (.., times)) in ["a PTY", "pipes"].into_iter().zip(&streams[1..]) {
        times.compare(&format!("token, through the gateway and {what}"), &streams[0].2);
        target("ms more than straight from the model", times.over(&streams[0].2), 0.3);
        target("p99 ms", times.quantile(0.99), 5.0);
    }
}
