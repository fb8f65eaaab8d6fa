//! A gateway in this process, which is called through its router.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{HeaderMap, Request, Response};
use moorage::api::AppState;
use moorage::config::Config;
use moorage::store::Store;
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::fake_agent::FakeAgents;
use crate::postgres;

pub const KEY: &str = "key";
pub const MODEL: &str = "claude-code";
const CONFIG: &str = "[providers.anthropic]\napi_key = 'unused'\n[agents.claude-code]\npath = '/bin/sh'\n";

pub struct Gateway {
    pub agents: FakeAgents,
    pub state: AppState,
    router: Router,
    dir: tempfile::TempDir,
    /// Set if the store is on PostgreSQL.
    pub database: Option<postgres::Database>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
    /// Null if the body is not JSON.
    pub json: Value,
}

/// A client's history.
#[derive(Clone, Default)]
pub struct Chat(pub Vec<Value>);

impl Gateway {
    pub async fn start(config: &str) -> Self {
        Self::with_agents(config, FakeAgents::new()).await
    }

    pub async fn with_agents(config: &str, agents: FakeAgents) -> Self {
        #[expect(deprecated, reason = "reqwest wants a provider, though no test here speaks TLS")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let dir = tempfile::tempdir().unwrap();
        let mut config = Config::parse(&format!("{CONFIG}{config}"), Path::new("/"), &|_| None).unwrap();
        let database = postgres::is_default().then(postgres::Database::new);
        config.database = database.as_ref().map(|it| moorage::config::Database::parse(&it.url).unwrap());
        let store = Store::open_configured(&config, dir.path()).await.unwrap();
        let backend = Arc::new(agents.clone());
        let state = moorage::app::open(
            Arc::new(config),
            dir.path(),
            store,
            moorage::cluster::Cluster::alone(),
            &KEY.into(),
            backend,
        )
        .await
        .unwrap();
        Self { agents, router: moorage::api::router(state.clone()), state, dir, database }
    }

    /// Returns as soon as there are headers. The request does not borrow the gateway, so it can be spawned.
    pub fn open(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &Value,
    ) -> impl Future<Output = Response<Body>> + use<> {
        let mut request = Request::builder().method(method).uri(path);
        if headers.iter().all(|(name, _)| *name != "authorization") {
            request = request.header("authorization", format!("Bearer {KEY}"));
        }
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let response = self.router.clone().oneshot(request.body(Body::from(body.to_string())).unwrap());
        async { within(response).await.unwrap() }
    }

    pub fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &Value,
    ) -> impl Future<Output = Reply> + use<> {
        let response = self.open(method, path, headers, body);
        async { Reply::read(response.await).await }
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &[], &Value::Null).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        self.send("POST", path, &[], &body).await
    }

    pub async fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, &[], &Value::Null).await
    }

    /// Sends a message after the chat's history, and adds it and any reply to that history.
    pub async fn say(&self, chat: &mut Chat, text: &str) -> Reply {
        chat.0.push(json!({"role": "user", "content": text}));
        let reply = self.post("/v1/chat/completions", json!({"model": MODEL, "messages": chat.0})).await;
        chat.0.extend(reply.json["choices"][0].get("message").cloned());
        reply
    }

    /// Sends one message to a session by its id or name.
    pub fn say_to(&self, session: &str, text: &str, stream: bool) -> impl Future<Output = Response<Body>> + use<> {
        let body = json!({"model": MODEL, "stream": stream, "messages": [{"role": "user", "content": text}]});
        self.open("POST", "/v1/chat/completions", &[("x-session-id", session)], &body)
    }

    pub async fn sessions(&self) -> Vec<Value> {
        self.get("/sessions").await.json["data"].as_array().unwrap().clone()
    }

    /// Waits until a session has stored an event of this type.
    pub async fn wait_for_event(&self, session: &str, kind: &str) {
        let events = self.open("GET", &format!("/sessions/{session}/events"), &[], &Value::Null).await;
        let mut chunks = events.into_body().into_data_stream();
        let wanted = format!("event: {kind}\n");
        while !String::from_utf8_lossy(&within(futures::StreamExt::next(&mut chunks)).await.unwrap().unwrap())
            .contains(&wanted)
        {}
    }

    pub fn data_dir(&self) -> &Path {
        self.dir.path()
    }

    /// The files of the data directory that have this text. A dump stands for a PostgreSQL database.
    pub fn files_with(&self, text: &str) -> Vec<PathBuf> {
        if let Some(database) = &self.database {
            std::fs::write(self.data_dir().join("dump.sql"), database.dump()).unwrap();
        }
        let has_text = |path: &PathBuf| memchr::memmem::find(&std::fs::read(path).unwrap(), text.as_bytes()).is_some();
        files_below(self.data_dir()).into_iter().filter(has_text).collect()
    }
}

impl Reply {
    pub async fn read(response: Response<Body>) -> Self {
        let (head, body) = response.into_parts();
        let text = String::from_utf8(within(axum::body::to_bytes(body, usize::MAX)).await.unwrap().to_vec()).unwrap();
        let json = serde_json::from_str(&text).unwrap_or_default();
        Self { status: head.status.as_u16(), headers: head.headers, text, json }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.status < 300, "{self:?}");
        self
    }

    #[track_caller]
    pub fn assert_fails(&self, status: u16, code: &str) {
        assert_eq!((self.status, self.json["error"]["code"].as_str()), (status, Some(code)), "{}", self.text);
    }

    pub fn session(&self) -> String {
        self.headers["x-session-id"].to_str().unwrap().to_owned()
    }

    pub fn id(&self) -> &str {
        self.json["id"].as_str().unwrap()
    }
}

pub fn files_below(directory: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

/// Fails the test if `future` hangs.
pub async fn within<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(90), future).await.expect("it hangs")
}

/// Asks until `probe` is true, for what announces itself with no event.
pub async fn eventually(mut probe: impl AsyncFnMut() -> bool) {
    within(async {
        while !probe().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}
