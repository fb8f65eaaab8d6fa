//! A session's checkpoints: taking them for its turns, and reading them without a sandbox.

use std::time::Duration;

use moorage_link::RunnerClient;
use moorage_protocol::checkpoint::{Checkpoint, Snapshot};
use moorage_protocol::failure::{Code, Failure};

use super::Sessions;
use super::machine::{FileJob, FileJobDone, Input};
use super::profile::{self, WorkspaceKind};
use crate::checkpoint::{LeftOut, Objects};
use crate::id::SessionId;
use crate::store::{Changes, SessionRecord};

/// How long a request that reads turns or checkpoints waits for one that is being taken.
const READER_PATIENCE: Duration = Duration::from_secs(30);

impl Sessions {
    /// The stored objects of the key that owns a session.
    pub fn objects(&self, session: &SessionRecord) -> Objects {
        self.checkpoints.of(&session.key_id)
    }

    /// The session, once the checkpoint of its last turn is stored if that is being taken.
    pub async fn with_last_checkpoint(&self, session: SessionRecord) -> Result<SessionRecord, Failure> {
        if session.status.files.due.is_none() {
            return Ok(session);
        }
        if let Ok(awaited) = tokio::time::timeout(READER_PATIENCE, self.call(&session.id, Input::AwaitFiles)).await {
            awaited?;
            self.call(&session.id, Input::Flush).await?;
        }
        self.get(&session.id).await
    }

    /// The files at the end of a turn. Turn 0 is the start, and `None` is the newest checkpoint. `field` names the
    /// number in a request.
    pub async fn checkpoint_at(
        &self,
        session: &SessionRecord,
        turn: Option<i64>,
        field: &str,
    ) -> Result<Checkpoint, Failure> {
        let status = &session.status;
        let found = match turn {
            Some(number) if !(0..=status.turns).contains(&number) => {
                let message = format!("`{field}` must be from 0 to {}, this session's number of turns.", status.turns);
                return Err(Failure::invalid(field, message));
            }
            // Nothing has happened yet, whatever the files are.
            _ if status.turns == 0 => Some(status.files.checkpoint.unwrap_or_else(Checkpoint::empty)),
            None => status.files.checkpoint.filter(|_| status.files.due.is_none()),
            Some(0) => self.store().first_checkpoint(&session.id).await?,
            Some(number) => {
                self.store().turn_checkpoints(&session.id, number, 1).await?.pop().and_then(|turn| turn.end)
            }
        };
        found.ok_or_else(|| {
            let number = turn.unwrap_or(status.turns).max(1);
            let message = format!(
                "Turn {number} has no checkpoint. It is still running, it ran before this gateway kept checkpoints, or its \
                 sandbox ended first and has not started since. If one failed, the turn's `checkpoint_error` says why."
            );
            Failure::new(Code::CheckpointFailed, message).at(field)
        })
    }

    /// The files with which a turn has started and ended. After a rewind or an upload, the first are not those with
    /// which the turn before it has ended.
    pub async fn checkpoints_of(
        &self,
        session: &SessionRecord,
        turn: i64,
    ) -> Result<(Checkpoint, Checkpoint), Failure> {
        if !(1..=session.status.turns).contains(&turn) {
            return Err(Failure::invalid("turn", format!("This session has no turn {turn}.")));
        }
        let end = self.checkpoint_at(session, Some(turn), "turn").await?;
        match self.store().turn_checkpoints(&session.id, turn, 1).await?.pop().and_then(|turn| turn.start) {
            Some(start) => Ok((start, end)),
            None => Ok((self.checkpoint_at(session, Some(turn - 1), "turn").await?, end)),
        }
    }

    /// The files with which a session's conversation has begun. For a fork, that was in its parent.
    pub async fn origin(&self, session: &SessionRecord) -> Result<Checkpoint, Failure> {
        match session.status.files.origin {
            Some(origin) => Ok(origin),
            None => self.checkpoint_at(session, Some(0), "from").await,
        }
    }

    /// Stores the files of `session`, whose runner is at `link`, as a checkpoint of `owner`.
    pub(super) async fn take_checkpoint(
        &self,
        session: &SessionRecord,
        link: &RunnerClient,
        owner: &SessionId,
    ) -> Result<Snapshot, Failure> {
        self.take_checkpoint_after(None, session, link, owner).await
    }

    /// The same, where `last` is one of `owner`'s checkpoints.
    async fn take_checkpoint_after(
        &self,
        last: Option<Checkpoint>,
        session: &SessionRecord,
        link: &RunnerClient,
        owner: &SessionId,
    ) -> Result<Snapshot, Failure> {
        // A runner sends objects from its latest walk, so no other walk may come in between.
        let _lock = self.cluster().lock(&format!("walk {}", session.id)).await?;
        let with_workspace = profile::workspace_kind(&self.config(), session) != WorkspaceKind::ReadOnly;
        self.objects(session).take_after(last, link, owner, with_workspace).await
    }

    pub(super) async fn run_file_job(
        &self,
        job: FileJob,
        session: &SessionRecord,
        link: &RunnerClient,
    ) -> Result<FileJobDone, Failure> {
        let objects = self.objects(session);
        let last = session.status.files.checkpoint;
        let Snapshot { checkpoint, skipped, .. } = self.take_checkpoint_after(last, session, link, &session.id).await?;
        let mut done = FileJobDone { checkpoint, changes: None, replaced: None };
        match job {
            FileJob::StartOf(_) => {}
            FileJob::EndOf(_) => {
                if let Some(start) = last {
                    done.changes = Some(Changes {
                        skipped,
                        ..objects.count_changes(start.workspace, checkpoint.workspace).await?
                    });
                }
            }
            FileJob::RewindFor { point, .. } => {
                if let Some(target) = self.store().files_after(&session.id, &point).await? {
                    objects.share(target, &session.id).await?;
                    objects.restore(link, checkpoint, target, LeftOut::Keep).await?;
                    (done.checkpoint, done.replaced) = (target, Some(checkpoint));
                }
            }
        }
        self.note_checkpoint(session, done.checkpoint).await?;
        Ok(done)
    }
}
