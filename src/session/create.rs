//! Making a session before it has a turn.

use std::path::PathBuf;
use std::sync::Arc;

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::money::Usd;
use moorage_protocol::turn::{Message, Settings};
use serde_json::Value;
use tokio::sync::oneshot;

use super::machine::Input;
use super::task::UnstoredSession;
use super::{NewOverlay, RunnerAccess, RunnerGuard, SendOptions, Sessions, repos};
use crate::access::Caller;
use crate::config::{Author, Choice, Environment, Profile, Repo};
use crate::id::SessionId;
use crate::mcp::Pass;
use crate::name::Name;
use crate::sandbox::Workspace;
use crate::store::{Budget, SessionRecord, SessionSpec};

/// For a profile that has no names of its own.
const NAMES: &[&str] = &["alba", "boris", "cleo", "dex", "edda", "finn", "gia", "hal"];

/// Whether a session has an agent.
#[derive(Debug, Default)]
pub enum SessionKind {
    #[default]
    Agent,
    /// It has no agent, only its profile's environment, perhaps with another of the gateway's images.
    Agentless { image: Option<String> },
    /// It has no agent, and the request describes its environment.
    Custom(Box<Environment>),
}

#[derive(Debug, Default)]
pub struct NewSession {
    pub kind: SessionKind,
    pub profile: Option<String>,
    pub name: Option<Name>,
    /// Whether to take a name from the profile's pool if none is given.
    pub auto_name: bool,
    pub model: Option<String>,
    /// Those of the turns that `prompt` and later messages start.
    pub settings: Settings,
    /// A first turn, run in the background.
    pub prompt: Option<String>,
    pub issue: Option<String>,
    /// How many of its delegates may work at once. With 0 it has no tools for them.
    pub max_delegates: Option<u32>,
    pub workspace: Option<PathBuf>,
    pub repos: Vec<Repo>,
    pub author: Option<Author>,
    pub overlay: NewOverlay,
    pub metadata: Option<Value>,
    /// The cap of its budget.
    pub budget: Option<Usd>,
    /// The name of a [`Pass`], with which a session with no agent may have any path of the host.
    pub pass: Option<String>,
}

impl Sessions {
    /// Makes a session and waits for its sandbox. If that cannot start, nothing is left.
    pub async fn create(&self, caller: &Caller, new: NewSession) -> Result<SessionId, Failure> {
        super::messages::check_settings(&new.settings)?;
        let environment = self.environment(caller, &new)?;
        let choice = match environment.clone() {
            Some(environment) => self.without_agent(environment)?,
            None => self.choice(caller, new.profile.as_deref(), new.model.as_deref())?,
        };
        let is_from_command =
            environment.is_some() && new.pass.as_ref().is_some_and(|pass| Pass::redeem(&self.services.data_dir, pass));
        if !is_from_command && matches!(new.kind, SessionKind::Custom(_)) {
            let message =
                "Only `moorage mcp`, run with the gateway's data directory, may describe a sandbox in a request.";
            return Err(Failure::new(Code::PermissionDenied, message).at("environment"));
        }
        super::delegates::check_limit(&self.config(), &choice.profile, new.max_delegates)?;
        let mut spec = SessionSpec {
            model: choice.model.clone(),
            settings: new.settings,
            workspace: new.workspace.map(|path| self.workspace(caller, path, is_from_command)).transpose()?,
            environment,
            issue: new.issue,
            max_delegates: new.max_delegates,
            author: new.author,
            ends_with_command: is_from_command,
            ..SessionSpec::default()
        };
        if new.overlay.prewarmed.is_some() && (spec.workspace.is_some() || !new.repos.is_empty()) {
            return Err(Failure::invalid("environment_id", "A prewarmed environment has its workspace already."));
        }
        let overlay = self.plan_overlay(caller, &choice.profile, new.overlay).await?;
        let profile = overlay.add_to(&mut spec, &choice.profile);
        repos::choose(&self.config(), caller, &profile, new.repos, &mut spec)?;
        let template = SessionRecord {
            metadata: new.metadata,
            budget: Budget { cap: new.budget.map(|cap| cap.check_cap("budget")).transpose()?, spent: Usd::default() },
            ..SessionRecord::new(caller.id().clone(), &choice.profile.name, spec)
        };
        let (sessions, caller) = (self.clone(), caller.clone());
        self.run_to_end(async move {
            let (id, runner) = loop {
                let mut record = SessionRecord { id: SessionId::random(), ..template.clone() };
                let picks_name = new.name.is_none() && new.auto_name;
                if let Some(name) = new.name.clone() {
                    record.set_name(name);
                } else if picks_name {
                    record.set_name(sessions.free_name(&record, &choice.profile).await?);
                }
                let mut session = sessions.plan_session(record, &caller)?;
                overlay.prepare(&mut session);
                let id = session.record.id.clone();
                match sessions.store_session(session, caller.clone(), Some(RunnerAccess::Wake)).await {
                    // Another request has picked the same name at the same time.
                    Err(failure) if failure.code == Code::NameTaken && picks_name => {}
                    started => break (id.clone(), sessions.delete_if_failed(&id, started).await?),
                }
            };
            sessions.delete_if_failed(&id, overlay.finish(&sessions, &id, runner.as_ref()).await).await?;
            let ready = match new.prompt.filter(|prompt| !prompt.trim().is_empty()) {
                Some(prompt) => {
                    let (session, prompt) = (SessionRecord { id: id.clone(), ..template }, vec![Message::user(prompt)]);
                    sessions.send_message(&caller, &session, prompt, SendOptions::default()).await.map(drop)
                }
                None => sessions.call(&id, Input::Flush).await,
            };
            sessions.delete_if_failed(&id, ready).await.map(|()| id)
        })
        .await
    }

