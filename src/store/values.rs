//! Large values, which are stored by reference. All sessions share one writer, and 32 MiB would take it for 0.3 s.
//!
//! A column holds either JSON, or `@` and the key of a blob that has the JSON. The key is `SESSION/TURN/RANDOM`, so a
//! blob is garbage once its turn has no row. A message stands in the place of the turn for as long as it waits.

use std::collections::HashMap;

use moorage_protocol::failure::Failure;
use moorage_protocol::id::{MessageId, TurnId};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::from_blob;
use super::row::damaged;
use super::sql::sql;
use super::{Result, Store};
use crate::heavy;
use crate::id::ConversationId;

pub const MAX_INLINE_BYTES: usize = 256 << 10;
/// Stands in the place of the turn in the key of an event that belongs to none, or of a conversation's item.
const NO_TURN: &str = "session";

/// Writes the large values of one change, before its rows.
pub struct ValueWriter<'a> {
    store: &'a Store,
    /// The id of a session or a conversation.
    owner: &'a str,
    keys: Vec<String>,
}

impl<'a> ValueWriter<'a> {
    pub fn new(store: &'a Store, owner: &'a str) -> Self {
        Self { store, owner, keys: Vec::new() }
    }

    /// Returns what the column is to hold.
    pub async fn put(&mut self, turn: Option<&TurnId>, value: &impl Serialize) -> Result<String> {
        self.put_for(turn.map_or(NO_TURN, TurnId::as_str), value).await
    }

    /// The same for a value that belongs to the turn or the message with this id.
    pub async fn put_for(&mut self, id: &str, value: &impl Serialize) -> Result<String> {
        let json = serde_json::to_string(value).map_err(Failure::internal)?;
        if json.len() <= MAX_INLINE_BYTES {
            return Ok(json);
        }
        let key = format!("{}/{id}/{}", self.owner, uuid::Uuid::new_v4().simple());
        self.store.values.put(&key, json.into()).await.map_err(from_blob)?;
        let column = format!("@{key}");
        self.keys.push(key);
        Ok(column)
    }

    /// Removes the values again, because their rows could not be written. What cannot be removed goes with its session.
    pub async fn discard(self) {
        for key in &self.keys {
            let _ = self.store.values.delete(key).await;
        }
    }
}

impl Store {
    /// Parses a column that [`ValueWriter::put`] has made. Also returns the size of the JSON.
    pub(super) async fn value<T: DeserializeOwned>(&self, column: String) -> Result<(T, usize)> {
        let json = match column.strip_prefix('@') {
            Some(key) => self.values.get(key).await.map_err(from_blob)?,
            None => column.into(),
        };
        let value = heavy::sized(json.len(), async { serde_json::from_slice(&json) }).await;
        Ok((value.map_err(|error| damaged("value", &error))?, json.len()))
    }

    /// Removes the blob that a column named, if it named one.
    pub(super) async fn remove_value(&self, column: &str) -> Result<()> {
        match column.strip_prefix('@') {
            Some(key) => self.values.delete(key).await.map_err(from_blob),
            None => Ok(()),
        }
    }

    /// Removes the blobs below `prefix` that belong to no row. A blob is written before its row, so only those that
    /// were written before the time `written_before` are looked at.
    pub async fn remove_unused_values(&self, prefix: &str, written_before: i64) -> Result<()> {
        let mut is_used = HashMap::new();
        for (key, written_at) in self.values.list(prefix).await.map_err(from_blob)? {
            let Some((owner, _)) = key.rsplit_once('/').filter(|_| written_at < written_before) else { continue };
            if !is_used.contains_key(owner) {
                is_used.insert(owner.to_owned(), self.has_owner(owner).await?);
            }
            if !is_used[owner] {
                self.values.delete(&key).await.map_err(from_blob)?;
            }
        }
        Ok(())
    }

    async fn has_owner(&self, owner: &str) -> Result<bool> {
        let lookup = match owner.split_once('/') {
            Some((id, NO_TURN)) if id.starts_with(ConversationId::PREFIX) => {
                sql!("SELECT 1 FROM conversations WHERE id = ?", id)
            }
            Some((session, NO_TURN)) => sql!("SELECT 1 FROM sessions WHERE id = ? AND NOT is_deleted", session),
            Some((_, id)) if id.starts_with(MessageId::PREFIX) => {
                sql!("SELECT 1 FROM messages WHERE id = ? AND state IN ('waiting', 'starting')", id)
            }
            Some((_, turn)) => sql!("SELECT 1 FROM turn_inputs WHERE turn_id = ?", turn),
            None => return Ok(true),
        };
        Ok(self.row(lookup, |_| Ok(())).await?.is_some())
    }
}
