//! All API keys.
//!
//! A gateway that is alone keeps them in memory, so that no request waits for the database to be let in. A replica reads
//! the key of each request, and hears from the others of changes that concern what is running already.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use moorage_protocol::failure::{Code, Failure};
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use super::caller::Caller;
use super::change::KeyChange;
use super::known::KnownKeys;
use crate::cluster::{Cluster, Lock, Notice, Topic};
use crate::day::Day;
use crate::id::KeyId;
use crate::name::Name;
use crate::store::{KeyBudget, KeyLimits, KeyRecord, KeyUsage, Store, now};

/// A replica may die between a change and its notice.
const READ_ALL_EVERY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Keys {
    store: Store,
    cluster: Cluster,
    known: Arc<Mutex<KnownKeys>>,
}

#[derive(Serialize, Deserialize)]
struct KeyChanged(KeyId);

impl Topic for KeyChanged {
    const NAME: &'static str = "key";
}

fn hash(key: &str) -> Vec<u8> {
    blake3::hash(key.as_bytes()).as_bytes().to_vec()
}

impl Keys {
    pub async fn load(store: Store, cluster: Cluster, admin_key: &SecretString) -> Result<Self, Failure> {
        let keys = Self { store, cluster, known: Arc::default() };
        let notices = keys.cluster.subscribe();
        keys.remember(KeyRecord { hash: hash(admin_key.expose_secret()), ..admin_record() });
        let callers = keys.read_all().await?;
        if keys.cluster.is_shared() {
            tokio::spawn(keys.clone().follow_changes(notices));
            return Ok(keys);
        }
        let today = Day::today();
        for caller in callers {
            caller.raise_usage_to(today, keys.store.key_usage(caller.id(), today).await?);
        }
        Ok(keys)
    }

