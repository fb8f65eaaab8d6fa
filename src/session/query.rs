//! Reading sessions, their turns and their events.

use std::collections::HashMap;

use futures::Stream;
use moorage_protocol::failure::Failure;
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::Message;

use super::event_log::{EventReader, Pace};
use super::{Sessions, errors};
use crate::access::Caller;
use crate::id::SessionId;
use crate::mcp;
use crate::store::{EventRecord, Filter, Outputs, Overview, SessionAgent, SessionRecord, TurnRecord, TurnSpan};

impl Sessions {
    /// A session by its id, whoever owns it.
    pub async fn get(&self, id: &SessionId) -> Result<SessionRecord, Failure> {
        self.store().session(id).await?.ok_or_else(|| errors::no_session(id.as_str()))
    }

    /// A session by its id or name. Another key's session does not exist, except for the admin.
    pub async fn find(&self, caller: &Caller, id_or_name: &str) -> Result<SessionRecord, Failure> {
        let mut found = match SessionId::parse(id_or_name) {
            Some(id) => Vec::from_iter(self.store().session(&id).await?),
            None => self.store().sessions_named(id_or_name, Some(caller.id())).await?,
        };
        if found.is_empty() && caller.is_admin() {
            found = self.store().sessions_named(id_or_name, None).await?;
        }
        if found.len() > 1 {
            return Err(Failure::invalid("id", format!("Several keys have a session `{id_or_name}`. Use its id.")));
        }
        let session = found.pop().filter(|session| caller.sees(&session.key_id));
        let session = session.ok_or_else(|| errors::no_session(id_or_name))?;
        if self.check_holders(std::slice::from_ref(&session)).await { self.get(&session.id).await } else { Ok(session) }
    }

    pub async fn list(&self, filter: &Filter) -> Result<Vec<SessionRecord>, Failure> {
        let found = self.store().list_sessions(filter).await?;
        if self.check_holders(&found).await { self.store().list_sessions(filter).await } else { Ok(found) }
    }

    /// The session of a `moorage mcp` command that was killed must not show as live. Returns whether a row may have changed.
    async fn check_holders(&self, sessions: &[SessionRecord]) -> bool {
        let is_any_held = sessions.iter().any(|session| session.holder.is_some());
        if is_any_held {
            Box::pin(mcp::clean_up_after_killed_commands(&self.services.data_dir, self.store())).await;
        }
        is_any_held
    }

    /// The number of a session's turn, or `None` if the session has no such turn.
    pub async fn turn_number(&self, session: &SessionId, id: &TurnId) -> Result<Option<i64>, Failure> {
        Ok(self.store().turn(id).await?.filter(|turn| turn.session_id == *session).map(|turn| turn.number))
    }

    pub async fn overviews(&self, sessions: &[SessionId]) -> Result<HashMap<SessionId, Overview>, Failure> {
        self.store().overviews(sessions).await
    }

    /// The session's turn after the one with this number, or the one before it, and the text of its reply.
    pub async fn next_turn(
        &self,
        session: &SessionId,
        number: i64,
        backwards: bool,
    ) -> Result<Option<(TurnRecord, String)>, Failure> {
        let Some(record) = self.store().next_turn(session, number, backwards).await? else { return Ok(None) };
        let reply = self.store().reply(session, &record.turn.id).await?;
        Ok(Some((record, reply)))
    }

    pub async fn turn_spans(&self, session: &SessionId) -> Result<Vec<TurnSpan>, Failure> {
        self.store().turn_spans(session).await
    }

    /// The messages with which a turn began. Each has one of its first events.
    pub async fn turn_input(&self, turn: &TurnId) -> Result<Vec<Message>, Failure> {
        self.store().messages(turn).await
    }

    pub async fn outputs(&self, session: &SessionId) -> Result<Outputs, Failure> {
        self.store().outputs(session).await
    }

    pub async fn session_agent(&self, session: &SessionId) -> Result<SessionAgent, Failure> {
        self.store().session_agent(session).await
    }

    /// A session's stored events after a number, and then each as it is stored. The stream ends when the session is
    /// deleted or the gateway stops.
    pub fn follow(
        &self,
        session: &SessionId,
        after: i64,
    ) -> impl Stream<Item = Result<EventRecord, Failure>> + Send + use<> {
        self.reader(session, None, Pace::Stored, after).into_stream(self.services.abandoned.clone())
    }

    pub(super) fn reader(&self, session: &SessionId, turn: Option<&TurnId>, pace: Pace, after: i64) -> EventReader {
        let (log, store) = (self.logs.of(session), self.store().clone());
        EventReader::new(log, store, self.mirrors.clone(), session.clone(), turn.cloned(), pace, after)
    }
}
