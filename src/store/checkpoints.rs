//! Which checkpoint each turn has started from and ended with.

use moorage_protocol::checkpoint::Checkpoint;
use moorage_protocol::id::TurnId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::sql::{Json, Row, Sql, sql};
use super::{Result, Store};
use crate::id::SessionId;
use crate::repo::Base;

/// Where a session stands with its files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FileState {
    /// The newest state of its files that is known.
    pub checkpoint: Option<Checkpoint>,
    /// Whether an upload or a command may have changed them since.
    pub is_stale: bool,
    /// A turn that has ended and has no checkpoint yet.
    pub due: Option<TurnId>,
    pub undo: Option<Undo>,
    /// For a fork, the files with which the conversation has begun.
    pub origin: Option<Checkpoint>,
    pub repos: RepoState,
    /// A turn that was running when a backup was made, and whose changes the restore has taken back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undone: Option<TurnId>,
}

/// What the clone of a session's repositories has settled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RepoState {
    /// The one branch that the session may push.
    pub branch: Option<String>,
    /// One for each repository.
    pub bases: Vec<Base>,
    /// The URLs of their submodules, which the session may fetch.
    pub submodules: Vec<String>,
}

/// How things were before the last rewind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Undo {
    /// The files before it and after it, if it changed them.
    pub files: Option<(Checkpoint, Checkpoint)>,
    pub head: Option<TurnId>,
}

/// What a turn has changed in the workspace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Changes {
    pub files: u64,
    /// Lines that were added.
    pub additions: u64,
    pub deletions: u64,
    /// What the turn's checkpoint leaves out, each with the reason.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<String>,
}

/// One fact about a turn's files, to be stored.
#[derive(Clone, Debug)]
pub enum TurnFiles {
    Start(Checkpoint),
    End(Checkpoint, Option<Changes>),
    /// Why a checkpoint could not be taken.
    Error(String),
}

/// A turn's checkpoints, as far as it has them.
#[derive(Clone, Copy, Debug)]
pub struct TurnCheckpoints {
    pub number: i64,
    pub start: Option<Checkpoint>,
    pub end: Option<Checkpoint>,
}

pub(super) fn update((turn, files): &(TurnId, TurnFiles)) -> Sql {
    match files {
        TurnFiles::Start(start) => sql!("UPDATE turns SET start_checkpoint = ? WHERE id = ?", Json(start), turn),
        TurnFiles::End(end, changes) => {
            sql!("UPDATE turns SET end_checkpoint = ?, changes = ? WHERE id = ?", Json(end), Json(changes), turn)
        }
        TurnFiles::Error(cause) => sql!("UPDATE turns SET checkpoint_error = ? WHERE id = ?", cause, turn),
    }
}

impl Store {
    /// The files with which to go on from a turn: those that the turn after it started from, which include what was
    /// uploaded in between, or else those that it ended with.
    pub async fn files_after(&self, session: &SessionId, point: &TurnId) -> Result<Option<Checkpoint>> {
        let select = sql!(
            "SELECT coalesce(
                 (SELECT t.start_checkpoint FROM turns t JOIN turns p ON p.id = t.parent_id
                  WHERE t.session_id = ? AND t.start_checkpoint IS NOT NULL
                      AND (p.id = ? OR (p.kind = 'history' AND p.parent_id = ?))
                  ORDER BY t.number DESC LIMIT 1),
                 (SELECT end_checkpoint FROM turns WHERE id = ?)) AS files",
            session,
            point,
            point,
            point
        );
        Ok(self.row(select, |row| row.json("files")).await?.flatten())
    }

    /// The checkpoints of a session's turns, from the one with this number on.
    pub async fn turn_checkpoints(&self, session: &SessionId, first: i64, limit: i64) -> Result<Vec<TurnCheckpoints>> {
        let select = "SELECT number, start_checkpoint, end_checkpoint FROM turns
                      WHERE session_id = ? AND number >= ? ORDER BY number LIMIT ?";
        let read = |row: &Row| {
            Ok(TurnCheckpoints {
                number: row.get("number")?,
                start: row.json("start_checkpoint")?,
                end: row.json("end_checkpoint")?,
            })
        };
        self.rows(sql!(select, session, first.max(1), limit), read).await
    }

    /// The files that the session had before its first turn that has a checkpoint.
    pub async fn first_checkpoint(&self, session: &SessionId) -> Result<Option<Checkpoint>> {
        let select = "SELECT start_checkpoint FROM turns WHERE session_id = ? AND start_checkpoint IS NOT NULL ORDER BY number LIMIT 1";
        self.row(sql!(select, session), |row| row.json("start_checkpoint")).await
    }
}
