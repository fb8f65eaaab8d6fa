//! Replicas on PostgreSQL and S3, whose sessions are pods.

use std::time::{Duration, Instant};

use tokio::net::{TcpListener, TcpStream};

use super::helm::Release;
use super::{kubectl, objects, on_cluster};
use crate::sandbox::sh;
use crate::support::postgres::Database;
use crate::support::{BUCKET_KEY_ID, BUCKET_SECRET, Bucket, Gate, Model, NOTHING_WARM, Reply, Setup, eventually};

/// The address by which pods reach the node.
const NODE: &str = "10.200.0.1";

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_killed_replicas_pod_and_turn_are_adopted_and_a_hibernated_session_has_no_volume() {
    let (bucket, database, model) = (Bucket::new().await, Database::new(), Model::start());
    let top = format!("database = '{}'\n{}", database.url, bucket.config());
    let replica = || on_cluster(Setup::new().model(model.clone()), &top, NOTHING_WARM).start();
    let (mut owner, other) = tokio::join!(replica(), replica());
    let mut chat = owner.conversation("claude-code");
    model.push([Reply::bash("git init -q; echo built > .gitignore; echo kept > built"), Reply::says("Written.")]);
    let id = chat.say("Write the note.").await.session();
    let uid = objects("pods", &id).await[0]["metadata"]["uid"].clone();

    let gate = Gate::new();
    let line = "echo once >> runs; while ! test -e go; do sleep 0.1; done";
    let run = Reply::new().text("Running.").tool("Bash", serde_json::json!({"command": line}));
    model.push([run, Reply::new().wait(&gate).text("Finished.")]);
    let lost = tokio::spawn(chat.ask("Run it.").try_send());
    eventually("the tool", async || (other.exec(&id, "test -e runs").await["exit_code"] == 0).then_some(())).await;
    owner.kill();
    let killed = Instant::now();
    lost.await.unwrap().err().unwrap();

    chat.through(&other);
    let finish = async {
        other.wait_for_log("adopting the sandbox of another replica").await;
        sh(&other, &id, "touch go").await;
        assert!(killed.elapsed() < Duration::from_secs(15), "{:?}", killed.elapsed());
        gate.open();
    };
    let (retried, ()) = tokio::join!(chat.request().retried().send(), finish);
    let retried = retried.ok();
    chat.keep(&retried);
    assert_eq!(retried.text(), "Running.\n\nFinished.");
    assert_eq!(objects("pods", &id).await[0]["metadata"]["uid"], uid);

    other.act(&id, "stop").await;
    assert!(objects("pods,pvc", &id).await.is_empty());
    model.push([Reply::bash("cat built runs"), Reply::says("Read.")]);
    assert_eq!(chat.say("Read it.").await.session(), id);
    let call = model.last_call();
    assert_eq!((call.tool_results()[0].text.trim(), call.thinking_lost()), ("kept\nonce", 0));
    assert!(objects("pvc", &id).await.is_empty());
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_read_only_workspace_has_a_volume_only_while_its_session_is_live() {
    let bucket = Bucket::new().await;
    let profile = "[profiles.app]\nagent = 'shell'\nread_only_workspace = true\nsetup = ['echo made > f']";
    let gateway = on_cluster(Setup::new(), &bucket.config(), &format!("{profile}{NOTHING_WARM}")).start().await;
    let state = "cat f; touch new 2>/dev/null || echo read-only";
    let id = gateway.conversation("app").say("true").await.session();
    for _ in 0..2 {
        assert_eq!(sh(&gateway, &id, state).await, "made\nread-only");
        gateway.act(&id, "stop").await;
    }
    eventually("the claim to go", async || objects("pods,pvc", &id).await.is_empty().then_some(())).await;
}

/// Lets pods reach a server that listens on loopback, and gives the address for them.
async fn expose(server: String) -> String {
    let listener = TcpListener::bind((NODE, 0)).await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((mut pod, _)) = listener.accept().await {
            let mut server = TcpStream::connect(&server).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut pod, &mut server).await });
        }
    });
    address
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs `make test-kubernetes`"]
async fn the_chart_runs_two_replicas_with_no_volume_and_an_upgrade_keeps_a_session() {
    let (bucket, database) = (Bucket::new().await, Database::new());
    let release = Release::new("replicas", "").await;
    let postgres = format!("127.0.0.1:{}", database.server().port);
    let url = format!("--from-literal=url={}", database.url.replace(&postgres, &expose(postgres.clone()).await));
    release.kubectl(&["create", "secret", "generic", "database", &url]).await;
    let variables = [
        format!("MOORAGE_STORAGE=s3://{}/gateway", bucket.name),
        format!("AWS_ENDPOINT_URL=http://{}", expose(bucket.endpoint().replace("http://", "")).await),
        format!("AWS_ACCESS_KEY_ID={BUCKET_KEY_ID}"),
        format!("AWS_SECRET_ACCESS_KEY={BUCKET_SECRET}"),
    ];
    let literals = variables.iter().flat_map(|variable| ["--from-literal", variable]);
    release.kubectl(&Vec::from_iter(["create", "secret", "generic", "storage"].into_iter().chain(literals))).await;
    let values = "replicas=2,database.secret=database,storage.secret=storage";
    release.deploy(values).await;

    let clients = release.clients().await;
    assert_eq!(clients.len(), 2);
    for client in &clients {
        client.conversation("shell").ask("echo turn >> f").session("s").await.ok();
    }
    release.deploy(&format!("{values},shutdownGraceSeconds=31")).await;
    for client in release.clients().await {
        assert!(clients.iter().all(|old| old.url != client.url));
        client.conversation("shell").ask("echo turn >> f").session("s").await.ok();
    }

    let client = release.clients().await.remove(0);
    assert_eq!(sh(&client, "s", "wc -l < f").await, "4");
    assert_eq!(release.kubectl(&["get", "pvc", "--output=name"]).await, "");
    assert_eq!(kubectl(&["--namespace=replicas-sessions", "get", "pvc", "--output=name"]).await, "");
    client.delete("/sessions/s").await.ok();
    release.uninstall().await;
}
