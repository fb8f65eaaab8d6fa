//! Sending a session a message, for its running turn or its next one. `machine/inbox.rs` has the rules.

use std::collections::HashSet;

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::id::MessageId;
use moorage_protocol::turn::{Message, Settings, ToolCall};

use super::machine::{Input, NewMessage, Reconfiguration};
use super::{Sessions, profile};
use crate::access::Caller;
use crate::heavy;
use crate::id::SessionId;
use crate::routing::Digest;
use crate::store::{MessageRecord, MessageState, SessionRecord, now};
use crate::telemetry::TraceContext;

/// A session's spec is read with each request for it.
const MAX_SETTINGS_BYTES: usize = 1 << 20;
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const MAX_MESSAGES_AT_ONCE: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct SendOptions {
    /// The same key gets the same message of this session, which is not sent again.
    pub idempotency_key: Option<String>,
}

impl Sessions {
    /// Stores the user's messages and the results of open calls. If they start a turn, that is stored too on return.
    pub async fn send_message(
        &self,
        caller: &Caller,
        session: &SessionRecord,
        messages: Vec<Message>,
        options: SendOptions,
    ) -> Result<MessageRecord, Failure> {
        self.check_sendable(caller, session, &messages).await?;
        let record = MessageRecord {
            id: MessageId::random(),
            session_id: session.id.clone(),
            state: MessageState::Waiting,
            turn_id: None,
            created_at: now(),
            content: messages.into(),
        };
        let (sessions, own) = (self.clone(), session.clone());
        let store = async move { heavy::sized(record.size(), sessions.store_message(&own, record, options)).await };
        let id = self.run_to_end(store).await?;
        // The session takes this only after the commit of the turn. The message is safe whatever the answer is.
        let _ = self.call(&session.id, Input::Flush).await;
        self.message(&session.id, &id).await
    }

    pub(super) async fn check_sendable(
        &self,
        caller: &Caller,
        session: &SessionRecord,
        messages: &[Message],
    ) -> Result<(), Failure> {
        check_content(messages)?;
        if session.one_shot || session.spec.environment.is_some() {
            let message = "This session takes no messages, since it has no agent or was made for a single request.";
            return Err(Failure::invalid("id", message));
        }
        super::grants::check(&self.services.keys.holder(&session.key_id).await?, session, &session.profile)?;
        caller.check_profile(&session.profile)
    }

    pub(super) async fn check_quota(&self, session: &SessionRecord) -> Result<(), Failure> {
        if profile::of(&self.config(), session)?.provider.is_some() {
            let keys = &self.services.keys;
            keys.check_quota(&keys.holder(&session.key_id).await?).await?;
        }
        Ok(())
    }

    async fn store_message(
        &self,
        session: &SessionRecord,
        record: MessageRecord,
        options: SendOptions,
    ) -> Result<MessageId, Failure> {
        let (mut request, mut _lock) = (None, None);
        if let Some(key) = &options.idempotency_key {
            let key = request_digest(&session.id, key);
            let body = Digest::of("message body", [serde_json::to_vec(&record.content).map_err(Failure::internal)?]);
            _lock = Some(self.cluster().lock(&key.lock_name()).await?);
            match self.store().message_for_request(key, body).await? {
                Some((id, true)) => return Ok(id),
                Some((_, false)) => {
                    let message = "This Idempotency-Key was used for another message. Use a new key for each.";
                    return Err(Failure::new(Code::IdempotencyConflict, message).at("Idempotency-Key"));
                }
                None => request = Some((key, body)),
            }
        }
        self.check_quota(session).await?;
        let (id, trace) = (record.id.clone(), TraceContext::current());
        self.call(&session.id, |responder| Input::Message(Box::new(NewMessage { record, request, trace, responder })))
            .await?;
        Ok(id)
    }

    /// Whether a message has been sent with this idempotency key.
    pub async fn has_message(&self, session: &SessionId, key: &str) -> Result<bool, Failure> {
        let request = request_digest(session, key);
        Ok(self.store().message_for_request(request, request).await?.is_some())
    }

