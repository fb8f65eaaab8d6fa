//! The files of one sandbox: filling them in at its start, and saving and erasing them at its end.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use moorage_link::RunnerClient;
use moorage_protocol::checkpoint::Checkpoint;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::files::Tree;
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::Event;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::Instrument;

use crate::checkpoint::{LeftOut, Save};
use crate::config::Environment;
use crate::sandbox::{CONNECT_PATIENCE, Sandbox, Spec, run_helper};
use crate::session::{Sessions, profile};
use crate::store::{SavedFiles, SessionRecord};

const FILL_TIME_LIMIT: Duration = Duration::from_mins(30);
/// How often a save is tried while the storage answers.
const SAVE_ATTEMPTS: usize = 3;
const STORAGE_PAUSE: Duration = Duration::from_secs(5);

/// What the session's task tells the sandbox's supervisor.
#[derive(Clone)]
pub struct SaveContext {
    /// A warm sandbox gets another key when a session takes it.
    pub session: SessionRecord,
    /// The runner's id of the last turn that has ended.
    pub last_turn: Option<TurnId>,
    /// Whether the files are about to be deleted.
    pub is_unwanted: bool,
}

pub struct WorkingCopy {
    sessions: Sessions,
    context: watch::Receiver<SaveContext>,
    spec: Spec,
    name: String,
    state: State,
}

enum State {
    /// It lacks these files, or has only some of them.
    Unfilled(Box<SavedFiles>),
    /// It has the newest files, but no runner has had them yet.
    Unused,
    InUse,
}

impl SaveContext {
    pub fn new(session: &SessionRecord) -> Self {
        Self { session: session.clone(), last_turn: None, is_unwanted: false }
    }

    pub fn give_up_files(&mut self) {
        (self.is_unwanted, self.last_turn) = (true, None);
    }
}

impl WorkingCopy {
    /// Finds out whether the directory or the adopted sandbox has the newest files. It changes none of them.
    pub async fn open(
        sessions: &Sessions,
        context: watch::Receiver<SaveContext>,
        spec: Spec,
        is_adopted: bool,
    ) -> anyhow::Result<Option<Self>> {
        let services = &sessions.services;
        if !services.has_working_copies() || context.borrow().session.spec.is_attached {
            return Ok(None);
        }
        let name = services.name_working_copy(&spec.session).await?;
        // A pod's files end with it.
        let is_there = is_adopted || services.backend.has_local_directories();
        let state = match services.store.saved_files(&spec.session).await? {
            Some(saved) if !is_there || !services.is_newest(&spec.session, &name, &saved).await? => {
                State::Unfilled(Box::new(saved))
            }
            _ if is_adopted => State::InUse,
            _ => State::Unused,
        };
        let spec = Spec { is_ephemeral: true, ..spec };
        Ok(Some(Self { sessions: sessions.clone(), context, spec, name, state }))
    }

    /// Clears the way for a new sandbox. Returns its spec, and an event if it has to go on from a checkpoint.
    pub async fn prepare(&mut self, is_adopted: bool) -> anyhow::Result<(Spec, Option<Event>)> {
        let State::Unfilled(saved) = &self.state else { return Ok((self.spec.clone(), None)) };
        ensure!(!is_adopted, "it did not have the session's newest files");
        let (saved, services, id) = (saved.clone(), self.sessions.services.clone(), self.spec.session.clone());
        let event = saved.working_copy.is_some().then(restored_event);
        if saved.working_copy.as_ref() == Some(&self.name) {
            // The new pod must not pass for the old one before it is filled.
            services.store.set_working_copy(&id, None).await?;
        }
        services.cluster.in_touch().await;
        services.backend.erase(&id).await?;
        self.name = services.name_working_copy(&id).await?;
        if services.backend.has_local_directories() {
            services.mark_unsynced(&id).await?;
        }

        let is_read_only = self.has_own_workspace() && self.spec.read_only_workspace && saved.workspace_bytes > 0;
        // A sandbox may start above its limit, so that files can be deleted, but it cannot grow there.
        let limit = services.backend.confinement(&self.spec.limits).disk.unwrap_or(u64::MAX);
        let is_near_limit =
            services.backend.has_local_directories() && saved.workspace_bytes + saved.home_bytes > limit / 2;
        if is_read_only || is_near_limit {
            self.spec.is_ephemeral = false;
            let helper = self.helper();
            let this = &mut *self;
            run_helper(&*services.backend, &helper, |link| async move { this.fill(&link).await }).await?;
        }
        Ok((self.spec.clone(), event))
    }

