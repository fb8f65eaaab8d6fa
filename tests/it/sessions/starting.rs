//! `moorage serve` at its start.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use super::printed;
use crate::support::{Gateway, Setup};

#[tokio::test]
async fn with_no_keys_it_makes_an_admin_key_and_the_shell_works() {
    let mut gateway =
        Setup::new().env("MOORAGE_API_KEY", "").config("[providers.anthropic]\napi_key = ''").start().await;
    let file = gateway.data_dir().join("admin.key");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let key = std::fs::read_to_string(file).unwrap();
    let client = gateway.with_key(key.trim());
    assert_eq!(printed(&client.conversation("shell").say("echo $((6 * 7))").await), "42");
    let refused = client.conversation("claude-code").ask("hi").await;
    assert!(refused.fails(502, "provider_auth").contains("ANTHROPIC_API_KEY"));
    assert!(!gateway.log().contains(key.trim()));

    gateway.terminate();
    assert!(gateway.exited().await.success());
    gateway.restart().await;
    assert_eq!(client.sessions().await.len(), 1);
}

#[tokio::test]
async fn a_mistake_in_the_config_stops_the_start() {
    let log = Setup::new().config("[sessions]\nidle = '-5m'").try_start().await.err().unwrap();
    assert!(log.contains("config.toml, line ") && log.contains("cannot be negative"), "{log}");
    let log = Setup::new().config("[profiles.big]\ncpus = 1").try_start().await.err().unwrap();
    assert!(log.contains("`big` cannot run on bubblewrap"), "{log}");
}

#[tokio::test]
async fn only_one_gateway_opens_a_data_directory() {
    let gateway = Setup::sqlite().start().await;
    let log = Setup::sqlite().data_dir(gateway.data_dir()).try_start().await.err().unwrap();
    assert!(log.contains("another gateway is using"), "{log}");
}

#[tokio::test]
async fn health_and_the_docs_need_no_key_and_no_network() {
    let gateway = Gateway::start().await;
    let get = async |path| gateway.get(path).without_header("authorization").await.ok();
    assert_eq!(get("/healthz").await["status"], json!("ok"));
    assert!(get("/openapi.json").await["paths"]["/v1/chat/completions"].is_object());
    let page = get("/docs/").await.body();
    assert!(page.contains("swagger-ui-bundle.js") && !page.contains("://"), "{page}");
    assert!(get("/docs/swagger-ui-bundle.js").await.bytes.len() > 100_000);
    assert!(page.contains(r#"validatorUrl: "none""#), "{page}");
    let packed = gateway.get("/docs/swagger-ui.css").header("accept-encoding", "br, gzip").await.ok();
    assert_eq!(packed.header("content-encoding"), Some("gzip"));
}
