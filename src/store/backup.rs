//! A copy of the database as it is at one moment, and the changes that make that copy fit to be restored.

use std::path::Path;

use sqlx::{ConnectOptions, Connection};

use super::sql::{Json, query, sql};
use super::{DATABASE_FILE, Durability, Result, SessionRecord, Store};

impl Store {
    /// No large value is deleted for as long as the guard is held.
    pub async fn pause_deletion_of_values(&self) -> impl Send {
        self.values.pause_deletions().await
    }

    /// Writes the database into another directory. Other readers and the writer go on meanwhile.
    pub async fn copy_to(&self, directory: &Path) -> anyhow::Result<()> {
        let mut connection = self.sqlite_options()?.connect().await?;
        query(&[sql!("VACUUM INTO ?", database_in(directory)?)]).execute(&mut connection).await?;
        Ok(connection.close().await?)
    }

    /// Gives a copy the checkpoints' objects that the original in `data_dir` has gained since. The original must have
    /// deleted none meanwhile, so that a number means the same in both. What no session needs is garbage afterwards.
    pub async fn add_later_objects(&self, data_dir: &Path) -> anyhow::Result<()> {
        let options = self.sqlite_options()?.read_only(false).foreign_keys(false);
        let mut connection = options.connect().await?;
        query(&[sql!("ATTACH ? AS original", database_in(data_dir)?)]).execute(&mut connection).await?;
        let statements = [
            sql!("BEGIN"),
            sql!(
                "INSERT OR IGNORE INTO main.object_edges SELECT * FROM original.object_edges
                 WHERE parent > (SELECT coalesce(max(seq), 0) FROM main.objects)"
            ),
            sql!(
                "INSERT INTO main.objects SELECT * FROM original.objects
                 WHERE seq > (SELECT coalesce(max(seq), 0) FROM main.objects)"
            ),
            sql!("INSERT OR REPLACE INTO main.packs SELECT * FROM original.packs"),
            sql!("INSERT OR IGNORE INTO main.open_ingests VALUES ('backup')"),
            sql!("COMMIT"),
        ];
        query(&statements).execute(&mut connection).await?;
        Ok(connection.close().await?)
    }

    /// For a copy, whose sessions have no tasks. It stores the state and what is known of the files.
    pub async fn set_copied_status(&self, session: &SessionRecord) -> Result<()> {
        let status = &session.status;
        let update = sql!(
            "UPDATE sessions SET state = ?, journal = 0, files = ?, files_changed = ?, has_hidden_state = ? WHERE id = ?",
            Json(status.state),
            Json(&status.files),
            status.files_changed,
            status.has_hidden_state,
            session.id
        );
        self.writer.write(vec![update], Durability::Written).await
    }

    /// The next paths in the data directory of the packs and the uploaded files that have rows.
    pub async fn blob_paths(&self, after: &str) -> Result<Vec<String>> {
        let select = "SELECT path FROM (SELECT 'checkpoints/' || name AS path FROM packs
                          UNION ALL SELECT 'files/' || key_id || '/' || id FROM files WHERE size IS NOT NULL) paths
                      WHERE path > ? ORDER BY path LIMIT 10000";
        self.rows(sql!(select, after), |row| row.get("path")).await
    }
}

fn database_in(directory: &Path) -> anyhow::Result<String> {
    let path = directory.join(DATABASE_FILE).into_os_string();
    path.into_string().map_err(|path| anyhow::anyhow!("the path {} is not UTF-8", path.display()))
}
