//! Settings and profiles.

mod sandbox;

pub use sandbox::{Agent, Backend, Image, Limits, Mount, Sandbox};
