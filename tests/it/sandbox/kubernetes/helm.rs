//! The Helm chart, installed by the real Helm.

use serde_json::Value;
use tempfile::NamedTempFile;

use super::{kubectl, script, try_script};
use crate::support::{Client, NOTHING_WARM};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/moorage");
const IMAGES: &str = "--set=image=localhost/moorage:0.1.0,sessionImage=localhost/moorage-session:0.1.0";

/// The release `moorage` in a namespace of its own.
pub struct Release {
    namespace: String,
    config: NamedTempFile,
}

impl Release {
    pub async fn new(namespace: &str, config: &str) -> Self {
        kubectl(&["create", "namespace", namespace]).await;
        kubectl(&["label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted"]).await;
        let file = NamedTempFile::new().unwrap();
        // Pods have no route to this address, so the network test passes as if a policy were in force.
        let address = "[sandbox.kubernetes]\ngateway_address = '10.202.0.1'";
        std::fs::write(&file, format!("{address}\n{config}{NOTHING_WARM}")).unwrap();
        Self { namespace: namespace.into(), config: file }
    }

    /// Installs or upgrades it, and waits until its pods are ready.
    pub async fn deploy(&self, values: &str) {
        let config = format!("--set-file=config={}", self.config.path().display());
        let upgrade = ["helm", "upgrade", "--install", "moorage", CHART, "--namespace", &self.namespace];
        script(&[&upgrade[..], &[IMAGES, &config, "--set", values]].concat()).await;
        self.kubectl(&["rollout", "status", "deployment/moorage"]).await;
    }

    pub async fn uninstall(&self) {
        script(&["helm", "uninstall", "moorage", "--namespace", &self.namespace]).await;
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> String {
        kubectl(&[&["--namespace", &self.namespace], arguments].concat()).await
    }

    /// A client for each of its pods that is not being deleted.
    pub async fn clients(&self) -> Vec<Client> {
        let pods: Value = self.kubectl(&["get", "pods", "--output=json"]).await.parse().unwrap();
        let mut clients = Vec::new();
        for pod in pods["items"].as_array().unwrap().iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
        {
            let (name, address) = (pod["metadata"]["name"].as_str().unwrap(), pod["status"]["podIP"].as_str().unwrap());
            let key = self.kubectl(&["exec", name, "--container=gateway", "--", "cat", "/data/admin.key"]).await;
            clients.push(Client::new(&format!("http://{address}:8420"), key.trim()));
        }
        clients
    }
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn the_chart_refuses_values_that_cannot_work() {
    script(&["helm", "lint", "--strict", CHART, IMAGES]).await;
    for (values, reason) in [
        ("replicas=2", "need PostgreSQL and S3"),
        ("replicas=2,database.secret=a", "need PostgreSQL and S3"),
        ("replicas=2,storage.secret=a", "need PostgreSQL and S3"),
        ("sessions.namespace=default", "must not be the gateway's own"),
        ("config=no TOML", "`config` is not TOML"),
        ("config=sessions.shutdown_grace='5m'", "set `shutdownGraceSeconds`"),
        ("image=", "set `image`"),
        ("replicaCount=2", "replicaCount"),
    ] {
        let error = try_script(&["helm", "template", "moorage", CHART, IMAGES, "--set", values]).await.unwrap_err();
        assert!(error.contains(reason), "{values}: {error}");
    }
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn one_replica_runs_its_probe_and_a_session_under_a_quota_and_an_uninstall_keeps_the_data() {
    let release = Release::new("single", "[profiles.shell]\ncpus = 1\nmemory = '512MiB'").await;
    release.deploy("replicas=0").await;
    let in_sessions = async |arguments: &[&str]| kubectl(&[&["--namespace=single-sessions"], arguments].concat()).await;
    let hard = "--hard=limits.cpu=1,limits.memory=512Mi,requests.cpu=1,requests.memory=512Mi";
    in_sessions(&["create", "quota", "one-session", hard]).await;
    in_sessions(&["wait", "quota/one-session", "--for=jsonpath={.status.used}"]).await;
    release.deploy("replicas=1").await;

    let reply = release.clients().await[0].conversation("shell").say("id -un").await;

    assert_eq!(reply.text().trim(), "agent");
    let rules = ["get", "role/moorage", "--output=jsonpath={.rules}"];
    assert_eq!(in_sessions(&rules).await, kubectl(&rules).await, "the chart and deploy/kubernetes differ");
    release.uninstall().await;
    assert_eq!(
        release.kubectl(&["get", "pvc", "--output=jsonpath={.items[*].metadata.deletionTimestamp}{..phase}"]).await,
        "Bound"
    );
    assert_eq!(in_sessions(&["get", "pvc,networkpolicy", "--output=name"]).await.lines().count(), 2);
}
