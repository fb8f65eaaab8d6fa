//! `/backup` and `/disk`

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{ApiError, AppState, ErrorBody, Json, Page, Query};
use crate::access::Caller;
use crate::session::DiskUsage;

pub fn router() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(get_backup)).routes(routes!(get_disk_usage))
}

/// A tar archive. It is whole only if its last entry is `checksum`.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
struct Backup(#[expect(dead_code, reason = "it is only a schema")] Vec<u8>);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct DiskQuery {
    /// The most sessions to list: 100 unless given.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u32>,
}

/// Download a backup of the whole gateway, for `moorage restore`. This needs the admin key.
#[utoipa::path(get, path = "/backup", tag = "gateway",
    responses((status = 200, body = Backup, content_type = "application/x-tar"), (status = "default", body = ErrorBody)))]
async fn get_backup(State(state): State<AppState>, caller: Caller) -> Result<Response, ApiError> {
    caller.check_admin()?;
    state.sessions.check_can_back_up()?;
    let headers = [
        (header::CONTENT_TYPE, "application/x-tar"),
        (header::CONTENT_DISPOSITION, "attachment; filename=\"moorage-backup.tar\""),
        (header::CACHE_CONTROL, "no-store"),
    ];
    Ok((headers, Body::from_stream(state.sessions.back_up().map(Ok::<_, Infallible>))).into_response())
}

/// Get what takes the disk, by key and by session. A key that is not the admin's gets only its own.
#[utoipa::path(get, path = "/disk", tag = "gateway", params(DiskQuery),
    responses((status = 200, body = DiskUsage), (status = "default", body = ErrorBody)))]
async fn get_disk_usage(
    State(state): State<AppState>,
    caller: Caller,
    Query(DiskQuery { limit }): Query<DiskQuery>,
) -> Result<Json<DiskUsage>, ApiError> {
    let limit = Page { limit, after: None }.limit()?;
    Ok(Json(state.sessions.disk_usage(&caller, limit as usize).await?))
}
