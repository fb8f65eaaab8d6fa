//! Requests to the gateway.

use futures::future::BoxFuture;
use reqwest::Method;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;

use super::{Conversation, Frames, Response, within};

pub(super) const CHAT: &str = "/v1/chat/completions";

/// A base URL and a key. A `Gateway` derefs to the admin's.
#[derive(Clone)]
pub struct Client {
    /// `http://ADDR`, without `/v1`.
    pub url: String,
    pub key: String,
    pub http: reqwest::Client,
}

/// Await it for the whole answer, or call `stream`. It borrows nothing, so `tokio::spawn(request.send())` works.
#[must_use]
#[derive(Clone)]
pub struct Request {
    client: Client,
    method: Method,
    path: String,
    headers: HeaderMap,
    json: Option<Value>,
    bytes: Option<Vec<u8>>,
    checked: bool,
}

impl Client {
    pub fn new(url: &str, key: &str) -> Self {
        #[expect(deprecated, reason = "reqwest wants a provider, though this client speaks no TLS")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self { url: url.into(), key: key.into(), http }
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { key: key.into(), ..self.clone() }
    }

    pub fn request(&self, method: Method, path: &str) -> Request {
        let (client, path) = (self.clone(), path.into());
        Request { client, method, path, headers: HeaderMap::new(), json: None, bytes: None, checked: true }
            .header("authorization", format!("Bearer {}", self.key))
    }

    pub fn get(&self, path: &str) -> Request {
        self.request(Method::GET, path)
    }

    pub fn post(&self, path: &str, body: Value) -> Request {
        Request { json: Some(body), ..self.request(Method::POST, path) }.header("content-type", "application/json")
    }

    pub fn put(&self, path: &str, body: impl Into<Vec<u8>>) -> Request {
        self.request(Method::PUT, path).bytes(body)
    }

    pub fn delete(&self, path: &str) -> Request {
        self.request(Method::DELETE, path)
    }

    pub fn chat(&self, body: Value) -> Request {
        self.post(CHAT, body)
    }

    pub fn conversation(&self, model: &str) -> Conversation {
        Conversation::new(self.clone(), model)
    }
}

impl Request {
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.headers.insert(name.parse::<HeaderName>().unwrap(), HeaderValue::from_bytes(value.as_ref()).unwrap());
        self
    }

    pub fn without_header(mut self, name: &str) -> Self {
        self.headers.remove(name);
        self
    }

    pub fn key(self, key: &str) -> Self {
        self.header("authorization", format!("Bearer {key}"))
    }

    pub fn session(self, id_or_name: &str) -> Self {
        self.header("x-session-id", id_or_name)
    }

    /// Marks it as the SDKs mark a retry.
    pub fn retried(self) -> Self {
        self.header("x-stainless-retry-count", "1")
    }

    /// Sends these bytes in place of JSON.
    pub fn bytes(self, body: impl Into<Vec<u8>>) -> Self {
        Self { json: None, bytes: Some(body.into()), ..self }
    }

    /// Leaves out the checks against the specification, for measurements.
    pub fn unchecked(self) -> Self {
        Self { checked: false, ..self }
    }

    pub async fn send(self) -> Response {
        self.try_send().await.unwrap()
    }

    /// For when the gateway may be dead.
    pub async fn try_send(self) -> reqwest::Result<Response> {
        let (method, path, checked) = (self.method.clone(), self.path.clone(), self.checked);
        let response = Response::read(self.raw().await?).await?;
        if checked {
            response.check(&method, &path);
        }
        Ok(response)
    }

    /// Sets `"stream": true` in a JSON body, and waits for the headers, whatever their status.
    pub async fn stream(self) -> Frames {
        self.try_stream().await.unwrap()
    }

    pub async fn try_stream(mut self) -> reqwest::Result<Frames> {
        if let Some(body) = &mut self.json {
            body["stream"] = true.into();
        }
        let (path, checked) = (self.path.clone(), self.checked);
        Frames::open(self.raw().await?, &path, checked).await
    }

    /// A stream read to its end and added up.
    pub async fn streamed(self) -> Response {
        self.stream().await.finish().await
    }

    pub async fn raw(self) -> reqwest::Result<reqwest::Response> {
        let what = format!("{} {}", self.method, self.path);
        let body = self.json.map(|json| json.to_string().into_bytes()).or(self.bytes).unwrap_or_default();
        let request = self.client.http.request(self.method, self.client.url + &self.path);
        within(&what, request.headers(self.headers).body(body).send()).await
    }
}

impl IntoFuture for Request {
    type Output = Response;
    type IntoFuture = BoxFuture<'static, Response>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}
