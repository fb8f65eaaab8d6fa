//! A tunnel to a host that has a secret. The gateway ends its TLS, so that it can change each request.

use std::convert::Infallible;
use std::io::Cursor;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::uri::Authority as UriAuthority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Version, header};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use rustls_platform_verifier::ConfigVerifierExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, OwnedSemaphorePermit};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::io::{ReaderStream, StreamReader};

use super::exchange::{self, SecretExchange};
use super::{NetworkProxy, ProxyDenial};
use crate::authority::Authority;
use crate::config::Host;
use crate::egress::secrets::Mask;

/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;
const HTTP_METHODS: &[&str] = &["GET ", "HEAD ", "POST ", "PUT ", "PATCH ", "DELETE ", "OPTIONS "];
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
/// A WebSocket's message may end like the start of a value. It is passed on if nothing follows for this long.
const WEBSOCKET_PATIENCE: Duration = Duration::from_millis(250);

/// Trusts the authorities of the gateway's machine.
static CLIENT_CONFIG: LazyLock<Result<Arc<ClientConfig>, rustls::Error>> =
    LazyLock::new(|| ClientConfig::with_platform_verifier().map(Arc::new));

pub(super) struct Tunnel {
    pub proxy: Arc<NetworkProxy>,
    pub host: Host,
    pub port: u16,
    pub _place: Arc<OwnedSemaphorePermit>,
}

/// The connection to the host, which is opened again if the host closes it between two requests.
enum Upstream {
    Closed,
    Connected(TcpStream),
    Http { sender: SendRequest<Incoming>, is_private: bool },
}

impl Tunnel {
    /// Serves HTTP, with or without TLS. Any other protocol, such as SSH, passes unchanged and gets no secret.
    pub async fn run(self, client: OnUpgrade, server: TcpStream, authority: Arc<Authority>) -> anyhow::Result<()> {
        let (mut client, mut first, mut greeting) = (TokioIo::new(client.await?), Vec::with_capacity(1024), [0]);
        let server_speaks_first = async {
            if !matches!(server.peek(&mut greeting).await, Ok(1..)) {
                std::future::pending().await
            }
        };
        tokio::select! {
            read = client.read_buf(&mut first) => drop(read?),
            () = server_speaks_first => {}
        }
        let is_tls = first.first() == Some(&TLS_HANDSHAKE);
        let is_http = HTTP_METHODS.iter().any(|method| first.starts_with(method.as_bytes()));
        let (reader, writer) = tokio::io::split(client);
        let client = tokio::io::join(Cursor::new(first).chain(reader), writer);
        if is_tls {
            let handshake = TlsAcceptor::from(authority.server_config(&self.host)?).accept(client);
            self.serve(timeout(HANDSHAKE_TIMEOUT, handshake).await??, server, true).await
        } else if is_http {
            self.serve(client, server, false).await
        } else {
            moorage_link::splice(client, server).await;
            Ok(())
        }
    }

    async fn serve(
        self,
        client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        server: TcpStream,
        is_tls: bool,
    ) -> anyhow::Result<()> {
        let (tunnel, upstream) = (Arc::new(self), Arc::new(Mutex::new(Upstream::Connected(server))));
        let service = hyper::service::service_fn(move |request| {
            let (tunnel, upstream) = (tunnel.clone(), upstream.clone());
            async move {
                let answer = tunnel.answer(request, &mut *upstream.lock().await, is_tls).await;
                Ok::<_, Infallible>(answer.into_response())
            }
        });
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder.auto_date_header(false).preserve_header_case(true);
        Ok(builder.serve_connection(TokioIo::new(client), service).with_upgrades().await?)
    }

