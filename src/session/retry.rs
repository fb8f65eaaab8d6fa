//! Retries: a request that comes again joins its turn, and runs again only if that turn did nothing.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::{Outcome, StopReason};

use super::machine::{Input, Start, SubmitError};
use super::request::AuthorizedRequest;
use super::turn_stream::Client;
use super::{Sessions, TurnStream};
use crate::cluster::Lock;
use crate::routing::{Attempt, RetrySignal, retried_attempt};
use crate::store::{EarlierTurn, Turn, now};

pub enum Recognition {
    Retry(Box<TurnStream>),
    /// The lock is held while the request becomes a turn, so that its own retry waits and then finds that turn.
    New(Lock),
}

impl Sessions {
    pub(super) async fn recognize(&self, request: &Arc<AuthorizedRequest>) -> Result<Recognition, Failure> {
        let (signal, name) = (request.retry_signal(), request.retry_key.lock_name());
        // Many clients may send the same body at once, and they need not wait for one another.
        if signal == RetrySignal::Nothing {
            let lock = self.cluster().lock_shared(&name).await?;
            if self.retried_turn(request).await?.is_none() {
                return Ok(Recognition::New(lock));
            }
        }
        let lock = self.cluster().lock(&name).await?;
        if let Some(turn) = self.retried_turn(request).await?
            && let Some(stream) = self.join(request, turn).await?
        {
            return Ok(Recognition::Retry(Box::new(stream)));
        }
        Ok(Recognition::New(if signal == RetrySignal::IdempotencyKey { lock } else { lock.downgrade().await }))
    }

    async fn retried_turn(&self, request: &AuthorizedRequest) -> Result<Option<Turn>, Failure> {
        let mut earlier = self.store().turns_for_request(request.retry_key, request.body).await?;
        if earlier.iter().any(|earlier| !earlier.is_same_body) {
            let message = "This Idempotency-Key was used for another request. Use a new key for each.";
            return Err(Failure::new(Code::IdempotencyConflict, message).at("Idempotency-Key"));
        }
        let mut with_clients = HashSet::new();
        if request.retry_signal() != RetrySignal::IdempotencyKey {
            let undelivered = earlier.iter().filter(|earlier| !earlier.turn.delivered);
            with_clients = self.with_clients(undelivered.map(|earlier| earlier.turn.id.clone()).collect()).await?;
        }
        loop {
            let attempts: Vec<Attempt> = earlier.iter().map(|earlier| attempt(earlier, &with_clients)).collect();
            let Some(index) = retried_attempt(request.retry_signal(), request.is_background(), &attempts) else {
                return Ok(None);
            };
            // A client is counted until its delivery is stored, which may have happened since the row was read.
            match self.store().turn(&earlier[index].turn.id).await? {
                Some(turn) if turn.delivered == earlier[index].turn.delivered => return Ok(Some(turn)),
                Some(turn) => earlier[index].turn = turn,
                None => drop(earlier.remove(index)),
            }
        }
    }

    /// Returns `None` if the turn did nothing and its session has gone on, so that the request is as good as new.
    async fn join(&self, request: &Arc<AuthorizedRequest>, turn: Turn) -> Result<Option<TurnStream>, Failure> {
        let is_cut_short =
            |outcome: &&Outcome| matches!(outcome.stop_reason, StopReason::Interrupted | StopReason::Failed);
        let Some(outcome) = turn.outcome.as_ref().filter(is_cut_short).filter(|_| !request.is_background()) else {
            let client = Client::joining(self, &turn, request);
            if turn.outcome.is_none() && !self.cluster().holds_lease(&turn.session_id) {
                // Another replica may have more than is stored. If this fails, the stream still gets that later.
                let _ = self.call(&turn.session_id, Input::Flush).await;
            }
            let mut reader = client.reader(0);
            reader.catch_up().await?;
            return Ok(Some(TurnStream::new(client, turn.created_at, reader)));
        };
        if outcome.acted {
            let message = "This request's turn was interrupted after it had run a tool, so it is not run again by \
                           itself. To run it again all the same, send it once more as a new request.";
            let error = outcome.error.clone().unwrap_or_else(|| Failure::new(Code::TurnInterrupted, message));
            let outcome = Outcome { acted: true, ..Outcome::failed(error) };
            return Ok(Some(TurnStream::ended(Client::joining(self, &turn, request), turn.created_at, outcome)));
        }
        match self.submit(&turn.session_id, request, Start::Again(turn.id.clone()), 0..0).await {
            Ok(stream) => Ok(Some(stream)),
            Err(SubmitError::Failed(failure)) if failure.code != Code::SessionBusy => Err(failure),
            Err(_) => {
                self.store().supersede(&turn.id).await?;
                Ok(None)
            }
        }
    }
}

fn attempt<'a>(earlier: &'a EarlierTurn, with_clients: &HashSet<TurnId>) -> Attempt<'a> {
    let turn = &earlier.turn;
    Attempt {
        session: &turn.session_id,
        age: Duration::from_millis((now() - turn.created_at).max(0).unsigned_abs()),
        outcome: turn.outcome.as_ref(),
        has_lost_client: !turn.delivered && !with_clients.contains(&turn.id),
        is_last: earlier.is_last,
    }
}
