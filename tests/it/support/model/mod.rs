//! A scripted Anthropic Messages endpoint on loopback, which refuses what the real one refuses and keeps a prompt cache.

mod call;
mod prompt;
mod reply;
mod rules;
mod signature;
mod wire;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::serve::ListenerExt;
use axum::{Json, Router};
pub use call::Call;
pub use reply::{Gate, Reply};
use serde_json::json;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::signature::{Fault, Signer};
use super::within;

/// The only key that the model accepts.
pub const PROVIDER_KEY: &str = "sk-ant-scripted-0123456789-provider-key";

type Script = Arc<dyn Fn(&Call) -> Reply + Send + Sync>;

/// Answers a call from its queue, else from its script, else with `You said: TEXT`.
///
/// Auxiliary calls (titles and the like) get "ok", take nothing from the queue and show only in `all_calls`. It runs
/// on a thread of its own, so a test may block. Clones are the same model, which ends with the last of them.
#[derive(Clone)]
pub struct Model {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    _server: Arc<DropGuard>,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<VecDeque<Reply>>,
    script: Mutex<Option<Script>>,
    calls: watch::Sender<Vec<Call>>,
    taken: AtomicUsize,
    rejections: Mutex<Vec<String>>,
    cache: Mutex<prompt::Cache>,
    window: Mutex<Option<u64>>,
    reports_counted_usage: AtomicBool,
    takes_no_key: AtomicBool,
    skips_checks: AtomicBool,
}

impl Model {
    pub fn start() -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        let shared = Arc::<Shared>::default();
        let router = Router::new()
            .route("/v1/messages", post(messages))
            .route("/v1/messages/count_tokens", post(count_tokens))
            .layer(DefaultBodyLimit::disable())
            .with_state(shared.clone());
        let stop = CancellationToken::new();
        let server = Arc::new(stop.clone().drop_guard());
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
                stop.run_until_cancelled(axum::serve(listener, router).into_future()).await;
            });
        });
        Self { address, shared, _server: server }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Queues a reply, or an array of them, each for one call.
    pub fn push(&self, replies: impl IntoIterator<Item = Reply>) {
        self.shared.queue.lock().unwrap().extend(replies);
    }

    /// Sets what answers when the queue is empty.
    pub fn script(&self, script: impl Fn(&Call) -> Reply + Send + Sync + 'static) {
        *self.shared.script.lock().unwrap() = Some(Arc::new(script));
    }

    /// From now on a reply's input tokens are those of its call and of the cache, whatever the reply says.
    pub fn report_counted_usage(&self) {
        self.shared.reports_counted_usage.store(true, Ordering::Relaxed);
    }

    /// From now on it is like a local server.
    pub fn take_no_key(&self) {
        self.shared.takes_no_key.store(true, Ordering::Relaxed);
    }

    /// From now on it neither checks a call nor counts its tokens, which would take longer than much of what is timed.
    #[allow(dead_code, reason = "the benchmarks call it")]
    pub fn skip_checks(&self) {
        self.shared.skips_checks.store(true, Ordering::Relaxed);
    }

    /// From now on a call with more tokens is too long.
    pub fn set_window(&self, tokens: u64) {
        *self.shared.window.lock().unwrap() = Some(tokens);
    }

    pub fn window(&self) -> Option<u64> {
        *self.shared.window.lock().unwrap()
    }

    /// The accepted calls so far, without auxiliary ones.
    pub fn calls(&self) -> Vec<Call> {
        self.shared.calls.borrow().iter().filter(|call| !call.is_auxiliary()).cloned().collect()
    }

    pub fn all_calls(&self) -> Vec<Call> {
        self.shared.calls.borrow().clone()
    }

    #[track_caller]
    pub fn last_call(&self) -> Call {
        self.calls().pop().expect("the model has not been called")
    }

    /// The first of `calls` that this method has not given yet, when it comes.
    pub async fn next_call(&self) -> Call {
        let index = self.shared.taken.fetch_add(1, Ordering::Relaxed);
        let nth = |calls: &Vec<Call>| calls.iter().filter(|call| !call.is_auxiliary()).nth(index).cloned();
        let mut calls = self.shared.calls.subscribe();
        let calls = within("a call of the model", calls.wait_for(|calls| nth(calls).is_some())).await.unwrap();
        nth(&calls).unwrap()
    }

    /// Why calls were refused as the real API would refuse them.
    pub fn rejections(&self) -> Vec<String> {
        self.shared.rejections.lock().unwrap().clone()
    }

    /// For a test that expects some. Any that are left fail the test when its gateway is dropped.
    pub fn take_rejections(&self) -> Vec<String> {
        std::mem::take(&mut self.shared.rejections.lock().unwrap())
    }

    pub fn add_rejection(&self, why: &str) {
        self.shared.rejections.lock().unwrap().push(why.to_owned());
    }
}

