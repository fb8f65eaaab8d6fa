//! Wiring: the parts of a gateway, put together around its store and its back end.

use std::path::Path;
use std::sync::Arc;

use secrecy::SecretString;
use tokio_util::sync::CancellationToken;

use crate::access::{Keys, Signer, TICKET_LIFE, Tickets};
use crate::api::{AppState, SIGN_IN_LIFE};
use crate::cluster::Cluster;
use crate::config::Config;
use crate::sandbox::Backend;
use crate::saved_agents::SavedAgents;
use crate::session::{Services, Sessions};
use crate::store::Store;
use crate::webhook::Webhooks;

/// Loads the keys, and takes over the sessions of the data directory.
pub async fn open(
    config: Arc<Config>,
    data_dir: &Path,
    store: Store,
    cluster: Cluster,
    admin_key: &SecretString,
    backend: Arc<dyn Backend>,
) -> anyhow::Result<AppState> {
    let keys = Keys::load(store.clone(), cluster.clone(), admin_key).await?;
    let signer = Signer::open(data_dir, admin_key)?;
    let closing = CancellationToken::new();
    let services = Services::new(config, data_dir, store.clone(), cluster.clone(), keys.clone(), backend);
    let webhooks = Webhooks::start(store.clone(), cluster.clone(), services.shared_config(), closing.clone());
    let sessions = Sessions::open(services).await?;
    let saved_agents = SavedAgents::new(store, cluster.clone(), sessions.vaults().cipher().clone());
    Ok(AppState {
        cluster,
        sessions,
        saved_agents,
        signer,
        tickets: Tickets::new(keys.clone(), "terminal", TICKET_LIFE),
        sign_ins: Tickets::new(keys.clone(), "sign-in", SIGN_IN_LIFE),
        keys,
        webhooks,
        closing,
    })
}
