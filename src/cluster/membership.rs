//! Being a replica: joining, the heartbeat, expelling those that have none, and leaving.
//!
//! A replica is a row. Its locks, its leases and its right to write all end when that row is deleted, so that one
//! deletion is the whole of a failover's decision.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_util::sync::CancellationToken;

use super::Cluster;
use super::lease::Leases;
use super::listener::Listener;
use super::lock::HeldLocks;
use super::notice::Notices;
use super::peer::Peers;
use super::site::Site;
use crate::config;
use crate::store::{Coordination, ReplicaRecord};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A replica may be expelled when it has had no heartbeat for this long.
const LIFE: Duration = Duration::from_secs(8);
/// A replica stops acting on sandboxes this long before that.
const MARGIN: Duration = Duration::from_secs(2);

pub struct Joining<'a> {
    pub settings: &'a config::Replica,
    pub data_dir: &'a Path,
    /// Whether sandboxes can be reached from any machine, as on Kubernetes.
    pub has_remote_sandboxes: bool,
}

pub(super) struct Member {
    pub id: String,
    pub database: Arc<dyn Coordination>,
    pub site: Site,
    pub listener: Listener,
    pub peers: Peers,
    pub locks: HeldLocks,
    pub leases: Leases,
    pub notices: Notices,
    heartbeats: watch::Sender<Heartbeats>,
    expelled: CancellationToken,
    /// It has left or been expelled.
    pub ended: CancellationToken,
}

#[derive(Clone, Copy)]
struct Heartbeats {
    /// Nobody can have expelled it before then.
    sure_until: Instant,
    /// Since when every heartbeat has succeeded.
    in_touch_since: Option<Instant>,
    is_oldest: bool,
}

impl Cluster {
    /// Joins the replicas of a database. It answers them once it has been given its routes with [`Self::serve`].
    pub async fn join(database: Arc<dyn Coordination>, joining: Joining<'_>) -> anyhow::Result<Self> {
        let id = uuid::Uuid::new_v4().simple().to_string();
        let site = Site::enter(joining.data_dir, &id, joining.has_remote_sandboxes)?;
        let (listener, record) = Listener::bind(&id, joining.settings, &*database).await?;
        let sure_until = Instant::now() + LIFE - MARGIN;
        database.join(&record, LIFE).await.context("cannot join the other replicas")?;
        // A gateway that restarts need not wait for its earlier run to expire.
        for (dead, file) in site.dead_replicas()? {
            database.remove(&dead).await?;
            let _ = std::fs::remove_file(file);
        }
        let ReplicaRecord { address, .. } = record;
        tracing::info!("this is the replica {id}, which the others reach at {address}");
        let member = Arc::new(Member {
            notices: Notices::default(),
            id,
            database,
            site,
            listener,
            peers: Peers::default(),
            locks: HeldLocks::default(),
            leases: Leases::default(),
            heartbeats: watch::Sender::new(Heartbeats { sure_until, in_touch_since: None, is_oldest: false }),
            expelled: CancellationToken::new(),
            ended: CancellationToken::new(),
        });
        member.start_notices().await?;
        member.look_around().await?;
        member.spawn(member.clone().beat());
        member.spawn(member.clone().watch_others());
        Ok(Self { member: Some(member), ..Self::alone() })
    }

    /// Whether this replica does the periodic work that one should do for all. Two may think so for a moment.
    pub fn is_leader(&self) -> bool {
        self.is_in_touch() && self.member.as_ref().is_none_or(|member| member.heartbeats.borrow().is_oldest)
    }

    /// Whether this replica is sure that it has not been expelled.
    pub fn is_in_touch(&self) -> bool {
        self.member.as_ref().is_none_or(|member| member.heartbeats.borrow().sure_until > Instant::now())
    }

    /// Waits for that. The database fences a replica's writes, and this comes before what it cannot fence, such as
    /// stopping a sandbox that another replica may have adopted.
    pub async fn in_touch(&self) {
        if let Some(member) = &self.member {
            let _ = member.heartbeats.subscribe().wait_for(|heartbeats| heartbeats.sure_until > Instant::now()).await;
        }
    }

    /// Waits until this replica finds that the others have taken over from it. Its process must then end.
    pub async fn expelled(&self) {
        match &self.member {
            Some(member) => member.expelled.cancelled().await,
            None => std::future::pending().await,
        }
    }

    /// Leaves its sessions to the others, at once.
    pub async fn leave(&self) {
        let Some(member) = &self.member else { return };
        member.ended.cancel();
        match member.database.remove(&member.id).await {
            Ok(()) => member.site.leave(),
            Err(error) => tracing::warn!("cannot tell the other replicas that this one has left: {error:#}"),
        }
    }
}

impl Member {
    /// Runs `work` for as long as this is a replica.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.ended.clone().run_until_cancelled_owned(work));
    }

    async fn beat(self: Arc<Self>) {
        let mut ticks = ticks();
        loop {
            ticks.tick().await;
            let sent_at = Instant::now();
            match self.database.renew(&self.id, LIFE).await {
                Ok(true) => self.heartbeats.send_modify(|heartbeats| {
                    let since = heartbeats.in_touch_since.filter(|_| heartbeats.sure_until > Instant::now());
                    heartbeats.in_touch_since = since.or(Some(Instant::now()));
                    heartbeats.sure_until = sent_at + LIFE - MARGIN;
                }),
                Ok(false) => {
                    self.expelled.cancel();
                    return self.ended.cancel();
                }
                Err(error) => self.heartbeats.send_modify(|heartbeats| {
                    if heartbeats.in_touch_since.take().is_some() {
                        tracing::warn!("this replica has lost touch with the database: {error:#}");
                    }
                }),
            }
            self.send_heartbeat_notice();
        }
    }

    async fn watch_others(self: Arc<Self>) {
        let mut ticks = ticks();
        loop {
            ticks.tick().await;
            let watched = async { self.expel().await.and(self.look_around().await) }.await;
            watched.unwrap_or_else(|error| tracing::debug!("cannot look after the other replicas: {error:#}"));
        }
    }

    /// After the database has been away, every replica's time has run out. So a replica expels others only when they
    /// have had as long to come back as it has been back itself.
    async fn expel(&self) -> anyhow::Result<()> {
        let Heartbeats { in_touch_since, sure_until, .. } = *self.heartbeats.borrow();
        if in_touch_since.is_some_and(|since| since.elapsed() >= LIFE) && sure_until > Instant::now() {
            for address in self.database.remove_expired().await? {
                tracing::warn!("the replica at {address} has had no heartbeat, and is expelled");
            }
        }
        Ok(())
    }

    async fn look_around(&self) -> anyhow::Result<()> {
        let is_oldest = self.refresh_peers().await?.first() == Some(&self.id);
        self.heartbeats.send_modify(|heartbeats| heartbeats.is_oldest = is_oldest);
        self.find_sessions_to_adopt().await?;
        self.drop_forgotten_locks().await
    }
}

fn ticks() -> tokio::time::Interval {
    let mut ticks = tokio::time::interval(HEARTBEAT);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}
