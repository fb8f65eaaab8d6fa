//! What a runner says of its MCP servers.

use serde::{Deserialize, Serialize};

use crate::failure::{Code, Failure};
use crate::logs::Logs;

/// The most lines that are kept of a server's standard error, and the most bytes of each.
pub const MAX_LOG_LINES: usize = 200;
pub const MAX_LOG_LINE_BYTES: usize = 2000;

/// Which status is wanted.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams))]
#[cfg_attr(feature = "openapi", into_params(parameter_in = Query))]
pub struct StatusQuery {
    /// Waits, for 25 seconds at most, until `revision` differs from this number.
    pub after: Option<u64>,
    /// How many of the last lines of each server's standard error to give: none unless given, 200 at most.
    pub tail: Option<usize>,
}

/// A session's MCP servers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[cfg_attr(feature = "openapi", schema(as = McpServers))]
pub struct McpStatus {
    /// Whether the sandbox runs. If not, the servers are as they were when it stopped.
    pub running: bool,
    /// Changes when a server starts, ends or changes its tools.
    pub revision: u64,
    pub servers: Vec<ServerStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[cfg_attr(feature = "openapi", schema(as = McpServer))]
pub struct ServerStatus {
    pub name: String,
    pub state: ServerState,
    /// How many tools it has.
    pub tools: usize,
    /// Why it failed, with its last output.
    pub error: Option<String>,
    pub log: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", schema(as = McpServerState))]
pub enum ServerState {
    Starting,
    Ready,
    Failed,
    /// A state of a newer version.
    #[serde(other)]
    Unknown,
}

impl StatusQuery {
    /// What to ask for in order to keep it.
    pub const ALL: Self = Self { after: None, tail: Some(MAX_LOG_LINES) };

    pub fn path(self) -> String {
        let after = self.after.map(|revision| format!("&after={revision}")).unwrap_or_default();
        format!("/mcp/servers?tail={}{after}", self.tail.unwrap_or(0))
    }
}

impl McpStatus {
    pub fn into_logs(mut self, server: &str) -> Result<Logs, Failure> {
        if let Some(found) = self.servers.iter_mut().find(|found| found.name == server) {
            return Ok(Logs { lines: std::mem::take(&mut found.log) });
        }
        let names: Vec<_> = self.servers.into_iter().map(|server| server.name).collect();
        let known = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        let message = format!("This session has no log of an MCP server `{server:.100}`. It has: {known}.");
        Err(Failure::new(Code::NotFound, message).at("server"))
    }

    /// Cuts each log to `tail` lines, and leaves nothing that a terminal would act on.
    pub fn tidy(mut self, tail: usize) -> Self {
        for server in &mut self.servers {
            server.log.drain(..server.log.len().saturating_sub(tail.min(MAX_LOG_LINES)));
            for line in server.log.iter_mut().chain([&mut server.name]) {
                line.retain(|c| c == '\t' || !c.is_control());
            }
            server.error.iter_mut().for_each(|error| error.retain(|c| c == '\n' || !c.is_control()));
        }
        self
    }
}
