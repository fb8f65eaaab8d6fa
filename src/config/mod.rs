//! Settings and profiles.

mod agent;
mod database;
mod environment;
mod excerpt;
mod file;
mod host_sets;
mod kubernetes;
mod mistake;
#[cfg(test)]
mod mistake_tests;
mod network;
mod overlay;
mod price;
mod profile;
mod provider;
mod reload;
mod replica;
mod repos;
mod roles;
mod sandbox;
mod secret;
mod sessions;
mod settings;
mod shared;
mod storage;
#[cfg(test)]
mod tests;
mod tools;
mod webhooks;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use agent::Agent;
use anyhow::Context;
pub use database::Database;
pub use environment::Environment;
use etcetera::base_strategy::{BaseStrategy, Xdg};
pub use kubernetes::Kubernetes;
pub use network::{Host, Network};
pub use overlay::{InitialFile, Overlay, Packages, ServerCredential, SetupCommand};
pub use price::{Price, Prices};
pub use profile::{Choice, DEFAULT_APPROVAL_TIMEOUT, Profile};
pub use provider::{Credential, Provider};
pub use replica::Replica;
pub use repos::{Author, Remote, Repo, RepoUrl};
pub use sandbox::{Backend, Image, Limits, Mount, Sandbox};
pub use secret::Secret;
pub use sessions::Sessions;
pub use shared::SharedConfig;
pub use storage::Bucket;
pub use webhooks::Webhooks;

/// The gateway's settings, checked, with the built-in profiles and providers filled in.
#[derive(Debug)]
pub struct Config {
    pub listen: String,
    /// How clients reach the gateway, for the links in replies.
    pub public_url: Option<String>,
    /// The origins whose pages may call the API, or `*`.
    pub cors_origins: Vec<String>,
    pub default_profile: String,
    /// Without it, the database is a SQLite file in the data directory.
    pub database: Option<Database>,
    pub secrets: BTreeMap<String, Arc<Secret>>,
    /// `None` keeps all files in the data directory.
    pub storage: Option<Bucket>,
    pub sandbox: Sandbox,
    pub sessions: Sessions,
    pub webhooks: Webhooks,
    pub replica: Replica,
    pub providers: BTreeMap<String, Arc<Provider>>,
    pub agents: BTreeMap<String, Agent>,
    pub images: BTreeMap<String, Image>,
    pub profiles: BTreeMap<String, Arc<Profile>>,
    /// Those with longer URLs come first.
    pub remotes: Vec<Arc<Remote>>,
}

/// In `${NAME}`, this makes the rest of the name the path of a file.
const FILE_PREFIX: &str = "file:";

/// Looks up an environment variable.
pub type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Config {
    /// Reads the named file, or else the one in the usual place if it is there.
    pub fn load(named: Option<&Path>) -> anyhow::Result<Self> {
        let (text, path) = read(named)?;
        Self::parse(&text, &path, &process_env)
    }

    /// Reads the file for a command that calls no model, where the variables of providers and remotes need not be set.
    pub fn load_without_providers(named: Option<&Path>) -> anyhow::Result<Self> {
        let (text, path) = read(named)?;
        let file = text.parse::<toml::Table>().unwrap_or_default();
        let providers: String =
            ["providers", "remotes"].iter().filter_map(|key| Some(file.get(*key)?.to_string())).collect();
        // A stand-in that passes for a key and for a URL, and is never used as either.
        let unused = |name: &str| providers.contains(&format!("${{{name}}}")).then(|| "http://unset.invalid".into());
        Self::parse(&text, &path, &|name| process_env(name).or_else(|| unused(name)))
    }

    /// The remotes that a repository belongs to, the closest first.
    pub fn remotes_of(&self, url: &RepoUrl) -> impl Iterator<Item = &Arc<Remote>> {
        self.remotes.iter().filter(move |remote| remote.url.covers(url))
    }

    /// The settings of an agent's program, which need not be in the file.
    pub fn agent(&self, name: &str) -> Agent {
        self.agents.get(name).cloned().unwrap_or_default()
    }
}

/// Only the address to listen on, for commands that run where the file's other variables are not set.
pub fn listen(named: Option<&Path>) -> anyhow::Result<String> {
    let (text, path) = read(named)?;
    file::listen(&text, &process_env).map_err(|mistake| mistake.report(&text, &path))
}

/// A process keeps the environment that it started with, so a key that a reload is to change comes from a file.
fn process_env(name: &str) -> Option<String> {
    match name.strip_prefix(FILE_PREFIX).map(Path::new) {
        Some(path) if path.is_absolute() => std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned()),
        _ => std::env::var(name).ok(),
    }
}

/// The config file: the named one, or else the usual one if it is there.
pub fn find_file(named: Option<&Path>) -> Option<PathBuf> {
    let usual = || Some(Xdg::new().ok()?.config_dir().join("moorage/config.toml")).filter(|path| path.exists());
    named.map(Path::to_owned).or_else(usual)
}

/// The file's text and its absolute path. Having no file is like having an empty one.
fn read(named: Option<&Path>) -> anyhow::Result<(String, PathBuf)> {
    let Some(path) = &find_file(named) else {
        return Ok((String::new(), "/".into()));
    };
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = String::from_utf8(bytes).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|&byte| byte == b'\n').count();
        anyhow::anyhow!("{}, line {line}: this is not UTF-8; save the file with that encoding", path.display())
    })?;
    Ok((text, std::path::absolute(path)?))
}

/// The data directory: the named one, or else the usual place.
pub fn data_dir(named: Option<&Path>) -> anyhow::Result<PathBuf> {
    match named {
        Some(dir) => Ok(std::path::absolute(dir)?),
        None => Ok(Xdg::new().context("there is no home directory; pass --data-dir")?.data_dir().join("moorage")),
    }
}
