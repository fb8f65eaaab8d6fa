//! Reading the config file, so that each mistake is reported with its line.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::mistake::{Fault, Mistake};
use super::{
    Agent, Config, Database, Env, Image, Profile, Remote, Sandbox, Secret, Sessions, Webhooks, profile, provider, roles,
};

const LISTEN: &str = "127.0.0.1:8420";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    listen: Option<String>,
    public_url: Option<String>,
    cors_origins: Vec<String>,
    default_profile: Option<String>,
    database: Option<String>,
    secrets: BTreeMap<String, toml::Value>,
    storage: Option<String>,
    s3: super::storage::S3,
    sandbox: Sandbox,
    sessions: Sessions,
    webhooks: Webhooks,
    replica: super::Replica,
    providers: BTreeMap<String, provider::Written>,
    remotes: BTreeMap<String, Remote>,
    agents: BTreeMap<String, Agent>,
    images: BTreeMap<String, Image>,
    profiles: BTreeMap<String, profile::Written>,
}

/// Makes the file's paths absolute.
pub(super) struct Paths<'a> {
    dir: &'a Path,
    home: Option<String>,
}

impl Default for Paths<'_> {
    fn default() -> Self {
        Self { dir: Path::new("/"), home: None }
    }
}

impl Paths<'_> {
    pub(super) fn settle(&self, path: &mut PathBuf) {
        *path = match (path.strip_prefix("~"), &self.home) {
            (Ok(rest), Some(home)) => Path::new(home).join(rest),
            _ => self.dir.join(&*path),
        };
    }
}

impl Config {
    /// Reads `text` as the file at `path`. The error shows the line at fault, without any key in it.
    pub fn parse(text: &str, path: &Path, env: Env) -> anyhow::Result<Self> {
        let paths = Paths { dir: path.parent().unwrap_or(path), home: env("HOME") };
        read(text, &paths, env).map_err(|mistake| mistake.report(text, path))
    }
}

fn read(text: &str, paths: &Paths, env: Env) -> Result<Config, Mistake> {
    let mut table = DeTable::parse(text).map_err(Mistake::Syntax)?;
    table.get_mut().iter_mut().try_for_each(|(_, value)| expand_value(value, env))?;
    let mut file = File::deserialize(toml::de::Deserializer::from(table)).map_err(Mistake::Value)?;

    file.sandbox.socket.iter_mut().for_each(|socket| {
        *socket = socket.strip_prefix("unix:").map_or(socket.clone(), |rest| Path::new("/").join(rest));
        paths.settle(socket);
    });
    file.sessions.workspace_roots.iter_mut().for_each(|root| paths.settle(root));
    file.webhooks.network.check().map_err(at(&["webhooks", "network"]))?;
    file.replica.settle(env).map_err(at(&["replica", "address"]))?;

    let listen = file.listen.unwrap_or_else(|| LISTEN.into());
    if listen.trim().trim_end_matches('/').rsplit_once(':').is_none_or(|(_, port)| port.parse::<u16>().is_err()) {
        return Err(at(&["listen"])("`listen` must be a host and a port, with a colon between".to_owned()));
    }
    let mut providers =
        provider::built_in(env, &env("MOORAGE_LISTEN").unwrap_or(listen.clone())).map_err(Mistake::Outside)?;
    for (name, written) in file.providers {
        let provider = written.settle(&name, providers.get(&name)).map_err(at(&["providers", &name]))?;
        providers.insert(name, Arc::new(provider));
    }

    let mut secrets = BTreeMap::new();
    for (name, table) in file.secrets {
        let secret = Secret::parse(&name, &table).map_err(at(&["secrets", &name]))?;
        secrets.insert(name, Arc::new(secret));
    }

    let mut agents = BTreeMap::new();
    for (name, mut agent) in file.agents {
        agent.check(&name).map_err(at(&["agents", &name]))?;
        agent
            .provider
            .iter()
            .try_for_each(|it| known("provider", it, &providers).map(drop))
            .map_err(at(&["agents", &name, "provider"]))?;
        agent.path.iter_mut().for_each(|path| paths.settle(path));
        agents.insert(name, agent);
    }

    let mut images = BTreeMap::new();
    for (name, mut image) in file.images {
        if image.name.is_some() == (image.dockerfile.is_some() || image.context.is_some()) {
            return Err(at(&["images", &name])(
                "an image has either a `name`, or a `dockerfile` or `context` to build".to_owned(),
            ));
        }
        image.dockerfile.iter_mut().chain(&mut image.context).for_each(|path| paths.settle(path));
        images.insert(name, image);
    }
    let default_image = file.sandbox.default_image.as_deref().map(|name| known("image", name, &images)).transpose();
    let default_image = default_image.map_err(at(&["sandbox", "default_image"]))?;

    let around = profile::Around {
        agents: &agents,
        providers: &providers,
        images: &images,
        secrets: &secrets,
        default_image,
        paths,
    };
    let profiles = settle_profiles(file.profiles, &around)?;
    if let Some(name) = &file.default_profile {
        known("profile", name, &profiles).map_err(at(&["default_profile"]))?;
    }

    let mut remotes: Vec<_> =
        file.remotes.into_iter().map(|(name, remote)| Arc::new(Remote { name, ..remote })).collect();
    remotes.sort_by_key(|remote| std::cmp::Reverse(remote.url.project().len()));

    let origin = |text: &String| match text.as_str() {
        "*" => Ok("*".to_owned()),
        url => provider::http_url(url).map(|url| url.origin().ascii_serialization()),
    };
    let base = |text: &String| provider::http_url(text).map(|url| url.as_str().trim_end_matches('/').to_owned());
    Ok(Config {
        listen,
        public_url: file.public_url.as_ref().map(base).transpose().map_err(at(&["public_url"]))?,
        cors_origins: file
            .cors_origins
            .iter()
            .map(origin)
            .collect::<Result<_, String>>()
            .map_err(at(&["cors_origins"]))?,
        default_profile: file.default_profile.unwrap_or_else(|| "claude-code".into()),
        database: file.database.as_deref().map(Database::parse).transpose().map_err(at(&["database"]))?,
        secrets,
        storage: file.s3.settle(file.storage.as_deref()).map_err(|(path, cause)| at(path)(cause))?,
        sandbox: file.sandbox,
        sessions: file.sessions,
        webhooks: file.webhooks,
        replica: file.replica,
        providers,
        agents,
        images,
        profiles,
        remotes,
    })
}

