//! Trying the back end, each agent and each profile in a real sandbox.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use moorage_link::RunnerClient;
use moorage_protocol::mcp::Server;
use moorage_protocol::wire::Exec;

use super::{Report, Status};
use crate::config::{Config, Image, Limits, Mount, Profile};
use crate::id::SessionId;
use crate::install::{self, Installed};
use crate::sandbox::{self, Backend, Sandbox, Spec, Workspace};

/// How long a runner and an agent may take to answer.
const PATIENCE: Duration = Duration::from_secs(60);
/// Its own exit code tells a missing program from an image that has no shell to ask.
const FIND_PROGRAM: &str = r#"PATH=${2:+$2:}$PATH; command -v "$1" || exit 3"#;

/// A sandbox, and what to look for in it.
#[derive(Clone, Default, PartialEq)]
struct Trial {
    image: Option<Image>,
    workspace: Option<PathBuf>,
    mounts: Vec<Mount>,
    limits: Limits,
    agent: Option<PathBuf>,
    /// A built-in agent's program, which is asked for its version.
    program: Option<String>,
    /// Programs that must be there, each after the setting that names it.
    commands: Vec<(String, String)>,
    /// The profile's own `PATH`.
    path: String,
}

/// Most profiles differ only in their prompts, so each distinct trial runs once.
struct Trials {
    backend: Arc<dyn Backend>,
    done: Vec<(Trial, Result<String, String>)>,
}

pub async fn check(report: &mut Report, config: &Config, data_dir: &Path) {
    let default = config.profiles.get(&config.default_profile);
    let Some(backend) = report.passes("sandbox", sandbox::open(&config.sandbox, data_dir).await) else { return };
    let mut trials = Trials { backend: backend.clone(), done: Vec::new() };
    let bare = Trial { image: default.and_then(|profile| profile.image.clone()), ..Trial::default() };
    let started = trials.run(bare.clone()).await.with_context(|| backend.describe());
    let works = started.is_ok();
    report.outcome("sandbox", started.map(|_| format!("one started on {}", backend.describe())));
    let limits = default.map(|profile| profile.limits).unwrap_or_default();
    for (key, detail) in sandbox::describe_limits(&backend.confinement(&limits)) {
        report.add(&format!("limit {key}"), Status::Ok, detail);
    }
    let roots = sandbox::check_workspace_roots(&*backend, &config.sessions.workspace_roots, data_dir);
    report.passes("workspace_roots", roots);

    for agent in install::agents() {
        let name = format!("agent {agent}");
        match report.passes(&name, install::find(agent, &config.agent(agent), data_dir)) {
            Some(Some(Installed { mount, program })) if works => {
                report.outcome(&name, trials.run(Trial { agent: mount, program, ..bare.clone() }).await);
            }
            Some(Some(_)) => report.add(&name, Status::Note, "installed, but there is no sandbox to try it in"),
            Some(None) => {
                let detail = format!("not installed; its first turn does that, or run `moorage install {agent}`");
                report.add(&name, Status::Note, detail);
            }
            None => {}
        }
    }
    for profile in config.profiles.values() {
        let name = format!("profile {}", profile.name);
        let planned = sandbox::check_profile(&*backend, profile, data_dir)
            .and_then(|()| crate::profile_files::read(config, profile))
            .and_then(|_| Trial::of(profile, config, data_dir));
        let tried = match planned {
            Ok(_) if !works => continue,
            Ok((trial, summary)) => trials.run(trial).await.map(|_| summary),
            Err(error) => Err(error),
        };
        let cure = format!("Correct that, or the setting for it under [profiles.{}].", profile.name);
        report.outcome(&name, tried.map_err(|error| anyhow!("{error:#}\n{cure}")));
    }
}

