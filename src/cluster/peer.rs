//! Calling another replica.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::{Stream, StreamExt};
use moorage_protocol::failure::Failure;
use parking_lot::Mutex;
use reqwest::{Certificate, Client, RequestBuilder, Response, StatusCode, header};
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use super::membership::Member;
use super::{Cluster, patiently};
use crate::store::ReplicaRecord;
use crate::telemetry::TraceContext;

const CONNECT_LIMIT: Duration = Duration::from_secs(3);

/// Another replica. A call fails when that is expelled, so none hangs on a replica that is paused or cut off.
#[derive(Clone)]
pub struct Peer(Arc<Known>);

struct Known {
    record: ReplicaRecord,
    client: Client,
    left: CancellationToken,
}

#[derive(Default)]
pub(super) struct Peers(Mutex<HashMap<String, Peer>>);

impl Cluster {
    /// The other replicas, as the database has them now.
    pub async fn peers(&self) -> Result<Vec<Peer>, Failure> {
        let Some(member) = &self.member else { return Ok(Vec::new()) };
        patiently(|| member.refresh_peers()).await?;
        Ok(member.peers.0.lock().values().cloned().collect())
    }

    /// Returns `None` if it has left.
    pub async fn peer(&self, id: &str) -> Result<Option<Peer>, Failure> {
        let known = self.member.as_ref().and_then(|member| member.peers.0.lock().get(id).cloned());
        match known {
            Some(peer) => Ok(Some(peer)),
            None => Ok(self.peers().await?.into_iter().find(|peer| peer.0.record.id == id)),
        }
    }
}

impl Member {
    /// Returns the ids of all replicas, oldest first.
    pub async fn refresh_peers(&self) -> anyhow::Result<Vec<String>> {
        // One that becomes known during the query may be missing from its answer, and has not left.
        let known: Vec<String> = self.peers.0.lock().keys().cloned().collect();
        let records = self.database.replicas().await?;
        let ids: Vec<String> = records.iter().map(|record| record.id.clone()).collect();
        let mut peers = self.peers.0.lock();
        for peer in known.iter().filter(|id| !ids.contains(id)).filter_map(|id| peers.remove(id)) {
            peer.0.left.cancel();
        }
        for record in records {
            if record.id != self.id && !peers.contains_key(&record.id) {
                peers.insert(record.id.clone(), Peer::new(record)?);
            }
        }
        Ok(ids)
    }
}

impl Peer {
    fn new(record: ReplicaRecord) -> anyhow::Result<Self> {
        let builder = Client::builder().no_proxy().http1_only().connect_timeout(CONNECT_LIMIT);
        let client = builder.tls_certs_only([Certificate::from_pem(record.certificate.as_bytes())?]).build()?;
        Ok(Self(Arc::new(Known { record, client, left: CancellationToken::new() })))
    }

    pub fn address(&self) -> &str {
        &self.0.record.address
    }

    pub fn has_left(&self) -> bool {
        self.0.left.is_cancelled()
    }

    /// Runs `work` until it ends or the replica leaves.
    pub async fn while_present<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.0.left.run_until_cancelled(work).await
    }

    /// Posts JSON and reads JSON.
    pub async fn call<T: DeserializeOwned>(&self, path: &str, json: Bytes) -> anyhow::Result<T> {
        let response = self.send(self.post(path, json)).await?;
        Ok(self.while_present(response.json()).await.context("it has left")??)
    }

    /// The body of an answer, as it comes.
    pub async fn stream(&self, path: &str) -> anyhow::Result<impl Stream<Item = reqwest::Result<Bytes>> + use<>> {
        let response = self.send(self.post(path, Bytes::new())).await?;
        Ok(response.bytes_stream().take_until(self.0.left.clone().cancelled_owned()))
    }

    /// Asks for a byte stream. The replica may answer with JSON instead.
    pub async fn upgrade<T: DeserializeOwned>(
        &self,
        path: &str,
        protocol: &str,
    ) -> anyhow::Result<Result<tokio::io::DuplexStream, T>> {
        let request = self.post(path, Bytes::new()).header(header::CONNECTION, "upgrade");
        let response = self.send(request.header(header::UPGRADE, protocol)).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(Err(self.while_present(response.json()).await.context("it has left")??));
        }
        // The stream ends when the replica leaves, which its socket need not show.
        let (upgraded, (ours, theirs)) = (response.upgrade().await?, tokio::io::duplex(64 << 10));
        tokio::spawn(self.0.left.clone().run_until_cancelled_owned(moorage_link::splice(upgraded, ours)));
        Ok(Ok(theirs))
    }

    fn post(&self, path: &str, json: Bytes) -> RequestBuilder {
        let Known { record, client, .. } = &*self.0;
        let request = client.post(format!("https://{}{path}", record.address)).bearer_auth(&record.token);
        let mut headers = header::HeaderMap::new();
        TraceContext::current().inject(&mut headers);
        request.headers(headers).header(header::CONTENT_TYPE, "application/json").body(json)
    }

    async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let response = self.while_present(request.send()).await.context("it has left")??;
        let status = response.status();
        ensure!(status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS, "it has answered {status}");
        Ok(response)
    }
}
