//! Long conversations and many stored sessions, with the `shell` agent.

use sqlx::ConnectOptions;
use sqlx::sqlite::SqliteConnectOptions;

use crate::agent::turn;
use crate::figures::{Times, target};
use crate::support::Gateway;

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

/// Stores `count` more sessions that are like the first, each with a turn and its resume keys under other digests.
async fn multiply(gateway: &mut Gateway, count: u32) {
    gateway.terminate();
    gateway.exited().await;
    let mut db = SqliteConnectOptions::new().filename(gateway.data_dir().join("moorage.db")).connect().await.unwrap();
    let sql = format!(
        "CREATE TEMP TABLE made AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})
             SELECT 'sess_' || lower(hex(randomblob(16))) AS session, 'turn_' || lower(hex(randomblob(16))) AS turn FROM n;
         INSERT INTO sessions (id, key_id, profile, one_shot, created_at, state, used_at, head, last, turns,
                 events, journal, files_changed, has_hidden_state, usage, last_status)
             SELECT session, key_id, profile, 0, created_at, 'stopped', used_at - abs(random() % 1000000), turn, turn, 1,
                 0, 0, 0, 0, usage, last_status
             FROM made, sessions WHERE seq = 1;
         INSERT INTO turns (id, session_id, number, created_at, scope, history_hash, point, request, files_changed, outcome,
                 opening, indexed_parts)
             SELECT turn, session, 1, created_at, scope, history_hash, randomblob(16), randomblob(16), 0, outcome,
                 opening, 2
             FROM made, turns WHERE seq = 1;
         INSERT INTO search (rowid, text) SELECT (s.seq << 32) + 2 * t.seq, 'echo common ' || hex(randomblob(8))
             FROM made JOIN sessions s ON s.id = session JOIN turns t ON t.id = turn ORDER BY 1;
         INSERT INTO resume_keys (digest, session_id, turn_id) SELECT randomblob(16), session, turn FROM made, (VALUES (1), (2), (3));"
    );
    sqlx::raw_sql(sqlx::AssertSqlSafe(sql)).execute(&mut db).await.unwrap();
    sqlx::Connection::close(db).await.unwrap();
}

pub async fn stored_sessions() {
    let mut gateways = Vec::new();
    for count in [100, 100_000] {
        let mut gateway = crate::gateway("").await;
        let mut chat = gateway.conversation("shell");
        chat.say("echo first").await;
        multiply(&mut gateway, count - 1).await;
        let mut times: [Times; 6] = Default::default();
        times[0].take(gateway.restart()).await;
        gateways.push((gateway, chat, times));
    }
    for round in 0..100 {
        for (gateway, chat, times) in &mut gateways {
            let session = turn(chat, &mut times[1], &format!("echo {round}")).await;
            times[2].take(gateway.get(&format!("/sessions?limit=50&after={session}")).unchecked()).await.ok();
            for (times, words) in times[3..].iter_mut().zip(["", "first", "comm"]) {
                times.take(gateway.get(&format!("/sessions?limit=50&order=recent&q={words}")).unchecked()).await.ok();
            }
        }
    }
    let lists = ["a page of the list", "the recent sessions", "a search for a rare word", "a search for a common word"];
    for (at, what) in ["start", "a routed turn"].into_iter().chain(lists).enumerate() {
        gateways[0].2[at].show(&format!("{what}, 100 stored"));
        gateways[1].2[at].compare(&format!("{what}, 100,000 stored"), &gateways[0].2[at]);
        match at {
            0 => target("ms", gateways[1].2[at].median(), 1000.0),
            4.. => target("ms", gateways[1].2[at].median(), 250.0),
            _ => target("ratio", gateways[1].2[at].ratio(&gateways[0].2[at]), 2.0),
        }
    }
    // Dropping a gateway stops each session that it lists, so the made-up ones go first.
    for (mut gateway, ..) in gateways {
        gateway.terminate();
        gateway.exited().await;
        for file in ["moorage.db", "moorage.db-wal", "moorage.db-shm"] {
            let _ = std::fs::remove_file(gateway.data_dir().join(file));
        }
    }
}
