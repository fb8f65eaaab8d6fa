//! Taking a session's files, its conversation or both back to an earlier turn, on request.

use std::collections::HashSet;

use moorage_protocol::checkpoint::{Checkpoint, Item, ObjectId};
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::files::Tree;

use super::machine::{Input, NewHead, Rewound};
use super::profile::{self, WorkspaceKind};
use super::{RunnerAccess, RunnerGuard, Sessions};
use crate::checkpoint::{Difference, Objects};
use crate::id::SessionId;
use crate::store::{SessionRecord, Turn};

#[derive(Clone, Copy, Debug)]
pub struct Rewind {
    pub to: RewindTarget,
    pub files: bool,
    pub conversation: bool,
    /// Whether files that the user has changed in a named workspace may be overwritten.
    pub force: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum RewindTarget {
    /// The end of the turn with this number. 0 is the start.
    Turn(i64),
    /// The start of the turn with this number, with what was uploaded for it.
    Before(i64),
    /// How things were before the last rewind.
    Undo,
}

/// One stretch in the history of a named workspace.
struct Step {
    from: ObjectId,
    to: ObjectId,
    is_by_agent: bool,
    /// Whether it came after the point to which the workspace is rewound.
    is_later: bool,
}

impl Sessions {
    pub async fn rewind(&self, id: &SessionId, rewind: Rewind) -> Result<(), Failure> {
        let (sessions, id) = (self.clone(), id.clone());
        self.run_to_end(async move {
            // While this is held, no turn starts and nobody else changes a file.
            let runner = sessions.borrow(&id, RunnerAccess::Rewind).await?;
            sessions.rewind_with(&id, &runner, rewind).await
        })
        .await
    }

    /// The runner must have been borrowed with [`RunnerAccess::Rewind`].
    pub(super) async fn rewind_with(
        &self,
        id: &SessionId,
        runner: &RunnerGuard,
        rewind: Rewind,
    ) -> Result<(), Failure> {
        self.call(id, Input::Flush).await?;
        let session = self.get(id).await?;
        let mut rewound = Rewound { files: None, conversation: None };
        if rewind.conversation {
            rewound.conversation = Some(NewHead { turn: self.head_for(&session, rewind.to).await? });
        }
        if rewind.files {
            rewound.files = self.rewind_files(&session, runner, rewind).await?;
        }
        self.call(id, |responder| Input::Rewound(Box::new(rewound), responder)).await
    }

    pub(super) async fn numbered_turn(&self, session: &SessionRecord, number: i64) -> Result<Turn, Failure> {
        let turn = self.store().turn_numbered(&session.id, number).await?;
        turn.ok_or_else(|| Failure::invalid("turn", format!("This session has no turn {number}.")))
    }

    /// The files from which a turn started. `None` says that they are those of now.
    async fn files_before(&self, session: &SessionRecord, number: i64) -> Result<Option<Checkpoint>, Failure> {
        let has_acted = self.numbered_turn(session, number).await?.outcome.is_none_or(|outcome| outcome.acted);
        let checkpoints = self.store().turn_checkpoints(&session.id, number, 1).await?.pop();
        let found = checkpoints.and_then(|turn| turn.start.or(turn.end.filter(|_| !has_acted)));
        if found.is_none() && (has_acted || number < session.status.turns) {
            let message =
                format!("Turn {number} has no checkpoint. Pass `\"files\": false` to keep the present files.");
            return Err(Failure::new(Code::CheckpointFailed, message).at("files"));
        }
        Ok(found)
    }

    pub(super) async fn head_for(
        &self,
        session: &SessionRecord,
        target: RewindTarget,
    ) -> Result<Option<Turn>, Failure> {
        let id = match target {
            RewindTarget::Undo => session.status.files.undo.as_ref().ok_or_else(nothing_to_undo)?.head.clone(),
            RewindTarget::Turn(0) => self.numbered_turn(session, 1).await?.parent_id,
            RewindTarget::Turn(number) => Some(self.numbered_turn(session, number).await?.id),
            RewindTarget::Before(number) => self.numbered_turn(session, number).await?.parent_id,
        };
        match id {
            Some(id) => self.store().turn(&id).await,
            None => Ok(None),
        }
    }

