//! The proxy through which a sandbox reaches the hosts that its profile allows.
//!
//! The runner hands over each connection to its proxy port as it is, so all of the reading and deciding is done here.

mod exchange;
mod gate;
mod intercept;
mod ranges;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use exchange::SecretExchange;
use futures::future::BoxFuture;
use gate::Gate;
pub use gate::{Resolver, public_addresses, system_resolver};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use intercept::Tunnel;
use moorage_protocol::failure::Failure;
use moorage_protocol::turn::Event;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::Instant;

use super::Grant;
use crate::authority::Authority;
use crate::config::{Host, Secret};

/// Each connection is stored as an event, so their rate has a limit. One that could not be recorded is not made.
const MAX_CONNECTIONS_PER_HOUR: u32 = 100_000;

/// Takes the event of each connection. The connection waits for it, so none goes unrecorded.
pub type Recorder = Box<dyn Fn(Event) -> BoxFuture<'static, ()> + Send + Sync>;

/// Gives the secrets that belong to a session and not to its profile. It is asked for each request.
pub type SecretSource = Box<dyn Fn() -> BoxFuture<'static, Result<Vec<Arc<Secret>>, Failure>> + Send + Sync>;

/// One session's way to other hosts.
pub struct NetworkProxy {
    gate: Gate,
    record: Recorder,
    /// None if the sandbox has no secrets.
    authority: Option<Arc<Authority>>,
    own_secrets: Option<SecretSource>,
    room: Arc<Semaphore>,
    /// When the present hour began, and the connections that have been asked for in it.
    rate: Mutex<(Instant, u32)>,
}

/// Why a request went nowhere, in words for the agent.
struct ProxyDenial(StatusCode, String);

impl NetworkProxy {
    pub fn new(grant: watch::Receiver<Grant>, resolve: Resolver, record: Recorder) -> Self {
        Self {
            gate: Gate { grant, resolve },
            record,
            authority: None,
            own_secrets: None,
            room: Arc::new(Semaphore::new(moorage_link::MAX_TUNNELS)),
            rate: Mutex::new((Instant::now(), 0)),
        }
    }

    pub fn with_authority(self, authority: Option<Arc<Authority>>) -> Self {
        Self { authority, ..self }
    }

    pub fn with_own_secrets(self, own_secrets: Option<SecretSource>) -> Self {
        Self { own_secrets, ..self }
    }

    pub fn router(self) -> Router {
        Router::new().route("/proxy", get(Self::accept)).with_state(Arc::new(self))
    }

    async fn accept(State(proxy): State<Arc<Self>>, mut request: Request) -> Response {
        let upgrade = hyper::upgrade::on(&mut request);
        let Ok(place) = proxy.room.clone().acquire_owned().await.map(Arc::new) else {
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        };
        let service = hyper::service::service_fn(move |request| {
            let (proxy, place) = (proxy.clone(), place.clone());
            async move { Ok::<_, Infallible>(proxy.answer(request, place).await.into_response()) }
        });
        tokio::spawn(async move {
            let mut server = hyper::server::conn::http1::Builder::new();
            server.auto_date_header(false).preserve_header_case(true);
            server.serve_connection(upgrade.await?, service).with_upgrades().await
        });
        moorage_link::switch_to("proxy")
    }

