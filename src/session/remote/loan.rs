//! Borrowing a runner through the replica that owns its session. Terminals, files, ports and forks all go this way.
//!
//! The owner holds the guard for as long as the borrower's connection lasts, and passes each request on to the runner.

use axum::extract::{Path, Query, Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use hyper_util::rt::TokioIo;
use moorage_link::RunnerClient;
use moorage_protocol::failure::Failure;
use serde::Deserialize;

use crate::cluster::Peer;
use crate::id::SessionId;
use crate::session::machine::{Input, Responder};
use crate::session::{RunnerAccess, RunnerGuard, Sessions};

const PROTOCOL: &str = "moorage-link";

#[derive(Deserialize)]
pub struct Loan {
    access: RunnerAccess,
    if_running: bool,
    /// The replica that asks.
    borrower: String,
}

fn input(access: RunnerAccess, if_running: bool, responder: Responder<Option<RunnerGuard>>) -> Input {
    if if_running { Input::BorrowIfRunning(access, responder) } else { Input::Borrow(access, responder) }
}

/// Answers with an upgrade, or else with a `Result<(), Failure>`.
pub async fn serve(
    State(sessions): State<Sessions>,
    Path(id): Path<SessionId>,
    Query(loan): Query<Loan>,
    request: Request,
) -> Response {
    let borrowed = async {
        let Some(borrower) = sessions.services.cluster.peer(&loan.borrower).await? else { return Ok(None) };
        let guard = sessions.call(&id, |responder| input(loan.access, loan.if_running, responder)).await?;
        Ok::<_, Failure>(guard.map(|guard| (borrower, guard)))
    };
    let (borrower, guard) = match borrowed.await {
        Ok(Some(borrowed)) => borrowed,
        refused => return Json(refused.map(drop)).into_response(),
    };
    tokio::spawn(async move {
        if let Ok(stream) = hyper::upgrade::on(request).await {
            borrower.while_present(guard.link.lend(TokioIo::new(stream))).await;
        }
        drop(guard);
    });
    moorage_link::switch_to(PROTOCOL)
}

impl Sessions {
    pub(super) async fn forward_loan(
        &self,
        id: &SessionId,
        access: RunnerAccess,
        if_running: bool,
        mut responder: Responder<Option<RunnerGuard>>,
    ) {
        let borrower = self.services.cluster.replica();
        let path = &format!("/sessions/{id}/link?access={access:?}&if_running={if_running}&borrower={borrower}");
        let ask = |owner: Peer| async move {
            Ok(match owner.upgrade::<Result<(), Failure>>(path, PROTOCOL).await? {
                Ok(stream) => Ok(Some(RunnerGuard { link: RunnerClient::new(stream, Router::new()), release: None })),
                Err(refused) => refused.map(|()| None),
            })
        };
        let answer = tokio::select! {
            answer = self.ask_owner(id, ask) => answer,
            () = responder.closed() => return,
        };
        match answer.transpose() {
            Some(answer) => _ = responder.send(answer),
            None => self.send(id, input(access, if_running, responder), None),
        }
    }
}
