//! Webhooks: a key's endpoints, and the delivery of the events that the store has queued for them.

mod queue;
mod sender;
mod signature;

use std::time::Duration;

use moorage_protocol::failure::{Code, Failure};
use tokio_util::sync::CancellationToken;

use self::sender::{Sender, Undelivered};
use crate::access::Caller;
use crate::cluster::{Cluster, Lock};
use crate::config::SharedConfig;
use crate::id::WebhookId;
use crate::store::{Store, WebhookEndpoint, WebhookEvent, WebhookEventType, millis, now};

const MAX_ENDPOINTS_PER_KEY: usize = 16;
const MAX_NAME_BYTES: usize = 256;
const MAX_URL_BYTES: usize = 2048;
const OLD_SECRET_LIFE: Duration = Duration::from_hours(24);
/// How often the leader looks for events that other replicas have queued.
const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Webhooks {
    store: Store,
    config: SharedConfig,
    cluster: Cluster,
}

/// What an update leaves out stays as it is.
#[derive(Debug, Default)]
pub struct EndpointSettings {
    pub name: Option<String>,
    pub url: Option<String>,
    pub event_types: Option<Vec<WebhookEventType>>,
}

impl Webhooks {
    /// Delivers until `closing`. What is left then stays queued for the next gateway.
    ///
    /// Of several replicas, the leader delivers. It goes on while it is closing, since no other leads until it has left.
    pub fn start(store: Store, cluster: Cluster, config: SharedConfig, closing: CancellationToken) -> Self {
        let end = if cluster.is_shared() { CancellationToken::new() } else { closing };
        let webhooks = Self { store: store.clone(), config: config.clone(), cluster: cluster.clone() };
        tokio::spawn(end.run_until_cancelled_owned(async move {
            let deliver = || queue::deliver(store.clone(), config.clone());
            cluster.lead_and_wake(deliver, LOOK_EVERY, || store.note_queued_webhook()).await;
        }));
        webhooks
    }

    /// Held from reading a key's endpoints to writing one.
    async fn lock(&self, caller: &Caller) -> Result<Lock, Failure> {
        self.cluster.lock(&format!("webhooks {}", caller.id())).await
    }

    /// The caller's own endpoints, oldest first.
    pub async fn list(&self, caller: &Caller) -> Result<Vec<WebhookEndpoint>, Failure> {
        self.store.webhook_endpoints(caller.id()).await
    }

    pub async fn find(&self, caller: &Caller, id: &str) -> Result<WebhookEndpoint, Failure> {
        let found = self.list(caller).await?.into_iter().find(|endpoint| endpoint.id.as_str() == id);
        found.ok_or_else(|| Failure::new(Code::NotFound, format!("There is no webhook endpoint `{id:.100}`.")))
    }

    pub async fn create(&self, caller: &Caller, settings: EndpointSettings) -> Result<WebhookEndpoint, Failure> {
        let EndpointSettings { name, url, event_types } = self.checked(settings).await?;
        let missing = |field: &str| Failure::invalid(field, format!("A webhook endpoint needs `{field}`."));
        let created_at = now();
        let endpoint = WebhookEndpoint {
            id: WebhookId::random(),
            key_id: caller.id().clone(),
            name: name.ok_or_else(|| missing("name"))?,
            url: url.ok_or_else(|| missing("url"))?,
            event_types: event_types.ok_or_else(|| missing("event_types"))?,
            secret: signature::new_secret()?,
            old_secret: None,
            old_secret_until: 0,
            created_at,
            updated_at: created_at,
        };
        let _editing = self.lock(caller).await?;
        if self.list(caller).await?.len() >= MAX_ENDPOINTS_PER_KEY {
            let message = format!("A key may have {MAX_ENDPOINTS_PER_KEY} webhook endpoints. Delete one first.");
            return Err(Failure::new(Code::InvalidRequest, message));
        }
        self.store.put_webhook_endpoint(&endpoint).await.map(|()| endpoint)
    }

    pub async fn update(
        &self,
        caller: &Caller,
        id: &str,
        settings: EndpointSettings,
    ) -> Result<WebhookEndpoint, Failure> {
        let EndpointSettings { name, url, event_types } = self.checked(settings).await?;
        let _editing = self.lock(caller).await?;
        let old = self.find(caller, id).await?;
        let new = WebhookEndpoint {
            name: name.unwrap_or_else(|| old.name.clone()),
            url: url.unwrap_or_else(|| old.url.clone()),
            event_types: event_types.unwrap_or_else(|| old.event_types.clone()),
            updated_at: now(),
            ..old.clone()
        };
        if (&new.name, &new.url, &new.event_types) == (&old.name, &old.url, &old.event_types) {
            return Ok(old);
        }
        self.store.put_webhook_endpoint(&new).await.map(|()| new)
    }

    /// With `keeps_old`, deliveries are signed with both secrets for a day.
    pub async fn rotate_secret(&self, caller: &Caller, id: &str, keeps_old: bool) -> Result<WebhookEndpoint, Failure> {
        let _editing = self.lock(caller).await?;
        let mut endpoint = self.find(caller, id).await?;
        let old_secret = std::mem::replace(&mut endpoint.secret, signature::new_secret()?);
        endpoint.old_secret = keeps_old.then_some(old_secret);
        endpoint.updated_at = now();
        endpoint.old_secret_until = endpoint.updated_at + millis(OLD_SECRET_LIFE);
        self.store.put_webhook_endpoint(&endpoint).await.map(|()| endpoint)
    }

    pub async fn delete(&self, caller: &Caller, id: &str) -> Result<WebhookId, Failure> {
        let _editing = self.lock(caller).await?;
        let id = self.find(caller, id).await?.id;
        self.store.delete_webhook_endpoint(&id).await.map(|()| id)
    }

    /// Sends a sample event once, and returns the status of the answer.
    pub async fn test(&self, endpoint: &WebhookEndpoint, kind: WebhookEventType) -> Result<u16, Failure> {
        let sent = Sender::new(&self.config.get()).send(endpoint, &WebhookEvent::sample(kind)).await;
        sent.map(|status| status.as_u16())
            .map_err(|cause| Failure::new(Code::InvalidRequest, format!("The event was not delivered: {cause}.")))
    }

    async fn checked(&self, mut settings: EndpointSettings) -> Result<EndpointSettings, Failure> {
        if settings.name.as_ref().is_some_and(|name| name.trim().is_empty() || name.len() > MAX_NAME_BYTES) {
            return Err(Failure::invalid("name", format!("`name` must have from 1 to {MAX_NAME_BYTES} bytes.")));
        }
        if let Some(types) = &mut settings.event_types {
            types.sort();
            types.dedup();
            if types.is_empty() {
                return Err(Failure::invalid("event_types", "Name at least one event type."));
            }
        }
        if let Some(url) = &settings.url {
            if url.len() > MAX_URL_BYTES {
                return Err(Failure::invalid("url", format!("`url` may have {MAX_URL_BYTES} bytes at most.")));
            }
            // A host that is not there yet may be there by the first event.
            if let Err(Undelivered::Refused(cause)) = Sender::new(&self.config.get()).target(url).await {
                return Err(Failure::invalid("url", format!("Events cannot be sent to this URL: {cause}.")));
            }
        }
        Ok(settings)
    }
}
