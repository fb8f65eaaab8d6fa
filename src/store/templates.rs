//! The rows of templates: workspaces and homes as a clone and a setup have left them.

use super::sql::{Row, sql};
use super::{Durability, Result, Store, now};
use crate::id::SessionId;

/// A back end keeps its files as it does those of a session with this id.
#[derive(Clone, Debug)]
pub struct Template {
    pub id: SessionId,
    /// A hash of the repositories' lock files.
    pub locks: String,
}

impl Store {
    /// The templates that are whole for one recipe, the most recently used first.
    pub async fn templates(&self, recipe: &str) -> Result<Vec<Template>> {
        let select = sql!(
            "SELECT id, locks FROM templates WHERE recipe = ? AND used_at IS NOT NULL ORDER BY used_at DESC",
            recipe
        );
        self.rows(select, |row: &Row| Ok(Template { id: row.parsed("id")?, locks: row.get("locks")? })).await
    }

    /// It counts as whole only after [`Self::use_template`].
    pub async fn begin_template(&self, recipe: &str, template: &Template) -> Result<()> {
        let insert = sql!(
            "INSERT INTO templates (id, recipe, locks, created_at) VALUES (?, ?, ?, ?)",
            &template.id,
            recipe,
            template.locks.as_str(),
            now()
        );
        self.writer.write(vec![insert], Durability::Synced).await
    }

    pub async fn use_template(&self, id: &SessionId) -> Result<()> {
        self.writer
            .write(vec![sql!("UPDATE templates SET used_at = ? WHERE id = ?", now(), id)], Durability::Synced)
            .await
    }

    /// Says that its files are about to be removed.
    pub async fn withdraw_template(&self, id: &SessionId) -> Result<()> {
        self.writer.write(vec![sql!("UPDATE templates SET used_at = NULL WHERE id = ?", id)], Durability::Synced).await
    }

    pub async fn forget_template(&self, id: &SessionId) -> Result<()> {
        self.writer.write(vec![sql!("DELETE FROM templates WHERE id = ?", id)], Durability::Synced).await
    }

    /// Each template's id, recipe and time of creation, the most recently used first. One that is not whole has no time.
    pub async fn all_templates(&self) -> Result<Vec<(SessionId, String, Option<i64>)>> {
        let select = sql!(
            "SELECT id, recipe, CASE WHEN used_at IS NOT NULL THEN created_at END AS made FROM templates
             ORDER BY used_at DESC NULLS LAST"
        );
        self.rows(select, |row| Ok((row.parsed("id")?, row.get("recipe")?, row.get("made")?))).await
    }
}
