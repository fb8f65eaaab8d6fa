//! Why a request or a turn failed, in words for the client.

use serde::{Deserialize, Serialize};

/// The kind of a failure. Its name is the `code` of the error that a client sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidRequest,
    /// The request asks for something that an agent cannot do.
    UnsupportedParameter,
    RequestTooLarge,
    InvalidApiKey,
    PermissionDenied,
    NotFound,
    MethodNotAllowed,
    ModelNotFound,
    SessionNotFound,
    NameTaken,
    SessionBusy,
    /// An `Idempotency-Key` came again with another request.
    IdempotencyConflict,
    /// Every sandbox that `max_running` allows is in use.
    TooManySessions,
    /// The provider's rate limit, or one on the requests to the gateway. The message says which.
    RateLimitExceeded,
    /// The API key has used its tokens for the day.
    KeyQuotaExceeded,
    SessionBudgetExceeded,
    /// The API key has spent its budget for the day or the month.
    KeyBudgetExceeded,
    /// A budget applies, and the model has no price.
    ModelNotPriced,
    ContextLengthExceeded,
    /// The provider refused its key, or there is none.
    ProviderAuth,
    /// The provider refused the call for a reason that asking again does not cure.
    ProviderRefused,
    /// The provider could not be reached, or failed.
    ProviderError,
    /// The model's stream broke after the client had been sent part of it.
    StreamBroken,
    /// The agent died, or is stuck in a dialog.
    AgentFailed,
    /// The agent ended its turn, but its transcript never appeared.
    TranscriptMissing,
    /// The agent would not keep to `response_format` or `tool_choice`.
    InvalidOutput,
    /// The turn produced more than a turn may.
    OutputTooLarge,
    /// The sandbox could not be started.
    SandboxUnavailable,
    /// The sandbox ended in the middle of a turn.
    SandboxLost,
    TurnTimeout,
    /// The turn was interrupted, or its session stopped or deleted, before the reply was whole.
    TurnInterrupted,
    /// A checkpoint could not be taken or restored, or a turn has none.
    CheckpointFailed,
    /// A rewind would overwrite files that the user has changed.
    FilesChanged,
    /// An upload with `If-None-Match: *` has found its name taken.
    FileExists,
    /// A clone, a push or a pull request has failed.
    GitFailed,
    /// A command of the profile's `setup` has failed.
    SetupFailed,
    StorageFull,
    ShuttingDown,
    /// A replica of the gateway has gone or cannot be reached, or this one cannot reach the database.
    ReplicaUnavailable,
    Internal,
    /// A code of a newer version. The message still says what has failed.
    #[serde(other)]
    Unknown,
}

/// A failure with its cause. The message says what failed and what to do next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[error("{message}")]
pub struct Failure {
    pub code: Code,
    pub message: String,
    /// The request field at fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub param: Option<String>,
    /// Seconds after which the same request may succeed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u64>,
}

impl Failure {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), param: None, retry_after: None }
    }

    /// A request with a wrong value in `param`.
    pub fn invalid(param: impl Into<String>, message: impl Into<String>) -> Self {
        Self::new(Code::InvalidRequest, message).at(param)
    }

    /// A fault of the gateway. The cause goes to the log, since it may name paths of the host.
    pub fn internal(cause: impl std::fmt::Display) -> Self {
        tracing::error!("{cause:#}");
        Self::new(Code::Internal, "The gateway failed; its log has the cause.")
    }

    pub fn at(mut self, param: impl Into<String>) -> Self {
        self.param = Some(param.into());
        self
    }

    pub fn retry_after(mut self, seconds: u64) -> Self {
        self.retry_after = Some(seconds);
        self
    }
}
