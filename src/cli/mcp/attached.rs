//! A back end for `--attach`, whose one sandbox is something that is running already and is never stopped.

use std::convert::Infallible;
use std::sync::Arc;

use async_trait::async_trait;
use axum::Json;
use axum::body::{Body, Bytes};
use axum::routing::{get, put};
use moorage_link::GatewayClient;
use moorage_protocol::exit::Exit;
use moorage_protocol::wire::Hello;
use parking_lot::Mutex;
use tokio::io::DuplexStream;

use super::source::Source;
use crate::config::{Image, Limits, Mount};
use crate::id::SessionId;
use crate::sandbox::{Backend, Sandbox, Spec, Stream};

pub enum Attached {
    /// A container of this engine, into which the runner is copied.
    Container(Arc<dyn Backend>, String),
    /// Another session, whose MCP servers are passed through.
    Session(Source),
}

#[async_trait]
impl Backend for Attached {
    fn describe(&self) -> String {
        "an attached sandbox".into()
    }

    fn check(&self, _: Option<&Image>, _: &Limits, _: &[Mount]) -> anyhow::Result<()> {
        Ok(())
    }

    async fn start(&self, _: &Spec) -> anyhow::Result<Arc<dyn Sandbox>> {
        match self {
            Self::Container(engine, name) => engine.attach(name).await,
            Self::Session(source) => Ok(Arc::new(PassThrough::new(source))),
        }
    }

    async fn list(&self) -> anyhow::Result<Vec<SessionId>> {
        Ok(Vec::new())
    }

    async fn adopt(&self, _: &SessionId) -> anyhow::Result<Option<Arc<dyn Sandbox>>> {
        Ok(None)
    }

    async fn erase(&self, _: &SessionId) -> anyhow::Result<()> {
        Ok(())
    }
}

/// Answers as a runner that has MCP servers and never runs a turn.
struct PassThrough {
    stream: Mutex<Option<DuplexStream>>,
    _link: GatewayClient,
}

impl PassThrough {
    fn new(source: &Source) -> Self {
        let hello = Hello { version: moorage_protocol::VERSION.into(), last_turn: None, earlier_turns: Vec::new() };
        let routes =
            (source.router()).route("/hello", get(async move || Json(hello))).route("/agent", put(async || ())).route(
                "/journal",
                get(async || Body::from_stream(futures::stream::pending::<Result<Bytes, Infallible>>())),
            );
        let (runners_end, sessions_end) = tokio::io::duplex(64 << 10);
        Self { stream: Mutex::new(Some(sessions_end)), _link: GatewayClient::new(runners_end, routes) }
    }
}

#[async_trait]
impl Sandbox for PassThrough {
    async fn accept(&self) -> std::io::Result<Box<dyn Stream>> {
        Ok(Box::new(self.stream.lock().take().ok_or(std::io::ErrorKind::NotConnected)?))
    }

    async fn exited(&self) -> Exit {
        std::future::pending().await
    }

    async fn stop(&self) -> anyhow::Result<()> {
        Ok(())
    }
}