    /// Gives a sandbox its files, unless it has them. Nothing else may have used its runner.
    pub async fn fill(&mut self, link: &RunnerClient) -> anyhow::Result<()> {
        if let State::Unfilled(saved) = &self.state {
            let filled = timeout(FILL_TIME_LIMIT, Box::pin(self.write_files(saved, link))).await;
            let filled = filled.context("its files took over 30 minutes to fetch")?;
            filled.context("its files cannot be fetched from the storage")?;
            self.sessions.store().set_working_copy(&self.spec.session, Some(&self.name)).await?;
        }
        self.sessions.services.sync_soon(&self.spec.session);
        self.state = State::InUse;
        Ok(())
    }

    async fn write_files(&self, saved: &SavedFiles, link: &RunnerClient) -> Result<(), Failure> {
        if let Some(files) = saved.files {
            let objects = self.sessions.checkpoints.of(&saved.key_id);
            let workspace = async {
                if self.has_own_workspace() {
                    objects.fill(link, Tree::Workspace, files, |_| false).await
                } else {
                    Ok(())
                }
            };
            tokio::try_join!(workspace, objects.fill(link, Tree::Home, files, |_| false))?;
        }
        let objects = self.sessions.objects(&self.session());
        if let Some(target) = saved.checkpoint {
            let now = objects.take(link, &self.spec.session, self.has_own_workspace()).await?.checkpoint;
            let workspace = if self.has_own_workspace() { target.workspace } else { now.workspace };
            objects.restore(link, now, Checkpoint { workspace, ..target }, LeftOut::Replace).await?;
        }
        match saved.conversation {
            Some(root) => objects.fill_conversation(link, root).await,
            None => Ok(()),
        }
    }

    /// Saves the agent's record after each turn. No turn waits for that.
    pub async fn save_conversations<T>(&self, link: &RunnerClient) -> T {
        let mut context = self.context.clone();
        while context.changed().await.is_ok() {
            let SaveContext { session, last_turn: Some(turn), .. } = context.borrow_and_update().clone() else {
                continue;
            };
            let (sessions, link, name) = (self.sessions.clone(), link.clone(), self.name.clone());
            let save = async move {
                let save = async {
                    let _lock = sessions.lock_saves(&session.id).await?;
                    sessions.objects(&session).save_conversation(&link, &session.id, turn, &name).await
                };
                let saved = Box::pin(save).await;
                if let Err(failure) = saved.or_else(|failure| if link.is_closed() { Ok(()) } else { Err(failure) }) {
                    tracing::warn!("cannot save the agent's record of the conversation: {failure}");
                }
            };
            // It cleans up after itself only if it runs to its end.
            let _ = self.sessions.services.tasks.spawn(save.in_current_span()).await;
        }
        std::future::pending().await
    }

    /// Saves the files, stops the sandbox and erases the directory. A directory that could not be saved stays.
    pub async fn close(self, sandbox: Option<Arc<dyn Sandbox>>, link: Option<RunnerClient>) {
        let (backend, id) = (&self.sessions.services.backend, &self.spec.session);
        // A save takes long, and a replica that was out of touch meanwhile may have lost the session to another.
        let cluster = self.sessions.cluster();
        let needs_saving = matches!(self.state, State::InUse) && !self.context.borrow().is_unwanted;
        let mut saved = None;
        if let Some(sandbox) = sandbox {
            if needs_saving {
                saved = self.save_patiently(&*sandbox, link).await;
            }
            cluster.in_touch().await;
            if let Err(error) = sandbox.stop().await {
                return tracing::error!("cannot stop the sandbox: {error:#}");
            }
        }
        // The directory has outlived its sandbox.
        if needs_saving && saved.is_none() && (backend.has_local_directories() || !self.spec.is_ephemeral) {
            let this = &self;
            cluster.in_touch().await;
            saved = Some(run_helper(&**backend, &self.helper(), |link| async move { this.save(&link).await }).await);
        }
        let may_erase = match saved {
            Some(Ok(())) => true,
            Some(Err(failure)) => {
                tracing::error!("cannot save the session's files: {failure}");
                false
            }
            None => matches!(self.state, State::Unfilled(_)),
        };
        cluster.in_touch().await;
        if may_erase && let Err(error) = backend.erase(id).await {
            tracing::warn!("cannot erase the files of a stopped sandbox: {error:#}");
        }
    }