    pub async fn message(&self, session: &SessionId, id: &MessageId) -> Result<MessageRecord, Failure> {
        let unknown = || Failure::new(Code::NotFound, format!("This session has no message `{id}`."));
        self.store().message(session, id).await?.ok_or_else(unknown)
    }

    /// The messages that no turn has, oldest first.
    pub async fn waiting_messages(&self, session: &SessionId) -> Result<Vec<MessageRecord>, Failure> {
        let mut messages = self.store().undelivered_messages(session).await?;
        messages.retain(|message| message.state == MessageState::Waiting);
        Ok(messages)
    }

    /// The calls of the client's tools that the session waits for, and that no message has the result of.
    pub async fn open_calls(&self, session: &SessionRecord) -> Result<Vec<ToolCall>, Failure> {
        let status = &session.status;
        let latest = status.unfinished.as_ref().or(status.head.as_ref());
        let Some(latest) = latest.filter(|id| Some(*id) != status.calls_given_up.as_ref()) else {
            return Ok(Vec::new());
        };
        let mut calls = self.store().turn(latest).await?.map(|turn| turn.open_calls().to_vec()).unwrap_or_default();
        if let Some(last) = status.last.as_ref().filter(|last| !calls.is_empty() && *last != latest)
            && self.store().turn(last).await?.is_some_and(|turn| turn.outcome.is_none())
        {
            return Ok(Vec::new());
        }
        if !calls.is_empty() {
            let messages = self.store().undelivered_messages(&session.id).await?;
            let answered: HashSet<_> = messages.iter().flat_map(MessageRecord::answered_calls).collect();
            calls.retain(|call| !answered.contains(&call.id));
        }
        Ok(calls)
    }

    /// Ends the active turn, cancels the waiting messages and gives up the open calls. Says whether there was any.
    pub async fn cancel_all(&self, session: &SessionId) -> Result<bool, Failure> {
        let had_work = self.call(session, Input::CancelAll).await?;
        self.call(session, Input::Flush).await?;
        self.interrupt_delegates(session).await.map(|()| had_work)
    }

    /// Stops waiting for the results of the open calls. The messages that have waited behind them start the next turn.
    pub async fn give_up_calls(&self, session: &SessionId) -> Result<(), Failure> {
        self.call(session, Input::GiveUpCalls).await
    }

    /// Replaces the settings of the turns that messages start.
    pub async fn set_settings(&self, session: &SessionId, settings: Settings) -> Result<(), Failure> {
        check_settings(&settings)?;
        self.call(session, |responder| Input::Reconfigure(Reconfiguration::Settings(Box::new(settings)), responder))
            .await
    }
}

fn request_digest(session: &SessionId, idempotency_key: &str) -> Digest {
    Digest::of("message key", [session.as_str(), idempotency_key])
}

pub(super) fn check_settings(settings: &Settings) -> Result<(), Failure> {
    if serde_json::to_vec(settings).map_err(Failure::internal)?.len() > MAX_SETTINGS_BYTES {
        return Err(Failure::new(Code::RequestTooLarge, "A session's instructions and tools may have 1 MiB in all."));
    }
    Ok(())
}

fn check_content(messages: &[Message]) -> Result<(), Failure> {
    if messages.iter().map(Message::size).sum::<usize>() > MAX_MESSAGE_BYTES {
        let message = "A message may have 16 MiB. Attach a large file by its `file_id`.";
        return Err(Failure::new(Code::RequestTooLarge, message));
    }
    let is_blank =
        |it: &Message| matches!(it, Message::User { .. }) && !it.has_attachments() && it.text().trim().is_empty();
    let fault = if messages.is_empty() || messages.iter().any(is_blank) {
        "The message is empty, so the agent has nothing to answer."
    } else if messages.iter().any(Message::is_assistant) {
        "Only the user's messages and the results of tools can be sent."
    } else if messages.len() > MAX_MESSAGES_AT_ONCE {
        "At most 256 messages and results can be sent at once."
    } else {
        return Ok(());
    };
    Err(Failure::invalid("content", fault))
}