impl Trial {
    /// Also returns what its success would show.
    fn of(profile: &Profile, config: &Config, data_dir: &Path) -> anyhow::Result<(Self, String)> {
        let settings = config.agent(&profile.agent);
        let installed = install::find(&profile.agent, &settings, data_dir)?;
        let mut summary = match &installed {
            Some(_) => format!("its sandbox starts with {}", profile.agent),
            None => format!("its sandbox starts; {} is not installed yet", profile.agent),
        };
        let (agent, mut program) = installed.map_or((None, None), |it| (it.mount, it.program));
        let mut commands = Vec::new();
        // An agent of the user's own may not know `--version`.
        if let Some(own) = program.take_if(|_| settings.protocol.is_some()) {
            commands.push((format!("[agents.{}]", profile.agent), own));
        }
        for (name, server) in profile.servers().iter() {
            if let Server::Program(server) = server
                && server.cwd.is_none()
                && !server.env.contains_key("PATH")
            {
                commands.push((format!("the MCP server `{name}`"), server.command.clone()));
            }
        }
        // They may bring those programs.
        if !profile.repos.is_empty() || !profile.setup.is_empty() {
            commands.clear();
            summary.push_str("; its `repos` and `setup` were not tried");
        }
        let trial = Self {
            image: profile.image.clone(),
            workspace: profile.workspace.clone(),
            mounts: profile.mounts.clone(),
            limits: profile.limits,
            agent,
            program,
            commands,
            path: profile.env.get("PATH").cloned().unwrap_or_default(),
        };
        Ok((trial, summary))
    }

    async fn run(&self, backend: &dyn Backend) -> anyhow::Result<String> {
        let spec = Spec {
            session: SessionId::random(),
            image: self.image.clone(),
            workspace: self.workspace.clone().map(|path| Workspace { root: path.clone(), path }),
            // A check must change nothing of the user's.
            read_only_workspace: self.workspace.is_some(),
            is_ephemeral: false,
            cloning: None,
            agent: self.agent.clone(),
            mounts: self.mounts.clone(),
            limits: self.limits,
        };
        let tried = async {
            let sandbox = backend.start(&spec).await?;
            let answer = tokio::time::timeout(PATIENCE, self.look_inside(&*sandbox)).await;
            sandbox.stop().await?;
            answer.context("the sandbox gives no answer; check the machine's load and free memory")?
        };
        let tried = tried.await;
        let erased = backend.erase(&spec.session).await;
        tried.and_then(|version| erased.map(|()| version))
    }

    /// Returns the agent's version.
    async fn look_inside(&self, sandbox: &dyn Sandbox) -> anyhow::Result<String> {
        let stream = tokio::select! {
            stream = sandbox.accept() => stream?,
            exit = sandbox.exited() => bail!("the sandbox {}", exit.reason),
        };
        let link = RunnerClient::new(stream, axum::Router::new());
        let exec = async |words: &[&str]| {
            link.exec(&Exec { command: words.iter().map(|&word| word.to_owned()).collect(), ..Exec::default() }).await
        };
        for (setting, command) in &self.commands {
            let found = exec(&["sh", "-c", FIND_PROGRAM, "sh", command.as_str(), self.path.as_str()]).await?;
            ensure!(
                found.exit_code != 3,
                "the sandbox has no program `{command}` for {setting}; correct its `command`, or put the program in \
                 the image or in a mount"
            );
        }
        let Some(program) = &self.program else { return Ok(String::new()) };
        let done = exec(&[program.as_str(), "--version"]).await?;
        let said = sandbox::last_lines((done.stdout + &done.stderr).as_bytes());
        ensure!(
            done.exit_code == 0,
            "the agent does not run in the sandbox; it must be a native program, in an image with glibc: {said}"
        );
        Ok(said)
    }
}

impl Trials {
    async fn run(&mut self, trial: Trial) -> anyhow::Result<String> {
        if let Some((_, outcome)) = self.done.iter().find(|(done, _)| *done == trial) {
            return outcome.clone().map_err(anyhow::Error::msg);
        }
        let outcome = Box::pin(trial.run(&*self.backend)).await.map_err(|error| format!("{error:#}"));
        self.done.push((trial, outcome.clone()));
        outcome.map_err(anyhow::Error::msg)
    }
}
