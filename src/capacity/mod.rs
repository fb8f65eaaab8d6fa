//! The limits on what sessions use at once, shared fairly among API keys.
//!
//! A free slot goes to the waiting key that holds the fewest, and keys that hold equally many take turns. If none is
//! free, the session that has been idle longest is told to give its slot up.

mod shares;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use moorage_protocol::failure::{Code, Failure};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use self::shares::Share;
use crate::id::KeyId;

/// The limit of a key that has none.
pub const NO_LIMIT: usize = usize::MAX;
/// The most requests of one key that wait for one kind of slot.
const MAX_WAITING_PER_KEY: usize = 256;

/// One limited resource.
#[derive(Clone)]
pub struct Capacity(Arc<Mutex<Slots>>);

/// What has become of a request for a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Every slot that this limit allows is busy.
    Waiting(Limit),
    /// Too many other requests of the key are waiting.
    Refused,
    /// It will get a slot that is being given up.
    Promised,
    Granted,
    /// It holds a slot that another needs.
    Evicted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Gateway(usize),
    Key(usize),
}

/// What the holder of a slot is doing with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SlotUse {
    #[default]
    Busy,
    Idle,
    /// It is about to release the slot.
    Leaving,
}

/// How a capacity is being used. Holders that are leaving are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub limit: usize,
    pub busy: usize,
    pub idle: usize,
    pub waiting: usize,
}

/// A slot, or a place in the queue for one. Dropping it releases either.
pub struct Slot {
    capacity: Capacity,
    number: u64,
    standing: watch::Receiver<Standing>,
}

struct Slots {
    limit: usize,
    /// Counts requests and changes of use, to order both.
    clock: u64,
    entries: BTreeMap<u64, Entry>,
    /// The entries that are not held, each with when it came or when its key was last served, whichever is later.
    waiting: BTreeMap<u64, u64>,
    has_idle: Arc<Notify>,
    /// Told of each change, if keys' limits hold across replicas.
    has_changed: Option<Arc<Notify>>,
}

struct Entry {
    key: KeyId,
    key_limit: usize,
    /// Its use and since when, once it has been granted.
    held: Option<(SlotUse, u64)>,
    standing: watch::Sender<Standing>,
    share: Share,
}

impl Standing {
    pub fn is_held(self) -> bool {
        matches!(self, Self::Granted | Self::Evicted)
    }
}

impl Capacity {
    pub fn new(limit: usize) -> Self {
        let (entries, waiting, has_idle) = Default::default();
        Self(Arc::new(Mutex::new(Slots { limit, clock: 0, entries, waiting, has_idle, has_changed: None })))
    }

    /// A lower limit takes no slot from a holder that is busy.
    pub fn set_limit(&self, limit: usize) {
        let mut slots = self.0.lock();
        slots.limit = limit;
        slots.serve_waiting();
    }

    pub fn request(&self, key: &KeyId, key_limit: usize) -> Slot {
        self.add(key, key_limit, None)
    }

    /// A slot for a sandbox that is running already, and so cannot be refused.
    pub fn force(&self, key: &KeyId, key_limit: usize) -> Slot {
        self.add(key, key_limit, Some((SlotUse::Busy, 0)))
    }

    /// Waits for a slot, for work that has no session's task behind it.
    pub async fn acquire(&self, key: &KeyId, key_limit: usize) -> Result<Slot, Failure> {
        let mut slot = self.request(key, key_limit);
        let _ = slot.standing.wait_for(|standing| standing.is_held() || *standing == Standing::Refused).await;
        if slot.standing() == Standing::Refused { Err(too_many_waiting()) } else { Ok(slot) }
    }

    /// Whether a request of this key would be served without waiting for a busy holder.
    pub fn has_room(&self, key: &KeyId, key_limit: usize) -> bool {
        let slots = self.0.lock();
        let claims = || slots.entries.values().filter(|entry| entry.held.is_none_or(|(used, _)| used == SlotUse::Busy));
        claims().count() < slots.limit && claims().filter(|entry| entry.key == *key).count() < key_limit
    }

    pub fn load(&self) -> Load {
        let slots = self.0.lock();
        let count =
            |wanted| slots.entries.values().filter(|it| it.held.is_some_and(|(used, _)| used == wanted)).count();
        Load {
            limit: slots.limit,
            busy: count(SlotUse::Busy),
            idle: count(SlotUse::Idle),
            waiting: slots.waiting.len(),
        }
    }

    /// Returns once a holder has become idle since the last call. It is for one caller.
    pub async fn until_one_is_idle(&self) {
        let has_idle = self.0.lock().has_idle.clone();
        has_idle.notified().await;
    }

    /// Tells up to `count` holders to leave, those first that have been idle longest. Returns how many it has told.
    pub fn evict_idle(&self, count: usize) -> usize {
        self.0.lock().evict_idle(None, count)
    }

