//! A scripted Anthropic Messages endpoint on loopback.

mod call;
mod reply;
mod wire;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::serve::ListenerExt;
use axum::{Json, Router};
use serde_json::json;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

pub use call::Call;
pub use reply::{Gate, Reply};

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
}

impl Shared {
    fn admit(&self, headers: HeaderMap, body: &[u8]) -> Result<Call, Box<Response>> {
        let refuse = |status, kind, message: &str| {
            self.rejections.lock().unwrap().push(message.to_owned());
            Box::new(wire::error(status, kind, message, &[]))
        };
        if headers.get("x-api-key").is_none_or(|key| key != PROVIDER_KEY) {
            return Err(refuse(401, "authentication_error", "invalid x-api-key"));
        }
        let body = serde_json::from_slice(body).map_err(|e| refuse(400, "invalid_request_error", &e.to_string()))?;
        let call = Call::new(headers, body);
        call.check().map_err(|fault| refuse(400, "invalid_request_error", &fault))?;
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
            let reply = shared.reply_to(&call);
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
    let client = super::Client::new(&model.url(), "");
    let ask =
        |key, messages| client.post("/v1/messages", json!({"messages": messages})).header("x-api-key", key).unchecked();
    let hi = json!({"role": "user", "content": "hi"});
    let call = json!({"role": "assistant", "content": [{"type": "tool_use", "id": "a"}]});
    let result = json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]});
    assert_eq!(ask("wrong", json!([hi])).await.status, 401);
    for messages in [json!([hi, call, hi]), json!([hi, result]), json!([hi, call, result, call, result])] {
        assert_eq!(ask(PROVIDER_KEY, messages).await.status, 400);
    }
    assert_eq!(ask(PROVIDER_KEY, json!([hi, call, result])).await["content"][0]["text"], "You said: hi");
}
