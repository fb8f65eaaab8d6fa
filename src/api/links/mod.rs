//! Signed links, with which someone who has no key fetches one file or answers one approval.

mod address;
mod approval;

use std::time::Duration;

pub use address::{Linker, Links};
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::files::FilePath;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::sessions::files::{self, FileContent, InWorkspace};
use super::sessions::{InPath, Session};
use super::{ApiError, AppState, ErrorBody, Json, Path, Query};
use crate::access::{Caller, Grant};
use crate::id::SessionId;
use crate::store::now;

const USUAL_LIFE: Duration = Duration::from_hours(24);
const LONGEST_LIFE: Duration = Duration::from_hours(7 * 24);

pub fn keyed() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(create_link))
}

pub fn open() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(follow_file_link))
        .routes(routes!(follow_output_link))
        .routes(routes!(approval::show_call, approval::answer_call))
}

/// Either `file` or `approval`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewLink {
    /// A path in the workspace. The link gives whatever is there when it is followed.
    file: Option<String>,
    /// The id of an approval that is waiting.
    approval: Option<String>,
    /// In seconds: a day unless given, and a week at most.
    #[schema(minimum = 1, maximum = 604800)]
    expires_in: Option<u64>,
}

#[derive(Serialize, ToSchema)]
struct SignedLink {
    url: String,
    expires_at: i64,
}

/// Make a link that needs no key, to one file or one approval.
#[utoipa::path(post, path = "/sessions/{id}/links", tag = "links", params(InPath), request_body = NewLink,
    responses((status = 200, body = SignedLink), (status = "default", body = ErrorBody)))]
async fn create_link(
    State(state): State<AppState>,
    Session(session): Session,
    linker: Linker,
    Json(new): Json<NewLink>,
) -> Result<Json<SignedLink>, ApiError> {
    let life = new.expires_in.unwrap_or(USUAL_LIFE.as_secs());
    if !(1..=LONGEST_LIFE.as_secs()).contains(&life) {
        return Err(Failure::invalid("expires_in", "`expires_in` must be from 1 to 604800 seconds.").into());
    }
    let expires_at = now() / 1000 + life.cast_signed();
    let url = match (new.file, new.approval) {
        (Some(file), None) => {
            let path = Some(FilePath::as_seen_inside(&file)?).filter(|path| !path.as_str().is_empty());
            let path = path.ok_or_else(|| Failure::invalid("file", "`file` must name a file in the workspace."))?;
            linker.url(&session.id, Grant::File(&path), expires_at)
        }
        (None, Some(id)) => {
            approval::waiting(&state, &session.id, &id).await?;
            linker.url(&session.id, Grant::Approval(&id), expires_at)
        }
        _ => return Err(Failure::invalid("file", "Give either `file` or `approval`.").into()),
    };
    Ok(Json(SignedLink { url, expires_at }))
}

/// The token is in the query, which is never logged.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Signed {
    /// The link's expiry and signature.
    #[serde(default)]
    token: String,
}

impl Signed {
    /// The session that the link is for, and the key that owns it.
    async fn admit(&self, state: &AppState, id: &str, grant: Grant<'_>) -> Result<(SessionId, Caller), Failure> {
        // What is not an id gets the same refusal as any other link that was never signed.
        let id = SessionId::parse(id).unwrap_or_else(SessionId::random);
        state.signer.check(&id, grant, &self.token)?;
        let owner = state.keys.current_holder(&state.sessions.get(&id).await?.key_id).await?;
        if owner.is_revoked() {
            return Err(Failure::new(Code::PermissionDenied, "The key that owns this link's session was revoked."));
        }
        Ok((id, owner))
    }
}

/// Download the file of a signed link. It counts as a request of the key that owns the session.
#[utoipa::path(get, path = "/links/{id}/files/{*path}", tag = "links", security(()), params(InPath, InWorkspace, Signed),
    responses((status = 200, content_type = "application/octet-stream", body = FileContent),
        (status = "default", body = ErrorBody)))]
async fn follow_file_link(
    State(state): State<AppState>,
    Path((id, path)): Path<(String, String)>,
    Query(signed): Query<Signed>,
) -> Result<Response, ApiError> {
    let path = FilePath::parse(&path)?;
    let (id, owner) = signed.admit(&state, &id, Grant::File(&path)).await?;
    state.keys.count_request(&owner).await?;
    Ok(files::read(&state, &id, &path, None).await?)
}

/// Download a file that a reply links to. It counts as a request of the key that owns the session.
#[utoipa::path(get, path = "/links/{id}/outputs/{file}", tag = "links", security(()),
    params(InPath, ("file" = String, Path, description = "The file's id"), Signed),
    responses((status = 200, content_type = "application/octet-stream", body = FileContent),
        (status = "default", body = ErrorBody)))]
async fn follow_output_link(
    State(state): State<AppState>,
    Path((id, file)): Path<(String, String)>,
    Query(signed): Query<Signed>,
) -> Result<Response, ApiError> {
    let (_, owner) = signed.admit(&state, &id, Grant::Output(&file)).await?;
    state.keys.count_request(&owner).await?;
    let file = state.sessions.find_file(&owner, &file).await?;
    let (size, content) = state.sessions.read_file(&file).await?;
    Ok(files::download(&file.record.name, size, false, Body::from_stream(content)))
}
