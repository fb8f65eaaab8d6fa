//! The client of an S3 bucket.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential};
use object_store::client::{HttpClient, HttpConnector};
use object_store::{BackoffConfig, ClientOptions, RetryConfig, StaticCredentialProvider};
use reqwest::Url;
use reqwest::redirect::Policy;
use secrecy::ExposeSecret;

use super::{Blobs, describe};
use crate::config::Bucket;

const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
/// How long a request may make no progress. The library's own limit is on the whole of a download.
const READ_PATIENCE: Duration = Duration::from_secs(60);
/// How long a request is tried again while the server is away or overloaded.
const RETRY_PATIENCE: Duration = Duration::from_secs(20);

pub async fn connect(settings: &Bucket) -> anyhow::Result<Blobs> {
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(&settings.name);
    if let Some(endpoint) = &settings.endpoint {
        builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint.as_str().trim_end_matches('/'));
    }
    if let Some(region) = &settings.region {
        builder = builder.with_region(region);
    }
    if let Some(key) = &settings.key {
        // This way no `AWS_SESSION_TOKEN` of another key is sent with it.
        let (key_id, secret_key) = (key.id.expose_secret().into(), key.secret.expose_secret().into());
        let credential = AwsCredential { key_id, secret_key, token: None };
        builder = builder.with_credentials(Arc::new(StaticCredentialProvider::new(credential)));
    }
    let endpoint = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint];
    let endpoint = endpoint.iter().find_map(|key| builder.get_config_value(key));
    let endpoint = Url::parse(endpoint.as_deref().unwrap_or("https://s3.amazonaws.com")).ok();
    let endpoint = endpoint.filter(|url| matches!(url.scheme(), "http" | "https"));
    let endpoint = endpoint.context("AWS_ENDPOINT_URL must be a URL that starts with http:// or https://")?;
    let http = crate::http_client::build(&endpoint, |http| {
        http.http1_only().redirect(Policy::none()).connect_timeout(CONNECT_PATIENCE).read_timeout(READ_PATIENCE)
    })?;
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(3), ..BackoffConfig::default() };
    let retry = RetryConfig { backoff, max_retries: 20, retry_timeout: RETRY_PATIENCE };
    let store = builder.with_http_connector(Connector(http)).with_retry(retry).build()?;

    let mut bucket = Blobs { store: Arc::new(store), directory: None, deletions: Arc::default() };
    if !settings.prefix.is_empty() {
        bucket = bucket.below(&settings.prefix);
    }
    bucket.probe().await.map_err(|error| explain(&describe(&error)))?;
    Ok(bucket)
}

fn explain(cause: &str) -> anyhow::Error {
    let has = |words: &[&str]| words.iter().any(|word| cause.contains(word));
    let remedy = if has(&["NoSuchBucket"]) {
        "the bucket does not exist; create it, or correct `storage`"
    } else if has(&["InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"]) {
        "the server refuses the key; correct it under [s3], or in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    } else if has(&["AccessDenied"]) {
        "the key must be allowed to list, read, write and delete there"
    } else if has(&["redirect", "Redirect", "AuthorizationHeaderMalformed"]) {
        "the bucket is in another region; set `region` under [s3], or AWS_REGION"
    } else {
        "check the `endpoint` and the key under [s3], or the AWS_ variables"
    };
    anyhow!("{remedy} ({cause})")
}

/// Gives the library a client that treats proxies and certificates as the gateway's other clients do.
#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}
