//! `/sign-in`: hands a key from a command to a browser, by a ticket, so that the key is never in a URL.

use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use moorage_protocol::failure::{Code, Failure};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{ApiError, AppState, ErrorBody, Json, auth};
use crate::access::Caller;

/// Long enough to copy a link from one machine to another.
pub const SIGN_IN_LIFE: Duration = Duration::from_mins(2);

pub fn keyed() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(create_sign_in_ticket))
}

pub fn open() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(sign_in))
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct SignInTicket {
    pub ticket: String,
    /// In seconds.
    pub expires_in: u64,
}

#[derive(Deserialize, ToSchema)]
struct SignIn {
    ticket: String,
}

#[derive(Serialize, ToSchema)]
struct SignedIn {
    /// The key that asked for the ticket.
    key: String,
}

/// Get a ticket that can be exchanged for this key once, within two minutes.
#[utoipa::path(post, path = "/sign-in/ticket", tag = "keys",
    responses((status = 201, body = SignInTicket), (status = "4XX", body = ErrorBody)))]
async fn create_sign_in_ticket(
    State(state): State<AppState>,
    caller: Caller,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<SignInTicket>), ApiError> {
    let ticket = state.sign_ins.issue(&caller, auth::bearer(&headers)?).await?;
    Ok((StatusCode::CREATED, Json(SignInTicket { ticket, expires_in: SIGN_IN_LIFE.as_secs() })))
}

/// Exchange a ticket for its key.
#[utoipa::path(post, path = "/sign-in", tag = "keys", security(()), request_body = SignIn,
    responses((status = 200, body = SignedIn), (status = "4XX", body = ErrorBody)))]
async fn sign_in(State(state): State<AppState>, Json(body): Json<SignIn>) -> Result<impl IntoResponse, ApiError> {
    let void =
        || Failure::new(Code::InvalidApiKey, "This link has been used or has expired. Run `moorage open` again.");
    let (_, key) = state.sign_ins.redeem(&body.ticket).await?.ok_or_else(void)?;
    Ok(([(header::CACHE_CONTROL, "no-store")], Json(SignedIn { key: key.expose_secret().to_owned() })))
}
