//! Which back end a gateway takes. Every socket here is the test's own.

use super::engines::Engine;
use crate::support::Setup;

fn auto(socket: &str) -> Setup {
    Setup::new().config("[sandbox]\nbackend = 'auto'").env("DOCKER_HOST", &format!("unix://{socket}"))
}

#[tokio::test]
async fn auto_takes_an_engine_that_answers_and_else_bubblewrap() {
    auto(Engine::Docker.socket().to_str().unwrap()).start().await.wait_for_log("Docker ").await;
    let empty = tempfile::tempdir().unwrap();
    auto(empty.path().join("socket").to_str().unwrap()).start().await.wait_for_log("bubblewrap").await;
}

#[tokio::test]
async fn with_neither_the_start_fails_and_says_what_to_install() {
    let empty = tempfile::tempdir().unwrap();
    let setup = auto(empty.path().join("socket").to_str().unwrap()).env("PATH", empty.path().to_str().unwrap());
    let log = setup.try_start().await.err().expect("the gateway started");
    assert!(log.contains("apt install bubblewrap") && log.contains("podman.socket"), "{log}");
}

#[tokio::test]
async fn a_chosen_engine_that_does_not_answer_is_not_replaced_by_bubblewrap() {
    let setup = Setup::new().config("[sandbox]\nbackend = 'podman'\nsocket = 'no.sock'");
    let log = setup.try_start().await.err().expect("the gateway started");
    assert!(log.contains("no container engine answers at") && log.contains("no.sock"), "{log}");
}

#[tokio::test]
async fn a_container_in_a_state_that_only_podman_has_does_not_stop_the_start() {
    let setup = Setup::new().config("[sandbox]\nbackend = 'podman'\nsocket = 'engine.sock'");
    let listed = r#"[{"Id": "1", "State": "stopped", "Labels": {"moorage.gateway": "/another"}}]"#;
    let engine = axum::Router::new().route("/containers/json", axum::routing::get(listed)).fallback(async || "{}");
    let listener = tokio::net::UnixListener::bind(setup.dir().join("engine.sock")).unwrap();
    tokio::spawn(axum::serve(listener, engine).into_future());
    assert!(setup.start().await.get("/healthz").await.is_ok());
}