    async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
        upstream: &mut Upstream,
        is_tls: bool,
    ) -> Result<Response, ProxyDenial> {
        let Self { proxy, host, port, .. } = &*self;
        self.check_host(&request)?;
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
        let is_websocket = is_websocket(request.headers());
        let client_upgrade = hyper::upgrade::on(&mut request);
        super::drop_hop_headers(request.headers_mut());
        if is_websocket {
            set_websocket_headers(request.headers_mut());
        }

        let (mut sender, is_private) = self.take_sender(upstream, is_tls).await?;
        let secrets = proxy.secrets_for(host, *port).await?;
        let exchange = SecretExchange::begin(&secrets, (host, *port), is_tls || is_private, request.headers_mut());
        let exchange = exchange?;
        let mut response = sender.send_request(request).await.map_err(|error| self.no_answer(error))?.map(Body::new);
        super::drop_hop_headers(response.headers_mut());
        *response.version_mut() = Version::HTTP_11;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            *upstream = Upstream::Http { sender, is_private };
            return exchange.finish(response);
        }
        if !is_websocket {
            return Err(self.no_answer("it switched to another protocol"));
        }
        let mask = exchange.finish_head(&mut response)?;
        set_websocket_headers(response.headers_mut());
        tokio::spawn(self.relay_websocket(client_upgrade, hyper::upgrade::on(&mut response), mask));
        Ok(response)
    }

    /// A server may have many owners' sites and pick one by `Host`, so that must be the host that was checked.
    fn check_host(&self, request: &Request<Incoming>) -> Result<(), ProxyDenial> {
        let names_this_host = |value: &HeaderValue| {
            UriAuthority::try_from(value.as_bytes()).is_ok_and(|named| {
                let with_port = format!("{}:{}", named.host(), self.port);
                let is_plain = named.as_str() == named.host() || named.as_str() == with_port;
                is_plain && Host::parse(named.host()).as_ref() == Some(&self.host)
            })
        };
        let hosts: Vec<_> = request.headers().get_all(header::HOST).iter().collect();
        if request.method() != Method::CONNECT && matches!(hosts[..], [only] if names_this_host(only)) {
            return Ok(());
        }
        let cause = format!("{0} has a secret, so each request in a tunnel to it must have `Host: {0}`", self.host);
        Err(ProxyDenial(StatusCode::MISDIRECTED_REQUEST, cause))
    }

    /// Also says whether the host's address is a private one.
    async fn take_sender(
        &self,
        upstream: &mut Upstream,
        is_tls: bool,
    ) -> Result<(SendRequest<Incoming>, bool), ProxyDenial> {
        let mut server = None;
        match std::mem::replace(upstream, Upstream::Closed) {
            Upstream::Http { mut sender, is_private } => {
                if sender.ready().await.is_ok() {
                    return Ok((sender, is_private));
                }
            }
            Upstream::Connected(stream) => server = Some(stream),
            Upstream::Closed => {}
        }
        let server = match server {
            Some(server) => server,
            None => self.proxy.connect(&self.host, self.port).await?,
        };
        let is_private = exchange::is_private(&server);
        let sender = if is_tls { handshake(self.start_tls(server).await?).await } else { handshake(server).await };
        Ok((sender.map_err(|error| self.no_answer(error))?, is_private))
    }

    async fn start_tls(&self, server: TcpStream) -> Result<tokio_rustls::client::TlsStream<TcpStream>, ProxyDenial> {
        let started = async {
            let name = match &self.host {
                Host::Name(name) => ServerName::try_from(name.clone())?,
                Host::Address(address) => ServerName::from(*address),
            };
            let handshake = TlsConnector::from(CLIENT_CONFIG.clone()?).connect(name, server);
            anyhow::Ok(timeout(HANDSHAKE_TIMEOUT, handshake).await??)
        };
        started.await.map_err(|error| {
            let cause = format!(
                "the gateway's TLS connection to {}:{} failed: {error}. If the host has a private authority, name it \
                 in the gateway's SSL_CERT_FILE",
                self.host, self.port
            );
            ProxyDenial(StatusCode::BAD_GATEWAY, cause)
        })
    }

    fn no_answer(&self, cause: impl std::fmt::Display) -> ProxyDenial {
        ProxyDenial(StatusCode::BAD_GATEWAY, format!("{}:{} gave no answer: {cause}", self.host, self.port))
    }

    /// A server's frames are not scrambled, so a value in them can be masked in place.
    async fn relay_websocket(self: Arc<Self>, client: OnUpgrade, server: OnUpgrade, mask: Mask) {
        let Ok((client, server)) = tokio::try_join!(client, server) else { return };
        let (reader, writer) = tokio::io::split(TokioIo::new(server));
        let masked = StreamReader::new(mask.stream(ReaderStream::new(reader), WEBSOCKET_PATIENCE));
        moorage_link::splice(TokioIo::new(client), tokio::io::join(masked, writer)).await;
    }
}

async fn handshake(
    server: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> hyper::Result<SendRequest<Incoming>> {
    let mut builder = hyper::client::conn::http1::Builder::new();
    let (sender, connection) = builder.preserve_header_case(true).handshake(TokioIo::new(server)).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

fn set_websocket_headers(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    // The usual extension compresses the messages, which could then not be masked.
    headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
}
