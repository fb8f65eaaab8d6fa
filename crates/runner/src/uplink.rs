//! The runner's link to the gateway, which reconnects whenever it drops.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{HeaderMap, Method, Request, Response, Uri, header};
use bytes::Bytes;
use moorage_link::GatewayClient;
use moorage_protocol::place;
use rustix::net::Shutdown;
use tokio::net::UnixStream;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Default)]
pub struct Uplink {
    link: watch::Sender<Option<GatewayClient>>,
    drops: Arc<AtomicU64>,
}

/// A call of the provider's API, which can be sent more than once.
#[derive(Clone)]
pub struct ModelCall {
    pub method: Method,
    /// The provider's own path and query, such as `/v1/messages?beta=true`.
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Uplink {
    /// Connects to the gateway and serves `router` to it. Reconnects whenever the link drops, and never returns.
    pub async fn stay_connected(self, router: Router) {
        let mut takeovers = signal(SignalKind::from_raw(libc::SIGURG)).ok();
        loop {
            let (stream, socket) = next_stream().await;
            let cut = stream.as_fd().try_clone_to_owned();
            let link = GatewayClient::new(stream, router.clone());
            self.link.send_replace(Some(link.clone()));
            tokio::select! {
                () = link.closed() => {}
                Some(()) = taken_over(takeovers.as_mut(), socket) => {
                    let _ = cut.as_ref().map(|stream| rustix::net::shutdown(stream, Shutdown::Both));
                    link.closed().await;
                }
            }
            drop(cut);
            self.drops.fetch_add(1, Ordering::Relaxed);
            self.link.send_replace(None);
            tokio::time::sleep(FIRST_PAUSE).await;
        }
    }

    /// Returns a counter that increases whenever the link drops.
    pub fn generation(&self) -> u64 {
        self.drops.load(Ordering::Relaxed)
    }

    /// Waits for a gateway.
    pub async fn link(&self) -> Option<GatewayClient> {
        let mut links = self.link.subscribe();
        links.wait_for(|link| link.as_ref().is_some_and(|link| !link.is_closed())).await.ok()?.clone()
    }

    /// Passes a call to the gateway's model proxy. While there is no gateway, the call waits for the next one.
    pub async fn call_model(&self, call: &ModelCall) -> Result<Response<Body>, moorage_link::Error> {
        loop {
            let request = Request::builder().method(&call.method).uri(&call.uri);
            let mut request =
                request.body(Body::from(call.body.clone())).map_err(|e| moorage_link::Error::Garbled(e.to_string()))?;
            *request.headers_mut() = call.headers.clone();
            // The runner may have changed the body, so its length is recomputed. The runner also reads the response, so
            // it must not be compressed.
            for name in [header::HOST, header::CONNECTION, header::CONTENT_LENGTH, header::TRANSFER_ENCODING] {
                request.headers_mut().remove(name);
            }
            request.headers_mut().remove(header::ACCEPT_ENCODING);
            let link = self.link().await.ok_or(moorage_link::Error::Down)?;
            match link.call_model(request).await {
                Err(_) if link.is_closed() => {}
                answer => return answer,
            }
        }
    }
}

/// Waits for the next connection to a gateway. It also returns the inode of the socket that the gateway listens at.
async fn next_stream() -> (UnixStream, Option<u64>) {
    if let Some(stream) = super::guest::link().await {
        return (stream, None);
    }
    let mut pause = FIRST_PAUSE;
    loop {
        let socket = socket_inode();
        if let Ok(stream) = UnixStream::connect(place::SOCKET).await {
            return (stream, socket);
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Waits until another gateway listens in the place of the one that is connected. A replica that is paused or cut off
/// keeps its end open, so the one that takes over sends a signal.
async fn taken_over(signals: Option<&mut Signal>, socket: Option<u64>) -> Option<()> {
    let (signals, socket) = (signals?, socket?);
    loop {
        signals.recv().await?;
        if socket_inode() != Some(socket) {
            return Some(());
        }
    }
}

fn socket_inode() -> Option<u64> {
    std::fs::metadata(place::SOCKET).ok().map(|socket| socket.ino())
}
