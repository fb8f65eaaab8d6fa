//! Leases: only the replica that holds a session's lease runs its task and its sandbox.
//!
//! A lease has no time limit of its own. It lasts until its replica gives it back, leaves or is expelled.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use futures::Stream;
use moorage_protocol::failure::{Code, Failure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::membership::Member;
use super::{Cluster, Notice, Peer, Topic, patiently};
use crate::id::SessionId;
use crate::keyed_lock::KeyedLock;
use crate::store::LeaseRecord;

/// This replica's hold on a session. The lease is given back when the last clone is dropped.
#[derive(Clone)]
pub struct Lease(Option<Arc<HeldLease>>);

pub enum Owner {
    Nobody,
    This,
    Other(Peer),
}

#[derive(Default)]
pub(super) struct Leases {
    held: Mutex<HashMap<SessionId, Weak<HeldLease>>>,
    taking: KeyedLock<SessionId>,
    /// Whether they stay when they are dropped, so that others adopt their sessions.
    are_kept: AtomicBool,
    to_adopt: watch::Sender<Vec<SessionId>>,
}

struct HeldLease {
    member: Arc<Member>,
    session: SessionId,
    fence: i64,
    is_inherited: AtomicBool,
    is_same_site: bool,
}

/// A replica has taken this session's lease.
#[derive(Serialize, Deserialize)]
struct Leased(SessionId);

impl Topic for Leased {
    const NAME: &'static str = "leased";
}

impl Cluster {
    /// Takes a session's lease, or shares it if this replica has it. Returns `None` if another has it.
    pub async fn try_lease(&self, session: &SessionId) -> Result<Option<Lease>, Failure> {
        self.take_lease(session, true).await
    }

    /// Takes a session's lease only if nobody holds it, in this replica or another.
    pub async fn try_unheld_lease(&self, session: &SessionId) -> Result<Option<Lease>, Failure> {
        self.take_lease(session, false).await
    }

    async fn take_lease(&self, session: &SessionId, may_share: bool) -> Result<Option<Lease>, Failure> {
        let Some(member) = &self.member else { return Ok(Some(Lease(None))) };
        let _taking = member.leases.taking.exclusive(session.clone()).await;
        if let Some(held) = member.leases.held(session) {
            return Ok(may_share.then_some(Lease(Some(held))));
        }
        let taken = Box::pin(patiently(|| member.database.take_lease(session, &member.id, &member.site.name))).await?;
        let Some(LeaseRecord { fence, is_inherited, site }) = taken else { return Ok(None) };
        let held = Arc::new(HeldLease {
            member: member.clone(),
            session: session.clone(),
            fence,
            is_inherited: is_inherited.into(),
            is_same_site: site == member.site.name,
        });
        member.leases.held.lock().insert(session.clone(), Arc::downgrade(&held));
        self.publish(&Leased(session.clone()));
        Ok(Some(Lease(Some(held))))
    }

    /// Takes or shares the lease of an id that no other replica has a reason to hold.
    pub async fn lease(&self, session: &SessionId) -> Result<Lease, Failure> {
        let taken = || Failure::new(Code::ReplicaUnavailable, format!("Another replica is using {session}."));
        self.try_lease(session).await?.ok_or_else(taken)
    }

    /// Whether anything in this replica holds the session's lease. A gateway that is alone keeps no count.
    pub fn holds_lease(&self, session: &SessionId) -> bool {
        self.member.as_ref().is_none_or(|member| member.leases.held(session).is_some())
    }

    pub async fn owner(&self, session: &SessionId) -> Result<Owner, Failure> {
        let Some(member) = self.member.as_ref().filter(|_| !self.holds_lease(session)) else { return Ok(Owner::This) };
        Ok(match patiently(|| member.database.owner(session)).await? {
            Some(id) if id == member.id => Owner::This,
            Some(id) => self.peer(&id).await?.map_or(Owner::Nobody, Owner::Other),
            None => Owner::Nobody,
        })
    }

    /// Whether a replica at another site owns the session, so that any sandbox of it here is an old one.
    pub async fn runs_at_another_site(&self, session: &SessionId) -> Result<bool, Failure> {
        let Some(member) = &self.member else { return Ok(false) };
        Ok(patiently(|| member.database.owners_site(session)).await?.is_some_and(|site| site != member.site.name))
    }

    /// Yields whenever another replica may have taken the session's lease.
    pub fn new_owners(&self, session: SessionId) -> impl Stream<Item = ()> + Send + use<> {
        futures::StreamExt::filter_map(self.subscribe::<Leased>(), move |notice| {
            let is_other = matches!(notice, Notice::Received(Leased(id)) if id != session);
            std::future::ready((!is_other).then_some(()))
        })
    }

    /// The sessions that other replicas have left behind, as of the last heartbeat.
    pub fn sessions_to_adopt(&self) -> Option<watch::Receiver<Vec<SessionId>>> {
        Some(self.member.as_ref()?.leases.to_adopt.subscribe())
    }

    /// From now on no lease is given back, so that the others adopt what is still running when this replica leaves.
    pub fn keep_leases(&self) {
        self.member.iter().for_each(|member| member.leases.are_kept.store(true, Ordering::SeqCst));
    }
}

impl Lease {
    /// Whether a replica has left it behind, so that the session must be recovered. If it is dropped before
    /// [`Self::settle`], it comes up for adoption again.
    pub fn is_inherited(&self) -> bool {
        self.0.as_ref().is_some_and(|held| held.is_inherited.load(Ordering::SeqCst))
    }

    /// Whether the last owner's sandbox, if there is one, is where this replica's are.
    pub fn is_same_site(&self) -> bool {
        self.0.as_ref().is_none_or(|held| held.is_same_site)
    }

    /// Higher than that of every earlier owner.
    pub fn fence(&self) -> i64 {
        self.0.as_ref().map_or(0, |held| held.fence)
    }

    /// Records that the session has been recovered.
    pub async fn settle(&self) -> Result<(), Failure> {
        let Some(held) = self.0.as_ref().filter(|_| self.is_inherited()) else { return Ok(()) };
        let Member { database, site, .. } = &*held.member;
        patiently(|| database.settle_lease(&held.session, held.fence, &site.name)).await?;
        held.is_inherited.store(false, Ordering::SeqCst);
        Ok(())
    }
}

impl Leases {
    fn held(&self, session: &SessionId) -> Option<Arc<HeldLease>> {
        self.held.lock().get(session)?.upgrade()
    }
}

impl Drop for HeldLease {
    fn drop(&mut self) {
        let (member, session, fence) = (self.member.clone(), self.session.clone(), self.fence);
        let mut held = self.member.leases.held.lock();
        if held.get(&session).is_some_and(|newest| newest.strong_count() == 0) {
            held.remove(&session);
        }
        if !member.leases.are_kept.load(Ordering::SeqCst) {
            self.member.spawn(async move {
                // If the row stays, the others send the session's commands here, and it is then taken and given back.
                let _ = patiently(|| member.database.release_lease(&session, fence)).await;
            });
        }
    }
}

impl Member {
    pub async fn find_sessions_to_adopt(&self) -> anyhow::Result<()> {
        self.leases.to_adopt.send_replace(self.database.sessions_to_adopt(&self.id).await?);
        Ok(())
    }
}
