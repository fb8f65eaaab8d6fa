//! The bodies that cross the link.
//!
//! In a rolling upgrade, a runner may be older or newer than its gateway. So a new field needs a default, and each enum
//! that a runner sends has a variant for the names that this version does not know. The enums in a gateway's requests
//! have none, because a runner must not guess what it is to do. It refuses such a request and goes on running.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::catalog::{Driver, Protocol};
use crate::delegation::DelegationTool;
use crate::id::{MessageId, TurnId};
pub use crate::logs::Logs;
use crate::mcp::{ServerRules, Servers};
use crate::profile_files::ProfileFiles;
use crate::secrets::SandboxSecrets;
use crate::turn::{Event, Message, Settings};

/// On `/model`, the header of a refusal that is the gateway's and not the provider's. It has the failure's code.
pub const GATEWAY_FAILURE_HEADER: &str = "x-moorage-failure";

/// The longest line of the journal. The runner cuts or divides events to fit.
pub const MAX_ENTRY_BYTES: usize = 4 << 20;

/// The largest [`StartTurn`], history included.
pub const MAX_START_TURN_BYTES: usize = 256 << 20;

/// What a runner says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: String,
    /// The last turn that it accepted, running or not.
    pub last_turn: Option<TurnId>,
    /// The turns before that one, as far as it remembers them.
    #[serde(default)]
    pub earlier_turns: Vec<TurnId>,
}

impl Hello {
    /// Whether this turn has reached the runner.
    pub fn knows(&self, turn: &TurnId) -> bool {
        self.last_turn.iter().chain(&self.earlier_turns).any(|known| known == turn)
    }
}

/// The agent of a session: what stays the same from turn to turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Agent {
    pub driver: Driver,
    /// The program's path inside the sandbox. The shell has none: it takes bash, or else sh.
    #[serde(default)]
    pub program: Option<String>,
    /// The rest of the command of a user's own agent.
    #[serde(default)]
    pub arguments: Vec<String>,
    #[serde(default)]
    pub provider: Option<Upstream>,
    /// The only tools of its own that the agent has; none means all.
    #[serde(default)]
    pub allow_tools: Option<Vec<String>>,
    #[serde(default)]
    pub deny_tools: Vec<String>,
    /// The profile's instructions and skills.
    #[serde(default)]
    pub files: Arc<ProfileFiles>,
    /// Variables added to the agent's environment.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// If set, each call of its own tools waits for a decision, for this many milliseconds at most.
    #[serde(default)]
    pub approval_ms: Option<u64>,
    #[serde(default)]
    pub transport: Transport,
    /// The settings with which the agent is started ahead of a turn.
    #[serde(default)]
    pub settings: Settings,
    /// The MCP servers. They start at once, and only the first [`Agent`] that a runner gets decides which.
    #[serde(default)]
    pub mcp: Servers,
    /// A coordinator's tools, which are offered as one more of those servers.
    #[serde(default)]
    pub delegation_tools: Vec<DelegationTool>,
    /// By the name of the server.
    #[serde(default)]
    pub mcp_rules: BTreeMap<String, ServerRules>,
    #[serde(default)]
    pub secrets: Option<SandboxSecrets>,
    /// Whether the sandbox's programs are pointed at the gateway's proxy.
    #[serde(default)]
    pub proxy: bool,
    /// Whether that proxy refuses every host.
    #[serde(default)]
    pub offline: bool,
}

impl Agent {
    /// A shell with nothing set. It starts only if it is given a turn.
    pub fn shell() -> Self {
        Self {
            driver: Driver::Shell,
            program: None,
            arguments: Vec::new(),
            provider: None,
            allow_tools: None,
            deny_tools: Vec::new(),
            files: Arc::default(),
            env: BTreeMap::new(),
            approval_ms: None,
            transport: Transport::default(),
            settings: Settings::default(),
            mcp: Servers::default(),
            delegation_tools: Vec::new(),
            mcp_rules: BTreeMap::new(),
            secrets: None,
            proxy: false,
            offline: false,
        }
    }
}

/// What a runner may know of the provider behind the model proxy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Upstream {
    pub name: String,
    pub protocol: Protocol,
    /// Whether it may search or fetch for the agent.
    pub tools: bool,
    /// Whether it is a server that takes no key, such as a local one.
    pub is_keyless: bool,
    pub context_window: Option<u64>,
    pub max_output_tokens: Option<u64>,
    /// How long a call that keeps failing is tried again.
    pub patience_ms: u64,
    /// How long it may be silent before its stream counts as broken.
    pub idle_timeout_ms: u64,
}

impl Default for Upstream {
    fn default() -> Self {
        Self {
            name: Protocol::Anthropic.name().into(),
            protocol: Protocol::Anthropic,
            tools: false,
            is_keyless: false,
            context_window: None,
            max_output_tokens: None,
            patience_ms: 10 * 60 * 1000,
            idle_timeout_ms: 5 * 60 * 1000,
        }
    }
}

