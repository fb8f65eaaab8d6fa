//! The typed events of a turn, the same for every agent.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::ToolCall;
use crate::delegation::DelegationEvent;
use crate::failure::Failure;
use crate::id::MessageId;
use crate::money::Usd;

/// The most files that one turn reports as its outputs.
pub const MAX_OUTPUTS: usize = 100;

/// Something that happened in a session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    /// Text that the agent was given: at the start of a turn, or in a message that has reached it while it ran.
    User {
        text: String,
        /// Set for a message that has reached the running turn.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        message_id: Option<MessageId>,
    },
    /// More of the reply. Joined, less what is retracted, these are the reply's whole text.
    Text { text: String },
    /// More of the model's thinking.
    Reasoning { text: String },
    /// The model's stream broke: the last `bytes` of the reply's text are void.
    Retract { bytes: usize },
    /// A model call failed, and is made again after this wait.
    Retry { reason: String, wait_ms: u64 },
    /// The agent is about to run one of its own tools.
    ToolCall { id: String, name: String, input: serde_json::Value },
    /// What one of the agent's own tools gave it.
    ToolResult { id: String, text: String, is_error: bool },
    /// One of the agent's own tools waits to be allowed or denied.
    Approval(Approval),
    /// What became of an approval. No answer in time is a denial by nobody.
    Decision(Decision),
    /// A record of the agent's own, such as a compaction.
    System { subtype: String, text: String },
    /// The agent's process ended though nobody had asked it to. The next turn starts it again.
    AgentExit { code: Option<i32>, signal: Option<i32>, reason: String },
    /// A program in the sandbox asked the gateway for a connection. `reason` says why it got none.
    Connection {
        host: String,
        port: u16,
        allowed: bool,
        address: Option<String>,
        reason: Option<String>,
        /// If the network policy refused it, the line of the profile that would allow it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        remedy: Option<String>,
    },
    /// The turn has written a file to `outputs/`. These come after all of its text.
    Output {
        /// Relative to the workspace.
        path: String,
        size: u64,
        /// Whether a link may be added to the reply's text. It may not if that is JSON, or has been cut off.
        may_link: bool,
    },
    /// A coordinator has used one of its tools on its delegates.
    Delegation(DelegationEvent),
    /// What one model call used.
    Usage(Usage),
    /// A model call has taken the session's budget past this share of its cap.
    Budget { percent: u8, cap: Usd },
    /// The last event of a turn.
    Result(Outcome),
    /// An event of a newer version, during a rolling upgrade.
    #[serde(other)]
    Unknown,
}

/// A tool call that needs someone's word.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Approval {
    /// Letters, digits, `_` and `-`, at most 128.
    pub id: String,
    /// The `id` of the same call's `tool_call` and `tool_result` events, if it has those.
    #[serde(default)]
    pub call_id: Option<String>,
    /// The tool's name.
    pub name: String,
    pub input: serde_json::Value,
}

/// The answer to an approval.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Decision {
    pub id: String,
    pub allow: bool,
    /// What the agent is told of a denial.
    #[serde(default)]
    pub reason: Option<String>,
    /// The name of the key that answered, `link` for a signed link, or `terminal` for the live terminal.
    #[serde(default)]
    pub by: Option<String>,
}

/// How a turn ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Outcome {
    pub stop_reason: StopReason,
    /// The cause, when `stop_reason` is `failed`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Failure>,
    /// The calls that the client must answer, when `stop_reason` is `tool_calls`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<ToolCall>,
    /// Whether one of the agent's own tools ran, or may have. Such a turn is never run again.
    pub acted: bool,
    /// The sum over the turn's model calls.
    pub usage: Usage,
    pub duration_ms: u64,
}

/// Why a turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum StopReason {
    EndTurn,
    MaxTokens,
    StopSequence,
    Refusal,
    /// The agent waits for the results of the client's tools.
    ToolCalls,
    Interrupted,
    // A reason of a newer version is read as this one, because the reply may not be whole.
    #[serde(other)]
    Failed,
}

/// Tokens used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
pub struct Usage {
    /// All input, with what was read from or written to the cache.
    pub input_tokens: u64,
    /// The part of the input that was read from the cache.
    pub cached_tokens: u64,
    /// The part of the input that was written to the cache.
    pub cache_write_tokens: u64,
    /// All output, with the reasoning.
    pub output_tokens: u64,
    pub reasoning_tokens: u64,
}

impl Outcome {
    /// An outcome with nothing but its reason, to be filled in with `..`.
    pub fn new(stop_reason: StopReason) -> Self {
        Self { stop_reason, error: None, calls: Vec::new(), acted: false, usage: Usage::default(), duration_ms: 0 }
    }

    pub fn failed(failure: Failure) -> Self {
        Self { error: Some(failure), ..Self::new(StopReason::Failed) }
    }
}

impl Event {
    /// The subtype of the `system` event with which a turn says why it has not started yet.
    pub const WAITING: &str = "waiting";
    /// The subtype of a `system` event that says how far a clone or a setup has come.
    pub const PREPARING: &str = "preparing";
    /// The subtype of a `system` event whose text is the id of a message that will not be delivered.
    pub const MESSAGE_CANCELLED: &str = "message_cancelled";
    /// The subtype of a `system` event whose text is the name of the session's new profile.
    pub const PROFILE_CHANGED: &str = "profile_changed";
    /// The subtype of a `system` event that names the parameters of sampling that the provider does not accept.
    pub const PARAMETERS_IGNORED: &str = "parameters_ignored";
    /// The subtype of a `system` event whose text is the number of the turn at which the conversation now ends.
    pub const REWOUND: &str = "rewound";
    /// The subtype of the `system` event of a rewind that has left the conversation as it was.
    pub const FILES_REWOUND: &str = "files_rewound";

    pub fn rewound(turn: i64) -> Self {
        Self::System { subtype: Self::REWOUND.into(), text: turn.to_string() }
    }

    /// Says that the client will not answer the calls with which a turn has ended. Only this follows a turn's result.
    pub fn calls_given_up() -> Self {
        Self::System { subtype: "calls_given_up".into(), text: "The open calls were cancelled.".into() }
    }

    /// Whether it tells of something that only the gateway can know, so that a sandbox may not report it.
    pub fn is_gateways_own(&self) -> bool {
        match self {
            Self::Connection { .. } | Self::Delegation(_) | Self::Budget { .. } => true,
            Self::System { subtype, .. } => [
                Self::MESSAGE_CANCELLED,
                Self::PROFILE_CHANGED,
                Self::REWOUND,
                Self::FILES_REWOUND,
                "calls_given_up",
                "deleted",
            ]
            .contains(&subtype.as_str()),
            _ => false,
        }
    }

    /// Takes up to `bytes` off the end of a piece of the reply, and returns how many are left for the pieces before it.
    pub fn retract(piece: &mut String, bytes: usize) -> usize {
        let left = bytes.saturating_sub(piece.len());
        piece.truncate(piece.floor_char_boundary(piece.len().saturating_sub(bytes)));
        left
    }

    /// Applies this event to the reply's text so far.
    pub fn apply_to(&self, reply: &mut String) {
        match self {
            Self::Text { text } => reply.push_str(text),
            Self::Retract { bytes } => _ = Self::retract(reply, *bytes),
            _ => {}
        }
    }
}

impl Usage {
    pub fn total(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(other.cached_tokens);
        self.cache_write_tokens = self.cache_write_tokens.saturating_add(other.cache_write_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.reasoning_tokens = self.reasoning_tokens.saturating_add(other.reasoning_tokens);
    }
}
