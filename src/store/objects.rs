//! The index of checkpoints' objects. Equal content is stored once for a key, and never shared between keys.
//!
//! An edge leads from a directory to each object in it, and a root from a session to a directory. When an edge or a root
//! goes, a trigger lists its object as possible garbage. Foreign keys keep a concurrent deletion from leaving a gap.

use std::collections::HashMap;

use moorage_protocol::checkpoint::ObjectId;

use super::sql::{Json, Row, Sql, sql};
use super::{Durability, Result, Store};
use crate::id::{KeyId, SessionId};

/// The most rows in one statement, so that no write keeps others waiting for long.
const ROWS_PER_WRITE: usize = 1000;

/// Where a file's content is.
#[derive(Clone, Debug)]
pub struct StoredContent {
    pub pack: String,
    pub position: u64,
    pub size: u64,
    /// `None` if it is not text.
    pub lines: Option<u64>,
}

pub struct NewDirectory {
    pub id: ObjectId,
    pub encoded: Vec<u8>,
    pub children: Vec<ObjectId>,
}

fn read_content(row: &Row) -> Result<(ObjectId, StoredContent)> {
    let (pack, position, size, lines) = (row.get("pack")?, row.get("position")?, row.get("size")?, row.get("lines")?);
    Ok((row.parsed("id")?, StoredContent { pack, position, size, lines }))
}

impl Store {
    /// Those of `ids` that the key does not have, in the same order.
    pub async fn missing_objects(&self, key: &KeyId, ids: &[ObjectId]) -> Result<Vec<ObjectId>> {
        let select = "SELECT value AS id FROM json_each(?)
                      WHERE NOT EXISTS (SELECT 1 FROM objects WHERE key_id = ? AND objects.id = value)";
        self.rows(sql!(select, Json(ids), key), |row| row.parsed("id")).await
    }

    pub async fn directory(&self, key: &KeyId, id: ObjectId) -> Result<Option<Vec<u8>>> {
        let select =
            sql!("SELECT directory FROM objects WHERE key_id = ? AND id = ? AND directory IS NOT NULL", key, Json(id));
        self.row(select, |row| row.get("directory")).await
    }

    pub async fn contents(&self, key: &KeyId, ids: &[ObjectId]) -> Result<HashMap<ObjectId, StoredContent>> {
        let select = "SELECT o.* FROM json_each(?) CROSS JOIN objects o WHERE o.key_id = ? AND o.id = value AND pack IS NOT NULL";
        Ok(self.rows(sql!(select, Json(ids), key), read_content).await?.into_iter().collect())
    }

    /// Records a pack before its file exists, so that a crash cannot leave a file that nothing knows of.
    pub async fn begin_pack(&self, name: &str) -> Result<()> {
        let insert = sql!("INSERT INTO packs (name, state) VALUES (?, 'writing')", name);
        self.writer.write(vec![insert], Durability::Written).await
    }

    /// Indexes the contents of a pack that is on disk. `has_gaps` says that it also holds bytes of no object.
    pub async fn add_pack(
        &self,
        key: &KeyId,
        name: &str,
        contents: &[(ObjectId, StoredContent)],
        has_gaps: bool,
    ) -> Result<()> {
        for chunk in contents.chunks(ROWS_PER_WRITE) {
            let rows: Vec<_> = chunk.iter().map(|(id, it)| (id, it.position, it.size, it.lines)).collect();
            let insert = "INSERT INTO objects (key_id, pack, id, position, size, lines)
                          SELECT ?, ?, value ->> 0, CAST(value ->> 1 AS BIGINT), CAST(value ->> 2 AS BIGINT),
                              CAST(value ->> 3 AS BIGINT)
                          FROM json_each(?) WHERE TRUE ON CONFLICT DO NOTHING";
            self.writer.write(vec![sql!(insert, key, name, Json(rows))], Durability::Written).await?;
        }
        let expected = if has_gaps { -1 } else { contents.len() as i64 };
        self.writer.write(vec![finish_pack(name, expected)], Durability::Written).await
    }

