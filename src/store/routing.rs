//! The indexed lookups behind routing. None reads more rows as more sessions are stored.

use moorage_protocol::id::TurnId;

use super::sql::{Row, Sql, sql};
use super::{Result, Store, TurnKind};
use crate::id::SessionId;
use crate::routing::{Candidate, Digest, Exchange, HistoryHash, MAX_CANDIDATES, MatchRule};

macro_rules! select_candidates {
    ($is_busy:literal, $rest:literal) => {
        concat!(
            "SELECT ? AS lookup, s.id AS session, s.parent_id, coalesce(s.spec ->> 'root', s.id) AS root,
                 s.has_hidden_state, t.id AS turn, t.history_hash, t.files_changed,
                 NOT t.delivered OR t.outcome ->> 'stop_reason' IN ('interrupted', 'failed') AS may_be_cut, ",
            $is_busy,
            " AS is_busy ",
            $rest,
            " DESC LIMIT ?"
        )
    };
}

fn lookup(rule: MatchRule) -> &'static str {
    match rule {
        MatchRule::Whole | MatchRule::Loose => select_candidates!(
            "l.outcome IS NULL",
            "FROM resume_keys k JOIN sessions s ON s.id = k.session_id JOIN turns t ON t.id = k.turn_id
             JOIN turns l ON l.id = s.last WHERE k.digest = ? ORDER BY k.seq"
        ),
        MatchRule::Earlier => select_candidates!(
            "FALSE",
            "FROM turns t JOIN sessions s ON s.id = t.session_id WHERE t.point = ? ORDER BY t.seq"
        ),
        MatchRule::EarlierTail => select_candidates!(
            "FALSE",
            "FROM turns t JOIN sessions s ON s.id = t.session_id WHERE t.tail = ? ORDER BY t.seq"
        ),
    }
}

fn read_candidate(row: &Row) -> Result<Candidate> {
    Ok(Candidate {
        session: row.parsed("session")?,
        parent: row.parsed("parent_id")?,
        root: row.parsed("root")?,
        turn: row.parsed("turn")?,
        hash: row.json("history_hash")?,
        is_busy: row.get("is_busy")?,
        has_hidden_state: row.get("has_hidden_state")?,
        files_changed: row.get("files_changed")?,
        may_be_cut: row.get::<Option<bool>>("may_be_cut")?.unwrap_or(true),
        details: None,
    })
}

impl Store {
    /// What each rule's key finds, newest first and without the details.
    pub async fn candidates(&self, keys: Vec<(MatchRule, Digest)>) -> Result<Vec<(MatchRule, Vec<Candidate>)>> {
        let lookups: Vec<Sql> = (0_i64..)
            .zip(&keys)
            .map(|(index, (rule, key))| sql!(lookup(*rule), index, key, MAX_CANDIDATES as i64))
            .collect();
        let mut found: Vec<_> = keys.into_iter().map(|(rule, _)| (rule, Vec::new())).collect();
        let read = |row: &Row| Ok((row.get::<u32>("lookup")?, read_candidate(row)?));
        for (index, candidate) in self.rows_of_all(&lookups, read).await? {
            found[index as usize].1.push(candidate);
        }
        Ok(found)
    }

    /// The roots of some deleted sessions that have had this point.
    pub async fn deleted_roots(&self, point: Digest) -> Result<Vec<SessionId>> {
        self.rows(sql!("SELECT root FROM deleted_points WHERE point = ? LIMIT 2", point), |row| row.parsed("root"))
            .await
    }

    /// The roots of some sessions, deleted or not, that have had one of these points. Two for each tell a tie.
    pub async fn roots_at(&self, points: Vec<Digest>) -> Result<Vec<SessionId>> {
        if points.is_empty() {
            return Ok(Vec::new());
        }
        let select = "SELECT DISTINCT root FROM (
                          SELECT coalesce(s.spec ->> 'root', s.id) AS root
                          FROM turns t JOIN sessions s ON s.id = t.session_id WHERE t.point = ?
                          UNION ALL SELECT root FROM deleted_points WHERE point = ?) roots
                      LIMIT 2";
        let lookups: Vec<Sql> = points.iter().map(|point| sql!(select, point, point)).collect();
        self.rows_of_all(&lookups, |row| row.parsed("root")).await
    }

    /// The exchanges up to and including a turn's own: all of them, or at least the last `count`.
    pub async fn exchanges(&self, id: &TurnId, count: usize) -> Result<Vec<Exchange>> {
        // Only the rows that add an exchange to the client's history make the depth grow.
        let line = sql!(
            "WITH RECURSIVE line AS (
                 SELECT seq, id, parent_id, kind, history_hash, CAST(history_hash ->> 'depth' AS BIGINT) - ? AS least_depth
                 FROM turns WHERE id = ?
                 UNION ALL SELECT t.seq, t.id, t.parent_id, t.kind, t.history_hash, least_depth
                 FROM turns t JOIN line ON t.id = line.parent_id
                 WHERE CAST(line.history_hash ->> 'depth' AS BIGINT) > least_depth)
             SELECT kind, history_hash,
                 CASE kind WHEN 'history' THEN (SELECT exchanges FROM turn_inputs WHERE turn_id = id) END AS given
             FROM line ORDER BY seq",
            count as i64,
            id
        );
        let read = |row: &Row| Ok((row.parsed("kind")?, row.json("history_hash")?, row.json("given")?));
        let steps: Vec<(TurnKind, HistoryHash, Option<Vec<Exchange>>)> = self.rows(line, read).await?;
        let mut exchanges: Vec<Exchange> = Vec::new();
        for (kind, hash, given) in steps {
            // The start of a fork repeats the turn that it points at. A turn that gave no reply is no exchange of the
            // client's, though the agent's context goes through it. A continuation replaces the exchange before it.
            if kind == TurnKind::Fork || hash.continues.is_some() || exchanges.last().is_some_and(Exchange::is_open) {
                exchanges.pop();
            }
            exchanges.extend(given.unwrap_or_else(|| vec![hash.last]));
        }
        Ok(exchanges)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn lookups_neither_scan_nor_sort() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).await.unwrap();
        for text in MatchRule::ALL.map(lookup) {
            let explain = sql!(format!("EXPLAIN QUERY PLAN {text}"), 0_i64, Digest::default(), 1_i64);
            let steps: Vec<String> = store.rows(explain, |row| row.get("detail")).await.unwrap();
            assert!(!steps.is_empty() && steps.iter().all(|step| step.starts_with("SEARCH")), "{steps:?}");
        }
    }
}
