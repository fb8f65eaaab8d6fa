//! HTTP in both directions over one stream.

use std::sync::{Arc, Mutex};
use std::task::Poll;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::client::conn::http1::SendRequest;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use moorage_protocol::failure::{Code, Failure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use tokio_util::sync::CancellationToken;
use yamux::Mode;

use crate::buffered::Buffered;

/// yamux closes the whole connection if it has more streams than this. So each side opens fewer than half of them and
/// queues further requests.
const MAX_STREAMS: usize = 512;
const MAX_OUTBOUND: usize = 100;
/// The limit on open proxy tunnels. An upgraded exchange no longer counts against `MAX_OUTBOUND`, so code that opens
/// many of them must enforce a limit of its own.
pub const MAX_TUNNELS: usize = 128;
/// The limit on open connections to ports of the sandbox.
pub const MAX_PORT_CONNECTIONS: usize = 64;
/// The limit on concurrent MCP requests. It is below `MAX_OUTBOUND`, so that external MCP clients cannot block a turn.
pub const MAX_MCP_EXCHANGES: usize = 64;
/// The largest response that is read into memory. `exec` returns up to 2 MiB of output, which JSON escaping can make
/// six times as long.
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// How many substreams stay open for further calls. Closing one wakes both processes once more. A turn's end makes two
/// calls at once.
const MAX_IDLE: usize = 2;
/// hyper keeps its buffers as large as they have once been, so a substream is closed after a larger body than this.
const MAX_REUSED_BYTES: usize = 4 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the link is down")]
    Down,
    #[error("the other end of the link sent nonsense: {0}")]
    Garbled(String),
    #[error(transparent)]
    Refused(Failure),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(failure) => failure,
            error => Self::new(Code::SandboxLost, format!("The session's sandbox did not answer: {error}.")),
        }
    }
}

/// A handle for calling the other end. The link closes when the last handle is dropped.
#[derive(Clone, Debug)]
pub struct Link {
    opens: mpsc::Sender<oneshot::Sender<yamux::Stream>>,
    outbound: Arc<Semaphore>,
    idle: Arc<Mutex<Vec<SendRequest<Body>>>>,
    pub port_connections: Arc<Semaphore>,
}

impl Link {
    /// Serves `router` to the other end of `stream`.
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, mode: Mode, router: Router) -> Self {
        let (opens, requests) = mpsc::channel(8);
        tokio::spawn(drive(stream, mode, router, requests));
        let port_connections = Arc::new(Semaphore::new(MAX_PORT_CONNECTIONS));
        Self { opens, outbound: Arc::new(Semaphore::new(MAX_OUTBOUND)), idle: Arc::default(), port_connections }
    }

    /// Waits until the stream has ended.
    pub async fn closed(&self) {
        self.opens.closed().await;
    }

    pub fn is_closed(&self) -> bool {
        self.opens.is_closed()
    }

    /// Sends a request and returns the answer whatever its status. Bodies stream, and upgrades work.
    pub async fn send(&self, request: Request<Body>) -> Result<Response<Body>, Error> {
        exchange(&mut self.open().await?, request).await
    }

    /// Opens a substream, which closes when the sender has been dropped and its last exchange is over.
    async fn open(&self) -> Result<SendRequest<Body>, Error> {
        let permit = self.outbound.clone().acquire_owned().await.map_err(|_| Error::Down)?;
        let (opened, stream) = oneshot::channel();
        self.opens.send(opened).await.map_err(|_| Error::Down)?;
        let stream = TokioIo::new(stream.await.map_err(|_| Error::Down)?.compat());
        let (sender, connection) = hyper::client::conn::http1::handshake(stream).await.map_err(|_| Error::Down)?;
        tokio::spawn(async move {
            // The caller sees a broken connection as an error in the response or its body.
            let _ = connection.with_upgrades().await;
            drop(permit);
        });
        Ok(sender)
    }

    async fn reuse_or_open(&self) -> Result<SendRequest<Body>, Error> {
        let idle = self.idle.lock().ok().and_then(|mut idle| idle.pop());
        if let Some(mut sender) = idle
            && sender.ready().await.is_ok()
        {
            return Ok(sender);
        }
        self.open().await
    }

    /// Sends a request, and turns a status that is not a success into [`Error::Refused`].
    pub async fn request(&self, method: Method, path: &str, body: Body) -> Result<Response<Body>, Error> {
        unless_refused(self.send(json_request(method, path, body)?).await?).await
    }

    /// Sends a request for an upgrade, and returns the byte stream that follows.
    pub async fn upgrade(&self, request: Request<Body>) -> Result<TokioIo<Upgraded>, Error> {
        let response = self.send(request).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(Error::Refused(read_json(response).await?));
        }
        Ok(TokioIo::new(hyper::upgrade::on(response).await.map_err(|_| Error::Down)?))
    }

    /// Sends JSON and reads JSON. `()` stands for no body on either side.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &(impl Serialize + Sync),
    ) -> Result<T, Error> {
        let json = serde_json::to_vec(body).map_err(garbled)?;
        let sent_bytes = json.len();
        let request = json_request(method, path, if json == b"null" { Body::empty() } else { Body::from(json) })?;
        let mut sender = self.reuse_or_open().await?;
        // A route that refuses may not have read the body, and then the other end closes the substream.
        let answer = read_body(unless_refused(exchange(&mut sender, request).await?).await?).await?;
        if sent_bytes.max(answer.len()) <= MAX_REUSED_BYTES
            && let Ok(mut idle) = self.idle.lock()
            && idle.len() < MAX_IDLE
        {
            idle.push(sender);
        }
        parse(&answer)
    }
}

