//! Profiles, and the model names that choose them.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use moorage_protocol::catalog::Driver;
use moorage_protocol::delegation;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::mcp::Servers;
use moorage_protocol::wire::Transport;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::agent::Facts;
use super::file::{Paths, known};
use super::mistake::Fault;
use super::tools::ToolNames;
use super::{Agent, Author, Config, Image, Limits, Mount, Network, Provider, Repo, Secret};
use crate::name::Name;

pub const DEFAULT_APPROVAL_TIMEOUT: Duration = Duration::from_mins(10);

/// An agent with its model, prompt, tools and sandbox.
#[derive(Clone, Debug)]
pub struct Profile {
    pub name: String,
    /// Whether the config file has a table for it.
    pub is_written: bool,
    pub agent: String,
    pub driver: Driver,
    /// None for an agent that calls no model.
    pub provider: Option<Arc<Provider>>,
    /// Whether the provider may search or fetch for the agent.
    pub provider_tools: bool,
    pub model: Option<String>,
    pub prompt: String,
    /// A file that the agent gets as its user's own instructions.
    pub instructions: Option<PathBuf>,
    /// A directory with a directory for each skill.
    pub skills: Option<PathBuf>,
    pub allow_tools: Option<Vec<String>>,
    pub deny_tools: Vec<String>,
    /// If its tool calls need approval, how long each waits for it.
    pub approval_timeout: Option<Duration>,
    pub transport: Transport,
    /// How many started, never used sessions to keep ready at least; none leaves that to the gateway.
    pub warm: Option<u8>,
    /// How many it may keep after bursts of requests.
    pub max_warm: Option<u8>,
    pub image: Option<Image>,
    pub workspace: Option<PathBuf>,
    pub read_only_workspace: bool,
    pub repos: Vec<Repo>,
    pub author: Option<Author>,
    /// Commands that run in a new workspace, after the clone.
    pub setup: Vec<String>,
    /// What those commands may reach, in place of `network`.
    pub setup_network: Option<Network>,
    pub mounts: Vec<Mount>,
    pub env: BTreeMap<String, String>,
    pub secrets: Vec<Arc<Secret>>,
    pub limits: Limits,
    /// Beside those of the image; [`Self::servers`] has both.
    pub mcp: Servers,
    pub network: Network,
    /// The profiles of which its agent may start sessions.
    pub delegates: Vec<String>,
    /// The names that its sessions get after `PROFILE-`.
    pub names: Vec<String>,
    pub aliases: Vec<String>,
}

/// What a request's `model` stands for.
#[derive(Clone, Debug)]
pub struct Choice {
    pub profile: Arc<Profile>,
    /// The part after the slash.
    pub model: Option<String>,
}

/// `[profiles.X]`
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Written {
    pub agent: Option<String>,
    pub provider: Option<String>,
    pub provider_tools: bool,
    pub model: Option<String>,
    pub prompt: String,
    pub instructions: Option<PathBuf>,
    pub skills: Option<PathBuf>,
    pub allow_tools: Option<Vec<String>>,
    pub deny_tools: Vec<String>,
    pub approvals: Approvals,
    #[serde(deserialize_with = "some_time")]
    pub approval_timeout: Option<Duration>,
    pub transport: Transport,
    pub warm: Option<u8>,
    pub max_warm: Option<u8>,
    pub image: Option<String>,
    pub workspace: Option<PathBuf>,
    pub read_only_workspace: bool,
    pub repos: Vec<Repo>,
    pub author: Option<Author>,
    pub setup: Vec<String>,
    pub setup_network: Option<Network>,
    pub mounts: Vec<Mount>,
    pub env: BTreeMap<String, String>,
    pub secrets: Vec<String>,
    #[serde(deserialize_with = "size")]
    pub memory: Option<u64>,
    pub cpus: Option<f64>,
    pub pids: Option<NonZeroU32>,
    #[serde(deserialize_with = "size")]
    pub disk: Option<u64>,
    pub mcp: Servers,
    pub network: Network,
    pub delegates: Option<Vec<String>>,
    pub names: Option<Vec<String>>,
    pub aliases: Vec<String>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum Approvals {
    /// The sandbox is the guard, and tools run unasked.
    #[default]
    #[serde(alias = "auto", alias = "never", alias = "allow")]
    None,
    Ask,
}

/// The rest of the file, which a profile refers to.
pub(super) struct Around<'a> {
    pub agents: &'a BTreeMap<String, Agent>,
    pub providers: &'a BTreeMap<String, Arc<Provider>>,
    pub images: &'a BTreeMap<String, Image>,
    pub secrets: &'a BTreeMap<String, Arc<Secret>>,
    pub default_image: Option<&'a Image>,
    pub paths: &'a Paths<'a>,
}