impl Shared {
    fn admit(&self, headers: HeaderMap, body: &[u8]) -> Result<Call, Box<Response>> {
        let refuse = |status, kind, message: &str, headers: &[(String, String)]| {
            self.rejections.lock().unwrap().push(message.to_owned());
            Box::new(wire::error(status, kind, message, headers))
        };
        let invalid = |message: String| refuse(400, "invalid_request_error", &message, &[]);
        let header = |name| headers.get(name).map(|value| value.to_str().unwrap());
        match (header("x-api-key"), header("authorization").and_then(|value| value.strip_prefix("Bearer "))) {
            (Some(PROVIDER_KEY), None) | (None, Some(PROVIDER_KEY)) => {}
            (None | Some(""), None) if self.takes_no_key.load(Ordering::Relaxed) => {}
            _ => return Err(refuse(401, "authentication_error", "invalid x-api-key", &[])),
        }
        if body.len() > 32_000_000 {
            return Err(refuse(413, "request_too_large", "Request exceeds the maximum size", &[]));
        }
        let mut call = Call::new(headers, serde_json::from_slice(body).map_err(|error| invalid(error.to_string()))?);
        if self.skips_checks.load(Ordering::Relaxed) {
            return Ok(call);
        }
        let prompt = prompt::blocks_of(&call.body);
        rules::check_dialogue(&call).map_err(invalid)?;
        if !call.is_translated() {
            rules::check_anthropic(&call, &prompt).map_err(invalid)?;
            let wrong = "Invalid `signature` in `thinking` block.";
            call.signer = Signer::after(&prompt, call.model()).map_err(|fault| match fault {
                Fault::Forged => invalid(wrong.to_owned()),
                Fault::Mismatch => {
                    let header = ("anthropic-thinking-prefix-mismatch".to_owned(), "true".to_owned());
                    let message = format!("{wrong} The block is bound to a different conversation.");
                    refuse(400, "invalid_request_error", &message, &[header])
                }
            })?;
        }
        let tokens: u64 = prompt.iter().map(prompt::Block::tokens).sum();
        if let Some(window) = self.window.lock().unwrap().filter(|window| tokens > *window) {
            return Err(invalid(format!("prompt is too long: {tokens} tokens > {window} maximum")));
        }
        call.tokens = self.cache.lock().unwrap().account(&call.body, &prompt);
        Ok(call)
    }

    fn reply_to(&self, call: &Call) -> Reply {
        if call.is_auxiliary() {
            return Reply::says("ok");
        }
        let queued = self.queue.lock().unwrap().pop_front();
        let script = self.script.lock().unwrap().clone();
        queued.or_else(|| script.map(|script| script(call))).unwrap_or_else(|| Reply::echo(call))
    }
}

async fn messages(State(shared): State<Arc<Shared>>, headers: HeaderMap, body: Bytes) -> Response {
    match shared.admit(headers, &body) {
        Ok(call) => {
            let mut reply = shared.reply_to(&call);
            if shared.reports_counted_usage.load(Ordering::Relaxed) {
                let prompt::InputTokens { total, read, written } = call.tokens;
                reply = reply.usage(total - read - written, 5).cache(read, written);
            }
            shared.calls.send_modify(|calls| calls.push(call.clone()));
            wire::respond(call, reply).await
        }
        Err(refusal) => *refusal,
    }
}

async fn count_tokens(State(shared): State<Arc<Shared>>, headers: HeaderMap, body: Bytes) -> Response {
    match shared.admit(headers, &body) {
        Ok(_) => Json(json!({"input_tokens": body.len() / 4})).into_response(),
        Err(refusal) => *refusal,
    }
}

#[tokio::test]
async fn the_model_refuses_what_the_real_api_refuses() {
    let model = Model::start();
    let client = super::Client::new(&model.url(), PROVIDER_KEY);
    let ask = |messages, system: &str| {
        let body = json!({"model": "m", "system": system, "messages": messages, "thinking": {"type": "adaptive"}});
        client.post("/v1/messages", body).unchecked()
    };
    let hi = json!({"role": "user", "content": "hi"});
    assert_eq!(ask(json!([hi]), "s").header("x-api-key", PROVIDER_KEY).await.status, 401);
    let call = json!({"role": "assistant", "content": [{"type": "tool_use", "id": "a", "input": {}}]});
    let result = json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]});
    let system = json!({"role": "system", "content": "Rhyme."});
    for messages in
        [json!([hi, call, hi]), json!([hi, result]), json!([hi, call, result, call, result]), json!([hi, system, hi])]
    {
        assert_eq!(ask(messages, "s").await.status, 400);
    }

    model.push(Reply::new().thinking("1").text("a").thinking("2").text("b").thinking("3").text("c"));
    let said = ask(json!([hi]), "s").await["content"].clone();
    for (order, system, status) in [
        (&[0, 1, 2, 3, 4, 5][..], "s", 200),
        (&[1, 2, 3, 4, 5], "s", 200),
        (&[0, 1, 2, 3, 4, 5], "another", 400),
        (&[0, 2, 1, 3, 4, 5], "s", 400),
        (&[0, 1, 3, 4, 5], "s", 400),
    ] {
        let content: Vec<_> = order.iter().map(|&at| &said[at]).collect();
        assert_eq!(
            ask(json!([hi, {"role": "assistant", "content": content}, hi]), system).await.status,
            status,
            "{order:?}"
        );
    }
}
