//! A long conversation, with the `shell` agent.

use crate::agent::turn;
use crate::figures::{Times, target};

pub async fn long_history() {
    let gateway = crate::gateway("").await;
    let mut chat = gateway.conversation("shell");
    let mut all: Vec<Times> = Vec::new();
    for end in [20, 100, 250, 500, 1000] {
        let mut times = Times::default();
        while chat.messages.len() < 2 * end {
            let number = chat.messages.len() / 2;
            let mut unused = Times::default();
            turn(&mut chat, if number + 15 >= end { &mut times } else { &mut unused }, &format!("echo {number:0200}"))
                .await;
        }
        let what = format!("turn {end}, a body of {} KB", serde_json::json!(chat.messages).to_string().len() / 1000);
        times.compare(&what, all.first().unwrap_or(&times));
        all.push(times);
    }
    target("ratio for four times the body", all[4].ratio(&all[2]), 4.0);
    assert_eq!(gateway.sessions().await.len(), 1);
}
