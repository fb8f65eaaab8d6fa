//! A key's limit across replicas.
//!
//! Each slot of a key with a limit is a row, and the rows are one queue. Writes are serial, so all replicas read the same
//! order, and each decides from it about its own slots. None takes a lock or waits for another.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use moorage_protocol::failure::Failure;
use serde::{Deserialize, Serialize};
use tokio::time::MissedTickBehavior;

use super::{Capacity, Entry, Limit, NO_LIMIT, SlotUse, Standing};
use crate::cluster::{Cluster, Notice, Topic};
use crate::id::KeyId;
use crate::store::{SharedSlotState, SlotRecord, Store};

/// A replica that dies sends no notice.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// What the queue of all replicas says of a request for a slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Share {
    /// The answer is on its way, or a slot is being given up for it.
    #[default]
    Coming,
    AllBusy,
    Given,
}

/// The rows of this key have changed.
#[derive(Serialize, Deserialize)]
struct SlotsChanged(KeyId);

impl Topic for SlotsChanged {
    const NAME: &'static str = "slots";
}

/// This replica's rows, by their numbers.
type Rows = BTreeMap<u64, (KeyId, SharedSlotState)>;

impl Entry {
    /// The standing of a request that the key's limit across replicas holds back.
    pub(super) fn standing_without_share(&self) -> Option<Standing> {
        match self.share {
            _ if self.key_limit == NO_LIMIT => None,
            Share::Coming => Some(Standing::Promised),
            Share::AllBusy => Some(Standing::Waiting(Limit::Key(self.key_limit))),
            Share::Given => None,
        }
    }

    fn row(&self) -> Option<(KeyId, SharedSlotState)> {
        let state = match self.held {
            Some((SlotUse::Busy, _)) => SharedSlotState::Busy,
            Some((SlotUse::Idle, _)) => SharedSlotState::Idle,
            Some((SlotUse::Leaving, _)) => SharedSlotState::Leaving,
            None if self.share == Share::Given => SharedSlotState::Busy,
            None => SharedSlotState::Waiting,
        };
        (self.key_limit != NO_LIMIT).then(|| (self.key.clone(), state))
    }
}

impl Capacity {
    /// From now on a key with a limit gets a slot only through the future that this returns, which never ends.
    pub fn share(&self, store: Store, cluster: Cluster) -> impl Future<Output = ()> + Send + use<> {
        let has_changed = self.0.lock().has_changed.insert(Default::default()).clone();
        let (capacity, notices) = (self.clone(), cluster.subscribe::<SlotsChanged>());
        async move {
            let (mut notices, mut written) = (pin!(notices.ready_chunks(1024)), Rows::new());
            let mut ticks = tokio::time::interval(LOOK_EVERY);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                let mut stale = tokio::select! {
                    () = has_changed.notified() => HashSet::new(),
                    Some(notices) = notices.next() => notices.into_iter().filter_map(changed_key).collect(),
                    _ = ticks.tick() => written.values().map(|(key, _)| key.clone()).collect(),
                };
                // The store has logged a failure, and the next tick tries again.
                if capacity.write_rows(&store, &cluster, &mut written, &mut stale).await.is_ok() {
                    for key in stale.iter().filter(|key| has_open_question(&written, key)) {
                        if let Ok(queue) = store.key_slots(key).await {
                            capacity.follow_queue(cluster.replica(), key, &queue);
                        }
                    }
                }
            }
        }
    }

    /// Writes what differs from `written`, and adds those rows' keys to `stale`.
    async fn write_rows(
        &self,
        store: &Store,
        cluster: &Cluster,
        written: &mut Rows,
        stale: &mut HashSet<KeyId>,
    ) -> Result<(), Failure> {
        let rows: Rows = self.0.lock().entries.iter().filter_map(|(number, it)| Some((*number, it.row()?))).collect();
        let gone = written.iter().filter(|(number, _)| !rows.contains_key(number));
        let changed = rows.iter().filter(|(number, row)| written.get(number) != Some(row));
        let changes: Vec<_> = gone
            .map(|(number, (key, _))| (*number, key.clone(), None))
            .chain(changed.map(|(number, (key, state))| (*number, key.clone(), Some(*state))))
            .collect();
        if changes.is_empty() {
            return Ok(());
        }
        store.set_key_slots(cluster.replica(), &changes).await?;
        *written = rows;
        for key in changes.into_iter().map(|(_, key, _)| key).collect::<HashSet<_>>() {
            cluster.publish(&SlotsChanged(key.clone()));
            stale.insert(key);
        }
        Ok(())
    }

    fn follow_queue(&self, replica: &str, key: &KeyId, queue: &[SlotRecord]) {
        let mut slots = self.0.lock();
        let Some(limit) = slots.entries.values().rfind(|entry| entry.key == *key).map(|it| it.key_limit) else {
            return;
        };
        let mut has_changed = false;
        for (row, share) in shares(queue, limit).filter(|(row, _)| row.replica == replica) {
            if let Some(entry) = slots.entries.get_mut(&row.number).filter(|entry| entry.share != Share::Given) {
                has_changed |= std::mem::replace(&mut entry.share, share) != share;
            }
        }
        for row in evicted(queue, limit).filter(|row| row.replica == replica) {
            if slots.entries.get(&row.number).is_some_and(|entry| matches!(entry.held, Some((SlotUse::Idle, _)))) {
                slots.update(row.number, SlotUse::Leaving, Standing::Evicted);
                has_changed = true;
            }
        }
        if has_changed {
            slots.serve_waiting();
        }
    }

    /// Takes each key's limit from `limit_of`, since another replica may have changed it.
    pub fn renew_key_limits(&self, limit_of: impl Fn(&KeyId) -> Option<usize>) {
        let limits: HashMap<_, _> = self.0.lock().entries.values().map(|it| (it.key.clone(), it.key_limit)).collect();
        for (key, old) in limits {
            if let Some(new) = limit_of(&key).filter(|new| *new != old) {
                self.set_key_limit(&key, new);
            }
        }
    }
}

