//! The tools with which a coordinator works with its delegates. The runner offers them to the agent as an MCP server,
//! and passes each call to the gateway.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The name of that server.
pub const SERVER: &str = "delegates";
/// The gateway's route on the link. It takes a [`DelegationCall`] and returns the text of its result.
pub const ROUTE: &str = "/delegates";

crate::define_id!(
    /// Names a call of one of the tools. A call that is sent again after the link has dropped keeps its id.
    CallId,
    "call_"
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DelegationTool {
    pub name: String,
    pub description: String,
    /// The JSON Schema of its arguments.
    pub schema: Map<String, Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DelegationCall {
    pub id: CallId,
    pub tool: String,
    pub arguments: Map<String, Value>,
}

/// What a coordinator has done with its delegates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct DelegationEvent {
    /// Names the call of the tool. A call that a restart of the gateway has cut short may be recorded twice.
    pub call: String,
    pub action: DelegationAction,
    /// The ids of the sessions. Only a wait has more than one.
    pub delegates: Vec<String>,
    /// The task, the message, or the result of the merge.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum DelegationAction {
    Started,
    /// A delegate that was stopped is started again for a message.
    Resumed,
    Sent,
    /// A wait has begun.
    Waiting,
    Waited,
    Interrupted,
    Stopped,
    Merged,
    /// An action of a newer version.
    #[serde(other)]
    Unknown,
}