    /// Makes the session of a `moorage mcp` command, and waits for its sandbox. It stays on record if that cannot start.
    pub async fn create_for_command(&self, record: SessionRecord) -> Result<RunnerGuard, Failure> {
        let (id, owner) = (record.id.clone(), self.services.keys.holder(&record.key_id).await?);
        let session = UnstoredSession::new(SessionRecord { holder: self.services.holder, ..record });
        let runner = self.store_session(session, owner, Some(RunnerAccess::Run)).await?;
        self.call(&id, Input::Flush).await?;
        Ok(runner.ok_or(moorage_link::Error::Down)?)
    }

    /// Stores a session that has no turn, and waits for its runner if there is an `access`.
    pub(super) async fn store_session(
        &self,
        session: UnstoredSession,
        owner: Caller,
        access: Option<RunnerAccess>,
    ) -> Result<Option<RunnerGuard>, Failure> {
        let id = session.record.id.clone();
        let (responder, answer) = oneshot::channel();
        self.launch(session, owner, Input::Create(access, responder));
        self.answer(&id, answer).await?
    }

    pub async fn delete_if_failed<T>(&self, id: &SessionId, result: Result<T, Failure>) -> Result<T, Failure> {
        if result.is_err() {
            // The session may never have been stored, and any other failure has been logged.
            let _ = self.delete(id).await;
        }
        result
    }

    pub(super) fn choice(
        &self,
        caller: &Caller,
        profile: Option<&str>,
        model: Option<&str>,
    ) -> Result<Choice, Failure> {
        let config = self.config();
        let default = caller.default_profile(&config);
        let named = profile.unwrap_or(&default);
        let choice = config.resolve(named).map_err(|_| {
            let choices = config.profile_names();
            let message = format!("There is no profile `{named:.100}`. There are: {choices}.");
            Failure::new(Code::ModelNotFound, message).at("profile")
        })?;
        let choice = Choice::new(choice.profile, model.or(choice.model.as_deref()))?;
        caller.check_profile(&choice.profile.name)?;
        choice.profile.check_key()?;
        Ok(choice)
    }

    /// What a session with no agent is made of. Only the admin may ask for one.
    fn environment(&self, caller: &Caller, new: &NewSession) -> Result<Option<Environment>, Failure> {
        let environment = match &new.kind {
            SessionKind::Agent => return Ok(None),
            SessionKind::Agentless { image } => self.config().environment(new.profile.as_deref(), image.as_deref()),
            SessionKind::Custom(environment) => Ok(Environment::clone(environment)),
        };
        caller.check_admin()?;
        if new.model.is_some() || new.prompt.is_some() {
            return Err(Failure::invalid("agent", "A session with no agent takes no `model` and no `prompt`."));
        }
        environment.map(Some).map_err(|cause| Failure::invalid("image", format!("In the gateway's config, {cause}.")))
    }

    fn without_agent(&self, environment: Environment) -> Result<Choice, Failure> {
        let invalid = |cause| Failure::invalid("environment", cause);
        let profile = environment.into_profile(&self.config()).map_err(invalid)?;
        let checked = self.services.backend.check(profile.image.as_ref(), &profile.limits, &profile.mounts);
        checked
            .map_err(|error| invalid(format!("This cannot run on {}: {error:#}", self.services.backend.describe())))?;
        Choice::new(Arc::new(profile), None)
    }

    fn workspace(&self, caller: &Caller, path: PathBuf, anywhere: bool) -> Result<Workspace, Failure> {
        let mut roots = caller.workspace_roots(&self.config().sessions.workspace_roots);
        if anywhere && path.is_absolute() {
            roots = vec![path.clone()];
        }
        if roots.is_empty() {
            let remedy =
                if caller.is_admin() { "Set `workspace_roots` under [sessions]." } else { "It was granted no root." };
            return Err(Failure::new(Code::PermissionDenied, format!("This key may not name a workspace. {remedy}"))
                .at("workspace"));
        }
        Workspace::resolve(&roots, &path, &self.services.data_dir)
            .map_err(|error| Failure::invalid("workspace", format!("{error:#}")))
    }

    /// Tries the profile's names in turn, and then the same with a number that is all but sure to be free.
    pub(super) async fn free_name(&self, session: &SessionRecord, profile: &Profile) -> Result<Name, Failure> {
        let own: Vec<&str> = profile.names.iter().map(String::as_str).collect();
        let names = if own.is_empty() { NAMES } else { &own };
        let numbered = (2..10).flat_map(|round| names.iter().map(move |name| format!("{name}-{round}")));
        let candidates: Vec<String> = names.iter().map(|&name| name.to_owned()).chain(numbered).collect();
        for name in candidates {
            let name = Name::parse(&format!("{}-{name}", profile.name))?;
            if self.store().sessions_named(name.as_str(), Some(&session.key_id)).await?.is_empty() {
                return Ok(name);
            }
        }
        Name::parse(&format!("{}-{}-{:.8}", profile.name, names[0], session.id.digits()))
    }
}
