//! What a gateway checks and fetches when it starts with a bucket.

use serde_json::json;

use super::{setup, turn};
use crate::support::postgres::Database;
use crate::support::{BUCKET_KEY_ID, BUCKET_SECRET, Bucket, Gateway, NOTHING_WARM, Setup};

async fn refusal(setup: Setup) -> String {
    setup.try_start().await.err().expect("the gateway has started")
}

#[tokio::test]
async fn a_wrong_bucket_or_key_is_named_at_the_start() {
    let bucket = Bucket::new().await;
    for (right, wrong, cause) in [
        (bucket.name.as_str(), "no-such-bucket", "the bucket does not exist"),
        (BUCKET_SECRET, "a-wrong-secret", "the server refuses the key"),
        (BUCKET_KEY_ID, "a-wrong-id", "the server refuses the key"),
    ] {
        let log = refusal(Setup::new().config(&bucket.config().replace(right, wrong))).await;
        assert!(log.contains("cannot use the storage s3://") && log.contains(cause), "{log}");
        assert!(!log.contains("a-wrong") && !log.contains(BUCKET_SECRET), "{log}");
    }
}

#[tokio::test]
async fn the_usual_variables_name_the_server_and_the_key() {
    let bucket = Bucket::new().await;
    let setup = Setup::new().config(&format!("storage = 's3://{}/gateway/'{NOTHING_WARM}", bucket.name));
    let setup = setup.env("AWS_ENDPOINT_URL", bucket.endpoint()).env("AWS_ACCESS_KEY_ID", BUCKET_KEY_ID);
    let _gateway = setup.env("AWS_SECRET_ACCESS_KEY", BUCKET_SECRET).start().await;
    let mut keys = bucket.keys().await;
    keys.sort();
    // The admin key comes from its variable.
    assert_eq!(keys, ["database.id", "keys/authority.key", "keys/gateway.id", "keys/link.key", "keys/vault.key"]);
}

#[tokio::test]
async fn a_database_starts_only_with_the_storage_that_has_its_files() {
    let (bucket, database) = (Bucket::new().await, Database::new());
    let with = |storage: &str| Setup::new().config(&format!("database = '{}'\n{storage}{NOTHING_WARM}", database.url));
    let gateway = with(&bucket.config()).start().await;
    turn(&gateway, "true").await;
    drop(gateway);
    let other_prefix = bucket.config().replace("/gateway'", "/other'");
    assert!(refusal(with("")).await.contains("keeps its files in an S3 bucket"));
    assert!(refusal(with(&other_prefix)).await.contains("does not hold this database's files"));
    assert!(refusal(setup(&bucket, "")).await.contains("holds the files of another database"));

    let mut local = Gateway::with(NOTHING_WARM).await;
    turn(&local, "true").await;
    local.kill();
    local.reconfigure(&other_prefix);
    let output = local.run(&["serve", "--listen", "127.0.0.1:0"]).await;
    local.reconfigure(NOTHING_WARM);
    assert!(String::from_utf8_lossy(&output.stderr).contains("with `moorage migrate`"), "{output:?}");
}

#[tokio::test]
async fn replicas_that_first_start_together_have_the_same_keys() {
    let (bucket, database) = (Bucket::new().await, Database::new());
    let replica = || setup(&bucket, &format!("database = '{}'\n", database.url)).start();
    let replicas = futures::future::join_all([replica(), replica(), replica()]).await;
    for file in ["link.key", "vault.key", "authority.key", "gateway.id"] {
        let copies: Vec<_> = replicas.iter().map(|it| std::fs::read(it.data_dir().join(file)).unwrap()).collect();
        assert!(copies[0].len() >= 32 && copies.iter().all(|copy| *copy == copies[0]), "{file}");
    }
    let agent = replicas[0].post("/v1/agents", json!({"model": "claude-code", "instructions": "Be brief."})).await.ok();
    let read = replicas[1].get(&format!("/v1/agents/{}", agent["id"].as_str().unwrap())).await.ok();
    assert_eq!(read["instructions"], "Be brief.");
}
