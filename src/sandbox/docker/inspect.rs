//! What an engine says of its containers, read without the library's types: Podman has states, such as `stopped`,
//! that those refuse.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::ensure;
use axum::body::Body;
use axum::http::{Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_util::task::AbortOnDropHandle;

use super::engine::Engine;

const LIMIT: Duration = Duration::from_secs(120);
const MAX_ANSWER_BYTES: usize = 256 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Listed {
    pub id: String,
    pub labels: Option<HashMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Inspected {
    pub id: String,
    pub state: State,
    pub config: Config,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct State {
    pub status: String,
    pub running: bool,
    pub exit_code: i64,
    #[serde(rename = "OOMKilled")]
    pub oom_killed: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Config {
    pub labels: Option<HashMap<String, String>>,
}

impl Engine {
    /// The containers that have a label, running or not.
    pub(super) async fn list(&self, label: &str) -> anyhow::Result<Vec<Listed>> {
        let filters = serde_json::json!({"label": [label]}).to_string();
        let filters = percent_encoding::utf8_percent_encode(&filters, percent_encoding::NON_ALPHANUMERIC).to_string();
        Ok(self.get(format!("/containers/json?all=true&filters={filters}")).await?.unwrap_or_default())
    }

    /// None if there is no container of that name or id.
    pub(super) async fn inspect(&self, container: &str) -> anyhow::Result<Option<Inspected>> {
        self.get(format!("/containers/{container}/json")).await
    }

    async fn get<T: DeserializeOwned>(&self, path: String) -> anyhow::Result<Option<T>> {
        let exchange = async {
            let stream = TokioIo::new(tokio::net::UnixStream::connect(&self.socket).await?);
            let (mut sender, connection) = hyper::client::conn::http1::handshake::<_, Body>(stream).await?;
            let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
            let answer = sender.send_request(Request::get(path).header(header::HOST, "engine").body(Body::empty())?);
            let (head, body) = answer.await?.into_parts();
            anyhow::Ok((head.status, axum::body::to_bytes(Body::new(body), MAX_ANSWER_BYTES).await?))
        };
        let (status, body) = tokio::time::timeout(LIMIT, exchange).await??;
        if status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        ensure!(status.is_success(), "the engine answered {status}: {}", String::from_utf8_lossy(&body).trim());
        Ok(Some(serde_json::from_slice(&body)?))
    }
}
