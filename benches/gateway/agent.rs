//! A timed turn, and the delay of a token on its way through the real Claude Code's session.

use std::time::Instant;

use futures::StreamExt;
use serde_json::json;

use crate::figures::{Times, rest, target};
use crate::support::{Conversation, Gate, PROVIDER_KEY, Reply};

pub const PIPES: &str = "[profiles.pipes]\ntransport = 'pipes'\n";

/// One turn, to the last byte of its reply. The checks against OpenAI's specification are left out of its time.
pub async fn turn(chat: &mut Conversation, times: &mut Times, text: &str) -> String {
    let reply = times.take(chat.ask(text).unchecked()).await.ok();
    chat.keep(&reply);
    reply.session()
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
