//! Telling those who show a list of sessions which ones have changed.

use std::collections::HashSet;
use std::hash::Hash;
use std::pin::pin;
use std::time::Duration;

use futures::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::broadcast::{Receiver, Sender};

use super::Sessions;
use crate::access::Caller;
use crate::cluster::{Notice, Topic};
use crate::id::{KeyId, SessionId};
use crate::store::SessionRecord;

/// How many changes a follower may be behind.
const BACKLOG: usize = 1024;
/// A session that streams a reply changes ten times a second.
const BATCH_TIME: Duration = Duration::from_millis(500);
/// How long a replica gathers its changes for a notice to the others.
const NOTICE_TIME: Duration = Duration::from_millis(100);
/// As many as fit.
const CHANGES_PER_NOTICE: usize = 64;

#[derive(Clone)]
pub(super) struct Announcer(Sender<Announcement>);

#[derive(Clone)]
enum Announcement {
    Own(KeyId, SessionId),
    OfOtherReplica(KeyId, SessionId),
    /// Changes on other replicas may have been missed.
    Missed,
}

/// `None` if the sender has lost track.
#[derive(Serialize, Deserialize)]
struct SessionsChanged(Option<Vec<(KeyId, SessionId)>>);

impl Topic for SessionsChanged {
    const NAME: &'static str = "changes";
}

pub enum Changed {
    /// Any session may have changed.
    Unknown,
    /// These have been made, changed or deleted.
    Sessions(HashSet<SessionId>),
}

impl Announcement {
    fn own(self) -> Result<Option<(KeyId, SessionId)>, RecvError> {
        Ok(if let Self::Own(key, id) = self { Some((key, id)) } else { None })
    }

    fn seen_by(self, caller: &Caller) -> Result<Option<SessionId>, RecvError> {
        match self {
            Self::Own(owner, id) | Self::OfOtherReplica(owner, id) => Ok(caller.sees(&owner).then_some(id)),
            Self::Missed => Err(RecvError::Lagged(0)),
        }
    }
}

impl Default for Announcer {
    fn default() -> Self {
        Self(Sender::new(BACKLOG))
    }
}

impl Announcer {
    /// Call this once the change is stored.
    pub fn announce(&self, session: &SessionRecord) {
        let _ = self.0.send(Announcement::Own(session.key_id.clone(), session.id.clone()));
    }
}

impl Sessions {
    /// Tells the other replicas of this one's changes, and this one's followers of theirs.
    pub(super) fn share_changes(&self) {
        if !self.cluster().is_shared() {
            return;
        }
        let (cluster, followers) = (self.cluster().clone(), self.changes.0.clone());
        let (mut changes, notices) = (followers.subscribe(), cluster.subscribe());
        let telling = async move {
            loop {
                match next_batch(&mut changes, NOTICE_TIME, Announcement::own).await {
                    Ok(batch) => Vec::from_iter(batch)
                        .chunks(CHANGES_PER_NOTICE)
                        .for_each(|some| cluster.publish(&SessionsChanged(Some(some.to_vec())))),
                    Err(RecvError::Lagged(_)) => cluster.publish(&SessionsChanged(None)),
                    Err(RecvError::Closed) => return,
                }
            }
        };
        let hearing = async move {
            let mut notices = pin!(notices);
            while let Some(notice) = notices.next().await {
                let Notice::Received(SessionsChanged(Some(changed))) = notice else {
                    let _ = followers.send(Announcement::Missed);
                    continue;
                };
                changed.into_iter().for_each(|(key, id)| _ = followers.send(Announcement::OfOtherReplica(key, id)));
            }
        };
        tokio::spawn(
            self.services.abandoned.clone().run_until_cancelled_owned(futures::future::join(telling, hearing)),
        );
    }

    /// The changes from now on to the sessions that the caller sees. The first is `Unknown`.
    pub fn changes(&self, caller: Caller) -> impl Stream<Item = Changed> + Send + use<> {
        let batches = futures::stream::unfold((self.changes.0.subscribe(), caller), async |(mut changes, caller)| {
            let changed = match next_batch(&mut changes, BATCH_TIME, |it| it.seen_by(&caller)).await {
                Ok(ids) => Changed::Sessions(ids),
                Err(RecvError::Lagged(_)) => {
                    changes = changes.resubscribe();
                    Changed::Unknown
                }
                Err(RecvError::Closed) => return None,
            };
            Some((changed, (changes, caller)))
        });
        futures::stream::iter([Changed::Unknown])
            .chain(batches)
            .take_until(self.services.abandoned.clone().cancelled_owned())
    }
}

/// Waits for a change that `pick` keeps, and gathers those of the `time` after it.
async fn next_batch<T: Eq + Hash>(
    changes: &mut Receiver<Announcement>,
    time: Duration,
    pick: impl Fn(Announcement) -> Result<Option<T>, RecvError>,
) -> Result<HashSet<T>, RecvError> {
    let mut batch = HashSet::new();
    while batch.is_empty() {
        batch.extend(pick(changes.recv().await?)?);
    }
    let end = tokio::time::Instant::now() + time;
    while let Ok(change) = tokio::time::timeout_at(end, changes.recv()).await {
        batch.extend(pick(change?)?);
    }
    Ok(batch)
}
