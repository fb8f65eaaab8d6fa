//! Who is calling, and what they may do.

mod admin;
mod caller;
mod change;
mod keys;
mod known;
mod quota;
mod signer;
mod tickets;

pub use admin::{ADMIN_KEY_FILE, admin_key, kept_secret, read_admin_key};
pub use caller::Caller;
pub use change::KeyChange;
pub use keys::Keys;
pub use signer::{Grant, LINK_KEY_FILE, Signer};
pub use tickets::{TICKET_LIFE, Tickets};

/// A new secret: 244 random bits, with a prefix that secret scanners can look for.
pub fn secret() -> String {
    format!("moor-{}{}", uuid::Uuid::new_v4().simple(), uuid::Uuid::new_v4().simple())
}