impl Written {
    /// Adjusts a built-in profile. It can be made stricter, never looser.
    pub(super) fn over(self, base: Self) -> Self {
        // A role's model is one of Claude Code's names.
        let model = self.model.or(base.model.filter(|_| self.agent.as_deref().is_none_or(|it| it == "claude-code")));
        Self {
            agent: self.agent.or(base.agent),
            model,
            prompt: format!("{}\n\n{}", base.prompt, self.prompt).trim().to_owned(),
            allow_tools: base.allow_tools.or(self.allow_tools),
            deny_tools: [base.deny_tools, self.deny_tools].concat(),
            read_only_workspace: self.read_only_workspace || base.read_only_workspace,
            delegates: self.delegates.or(base.delegates),
            names: self.names.or(base.names),
            ..self
        }
    }

    pub(super) fn settle(mut self, name: &str, around: &Around) -> Result<Profile, Fault> {
        Name::parse(name).map_err(|failure| format!("a profile's name is like a session's. {failure}"))?;
        let agent = self.agent.unwrap_or_else(|| "claude-code".into());
        let facts = Facts::of(&agent, around.agents).map_err(Fault::of("agent"))?;
        let driver = facts.driver;
        let asks = self.approvals == Approvals::Ask;
        if driver != Driver::ClaudeCode && self.transport == Transport::Pipes {
            return Err(Fault::new("transport", "only the agent `claude-code` has a choice of `transport`"));
        }
        if driver == Driver::Shell && (self.instructions.is_some() || self.skills.is_some()) {
            return Err(Fault::new("agent", "the agent `shell` has no model to read `instructions` or `skills`"));
        }
        self.instructions.iter_mut().chain(&mut self.skills).for_each(|path| around.paths.settle(path));
        let provider = facts.provider(self.provider.as_deref(), around.providers).map_err(Fault::of("provider"))?;
        let image = self
            .image
            .as_deref()
            .map(|image| known("image", image, around.images))
            .transpose()
            .map_err(Fault::of("image"))?;
        let servers = self.mcp.and(image.or(around.default_image).map(|image| &image.mcp)).map_err(Fault::of("mcp"))?;
        let delegates = self.delegates.unwrap_or_default();
        let has_delegates = !delegates.is_empty();
        if has_delegates && servers.iter().any(|(name, _)| name == delegation::SERVER) {
            return Err(Fault::new(
                "mcp",
                "the tools for its `delegates` are an MCP server of that name; rename the other one",
            ));
        }
        let tools = ToolNames { agent: &agent, tools: driver.tools(), servers: &servers, has_delegates };
        let allow_tools = self
            .allow_tools
            .as_deref()
            .map(|names| tools.allowed(names))
            .transpose()
            .map_err(Fault::of("allow_tools"))?;
        let deny_tools = tools.denied(&self.deny_tools).map_err(Fault::of("deny_tools"))?;
        if self.workspace.as_ref().is_some_and(|path| path.as_os_str().is_empty()) {
            return Err(Fault::new("workspace", "`workspace` is empty; name a directory, or remove the key"));
        }
        self.network.check().map_err(Fault::of("network"))?;
        self.setup_network.iter().try_for_each(Network::check).map_err(Fault::of("setup_network"))?;
        let repos = Repo::settle_all(self.repos).map_err(Fault::of("repos"))?;
        if repos.iter().any(|repo| repo.checkout.is_some()) {
            return Err(Fault::new("repos", "only a request can name a `checkout`"));
        }
        if !repos.is_empty() && self.workspace.is_some() {
            return Err(Fault::new("workspace", "a profile has either `repos` or a `workspace`"));
        }
        if self.cpus.is_some_and(|cpus| !(cpus.is_finite() && cpus >= 0.01)) {
            return Err(Fault::new("cpus", "`cpus` must be at least 0.01"));
        }
        if let Some(bad) = self.env.keys().find(|name| name.is_empty() || name.contains(['=', '\0'])) {
            return Err(Fault::new("env", format!("{bad:?} cannot be the name of an environment variable")));
        }
        if let Some(bad) = self.mounts.iter().find(|mount| !mount.target.is_absolute()) {
            return Err(Fault::new(
                "mounts",
                format!("a mount's target must be an absolute path, not {}", bad.target.display()),
            ));
        }
        let names = self.names.unwrap_or_default();
        for own in &names {
            Name::parse(&format!("{name}-{own}"))
                .map_err(|failure| Fault::new("names", format!("in `names`: {failure}")))?;
        }
        let sources = self.mounts.iter_mut().map(|mount| &mut mount.source);
        sources.chain(&mut self.workspace).for_each(|path| around.paths.settle(path));
        let profile = Profile {
            name: name.to_owned(),
            is_written: false,
            provider,
            agent,
            driver,
            provider_tools: self.provider_tools,
            model: self.model,
            prompt: self.prompt,
            instructions: self.instructions,
            skills: self.skills,
            allow_tools,
            deny_tools,
            approval_timeout: asks.then(|| self.approval_timeout.unwrap_or(DEFAULT_APPROVAL_TIMEOUT)),
            transport: self.transport,
            warm: self.warm,
            max_warm: self.max_warm,
            image: image.or(around.default_image).cloned(),
            workspace: self.workspace,
            read_only_workspace: self.read_only_workspace,
            repos,
            author: self.author,
            setup: self.setup,
            setup_network: self.setup_network,
            mounts: self.mounts,
            env: self.env,
            secrets: Secret::select(&self.secrets, around.secrets).map_err(Fault::of("secrets"))?,
            limits: Limits {
                memory: self.memory,
                cpus: self.cpus,
                pids: self.pids.map(NonZeroU32::get),
                disk: self.disk,
            },
            mcp: self.mcp,
            network: self.network,
            delegates,
            names,
            aliases: self.aliases,
        };
        profile.check_secrets(around.secrets)?;
        Ok(profile)
    }
}

