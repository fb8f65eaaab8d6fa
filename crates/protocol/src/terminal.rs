//! The text messages of the WebSockets that carry a terminal. Their binary messages are the terminal's bytes.

use serde::{Deserialize, Serialize};

/// How many prompts of one viewer may wait behind the one that is running.
pub const MAX_WAITING_PROMPTS: usize = 16;

/// A terminal's size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Resize {
    pub cols: u16,
    pub rows: u16,
}

/// From the runner: a viewer has entered this at the agent's terminal, and the gateway is to start a turn with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TypedPrompt {
    pub text: String,
    /// The model that the viewer has chosen in the agent's own menu.
    #[serde(default)]
    pub model: Option<String>,
}

/// To the runner of an agent's terminal.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum TerminalControl {
    Resize(Resize),
    /// The turn of the oldest [`TypedPrompt`] that is unanswered has ended, or was refused.
    PromptEnd {
        // Without this, a message of a newer version would pass for one whose `failure` is missing.
        #[serde(deserialize_with = "Option::deserialize")]
        failure: Option<String>,
    },
}

/// A client's first message for a program that runs in a terminal of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TtyStart {
    #[serde(flatten)]
    pub size: Resize,
    /// The program and its arguments. Without one, it is bash, or else sh.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
    /// The value of `TERM`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub term: Option<String>,
}

/// Each of that client's later text messages.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum TtyControl {
    Resize(Resize),
    Signal { signal: TtySignal },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum TtySignal {
    Hup,
    Int,
    Quit,
    Kill,
    Term,
}

/// The last message to that client.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TtyExit {
    /// As a shell reports it: 127 if there is no such program, 128 + N after signal N.
    pub exit_code: i32,
}
