//! Deleting sessions and turns. A turn that is in a later turn's context, in its own session or in a fork, is hidden at
//! once but keeps its text until the last such turn has gone.

use moorage_protocol::id::TurnId;
use moorage_protocol::turn::Event;

use super::sql::{Json, Sql, dialects, sql};
use super::turns::select_front_data;
use super::{Durability, Result, Store, overview, search};
use crate::id::SessionId;

/// The turns of a session that are in the context of a fork. Both parameters are that session.
const NEEDED_BY_FORKS: &str = "
    WITH RECURSIVE needed (id) AS (
        SELECT t.id FROM turns t WHERE t.session_id = ? AND EXISTS (SELECT 1 FROM turns f WHERE f.fork_of = t.id)
        UNION SELECT t.parent_id FROM turns t JOIN needed ON t.id = needed.id
              WHERE t.session_id = ? AND t.parent_id IS NOT NULL)
    SELECT id FROM needed";

/// The conversation that goes with a session, which is the parameter. One that has had no reply outlives it.
const CONVERSATION: &str = "
    SELECT c.id FROM sessions s JOIN conversations c ON c.id = s.name AND c.key_id = s.key_id
    WHERE s.id = ? AND EXISTS (SELECT 1 FROM turns t WHERE t.session_id = s.id AND t.point IS NOT NULL AND t.number > 0)";

impl Store {
    /// Afterwards no lookup finds the session or its turns, and no file has text of it that no fork needs.
    /// Returns the nearest session that it descends from and that is left, if there is one.
    pub async fn delete_session(&self, id: &SessionId) -> Result<Option<SessionId>> {
        let ancestors = self.deleted_ancestors(id).await?;
        let front_data = sql!(
            "SELECT front_data FROM turn_inputs JOIN turns ON id = turn_id WHERE session_id = ? AND front_data LIKE '@%'",
            id
        );
        let front_data: Vec<String> = self.rows(front_data, |row| row.get("front_data")).await?;

        let conversation = sql!(format!("SELECT id FROM conversations WHERE id IN ({CONVERSATION})"), id);
        let conversation: Option<String> = self.row(conversation, |row| row.get("id")).await?;

        self.shrink_index(id).await?;
        let mut statements = hide(id);
        let mut deleted: Vec<&SessionId> = std::iter::once(id).chain(&ancestors).collect();
        statements.extend(deleted.iter().flat_map(|id| remove_unneeded_rows(id)));
        self.writer.write(statements, Durability::Purged).await?;

        for column in front_data {
            self.remove_value(&column).await?;
        }
        // An ancestor that goes on may have just written a value whose row is not there yet.
        if let Some(last) = ancestors.last()
            && self.session(last).await?.is_some()
        {
            deleted.pop();
        }
        for id in deleted.into_iter().map(SessionId::as_str).chain(conversation.as_deref()) {
            self.remove_unused_values(id, i64::MAX).await?;
        }
        Ok(ancestors.last().cloned())
    }

    /// Takes a turn out of every route, with the history that its request brought along.
    pub async fn hide_turn(&self, session: &SessionId, id: &TurnId) -> Result<()> {
        let front_data: Option<String> = self.row(select_front_data(id), |row| row.get("value")).await?;
        let statements = vec![
            sql!("UPDATE turn_inputs SET front_data = NULL WHERE turn_id = ?", id),
            sql!("UPDATE turns SET is_deleted = 1, opening = NULL, metadata = NULL, request = NULL WHERE id = ?", id),
            sql!(
                "UPDATE turns SET is_deleted = 1, opening = NULL
                 WHERE id = (SELECT parent_id FROM turns WHERE id = ?) AND kind = 'history' AND runner_turn_id IS NULL",
                id
            ),
            search::remove_hidden(id),
            overview::update_last_status(session),
        ];
        self.writer.write(statements, Durability::Purged).await?;
        self.remove_value(&front_data.unwrap_or_default()).await
    }

    /// The sessions that have a hidden turn whose text has not been erased.
    pub async fn sessions_with_hidden_turns(&self) -> Result<Vec<SessionId>> {
        self.rows(sql!("SELECT DISTINCT session_id FROM turns WHERE is_deleted = 1"), |row| row.parsed("session_id"))
            .await
    }

