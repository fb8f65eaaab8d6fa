//! What can be done to a session beside giving it a turn. The caller has checked that the session is theirs.

use moorage_protocol::exit::Exit;
use moorage_protocol::failure::Failure;
use moorage_protocol::wire::{Exec, Executed, Logs};
use serde_json::Value;

use super::machine::Input;
use super::{RunnerAccess, RunnerGuard, Sessions};
use crate::access::Caller;
use crate::id::{KeyId, SessionId};
use crate::store::{Filter, SessionAgent, SessionRecord};

const MAX_TITLE_CHARS: usize = 200;

impl Sessions {
    /// Ends the turn and the sandbox, and says whether the agent was alive.
    pub async fn stop(&self, id: &SessionId, by: &Caller) -> Result<bool, Failure> {
        let was_alive = self.call(id, |responder| Input::Stop { by: by.name().to_owned(), responder }).await?;
        self.call(id, Input::Flush).await?;
        self.stop_delegates(id, by).await?;
        Ok(was_alive)
    }

    /// Stops every live session of a key.
    pub async fn stop_all(&self, owner: &KeyId, by: &Caller) -> Result<(), Failure> {
        let filter = Filter { key: Some(owner.clone()), live_only: true, limit: u32::MAX, ..Filter::default() };
        let live = self.store().list_sessions(&filter).await?;
        // One that is deleted meanwhile has stopped too.
        futures::future::join_all(live.iter().map(|session| self.stop(&session.id, by))).await;
        Ok(())
    }

    /// Ends the active turn, and says whether there was one.
    pub async fn interrupt(&self, id: &SessionId) -> Result<bool, Failure> {
        let had_turn = self.call(id, |responder| Input::Interrupt(None, responder)).await?;
        self.interrupt_delegates(id).await?;
        Ok(had_turn)
    }

    /// A blank title goes back to the automatic one.
    pub async fn set_title(&self, session: &SessionRecord, title: &str) -> Result<(), Failure> {
        if title.chars().count() > MAX_TITLE_CHARS {
            return Err(Failure::invalid("title", "`title` may have 200 characters at most."));
        }
        let title = Some(crate::printable::label(title)).filter(|title| !title.is_empty());
        self.store().set_title(&session.id, title.as_deref()).await?;
        self.changes.announce(session);
        Ok(())
    }

    pub async fn set_metadata(&self, id: &SessionId, metadata: Option<&Value>) -> Result<(), Failure> {
        self.store().set_metadata(id, metadata).await
    }

    pub async fn set_session_agent(&self, id: &SessionId, agent: &SessionAgent) -> Result<(), Failure> {
        self.store().set_session_agent(id, agent).await
    }

    pub async fn delete(&self, id: &SessionId) -> Result<(), Failure> {
        self.call(id, |responder| Input::Delete { unused_since: None, responder }).await
    }

    pub async fn exec(&self, id: &SessionId, exec: &Exec) -> Result<Executed, Failure> {
        let runner = self.borrow(id, RunnerAccess::Run).await?;
        Ok(runner.link.exec(exec).await?)
    }

    /// The last lines of the agent's terminal. Those of the session's last sandbox come before those of the present one.
    pub async fn logs(&self, id: &SessionId, tail: usize) -> Result<Logs, Failure> {
        let mut lines = Vec::new();
        if let Some(runner) = self.peek(id).await? {
            lines = runner.link.logs(tail).await.unwrap_or_default().lines;
        }
        if lines.len() < tail {
            lines.splice(..0, self.store().logs(id).await?);
        }
        lines.drain(..lines.len().saturating_sub(tail));
        lines.iter_mut().for_each(|line| line.retain(|c| c == '\t' || !c.is_control()));
        Ok(Logs { lines })
    }

    /// The link to a session's runner. Its sandbox starts if need be.
    pub async fn borrow(&self, id: &SessionId, access: RunnerAccess) -> Result<RunnerGuard, Failure> {
        let guard = self.call(id, |responder| Input::Borrow(access, responder)).await?;
        Ok(self.after_borrow(id, access, guard).await?.ok_or(moorage_link::Error::Down)?)
    }

    /// Like [`Self::borrow`], but a stopped session stays stopped. The check and the borrow are one step, so a client
    /// that keeps reconnecting cannot undo a stop.
    pub async fn borrow_if_running(
        &self,
        id: &SessionId,
        access: RunnerAccess,
    ) -> Result<Option<RunnerGuard>, Failure> {
        let guard = self.call(id, |responder| Input::BorrowIfRunning(access, responder)).await?;
        self.after_borrow(id, access, guard).await
    }

    async fn after_borrow(
        &self,
        id: &SessionId,
        access: RunnerAccess,
        guard: Option<RunnerGuard>,
    ) -> Result<Option<RunnerGuard>, Failure> {
        // Routing must know that the session holds more than its history before any file changes.
        if guard.is_some() && access.may_change_files() {
            self.call(id, Input::Flush).await?;
        }
        Ok(guard)
    }

    /// How the session's sandbox has ended. If its link is down, this waits until that is known.
    pub async fn exit(&self, id: &SessionId) -> Result<Option<Exit>, Failure> {
        self.peek(id).await?;
        self.call(id, Input::Flush).await?;
        Ok(self.get(id).await?.status.exit)
    }

    /// The link to a session's runner, if that is running.
    pub(super) async fn peek(&self, id: &SessionId) -> Result<Option<RunnerGuard>, Failure> {
        self.call(id, |responder| Input::Borrow(RunnerAccess::Peek, responder)).await
    }
}
