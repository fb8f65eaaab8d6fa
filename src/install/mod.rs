//! Agents' programs: installed once into the data directory from their makers' npm packages, or named by the user.

mod catalog;
mod npm;
mod progress;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use crate::config;
use crate::link::place;
use catalog::Entry;

/// An agent that is ready to be shown to a sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Installed {
    /// What to mount at [`place::AGENT`].
    pub mount: PathBuf,
    /// The program's path inside the sandbox.
    pub program: String,
}

/// The agents that have a program to install.
pub fn agents() -> impl Iterator<Item = &'static str> {
    catalog::ALL.iter().map(|entry| entry.agent)
}

/// The version that is installed unless the settings name another.
pub fn pinned(agent: &str) -> Option<&'static str> {
    catalog::entry(agent).ok().map(|entry| entry.version)
}

/// Looks for an agent without installing it. A `path` that leads to no program is an error.
pub fn find(agent: &str, settings: &config::Agent, data_dir: &Path) -> anyhow::Result<Option<Installed>> {
    let entry = catalog::entry(agent)?;
    if let Some(path) = &settings.path {
        let found = users_own(entry, path);
        return found.map(Some).with_context(|| format!("[agents.{agent}] path = {path:?} is not usable"));
    }
    let dir = data_dir.join("agents").join(entry.agent).join(version(entry, settings)?);
    Ok(dir.join(entry.program).is_file().then(|| in_directory(entry, dir)))
}

/// Finds an agent, after installing it if need be. An installation goes on when its caller is cancelled.
pub async fn ensure(agent: &str, settings: &config::Agent, data_dir: &Path) -> anyhow::Result<Installed> {
    if let Some(installed) = find(agent, settings, data_dir)? {
        return Ok(installed);
    }
    let entry = catalog::entry(agent)?;
    let version = version(entry, settings)?.to_owned();
    let failure = format!("cannot install {agent} {version}");
    let versions = data_dir.join("agents").join(entry.agent);
    tokio::spawn(install(entry, version, versions, npm::registry())).await?.context(failure)
}

async fn install(entry: &Entry, version: String, versions: PathBuf, registry: String) -> anyhow::Result<Installed> {
    // Waiting here takes no thread, as waiting for the file's lock does.
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    fs::create_dir_all(&versions).with_context(|| format!("cannot create {}", versions.display()))?;
    let lock = File::create(versions.join(".lock"))?;
    let _lock = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;

    let dir = versions.join(&version);
    if !dir.join(entry.program).is_file() {
        let package = entry.package()?;
        let integrity = (version == entry.version).then_some(package.integrity);
        let label = format!("{} {version}", entry.agent);
        let tarball = npm::download(&registry, package.name, &version, integrity, &versions, label).await?;
        let (program, dir) = (entry.program, dir.clone());
        tokio::task::spawn_blocking(move || npm::unpack(tarball, program, &dir)).await??;
    }
    Ok(in_directory(entry, dir))
}

fn version<'a>(entry: &Entry, settings: &'a config::Agent) -> anyhow::Result<&'a str> {
    let version = settings.version.as_deref().map_or(entry.version, |version| version.trim().trim_start_matches('v'));
    ensure!(
        version.starts_with(|c: char| c.is_ascii_digit())
            && version.chars().all(|c| c.is_ascii_alphanumeric() || ".-+".contains(c)),
        "[agents.{}] version = {version:?} is not an exact version such as {:?}",
        entry.agent,
        entry.version
    );
    Ok(version)
}

fn in_directory(entry: &Entry, dir: PathBuf) -> Installed {
    Installed { mount: dir, program: format!("{}/{}", place::AGENT, entry.program) }
}

/// A program is mounted alone, since what lies beside it may be private.
fn users_own(entry: &Entry, path: &Path) -> anyhow::Result<Installed> {
    let path = path.canonicalize()?;
    let program = if path.is_dir() { path.join(entry.program) } else { path.clone() };
    let runs = fs::metadata(&program).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    ensure!(runs, "{program:?} is not an executable file");
    Ok(if path.is_dir() { in_directory(entry, path) } else { Installed { mount: path, program: place::AGENT.into() } })
}