    async fn follow_changes(self, notices: impl Stream<Item = Notice<KeyChanged>>) {
        let (mut notices, mut ticks) = (pin!(notices), tokio::time::interval(READ_ALL_EVERY));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            // The store has logged a failure, and the next tick tries again.
            match tokio::select! { notice = notices.next() => notice, _ = ticks.tick() => None } {
                Some(Notice::Received(KeyChanged(id))) => _ = self.read(&id).await,
                Some(Notice::Missed) | None => _ = self.read_all().await,
            }
        }
    }

    async fn read_all(&self) -> Result<Vec<Caller>, Failure> {
        let reading = self.known.lock().begin_reading();
        let records = self.store.keys().await?;
        Ok(records.into_iter().map(|record| self.known.lock().update(record, reading)).collect())
    }

    async fn read(&self, id: &KeyId) -> Result<Caller, Failure> {
        let reading = self.known.lock().begin_reading();
        let record = self.stored(id).await?;
        Ok(self.known.lock().update(record, reading))
    }

    async fn stored(&self, id: &KeyId) -> Result<KeyRecord, Failure> {
        self.store.key(id).await?.ok_or_else(|| Failure::internal(format_args!("the key {id} is not in the database")))
    }

    /// For a record that nobody else can have changed since it was written.
    fn remember(&self, record: KeyRecord) {
        let mut known = self.known.lock();
        let reading = known.begin_reading();
        known.update(record, reading);
    }

    fn announce(&self, record: KeyRecord) {
        self.cluster.publish(&KeyChanged(record.id.clone()));
        self.remember(record);
    }

    /// The store, if other replicas use it too.
    pub(super) fn shared_store(&self) -> Option<&Store> {
        self.cluster.is_shared().then_some(&self.store)
    }

    /// Lets a request in, and counts it.
    pub async fn admit(&self, key: &str) -> Result<Caller, Failure> {
        let caller = self.with_hash(&hash(key)).await?.ok_or_else(unknown_key)?;
        if caller.is_revoked() {
            return Err(Failure::new(Code::InvalidApiKey, "This API key has been revoked."));
        }
        self.count_request(&caller).await.map(|()| caller)
    }

    pub(super) async fn with_hash(&self, hash: &[u8]) -> Result<Option<Caller>, Failure> {
        let known = self.known.lock().with_hash(hash);
        let Some(store) = self.shared_store().filter(|_| !known.as_ref().is_some_and(Caller::is_admin)) else {
            return Ok(known);
        };
        let reading = self.known.lock().begin_reading();
        let Some(record) = Box::pin(store.key_with_hash(hash)).await? else { return Ok(None) };
        let mut known = self.known.lock();
        known.update(record, reading);
        Ok(known.with_hash(hash))
    }

    pub(super) fn hash_of(&self, caller: &Caller) -> Option<Vec<u8>> {
        self.known.lock().hash_of(caller)
    }

    /// Counts a request against `requests_per_minute`.
    pub async fn count_request(&self, caller: &Caller) -> Result<(), Failure> {
        let Some(limit) = caller.limits().requests_per_minute else { return Ok(()) };
        let wait = match self.shared_store() {
            Some(store) => Box::pin(store.count_request(caller.id(), limit.get())).await?,
            None => caller.count_request(limit.get()),
        };
        let Some(wait) = wait else { return Ok(()) };
        let message = format!("This key may make {limit} requests a minute, by its own `requests_per_minute`.");
        Err(Failure::new(Code::RateLimitExceeded, message).retry_after(wait.as_secs() + 1))
    }

    /// Whether a model may be called for this key.
    pub async fn check_quota(&self, caller: &Caller) -> Result<(), Failure> {
        self.refresh_usage(caller).await?;
        caller.check_tokens()
    }

    /// Learns what the key has used on other replicas, if there is a limit on that.
    pub(crate) async fn refresh_usage(&self, caller: &Caller) -> Result<(), Failure> {
        let has_limit = || caller.budget().has_cap() || caller.limits().tokens_per_day.is_some();
        if let Some(store) = self.shared_store().filter(|_| has_limit()) {
            let today = Day::today();
            caller.raise_usage_to(today, Box::pin(store.recent_key_usage(caller.id(), today)).await?);
        }
        Ok(())
    }

    /// The holder of a key, revoked or not. It may lack a change that another replica has made a moment ago.
    pub async fn holder(&self, id: &KeyId) -> Result<Caller, Failure> {
        match self.known_holder(id) {
            Some(holder) => Ok(holder),
            None => Box::pin(self.read(id)).await,
        }
    }

    /// The same with every change so far, for a request that comes without the key.
    pub async fn current_holder(&self, id: &KeyId) -> Result<Caller, Failure> {
        if self.cluster.is_shared() && !id.is_admin() { Box::pin(self.read(id)).await } else { self.holder(id).await }
    }

    /// The same unless another replica has made the key a moment ago.
    pub fn known_holder(&self, id: &KeyId) -> Option<Caller> {
        self.known.lock().with_id(id)
    }

    /// Makes a key. The secret is not kept.
    pub async fn create(
        &self,
        name: &Name,
        limits: KeyLimits,
        budget: KeyBudget,
    ) -> Result<(KeyRecord, SecretString), Failure> {
        if matches!(name.as_str(), "admin" | "self") || name.as_str().starts_with(KeyId::PREFIX) {
            return Err(Failure::invalid("name", "A key's name cannot be `admin` or `self`, or start with `key_`."));
        }
        budget.check()?;
        let secret = super::secret();
        let (id, name, hash) = (KeyId::random(), name.to_string(), hash(&secret));
        let record = KeyRecord { id, name, hash, limits, budget, created_at: now(), revoked_at: None };
        let reading = self.known.lock().begin_reading();
        self.store.insert_key(&record).await?;
        self.known.lock().update(record.clone(), reading);
        self.cluster.publish(&KeyChanged(record.id.clone()));
        Ok((record, secret.into()))
    }

    /// Oldest first, after the admin's, which has no row.
    pub async fn list(&self) -> Result<Vec<KeyRecord>, Failure> {
        Ok(std::iter::once(admin_record()).chain(self.store.keys().await?).collect())
    }

    /// The key with this id, or the newest with this name.
    pub async fn find(&self, id_or_name: &str) -> Result<KeyRecord, Failure> {
        let found = self.list().await?.into_iter().rfind(|key| key.id.as_str() == id_or_name || key.name == id_or_name);
        found.ok_or_else(|| Failure::new(Code::NotFound, format!("There is no key `{id_or_name:.140}`.")))
    }

    pub async fn revoke(&self, id: &KeyId) -> Result<(), Failure> {
        check_not_admin(id)?;
        self.store.revoke_key(id, now()).await?;
        self.cluster.publish(&KeyChanged(id.clone()));
        self.holder(id).await.map(|holder| holder.revoke())
    }

    pub async fn usage(&self, id: &KeyId) -> Result<KeyUsage, Failure> {
        self.store.key_usage(id, Day::today()).await
    }

    /// Returns the limits as they were. The future must not be dropped, or the memory could differ from the database.
    pub async fn change(&self, id: &KeyId, change: KeyChange) -> Result<KeyLimits, Failure> {
        let (before, _lock) = self.edit(id).await?;
        let (limits, budget) = change.applied_to(&before.limits, before.budget)?;
        self.store.set_key_limits(id, &limits, budget).await?;
        self.announce(KeyRecord { limits, budget, ..before.clone() });
        Ok(before.limits)
    }

    /// Gives a key a new secret in place of its old one. The future must not be dropped.
    pub async fn rotate(&self, id: &KeyId) -> Result<SecretString, Failure> {
        let (before, _lock) = self.edit(id).await?;
        let secret = super::secret();
        self.store.set_key_hash(id, hash(&secret)).await?;
        self.announce(KeyRecord { hash: hash(&secret), ..before });
        Ok(secret.into())
    }

    /// A key's row, with the lock that is held until it is written.
    async fn edit(&self, id: &KeyId) -> Result<(KeyRecord, Lock), Failure> {
        check_not_admin(id)?;
        let lock = self.cluster.lock(&format!("key {id}")).await?;
        let record = self.stored(id).await?;
        if record.revoked_at.is_some() {
            return Err(Failure::invalid("id", format!("The key `{}` has been revoked. Make a new one.", record.name)));
        }
        Ok((record, lock))
    }
}

fn admin_record() -> KeyRecord {
    KeyRecord {
        id: KeyId::admin(),
        name: "admin".into(),
        hash: Vec::new(),
        limits: KeyLimits::default(),
        budget: KeyBudget::default(),
        created_at: 0,
        revoked_at: None,
    }
}

pub(super) fn unknown_key() -> Failure {
    Failure::new(
        Code::InvalidApiKey,
        "This is not a key of this gateway, or it has been rotated. The admin key is MOORAGE_API_KEY, or else in the \
         file admin.key in the gateway's data directory.",
    )
}

fn check_not_admin(id: &KeyId) -> Result<(), Failure> {
    let message = "The admin key has no limits and cannot be revoked. To replace it, change MOORAGE_API_KEY or delete \
                   admin.key, and restart the gateway.";
    if id.is_admin() { Err(Failure::invalid("id", message)) } else { Ok(()) }
}
