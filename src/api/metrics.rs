//! `/metrics`

use std::sync::atomic::AtomicU64;

use axum::extract::{MatchedPath, Request, State};
use axum::http::header;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use moorage_protocol::failure::Failure;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::usage::UsageView;
use super::{ApiError, AppState, ErrorBody};
use crate::access::Caller;
use crate::metrics;
use crate::store::{self, Filter, UsageFilter, UsageGroup};

/// A local server takes any name for a model, so only the dearest pairs of a key and a model are shown.
const MAX_COST_SERIES: u32 = 1000;

pub fn router() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(get_metrics))
}

pub async fn count(request: Request, next: Next) -> Response {
    let (route, method) = (request.extensions().get::<MatchedPath>().cloned(), request.method().clone());
    let response = next.run(request).await;
    metrics::answered(route.as_ref().map_or("none", MatchedPath::as_str), method.as_str(), response.status().as_u16());
    response
}

/// Get metrics for Prometheus. A key that is not the admin's gets only its own sessions and usage.
#[utoipa::path(get, path = "/metrics", tag = "gateway", responses(
    (status = 200, content_type = "application/openmetrics-text", body = String),
    (status = "default", body = ErrorBody),
))]
async fn get_metrics(State(state): State<AppState>, caller: Caller) -> Result<Response, ApiError> {
    // What a page shows depends on the caller, so each request has a registry of its own.
    let mut registry = Registry::with_prefix("moorage");
    register_sessions(&mut registry, &state, &caller).await?;
    register_usage(&mut registry, &state, &caller).await?;
    register_costs(&mut registry, &state, &caller).await?;
    if caller.is_admin() {
        metrics::register_totals(&mut registry);
        let load = state.sessions.load();
        registry.register("max_running", "How many sessions may be live", ConstGauge::new(load.limit as i64));
        registry.register("queued_sessions", "Sessions that wait for a slot", ConstGauge::new(load.waiting as i64));
    }
    let mut page = String::new();
    text::encode(&mut page, &registry).map_err(Failure::internal)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], page).into_response())
}

async fn register_sessions(registry: &mut Registry, state: &AppState, caller: &Caller) -> Result<(), Failure> {
    use store::State::{Busy, Idle, Starting, Waiting};
    let key = Some(caller.id().clone()).filter(|_| !caller.is_admin());
    let live = state.sessions.list(&Filter { key, live_only: true, limit: u32::MAX, ..Filter::default() }).await?;
    let sessions = Family::<_, Gauge>::default();
    for (name, wanted) in [("starting", Starting), ("idle", Idle), ("busy", Busy), ("waiting", Waiting)] {
        let count = live.iter().filter(|session| session.status.state == wanted).count();
        sessions.get_or_create(&[("state", name)]).set(count as i64);
    }
    registry.register("sessions", "Live sessions", sessions);
    let frozen = live.iter().filter(|session| session.status.is_frozen).count();
    registry.register("frozen_sessions", "Live sessions whose processes are frozen", ConstGauge::new(frozen as i64));
    let costs = Family::<_, Gauge<f64, AtomicU64>>::default();
    for session in live {
        let key = state.keys.holder(&session.key_id).await?.name().to_owned();
        costs.get_or_create(&[("key", key), ("session", session.id.to_string())]).set(session.cost.dollars());
    }
    registry.register("session_cost_dollars", "What each live session's model calls have cost", costs);
    Ok(())
}

async fn register_usage(registry: &mut Registry, state: &AppState, caller: &Caller) -> Result<(), Failure> {
    let mut keys = vec![(caller.id().clone(), caller.name().to_owned())];
    if caller.is_admin() {
        keys = state.keys.list().await?.into_iter().map(|key| (key.id, key.name)).collect();
    }
    let calls = Family::<_, Counter>::default();
    let tokens = Family::<_, Counter>::default();
    // A revoked key's name can be used again. Both keys then add to one series.
    for (id, name) in keys {
        let used = state.keys.usage(&id).await?;
        calls.get_or_create(&[("key", name.clone())]).inc_by(used.model_calls.unsigned_abs());
        let kinds = [("input", used.input_tokens), ("cached", used.cached_tokens), ("output", used.output_tokens)];
        for (kind, count) in kinds {
            tokens.get_or_create(&[("key", name.clone()), ("kind", kind.to_owned())]).inc_by(count.unsigned_abs());
        }
    }
    registry.register("model_calls", "Calls that passed the model proxy", calls);
    registry.register("tokens", "Tokens counted at the model proxy. Cached ones are part of the input", tokens);
    Ok(())
}

async fn register_costs(registry: &mut Registry, state: &AppState, caller: &Caller) -> Result<(), Failure> {
    let filter = UsageFilter {
        groups: vec![UsageGroup::Key, UsageGroup::Model],
        key: Some(caller.id().clone()).filter(|_| !caller.is_admin()),
        limit: MAX_COST_SERIES,
        ..UsageFilter::default()
    };
    let costs = Family::<_, Counter<f64, AtomicU64>>::default();
    let unpriced = Family::<_, Counter>::default();
    for row in state.sessions.usage(&filter).await? {
        let UsageView { key, model, sums, .. } = UsageView::new(state, row);
        let labels = [("key", key.unwrap_or_default()), ("model", model.unwrap_or_default())];
        costs.get_or_create(&labels).inc_by(sums.cost.dollars());
        unpriced.get_or_create(&labels).inc_by(sums.unpriced_calls.unsigned_abs());
    }
    registry.register("cost_dollars", "What model calls have cost", costs);
    registry.register("unpriced_model_calls", "Calls of models that had no price", unpriced);
    Ok(())
}
