//! The inputs of a session's task as one replica sends them to another.
//!
//! A command whose answer is lost is sent again. A turn and a message are recognised by their ids, and the others do no
//! harm the second time.

use std::ops::Range;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use bytes::Bytes;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::Settings;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::config::Choice;
use crate::heavy;
use crate::id::SessionId;
use crate::routing::Digest;
use crate::session::Sessions;
use crate::session::machine::{
    Accepted, Erasure, Input, NewMessage, Reconfiguration, Responder, Rewound, Start, Submission, SubmitError,
};
use crate::session::request::ForwardedRequest;
use crate::store::MessageRecord;
use crate::telemetry::TraceContext;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// The answer is `null` for [`SubmitError::Moved`].
    Submit {
        id: TurnId,
        request: Box<ForwardedRequest>,
        start: Start,
        given: Range<usize>,
    },
    Message {
        record: MessageRecord,
        request: Option<(Digest, Digest)>,
    },
    CancelAll,
    GiveUpCalls,
    SetSettings(Box<Settings>),
    SetProfile {
        profile: String,
        model: Option<String>,
    },
    Interrupt(Option<TurnId>),
    Approvals,
    Flush,
    EraseTurns(Box<Erasure>),
    AwaitFiles,
    Rewound(Box<Rewound>),
    Stop {
        by: String,
    },
    Delete {
        unused_since: Option<i64>,
    },
}

impl Command {
    /// Returns `None` for an input that only the session's own replica has a reason to send.
    pub fn of(input: &Input) -> Option<Self> {
        Some(match input {
            Input::Submit(it) => Self::Submit {
                id: it.id.clone(),
                request: Box::new(it.request.forwarded()),
                start: it.start.clone(),
                given: it.given.clone(),
            },
            Input::Message(it) => Self::Message { record: it.record.clone(), request: it.request },
            Input::CancelAll(_) => Self::CancelAll,
            Input::GiveUpCalls(_) => Self::GiveUpCalls,
            Input::Reconfigure(Reconfiguration::Settings(settings), _) => Self::SetSettings(settings.clone()),
            Input::Reconfigure(Reconfiguration::Profile(Choice { profile, model }), _) => {
                Self::SetProfile { profile: profile.name.clone(), model: model.clone() }
            }
            Input::Interrupt(turn, _) => Self::Interrupt(turn.clone()),
            Input::Approvals(_) => Self::Approvals,
            Input::Flush(_) => Self::Flush,
            Input::EraseTurns(erasure, _) => Self::EraseTurns(erasure.clone()),
            Input::AwaitFiles(_) => Self::AwaitFiles,
            Input::Rewound(rewound, _) => Self::Rewound(rewound.clone()),
            Input::Stop { by, .. } => Self::Stop { by: by.clone() },
            Input::Delete { unused_since, .. } => Self::Delete { unused_since: *unused_since },
            _ => return None,
        })
    }

    /// The id of what it would store, if it must not be carried out twice.
    fn unique_id(&self) -> Option<String> {
        match self {
            Self::Submit { id, .. } => Some(id.to_string()),
            Self::Message { record, .. } => Some(record.id.to_string()),
            _ => None,
        }
    }
}

/// Gives the sender of an input the owner's answer.
fn respond(input: Input, answer: Result<Value, Failure>) {
    fn parse<T: DeserializeOwned>(answer: Result<Value, Failure>) -> Result<T, Failure> {
        serde_json::from_value(answer?).map_err(Failure::internal)
    }
    fn send<T: DeserializeOwned>(responder: Responder<T>, answer: Result<Value, Failure>) {
        let _ = responder.send(parse(answer));
    }
    match input {
        Input::Submit(submission) => {
            let accepted = parse::<Option<Accepted>>(answer).map_err(SubmitError::Failed);
            let _ = submission.responder.send(accepted.and_then(|accepted| accepted.ok_or(SubmitError::Moved)));
        }
        Input::Message(message) => send(message.responder, answer),
        Input::Approvals(responder) => send(responder, answer),
        Input::CancelAll(responder)
        | Input::Interrupt(_, responder)
        | Input::EraseTurns(_, responder)
        | Input::Stop { responder, .. } => send(responder, answer),
        Input::GiveUpCalls(responder)
        | Input::Reconfigure(_, responder)
        | Input::Flush(responder)
        | Input::AwaitFiles(responder)
        | Input::Rewound(_, responder)
        | Input::Delete { responder, .. } => send(responder, answer),
        _ => {}
    }
}

pub async fn serve(
    State(sessions): State<Sessions>,
    Path(id): Path<SessionId>,
    headers: HeaderMap,
    Json(command): Json<Command>,
) -> Json<Result<Value, Failure>> {
    let (own, trace) = (sessions.clone(), TraceContext::extract(&headers));
    Json(sessions.run_to_end(Box::pin(async move { own.carry_out(&id, command, trace).await })).await)
}

