//! The specification, and who may call each route in it.

use reqwest::Method;
use serde_json::{Value, json};

use super::{names, string};
use crate::support::Gateway;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/openapi/openapi.json");

fn specification() -> Value {
    serde_json::to_value(moorage::api::specification()).unwrap()
}

#[test]
fn the_specification_in_the_repository_is_the_one_that_is_served() {
    let current = format!("{:#}\n", specification());
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        std::fs::write(FILE, &current).unwrap();
    }
    let stored = std::fs::read_to_string(FILE).unwrap();
    assert!(stored == current, "{FILE} is out of date; run `UPDATE_OPENAPI=1 cargo test the_specification_in`");
    for reference in current.split(r##""$ref": "#/components/schemas/"##).skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(current.contains(&format!("\n      \"{name}\": {{")), "the schema {name} is missing");
    }
}

#[tokio::test]
async fn every_route_refuses_no_key_and_shows_another_key_nothing() {
    let gateway = Gateway::with("default_profile = 'shell'").await;
    let (owner, stranger) = (gateway.new_key("owner").await, gateway.new_key("stranger").await);
    let body = json!({"model": "shell", "input": "echo treasure | tee file"});
    let made = owner.post("/v1/responses", body).session("owners-own").await.ok();
    let (session, response) = (made.session(), string(&made["id"]));
    let before = owner.wait_for_state(&session, "idle").await;

    let mut walked = 0;
    for (pattern, item) in specification()["paths"].as_object().unwrap() {
        let ids: &[&str] = match pattern.split('/').find(|part| !matches!(*part, "" | "v1")).unwrap() {
            "sessions" | "links" => &[&session, "owners-own"],
            "responses" => &[&response],
            "keys" => &["owner"],
            _ => &["shell"],
        };
        for (method, id) in item.as_object().unwrap().keys().flat_map(|method| ids.iter().map(move |id| (method, id))) {
            let mut fillings = [*id].into_iter().chain(std::iter::repeat("file"));
            let parts =
                pattern.split('/').map(|part| if part.starts_with('{') { fillings.next().unwrap() } else { part });
            let (method, path) =
                (method.to_uppercase().parse::<Method>().unwrap(), parts.collect::<Vec<_>>().join("/"));
            let request = stranger.request(method.clone(), &path).bytes("{}").unchecked();
            let keyless = request.clone().without_header("authorization").await;
            // This stream never ends. `tests/core/finding.rs` checks whose sessions it shows.
            if pattern == "/session_changes" {
                assert_eq!(keyless.status, 401);
                continue;
            }
            let others = request.await;
            let expected = match pattern.as_str() {
                "/healthz" | "/readyz" => (200, 200),
                _ if pattern.starts_with("/links/") => (403, 403),
                "/sign-in" => (400, 400),
                "/keys" if method == Method::GET => (401, 200),
                _ if pattern.starts_with("/keys/") => (401, 403),
                _ if pattern.starts_with("/sessions/{") || pattern.starts_with("/v1/responses/{") => (401, 404),
                _ => (401, others.status),
            };
            assert_eq!((keyless.status, others.status), expected, "{method} {path}: {}", others.body());
            let secrets = ["treasure", &session, "owner"].into_iter().filter(|secret| !path.contains(secret));
            assert_eq!(secrets.into_iter().find(|secret| others.body().contains(secret)), None, "{method} {path}");
            walked += 1;
        }
    }
    assert!(walked > 50, "only {walked} requests were made");
    stranger.post("/keys", json!({"name": "mine"})).await.fails(403, "permission_denied");
    let chat = stranger.conversation("shell").ask("cat file").session(&session).await;
    chat.fails(404, "session_not_found");
    assert_eq!(owner.session(&session).await, before);
    assert_eq!(names(&owner.get("/sessions").await), ["owners-own"]);
    assert_eq!(gateway.get(&format!("/sessions/{session}/files/file")).await.body(), "treasure\n");
}
