//! Turns that a client can come back to by their id.

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::Message;
use serde_json::Value;

use super::machine::{Erasure, Input};
use super::{RunnerAccess, Sessions, TurnStream};
use crate::access::Caller;
use crate::id::SessionId;
use crate::store::{SessionRecord, State, Turn, TurnKind};

fn no_response(id: &TurnId) -> Failure {
    Failure::new(Code::NotFound, format!("There is no stored response `resp_{}`.", id.digits()))
}

impl Sessions {
    /// A turn and its front data. Another key's turn does not exist, except for the admin.
    pub async fn response(&self, caller: &Caller, id: &TurnId) -> Result<(Turn, Value), Failure> {
        let (_, turn) = self.find_response(caller, id).await?;
        Ok((turn, self.store().front_data(id).await?.ok_or_else(|| no_response(id))?))
    }

    async fn find_response(&self, caller: &Caller, id: &TurnId) -> Result<(SessionRecord, Turn), Failure> {
        self.with_session(caller, self.store().stored_response(id).await?.ok_or_else(|| no_response(id))?).await
    }

    /// The turn that a request goes on from. It need not be a stored response, since a WebSocket knows others too.
    pub(super) async fn find_previous(&self, caller: &Caller, id: &TurnId) -> Result<(SessionRecord, Turn), Failure> {
        self.with_session(caller, self.store().undeleted_turn(id).await?.ok_or_else(|| no_response(id))?).await
    }

    async fn with_session(&self, caller: &Caller, turn: Turn) -> Result<(SessionRecord, Turn), Failure> {
        let session = self.store().session(&turn.session_id).await?.filter(|session| caller.sees(&session.key_id));
        Ok((session.ok_or_else(|| no_response(&turn.id))?, turn))
    }

    /// The turn's stored events, followed to its end.
    pub async fn replay(&self, caller: &Caller, id: &TurnId) -> Result<TurnStream, Failure> {
        Ok(TurnStream::replay(self, &self.find_response(caller, id).await?.1))
    }

    /// Interrupts the turn if it is active, and waits for its end.
    pub async fn cancel(&self, caller: &Caller, id: &TurnId) -> Result<(), Failure> {
        let (session, _) = self.find_response(caller, id).await?;
        self.call(&session.id, |responder| Input::Interrupt(Some(id.clone()), responder)).await.map(drop)
    }

    /// Ends the turn if it is active, and hides it. Its text is erased as soon as no later turn's context has it.
    pub async fn delete_response(&self, caller: &Caller, id: &TurnId) -> Result<(), Failure> {
        let (session, _) = self.find_response(caller, id).await?;
        let (sessions, id) = (self.clone(), id.clone());
        self.run_to_end(async move {
            sessions.call(&session.id, |responder| Input::Interrupt(Some(id.clone()), responder)).await?;
            sessions.store().hide_turn(&session.id, &id).await?;
            sessions.changes.announce(&session);
            sessions.forget_stored_events(&session.id);
            sessions.erase_deleted_turns(&session.id).await
        })
        .await
    }

    /// Removes the text of those deleted turns that nothing needs. If that fails, the next start tries again.
    pub(super) async fn erase_deleted_turns(&self, id: &SessionId) -> Result<(), Failure> {
        let Some(session) = self.store().session(id).await? else { return Ok(()) };
        let (sessions, id) = (self.clone(), id.clone());
        let erased = self.services.tasks.spawn(async move {
            let erased = sessions.erase_from_agent_and_store(&id).await;
            erased.inspect_err(|failure| tracing::warn!("cannot erase the deleted turns of {id} yet: {failure}"))
        });
        // The runner waits for a running turn's end, which the client need not.
        if session.status.state == State::Busy { Ok(()) } else { erased.await.map_err(Failure::internal)? }
    }

    async fn erase_from_agent_and_store(&self, id: &SessionId) -> Result<(), Failure> {
        if self.store().erasable_turns(id).await?.is_empty() {
            return Ok(());
        }
        // The agent's files come first, since the store's rows are what says that there is something to erase.
        let runner = self.borrow(id, RunnerAccess::Maintain).await?;
        runner.link.forget_conversation().await?;
        self.save_files(&self.get(id).await?, &runner.link).await?;
        drop(runner);
        loop {
            let status = self.get(id).await?.status;
            let turns = self.store().erasable_turns(id).await?;
            let mut head_id = status.head;
            let head = loop {
                let Some(id) = head_id else { break None };
                match self.store().turn(&id).await? {
                    Some(turn) if turns.contains(&turn.id) => head_id = turn.parent_id,
                    turn => break turn,
                }
            };
            let erasure = Box::new(Erasure { turns: turns.clone(), turn_count: status.turns, head });
            let is_erased = self.call(id, |responder| Input::EraseTurns(erasure, responder)).await?;
            self.call(id, Input::Flush).await?;
            if is_erased {
                for turn in turns {
                    self.store().remove_unused_values(&format!("{id}/{turn}"), i64::MAX).await?;
                }
                return Ok(());
            }
        }
    }

    /// The messages that the request added to its session: a history that was new to it, and then the input.
    pub async fn response_input(&self, caller: &Caller, id: &TurnId) -> Result<Vec<Message>, Failure> {
        let (_, turn) = self.find_response(caller, id).await?;
        let is_own_history = |parent: Turn| parent.kind == TurnKind::History && parent.runner_turn_id.is_none();
        let mut messages = Vec::new();
        if let Some(parent) = &turn.parent_id
            && self.store().turn(parent).await?.is_some_and(is_own_history)
        {
            messages = self.store().messages(parent).await?;
        }
        messages.extend(self.store().messages(id).await?);
        Ok(messages)
    }
}
