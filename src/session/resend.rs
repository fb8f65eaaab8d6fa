//! Editing a message or running it again: a rewind to just before its turn, and then a message.

use moorage_protocol::failure::Failure;
use moorage_protocol::turn::Message;

use super::machine::Input;
use super::{Rewind, RewindTarget, RunnerAccess, SendOptions, Sessions, profile};
use crate::access::Caller;
use crate::store::{MessageRecord, SessionRecord};

#[derive(Debug)]
pub struct Resend {
    /// The number of the turn to replace.
    pub turn: i64,
    /// `None` sends that turn's own input.
    pub message: Option<Message>,
    pub rewinds_files: bool,
    /// As for a [`Rewind`].
    pub force: bool,
}

impl Sessions {
    pub async fn resend(
        &self,
        caller: Caller,
        session: SessionRecord,
        resend: Resend,
        options: SendOptions,
    ) -> Result<MessageRecord, Failure> {
        let sessions = self.clone();
        self.run_to_end(Box::pin(async move { sessions.rewind_and_send(&caller, &session, resend, options).await }))
            .await
    }

    async fn rewind_and_send(
        &self,
        caller: &Caller,
        session: &SessionRecord,
        resend: Resend,
        options: SendOptions,
    ) -> Result<MessageRecord, Failure> {
        let id = &session.id;
        let input = self.store().messages(&self.numbered_turn(session, resend.turn).await?.id).await?;
        if input.iter().any(|message| matches!(message, Message::Tool { .. })) {
            let message = "This turn began with the results of a client's tools. Send the turn before it again.";
            return Err(Failure::invalid("turn", message));
        }
        let messages = resend.message.map_or(input, |message| vec![message]);
        self.check_sendable(caller, session, &messages).await?;

        // A repeated request must not rewind the turn that the first has started.
        let _lock = self.cluster().lock(&format!("resend {id}")).await?;
        if let Some(key) = &options.idempotency_key
            && self.has_message(id, key).await?
        {
            return self.send_message(caller, session, messages, options).await;
        }
        self.check_quota(session).await?;
        profile::of(&self.config(), session)?.check_key()?;
        // No turn starts while this is held. A client's request that comes meanwhile still runs before the message.
        let runner = self.borrow(id, RunnerAccess::Rewind).await?;
        let to = RewindTarget::Before(resend.turn);
        let rewind = Rewind { to, files: resend.rewinds_files, conversation: true, force: resend.force };
        Box::pin(self.rewind_with(id, &runner, rewind)).await?;
        let sent = self.send_message(caller, session, messages, options).await?;
        drop(runner);
        self.call(id, Input::Flush).await?;
        self.message(id, &sent.id).await
    }
}
