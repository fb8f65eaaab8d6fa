//! A turn's clients, when they are connected to other replicas than the one that runs it.

use std::collections::HashSet;
use std::pin::pin;

use axum::Json;
use axum::extract::State;
use bytes::Bytes;
use futures::StreamExt;
use moorage_protocol::failure::Failure;
use moorage_protocol::id::TurnId;
use serde::{Deserialize, Serialize};

use super::Tries;
use crate::cluster::{Notice, Peer, Topic};
use crate::id::SessionId;
use crate::session::Sessions;
use crate::session::machine::Input;

#[derive(Serialize, Deserialize)]
struct ClientChange {
    session: SessionId,
    turn: TurnId,
    has_joined: bool,
}

impl Topic for ClientChange {
    const NAME: &'static str = "client";
}

/// Answers which of the turns have a client at this replica.
pub async fn serve(State(sessions): State<Sessions>, Json(mut turns): Json<Vec<TurnId>>) -> Json<Vec<TurnId>> {
    turns.retain(|turn| sessions.clients.has_any(turn));
    Json(turns)
}

impl Sessions {
    /// Tells the session's task, wherever it runs, that a turn has got or lost a client.
    pub(in crate::session) fn count_client(&self, session: &SessionId, turn: &TurnId, has_joined: bool) {
        let change = ClientChange { session: session.clone(), turn: turn.clone(), has_joined };
        if self.services.cluster.holds_lease(session) {
            self.tell_task(change)
        } else {
            self.services.cluster.publish(&change)
        }
    }

    pub(super) async fn hear_of_clients(self) {
        let mut notices = pin!(self.services.cluster.subscribe::<ClientChange>());
        while let Some(notice) = notices.next().await {
            if let Notice::Received(change) = notice {
                self.tell_task(change);
            }
        }
    }

    fn tell_task(&self, ClientChange { session, turn, has_joined }: ClientChange) {
        self.registry.notify(&session, if has_joined { Input::ClientJoined(turn) } else { Input::ClientLeft(turn) });
    }

    /// Those of the turns that have a client at any replica.
    ///
    /// This decides whether a request is a retry, so it never guesses. It waits for a replica that does not answer,
    /// until that one is expelled.
    pub(in crate::session) async fn with_clients(&self, turns: Vec<TurnId>) -> Result<HashSet<TurnId>, Failure> {
        let (mut found, others): (HashSet<_>, HashSet<_>) = turns.into_iter().partition(|it| self.clients.has_any(it));
        if self.services.cluster.is_shared() && !others.is_empty() {
            let question = Bytes::from(serde_json::to_vec(&others).map_err(Failure::internal)?);
            let peers = self.services.cluster.peers().await?;
            let answers = futures::future::try_join_all(peers.into_iter().map(|peer| ask(peer, question.clone())));
            found.extend(answers.await?.into_iter().flatten());
        }
        Ok(found)
    }
}

async fn ask(peer: Peer, question: Bytes) -> Result<Vec<TurnId>, Failure> {
    let mut tries = Tries::new();
    while !peer.has_left() {
        match peer.call("/clients", question.clone()).await {
            Ok(turns) => return Ok(turns),
            Err(error) => tries.pause(&peer, &error).await?,
        }
    }
    Ok(Vec::new())
}
