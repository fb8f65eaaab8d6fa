//! What model calls have used and cost, and the budgets of sessions.

use moorage_protocol::money::Usd;
use moorage_protocol::turn::Usage;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::sql::{Row, Sql, sql};
use super::{Durability, Result, SessionRecord, Store};
use crate::day::Day;
use crate::id::{KeyId, SessionId};

/// What the sessions that share a budget may spend together, and have spent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Budget {
    pub cap: Option<Usd>,
    pub spent: Usd,
}

/// What a key has used, as counted at the model proxy.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct KeyUsage {
    pub model_calls: i64,
    pub input_tokens: i64,
    pub cached_tokens: i64,
    pub output_tokens: i64,
    /// Input and output tokens today, in UTC.
    pub tokens_today: i64,
    pub cost: Usd,
    pub cost_today: Usd,
    pub cost_this_month: Usd,
}

pub struct CallRecord {
    pub key: KeyId,
    pub day: Day,
    pub session: Option<SessionId>,
    pub budget_holder: Option<SessionId>,
    pub model: String,
    pub usage: Usage,
    /// None if the model has no price.
    pub cost: Option<Usd>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UsageGroup {
    Key,
    Session,
    Model,
    Day,
}

/// Which calls to add up. Those that agree in all of `groups` make one row.
#[derive(Clone, Debug, Default)]
pub struct UsageFilter {
    pub groups: Vec<UsageGroup>,
    pub key: Option<KeyId>,
    pub session: Option<SessionId>,
    pub from: Option<Day>,
    pub to: Option<Day>,
    pub offset: u32,
    pub limit: u32,
}

/// It has only those of its first four fields by which it is grouped.
#[derive(Clone, Debug)]
pub struct UsageRow {
    pub key: Option<KeyId>,
    pub session: Option<SessionId>,
    pub model: Option<String>,
    pub day: Option<Day>,
    pub sums: UsageSums,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct UsageSums {
    pub model_calls: i64,
    /// The calls of models that had no price. `cost` leaves them out.
    pub unpriced_calls: i64,
    /// All input, with what was read from or written to the cache.
    pub input_tokens: i64,
    pub cached_tokens: i64,
    pub cache_write_tokens: i64,
    pub output_tokens: i64,
    pub cost: Usd,
}

impl Budget {
    pub fn is_reached(&self) -> bool {
        self.cap.is_some_and(|cap| self.spent >= cap)
    }

    pub(super) fn read(row: &Row) -> Result<Self> {
        Ok(Self { cap: row.get::<Option<i64>>("cap")?.map(Usd::from_nanos), spent: row.money("spent")? })
    }
}

impl SessionRecord {
    /// Makes this new session spend from the same budget as `other`.
    pub fn share_budget_of(&mut self, other: &Self) {
        self.spec.budget_holder = Some(other.budget_holder().clone());
        self.budget = other.budget;
    }

    fn budget_holder(&self) -> &SessionId {
        self.spec.budget_holder.as_ref().unwrap_or(&self.id)
    }
}

/// Gives a new session's row its budget. A shared one may have changed since the record was made.
pub(super) fn join_budget(session: &SessionRecord) -> [Sql; 2] {
    let (id, holder, Budget { cap, spent }) = (&session.id, session.budget_holder(), session.budget);
    [
        sql!("UPDATE sessions SET budget_holder = ?, cap = ?, spent = ? WHERE id = ?", holder, cap, spent, id),
        sql!(
            "UPDATE sessions SET cap = other.cap, spent = other.spent
             FROM (SELECT cap, spent FROM sessions WHERE budget_holder = ? AND id <> ? LIMIT 1) other WHERE id = ?",
            holder,
            id,
            id
        ),
    ]
}

impl Store {
    pub async fn budget_holder(&self, session: &SessionId) -> Result<Option<SessionId>> {
        self.row(sql!("SELECT budget_holder FROM sessions WHERE id = ?", session), |row| row.parsed("budget_holder"))
            .await
    }

    pub async fn budget(&self, holder: &SessionId) -> Result<Option<Budget>> {
        self.row(sql!("SELECT cap, spent FROM sessions WHERE budget_holder = ? LIMIT 1", holder), Budget::read).await
    }

    pub async fn set_cap(&self, holder: &SessionId, cap: Option<Usd>) -> Result<()> {
        let update = sql!("UPDATE sessions SET cap = ? WHERE budget_holder = ?", cap, holder);
        self.writer.write(vec![update], Durability::Synced).await
    }

