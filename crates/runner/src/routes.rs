//! The routes that the runner serves to the gateway. [`moorage_link::RunnerClient`] describes each.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::JsonRejection;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::StatusCode;
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use moorage_protocol::VERSION;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::Decision;
use moorage_protocol::wire::{Agent, Hello, Logs, MAX_START_TURN_BYTES, StartTurn, StartTurnResult, Steer};
use serde::Deserialize;

use super::turns::Turns;

const DEFAULT_TAIL: usize = 20;

type Runner = State<Arc<Turns>>;
type ErrorResponse = (StatusCode, Json<Failure>);

pub fn router(turns: Arc<Turns>) -> Router {
    Router::new()
        .route("/hello", get(hello))
        .route("/agent", put(set_agent))
        .route("/agent/warm", post(warm))
        .route("/approvals", post(decide))
        .route("/screen", get(super::attach::upgrade))
        .route("/turns", post(start_turn))
        .route("/turns/{id}/messages", post(steer))
        .route("/turns/{id}/interrupt", post(interrupt))
        .route("/turns/{id}/conversation", get(export))
        .route("/conversation", delete(forget))
        .route("/journal", get(follow).delete(trim))
        .route("/logs", get(logs))
        .with_state(turns.clone())
        .merge(super::ports::router())
        .merge(super::freezer::router())
        .merge(super::workspace::router(turns.context.screen.clone()))
        .merge(super::git::router(turns.context.uplink.clone()))
        .merge(super::checkpoint::router())
        .merge(super::checkpoint::save::router(turns.clone()))
        .merge(turns.context.servers.router())
        .layer(DefaultBodyLimit::max(MAX_START_TURN_BYTES))
}

#[derive(Deserialize)]
struct Range {
    after: Option<u64>,
    through: Option<u64>,
    tail: Option<usize>,
}

async fn hello(State(turns): Runner) -> Json<Hello> {
    let mut earlier_turns = turns.recent_turns();
    Json(Hello { version: VERSION.to_owned(), last_turn: earlier_turns.pop(), earlier_turns })
}

async fn set_agent(
    State(turns): Runner,
    agent: Result<Json<Agent>, JsonRejection>,
) -> Result<StatusCode, ErrorResponse> {
    // The agent that could not be read may have fewer rights than the present one.
    let Json(mut agent) = agent.map_err(unreadable).inspect_err(|_| turns.unset_agent())?;
    let context = &turns.context;
    if agent.proxy {
        super::proxy::start(&context.uplink).await;
    }
    crate::secrets::install(&mut agent).map_err(|error| {
        let message = format!("The certificates for the session's secrets cannot be written to /tmp: {error}.");
        (StatusCode::INTERNAL_SERVER_ERROR, Json(Failure::new(Code::Internal, message)))
    })?;
    crate::agent_environment::adopt(&mut agent);
    let env = crate::environment::variables().into_iter();
    let journal = context.journal.clone();
    let delegates = crate::mcp::Delegates::new(&agent.delegation_tools, &context.uplink);
    context.servers.start(
        &agent,
        &context.approvals,
        delegates,
        env.chain(agent.env.clone()).collect(),
        move |event| _ = journal.push(event),
    );
    turns.set_agent(agent);
    Ok(StatusCode::NO_CONTENT)
}

async fn start_turn(
    State(turns): Runner,
    request: Result<Json<StartTurn>, JsonRejection>,
) -> Result<Json<StartTurnResult>, ErrorResponse> {
    run_detached(turns.start_turn(request.map_err(unreadable)?.0)).await.map(Json)
}

async fn warm(State(turns): Runner) -> Result<StatusCode, ErrorResponse> {
    run_detached(async move { turns.warm().await }).await.map(|()| StatusCode::NO_CONTENT)
}

async fn decide(
    State(turns): Runner,
    decision: Result<Json<Decision>, JsonRejection>,
) -> Result<StatusCode, ErrorResponse> {
    if turns.context.approvals.decide(decision.map_err(unreadable)?.0) {
        return Ok(StatusCode::NO_CONTENT);
    }
    let failure = Failure::new(Code::NotFound, "No such approval is waiting. It may have been answered or run out.");
    Err((StatusCode::NOT_FOUND, Json(failure)))
}

async fn steer(
    State(turns): Runner,
    Path(id): Path<TurnId>,
    message: Result<Json<Steer>, JsonRejection>,
) -> Result<StatusCode, ErrorResponse> {
    let Json(mut message) = message.map_err(unreadable)?;
    let offer = tokio::task::spawn_blocking(move || {
        crate::model::prepare_attachments(&mut message.messages);
        turns.context.steering.offer(&id, message);
    });
    run_detached(async { offer.await.map_err(Failure::internal) }).await.map(|()| StatusCode::NO_CONTENT)
}

async fn interrupt(State(turns): Runner, Path(id): Path<TurnId>) -> StatusCode {
    turns.interrupt(&id);
    StatusCode::NO_CONTENT
}

async fn export(State(turns): Runner, Path(id): Path<TurnId>) -> Result<Vec<u8>, ErrorResponse> {
    let failed = |error| Failure::new(Code::Internal, format!("The conversation's files cannot be read: {error}."));
    turns.export(&id).await.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, Json(failed(error))))
}

async fn forget(State(turns): Runner) -> Result<StatusCode, ErrorResponse> {
    run_detached(async move { turns.forget().await }).await.map(|()| StatusCode::NO_CONTENT)
}

async fn follow(State(turns): Runner, Query(range): Query<Range>) -> Body {
    Body::from_stream(turns.context.journal.follow(range.after.unwrap_or(0)))
}

async fn trim(State(turns): Runner, Query(range): Query<Range>) -> StatusCode {
    turns.context.journal.trim(range.through.unwrap_or(0));
    StatusCode::NO_CONTENT
}

async fn logs(State(turns): Runner, Query(range): Query<Range>) -> Json<Logs> {
    Json(Logs { lines: turns.context.screen.tail(range.tail.unwrap_or(DEFAULT_TAIL)) })
}

/// Runs `work` in its own task, so that a dropped link cannot cancel it and leave the driver in an inconsistent state.
async fn run_detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, Failure>> + Send + 'static,
) -> Result<T, ErrorResponse> {
    let done = tokio::spawn(work).await.map_err(Failure::internal).flatten();
    done.map_err(|failure| (StatusCode::INTERNAL_SERVER_ERROR, Json(failure)))
}

fn unreadable(rejection: JsonRejection) -> ErrorResponse {
    let code = match rejection.status() {
        StatusCode::PAYLOAD_TOO_LARGE => Code::RequestTooLarge,
        // It is JSON, so it comes from a gateway of another version.
        StatusCode::UNPROCESSABLE_ENTITY => Code::UnsupportedParameter,
        _ => Code::Internal,
    };
    let message = format!("The session's runner, of version {VERSION}, cannot read the request: {rejection}");
    (rejection.status(), Json(Failure::new(code, message)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_of_a_newer_version_is_unsupported() {
        let rejection = Json::<Agent>::from_bytes(br#"{"driver": "from-the-future"}"#).unwrap_err();
        assert_eq!(unreadable(rejection).1.code, Code::UnsupportedParameter);
    }
}