/// The file's profiles, and the built-in ones that it leaves as they are.
fn settle_profiles(
    written: BTreeMap<String, profile::Written>,
    around: &profile::Around,
) -> Result<BTreeMap<String, Arc<Profile>>, Mistake> {
    let mut built_in = roles::built_in(around.agents);
    let mut profiles = BTreeMap::new();
    for (name, written) in written {
        let base = built_in.remove(name.as_str()).unwrap_or_default();
        let profile = written.over(base).settle(&name, around).map_err(at(&["profiles", &name]))?;
        profiles.insert(name, Arc::new(Profile { is_written: true, ..profile }));
    }
    for (name, written) in built_in {
        // Only its agent's settings can keep a built-in profile from working.
        let agent = written.agent.clone().unwrap_or_else(|| "claude-code".into());
        let profile = written.settle(name, around).map_err(at(&["agents", &agent]))?;
        profiles.insert(name.to_owned(), Arc::new(profile));
    }
    for profile in profiles.values().filter(|profile| profile.is_written) {
        profile.check_aliases(&profiles).map_err(at(&["profiles", &profile.name, "aliases"]))?;
        for delegate in &profile.delegates {
            let found = known("profile", delegate, &profiles).map_err(|cause| format!("in `delegates`, {cause}"));
            found.map_err(at(&["profiles", &profile.name, "delegates"]))?;
        }
    }
    for profile in around.agents.keys().filter_map(|agent| profiles.get(agent)) {
        profile.check_aliases(&profiles).map_err(at(&["agents", &profile.name]))?;
    }
    Ok(profiles)
}

/// For `map_err`: places a cause at a setting, or a fault in its table.
fn at<F: Into<Fault>>(path: &[&str]) -> impl FnOnce(F) -> Mistake {
    move |fault| fault.into().within(path)
}

pub(super) fn listen(text: &str, env: Env) -> Result<String, Mistake> {
    let table: toml::Table = text.parse().map_err(Mistake::Syntax)?;
    expand(table.get("listen").and_then(toml::Value::as_str).unwrap_or(LISTEN), env).map_err(at(&["listen"]))
}

/// Looks up a name that the file refers to.
pub(super) fn known<'a, T>(kind: &str, name: &str, among: &'a BTreeMap<String, T>) -> Result<&'a T, String> {
    among.get(name).ok_or_else(|| match among.keys().map(String::as_str).collect::<Vec<_>>().join(", ") {
        choices if choices.is_empty() => format!("there is no {kind} `{name}`; add [{kind}s.{name}]"),
        choices => format!("there is no {kind} `{name}`; there are: {choices}"),
    })
}

fn expand_value(value: &mut Spanned<DeValue>, env: Env) -> Result<(), Mistake> {
    let span = value.span();
    match value.get_mut() {
        DeValue::String(text) => *text = expand(text, env).map_err(|cause| Mistake::At(span, cause))?.into(),
        DeValue::Array(items) => items.iter_mut().try_for_each(|item| expand_value(item, env))?,
        DeValue::Table(table) => table.iter_mut().try_for_each(|(_, item)| expand_value(item, env))?,
        // serde would take it for a table.
        DeValue::Datetime(_) => return Err(Mistake::At(span, "no setting takes a date; put text in quotes".into())),
        _ => {}
    }
    Ok(())
}

/// Replaces `${NAME}`. Any other `$` is text, as prompts have many, and `$${` stands for `${`.
fn expand(mut text: &str, env: Env) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            text = rest;
            continue;
        }
        let (name, after) = rest.split_once('}').ok_or("`${` has no closing `}`; write `$${` for the text itself")?;
        expanded.push_str(&env(name).ok_or_else(|| match name.strip_prefix(super::FILE_PREFIX) {
            Some(path) => {
                format!("cannot read {path}; it must be the absolute path of a text file that this user may read")
            }
            None => format!("the environment variable {name} is not set; set it where the gateway starts"),
        })?);
        text = after;
    }
    Ok(expanded + text)
}
