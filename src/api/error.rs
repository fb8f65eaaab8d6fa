//! Failures in OpenAI's shape, with the statuses and headers that its SDKs act on.

use axum::http::StatusCode;
use axum::response::{AppendHeaders, IntoResponse, Response};
use moorage_protocol::failure::{Code, Failure};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::id::SessionId;

/// A failure on its way to a client.
#[derive(Clone, Debug)]
pub struct ApiError {
    failure: Box<Failure>,
    session: Option<SessionId>,
    no_retry: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    pub error: ErrorDetail,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorDetail {
    pub message: String,
    #[serde(rename = "type")]
    pub kind: String,
    #[schema(required)]
    pub param: Option<String>,
    pub code: Code,
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        // The SDKs would try these twice more, to the same end.
        let no_retry = matches!(
            failure.code,
            Code::ProviderAuth
                | Code::ProviderRefused
                | Code::KeyQuotaExceeded
                | Code::NameTaken
                | Code::IdempotencyConflict
                | Code::InvalidOutput
                | Code::TurnTimeout
                | Code::CheckpointFailed
                | Code::FilesChanged
                | Code::TurnInterrupted
        );
        Self { failure: Box::new(failure), session: None, no_retry }
    }
}

impl ApiError {
    pub fn in_session(self, session: &SessionId) -> Self {
        Self { session: Some(session.clone()), ..self }
    }

    pub fn no_retry(self) -> Self {
        Self { no_retry: true, ..self }
    }

    pub fn body(&self) -> ErrorBody {
        let kind = match self.status() {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        let Failure { code, message, param, .. } = (*self.failure).clone();
        ErrorBody { error: ErrorDetail { message, kind: kind.into(), param, code } }
    }

    pub fn headers(&self) -> Vec<(&'static str, String)> {
        let status = self.status();
        let retry_after = self.failure.retry_after.or((status == StatusCode::TOO_MANY_REQUESTS).then_some(1));
        let headers = [
            ("retry-after", retry_after.map(|seconds| seconds.to_string())),
            ("www-authenticate", (status == StatusCode::UNAUTHORIZED).then(|| "Bearer".into())),
            ("x-should-retry", self.no_retry.then(|| "false".into())),
            ("x-session-id", self.session.as_ref().map(ToString::to_string)),
        ];
        headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    pub fn status(&self) -> StatusCode {
        match self.failure.code {
            Code::InvalidRequest
            | Code::UnsupportedParameter
            | Code::ContextLengthExceeded
            | Code::ModelNotPriced
            | Code::GitFailed
            | Code::SetupFailed => StatusCode::BAD_REQUEST,
            Code::InvalidApiKey => StatusCode::UNAUTHORIZED,
            // After a 429, clients would send the request again.
            Code::SessionBudgetExceeded | Code::KeyBudgetExceeded => StatusCode::PAYMENT_REQUIRED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound | Code::ModelNotFound | Code::SessionNotFound => StatusCode::NOT_FOUND,
            Code::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            Code::NameTaken
            | Code::SessionBusy
            | Code::IdempotencyConflict
            | Code::TurnInterrupted
            | Code::CheckpointFailed
            | Code::FilesChanged => StatusCode::CONFLICT,
            Code::FileExists => StatusCode::PRECONDITION_FAILED,
            Code::RequestTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Code::TooManySessions | Code::RateLimitExceeded | Code::KeyQuotaExceeded => StatusCode::TOO_MANY_REQUESTS,
            Code::Internal | Code::Unknown => StatusCode::INTERNAL_SERVER_ERROR,
            Code::ProviderAuth
            | Code::ProviderRefused
            | Code::ProviderError
            | Code::StreamBroken
            | Code::AgentFailed
            | Code::TranscriptMissing
            | Code::InvalidOutput
            | Code::OutputTooLarge
            | Code::SandboxLost => StatusCode::BAD_GATEWAY,
            Code::SandboxUnavailable | Code::ShuttingDown | Code::ReplicaUnavailable => StatusCode::SERVICE_UNAVAILABLE,
            Code::TurnTimeout => StatusCode::GATEWAY_TIMEOUT,
            Code::StorageFull => StatusCode::INSUFFICIENT_STORAGE,
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status(), AppendHeaders(self.headers()), axum::Json(self.body())).into_response()
    }
}