    /// Returns the files before and after.
    async fn rewind_files(
        &self,
        session: &SessionRecord,
        runner: &RunnerGuard,
        rewind: Rewind,
    ) -> Result<Option<(Checkpoint, Checkpoint)>, Failure> {
        let target = match rewind.to {
            RewindTarget::Turn(number) => self.checkpoint_at(session, Some(number), "turn").await?,
            RewindTarget::Before(number) => match self.files_before(session, number).await? {
                Some(start) => start,
                None => return Ok(None),
            },
            RewindTarget::Undo => match session.status.files.undo.as_ref().ok_or_else(nothing_to_undo)?.files {
                Some((before, _)) => before,
                None => return Ok(None),
            },
        };
        let objects = self.objects(session);
        let before = self.take_checkpoint(session, &runner.link, &session.id).await?.checkpoint;
        let mut differences = objects.compare(before.workspace, target.workspace).await?;
        if profile::workspace_kind(&self.config(), session) == WorkspaceKind::Named {
            let steps = self.steps(session, rewind.to, before).await?;
            keep_users_changes(&objects, &steps, &mut differences, rewind.force).await?;
        }
        objects.apply(&runner.link, Tree::Workspace, differences).await?;
        objects.apply(&runner.link, Tree::Home, objects.compare(before.home, target.home).await?).await?;
        let after = self.take_checkpoint(session, &runner.link, &session.id).await?.checkpoint;
        self.note_checkpoint(session, after).await?;
        Ok(Some((before, after)))
    }

    /// Who has changed the workspace when. What happens during a turn counts as the agent's, and the rest as the user's.
    async fn steps(
        &self,
        session: &SessionRecord,
        target: RewindTarget,
        now: Checkpoint,
    ) -> Result<Vec<Step>, Failure> {
        let mut states: Vec<(Checkpoint, bool, bool)> = Vec::new();
        match target {
            RewindTarget::Undo => {
                let files = session.status.files.undo.as_ref().and_then(|undo| undo.files);
                states.extend(
                    files.into_iter().flat_map(|(before, after)| [(before, false, false), (after, true, true)]),
                );
            }
            RewindTarget::Turn(number) | RewindTarget::Before(number) => {
                let last_kept = number - i64::from(matches!(target, RewindTarget::Before(_)));
                for turn in self.store().turn_checkpoints(&session.id, 1, i64::MAX).await? {
                    states.extend(turn.start.map(|start| (start, false, turn.number > number)));
                    states.extend(turn.end.map(|end| (end, turn.start.is_some(), turn.number > last_kept)));
                }
            }
        }
        states.push((now, false, true));
        let step = |pair: &[(Checkpoint, bool, bool)]| {
            let ((from, ..), (to, is_by_agent, is_later)) = (pair[0], pair[1]);
            Step { from: from.workspace, to: to.workspace, is_by_agent, is_later }
        };
        Ok(states.windows(2).map(step).collect())
    }
}

/// Leaves only the differences that undo the agent's work. It fails if the user has changed such a file too.
async fn keep_users_changes(
    objects: &Objects,
    steps: &[Step],
    differences: &mut Vec<Difference>,
    force: bool,
) -> Result<(), Failure> {
    let state = |path: &[u8], item: Option<Item>| (path.to_vec(), item.map(|item| (item.id, item.mode)));
    // Every state that the agent has found a file in or left it in. An earlier rewind brings a file to one of these.
    let mut recorded = HashSet::new();
    let (mut by_agent, mut by_user) = (HashSet::new(), HashSet::new());
    for step in steps {
        for Difference { path, old, new } in objects.compare(step.from, step.to).await? {
            if step.is_by_agent {
                recorded.extend([state(&path, old), state(&path, new)]);
                by_agent.extend(step.is_later.then_some(path));
            } else if step.is_later && recorded.contains(&state(&path, new)) {
                by_agent.insert(path);
            } else if step.is_later {
                by_user.insert(path);
            }
        }
    }
    // A directory is needed wherever a file that comes back is.
    let is_new_directory = |it: &Difference| it.new.is_some() && it.files() == (None, None);
    let restored: Vec<Vec<u8>> =
        differences.iter().filter(|it| by_agent.contains(&it.path)).map(|it| it.path.clone()).collect();
    let parents: HashSet<&[u8]> =
        restored.iter().flat_map(|path| memchr::memchr_iter(b'/', path).map(|end| &path[..end])).collect();
    differences.retain(|it| {
        !it.is_in_git_directory()
            && (by_agent.contains(&it.path) || (is_new_directory(it) && parents.contains(&it.path[..])))
    });
    let is_conflict = |it: &&Difference| it.files() != (None, None) && by_user.contains(&it.path);
    let conflicts: Vec<_> =
        differences.iter().filter(is_conflict).map(|it| format!("{:?}", String::from_utf8_lossy(&it.path))).collect();
    if conflicts.is_empty() || force {
        return Ok(());
    }
    let (count, names) = (conflicts.len(), conflicts[..conflicts.len().min(10)].join(", "));
    let message = format!(
        "Nothing was rewound, because {count} of the files have been changed outside a turn: {names}. Pass `force` to overwrite them."
    );
    Err(Failure::new(Code::FilesChanged, message))
}

fn nothing_to_undo() -> Failure {
    Failure::invalid("undo", "This session has not been rewound.")
}
