//! The database, SQLite or PostgreSQL, and the only SQL in the gateway. A statement is written once for both, and
//! `dialects!` marks where they differ.

mod agents;
mod backup;
mod bucket;
mod change;
mod checkpoints;
mod conversations;
mod coordination;
mod delegates;
mod deletion;
mod disk_usage;
mod environments;
mod error;
mod events;
mod files;
mod key_limits;
mod keys;
mod listing;
mod messages;
mod network_file_system;
mod objects;
mod open;
mod overview;
#[cfg(feature = "cluster")]
mod postgres;
mod routing;
mod row;
mod saved_files;
mod search;
mod sessions;
mod spans;
mod sql;
mod sqlite;
mod templates;
mod tickets;
mod turns;
mod usage;
mod values;
mod vaults;
mod webhook_events;
mod webhooks;
mod words;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use agents::{AgentRecord, SessionAgent};
pub use change::{Change, NewTurn};
pub use checkpoints::{Changes, FileState, RepoState, TurnCheckpoints, TurnFiles, Undo};
pub use conversations::{ConversationRecord, ItemEntry};
pub use coordination::{Coordination, LeaseRecord, ReplicaRecord};
pub use delegates::{Delegate, Delegation};
pub use disk_usage::SessionRows;
pub use environments::{EnvironmentRecord, EnvironmentTemplateRecord};
pub use error::from_blob;
pub use events::EventRecord;
pub use files::{FileFilter, FileRecord};
pub use key_limits::{SharedSlotState, SlotRecord};
pub use keys::{KeyBudget, KeyLimits, KeyRecord};
pub use listing::{Cursor, Filter, Order};
pub use messages::{MessageRecord, MessageState, MessageWrite};
use moorage_protocol::failure::Failure;
pub use objects::{NewDirectory, StoredContent};
pub use open::DATABASE_ID_FILE;
pub use overview::{LastTurn, Overview, TurnStatus};
pub use saved_files::SavedFiles;
pub use sessions::{Retention, SessionRecord, SessionSpec, State, Status};
pub use spans::{Outputs, TurnSpan};
pub use templates::Template;
pub use tickets::TicketRecord;
pub use turns::{EarlierTurn, Turn, TurnKind, TurnRecord, TurnState};
pub use usage::{Budget, CallRecord, KeyUsage, UsageFilter, UsageGroup, UsageRow, UsageSums};
pub use vaults::{CredentialAuth, CredentialRecord, Networking, VaultRecord};
pub use webhook_events::{WebhookEvent, WebhookEventType};
pub use webhooks::{WebhookDelivery, WebhookEndpoint};
pub use words::Search;
pub use writer::Durability;

use self::writer::Writer;
use crate::blob::{Blobs, Locations};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

pub const DATABASE_FILE: &str = "moorage.db";

#[derive(Clone, Debug)]
pub struct Store {
    writer: Writer,
    readers: Readers,
    storage: Locations,
    /// Those of the storage.
    values: Blobs,
    has_queued_webhook: Arc<tokio::sync::Notify>,
    indexer: Arc<search::Indexer>,
}

#[derive(Clone, Debug)]
enum Readers {
    Sqlite(Arc<sqlite::ReaderPool>),
    #[cfg(feature = "cluster")]
    Postgres(postgres::Postgres),
}

impl Store {
    fn new(writer: Writer, readers: Readers, data_dir: &Path) -> anyhow::Result<Self> {
        let storage = Locations::local(data_dir)?;
        Ok(Self {
            writer,
            readers,
            values: storage.values.clone(),
            storage,
            has_queued_webhook: Arc::default(),
            indexer: Arc::default(),
        })
    }

    /// Whether other gateways may be using the same database.
    pub fn is_shared(&self) -> bool {
        !matches!(self.readers, Readers::Sqlite(_))
    }

    /// `None` on SQLite, which one gateway has to itself.
    pub fn coordination(&self) -> Option<Arc<dyn Coordination>> {
        match &self.readers {
            Readers::Sqlite(_) => None,
            #[cfg(feature = "cluster")]
            Readers::Postgres(postgres) => Some(postgres.coordination()),
        }
    }

    /// Closes the connections, which moves SQLite's write-ahead log into the database file.
    pub async fn close(&self) {
        match &self.readers {
            Readers::Sqlite(pool) => pool.close().await,
            #[cfg(feature = "cluster")]
            Readers::Postgres(postgres) => postgres.close().await,
        }
        self.writer.close().await;
    }
}

/// The time, in Unix milliseconds.
pub fn now() -> i64 {
    millis(SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

pub fn millis(time: Duration) -> i64 {
    i64::try_from(time.as_millis()).unwrap_or(i64::MAX)
}