    /// Changes the limit of a key's requests so far. Of its holders beyond that, the longest idle ones are evicted.
    pub fn set_key_limit(&self, key: &KeyId, key_limit: usize) {
        let mut slots = self.0.lock();
        let mut staying = 0_usize;
        for entry in slots.entries.values_mut().filter(|entry| entry.key == *key) {
            entry.key_limit = key_limit;
            staying += usize::from(entry.held.is_some_and(|(used, _)| used != SlotUse::Leaving));
        }
        slots.evict_idle(Some(key), staying.saturating_sub(key_limit));
        slots.serve_waiting();
    }

    fn add(&self, key: &KeyId, key_limit: usize, held: Option<(SlotUse, u64)>) -> Slot {
        let mut slots = self.0.lock();
        slots.clock += 1;
        let number = slots.clock;
        let (standing, receiver) = watch::channel(if held.is_some() { Standing::Granted } else { Standing::Refused });
        let waiting = slots.waiting.keys().filter(|number| slots.entries[*number].key == *key).count();
        if held.is_some() || waiting < MAX_WAITING_PER_KEY {
            slots
                .entries
                .insert(number, Entry { key: key.clone(), key_limit, held, standing, share: Share::default() });
            slots.waiting.extend(held.is_none().then_some((number, number)));
            slots.serve_waiting();
        }
        Slot { capacity: self.clone(), number, standing: receiver }
    }
}

pub fn too_many_waiting() -> Failure {
    let message = format!("This key has {MAX_WAITING_PER_KEY} requests waiting for their turn already.");
    Failure::new(Code::TooManySessions, message).retry_after(2)
}

impl Slot {
    pub fn standing(&mut self) -> Standing {
        *self.standing.borrow_and_update()
    }

    /// Waits until the standing differs from the one that was last returned. Safe to cancel.
    pub async fn changed(&mut self) -> Standing {
        if self.standing.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
        self.standing()
    }

    /// A holder that has become busy keeps its slot, even if it had been told to give it up.
    pub fn set_use(&self, used: SlotUse) {
        let mut slots = self.capacity.0.lock();
        slots.clock += 1;
        let since = slots.clock;
        if let Some(entry) = slots.entries.get_mut(&self.number).filter(|entry| entry.held.is_some()) {
            entry.held = Some((used, since));
            entry.set(Standing::Granted);
            slots.serve_waiting();
            if used == SlotUse::Idle {
                slots.has_idle.notify_one();
            }
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut slots = self.capacity.0.lock();
        slots.entries.remove(&self.number);
        slots.waiting.remove(&self.number);
        slots.serve_waiting();
    }
}

impl Entry {
    fn set(&self, standing: Standing) {
        self.standing.send_if_modified(|old| std::mem::replace(old, standing) != standing);
    }
}

impl Slots {
    fn note_change(&self) {
        self.has_changed.iter().for_each(|it| it.notify_one());
    }

    /// Follows every change.
    fn serve_waiting(&mut self) {
        self.note_change();
        if self.waiting.is_empty() {
            return;
        }
        let mut held_by_key: HashMap<KeyId, usize> = HashMap::new();
        // Those who can give up their slot, in the order in which they are asked to.
        let mut yielding = Vec::new();
        for (&number, entry) in &self.entries {
            let Some((used, since)) = entry.held else { continue };
            *held_by_key.entry(entry.key.clone()).or_default() += 1;
            if used != SlotUse::Busy {
                yielding.push((used == SlotUse::Idle, since, number));
            }
        }
        yielding.sort_unstable();
        let mut held = self.entries.len() - self.waiting.len();

        for number in self.queue(&held_by_key) {
            let entry = &self.entries[&number];
            if let Some(standing) = entry.standing_without_share().filter(|_| self.has_changed.is_some()) {
                entry.set(standing);
                continue;
            }
            let Entry { key, key_limit, .. } = entry;
            let held_by_own_key = held_by_key.entry(key.clone()).or_default();
            let limit = if *held_by_own_key >= *key_limit {
                Limit::Key(*key_limit)
            } else if held >= self.limit {
                Limit::Gateway(self.limit)
            } else {
                *held_by_own_key += 1;
                held += 1;
                self.grant(number);
                continue;
            };
            let would_help = |holder: u64| matches!(limit, Limit::Gateway(_)) || self.entries[&holder].key == *key;
            match yielding.iter().position(|&(_, _, holder)| would_help(holder)) {
                Some(index) => {
                    self.update(yielding.remove(index).2, SlotUse::Leaving, Standing::Evicted);
                    self.entries[&number].set(Standing::Promised);
                }
                None => self.entries[&number].set(Standing::Waiting(limit)),
            }
        }
    }

