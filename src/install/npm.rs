//! One package from an npm registry, without npm: downloaded, checked and unpacked.

use std::fs::{self, File};
use std::io::{BufReader, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha512};
use tokio::io::AsyncWriteExt;

use super::progress::Progress;

const MAX_TARBALL_BYTES: u64 = 2 << 30;
/// How long the registry may be silent.
const PATIENCE: Duration = Duration::from_secs(60);

/// The registry that npm's own variable names, or else the public one.
pub fn registry() -> String {
    let mut named = ["npm_config_registry", "NPM_CONFIG_REGISTRY"].into_iter().flat_map(std::env::var);
    let registry = named.find(|url| !url.trim().is_empty()).unwrap_or_else(|| "https://registry.npmjs.org".into());
    registry.trim().trim_end_matches('/').to_owned()
}

/// Downloads a tarball into a nameless file in `scratch`. With no `integrity`, the registry's is used.
pub async fn download(
    registry: &str,
    package: &str,
    version: &str,
    integrity: Option<&str>,
    scratch: &Path,
    label: String,
) -> anyhow::Result<File> {
    let client = reqwest::Client::builder().connect_timeout(PATIENCE).read_timeout(PATIENCE).build()?;
    let expected = match integrity {
        Some(integrity) => integrity.to_owned(),
        None => {
            let manifest = get(&client, format!("{registry}/{package}/{version}")).await?;
            let manifest: serde_json::Value = manifest.json().await.map_err(reqwest::Error::without_url)?;
            manifest["dist"]["integrity"].as_str().context("the registry gives no checksum for it")?.to_owned()
        }
    };
    let name = package.rsplit('/').next().unwrap_or(package);
    let mut response = get(&client, format!("{registry}/{package}/-/{name}-{version}.tgz")).await?;

    let mut file = tokio::fs::File::from_std(tempfile::tempfile_in(scratch)?);
    let mut progress = Progress::start(label, response.content_length());
    let mut hash = Sha512::new();
    while let Some(chunk) =
        response.chunk().await.map_err(reqwest::Error::without_url).context("the download broke off; try again")?
    {
        ensure!(progress.add(chunk.len()) <= MAX_TARBALL_BYTES, "its package is larger than 2 GiB");
        hash.update(&chunk);
        file.write_all(&chunk).await.with_context(|| format!("cannot write in {}", scratch.display()))?;
    }
    file.flush().await.with_context(|| format!("cannot write in {}", scratch.display()))?;
    let actual = format!("sha512-{}", BASE64_STANDARD.encode(hash.finalize()));
    ensure!(
        expected.split_whitespace().any(|expected| expected == actual),
        "the download does not match its checksum, so nothing was installed; try again, or try another registry"
    );
    Ok(file.into_std().await)
}

/// A registry's address may hold a password, so errors name only its host.
async fn get(client: &reqwest::Client, url: String) -> anyhow::Result<reqwest::Response> {
    let url = reqwest::Url::parse(&url).context("NPM_CONFIG_REGISTRY is not a URL")?;
    let host = url.host_str().unwrap_or_default().to_owned();
    let response = client.get(url).send().await.map_err(reqwest::Error::without_url).with_context(|| {
        format!("cannot reach the npm registry at {host} (set NPM_CONFIG_REGISTRY to a mirror, or the agent's `path`)")
    })?;
    let status = response.status();
    ensure!(status != reqwest::StatusCode::NOT_FOUND, "the npm registry at {host} has no such version");
    ensure!(status.is_success(), "the npm registry at {host} answered {status}");
    Ok(response)
}

/// Unpacks a package into `scratch`, and gives the path of its directory `root`.
pub fn unpack(mut tarball: File, root: &str, scratch: &Path) -> anyhow::Result<PathBuf> {
    fs::create_dir_all(scratch)?;
    tarball.rewind()?;
    tar::Archive::new(flate2::bufread::GzDecoder::new(BufReader::with_capacity(1 << 16, tarball))).unpack(scratch)?;
    Ok(scratch.join("package").join(root))
}
