//! What a gateway checks before it serves, and the deployment as a whole.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use super::{KUBECONFIG, config, kubectl, setup};
use crate::support::{Client, MOORAGE, NOTHING_WARM, within};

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

/// The URL of a proxy that leads every `CONNECT` to the API server.
async fn proxy_to_api_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut client, mut head) = (BufReader::new(client), String::new());
                while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                copy_bidirectional(&mut client, &mut TcpStream::connect("10.201.0.1:443").await?).await
            });
        }
    });
    url
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs `make test-kubernetes`"]
async fn pods_and_their_links_are_reached_through_https_proxy_unless_no_proxy_says_otherwise() {
    // Nothing listens on port 9 in the cluster's network, so only the proxy leads to this server.
    let proxied = setup(NOTHING_WARM).env("HTTPS_PROXY", &proxy_to_api_server().await);
    let file = proxied.dir().join("kubeconfig");
    std::fs::write(&file, std::fs::read_to_string(KUBECONFIG).unwrap().replace("10.201.0.1", "10.201.0.1:9")).unwrap();
    let gateway = proxied.env("KUBECONFIG", file.to_str().unwrap()).start().await;
    assert_eq!(gateway.conversation("shell").say("echo linked").await.text().trim(), "linked");

    setup(NOTHING_WARM).env("HTTPS_PROXY", "http://127.0.0.1:9").env("NO_PROXY", "10.201.0.0/24").start().await;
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
