//! The fault run: real agents at work while the gateway, the agents and the sandboxes are killed at random.
//!
//! `MOORAGE_FAULT_TURNS` and `MOORAGE_FAULT_SEED` set its length and its seed.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use serde_json::json;

use super::processes;
use crate::sandbox::engines::Engine;
use crate::support::{Call, Client, Conversation, Gateway, Reply, Response, Setup, eventually, within};

const CLIENTS: usize = 4;

pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[derive(Default)]
pub struct Tally {
    pub counts: Mutex<BTreeMap<String, usize>>,
    /// The session, prompt and reply of each turn that a client was given whole.
    acknowledged: Mutex<Vec<(String, String, String)>>,
    pub ended: AtomicUsize,
}

impl Tally {
    pub fn count(&self, what: &str) {
        *self.counts.lock().unwrap().entry(what.into()).or_default() += 1;
    }
}

/// What the user has said, without the notes that tell the model to go on after a broken stream.
pub fn prompts(call: &Call) -> Vec<String> {
    call.user_texts().into_iter().filter(|text| !text.starts_with("A network error")).collect()
}

/// A model that runs one tool for each prompt, then answers slowly, and whose stream sometimes breaks.
pub fn script(call: &Call, cut: bool) -> Reply {
    let (prompt, pause) = (prompts(call).pop().unwrap(), Duration::from_millis(40));
    let has_run = call.all_tool_results().iter().any(|result| result.text.trim() == prompt);
    let reply = Reply::new().text(if has_run { "Done " } else { "Doing " }).pause(pause);
    match (cut, has_run) {
        (true, _) => reply.text("badly").cut(),
        (false, true) => reply.text(prompt).pause(pause),
        (false, false) => {
            reply.text(&prompt).tool("Bash", json!({"command": format!("echo {prompt} | tee -a ran; sleep 0.1")}))
        }
    }
}

