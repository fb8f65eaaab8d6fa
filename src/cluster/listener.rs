//! The port on which a replica answers the others.
//!
//! Each run makes a certificate and a token, and puts them in its row. So only those who can read the database can call
//! a replica, and only a replica can read what is sent to it.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::IntoResponse;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::Cluster;
use crate::authority::Authority;
use crate::config::{self, Host};
use crate::store::{Coordination, ReplicaRecord};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// Longer than a caller keeps an idle connection.
const IDLE_LIMIT: Duration = Duration::from_mins(2);

pub(super) struct Listener {
    /// Until it is served.
    socket: Mutex<Option<TcpListener>>,
    acceptor: TlsAcceptor,
    /// Hashes are compared in constant time.
    authorization: blake3::Hash,
}

impl Listener {
    pub async fn bind(
        id: &str,
        settings: &config::Replica,
        database: &dyn Coordination,
    ) -> anyhow::Result<(Self, ReplicaRecord)> {
        let listen = match settings.listen {
            Some(listen) => listen,
            None => SocketAddr::new(database.local_address().await?, 0),
        };
        let socket = TcpListener::bind(listen).await;
        let socket = socket.with_context(|| format!("cannot listen for other replicas on {listen}"))?;
        let mut bound = socket.local_addr()?;
        if bound.ip().is_unspecified() && settings.address.is_none() {
            bound.set_ip(database.local_address().await?);
        }
        let address = settings.address.clone().unwrap_or_else(|| bound.to_string());
        let host = address.rsplit_once(':').and_then(|(host, _)| Host::parse(host));
        let host = host.with_context(|| format!("{address} is no address by which replicas can reach this one"))?;
        let authority = Authority::temporary(&format!("moorage replica {id}"))?;
        let token = format!("{}{}", uuid::Uuid::new_v4().simple(), uuid::Uuid::new_v4().simple());
        let listener = Self {
            socket: Mutex::new(Some(socket)),
            acceptor: authority.server_config(&host)?.into(),
            authorization: blake3::hash(format!("Bearer {token}").as_bytes()),
        };
        Ok((listener, ReplicaRecord { id: id.to_owned(), address, certificate: authority.pem, token }))
    }
}

impl Cluster {
    /// Answers the other replicas with these routes, until this one leaves.
    pub fn serve(&self, routes: Router) {
        let Some(member) = &self.member else { return };
        let Some(mut socket) = member.listener.socket.lock().take() else { return };
        let (acceptor, authorization) = (member.listener.acceptor.clone(), member.listener.authorization);
        let authenticate = move |request: Request, next: Next| async move {
            let given = request.headers().get(header::AUTHORIZATION).map(|value| blake3::hash(value.as_bytes()));
            if given == Some(authorization) {
                next.run(request).await
            } else {
                StatusCode::UNAUTHORIZED.into_response()
            }
        };
        // What a replica passes on has been through the limits of its own API.
        let routes = routes.layer(DefaultBodyLimit::disable()).layer(middleware::from_fn(crate::heavy::by_body));
        let routes = routes.layer(middleware::from_fn(authenticate));
        member.spawn(async move {
            loop {
                let (stream, _) = axum::serve::Listener::accept(&mut socket).await;
                tokio::spawn(serve_connection(stream, acceptor.clone(), routes.clone()));
            }
        });
    }
}

async fn serve_connection(stream: TcpStream, acceptor: TlsAcceptor, routes: Router) {
    // These fail only for a connection that is gone already.
    let _ = stream.set_nodelay(true);
    let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, IDLE_LIMIT.as_millis() as u32);
    let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_LIMIT, acceptor.accept(stream)).await else { return };
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
    // The caller sees a broken exchange, and tries again.
    let _ = builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)).with_upgrades().await;
}