impl Profile {
    /// The built-in `shell`, untouched by any config file.
    pub(super) fn bare_shell() -> Result<Self, String> {
        let (providers, images, paths) = (&BTreeMap::new(), &BTreeMap::new(), &Paths::default());
        let written = Written { agent: Some("shell".into()), ..Written::default() };
        written
            .settle(
                super::Environment::PROFILE,
                &Around {
                    agents: &BTreeMap::new(),
                    providers,
                    images,
                    secrets: &BTreeMap::new(),
                    default_image: None,
                    paths,
                },
            )
            .map_err(|fault| fault.cause)
    }

    /// Fails if its provider has no key.
    pub fn check_key(&self) -> Result<(), Failure> {
        self.provider.as_ref().map_or(Ok(()), |provider| provider.check_key())
    }

    fn model_names(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.name).chain(&self.aliases)
    }

    fn answers_to(&self, model: &str) -> bool {
        self.model_names().any(|name| name.eq_ignore_ascii_case(model))
    }

    pub(super) fn check_aliases(&self, others: &BTreeMap<String, Arc<Self>>) -> Result<(), String> {
        for name in self.model_names() {
            if let Some(other) = others.values().find(|other| other.name != self.name && other.answers_to(name)) {
                return Err(format!("`{name}` names both the profiles `{}` and `{}`", self.name, other.name));
            }
        }
        Ok(())
    }
}

impl Config {
    /// For a message that lists the choices.
    pub fn profile_names(&self) -> String {
        self.profiles.keys().map(String::as_str).collect::<Vec<_>>().join(", ")
    }

    /// The names and aliases of the profiles that can run with the keys at hand, the default profile first.
    pub fn models(&self) -> Vec<String> {
        let mut ready: Vec<_> = self.profiles.values().filter(|profile| profile.check_key().is_ok()).collect();
        ready.sort_by_key(|profile| profile.name != self.default_profile);
        ready.into_iter().flat_map(|profile| profile.model_names()).cloned().collect()
    }

    /// Reads `PROFILE`, `PROFILE/MODEL`, an alias, or the bare name of a Claude model.
    pub fn resolve(&self, text: &str) -> Result<Choice, Failure> {
        let text = text.trim().trim_end_matches('/');
        let find = |name: &str| self.profiles.values().find(|profile| profile.answers_to(name)).cloned();
        let lower = text.to_ascii_lowercase();
        let found = match (find(text), text.split_once('/')) {
            (Some(profile), _) => Some((profile, None)),
            (None, Some((profile, model))) => find(profile).map(|profile| (profile, Some(model))),
            (None, None) if matches!(&*lower, "sonnet" | "opus" | "haiku") || lower.starts_with("claude-") => {
                find("claude-code").map(|profile| (profile, Some(&*lower)))
            }
            (None, None) => None,
        };
        let Some((profile, model)) = found else {
            let choices = self.profile_names();
            let message =
                format!("There is no model `{text:.100}`. Use PROFILE or PROFILE/MODEL, with one of: {choices}.");
            return Err(Failure::new(Code::ModelNotFound, message).at("model"));
        };
        Choice::new(profile, model)
    }
}

impl Choice {
    pub fn new(profile: Arc<Profile>, model: Option<&str>) -> Result<Self, Failure> {
        let plain = |model: &str| {
            model.len() <= 200
                && model.starts_with(|c: char| c.is_ascii_alphanumeric())
                && model.bytes().all(|byte| byte.is_ascii_graphic())
        };
        if model.is_some_and(|model| !plain(model)) {
            let rule = "A model's name starts with a letter or digit, and is at most 200 characters without spaces.";
            return Err(Failure::invalid("model", rule));
        }
        Ok(Self { profile, model: model.map(str::to_owned) })
    }
}

fn some_time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    super::sessions::time(deserializer).map(Some)
}

fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let size = String::deserialize(deserializer).ok().and_then(|text| text.parse::<bytesize::ByteSize>().ok());
    let bytes = size.map(|size| size.as_u64()).filter(|&bytes| bytes >= 6 << 20);
    bytes.map(Some).ok_or_else(|| Error::custom("write a size of 6 MiB or more, such as \"512MiB\" or \"2GiB\""))
}
