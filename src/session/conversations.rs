//! Conversations: a list of items that a client can read and edit, whose turns run in one session.
//!
//! A conversation exists before its profile is known, so its session is made by its first turn and has the
//! conversation's id as its name. Each turn brings all the items as its history, as any client of a named session may.
//! The items of a turn's reply are added when the conversation is next opened, so no crash can leave them out.

use std::collections::{HashSet, VecDeque};

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::Message;
use serde_json::Value;

use super::{Sessions, Target, TurnStream, errors};
use crate::access::Caller;
use crate::cluster::Lock;
use crate::id::{ConversationId, SessionId};
use crate::printable::quote;
use crate::store::{ConversationRecord, ItemEntry, SessionRecord, Turn, now};

const MAX_ITEMS: usize = 10_000;
const MAX_BYTES: i64 = 64 << 20;

/// Nobody else uses the conversation while this is held.
pub struct Conversation {
    pub record: ConversationRecord,
    /// Oldest first.
    entries: Vec<ItemEntry>,
    sessions: Sessions,
    session: Option<SessionRecord>,
    is_busy: bool,
    unlisted: VecDeque<Turn>,
    _lock: Lock,
}

/// A turn that has ended, and whose reply is not among the items yet.
pub struct UnlistedTurn {
    /// Its messages, unless they are among the items already.
    pub input: Vec<Message>,
    pub events: TurnStream,
}

impl Sessions {
    /// Each item has an `id`.
    pub async fn create_conversation(
        &self,
        caller: &Caller,
        metadata: Value,
        items: Vec<Value>,
    ) -> Result<ConversationRecord, Failure> {
        let (id, key_id) = (ConversationId::random(), caller.id().clone());
        let record = ConversationRecord { id, key_id, metadata, created_at: now(), turns: 0, head: None };
        self.store().create_conversation(&record, &with_entries(&[], 0, items)).await?;
        Ok(record)
    }

    /// Only its own key finds a conversation. Its items are whole once [`Conversation::next_unlisted`] has no more.
    pub async fn open_conversation(&self, caller: &Caller, id: &str) -> Result<Conversation, Failure> {
        let unknown = || Failure::new(Code::NotFound, format!("There is no conversation {}.", quote(id)));
        let id = ConversationId::parse(id).ok_or_else(unknown)?;
        let lock = self.cluster().lock(&format!("conversation {} {id}", caller.id())).await?;
        let mut conversation = Conversation {
            record: self.store().conversation(caller.id(), &id).await?.ok_or_else(unknown)?,
            entries: self.store().item_entries(&id).await?,
            sessions: self.clone(),
            session: self.store().sessions_named(id.as_str(), Some(caller.id())).await?.pop(),
            is_busy: false,
            unlisted: VecDeque::new(),
            _lock: lock,
        };
        conversation.compare_with_session().await?;
        Ok(conversation)
    }
}

impl Conversation {
    /// Removes the items of turns that have failed or been rewound, and finds the turns that have yet to be listed.
    async fn compare_with_session(&mut self) -> Result<(), Failure> {
        let store = self.sessions.store().clone();
        let Some(status) = self.session.as_ref().map(|session| session.status.clone()) else {
            // A session whose first turn could not be prepared is deleted without its conversation.
            let listed = std::mem::take(&mut self.record.turns);
            self.remove_where(|entry| entry.turn > listed).await?;
            if listed > 0 {
                self.record.head = None;
                self.entries.iter_mut().for_each(|entry| entry.turn = 0);
                store.restart_conversation(&self.record.id).await?;
            }
            return Ok(());
        };
        if (status.turns, &status.head) == (self.record.turns, &self.record.head) {
            return Ok(());
        }
        if let Some(last) = &status.last {
            self.is_busy = store.turn(last).await?.is_some_and(|turn| turn.outcome.is_none());
        }
        if self.is_busy {
            return Ok(());
        }
        let lineage = match &status.head {
            Some(head) => store.lineage(head).await?,
            None => Vec::new(),
        };
        let mut listed = self.record.turns;
        if status.turns == listed {
            // The head has moved without a turn, so the session was rewound.
            let earlier_head = match &self.record.head {
                Some(head) => store.turn(head).await?,
                None => None,
            };
            listed = lineage.last().map_or(0, |head| head.number).min(earlier_head.map_or(0, |head| head.number));
        }
        self.unlisted = lineage.into_iter().filter(|turn| turn.number > listed).collect();
        let kept: HashSet<i64> = self.unlisted.iter().map(|turn| turn.number).collect();
        self.remove_where(|entry| entry.turn > listed && !kept.contains(&entry.turn)).await?;
        if self.unlisted.is_empty() { self.list_turn(Vec::new()).await } else { Ok(()) }
    }

    /// The turn for which [`Self::list_turn`] is to be given items.
    pub async fn next_unlisted(&self) -> Result<Option<UnlistedTurn>, Failure> {
        let Some(turn) = self.unlisted.front() else { return Ok(None) };
        let has_input = self.entries.iter().rev().any(|entry| entry.turn == turn.number);
        let input = if has_input { Vec::new() } else { self.sessions.store().messages(&turn.id).await? };
        Ok(Some(UnlistedTurn { input, events: TurnStream::replay(&self.sessions, turn) }))
    }

