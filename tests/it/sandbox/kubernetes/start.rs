//! What a gateway checks before it serves, and the deployment as a whole.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};

use super::{KUBECONFIG, config, kubectl, setup};
use crate::support::{Client, MOORAGE, within};

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn what_a_pod_cannot_have_is_refused_with_the_reason() {
    let cases = [
        ("[sessions]\nworkspace_roots = ['/srv']", "remove `workspace` and `workspace_roots`"),
        ("[profiles.own]\nmounts = [{ source = '/srv', target = '/srv' }]", "remove `mounts`"),
        ("[profiles.own]\npids = 100", "podPidsLimit"),
        ("[images.own]\ncontext = '.'\n[profiles.own]\nimage = 'own'", "cannot be built on a cluster"),
    ];
    for (more, reason) in cases {
        let log = setup(more).try_start().await.err().expect("the gateway started");
        assert!(log.contains(reason), "{log}");
    }
}

/// What a gateway prints until it serves or gives up.
async fn serve_on(address: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("config.toml"), config("")).unwrap();
    let mut command = tokio::process::Command::new(MOORAGE);
    command.args(["serve", "--config=config.toml", "--data-dir=data", "--listen", address]).current_dir(dir.path());
    command.env_clear().env("KUBECONFIG", KUBECONFIG).stderr(Stdio::piped()).kill_on_drop(true);
    let mut gateway = command.spawn().unwrap();
    let (mut stderr, mut log) = (BufReader::new(gateway.stderr.take().unwrap()), String::new());
    while !log.contains("listening on") && within("the gateway", stderr.read_line(&mut log)).await.unwrap() > 0 {}
    log
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_gateway_serves_only_if_a_pod_cannot_reach_it() {
    // tests/cluster/node says which of the node's addresses pods have a route to.
    let (open, closed, loopback) =
        tokio::join!(serve_on("0.0.0.0:0"), serve_on("10.202.0.1:0"), serve_on("127.0.0.1:0"));
    assert!(open.contains("no NetworkPolicy is in force") && !open.contains("listening on"), "{open}");
    assert!(closed.contains("listening on"), "{closed}");
    assert!(loopback.contains("no telling") && !loopback.contains("listening on"), "{loopback}");
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn the_deployment_runs_a_session() {
    let kubectl = async |arguments: &[&str]| kubectl(&[&["--namespace=moorage"], arguments].concat()).await;
    kubectl(&["scale", "deployment/moorage", "--replicas=1"]).await;
    kubectl(&["wait", "deployment/moorage", "--for=jsonpath={.status.readyReplicas}=1", "--timeout=80s"]).await;
    let address = kubectl(&["get", "pods", "--output=jsonpath={.items[0].status.podIP}"]).await;
    let key = kubectl(&["exec", "deployment/moorage", "--container=gateway", "--", "cat", "/data/admin.key"]).await;
    let client = Client::new(&format!("http://{address}:8420"), key.trim());

    let reply = client.conversation("shell").say("id -un").await;

    assert_eq!(reply.text().trim(), "agent");
    client.delete(&format!("/sessions/{}", reply.session())).await.ok();
    kubectl(&["scale", "deployment/moorage", "--replicas=0"]).await;
}
