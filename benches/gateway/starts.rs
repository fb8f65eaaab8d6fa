//! First turns of the real agents, warm and cold, interleaved with their baselines.

use serde_json::json;

use crate::agent::{PIPES, turn};
use crate::engines::{BASE_IMAGE, Engine};
use crate::figures::{Times, busy_time, rest, target};
use crate::one_shot::OneShot;
use crate::support::{Gateway, NOTHING_WARM, eventually};
use crate::{bare, subject};

/// A pool that stays at one sandbox, so that no agent starts while a time is taken.
pub const ONE_WARM: &str = "warm = 1\nmax_warm = 1\n";

pub async fn starts() {
    let gateway = crate::gateway(&format!("{PIPES}{ONE_WARM}[profiles.warm]\n{ONE_WARM}")).await;
    let mut times: [Times; 6] = Default::default();
    for round in 0..7 {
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
    target("share", times[1].ratio(&times[0]), 0.5);
    times[2].compare("first turn, warm, on pipes", &times[0]);
    target("share", times[2].ratio(&times[0]), 0.25);
    times[3].show("start and first turn, bare in a PTY");
    compare_starts(Engine::Bubblewrap, [&times[3], &times[4], &times[5]], 0.0);
}

pub async fn other_agent(agent: &str) {
    let model = if agent == "codex" { "model = 'gpt-5.5'\n" } else { "" };
    let (gateway, front) = subject::gateway(&format!("[profiles.{agent}]\n{model}{ONE_WARM}{NOTHING_WARM}")).await;
    let mut one_shot = OneShot::new(agent, &front.url, &gateway.model.url());
    one_shot.run().await;
    let [mut bare, mut warm]: [Times; 2] = Default::default();
    for made in 1..=3 {
        pool_is_full(&gateway, made).await;
        bare.take(one_shot.run()).await;
        rest(200).await;
        let session = turn(&mut gateway.conversation(agent), &mut warm, "hello").await;
        gateway.act(&session, "stop").await;
    }
    bare.show(&format!("one whole run of {agent}"));
    warm.compare(&format!("first turn, warm, {agent}"), &bare);
    target("share", warm.ratio(&bare), 0.3);
}

fn compare_starts(engine: Engine, [bare, cold, resumed]: [&Times; 3], engines_own: f64) {
    for (what, times) in [("first turn, cold", cold), ("after a stop, with no warm sandbox", resumed)] {
        times.compare(&format!("{what}, {engine:?}"), bare);
        target("ms over the bare CLI and the engine", times.over(bare) - engines_own, 50.0);
    }
}

/// Follow-up turns of one session, while the pool is full and while it starts an agent.
pub async fn refills() {
    let gateway = crate::gateway(&format!("{PIPES}[profiles.warm]\n{ONE_WARM}")).await;
    let (mut chat, [mut calm, mut refilling]) = (gateway.conversation("pipes"), <[Times; 2]>::default());
    turn(&mut chat, &mut Times::default(), "hello").await;
    for made in 1..=3 {
        pool_is_full(&gateway, made).await;
        for _ in 0..6 {
            turn(&mut chat, &mut calm, "again").await;
            rest(100).await;
        }
        let taken = turn(&mut gateway.conversation("warm"), &mut Times::default(), "hello").await;
        gateway.act(&taken, "stop").await;
        let sandboxes = async || (gateway.data_dir().join("sandboxes").read_dir().unwrap().count() > 1).then_some(());
        eventually("the refill to begin", sandboxes).await;
        while warm_ones(&gateway) == made {
            turn(&mut chat, &mut refilling, "again").await;
            rest(100).await;
        }
    }
    calm.show("follow-up on pipes, the pool full");
    refilling.compare("the same while the pool starts an agent", &calm);
}

fn warm_ones(gateway: &Gateway) -> usize {
    gateway.log().matches("a warm session is ready").count()
}

pub async fn pool_is_full(gateway: &Gateway, started: usize) {
    eventually("the pool", async || (warm_ones(gateway) >= started).then_some(())).await;
    rest(300).await;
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
        let gateway = crate::gateway(&engine.toml()).await;
        let [mut bare, mut cold, mut resumed, mut empty]: [Times; 4] = Default::default();
        for _ in 0..5 {
            rest(200).await;
            let container = empty.take(create_and_start(engine)).await;
            engine.remove(&container).await;
            rest(200).await;
            cold_starts(&gateway, &mut bare, &mut cold, &mut resumed).await;
        }
        empty.show(&format!("the engine's own create and start, {engine:?}"));
        bare.show("start and first turn, bare in a PTY");
        compare_starts(engine, [&bare, &cold, &resumed], empty.median());

        gateway.conversation("shell").say("true").await;
        rest(1000).await;
        let before = busy_time();
        rest(3000).await;
        println!("CPU of the whole machine in 3 s with an idle session: {:?}", busy_time() - before);
    }
}

/// A container of the same image, with no network and no mounts.
async fn create_and_start(engine: Engine) -> String {
    // An engine's default limits may be above what the machine allows.
    let limits = ["nofile", "nproc"].map(|name| json!({"Name": name, "Soft": 1024, "Hard": 1024}));
    let host = json!({"NetworkMode": "none", "Ulimits": limits});
    let body = serde_json::from_value(json!({"Image": BASE_IMAGE, "Cmd": ["sleep", "60"], "HostConfig": host}));
    let client = engine.client();
    let id = client.create_container(None, body.unwrap()).await.unwrap().id;
    client.start_container(&id, None).await.unwrap();
    id
}