    /// Adds directories, each after those in it, and makes `roots` a session's. It fails if an object that they name has
    /// been deleted meanwhile.
    pub async fn add_checkpoint(
        &self,
        key: &KeyId,
        session: &SessionId,
        directories: &[NewDirectory],
        roots: &[ObjectId],
    ) -> Result<()> {
        let (mut statements, mut rows) = (Vec::new(), 0);
        for directory in directories {
            let insert = "INSERT INTO objects (key_id, id, directory) VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
            statements.push(sql!(insert, key, Json(directory.id), directory.encoded));
            let edges = "INSERT INTO object_edges (parent, child)
                         SELECT (SELECT seq FROM objects WHERE key_id = ? AND id = ?),
                             coalesce((SELECT seq FROM objects WHERE key_id = ? AND objects.id = value), -1)
                         FROM json_each(?) WHERE TRUE ON CONFLICT DO NOTHING";
            statements.push(sql!(edges, key, Json(directory.id), key, Json(&directory.children)));
            rows += 1 + directory.children.len();
            if rows >= ROWS_PER_WRITE {
                self.writer.write(std::mem::take(&mut statements), Durability::Written).await?;
                rows = 0;
            }
        }
        let insert = "INSERT INTO checkpoint_roots (session_id, object)
                      SELECT s.id, coalesce((SELECT seq FROM objects WHERE key_id = ? AND objects.id = value), -1)
                      FROM sessions s CROSS JOIN json_each(?) WHERE s.id = ? AND NOT s.is_deleted ON CONFLICT DO NOTHING";
        statements.push(sql!(insert, key, Json(roots), session));
        self.writer.write(statements, Durability::Written).await
    }

    pub async fn remove_other_roots(&self, session: &SessionId, kept: &[ObjectId]) -> Result<()> {
        let delete = "DELETE FROM checkpoint_roots
                      WHERE session_id = ? AND (SELECT id FROM objects WHERE seq = object) NOT IN (SELECT value FROM json_each(?))";
        self.writer.write(vec![sql!(delete, session, Json(kept))], Durability::Written).await
    }

    /// Notes that a checkpoint is being stored, so that the next start looks for what a crash has left of it.
    pub async fn begin_ingest(&self, name: &str) -> Result<()> {
        self.writer.write(vec![sql!("INSERT INTO open_ingests VALUES (?)", name)], Durability::Written).await
    }

    /// `unused` are objects that the ingest may have added for nothing.
    pub async fn end_ingest(&self, name: &str, key: &KeyId, unused: &[ObjectId]) -> Result<()> {
        let list = "INSERT INTO possible_garbage
                    SELECT o.seq FROM json_each(?) CROSS JOIN objects o WHERE o.key_id = ? AND o.id = value
                    ON CONFLICT DO NOTHING";
        let statements = vec![
            sql!(list, Json(unused), key),
            sql!("UPDATE packs SET state = 'has_gaps' WHERE state = 'writing' AND replace(name, ?, '') <> name", name),
            sql!("DELETE FROM open_ingests WHERE name = ?", name),
        ];
        self.writer.write(statements, Durability::Written).await
    }

    pub async fn has_unfinished_packs(&self) -> Result<bool> {
        Ok(self.row(sql!("SELECT 1 FROM packs WHERE state = 'writing' LIMIT 1"), |_| Ok(())).await?.is_some())
    }

    /// Lists what ingests that a crash has cut short may have left. None may be under way.
    pub async fn recover_objects(&self) -> Result<()> {
        let statements = vec![
            sql!(
                "INSERT INTO possible_garbage SELECT seq FROM (SELECT 1 FROM open_ingests LIMIT 1) ingest CROSS JOIN objects
                 WHERE TRUE ON CONFLICT DO NOTHING"
            ),
            sql!("DELETE FROM open_ingests"),
            sql!("UPDATE packs SET state = 'has_gaps' WHERE state = 'writing'"),
        ];
        self.writer.write(statements, Durability::Written).await
    }

    /// The names of the ingests and the packs that have been begun and not finished.
    pub async fn unfinished_writes(&self) -> Result<Vec<String>> {
        let select = "SELECT name FROM open_ingests UNION ALL SELECT name FROM packs WHERE state = 'writing'";
        self.rows(sql!(select), |row| row.get("name")).await
    }