/// What a lost notice would have said is read at the next tick.
fn changed_key(notice: Notice<SlotsChanged>) -> Option<KeyId> {
    match notice {
        Notice::Received(SlotsChanged(key)) => Some(key),
        Notice::Missed => None,
    }
}

/// The queue decides only about slots that wait or are idle.
fn has_open_question(rows: &Rows, key: &KeyId) -> bool {
    rows.values().any(|(own, state)| own == key && matches!(state, SharedSlotState::Waiting | SharedSlotState::Idle))
}

fn count(queue: &[SlotRecord], state: SharedSlotState) -> usize {
    queue.iter().filter(|row| row.state == state).count()
}

/// The answer to each row that waits. A row counts all before it, so one that has been given its share and does not show
/// that yet is never overlooked.
fn shares(queue: &[SlotRecord], limit: usize) -> impl Iterator<Item = (&SlotRecord, Share)> {
    let held = queue.len() - count(queue, SharedSlotState::Waiting);
    let yielding = count(queue, SharedSlotState::Idle) + count(queue, SharedSlotState::Leaving);
    let waiting = queue.iter().filter(|row| row.state == SharedSlotState::Waiting);
    waiting.zip(held..).map(move |(row, ahead)| match ahead.checked_sub(limit) {
        None => (row, Share::Given),
        Some(surplus) if surplus < yielding => (row, Share::Coming),
        Some(_) => (row, Share::AllBusy),
    })
}

/// The idle rows that must make room, those first that have been idle longest.
fn evicted(queue: &[SlotRecord], limit: usize) -> impl Iterator<Item = &SlotRecord> {
    let mut idle: Vec<_> = queue.iter().filter(|row| row.state == SharedSlotState::Idle).collect();
    idle.sort_by_key(|row| row.since);
    idle.into_iter().take((queue.len() - count(queue, SharedSlotState::Leaving)).saturating_sub(limit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_is_served_in_order_and_the_longest_idle_slots_make_room() {
        use SharedSlotState::*;
        let row = |(number, (state, since))| SlotRecord { replica: String::new(), number, state, since };
        let states = [(Idle, 9), (Waiting, 0), (Busy, 0), (Waiting, 0), (Idle, 1), (Leaving, 0), (Waiting, 0)];
        let queue: Vec<_> = (0..).zip(states).map(row).collect();
        let decide = |limit| {
            let shares: Vec<_> = shares(&queue, limit).map(|(_, share)| share).collect();
            (shares, evicted(&queue, limit).map(|row| row.number).collect::<Vec<_>>())
        };
        assert_eq!(decide(7), (vec![Share::Given; 3], vec![]));
        assert_eq!(decide(5), (vec![Share::Given, Share::Coming, Share::Coming], vec![4]));
        assert_eq!(decide(2), (vec![Share::Coming, Share::AllBusy, Share::AllBusy], vec![4, 0]));
    }
}
