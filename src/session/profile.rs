//! What follows from a session's profile and its own spec: its sandbox, its agent, its grant and its settings.

use std::path::PathBuf;
use std::sync::Arc;

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::turn::Settings;
use moorage_protocol::wire::{Agent, Upstream};

use crate::access::Caller;
use crate::config::{Config, Network, Profile};
use crate::egress::Grant;
use crate::install::Installed;
use crate::sandbox::{self, Workspace};
use crate::store::{SessionRecord, SessionSpec, millis};

pub fn of(config: &Config, session: &SessionRecord) -> Result<Arc<Profile>, Failure> {
    without_overlay(config, session).map(|profile| with_overlay(profile, &session.spec))
}

pub fn with_overlay(profile: Arc<Profile>, spec: &SessionSpec) -> Arc<Profile> {
    spec.overlay.as_ref().map(|overlay| Arc::new(overlay.over(&profile))).unwrap_or(profile)
}

/// The hosts that a session asks to be limited to, beside the limits of its profile.
fn own_network(spec: &SessionSpec) -> Option<&Network> {
    spec.overlay.as_ref()?.network.as_ref()
}

/// Whether any of the session's tool calls wait for approval.
pub fn has_approvals(config: &Config, session: &SessionRecord) -> bool {
    session.spec.overlay.as_ref().is_some_and(|overlay| overlay.has_approvals())
        || without_overlay(config, session).is_ok_and(|profile| profile.approval_timeout.is_some())
}

fn without_overlay(config: &Config, session: &SessionRecord) -> Result<Arc<Profile>, Failure> {
    if let Some(environment) = session.spec.environment.clone() {
        return environment.into_profile(config).map(Arc::new).map_err(|cause| Failure::invalid("environment", cause));
    }
    let name = &session.profile;
    config.profiles.get(name).cloned().ok_or_else(|| {
        Failure::new(Code::ModelNotFound, format!("This session's profile `{name}` is no longer in the config file."))
    })
}

#[derive(Clone, Copy, PartialEq)]
pub enum WorkspaceKind {
    /// The session's own, in the data directory.
    Own,
    /// A directory of the host, which forks share and the user can change.
    Named,
    /// A directory of the host that the agent cannot change, so it has no checkpoints.
    ReadOnly,
}

pub fn workspace_kind(config: &Config, session: &SessionRecord) -> WorkspaceKind {
    let profile = config.profiles.get(&session.profile);
    match session.spec.workspace.is_some() || profile.is_some_and(|it| it.workspace.is_some()) {
        false => WorkspaceKind::Own,
        true if profile.is_some_and(|it| it.read_only_workspace) => WorkspaceKind::ReadOnly,
        true => WorkspaceKind::Named,
    }
}

/// Refuses a profile for a session if its agent could not be kept to the session's own environment.
pub fn check_overlay(spec: &SessionSpec, profile: &Profile) -> Result<(), Failure> {
    spec.overlay.as_ref().map_or(Ok(()), |overlay| overlay.check_driver(profile))
}

/// Whether the agent has any tool of its own.
pub fn has_own_tools(spec: &SessionSpec, profile: &Profile) -> bool {
    spec.own_tools && profile.allow_tools.as_ref().is_none_or(|tools| !tools.is_empty())
}

/// Whether the session's own workspace has yet to get its files. Its sandbox can write there, whatever its profile says.
pub fn is_being_filled(session: &SessionRecord, profile: &Profile) -> bool {
    session.status.lacks_files && session.spec.workspace.is_none() && profile.workspace.is_none()
}

pub fn sandbox(session: &SessionRecord, profile: &Profile, agent: Option<PathBuf>) -> sandbox::Spec {
    let of_profile = || profile.workspace.clone().map(|path| Workspace { root: path.clone(), path });
    sandbox::Spec {
        session: session.id.clone(),
        image: profile.image.clone(),
        workspace: session.spec.workspace.clone().or_else(of_profile),
        read_only_workspace: profile.read_only_workspace && !is_being_filled(session, profile),
        is_ephemeral: false,
        cloning: None,
        agent,
        mounts: profile.mounts.clone(),
        limits: profile.limits,
    }
}

