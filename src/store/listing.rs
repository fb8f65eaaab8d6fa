//! Lists of sessions, with their filters and orders.

use std::collections::HashSet;
use std::fmt;

use super::delegates::{COORDINATOR, IS_NO_DELEGATE};
use super::sql::{Json, Sql, dialects, sql};
use super::{Result, Search, SessionRecord, State, Store, TurnStatus};
use crate::id::{KeyId, SessionId};

/// The same as [`SessionRecord::needs_approval`].
const NEEDS_APPROVAL: &str = "(state = 'waiting' AND last_status IS NOT DISTINCT FROM 'running')";

/// Which sessions to list.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// None lists those of every key.
    pub key: Option<KeyId>,
    pub order: Order,
    /// For the orders by creation, the session after which the page starts.
    pub after: Option<SessionId>,
    pub live_only: bool,
    /// Whether to leave out delegates, prewarmed environments, and sessions that have no agent or serve one request.
    pub main_only: bool,
    /// The saved agent that they were made from or, if there was none, their profile.
    pub agent: Option<String>,
    /// Keys and texts that their metadata must have.
    pub labels: Vec<(String, String)>,
    pub profile: Option<String>,
    /// An empty list allows all, here and in `last_statuses`.
    pub states: Vec<State>,
    pub last_statuses: Vec<TurnStatus>,
    /// The session whose forks and delegates they are.
    pub parent: Option<SessionId>,
    pub search: Option<Search>,
    pub limit: u32,
}

#[derive(Clone, Debug, Default)]
pub enum Order {
    #[default]
    OldestFirst,
    NewestFirst,
    /// Those that need an approval, and then the others, each by their last use. The page starts after the cursor.
    Recent(Option<Cursor>),
}

/// A place in the order by use. It stays where it is when its session is used again or deleted.
#[derive(Clone, Debug)]
pub struct Cursor {
    needs_approval: bool,
    used_at: i64,
    id: SessionId,
}

impl Cursor {
    pub fn of(session: &SessionRecord) -> Self {
        Self { needs_approval: session.needs_approval(), used_at: session.status.used_at, id: session.id.clone() }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let [group, used_at, id] = text.split('.').collect::<Vec<_>>()[..] else { return None };
        Some(Self { needs_approval: group == "1", used_at: used_at.parse().ok()?, id: SessionId::parse(id)? })
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", u8::from(self.needs_approval), self.used_at, self.id)
    }
}

impl Filter {
    fn is_live_only(&self) -> bool {
        self.live_only || (!self.states.is_empty() && !self.states.contains(&State::Stopped))
    }

    /// SQLite has no statistics, so this names the index wherever it might choose a worse one.
    fn select(&self, is_live_only: bool) -> Sql {
        let index = match &self.order {
            _ if is_live_only => dialects!("INDEXED BY sessions_live", ""),
            // Such a table is still read by `seq`.
            _ if self.parent.is_some() => dialects!("NOT INDEXED", ""),
            Order::Recent(_) => dialects!("INDEXED BY sessions_recent", ""),
            Order::OldestFirst | Order::NewestFirst => "",
        };
        let mut select = sql!(format!("SELECT * FROM sessions {index} WHERE NOT is_deleted"));
        for condition in self.conditions(is_live_only) {
            select.append(" AND ", condition);
        }
        select
    }

    fn conditions(&self, is_live_only: bool) -> Vec<Sql> {
        let mut all = Vec::from_iter(is_live_only.then(|| sql!("state <> 'stopped'")));
        all.extend(self.key.iter().map(|key| sql!("key_id = ?", key)));
        all.extend(self.profile.iter().map(|profile| sql!("profile = ?", profile)));
        all.extend(self.agent.iter().map(|agent| sql!("coalesce(agent_id, profile) = ?", agent)));
        if !self.states.is_empty() {
            all.push(sql!("state IN (SELECT value FROM json_each(?))", Json(&self.states)));
        }
        if !self.last_statuses.is_empty() {
            all.push(sql!("last_status IN (SELECT value FROM json_each(?))", Json(&self.last_statuses)));
        }
        if self.main_only {
            all.push(sql!(format!(
                "NOT one_shot AND {IS_NO_DELEGATE} AND spec ->> 'environment' IS NULL
                 AND NOT EXISTS (SELECT 1 FROM environments WHERE session_id = sessions.id AND NOT is_attached)"
            )));
        }
        let has_label = dialects!(
            "EXISTS (SELECT 1 FROM json_each(CASE WHEN json_valid(metadata) THEN metadata END) label
                     WHERE label.key = ? AND label.value = ?)",
            "as_jsonb(metadata) @> jsonb_build_object(?, ?)"
        );
        all.extend(self.labels.iter().map(|(key, value)| sql!(has_label, key, value)));
        if let Some(parent) = &self.parent {
            let is_child = format!(
                "seq IN (SELECT seq FROM sessions WHERE parent_id = ? AND NOT is_deleted AND {IS_NO_DELEGATE}
                         UNION ALL SELECT seq FROM sessions WHERE {COORDINATOR} = ?)"
            );
            all.push(sql!(is_child, parent, parent));
        }
        if let Some(patterns) = self.search.as_ref().map(Search::patterns) {
            let has_word =
                concat!("seq IN (SELECT rowid >> 32 FROM search WHERE ", dialects!("search MATCH", "text @@"), " ?)");
            all.extend(patterns.iter().map(|pattern| sql!(has_word, pattern)));
            all.extend(patterns.is_empty().then(|| sql!("FALSE")));
        }
        all
    }

    fn by_creation(&self, comparison: &str, direction: &str) -> Sql {
        let mut select = self.select(self.is_live_only());
        if let Some(after) = &self.after {
            select.append(" AND ", sql!(format!("seq {comparison} (SELECT seq FROM sessions WHERE id = ?)"), after));
        }
        select.append(" ", sql!(format!("ORDER BY seq {direction} LIMIT ?"), self.limit));
        select
    }

    /// One of the two groups of the order by use, unless the cursor is beyond it.
    fn by_use(&self, needs_approval: bool, cursor: Option<&Cursor>) -> Option<Sql> {
        let mut select = self.select(needs_approval || self.is_live_only());
        select.append(if needs_approval { " AND " } else { " AND NOT " }, sql!(NEEDS_APPROVAL));
        match cursor {
            Some(cursor) if cursor.needs_approval == needs_approval => {
                select.append(" AND ", sql!("(used_at, id) < (?, ?)", cursor.used_at, cursor.id));
            }
            Some(_) if needs_approval => return None,
            _ => {}
        }
        select.append(" ", sql!("ORDER BY used_at DESC, id DESC LIMIT ?", self.limit));
        Some(select)
    }
}

impl Store {
    pub async fn list_sessions(&self, filter: &Filter) -> Result<Vec<SessionRecord>> {
        if filter.search.is_some() {
            Box::pin(self.index_newest()).await;
        }
        let selects = match &filter.order {
            Order::OldestFirst => vec![filter.by_creation(">", "ASC")],
            Order::NewestFirst => vec![filter.by_creation("<", "DESC")],
            Order::Recent(cursor) => {
                [true, false].into_iter().filter_map(|group| filter.by_use(group, cursor.as_ref())).collect()
            }
        };
        let mut sessions = self.rows_of_all(&selects, SessionRecord::read).await?;
        // One may have left the first group before the second was read.
        let mut seen = HashSet::new();
        sessions.retain(|session| seen.insert(session.id.clone()));
        sessions.truncate(filter.limit as usize);
        Ok(sessions)
    }
}