/// How the runner talks to Claude Code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// A terminal, to which a person can attach.
    #[default]
    Pty,
    /// `stream-json` on pipes, which is quicker.
    Pipes,
}

/// A turn for the agent to run.
///
/// The gateway's record decides what the agent remembers. `after` names the point to go on from, which is not always
/// the last turn that the agent ran: a client may have edited its history, or the home may be a copy made for a fork.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StartTurn {
    /// A request whose id was accepted before is accepted again and does nothing.
    pub id: TurnId,
    /// The turn at whose end the agent's context must stand; none means an empty context.
    pub after: Option<TurnId>,
    /// The end of that turn's reply that the client never got, and that the agent is to forget.
    #[serde(default)]
    pub unseen: String,
    /// The messages between `after` and the new ones, which the agent did not take part in or has lost.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Message>,
    /// The new messages: results for the open calls of the client's tools, then user messages. Never empty.
    pub input: Vec<Message>,
    pub settings: Settings,
    /// Whether a client is sent the text as it comes, so that none can be taken back.
    #[serde(default)]
    pub is_streamed: bool,
    /// Whether a viewer has typed it at the terminal. It then has the system text and effort of the last turn that was
    /// not typed, if the runner has had one.
    #[serde(default)]
    pub is_typed: bool,
    /// Set if waiting messages have started the turn. The runner then reports this one as it does a [`Steer`].
    #[serde(default)]
    pub message_id: Option<MessageId>,
}

/// A message for the running turn's next model call.
///
/// When the turn takes it, the journal gets an [`Event::User`] with its id. The call waits until the gateway has stored
/// that entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Steer {
    pub id: MessageId,
    pub messages: Vec<Message>,
}

/// A runner's answer to a [`StartTurn`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StartTurnResult {
    /// The journal will have the turn's events, and then exactly one result, whatever goes wrong.
    Accepted,
    /// The runner has no context for `after`. Nothing ran; send the request again with an earlier `after` and a `history`.
    // An answer of a newer version is read as this one, which is safe because no turn is accepted twice.
    #[serde(other)]
    NeedsHistory,
}

/// When a runner is to freeze its sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Freeze {
    /// Once the sandbox's processes have been quiet for this long.
    pub quiet_ms: u64,
    /// After this long at the latest, whatever they do.
    pub patience_ms: u64,
}

/// One numbered event. A runner counts from 1.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JournalEntry {
    pub number: u64,
    /// None for what happens between turns.
    pub turn: Option<TurnId>,
    pub event: Event,
}

/// A command to run in the workspace, without a shell.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Exec {
    /// The program and its arguments.
    #[cfg_attr(feature = "openapi", schema(min_items = 1))]
    pub command: Vec<String>,
    /// Its standard input, as text.
    #[serde(default)]
    pub stdin: Option<String>,
    /// Its standard input as base64, in place of `stdin`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stdin_base64: Option<String>,
    /// Seconds after which it is killed: 600 unless given, and 3,600 at most.
    #[serde(default)]
    #[cfg_attr(feature = "openapi", schema(minimum = 1, maximum = 3600))]
    pub timeout: Option<u64>,
}

/// What a command did.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Executed {
    /// As a shell reports it: 127 if there is no such program, 128 + N after signal N.
    pub exit_code: i32,
    /// As text. Bytes that are not UTF-8 are replaced with U+FFFD, and `stdout_base64` is then present.
    pub stdout: String,
    pub stderr: String,
    /// The exact bytes, if they are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stdout_base64: Option<String>,
    /// The exact bytes, if they are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stderr_base64: Option<String>,
    /// Whether output beyond 1 MiB a stream was dropped.
    pub truncated: bool,
    pub timed_out: bool,
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::delegation::DelegationAction;
    use crate::failure::{Code, Failure};
    use crate::files::FileKind;
    use crate::mcp::ServerState;
    use crate::turn::StopReason;

    #[test]
    fn a_name_of_a_newer_version_is_read_but_a_broken_event_is_not() {
        let new = || json!("from_the_future");
        assert_eq!(from_value::<Event>(json!({"type": new(), "more": [1]})).unwrap(), Event::Unknown);
        let failure = from_value::<Failure>(json!({"code": new(), "message": "Why."})).unwrap();
        assert_eq!(failure, Failure::new(Code::Unknown, "Why."));
        assert_eq!(from_value::<StopReason>(new()).unwrap(), StopReason::Failed);
        assert_eq!(from_value::<StartTurnResult>(new()).unwrap(), StartTurnResult::NeedsHistory);
        assert_eq!(from_value::<FileKind>(new()).unwrap(), FileKind::Other);
        assert_eq!(from_value::<ServerState>(new()).unwrap(), ServerState::Unknown);
        assert_eq!(from_value::<DelegationAction>(new()).unwrap(), DelegationAction::Unknown);
        assert!(from_value::<Event>(json!({"type": "text"})).is_err());
    }
}
