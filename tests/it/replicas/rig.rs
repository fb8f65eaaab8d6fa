//! Replicas on one database, one bucket and one scripted model.

use std::net::TcpListener;

use rustix::process::Signal;
use tempfile::TempDir;

use super::relay::Relay;
use crate::support::postgres::Database;
use crate::support::{Bucket, Gateway, Model, NOTHING_WARM, Setup, eventually};

/// Derefs to its gateways.
pub struct Replicas {
    gateways: Vec<Gateway>,
    /// For each gateway, its way to the database and the others' way to it.
    relays: Vec<[Relay; 2]>,
    pub model: Model,
    pub database: Database,
    _data: TempDir,
}

impl Replicas {
    /// They share a data directory, so each can adopt the others' sandboxes.
    pub async fn start(count: usize) -> Self {
        Self::with(count, NOTHING_WARM).await
    }

    pub async fn with(count: usize, toml: &str) -> Self {
        Self::custom(count, Database::new(), toml, |setup| setup).await
    }

    /// Each has its own data directory, as on a machine of its own.
    pub async fn apart(count: usize, toml: &str) -> Self {
        let own_directory = |setup: Setup| {
            let data = setup.dir().join("data");
            setup.data_dir(data)
        };
        Self::custom(count, Database::new(), toml, own_directory).await
    }

    pub async fn custom(count: usize, database: Database, toml: &str, change: impl Fn(Setup) -> Setup) -> Self {
        let (model, bucket) = (Model::start(), Bucket::new().await);
        let data = tempfile::Builder::new().prefix("moorage-").tempdir().unwrap();
        let (mut setups, mut relays) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let (server, own) = (database.server().port, free_port());
            let (to_database, to_replica) = (Relay::to(server), Relay::to(own));
            let url = database.url.replace(&format!(":{server}/"), &format!(":{}/", to_database.port));
            let setup = Setup::new().model(model.clone()).data_dir(data.path().join("data"));
            let setup = setup.env("MOORAGE_DATABASE", &url).env("MOORAGE_REPLICA_LISTEN", &format!("127.0.0.1:{own}"));
            let setup = setup.env("MOORAGE_REPLICA_ADDRESS", &format!("127.0.0.1:{}", to_replica.port));
            setups.push(change(setup.config(&format!("database = '{url}'\n{}{toml}", bucket.config()))).start());
            relays.push([to_database, to_replica]);
        }
        Self { gateways: futures::future::join_all(setups).await, relays, model, database, _data: data }
    }

    /// Cuts a replica off from the database and from the others' calls, or joins it again.
    pub fn set_connected(&self, replica: usize, is_connected: bool) {
        self.relays[replica].iter().for_each(|relay| relay.set_open(is_connected));
    }

    /// Where the others call a replica.
    pub fn address(&self, replica: usize) -> String {
        format!("127.0.0.1:{}", self.relays[replica][1].port)
    }

    /// How often the others have expelled a replica.
    pub fn expulsions(&self, replica: usize) -> usize {
        let line = format!("the replica at {} has had no heartbeat", self.address(replica));
        self.iter().map(|gateway| gateway.log().matches(&line).count()).sum()
    }

    pub async fn wait_for_expulsions(&self, replica: usize, count: usize) {
        eventually("the replica to be expelled", async || (self.expulsions(replica) >= count).then_some(())).await;
    }
}

/// One below those that the kernel hands out, so that no connection takes it while its replica is down.
fn free_port() -> u16 {
    let ports = std::iter::repeat_with(|| fastrand::u16(20_000..32_000));
    ports.into_iter().find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

impl std::ops::Deref for Replicas {
    type Target = [Gateway];

    fn deref(&self) -> &[Gateway] {
        &self.gateways
    }
}

impl std::ops::DerefMut for Replicas {
    fn deref_mut(&mut self) -> &mut [Gateway] {
        &mut self.gateways
    }
}

impl Drop for Replicas {
    fn drop(&mut self) {
        for replica in 0..self.len() {
            self.set_connected(replica, true);
            self[replica].signal(Signal::CONT);
        }
    }
}
