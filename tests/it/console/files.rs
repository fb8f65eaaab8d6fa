//! What the gateway serves of the console.

use crate::support::Gateway;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/console");

#[tokio::test]
async fn every_file_is_served_without_a_key_under_a_policy_and_only_once() {
    let gateway = Gateway::start().await;
    let get = |path: &str| gateway.get(path).without_header("authorization").unchecked();
    for entry in std::fs::read_dir(format!("{SOURCE}/page")).unwrap() {
        let file = entry.unwrap().path();
        let name = file.file_name().unwrap().to_str().unwrap();
        let path = if name == "index.html" { "/".to_owned() } else { format!("/console/page/{name}") };
        let answer = get(&path).await.ok();
        assert_eq!(answer.body(), std::fs::read_to_string(&file).unwrap(), "{path}");
        assert_eq!(answer.header("x-content-type-options"), Some("nosniff"));
        let policy = answer.header("content-security-policy").unwrap();
        assert!(policy.starts_with("default-src 'none'; script-src 'self';"), "{policy}");

        let again = get(&path).header("if-none-match", format!("W/{}", answer.header("etag").unwrap())).await;
        assert_eq!((again.status, again.bytes.len()), (304, 0));
        assert_eq!(get(&path).header("if-none-match", "\"older\"").await.status, 200);
    }
    get("/console/mod.rs").await.fails(404, "not_found");
}
