//! Keeping a copy of a session's newest events at a replica that has readers for them and does not own the session.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use futures::{StreamExt, TryStreamExt};
use moorage_protocol::failure::Failure;
use serde::{Deserialize, Serialize};
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;
use tokio_util::task::AbortOnDropHandle;

use super::{FIRST_PAUSE, LONGEST_PAUSE};
use crate::cluster::{Cluster, Notice, Owner, Peer, Topic};
use crate::id::SessionId;
use crate::session::event_log::{LogWriter, StartMirror};
use crate::session::{Services, Sessions};
use crate::store::Store;

/// Without word of a new owner, a mirror still looks for one this often.
const RECHECK: Duration = Duration::from_secs(10);

pub struct Mirrors {
    cluster: Cluster,
    store: Store,
}

/// Some of this session's stored events have been hidden.
#[derive(Serialize, Deserialize)]
struct EventsHidden(SessionId);

impl Topic for EventsHidden {
    const NAME: &'static str = "events hidden";
}

impl Mirrors {
    pub fn of(Services { cluster, store, .. }: &Services) -> Option<Arc<dyn StartMirror>> {
        cluster.is_shared().then(|| Arc::new(Self { cluster: cluster.clone(), store: store.clone() }) as _)
    }
}

impl Sessions {
    /// Makes the readers of all replicas take a session's stored events from the store, where some have changed.
    pub(in crate::session) fn forget_stored_events(&self, session: &SessionId) {
        self.logs.of(session).forget_stored();
        self.cluster().publish(&EventsHidden(session.clone()));
    }

    pub(super) async fn hear_of_hidden_events(self) {
        let mut notices = pin!(self.cluster().subscribe());
        while let Some(notice) = notices.next().await {
            let sessions = match notice {
                Notice::Received(EventsHidden(session)) => vec![session],
                Notice::Missed => self.registry.ids(),
            };
            sessions.iter().for_each(|session| self.logs.of(session).forget_stored());
        }
    }
}

/// Sends a line of JSON for each change of the session's log, for as long as its task runs here.
pub async fn serve(State(sessions): State<Sessions>, Path(id): Path<SessionId>) -> Body {
    let lines = sessions.logs.of(&id).updates().map(|update| {
        let mut line = serde_json::to_vec(&update)?;
        line.push(b'\n');
        serde_json::Result::Ok(line)
    });
    Body::from_stream(lines)
}

impl StartMirror for Mirrors {
    fn start(&self, session: &SessionId, log: LogWriter) -> AbortOnDropHandle<()> {
        let (cluster, store, session) = (self.cluster.clone(), self.store.clone(), session.clone());
        AbortOnDropHandle::new(tokio::spawn(async move {
            // The readers get a failure of the database from their own next read.
            while follow_owners(&cluster, &store, &session, &log).await.is_err() {
                log.clear();
                tokio::time::sleep(LONGEST_PAUSE).await;
            }
        }))
    }
}

/// Ends when the session is deleted, or a task of this replica has taken the log over.
async fn follow_owners(cluster: &Cluster, store: &Store, session: &SessionId, log: &LogWriter) -> Result<(), Failure> {
    let mut new_owners = pin!(cluster.new_owners(session.clone()));
    let mut pause = FIRST_PAUSE;
    while log.is_current() {
        let owner = cluster.owner(session).await?;
        // The readers now find in the store all that earlier owners have written.
        log.clear();
        match owner {
            Owner::Nobody if store.session(session).await?.is_none() => log.close(),
            Owner::Nobody => {
                let _ = tokio::time::timeout(RECHECK, new_owners.next()).await;
                pause = FIRST_PAUSE;
            }
            owner => {
                if let Owner::Other(owner) = owner {
                    let copied = copy(&owner, session, log).await;
                    copied.unwrap_or_else(|error| tracing::debug!("cannot follow {session}: {error:#}"));
                    log.clear();
                }
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
        }
    }
    Ok(())
}

async fn copy(owner: &Peer, session: &SessionId, log: &LogWriter) -> anyhow::Result<()> {
    let bytes = owner.stream(&format!("/sessions/{session}/log")).await?.map_err(std::io::Error::other);
    let mut lines = pin!(FramedRead::new(StreamReader::new(bytes), LinesCodec::new()));
    while let Some(line) = lines.try_next().await? {
        // The parser's error could quote the conversation.
        log.apply(serde_json::from_str(&line).map_err(|_| anyhow::anyhow!("its owner has sent a broken line"))?);
    }
    Ok(())
}
