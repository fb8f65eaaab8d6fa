//! How a turn's end, and a request that comes again, look to a client.

use futures::StreamExt;
use serde_json::json;

use crate::gateway::{Chat, Gateway, MODEL, Reply, eventually};

const RETRY: &[(&str, &str)] = &[("x-stainless-retry-count", "1")];

#[tokio::test]
async fn a_turn_that_is_cut_off_is_an_error_on_both_apis_streamed_or_not() {
    for (method, action) in [("POST", "/interrupt"), ("POST", "/stop"), ("DELETE", "")] {
        for route in ["/v1/chat/completions", "/v1/responses"] {
            for stream in [false, true] {
                let gateway = Gateway::start("").await;
                let body = json!({"model": MODEL, "stream": stream, "input": "hold"});
                let reply = tokio::spawn(gateway.send("POST", route, &[("x-session-id", "s")], &body));
                gateway.agents.reached(1).await;
                gateway.wait_for_event("s", "text").await;
                gateway.send(method, &format!("/sessions/s{action}"), &[], &json!({})).await.ok();
                let reply = reply.await.unwrap();
                let claims_success =
                    [r#""finish_reason":"stop""#, "response.completed"].iter().any(|it| reply.text.contains(it));
                assert!(reply.text.contains("turn_interrupted") && !claims_success, "{reply:?}");
                if !stream {
                    reply.assert_fails(409, "turn_interrupted");
                    assert_eq!(reply.headers["x-should-retry"], "false");
                }
            }
        }
    }
}

#[tokio::test]
async fn a_new_background_job_never_gets_an_old_ones_result() {
    let gateway = Gateway::start("").await;
    for input in ["job", "fail"] {
        let body = json!({"model": MODEL, "input": input, "background": true});
        let old = gateway.post("/v1/responses", body.clone()).await.ok();
        gateway.wait_for_event(&old.session(), "result").await;
        assert_ne!(gateway.send("POST", "/v1/responses", RETRY, &body).await.ok().id(), old.id());
    }
}

#[tokio::test]
async fn a_stream_that_is_sent_again_joins_the_turn_that_lost_its_client() {
    let gateway = Gateway::start("[sessions]\ndisconnect_grace = '1h'").await;
    let body = json!({"model": MODEL, "stream": true, "input": "hold"});
    drop(gateway.open("POST", "/v1/chat/completions", &[], &body).await);
    let again = gateway.open("POST", "/v1/chat/completions", &[], &body).await;
    gateway.agents.release();
    let reply = Reply::read(again).await;
    assert!(reply.text.contains("reply turn_") && reply.text.contains(r#""finish_reason":"stop""#), "{reply:?}");
    assert_eq!(gateway.agents.turns(), 1);

    gateway.agents.release();
    assert_ne!(gateway.post("/v1/chat/completions", body).await.session(), reply.session(), "it was delivered");
}

#[tokio::test]
async fn one_that_comes_after_the_interruption_is_refused_once() {
    let gateway = Gateway::start("[sessions]\ndisconnect_grace = '0s'").await;
    drop(gateway.say_to("s", "hold", true).await);
    gateway.wait_for_event("s", "result").await;
    Reply::read(gateway.say_to("s", "hold", true).await).await.assert_fails(409, "turn_interrupted");
    assert_eq!(gateway.say_to("s", "hold", true).await.status(), 200);
    assert_eq!(gateway.agents.turns(), 2);
}

#[tokio::test]
async fn a_message_that_ran_a_tool_is_not_run_again_however_many_failures_follow() {
    let gateway = Gateway::start("").await;
    let mut chat = Chat::default();
    let session = gateway.say(&mut chat, "first").await.session();
    for text in ["crash", "fail", "fail"] {
        gateway.say(&mut chat, text).await.assert_fails(502, "agent_failed");
    }
    assert_eq!(gateway.say(&mut chat, "last").await.ok().session(), session);
    assert_eq!(gateway.agents.last_seen().context[2..], ["crash", "fail", "fail", "last"]);
    // The agent has gone on from the turn that crashed, and was not given its message as a new one.
    let turns = gateway.get(&format!("/sessions/{session}/turns")).await.json["data"].take();
    assert_eq!((&turns[4]["parent_id"], turns[4]["input"].as_array().unwrap().len()), (&turns[1]["id"], 3));
}

#[tokio::test]
async fn a_background_turn_queues_for_a_slot_where_another_is_refused_and_leaves_nothing() {
    let gateway = Gateway::start("[sessions]\nmax_running = 1\nqueue_timeout = '50ms'").await;
    let holder = gateway.say_to("holder", "hold", true).await;
    let queued = gateway.post("/v1/responses", json!({"model": MODEL, "input": "job", "background": true})).await.ok();
    gateway.say(&mut Chat::default(), "hi").await.assert_fails(429, "too_many_sessions");
    assert_eq!(gateway.sessions().await.len(), 2);
    gateway.agents.release();
    Reply::read(holder).await.ok();
    gateway.wait_for_event(&queued.session(), "result").await;
    assert_eq!(gateway.get(&format!("/v1/responses/{}", queued.id())).await.json["status"], "completed");
}

#[tokio::test]
async fn first_requests_that_race_for_one_name_share_one_session_and_keep_its_files() {
    let gateway = Gateway::start("[profiles.claude-code]\nwarm = 2").await;
    let requests = (0..6).map(|number| gateway.say_to("one", &format!("file {number}"), false));
    let replies: Vec<Reply> = futures::stream::iter(requests).buffered(6).then(Reply::read).collect().await;
    let (answered, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 200);
    refused.iter().for_each(|reply| reply.assert_fails(409, "session_busy"));
    assert_eq!(gateway.sessions().await.len(), 1);
    assert_eq!(gateway.agents.files(&answered[0].session()).len(), answered.len());
}

#[tokio::test]
async fn a_session_of_unstored_responses_goes_on_by_its_history_and_is_kept_only_briefly() {
    let gateway = Gateway::start("[sessions]\nretain_unstored = '2s'").await;
    let stored = gateway.post("/v1/responses", json!({"model": MODEL, "input": "kept"})).await.session();
    let first = gateway.post("/v1/responses", json!({"model": MODEL, "input": "one", "store": false})).await;
    let history =
        json!([{"role": "user", "content": "one"}, first.json["output"][0], {"role": "user", "content": "two"}]);
    let second = gateway.post("/v1/responses", json!({"model": MODEL, "input": history, "store": false})).await;
    assert_eq!(second.ok().session(), first.session());
    eventually(async || gateway.sessions().await.len() == 1).await;
    assert_eq!(gateway.sessions().await[0]["id"], stored);
}

#[tokio::test]
async fn a_request_that_comes_again_after_another_turn_is_a_new_one() {
    let gateway = Gateway::start("[sessions]\ndisconnect_grace = '1h'").await;
    drop(gateway.say_to("s", "hold", true).await);
    gateway.agents.release();
    gateway.wait_for_event("s", "result").await;
    Reply::read(gateway.say_to("s", "fix", false).await).await.ok();
    gateway.say_to("s", "hold", true).await;
    assert_eq!(gateway.agents.turns(), 3);
}