impl Sessions {
    pub(super) async fn forward_command(&self, id: &SessionId, command: Command, input: Input) {
        let (bytes, trace) = match &input {
            Input::Submit(submission) => (submission.request.size(), submission.request.trace.clone()),
            Input::Message(message) => (message.record.size(), message.trace.clone()),
            _ => Default::default(),
        };
        let answer = async {
            let json = heavy::sized(bytes, async { serde_json::to_vec(&command) }).await;
            let (json, path) = (&Bytes::from(json.map_err(Failure::internal)?), &format!("/sessions/{id}/commands"));
            match self.ask_owner(id, |owner| async move { owner.call(path, json.clone()).await }).await? {
                Some(answer) => Ok(Some(answer)),
                None => self.earlier_answer(id, &command).await,
            }
        };
        match trace.scope(answer).await.transpose() {
            Some(answer) => respond(input, answer),
            None => self.send(id, input, None),
        }
    }

    /// The answer to a command that has been carried out already.
    async fn earlier_answer(&self, session: &SessionId, command: &Command) -> Result<Option<Value>, Failure> {
        Ok(match command {
            Command::Submit { id, .. } => {
                self.store().turn(id).await?.map(|turn| json!(Accepted { created_at: turn.created_at, input_end: 0 }))
            }
            Command::Message { record, .. } => self.store().message(session, &record.id).await?.map(|_| Value::Null),
            _ => None,
        })
    }

    async fn carry_out(&self, id: &SessionId, command: Command, trace: TraceContext) -> Result<Value, Failure> {
        let mut _only_one = None;
        if let Some(unique) = command.unique_id() {
            _only_one = Some(self.command_locks.exclusive(unique).await);
        }
        if let Some(answer) = self.earlier_answer(id, &command).await? {
            return Ok(answer);
        }
        match command {
            Command::Submit { id: turn, request, start, given } => {
                let caller = self.services.keys.holder(&request.key).await?;
                let choice = self.named_choice(&request.profile, request.model.clone())?;
                let request = Arc::new(request.authorized(caller, choice, trace));
                let (responder, answer) = oneshot::channel();
                self.send(id, Input::Submit(Box::new(Submission { id: turn, request, start, given, responder })), None);
                match self.answer(id, answer).await {
                    Ok(Ok(accepted)) => Ok(json!(accepted)),
                    Ok(Err(SubmitError::Moved)) | Err(Failure { code: Code::SessionNotFound, .. }) => Ok(Value::Null),
                    Ok(Err(SubmitError::Failed(failure))) | Err(failure) => Err(failure),
                }
            }
            Command::Message { record, request } => {
                self.ask(id, |responder| Input::Message(Box::new(NewMessage { record, request, trace, responder })))
                    .await
            }
            Command::CancelAll => self.ask(id, Input::CancelAll).await,
            Command::GiveUpCalls => self.ask(id, Input::GiveUpCalls).await,
            Command::SetSettings(settings) => {
                self.ask(id, |responder| Input::Reconfigure(Reconfiguration::Settings(settings), responder)).await
            }
            Command::SetProfile { profile, model } => {
                let change = Reconfiguration::Profile(self.named_choice(&profile, model)?);
                self.ask(id, |responder| Input::Reconfigure(change, responder)).await
            }
            Command::Interrupt(turn) => self.ask(id, |responder| Input::Interrupt(turn, responder)).await,
            Command::Approvals => self.ask(id, Input::Approvals).await,
            Command::Flush => self.ask(id, Input::Flush).await,
            Command::EraseTurns(erasure) => self.ask(id, |responder| Input::EraseTurns(erasure, responder)).await,
            Command::AwaitFiles => self.ask(id, Input::AwaitFiles).await,
            Command::Rewound(rewound) => self.ask(id, |responder| Input::Rewound(rewound, responder)).await,
            Command::Stop { by } => self.ask(id, |responder| Input::Stop { by, responder }).await,
            Command::Delete { unused_since } => {
                self.ask(id, |responder| Input::Delete { unused_since, responder }).await
            }
        }
    }

    async fn ask<T: Serialize>(
        &self,
        id: &SessionId,
        input: impl FnOnce(Responder<T>) -> Input,
    ) -> Result<Value, Failure> {
        serde_json::to_value(self.call(id, input).await?).map_err(Failure::internal)
    }

    fn named_choice(&self, profile: &str, model: Option<String>) -> Result<Choice, Failure> {
        Ok(Choice { profile: self.config().resolve(profile)?.profile, model })
    }
}