    /// Like [`Self::recover_objects`] for only some of those. Another ingest that loses an object by it starts again.
    pub async fn abandon_writes(&self, names: &[String]) -> Result<()> {
        let named = "name IN (SELECT value FROM json_each(?))";
        let list = format!(
            "INSERT INTO possible_garbage
             SELECT seq FROM (SELECT 1 FROM open_ingests WHERE {named} LIMIT 1) ingest CROSS JOIN objects
             WHERE NOT EXISTS (SELECT 1 FROM object_edges WHERE child = seq) ON CONFLICT DO NOTHING"
        );
        let statements = vec![
            sql!(list, Json(names)),
            sql!(format!("DELETE FROM open_ingests WHERE {named}"), Json(names)),
            sql!(format!("UPDATE packs SET state = 'has_gaps' WHERE state = 'writing' AND {named}"), Json(names)),
        ];
        self.writer.write(statements, Durability::Written).await
    }

    /// Deletes some objects that nothing leads to. Returns false if there were none to look at.
    pub async fn delete_some_garbage(&self) -> Result<bool> {
        let some = sql!("SELECT object FROM possible_garbage LIMIT ?", ROWS_PER_WRITE as i64);
        let batch: Vec<i64> = self.rows(some, |row| row.get("object")).await?;
        if batch.is_empty() {
            return Ok(false);
        }
        // The list is cleared first, since deleting a directory may put one of these on it again.
        let statements = vec![
            sql!(
                "DELETE FROM possible_garbage WHERE object IN (SELECT CAST(value AS BIGINT) FROM json_each(?))",
                Json(&batch)
            ),
            sql!(
                "DELETE FROM objects WHERE seq IN (SELECT CAST(value AS BIGINT) FROM json_each(?))
                     AND NOT EXISTS (SELECT 1 FROM object_edges WHERE child = seq)
                     AND NOT EXISTS (SELECT 1 FROM checkpoint_roots WHERE object = seq)
                     AND NOT EXISTS (SELECT 1 FROM saved_roots WHERE object = seq)",
                Json(&batch)
            ),
        ];
        self.writer.write(statements, Durability::Written).await.map(|()| true)
    }

    /// A pack that holds deleted bytes, with the contents in it that are still needed.
    pub async fn pack_with_gaps(&self) -> Result<Option<(String, Vec<(ObjectId, StoredContent)>)>> {
        let select = sql!("SELECT name FROM packs WHERE state = 'has_gaps' LIMIT 1");
        let Some::<String>(name) = self.row(select, |row| row.get("name")).await? else { return Ok(None) };
        let contents =
            self.rows(sql!("SELECT * FROM objects WHERE pack = ? ORDER BY position", name), read_content).await?;
        Ok(Some((name, contents)))
    }

    /// Points the contents of the pack `old` at their places in `new`.
    pub async fn move_contents(&self, old: &str, new: &str, contents: &[(ObjectId, StoredContent)]) -> Result<()> {
        let rows: Vec<_> = contents.iter().map(|(id, content)| (id, content.position)).collect();
        // The `||` keeps each lookup off the index of packs, which a planner may take for the better one.
        let update = "UPDATE objects SET pack = ?, position = moved.position
                      FROM (SELECT CAST(value ->> 1 AS BIGINT) AS position,
                                (SELECT seq FROM objects o WHERE key_id = ? AND o.id = value ->> 0 AND pack || '' = ?) AS seq
                            FROM json_each(?)) moved
                      WHERE objects.seq = moved.seq";
        let key = old.split('/').next();
        let statements = vec![sql!(update, new, key, old, Json(rows)), finish_pack(new, contents.len() as i64)];
        self.writer.write(statements, Durability::Synced).await
    }

    /// Makes sure that no deletion can be undone by a power cut, or be read from the log.
    pub async fn purge(&self) -> Result<()> {
        self.writer.write(Vec::new(), Durability::Purged).await
    }

    /// For a pack whose file has been deleted.
    pub async fn forget_pack(&self, name: &str) -> Result<()> {
        self.writer.write(vec![sql!("DELETE FROM packs WHERE name = ?", name)], Durability::Written).await
    }
}

fn finish_pack(name: &str, expected_objects: i64) -> Sql {
    let update =
        "UPDATE packs SET state = CASE (SELECT count(*) FROM objects WHERE pack = name) WHEN ? THEN 'whole' ELSE 'has_gaps' END
                  WHERE name = ?";
    sql!(update, expected_objects, name)
}
