//! A client's request for a turn, with nothing of its wire format left.

use std::ops::Range;

use moorage_protocol::id::TurnId;
use moorage_protocol::turn::{Message, Settings};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::continuation;
use crate::access::Caller;
use crate::config::{Author, Choice, Repo};
use crate::id::{KeyId, SessionId};
use crate::routing::{Digest, RetrySignal, Scope};
use crate::store::SessionSpec;
use crate::telemetry::TraceContext;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TurnRequest {
    /// `PROFILE` or `PROFILE/MODEL`, as the client wrote it.
    pub model: String,
    pub target: Target,
    /// Who is asking within the API key: the `user` field and the scope headers that are present, as names and values.
    pub scope: Vec<(String, String)>,
    /// The history and then the new messages. If the last one is the assistant's, the turn continues it.
    pub messages: Vec<Message>,
    /// The session sets `model`, and puts its profile's prompt before `system`.
    pub settings: Settings,
    /// The repository that a new session starts with, and that an existing one must have.
    pub repo: Option<Repo>,
    /// The author of a new session's commits.
    pub author: Option<Author>,
    pub retry: Retry,
    pub delivery: Delivery,
    /// The client's labels for the turn.
    pub metadata: Option<Value>,
    /// What the front needs to show the turn again. A turn that has this is a stored response.
    /// With `"background": true` in it, the turn's end is also a `response.*` webhook event.
    pub front_data: Option<Value>,
    /// Whether the client has asked that the turn not be stored.
    pub is_unstored: bool,
    /// The turn that its messages start with a summary of. A session that has not had them yet starts on its files.
    pub compacted: Option<TurnId>,
}

/// Which session the client wants.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// Whichever the history belongs to.
    ByHistory,
    /// The one with this id or name. A new name creates it.
    Named(String),
    /// The one that ran this turn, or a fork if it has gone on since. All the messages are new.
    After(TurnId),
    /// One that is deleted afterwards.
    OneShot,
    /// None, since a chat app asks for a title or the like. Without a provider, it is a `OneShot` with no tools.
    Title,
}

impl Target {
    /// Whether no session is left afterwards.
    pub fn is_one_shot(&self) -> bool {
        matches!(self, Self::OneShot | Self::Title)
    }
}

/// What tells a retry from a new request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Retry {
    /// A hash of the request's route and body.
    #[serde(with = "hash_bytes")]
    pub body: blake3::Hash,
    pub idempotency_key: Option<String>,
    /// Whether the client says that it has sent this before.
    pub repeated: bool,
}

/// How the client gets the reply, which also decides what happens when it disconnects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Delivery {
    /// Piece by piece. Without its client, the turn is interrupted after `disconnect_grace`.
    Stream,
    /// At the end. Without its client, the turn waits a minute for a retry and is then interrupted.
    Whole,
    /// The client comes back for it. The turn runs to its end.
    Background,
}

impl TurnRequest {
    /// A request with default settings that is a retry of no other.
    pub fn new(model: &str, target: Target, messages: Vec<Message>, delivery: Delivery) -> Self {
        Self {
            model: model.to_owned(),
            target,
            scope: Vec::new(),
            messages,
            settings: Settings::default(),
            repo: None,
            author: None,
            retry: Retry {
                body: blake3::hash(uuid::Uuid::new_v4().as_bytes()),
                idempotency_key: None,
                repeated: false,
            },
            delivery,
            metadata: None,
            front_data: None,
            is_unstored: false,
            compacted: None,
        }
    }
}

/// What makes a turn one of several choices.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sibling {
    pub index: usize,
    /// None for the choice that is started first.
    pub family: Option<Family>,
}

/// What the sessions of one request's choices have in common.
#[derive(Clone, Serialize, Deserialize)]
pub struct Family {
    /// With one root, equal choices are no tie.
    pub root: SessionId,
    /// Whether they are new sessions and not forks.
    pub is_new: bool,
}

/// A request whose key may use its profile, with the digests by which it is routed.
pub struct AuthorizedRequest {
    pub turn: TurnRequest,
    pub caller: Caller,
    pub choice: Choice,
    pub scope: Scope,
    /// What a retry of it looks up.
    pub retry_key: Digest,
    pub body: Digest,
    pub sibling: Option<Sibling>,
    /// Whether the new message is the gateway's own, which asks for the rest of the last reply.
    pub is_continuation: bool,
    /// Whether someone has typed it at the agent's terminal.
    pub is_typed: bool,
    /// The parent of its turn's span.
    pub trace: TraceContext,
    /// The index of the first new message.
    input_start: usize,
}

/// An [`AuthorizedRequest`] on its way to another replica, with names in place of what is in this one's memory.
#[derive(Serialize, Deserialize)]
pub struct ForwardedRequest {
    pub key: KeyId,
    pub profile: String,
    pub model: Option<String>,
    turn: TurnRequest,
    scope: Scope,
    retry_key: Digest,
    body: Digest,
    sibling: Option<Sibling>,
    is_continuation: bool,
    is_typed: bool,
    input_start: usize,
}

