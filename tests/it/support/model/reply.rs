//! What the model is to do with one call.

use std::time::Duration;

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::Call;
use crate::support::within;

/// Steps, played in order. Unless told otherwise it uses 10 tokens in and 5 out.
#[derive(Clone, Debug)]
pub struct Reply {
    pub(super) steps: Vec<Step>,
    pub(super) stop_reason: Option<String>,
    pub(super) usage: Value,
    pub(super) refusal: Option<(u16, String, String)>,
    pub(super) headers: Vec<(String, String)>,
}

#[derive(Clone, Debug)]
pub(super) enum Step {
    Text(String),
    Thinking(String),
    Tool { id: Option<String>, name: String, input: Value },
    Wait(Gate),
    Pause(Duration),
    Cut,
    Error { kind: String, message: String },
}

/// A point in a reply at which the model waits for the test.
#[derive(Clone, Debug, Default)]
pub struct Gate {
    reached: CancellationToken,
    opened: CancellationToken,
}

impl Reply {
    pub fn new() -> Self {
        Self { steps: Vec::new(), stop_reason: None, usage: Value::Null, refusal: None, headers: Vec::new() }
            .usage(10, 5)
            .cache(0, 0)
    }

    pub fn says(text: impl Into<String>) -> Self {
        Self::new().text(text)
    }

    pub fn echo(call: &Call) -> Self {
        Self::says(format!("You said: {}", call.user_text()))
    }

    /// A call of the agent's own Bash tool.
    pub fn bash(command: impl Into<String>) -> Self {
        Self::new().tool("Bash", json!({"command": command.into()}))
    }

    /// An HTTP error, such as `(429, "rate_limit_error", "…")`. Gates and pauses come before it.
    pub fn error(status: u16, kind: &str, message: &str) -> Self {
        Self { refusal: Some((status, kind.into(), message.into())), ..Self::new() }
    }

    /// A header of an `error`.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// One delta. Neighbours share a block.
    pub fn text(self, text: impl Into<String>) -> Self {
        self.step(Step::Text(text.into()))
    }

    pub fn pieces(self, pieces: impl IntoIterator<Item = impl Into<String>>) -> Self {
        pieces.into_iter().fold(self, Self::text)
    }

    pub fn thinking(self, text: impl Into<String>) -> Self {
        self.step(Step::Thinking(text.into()))
    }

    /// A tool use. A client's tool may be named without its `mcp__SERVER__`.
    pub fn tool(self, name: &str, input: Value) -> Self {
        self.step(Step::Tool { id: None, name: name.into(), input })
    }

    pub fn tool_with_id(self, id: &str, name: &str, input: Value) -> Self {
        self.step(Step::Tool { id: Some(id.into()), name: name.into(), input })
    }

    pub fn wait(self, gate: &Gate) -> Self {
        self.step(Step::Wait(gate.clone()))
    }

    pub fn pause(self, time: Duration) -> Self {
        self.step(Step::Pause(time))
    }

    /// Drops the connection here.
    pub fn cut(self) -> Self {
        self.step(Step::Cut)
    }

    /// Ends the stream here with an `error` event, such as `overloaded_error`.
    pub fn error_event(self, kind: &str, message: &str) -> Self {
        self.step(Step::Error { kind: kind.into(), message: message.into() })
    }

    /// Without this it is `tool_use` or `end_turn`, as fits.
    pub fn stop(mut self, reason: &str) -> Self {
        self.stop_reason = Some(reason.into());
        self
    }

    pub fn usage(mut self, input: u64, output: u64) -> Self {
        self.usage["input_tokens"] = input.into();
        self.usage["output_tokens"] = output.into();
        self
    }

    pub fn cache(mut self, read: u64, written: u64) -> Self {
        self.usage["cache_read_input_tokens"] = read.into();
        self.usage["cache_creation_input_tokens"] = written.into();
        self
    }

    fn step(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }
}

/// Lets `Model::push` take one reply as well as several.
impl IntoIterator for Reply {
    type Item = Self;
    type IntoIter = std::iter::Once<Self>;

    fn into_iter(self) -> Self::IntoIter {
        std::iter::once(self)
    }
}

impl Gate {
    pub fn new() -> Self {
        Self::default()
    }

    /// Waits until the model has come to the gate.
    pub async fn reached(&self) {
        within("the model to reach its gate", self.reached.cancelled()).await;
    }

    /// Opens it for good.
    pub fn open(&self) {
        self.opened.cancel();
    }

    pub(super) async fn pass(&self) {
        self.reached.cancel();
        self.opened.cancelled().await;
    }
}
