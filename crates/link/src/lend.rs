//! Passing another client's requests on to a runner, over a link that is already open.

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use hyper_util::rt::TokioIo;
use moorage_protocol::failure::{Code, Failure};
use tokio::io::{AsyncRead, AsyncWrite};
use yamux::Mode;

use crate::mux::Link;
use crate::splice;

pub async fn lend(link: &Link, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
    let borrower = Link::new(stream, Mode::Client, Router::new().fallback(pass_on).with_state(link.clone()));
    futures::future::select(std::pin::pin!(borrower.closed()), std::pin::pin!(link.closed())).await;
}

async fn pass_on(State(link): State<Link>, mut request: Request<Body>) -> Response {
    let refuse = |failure: Failure| (StatusCode::BAD_GATEWAY, Json(failure)).into_response();
    let mut upgrade = None;
    if request.headers().contains_key(header::UPGRADE) {
        // Each borrower counts only its own connections, and too many together would close the link.
        let Ok(permit) = link.port_connections.clone().try_acquire_owned() else {
            return refuse(Failure::new(Code::RateLimitExceeded, "The session has too many open connections."));
        };
        upgrade = Some((hyper::upgrade::on(&mut request), permit));
    }
    let mut response = match link.send(request).await {
        Ok(response) => response,
        Err(error) => return refuse(error.into()),
    };
    if let Some((borrower, permit)) = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        let runner = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            if let Ok((borrower, runner)) = futures::future::try_join(borrower, runner).await {
                splice(TokioIo::new(borrower), TokioIo::new(runner)).await;
            }
            drop(permit);
        });
    }
    response
}
