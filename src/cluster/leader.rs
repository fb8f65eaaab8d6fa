//! Work that one replica does for all.

use std::time::Duration;

use super::Cluster;

/// How soon a replica notices that it has become the leader, or is no longer.
const LOOK_EVERY: Duration = Duration::from_millis(250);

impl Cluster {
    /// Starts `job` whenever this replica becomes the leader, and drops it when it no longer is. Returns once a job ends.
    pub async fn lead<F: Future<Output = ()>>(self, job: impl Fn() -> F) {
        if !self.is_shared() {
            return job().await;
        }
        loop {
            self.until_leader_is(true).await;
            tokio::select! {
                () = job() => return,
                () = self.until_leader_is(false) => {}
            }
        }
    }

    /// The same for a job that sleeps until it is told of work. Other replicas do not tell it, so the leader calls
    /// `wake` at this interval.
    pub async fn lead_and_wake<F: Future<Output = ()>>(self, job: impl Fn() -> F, every: Duration, wake: impl Fn()) {
        if !self.is_shared() {
            return job().await;
        }
        let waking = async {
            loop {
                tokio::time::sleep(every).await;
                wake();
            }
        };
        tokio::select! {
            () = self.lead(job) => {}
            () = waking => {}
        }
    }

    async fn until_leader_is(&self, this: bool) {
        while self.is_leader() != this {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}
