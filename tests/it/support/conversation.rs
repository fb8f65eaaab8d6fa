//! A chat that keeps its history as a client does.

use serde_json::{Value, json};

use super::{Client, Request, Response};

/// Clone it to branch, and change `messages` to edit, regenerate or trim.
#[derive(Clone)]
pub struct Conversation {
    pub messages: Vec<Value>,
    /// The other fields of each request.
    pub fields: Value,
    headers: Vec<(String, String)>,
    client: Client,
}

impl Conversation {
    pub(super) fn new(client: Client, model: &str) -> Self {
        Self { messages: Vec::new(), fields: json!({"model": model}), headers: Vec::new(), client }
    }

    pub fn field(mut self, name: &str, value: Value) -> Self {
        self.fields[name] = value;
        self
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    pub fn system(mut self, text: &str) -> Self {
        self.add("system", text);
        self
    }

    /// Sends its next requests to another gateway.
    pub fn through(&mut self, client: &Client) -> &mut Self {
        self.client = client.clone();
        self
    }

    pub fn add(&mut self, role: &str, content: impl Into<Value>) -> &mut Self {
        self.messages.push(json!({"role": role, "content": content.into()}));
        self
    }

    /// Adds the result of one of a reply's `tool_calls`.
    pub fn answer(&mut self, call: &Value, content: impl Into<Value>) -> &mut Self {
        self.messages.push(json!({"role": "tool", "tool_call_id": call["id"], "content": content.into()}));
        self
    }

    /// One turn that must succeed.
    pub async fn say(&mut self, content: impl Into<Value>) -> Response {
        self.add("user", content).send().await.ok()
    }

    pub async fn say_streamed(&mut self, content: impl Into<Value>) -> Response {
        let reply = self.ask(content).streamed().await.ok();
        self.keep(&reply);
        reply
    }

    /// Adds a user message and gives the request, unsent. `keep` its reply to go on.
    pub fn ask(&mut self, content: impl Into<Value>) -> Request {
        self.add("user", content).request()
    }

    /// Sends the history as it is, and keeps the reply unless it is an error.
    pub async fn send(&mut self) -> Response {
        let reply = self.request().await;
        if reply.is_ok() {
            self.keep(&reply);
        }
        reply
    }

    pub fn request(&self) -> Request {
        let mut body = self.fields.clone();
        body["messages"] = self.messages.clone().into();
        self.headers.iter().fold(self.client.chat(body), |request, (name, value)| request.header(name, value))
    }

    #[track_caller]
    pub fn keep(&mut self, reply: &Response) {
        self.messages.push(reply.message().clone());
    }

    /// Adds the text that a stream had before it was interrupted.
    pub fn keep_part(&mut self, text: &str, end: &Response) {
        assert_eq!(end.code(), Some("turn_interrupted"));
        self.add("assistant", text);
    }
}
