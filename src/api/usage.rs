//! `/usage`

use axum::extract::State;
use moorage_protocol::failure::Failure;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{ApiError, AppState, ErrorBody, Json, List, Page, Query};
use crate::access::Caller;
use crate::day::Day;
use crate::id::{KeyId, SessionId};
use crate::store::{UsageFilter, UsageGroup, UsageRow, UsageSums};

pub fn router() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(get_usage))
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct UsageQuery {
    /// Any of `key`, `session`, `model` and `day`, with commas between. The default is `key,session,model`.
    pub group_by: Option<String>,
    /// A key's name or id. Only the admin may name another key than its own.
    pub key: Option<String>,
    /// A session's name or id. A deleted session is still found by its id.
    pub session: Option<String>,
    /// The first day in UTC, such as `2026-01-31`.
    pub from: Option<String>,
    /// The last day.
    pub to: Option<String>,
    /// The most rows to give: 100 unless given.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<u32>,
    /// The number of rows to skip.
    pub offset: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct UsageReport {
    /// Always `list`.
    pub object: String,
    /// The dearest rows come first.
    pub data: Vec<UsageView>,
    pub has_more: bool,
    /// The sum of all pages.
    pub total: UsageSums,
}

/// A field by which the rows are not grouped is null.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = UsageRow)]
pub struct UsageView {
    /// The key's name.
    pub key: Option<String>,
    pub key_id: Option<KeyId>,
    /// It is also null for calls with no session, such as those for titles.
    pub session_id: Option<SessionId>,
    pub model: Option<String>,
    pub day: Option<String>,
    #[serde(flatten)]
    pub sums: UsageSums,
}

impl UsageView {
    pub(super) fn new(state: &AppState, row: UsageRow) -> Self {
        Self {
            key: row.key.as_ref().and_then(|id| Some(state.keys.known_holder(id)?.name().to_owned())),
            key_id: row.key,
            session_id: row.session,
            model: row.model,
            day: row.day.map(|day| day.to_string()),
            sums: row.sums,
        }
    }
}

/// Get what model calls have used and cost. A key that is not the admin's gets only its own.
#[utoipa::path(get, path = "/usage", tag = "gateway", params(UsageQuery),
    responses((status = 200, body = UsageReport), (status = "default", body = ErrorBody)))]
async fn get_usage(
    State(state): State<AppState>,
    caller: Caller,
    Query(query): Query<UsageQuery>,
) -> Result<Json<UsageReport>, ApiError> {
    let limit = Page { limit: query.limit, after: None }.limit()?;
    let session = match query.session.as_deref().map(|text| SessionId::parse(text).ok_or(text)) {
        Some(Err(name)) => Some(state.sessions.find(&caller, name).await?.id),
        id => id.and_then(Result::ok),
    };
    let all = UsageFilter {
        key: key(&state, &caller, query.key.as_deref()).await?,
        session,
        from: day("from", query.from.as_deref())?,
        to: day("to", query.to.as_deref())?,
        limit: limit + 1,
        ..UsageFilter::default()
    };
    let groups = query.group_by.as_deref().unwrap_or("key,session,model").split(',').map(group);
    let page = UsageFilter {
        groups: groups.collect::<Result<_, _>>()?,
        offset: query.offset.unwrap_or_default(),
        ..all.clone()
    };
    let rows = state.sessions.usage(&page).await?.into_iter().map(|row| UsageView::new(&state, row));
    let List { object, data, has_more } = List::new(rows.collect(), limit);
    let total = state.sessions.usage(&all).await?.pop().map(|row| row.sums).unwrap_or_default();
    Ok(Json(UsageReport { object, data, has_more, total }))
}

async fn key(state: &AppState, caller: &Caller, named: Option<&str>) -> Result<Option<KeyId>, Failure> {
    match named {
        None if caller.is_admin() => Ok(None),
        Some(other) if other != caller.name() && other != caller.id().as_str() => {
            caller.check_admin()?;
            Ok(Some(state.keys.find(other).await?.id))
        }
        _ => Ok(Some(caller.id().clone())),
    }
}

fn day(param: &str, text: Option<&str>) -> Result<Option<Day>, Failure> {
    let invalid = || Failure::invalid(param, format!("`{param}` must be a date, such as 2026-01-31."));
    text.map(|text| Day::parse(text).ok_or_else(invalid)).transpose()
}

fn group(name: &str) -> Result<UsageGroup, Failure> {
    match name.trim() {
        "key" => Ok(UsageGroup::Key),
        "session" => Ok(UsageGroup::Session),
        "model" => Ok(UsageGroup::Model),
        "day" => Ok(UsageGroup::Day),
        _ => Err(Failure::invalid("group_by", format!("`{name:.100}` is none of key, session, model and day."))),
    }
}
