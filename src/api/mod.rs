//! The HTTP API. Nothing here knows about agents or back ends.

mod auth;
mod error;
mod extract;
mod keys;
mod mcp;
mod openai;
mod page;
mod profiles;
mod router;
pub mod sessions;
mod trace;

use std::sync::Arc;

pub use error::{ApiError, ErrorBody};
pub use extract::{Json, Path, Payload, Query, parse_json};
pub use keys::{KeyView, NewKey};
pub use page::{List, Page};
pub use router::{router, specification};

use crate::access::Keys;
use crate::config::Config;
use crate::session::Sessions;
use crate::store::Store;

/// What handlers work with. They read from `store`; every change to a session goes through `sessions`.
#[derive(Clone)]
pub struct AppState {
    pub config: Arc<Config>,
    pub sessions: Sessions,
    pub store: Store,
    pub keys: Keys,
}