impl ForwardedRequest {
    pub fn authorized(self, caller: Caller, choice: Choice, trace: TraceContext) -> AuthorizedRequest {
        let Self { turn, scope, retry_key, body, sibling, is_continuation, is_typed, input_start, .. } = self;
        AuthorizedRequest {
            turn,
            caller,
            choice,
            scope,
            retry_key,
            body,
            sibling,
            is_continuation,
            is_typed,
            trace,
            input_start,
        }
    }
}

impl AuthorizedRequest {
    pub fn new(caller: &Caller, choice: Choice, mut turn: TurnRequest) -> Self {
        let prompt = continuation::prompt(&turn.messages);
        let is_continuation = prompt.is_some();
        turn.messages.extend(prompt);
        let scope = Scope::new(caller.id().as_str(), &choice.profile.name, &turn.scope);
        let target = match &turn.target {
            Target::Named(name) => name.as_str(),
            Target::OneShot | Target::Title => "none",
            Target::ByHistory | Target::After(_) => "",
        };
        let body = scope.key("body", [Digest::of("body", [turn.retry.body.as_bytes(), target.as_bytes()])]);
        let retry_key = match &turn.retry.idempotency_key {
            Some(key) => Digest::of("idempotency", [caller.id().as_str(), key]),
            None => body,
        };
        Self {
            // No history may find a one-shot session.
            scope: if turn.target.is_one_shot() { Scope::unique() } else { scope },
            input_start: turn.messages.iter().rposition(Message::is_assistant).map_or(0, |last| last + 1),
            sibling: None,
            is_continuation,
            is_typed: false,
            trace: TraceContext::current(),
            retry_key,
            body,
            caller: caller.clone(),
            choice,
            turn,
        }
    }

    pub fn forwarded(&self) -> ForwardedRequest {
        ForwardedRequest {
            key: self.caller.id().clone(),
            profile: self.choice.profile.name.clone(),
            model: self.choice.model.clone(),
            turn: self.turn.clone(),
            scope: self.scope,
            retry_key: self.retry_key,
            body: self.body,
            sibling: self.sibling.clone(),
            is_continuation: self.is_continuation,
            is_typed: self.is_typed,
            input_start: self.input_start,
        }
    }

    /// Makes it one of several choices. Each is retried by itself.
    pub fn among(self, sibling: Sibling) -> Self {
        let own = |key: Digest| Digest::of("choice", [&key.bytes()[..], sibling.index.to_string().as_bytes()]);
        // The first keeps the request's key, so that an `Idempotency-Key` is still tied to one body.
        let retry_key = if sibling.index == 0 { self.retry_key } else { own(self.retry_key) };
        Self { retry_key, sibling: Some(sibling), ..self }
    }

    /// Whether it is a choice other than the first, and so must leave the conversation's own session alone.
    pub fn runs_apart(&self) -> bool {
        self.sibling.as_ref().is_some_and(|sibling| sibling.index > 0)
    }

    pub fn family(&self) -> Option<&Family> {
        self.sibling.as_ref()?.family.as_ref()
    }

    /// The reply that it continues, if it is a continuation.
    pub fn continued_reply(&self) -> Option<String> {
        self.turn.messages[self.history()].last().filter(|_| self.is_continuation).map(Message::text)
    }

    /// The new messages.
    pub fn input(&self) -> &[Message] {
        &self.turn.messages[self.input_start..]
    }

    /// The indexes of the messages before the new ones.
    pub fn history(&self) -> Range<usize> {
        0..self.input_start
    }

    /// The bytes of its messages.
    pub fn size(&self) -> usize {
        self.turn.messages.iter().map(Message::size).sum()
    }

    pub fn retry_signal(&self) -> RetrySignal {
        match &self.turn.retry {
            Retry { idempotency_key: Some(_), .. } => RetrySignal::IdempotencyKey,
            Retry { repeated: true, .. } => RetrySignal::RetryCount,
            Retry { .. } => RetrySignal::Nothing,
        }
    }

    /// Whether a session works on the repository that this request names, if it names one.
    pub fn fits_repos(&self, spec: &SessionSpec) -> bool {
        let is_it = |named: &Repo, own: &Repo| {
            own.url == named.url && named.reference.as_ref().is_none_or(|_| own.reference == named.reference)
        };
        self.turn.repo.as_ref().is_none_or(|named| spec.repos.iter().any(|own| is_it(named, own)))
    }

    pub fn is_background(&self) -> bool {
        self.turn.delivery == Delivery::Background
    }

    /// Whether its session is deleted as soon as the reply is delivered. An `Idempotency-Key` must still find the reply.
    pub fn deletes_session(&self) -> bool {
        self.turn.target.is_one_shot() && self.turn.retry.idempotency_key.is_none()
    }
}

mod hash_bytes {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(hash: &blake3::Hash, serializer: S) -> Result<S::Ok, S::Error> {
        hash.as_bytes().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<blake3::Hash, D::Error> {
        Deserialize::deserialize(deserializer).map(blake3::Hash::from_bytes)
    }
}
