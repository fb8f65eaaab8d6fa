//! Signed links to files. Those to approvals are tested with the approvals.

use reqwest::Method;
use serde_json::json;

use super::{follow, spawn, string, turn};
use crate::support::{Gateway, Reply, eventually};

#[tokio::test]
async fn a_link_opens_one_file_until_it_expires_or_its_key_is_revoked() {
    let mut gateway = Gateway::start().await;
    let owner = gateway.new_key("owner").await;
    let (own, other) = (spawn(&owner, "shell", "a").await, spawn(&owner, "shell", "b").await);
    owner.exec("a", "mkdir dir; echo shared > 'dir/a b.txt'; echo private > dir/other").await;
    let link = async |body| string(&owner.post("/sessions/a/links", body).await.ok()["url"]);
    let brief = link(json!({"file": "dir/other", "expires_in": 1})).await;
    let (url, directory) = (link(json!({"file": "dir/a b.txt"})).await, link(json!({"file": "dir"})).await);
    for body in [json!({}), json!({"file": "../x"}), json!({"file": "x", "expires_in": 9_999_999})] {
        owner.post("/sessions/a/links", body).await.fails(400, "invalid_request");
    }

    gateway.restart().await;
    let get = |url: &str| follow(&gateway, Method::GET, url);
    let file = get(&url).await.ok();
    assert_eq!((&*file.body(), file.header("x-content-type-options")), ("shared\n", Some("nosniff")));
    get(&directory).await.fails(400, "invalid_request");
    let bare = url.split('?').next().unwrap().to_owned();
    for changed in
        [url.replace("a%20b.txt", "other"), url.replace(&own, &other), url.replace("token=", "token=9"), bare]
    {
        assert!(get(&changed).await.fails(403, "permission_denied").contains("not valid"), "{changed}");
    }
    let late = eventually("the link to expire", async || Some(get(&brief).await).filter(|late| !late.is_ok())).await;
    assert!(late.fails(403, "permission_denied").contains("expired"));

    gateway.delete("/keys/owner").await.ok();
    assert!(get(&url).await.fails(403, "permission_denied").contains("revoked"));
}

#[tokio::test]
async fn the_line_of_a_tool_that_writes_a_file_links_to_it_at_the_public_url() {
    let gateway = Gateway::with("public_url = 'https://agents.example/base/'").await;
    let write = |path| Reply::new().tool("Write", json!({"file_path": path, "content": "made"}));
    gateway.model.push([write("/workspace/out/report.md"), write("/tmp/elsewhere"), Reply::says("Done.")]);
    let reasoning = turn(&gateway, "claude-code", "a", "Write.").await.reasoning();
    let links: Vec<_> = reasoning.split_whitespace().filter(|word| word.starts_with("http")).collect();
    assert_eq!(links.len(), 1, "{reasoning}");
    let url = links[0].replace("https://agents.example/base", &gateway.url);
    assert_eq!(follow(&gateway, Method::GET, &url).await.ok().body(), "made");
}
