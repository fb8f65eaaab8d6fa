//! The keys that a gateway has read from its database.

use std::collections::HashMap;

use super::caller::Caller;
use crate::id::KeyId;
use crate::store::KeyRecord;

#[derive(Debug, Default)]
pub(super) struct KnownKeys {
    /// Looking up a hash, not the key, tells a guesser nothing by its time.
    by_hash: HashMap<Vec<u8>, KeyId>,
    by_id: HashMap<KeyId, KnownKey>,
    readings: u64,
}

#[derive(Debug)]
struct KnownKey {
    caller: Caller,
    hash: Vec<u8>,
    reading: Reading,
}

/// When a read of the database began. Answers can come in any order, and a late one must not undo a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Reading(u64);

impl KnownKeys {
    pub fn begin_reading(&mut self) -> Reading {
        self.readings += 1;
        Reading(self.readings)
    }

    /// Adds a key or brings it up to date, which ends what a revoked key or a replaced secret has open.
    pub fn update(&mut self, record: KeyRecord, reading: Reading) -> Caller {
        let KeyRecord { id, name, hash, limits, budget, revoked_at, .. } = record;
        let known = self.by_id.entry(id.clone()).or_insert_with(|| {
            self.by_hash.insert(hash.clone(), id.clone());
            KnownKey { caller: Caller::new(id.clone(), name, limits.clone()), hash: hash.clone(), reading }
        });
        if reading >= known.reading {
            known.reading = reading;
            known.caller.set(limits, budget);
            if known.hash != hash {
                self.by_hash.remove(&std::mem::replace(&mut known.hash, hash.clone()));
                self.by_hash.insert(hash, id);
                known.caller = known.caller.rotate();
            }
        }
        if revoked_at.is_some() {
            known.caller.revoke();
        }
        known.caller.clone()
    }

    pub fn with_id(&self, id: &KeyId) -> Option<Caller> {
        self.by_id.get(id).map(|known| known.caller.clone())
    }

    pub fn with_hash(&self, hash: &[u8]) -> Option<Caller> {
        self.with_id(self.by_hash.get(hash)?)
    }

    /// The hash of the secret by which a caller came, unless that has been replaced.
    pub fn hash_of(&self, caller: &Caller) -> Option<Vec<u8>> {
        self.by_id.get(caller.id()).filter(|_| !caller.rotation().is_cancelled()).map(|known| known.hash.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_answer_does_not_bring_a_replaced_secret_back() {
        let (mut known, id) = (KnownKeys::default(), KeyId::random());
        let record = |hash: u8| KeyRecord {
            id: id.clone(),
            name: "ci".into(),
            hash: vec![hash],
            limits: Default::default(),
            budget: Default::default(),
            created_at: 0,
            revoked_at: None,
        };
        let [first, slow, last] = [(); 3].map(|()| known.begin_reading());
        let old = known.update(record(1), first);
        let new = known.update(record(2), last);
        known.update(record(1), slow);
        assert!(old.rotation().is_cancelled() && !new.rotation().is_cancelled());
        assert!(known.with_hash(&[1]).is_none() && known.with_hash(&[2]).is_some());
    }
}
