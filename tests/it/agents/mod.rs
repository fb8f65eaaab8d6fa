//! One suite that every agent must pass.

mod foreign;
pub mod front;
mod limits;
mod mixed_tools;
mod profile_files;
mod steering;
pub mod subject;
pub mod suite;
mod titles;
mod warm;

pub use suite::SERVER;
