//! The counts by which a key's limits hold across replicas. These tables are only in PostgreSQL.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::sql::{Json, Row, sql};
use super::{Durability, KeyUsage, Result, Store};
use crate::day::Day;
use crate::id::KeyId;

/// One of the sessions that a key's `max_sessions` counts.
#[derive(Clone, Debug)]
pub struct SlotRecord {
    pub replica: String,
    /// Its replica's number for it.
    pub number: u64,
    pub state: SharedSlotState,
    /// When it got that state, in microseconds.
    pub since: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SharedSlotState {
    Waiting,
    Busy,
    Idle,
    Leaving,
}

impl Store {
    /// Counts a request if the key has made fewer in the last minute. If not, it returns how long the key must wait.
    pub async fn count_request(&self, key: &KeyId, per_minute: u32) -> Result<Option<Duration>> {
        let call = sql!("SELECT count_request(?, ?) AS wait", key, per_minute);
        let wait = self.row(call, |row| row.get::<Option<u64>>("wait")).await?;
        Ok(wait.flatten().map(Duration::from_millis))
    }

    /// Only the counts of today and of this month.
    pub async fn recent_key_usage(&self, key: &KeyId, today: Day) -> Result<KeyUsage> {
        let select = "SELECT CAST(sum(tokens) FILTER (WHERE day = ?) AS BIGINT) AS today,
                          CAST(sum(cost) FILTER (WHERE day = ?) AS BIGINT) AS of_day, CAST(sum(cost) AS BIGINT) AS of_month
                      FROM key_days WHERE key_id = ? AND day BETWEEN ? AND ?";
        let read = |row: &Row| {
            Ok(KeyUsage {
                tokens_today: row.get("today")?,
                cost_today: row.money("of_day")?,
                cost_this_month: row.money("of_month")?,
                ..KeyUsage::default()
            })
        };
        Ok(self.row(sql!(select, today, today, key, today.first_of_month(), today), read).await?.unwrap_or_default())
    }

    /// A key's slots on all replicas, in the order in which they were first written.
    pub async fn key_slots(&self, key: &KeyId) -> Result<Vec<SlotRecord>> {
        let select = "SELECT replica_id, number, state, CAST(extract(EPOCH FROM since) * 1000000 AS BIGINT) AS since
                      FROM key_slots WHERE key_id = ? ORDER BY seq";
        let read = |row: &Row| {
            Ok(SlotRecord {
                replica: row.get("replica_id")?,
                number: row.get("number")?,
                state: row.parsed("state")?,
                since: row.get("since")?,
            })
        };
        self.rows(sql!(select, key), read).await
    }

    /// Adds or changes some of a replica's slots, and deletes those that have no state.
    pub async fn set_key_slots(&self, replica: &str, slots: &[(u64, KeyId, Option<SharedSlotState>)]) -> Result<()> {
        let upsert =
            "INSERT INTO key_slots (replica_id, number, key_id, state, since) VALUES (?, ?, ?, ?, clock_timestamp())
                      ON CONFLICT (replica_id, number) DO UPDATE SET state = excluded.state, since = excluded.since";
        let statements = slots.iter().map(|(number, key, state)| match state {
            Some(state) => sql!(upsert, replica, number.cast_signed(), key, Json(state)),
            None => sql!("DELETE FROM key_slots WHERE replica_id = ? AND number = ?", replica, number.cast_signed()),
        });
        self.writer.write(statements.collect(), Durability::Written).await
    }
}
