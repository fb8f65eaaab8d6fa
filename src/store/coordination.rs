//! What replicas keep in their database about one another. Only [`crate::cluster`] uses it.
//!
//! A call is tried once and has a time limit. It may take effect although it has failed, and it may be repeated.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use futures::stream::BoxStream;

use crate::id::SessionId;

/// One run of a gateway, and how the others reach it.
#[derive(Clone)]
pub struct ReplicaRecord {
    pub id: String,
    /// `HOST:PORT`.
    pub address: String,
    /// That of the authority which has signed its TLS certificate, in PEM.
    pub certificate: String,
    /// What it asks of those who call it.
    pub token: String,
}

pub struct LeaseRecord {
    /// Higher than that of every earlier lease.
    pub fence: i64,
    /// Whether a replica has left it behind, and nobody has recovered the session since.
    pub is_inherited: bool,
    /// Where the session's sandbox is, if it has one.
    pub site: String,
}

#[async_trait]
pub trait Coordination: Send + Sync {
    /// The address of this machine by which it reaches the database.
    async fn local_address(&self) -> Result<IpAddr>;

    /// Adds a replica. From now on, the store writes only while that row exists.
    async fn join(&self, replica: &ReplicaRecord, life: Duration) -> Result<()>;
    /// Returns false if the replica has been removed.
    async fn renew(&self, replica: &str, life: Duration) -> Result<bool>;
    /// Oldest first.
    async fn replicas(&self) -> Result<Vec<ReplicaRecord>>;
    /// Drops the replica's locks and leaves its leases to others.
    async fn remove(&self, replica: &str) -> Result<()>;
    /// Removes those that were not renewed in time, and returns their addresses.
    async fn remove_expired(&self) -> Result<Vec<String>>;

    /// A replica gives each of its locks a number. Returns false if another lock of this name is in the way.
    async fn try_lock(&self, replica: &str, number: i64, name: &str, is_exclusive: bool) -> Result<bool>;
    async fn downgrade(&self, replica: &str, number: i64) -> Result<()>;
    async fn unlock(&self, replica: &str, number: i64) -> Result<()>;
    /// Drops the replica's locks with numbers under `below`, except those that are `held`.
    async fn unlock_others(&self, replica: &str, held: &[i64], below: i64) -> Result<()>;

    async fn owner(&self, session: &SessionId) -> Result<Option<String>>;

    /// The site of the replica that holds a session's lease, once that has recovered the session.
    async fn owners_site(&self, session: &SessionId) -> Result<Option<String>>;
    /// Returns `None` if another replica has the lease.
    async fn take_lease(&self, session: &SessionId, replica: &str, site: &str) -> Result<Option<LeaseRecord>>;
    /// Records that the session of an inherited lease has been recovered.
    async fn settle_lease(&self, session: &SessionId, fence: i64, site: &str) -> Result<()>;
    /// An inherited lease stays until it is settled.
    async fn release_lease(&self, session: &SessionId, fence: i64) -> Result<()>;
    /// The sessions whose lease has been left behind, or is this replica's and not settled.
    async fn sessions_to_adopt(&self, replica: &str) -> Result<Vec<SessionId>>;

    /// Sends texts of under 8,000 bytes to all replicas that are listening, in order.
    async fn notify(&self, payloads: &[String]) -> Result<()>;
    /// The stream ends with its connection.
    async fn listen(&self) -> Result<BoxStream<'static, String>>;
}
