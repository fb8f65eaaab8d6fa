//! Agents that speak the Agent Client Protocol.
//!
//! The model calls of Gemini CLI and OpenCode are relayed, so the protocol only opens their sessions and starts their
//! turns. Of any other agent nothing is known but the protocol, and [`Foreign`] makes do with that.

mod connection;
mod foreign;
mod gemini;
mod opencode;
mod retelling;
mod updates;

use agent_client_protocol::v1::schema::ContentBlock;
use async_trait::async_trait;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use self::connection::Connection;
pub use self::foreign::Foreign;
pub use self::gemini::Gemini;
pub use self::opencode::OpenCode;
use super::piped::Pipes;
use super::relay::{Host, Launch, Spot};

/// A running agent whose model calls are relayed.
struct Relayed {
    connection: Connection,
    /// What to choose as each session's model, if the command line does not settle that.
    model: Option<String>,
}

impl Relayed {
    async fn connect(pipes: Pipes, launch: &Launch<'_>, model: Option<String>) -> anyhow::Result<Box<dyn Host>> {
        Ok(Box::new(Self { connection: Connection::greet(pipes, launch.mcp, None).await?, model }))
    }
}

#[async_trait]
impl Host for Relayed {
    async fn open(&mut self, from: Option<(Spot, bool)>) -> anyhow::Result<Spot> {
        let from = from.map(|(spot, _)| spot);
        self.connection.open(from.as_ref().map(|spot| spot.session.as_str())).await?;
        // A resumed session keeps the model of its last turn, so the one that it began with is remembered.
        let usual = from.map_or_else(|| json!(self.connection.first_model()), |spot| spot.detail);
        if let Some(model) = self.model.as_deref().or(usual.as_str())
            && self.connection.first_model().as_deref() != Some(model)
        {
            self.connection.choose_model(model).await?;
        }
        Ok(Spot { session: self.connection.session()?, detail: usual })
    }

    async fn prompt(
        &mut self,
        spot: &mut Spot,
        earlier: Option<&str>,
        said: &str,
        cancel: &CancellationToken,
    ) -> anyhow::Result<()> {
        let text = ContentBlock::from(format!("{}{said}", earlier.unwrap_or_default()));
        self.connection.prompt(&spot.session, vec![text], cancel).await.map(drop)
    }
}
