//! The delay of a token on its way from the model through the real Claude Code's session to the client.

use std::time::Instant;

use futures::StreamExt;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::agent::PIPES;
use crate::figures::{Times, rest, target};
use crate::support::{Client, Gate, Model, PROVIDER_KEY, Reply};

const TOKENS: usize = 300;

fn body(model: &str) -> Value {
    json!({"model": model, "stream": true, "max_tokens": 4096, "messages": [{"role": "user", "content": "go"}]})
}

fn chat(client: &Client, model: &str) -> RequestBuilder {
    client.http.post(format!("{}/v1/chat/completions", client.url)).bearer_auth(&client.key).json(&body(model))
}

/// The model is held before each token, and the time runs from letting it go to the client's having the token.
async fn delays<const N: usize>(model: &Model, requests: [RequestBuilder; N]) -> [Times; N] {
    let (mut streams, mut delays) = (Vec::new(), std::array::from_fn(|_| Times::default()));
    for request in requests {
        let gates: Vec<Gate> = (0..=TOKENS).map(|_| Gate::new()).collect();
        model.push([gates.iter().fold(Reply::says("first"), |reply, gate| reply.wait(gate).text("tick"))]);
        streams.push((
            gates,
            eventsource_stream::Eventsource::eventsource(
                request.send().await.unwrap().error_for_status().unwrap().bytes_stream(),
            ),
        ));
    }
    for token in 0..TOKENS {
        for ((gates, frames), times) in streams.iter_mut().zip(&mut delays) {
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
            Times::add(times, started.elapsed());
            assert_eq!(ticks, 1, "one chunk out for each in");
        }
    }
    delays
}

pub async fn through_the_gateway() {
    let gateway = crate::gateway(PIPES).await;
    let direct = gateway.http.post(format!("{}/v1/messages", gateway.model.url())).header("x-api-key", PROVIDER_KEY);
    let requests = [direct.json(&body("model")), chat(&gateway, "claude-code"), chat(&gateway, "pipes")];
    let [direct, pty, pipes] = delays(&gateway.model, requests).await;
    direct.show("token, straight from the model");
    for (what, times) in [("a PTY", pty), ("pipes", pipes)] {
        times.compare(&format!("token, through the gateway and {what}"), &direct);
        target("ms more than straight from the model", times.over(&direct), 0.3);
        target("p99 ms", times.quantile(0.99), 5.0);
    }
}

#[cfg(feature = "cluster")]
pub async fn through_another_replica() {
    use crate::support::{NOTHING_WARM, Setup, postgres};

    let database = postgres::Database::new();
    let config = format!("database = '{}'\n{PIPES}{NOTHING_WARM}", database.url);
    let owner = Setup::new().config(&config).start().await;
    let other = Setup::new().model(owner.model.clone()).data_dir(owner.data_dir()).config(&config).start().await;
    owner.post("/sessions", json!({"profile": "pipes", "name": "far"})).await.ok();
    owner.wait_for_state("far", "idle").await;
    let requests = [chat(&owner, "pipes"), chat(&other, "pipes").header("x-session-id", "far")];
    let [near, far] = delays(&owner.model, requests).await;
    near.show("token, through the session's owner");
    far.compare("token, through another replica", &near);
}