    async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
        place: Arc<OwnedSemaphorePermit>,
    ) -> Result<Response, ProxyDenial> {
        let (host, port) = target(request.method(), request.uri()).ok_or_else(|| {
            let cause = "this is a proxy: send CONNECT HOST:PORT, or a request with a whole http:// URL";
            ProxyDenial(StatusCode::BAD_REQUEST, cause.into())
        })?;
        let server = self.connect(&host, port).await?;
        let secrets = self.secrets_for(&host, port).await?;
        if request.method() == Method::CONNECT {
            let client = hyper::upgrade::on(&mut request);
            match self.authority.clone().filter(|_| !secrets.is_empty()) {
                Some(authority) => {
                    tokio::spawn(Tunnel { proxy: self, host, port, _place: place }.run(client, server, authority));
                }
                None => drop(tokio::spawn(tunnel(client, server, place))),
            }
            return Ok(Response::default());
        }
        let broken = |error| ProxyDenial(StatusCode::BAD_GATEWAY, format!("{host}:{port} gave no answer: {error}"));
        if secrets.is_empty() {
            return forward(request, server).await.map_err(broken);
        }
        let is_private = exchange::is_private(&server);
        let exchange = SecretExchange::begin(&secrets, (&host, port), is_private, request.headers_mut())?;
        exchange.finish(forward(request, server).await.map_err(broken)?)
    }

    /// The profile's come first, so that a placeholder within one of the session's own values is never replaced.
    async fn secrets_for(&self, host: &Host, port: u16) -> Result<Vec<Arc<Secret>>, ProxyDenial> {
        let mut secrets = self.gate.grant.borrow().secrets.clone();
        if let Some(read) = &self.own_secrets {
            secrets.extend(read().await.map_err(|failure| ProxyDenial(StatusCode::BAD_GATEWAY, failure.message))?);
        }
        secrets.retain(|secret| secret.is_for(host, port));
        Ok(secrets)
    }

    async fn connect(&self, host: &Host, port: u16) -> Result<TcpStream, ProxyDenial> {
        self.check_rate().await?;
        let connected = self.gate.connect(host, port).await;
        let allowed = !matches!(connected, Err(ProxyDenial(StatusCode::FORBIDDEN, _)));
        let event = Event::Connection {
            host: host.to_string(),
            port,
            allowed,
            address: connected.as_ref().ok().and_then(|stream| Some(stream.peer_addr().ok()?.ip().to_string())),
            reason: connected.as_ref().err().map(|ProxyDenial(_, cause)| format!("{cause:.400}")),
            remedy: (!allowed && !self.gate.grant.borrow().has_excluded(host, port)).then(|| self.remedy(host, port)),
        };
        (self.record)(event).await;
        connected
    }

    /// The line of the profile that would allow a host.
    fn remedy(&self, host: &Host, port: u16) -> String {
        let grant = self.gate.grant.borrow();
        let line = grant.network.line_allowing(host, port);
        match &grant.setup_remedy {
            Some(last) => last.lock().insert(format!("setup_{line}")).clone(),
            None => line,
        }
    }

    /// Counts a connection. The first one that is refused in an hour leaves an event that says so.
    async fn check_rate(&self) -> Result<(), ProxyDenial> {
        let count = {
            let mut rate = self.rate.lock();
            if rate.0.elapsed() >= Duration::from_hours(1) {
                *rate = (Instant::now(), 0);
            }
            rate.1 = rate.1.saturating_add(1);
            rate.1
        };
        if count <= MAX_CONNECTIONS_PER_HOUR {
            return Ok(());
        }
        let text =
            format!("this session may ask for {MAX_CONNECTIONS_PER_HOUR} connections in an hour; more are refused");
        if count == MAX_CONNECTIONS_PER_HOUR + 1 {
            (self.record)(Event::System { subtype: "connection_limit".into(), text: text.clone() }).await;
        }
        Err(ProxyDenial(StatusCode::TOO_MANY_REQUESTS, text))
    }
}

fn target(method: &Method, uri: &Uri) -> Option<(Host, u16)> {
    let port = match uri.scheme_str() {
        _ if method == Method::CONNECT => uri.port_u16()?,
        Some("http") => uri.port_u16().unwrap_or(80),
        _ => return None,
    };
    Some((Host::parse(uri.host()?)?, port))
}

async fn tunnel(client: OnUpgrade, mut server: TcpStream, _place: Arc<OwnedSemaphorePermit>) {
    if let Ok(client) = client.await {
        moorage_link::splice(&mut TokioIo::new(client), &mut server).await;
    }
}

/// Sends one plain request. Its `Host` is that of the URL, which is the one that was checked.
async fn forward(mut request: Request<Incoming>, server: TcpStream) -> anyhow::Result<Response> {
    let uri = request.uri().clone();
    let authority = uri.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default();
    drop_hop_headers(request.headers_mut());
    request.headers_mut().insert(header::HOST, HeaderValue::from_str(authority)?);
    *request.uri_mut() = uri.query().map_or(uri.path().into(), |query| format!("{}?{query}", uri.path())).parse()?;
    let mut client = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) = client.preserve_header_case(true).handshake(TokioIo::new(server)).await?;
    tokio::spawn(connection);
    let mut response = sender.send_request(request).await?;
    drop_hop_headers(response.headers_mut());
    Ok(response.map(Body::new))
}

fn drop_hop_headers(headers: &mut HeaderMap) {
    for name in ["connection", "keep-alive", "proxy-connection", "proxy-authorization", "te", "upgrade"] {
        headers.remove(name);
    }
}

impl IntoResponse for ProxyDenial {
    fn into_response(self) -> Response {
        let Self(status, cause) = self;
        let mut response = (status, format!("moorage: {cause}\n")).into_response();
        // No client shows the body of a refused CONNECT, but many show its status line.
        if let Ok(phrase) = ReasonPhrase::try_from(format!("moorage: {cause:.400}")) {
            response.extensions_mut().insert(phrase);
        }
        response
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn connections_beyond_the_hourly_limit_are_refused_and_one_event_says_so() {
        let events = Arc::new(Mutex::new(Vec::new()));
        let recorded = events.clone();
        let record: Recorder = Box::new(move |event| {
            recorded.lock().push(event);
            async {}.boxed()
        });
        let proxy = NetworkProxy::new(watch::channel(Grant::default()).1, system_resolver(), record);
        for _ in 0..MAX_CONNECTIONS_PER_HOUR {
            assert!(proxy.check_rate().await.is_ok());
        }
        for _ in 0..2 {
            assert!(matches!(proxy.check_rate().await, Err(ProxyDenial(StatusCode::TOO_MANY_REQUESTS, _))));
        }
        assert!(matches!(&events.lock()[..], [Event::System { subtype, .. }] if subtype == "connection_limit"));
        tokio::time::advance(Duration::from_hours(1)).await;
        assert!(proxy.check_rate().await.is_ok());
    }
}
