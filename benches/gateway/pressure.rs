//! Clients and agents that ask too much, while a bystander goes on with its own conversation.

use std::cell::Cell;
use std::collections::BTreeMap;

use futures::future::join_all;
use serde_json::json;

use crate::agent::turn;
use crate::figures::{Times, memory, reset_peak, rest};
use crate::processes;
use crate::support::{Conversation, Gateway, Response, eventually};

const MAX_RUNNING: usize = 16;

async fn beside(gateway: &Gateway, bystander: &mut Conversation, what: &str, pressure: impl Future<Output = String>) {
    let mut calm = Times::default();
    for _ in 0..30 {
        step(bystander, &mut calm).await;
    }
    reset_peak(gateway.pid());
    let (over, mut times) = (Cell::new(false), Times::default());
    let go_on = async {
        while !over.get() {
            step(bystander, &mut times).await;
        }
    };
    let press = async {
        let outcome = pressure.await;
        over.set(true);
        outcome
    };
    let ((), outcome) = tokio::join!(go_on, press);
    rest(500).await;
    println!(
        "{what}: {outcome}; the gateway's peak {:.0} MB, then {:.0} MB of its own",
        memory(gateway.pid(), "VmHWM"),
        memory(gateway.pid(), "RssAnon")
    );
    times.compare("  a bystander's turns meanwhile", &calm);
}

async fn step(bystander: &mut Conversation, times: &mut Times) {
    turn(bystander, times, "true").await;
    bystander.messages.clear();
    rest(20).await;
}

fn tally(replies: &[Response]) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for reply in replies {
        assert!(reply.status != 429 || reply.header("retry-after").is_some());
        *counts.entry(reply.status).or_default() += 1;
    }
    format!("statuses {counts:?}")
}

pub async fn all() {
    let gateway = crate::gateway(&format!("[sessions]\nmax_running = {MAX_RUNNING}\nqueue_timeout = '6s'")).await;
    let shell = || gateway.conversation("shell");
    let mut bystander = shell().header("x-session-id", "bystander");
    bystander.say("true").await;

    let flood = async {
        let unread = shell().ask("yes 0123456789 | head -c 1000000000").stream().await;
        let session = unread.session();
        gateway.wait_for_state(&session, "idle").await;
        format!("the turn ended with {}", gateway.turns(&session).await[0]["error"]["code"])
    };
    beside(&gateway, &mut bystander, "1 GB of output to a client that does not read", flood).await;

    let large = json!({"model": "shell", "messages": [{"role": "user", "content": "x".repeat((32 << 20) - 200)},
        {"role": "assistant", "content": ""}, {"role": "user", "content": "true"}]});
    let large = bytes::Bytes::from(large.to_string());
    let post = async |_| {
        let request = gateway.http.post(format!("{}/v1/chat/completions", gateway.url)).bearer_auth(&gateway.key);
        request.body(large.clone()).send().await.map(|reply| reply.status().as_u16()).ok()
    };
    let bodies =
        async { format!("statuses {:?}", join_all((0..20).map(post)).await.into_iter().flatten().collect::<Vec<_>>()) };
    beside(&gateway, &mut bystander, "20 bodies of 32 MiB at once", bodies).await;

    let mut held = bystander.ask("echo held; sleep 6").stream().await;
    reset_peak(gateway.pid());
    let burst = join_all((0..10 * MAX_RUNNING).map(|_| shell().ask("sleep 4").send())).await;
    assert_eq!(held.finish().await.finish_reason(), "stop");
    println!(
        "a burst of ten times max_running: {}; the gateway's peak {:.0} MB",
        tally(&burst),
        memory(gateway.pid(), "VmHWM")
    );

    endurance().await;
}

async fn endurance() {
    let gateway = crate::gateway("[sessions]\nmax_running = 4").await;
    for thousand in 1..=10 {
        let talk = async |_| {
            let mut chat = gateway.conversation("shell");
            for number in 0..50 {
                turn(&mut chat, &mut Times::default(), &format!("echo {thousand} {number} $RANDOM")).await;
            }
        };
        for _ in 0..5 {
            join_all((0..4).map(talk)).await;
        }
        if [2, 5, 10].contains(&thousand) {
            let settled = async || (gateway.get("/sessions?live=true").await.data().len() <= 4).then_some(());
            eventually("sessions to hibernate", settled).await;
            let (own, open) = (memory(gateway.pid(), "RssAnon"), processes::descriptors(gateway.pid()).len());
            println!(
                "after {thousand},000 turns: {own:.1} MB of its own, {open} descriptors beside TCP and the database"
            );
        }
    }
}