    pub async fn add_call(&self, call: &CallRecord) -> Result<()> {
        let count = |tokens: u64| u32::try_from(tokens).unwrap_or(u32::MAX);
        let cost = call.cost.unwrap_or_default();
        let upsert = sql!(
            "INSERT INTO usage (key_id, day, session_id, model, calls, unpriced_calls, input_tokens, cached_tokens,
                 cache_write_tokens, output_tokens, cost)
             VALUES (?, ?, coalesce(?, ''), ?, 1, ?, ?, ?, ?, ?, ?)
             ON CONFLICT (key_id, day, session_id, model) DO UPDATE SET calls = usage.calls + 1,
                 unpriced_calls = usage.unpriced_calls + excluded.unpriced_calls,
                 input_tokens = usage.input_tokens + excluded.input_tokens,
                 cached_tokens = usage.cached_tokens + excluded.cached_tokens,
                 cache_write_tokens = usage.cache_write_tokens + excluded.cache_write_tokens,
                 output_tokens = usage.output_tokens + excluded.output_tokens,
                 cost = usage.cost + excluded.cost",
            call.key,
            call.day,
            call.session,
            call.model,
            i64::from(call.cost.is_none()),
            count(call.usage.input_tokens),
            count(call.usage.cached_tokens),
            count(call.usage.cache_write_tokens),
            count(call.usage.output_tokens),
            cost,
        );
        let charge = "UPDATE sessions SET spent = spent + ?, cost = cost + CASE WHEN id = ? THEN ? ELSE 0 END
                      WHERE budget_holder = ?";
        let charge = sql!(charge, cost, call.session, cost, call.budget_holder);
        self.writer.write(vec![upsert, charge], Durability::Written).await
    }

    pub async fn key_usage(&self, key: &KeyId, today: Day) -> Result<KeyUsage> {
        let select = "SELECT CAST(sum(calls) AS BIGINT) AS calls, CAST(sum(input_tokens) AS BIGINT) AS input,
                          CAST(sum(cached_tokens) AS BIGINT) AS cached, CAST(sum(output_tokens) AS BIGINT) AS output,
                          CAST(sum(input_tokens + output_tokens) FILTER (WHERE day = ?) AS BIGINT) AS today,
                          CAST(sum(cost) AS BIGINT) AS cost, CAST(sum(cost) FILTER (WHERE day = ?) AS BIGINT) AS of_day,
                          CAST(sum(cost) FILTER (WHERE day >= ?) AS BIGINT) AS of_month
                      FROM usage WHERE key_id = ? GROUP BY key_id";
        let read = |row: &Row| {
            Ok(KeyUsage {
                model_calls: row.get("calls")?,
                input_tokens: row.get("input")?,
                cached_tokens: row.get("cached")?,
                output_tokens: row.get("output")?,
                tokens_today: row.get("today")?,
                cost: row.money("cost")?,
                cost_today: row.money("of_day")?,
                cost_this_month: row.money("of_month")?,
            })
        };
        Ok(self.row(sql!(select, today, today, today.first_of_month(), key), read).await?.unwrap_or_default())
    }

    /// The dearest rows come first. With no groups there is one row, unless there has been no call.
    pub async fn usage(&self, filter: &UsageFilter) -> Result<Vec<UsageRow>> {
        let UsageFilter { groups, key, session, from, to, offset, limit } = filter;
        let column = |group, name| if groups.contains(&group) { name } else { "NULL" };
        let columns = [
            column(UsageGroup::Key, "key_id"),
            column(UsageGroup::Session, "nullif(session_id, '')"),
            column(UsageGroup::Model, "nullif(model, '')"),
            column(UsageGroup::Day, "day"),
        ];
        let [by_key, by_session, by_model, by_day] = columns;
        // Only a plain comparison lets SQLite use the primary key.
        let of_key = if key.is_some() { "key_id = ?" } else { "? IS NULL" };
        let select = format!(
            "SELECT {by_key} AS by_key, {by_session} AS by_session, {by_model} AS by_model, {by_day} AS by_day,
                 CAST(sum(calls) AS BIGINT) AS calls, CAST(sum(unpriced_calls) AS BIGINT) AS unpriced,
                 CAST(sum(input_tokens) AS BIGINT) AS input, CAST(sum(cached_tokens) AS BIGINT) AS cached,
                 CAST(sum(cache_write_tokens) AS BIGINT) AS written, CAST(sum(output_tokens) AS BIGINT) AS output,
                 CAST(sum(cost) AS BIGINT) AS total
             FROM usage
             WHERE {of_key} AND session_id = coalesce(?, session_id) AND day BETWEEN coalesce(?, 0) AND coalesce(?, day)
             GROUP BY 1, 2, 3, 4 ORDER BY total DESC, 1, 2 NULLS FIRST, 3 NULLS FIRST, 4 LIMIT ? OFFSET ?"
        );
        let read = |row: &Row| {
            Ok(UsageRow {
                key: row.parsed("by_key")?,
                session: row.parsed("by_session")?,
                model: row.get("by_model")?,
                day: row.get::<Option<u32>>("by_day")?.map(Day),
                sums: UsageSums {
                    model_calls: row.get("calls")?,
                    unpriced_calls: row.get("unpriced")?,
                    input_tokens: row.get("input")?,
                    cached_tokens: row.get("cached")?,
                    cache_write_tokens: row.get("written")?,
                    output_tokens: row.get("output")?,
                    cost: row.money("total")?,
                },
            })
        };
        self.rows(sql!(select, key, session, from, to, limit, offset), read).await
    }
}
