//! Putting secrets' values into requests, and keeping them out of responses.

mod mask;
mod substitute;

pub use mask::Mask;
pub use substitute::{is_used, substitute};