    /// The hidden turns of a session that still have their text, though no other turn's context needs it.
    pub async fn erasable_turns(&self, session: &SessionId) -> Result<Vec<TurnId>> {
        let select = sql!(
            "WITH RECURSIVE needed (id) AS (
                 SELECT t.id FROM turns t WHERE t.session_id = ?
                     AND (t.is_deleted = 0 OR t.outcome IS NULL OR EXISTS (SELECT 1 FROM turns f WHERE f.fork_of = t.id))
                 UNION SELECT t.parent_id FROM turns t JOIN needed ON t.id = needed.id
                       WHERE t.session_id = ? AND t.parent_id IS NOT NULL)
             SELECT id FROM turns JOIN turn_inputs ON turn_id = id WHERE session_id = ? AND id NOT IN (SELECT id FROM needed)",
            session,
            session,
            session
        );
        self.rows(select, |row| row.parsed("id")).await
    }

    /// The session's parent, that one's parent and so on, as far as their rows are left. One that is deleted at this
    /// very moment does not show as deleted yet, so the list ends with the first that is not.
    async fn deleted_ancestors(&self, id: &SessionId) -> Result<Vec<SessionId>> {
        let ancestors = sql!(
            "WITH RECURSIVE line (id, parent_id, goes_on, depth) AS (
                 SELECT id, parent_id, TRUE, 0 FROM sessions WHERE id = ?
                 UNION ALL SELECT s.id, s.parent_id, s.is_deleted, depth + 1
                 FROM sessions s JOIN line ON s.id = line.parent_id WHERE goes_on)
             SELECT id FROM line WHERE depth > 0 ORDER BY depth",
            id
        );
        self.rows(ancestors, |row| row.parsed("id")).await
    }
}

fn hide(id: &SessionId) -> Vec<Sql> {
    vec![
        sql!(format!("DELETE FROM conversations WHERE id IN ({CONVERSATION})"), id),
        // Its client may come back, and must not be taken for someone else who has opened with the same words.
        sql!(
            "INSERT INTO deleted_points
             SELECT point, coalesce(spec ->> 'root', s.id) FROM sessions s JOIN turns t ON t.session_id = s.id
             WHERE s.id = ? AND NOT one_shot AND point IS NOT NULL AND NOT CAST(scope ->> 'personal' AS BOOLEAN)
                 AND CAST(history_hash ->> 'depth' AS BIGINT) <= 3
             ON CONFLICT DO NOTHING",
            id
        ),
        sql!(
            "UPDATE sessions SET is_deleted = TRUE, name = NULL, spec = '{}', metadata = NULL, logs = NULL, servers = NULL,
                 front_data = NULL, exit = NULL, state = 'stopped', one_shot = FALSE, lacks_files = FALSE, retention = 'forever',
                 waiting_messages = 0, title = NULL
             WHERE id = ?",
            id
        ),
        search::remove_session(id),
        sql!("DELETE FROM checkpoint_roots WHERE session_id = ?", id),
        // The others go with their turns.
        sql!("DELETE FROM messages WHERE session_id = ? AND (state <> 'delivered' OR content IS NULL)", id),
        sql!("DELETE FROM resume_keys WHERE session_id = ?", id),
        sql!(
            "UPDATE turns SET point = NULL, tail = NULL, request = NULL, metadata = NULL, changes = NULL, opening = NULL
             WHERE session_id = ?",
            id
        ),
        sql!(
            "UPDATE turn_inputs SET front_data = NULL
             WHERE front_data IS NOT NULL AND turn_id IN (SELECT id FROM turns WHERE session_id = ?)",
            id
        ),
    ]
}

/// Does nothing to a session that is not deleted.
fn remove_unneeded_rows(id: &SessionId) -> [Sql; 3] {
    let if_deleted = "(SELECT id FROM sessions WHERE id = ? AND is_deleted)";
    let events = format!(
        "DELETE FROM events WHERE session_id = {if_deleted} AND (turn_id IS NULL OR turn_id NOT IN ({NEEDED_BY_FORKS}))"
    );
    let turns = format!("DELETE FROM turns WHERE session_id = {if_deleted} AND id NOT IN ({NEEDED_BY_FORKS})");
    let session = format!(
        "DELETE FROM sessions WHERE id = {if_deleted} AND NOT EXISTS (SELECT 1 FROM turns WHERE session_id = ?)"
    );
    [sql!(events, id, id, id), sql!(turns, id, id, id), sql!(session, id, id)]
}

/// What stands for each event of a deleted turn, so that the numbers of a session's events have no gaps.
pub(super) fn deleted_event() -> Event {
    Event::System { subtype: "deleted".into(), text: String::new() }
}

/// Removes a hidden turn's text. Its row stays, and its large values are garbage from now on.
pub(super) fn erase_turn(id: &TurnId) -> [Sql; 4] {
    [
        sql!("UPDATE messages SET content = NULL WHERE turn_id = ?", id),
        sql!("DELETE FROM turn_inputs WHERE turn_id = ?", id),
        sql!("UPDATE events SET event = ? WHERE turn_id = ?", Json(deleted_event()), id),
        sql!(
            concat!(
                "UPDATE turns SET is_deleted = 2, point = NULL, tail = NULL, outcome = ",
                dialects!("json_remove(outcome, '$.calls', '$.error')", "as_jsonb(outcome) - 'calls' - 'error'"),
                " WHERE id = ?"
            ),
            id
        ),
    ]
}
