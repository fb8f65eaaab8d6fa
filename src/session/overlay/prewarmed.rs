//! Environments by their ids, and those that are set up before there is a session for them.
//!
//! A session's environment has the digits of that session's id. A prewarmed one is a session with no turns. The session
//! that names it gets a copy of its files and takes over its id, and it is then deleted.

use moorage_protocol::failure::{Code, Failure};

use super::NewOverlay;
use crate::access::Caller;
use crate::cluster::Lock;
use crate::config::{Overlay, Profile};
use crate::id::{EnvironmentId, SessionId};
use crate::session::machine::{ForkPlan, Preparation};
use crate::session::task::UnstoredSession;
use crate::session::{NewSession, Sessions};
use crate::store::{EnvironmentRecord, SessionRecord};

pub struct FoundEnvironment {
    pub id: EnvironmentId,
    /// The session that has its files.
    pub session: SessionRecord,
    /// Whether it is prewarmed, and no session has named it yet.
    pub is_waiting: bool,
}

/// A prewarmed environment that a new session is taking. Nobody else can use it meanwhile.
pub struct Claim {
    record: EnvironmentRecord,
    source: SessionRecord,
    _lock: Lock,
}

impl Sessions {
    /// Sets an environment up, and waits for that. `request` is an `Idempotency-Key` with a digest of its request.
    pub async fn prewarm(
        &self,
        caller: &Caller,
        profile: Option<String>,
        overlay: NewOverlay,
        request: Option<(String, String)>,
    ) -> Result<FoundEnvironment, Failure> {
        let (sessions, caller) = (self.clone(), caller.clone());
        self.run_to_end(async move {
            let mut _lock = None;
            if let Some((key, _)) = &request {
                _lock = Some(sessions.cluster().lock(&format!("prewarm {} {key}", caller.id())).await?);
                if let Some(earlier) = sessions.store().environment_made_with(caller.id(), key).await? {
                    if earlier.request != request {
                        let message = "This `Idempotency-Key` was used for another environment.";
                        return Err(Failure::new(Code::IdempotencyConflict, message));
                    }
                    return sessions.load_environment(earlier).await;
                }
            }
            let session_id = sessions.create(&caller, NewSession { profile, overlay, ..NewSession::default() }).await?;
            let record =
                EnvironmentRecord { id: EnvironmentId::of(&session_id), session_id, is_attached: false, request };
            let stored = sessions.store().put_environment(caller.id(), &record).await;
            sessions.delete_if_failed(&record.session_id, stored).await?;
            sessions.load_environment(record).await
        })
        .await
    }

    /// The environments that the key has prewarmed, attached or not, oldest first.
    pub async fn prewarmed_environments(&self, caller: &Caller) -> Result<Vec<EnvironmentRecord>, Failure> {
        self.store().environments(caller.id()).await
    }

    pub async fn load_environment(&self, record: EnvironmentRecord) -> Result<FoundEnvironment, Failure> {
        Ok(FoundEnvironment {
            session: self.get(&record.session_id).await?,
            id: record.id,
            is_waiting: !record.is_attached,
        })
    }

    /// While the guard is held, the environment's files stay in the session that is returned.
    pub async fn find_environment(&self, caller: &Caller, id: &str) -> Result<(FoundEnvironment, Lock), Failure> {
        let parsed = EnvironmentId::parse(id).ok_or_else(|| not_found(id))?;
        let guard = self.cluster().lock_shared(parsed.as_str()).await?;
        let record = self.store().environment(&parsed).await?;
        let session_id = record.as_ref().map_or_else(|| parsed.session_id(), |record| record.session_id.clone());
        let session = self.store().session(&session_id).await?;
        let session = session.filter(|it| caller.sees(&it.key_id) && it.environment_id().as_ref() == Some(&parsed));
        let is_waiting = record.is_some_and(|record| !record.is_attached);
        Ok((FoundEnvironment { id: parsed, session: session.ok_or_else(|| not_found(id))?, is_waiting }, guard))
    }

    pub(super) async fn claim_environment(
        &self,
        caller: &Caller,
        profile: &Profile,
        id: &str,
    ) -> Result<Claim, Failure> {
        let invalid = |message: String| Err(Failure::invalid("environment_id", message));
        let parsed = self.find_environment(caller, id).await.map_err(|failure| failure.at("environment_id"))?.0.id;
        let _lock = self.cluster().lock(parsed.as_str()).await?;
        let Some(record) = self.store().environment(&parsed).await?.filter(|record| !record.is_attached) else {
            return invalid(format!("The environment {parsed} belongs to a session already. Make another."));
        };
        let source = self.get(&record.session_id).await?;
        if source.key_id != *caller.id() {
            return Err(not_found(id));
        }
        if source.status.turns > 0 || source.status.last.is_some() {
            return invalid(format!("The environment {parsed} has been given turns as {}. Make another.", source.id));
        }
        let is_alike = self.config().profiles.get(&source.profile).is_some_and(|own| {
            (&own.image, &own.mounts, &own.workspace, &own.repos, &own.setup)
                == (&profile.image, &profile.mounts, &profile.workspace, &profile.repos, &profile.setup)
        });
        if !is_alike {
            return invalid(format!(
                "The environment was set up for the profile `{}`, and `{}` has another image, mounts, workspace, repos \
                 or setup. Make one with that `profile`.",
                source.profile, profile.name
            ));
        }
        Ok(Claim { record, source, _lock })
    }
}

impl Claim {
    pub fn id(&self) -> EnvironmentId {
        self.record.id.clone()
    }

    pub fn overlay(&self) -> Overlay {
        self.source.spec.overlay.as_deref().cloned().unwrap_or_default()
    }

    /// Replaces the session's clone and setup with a copy.
    pub fn prepare(&self, session: &mut UnstoredSession) {
        let has_files = self.source.status.files_changed;
        let plan =
            ForkPlan { source: self.source.id.clone(), point: None, files_of_turn: None, has_files, is_shared: false };
        session.preparation = has_files.then_some(Preparation::Fork(plan));
        session.record.status.lacks_files = has_files;
        session.record.status.files_changed = has_files;
    }

    pub async fn hand_over(self, sessions: &Sessions, to: &SessionId) -> Result<(), Failure> {
        let record = EnvironmentRecord { session_id: to.clone(), is_attached: true, ..self.record };
        sessions.store().put_environment(&self.source.key_id, &record).await?;
        // What is left expires as any unused session does.
        let deleted = sessions.delete(&self.source.id).await;
        deleted.unwrap_or_else(|failure| tracing::warn!("cannot remove a prewarmed environment: {failure}"));
        Ok(())
    }
}

fn not_found(id: &str) -> Failure {
    Failure::new(Code::NotFound, format!("There is no environment `{id:.100}`."))
}