pub fn agent(config: &Config, spec: &SessionSpec, profile: &Profile, installed: Installed) -> Agent {
    let provider = profile.provider.as_ref().map(|provider| Upstream {
        name: provider.name.clone(),
        protocol: provider.protocol,
        tools: profile.provider_tools,
        is_keyless: provider.is_keyless(),
        context_window: provider.context_window,
        max_output_tokens: provider.max_output_tokens,
        patience_ms: millis(config.sessions.provider_patience).unsigned_abs(),
        idle_timeout_ms: millis(provider.idle_timeout).unsigned_abs(),
    });
    Agent {
        driver: profile.driver,
        program: installed.program,
        arguments: config.agent(&profile.agent).command.into_iter().skip(1).collect(),
        provider,
        allow_tools: if spec.own_tools { profile.allow_tools.clone() } else { Some(Vec::new()) },
        deny_tools: profile.deny_tools.clone(),
        // The supervisor reads them.
        files: Arc::default(),
        env: super::repos::variables(spec).into_iter().chain(profile.env.clone()).collect(),
        approval_ms: profile.approval_timeout.map(|time| millis(time).unsigned_abs()),
        transport: profile.transport,
        settings: Settings::default(),
        mcp: if spec.own_tools { profile.servers() } else { Default::default() },
        delegation_tools: super::delegates::tools(config, spec, profile),
        mcp_rules: spec.overlay.as_ref().map(|overlay| overlay.mcp_rules.clone()).unwrap_or_default(),
        // The supervisor adds them, with the sandbox's certificate authority.
        secrets: None,
        // Someone else's container keeps the network that its owner has given it.
        proxy: !spec.is_attached,
        offline: matches!(profile.network, Network::None),
    }
}

pub fn grant(config: &Config, session: &SessionRecord, profile: &Profile, owner: Option<Caller>) -> Grant {
    Grant {
        git: super::repos::grant(config, session, &session.status.files.repos, profile, owner.as_ref()),
        owner,
        provider: profile.provider.clone(),
        provider_tools: profile.provider_tools,
        secrets: profile.secrets.clone(),
        network: profile.network.clone(),
        own_network: own_network(&session.spec).cloned(),
        setup_remedy: None,
    }
}

/// A client's settings, with the model and the system text that the session adds.
pub fn settings(spec: &SessionSpec, profile: &Profile, model: Option<&String>, requested: &Settings) -> Settings {
    let issue = spec.issue.as_ref().map(|issue| format!("You are working on this issue: {issue}"));
    // Most programs hide a proxy's reason for refusing HTTPS.
    let network = own_network(spec).filter(|own| **own != Network::Audit).unwrap_or(&profile.network);
    let network = network.listing().map(|hosts| {
        format!("This sandbox reaches only these hosts, through the proxy in HTTPS_PROXY. Others get 403: {hosts}")
    });
    let can_write = profile.provider.is_some() && has_own_tools(spec, profile) && !profile.read_only_workspace;
    let outputs =
        "To give the user a file to download, write it to /workspace/outputs/. A link is added to your reply.";
    let system = [
        profile.prompt.as_str(),
        &super::repos::describe(spec, profile),
        issue.as_deref().unwrap_or_default(),
        network.as_deref().unwrap_or_default(),
        if can_write { outputs } else { "" },
        &super::secrets::system_text(spec, profile),
        &requested.system,
    ];
    Settings {
        system: system.into_iter().filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n"),
        model: model.or(spec.model.as_ref()).or(profile.model.as_ref()).cloned(),
        ..requested.clone()
    }
}

/// The settings of a turn that no client has asked for.
pub fn default_settings(spec: &SessionSpec, profile: &Profile) -> Settings {
    settings(spec, profile, None, &Settings::default())
}
