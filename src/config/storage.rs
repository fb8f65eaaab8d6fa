//! `storage` and `[s3]`

use std::fmt;

use reqwest::Url;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

/// A place in an S3 bucket. What is not set here comes from the `AWS_` variables.
#[derive(Clone, Debug, PartialEq)]
pub struct Bucket {
    pub name: String,
    /// Empty, or a path with no slash at either end.
    pub prefix: String,
    pub endpoint: Option<Url>,
    pub region: Option<String>,
    pub key: Option<AccessKey>,
}

#[derive(Clone, Debug)]
pub struct AccessKey {
    pub id: SecretString,
    pub secret: SecretString,
}

/// `[s3]`
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct S3 {
    endpoint: Option<String>,
    region: Option<String>,
    access_key_id: Option<String>,
    secret_access_key: Option<String>,
}

/// The setting at fault, and the cause.
type Fault = (&'static [&'static str], String);

impl S3 {
    /// `storage` is the value of that setting.
    pub(super) fn settle(self, storage: Option<&str>) -> Result<Option<Bucket>, Fault> {
        let endpoint = self.endpoint.as_deref().map(endpoint).transpose();
        let endpoint = endpoint.map_err(|cause| (&["s3", "endpoint"][..], cause))?;
        let Some(storage) = storage else { return Ok(None) };
        let (name, prefix) = place(storage).map_err(|cause| (&["storage"][..], cause.to_owned()))?;
        let given = |text: Option<String>| text.map(|it| it.trim().to_owned()).filter(|it| !it.is_empty());
        let key = match (given(self.access_key_id), given(self.secret_access_key)) {
            (None, None) => None,
            (Some(id), Some(secret)) if id.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Some(AccessKey { id: id.into(), secret: secret.into() })
            }
            (Some(_), Some(_)) => {
                return Err((&["s3", "access_key_id"], "`access_key_id` must be ASCII without spaces".into()));
            }
            _ => return Err((&["s3"], "set both `access_key_id` and `secret_access_key`, or neither".into())),
        };
        let region = given(self.region);
        if !region.as_deref().is_none_or(is_plain) {
            return Err((&["s3", "region"], "a `region` has only letters, digits and hyphens".into()));
        }
        Ok(Some(Bucket { name, prefix, endpoint, region, key }))
    }
}

fn endpoint(text: &str) -> Result<Url, String> {
    let url = super::provider::http_url(text)?;
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
        return Err("an `endpoint` has no user or query; keys go in `access_key_id` and `secret_access_key`".into());
    }
    Ok(url)
}

/// The bucket's name and the prefix.
fn place(storage: &str) -> Result<(String, String), &'static str> {
    let path = storage.trim().strip_prefix("s3://");
    let path = path.ok_or("`storage` must start with s3://; leave it out to keep all files in the data directory")?;
    let path = path.trim_end_matches('/');
    if !path.split('/').all(is_plain) {
        return Err("`storage` must be s3://BUCKET or s3://BUCKET/PREFIX, with only letters, digits, `-`, `_` and `.`");
    }
    let (name, prefix) = path.split_once('/').unwrap_or((path, ""));
    Ok((name.to_owned(), prefix.to_owned()))
}

fn is_plain(part: &str) -> bool {
    !matches!(part, "" | "." | "..") && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("s3://{}/{}", self.name, self.prefix).trim_end_matches('/'))
    }
}

impl PartialEq for AccessKey {
    fn eq(&self, other: &Self) -> bool {
        self.id.expose_secret() == other.id.expose_secret()
            && self.secret.expose_secret() == other.secret.expose_secret()
    }
}
