//! Compaction on a client's request: a summary takes the place of a conversation's context, and its files stay.

use std::sync::Arc;

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::{Message, StopReason, Usage};

use super::fork::ForkOrigin;
use super::machine::{Start, SubmitError};
use super::request::AuthorizedRequest;
use super::{ModelSize, Sessions, TurnRequest, TurnStream, context};
use crate::access::Caller;
use crate::config::Choice;
use crate::id::SessionId;

const REQUEST: &str = "Above is a conversation between a user and you. Summarise it, so that you can go on without it: \
                       what the user wants, what was decided and done, names of files, and what is still open. Keep \
                       the user's last request word for word. Answer with the summary and nothing else.";
/// Only the newest part of a longer conversation is summarised.
const MAX_TRANSCRIPT_BYTES: usize = 4 << 20;
/// About 100,000 tokens. A model with a smaller window is given smaller pieces, down to the minimum.
const PIECE_BYTES: usize = 400 << 10;
const MIN_PIECE_BYTES: usize = 4 << 10;
const MAX_TOOL_BYTES: usize = 4 << 10;

pub struct Compaction {
    pub summary: String,
    /// The turn at which the conversation stands, if it has run here.
    pub turn: Option<TurnId>,
    pub usage: Usage,
}

impl Sessions {
    /// Summarises the request's conversation. No session changes until a request brings the summary back.
    pub async fn compact(&self, caller: &Caller, request: TurnRequest) -> Result<Compaction, Failure> {
        let request = self.authorize(caller, request)?;
        let (turn, mut messages) = self.locate(&request).await?;
        if let Some(turn) = &turn {
            context::prepend(self.store(), &self.store().lineage(&turn.id).await?, &mut messages).await?;
        }
        if messages.is_empty() {
            return Err(Failure::invalid(
                "input",
                "There is nothing to compact. Send `input` or `previous_response_id`.",
            ));
        }
        let transcript: String = messages.iter().map(line).collect();
        let start = transcript.ceil_char_boundary(transcript.len().saturating_sub(MAX_TRANSCRIPT_BYTES));
        let session = turn.as_ref().map(|turn| &turn.session_id);
        let (summary, usage) = self.summarise(caller, session, &request.choice, &transcript[start..]).await?;
        Ok(Compaction { summary, turn: turn.map(|turn| turn.id).or_else(|| request.turn.compacted.clone()), usage })
    }

    async fn summarise(
        &self,
        caller: &Caller,
        session: Option<&SessionId>,
        choice: &Choice,
        mut rest: &str,
    ) -> Result<(String, Usage), Failure> {
        let (mut summary, mut usage, mut piece_bytes) = (String::new(), Usage::default(), PIECE_BYTES);
        while !rest.is_empty() {
            let (piece, later) = rest.split_at(rest.floor_char_boundary(piece_bytes));
            let question = [Message::user(format!("{summary}\n\n{piece}\n\n{REQUEST}").trim_start())];
            match self.complete(caller, session, choice, ModelSize::Main, "", &question).await {
                Ok(answer) if answer.stop_reason == StopReason::Refusal || answer.text.trim().is_empty() => {
                    return Err(Failure::new(Code::InvalidOutput, "The model gave no summary."));
                }
                Ok(answer) => {
                    usage += answer.usage;
                    (summary, rest) = (answer.text, later);
                }
                Err(failure) if failure.code == Code::ContextLengthExceeded && piece.len() > MIN_PIECE_BYTES => {
                    piece_bytes = piece.len() / 2;
                }
                Err(failure) => return Err(failure),
            }
        }
        Ok((summary, usage))
    }

    /// Runs a request that starts with a summary, and that no session has had yet, on the files of the turn that was
    /// compacted. Returns `None` if the request has no such turn, or its session has gone.
    pub(super) async fn submit_compacted(
        &self,
        request: &Arc<AuthorizedRequest>,
    ) -> Result<Option<TurnStream>, SubmitError> {
        let Some(id) = &request.turn.compacted else { return Ok(None) };
        let Some(turn) = self.store().turn(id).await? else { return Ok(None) };
        let session = self.store().session(&turn.session_id).await?;
        let Some(session) = session.filter(|session| session.key_id == *request.caller.id()) else { return Ok(None) };
        if self.check_fits(request, &session).await.is_err() {
            return Ok(None);
        }
        if session.status.last.as_ref() == Some(id) && request.family().is_none() {
            match self.submit(&session.id, request, Start::Anew(id.clone()), request.history()).await {
                Err(SubmitError::Failed(failure)) if failure.code == Code::SessionBusy => {}
                submitted => return submitted.map(Some),
            }
        }
        self.submit_to_fork(request, turn, ForkOrigin::Own, Start::Point(None), request.history()).await.map(Some)
    }
}

fn line(message: &Message) -> String {
    let clip = |text: &str| text[..text.floor_char_boundary(MAX_TOOL_BYTES)].to_owned();
    match message {
        Message::User { .. } => format!("User: {}\n\n", message.text()),
        Message::Tool { .. } => format!("Tool: {}\n\n", clip(&message.text())),
        Message::Assistant { text, calls } => {
            let calls = calls.iter().map(|call| format!("\nYou call {}: {}", call.name, clip(&call.arguments)));
            format!("You: {text}{}\n\n", calls.collect::<String>())
        }
    }
}