    /// Returns `None` if the runner is gone.
    async fn save_patiently(
        &self,
        sandbox: &dyn Sandbox,
        mut link: Option<RunnerClient>,
    ) -> Option<Result<(), Failure>> {
        let mut attempts = 0;
        loop {
            let open = match link.take().filter(|link| !link.is_closed()) {
                Some(open) => open,
                None => tokio::select! {
                    biased;
                    _ = sandbox.exited() => return None,
                    stream = timeout(CONNECT_PATIENCE, sandbox.accept()) => {
                        RunnerClient::new(stream.ok()?.ok()?, axum::Router::new())
                    }
                },
            };
            let open = link.insert(open);
            let Err(failure) = self.save(open).await else { return Some(Ok(())) };
            if self.context.borrow().is_unwanted {
                return Some(Err(failure));
            }
            if self.is_needed_elsewhere() && self.check_storage().await.is_err() {
                tracing::warn!("the storage is away, so the sandbox is kept until its files are saved");
                tokio::time::sleep(STORAGE_PAUSE).await;
                continue;
            }
            attempts += 1;
            // The files may be within the limits without those that git ignores.
            if failure.code == Code::CheckpointFailed {
                let session = self.session();
                if let Ok(snapshot) = self.sessions.take_checkpoint(&session, open, &session.id).await {
                    let _ = self.sessions.note_checkpoint(&session, snapshot.checkpoint).await;
                }
                return Some(Err(failure));
            }
            if attempts == SAVE_ATTEMPTS {
                return (!open.is_closed()).then_some(Err(failure));
            }
        }
    }

    async fn save(&self, link: &RunnerClient) -> Result<(), Failure> {
        let save = Save { id: &self.spec.session, with_workspace: self.has_own_workspace(), working_copy: None };
        let _lock = self.sessions.lock_saves(&self.spec.session).await?;
        let session = self.session();
        // If this is the first save and it fails, the row still says where the files are.
        self.sessions.store().begin_saved_files(&session.id, &session.key_id, Some(&self.name)).await?;
        Box::pin(self.sessions.objects(&session).save(link, save)).await
    }

    /// Whether the session's next sandbox may be unable to see this one's directory.
    fn is_needed_elsewhere(&self) -> bool {
        !self.sessions.services.backend.has_local_directories() || self.sessions.store().is_shared()
    }

    async fn check_storage(&self) -> anyhow::Result<()> {
        let (store, session) = (self.sessions.store(), self.session());
        store.begin_saved_files(&session.id, &session.key_id, Some(&self.name)).await?;
        store.storage().packs.probe().await.map_err(|_| anyhow!("the bucket does not answer"))
    }

    fn session(&self) -> SessionRecord {
        self.context.borrow().session.clone()
    }

    fn has_own_workspace(&self) -> bool {
        self.spec.workspace.is_none()
    }

    /// A sandbox that has only the session's own directories, and can write them.
    fn helper(&self) -> Spec {
        let spec =
            Spec { workspace: None, read_only_workspace: false, agent: None, mounts: Vec::new(), ..self.spec.clone() };
        spec.without_disk_limit()
    }
}

impl Sessions {
    /// Stops a sandbox that an earlier gateway has left and that its session has no use for. It may have an upload that
    /// is not saved yet.
    pub(in crate::session) async fn stop_adopted(&self, session: &SessionRecord, sandbox: Arc<dyn Sandbox>) {
        let config = self.config();
        let profile = profile::of(&config, session).ok().or_else(|| config.profiles.get(Environment::PROFILE).cloned());
        if let Some(profile) = profile {
            let (_sender, context) = watch::channel(SaveContext::new(session));
            match WorkingCopy::open(self, context, profile::sandbox(session, &profile, None), true).await {
                Ok(Some(copy)) => return Box::pin(copy.close(Some(sandbox), None)).await,
                Ok(None) => {}
                Err(error) => return tracing::error!("cannot save the files of a sandbox: {error:#}"),
            }
        }
        sandbox.stop().await.unwrap_or_else(|error| tracing::error!("cannot stop a sandbox: {error:#}"));
    }
}

fn restored_event() -> Event {
    let text = "The session's last sandbox ended before all of its files were saved. They are as at its last \
                checkpoint, and those that git ignores are as at its last stop.";
    Event::System { subtype: "files_restored".into(), text: text.into() }
}
