//! The gateways that share a database: who is there, who owns which session, and how they reach one another.
//!
//! A gateway on SQLite is a cluster of one. It goes through the same calls, which then stay in memory.

mod leader;
mod lease;
mod listener;
mod lock;
mod membership;
mod notice;
mod peer;
mod site;

use std::sync::Arc;
use std::time::Duration;

pub use lease::{Lease, Owner};
pub use lock::Lock;
pub use membership::Joining;
use moorage_protocol::failure::{Code, Failure};
pub use notice::{Notice, Topic};
pub use peer::Peer;
use tokio::time::Instant;

use self::membership::Member;
use crate::keyed_lock::KeyedLock;

/// How long a call waits for a database that does not answer.
const DATABASE_PATIENCE: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Cluster {
    /// Those who want a lock queue here first, so that only one of them asks the database.
    local_locks: Arc<KeyedLock<String>>,
    /// `None` in a gateway that is alone.
    member: Option<Arc<Member>>,
}

impl Cluster {
    pub fn alone() -> Self {
        Self { local_locks: Arc::default(), member: None }
    }

    /// Whether there may be other replicas.
    pub fn is_shared(&self) -> bool {
        self.member.is_some()
    }

    /// The id of this replica, which is new at each start.
    pub fn replica(&self) -> &str {
        self.member.as_ref().map_or("alone", |member| &member.id)
    }
}

/// Makes a call of the database again until it succeeds.
async fn patiently<T, F: Future<Output = anyhow::Result<T>>>(mut call: impl FnMut() -> F) -> Result<T, Failure> {
    let deadline = Instant::now() + DATABASE_PATIENCE;
    loop {
        match call().await {
            Ok(value) => return Ok(value),
            Err(_) if Instant::now() < deadline => tokio::time::sleep(RETRY_PAUSE).await,
            Err(error) => {
                tracing::error!("the database does not answer: {error:#}");
                return Err(Failure::new(Code::ReplicaUnavailable, "The gateway cannot reach its database."));
            }
        }
    }
}
