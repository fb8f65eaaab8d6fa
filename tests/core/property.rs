//! Many clients continue, edit, regenerate, trim, retry, upload and run commands at random, against the real routing,
//! tasks and store. The agent is fake, so that thousands of turns take seconds.

use moorage::access::Caller;
use moorage::id::SessionId;
use moorage::session::{Delivery, Retry, Target, TurnRequest, TurnStream};
use moorage_protocol::failure::Code;
use moorage_protocol::turn::{Event, Message, StopReason};
use serde_json::json;

use crate::gateway::{Gateway, KEY, MODEL, within};

const CLIENTS: u64 = 12;
const STEPS: usize = 25;

struct Player<'a> {
    number: u64,
    random: fastrand::Rng,
    gateway: &'a Gateway,
    caller: Caller,
    history: Vec<Message>,
    /// Whether a history too short to be placed has cost this conversation its earlier files.
    restarted: bool,
}

impl Player<'_> {
    /// Sends a request until it is served. With `loses_connection`, the client drops its first stream and retries.
    async fn complete(&self, messages: &[Message], loses_connection: bool) -> (TurnStream, String) {
        loop {
            let mut stream = self.start_turn(messages, false).await;
            if loses_connection {
                drop(stream);
                stream = self.start_turn(messages, true).await;
            }
            let mut text = String::new();
            let outcome = loop {
                match stream.next().await.unwrap() {
                    Event::Result(outcome) => break outcome,
                    event => event.apply_to(&mut text),
                }
            };
            stream.mark_delivered();
            match outcome.error {
                None if outcome.stop_reason == StopReason::EndTurn => return (stream, text),
                error => assert!(error.as_ref().is_some_and(|error| may_pass(error.code)), "{error:?}"),
            }
        }
    }

    async fn start_turn(&self, messages: &[Message], repeated: bool) -> TurnStream {
        let request = TurnRequest {
            // Most share one scope, as the users of one key do.
            scope: Vec::from_iter(self.number.is_multiple_of(4).then(|| ("user".into(), self.number.to_string()))),
            retry: Retry { body: blake3::hash(format!("{messages:?}").as_bytes()), idempotency_key: None, repeated },
            ..TurnRequest::new(MODEL, Target::ByHistory, messages.to_vec(), Delivery::Whole)
        };
        loop {
            match self.gateway.state.sessions.start_turn(&self.caller, request.clone()).await {
                Ok(stream) => return stream,
                Err(failure) => assert!(may_pass(failure.code), "{failure}"),
            }
            tokio::task::yield_now().await;
        }
    }

    /// Puts a file in a session in a way that no history shows.
    async fn add_file(&mut self, session: &SessionId, reply: &str) {
        let name = format!("from {} after {reply}", self.number);
        let path = format!("/sessions/{session}");
        if self.random.bool() {
            self.gateway.post(&format!("{path}/exec"), json!({"command": [name]})).await.ok();
        } else {
            self.gateway.send("PUT", &format!("{path}/files/{}", name.replace(' ', "%20")), &[], &json!("")).await.ok();
        }
    }

    async fn step(&mut self, step: usize) {
        let exchanges = self.history.len() / 2;
        let mut again = None;
        match self.random.usize(..10) {
            0 => self.history.clear(),
            choice @ (1 | 2) if exchanges > 0 => {
                let from = 2 * self.random.usize(..exchanges);
                again = self.history.drain(from..).next().filter(|_| choice == 1);
            }
            _ => {}
        }
        // Chats open with the same words and get the same replies, which is what tempts a gateway to mix them.
        let is_common = self.history.len() < 4 && self.random.usize(..4) > 0;
        let own = if is_common { "hi".into() } else { format!("from {} at {step}", self.number) };
        self.history.push(again.unwrap_or_else(|| Message::user(own)));

        let is_own = |message: &Message| message.text().starts_with("from ");
        let may_trim = self.history.len() > 3 && is_own(&self.history[self.history.len() - 3]);
        let skipped =
            if may_trim && self.random.usize(..4) == 0 { self.random.usize(1..self.history.len() - 2) } else { 0 };
        let sent = &self.history[skipped..];
        let loses_connection = is_own(&sent[sent.len() - 1]) && self.random.usize(..5) == 0;
        let (stream, text) = self.complete(sent, loses_connection).await;
        let seen = self.gateway.agents.seen(&stream.turn);
        let whole: Vec<String> = self.history.iter().map(Message::text).collect();
        assert!(
            whole.ends_with(&seen.context) && seen.context.len() >= sent.len(),
            "{whole:?} reached the agent as {:?}",
            seen.context
        );
        let prefix = format!("from {} ", self.number);
        assert!(seen.files.iter().all(|file| file.starts_with(&prefix)), "{prefix}saw {:?}", seen.files);
        let earlier = &whole[..whole.len() - 1];
        let is_made_by_history =
            |file: &String| earlier.iter().any(|text| file == text || *file == format!("{prefix}after {text}"));
        assert!(seen.files.iter().all(is_made_by_history), "{whole:?} did not make all of {:?}", seen.files);
        self.restarted = whole.len() > 1 && (self.restarted || seen.context.len() < whole.len());
        let made = earlier.iter().filter(|text| text.starts_with(&prefix));
        let lost: Vec<_> = made.filter(|file| !self.restarted && !seen.files.contains(file)).collect();
        assert!(lost.is_empty(), "{prefix}lost {lost:?} after sending {sent:?}: {seen:?}");
        // A history that was too short to be placed is all that the new session knows, and the client's from here on.
        self.history.drain(..whole.len() - seen.context.len() - (whole.len() - seen.context.len()) % 2);
        if seen.context.len().is_multiple_of(2) {
            self.history.clear();
        } else {
            self.history.push(Message::assistant(text.clone()));
        }
        if self.random.usize(..4) == 0 {
            self.add_file(&stream.session, &text).await;
        }
    }
}

/// Whether a failure only means that the client is to try again.
fn may_pass(code: Code) -> bool {
    matches!(code, Code::SessionBusy | Code::TooManySessions)
}

async fn play(seed: u64) {
    let gateway = Gateway::start("[sessions]\nmax_running = 8").await;
    let players = (0..CLIENTS).map(async |number| {
        let caller = gateway.state.keys.admit(KEY).await.unwrap();
        let random = fastrand::Rng::with_seed(seed * CLIENTS + number);
        let mut player = Player { number, random, gateway: &gateway, caller, history: Vec::new(), restarted: false };
        for step in 0..STEPS {
            player.step(step).await;
        }
    });
    within(futures::future::join_all(players)).await;
    assert_eq!(gateway.agents.turns(), CLIENTS as usize * STEPS, "every turn ran once, with seed {seed}");
    gateway.state.sessions.shut_down(std::future::pending::<()>()).await;
}

#[tokio::test]
async fn an_agent_has_its_clients_own_history_and_files_and_nobody_elses() {
    for seed in 0..4 {
        play(seed).await;
    }
}
