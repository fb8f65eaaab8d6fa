//! A session's MCP servers: they run once, in the runner, and are served as one to the agent and to outside clients.

mod hub;
mod log;
mod pass;
mod relay;
mod routes;
mod server;
mod slot;
mod union;

pub use hub::Hub;
pub use pass::Pass;
pub use relay::{check_origin, relay};
pub use slot::{Slot, knock, sweep};

/// What an agent calls the union.
pub const AGENT_SERVER: &str = "tools";
/// The `Upgrade` that asks for one message a line, as on standard input and output.
pub const STREAM: &str = "mcp";
/// The largest message, either way.
const MAX_MESSAGE_BYTES: usize = 32 << 20;
