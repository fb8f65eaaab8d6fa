//! The HTTP API. Nothing here knows about agents or back ends.

mod agents;
mod auth;
mod budget;
mod cutoff;
mod docs;
mod drain;
mod error;
mod extract;
mod keys;
mod links;
mod mcp;
mod message_socket;
mod metrics;
mod openai;
mod page;
mod payload;
mod profiles;
mod router;
mod server;
pub mod sessions;
mod sign_in;
mod storage;
mod trace;
mod usage;

use std::sync::Arc;

pub use error::{ApiError, ErrorBody};
pub use extract::{Json, Path, Query, parse_json};
pub use keys::{KeyView, NewKey, UpdateKey};
pub use links::{Linker, Links};
use moorage_protocol::failure::Failure;
pub use page::{List, Page};
pub use payload::Payload;
pub use router::{router, specification};
pub use server::serve;
pub use sign_in::{SIGN_IN_LIFE, SignInTicket};
use tokio_util::sync::CancellationToken;
pub use usage::{UsageQuery, UsageReport};

use crate::access::{Keys, Signer, Tickets};
use crate::cluster::{Cluster, Lock};
use crate::config::Config;
use crate::saved_agents::SavedAgents;
use crate::session::Sessions;
use crate::webhook::Webhooks;

/// What handlers work with.
#[derive(Clone)]
pub struct AppState {
    pub cluster: Cluster,
    pub sessions: Sessions,
    pub saved_agents: SavedAgents,
    pub keys: Keys,
    pub signer: Signer,
    /// Each opens a terminal of one session.
    pub tickets: Tickets,
    /// Each holds the key that it is exchanged for.
    pub sign_ins: Tickets,
    pub webhooks: Webhooks,
    /// The gateway has been told to stop.
    pub closing: CancellationToken,
}

impl AppState {
    /// The config as it is now. A reload may replace it.
    pub fn config(&self) -> Arc<Config> {
        self.sessions.config()
    }

    /// Orders the requests that read and then change a saved agent or a session, by its id.
    async fn lock_for_update(&self, id: &str) -> Result<Lock, Failure> {
        self.cluster.lock(&format!("update {id}")).await
    }
}