/// Sends a turn as an SDK with endless retries would. None is a failure that must not be retried.
async fn insist(chat: &Conversation, streamed: bool, tally: &Tally) -> Option<Response> {
    for attempt in 0.. {
        let request = if attempt == 0 { chat.request() } else { chat.request().retried() };
        let reply = match streamed {
            true => async { request.try_stream().await.ok()?.try_finish().await }.await,
            false => request.try_send().await.ok(),
        };
        match reply {
            Some(reply) if reply.is_ok() => return Some(reply),
            Some(reply) if reply.header("x-should-retry") == Some("false") => {
                tally.count(&format!("turns that failed for good with {}", reply.code().unwrap()));
                break;
            }
            Some(reply) => {
                assert!(matches!(reply.status, 200 | 409 | 429 | 502 | 503), "{}", reply.body());
                tally.count(&format!("retries after {}", reply.code().unwrap()));
            }
            None => {}
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    None
}

async fn converse(client: Client, model: crate::support::Model, number: usize, turns: usize, tally: &Tally) {
    let mut chat = client.conversation("claude-code");
    if number == 0 {
        // With no history at all, a named session would go on from a turn that failed.
        chat = chat.header("x-session-id", "named");
        chat.add("user", "hello").add("assistant", "Hello.");
    }
    for turn in 0..turns {
        let prompt = format!("c{number}t{turn}");
        chat.add("user", prompt.as_str());
        // Text that a stream has sent stays in the reply.
        let is_streamed = turn % 2 == 1;
        if let Some(reply) = within(&prompt, insist(&chat, is_streamed, tally)).await {
            assert!(
                reply.text().ends_with(&format!("Done {prompt}")) && (is_streamed || !reply.text().contains("badly")),
                "{}",
                reply.text()
            );
            let own: Vec<_> = chat
                .messages
                .iter()
                .filter(|it| it["role"] == "user")
                .map(|it| it["content"].as_str().unwrap())
                .collect();
            let call = model.calls().into_iter().rfind(|call| prompts(call).last() == Some(&prompt)).unwrap();
            assert_eq!(prompts(&call), own, "the agent's context is the client's history");
            tally.acknowledged.lock().unwrap().push((reply.session(), prompt, reply.text()));
            chat.keep(&reply);
        } else {
            chat.messages.pop();
        }
        tally.ended.fetch_add(1, Ordering::Relaxed);
    }
}

/// Strikes once for about every third turn, so that a slow machine meets no more faults than a quick one.
async fn strike(gateway: &mut Gateway, random: &mut fastrand::Rng, turns: usize, tally: &Tally) {
    for round in 0..turns / 3 {
        eventually("more turns to end", async || (tally.ended.load(Ordering::Relaxed) >= 3 * round).then_some(()))
            .await;
        tokio::time::sleep(Duration::from_millis(random.u64(..900))).await;
        let live = gateway.get("/sessions?live=true").await.data();
        let victim = random.choice(&live).map_or("none", |session| session["id"].as_str().unwrap());
        match round % 3 {
            0 => {
                gateway.kill();
                gateway.restart().await;
                tally.count("gateways killed");
            }
            1 if processes::kill_agent(gateway.data_dir(), victim) > 0 => tally.count("agents killed"),
            2 if processes::kill_sandbox(gateway.data_dir(), victim) > 0 => tally.count("sandboxes killed"),
            _ => {}
        }
    }
}

async fn run(engine: Engine) {
    let (seed, each) = (setting("MOORAGE_FAULT_SEED", 1), setting("MOORAGE_FAULT_TURNS", 20) as usize / CLIENTS);
    let setup = Setup::new();
    let shared = setup.dir().join("shared");
    std::fs::create_dir(&shared).unwrap();
    let config = format!("{}[profiles.claude-code]\nworkspace = {shared:?}", engine.toml());
    let mut gateway = setup.config(&config).start().await;
    let (tally, started, mut random) =
        (std::sync::Arc::new(Tally::default()), Instant::now(), fastrand::Rng::with_seed(seed));
    let (cuts, cutters) = (Mutex::new(random.fork()), tally.clone());
    gateway.model.script(move |call| {
        let cut = cuts.lock().unwrap().usize(..12) == 0;
        cut.then(|| cutters.count("model streams cut"));
        script(call, cut)
    });
    let at_rest = processes::descriptors(gateway.pid()).len();

    let clients: Vec<_> = (0..CLIENTS)
        .map(|number| converse(Client::clone(&gateway), gateway.model.clone(), number, each, &tally))
        .collect();
    tokio::join!(futures::future::join_all(clients), strike(&mut gateway, &mut random, each * CLIENTS, &tally));

    let ran = std::fs::read_to_string(shared.join("ran")).unwrap();
    let times = |prompt: &str| ran.lines().filter(|line| *line == prompt).count();
    assert_eq!(ran.lines().find(|prompt| times(prompt) > 1), None, "a tool ran twice");
    let acknowledged = tally.acknowledged.lock().unwrap().clone();
    assert!(acknowledged.len() * 2 >= each * CLIENTS, "too few turns came through: {:?}", tally.counts);
    for (session, prompt, reply) in &acknowledged {
        let turns = gateway.get(&format!("/sessions/{session}/turns?limit=1000")).await.data();
        assert!(turns.iter().any(|turn| turn["status"] == "completed" && turn["output"] == *reply), "{prompt} is lost");
        assert_eq!(times(prompt), 1, "{prompt}");
    }
    let sessions = gateway.sessions().await;
    for session in &sessions {
        gateway.act(session["id"].as_str().unwrap(), "stop").await;
    }
    assert_eq!(processes::inside(gateway.data_dir(), ""), [0; 0]);
    if engine != Engine::Bubblewrap {
        let docker =
            bollard::Docker::connect_with_unix(engine.socket().to_str().unwrap(), 30, bollard::API_DEFAULT_VERSION)
                .unwrap();
        let label = [("label", vec![format!("moorage.gateway={}", gateway.data_dir().display())])].into();
        let ours = bollard::query_parameters::ListContainersOptionsBuilder::new().all(true).filters(&label).build();
        assert_eq!(docker.negotiate_version().await.unwrap().list_containers(Some(ours)).await.unwrap().len(), 0);
    }
    eventually("descriptors to close", async || (processes::descriptors(gateway.pid()).len() <= at_rest).then_some(()))
        .await;
    if gateway.database().is_none() {
        assert_eq!(super::stored::integrity(gateway.data_dir()).await, "ok");
    }
    println!("{engine:?}, seed {seed}: {} turns in {:.0?}", each * CLIENTS, started.elapsed());
    println!(
        "  {} acknowledged, in {} sessions\n  {:#?}",
        acknowledged.len(),
        sessions.len(),
        tally.counts.lock().unwrap()
    );
}

#[tokio::test]
async fn on_bubblewrap_no_turn_is_lost_and_no_tool_runs_twice() {
    run(Engine::Bubblewrap).await;
}

#[tokio::test]
async fn on_docker_no_turn_is_lost_and_no_tool_runs_twice() {
    run(Engine::Docker).await;
}
