//! The rows of webhook endpoints, and of the events that they have yet to accept.

use secrecy::{ExposeSecret, SecretString};

use super::sql::{Json, Row, sql};
use super::{Durability, Result, Store, WebhookEvent, WebhookEventType};
use crate::id::{KeyId, WebhookId};

/// An endpoint that is further behind loses its oldest events.
const MAX_QUEUED_EVENTS: u32 = 10_000;

#[derive(Clone, Debug)]
pub struct WebhookEndpoint {
    pub id: WebhookId,
    pub key_id: KeyId,
    pub name: String,
    pub url: String,
    pub event_types: Vec<WebhookEventType>,
    pub secret: SecretString,
    /// The secret before the last rotation, which also signs until `old_secret_until`.
    pub old_secret: Option<SecretString>,
    pub old_secret_until: i64,
    pub created_at: i64,
    pub updated_at: i64,
}

pub struct WebhookDelivery {
    seq: i64,
    pub endpoint: WebhookEndpoint,
    pub event: WebhookEvent,
    /// The attempts that have failed.
    pub attempts: u32,
}

impl WebhookEndpoint {
    fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.parsed("id")?,
            key_id: row.parsed("key_id")?,
            name: row.get("name")?,
            url: row.get("url")?,
            event_types: row.json("event_types")?,
            secret: row.get::<String>("secret")?.into(),
            old_secret: row.get::<Option<String>>("old_secret")?.map(Into::into),
            old_secret_until: row.get("old_secret_until")?,
            created_at: row.get("created_at")?,
            updated_at: row.get("updated_at")?,
        })
    }
}

impl Store {
    /// Adds an endpoint, or changes the one with its id.
    pub async fn put_webhook_endpoint(&self, endpoint: &WebhookEndpoint) -> Result<()> {
        let upsert = sql!(
            "INSERT INTO webhook_endpoints (id, key_id, name, url, event_types, secret, old_secret, old_secret_until,
                 created_at, updated_at)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
             ON CONFLICT (id) DO UPDATE SET name = excluded.name, url = excluded.url,
                 event_types = excluded.event_types, secret = excluded.secret, old_secret = excluded.old_secret,
                 old_secret_until = excluded.old_secret_until, updated_at = excluded.updated_at",
            endpoint.id,
            endpoint.key_id,
            endpoint.name,
            endpoint.url,
            Json(&endpoint.event_types),
            endpoint.secret.expose_secret(),
            endpoint.old_secret.as_ref().map(|secret| secret.expose_secret()),
            endpoint.old_secret_until,
            endpoint.created_at,
            endpoint.updated_at,
        );
        self.writer.write(vec![upsert], Durability::Synced).await
    }

    /// A key's endpoints, oldest first.
    pub async fn webhook_endpoints(&self, key: &KeyId) -> Result<Vec<WebhookEndpoint>> {
        self.rows(sql!("SELECT * FROM webhook_endpoints WHERE key_id = ? ORDER BY seq", key), WebhookEndpoint::read)
            .await
    }

    /// Its queued events go with it.
    pub async fn delete_webhook_endpoint(&self, id: &WebhookId) -> Result<()> {
        self.writer.write(vec![sql!("DELETE FROM webhook_endpoints WHERE id = ?", id)], Durability::Purged).await
    }

    pub fn note_queued_webhook(&self) {
        self.has_queued_webhook.notify_one();
    }

    /// Ends when an event may have been queued since it last ended.
    pub async fn webhook_queued(&self) {
        self.has_queued_webhook.notified().await;
    }

    /// The endpoints that have queued events, each with the time at which its next is due, earliest first.
    pub async fn webhook_schedule(&self) -> Result<Vec<(WebhookId, i64)>> {
        let select =
            "SELECT * FROM (SELECT id, (SELECT min(due_at) FROM webhook_deliveries WHERE endpoint_id = e.id) AS due
                                     FROM webhook_endpoints e) endpoints
                      WHERE due IS NOT NULL ORDER BY due";
        self.rows(sql!(select), |row| Ok((row.parsed("id")?, row.get("due")?))).await
    }

    pub async fn due_webhook_delivery(&self, endpoint: &WebhookId, now: i64) -> Result<Option<WebhookDelivery>> {
        let select = "SELECT e.*, d.seq AS delivery, d.event, d.attempts
                      FROM webhook_deliveries d JOIN webhook_endpoints e ON e.id = d.endpoint_id
                      WHERE d.endpoint_id = ? AND d.due_at <= ? ORDER BY d.due_at, d.seq LIMIT 1";
        let read = |row: &Row| {
            Ok(WebhookDelivery {
                seq: row.get("delivery")?,
                endpoint: WebhookEndpoint::read(row)?,
                event: row.json("event")?,
                attempts: row.get("attempts")?,
            })
        };
        self.row(sql!(select, endpoint, now), read).await
    }

    /// Takes a delivery out of the queue, unless there is a time at which to try it again.
    pub async fn settle_webhook_delivery(&self, delivery: &WebhookDelivery, retry_at: Option<i64>) -> Result<()> {
        let (seq, endpoint) = (delivery.seq, &delivery.endpoint.id);
        let settle = match retry_at {
            Some(at) => {
                sql!("UPDATE webhook_deliveries SET attempts = attempts + 1, due_at = ? WHERE seq = ?", at, seq)
            }
            None => sql!("DELETE FROM webhook_deliveries WHERE seq = ?", seq),
        };
        let trim = sql!(
            "DELETE FROM webhook_deliveries WHERE endpoint_id = ? AND seq <=
                 (SELECT seq FROM webhook_deliveries WHERE endpoint_id = ? ORDER BY seq DESC LIMIT 1 OFFSET ?)",
            endpoint,
            endpoint,
            MAX_QUEUED_EVENTS
        );
        self.writer.write(vec![settle, trim], Durability::Written).await
    }
}
