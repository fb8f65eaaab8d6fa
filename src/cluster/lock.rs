//! Locks by name, which hold across replicas.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use moorage_protocol::failure::Failure;
use parking_lot::Mutex;

use super::membership::Member;
use super::{Cluster, patiently};
use crate::keyed_lock::{ExclusiveGuard, SharedGuard};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Held until it is dropped, or its replica is expelled.
pub struct Lock {
    row: Option<LockRow>,
    local: LocalGuard,
}

enum LocalGuard {
    Shared { _guard: SharedGuard },
    Exclusive(ExclusiveGuard),
}

/// The numbers of the locks that this replica holds or is asking for.
#[derive(Default)]
pub(super) struct HeldLocks(Mutex<(BTreeSet<i64>, i64)>);

struct LockRow {
    member: Arc<Member>,
    number: i64,
}

impl Cluster {
    /// Waits for as long as another holds a lock of this name. Safe to cancel.
    pub async fn lock(&self, name: &str) -> Result<Lock, Failure> {
        let local = LocalGuard::Exclusive(self.local_locks.exclusive(name.to_owned()).await);
        Ok(Lock { row: self.lock_row(name, true).await?, local })
    }

    /// The same for a lock that only [`Self::lock`] excludes.
    pub async fn lock_shared(&self, name: &str) -> Result<Lock, Failure> {
        let local = LocalGuard::Shared { _guard: self.local_locks.shared(name.to_owned()).await };
        Ok(Lock { row: self.lock_row(name, false).await?, local })
    }

    async fn lock_row(&self, name: &str, is_exclusive: bool) -> Result<Option<LockRow>, Failure> {
        let Some(member) = &self.member else { return Ok(None) };
        // A name may hold a client's text, of any length.
        let (row, name) = (LockRow::new(member), blake3::hash(name.as_bytes()).to_hex());
        let mut pause = FIRST_PAUSE;
        while !Box::pin(patiently(|| member.database.try_lock(&member.id, row.number, &name, is_exclusive))).await? {
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        Ok(Some(row))
    }
}

impl Lock {
    /// Makes it a shared lock, with no gap in which another could take an exclusive one.
    pub async fn downgrade(self) -> Self {
        let Self { row, local } = self;
        if let Some(LockRow { member, number }) = &row {
            // If this fails, the lock stays exclusive, which only makes others wait.
            let _ = member.database.downgrade(&member.id, *number).await;
        }
        match local {
            LocalGuard::Exclusive(guard) => Self { row, local: LocalGuard::Shared { _guard: guard.downgrade() } },
            local => Self { row, local },
        }
    }
}

impl LockRow {
    fn new(member: &Arc<Member>) -> Self {
        let (held, next) = &mut *member.locks.0.lock();
        let number = std::mem::replace(next, *next + 1);
        held.insert(number);
        Self { member: member.clone(), number }
    }
}

impl Drop for LockRow {
    fn drop(&mut self) {
        let (member, number) = (self.member.clone(), self.number);
        member.locks.0.lock().0.remove(&number);
        self.member.spawn(async move {
            // If this fails, the row goes with the next heartbeat.
            let _ = member.database.unlock(&member.id, number).await;
        });
    }
}

impl Member {
    /// A call that was cancelled or has failed may have left a row that nobody here holds.
    pub async fn drop_forgotten_locks(&self) -> anyhow::Result<()> {
        let (held, next) = self.locks.0.lock().clone();
        self.database.unlock_others(&self.id, &Vec::from_iter(held), next).await
    }
}
