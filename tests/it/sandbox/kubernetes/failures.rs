//! A pod that is lost or never starts fails its turn with the cause.

use axum::http::StatusCode;
use serde_json::json;
use tokio::net::TcpListener;

use super::{kubectl, pod, script, setup};
use crate::sandbox::{session, sh};
use crate::support::{Gateway, NOTHING_WARM, Response, eventually};

/// Runs `line` as a turn, does `harm` once that has begun, and checks the failure and that the session resumes.
async fn lose(gateway: &Gateway, id: &str, line: &str, harm: impl Future<Output = ()>, cause: &str) {
    sh(gateway, id, "rm -f begun").await;
    let body = json!({"model": "small", "messages": [{"role": "user", "content": format!("touch begun; {line}")}]});
    let harm = async {
        let busy = async || (gateway.session(id).await["state"] != "idle").then_some(());
        eventually("the turn", busy).await;
        harm.await;
    };
    let (answer, ()): (Response, ()) = tokio::join!(gateway.chat(body).session(id).send(), harm);
    assert!(answer.code() == Some("sandbox_lost") && answer.body().contains(cause), "{}", answer.body());
    sh(gateway, id, "test -e begun").await;
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_pod_that_is_deleted_evicted_or_out_of_memory_is_named_and_replaced() {
    let gateway = setup("[profiles.small]\nagent = 'shell'\nmemory = '64MiB'").start().await;
    let id = session(&gateway, "small").await;
    let name = pod(&id);

    let delete = async { drop(kubectl(&["delete", "pod", &name, "--wait=false"]).await) };
    lose(&gateway, &id, "sleep 99", delete, "its pod was deleted").await;

    let eviction = gateway.dir().join("eviction.json");
    let body = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    std::fs::write(&eviction, body.to_string()).unwrap();
    let url = format!("/api/v1/namespaces/moorage-sessions/pods/{name}/eviction");
    let evict = async { drop(kubectl(&["create", "--raw", &url, "--filename", eviction.to_str().unwrap()]).await) };
    lose(&gateway, &id, "sleep 99", evict, "its pod was evicted").await;

    let fill = "sleep 1; head -c 200M /dev/zero > /tmp/full";
    lose(&gateway, &id, fill, async {}, "out of memory").await;
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_pod_that_cannot_be_placed_or_cannot_pull_says_so_and_leaves_nothing() {
    let image = image_at_registry(StatusCode::NOT_FOUND).await;
    let (missing, cannot_pull) = (shell_on(&image), format!("its pod cannot pull the image {image}"));
    let nowhere = "node_selector.pool = 'none'\nstart_timeout = '4s'";
    for (more, cause) in [(&*missing, &*cannot_pull), (nowhere, "unschedulable")] {
        let gateway = setup(&format!("{more}{NOTHING_WARM}")).start().await;
        let answer = gateway.post("/sessions", json!({"profile": "shell"})).await;
        assert!(answer.fails(503, "sandbox_unavailable").contains(cause), "{}", answer.body());
        let id = std::fs::read_to_string(gateway.data_dir().join("gateway.id")).unwrap();
        let left = ["get", "pods,pvc", "--output=name", &format!("--selector=moorage.gateway={id}")];
        eventually("its objects to go", async || kubectl(&left).await.is_empty().then_some(())).await;
    }
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_pull_that_fails_for_a_while_only_delays_a_session() {
    let image = image_at_registry(StatusCode::TOO_MANY_REQUESTS).await;
    let gateway = setup(&format!("{}{NOTHING_WARM}", shell_on(&image))).start().await;
    let id = std::fs::read_to_string(gateway.data_dir().join("gateway.id")).unwrap();
    let provide = async {
        let selector = format!("--selector=moorage.gateway={id}");
        let reasons = ["get", "pods", &selector, "--output=jsonpath={..waiting.reason}"];
        eventually("a failed pull", async || kubectl(&reasons).await.contains("ImagePull").then_some(())).await;
        script(&["ctr", "images", "tag", "localhost/moorage-session:0.1.0", &image]).await;
    };
    let (reply, ()) = tokio::join!(gateway.conversation("shell").ask("echo started").send(), provide);
    assert_eq!(reply.ok().text().trim(), "started");
}

/// The name of an image at a new registry that answers everything with this status.
async fn image_at_registry(status: StatusCode) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let image = format!("{}/session:1", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(async move || status)).into_future());
    image
}

fn shell_on(image: &str) -> String {
    format!("[images.pulled]\nname = '{image}'\n[profiles.shell]\nimage = 'pulled'")
}
