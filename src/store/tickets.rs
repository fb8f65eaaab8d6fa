//! The tickets that any replica can redeem. This table is only in PostgreSQL.

use std::time::Duration;

use super::sql::sql;
use super::{Durability, Result, Store, millis};
use crate::id::KeyId;

pub struct TicketRecord<'a> {
    pub hash: Vec<u8>,
    pub kind: &'a str,
    pub key: &'a KeyId,
    pub content: Vec<u8>,
    pub life: Duration,
}

impl Store {
    /// Of the key's tickets of this kind, only the newest `kept` stay.
    pub async fn insert_ticket(&self, ticket: TicketRecord<'_>, kept: usize) -> Result<()> {
        let TicketRecord { hash, kind, key, content, life } = ticket;
        let insert = "INSERT INTO tickets (hash, kind, key_id, content, expires_at)
                      VALUES (?, ?, ?, ?, clock_timestamp() + ? * INTERVAL '1 millisecond')";
        let trim = "DELETE FROM tickets WHERE seq IN
                        (SELECT seq FROM tickets WHERE key_id = ? AND kind = ? ORDER BY seq DESC OFFSET ?)";
        let statements = vec![
            sql!("DELETE FROM tickets WHERE expires_at < now()"),
            sql!(insert, hash, kind, key, content, millis(life)),
            sql!(trim, key, kind, kept as i64),
        ];
        self.writer.write(statements, Durability::Written).await
    }

    /// Deletes a ticket and returns its content. Of several callers at once, one gets it.
    pub async fn take_ticket(&self, kind: &str, hash: Vec<u8>) -> Result<Option<Vec<u8>>> {
        let take = "DELETE FROM tickets WHERE hash = ? AND kind = ? AND expires_at > now() RETURNING content";
        self.row(sql!(take, hash, kind), |row| row.get("content")).await
    }
}