    pub async fn list_turn(&mut self, items: Vec<Value>) -> Result<(), Failure> {
        let turn = self.unlisted.pop_front();
        (self.record.turns, self.record.head) = match (&turn, &self.session) {
            (_, Some(session)) if self.unlisted.is_empty() => (session.status.turns, session.status.head.clone()),
            (Some(turn), _) => (turn.number, Some(turn.id.clone())),
            (None, _) => return Ok(()),
        };
        self.insert(turn.map_or(0, |turn| turn.number), items).await.map(drop)
    }

    /// The ids of the items, oldest first.
    pub fn item_ids(&self) -> Vec<&str> {
        self.entries.iter().map(|entry| entry.id.as_str()).collect()
    }

    pub async fn items(&self, ids: &[&str]) -> Result<Vec<Value>, Failure> {
        self.sessions.store().items(&self.record.id, ids).await
    }

    /// The items that the next turn goes on from. Those of a turn that is running are not among them.
    pub async fn history(&self) -> Result<Vec<Value>, Failure> {
        let ended = self.entries.iter().filter(|entry| entry.turn <= self.record.turns);
        self.items(&ended.map(|entry| entry.id.as_str()).collect::<Vec<_>>()).await
    }

    pub fn target(&self) -> Target {
        Target::Named(self.record.id.to_string())
    }

    pub fn check_room(&self, more: &[Value]) -> Result<(), Failure> {
        let bytes: i64 = self.entries.iter().map(|entry| entry.size).chain(more.iter().map(size)).sum();
        if self.entries.len() + more.len() > MAX_ITEMS || bytes > MAX_BYTES {
            let message = "A conversation may have 10,000 items with 64 MiB in all. Attach large files by `file_id`.";
            return Err(Failure::new(Code::RequestTooLarge, message));
        }
        Ok(())
    }

    /// Adds items between two turns, and returns their ids.
    pub async fn add(&mut self, items: Vec<Value>) -> Result<Vec<String>, Failure> {
        self.check_idle()?;
        self.check_room(&items)?;
        self.insert(self.record.turns, items).await
    }

    /// Adds the items with which a turn was asked for, unless its request is a retry.
    pub async fn add_input(&mut self, turn: &TurnId, items: Vec<Value>) -> Result<(), Failure> {
        let number = self.sessions.store().turn(turn).await?.map_or(0, |turn| turn.number);
        if number > self.record.turns && self.entries.iter().all(|entry| entry.turn != number) {
            self.insert(number, items).await?;
        }
        Ok(())
    }

    pub async fn remove(&mut self, id: &str) -> Result<(), Failure> {
        self.check_idle()?;
        self.remove_where(|entry| entry.id == id).await
    }

    pub async fn set_metadata(&mut self, metadata: Value) -> Result<(), Failure> {
        self.record.metadata = metadata;
        self.sessions.store().update_conversation(&self.record, &[]).await
    }

    /// Deletes its session too.
    pub async fn delete(self) -> Result<(), Failure> {
        let work = async move {
            if let Some(session) = self.session_id() {
                self.sessions.delete(session).await?;
            }
            self.sessions.store().delete_conversation(&self.record.id).await.map(|()| drop(self))
        };
        tokio::spawn(work).await.map_err(Failure::internal)?
    }

    pub fn session_id(&self) -> Option<&SessionId> {
        self.session.as_ref().map(|session| &session.id)
    }

    fn check_idle(&self) -> Result<(), Failure> {
        if self.is_busy { Err(errors::busy()) } else { Ok(()) }
    }

    async fn insert(&mut self, turn: i64, items: Vec<Value>) -> Result<Vec<String>, Failure> {
        let items = with_entries(&self.entries, turn, items);
        self.sessions.store().update_conversation(&self.record, &items).await?;
        let ids = items.iter().map(|(entry, _)| entry.id.clone()).collect();
        self.entries.extend(items.into_iter().map(|(entry, _)| entry));
        self.entries.sort_by_key(|entry| entry.turn);
        Ok(ids)
    }

    async fn remove_where(&mut self, goes: impl Fn(&ItemEntry) -> bool) -> Result<(), Failure> {
        let ids: Vec<&str> = self.entries.iter().filter(|entry| goes(entry)).map(|entry| entry.id.as_str()).collect();
        if !ids.is_empty() {
            self.sessions.store().delete_items(&self.record.id, &ids).await?;
            self.entries.retain(|entry| !goes(entry));
        }
        Ok(())
    }
}

/// An item keeps its own id unless another has it. Some clients give all their items the same one.
fn with_entries(existing: &[ItemEntry], turn: i64, items: Vec<Value>) -> Vec<(ItemEntry, Value)> {
    let mut taken: HashSet<String> = existing.iter().map(|entry| entry.id.clone()).collect();
    let entry = |mut item: Value| {
        let mut id = item["id"].as_str().unwrap_or_default().to_owned();
        if !taken.insert(id.clone()) {
            id = format!("item_{}", uuid::Uuid::new_v4().simple());
            item["id"] = id.clone().into();
        }
        (ItemEntry { id, turn, size: size(&item) }, item)
    };
    items.into_iter().map(entry).collect()
}

fn size(item: &Value) -> i64 {
    item.to_string().len() as i64
}
