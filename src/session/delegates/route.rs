//! The route on a sandbox's link that takes the calls of a coordinator's tools.
//!
//! The link says whose calls they are, so nothing that a sandbox sends can make it act as another session.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::extract::rejection::JsonRejection;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use moorage_protocol::delegation::{DelegationCall, ROUTE};
use moorage_protocol::failure::{Code, Failure};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::id::SessionId;
use crate::session::{Sessions, errors};
use crate::telemetry::context_of_turn;

/// Each call may add to the coordinator's log.
const CALLS_PER_MINUTE: u32 = 120;
const MAX_CALL_BYTES: usize = 1 << 20;

impl Sessions {
    pub(in crate::session) fn delegation_routes(&self, coordinator: &SessionId) -> Router {
        let (sessions, coordinator) = (self.clone(), coordinator.clone());
        let minute = Arc::new(Mutex::new((Instant::now(), 0)));
        let handler = move |call: Result<Json<DelegationCall>, JsonRejection>| async move {
            let answer = async {
                count_call(&mut minute.lock())?;
                let Json(call) = call.map_err(|rejection| Failure::new(Code::InvalidRequest, rejection.body_text()))?;
                context_of_turn(&coordinator).scope(sessions.call_delegation(&coordinator, call)).await
            };
            answer.await.map(Json).map_err(|failure| {
                // The runner sends such a call to the next gateway.
                let is_closing = sessions.services.closing.is_cancelled();
                (StatusCode::BAD_REQUEST, Json(if is_closing { errors::shutting_down() } else { failure }))
            })
        };
        Router::new().route(ROUTE, post(handler)).layer(DefaultBodyLimit::max(MAX_CALL_BYTES))
    }
}

fn count_call((since, calls): &mut (Instant, u32)) -> Result<(), Failure> {
    if since.elapsed() >= Duration::from_mins(1) {
        (*since, *calls) = (Instant::now(), 0);
    }
    if *calls == CALLS_PER_MINUTE {
        let message = format!("These tools may be called {CALLS_PER_MINUTE} times a minute.");
        return Err(Failure::new(Code::RateLimitExceeded, message));
    }
    *calls += 1;
    Ok(())
}
