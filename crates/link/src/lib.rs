//! The link: the one byte stream between the gateway and a runner.
//!
//! `yamux` divides the stream into substreams, and each substream is an HTTP/1.1 connection. Each end serves an axum
//! router and has a client for the other: [`RunnerClient`] has a method for each of the runner's routes, and
//! [`GatewayClient`] for each of the gateway's.
//!
//! A request that fails is answered with a status of 400 or more and a [`Failure`](moorage_protocol::failure::Failure).
//! Only `/model` differs: its errors have the provider's shape.

mod buffered;
mod gateway_client;
mod lend;
mod mux;
mod runner_client;
pub mod stdio;
pub mod tunnel;
mod upgrade;
pub mod websocket;

pub use gateway_client::GatewayClient;
pub use mux::{Error, MAX_MCP_EXCHANGES, MAX_PORT_CONNECTIONS, MAX_TUNNELS};
pub use runner_client::{FileContent, PortConnection, RunnerClient};
pub use upgrade::{splice, switch_to, upgrade_request};