    /// The waiting entries, by how many slots their keys would hold before each is served, and then by their turn.
    fn queue(&self, held_by_key: &HashMap<KeyId, usize>) -> Vec<u64> {
        let mut would_hold = HashMap::new();
        let mut queue = Vec::with_capacity(self.waiting.len());
        for (&number, &since) in &self.waiting {
            let key = &self.entries[&number].key;
            let count = would_hold.entry(key).or_insert_with(|| held_by_key.get(key).copied().unwrap_or(0));
            queue.push((*count, since, number));
            *count += 1;
        }
        queue.sort_unstable();
        queue.into_iter().map(|(.., number)| number).collect()
    }

    /// The key's other requests go behind those of the keys that are waiting now.
    fn grant(&mut self, number: u64) {
        self.clock += 1;
        self.waiting.remove(&number);
        for (other, since) in &mut self.waiting {
            if self.entries[other].key == self.entries[&number].key {
                *since = self.clock;
            }
        }
        self.update(number, SlotUse::Busy, Standing::Granted);
    }

    fn evict_idle(&mut self, key: Option<&KeyId>, count: usize) -> usize {
        let mut idle = Vec::new();
        for (&number, entry) in self.entries.iter().filter(|(_, entry)| key.is_none_or(|key| entry.key == *key)) {
            if let Some((SlotUse::Idle, since)) = entry.held {
                idle.push((since, number));
            }
        }
        idle.sort_unstable();
        idle.truncate(count);
        for &(_, number) in &idle {
            self.update(number, SlotUse::Leaving, Standing::Evicted);
        }
        idle.len()
    }

    fn update(&mut self, number: u64, used: SlotUse, standing: Standing) {
        if let Some(entry) = self.entries.get_mut(&number) {
            entry.held = Some((used, self.clock));
            entry.set(standing);
        }
        self.note_change();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANY: usize = usize::MAX;

    #[test]
    fn the_longest_idle_holder_is_evicted_and_keeps_its_slot_if_it_has_become_busy() {
        let (capacity, key) = (Capacity::new(2), KeyId::random());
        let (mut first, mut second) = (capacity.request(&key, ANY), capacity.request(&key, ANY));
        second.set_use(SlotUse::Idle);
        first.set_use(SlotUse::Idle);
        let mut third = capacity.request(&key, ANY);
        assert_eq!([first.standing(), second.standing()], [Standing::Granted, Standing::Evicted]);
        second.set_use(SlotUse::Busy);
        assert_eq!([first.standing(), second.standing()], [Standing::Evicted, Standing::Granted]);
        assert_eq!(third.standing(), Standing::Promised);
        assert_eq!(capacity.request(&key, ANY).standing(), Standing::Waiting(Limit::Gateway(2)));
        drop(first);
        assert_eq!(third.standing(), Standing::Granted);
    }

    #[test]
    fn a_free_slot_goes_to_the_key_that_holds_the_fewest() {
        let (capacity, greedy, modest) = (Capacity::new(2), KeyId::random(), KeyId::random());
        let mut of_greedy: Vec<Slot> = (0..5).map(|_| capacity.request(&greedy, ANY)).collect();
        let mut of_modest = capacity.request(&modest, ANY);
        of_greedy.remove(0);
        assert_eq!(of_modest.standing(), Standing::Granted);
    }

    #[test]
    fn keys_take_turns_at_one_slot_and_share_several_that_come_free_at_once() {
        let (capacity, keys) = (Capacity::new(1), [KeyId::random(), KeyId::random()]);
        let mut queue = Vec::from([0, 0, 0, 0, 1, 1].map(|key| (key, capacity.request(&keys[key], ANY))));
        let mut served = Vec::new();
        while let Some(index) = queue.iter_mut().position(|(_, slot)| slot.standing().is_held()) {
            served.push(queue.remove(index).0);
        }
        assert_eq!(served, [0, 0, 1, 0, 1, 0]);

        let capacity = Capacity::new(0);
        let mut queue = [0, 0, 0, 1, 1].map(|key| capacity.request(&keys[key], ANY));
        capacity.set_limit(3);
        assert_eq!(queue.each_mut().map(|slot| slot.standing().is_held()), [true, true, false, true, false]);
        assert_eq!(capacity.load(), Load { limit: 3, busy: 3, idle: 0, waiting: 2 });
    }

    #[test]
    fn a_key_at_its_own_limit_evicts_only_its_own_sessions_and_its_queue_is_bounded() {
        let (capacity, key, other) = (Capacity::new(9), KeyId::random(), KeyId::random());
        let (_own, mut others) = (capacity.request(&key, 1), capacity.request(&other, ANY));
        others.set_use(SlotUse::Idle);
        let mut queue: Vec<Slot> = (0..=MAX_WAITING_PER_KEY).map(|_| capacity.request(&key, 1)).collect();
        assert_eq!(queue[0].standing(), Standing::Waiting(Limit::Key(1)));
        assert_eq!(queue[MAX_WAITING_PER_KEY].standing(), Standing::Refused);
        assert_eq!(others.standing(), Standing::Granted);
    }
}
