//! A collector of traces, whose input is decoded with OpenTelemetry's own definitions.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::HeaderMap;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::cache;

pub struct Collector {
    pub url: String,
    requests: Arc<Mutex<Vec<(HeaderMap, Bytes)>>>,
    _server: AbortOnDropHandle<()>,
}

impl Collector {
    pub async fn start() -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let received = requests.clone();
        let receive = async move |headers: HeaderMap, body: Bytes| received.lock().unwrap().push((headers, body));
        let router = axum::Router::new().route("/v1/traces", axum::routing::post(receive));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = tokio::spawn(async { axum::serve(listener, router).await.unwrap() });
        Self { url, requests, _server: AbortOnDropHandle::new(server) }
    }

    pub fn headers(&self) -> Vec<HeaderMap> {
        self.requests.lock().unwrap().iter().map(|(headers, _)| headers.clone()).collect()
    }

    /// The bodies of all requests.
    pub fn bytes(&self) -> Vec<u8> {
        self.requests.lock().unwrap().iter().flat_map(|(_, body)| body.to_vec()).collect()
    }

    /// In the order of their starts, as `tests/traces/decode.py` describes them.
    pub fn spans(&self) -> Vec<Value> {
        let mut decode = Command::new(cache().join("traces/bin/python"));
        decode.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/traces/decode.py"));
        let child = decode.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.expect("the decoder of traces is missing; `tests/traces/setup` installs it");
        child.stdin.take().unwrap().write_all(&self.bytes()).unwrap();
        serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap()
    }
}
