//! What a bucket has of the files of each session, template and warm sandbox. A root in `saved_roots` keeps a tree of
//! objects from being collected, as one in `checkpoint_roots` does.

use moorage_protocol::checkpoint::{Checkpoint, ObjectId};

use super::sql::{Json, Row, Sql, sql};
use super::{Durability, Result, Store, now};
use crate::id::{KeyId, SessionId};

#[derive(Clone, Debug)]
pub struct SavedFiles {
    /// The key that has the objects of `files`. The others are those of the session's key.
    pub key_id: KeyId,
    /// The last save of all files.
    pub files: Option<Checkpoint>,
    /// The newest checkpoint, if it is newer than that.
    pub checkpoint: Option<Checkpoint>,
    /// The agent's record of the conversation, likewise.
    pub conversation: Option<ObjectId>,
    /// Names the one directory or pod that has been filled from these files, and may have gone on from them.
    pub working_copy: Option<String>,
    /// About what `files` take on a disk.
    pub workspace_bytes: u64,
    pub home_bytes: u64,
}

impl SavedFiles {
    fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            key_id: row.parsed("key_id")?,
            files: row.json("files")?,
            checkpoint: row.json("checkpoint")?,
            conversation: row.parsed("conversation")?,
            working_copy: row.get("working_copy")?,
            workspace_bytes: row.get("workspace_bytes")?,
            home_bytes: row.get("home_bytes")?,
        })
    }
}

fn begin(id: &SessionId, key: &KeyId, working_copy: Option<&str>) -> Sql {
    let insert = "INSERT INTO saved_files (id, key_id, working_copy, created_at) VALUES (?, ?, ?, ?)
                  ON CONFLICT DO NOTHING";
    sql!(insert, id, key, working_copy, now())
}

fn keep_only(id: &SessionId, files: Option<Checkpoint>, conversation: Option<ObjectId>) -> Sql {
    let files = files.unwrap_or_else(Checkpoint::empty);
    let delete = "DELETE FROM saved_roots
                  WHERE owner = ? AND (SELECT o.id FROM objects o WHERE o.seq = saved_roots.object) NOT IN (?, ?, ?)";
    sql!(delete, id, Json(files.workspace), Json(files.home), Json(conversation.unwrap_or(files.home)))
}

impl Store {
    pub async fn saved_files(&self, id: &SessionId) -> Result<Option<SavedFiles>> {
        self.row(sql!("SELECT * FROM saved_files WHERE id = ?", id), SavedFiles::read).await
    }

    /// Makes the row, with nothing saved yet, unless it is there.
    pub async fn begin_saved_files(&self, id: &SessionId, key: &KeyId, working_copy: Option<&str>) -> Result<()> {
        self.writer.write(vec![begin(id, key, working_copy)], Durability::Written).await
    }

    /// It fails if one of the objects has been deleted meanwhile.
    pub async fn add_saved_roots(&self, id: &SessionId, key: &KeyId, roots: &[ObjectId]) -> Result<()> {
        let insert = "INSERT INTO saved_roots (owner, object)
                      VALUES (?, coalesce((SELECT seq FROM objects WHERE key_id = ? AND id = ?), -1))
                      ON CONFLICT DO NOTHING";
        let inserts = roots.iter().map(|root| sql!(insert, id, key, Json(root)));
        self.writer.write(inserts.collect(), Durability::Written).await
    }

    /// Replaces all that was saved. The roots of `saved.files` must have been added.
    pub async fn set_saved_files(&self, id: &SessionId, saved: &SavedFiles) -> Result<()> {
        let bytes = |count: u64| i64::try_from(count).unwrap_or(i64::MAX);
        let update = sql!(
            "UPDATE saved_files SET key_id = ?, files = ?, checkpoint = NULL, conversation = NULL, working_copy = ?,
                 workspace_bytes = ?, home_bytes = ?
             WHERE id = ?",
            saved.key_id,
            Json(saved.files),
            saved.working_copy,
            bytes(saved.workspace_bytes),
            bytes(saved.home_bytes),
            id
        );
        self.writer.write(vec![update, keep_only(id, saved.files, None)], Durability::Synced).await
    }

    /// `files` are those that are saved. The conversation's root must have been added.
    pub async fn set_saved_conversation(
        &self,
        id: &SessionId,
        files: Option<Checkpoint>,
        conversation: ObjectId,
    ) -> Result<()> {
        let update = sql!("UPDATE saved_files SET conversation = ? WHERE id = ?", Json(conversation), id);
        self.writer.write(vec![update, keep_only(id, files, Some(conversation))], Durability::Written).await
    }

    /// It changes nothing if the working copy has been saved for the last time, or another has taken its place.
    pub async fn set_saved_checkpoint(
        &self,
        id: &SessionId,
        key: &KeyId,
        working_copy: &str,
        checkpoint: Checkpoint,
    ) -> Result<()> {
        let update = "UPDATE saved_files SET checkpoint = ? WHERE id = ? AND working_copy = ?";
        let statements = vec![begin(id, key, Some(working_copy)), sql!(update, Json(checkpoint), id, working_copy)];
        self.writer.write(statements, Durability::Written).await
    }

    pub async fn set_working_copy(&self, id: &SessionId, working_copy: Option<&str>) -> Result<()> {
        let update = sql!("UPDATE saved_files SET working_copy = ? WHERE id = ?", working_copy, id);
        self.writer.write(vec![update], Durability::Synced).await
    }

    pub async fn forget_saved_files(&self, id: &SessionId) -> Result<()> {
        self.writer.write(vec![sql!("DELETE FROM saved_files WHERE id = ?", id)], Durability::Written).await
    }

    /// Removes the rows from before this time that belong to no session or template.
    pub async fn forget_unowned_files(&self, created_before: i64) -> Result<()> {
        let select = "SELECT id FROM saved_files f WHERE created_at < ?
                          AND NOT EXISTS (SELECT 1 FROM sessions s WHERE s.id = f.id AND NOT s.is_deleted)
                          AND NOT EXISTS (SELECT 1 FROM templates t WHERE t.id = f.id)
                      LIMIT 1000";
        for id in self.rows(sql!(select, created_before), |row| row.parsed::<SessionId>("id")).await? {
            self.forget_saved_files(&id).await?;
        }
        Ok(())
    }
}
