//! The provider's refusals, told apart by their status and never by what a reply says.

use std::fmt::Display;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::failure::{Code, Failure};

const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_MESSAGE_CHARS: usize = 1000;
/// How providers say that a call is too long for the model.
const TOO_LONG: &[&str] =
    &["prompt is too long", "context limit", "context window", "context length", "context size", "input token count"];

/// A model call that gave no message.
#[derive(Debug)]
pub struct Refused {
    pub status: StatusCode,
    /// The provider's error object, with `type` and `message`.
    error: Value,
    retry_after: Option<u64>,
    /// Whether the provider said that asking again is of no use.
    is_final: bool,
}

impl Refused {
    pub fn new(status: StatusCode, message: &str) -> Self {
        Self { status, error: json!({"type": "api_error", "message": message}), retry_after: None, is_final: false }
    }

    pub fn broken(cause: impl Display) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, &format!("the model's stream broke: {cause}"))
    }

    /// An `error` event in a stream, whose type stands for a status.
    pub fn in_stream(error: Value) -> Self {
        let status = match error["type"].as_str() {
            Some("invalid_request_error") => StatusCode::BAD_REQUEST,
            Some("authentication_error") => StatusCode::UNAUTHORIZED,
            Some("permission_error") => StatusCode::FORBIDDEN,
            Some("rate_limit_error") => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::BAD_GATEWAY,
        };
        Self { error, ..Self::new(status, "") }
    }

    pub async fn read(response: Response) -> Self {
        let (head, body) = response.into_parts();
        let body = axum::body::to_bytes(body, MAX_BODY_BYTES).await.unwrap_or_default();
        let mut refused = Self::new(head.status, &String::from_utf8_lossy(&body));
        if let Ok(body) = serde_json::from_slice::<Value>(&body)
            && body["error"]["message"].is_string()
        {
            refused.error = body["error"].clone();
        }
        let seconds = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse::<f64>().ok());
        refused.retry_after = seconds.map(|seconds| seconds.ceil() as u64);
        refused.is_final = head.headers.get("x-should-retry").is_some_and(|value| value == "false");
        refused
    }

    /// Whether the same call may succeed in a moment.
    pub fn is_passing(&self) -> bool {
        !self.is_final && (self.status.is_server_error() || matches!(self.status.as_u16(), 408 | 409))
    }

    /// Whether the agent may know another call that would succeed: a shorter one, or one without some feature.
    pub fn is_mendable(&self) -> bool {
        matches!(self.status.as_u16(), 400 | 413)
    }

    pub fn failure(&self) -> Failure {
        let said: String = self.error["message"].as_str().unwrap_or_default().chars().take(MAX_MESSAGE_CHARS).collect();
        let too_long = TOO_LONG.iter().any(|words| said.contains(words));
        // Google answers a wrong key with 400.
        let is_bad_key = self.status == StatusCode::BAD_REQUEST && said.starts_with("API key ");
        let (code, what) = match if is_bad_key { 401 } else { self.status.as_u16() } {
            401 | 403 => (Code::ProviderAuth, "The provider refused the call. Check the gateway's key for it"),
            404 => (Code::ModelNotFound, "The provider has no such model. Check its name, and `base_url`"),
            429 => (Code::RateLimitExceeded, "The provider's rate or usage limit is reached. Try again later"),
            status if status == 413 || (status == 400 && too_long) => {
                (Code::ContextLengthExceeded, "The conversation is too long for the model. Send less")
            }
            400..=407 | 410..=499 => (Code::ProviderRefused, "The provider refused the call"),
            _ => (Code::ProviderError, "The call of the model failed"),
        };
        let failure = Failure::new(code, format!("{what}. Status {}: {said}", self.status.as_u16()));
        Failure { retry_after: self.retry_after, ..failure }
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        (self.status, [("x-should-retry", "false")], Json(json!({"type": "error", "error": self.error})))
            .into_response()
    }
}

pub fn refusal(status: StatusCode, message: &str) -> Response {
    Refused::new(status, message).into_response()
}
