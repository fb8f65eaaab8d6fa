//! Turns of the real Claude Code with an instant model, interleaved with their baselines.

use std::time::Instant;

use futures::StreamExt;
use serde_json::json;

use crate::engines::Engine;
use crate::figures::{Times, cpu, memory, rest};
use crate::support::{Conversation, Gate, Gateway, PROVIDER_KEY, Reply, eventually};
use crate::{bare, processes};

const PIPES: &str = "[profiles.pipes]\ntransport = 'pipes'\n";

/// One turn, to the last byte of its reply. The checks against OpenAI's specification are left out of its time.
pub async fn turn(chat: &mut Conversation, times: &mut Times, text: &str) -> String {
    let reply = times.take(chat.ask(text).unchecked()).await.ok();
    chat.keep(&reply);
    reply.session()
}

pub async fn follow_ups() {
    let gateway = Gateway::with(PIPES).await;
    let (mut bare_pty, mut bare_pipes) = (bare::Pty::start(&gateway.model).await, bare::Pipes::start(&gateway.model));
    let (mut pty, mut pipes) = (gateway.conversation("claude-code"), gateway.conversation("pipes"));
    let (mut times, mut session): ([Times; 4], _) = Default::default();
    for round in 0..55 {
        if round == 5 {
            times = Default::default();
        }
        let text = format!("turn {round}");
        times[0].take(bare_pty.turn(&text)).await;
        rest(250).await;
        session = turn(&mut pty, &mut times[1], &text).await;
        rest(250).await;
        times[2].take(bare_pipes.turn(&text)).await;
        rest(150).await;
        turn(&mut pipes, &mut times[3], &text).await;
        rest(150).await;
    }
    times[0].show("follow-up, bare in a PTY");
    times[1].compare("follow-up, gateway in a PTY", &times[0]);
    times[2].show("follow-up, bare on pipes");
    times[3].compare("follow-up, gateway on pipes", &times[2]);
    times[3].compare("  the same, against bare in a PTY", &times[0]);

    let is_runner = |pid: &i32| std::fs::read(format!("/proc/{pid}/cmdline")).unwrap().ends_with(b"runner\0");
    let runner: Vec<i32> = processes::inside(gateway.data_dir(), &session).into_iter().filter(is_runner).collect();
    println!(
        "a runner and its init, own memory: {:.1} MB",
        runner.iter().map(|pid| memory(pid, "RssAnon")).sum::<f64>()
    );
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
    let gateway = Gateway::with(PIPES).await;
    let body = |model| json!({"model": model, "stream": true, "max_tokens": 1, "messages": [{"role": "user", "content": "go"}]});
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
    streams[1].2.compare("token, through the gateway and a PTY", &streams[0].2);
    streams[2].2.compare("token, through the gateway and pipes", &streams[0].2);
}

pub async fn starts() {
    let gateway = Gateway::with(&format!("{PIPES}warm = 1\n[profiles.warm]\nwarm = 1")).await;
    let mut times: [Times; 6] = Default::default();
    for round in 0..12 {
        for (at, profile) in ["warm", "pipes"].into_iter().enumerate() {
            pool_is_full(&gateway, 2 + 2 * round + at).await;
            let mut chat = gateway.conversation(profile).system("Answer briefly.");
            let session = turn(&mut chat, &mut times[1 + at], "hello").await;
            gateway.act(&session, "stop").await;
        }
        pool_is_full(&gateway, 4 + 2 * round).await;
        times[0].take(bare::once(&gateway.model)).await;
        rest(200).await;
        let [.., bare, cold, resumed] = &mut times;
        cold_starts(&gateway, bare, cold, resumed).await;
    }
    times[0].show("one bare `claude -p`");
    times[1].compare("first turn, warm, in a PTY", &times[0]);
    times[2].compare("first turn, warm, on pipes", &times[0]);
    times[3].show("start and first turn, bare in a PTY");
    times[4].compare("first turn, cold, bubblewrap", &times[3]);
    times[5].compare("resume from hibernation, bubblewrap", &times[3]);
}

async fn pool_is_full(gateway: &Gateway, started: usize) {
    eventually("the pool", async || {
        (gateway.log().matches("a warm session is ready").count() >= started).then_some(())
    })
    .await;
    rest(500).await;
}

async fn cold_starts(gateway: &Gateway, bare: &mut Times, cold: &mut Times, resumed: &mut Times) {
    let start_and_turn = async {
        let mut cli = bare::Pty::start(&gateway.model).await;
        cli.turn("hello").await;
        cli
    };
    drop(bare.take(start_and_turn).await);
    let mut chat = gateway.conversation("claude-code");
    for times in [cold, resumed] {
        rest(200).await;
        let session = turn(&mut chat, times, "hello").await;
        gateway.act(&session, "stop").await;
    }
}

pub async fn containers() {
    for engine in [Engine::Podman, Engine::Docker] {
        let gateway = Gateway::with(&engine.toml()).await;
        let [mut bare, mut cold, mut resumed, mut empty]: [Times; 4] = Default::default();
        for _ in 0..7 {
            let made = empty.take(gateway.post("/sessions", json!({"profile": "shell"}))).await.ok();
            gateway.act(made["id"].as_str().unwrap(), "stop").await;
            cold_starts(&gateway, &mut bare, &mut cold, &mut resumed).await;
        }
        empty.show(&format!("a container with no agent, {engine:?}"));
        cold.compare(&format!("first turn, cold, {engine:?}"), &bare);
        resumed.compare(&format!("resume from hibernation, {engine:?}"), &bare);
    }
}
