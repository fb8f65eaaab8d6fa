//! The connection to a cluster.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, anyhow};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::client::ConfigExt;
use kube::{Api, Client, Config};

const DIRECT_CONNECTION_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Apis {
    pub pods: Api<Pod>,
    /// For the links.
    pub execs: Api<Pod>,
    pub claims: Api<PersistentVolumeClaim>,
    pub description: String,
    server: axum::http::Uri,
}

impl Apis {
    /// Connects by the kubeconfig, or else as the service account of the gateway's own pod.
    pub async fn connect(namespace: Option<&str>) -> anyhow::Result<Self> {
        let config = Config::infer().await.context("there is no cluster; set KUBECONFIG, or run in a pod")?;
        let namespace = namespace.unwrap_or(&config.default_namespace);
        let (client, server) = (Client::try_from(config.clone())?, config.cluster_url.clone());
        let version = client.apiserver_version().await.map_err(plainly);
        let version = version.with_context(|| format!("cannot use the cluster at {server}"))?.git_version;
        // Only the library's own client goes through a proxy.
        let for_links = if config.proxy_url.is_some() { client.clone() } else { without_delay(&config)? };
        Ok(Self {
            pods: Api::namespaced(client.clone(), namespace),
            execs: Api::namespaced(for_links, namespace),
            claims: Api::namespaced(client, namespace),
            description: format!("Kubernetes {version} at {server}, in the namespace {namespace}"),
            server,
        })
    }

    /// The gateway's address on the way to the API server, which in a pod is the pod's.
    pub async fn own_address(&self) -> anyhow::Result<IpAddr> {
        let host = self.server.host().unwrap_or_default().trim_matches(['[', ']']);
        let connection = tokio::net::TcpStream::connect((host, self.server.port_u16().unwrap_or(443)));
        // Behind a proxy, a firewall may drop this connection.
        let connection = tokio::time::timeout(DIRECT_CONNECTION_LIMIT, connection).await;
        let connection = connection.unwrap_or_else(|late| Err(late.into()));
        Ok(connection.context("cannot tell the gateway's address; set `gateway_address`")?.local_addr()?.ip())
    }
}

/// The library's own client leaves Nagle's algorithm on, which holds back a link's small writes.
fn without_delay(config: &Config) -> anyhow::Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let connector = config.rustls_https_connector_with_connector(tcp)?;
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(tower::BoxError::from)
        .service(hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(connector));
    Ok(Client::new(service, &config.default_namespace))
}

/// The server's own words, without the library's dump of the whole status.
pub fn plainly(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!(status.message),
        error => error.into(),
    }
}
