//! The indexed lookups behind routing. None reads more rows as more sessions are stored.

use sqlx::types::Json;

use super::{Result, Store, blob};
use crate::conversation::{Candidate, Digest, Exchange, MAX_CANDIDATES, Row, Trace};
use crate::id::{SessionId, TurnId};

const TIPS: &str = "SELECT s.id, t.id, t.trace, l.outcome IS NULL, s.marked
                    FROM tips p JOIN sessions s ON s.id = p.session_id JOIN turns t ON t.id = p.turn_id
                    JOIN turns l ON l.id = s.last
                    WHERE p.digest = $1 ORDER BY p.seq DESC LIMIT $2";

const POINTS: &str = "SELECT s.id, t.id, t.trace, FALSE, s.marked
                      FROM turns t JOIN sessions s ON s.id = t.session_id
                      WHERE t.point = $1 ORDER BY t.seq DESC LIMIT $2";

impl Store {
    /// What a row's keys find, without their likenesses.
    pub async fn candidates(&self, row: Row, keys: &[Digest]) -> Result<Vec<Candidate>> {
        let mut found: Vec<Candidate> = Vec::new();
        for &key in keys {
            let query = sqlx::query_as(if row == Row::Earlier { POINTS } else { TIPS });
            let rows: Vec<(SessionId, TurnId, Json<Trace>, bool, bool)> =
                query.bind(blob(key)).bind(MAX_CANDIDATES as i64).fetch_all(&self.readers).await?;
            for (session, turn, Json(trace), busy, marked) in rows {
                if found.iter().all(|candidate| candidate.turn != turn) {
                    found.push(Candidate { session, turn, trace, busy, marked, likeness: None });
                }
            }
        }
        Ok(found)
    }

    /// The exchanges up to and with a turn's own: all, or at least `count`.
    pub async fn trail(&self, id: &TurnId, count: usize) -> Result<Vec<Exchange>> {
        let sql = "WITH RECURSIVE line AS (
                       SELECT id, parent_id, number, trace, 1 AS steps FROM turns WHERE id = $1
                       UNION ALL SELECT t.id, t.parent_id, t.number, t.trace, steps + 1
                       FROM turns t JOIN line ON t.id = line.parent_id WHERE steps < $2)
                   SELECT trace, CASE number WHEN 0 THEN (SELECT trail FROM turn_inputs WHERE turn_id = id) END
                   FROM line ORDER BY steps DESC";
        type Step = (Json<Trace>, Option<Json<Vec<Exchange>>>);
        let steps: Vec<Step> = sqlx::query_as(sql).bind(id).bind(count as i64).fetch_all(&self.readers).await?;
        Ok(steps.into_iter().flat_map(|(trace, given)| given.map_or(vec![trace.last], |given| given.0)).collect())
    }
}

#[cfg(test)]
mod tests {
    use sqlx::{AssertSqlSafe, Row as _};

    use super::*;

    #[tokio::test]
    async fn lookups_neither_scan_nor_sort() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).await.unwrap();
        for sql in [TIPS, POINTS] {
            let explain = sqlx::query(AssertSqlSafe(format!("EXPLAIN QUERY PLAN {sql}"))).bind(vec![0u8]).bind(1);
            let plan = explain.fetch_all(&store.readers).await.unwrap();
            let steps: Vec<String> = plan.iter().map(|step| step.get("detail")).collect();
            assert!(!steps.is_empty() && steps.iter().all(|step| step.starts_with("SEARCH")), "{steps:?}");
        }
    }
}
