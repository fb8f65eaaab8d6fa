//! Notices: short messages from one replica to all others, through the database.
//!
//! They can be lost. Each has a number and each heartbeat sends one, so a receiver soon learns of a loss.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{Notify, broadcast};

use super::membership::Member;
use super::{Cluster, RETRY_PAUSE};

/// PostgreSQL refuses a payload of 8,000 bytes.
const MAX_BYTES: usize = 7900;
/// How many notices may wait to be sent, or to be read by one subscriber.
const BACKLOG: usize = 4096;
/// A connection that brings not even this replica's own heartbeats is dead.
const SILENCE: Duration = Duration::from_secs(5);

pub trait Topic: Serialize + DeserializeOwned + Send + 'static {
    const NAME: &'static str;
}

pub enum Notice<T> {
    Received(T),
    /// Notices may have been lost, so what they would have said must be read from the store.
    Missed,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    from: String,
    number: u64,
    topic: String,
    message: Value,
}

pub(super) struct Notices {
    outbox: Mutex<Outbox>,
    has_unsent: Notify,
    /// `None` stands for a loss.
    received: broadcast::Sender<Option<Arc<Envelope>>>,
}

#[derive(Default)]
struct Outbox {
    unsent: Vec<String>,
    count: u64,
}

impl Default for Notices {
    fn default() -> Self {
        Self { outbox: Mutex::default(), has_unsent: Notify::new(), received: broadcast::Sender::new(BACKLOG) }
    }
}

impl Cluster {
    /// Sends a notice to the other replicas. One replica's notices arrive in order.
    pub fn publish<T: Topic>(&self, message: &T) {
        if let Some(member) = &self.member {
            member.post(T::NAME, serde_json::to_value(message).unwrap_or_default());
        }
    }

    /// The notices that other replicas send from now on.
    pub fn subscribe<T: Topic>(&self) -> impl Stream<Item = Notice<T>> + Send + use<T> {
        let receiver = self.member.as_ref().map(|member| member.notices.received.subscribe());
        futures::stream::unfold(receiver, async |mut receiver| {
            let Some(received) = &mut receiver else { return std::future::pending().await };
            let notice = loop {
                match received.recv().await {
                    Ok(Some(envelope)) if envelope.topic != T::NAME => {}
                    // One of another version may not be understood.
                    Ok(Some(envelope)) => {
                        break T::deserialize(&envelope.message).map_or(Notice::Missed, Notice::Received);
                    }
                    Ok(None) | Err(broadcast::error::RecvError::Lagged(_)) => break Notice::Missed,
                    Err(broadcast::error::RecvError::Closed) => return None,
                }
            };
            Some((notice, receiver))
        })
    }
}

impl Member {
    /// Returns once this replica is listening.
    pub async fn start_notices(self: &Arc<Self>) -> anyhow::Result<()> {
        self.spawn(self.clone().receive(self.database.listen().await?));
        self.spawn(self.clone().send());
        Ok(())
    }

    pub fn send_heartbeat_notice(&self) {
        self.post("heartbeat", Value::Null);
    }

    fn post(&self, topic: &str, message: Value) {
        let mut outbox = self.notices.outbox.lock();
        outbox.count += 1;
        let envelope = Envelope { from: self.id.clone(), number: outbox.count, topic: topic.to_owned(), message };
        let payload = serde_json::to_string(&envelope).ok();
        // One that is left out shows as a gap in the numbers.
        let has_room = outbox.unsent.len() < BACKLOG;
        outbox.unsent.extend(payload.filter(|payload| has_room && payload.len() <= MAX_BYTES));
        self.notices.has_unsent.notify_one();
    }

    async fn send(self: Arc<Self>) {
        loop {
            self.notices.has_unsent.notified().await;
            let payloads = std::mem::take(&mut self.notices.outbox.lock().unsent);
            if !payloads.is_empty() && self.database.notify(&payloads).await.is_err() {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }

    async fn receive(self: Arc<Self>, mut payloads: BoxStream<'static, String>) {
        let pass_on = |envelope| _ = self.notices.received.send(envelope);
        loop {
            let mut last_numbers = HashMap::new();
            while let Ok(Some(payload)) = tokio::time::timeout(SILENCE, payloads.next()).await {
                let envelope = serde_json::from_str::<Envelope>(&payload).ok();
                let Some(envelope) = envelope.filter(|envelope| envelope.from != self.id) else { continue };
                if last_numbers.insert(envelope.from.clone(), envelope.number).unwrap_or(0) + 1 != envelope.number {
                    pass_on(None);
                }
                pass_on(Some(Arc::new(envelope)));
            }
            payloads = loop {
                match self.database.listen().await {
                    Ok(payloads) => break payloads,
                    Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
                }
            };
            pass_on(None);
        }
    }
}