fn json_request(method: Method, path: &str, body: Body) -> Result<Request<Body>, Error> {
    Request::builder()
        .method(method)
        .uri(path)
        .header(header::CONTENT_TYPE, "application/json")
        .body(body)
        .map_err(garbled)
}

async fn exchange(sender: &mut SendRequest<Body>, mut request: Request<Body>) -> Result<Response<Body>, Error> {
    request.headers_mut().entry(header::HOST).or_insert(HeaderValue::from_static("link"));
    Ok(sender.send_request(request).await.map_err(|_| Error::Down)?.map(Body::new))
}

async fn unless_refused(response: Response<Body>) -> Result<Response<Body>, Error> {
    if response.status().is_success() { Ok(response) } else { Err(Error::Refused(read_json(response).await?)) }
}

pub async fn read_json<T: DeserializeOwned>(response: Response<Body>) -> Result<T, Error> {
    parse(&read_body(response).await?)
}

async fn read_body(response: Response<Body>) -> Result<Bytes, Error> {
    axum::body::to_bytes(response.into_body(), MAX_ANSWER_BYTES).await.map_err(|_| Error::Down)
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(if json.is_empty() { b"null" } else { json }).map_err(garbled)
}

pub fn garbled(cause: impl ToString) -> Error {
    Error::Garbled(cause.to_string())
}

/// Runs the yamux connection until it ends or every [`Link`] handle has been dropped.
async fn drive(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    mode: Mode,
    router: Router,
    mut requests: mpsc::Receiver<oneshot::Sender<yamux::Stream>>,
) {
    let mut config = yamux::Config::default();
    config.set_max_num_streams(MAX_STREAMS).set_max_connection_receive_window(Some(MAX_STREAMS * 256 * 1024));
    // This size lets a typical model call fit in one frame.
    config.set_split_send_size(128 << 10);
    let mut connection = yamux::Connection::new(Buffered::new(stream).compat(), config, mode);
    let over = CancellationToken::new();
    let _end_handlers = over.drop_guard_ref();
    let mut waiting = None;
    std::future::poll_fn(|cx| {
        loop {
            if waiting.is_none() {
                match requests.poll_recv(cx) {
                    Poll::Ready(None) => return Poll::Ready(()),
                    Poll::Ready(request) => waiting = request,
                    Poll::Pending => {}
                }
            }
            if let Some(request) = waiting.take() {
                match connection.poll_new_outbound(cx) {
                    Poll::Ready(Ok(stream)) => {
                        let _ = request.send(stream);
                        continue;
                    }
                    Poll::Ready(Err(_)) => return Poll::Ready(()),
                    Poll::Pending => waiting = Some(request),
                }
            }
            match connection.poll_next_inbound(cx) {
                Poll::Ready(Some(Ok(stream))) => {
                    tokio::spawn(over.clone().run_until_cancelled_owned(serve(stream, router.clone())));
                }
                Poll::Ready(_) => return Poll::Ready(()),
                Poll::Pending => return Poll::Pending,
            }
        }
    })
    .await;
}

async fn serve(stream: yamux::Stream, router: Router) {
    let connection = hyper::server::conn::http1::Builder::new()
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream.compat()), TowerToHyperService::new(router));
    // The other end sees the broken exchange, so the error needs no report on this end.
    let _ = connection.with_upgrades().await;
}

#[cfg(test)]
mod tests {
    use axum::Json;
    use axum::routing::post;

    use super::*;

    fn pair() -> (Link, Link) {
        let router = Router::new()
            .route("/echo", post(async |Json(text): Json<String>| Json(text)))
            .route("/refuse", post(async || (StatusCode::CONFLICT, Json(Failure::new(Code::SessionBusy, "busy")))));
        let (a, b) = tokio::io::duplex(4096);
        (Link::new(a, Mode::Server, router.clone()), Link::new(b, Mode::Client, router))
    }

    #[tokio::test]
    async fn both_ends_make_more_calls_at_once_than_yamux_has_streams() {
        let (gateway, runner) = pair();
        let calls = (0..4 * MAX_STREAMS).map(|n| {
            let link = if n % 2 == 0 { &gateway } else { &runner };
            async move {
                assert_eq!(link.call::<String>(Method::POST, "/echo", &n.to_string()).await.unwrap(), n.to_string())
            }
        });
        futures::future::join_all(calls).await;
    }

    #[tokio::test]
    async fn only_a_small_call_that_succeeds_leaves_its_substream_for_the_next() {
        let (gateway, _runner) = pair();
        let (small, large) = ("x".to_owned(), "x".repeat(1 << 20));
        for (path, text, kept) in [("/echo", &small, 1), ("/echo", &small, 1), ("/echo", &large, 0)] {
            assert_eq!(gateway.call::<String>(Method::POST, path, text).await.unwrap(), *text);
            assert_eq!(gateway.idle.lock().unwrap().len(), kept);
        }
        assert!(gateway.call::<()>(Method::POST, "/refuse", &small).await.is_err());
        assert!(gateway.idle.lock().unwrap().is_empty());
    }

    #[tokio::test]
    async fn a_refusal_keeps_its_failure() {
        let (gateway, _runner) = pair();
        let refused = gateway.call::<()>(Method::POST, "/refuse", &()).await;
        assert!(matches!(refused, Err(Error::Refused(Failure { code: Code::SessionBusy, .. }))));
    }

    #[tokio::test]
    async fn dropping_one_end_closes_the_other() {
        let (gateway, runner) = pair();
        drop(runner);
        gateway.closed().await;
        assert!(matches!(gateway.call::<String>(Method::POST, "/echo", &"x").await, Err(Error::Down)));
    }
}
