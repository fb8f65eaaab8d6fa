//! Tickets, which stand in for a key where a browser can only be given a URL. Each works once, for a short time.
//!
//! A gateway that is alone keeps them in memory, and replicas keep them in their database. What a ticket is for may be a
//! key, so it is kept encrypted with the ticket itself.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use moorage_protocol::failure::Failure;
use parking_lot::Mutex;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use secrecy::SecretString;
use tokio::time::Instant;

use super::keys::unknown_key;
use super::{Caller, Keys};
use crate::id::KeyId;
use crate::store::TicketRecord;

/// That of a terminal's ticket.
pub const TICKET_LIFE: Duration = Duration::from_secs(30);
/// Beyond this many unused tickets, a key's oldest is void.
const MAX_PER_KEY: usize = 64;
/// Each ticket encrypts one text.
const NONCE: [u8; NONCE_LEN] = [0; NONCE_LEN];

#[derive(Clone)]
pub struct Tickets {
    keys: Keys,
    kind: &'static str,
    life: Duration,
    unused: Arc<Mutex<HashMap<KeyId, VecDeque<Ticket>>>>,
}

struct Ticket {
    hash: blake3::Hash,
    content: Vec<u8>,
    issued: Instant,
}

impl Tickets {
    /// A ticket of one `kind` is void for any other.
    pub fn new(keys: Keys, kind: &'static str, life: Duration) -> Self {
        Self { keys, kind, life, unused: Arc::default() }
    }

    /// `subject` is what the ticket is for.
    pub async fn issue(&self, holder: &Caller, subject: &str) -> Result<String, Failure> {
        let secret = uuid::Uuid::new_v4().simple().to_string();
        let hash = blake3::hash(secret.as_bytes());
        // The hash of the holder's key makes the ticket void with that key's rotation.
        let mut content = self.keys.hash_of(holder).ok_or_else(unknown_key)?;
        content.extend(subject.as_bytes());
        let sealed = cipher(&secret)?.seal_in_place_append_tag(nonce(), Aad::empty(), &mut content);
        sealed.map_err(Failure::internal)?;
        match self.keys.shared_store() {
            Some(store) => {
                let (hash, key) = (hash.as_bytes().to_vec(), holder.id());
                let record = TicketRecord { hash, kind: self.kind, key, content, life: self.life };
                store.insert_ticket(record, MAX_PER_KEY).await?;
            }
            None => self.remember(holder.id(), Ticket { hash, content, issued: Instant::now() }),
        }
        Ok(secret)
    }

    /// Uses a ticket up, and says whose it was and what it is for.
    pub async fn redeem(&self, secret: &str) -> Result<Option<(Caller, SecretString)>, Failure> {
        let hash = blake3::hash(secret.as_bytes());
        let content = match self.keys.shared_store() {
            Some(store) => store.take_ticket(self.kind, hash.as_bytes().to_vec()).await?,
            None => self.take(hash),
        };
        let Some(mut content) = content else { return Ok(None) };
        let content = cipher(secret)?.open_in_place(nonce(), Aad::empty(), &mut content).map_err(Failure::internal)?;
        let Some((key_hash, subject)) = content.split_at_checked(blake3::OUT_LEN) else { return Ok(None) };
        let holder = self.keys.with_hash(key_hash).await?.filter(|holder| !holder.is_revoked());
        Ok(holder.map(|holder| (holder, String::from_utf8_lossy(subject).into_owned().into())))
    }

    fn remember(&self, key: &KeyId, ticket: Ticket) {
        let mut all = self.unused.lock();
        all.retain(|_, own| own.back().is_some_and(|newest| newest.issued.elapsed() < self.life));
        let own = all.entry(key.clone()).or_default();
        if own.len() == MAX_PER_KEY {
            own.pop_front();
        }
        own.push_back(ticket);
    }

    fn take(&self, hash: blake3::Hash) -> Option<Vec<u8>> {
        let take = |own: &mut VecDeque<Ticket>| own.remove(own.iter().position(|ticket| ticket.hash == hash)?);
        let ticket = self.unused.lock().values_mut().find_map(take)?;
        (ticket.issued.elapsed() < self.life).then_some(ticket.content)
    }
}

fn cipher(ticket: &str) -> Result<LessSafeKey, Failure> {
    let key = UnboundKey::new(&CHACHA20_POLY1305, &blake3::derive_key("moorage tickets", ticket.as_bytes()));
    key.map(LessSafeKey::new).map_err(Failure::internal)
}

fn nonce() -> Nonce {
    Nonce::assume_unique_for_key(NONCE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Cluster;
    use crate::store::Store;

    #[tokio::test]
    async fn a_ticket_is_void_once_it_is_old_or_crowded_out() {
        let dir = tempfile::tempdir().unwrap();
        let keys = Keys::load(Store::open(dir.path()).await.unwrap(), Cluster::alone(), &"key".into()).await.unwrap();
        let (admin, tickets) = (keys.admit("key").await.unwrap(), Tickets::new(keys, "test", TICKET_LIFE));
        let mut secrets = Vec::new();
        for _ in 0..=MAX_PER_KEY {
            secrets.push(tickets.issue(&admin, "").await.unwrap());
        }
        tickets.unused.lock().values_mut().for_each(|own| own[0].issued -= TICKET_LIFE);
        for (secret, is_honoured) in secrets.iter().zip([false, false, true]) {
            assert_eq!(tickets.redeem(secret).await.unwrap().is_some(), is_honoured);
        }
    }
}
