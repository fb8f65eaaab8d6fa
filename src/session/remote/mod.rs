//! Sessions that another replica owns.
//!
//! The replica that a client calls checks and routes the request itself. What it would send to the session's task, it
//! sends to the owner as a [`command`]. So nothing outside this module knows where a session runs.

mod clients;
mod command;
mod loan;
mod mirror;

use std::time::Duration;

use axum::Router;
use axum::routing::post;
use moorage_protocol::failure::{Code, Failure};
use tokio::time::Instant;
use tracing::Instrument;

use self::command::Command;
pub(super) use self::mirror::Mirrors;
use super::Sessions;
use super::machine::Input;
use crate::cluster::{Owner, Peer};
use crate::id::SessionId;

/// How long a request waits for a replica that does not answer. That is ample for another to take its place.
const PATIENCE: Duration = Duration::from_mins(1);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// The pauses between tries to reach a replica.
struct Tries {
    pause: Duration,
    deadline: Instant,
}

impl Tries {
    fn new() -> Self {
        Self { pause: FIRST_PAUSE, deadline: Instant::now() + PATIENCE }
    }

    /// Fails if it has been long enough.
    async fn pause(&mut self, peer: &Peer, cause: &anyhow::Error) -> Result<(), Failure> {
        if Instant::now() >= self.deadline {
            tracing::error!("cannot reach the replica at {}: {cause:#}", peer.address());
            return Err(Failure::new(Code::ReplicaUnavailable, "Another replica of the gateway does not answer."));
        }
        tokio::time::sleep(self.pause).await;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        Ok(())
    }
}

impl Sessions {
    /// Begins to answer the other replicas.
    pub(super) fn serve_peers(&self) {
        let routes = Router::new()
            .route("/sessions/{id}/commands", post(command::serve))
            .route("/sessions/{id}/link", post(loan::serve))
            .route("/sessions/{id}/log", post(mirror::serve))
            .route("/clients", post(clients::serve));
        self.services.cluster.serve(routes.with_state(self.clone()));
        if self.services.cluster.is_shared() {
            let hearing = futures::future::join(self.clone().hear_of_clients(), self.clone().hear_of_hidden_events());
            tokio::spawn(self.services.abandoned.clone().run_until_cancelled_owned(hearing));
        }
    }

    /// Takes an input to whichever replica owns the session, and answers it with what that one says.
    pub(super) fn forward(&self, id: &SessionId, input: Input) {
        let (sessions, id) = (self.clone(), id.clone());
        let forward = async move {
            match input {
                Input::Borrow(access, responder) => sessions.forward_loan(&id, access, false, responder).await,
                Input::BorrowIfRunning(access, responder) => sessions.forward_loan(&id, access, true, responder).await,
                input => {
                    if let Some(command) = Command::of(&input) {
                        sessions.forward_command(&id, command, input).await;
                    }
                }
            }
        };
        tokio::spawn(Box::pin(forward).in_current_span());
    }

    /// Calls the session's owner until one answers. Returns `None` once no other replica owns it.
    async fn ask_owner<T, F: Future<Output = anyhow::Result<Result<T, Failure>>>>(
        &self,
        id: &SessionId,
        mut ask: impl FnMut(Peer) -> F,
    ) -> Result<Option<T>, Failure> {
        let mut tries = Tries::new();
        while let Owner::Other(owner) = self.services.cluster.owner(id).await? {
            // A replica that has been expelled while a request waited must not act on it.
            self.services.cluster.in_touch().await;
            let cause = match ask(owner.clone()).await {
                Ok(Err(failure)) if matches!(failure.code, Code::ShuttingDown | Code::ReplicaUnavailable) => {
                    failure.into()
                }
                Ok(answer) => return answer.map(Some),
                Err(error) => error,
            };
            tries.pause(&owner, &cause).await?;
        }
        Ok(None)
    }
}
