//! How much of the database each session takes.

use super::sql::sql;
use super::{Result, Store};
use crate::id::{KeyId, SessionId};
use crate::name::Name;

pub struct SessionRows {
    pub id: SessionId,
    pub key_id: KeyId,
    pub name: Option<Name>,
    /// Those of its events and of its turns' input.
    pub bytes: u64,
}

impl Store {
    /// What the database takes on its disk.
    pub async fn database_bytes(&self) -> Result<u64> {
        let Ok(options) = self.sqlite_options() else {
            let select = sql!("SELECT pg_database_size(current_database()) AS bytes");
            return Ok(self.row(select, |row| row.get("bytes")).await?.unwrap_or_default());
        };
        let files = [options.get_filename().to_owned(), options.get_filename().with_extension("db-wal")];
        Ok(files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum())
    }

    /// The next few sessions of a key, or of all keys, in the order of their ids.
    pub async fn session_rows(&self, key: Option<&KeyId>, after: Option<&SessionId>) -> Result<Vec<SessionRows>> {
        // `octet_length` takes a value's size from its row's header, and does not read the value.
        let select = "SELECT id, key_id, name,
                (SELECT coalesce(sum(octet_length(event)), 0) FROM events WHERE session_id = s.id)
                + (SELECT coalesce(sum(octet_length(messages) + coalesce(octet_length(front_data), 0)), 0)
                   FROM turns t JOIN turn_inputs ON turn_id = t.id WHERE t.session_id = s.id) AS bytes
            FROM sessions s WHERE NOT is_deleted AND key_id = coalesce(?, key_id) AND id > coalesce(?, '')
            ORDER BY id LIMIT 64";
        self.rows(sql!(select, key, after), |row| {
            let (id, key_id, name) = (row.parsed("id")?, row.parsed("key_id")?, row.parsed("name")?);
            Ok(SessionRows { id, key_id, name, bytes: row.get("bytes")? })
        })
        .await
    }
}
